"""Runs a search on Ray Tune, each job as a Tune trial, and publishes its progress as metrics."""

import contextlib
import importlib
import logging
import tempfile
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ray
from ray import tune
from ray.air._internal import usage
from ray.core.generated.common_pb2 import NodeDeathInfo
from ray.tune.execution import tune_controller as controller_module
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher
from ray.util.metrics import Gauge

from ray_ood.backend import autoscaler, cluster
from ray_ood.backend.nodes import capacity, is_joined, live_nodes, may_grow
from ray_ood.backend.placement import place
from ray_ood.backend.progress import shown_in_dashboard
from ray_ood.backend.trainable import ActorClasses, JobTrial
from ray_ood.config.sections import ResourceSettings
from ray_ood.io.process_state import replaced
from ray_ood.search.jobs import DIED, Job
from ray_ood.search.resources import Layout, concurrency, jobs_that_fit, total
from ray_ood.search.scheduler import Scheduler

# A trial is published this long after its last news, so that no scrape misses a quick one.
_LINGER_SECONDS = 120
# The run's records are the truth, so Tune need keep no logs or snapshots, nor stop gently.
_QUIET_TUNE = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",  # The scheduler hands out no more than fit.
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    # Else Tune itself retries a preempted trial, and the scheduler thinks that it still runs.
    "RAY_TRAIN_COUNT_PREEMPTION_AS_FAILURE": "1",
}
_CHECK_SECONDS = 3
# An idle process keeps its node from shutting down.
_IDLE_SECONDS = 30
# How a spot node ends: with SIGTERM, and perhaps drained first. A node that crashes gives neither.
_TAKEN_AWAY = {NodeDeathInfo.EXPECTED_TERMINATION, NodeDeathInfo.AUTOSCALER_DRAIN_PREEMPTED}


class PrometheusMetrics:
    """The progress as Ray metrics. Prometheus gets each with the prefix `ray_`."""

    def __init__(self, scheduler: Scheduler) -> None:
        def gauge(name: str, description: str, *tags: str) -> Gauge:
            made = Gauge(f"ood_{name}", description, ("run", *tags))
            return made.set_default_tags({"run": scheduler.run.folder.uri.rpartition("/")[2]})

        self.scheduler = scheduler
        self.trial = gauge(
            "trial_worst_group", "A trial's validation worst-group accuracy.", "study", "trial"
        )
        self.best = gauge("best_score", "A study's best validation score so far.", "study", "rule")
        self.trials = gauge("trials", "A study's trials, by their status.", "study", "status")
        self.pace = gauge("rows_per_second", "Rows trained on, summed over trials.")
        self.recent: dict[tuple[str, int], tuple[float, float]] = {}

    def publish(self) -> None:
        now, status = time.monotonic(), self.scheduler.status()
        self.recent |= {trial: (value, now) for trial, value in self.scheduler.news.items()}
        self.scheduler.news.clear()
        self.recent = {
            k: seen for k, seen in self.recent.items() if now - seen[1] < _LINGER_SECONDS
        }
        for (study, number), (value, _) in self.recent.items():
            self.trial.set(value, {"study": study, "trial": str(number)})
        for row in status.studies:
            if row.best is not None:
                self.best.set(row.best, {"study": row.name, "rule": status.rule})
            counts = {
                "complete": row.ended - row.pruned - row.failed,
                "pruned": row.pruned,
                "failed": row.failed,
                "left": row.trials - row.ended,
            }
            for name, count in counts.items():
                self.trials.set(count, {"study": row.name, "status": name})
        self.pace.set(status.rows_per_second)


