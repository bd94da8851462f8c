"""Trains a winner again with one setting moved at a time, to measure what each is worth."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ray_ood.config.settings import Range
from ray_ood.errors import UserError
from ray_ood.io.checksums import DamagedFile
from ray_ood.io.storage import Folder
from ray_ood.runs.own_files import ABLATION, ABLATION_JOB
from ray_ood.runs.records import RECORDS, Record, read_records
from ray_ood.runs.trial_log import Entry
from ray_ood.search.jobs import TrainJob
from ray_ood.search.resources import split_into_packs
from ray_ood.training.study import Params, Study
from ray_ood.training.trial import TrialConfig

SEED = "training.seed"
# One seed would give no interval.
_FEWEST_SEEDS = 2
# A value within this share of the range from the winner's own is not worth a trial.
_NEAR = 0.05


@dataclass(frozen=True, eq=False)
class AblationJob(TrainJob):
    """It leaves its records, and no model."""

    @property
    def title(self) -> str:
        return f"{self.study} ablation {self.folder.uri.rpartition('/')[2]}"

    def _save(self, *unused: Any) -> None:
        pass


def other_values(span: Range, own: Any) -> list[Any]:
    """Every other option of a list; of an interval, its ends and its middle."""
    if span.kind == "choice":
        return [value for value in span.values if value != own]
    values = dict.fromkeys([span.values[0], span.at(0.5), span.values[1]])
    return [value for value in values if abs(span.share(value) - span.share(own)) > _NEAR]


def stored_ablation(jobs: Folder) -> list[Record]:
    """The records in a study's folder. Those that are damaged are left out, and trained again."""
    folder, found = jobs / ABLATION, []
    for name in folder.files():
        if re.fullmatch(f"{ABLATION_JOB}/{RECORDS}", name):
            try:
                found += read_records(folder / name.partition("/")[0])
            except DamagedFile:
                continue
    return found


def ablation_jobs(
    study: Study,
    winner: Record,
    seeds: int,
    jobs: Folder,
    make: Callable[[Entry], TrainJob],
    limit: Callable[[TrialConfig], int],
) -> Iterator[TrainJob]:
    """Those that have not been run. The seeds are fresh, since on its own the winner was lucky."""
    if not seeds or not (moved := list(_moved(study, winner.params))):
        return
    done = [record.params for record in stored_ablation(jobs)]
    first = study.trial(winner.params).training.seed + 1
    for seed in ((first + n) % 2**31 for n in range(max(seeds, _FEWEST_SEEDS))):
        points = [point | {SEED: seed} for point in [winner.params, *moved]]
        points = [point for point in points if point not in done]
        trials = [study.trial(point) for point in points]
        for pack in split_into_packs(trials, [limit(trial) for trial in trials], slots=1):
            params = [points[place] for place in pack]
            digest = hashlib.sha256(json.dumps(params, sort_keys=True).encode()).hexdigest()
            folder = jobs / ABLATION / f"{seed}-{digest[:12]}"
            folder.delete(RECORDS)  # If there are any, they are damaged.
            entry = Entry(folder, [winner.number] * len(params), params, rungs=None)
            yield AblationJob(**vars(make(entry)))


def _moved(study: Study, own: Params) -> Iterator[Params]:
    for key, span in study.ranges.items():
        for value in other_values(span, own[key]) if key != SEED else ():
            try:
                study.trial(own | {key: value})
            except UserError:  # The value does not go with the winner's other settings.
                continue
            yield own | {key: value}
