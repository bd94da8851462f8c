"""What the benchmarks share: the data, timed commands, and a result beside its target."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil
import safetensors.numpy

from ray_ood.api.tune import execute
from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import Description
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.errors import UserError
from ray_ood.io.storage import Folder
from ray_ood.models.embedding import Embedding
from ray_ood.runs.experiment import Experiment
from ray_ood.search.preflight import open_data
from ray_ood.search.steps import Request

RESNET_50 = "timm/resnet50.a1_in1k"


@dataclass(frozen=True)
class Result:
    what: str
    value: float
    detail: str
    at_least: float | None = None
    at_most: float | None = None

    def __str__(self) -> str:
        verdict = "no target"
        if self.at_least is not None:
            verdict = f"{'met' if self.value >= self.at_least else 'MISSED'}: >= {self.at_least:g}"
        if self.at_most is not None:
            verdict = f"{'met' if self.value <= self.at_most else 'MISSED'}: <= {self.at_most:g}"
        return f"{self.what}: {self.value:.3g} ({verdict}). {self.detail}"


@dataclass(frozen=True)
class Usage:
    seconds: float
    megabytes: float


def timed(*arguments: object, environment: Mapping[str, str] | None = None) -> Usage:
    """Run a Python module. Return its time, and the peak memory of its own process."""
    line, peak = [sys.executable, "-m", *map(str, arguments)], 0
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = psutil.Popen(
            line, stdout=log, stderr=log, env={**os.environ, **(environment or {})}
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{' '.join(line)} failed:\n{log.read()}")
    return Usage(time.perf_counter() - started, peak / 1e6)


def data_folder() -> Path:
    """The folder that holds `adult/`, `sst2/` and the other public datasets."""
    if folder := os.environ.get("RAY_OOD_TEST_DATA"):
        return Path(folder)
    raise UserError("Set RAY_OOD_TEST_DATA to the folder that holds adult/ and the other datasets.")


def search_here(experiment: Experiment, out: Folder) -> dict:
    resources = experiment.resources.model_copy(update={"ray": False})
    return execute(Request(replace(experiment, resources=resources), out))


@dataclass
class Bench:
    source: str | None
    scratch: Path
    # A prepared table with attributes, for `winners`.
    table: Folder | None = None
    # The cases of `faults` to run. Default: all.
    cases: list[int] | None = None
    # What `unchanged` compares the working tree with.
    commit: str = "HEAD"

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @cached_property
    def images(self) -> Dataset:
        experiment = Experiment.load("waterbirds_frozen", overrides={"source": self.source})
        return open_data(experiment)[1]

    @cached_property
    def features(self) -> Dataset:
        return self.embedded(Embedding(self.images, "facebook/dinov2-small"))

    def embedded(self, embedding: Embedding) -> Dataset:
        """In a folder of its own, since the cache's has no names and cannot be tuned on."""
        return embedding.write(Folder.at(self.folder()))

    @cached_property
    def sample(self) -> Dataset:
        """3,600 of the images, whose ResNet-50 features a CPU computes in minutes."""
        sizes, draws = {"train": 2000, "validation": 600, "test": 1000}, np.random.default_rng(0)
        rows = {s: draws.permutation(self.images.rows(s))[:size] for s, size in sizes.items()}
        return self.resample(self.images, {split: np.sort(own) for split, own in rows.items()})

    @cached_property
    def tensors(self) -> Path:
        """The features as one file of arrays, which is the quickest for a baseline to load."""
        arrays = {}
        for split in ("train", "validation"):
            labels = self.features.labels(split)
            arrays[f"{split}.x"] = self.features.inputs(split, np.arange(len(labels)))
            arrays[f"{split}.y"], arrays[f"{split}.group"] = labels.label, labels.group
        safetensors.numpy.save_file(arrays, self.scratch / "features.safetensors")
        return self.scratch / "features.safetensors"

    def resample(
        self,
        dataset: Dataset,
        rows: Mapping[str, np.ndarray],
        inputs: Mapping[str, np.ndarray] | None = None,
    ) -> Dataset:
        """A dataset of these rows of each split; with `inputs`, of those in place of their own."""

        def chunks():
            for split, chosen in rows.items():
                labels, table = dataset.labels(split), dataset.columns(split, ["name", *views])
                for part in np.array_split(chosen, len(chosen) // 4096 + 1):
                    if dataset.manifest.inputs.kind == "images":
                        columns = {view: table[view].take(part).to_pylist() for view in views}
                    else:
                        columns = {view: dataset.viewed(view).inputs(split, part) for view in views}
                    if inputs:
                        columns[dataset.view] = inputs[split][part]
                    names = table["name"].take(part).to_pylist()
                    yield Rows(split, names, columns, labels.label[part], labels.attribute[part])

        views = list(dataset.manifest.inputs.views)
        source = Source(Description.model_validate(dict(dataset.manifest)), chunks())
        return write_dataset(source, Folder.at(self.folder()))
