"""The course of one study: waves of trials, then its winner on fresh seeds, then the scoring."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ray_ood.config.sections import HEADS
from ray_ood.data.dataset import Dataset
from ray_ood.evaluation.selection import RULES
from ray_ood.storage import Folder
from ray_ood.training.pruning import RUNGS, Pruner
from ray_ood.training.trial import Outcome, Trial
from ray_ood.tuning import optuna_study, winners
from ray_ood.tuning.experiment import Experiment
from ray_ood.tuning.jobs import MODEL, Job, TrainJob
from ray_ood.tuning.packing import most_at_once, pack_limit, split_into_packs, wave_size
from ray_ood.tuning.records import (
    ASKED,
    FAILURE,
    FORMAT,
    RECORDS,
    Record,
    best_record,
    read_records,
)
from ray_ood.tuning.run import Run
from ray_ood.tuning.study import Params, Study


def stored_records(jobs: Folder) -> list[Record]:
    """The records of a study's trials, in order, with those of jobs that raised or died."""
    return sorted(
        (record for name in jobs.names() if name.isdigit() for record in _records(jobs / name)),
        key=lambda record: record.number,
    )


def _records(job: Folder) -> list[Record]:
    if job.has(RECORDS):
        return read_records(job)
    if not job.has(FAILURE):
        return []
    cause, asked = job.read_json(FAILURE, FORMAT)["cause"], job.read_json(ASKED, FORMAT)
    pairs = zip(asked["numbers"], asked["params"], strict=True)
    return [Record(number, params, Outcome("failed", cause)) for number, params in pairs]


