"""What a search will cost, from a few timed steps of each study on this machine."""

import importlib
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ray_ood.config.sections import HEADS, SearchSettings
from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.evaluation.selection import RULES
from ray_ood.io.storage import Folder
from ray_ood.methods.step import RowFunction, Share
from ray_ood.methods.xrm import MOST_ROWS
from ray_ood.models.backbones.base import FrozenBackbone, to_device
from ray_ood.models.embedding import Embedding
from ray_ood.runs.experiment import Experiment
from ray_ood.search import finalists
from ray_ood.search.resources import wave_size
from ray_ood.training.family import family_of
from ray_ood.training.forward import DistContext, SplitForward
from ray_ood.training.loop import JobContext, Loop
from ray_ood.training.scoreboard import SHARE_OF_STEPS
from ray_ood.training.study import Study
from ray_ood.training.trial import TrialConfig

_TIMED_SECONDS = 0.3
_EMBEDDED_ROWS, _STAND_IN_ROWS = 8, 4096
# A pass over a whole split is timed on this many rows.
_HEAD_ROWS, _BACKBONE_ROWS = 4096, 16
# Methods that repeat a fit many times: the setting that counts the repeats, and how many are timed.
TIMED_REPEATS = {"dfr": ("heads", 1), "xrm": ("twin_steps", 100)}

Result = TypeVar("Result")


@dataclass(frozen=True)
class Cost:
    """What is left of a study. Seconds are of one process, with this one's threads and device."""

    trials: int
    steps: int
    # In all, with those of the fresh seeds.
    seconds: float
    seeds: int
    seed_seconds: float
    # If nothing is pruned or packed: the trainings that are left, and the seconds of the longest.
    most_trainings: int
    longest_seconds: float


@dataclass(frozen=True)
class _JobCost:
    steps: int
    # Seconds of steps and evaluations, and of what stages do before their first step.
    training: float
    fitting: float


@dataclass(frozen=True)
class _SampledSplits(SplitForward):
    """Runs a function on a few rows of a split, and repeats their outputs for the others."""

    # For each pass: the split, and the seconds that it took in all and for each row.
    passes: list[tuple[str, float, float]] = field(default_factory=list)
    rows: int = _HEAD_ROWS

    @torch.no_grad()
    def map(self, function: RowFunction, split: str = "train") -> Tensor:
        began, dataset, device = _now(), self.feed.dataset, self.distributed.device
        total = dataset.rows(split)
        rows = np.arange(min(total, self.rows))
        inputs, ids = dataset.inputs(split, rows), torch.from_numpy(rows).to(device)
        read = _now()
        outputs = function(Share(to_device(inputs, device), ids, ids)).float()
        each = (_now() - read) / len(rows)
        outputs = outputs.index_select(-2, torch.arange(total, device=device) % len(rows))
        self.passes.append((split, _now() - began, each))
        return outputs


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def fitted_rows_ratio(real: Dataset, timed: Dataset, split: str) -> float:
    """How many times more rows a fit on the real data takes than one on its stand-in."""
    return min(real.rows(split), MOST_ROWS) / min(timed.rows(split), MOST_ROWS)


def _seconds_each(work: Iterator[object]) -> float:
    """The first piece of work warms up, and counts only if it is the last."""
    marks = [time.perf_counter()]
    for _ in work:
        marks.append(_now())
        if len(marks) > 2 and marks[-1] - marks[1] > _TIMED_SECONDS:
            break
    return float(np.median(np.diff(marks)[1:] if len(marks) > 2 else marks[-1] - marks[0]))


def _with_fewer_repeats(trial: TrialConfig) -> tuple[TrialConfig, float]:
    """A trial that is quicker to time, and how many times longer the real one's fits take."""
    if trial.method_name not in TIMED_REPEATS:
        return trial, 1.0
    importlib.import_module("sklearn.linear_model")  # Else the first fit is timed with its import.
    name, most = TIMED_REPEATS[trial.method_name]
    asked = getattr(trial.config, name)
    fewer = replace(trial, settings={**trial.settings, name: min(asked, most)})
    return fewer, asked / min(asked, most)


