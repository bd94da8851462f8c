"""Whole `ray-ood tune` commands: their speed, and how it scales."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.baselines import stock_tune
from benchmarks.harness import Bench, Result, Usage, timed
from ray_ood.data.dataset import Dataset
from ray_ood.io.storage import Folder
from ray_ood.runs.records import read_records

TRIALS, PROCESS_TRIALS, STOCK_TRIALS = 1000, 20, 4
_measured: dict[tuple[str, int], Usage] = {}


def _tune(bench: Bench, data: Dataset, trials: int) -> Usage:
    if (key := (data.folder.uri, trials)) not in _measured:
        _measured[key] = timed(
            *("ray_ood", "tune", "waterbirds_frozen", "--method", "rcsv", "--out", bench.folder()),
            *(f"data={data.folder.uri}", f"search.trials={trials}", "search.prune=false"),
        )
    return _measured[key]


def demo(bench: Bench) -> Iterator[Result]:
    cold = {"RAY_OOD_CACHE": str(bench.folder())}
    usage = timed("ray_ood", "tune", "demo", "--out", bench.folder(), environment=cold)
    yield Result("ray-ood tune demo, seconds", usage.seconds, "With an empty cache.", at_most=60)


def throughput(bench: Bench) -> Iterator[Result]:
    ours, tensors = _tune(bench, bench.features, TRIALS).seconds, bench.tensors

    def result(baseline: str, seconds: float, trials: int, target: float) -> Result:
        detail = f"{TRIALS:,} trials in {ours:.1f} s, against {trials} in {seconds:.1f} s."
        ratio = (TRIALS / ours) / (trials / seconds)
        return Result(f"Trials an hour, over {baseline}", ratio, detail, at_least=target)

    started = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        module = "benchmarks.baselines.one_trial"
        list(pool.map(lambda seed: timed(module, tensors, seed), range(PROCESS_TRIALS)))
    yield result("a process each", time.perf_counter() - started, PROCESS_TRIALS, 100)
    stock = stock_tune.seconds(tensors, STOCK_TRIALS, bench.folder())
    yield result("stock Tune around a TorchTrainer", stock, STOCK_TRIALS, 500)


def scale(bench: Bench) -> Iterator[Result]:
    features = bench.features
    usual = _tune(bench, features, TRIALS)
    tenfold = {
        split: np.tile(np.arange(features.rows(split)), 10) for split in features.manifest.splits
    }
    for what, data, trials in [
        ("rows", bench.resample(features, tenfold), TRIALS),
        ("trials", features, 10 * TRIALS),
    ]:
        large = _tune(bench, data, trials)
        detail = f"{large.seconds:.1f} s against {usual.seconds:.1f} s."
        yield Result(
            f"Ten times the {what}, time", large.seconds / usual.seconds, detail, at_most=12
        )
        detail = f"{large.megabytes:,.0f} MB against {usual.megabytes:,.0f} MB."
        ratio = large.megabytes / usual.megabytes
        yield Result(f"Ten times the {what}, the driver's memory", ratio, detail, at_most=2)


def continuing(bench: Bench) -> Iterator[Result]:
    """A sweep of 10,000 small trials, and how soon a larger one gets to its first new trial."""
    out = bench.folder()
    line = ("ray_ood", "tune", "demo", "--method", "rcsv", "--out", out, "model.name=linear")
    line += ("training.steps=100",)
    usage = timed(*line, f"search.trials={10 * TRIALS}")
    ended = json.loads((out / "results.json").read_text())["methods"]["rcsv"]["trials"]
    yield Result(
        "Trials of a large sweep", ended, f"In {usage.seconds:.0f} s.", at_least=10 * TRIALS
    )
    began = time.time()
    timed(*line, f"search.trials={10 * TRIALS + 1}")
    [record] = read_records(Folder.at(out) / "jobs/rcsv" / f"{10 * TRIALS:05d}")
    detail = "From the command's start to the end of its first new trial."
    yield Result("Seconds to continue it", record.ended - began, detail, at_most=30)
