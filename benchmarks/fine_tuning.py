"""Steps of a ResNet-18 through the Ray Data stream and the loop, beside plain PyTorch's."""

import contextlib
import json
import socket
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks import generated
from benchmarks.baselines import plain_ddp
from benchmarks.baselines.plain_steps import timed_steps
from benchmarks.harness import Bench, Result, timed
from ray_ood.backend import cluster
from ray_ood.data.dataset import Dataset
from ray_ood.evaluation.selection import RULES
from ray_ood.io.storage import Folder
from ray_ood.models.hardware import has_bfloat16, own_threads
from ray_ood.training.context import JobContext
from ray_ood.training.loop import Loop
from ray_ood.training.study_parsing import parse_studies

# Whole blocks of the stream are timed, of six steps each on one worker.
WARM_UP, STEPS, PAIRS = 3, 18, 60
MODEL, BATCH = "resnet18.a1_in1k", 16
_PATIENCE_SECONDS = 120


class _Enough(Exception):
    pass


def _ours(
    data: Dataset,
    workers: int,
    cpus: int,
    out: Folder,
    steps: int = WARM_UP + STEPS,
    pause: Callable[[], object] = lambda: None,
    **training: object,
) -> tuple[list[float], float, float]:
    """The seconds of each step, and those to start a first and a second trial.

    A step lasts from the end of one `pause` to the start of the next, with all that lies between.
    """
    from ray_ood.backend.trainer import WarmTrainer

    # The plan is far longer than what is timed, so the stream keeps decoding all the while.
    training = {"steps": 10_000, "batch_size": BATCH, "evaluations": 1} | training
    entry = {"model": {"name": f"timm/{MODEL}"}, "training": training}
    trial = parse_studies("erm", entry, {})[0].trial({})

    def train(context: JobContext) -> None:
        loop, seconds = Loop([trial], data, RULES["accuracy"], context=context), []
        backward, began = loop.backward, time.perf_counter()

        def timed_backward(*step):
            nonlocal began
            loss = backward(*step)
            seconds.append(time.perf_counter() - began)
            pause()
            if len(seconds) == steps:
                raise _Enough
            began = time.perf_counter()
            return loss

        loop.backward = timed_backward
        with contextlib.suppress(_Enough):
            loop.run()
        if context.distributed.rank == 0:
            out.write("seconds.json", json.dumps(seconds).encode())

    def build(context: JobContext) -> None:
        Loop([trial], data, RULES["accuracy"], context=context)

    with contextlib.closing(WarmTrainer(workers, cpus, 0, out)) as trainer:
        starts = []
        for _ in range(2):
            started = time.perf_counter()
            trainer.run(build)
            starts.append(time.perf_counter() - started)
        trainer.run(train)
    return json.loads(out.read("seconds.json")), *starts


@contextlib.contextmanager
def _ray_suspended() -> Iterator[None]:
    with contextlib.ExitStack() as resume:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
                resume.enter_context(contextlib.suppress(psutil.NoSuchProcess))
                resume.callback(process.resume)
        yield


def _in_turns(data: Dataset, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The seconds of our steps and of the plain loop's. A machine's speed drifts, so they take
    turns. Ray's processes stand still during the plain ones.
    """
    steps = WARM_UP + PAIRS
    rows = np.arange(steps * BATCH) % data.rows("train")
    images = (torch.from_numpy(data.inputs("train", rows)) / 127.5 - 1).unflatten(0, (steps, BATCH))
    labels = torch.from_numpy(data.labels("train").label[rows]).view(steps, BATCH)
    plain_steps = timed_steps(MODEL, images, labels, has_bfloat16(torch.device("cpu")))
    address, plain = str(folder / "turns"), []

    def take_turn() -> None:
        with socket.socket(socket.AF_UNIX) as turn:
            turn.connect(address)
            turn.recv(1)  # Until the other end is closed.

    with ThreadPoolExecutor(1) as thread, own_threads(2), socket.socket(socket.AF_UNIX) as turns:
        turns.bind(address)
        turns.listen()
        turns.settimeout(_PATIENCE_SECONDS)
        ours = thread.submit(_ours, data, 1, 2, Folder.at(folder), steps, take_turn)
        with contextlib.suppress(TimeoutError):  # Our side has failed, and raises below.
            for _ in range(steps):
                with turns.accept()[0], _ray_suspended():
                    plain.append(next(plain_steps))
    return np.array(ours.result()[0][WARM_UP:]), np.array(plain[WARM_UP:])


def measure(bench: Bench) -> Iterator[Result]:
    rows = np.arange((WARM_UP + STEPS) * BATCH)
    data = bench.resample(bench.images, {"train": rows, "validation": rows[:4], "test": rows[:4]})
    with cluster.connect():
        ours, plain = _in_turns(data, bench.folder())
        ratio = ours.sum() / plain.sum()
        error = np.std(ours - ratio * plain) / plain.mean() / np.sqrt(PAIRS)
        detail = (
            f"{ours.mean():.2f} s against {plain.mean():.2f} s, for {BATCH} images on 2 threads. "
            f"The standard error is {error:.3f}."
        )
        yield Result("A ResNet-18 step, over a plain loop's", ratio, detail, at_most=1.05)
        one, two = (_ours(data, workers, 1, Folder.at(bench.folder())) for workers in (1, 2))
    alone, shared = (np.mean(seconds[WARM_UP:]) for seconds, _, _ in (one, two))
    detail = f"{BATCH / shared:.1f} rows a second against {BATCH / alone:.1f}."
    yield Result("2 workers of one thread, over 1", alone / shared, detail, at_least=1.6)
    detail = f"The first trial took {two[1]:.1f} s."
    yield Result("Seconds to start a later trial on 2 workers", two[2], detail)


def _rows_a_second(ends: list[float]) -> float:
    return 2 * plain_ddp.BATCH * plain_ddp.STEPS / (ends[-1] - ends[plain_ddp.WARM_UP - 1])


def _torchrun(files: Path, folder: Path) -> float:
    # torchrun's TCP store would listen on every interface, so its processes meet in files.
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    own = {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    dtype = "bfloat16" if has_bfloat16(torch.device("cpu")) else "float32"
    launch = ["--nproc-per-node=2", *meeting, f"--rdzv-endpoint={folder}/agent"]
    script = ["-m", plain_ddp.__name__, MODEL, files, folder, dtype]
    timed("torch.distributed.run", *launch, *script, environment=own)
    return _rows_a_second(json.loads((folder / "ends.json").read_text()))


def data_parallel(bench: Bench) -> Iterator[Result]:
    """Two workers of one thread on either side. Both decode and augment the same JPEG files."""
    folder = bench.folder()
    data, steps = generated.photos(folder, 256), plain_ddp.WARM_UP + plain_ddp.STEPS
    before = _torchrun(folder / "files", bench.folder())
    with cluster.connect():
        training = {"batch_size": 2 * plain_ddp.BATCH, "augment": True}
        seconds, _, _ = _ours(data, 2, 1, Folder.at(bench.folder()), steps, **training)
    ours = _rows_a_second(np.cumsum(seconds).tolist())
    after = _torchrun(folder / "files", bench.folder())
    detail = f"{ours:.1f} rows a second, against {before:.1f} before it and {after:.1f} after."
    ratio = 2 * ours / (before + after)
    yield Result("2 workers on ResNet-18, over torchrun's DDP", ratio, detail, at_least=0.95)
