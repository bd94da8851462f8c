"""Short commands, from their start to their exit, beside those of the first release."""

import compileall
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import Bench, Result
from benchmarks.unchanged import ROOT, code_of

RELEASE = "1e17204"
_PREDICTIONS, _DEMOS = 5, 3


def _seconds(code: Path, folder: Path, line: str) -> float:
    """Run `ray-ood` from `code`, in `folder` and with a cache there."""
    own = {"PYTHONPATH": str(code), "RAY_OOD_CACHE": str(folder / "cache")}
    arguments = [sys.executable, "-m", "ray_ood", *line.split()]
    started = time.perf_counter()
    done = subprocess.run(
        arguments, cwd=folder, env=os.environ | own, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"ray-ood {line} failed on {code}:\n{done.stderr[-4000:]}")
    return time.perf_counter() - started


def _faster(what: str, then: float, now: float, target: float) -> Result:
    detail = f"{now:.2f} s against {then:.2f} s."
    return Result(f"{what}, times as fast as {RELEASE}", then / now, detail, at_least=target)


def _table(rows: int) -> pd.DataFrame:
    draws = np.random.default_rng(0)
    table = pd.DataFrame(draws.normal(size=(rows, 8)).round(3)).add_prefix("x")
    table["opened"] = np.datetime64("2020-01-01") + draws.integers(1500, size=rows)
    table["region"] = draws.choice(["north", "south", "east"], rows)
    table["label"] = np.where(table["x0"] + draws.normal(size=rows) > 0, "yes", "no")
    return table


def _predict(release: Path, folder: Path) -> Result:
    """Both predict with the mlp that the release has trained."""
    (table := _table(1000)).to_csv(folder / "all.csv", index=False)
    table.drop(columns="label").head(10).to_csv(folder / "new.csv", index=False)
    _seconds(release, folder, "prepare table --source all.csv --label label --out data")
    _seconds(release, folder, "train data --method erm --out run model.name=mlp training.steps=50")
    times: dict[Path, list[float]] = {release: [], ROOT: []}
    for _ in range(_PREDICTIONS):
        for code, own in times.items():
            own.append(_seconds(code, folder, "predict run --source new.csv --out scored.csv"))
            (folder / "scored.csv").unlink()
    return _faster("predict on 10 rows", *map(statistics.median, times.values()), target=4)


def measure(bench: Bench) -> Iterator[Result]:
    release = code_of(RELEASE, bench.folder())
    for code in (release, ROOT):  # As pip does when it installs.
        compileall.compile_dir(code / "ray_ood", quiet=1)
    yield _predict(release, bench.folder())
    # Ours goes first, so that the release never pays for reading Ray's files from the disk.
    lines = [(ROOT, "tune demo"), (ROOT, "tune demo resources.ray=false"), (release, "tune demo")]
    rounds = [[_seconds(code, bench.folder(), line) for code, line in lines] for _ in range(_DEMOS)]
    on_ray, without, then = np.median(rounds, 0)
    yield _faster("tune demo", then, on_ray, 2)
    yield _faster("tune demo resources.ray=false", then, without, 4)
