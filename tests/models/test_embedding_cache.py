"""What the cache holds, and that a run and a model keep the features that they began with."""

import json
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import ray_ood
from ray_ood import UserError
from ray_ood.data.manifest import Embedded, Inputs
from ray_ood.data.pins import Pin, folder_sha256
from ray_ood.io.storage import Folder
from ray_ood.models.backbones import load_backbone
from ray_ood.models.embedding import Embedding
from tests.models.tiny import make_encoder
from tests.own_data import prepare
from tests.support import make_images, make_text, make_vit, tune_here

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cache")]
QUICK = {"training": {"steps": 2, "evaluations": 1}, "optimizer": {"lr": 0.01}}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("secret-bert"))


def reviews(patient="secret-{}"):
    words = np.random.default_rng(0).choice(["the", "good", "bad", "film"], (60, 8))
    return pd.DataFrame(
        {
            "secret_text": [*map(" ".join, words)],
            "liked": np.where(np.arange(60) % 2, "secret-yes", "secret-no"),
            "patient": [patient.format(f"{row // 2:02d}") for row in range(60)],
        }
    )


def prepared(table, out):
    return prepare(table, out, label="liked", attribute=None, entity="patient", text="secret_text")


def features(dataset):
    return dataset.inputs("test", np.arange(dataset.rows("test")))


