"""All the studies of one command: whose job goes next, and how far along they are."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial

from ray_ood.data.dataset import Dataset
from ray_ood.reporting.live import LiveTable, StudyRow
from ray_ood.training.loop import Surroundings
from ray_ood.tuning.course import Course
from ray_ood.tuning.experiment import Experiment
from ray_ood.tuning.jobs import Job
from ray_ood.tuning.run import Run


@dataclass
class _Progress:
    """`done` is None while a job still waits for its resources."""

    done: float | None = None
    best: float | None = None


class Sweep:
    def __init__(
        self, experiment: Experiment, dataset: Dataset, run: Run, concurrency: int, live: LiveTable
    ) -> None:
        slots = math.ceil(concurrency / len(experiment.studies))
        self.courses = {
            study.name: Course(study, experiment, dataset, run, slots)
            for study in experiment.studies
        }
        self.concurrency, self.live = concurrency, live
        self.running: dict[Job, _Progress] = {}
        self.began: float | None = None
        # A folder that some node cannot see, which ends the sweep.
        self.unseen: str | None = None

    @property
    def done(self) -> bool:
        return all(course.phase == "done" for course in self.courses.values())

    @property
    def is_starved(self) -> bool:
        """Whether there are jobs, and none of them has got its resources."""
        return bool(self.running) and all(job.done is None for job in self.running.values())

    def next_job(self) -> Job | None:
        """A job that can start now, from the study that has had the fewest."""
        if len(self.running) >= self.concurrency:
            return None
        for course in sorted(self.courses.values(), key=lambda c: c.jobs_ended + c.out):
            if job := course.next_job():
                self.running[job] = _Progress()
                return job
        return None

    def report(self, job: Job, done: float, best: float | None) -> None:
        self.began = self.began or time.monotonic()
        self.running[job] = _Progress(done, best)
        self.show()

    def finish(self, job: Job) -> None:
        del self.running[job]
        course = self.courses[job.study]
        known = {record.number for record in course.records}
        course.finish(job)
        for record in course.records:
            if record.outcome.cause and record.number not in known:
                self.live.failed(job.study, record.number, record.outcome.cause)
        self.show()

    def show(self) -> None:
        self.live.update([self._row(course) for course in self.courses.values()], self._time_left())

    def _row(self, course: Course) -> StudyRow:
        statuses = [record.outcome.status for record in course.records]
        scores = [course.best.outcome.at_best("score")] if course.best else []
        if course.phase == "searching":
            own = [p for job, p in self.running.items() if job.study == course.study.name]
            scores += [progress.best for progress in own if progress.best is not None]
        return StudyRow(
            name=course.study.name,
            phase=course.phase,
            ended=len(statuses),
            trials=max(course.budget, len(statuses)),
            pruned=statuses.count("pruned"),
            failed=statuses.count("failed"),
            best=max(scores, default=None),
        )

    def _time_left(self) -> float | None:
        partly = sum(progress.done or 0 for progress in self.running.values())
        done = partly + sum(course.jobs_ended for course in self.courses.values())
        left = sum(course.jobs_left() for course in self.courses.values()) - partly
        if not self.began or not done:
            return None
        return (time.monotonic() - self.began) * max(0, left) / done

    def run_here(self, around: Surroundings) -> None:
        """Run every job in this process, one after another, without Ray."""
        while job := self.next_job():
            try:
                job.run(replace(around, report=partial(self.report, job)))
            except Exception as error:  # One trial's fault must not stop the others.
                job.fail(error)
            self.finish(job)
