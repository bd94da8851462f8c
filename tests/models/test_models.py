import numpy as np
import pytest
import torch

from ray_ood import UserError
from ray_ood.config.sections import ModelSettings
from ray_ood.io.storage import Folder
from ray_ood.models.backbones import load_backbone
from ray_ood.models.backbones.base import to_device
from ray_ood.models.classifier import build_classifier
from ray_ood.models.saving import load_model, save_model
from tests.support import (
    assert_same,
    make_bert,
    make_images,
    make_loop,
    make_text,
    make_trial,
    make_vit,
)

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return make_images(tmp_path_factory.mktemp("images"))


def assert_trains_and_reloads(model, dataset, folder):
    trial = make_trial(
        "rcsv",
        model=model,
        optimizer={"name": "adam", "lr": 1e-4},
        training={"steps": 2, "batch_size": 2, "precision": "float32", "evaluations": 1},
    )
    loop = make_loop(trial, dataset)
    before = loop.learner.weights(0)
    after = loop.run().best_weights[0]
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert (
        any(name.startswith("encoder") for name in moved) == loop.learner.method.task.encoder_learns
    )
    assert any("running_" in name for name in moved) == model["name"].endswith(
        ("resnet", "resnet18")
    )

    save_model(Folder.at(folder), loop.learner.model, after, trial.model, dataset.manifest)
    inputs = to_device(dataset.inputs("test", np.arange(3)), CPU)
    expected = loop.learner.model.eval()(inputs).reshape(3, -1)
    assert_same(load_model(Folder.at(folder)).classifier(inputs), expected, 1e-4)


@pytest.mark.parametrize("name", ["linear", "mlp", "cnn"])
def test_own_models_train_and_reload(name, images, tmp_path):
    assert_trains_and_reloads({"name": name, "width": 2, "depth": 2}, images, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torchvision/resnet18", "timm/test_resnet", "timm/test_vit"])
def test_vision_backbones_train_and_reload(name, images, tmp_path):
    assert_trains_and_reloads({"name": name, "pretrained": False}, images, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("make", [make_bert, make_vit])
def test_a_saved_transformer_needs_nothing_outside_its_folder(make, images, tmp_path):
    dataset = make_text(tmp_path / "text", pairs=True) if make is make_bert else images
    assert_trains_and_reloads({"name": make(tmp_path / "source")}, dataset, tmp_path / "saved")
    (tmp_path / "source").rename(tmp_path / "gone")
    saved = load_model(Folder.at(tmp_path / "saved"))
    assert saved.classifier(to_device(dataset.inputs("test", np.arange(3)), CPU)).shape == (3, 2)


@pytest.mark.slow
def test_a_transformer_can_start_from_random_weights(tmp_path):
    model = {"name": make_bert(tmp_path / "source"), "pretrained": False}
    assert_trains_and_reloads(model, make_text(tmp_path / "text"), tmp_path / "saved")


def test_features_are_standardised_on_training_rows(features):
    model = build_classifier(ModelSettings(), features, seed=0)
    encoded = model.encoder(to_device(features.inputs("train", np.arange(240)), CPU))
    assert_same(encoded.mean(0), torch.zeros(8), 1e-5)
    assert_same(encoded.std(0, correction=0), torch.ones(8), 1e-5)


def test_an_mlp_is_dense_layers_with_relu(features):
    head = build_classifier(ModelSettings(name="mlp", depth=2), features, seed=0).head
    rows = expected = torch.randn(5, 8)
    for layer, (weight, bias) in enumerate(zip(head.weights, head.biases, strict=True)):
        expected = torch.nn.functional.linear(expected.relu() if layer else expected, weight, bias)
    assert_same(head(rows), expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("timm/resnet18.a1_in1x", "images", "Did you mean 'timm/resnet18.a1_in1k'"),
        ("torchvision/resnet5O", "images", "Did you mean 'torchvision/resnet50'"),
        ("torchvision/resnet50.IMAGENET1K_V9", "images", "Unknown weights"),
        ("resnet50", "images", "Did you mean 'timm/resnet50'"),
        ("mpl", "features", "Did you mean 'mlp'"),
        ("./no/such/folder", "text", "Cannot load the backbone"),
        ("timm/resnet18", "text", "reads images"),
        ("timm/resnet18", "features", "feature vectors"),
    ],
)
def test_a_wrong_backbone_is_refused(name, kind, message):
    with pytest.raises(UserError, match=message):
        load_backbone(name, kind)


@pytest.mark.slow
def test_a_transformer_for_other_inputs_is_refused(tmp_path):
    with pytest.raises(UserError, match="no image processor"):
        load_backbone(make_bert(tmp_path / "bert"), "images")
    with pytest.raises(UserError, match="no tokenizer"):
        load_backbone(make_vit(tmp_path / "vit"), "text")


@pytest.mark.slow
def test_texts_are_batched_by_length_and_keep_their_places(tmp_path):
    from ray_ood.models.backbones.hub_text import length_cuts

    assert length_cuts(np.array([4, 4, 5, 5, 40, 41, 100]), pass_tokens=64) == [4, 6]
    assert length_cuts(np.array([4, 5, 6]), pass_tokens=64) == []
    backbone = load_backbone(make_bert(tmp_path), "text").eval()
    texts = np.array([["good " * words] for words in (90, 1, 40, 2, 3, 41, 0, 500)], dtype=object)
    alone = torch.cat([backbone(texts[row : row + 1])["mean_token"] for row in range(len(texts))])
    assert_same(backbone(texts)["mean_token"], alone, 1e-5)
