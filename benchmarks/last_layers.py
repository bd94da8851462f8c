"""A trial that trains the last 2 of a MiniLM's 12 layers, beside one that trains all of it."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sklearn.linear_model  # noqa: F401  # Else the first trial is timed with this import.
import torch

from benchmarks import generated
from benchmarks.harness import Bench, Result
from ray_ood.backend import cluster
from ray_ood.config.sections import ModelSettings
from ray_ood.data.dataset import Dataset
from ray_ood.evaluation.selection import RULES
from ray_ood.io.storage import Folder
from ray_ood.models.classifier import build_classifier
from ray_ood.training.context import JobContext
from ray_ood.training.family import TorchFamily
from ray_ood.training.study_parsing import parse_studies

# A generated word is about two tokens.
MODEL, ROWS, WORDS = "sentence-transformers/all-MiniLM-L12-v2", 96, 24
TRAINING = {"epochs": 3, "batch_size": 32, "evaluations": 3}


@dataclass(frozen=True)
class _Cost:
    cpu: float
    wall: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.cpu:.1f} s of CPU, {self.wall:.1f} s in all, {self.megabytes:.0f} MB saved"


def _trial(data: Dataset, run: Folder, seed: int, **model: Any) -> _Cost:
    """All of a trial: building its model, its steps, its evaluations, and saving."""
    entry = {"model": {"name": MODEL} | model, "training": TRAINING | {"seed": seed}}
    trial, context = parse_studies("erm", entry, {})[0].trial({}), JobContext(shared_stages=run)
    cpu, wall = time.process_time(), time.perf_counter()
    TorchFamily().fit([trial], data, RULES["accuracy"], None, context, None).save(0, run / "model")
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    return _Cost(cpu, wall, len(run.read("model/model.safetensors")) / 1e6)


def measure(bench: Bench) -> Iterator[Result]:
    data, run = generated.texts(bench.folder(), ROWS, WORDS), Folder.at(bench.folder())
    torch.set_num_threads(1)
    build_classifier(ModelSettings(name=MODEL), data, 0)  # A process loads a backbone once.
    with cluster.environment({"RAY_OOD_CACHE": str(bench.folder())}):
        first, later = (_trial(data, run, seed, train_layers=2) for seed in (0, 1))
        whole = _trial(data, run, 0)
    what = "CPU time of a trial on the last 2 of 12 layers, over a whole fine-tuning's"
    yield Result(what, later.cpu / whole.cpu, f"{later}; against {whole}.", at_most=0.25)
    what = "The same for the first trial, which also fills the cache and fits the head"
    yield Result(what, first.cpu / whole.cpu, f"{first}.")
