"""Chooses a study's winner: the trials within noise of the best are trained on more seeds.

The best trial of a search is also the luckiest on the search's seed. The finalists' seeds are not
the fresh seeds that are reported, so those take no part in the choice.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ray_ood.config.sections import SearchSettings
from ray_ood.data.labels import Labels
from ray_ood.evaluation.selection import RULES
from ray_ood.evaluation.ties import judged_cells, standard_error
from ray_ood.io.storage import Folder
from ray_ood.runs import WINNER, WINNER_FORMAT
from ray_ood.runs import own_files as own
from ray_ood.runs.records import RECORDS, Record, member_model, ranked, read_records
from ray_ood.runs.trial_log import Entry, TrialLog
from ray_ood.search.jobs import TrainJob
from ray_ood.search.resources import split_into_packs
from ray_ood.search.saturation import saturation
from ray_ood.training.study import Params, Study
from ray_ood.training.trial import TrialConfig, TrialResult

# By default the finalists add at most this share to the steps of a search and its fresh seeds.
SHARE_OF_STEPS = 0.25
_MOST_FINALISTS, _MOST_SEEDS = 5, 3
# Seeds differ by about this much even where validation is so large that its rows add no noise.
_LEAST_NOISE = 0.01
# The fresh seeds count up from the search's, and never get this far.
_SEED_STRIDE = 100_000

Limit = Callable[[TrialConfig], int]


@dataclass(frozen=True)
class Chosen:
    """A study's winning trial, and the training of it whose model is saved."""

    record: Record
    # The record's, with the seed of that training.
    params: Params
    # The job of that training, and where it leaves the model.
    entry: Entry
    model: Folder
    # What `winner.json` says of the choice and of that training.
    facts: dict[str, Any]


@dataclass(frozen=True, eq=False)
class FinalistJob(TrainJob):
    @property
    def title(self) -> str:
        noun = "finalists" if self.numbers[1:] else "finalist"
        numbers = ", ".join(map(str, self.numbers))
        return f"{self.study} {noun} {numbers} on seed {self.trials[0].training.seed}"


def within_noise(records: list[Record], validation: Labels, select: str) -> list[Record]:
    """The trials, best first, that lie within two standard errors of the best one's score."""
    order, rule = ranked(records), RULES[select]
    sizes = judged_cells(np.zeros(len(validation)), validation, rule.needs, rule.inferred).sizes
    rows = len(validation) if select == "accuracy" else int(sizes.min())
    top = order[0].outcome.at_best("score")
    noise = max(2 * standard_error(top, rows), _LEAST_NOISE)
    return [record for record in order if record.outcome.at_best("score") >= top - noise]


def affordable(records: list[Record]) -> int:
    """How many whole trainings come to `SHARE_OF_STEPS`.

    It counts the default number of fresh seeds, so that asking for more changes no winner.
    """
    steps = [record.outcome.steps for record in records]
    return int(SHARE_OF_STEPS * (sum(steps) / max(1, *steps) + SearchSettings().seeds))


