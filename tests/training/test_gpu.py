"""Training, embedding and prediction on a pretend GPU. `benchmarks/gpu` uses a real one."""

import io
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image

import ray_ood
from ray_ood.data.feed import read_here
from ray_ood.io.storage import Folder
from ray_ood.methods import METHODS
from ray_ood.models import gpu_decoding, hardware
from ray_ood.models.backbones import load_backbone
from ray_ood.models.backbones.base import FrozenBackbone
from ray_ood.models.hardware import pick_device
from ray_ood.training.context import JobContext
from ray_ood.training.contract.subject import ShortLoop, Subject
from ray_ood.training.forward import DistContext
from tests.pretend_gpu import pretend_gpu
from tests.support import (
    assert_same,
    make_bert,
    make_images,
    make_loop,
    make_text,
    make_trial,
    make_vit,
    tune_here,
)

BRIEF = {"training.steps": 2, "training.evaluations": 1, "training.precision": "float32"}
TWO_STEPS = {"steps": 2, "batch_size": 3, "evaluations": 1, "precision": "float32"}
RESNET = {"name": "timm/test_resnet", "pretrained": False, "image_size": 32}
# Methods fit these before their first step, many times over.
FEWER_FITS = {"dfr": {"heads": 1}, "xrm": {"twin_steps": 5}}
T4 = (7, 5)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("gpu")


@pytest.fixture(scope="module")
def images(home):
    return make_images(home / "images", rows=12)


@pytest.fixture(scope="module")
def text(home):
    return make_text(home / "text")


@pytest.fixture(scope="module")
def bert(home):
    return make_bert(home / "bert")


def on_gpu(**options):
    return JobContext(DistContext(device=pick_device(1)), **options)


def waits_in_steps(loop, gpu):
    """Run a loop. Return the waits from each step's batch until it is taken and checkpointed."""
    batches, pause, waits = loop.batches, loop._pause, []

    def watched(*arguments):
        steps = batches(*arguments)
        first = next(steps)
        gpu.waits.clear()  # A stage may wait as it begins.
        yield first
        yield from steps

    def evaluate(index, step, *arguments, **options):
        waits.extend(gpu.waits if step else ())
        pause(index, step, *arguments, **options)
        gpu.waits.clear()

    loop.batches, loop._pause = watched, evaluate
    loop.run()
    assert gpu.calls and all(p.device == gpu.device for p in loop.learner.model.parameters())
    return waits


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: np.asarray(x),
    ],
)
def test_the_pretend_gpu_refuses_mixed_devices(call):
    with pretend_gpu(), pytest.raises((RuntimeError, TypeError), match="on the GPU"):
        call(torch.ones(3, device="cuda"))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x.long().bincount(),
        lambda x: x.cpu(),
        lambda x: x.new_tensor([1.0]),
        lambda x: torch.ones(3).to(x.device, non_blocking=True),
    ],
)
def test_the_pretend_gpu_notices_a_wait(call):
    with pretend_gpu() as gpu:
        values = hardware.send(torch.ones(3), gpu.device)
        assert not gpu.waits
        call(values)
    assert len(gpu.waits) == 1


