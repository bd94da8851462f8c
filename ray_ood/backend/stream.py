"""Turns blocks of planned row ids into inputs, with Ray Data."""

import logging
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data.block import BlockMetadata
from ray.data.datasource import Datasource, ReadTask

from ray_ood.data.arrays import from_arrow, to_arrow
from ray_ood.data.dataset import Dataset
from ray_ood.data.feed import BLOCK_BYTES, Blocks


def _read(dataset: Dataset, blocks: Blocks, indices: range) -> Iterator[pa.Table]:
    for index in indices:
        inputs = dataset.inputs(*blocks[index])
        yield pa.table({"block": np.full(len(inputs), index), "inputs": to_arrow(inputs)})


def _read_shared(shared: "ray.ObjectRef[Any]", indices: range) -> Iterator[pa.Table]:
    dataset, blocks = ray.get(shared)
    return _read(dataset, blocks, indices)


class _PlannedRows(Datasource):
    """One read task for each block, or for each few where a long run has very many."""

    MOST_TASKS = 20_000

    def __init__(self, dataset: Dataset, blocks: Blocks) -> None:
        super().__init__()
        self.count = len(blocks)
        self.shared = ray.put((dataset, blocks))

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ReadTask]:
        size = -(-self.count // self.MOST_TASKS)
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [
            ReadTask(partial(_read_shared, self.shared, range(self.count)[i : i + size]), unknown)
            for i in range(0, self.count, size)
        ]


_waiting = threading.Event()


class _Pace(ExecutionCallback):
    """Slows Ray Data's scheduler down while nobody waits for rows.

    Once the readers are as far ahead as they may be, it would spin, and take a core and the
    interpreter's lock from training.
    """

    def on_execution_step(self, executor: Any) -> None:
        time.sleep(0.01)
        _waiting.wait(0.25)


def tables(rows: ray.data.Dataset) -> Iterator[pa.Table]:
    """The blocks of a dataset with a `quiet_context`, with its scheduler awake while one is due."""
    blocks = iter(rows.iter_batches(batch_size=None, batch_format="pyarrow"))
    while True:
        _waiting.set()
        try:
            table = next(blocks, None)
        finally:
            _waiting.clear()
        if table is None:
            return
        yield table


def quiet_context() -> ray.data.DataContext:
    """Settings for a dataset that prints nothing, and that is read through `tables`."""
    context = ray.data.DataContext.get_current().copy()
    context.custom_execution_callback_classes = [_Pace]
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    return context


def planned_rows(dataset: Dataset, blocks: Blocks, readers: int) -> ray.data.Dataset:
    """A Ray Dataset of the rows in `blocks`, in order, with the columns `block` and `inputs`."""
    context = quiet_context()
    context.execution_options.preserve_order = True
    # A slow step or a long evaluation reads nothing for a while, and is no stall.
    context.execution_no_progress_timeout_s = -1
    source = _PlannedRows(dataset, blocks)
    with ray.data.DataContext.current(context):
        # Readers reserve no CPU: trainers may hold every core, and would wait for them for ever.
        return ray.data.read_datasource(
            source,
            num_cpus=0,
            # Elsewhere they would send pixels over the network, and keep idle nodes up.
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
            compute=ray.data.TaskPoolStrategy(size=readers),
            override_num_blocks=min(source.count, source.MOST_TASKS),
        )


def read_streamed(dataset: Dataset, blocks: Blocks, readers: int = 1) -> Iterator[np.ndarray]:
    """Yield the inputs of all the blocks, in order and in pieces of any size."""
    rows = planned_rows(dataset, blocks, readers)
    # Unchecked, the readers would fill the object store with rows that a stopped trial never uses.
    ahead = ray.data.ExecutionResources.for_limits(object_store_memory=4 * readers * BLOCK_BYTES)
    rows.context.execution_options.resource_limits = ahead
    for table in tables(rows):
        yield from_arrow(table["inputs"], dataset.shape)


def predict_on_ray(predictor: Any, dataset: Any, options: dict[str, Any]) -> Any:
    """Score a user's Ray Dataset lazily, in tasks on the cluster that it is on."""
    stored = ray.put(predictor)

    def predict(rows: pa.Table) -> Any:
        return ray.get(stored).predict(rows, **options)

    return dataset.map_batches(predict, batch_format="pyarrow", batch_size=None)
