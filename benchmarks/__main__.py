import argparse
import tempfile
from pathlib import Path

import ray_ood
from benchmarks import (
    audit,
    effects,
    embedding,
    fairness,
    faults,
    finalists,
    fine_tuning,
    launch,
    machine,
    memory,
    precision,
    search,
    tables,
    trials,
    unchanged,
    warm_start,
    winners,
)
from benchmarks.harness import Bench
from ray_ood.backend import cluster
from ray_ood.errors import unknown
from ray_ood.io.storage import Folder
from ray_ood.models.hardware import local_cpus

BENCHMARKS = {
    "demo": trials.demo,
    "trials": trials.throughput,
    "scale": trials.scale,
    "fine-tuning": fine_tuning.measure,
    "ddp": fine_tuning.data_parallel,
    "embed": embedding.measure,
    "search": search.measure,
    "winners": winners.measure,
    "finalists": finalists.measure,
    "saturated": finalists.saturated,
    "effects": effects.measure,
    "from": warm_start.measure,
    "precision": precision.measure,
    "memory": memory.measure,
    "continuing": trials.continuing,
    "tables": tables.measure,
    "wide": tables.wide,
    "limit": fairness.limit,
    "estimator": fairness.estimator,
    "audit": audit.measure,
    "busy": machine.busy,
    "sigterm": machine.sigterm,
    "faults": faults.measure,
    "launch": launch.measure,
    "unchanged": unchanged.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(BENCHMARKS)}")
    parser.add_argument("--source", help="the Waterbirds archive or folder; default: download it")
    parser.add_argument("--table", type=Folder.at, help="a prepared table, to add to `winners`")
    parser.add_argument("--case", type=int, action="append", help="of `faults`; default: all")
    parser.add_argument("--commit", default=Bench.commit, help="what `unchanged` compares with")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in BENCHMARKS:
            raise unknown("benchmark", name, BENCHMARKS)
    with tempfile.TemporaryDirectory() as scratch, cluster.environment({"RAY_ADDRESS": "local"}):
        bench = Bench(
            arguments.source, Path(scratch), arguments.table, arguments.case, arguments.commit
        )
        print(f"{local_cpus()} cores; the targets are for 2.")
        for name in arguments.names or BENCHMARKS:
            for result in BENCHMARKS[name](bench):
                print(result, flush=True)


with ray_ood.as_command():
    main()