def files_in(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def tune(dataset, out, methods=("erm",), **sections):
    experiment = {"data": dataset.folder.uri, "methods": list(methods), "search": {"seeds": 0}}
    return tune_here(experiment | QUICK | sections, out)


def test_names_come_from_the_current_data_and_the_cache_holds_none(bert, cache, tmp_path, capsys):
    left = cache / "datasets" / f"{'a' * 16}-{'b' * 16}"  # As an earlier release left one.
    benchmark = cache / "datasets" / f"waterbirds-{'b' * 16}"
    benchmark.mkdir(parents=True)
    real = prepared(reviews(), tmp_path / "real")
    shutil.copytree(real.folder.uri, left, ignore=shutil.ignore_patterns("prepare.json"))
    annotated = shutil.copytree(left, left.with_name(f"{'c' * 16}-{'b' * 16}"))
    (annotated / "notes.txt").write_text("mine")
    first = Embedding(real, bert).write()
    coded = prepared(reviews("p{}"), tmp_path / "coded")
    assert coded.manifest.fingerprint == real.manifest.fingerprint
    capsys.readouterr()
    second = Embedding(coded, bert).write()
    assert "Embedding" not in capsys.readouterr().err
    for embedded, source in ((first, real), (second, coded)):
        asked = ["entity", "label", "name"]
        assert embedded.columns("test", asked) == source.columns("test", asked)
        assert embedded.manifest.classes == ["secret-no", "secret-yes"]
    written = Embedding(real, bert).write(Folder.at(tmp_path / "out"))
    assert written.manifest.fingerprint == first.manifest.fingerprint
    assert benchmark.exists() and not left.exists()
    assert [path.name for path in annotated.iterdir()] == ["notes.txt"]
    for file in files_in(cache):
        text = pd.read_parquet(file).to_csv() if file.suffix == ".parquet" else file.read_bytes()
        assert "secret" not in str(text) and tmp_path.name not in str(text), file


def test_a_damaged_file_in_the_cache_is_made_again(bert, cache, tmp_path, capsys):
    dataset = make_text(tmp_path / "data")
    expected = features(Embedding(dataset, bert).write())
    for file in files_in(cache):
        if file.suffix != ".json":
            content = bytearray(file.read_bytes())
            content[-20] ^= 1
            file.write_bytes(content)
    capsys.readouterr()
    np.testing.assert_array_equal(features(Embedding(dataset, bert).write()), expected)
    said = capsys.readouterr().err
    assert ".safetensors is damaged" in said and "Embedding 72 rows" in said


def test_the_features_of_private_data_are_private(bert, cache, tmp_path):
    dataset = make_text(tmp_path / "data")
    for file in files_in(tmp_path / "data"):
        file.chmod(0o600)
    Embedding(dataset, bert).write()
    Embedding(dataset, bert).write(Folder.at(tmp_path / "out"))
    made = files_in(cache) + files_in(tmp_path / "out")
    assert {stat.S_IMODE(file.stat().st_mode) for file in made} == {0o600}


def test_a_cache_that_cannot_be_written_names_its_variable(bert, cache, tmp_path):
    cache.write_text("a file, where a folder must be")
    with pytest.raises(UserError, match="RAY_OOD_CACHE"):
        Embedding(make_text(tmp_path / "data"), bert).write()


def test_image_features_of_version_1_are_taken_over_only_if_they_still_hold(tmp_path, capsys):
    dataset, vit = make_images(tmp_path, rows=12), make_vit(tmp_path / "vit")
    earlier = Embedding(replace(dataset, pins={vit: Pin(sha256=folder_sha256(vit, 1))}), vit)
    expected = features(earlier.write())
    for factor, embeds_again in ((1, False), (-1, True)):
        # Without a checksum, as that release wrote them.
        for file in Path(earlier.cache.uri).glob("*.safetensors"):
            views = safetensors.numpy.load_file(file)
            safetensors.numpy.save_file({name: factor * v for name, v in views.items()}, file)
        capsys.readouterr()
        embedding = Embedding(dataset, vit)
        embedded = embedding.write(Folder.at(tmp_path / f"out{factor}"))
        np.testing.assert_array_equal(features(embedded), expected)
        assert ("Embedding" in capsys.readouterr().err) == embeds_again
        embedding.cache.delete()


def test_cut_texts_are_counted_beside_the_results(bert, tmp_path, capsys):
    dataset = make_text(tmp_path / "data")
    texts = [
        text for s in dataset.manifest.splits for text in dataset.inputs(s, np.arange(24)).flat
    ]
    said = f"{sum(len(text.split()) > 4 for text in texts)} of 72 texts are longer than 6 tokens"
    frozen = {"embed": {"backbone": bert, "max_tokens": 6}}
    asked = {"first": frozen, "cached": frozen, "tuned": {"model": {"name": bert, "max_tokens": 6}}}
    for name, sections in asked.items():
        assert said in " ".join(tune(dataset, tmp_path / name, **sections)["data"]["notes"])
    capsys.readouterr()
    ray_ood.predict(tmp_path / "first", texts)
    assert said in capsys.readouterr().err


def test_only_the_run_knows_where_a_local_backbone_is(bert, tmp_path):
    tune(make_text(tmp_path / "data"), tmp_path / "run", embed={"backbone": bert})
    expected = ray_ood.predict(tmp_path / "run", ["good film"])
    copy = shutil.copytree(tmp_path / "run/winners/erm", tmp_path / "shared/model")
    assert not [file for file in files_in(copy) if b"secret-bert" in file.read_bytes()]
    with pytest.raises(UserError, match="Say where it is with --backbone"):
        ray_ood.load(copy)
    assert ray_ood.load(copy, backbone=bert).predict(["good film"]).equals(expected)


def test_a_run_and_its_models_keep_their_hub_revision(tmp_path, monkeypatch):
    """The hub's own cache, without a network, stands for a hub on which `main` moves."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, old, new = tmp_path / "hub/models--some--encoder", "a" * 40, "b" * 40
    make_encoder(repository / "snapshots" / old)
    make_encoder(repository / "snapshots" / new, num_hidden_layers=2)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old)
    dataset = make_text(tmp_path / "data")
    asked = {"frozen": {"embed": {"backbone": "some/encoder"}}}
    asked["tuned"] = {"model": {"name": "some/encoder"}}
    for name, sections in asked.items():
        tune(dataset, tmp_path / name, **sections)
    expected = ray_ood.predict(tmp_path / "frozen", ["good film"])

    (repository / "refs/main").write_text(new)
    shutil.rmtree(tmp_path / "cache")
    assert ray_ood.predict(tmp_path / "frozen", ["good film"]).equals(expected)
    for name, sections in asked.items():
        tune(dataset, tmp_path / name, ["erm", "ermrs_y"], **sections)
    tune(dataset, tmp_path / "later", **asked["frozen"])

    def saved(model):
        return json.loads((tmp_path / model / "model.json").read_text())

    assert saved("frozen/winners/ermrs_y")["embedded"]["revision"] == old
    assert saved("tuned/winners/ermrs_y")["architecture"]["config"]["num_hidden_layers"] == 1
    assert saved("later/winners/erm")["embedded"]["revision"] == new


def test_a_sentence_model_is_never_loaded_without_the_modules_that_it_had(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    make_encoder(tmp_path / "models--some--encoder/snapshots" / (revision := "a" * 40))
    recorded = Embedded(
        backbone="some/encoder",
        inputs=Inputs(kind="text", views={"text": (1,)}),
        **dict(Pin(version=2, revision=revision, sentence_modules=True)),
    )
    with pytest.raises(UserError, match=f"Cannot load the backbone .* at revision {revision}"):
        load_backbone("some/encoder", "text", pin=recorded.pin)
