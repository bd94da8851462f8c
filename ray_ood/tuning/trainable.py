"""The Tune trial. Its process is reused, so imports, shards and the backbone stay warm."""

import contextlib
import queue
import threading
from typing import TYPE_CHECKING, Any

import ray
from ray import tune

from ray_ood.data.feed import read_ahead
from ray_ood.data.manifest import MANIFEST
from ray_ood.hardware import pick_device, use_threads
from ray_ood.training.loop import Surroundings
from ray_ood.training.team import Team
from ray_ood.tuning.jobs import Job
from ray_ood.tuning.resources import Layout
from ray_ood.tuning.run import RUN, Run

if TYPE_CHECKING:
    from ray_ood.training.trainer import WarmTrainer

# Tune can stop a trial only between two calls of `step`.
_HEARTBEAT_SECONDS = 5


def _unseen(run: Run, job: Job) -> str | None:
    """A folder of the driver's that this node cannot see."""
    marked = [(run.folder, RUN), (job.dataset.folder, MANIFEST)]
    return next((folder.uri for folder, marker in marked if not folder.has(marker)), None)


class JobTrial(tune.Trainable):
    """Runs a job in a thread, which therefore never waits for Tune to collect its reports."""

    trainer: "WarmTrainer | None" = None

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        layout: Layout = config["layout"]
        # Around a TorchTrainer the trial only waits. A core reserved for it would be missed by the
        # workers, for ever on a small machine; but Tune refuses a request for nothing at all.
        own = {"memory": 1.0} if layout.workers else {"CPU": layout.cpus, "GPU": layout.gpus}
        return tune.PlacementGroupFactory([own])

    def setup(self, config: dict[str, Any]) -> None:
        self.events: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._run, args=(config,), daemon=True).start()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        with contextlib.suppress(queue.Empty):
            return self.events.get(timeout=_HEARTBEAT_SECONDS)
        return {}

    def cleanup(self) -> None:
        if self.trainer is not None:
            self.trainer.close()

    def _report(self, done: float, best: float | None) -> None:
        self.events.put({"done_share": done, "best": best})

    def _run(self, config: dict[str, Any]) -> None:
        try:
            job: Job = ray.cloudpickle.loads(config["job"])
            try:
                if unseen := _unseen(config["run"], job):
                    self.events.put({"unseen": unseen})
                else:
                    self._train(job, config)
            except Exception as error:  # One trial's fault must not stop the others.
                job.fail(error)
        finally:
            self.events.put({"done": True})

    def _train(self, job: Job, config: dict[str, Any]) -> None:
        layout: Layout = config["layout"]
        if not layout.workers:
            team, read = Team(device=pick_device(layout.gpus)), read_ahead(use_threads(layout.cpus))
            job.run(Surroundings(team, read, self._report))
            return
        if self.trainer is None:
            from ray_ood.training.trainer import WarmTrainer

            storage = config["run"].scratch / "train"
            self.trainer = WarmTrainer(layout.workers, layout.cpus, layout.gpus, storage)
        self.trainer.run(job.run, self._report)
