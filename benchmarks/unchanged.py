"""Whether the working tree trains as an earlier commit did, bit for bit.

Both run on this machine, since another processor or another torch may round differently.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy

from benchmarks.harness import Bench, Result

ROOT = Path(__file__).parent.parent


def _record(code: Path, out: Path) -> dict[str, dict[str, np.ndarray]]:
    """Run the short searches on `code`. Return each trial's losses, and each saved tensor."""
    line = [sys.executable, ROOT / "benchmarks/baselines/short_runs.py", out]
    own = {"PYTHONPATH": str(code), "RAY_OOD_CACHE": str(out / "cache")}
    done = subprocess.run(line, cwd=out, env=os.environ | own, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The short runs failed on {code}:\n{done.stderr[-4000:]}")
    losses, weights = {}, {}
    for file in out.glob("*/trials.parquet"):
        for (study, trial), rows in pd.read_parquet(file).groupby(["study", "trial"]):
            losses[f"{file.parent.name}/{study}/{trial}"] = rows["train_loss"].to_numpy(float)
    for file in out.glob("*/winners/*/model.safetensors"):
        for name, tensor in safetensors.numpy.load_file(file).items():
            weights[f"{file.parents[2].name}/{file.parent.name}/{name}"] = tensor
    return {"Trials whose losses differ": losses, "Saved tensors that differ": weights}


def _differing(then: dict[str, np.ndarray], now: dict[str, np.ndarray]) -> list[str]:
    def bits(array: np.ndarray | None) -> object:
        return None if array is None else (array.dtype, array.shape, array.tobytes())

    return sorted(name for name in then | now if bits(then.get(name)) != bits(now.get(name)))


def code_of(commit: str, folder: Path) -> Path:
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    return folder


def measure(bench: Bench) -> Iterator[Result]:
    earlier = code_of(bench.commit, bench.folder())
    then, now = _record(earlier, bench.folder()), _record(ROOT, bench.folder())
    for what in then:
        if not then[what]:
            raise RuntimeError(f"The runs of {bench.commit} left nothing to compare.")
        differing = _differing(then[what], now[what])
        first = f" The first are {', '.join(differing[:8])}." if differing else ""
        detail = f"Of {len(then[what])}, against {bench.commit}.{first}"
        yield Result(what, len(differing), detail, at_most=0)
