import argparse
import tempfile
from pathlib import Path

import ray_ood
from benchmarks import (
    audit,
    clusters,
    cues,
    effects,
    embedding,
    fairness,
    faults,
    finalists,
    fine_tuning,
    last_layers,
    launch,
    machine,
    memory,
    precision,
    priors,
    recommendation,
    search,
    slots,
    staged,
    start_up,
    tables,
    trees,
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
    "start-up": start_up.measure,
    "trials": trials.throughput,
    "ail": staged.measure,
    "slots": slots.measure,
    "scale": trials.scale,
    "fine-tuning": fine_tuning.measure,
    "last-layers": last_layers.measure,
    "ddp": fine_tuning.data_parallel,
    "embed": embedding.measure,
    "search": search.measure,
    "priors": priors.measure,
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
    "adult": trees.adult,
    "peers": trees.beside_peers,
    "trees-scale": trees.scale,
    "limit": fairness.limit,
    "estimator": fairness.estimator,
    "cues": cues.planted,
    "dropped": cues.dropped,
    "slices": cues.noise,
    "real-cues": cues.real,
    "bird-cues": cues.birds,
    "diagnose-time": cues.speed,
    "planted": recommendation.planted,
    "clean": recommendation.clean,
    "birds": recommendation.birds,
    "unopposed": recommendation.unopposed,
    "audit": audit.measure,
    "busy": machine.busy,
    "sigterm": machine.sigterm,
    "faults": faults.measure,
    "launch": launch.measure,
    "preemption": clusters.preemption,
    "slurm": clusters.slurm,
    "unchanged": unchanged.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(BENCHMARKS)}")
    parser.add_argument("--source", help="the Waterbirds archive or folder; default: download it")
    parser.add_argument("--table", type=Folder.at, help="a prepared table, to add to `winners`")
    parser.add_argument("--case", type=int, action="append", help="of `faults`; default: all")
    parser.add_argument("--commit", default=Bench.commit, help="what `unchanged` compares with")
    parser.add_argument("--keep", type=Path, help="a folder for the runs; default: a temporary one")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in BENCHMARKS:
            raise unknown("benchmark", name, BENCHMARKS)
    with tempfile.TemporaryDirectory() as scratch, cluster.environment({"RAY_ADDRESS": "local"}):
        (folder := arguments.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        bench = Bench(arguments.source, folder, arguments.table, arguments.case, arguments.commit)
        print(f"{local_cpus()} cores; the targets are for 2.")
        for name in arguments.names or BENCHMARKS:
            for result in BENCHMARKS[name](bench):
                print(result, flush=True)


with ray_ood.as_command():
    main()
