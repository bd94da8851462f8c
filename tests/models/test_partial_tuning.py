"""`model.train_layers` and `model.lora`, on tiny real backbones."""

import json
import os
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import ray_ood
from ray_ood import UserError
from ray_ood.config.sections import ModelSettings
from ray_ood.data.labels import Labels
from ray_ood.data.layer_cache import LIMIT_VARIABLE, LayerCache
from ray_ood.data.pins import Pin
from ray_ood.evaluation.selection import RULES
from ray_ood.io.storage import Folder
from ray_ood.models.backbones import load_backbone
from ray_ood.models.backbones.base import to_device
from ray_ood.models.backbones.partial import PartialTuning
from ray_ood.models.classifier import build_classifier
from ray_ood.models.saving import load_model
from ray_ood.runs.experiment import Experiment
from ray_ood.search.plan import Plan
from ray_ood.training.context import JobContext
from ray_ood.training.family import TorchFamily
from ray_ood.training.partial_tuning import fit_head, sample_by_class
from ray_ood.training.study_parsing import parse_studies
from tests.models.tiny import IMAGE, make_decoder, make_encoder, make_pixels, save
from tests.support import assert_same, make_text, make_trial, tune_here, weights

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
FEW_STEPS = {"steps": 4, "batch_size": 5, "evaluations": 2}


@pytest.fixture(autouse=True)
def layers(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_OOD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/layers"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return make_text(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("bert"), num_hidden_layers=3)


@pytest.fixture(scope="module")
def dino(tmp_path_factory):
    config = transformers.Dinov2Config(**IMAGE | {"num_hidden_layers": 3})
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    return save(tmp_path_factory.mktemp("dino"), transformers.Dinov2Model(config), processor)


def fit(trial, dataset, **context):
    family = TorchFamily()
    return family.fit([trial], dataset, RULES["accuracy"], None, JobContext(**context), None)


def tuned(name, kind, **settings):
    """With random weights, unless `name` is a folder."""
    backbone = load_backbone(name, kind, pretrained=os.path.isdir(name), pin=Pin())
    if name.endswith("resnet18"):
        backbone.architecture["size"] = [32, 32]
    view = next(iter(backbone.widths()))
    return PartialTuning(backbone, view, ModelSettings(name=name, **settings), Pin())


def modules_of(names, depth):
    return {".".join(name.split(".")[1:-1][:depth]) for name in names}


@pytest.mark.parametrize(
    ("name", "depth", "expected"),
    [
        ("bert", 3, {"encoder.layer.1", "encoder.layer.2"}),
        ("dino", 3, {"encoder.layer.1", "encoder.layer.2", "layernorm"}),
        ("timm/test_vit", 2, {"blocks.4", "blocks.5", "norm"}),
        ("timm/test_convnext", 2, {"stages.3", "head.norm"}),
        ("torchvision/resnet18", 2, {"layer4.0", "layer4.1"}),
    ],
)
def test_the_last_layers_train_on_cached_outputs_with_the_same_gradients(
    name, depth, expected, request
):
    kind = "text" if name == "bert" else "pixels"
    tuning = tuned(name if "/" in name else request.getfixturevalue(name), kind, train_layers=2)
    assert modules_of(tuning.trained, depth) == expected
    inputs = torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8)
    if kind == "text":
        inputs = np.array([["good"], ["the bad film . " * 2], ["the film"]], dtype=object)
    backbone, calls = tuning.backbone.double().train(), Counter()
    inner = [m for m in tuning.frozen[-1].module.modules() if m in backbone.always_eval][-1]
    inner.register_forward_hook(lambda *_: calls.update(["frozen"]))

    def gradients():
        torch.manual_seed(0)
        view = next(iter(backbone(inputs).values()))
        moving = [p for p in backbone.parameters() if p.requires_grad]
        return view, torch.autograd.grad(view.sin().sum(), moving)

    plain, store = gradients(), {}
    assert tuning.cache(store)
    assert_same(gradients(), plain)
    calls.clear()
    assert_same(gradients(), plain)
    assert len(store) == 3 and not calls


