"""What a search will cost, from a few timed steps of each study on this machine."""

import itertools
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from ray_ood.config.sections import SearchSettings
from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.io.storage import Folder
from ray_ood.models.backbones.base import FrozenBackbone
from ray_ood.models.embedding import Embedding
from ray_ood.runs.experiment import Experiment
from ray_ood.search import finalists
from ray_ood.search.resources import wave_size
from ray_ood.training.family import family_of
from ray_ood.training.forward import DistContext
from ray_ood.training.scoreboard import SHARE_OF_STEPS
from ray_ood.training.study import Study
from ray_ood.training.timing import seconds_each
from ray_ood.training.trial import TrialConfig

_EMBEDDED_ROWS, _STAND_IN_ROWS = 8, 4096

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

    def leaving_out(self, domains: int) -> "Cost":
        """Each trial trains once without each of `domains`, and the winner once more."""
        if not domains or not self.trials:
            return self
        searching, more = self.seconds - self.seed_seconds, self.most_trainings * (domains - 1) + 1
        seconds = self.seconds + searching * (domains - 1 + 1 / self.trials)
        return replace(self, seconds=seconds, most_trainings=self.most_trainings + more)

    def __add__(self, other: "Cost") -> "Cost":
        """Of one study in two folds."""
        summed = ("trials", "seconds", "seeds", "seed_seconds", "most_trainings")
        return replace(self, **{n: getattr(self, n) + getattr(other, n) for n in summed})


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
    family = family_of(trial.model)
    limit = family.pack_limit(trial, timed) if search.pack else 1
    members = min(limit, wave_size(budget, limit, slots=1))
    alone = family.cost(trial, 1, timed, real, distributed)
    pack = family.cost(trial, members, timed, real, distributed) if members > 1 else alone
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
    each = seconds_each(map(backbone, itertools.repeat(inputs))) / _EMBEDDED_ROWS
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
