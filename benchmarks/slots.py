"""How busy a large search keeps its slots: 256 simulated ones, and real ones on Ray."""

import heapq
import itertools
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Result
from ray_ood.backend.executor import RayExecutor
from ray_ood.io.storage import Folder
from ray_ood.models.description import DESCRIPTION, WEIGHTS
from ray_ood.models.hardware import local_cpus
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.lease import Lease
from ray_ood.runs.records import MODEL, Record, member_model, write_records
from ray_ood.search.executor import Executor, LocalExecutor
from ray_ood.search.jobs import DIED, Fault, Job, TrainJob
from ray_ood.search.resources import Layout, Nodes
from ray_ood.search.scheduler import Scheduler
from ray_ood.search.steps import Request, prepare, search
from ray_ood.training.context import JobContext, Progress
from ray_ood.training.scoreboard import Pruner
from ray_ood.training.trial import TrialResult

SLOTS, TRIALS, REAL_SLOTS, REAL_TRIALS = 256, 10_000, 64, 640
# The share of jobs that take two to four times as long, that raise, and whose process dies.
STRAGGLING, RAISING, LOST = 0.05, 0.01, 0.01
# A whole trial's mean length in seconds, and whether weak trials are stopped early.
CASES = ((600, False), (600, True), (30, True))
_FILLING_SECONDS, _STEADY_SECONDS = 45, 15
_EXPERIMENT = {
    "data": "digits",
    "model": {"name": "cnn", "width": 4},
    "methods": {"rcsv": {}},
    "training": {"steps": 90, "evaluations": 9, "batch_size": {"choice": [32, 48, 64]}},
}
_SLEEPER = """
import time
from ray_ood import Method, Stage

class Sleeper(Method):
    PACKED = ()

    def stages(self):
        sleep = lambda runner: time.sleep(max(10, UNTIL - time.time()))
        return [Stage(lambda step: step.losses().mean(-1), {"risk": "uniform"}, begin=sleep)]
"""


def searched(document: dict, out: Path, executor: type[Executor] | Executor) -> Scheduler:
    request = Request(Experiment.load(document), Folder.at(out))
    if isinstance(executor, type):
        executor = executor(request.experiment.resources)
    prepared = prepare(request, executor)
    with Lease(prepared.run.folder) as lease:
        return search(prepared, executor, lease)


@dataclass
class Simulation:
    """An executor whose jobs only move a clock. The scheduler's real time moves it too.

    A trial takes its length and its curve from one of the `real` ones, and saves their `model`.
    """

    real: list[Record]
    model: Folder
    slots: int
    # What multiplies the real trials' seconds, and the seconds that Tune adds for each job.
    scale: float
    overhead: float = 0.0
    # The share of the driver's time that the running jobs' reports take.
    load: float = 0.0
    draws: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    now: float = 0.0
    # Each job's start and end, and when the last trial of the search itself started.
    spans: list[tuple[float, float]] = field(default_factory=list)
    last_start: float = 0.0
    max_concurrent = None
    is_remote = False

    def nodes(self) -> list[Nodes]:
        return [Nodes(1, 0, self.slots)]

    def check_access(self, *_: object) -> None:
        """Its jobs run here."""

    def busy(self, until: float | None = None) -> float:
        """The share of the slots' time that jobs have filled."""
        until = until or self.now
        return float(np.diff(np.minimum(self.spans, until)).sum()) / (self.slots * until)

    def _driver(self, call, *arguments):
        began = time.perf_counter()
        result = call(*arguments)
        self.now += (time.perf_counter() - began) / (1 - self.load)
        return result

    def run(self, scheduler: Scheduler, layout: Layout) -> None:
        ends, order = [], itertools.count()
        while not scheduler.done:
            if job := self._driver(scheduler.next_job):
                self.now += self.overhead / (1 - self.load)
                self._driver(scheduler.report, job, Progress(0.0))
                seconds, ending = self._plan(job)
                self.spans.append((self.now, self.now + seconds))
                heapq.heappush(ends, (self.now + seconds, next(order), job, ending))
            # As in Tune's loop, a job that has ended is heard of between two starts.
            if ends and (not job or ends[0][0] <= self.now):
                end, _, ended, ending = heapq.heappop(ends)
                self.now = max(self.now, end)
                fault = ending if isinstance(ending, Fault) else self._leave(ended, ending)
                self._driver(scheduler.finish, ended, fault)

    def _plan(self, job: Job) -> tuple[float, Fault | list[TrialResult]]:
        real = self.real[self.draws.integers(len(self.real))]
        seconds = real.seconds * self.scale
        if not isinstance(job, TrainJob):  # Scoring is a few passes over validation and test.
            return seconds / len(real.outcome.evaluations["step"]), []
        if job.new_trials:
            self.last_start = self.now
        outcomes = [self._outcome(real.outcome, job.pruner) for _ in job.numbers]
        seconds *= max(outcome.steps for outcome in outcomes) / real.outcome.steps
        if self.draws.random() < STRAGGLING:
            seconds *= self.draws.uniform(2, 4)
        if (luck := self.draws.random()) < RAISING + LOST:
            fault = Fault("raised", "a simulated error") if luck < RAISING else DIED
            return seconds * self.draws.random(), fault
        return seconds, outcomes

    def _outcome(self, real: TrialResult, pruner: Pruner | None) -> TrialResult:
        steps, rungs = real.evaluations["step"], []
        scores = np.array(real.evaluations["score"]) * self.draws.uniform(0.9, 1)
        taken = len(steps)
        for rung, step in enumerate(pruner.rungs(steps) if pruner else ()):
            rungs.append(float(scores[: steps.index(step) + 1].max()))
            if pruner and rungs[-1] < pruner.cut(rung, rungs[-1:]):
                taken = steps.index(step) + 1
                break
        curves = real.evaluations | {"score": scores.tolist()}
        return replace(
            real,
            status="complete" if taken == len(steps) else "pruned",
            evaluations={name: values[:taken] for name, values in curves.items()},
            best=int(scores[:taken].argmax()),
            rungs=rungs,
            steps=int(steps[taken - 1]),
        )

    def _leave(self, job: Job, outcomes: list[TrialResult]) -> None:
        """Leave the files that the job would."""
        if not isinstance(job, TrainJob):
            job.run(JobContext())
            return
        names = map(member_model, job.numbers) if job.keeps_all else [MODEL]
        for name, file in itertools.product(names, (WEIGHTS, DESCRIPTION)):
            (job.folder / name).write(file, self.model.read(file))
        results = zip(job.numbers, job.params, outcomes, strict=True)
        write_records(job.folder, [Record(*result) for result in results])


