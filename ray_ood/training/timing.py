"""What one job will cost, from a few timed steps of its loop."""

import importlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ray_ood.config.sections import HEADS
from ray_ood.data.dataset import Dataset
from ray_ood.evaluation.selection import RULES
from ray_ood.methods.step import RowFunction, Share
from ray_ood.methods.xrm import MOST_ROWS
from ray_ood.models.backbones.base import to_device
from ray_ood.training.context import JobContext
from ray_ood.training.forward import DistContext, SplitForward
from ray_ood.training.loop import Loop
from ray_ood.training.trial import TrialConfig

_TIMED_SECONDS = 0.3
# A pass over a whole split is timed on this many rows.
_HEAD_ROWS, _BACKBONE_ROWS = 4096, 16
# Methods that repeat a fit many times: the setting that counts the repeats, and how many are timed.
TIMED_REPEATS = {"dfr": ("heads", 1), "xrm": ("twin_steps", 100)}


@dataclass(frozen=True)
class JobCost:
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


def seconds_each(work: Iterator[object]) -> float:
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


def loop_cost(
    trial: TrialConfig, members: int, timed: Dataset, real: Dataset, distributed: DistContext
) -> JobCost:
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
        training += length and length * seconds_each(steps(index))
    batch = min(first.training.rows_per_batch(rows), timed.rows("validation"))
    inputs = to_device(loop.dataset.inputs("validation", np.arange(batch)), distributed.device)
    batches = first.training.evaluations * real.rows("validation") / batch
    training += batches * seconds_each(evaluations())
    return JobCost(round(sum(lengths)), training, fitting)
