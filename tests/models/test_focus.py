"""The foreground views, int8, and the cache by row."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import ray_ood
from ray_ood import UserError
from ray_ood.config.sections import EmbedSettings
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.io.storage import Folder
from ray_ood.models import int8
from ray_ood.models.backbones import load_backbone
from ray_ood.models.embedding import Embedding
from ray_ood.models.focus import Focused, square_about
from tests.support import make_images, make_text, make_vit, tune_here

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return make_vit(tmp_path_factory.mktemp("secret-vit"))


def pictures(rows, side=224):
    return np.random.default_rng(0).integers(256, size=(rows, 3, side, side), dtype=np.uint8)


@pytest.mark.slow
def test_tokens_are_those_that_transformers_itself_attends_to(vit):
    import transformers
    from scipy.signal import convolve2d

    images = torch.tensor(pictures(3))
    focused = Focused(load_backbone(vit, "images"), load_backbone(vit, "images"), "tokens")
    network = transformers.AutoModel.from_pretrained(vit, attn_implementation="eager")
    with torch.no_grad():
        views = focused.eval()(images)
        pixels = (images / 255 - 0.5) / 0.5
        whole = network(pixels, output_attentions=True)
        for row, heads in enumerate(whole.attentions[-1]):
            roots, ones = heads[:, 0, 1:].mean(0).sqrt().view(4, 4), np.ones((3, 3))
            smooth = convolve2d(roots, ones, "same") / convolve2d(np.ones((4, 4)), ones, "same")
            kept = np.isin(np.arange(16), np.argsort(-smooth.ravel())[:4])
            assert views["focus_mask"][row].tolist() == kept.tolist()
            # Hiding the other patches from every token is the same as dropping them.
            hidden = network(pixels[[row]], attention_mask=torch.tensor([[True, *kept.tolist()]]))
            torch.testing.assert_close(views["foreground"][row], hidden.last_hidden_state[0, 0])
            left_out = whole.last_hidden_state[row, 1:][~kept].mean(0)
            torch.testing.assert_close(views["background"][row], left_out)
    torch.testing.assert_close(views["class_token"], whole.last_hidden_state[:, 0])


def test_a_crop_is_a_square_about_the_attention_that_stays_inside_the_image():
    attention = torch.zeros(2, 8, 8)
    attention[0, 4, [2, 4]] = 1  # At y = 0.125, and x = -0.375 and 0.125: a deviation of 0.25.
    attention[1, 0, 7] = 1
    centre, half = square_about(attention)
    torch.testing.assert_close(half, torch.tensor([[0.45], [0.25]]))
    torch.testing.assert_close(centre, torch.tensor([[0.125, -0.125], [-0.75, 0.75]]))


@pytest.mark.slow
def test_a_crop_gives_the_backbone_the_pixels_of_that_square(vit, monkeypatch):
    images = torch.tensor(pictures(1))
    backbone = load_backbone(vit, "images").eval()
    square = torch.tensor([[-0.5, 0.5]]), torch.tensor([[0.5]])  # The top right quarter.
    monkeypatch.setattr("ray_ood.models.focus.square_about", lambda _: square)
    with torch.no_grad():
        views = Focused(backbone, load_backbone(vit, "images"), "crop").eval()(images)
        doubled = torch.nn.functional.interpolate(images.float(), 448, mode="bilinear")
        expected = backbone(doubled[..., :224, 224:])["class_token"]
    torch.testing.assert_close(views["foreground"], expected, atol=1e-4, rtol=0)
    assert views["focus_mask"].view(4, 4).tolist() == [[0, 0, 1, 1]] * 2 + [[0] * 4] * 2


@pytest.mark.slow
def test_a_search_among_joined_views_is_followed_by_predict_onnx_and_the_page(vit, tmp_path):
    import onnxruntime

    dataset, run = make_images(tmp_path, rows=39), tmp_path / "run"
    joined = ["foreground+class_token", "foreground+background"]
    experiment = {
        "data": dataset.folder.uri,
        "embed": {"backbone": vit, "focus": "tokens", "attention_backbone": vit},
        "model": {"view": {"choice": joined}},
        "methods": ["erm"],
        "training": {"steps": 5, "evaluations": 1},
        "search": {"trials": 2, "seeds": 0, "finalists": 1},
    }
    experiment["embed"]["precision"] = "float32"
    tune_here(experiment, run)
    saved = (run / "winners/erm/model.json").read_text()
    assert json.loads(saved)["model"]["view"] in joined and "secret-vit" not in saved
    assert "secret-vit" not in (run / "results.json").read_text()

    model = ray_ood.load(run)
    features = Embedding.of(dataset, EmbedSettings(**experiment["embed"])).write()
    rows, network = np.arange(4), model._network
    stored = features.viewed(network.view).inputs("test", rows)
    expected = network.saved.classifier(torch.tensor(stored)).detach().numpy()
    pixels = dataset.inputs("test", rows)
    np.testing.assert_allclose(network.logits(pixels), expected, atol=1e-4)
    session = onnxruntime.InferenceSession(ray_ood.export(run, out=tmp_path / "model.onnx"))
    np.testing.assert_allclose(session.run(["logits"], {"pixels": pixels})[0], expected, atol=1e-3)

    copy = shutil.copytree(run / "winners/erm", tmp_path / "shared/model")
    moved = ray_ood.load(copy, backbone=shutil.copytree(vit, tmp_path / "moved"))
    np.testing.assert_allclose(moved._network.logits(pixels), expected, atol=1e-4)

    ray_ood.report(run, examples=True)
    section = (run / "report.html").read_text().split("What the focus kept")[1]
    assert section.partition("</section>")[0].count("data:image/jpeg") == 12


@pytest.mark.slow
def test_a_focus_that_cannot_work_is_refused(vit, tmp_path):
    with pytest.raises(UserError, match="for images, and the data is text"):
        Embedding.of(make_text(tmp_path), EmbedSettings(backbone=vit, focus="crop"))
    with pytest.raises(UserError, match="only with a focus"):
        EmbedSettings.parse({"backbone": vit, "attention_backbone": vit}, "embed")
    with pytest.raises(UserError, match="cannot read images of 112 pixels"):
        Embedding(make_images(tmp_path), vit, image_size=112).load_backbone()
    resnet = load_backbone("torchvision/resnet18", "images", pretrained=False)
    with pytest.raises(UserError, match="Use `crop` with this backbone"):
        Focused(resnet, load_backbone(vit, "images"), "tokens")
    with pytest.raises(UserError, match="attention backbone must be"):
        Focused(load_backbone(vit, "images"), resnet, "crop")


@pytest.mark.parametrize("native", [True, False])
def test_int8_rounds_each_row_on_its_own_scale(native, monkeypatch):
    monkeypatch.setattr(int8, "has_int8", lambda: native)
    layer = torch.nn.Linear(3, 2)
    layer.weight.data = torch.tensor([[1.27, 0.504, 0.0], [-127.0, 0.4, 2.0]])
    layer.bias.data = torch.tensor([1.0, -1.0])
    rows = torch.tensor([[0.0, 2.55, 1.004], [-127.0, 128.0, 0.6], [5.0, 5.0, 5.0]])
    weights = torch.tensor([[1.27, 0.5, 0.0], [-127.0, 0.0, 2.0]])
    rounded = torch.tensor([[0.0, 2.55, 1.0], [-127.0, 128.0, 1.0], [5.0, 5.0, 5.0]])
    with torch.no_grad():
        actual = int8.in_int8(torch.nn.Sequential(layer))(rows)
    torch.testing.assert_close(actual, rounded @ weights.T + layer.bias, atol=1e-4, rtol=1e-6)


@pytest.mark.slow
def test_a_new_split_and_more_images_cost_only_the_new_rows(vit, cache, tmp_path, capsys):
    pixels = pictures(40, 8)
    inputs = Inputs(kind="pixels", views={"pixels": (3, 8, 8)})
    description = Description(name="pictures", inputs=inputs, classes=["a", "b"])

    def embedded(name, ids, **changes):
        parts = zip(("train", "validation", "test"), np.array_split(ids, 3), strict=True)
        rows = [Rows(s, [""] * len(i), {"pixels": pixels[i]}, i % 2) for s, i in parts]
        dataset = write_dataset(Source(description, rows), Folder.at(tmp_path / name))
        capsys.readouterr()
        made = replace(Embedding(dataset, vit, precision="float32"), **changes).write()
        vectors = [
            made.inputs(split, np.arange(made.rows(split))) for split in made.manifest.splits
        ]
        return np.vstack(vectors)[np.argsort(ids)], capsys.readouterr().err

    first, said = embedded("first", np.arange(30))
    assert "Embedding 30 rows" in said
    order = np.random.default_rng(0).permutation(40)
    shuffled, said = embedded("shuffled", order[order < 30])
    assert "Embedding" not in said and np.array_equal(shuffled, first)
    more, said = embedded("more", order)
    assert "Embedding 10 rows" in said and np.array_equal(more[:30], first)
    with torch.no_grad():
        expected = load_backbone(vit, "images").eval()(torch.tensor(pixels))["class_token"]
    np.testing.assert_allclose(more, expected, atol=1e-5)

    rounded, said = embedded("rounded", order, precision="int8")
    assert "Embedding 40 rows" in said and 0 < np.abs(rounded - more).max() < 0.1
    for file in cache.rglob("*.rows"):  # Keys that have slipped by a row must not be believed.
        content = file.read_bytes()
        file.write_bytes(content[:16] + content[32:] + content[16:32])
    again, said = embedded("damaged", order[::-1])
    assert "Embedding" in said
    np.testing.assert_allclose(again, expected, atol=1e-5)
