"""Steps of ray-ood beside those of plain PyTorch, with the same data, precision and optimiser."""

import contextlib
import shutil
import subprocess
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks import generated
from benchmarks.baselines import plain_gpu
from benchmarks.gpu.setup import Setup
from benchmarks.harness import Result
from ray_ood.data.dataset import Dataset
from ray_ood.evaluation.selection import RULES
from ray_ood.models.backbones import load_backbone
from ray_ood.models.backbones.base import FrozenBackbone
from ray_ood.models.embedding import embed_blocks
from ray_ood.models.hardware import Arithmetic, has_bfloat16, tuned_convolutions
from ray_ood.training.loop import Loop
from ray_ood.training.study_parsing import parse_studies

_FEWEST_STEPS, _EMBEDDED_ROWS, _HEAD_BATCH = 3, 64, 128


class _Enough(Exception):
    pass


@dataclass
class _Stopwatch:
    """Call `tick` after each step. It warms up for a third of `seconds`, times, and then raises."""

    setup: Setup
    timing: bool = False
    steps: int = 0
    since: float = 0.0
    sampler: subprocess.Popen | None = None
    # The results: seconds for a step, and the share of the time in which the GPU ran a kernel.
    each: float = np.nan
    busy: float | None = None

    def _now(self) -> float:
        if self.setup.device.type != "cpu":
            getattr(torch, self.setup.device.type).synchronize()
        return time.perf_counter()

    def tick(self, *_: object) -> None:
        self.steps += 1
        if not self.timing and self.steps <= _FEWEST_STEPS:
            self.since = self._now()  # The first steps choose cuDNN's algorithms.
        wanted = self.setup.sizes.seconds / (1 if self.timing else 3)
        if self.steps < _FEWEST_STEPS or time.perf_counter() - self.since < wanted:
            return
        if self.timing:
            self.each = (self._now() - self.since) / self.steps
            raise _Enough
        if self.setup.device.type == "cuda" and shutil.which("nvidia-smi"):
            gpu = f"--id=GPU-{torch.cuda.get_device_properties(self.setup.device).uuid}"
            query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "250"]
            self.sampler = subprocess.Popen(["nvidia-smi", gpu, *query], stdout=subprocess.PIPE)
        self.timing, self.steps, self.since = True, 0, self._now()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with contextlib.suppress(_Enough), tuned_convolutions():
                yield
        finally:
            if self.sampler:
                self.sampler.terminate()
                samples = [int(n) for n in self.sampler.communicate()[0].split() if n.isdigit()]
                self.busy = float(np.mean(samples)) / 100 if samples else None


def _time(setup: Setup, steps: Iterable[object]) -> _Stopwatch:
    watch = _Stopwatch(setup)
    with watch.running():
        for _ in steps:
            watch.tick()
    return watch


def _time_loop(
    setup: Setup, data: Dataset, model: dict, batch: int, members: int = 1
) -> tuple[_Stopwatch, torch.dtype]:
    """The real loop. Also returns the precision that it chose."""
    training = {"steps": 10**7, "batch_size": batch, "evaluations": 1}
    training["augment"] = data.manifest.inputs.kind == "images"
    entry = {"model": model, "training": training, "optimizer": {"lr": 1e-5}}
    trial, watch = parse_studies("erm", entry, {})[0].trial({}), _Stopwatch(setup)
    context = setup.context(report=watch.tick, report_seconds=0)
    loop = Loop([trial] * members, data, RULES["accuracy"], context=context)
    with watch.running():
        loop.run()
    return watch, _dtype(loop.precision, setup.device)


def _dtype(precision: Arithmetic, device: torch.device) -> torch.dtype:
    if precision == "auto":
        return torch.bfloat16 if has_bfloat16(device) else torch.float32
    return getattr(torch, precision)


def _compare(
    setup: Setup, what: str, ours: _Stopwatch, plain: float, least_busy: float | None = 0.9
) -> Iterator[Result]:
    """The targets are for an NVIDIA GPU."""
    detail = f"{1000 * ours.each:.2f} ms against {1000 * plain:.2f} ms."
    most = 1.05 if setup.device.type == "cuda" else None
    yield Result(f"{what}, over plain PyTorch's", ours.each / plain, detail, at_most=most)
    if ours.busy is not None:
        yield Result("  The GPU's busy share", ours.busy, "By nvidia-smi.", at_least=least_busy)


def _plain_photos(setup: Setup, batch: int) -> Iterator:
    files = setup.scratch / "photos/files"
    return plain_gpu.photos(files, setup.sizes.side, batch, setup.threads, setup.device)


def resnet(setup: Setup) -> Iterator[Result]:
    """Both read the same JPEG files, and train batch norm."""
    name, batch = setup.sizes.resnet, setup.sizes.image_batch
    ours, dtype = _time_loop(setup, setup.photos, setup.resnet, batch)
    model = plain_gpu.resnet(name, setup.device)
    plain = _time(setup, plain_gpu.train(model, model, _plain_photos(setup, batch), dtype))
    yield from _compare(setup, f"A {name} step on {batch} images in {dtype}", ours, plain.each)


def bert(setup: Setup) -> Iterator[Result]:
    batch, data = setup.sizes.text_batch, setup.texts
    ours, dtype = _time_loop(setup, data, {"name": setup.bert}, batch)
    texts = data.inputs("train", np.arange(data.rows("train")))[:, 0].tolist()
    plain = _time(setup, plain_gpu.train_bert(setup.bert, texts, batch, setup.device, dtype))
    yield from _compare(setup, f"A BERT step on {batch} texts in {dtype}", ours, plain.each)


def embed(setup: Setup) -> Iterator[Result]:
    """The pass over the rows that `embed` makes, without writing its cache."""
    name, data = setup.sizes.resnet, setup.photos
    batch = min(_EMBEDDED_ROWS, setup.sizes.image_batch)
    backbone = load_backbone(f"torchvision/{name}", "images", pretrained=False)
    backbone.architecture["size"] = [setup.sizes.side] * 2
    frozen = FrozenBackbone(backbone, setup.device, "auto")
    blocks = [("train", rows, None) for rows in np.arange(data.rows("train")).reshape(-1, batch)]
    ours = _time(setup, embed_blocks(frozen, data, blocks * 10_000, setup.threads))
    model, dtype = plain_gpu.resnet(name, setup.device), _dtype(frozen.precision, setup.device)
    plain = _time(setup, plain_gpu.embed(model, _plain_photos(setup, batch), dtype))
    yield from _compare(setup, f"Embedding {batch} images in {dtype}", ours, plain.each)


def pack(setup: Setup) -> Iterator[Result]:
    """Against as many steps of one head. So little arithmetic cannot keep a GPU busy."""
    members, rows = setup.sizes.members, 4096
    data = generated.features(setup.scratch / "features", rows, setup.sizes.width)
    ours, _ = _time_loop(setup, data, {"name": "linear"}, _HEAD_BATCH, members)
    features = torch.tensor(data.inputs("train", np.arange(rows))).to(setup.device)
    plain = members * _time(setup, plain_gpu.train_head(features, _HEAD_BATCH)).each
    yield from _compare(setup, f"A step of {members} packed heads", ours, plain, least_busy=None)
