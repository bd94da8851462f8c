"""`python -m benchmarks.gpu`. It exits with 1 if a check fails or a target is missed."""

import argparse
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

from benchmarks.gpu import checks, timings
from benchmarks.gpu.setup import FULL, TINY, Setup
from ray_ood.models.hardware import local_cpus, pick_device, unusable_gpus, usable_gpus, use_threads

PARTS = {
    "methods": checks.methods,
    "backbones": checks.backbones,
    "decoding": checks.decoding,
    "search": checks.search,
    "resnet": timings.resnet,
    "bert": timings.bert,
    "embed": timings.embed,
    "pack": timings.pack,
}


def run(setup: Setup, names: list[str]) -> list[str]:
    """Print each result, and return the parts that failed. One that raises stops no other."""
    failed = []
    for name in names:
        try:
            for result in PARTS[name](setup):
                print(result, flush=True)
                failed += [name] * ("MISSED" in str(result))
        except Exception:
            traceback.print_exc()
            failed.append(name)
    return list(dict.fromkeys(failed))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--tiny", action="store_true", help="small sizes, which a CPU can run")
    arguments, began = parser.parse_args(), time.monotonic()
    if unknown := set(arguments.names) - set(PARTS):
        parser.error(f"there is no part '{min(unknown)}'. The parts are {', '.join(PARTS)}.")
    if not (usable_gpus() or arguments.tiny):
        sys.exit(unusable_gpus() or "There is no GPU here. Add --tiny to try the suite on the CPU.")
    device = pick_device(usable_gpus())
    threads = use_threads(1 if arguments.tiny else min(local_cpus(), 16))
    title = torch.cuda.get_device_name() if device.type == "cuda" else device.type
    print(f"torch {torch.__version__} on {title}, with {threads} threads.", flush=True)
    names = arguments.names or list(PARTS)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"RAY_OOD_CACHE": f"{scratch}/cache", "HF_HUB_OFFLINE": "1"}
        failed = run(Setup(device, TINY if arguments.tiny else FULL, threads, Path(scratch)), names)
    passed, seconds = len(names) - len(failed), time.monotonic() - began
    print(f"{passed} of {len(names)} parts passed in {seconds:.0f} s.")
    sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