@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_the_cpus_steps_and_never_waits_in_one(method, home, tmp_path):
    subject = Subject.of(method, FEWER_FITS.get(method, {}), Folder.at(home))
    for setup in (subject.setups[0], subject.setups[-1]):
        trial, data = subject.trial(setup, subject.inside() | BRIEF), subject.data(setup)
        trials = [trial] * (2 if trial.packs else 1)
        expected = ShortLoop(trials, data).finish().learner.weights(0)
        saving = {"checkpoints": Folder.at(tmp_path / setup.model), "checkpoint_seconds": 0}
        with pretend_gpu() as gpu:
            loop = ShortLoop(trials, data, on_gpu(**saving if trial.packs else {}))
            assert not (waits := waits_in_steps(loop, gpu)), waits[0]
            assert_same(loop.learner.weights(0), expected, 1e-5)
    with pretend_gpu("mps"):
        ShortLoop(trials, data, on_gpu()).finish()


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("rcsv", {"class_weights": "uniform", "training": {"micro_batch": 4}}),
        ("rcsv_u", {"quantile": 0.2}),
        ("rcsv_u", {"quantile": 0.2, "tails": "centroids"}),
        ("rcsv_u", {"absent_groups": "zero"}),
        ("irm", {"l2": 0.1}),
        ("ail", {"clustering": "gaussian_mixture", "penalty": "vrex"}),
    ],
)
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_other_settings_run_on_both_kinds_of_gpu(method, settings, kind, home):
    subject = Subject.of(method, settings, Folder.at(home))
    setup = subject.setups[0]
    with pretend_gpu(kind) as gpu:
        loop = ShortLoop([subject.trial(setup, BRIEF)], subject.data(setup), on_gpu())
        waits = waits_in_steps(loop, gpu)
    # Apple's GPU shares the host's memory, so its copies are not queued.
    assert not waits or kind == "mps", waits[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet", "vit", "bert"])
def test_a_backbone_takes_the_cpus_steps_and_never_waits_in_one(name, images, text, bert, home):
    model = RESNET if name == "resnet" else {"name": bert if name == "bert" else make_vit(home)}
    trial = make_trial("rcsv", model=model, training=TWO_STEPS)
    data = text if name == "bert" else images
    expected = make_loop(trial, data).run().best_weights[0]
    with pretend_gpu() as gpu, mock.patch.object(gpu_decoding, "_measure", return_value=False):
        loop = make_loop(trial, data, context=on_gpu())
        assert not (waits := waits_in_steps(loop, gpu)), waits[0]
    assert_same(loop.board.best_weights[0], expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_search_embeds_packs_and_predicts_on_a_gpu(kind, text, bert, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_OOD_CACHE", str(tmp_path / "cache"))
    overrides = {"embed.backbone": bert, "training.steps": 4, "search": {"trials": 6, "seeds": 0}}
    rows = [{"text": "good film ."}, {"text": "the the bad film !"}]
    with pretend_gpu(kind) as gpu:
        tune_here(text.folder.uri, tmp_path / "run", ["rcsv"], overrides | {"resources.gpus": 1})
        searched, scored = gpu.calls, ray_ood.predict(tmp_path / "run", pd.DataFrame(rows))
        assert 0 < searched < gpu.calls
    on_cpu = ray_ood.predict(tmp_path / "run", pd.DataFrame(rows))
    assert list(scored["probability_yes"]) == pytest.approx(on_cpu["probability_yes"], abs=0.05)


def test_float64_stays_off_apples_gpu(features):
    with pretend_gpu("mps") as gpu:
        make_loop(make_trial("erm", training={"steps": 2}), features, context=on_gpu()).run()
    assert not gpu.calls


def test_cudnn_times_its_algorithms_while_a_loop_runs(features):
    seen = []
    context = JobContext(evaluated=lambda progress: seen.append(torch.backends.cudnn.benchmark))
    make_loop(make_trial("erm"), features, context=context).run()
    assert seen == [True] * 4 and not torch.backends.cudnn.benchmark


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_t4_trains_in_float16_and_skips_a_step_that_overflows(optimizer, text, bert):
    def trial(steps, precision):
        training = TWO_STEPS | {"steps": steps, "precision": precision}
        optimizing = {"name": optimizer, "lr": 0.01}
        return make_trial("erm", model={"name": bert}, optimizer=optimizing, training=training)

    def take(loop, numbers):
        loop.learner.begin(loop.stages[0])
        for step, forward in loop.batches(0, numbers):
            loop.backward(loop.stages[0], step, forward)
            if step.index == 0:
                loop.learner.model.head.biases[0].grad.fill_(torch.inf)
            loop.learner.step(step.index, 3)

    plain = make_loop(trial(3, "float32"), text)
    take(plain, range(1, 3))
    with pretend_gpu(capability=T4) as gpu:
        loop = make_loop(trial(3, "auto"), text, context=on_gpu())
        gpu.waits.clear()
        assert loop.precision == "float16"
        take(loop, range(3))
        assert not gpu.waits, gpu.waits[0]
        assert_same(loop.learner.weights(0), plain.learner.weights(0), 1e-4)
        resumed = make_loop(trial(3, "auto"), text, context=on_gpu()).learner
        resumed.load(loop.learner.state(), loop.stages[0])
        assert resumed.scaler.get_scale() == 2**15


@pytest.mark.parametrize(
    ("capability", "rounded", "expected"),
    [
        (T4, 1.001, "float16"),
        (T4, torch.inf, "float32"),
        ((6, 0), 1.0, "auto"),
        ((8, 0), 1.0, "auto"),
    ],
)
def test_float16_is_for_tensor_cores_and_networks_that_bear_it(capability, rounded, expected):
    def probe():
        return torch.full((4,), rounded if torch.is_autocast_enabled("cuda") else 1.0)

    with pretend_gpu(capability=capability) as gpu:
        assert hardware.fastest_precision("auto", gpu.device, probe) == expected


def test_rows_that_overflow_in_float16_are_embedded_again(bert):
    backbone, texts = load_backbone(bert, "text"), np.array([["good"], ["bad"], ["film"]], object)
    expected = FrozenBackbone(backbone, torch.device("cpu"), "float32")(texts)["class_token"]

    def overflow(module, inputs, views):
        spoilt = len(inputs[0]) == 3 and torch.is_autocast_enabled("cuda")
        return {name: view / 0 if spoilt else view for name, view in views.items()}

    backbone.register_forward_hook(overflow)
    with pretend_gpu(capability=T4) as gpu:
        frozen = FrozenBackbone(backbone, gpu.device, "auto")
        frozen(texts[:2])
        assert frozen.precision == "float16"
        np.testing.assert_allclose(frozen(texts)["class_token"], expected, atol=1e-5)


@pytest.fixture
def nvjpeg(monkeypatch):
    """torchvision's decoder for the CPU stands in for that of the GPU."""
    import torchvision

    real = torchvision.io.decode_jpeg

    def decode(contents, mode, device):
        with warnings.catch_warnings(action="ignore"):
            return [image.to(device) for image in real(contents, mode=mode)]

    monkeypatch.setattr(torchvision.io, "decode_jpeg", decode)
    monkeypatch.setattr(gpu_decoding, "_gpu_is_faster", {})


@pytest.mark.parametrize("augment", [False, True])
def test_the_gpu_decodes_and_augments_as_pillow_does(augment, images, nvjpeg, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 255, (40, 50, 3), np.uint8)
    turned, files = Image.Exif(), []
    turned[ExifTags.Base.Orientation] = 6
    for mode, kind, options in [
        ("RGB", "JPEG", {}),
        ("L", "JPEG", {}),
        ("RGB", "JPEG", {"exif": turned}),
        ("CMYK", "JPEG", {}),
        ("RGBA", "PNG", {}),
    ]:
        Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), kind, **options)
        files.append(file.getvalue())
    monkeypatch.setattr(type(images), "stored", lambda *_: files)
    draws = np.random.default_rng(1).random((5, 3)) if augment else None
    block = ("train", np.arange(5), draws)
    with pretend_gpu() as gpu:
        (decoded,) = gpu_decoding.read_on_gpu(gpu.device, images, [block])
        assert decoded.is_cuda
        assert np.abs(decoded.cpu().numpy().astype(int) - images.inputs(*block)).max() <= 1


@pytest.mark.parametrize(
    ("gpu_seconds", "shift", "uses_gpu"), [(1, 0, True), (3, 0, False), (1, 9, False)]
)
def test_the_gpu_decodes_only_if_it_is_faster_and_agrees(
    gpu_seconds, shift, uses_gpu, images, nvjpeg, monkeypatch
):
    # The CPU takes 8 seconds, which its 4 threads make 2.
    clock, decode = iter([0, gpu_seconds, gpu_seconds + 8]), gpu_decoding.decode_on
    monkeypatch.setattr(gpu_decoding, "time", mock.Mock(perf_counter=clock.__next__))
    monkeypatch.setattr(gpu_decoding, "decode_on", lambda *given: decode(*given) + shift)
    with pretend_gpu() as gpu:
        read = gpu_decoding.fastest_reader(read_here, 4, gpu.device)
        (pixels,) = read(images, [("train", np.arange(2), None)])
    assert isinstance(pixels, torch.Tensor) == uses_gpu
