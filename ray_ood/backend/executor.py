"""The executor that runs jobs on Ray Tune, and embeds on Ray Data."""

import contextlib
import importlib
from collections.abc import Sequence
from types import ModuleType

from ray_ood.backend import autoscaler, cluster
from ray_ood.backend.dashboard import announce
from ray_ood.backend.nodes import capacity, check_nodes, is_joined, may_grow
from ray_ood.config.sections import ResourceSettings
from ray_ood.data.dataset import Dataset
from ray_ood.data.feed import Block
from ray_ood.data.manifest import MANIFEST
from ray_ood.io import process_state
from ray_ood.io.storage import Folder
from ray_ood.models.embedding import Embedding, FeatureBlocks
from ray_ood.search.executor import Executor, LocalExecutor
from ray_ood.search.resources import Layout, Nodes, jobs_that_fit
from ray_ood.search.scheduler import Scheduler


class RayExecutor:
    """Joins the user's cluster at once. A private Ray is started only when there is work for it."""

    max_concurrent: int | None = None

    def __init__(self, resources: ResourceSettings) -> None:
        self.resources = resources

    @property
    def is_remote(self) -> bool:
        return cluster.is_connected()

    def connected(self) -> contextlib.AbstractContextManager[None]:
        return cluster.connect() if cluster.address_to_join() else contextlib.nullcontext()

    def nodes(self) -> list[Nodes]:
        asked = self.resources
        least = Layout(asked.workers, asked.cpus or 1, asked.gpus or 0, concurrency=1)
        if is_joined() and not jobs_that_fit(least, capacity()) and autoscaler.has_hidden_limits():
            bundle = {"CPU": least.cpus} | ({"GPU": least.gpus} if least.gpus else {})
            autoscaler.ask_for([bundle] * max(1, asked.workers), asked.wait_minutes)
        return capacity()

    def check_access(self, dataset: Dataset, out: Folder) -> None:
        announce(cluster.dashboard_url())
        check_nodes((dataset.folder, MANIFEST), out, may_grow())

    def embed(self, embedding: Embedding, blocks: Sequence[Block]) -> FeatureBlocks:
        with cluster.warming_up(cluster.FOR_EMBEDDING), cluster.connect():
            from ray_ood.backend.embedder import embed_on_ray_data

            yield from embed_on_ray_data(embedding, blocks, self.resources)

    def run(self, scheduler: Scheduler, layout: Layout) -> None:
        joined = cluster.is_connected()
        scheduler.dashboard = cluster.dashboard_url()
        with cluster.connect(self.resources.dashboard, meanwhile=_tuner):
            _tuner().run_on_tune(scheduler, layout, self.resources, ray_stays=joined)


def _tuner() -> ModuleType:
    with process_state.preserved_over_import():
        return importlib.import_module("ray_ood.backend.tuner")


def choose_executor(resources: ResourceSettings, one_job: bool = False) -> Executor:
    """Ray, unless `resources` say otherwise. It is not started for `one_job` with no workers."""
    is_needed = not one_job or resources.workers or cluster.has_cluster()
    return RayExecutor(resources) if resources.ray and is_needed else LocalExecutor(resources)