def real_trials(document: dict, out: Path, trials: int) -> tuple[list[Record], Folder]:
    """Whole trials of an experiment, and the folder of one's model."""
    whole = {"search": {"trials": trials, "prune": False, "seeds": 0, "stop_on_ties": False}}
    (runner,) = searched(document | whole, out, LocalExecutor).runners.values()
    return runner.trial_log.records, runner.run.winner(runner.study.name)


def _on_ray(bench: Bench) -> tuple[float, float, list[Result]]:
    """Trials that sleep for 10 seconds, so that many fit. The first sleep until all have begun.

    Returns the driver's seconds for each trial, and for each second for which a trial runs.
    """
    until, readings = time.time() + _FILLING_SECONDS + _STEADY_SECONDS, []
    (code := bench.folder() / "sleeper.py").write_text(f"UNTIL = {until}{_SLEEPER}")
    for delay in (_FILLING_SECONDS, _FILLING_SECONDS + _STEADY_SECONDS):
        threading.Timer(delay, lambda: readings.append(time.process_time())).start()
    document = {
        "data": "digits",
        "model": {"name": "linear"},
        "methods": {f"{code}:Sleeper": {}},
        "training": {"steps": 1, "evaluations": 1},
        "search": {"trials": REAL_TRIALS, "seeds": 0, "stop_on_ties": False, "pack": False},
        "resources": {"cpus": int(1e4 * local_cpus() / REAL_SLOTS) / 1e4},
    }
    (runner,) = searched(document, bench.folder(), RayExecutor).runners.values()
    steady = (readings[1] - readings[0]) / (_STEADY_SECONDS * REAL_SLOTS)
    each = (time.process_time() - readings[1]) / (REAL_TRIALS - REAL_SLOTS)
    records = runner.trial_log.records
    spans = np.array([(record.ended - record.seconds, record.ended) for record in records])
    first, last = until, spans[:, 0].max()
    busy = np.diff(spans.clip(first, last)).sum() / (REAL_SLOTS * (last - first))
    filled = f"Filling them took {np.sort(spans[:, 0])[REAL_SLOTS - 1] - spans.min():.0f} s."
    reports = f"A running trial also costs it {1000 * steady:.2f} ms a second."
    return (
        each,
        steady,
        [
            Result("On Ray, the driver's milliseconds for a trial", 1000 * each, reports),
            Result(
                f"On Ray, the busy share of {REAL_SLOTS} slots once they are full", busy, filled
            ),
        ],
    )


def measure(bench: Bench) -> Iterator[Result]:
    overhead, steady, results = _on_ray(bench)
    yield from results
    real, model = real_trials(_EXPERIMENT, bench.folder(), 17)
    real = real[1:]  # The first trial may pay for imports.
    mean = np.mean([record.seconds for record in real])
    for seconds, prune in CASES:
        simulation = Simulation(real, model, SLOTS, seconds / mean, overhead, steady * SLOTS)
        settings = {"search": {"trials": TRIALS, "prune": prune, "stop_on_ties": False}}
        searched(_EXPERIMENT | settings, bench.folder(), simulation)
        what = f"{TRIALS:,} trials of {seconds} s, {'with' if prune else 'without'} early stopping"
        detail = f"Until the last trial starts, it is {simulation.busy(simulation.last_start):.3f}."
        yield Result(f"{what}, busy share of {SLOTS} slots", simulation.busy(), detail, 0.9)
