"""Embeds on a pool of Ray Data actors, which hold their GPUs only until the last block is done."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import pyarrow as pa
import ray.data
from ray.data._internal.cluster_autoscaler import rate_based_cluster_autoscaler

from ray_ood.backend import autoscaler
from ray_ood.backend.nodes import capacity, live_nodes
from ray_ood.backend.placement import granted_device
from ray_ood.backend.stream import quiet_context, tables
from ray_ood.config.sections import ResourceSettings
from ray_ood.data.feed import Block
from ray_ood.io.events import note
from ray_ood.io.process_state import replaced
from ray_ood.models.embedding import Embedding, FeatureBlocks, embed_blocks
from ray_ood.models.hardware import keep_freed_memory, use_threads
from ray_ood.search.resources import total

_MOST_CPU_ACTORS = _MOST_THREADS_FOR_A_GPU = 8
# A GPU embeds about this many blocks in the minutes that another node takes to start.
_BLOCKS_FOR_A_NEW_GPU = 2000
# A GPU's actor decodes the next blocks of a task while it embeds one.
_MOST_BLOCKS_IN_A_TASK = 32
# Actors that are lost this often without finishing a block are themselves the cause.
_MOST_LOSSES = 3
_LOST = (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError)


class _Embedder:
    """Reads its own rows, so that no other node works for it. A block's views become one file."""

    def __init__(
        self, embedding: Embedding, blocks: Sequence[Block], threads: int, gpus: int
    ) -> None:
        keep_freed_memory()
        self.dataset, self.blocks, self.threads = embedding.dataset, blocks, use_threads(threads)
        self.backbone = embedding.frozen(granted_device(gpus).type != "cpu")

    def __call__(self, task: pa.Table) -> Iterator[pa.Table]:
        places = task["block"].to_pylist()
        blocks = [self.blocks[place] for place in places]
        for index, content in embed_blocks(self.backbone, self.dataset, blocks, self.threads):
            views = pa.array([content], pa.large_binary())
            yield pa.table({"block": [places[index]], "views": views})


def _pool(blocks: int, use_gpus: bool) -> tuple[int, int, int]:
    """The actors, and the threads and the GPUs of each."""
    alive, nodes = [node["Resources"] for node in live_nodes()], capacity()
    if use_gpus and (gpus := int(total(nodes, "gpus"))):
        up = int(sum(node.get("GPU", 0) for node in alive))
        cores = min(kind.cpus / kind.gpus for kind in nodes if kind.gpus)
        actors = min(gpus, blocks, max(up, math.ceil(blocks / _BLOCKS_FOR_A_NEW_GPU)))
        return actors, max(1, min(int(cores), _MOST_THREADS_FOR_A_GPU)), 1
    sizes = [int(node.get("CPU", 1)) for node in alive]
    actors = min(sum(sizes), _MOST_CPU_ACTORS, blocks)
    return actors, min(max(sizes), sum(sizes) // actors), 0


def _embedded(
    embedding: Embedding, blocks: Sequence[Block], places: list[int], resources: ResourceSettings
) -> ray.data.Dataset:
    actors, threads, gpus = _pool(len(places), resources.gpus != 0)
    size = min(_MOST_BLOCKS_IN_A_TASK, math.ceil(len(places) / actors)) if gpus else 1
    tasks = math.ceil(len(places) / size)
    context = quiet_context()
    context.wait_for_min_actors_s = max(1, round(resources.wait_minutes * 60))
    context.target_max_block_size = None
    # Ray logs an error about actors that may restart, and warns about the way to forbid it.
    with ray.data.DataContext.current(context), warnings.catch_warnings(action="ignore"):
        rows = ray.data.from_blocks(
            [pa.table({"block": places[task * size :][:size]}) for task in range(tasks)]
        )
        return rows.map_batches(
            _Embedder,
            fn_constructor_args=(embedding, blocks, threads, gpus),
            batch_size=size,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1 if gpus else actors, max_size=actors),
            # Reserving cores would wait for ever beside a job that holds them.
            num_cpus=0,
            num_gpus=gpus,
            # Ray's own restart would wait for a new node without a limit.
            max_restarts=0,
            max_task_retries=0,
        )


def _without_spare_gpu() -> AbstractContextManager[None]:
    """Ray Data asks for one more of whatever its actors fill, even where the pool is complete."""
    return replaced(rate_based_cluster_autoscaler, "select_over_utilized_shapes", lambda *_: [])


def embed_on_ray_data(
    embedding: Embedding, blocks: Sequence[Block], resources: ResourceSettings
) -> FeatureBlocks:
    """When an actor or its node is lost, a new pool takes the blocks that are left."""
    left, losses = set(range(len(blocks))), 0
    while left:
        try:
            with _without_spare_gpu():
                for table in tables(_embedded(embedding, blocks, sorted(left), resources)):
                    places = table["block"].to_pylist()
                    yield from zip(places, table["views"].to_pylist(), strict=True)
                    left, losses = left.difference(places), 0
        except ray.exceptions.GetTimeoutError as error:
            what = "No worker was free to run the backbone"
            raise autoscaler.waited_in_vain(what, resources.wait_minutes) from error
        except ray.exceptions.RayError as error:
            losses += 1
            if not _is_loss(error) or losses == _MOST_LOSSES:
                raise embedding.failure(getattr(error, "cause", None) or error) from error
            note("Lost a worker that was embedding. A new one will take its rows.")


def _is_loss(error: BaseException) -> bool:
    """An actor that raised as it was built has died too, and would do so again."""
    return isinstance(error, _LOST) and not getattr(error, "actor_init_failed", False)
