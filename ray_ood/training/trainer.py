"""Runs a function on the data-parallel workers of a Ray Train `TorchTrainer`."""

import contextlib
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
from ray.train.torch import config as torch_config

from ray_ood import cluster
from ray_ood.data.stream import read_streamed
from ray_ood.storage import Folder
from ray_ood.training.loop import Surroundings
from ray_ood.training.team import Team


class _FileBackend(torch_config._TorchBackend):
    """Has the ranks meet in a file. torch's TCP store would listen on every interface."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        ray.get(
            [
                worker_group.execute_single_async(
                    rank,
                    torch_config._setup_torch_process_group,
                    backend=backend_config.backend,
                    world_rank=rank,
                    world_size=len(worker_group),
                    init_method=backend_config.init_method,
                    timeout_s=backend_config.timeout_s,
                )
                for rank in range(len(worker_group))
            ]
        )


@dataclass
class _FileConfig(ray.train.torch.TorchConfig):
    @property
    def backend_cls(self) -> type[_FileBackend]:
        return _FileBackend


def _report(done: float, best: float | None) -> None:
    ray.train.report({"done_share": done, "best": best})


def _on_worker(function: Callable[[Surroundings], None], cpus: float) -> None:
    context = ray.train.get_context()
    threads = max(1, int(cpus))
    torch.set_num_threads(threads)
    team = Team(context.get_world_rank(), context.get_world_size(), ray.train.torch.get_device())
    function(Surroundings(team, partial(read_streamed, readers=threads), _report, 5.0))


def run_on_workers(
    function: Callable[[Surroundings], None],
    workers: int,
    cpus: float,
    gpus: float,
    storage: Folder,
    callbacks: Sequence[Any] = (),
) -> None:
    """Call `function` on each worker. `storage` takes Ray Train's own files, for this call only."""
    backend, name = "nccl" if gpus else "gloo", f"train-{uuid.uuid4().hex[:12]}"
    process_group = ray.train.torch.TorchConfig(backend)
    if scratch := cluster.local_scratch():
        process_group = _FileConfig(backend, init_method=f"file://{os.path.join(scratch, name)}")
    trainer = ray.train.torch.TorchTrainer(
        lambda: _on_worker(function, cpus),
        torch_config=process_group,
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers,
            use_gpu=gpus > 0,
            resources_per_worker={"CPU": cpus, **({"GPU": gpus} if gpus else {})},
        ),
        run_config=ray.train.RunConfig(name, storage.uri, callbacks=list(callbacks)),
    )
    try:
        # A report waits for the controller's next poll, which by default is 2 s away.
        with cluster.environment({"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25"}):
            trainer.fit()
    except ray.train.WorkerGroupError as error:
        raise next(iter(error.worker_failures.values()), error) from error
    finally:
        with contextlib.suppress(OSError):
            storage.delete(name)
