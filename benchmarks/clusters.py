"""A preemption under Ray's autoscaler, and clusters/slurm.sh under a real Slurm. Both need root."""

import json
import os
import sys
import time
from collections.abc import Iterator

from benchmarks.harness import Bench, Result
from ray_ood import UserError
from tests.autoscaling import METHOD, Cloud
from tests.held_method import HELD_AT_STEP
from tests.lab import ROOT, Lab, lacks, open_lab, until
from tests.support import make_features

_SLURM = """
ClusterName=lab
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={own}/munge
StateSaveLocation={own}/state
SlurmdSpoolDir={own}/spool
SlurmctldPidFile={own}/slurmctld.pid
SlurmdPidFile={own}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
NodeName=head,worker CPUs=1 RealMemory=4000
PartitionName=all Nodes=ALL Default=YES
"""
_SHOW_NODES = (
    "import json, ray; ray.init(); print(json.dumps([n['Resources'] for n in ray.nodes()]))"
)


def preemption(bench: Bench) -> Iterator[Result]:
    """From the drain of a trial's node to its next step, on a node that had to be started."""
    if reason := lacks():
        raise UserError(f"Preempting a node {reason}.")
    cases = [
        ("a trial that holds a GPU", {"gpus": 1}),
        ("a TorchTrainer with two GPU workers", {"workers": 2, "gpus": 1}),
    ]
    for name, resources in cases:
        with open_lab() as lab:
            ranks = resources.get("workers", 1)
            cloud = Cloud(lab, cpu_nodes=1, gpu_nodes=1, idle_seconds=60, gpus_each=ranks)
            experiment = {
                "data": make_features(lab.folder / "data").folder.uri,
                "methods": {"held": {"method": METHOD}},
                "training": {"steps": 12, "evaluations": 3},
                "search": {"trials": 1, "seeds": 0},
                "resources": resources | {"checkpoint_seconds": 0},
            }
            (file := lab.folder / "e.yaml").write_text(json.dumps(experiment))
            command = cloud.machine.ray_ood("tune", file, "--out", lab.folder / "run")
            step = cloud.preempt_a_held_trial(command, ranks, "gpu")[0]
            seconds = time.monotonic() - cloud.preempted_at
            command.check()
        assert step == HELD_AT_STEP, step
        yield Result(f"Seconds to resume {name}", seconds, f"At step {step}.", at_most=60)


def _start_slurm(lab: Lab) -> None:
    (config := lab.folder / "slurm.conf").write_text(_SLURM.format(own=lab.own))
    (key := lab.folder / "munge.key").write_bytes(os.urandom(64))
    key.chmod(0o600)
    lab.environment["SLURM_CONF"] = str(config)
    own = [f"--{name}-file={lab.own}/munge.{name}" for name in ("pid", "log", "seed")]
    for node in (lab.boot("head"), lab.boot("worker")):
        node.run("munged", "--force", f"--key-file={key}", f"--socket={lab.own}/munge", *own)
        if node.name == "head":
            node.start("slurmctld", "-D")
        node.start("slurmd", "-D")
    until(lambda: "idle 2" in lab.nodes["head"].shell("sinfo -ho '%T %D' || true"), "Slurm", 60)


def slurm(bench: Bench) -> Iterator[Result]:
    if reason := lacks("munged", "slurmctld", "slurmd", "sbatch"):
        raise UserError(f"Running under Slurm {reason}.")
    with open_lab() as lab:
        _start_slurm(lab)
        head = lab.nodes["head"]

        def job(nodes: int, megabytes: int, *line: object) -> tuple[int, str, float]:
            size = [f"--nodes={nodes}", "--cpus-per-task=1", f"--mem={megabytes}M"]
            began, log = time.monotonic(), lab.folder / "job.log"
            sbatch = ["sbatch", "--wait", f"--output={log}", "--gpus-per-node=0", *size]
            code = head.start(*sbatch, ROOT / "clusters/slurm.sh", *line).wait()
            until(lambda: not any(n.processes("ray") for n in lab.nodes.values()), "Ray's end", 90)
            return code, log.read_text(), time.monotonic() - began

        out, search = lab.folder / "run", ["search.trials=2", "search.seeds=1", "training.steps=20"]
        tune = [sys.executable, "-m", "ray_ood", "tune", "demo", "--method", "erm", "--out", out]
        code, output, seconds = job(1, 4000, *tune, *search)
        assert code == 0 and "dashboard is at" in output, output
        trials = json.loads((out / "results.json").read_text())["methods"]["erm"]["trials"]
        yield Result("A search on one node, seconds", seconds, f"Trials: {trials}.")

        code, output, seconds = job(2, 1000, sys.executable, "-c", _SHOW_NODES)
        assert code == 0, output
        nodes = json.loads(next(line for line in output.splitlines() if line.startswith("[{")))
        told = [round((node["memory"] + node["object_store_memory"]) / 2**20) for node in nodes]
        assert told == [1000, 1000], told
        yield Result("Two nodes that know their job's memory, seconds", seconds, f"MiB: {told}.")

        code, output, seconds = job(1, 10, "true")  # Ray refuses an object store this small.
        assert code == 1 and "Ray did not start" in output, output
        yield Result("A job whose Ray fails ends, seconds", seconds, "", at_most=60)
