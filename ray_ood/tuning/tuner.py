"""Runs a sweep on Ray Tune: each job is a Tune trial, in its own process or on a TorchTrainer."""

import contextlib
import logging
import time
import warnings
from collections.abc import Iterator
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from ray_ood import cluster
from ray_ood.errors import UserError
from ray_ood.tuning.jobs import Job
from ray_ood.tuning.resources import Layout
from ray_ood.tuning.run import Run
from ray_ood.tuning.sweep import Sweep
from ray_ood.tuning.trainable import JobTrial

# The run's records are the truth, so Tune need keep no logs or snapshots, nor stop gently.
_QUIET_TUNE = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


class _Jobs(Searcher):
    """Gives Tune the sweep's jobs, whose points the sweep asks of Optuna."""

    def __init__(self, sweep: Sweep, layout: Layout, run: Run) -> None:
        super().__init__()
        self.sweep, self.layout, self.run = sweep, layout, run
        self.jobs: dict[str, Job] = {}

    def suggest(self, trial_id: str) -> Any:
        job = self.sweep.next_job()
        if job is None:
            return Searcher.FINISHED if self.sweep.done else None
        self.jobs[trial_id] = job
        return {
            "name": job.name,
            # As bytes, since Tune copies a trial's configuration many times.
            "job": ray.cloudpickle.dumps(job),
            "layout": self.layout,
            "run": self.run,
        }

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self.sweep.unseen = self.sweep.unseen or result.get("unseen")
        if "done_share" in result and trial_id in self.jobs:
            self.sweep.report(self.jobs[trial_id], result["done_share"], result["best"])

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if job := self.jobs.pop(trial_id, None):
            self.sweep.finish(job)

    def save(self, checkpoint_path: str) -> None:
        """Nothing: a sweep is continued from its records, never from Tune's snapshot."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _KeepWarm(FIFOScheduler):
    """Tune ends all idle processes but one between waves, and a new one imports torch again."""

    def __init__(self, processes: int) -> None:
        super().__init__()
        self.processes = processes

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        # Private names: if Ray changes them, trials only start more slowly.
        with contextlib.suppress(AttributeError):
            cache = tune_controller._tune_controller._actor_cache
            cache.increase_max(trial.placement_group_factory, self.processes)
        self.processes = 0


class _Watchdog(tune.Callback):
    def __init__(self, sweep: Sweep, minutes: float) -> None:
        self.sweep, self.minutes = sweep, minutes
        self.fed = time.monotonic()

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if self.sweep.unseen:
            raise UserError(
                f"A node of the cluster cannot see {self.sweep.unseen}. Put the data, --out and "
                "RAY_OOD_CACHE in a folder that all nodes share, or on S3."
            )
        if not self.sweep.is_starved:
            self.fed = time.monotonic()
        elif time.monotonic() - self.fed > self.minutes * 60:
            raise UserError(
                f"No trial has got its resources in {self.minutes:g} minutes: the cluster is busy, "
                "or cannot grow. See `ray status`, or raise resources.wait_minutes. "
                "The same command continues the run."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("ray", "ray.tune", "ray.air", "ray.train")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with cluster.environment(_QUIET_TUNE), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def run_on_tune(sweep: Sweep, layout: Layout, run: Run, wait_minutes: float) -> None:
    with _quiet(), cluster.environment({"TUNE_MAX_PENDING_TRIALS_PG": str(layout.concurrency)}):
        tuner = tune.Tuner(
            JobTrial,
            tune_config=tune.TuneConfig(
                search_alg=_Jobs(sweep, layout, run),
                scheduler=_KeepWarm(layout.concurrency),
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config["name"],
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=run.scratch.uri,
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                callbacks=[_Watchdog(sweep, wait_minutes)],
            ),
        )
        tuner.fit()
