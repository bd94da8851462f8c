"""A search in Ray's dashboard: its leaderboard as the job's log, and a bar that counts trials."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, cast

import ray
from ray import tune

from ray_ood.backend import cluster
from ray_ood.backend.counter import TrialCounter
from ray_ood.backend.dashboard import JobEntry, announce, is_submitted, search_entry
from ray_ood.io.console import LOG_INTERVAL_S
from ray_ood.io.events import note
from ray_ood.runs.leaderboard import Leader, leaderboard, shown_score
from ray_ood.runs.records import Record
from ray_ood.runs.status import Phase, Status
from ray_ood.search.jobs import TrainJob
from ray_ood.search.scheduler import Scheduler
from ray_ood.training.context import Progress
from ray_ood.training.trial import TrialResult

_LEADERS, _MOST_STUDIES = 10, 24
# The dashboard reads at most 10,000 tasks. In a larger search, a task stands for several trials.
_MOST_TASKS = 2000
_PUBLISH_SECONDS, _LEAVING_SECONDS = 3, 1


def running_leaders(job: TrainJob, progress: Progress) -> list[Leader]:
    """The job's trials that have a score so far, the best first."""
    records = []
    for member, (status, score) in progress.scores.items():
        evaluations = {"score": [score], "tie_break": [0.0]}
        outcome = TrialResult(cast(Any, status), evaluations=evaluations, best=0)
        records.append(Record(job.numbers[member], job.params[member], outcome))
    return leaderboard({job.study: records})


class _Bar:
    """Finishes one task for each trial that ends."""

    def __init__(self, trials: int) -> None:
        self.trials, self.each = trials, math.ceil(trials / _MOST_TASKS) or 1
        self.released = 0
        # On the driver's node, which is never scaled away.
        node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=True
        )
        options = {"num_cpus": 0, "enable_task_events": False, "scheduling_strategy": node}
        # A thread of its own lets `release` pass the tasks that wait for it.
        counter = ray.remote(concurrency_groups={"release": 1})(TrialCounter)
        self.actor: Any = counter.options(**options).remote()
        self.tasks = [
            self.actor.trial.options(
                name=f"result {min(first + self.each, trials):,} of {trials:,}",
                enable_task_events=True,
            ).remote()
            for first in range(0, trials, self.each)
        ]

    def advance(self, ended: list[Leader], jobs_ended: int, jobs: int) -> None:
        """The jobs are tasks too, so a few results wait, and the bar's share stays the trials'."""
        due = len(ended) * (len(self.tasks) + jobs) // max(1, self.trials) - jobs_ended
        self._release(ended, min(due, len(ended) // self.each))

    def _release(self, ended: list[Leader], count: int) -> None:
        logs = [
            "\n".join(map(str, ended[task * self.each : (task + 1) * self.each]))
            or "The search ended before this trial."
            for task in range(self.released, min(count, len(self.tasks)))
        ]
        if logs:
            self.actor.release.options(concurrency_group="release").remote(logs)
            self.released += len(logs)

    def finish(self, ended: list[Leader]) -> None:
        self._release(ended, len(self.tasks))
        ray.wait(self.tasks[-1:], timeout=_LEAVING_SECONDS)


class _SearchView(tune.Callback):
    def __init__(self, scheduler: Scheduler, entry: JobEntry | None) -> None:
        self.scheduler, self.entry = scheduler, entry
        self.printed, self.printed_at, self.published_at = "", -math.inf, -math.inf
        trials = sum(row.trials for row in scheduler.status().studies)
        self.bar = _Bar(trials)

    def ended(self) -> list[Leader]:
        """In the order in which they ended."""
        runners = self.scheduler.runners.items()
        leaders = (Leader(name, r) for name, runner in runners for r in runner.trial_log.records)
        return sorted(leaders, key=lambda leader: leader.record.ended)

    def _leaders(self) -> list[Leader]:
        runners = self.scheduler.runners
        records = {name: list(runner.trial_log.records) for name, runner in runners.items()}
        for job, progress in self.scheduler.running.items():
            if progress and isinstance(job, TrainJob) and job.new_trials:
                records[job.study] += [leader.record for leader in running_leaders(job, progress)]
        return [leader for leader in leaderboard(records) if leader.score is not None]

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if time.monotonic() - self.published_at > _PUBLISH_SECONDS:
            self.publish()

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def publish(self) -> None:
        self.published_at = time.monotonic()
        if not self.scheduler.dashboard:
            self.scheduler.dashboard = cluster.dashboard_url()
            announce(self.scheduler.dashboard)
        scheduler, status, leaders = self.scheduler, self.scheduler.status(), self._leaders()
        jobs_ended = sum(runner.jobs_ended for runner in scheduler.runners.values())
        self.bar.advance(self.ended(), jobs_ended, jobs_ended + len(scheduler.running))
        message = f"{status.count} have ended."
        if leaders and leaders[0].record.eligible:
            message += f" Best validation {status.rule}: {str(leaders[0]).strip()}"
        board = _board(status, leaders)
        if self.entry:
            self.entry.show(message, f"As of {time.strftime('%H:%M:%S %Z')}, {board}\n")
        is_due = self.published_at - self.printed_at > LOG_INTERVAL_S or scheduler.done
        if is_submitted() and is_due and board != self.printed:
            self.printed, self.printed_at = board, self.published_at
            note(board)


def _board(status: Status, leaders: list[Leader]) -> str:
    lines = [f"{status.count} have ended. The best, by validation {status.rule} (%):"]
    lines += map(str, leaders[:_LEADERS]) if leaders else ["No trial has a score yet."]
    lines += ["", "The best of each study:"]
    for row in sorted(status.studies, key=lambda row: -(row.best or 0))[:_MOST_STUDIES]:
        phase = "" if row.phase == Phase.SEARCHING else f", {row.phase}"
        count = f"{row.ended}/{row.trials} trials"
        lines.append(f"{shown_score(row.best):>5}  {row.name}: {count}{phase}")
    return "\n".join(lines)


@contextlib.contextmanager
def shown_in_dashboard(scheduler: Scheduler) -> Iterator[list[tune.Callback]]:
    """Yield the callbacks that Tune needs for it: none, where Ray has no dashboard."""
    if not cluster.has_dashboard():
        yield []
        return
    with search_entry() as entry:
        if entry:
            name = scheduler.run.folder.uri.rpartition("/")[2]
            entry.update(entrypoint=f"ray-ood: the search in {name}")
        view = _SearchView(scheduler, entry)
        try:
            view.publish()
            yield [view]
            view.publish()
            view.bar.finish(view.ended())
        finally:
            ray.kill(view.bar.actor)