class _Jobs(Searcher):
    """Gives Tune the scheduler's jobs. Their settings come from Optuna, and not from Tune."""

    def __init__(self, scheduler: Scheduler, layout: Layout) -> None:
        super().__init__()
        self.scheduler, self.layout = scheduler, layout
        self.placement = place(layout, capacity(), [node["Labels"] for node in live_nodes()])
        self.jobs: dict[str, Job] = {}
        # Tune would take an error in its callbacks for the trial's, so the scheduler hears of a
        # job later, from `_Steward`.
        self.news: deque[Callable[[], None]] = deque()

    def suggest(self, trial_id: str) -> Any:
        job = self.scheduler.next_job()
        if job is None:
            return Searcher.FINISHED if self.scheduler.done else None
        self.jobs[trial_id] = job
        # As bytes, since Tune copies a trial's configuration many times.
        sent = ray.cloudpickle.dumps(job)
        return {"name": job.title, "job": sent, "layout": self.layout, "placement": self.placement}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if "report" in result and trial_id in self.jobs:
            report = ray.cloudpickle.loads(result["report"])
            self.news.append(partial(self.scheduler.report, self.jobs[trial_id], report))

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if job := self.jobs.pop(trial_id, None):
            fault = DIED if error or not result else result["fault"]
            self.news.append(partial(self.scheduler.finish, job, fault))

    def save(self, checkpoint_path: str) -> None:
        """Nothing: a search is continued from its records, never from Tune's snapshot."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _KeepWarm(FIFOScheduler):
    """Tune ends all idle processes but one between waves, and a new one imports torch again."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler, self.kept = scheduler, 0
        self.controller: Any = None
        self.last_busy = time.monotonic()

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        more = min(len(self.scheduler.running), self.scheduler.concurrency) - self.kept
        # Private names: if Ray changes them, trials only start more slowly.
        with contextlib.suppress(AttributeError):
            self.controller = tune_controller._tune_controller
            self.controller._actor_cache.increase_max(trial.placement_group_factory, max(0, more))
        self.kept += max(0, more)

    def end_idle(self) -> None:
        """End the processes that no trial has wanted for a while, as at the end of a search."""
        with contextlib.suppress(AttributeError):
            if not self.controller._actor_cache.num_cached_objects:
                self.last_busy = time.monotonic()
            elif time.monotonic() - self.last_busy > _IDLE_SECONDS:
                self.controller._cleanup_cached_actors(force_all=True)

    def release(self) -> None:
        """After an error Tune keeps its processes and requests, and a notebook's Ray lives on."""
        with contextlib.suppress(AttributeError):
            self.controller._actor_manager.cleanup()

    def __getstate__(self) -> dict[str, Any]:
        return {}


def _import_for_results() -> None:
    """The driver mostly waits during a search, so it has time for the imports that follow one."""
    for module in ("scipy.optimize", "optuna.storages._rdb.models", "alembic.command"):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


class _Steward(tune.Callback):
    """Between Tune's steps, passes on the jobs' news, follows the cluster and publishes metrics."""

    def __init__(self, jobs: _Jobs, warm: _KeepWarm, resources: ResourceSettings) -> None:
        self.jobs, self.scheduler, self.resources = jobs, jobs.scheduler, resources
        self.warm, self.metrics = warm, PrometheusMetrics(jobs.scheduler)
        self.autoscales, self.taken_away = may_grow(), 0
        self.has_hidden_limits = is_joined() and autoscaler.has_hidden_limits()
        self.fed = self.checked = time.monotonic()
        self.importer = threading.Thread(target=_import_for_results, daemon=True)

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        scheduler, minutes = self.scheduler, self.resources.wait_minutes
        while self.jobs.news:
            self.jobs.news.popleft()()
        now = time.monotonic()
        if now - self.checked > _CHECK_SECONDS:
            self.checked = now
            self._follow_cluster()
            self.metrics.publish()
            scheduler.publish()
        if not self.importer.ident and any(scheduler.running.values()):
            self.importer.start()
        if self.autoscales:
            self.warm.end_idle()
        if not scheduler.is_starved:
            self.fed = now
        elif now - self.fed > minutes * 60:
            raise autoscaler.waited_in_vain("No trial could start", minutes)

    def _follow_cluster(self) -> None:
        layout, nodes, most = self.jobs.layout, capacity(), self.resources.max_concurrent
        jobs = concurrency(layout, nodes, most)
        if self.has_hidden_limits and (layout.gpus or not total(nodes, "gpus")):
            # A job that waits makes the autoscaler add a node, for as long as it can.
            jobs = min(jobs_that_fit(layout, nodes) + 1, most or jobs + 1)
        self.scheduler.resize(jobs)
        taken_away = sum(node["DeathReason"] in _TAKEN_AWAY for node in ray.nodes())
        if taken_away > self.taken_away:
            self.scheduler.excuse_losses()
        self.taken_away = taken_away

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


def run_on_tune(
    scheduler: Scheduler, layout: Layout, resources: ResourceSettings, ray_stays: bool
) -> None:
    """`ray_stays` says that the connection outlives this search, which must then end its actors."""
    jobs, warm = _Jobs(scheduler, layout), _KeepWarm(scheduler)
    # Tune's own files are pickles that nothing reads, so they stay out of the run.
    scratch = tempfile.TemporaryDirectory(dir=cluster.local_scratch(), ignore_cleanup_errors=True)
    classes = partial(ActorClasses, plain=not ray_stays)
    own_actors = replaced(controller_module, "_ActorClassCache", classes)
    # To count callbacks for its usage statistics, Tune would import MLflow and every other tracker.
    uncounted = replaced(usage, "tag_callbacks", lambda callbacks: False)
    with _quiet(), scratch, own_actors, uncounted, shown_in_dashboard(scheduler) as shown:
        tuner = tune.Tuner(
            JobTrial,
            tune_config=tune.TuneConfig(
                search_alg=jobs,
                scheduler=warm,
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config["name"],
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=scratch.name,
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                callbacks=[_Steward(jobs, warm, resources), *shown],
            ),
        )
        try:
            tuner.fit()
        except BaseException:
            if ray_stays:
                warm.release()
            raise
