"""Whether the GPU computes what the CPU does."""

import copy
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

import ray_ood
from benchmarks.gpu.setup import Setup
from benchmarks.harness import Result
from ray_ood.io.storage import Folder
from ray_ood.methods import METHODS
from ray_ood.models.backbones import load_backbone
from ray_ood.models.backbones.base import FrozenBackbone
from ray_ood.models.gpu_decoding import decode_on
from ray_ood.training.contract.subject import ShortLoop, Subject, Trace, trace

CPU = torch.device("cpu")
# Fits that run on the CPU in any case.
_FEWER_FITS = {"dfr": {"heads": 2}, "xrm": {"twin_steps": 50}}


def _forbid_waits(device: torch.device, forbid: bool) -> None:
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error" if forbid else "default")


class _StrictLoop(ShortLoop):
    """torch raises if the host waits for the GPU between a stage's first batch and its scoring."""

    def batches(self, index: int, steps: range) -> Iterator:
        for batch in super().batches(index, steps):
            _forbid_waits(self.distributed.device, True)
            yield batch

    def _pause(self, *arguments: object, **options: object) -> None:
        _forbid_waits(self.distributed.device, False)
        super()._pause(*arguments, **options)


def _gap(actual: Trace, expected: Trace) -> float:
    """The largest difference, as a share of its tensor's largest value or of 1."""
    gaps = []
    for name, values in expected.items():
        if values.numel():
            ours, theirs = actual[name].cpu().double(), values.double()
            # A method's state may be infinite, as SWAD's threshold is until its average starts.
            difference = (ours - theirs).masked_fill(ours == theirs, 0).abs().max()
            gaps.append(difference / max(1, theirs.nan_to_num(posinf=0, neginf=0).abs().max()))
    return float(torch.stack(gaps).max())


def methods(setup: Setup) -> Iterator[Result]:
    """Raw gradients and last weights, with every model that a method accepts. Heads are packed."""
    precision, most = ("float32", 1e-3) if setup.device.type == "mps" else ("float64", 1e-6)
    for name in METHODS:
        subject = Subject.of(name, _FEWER_FITS.get(name, {}), Folder.at(setup.scratch / "methods"))
        gaps = []
        for model in subject.setups:
            trial = subject.trial(model, subject.inside() | {"training.precision": precision})
            trials, data = [trial] * (2 if trial.packs else 1), subject.data(model)
            try:
                traced = trace(_StrictLoop(trials, data, setup.context()))
            finally:
                _forbid_waits(setup.device, False)
            gaps.append(_gap(traced, trace(ShortLoop(trials, data))))
        detail = f"In {precision}: {', '.join(map(str, subject.setups))}."
        yield Result(f"{name}, against the CPU", float(np.max(gaps)), detail, at_most=most)


def backbones(setup: Setup) -> Iterator[Result]:
    """Their features in the GPU's own precision, against the CPU's in float32."""
    for title, name, data in (
        (setup.sizes.resnet, setup.resnet["name"], setup.photos),
        ("BERT", setup.bert, setup.texts),
    ):
        backbone = load_backbone(name, data.manifest.inputs.kind, pretrained=False)
        inputs = data.inputs("train", np.arange(4))
        expected = FrozenBackbone(copy.deepcopy(backbone), CPU, "float32")(inputs)
        actual, norm = FrozenBackbone(backbone, setup.device, "auto")(inputs), np.linalg.norm
        gap = np.max([norm(actual[view] - exact) / norm(exact) for view, exact in expected.items()])
        yield Result(f"{title}'s features, against the CPU", gap, "Of their length.", at_most=0.05)


def decoding(setup: Setup) -> Iterator[Result]:
    if setup.device.type == "mps":
        return
    block = ("train", np.arange(8), np.random.default_rng(0).random((8, 3)))
    pixels = decode_on(setup.device, setup.photos, block).cpu().numpy().astype(int)
    gap = np.abs(pixels - setup.photos.inputs(*block)).mean()
    yield Result("Decoded pixels, against Pillow's", gap, "Of 255. Above 1, Pillow is used.")


def search(setup: Setup) -> Iterator[Result]:
    """A whole search that embeds texts and trains packs, and then `predict`."""
    overrides = {
        "embed.backbone": setup.bert,
        "training.steps": 50,
        "search": {"trials": 8, "seeds": 1},
        "resources": {"ray": False, "gpus": int(setup.device.type != "cpu")},
    }
    out, data = setup.scratch / "run", setup.texts
    ray_ood.tune(data.folder.uri, out=out, methods=["rcsv"], overrides=overrides, verbose=False)
    texts = data.inputs("test", np.arange(data.rows("test")))[:, 0]
    probabilities = ray_ood.predict(out, pd.DataFrame({"text": texts}))["probability_1"]
    missing = int((~probabilities.between(0, 1)).sum())
    yield Result("Rows that a search's winner fails to score", missing, "", at_most=0)
