"""Trains on several ranks without Ray: processes forked from one that has done the imports.

They meet in a file, and gloo stays on loopback.
"""

import multiprocessing
import os
import pickle
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from ray_ood.evaluation.selection import RULES
from ray_ood.models.saving import pack_tensors
from ray_ood.training import partial_tuning
from ray_ood.training.context import JobContext
from ray_ood.training.contract.subject import trace
from ray_ood.training.forward import DistContext
from ray_ood.training.loop import Loop


def trace_of(trials, dataset, context=None):
    loop = Loop(trials, dataset, RULES["accuracy"], context=context)
    if loop.trial.model.is_partly_tuned:
        partial_tuning.prepare(loop, has_weights=False)
    return trace(loop)


def write_trace(out, name, trials, dataset, context):
    traced = trace_of(trials, dataset, context)
    out.write(
        f"{name}-{context.distributed.rank}-{context.distributed.world}", pack_tensors(traced)
    )


def write_order(out, trial, dataset, context):
    """When each bucket of gradients is sent in a step, and when the first layer's is computed."""
    loop, events = Loop([trial], dataset, RULES["accuracy"], context=context), []

    def send(group, bucket):
        events.append("bucket")
        return allreduce_hook(group, bucket)

    loop.learner.begin(loop.stages[0])
    steps = loop.batches(0, range(2))
    loop.backward(loop.stages[0], *next(steps))
    loop.averager.wrapped.register_comm_hook(None, send)
    next(loop.learner.model.parameters()).register_hook(lambda _: events.append("first layer"))
    loop.backward(loop.stages[0], *next(steps))
    out.write(f"order-{context.distributed.rank}", ",".join(events).encode())


def run_on_ranks(work, folder):
    """`work` maps a number of ranks to functions, which every rank calls with its `JobContext`."""
    (folder / "work").write_bytes(pickle.dumps(work))
    own = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    line, root = [sys.executable, "-m", "tests.ranks", folder], Path(__file__).parent.parent
    done = subprocess.run(line, cwd=root, env=os.environ | own, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def _rank(functions, rank, world, folder):
    meeting = f"file://{folder}/meeting-{world}"
    dist.init_process_group("gloo", meeting, timedelta(minutes=3), world, rank)
    for function in functions:
        function(JobContext(DistContext(rank, world)))
    dist.destroy_process_group()


if __name__ == "__main__":
    import gc

    import peft  # noqa: F401
    import sklearn.cluster
    import sklearn.linear_model
    import sklearn.mixture  # noqa: F401
    import timm  # noqa: F401
    from transformers import AutoModel, AutoTokenizer, BertModel, BertTokenizer  # noqa: F401

    torch.set_num_threads(1)
    gc.freeze()
    home, fork = Path(sys.argv[1]), multiprocessing.get_context("fork")
    for count, called in pickle.loads((home / "work").read_bytes()).items():
        ranks = [fork.Process(target=_rank, args=(called, r, count, home)) for r in range(count)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks):
            sys.exit(f"A rank of {count} failed.")
