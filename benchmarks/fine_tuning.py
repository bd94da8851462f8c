"""Steps of a ResNet-18 through the Ray Data stream and the loop, beside plain PyTorch's."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import generated
from benchmarks.baselines import plain_ddp
from benchmarks.baselines.plain_steps import WARM_UP, mean_step, seconds_a_step
from benchmarks.harness import Bench, Result, timed
from ray_ood.backend import cluster
from ray_ood.data.dataset import Dataset
from ray_ood.evaluation.selection import RULES
from ray_ood.io.storage import Folder
from ray_ood.models.hardware import has_bfloat16
from ray_ood.training.loop import JobContext, Loop
from ray_ood.training.study import parse_studies

# Whole blocks of the stream are timed, of six steps each on one worker.
MODEL, STEPS, BATCH = "resnet18.a1_in1k", WARM_UP + 18, 16


class _Enough(Exception):
    pass


def _ours(
    data: Dataset, workers: int, cpus: int, out: Folder, steps: int = STEPS, **training: object
) -> tuple[list[float], float, float]:
    """The time at each step's end, and the seconds to start a first and a second trial."""
    from ray_ood.backend.trainer import WarmTrainer

    # The plan is far longer than what is timed, so the stream keeps decoding all the while.
    training = {"steps": 10_000, "batch_size": BATCH, "evaluations": 1} | training
    entry = {"model": {"name": f"timm/{MODEL}"}, "training": training}
    trial = parse_studies("erm", entry, {})[0].trial({})

    def train(context: JobContext) -> None:
        loop, ends = Loop([trial], data, RULES["accuracy"], context=context), []
        backward = loop.backward

        def timed_backward(*step):
            if len(ends) == steps:
                raise _Enough
            return backward(*step), ends.append(time.perf_counter())

        loop.backward = lambda *step: timed_backward(*step)[0]
        with contextlib.suppress(_Enough):
            loop.run()
        if context.distributed.rank == 0:
            out.write("ends.json", json.dumps(ends).encode())

    def build(context: JobContext) -> None:
        Loop([trial], data, RULES["accuracy"], context=context)

    with contextlib.closing(WarmTrainer(workers, cpus, 0, out)) as trainer:
        starts = []
        for _ in range(2):
            started = time.perf_counter()
            trainer.run(build)
            starts.append(time.perf_counter() - started)
        trainer.run(train)
    return json.loads(out.read("ends.json")), *starts


def measure(bench: Bench) -> Iterator[Result]:
    rows = np.arange(STEPS * BATCH)
    data = bench.resample(bench.images, {"train": rows, "validation": rows[:4], "test": rows[:4]})
    images = torch.from_numpy(data.inputs("train", rows)) / 127.5 - 1
    labels = torch.from_numpy(data.labels("train").label)
    batches = (images.unflatten(0, (STEPS, BATCH)), labels.view(STEPS, BATCH))
    torch.set_num_threads(2)
    baseline = partial(seconds_a_step, MODEL, *batches, has_bfloat16(torch.device("cpu")))
    before = baseline()
    with cluster.connect():
        one, two, whole = (
            _ours(data, workers, cpus, Folder.at(bench.folder()))
            for workers, cpus in [(1, 1), (2, 1), (1, 2)]
        )
    # Before and after, since a machine's speed drifts; and never beside Ray's own processes.
    plain = (before + baseline()) / 2
    alone, shared, step = (mean_step(ends) for ends, _, _ in (one, two, whole))
    detail = f"{step:.2f} s against {plain:.2f} s, for {BATCH} images on 2 threads."
    yield Result("A ResNet-18 step, over a plain loop's", step / plain, detail, at_most=1.05)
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
        ours = _rows_a_second(_ours(data, 2, 1, Folder.at(bench.folder()), steps, **training)[0])
    after = _torchrun(folder / "files", bench.folder())
    detail = f"{ours:.1f} rows a second, against {before:.1f} before it and {after:.1f} after."
    ratio = 2 * ours / (before + after)
    yield Result("2 workers on ResNet-18, over torchrun's DDP", ratio, detail, at_least=0.95)
