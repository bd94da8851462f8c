import numpy as np
import pytest
import torch

import ray_ood
from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import Description
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.io.storage import Folder
from ray_ood.models.embedding import Embedding
from tests.support import (
    EMBEDDING_TOLERANCE,
    make_bert,
    make_images,
    make_text,
    make_vit,
    without_ray,
)

pytestmark = pytest.mark.slow


def embed(dataset, backbone, out):
    with without_ray():
        written = ray_ood.embed(dataset.folder.uri, backbone=backbone, out=out)
    return Dataset.open(Folder.at(written))


def assert_view(dataset, view, split, expected):
    actual = dataset.viewed(view).inputs(split, np.arange(len(expected)))
    np.testing.assert_allclose(actual, expected.detach(), atol=EMBEDDING_TOLERANCE)


def test_images_get_named_views_and_an_interrupted_embedding_continues(
    tmp_path, capsys, monkeypatch
):
    import transformers

    monkeypatch.setenv("RAY_OOD_CACHE", str(tmp_path / "cache"))
    dataset, vit = make_images(tmp_path, rows=240), make_vit(tmp_path / "vit")
    cache, write = Embedding(dataset, vit).cache, Folder.write

    def interrupted(folder, name, content):
        if folder == cache and sum(n.endswith(".safetensors") for n in cache.names()) == 2:
            raise KeyboardInterrupt
        write(folder, name, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, "write", interrupted)
        embed(dataset, vit, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    embedded = embed(dataset, vit, tmp_path / "out")
    assert "Embedding 160 rows" in capsys.readouterr().err

    assert embedded.manifest.inputs.views == {"class_token": (16,), "mean_patch": (16,)}
    assert embedded.view == "class_token"
    network = transformers.AutoModel.from_pretrained(vit)
    for split in dataset.manifest.splits:
        pixels = torch.tensor(dataset.inputs(split, np.arange(80)))
        tokens = network((pixels / 255 - 0.5) / 0.5).last_hidden_state
        assert_view(embedded, "class_token", split, tokens[:, 0])
        assert_view(embedded, "mean_patch", split, tokens[:, 1:].mean(1))
        kept = ["row_id", "name", "label", "attribute"]
        assert embedded.columns(split, kept) == dataset.columns(split, kept)

    assert embed(dataset, vit, tmp_path / "again").manifest == embedded.manifest
    assert "Embedding" not in capsys.readouterr().err
    with pytest.raises(ray_ood.UserError, match="feature vectors already"):
        embed(embedded, vit, tmp_path / "twice")


def test_text_is_embedded_as_transformers_would_row_by_row(tmp_path):
    import transformers

    dataset, bert = make_text(tmp_path / "text", pairs=True), make_bert(tmp_path / "bert")
    embedded = embed(dataset, bert, tmp_path / "out")
    network = transformers.AutoModel.from_pretrained(bert)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    rows = dataset.inputs("test", np.arange(24))
    tokens = [network(**tokenizer(*row, return_tensors="pt")).last_hidden_state[0] for row in rows]
    assert_view(embedded, "class_token", "test", torch.stack([row[0] for row in tokens]))
    assert_view(embedded, "mean_token", "test", torch.stack([row.mean(0) for row in tokens]))

    # The same texts with identities: the chunks are in the cache, and the labels are new.
    identity, chunks = np.arange(48).reshape(24, 2) % 3 == 0, []
    for split in dataset.manifest.splits:
        texts = dataset.columns(split, ["name", "text", "text_pair"]).to_pydict()
        label = dataset.labels(split).label
        chunks.append(Rows(split, texts.pop("name"), texts, label, identity=identity))
    description = Description.model_validate(dict(dataset.manifest) | {"identities": ["a", "b"]})
    marked = write_dataset(Source(description, chunks), Folder.at(tmp_path / "marked"))
    labels = embed(marked, bert, tmp_path / "marked-out").labels("test")
    assert (labels.identities, labels.identity.tolist()) == (["a", "b"], identity.tolist())
