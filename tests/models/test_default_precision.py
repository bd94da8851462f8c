from dataclasses import replace

import pytest

from ray_ood.io.storage import Folder
from ray_ood.models import default_precision
from ray_ood.models.default_precision import takes_int8
from ray_ood.models.embedding import Embedding
from ray_ood.models.saving import load_model
from tests.support import make_images, tune_here


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """A tiny backbone counts as measured, on a CPU that gains from int8."""
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    config = ViTConfig(image_size=16, hidden_size=12, intermediate_size=12, num_hidden_layers=1)
    ViTModel(config).save_pretrained(folder := str(tmp_path / "tiny"))
    ViTImageProcessor(size=16).save_pretrained(folder)
    monkeypatch.setenv("RAY_OOD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(default_precision, "_MEASURED", (folder,))
    monkeypatch.setattr(default_precision, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(default_precision, "has_int8", lambda: True)
    monkeypatch.setattr(default_precision, "has_bfloat16", lambda device: False)
    monkeypatch.setattr(default_precision, "usable_gpus", lambda: 0)
    return folder


@pytest.mark.slow
def test_int8_is_the_default_only_where_it_was_measured_and_saves_time(tiny, tmp_path):
    embedding = Embedding(make_images(tmp_path / "data"), tiny)
    assert takes_int8(embedding, None, is_remote=False)
    assert not takes_int8(embedding, None, is_remote=True)
    assert not takes_int8(embedding, "auto", is_remote=False)
    for other in ({"image_size": 32}, {"backbone": "facebook/dinov2-base"}):
        assert not takes_int8(replace(embedding, **other), "int8", is_remote=False)
    embedding.write()
    assert not takes_int8(embedding, None, is_remote=False)


@pytest.mark.slow
@pytest.mark.parametrize("first", [True, False])
def test_a_run_keeps_its_precision_on_another_machine(first, tiny, tmp_path, monkeypatch):
    data = make_images(tmp_path / "data")
    experiment = {"data": data.folder.uri, "embed": {"backbone": tiny}, "methods": {"erm": {}}}
    for trials, is_fast in enumerate([first, not first], 1):
        monkeypatch.setenv("RAY_OOD_CACHE", str(tmp_path / f"cache-{trials}"))
        monkeypatch.setattr(default_precision, "has_int8", lambda is_fast=is_fast: is_fast)
        short = {"training": {"steps": 2}, "search": {"trials": trials, "seeds": 0}}
        assert tune_here(experiment | short, tmp_path / "run")["methods"]["erm"]["trials"] == trials
        saved = load_model(Folder.at(tmp_path / "run/winners/erm"))
        assert saved.embedded.precision == ("int8" if first else "auto")