class Course:
    """Hands out a study's jobs, batch by batch. A batch begins when the last one has ended.

    The search is therefore the same whichever job ends first, and whether or not it is interrupted.
    Big models are the exception: their next trial is asked for as soon as there is room for it,
    since a trial that is stopped early would else leave its workers idle for hours.
    """

    def __init__(
        self, study: Study, experiment: Experiment, dataset: Dataset, run: Run, slots: int
    ) -> None:
        self.study, self.experiment, self.dataset, self.run = study, experiment, dataset, run
        self.search, self.slots = experiment.search, slots
        self.folder = run.jobs(study.name)
        self.budget = study.budget(self.search.trials)
        typical = study.trial(study.defaults())
        self.rolling, self.pack_size = typical.model.name not in HEADS, self._limit(typical)
        self.wave = 1 if self.rolling else wave_size(self.budget, self.pack_size, slots)
        self.asked: list[Params] = []
        self.records: list[Record] = []
        self.homes: dict[int, Folder] = {}
        self.waiting: deque[Job] = deque()
        self.out = self.jobs_ended = 0
        self.phase = "searching"
        self.failures: list[str] = []
        self.batches = self._batches()
        self.advance()

    def advance(self) -> None:
        """Move on to the next batch of jobs, if the last one has ended."""
        while not self.waiting and not self.out and self.phase != "done":
            self.waiting.extend(next(self.batches, ()))

    def next_job(self) -> Job | None:
        self.advance()
        has_room = self.rolling and self.out < most_at_once(self.budget)
        if has_room and not self.waiting and len(self.homes) < self.budget:
            self.waiting.extend(self._next_wave())
        if not self.waiting:
            return None
        self.out += 1
        job = self.waiting.popleft()
        job.folder.delete(FAILURE)
        return job

    def finish(self, job: Job) -> None:
        self.out -= 1
        self.jobs_ended += 1
        if isinstance(job, winners.ScoreJob):
            stored = self._scored(job.facts["trial"]) or {}
            if any(stored.get(key) != job.facts[key] for key in ("seeds_asked", "failed_seeds")):
                self.failures.append(f"scoring the winner failed: {job.failure()}")
            return
        if not job.folder.has(RECORDS):
            job.failure()
        if self.phase == "searching":
            self._take(job.folder)

    @property
    def best(self) -> Record | None:
        return best_record(self.records)

    def jobs_left(self) -> float:
        """An estimate, counting those that run now."""
        if self.phase == "done":
            return 0
        left = float(len(self.waiting) + self.out)
        if self.phase == "searching":
            unasked = max(0, self.budget - len(self.homes))
            left += math.ceil(unasked / min(self.pack_size, self.wave)) + self.search.seeds
        return left

    def _limit(self, trial: Trial) -> int:
        if not self.search.pack:
            return 1
        return pack_limit(trial, self.dataset.manifest.inputs, self.dataset.rows("train"))

    def _take(self, job: Folder) -> None:
        """Add a job's records, and delete the model that can no longer win."""
        before, new = self.best, _records(job)
        self.records = sorted(self.records + new, key=lambda record: record.number)
        kept = self.best and self.homes[self.best.number]
        for folder in {job, self.homes[before.number] if before else job} - {kept}:
            folder.delete(MODEL)

    def _batches(self) -> Iterator[list[Job]]:
        yield self._unfinished()
        while len(self.homes) < self.budget:
            yield self._next_wave()
        if (best := self.best) is not None:
            yield from self._finals(best)
        self.phase = "done"

    def _unfinished(self) -> list[Job]:
        """Take in what earlier commands finished, and return what they asked for and did not."""
        jobs: list[Job] = []
        for name in filter(str.isdigit, self.folder.names()):
            folder = self.folder / name
            if not folder.has(ASKED):
                continue
            asked = folder.read_json(ASKED, FORMAT)
            self.homes |= dict.fromkeys(asked["numbers"], folder)
            self.asked += asked["params"]
            if folder.has(RECORDS):
                self._take(folder)
            else:
                jobs.append(self._search_job(folder, asked))
        return jobs

    def _points(self, first: int) -> list[Params]:
        count = min(self.wave, self.budget - first)
        if (points := self.study.points(self.search.trials)) is not None:
            return [point for point in points if point not in self.asked][:count]
        return optuna_study.ask(self.study, self.records, first, count, self.search.seed)

    def _next_wave(self) -> list[Job]:
        number = len(self.homes)
        points = self._points(number)
        self.asked += points
        trials = [self.study.trial(point) for point in points]
        history = [
            [r.outcome.rungs[rung] for r in self.records if len(r.outcome.rungs) > rung]
            for rung in range(RUNGS)
        ]
        jobs: list[Job] = []
        for pack in split_into_packs(trials, [self._limit(t) for t in trials], self.slots):
            folder, numbers = self.folder / f"{number:05d}", range(number, number + len(pack))
            asked = {
                "numbers": list(numbers),
                "params": [points[place] for place in pack],
                "rungs": history if self.search.prune else None,
            }
            folder.write_json(ASKED, FORMAT, asked, indent=None)
            self.homes |= dict.fromkeys(numbers, folder)
            jobs.append(self._search_job(folder, asked))
            number += len(pack)
        return jobs

    def _search_job(self, folder: Folder, asked: dict[str, Any]) -> TrainJob:
        pruner = None if asked["rungs"] is None else Pruner(asked["rungs"])
        return self._train_job(folder, asked["numbers"], asked["params"], pruner)

    def _train_job(
        self, folder: Folder, numbers: list[int], params: list[Params], pruner: Pruner | None
    ) -> TrainJob:
        return TrainJob(
            self.study.name,
            folder,
            self.dataset.only("train", "validation"),
            numbers,
            params,
            trials=[self.study.trial(point) for point in params],
            rule=RULES[self.search.select or ""],
            pruner=pruner,
            shared_stages=self.run.scratch / "stages",
        )

    def _scored(self, trial: int) -> dict[str, Any] | None:
        """The stored winner, if it is this trial."""
        target = self.run.winner(self.study.name)
        if not target.has(winners.WINNER):
            return None
        stored = target.read_json(winners.WINNER, winners.FORMAT)
        return stored if stored["trial"] == trial else None

    def _finals(self, best: Record) -> Iterator[list[Job]]:
        trial, target = self.study.trial(best.params), self.run.winner(self.study.name)
        finals, stored = self.folder / f"winner-{best.number:05d}", self._scored(best.number)
        # Asking for fewer seeds than a winner has takes none away.
        count = max(self.search.seeds, stored["seeds_asked"] if stored else 0)
        if stored and stored["seeds_asked"] == count and not finals.has():
            return
        seeds = [(trial.training.seed + 1 + n) % 2**31 for n in range(count)]
        facts: dict[str, Any] = {"trial": best.number, "seeds_asked": count}
        self.phase = "fresh seeds"
        folders = {seed: finals / f"seed-{seed}" for seed in seeds}
        yield [
            self._train_job(folder, [best.number], [best.params | {"training.seed": seed}], None)
            for seed, folder in folders.items()
            if not folder.has(RECORDS)
        ]
        self.phase = "scoring"
        causes = {seed: self._seed_failure(folder) for seed, folder in folders.items()}
        failed = [{"seed": seed, "cause": cause} for seed, cause in causes.items() if cause]
        facts |= {"step": int(best.outcome.at_best("step")), "config": trial.entry()}
        alone = replace(self.experiment, search=self.search.model_copy(update={"trials": 1}))
        home = self.homes[best.number]
        yield [
            winners.ScoreJob(
                self.study.name,
                finals,
                self.dataset,
                trial,
                saved=home / MODEL if home.has(MODEL) else target,
                seeds={seed: folders[seed] / MODEL for seed in seeds if not causes[seed]},
                facts=facts | {"failed_seeds": failed},
                experiment=alone.document({self.study.name: trial.entry()}),
                target=target,
            )
        ]
        if not self.failures:
            home.delete(MODEL)
            # A seed that raised or died is tried again by the next command, beside the others.
            unfinished = not all(folder.has(RECORDS) for folder in folders.values())
            for name in self.folder.names():
                if not name.isdigit() and not (unfinished and self.folder / name == finals):
                    self.folder.delete(name)

    @staticmethod
    def _seed_failure(folder: Folder) -> str | None:
        if folder.has(RECORDS):
            return read_records(folder)[0].outcome.cause
        return str(folder.read_json(FAILURE, FORMAT)["cause"])
