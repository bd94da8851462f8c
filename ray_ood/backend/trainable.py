"""The Tune trial. Its process is reused, so imports, shards and the backbone stay warm."""

import contextlib
import queue
from typing import TYPE_CHECKING, Any

import ray
from ray import tune
from ray.tune.execution import class_cache

from ray_ood.backend.nodes import require
from ray_ood.backend.placement import Placement, granted_device
from ray_ood.backend.progress import running_leaders
from ray_ood.data.feed import read_ahead
from ray_ood.data.manifest import MANIFEST
from ray_ood.io.console import print_event
from ray_ood.io.events import listening
from ray_ood.io.storage import Folder
from ray_ood.models.hardware import keep_freed_memory, use_threads
from ray_ood.runs.leaderboard import leaderboard
from ray_ood.runs.records import RECORDS, read_records
from ray_ood.search.jobs import Fault, Job, TrainJob
from ray_ood.search.resources import Layout
from ray_ood.training.context import JobContext, Progress
from ray_ood.training.forward import DistContext

if TYPE_CHECKING:
    from ray_ood.backend.trainer import WarmTrainer

# Tune can stop a trial only between two calls of `step`.
_HEARTBEAT_SECONDS = 5
# A report costs the driver milliseconds, so among more jobs than this each sends half as many.
_MANY_JOBS = 32


def _run_in_sight(job: Job, context: JobContext) -> None:
    assert job.permit is not None
    require([(job.dataset.folder, MANIFEST), (job.permit.run, job.permit.file)])
    with listening(print_event):
        job.run(context)


def _print_scores(job: Job) -> None:
    if isinstance(job, TrainJob) and job.folder.has(RECORDS):
        print(f"Done. The best validation {job.rule.name} (%) of each trial:")
        print(*leaderboard({job.study: read_records(job.folder)}), sep="\n", flush=True)


class ActorClasses(class_cache._ActorClassCache):
    """Makes Tune's actors. They are `plain` on a Ray that was started for this search.

    Tune sends them some variables in a runtime environment, for which Ray must start new workers.
    A private Ray's workers have inherited them, so plain actors can take those that it has
    started ahead.
    """

    def __init__(self, plain: bool) -> None:
        super().__init__()
        self.plain = plain

    def get(self, trainable_cls: Any) -> Any:
        if self.plain and trainable_cls not in self._cache:
            self._cache[trainable_cls] = ray.remote(trainable_cls)
        actor_class = super().get(trainable_cls)
        # Tune polls its actors, and each poll would count in the dashboard as a finished task.
        actor_class._default_options["enable_task_events"] = False
        return actor_class


class JobTrial(tune.Trainable):
    """Runs a job beside `step`, so that it never waits for Tune to collect its reports."""

    trainer: "WarmTrainer | None" = None
    # After some CUDA errors a process fails at everything, so Tune must replace it.
    spoilt = False

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        placement: Placement = config["placement"]
        selectors = [placement.selector] if placement.selector else None
        return tune.PlacementGroupFactory([placement.bundle], bundle_label_selector=selectors)

    def setup(self, config: dict[str, Any]) -> None:
        """The job waits for `step`, since Tune may yet give it to another process instead."""
        self.events: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.given, self.task, self.has_begun = config, None, False

    def _begin(self, config: dict[str, Any]) -> Any:
        # The process serves many trials, so each is a task in it, to which the dashboard gives its
        # own name and log. Every actor has this group, whose tasks run in a thread of their own.
        ray._private.worker.global_worker._enable_record_actor_task_log = True
        task = ray.get_runtime_context().current_actor.run_job
        options = {"concurrency_group": "_ray_system", "enable_task_events": True}
        return task.options(name=config["name"], **options).remote(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        if not self.spoilt:
            self.setup(new_config)
        return not self.spoilt

    def step(self) -> dict[str, Any]:
        self.task = self.task or self._begin(self.given)
        if not self.has_begun:  # The process takes up no task while this one waits.
            return {}
        with contextlib.suppress(queue.Empty):
            return self.events.get(timeout=_HEARTBEAT_SECONDS)
        return {}

    def cleanup(self) -> None:
        if self.trainer is not None:
            self.trainer.close()

    def run_job(self, config: dict[str, Any]) -> None:
        fault, self.has_begun = None, True
        try:
            job = ray.cloudpickle.loads(config["job"])
            self._train(job, config["layout"], config["placement"])
            _print_scores(job)
        except Exception as error:  # One trial's fault must not stop the others.
            fault = Fault.of(error)
            self.spoilt = "CUDA error" in fault.cause
            print(fault.traceback, flush=True)
            raise
        finally:
            self.events.put({"done": True, "fault": fault})

    def _train(self, job: Job, layout: Layout, placement: Placement) -> None:
        print(job.description, flush=True)
        shown = None

        def report(progress: Progress) -> None:
            nonlocal shown
            # As bytes, since Tune flattens and copies every dict of a result.
            self.events.put({"report": ray.cloudpickle.dumps(progress)})
            done = progress.done
            leaders = running_leaders(job, progress) if isinstance(job, TrainJob) else []
            if leaders and done < 1 and shown != (shown := (round(done, 1), progress.best)):
                print(f"{done:4.0%} done. Best so far: {leaders[0]}", flush=True)

        if not layout.workers:
            keep_freed_memory()
            distributed = DistContext(device=granted_device(layout.gpus))
            read = read_ahead(use_threads(layout.cpus))
            seconds = JobContext.report_seconds * (2 if layout.concurrency > _MANY_JOBS else 1)
            _run_in_sight(job, JobContext(distributed, read, report, seconds))
            return
        if self.trainer is None:
            from ray_ood.backend.trainer import WarmTrainer

            # Ray Train is given no checkpoint, so its own files need no shared storage.
            storage = Folder.at(self.logdir)
            self.trainer = WarmTrainer(
                layout.workers, layout.cpus, layout.gpus, storage, **placement.scaling
            )
        self.trainer.run(lambda context: _run_in_sight(job, context), report)
