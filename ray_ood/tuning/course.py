"""The course of one study: waves of trials, then its winner on fresh seeds, then the scoring."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ray_ood.data.dataset import Dataset
from ray_ood.evaluation.selection import RULES
from ray_ood.storage import Folder
from ray_ood.training.pruning import RUNGS, Pruner
from ray_ood.training.trial import Outcome, Trial
from ray_ood.tuning import optuna_study, winners
from ray_ood.tuning.experiment import Experiment
from ray_ood.tuning.jobs import MODEL, Job, TrainJob
from ray_ood.tuning.packing import pack_limit, split_into_packs, wave_size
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
    """

    def __init__(
        self, study: Study, experiment: Experiment, dataset: Dataset, run: Run, slots: int
    ) -> None:
        self.study, self.experiment, self.dataset, self.run = study, experiment, dataset, run
        self.search, self.slots = experiment.search, slots
        self.folder = run.jobs(study.name)
        self.budget = study.budget(self.search.trials)
        self.wave = wave_size(self.budget, self._limit(study.trial(study.defaults())), slots)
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
            if not self._winner_stands(job.facts):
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
            size = self._limit(self.study.trial(self.study.defaults()))
            left += math.ceil(unasked / min(size, self.wave)) + self.search.seeds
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
            if folder.has(RECORDS):
                self._take(folder)
            else:
                jobs.append(self._search_job(folder, asked))
        return jobs

    def _points(self, first: int) -> list[Params]:
        count = min(self.wave, self.budget - first)
        if (points := self.study.points(self.search.trials)) is not None:
            tried = [record.params for record in self.records]
            return [point for point in points if point not in tried][:count]
        return optuna_study.ask(self.study, self.records, first, count, self.search.seed)

    def _next_wave(self) -> list[Job]:
        number = len(self.homes)
        points = self._points(number)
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

    def _winner_stands(self, facts: dict[str, Any]) -> bool:
        target = self.run.winner(self.study.name)
        if not target.has(winners.WINNER):
            return False
        stored = target.read_json(winners.WINNER, winners.FORMAT)
        return all(stored[key] == facts[key] for key in ("trial", "seeds_asked"))

    def _finals(self, best: Record) -> Iterator[list[Job]]:
        trial, target = self.study.trial(best.params), self.run.winner(self.study.name)
        seeds = [(trial.training.seed + 1 + n) % 2**31 for n in range(self.search.seeds)]
        facts: dict[str, Any] = {"trial": best.number, "seeds_asked": len(seeds)}
        if self._winner_stands(facts):
            return
        self.phase = "fresh seeds"
        finals = self.folder / f"winner-{best.number:05d}"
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
        if self._winner_stands(facts):
            home.delete(MODEL)
            for name in self.folder.names():
                if not name.isdigit():
                    self.folder.delete(name)

    @staticmethod
    def _seed_failure(folder: Folder) -> str | None:
        if folder.has(RECORDS):
            return read_records(folder)[0].outcome.cause
        return str(folder.read_json(FAILURE, FORMAT)["cause"])