def _job(
    trial: TrialConfig, members: int, timed: Dataset, real: Dataset, distributed: DistContext
) -> _JobCost:
    (first, repeats), rows = _with_fewer_repeats(trial), real.rows("train")
    loop = Loop([first] * members, timed, RULES["accuracy"], context=JobContext(distributed))
    longer = first.training.total_steps(rows) / loop.learner.method.task.steps
    fitted_on = "validation" if first.method.fitted_on_validation() else "train"

    def begin(index: int) -> float:
        """Such as DFR's fits, XRM's twins, or JTT's pass over the training rows."""
        if (work := loop.stages[index].begin) is None:
            return 0.0
        sample = _HEAD_ROWS if first.model.name in HEADS else _BACKBONE_ROWS
        splits = _SampledSplits(**vars(loop.whole), rows=sample)
        began = _now()
        work(splits)
        fits = _now() - began - sum(seconds for _, seconds, _ in splits.passes)
        passes = sum(each * real.rows(split) for split, _, each in splits.passes)
        return passes + fits * repeats * fitted_rows_ratio(real, timed, fitted_on)

    def steps(index: int) -> Iterator[None]:
        stage, length = loop.stages[index], loop.lengths[index]
        loop.learner.begin(stage)
        for step, forward in loop.batches(index, range(length)):
            loop.backward(stage, step, forward)
            loop.learner.step(step.index, length)
            yield

    def evaluations() -> Iterator[object]:
        with torch.no_grad():
            yield from (loop.learner.model(batch) for batch in itertools.repeat(inputs))

    lengths = [n * (longer if loop.stages[i].selects else 1) for i, n in enumerate(loop.lengths)]
    training = fitting = 0.0
    for index, length in enumerate(lengths):
        fitting += begin(index)
        training += length and length * _seconds_each(steps(index))
    batch = min(first.training.rows_per_batch(rows), timed.rows("validation"))
    inputs = to_device(loop.dataset.inputs("validation", np.arange(batch)), distributed.device)
    batches = first.training.evaluations * real.rows("validation") / batch
    training += batches * _seconds_each(evaluations())
    return _JobCost(round(sum(lengths)), training, fitting)


def study_cost(
    study: Study,
    experiment: Experiment,
    timed: Dataset,
    real: Dataset,
    distributed: DistContext,
    done: int,
    seeds_done: int | None,
) -> Cost:
    """At the study's defaults. `timed` is `real`, or stands in for its embedding.

    `done` counts the trials that have ended, and `seeds_done` the seeds of a stored winner.
    """
    search, trial = experiment.search, study.trial(study.defaults())
    budget = study.budget(search.trials)
    limit = family_of(trial.model).pack_limit(trial, timed) if search.pack else 1
    members = min(limit, wave_size(budget, limit, slots=1))
    alone = _job(trial, 1, timed, real, distributed)
    pack = _job(trial, members, timed, real, distributed) if members > 1 else alone
    training = pack.training
    if search.prune and budget > 4:
        # A pack runs to its end while any member does.
        training = max(training * SHARE_OF_STEPS, alone.training if members > 1 else 0)
    left = max(0, budget - done)
    # XRM's trials share their twins, but each fresh seed has its own.
    shares_fits = trial.method_name == "xrm"
    fitting = alone.fitting * bool(left) if shares_fits else pack.fitting * left / members
    searching = math.ceil(left / members) * training + fitting

    seeds = (
        0 if not left and seeds_done is not None and seeds_done >= search.seeds else search.seeds
    )
    jobs = seeds
    if left or seeds or seeds_done is None:
        jobs += math.ceil((search.average - 1) / limit) * (search.seeds + 1)
    final_seeds = jobs * (alone.training + alone.fitting)
    most = left + (search.average * (search.seeds + 1) if left or jobs else 0)
    most += most and _most_finalist_trainings(budget, search.finalists)
    longer = max(_rows_trained(t, real) for t in study.extremes()) / _rows_trained(trial, real)
    longest = alone.training * max(1, longer) + alone.fitting
    return Cost(left, alone.steps, searching + final_seeds, seeds, final_seeds, most, longest)


def _rows_trained(trial: TrialConfig, dataset: Dataset) -> int:
    rows = dataset.rows("train")
    return trial.training.total_steps(rows) * trial.training.rows_per_batch(rows)


def _most_finalist_trainings(budget: int, asked: int | None) -> int:
    affordable = int(finalists.SHARE_OF_STEPS * (budget + SearchSettings().seeds))
    return math.prod(finalists.shape(budget, affordable, asked))


def with_stand_in(
    embedding: Embedding, distributed: DistContext, use: Callable[[Dataset], Result]
) -> tuple[float, Result]:
    """The seconds that embedding will take, and what `use` makes of random features like its."""
    dataset, generator = embedding.dataset, np.random.default_rng(0)
    backbone = FrozenBackbone(embedding.load_backbone(), distributed.device, embedding.precision)
    inputs = dataset.inputs("train", generator.choice(dataset.rows("train"), _EMBEDDED_ROWS))
    views = {name: view.shape[1:] for name, view in backbone(inputs[:1]).items()}
    each = _seconds_each(map(backbone, itertools.repeat(inputs))) / _EMBEDDED_ROWS
    chunks = []
    for split in ("train", "validation", "test"):
        labels = dataset.labels(split)
        # One row of each group, and then any.
        rows = np.unique(np.stack([labels.label, labels.group]), axis=1, return_index=True)[1]
        rows = np.union1d(rows, generator.permutation(len(labels))[:_STAND_IN_ROWS])
        features = {name: generator.standard_normal((len(rows), *s)) for name, s in views.items()}
        attribute, environment = (
            None if c is None else c[rows] for c in (labels.attribute, labels.environment)
        )
        chunks.append(
            Rows(split, [""] * len(rows), features, labels.label[rows], attribute, environment)
        )
    changed = {"inputs": Inputs(kind="features", views=views)}
    description = Description.model_validate(dict(dataset.manifest) | changed)
    with tempfile.TemporaryDirectory() as scratch:
        stand_in = write_dataset(Source(description, chunks), Folder.at(Path(scratch, "data")))
        return each * embedding.rows_left(), use(stand_in)
