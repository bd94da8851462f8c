"""All the studies of one command: whose job goes next, and how far along they are."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ray_ood.data.dataset import Dataset
from ray_ood.errors import StorageError
from ray_ood.io.events import Event, emit, note
from ray_ood.io.storage import Folder
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.lease import Lease
from ray_ood.runs.run import Run
from ray_ood.runs.status import Phase, Status, StudyRow, in_fold
from ray_ood.search.jobs import Fault, Job, TrainJob
from ray_ood.search.results import write_trials
from ray_ood.search.study_runner import StudyRunner
from ray_ood.training.context import Progress

# A job that is lost this often without getting further is itself the cause.
_MOST_LOSSES = 3
_SHOW_SECONDS, _STATUS_SECONDS, _EXPORT_SECONDS, _PACE_SECONDS = 0.5, 5, 120, 30
# Rewriting `study.db` takes at most this share of the driver's time.
_EXPORT_SHARE = 0.01


@dataclass(frozen=True)
class StatusChanged(Event):
    status: Status


@dataclass(frozen=True)
class TrialFailed(Event):
    study: str
    number: int
    cause: str


@dataclass(frozen=True)
class Part:
    """The studies of the run itself, or of one of its folds, with their data."""

    experiment: Experiment
    dataset: Dataset
    run: Run
    fold: str | None = None
    # See `StudyRunner`.
    inner: tuple[Dataset, ...] = ()


class Scheduler:
    """An executor takes jobs from `next_job`, and calls `report` and `finish` for each."""

    def __init__(self, parts: Sequence[Part], lease: Lease, concurrency: int) -> None:
        """The first of `parts` is the run itself."""
        self.parts, self.lease, whole = parts, lease, parts[0]
        self.experiment, self.dataset, self.run = whole.experiment, whole.dataset, whole.run
        self.rule = self.experiment.search.select or ""
        runners = (
            StudyRunner(study, part.experiment, part.dataset, part.run, 1, part.fold, part.inner)
            for part in parts
            for study in part.experiment.studies
        )
        self.runners = {runner.title: runner for runner in runners}
        self._widest = 0
        self.resize(concurrency)
        for runner in self.runners.values():
            runner.advance()
        self.dashboard: str | None = None
        # A job has no progress while it waits for its resources.
        self.running: dict[Job, Progress | None] = {}
        # The worst-group accuracy that each trial has newly reached, until someone takes it.
        self.news: dict[tuple[str, int], float] = {}
        self._losses: dict[Folder, tuple[float, float]] = {}
        self._rows: deque[tuple[float, int]] = deque()
        self._created = now = time.monotonic()
        self._began: float | None = None
        self._due = {"show": now, "status": now, "export": now + _EXPORT_SECONDS}

    def resize(self, concurrency: int) -> None:
        """Follow the cluster. Waves only ever widen, so that losing a node changes no search."""
        self.concurrency, self._widest = concurrency, max(self._widest, concurrency)
        for runner in self.runners.values():
            runner.slots = math.ceil(self._widest / len(self.runners))

    @property
    def done(self) -> bool:
        return all(runner.phase is Phase.DONE for runner in self.runners.values())

    @property
    def trials_ended(self) -> int:
        return sum(runner.trial_log.statuses.total() for runner in self.runners.values())

    @property
    def is_whole(self) -> bool:
        """Whether every trial that was asked for has ended. A time budget may leave some."""
        return all(row.ended >= row.trials for row in self.status().studies)

    @property
    def is_starved(self) -> bool:
        """Whether there are jobs, and none of them has got its resources."""
        return bool(self.running) and not any(self.running.values())

    def next_job(self) -> Job | None:
        """A job that can start now, from the study that has had the fewest."""
        if len(self.running) >= self.concurrency:
            return None
        self.lease.check()
        for runner in sorted(self.runners.values(), key=lambda r: r.jobs_ended + len(r.running)):
            if first := self.runners.get(in_fold(runner.start or "", runner.fold)):
                first.advance()
                if first.phase is not Phase.DONE:
                    continue
            if job := runner.next_job():
                job = replace(job, permit=self.lease.permit)
                self.running[job] = None
                return job
        return None

    def report(self, job: Job, progress: Progress) -> None:
        self._began, before = self._began or time.monotonic(), self.running[job]
        self._rows.append((time.monotonic(), progress.rows - (before.rows if before else 0)))
        self.running[job] = progress
        if isinstance(job, TrainJob) and job.new_trials:
            for member, accuracy in progress.worst_groups.items():
                self.news[job.study, job.numbers[member]] = accuracy
        self.publish()

    def finish(self, job: Job, fault: Fault | None = None) -> None:
        progress, runner = self.running.pop(job), self.runners[job.study]
        self.lease.check()
        if fault and fault.kind == "storage":
            raise StorageError(fault.cause)
        if fault and fault.kind == "lost" and self._tries_again(job, progress):
            note(f"Lost {job.title}, which will resume from its checkpoint.")
            runner.take_back(job)
            return
        for record in runner.finish(job, fault):
            if record.outcome.cause:
                emit(TrialFailed(job.study, record.number, record.outcome.cause))
        self.publish()

    def _tries_again(self, job: Job, progress: Progress | None) -> bool:
        losses, furthest = self._losses.get(job.folder, (0.0, 0.0))
        if progress is None:
            # It never began: a lost node's idle processes are found dead one by one, by such jobs.
            losses += 1 / (1 + self._widest)
        else:
            losses = 1 if progress.done > furthest else losses + 1
            furthest = max(progress.done, furthest)
        self._losses[job.folder] = (losses, furthest)
        return losses < _MOST_LOSSES

    def excuse_losses(self) -> None:
        """A node was taken away, which is no job's fault, however often it happens."""
        self._losses.clear()

    def _is_due(self, what: str, seconds: float) -> bool:
        if due := (now := time.monotonic()) >= self._due[what]:
            self._due[what] = now + seconds
        return due

    def publish(self) -> None:
        """Bring the listeners and the run's summaries up to date, each as often as it is worth."""
        if self._is_due("show", _SHOW_SECONDS):
            emit(StatusChanged(self.status()))
        if self._is_due("status", _STATUS_SECONDS):
            self.write_status()
        if self._is_due("export", _EXPORT_SECONDS):
            began = time.monotonic()
            write_trials(self.run)
            self._due["export"] += (time.monotonic() - began) / _EXPORT_SHARE

    def write_status(self) -> None:
        self.lease.check()
        self.status().write(self.run.folder)

    def status(self) -> Status:
        now = time.monotonic()
        while self._rows and self._rows[0][0] < now - _PACE_SECONDS:
            self._rows.popleft()
        span = min(_PACE_SECONDS, max(1.0, now - (self._began or now)))
        return Status(
            self.rule,
            studies=[self._row(runner) for runner in self.runners.values()],
            jobs={job.title: p.done if p else None for job, p in self.running.items()},
            seconds=now - self._created,
            seconds_left=self._time_left(),
            rows_per_second=sum(rows for _, rows in self._rows) / span,
            dashboard=self.dashboard,
        )

    def _row(self, runner: StudyRunner) -> StudyRow:
        best, statuses = runner.trial_log.best, runner.trial_log.statuses
        scores = [best.outcome.at_best("score")] if best else []
        if runner.phase is Phase.SEARCHING:
            own = [p for j, p in self.running.items() if j.study == runner.title and j.new_trials]
            scores += [progress.best for progress in own if progress and progress.best is not None]
        has_failed = runner.phase is Phase.DONE and (runner.failure or not best)
        return StudyRow(
            name=runner.title,
            phase=(Phase.FAILED if has_failed else runner.phase).value,
            ended=statuses.total(),
            trials=max(runner.budget, statuses.total()),
            pruned=statuses["pruned"],
            failed=statuses["failed"],
            best=max(scores, default=None),
            fold=runner.fold,
        )

    def _time_left(self) -> float | None:
        partly = sum(progress.done for progress in self.running.values() if progress)
        done = partly + sum(runner.jobs_ended for runner in self.runners.values())
        left = sum(runner.jobs_left() for runner in self.runners.values()) - partly
        if not self._began or not done:
            return None
        return (time.monotonic() - self._began) * max(0, left) / done
