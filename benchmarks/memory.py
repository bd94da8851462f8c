"""Training on shards ten times the size of the memory that the process is allowed."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Result
from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.io.storage import Folder

# A ResNet-50's features, in Waterbirds' training shares, and sorted by group as class folders are.
WIDTH, SHARES = 2048, (0.73, 0.038, 0.012, 0.22)
CAP_GB, CACHE_GB, STEPS = 2, 0.25, 6000


def _write(folder: Path, gigabytes: float) -> Dataset:
    generator = np.random.default_rng(0)
    noise = generator.standard_normal((4096, WIDTH), np.float32)

    def chunks() -> Iterator[Rows]:
        sizes = {"train": round(gigabytes * 2**30 / (4 * WIDTH)), "validation": 1024, "test": 8}
        for split, rows in sizes.items():
            groups = np.searchsorted(np.cumsum(SHARES), (np.arange(rows) + 0.5) / rows)
            for start in range(0, rows, len(noise)):
                group = groups[start : start + len(noise)]
                inputs = noise[: len(group)] + generator.random(dtype=np.float32)
                yield Rows(split, [""] * len(group), {"x": inputs}, group // 2, group % 2)

    inputs = Inputs(kind="features", views={"x": (WIDTH,)})
    description = Description(name="wide", inputs=inputs, classes=["0", "1"], attributes=["a", "b"])
    return write_dataset(Source(description, chunks()), Folder.at(folder))


def _train(folder: str) -> None:
    """One linear head on group-balanced batches: the least arithmetic that a row can get."""
    import torch

    from ray_ood.evaluation.selection import RULES
    from ray_ood.training.loop import Loop
    from ray_ood.training.study_parsing import parse_studies

    torch.set_num_threads(1)
    entry = {"training": {"steps": STEPS, "cache_gb": CACHE_GB}}
    trial, dataset = (
        parse_studies("ermrs_yz", entry, {})[0].trial({}),
        Dataset.open(Folder.at(folder)),
    )
    loop = Loop([trial], dataset, RULES["worst_group"])
    counts, backward = [], loop.backward

    def counting(stage, step, forward):
        counts.append(torch.bincount(2 * step.label + step.attribute, minlength=4))
        return backward(stage, step, forward)

    loop.backward, began = counting, time.perf_counter()
    loop.run()
    pace = loop.rows / (time.perf_counter() - began)
    # Over every 100 steps, not only on the whole.
    shares = torch.stack(counts).view(-1, 100, 4).sum(1) / (100 * trial.training.batch_size)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps([pace, shares.min().item(), shares.max().item(), peak]))


def _measured(dataset: Dataset, cap: str) -> list[float]:
    for shard in Path(dataset.folder.uri).rglob("*.parquet"):
        with shard.open("rb") as file:  # The system's own cache is not to stand in for ours.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    line = ["prlimit", f"--data={cap}", sys.executable, "-m", __name__]
    # The cap counts addresses that are only reserved, of which Arrow's allocator would take 1 GB.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MIMALLOC_ARENA_RESERVE": "32MiB"}
    return json.loads(subprocess.check_output([*line, dataset.folder.uri], env=environment))


def measure(bench: Bench) -> Iterator[Result]:
    cached = _measured(_write(bench.folder(), 0.9 * CACHE_GB), "unlimited")[0]
    large = _write(bench.folder(), 10 * CAP_GB)
    pace, least, most, peak = _measured(large, str(int(CAP_GB * 2**30)))
    detail = (
        f"{pace:,.0f} against {cached:,.0f}, on {10 * CAP_GB:g} GB under a cap of {CAP_GB:g} GB "
        f"(peak {peak:.2f} GB resident). In every 100 steps each of 4 groups had "
        f"{least:.1%} to {most:.1%} of the rows."
    )
    yield Result("Rows a second beyond memory, over cached", pace / cached, detail, at_least=0.5)


if __name__ == "__main__":
    _train(sys.argv[1])