def shape(close: int, trainings: int, asked: int | None) -> tuple[int, int]:
    """How many finalists there are, and on how many seeds each trains. (1, 0) is no contest."""
    if asked is None:
        # The best of many finalists on one seed would be as lucky as the best trial was.
        count = min(close, _MOST_FINALISTS, trainings, max(2, trainings // 2))
    else:
        count = min(close, asked)
    if count < 2:
        return 1, 0
    return count, min(_MOST_SEEDS, max(trainings // count, 2 if asked else 1))


def packed(
    study: Study, records: list[Record], seeds: list[int], stem: Folder, kind: str, limit: Limit
) -> list[Entry]:
    """The jobs that train each of these trials on its seed. A job's name says what it holds."""
    params = [r.params | {"training.seed": seed} for r, seed in zip(records, seeds, strict=True)]
    trials, entries = [study.trial(point) for point in params], []
    for pack in split_into_packs(trials, list(map(limit, trials)), slots=1):
        numbers = [records[place].number for place in pack]
        name = f"{kind}-{seeds[pack[0]]}-{hashlib.sha256(repr(numbers).encode()).hexdigest()[:12]}"
        entries.append(Entry(stem / name, numbers, [params[place] for place in pack], None))
    return entries


def _training(outcome: TrialResult) -> dict[str, Any]:
    remark = {"remark": outcome.remark} if outcome.remark else {}
    return {"step": int(outcome.at_best("step")), **remark}


class Finalists:
    """The choice follows from the trials' records, so a command that is killed makes it again."""

    def __init__(
        self,
        study: Study,
        search: SearchSettings,
        trial_log: TrialLog,
        validation: Labels,
        target: Folder,
        limit: Limit,
        out_of_time: bool = False,
    ) -> None:
        """`target` is the folder of the study's winner, which an earlier command may have left."""
        assert trial_log.best is not None
        self.trial_log, self.target, records = trial_log, target, trial_log.records
        self.stored = target.read_json(WINNER, WINNER_FORMAT) if target.has(WINNER) else {}
        before = self.stored.get("finalists", {})
        self.asked = search.finalists or before.get("asked")
        # A winner of release 1e17204 stands until another trial beats it, or finalists are asked.
        self.is_older = bool(
            self.stored.get("trial") == trial_log.best.number and not before and not self.asked
        )
        has_seeds = search.seeds or self.stored.get("seeds_asked")
        # Keeping a limit belongs to one trained model, and the same settings may miss it next time.
        is_wanted = has_seeds and not (out_of_time or self.is_older or search.limit)
        by_default = before.get("trials") or is_wanted
        close = within_noise(records, validation, search.select or "")
        count, rounds = 1, 0
        if self.asked or (by_default and not saturation(records)):
            count, rounds = shape(len(close), affordable(records), self.asked)
        self.records = close[:count]
        first = [study.trial(record.params).training.seed for record in self.records]
        self.seeds = [
            [(seed + _SEED_STRIDE * (n + 1)) % 2**31 for seed in first] for n in range(rounds)
        ]
        self.entries = [
            entry
            for seeds in self.seeds
            for entry in packed(
                study, self.records, seeds, trial_log.folder / "finalists", "finalists", limit
            )
        ]

    @property
    def _is_decided(self) -> bool:
        """Whether the stored winner came out of this very contest, and still has its model."""
        before = self.stored.get("finalists", {})
        trained = {row["trial"]: len(row["scores"]) for row in before.get("trials", [])}
        wanted = {record.number: len(self.seeds) for record in self.records}
        return trained == wanted and own.has_model(self.target)

    def jobs(self, make: Callable[[Entry], TrainJob]) -> Iterator[TrainJob]:
        for entry in () if self._is_decided else self.entries:
            if not entry.folder.has(RECORDS):
                yield replace(FinalistJob(**vars(make(entry))), keeps_all=True)

    def choose(self) -> Chosen:
        """Call this once the jobs have ended."""
        if self.entries and self._is_decided:
            kept = {k: v for k, v in self.stored.items() if k in ("step", "remark", "finalists")}
            kept["finalists"] = kept["finalists"] | {"asked": self.asked}
            if all(row["mean"] is None for row in kept["finalists"]["trials"]):
                return self._best_trial(kept)
            return self._finalist(self.stored["trial"], kept)
        outcomes: dict[int, list[TrialResult]] = {record.number: [] for record in self.records}
        for entry in self.entries:
            for record in read_records(entry.folder) if entry.folder.has(RECORDS) else ():
                outcomes[record.number].append(record.outcome)
        rows = [self._row(record, outcomes[record.number]) for record in self.records]
        steps = sum(outcome.steps for each in outcomes.values() for outcome in each)
        facts = {"finalists": {"asked": self.asked, "steps": steps, "trials": rows}}
        means = {
            row["trial"]: tuple(np.mean([o.rank or () for o in outcomes[row["trial"]]], axis=0))
            for row in rows
            if row["mean"] is not None
        }
        if means:
            number = max(means, key=means.__getitem__)
            return self._finalist(number, facts | _training(outcomes[number][0]))
        facts["finalists"]["trials"] = rows if self.entries else []
        return self._best_trial({} if self.is_older else facts)

    def _best_trial(self, facts: dict[str, Any]) -> Chosen:
        """The search's own best, with the model that it left."""
        best, model = self.trial_log.best, self.trial_log.best_model
        assert best is not None and model is not None
        facts = facts | _training(best.outcome)
        return Chosen(best, best.params, self.trial_log.entries[best.number], model, facts)

    def _row(self, record: Record, outcomes: list[TrialResult]) -> dict[str, Any]:
        """A finalist that failed on any seed has no mean, and cannot win."""
        scores = [outcome.rank and outcome.rank[0] for outcome in outcomes]
        known = [score for score in scores if score is not None]
        is_whole = bool(known) and len(known) == len(self.seeds)
        return {
            "trial": record.number,
            "search": record.outcome.at_best("score"),
            "scores": scores,
            "mean": float(np.mean(known)) if is_whole else None,
        }

    def _finalist(self, number: int, facts: dict[str, Any]) -> Chosen:
        """Its model is that of its first extra seed, since the search keeps only its best one."""
        record = next(record for record in self.records if record.number == number)
        entry = next(entry for entry in self.entries if number in entry.numbers)
        params = entry.params[entry.numbers.index(number)]
        return Chosen(record, params, entry, entry.folder / member_model(number), facts)