@pytest.mark.parametrize("name", ["gpt2", "timm/test_vit", "torchvision/resnet18"])
def test_every_adapter_learns_and_merging_changes_no_view(name, tmp_path):
    kind = "pixels" if "/" in name else "text"
    tuning = tuned(name if "/" in name else make_decoder(tmp_path), kind, lora=2)
    backbone = tuning.backbone.double().eval()
    inputs = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    if kind == "text":
        inputs = np.array([["good"], ["the bad film"]], dtype=object)
    before, adapters = backbone(inputs), [p for p in backbone.parameters() if p.requires_grad]
    for adapter in adapters:
        torch.nn.init.normal_(adapter, std=0.05)
    adapted, view = backbone(inputs), next(iter(before))
    assert not torch.allclose(adapted[view], before[view])
    assert all(g.any() for g in torch.autograd.grad(adapted[view].sin().sum(), adapters))
    tuning.merge()
    assert not any("peft" in type(module).__module__ for module in backbone.modules())
    assert_same(backbone(inputs), adapted, 1e-6)


def test_layers_that_hand_on_more_than_their_output_are_not_skipped(tmp_path):
    t5 = make_encoder(tmp_path / "t5", "t5", num_hidden_layers=2, d_kv=8, d_ff=16)
    assert not tuned(t5, "text", train_layers=1).cache({})


def test_trials_share_the_frozen_outputs_and_the_head(bert, text, layers, tmp_path, monkeypatch):
    trial = make_trial("rcsv", model={"name": bert, "train_layers": 1}, training=FEW_STEPS)
    shared = Folder.at(tmp_path / "shared")
    first = fit(trial, text, shared_stages=shared).board.best_weights[0]
    distinct = {
        t for split in ("train", "validation") for t in text.stored(split, np.arange(24)).flat
    }
    files = {path: path.stat().st_ino for path in layers.iterdir()}
    assert len(files) == len(distinct) and len(shared.names()) == 1

    damaged = next(iter(files))
    intact = damaged.read_bytes()
    damaged.write_bytes(intact[:-1] + bytes([intact[-1] ^ 64]))
    assert_same(fit(trial, text, shared_stages=shared).board.best_weights[0], first, 0)
    assert [path for path in files if path.stat().st_ino != files[path]] == [damaged]
    assert damaged.read_bytes() == intact

    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    assert_same(fit(trial, text).board.best_weights[0], first, 1e-6)


@pytest.mark.parametrize("method", ["erm", "jtt"])
def test_training_starts_from_a_fitted_head(method, dino, tmp_path):
    """JTT starts twice. The rate is too low to learn anything, and the labels are noise."""
    pixels = make_pixels(tmp_path / "pixels", rows=6)
    model = {"name": dino, "lora": 2}
    trial = make_trial(method, model=model, optimizer={"lr": 1e-12}, training=FEW_STEPS)
    learner = fit(trial, pixels).loop.learner
    encoder = build_classifier(ModelSettings(name=dino), pixels, 0).encoder.double().eval()
    features = encoder(to_device(pixels.inputs("train", np.arange(6)), CPU)).detach().numpy()
    expected = fit_head(features, pixels.labels("train").label, np.ones(6), 2)
    assert_same(learner.model.head.weights[0].detach().numpy(), expected[:, :-1], 1e-6)


def test_the_head_is_a_logistic_regression_that_misses_no_rare_class():
    label = np.repeat([0, 1, 3], [6000, 2000, 3])
    labels = Labels(label, None, None, list("abcd"), [], [])
    rows, weights = sample_by_class(labels, np.arange(len(label)))
    assert np.bincount(label[rows]).tolist() == [512, 512, 0, 3]
    assert_same(np.bincount(label[rows], weights) / len(rows), np.bincount(label) / len(label))

    # For unit Gaussians at 100 and 102, the log odds are 2 (x - 101) + log(2000 / 6000).
    # The penalty shrinks them a little.
    features = np.random.default_rng(0).normal(100 + 2 * label[rows])[:, None]
    layer = fit_head(features, label[rows], weights, 4)
    slope, bias = layer[1] - layer[0]
    assert slope == pytest.approx(1.9, abs=0.2)
    assert bias + 101 * slope == pytest.approx(np.log(1 / 3), abs=0.15)
    assert 2 not in (features @ layer[:, :1].T + layer[:, 1]).argmax(1)


@pytest.mark.parametrize("part", [{"train_layers": 1}, {"lora": 2}, {"lora": 2, "train_layers": 2}])
def test_a_saved_model_holds_what_was_trained_and_loads_merged(part, bert, text, tmp_path):
    trial = make_trial("erm", model={"name": bert} | part, training=FEW_STEPS | {"evaluations": 1})
    fitted = fit(trial, text)
    fitted.save(0, Folder.at(tmp_path / "model"))
    saved = [name.removeprefix("encoder.backbone.") for name in weights(tmp_path / "model")]
    saved = [name for name in saved if not name.startswith("head.")]
    last = range(3 - part.get("train_layers", 3), 3)
    assert modules_of(saved, 3) == {f"encoder.layer.{layer}" for layer in last}
    assert all(("lora_" in name) == ("lora" in part) for name in saved)

    loaded = load_model(Folder.at(tmp_path / "model"), backbone=bert).classifier
    inputs = text.inputs("test", np.arange(6))
    assert_same(loaded(inputs), fitted.loop.learner.model.eval()(inputs))
    before = load_backbone(bert, "text").double().state_dict()
    after = loaded.encoder.backbone.state_dict()
    moved = [name for name in after if not torch.equal(before[name], after[name])]
    assert after.keys() == before.keys() and modules_of(moved, 3) == modules_of(saved, 3)


