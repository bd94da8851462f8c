"""How a TorchTrainer's ranks find each other."""

import os
from dataclasses import dataclass
from typing import Any

import ray
import ray.train.torch
from ray.train.torch import config as torch_config

from ray_ood import cluster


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


def process_group(backend: str, name: str) -> Any:
    """A TorchConfig. On a private Ray the ranks meet in a file, which `name` makes their own."""
    if scratch := cluster.local_scratch():
        return _FileConfig(backend, init_method=f"file://{os.path.join(scratch, name)}")
    return ray.train.torch.TorchConfig(backend)
