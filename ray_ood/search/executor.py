"""An executor runs the jobs that a scheduler hands out. This one does so in this process."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from ray_ood.config.sections import ResourceSettings
from ray_ood.data.dataset import Dataset
from ray_ood.data.feed import Block, read_ahead
from ray_ood.io.storage import Folder
from ray_ood.models.embedding import Embedding, FeatureBlocks, embed_here
from ray_ood.models.hardware import own_threads, pick_device
from ray_ood.search.jobs import Fault
from ray_ood.search.resources import Layout, Nodes, this_machine
from ray_ood.search.scheduler import Scheduler
from ray_ood.training.context import JobContext
from ray_ood.training.forward import DistContext


class Executor(Protocol):
    """Where a search runs. At equal concurrency, every executor gives the same run."""

    # How many jobs it can run at once, if that does not depend on the machines.
    max_concurrent: int | None

    @property
    def is_remote(self) -> bool:
        """Whether the jobs go to a cluster that was joined, and not to this machine."""

    def connected(self) -> contextlib.AbstractContextManager[None]:
        """The block in which the other methods may be called."""

    def nodes(self) -> list[Nodes]:
        """The machines that jobs can run on, at their most."""

    def check_access(self, dataset: Dataset, out: Folder) -> None:
        """Refuse a dataset or a run's folder that a job could not reach."""

    def embed(self, embedding: Embedding, blocks: Sequence[Block]) -> FeatureBlocks:
        """Yield each block's place in `blocks`, and its features."""

    def run(self, scheduler: Scheduler, layout: Layout) -> None:
        """Run the scheduler's jobs until it is done, and tell it how each one goes."""


class LocalExecutor:
    """Runs one job after another in this process, and imports no Ray."""

    max_concurrent: int | None = 1
    is_remote = False

    def __init__(self, resources: ResourceSettings) -> None:
        self.resources = resources

    def connected(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def nodes(self) -> list[Nodes]:
        return [this_machine()]

    def check_access(self, dataset: Dataset, out: Folder) -> None:
        """This process has opened both already."""

    def embed(self, embedding: Embedding, blocks: Sequence[Block]) -> FeatureBlocks:
        return embed_here(embedding, blocks, use_gpu=self.resources.gpus != 0)

    def run(self, scheduler: Scheduler, layout: Layout) -> None:
        distributed = DistContext(device=pick_device(layout.gpus))
        with own_threads(layout.cpus) as threads:
            while job := scheduler.next_job():
                report = partial(scheduler.report, job)
                try:
                    job.run(JobContext(distributed, read_ahead(threads), report))
                except Exception as error:  # One trial's fault must not stop the others.
                    scheduler.finish(job, Fault.of(error))
                else:
                    scheduler.finish(job)