def test_a_trial_continues_exactly_from_a_small_checkpoint(bert, text, tmp_path):
    trial = make_trial("rcsv", model={"name": bert, "train_layers": 1}, training=FEW_STEPS)
    resumed = partial(fit, trial, text, checkpoints=Folder.at(tmp_path / "job"))
    assert resumed(stop_at=0).board.running
    assert b"layer.1." not in (tmp_path / "job/checkpoint.safetensors").read_bytes()
    assert_same(resumed().loop.learner.state(), fit(trial, text).loop.learner.state(), 0)


def test_a_search_is_predicted_and_exported_with_its_local_backbone(bert, text, tmp_path):
    folder, run = shutil.copytree(bert, tmp_path / "bert"), tmp_path / "run"
    overrides = {"model": {"name": str(folder), "lora": 2, "train_layers": {"choice": [1, 2]}}}
    overrides |= {"training": FEW_STEPS, "search": {"trials": 2, "seeds": 0}, "optimizer.lr": 0.01}
    overrides["resources.cpus"] = 1
    tune_here(text.folder.uri, run, ["erm"], overrides)
    described = (run / "winners/erm/model.json").read_text()
    assert str(tmp_path) not in described and "architecture" not in json.loads(described)
    texts = ["the good film .", "bad film !"]
    expected = ray_ood.load(run).predict(texts)

    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="Say where it is with --backbone"):
        ray_ood.load(run)
    assert ray_ood.load(run, backbone=moved).predict(texts).equals(expected)
    # An export is compared with the winner before it is written.
    ray_ood.export(run, out=tmp_path / "out", format="transformers", backbone=moved)
    assert not any("lora" in name for name in weights(tmp_path / "out"))


@pytest.mark.parametrize(("key", "rate"), [("train_layers", 5e-5), ("lora", 3e-4)])
def test_the_key_alone_chooses_a_backbone_and_a_higher_rate(key, rate, text):
    (study, *_) = Experiment.load(Plan.choose(text, 0, {f"model.{key}": 2}).document).studies
    planned = study.trial({})
    assert planned.model.is_partly_tuned and getattr(planned.model, key) == 2
    (written,) = parse_studies("erm", {"model": {"name": "my/encoder", key: 2}}, {})
    assert planned.optimizer.lr == written.trial({}).optimizer.lr == rate


def test_what_cannot_work_is_refused(bert, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"train_layers is 4, and .* has 3"):
        tuned(bert, "text", train_layers=4)
    albert = make_encoder(tmp_path / "albert", "albert", num_hidden_layers=2, embedding_size=8)
    with pytest.raises(UserError, match="share their weights"):
        tuned(albert, "text", train_layers=1)
    with pytest.raises(UserError, match="would freeze random weights"):
        ModelSettings.parse({"name": bert, "lora": 2, "pretrained": False}, "model")
    monkeypatch.setenv(LIMIT_VARIABLE, "lots")
    with pytest.raises(UserError, match="number of gigabytes"):
        LayerCache(Folder.at(bert))


def test_the_cache_keeps_to_its_limit_and_drops_only_idle_rows(layers, tmp_path, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, str(350 / 2**30))
    (source := Path(tmp_path, "private")).mkdir(0o700)
    a, b, c, d, e = (letter * 64 for letter in "abcde")
    cache = LayerCache(Folder.at(source))
    for key in (a, b, c, d, e):
        cache[key] = bytes(100)
    assert sorted(os.listdir(layers)) == [a, b, c]
    assert not (layers / a).stat().st_mode & 0o077

    (layers / "notes.txt").write_bytes(bytes(1000))
    for name in (a, b, "notes.txt"):
        os.utime(layers / name, (0, 0))
    cache = LayerCache(Folder.at(source))
    assert cache.get(a) == bytes(100) and cache.get(d) is None
    for key in (d, e):
        cache[key] = bytes(100)
    assert sorted(os.listdir(layers)) == [a, c, d, "notes.txt"]
