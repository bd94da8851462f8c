"""A Ray Train `TorchTrainer` whose data-parallel workers stay warm from one trial to the next.

Starting one can cost half a minute. So its workers take trials from a mailbox, keeping
their imports, shards and backbone, until it is closed or has been idle for a while.
"""

import contextlib
import os
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
from ray.train.torch import config as torch_config
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_ood.backend import cluster
from ray_ood.backend.mailbox import Mailbox
from ray_ood.backend.placement import granted_device
from ray_ood.backend.stream import read_streamed
from ray_ood.io.storage import Folder
from ray_ood.models.hardware import has_apple_gpu, keep_freed_memory, use_threads
from ray_ood.training.context import JobContext, Progress, Report
from ray_ood.training.forward import DistContext, lost_a_peer

Work = Callable[[JobContext], None]
# Idle workers hold resources that a trial elsewhere may be waiting for.
_IDLE_SECONDS = 30
_CLOSING_SECONDS = 20
_NO_RETRIES = ray.train.FailureConfig(max_preemption_failures=0)


def _has_cuda() -> bool:
    return torch.cuda.is_available()


class _Backend(torch_config._TorchBackend):
    """Can have the ranks meet in a file. torch's TCP store would listen on every interface."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        # NCCL would fail with no word of the cause. `_serve` says what is wrong with the GPU.
        if backend_config.backend == "nccl" and not all(worker_group.execute(_has_cuda)):
            backend_config = replace(backend_config, backend="gloo")
        if not backend_config.init_method.startswith("file://"):
            super().on_start(worker_group, backend_config)
            return
        worker_group.execute(torch_config._set_torch_distributed_env_vars)  # RANK and the like.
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
class _Config(ray.train.torch.TorchConfig):
    @property
    def backend_cls(self) -> type[_Backend]:
        return _Backend


def process_group(backend: str, name: str) -> Any:
    """A TorchConfig. On a private Ray the ranks meet in a file, which `name` makes their own."""
    if scratch := cluster.local_scratch():
        return _Config(backend, init_method=f"file://{os.path.join(scratch, name)}")
    return _Config(backend)


class _TrainReports:
    """Calls `ray.train.report` in a thread: it waits for all ranks, and for Ray Train's poll."""

    def __init__(self, distributed: DistContext) -> None:
        self.distributed, self.thread = distributed, ThreadPoolExecutor(1)
        self.unsent: list[Future[None]] = []

    def send(self, progress: Progress) -> None:
        """Every rank must call this. All of them drop a report if two are still on their way."""
        self.unsent = [report for report in self.unsent if not report.done()]
        if self.distributed.agree(len(self.unsent) < 2):
            metrics = {"done": progress.done, "best_score": progress.best, "rows": progress.rows}
            self.unsent.append(self.thread.submit(ray.train.report, metrics))


def _serve(mailbox: Any, cpus: float, gpus: float) -> None:
    """The training function of every worker."""
    context = ray.train.get_context()
    device = granted_device(gpus)
    if device.type == "cuda":
        device = ray.train.torch.get_device()
    distributed = DistContext(context.get_world_rank(), context.get_world_size(), device)
    reports = _TrainReports(distributed)
    read = partial(read_streamed, readers=use_threads(cpus))
    keep_freed_memory()

    def report(progress: Progress) -> None:
        if distributed.rank == 0:
            # An async actor keeps no order, so an unawaited report could come after the finish.
            # As bytes, so that the mailbox need not import torch to pass it on.
            ray.get(mailbox.tell.remote(ray.cloudpickle.dumps(progress)))

    while (work := ray.get(mailbox.take.remote(distributed.rank))) is not None:
        ray.cloudpickle.loads(work)(JobContext(distributed, read, report, evaluated=reports.send))
        if distributed.device.type == "cuda":
            torch.cuda.empty_cache()
        mailbox.finish.remote()
    reports.thread.shutdown()


class WarmTrainer:
    """`cpus` and `gpus` are for each worker. `storage` takes Ray Train's own files meanwhile."""

    def __init__(
        self, workers: int, cpus: float, gpus: float, storage: Folder, **scaling: Any
    ) -> None:
        self.scaling = scaling  # More arguments of `ScalingConfig`.
        self.workers, self.cpus, self.gpus, self.storage = workers, cpus, gpus, storage
        self.mailbox: Any = None
        self.fitting: Future[None] | None = None

    def run(self, work: Work, report: Report = lambda progress: None) -> None:
        """Call `work` on every worker. If it raises, so does this, and the workers are replaced."""
        message = ray.cloudpickle.dumps(work)
        while not self._post(message):
            self.close()
            self._start()
        while (event := ray.get(self.mailbox.hear.remote())) is not None:
            if event == "stopped":
                assert self.fitting is not None
                raise self.fitting.exception() or RuntimeError("the workers stopped")
            report(ray.cloudpickle.loads(event))

    def close(self) -> None:
        """Let the workers end, so that Ray Train gives their resources back."""
        if self.fitting is not None:
            self.mailbox.close.remote()
            with contextlib.suppress(TimeoutError):
                self.fitting.exception(_CLOSING_SECONDS)
        self.mailbox = self.fitting = None

    def _post(self, message: bytes) -> bool:
        if self.fitting is None or self.fitting.done():
            return False
        try:
            return bool(ray.get(self.mailbox.post.remote(message)))
        except ray.exceptions.RayActorError:
            return False

    def _start(self) -> None:
        # On this node, so that there is one fewer whose loss would end the trial.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        actor = ray.remote(num_cpus=0, scheduling_strategy=here)(Mailbox)
        self.mailbox = actor.remote(self.workers, _IDLE_SECONDS)
        thread = ThreadPoolExecutor(1)
        self.fitting = thread.submit(self._fit, self.mailbox)
        thread.shutdown(wait=False)

    def _fit(self, mailbox: Any) -> None:
        cpus, gpus, name = self.cpus, self.gpus, f"train-{uuid.uuid4().hex[:12]}"
        apple = has_apple_gpu()
        try:
            ray.train.torch.TorchTrainer(
                lambda: _serve(mailbox, cpus, gpus),
                torch_config=process_group("nccl" if gpus and not apple else "gloo", name),
                scaling_config=ray.train.ScalingConfig(
                    num_workers=self.workers,
                    use_gpu=gpus > 0,
                    resources_per_worker={"CPU": cpus, **({"GPU": gpus} if gpus else {})},
                    **self.scaling,
                ),
                # Train would restart preempted workers with an empty mailbox, and wait for ever.
                run_config=ray.train.RunConfig(name, self.storage.uri, failure_config=_NO_RETRIES),
            ).fit()
        except ray.train.ControllerError as error:
            raise error.controller_failure from error
        except ray.train.WorkerGroupError as error:
            # The other ranks fail only because they lost the one that failed first.
            causes = sorted(error.worker_failures.values(), key=lost_a_peer)
            raise causes[0] if causes else error from error
        finally:
            mailbox.stop.remote()
