"""The number of workers does not change the algorithm.

The contract's clause covers each method. `CASES` are what it leaves out: other data and settings.
All run on plain processes, and a few also on Ray Train, which is slow to start.
"""

import contextlib
import json
import os
import shutil
from functools import cache, partial
from unittest import mock

import numpy as np
import pytest
import safetensors.torch

from ray_ood.data.feed import share
from ray_ood.data.sampling import Plan
from ray_ood.io.storage import Folder
from ray_ood.methods import METHODS
from ray_ood.training.contract.checks import WorkersCheck
from ray_ood.training.contract.subject import CheckFailed, Subject
from tests.methods.faulty import faulty
from tests.models.tiny import make_pixels
from tests.ranks import run_on_ranks, trace_of, write_order, write_trace
from tests.support import (
    ROOT,
    assert_same,
    make_bert,
    make_features,
    make_images,
    make_text,
    make_trial,
)

pytestmark = pytest.mark.slow

PENALTY = {"lambda": 2.0, "rho": 0.1, "gamma": 0.5}
AIL = {"vae_steps": 4, "vae_width": 6, "latents": 2, "adversary_steps": 4, "clusters": 3}
AIL |= {"beta": 0.01, "vae_batch_size": 7, "adversary_batch_size": 11, "adversary_slow_lr": 1e-3}
OWN = "a user's own method and model"
RESNET = {"name": "timm/test_resnet", "pretrained": False, "image_size": 16}
# These fits come before the first step, and every worker makes them whole.
FEWER_FITS = {"dfr": {"heads": 2}, "xrm": {"twin_steps": 100}}
FEW_STEPS = {"steps": 2, "batch_size": 5, "evaluations": 1}
# Each case: the data, the method, and its entry.
CASES = {
    # With two samples a step the global batch is even, so only three workers share it unevenly.
    "rcsv, odd batch": ("features", "rcsv", PENALTY | {"training": {"batch_size": 5}}),
    "erm, fewer rows than workers": ("features", "erm", {"training": {"batch_size": 1}}),
    "rcsv, micro-batches": ("features", "rcsv", PENALTY | {"training": {"micro_batch": 3}}),
    "rcsv, augmented images": (
        "images",
        "rcsv",
        PENALTY
        | {
            "model": {"name": "cnn", "width": 1},
            "training": {"steps": 3, "batch_size": 2, "augment": True, "evaluations": 1},
        },
    ),
    "rcsv, text": ("text", "rcsv", PENALTY | {"model": {"name": "BERT"}, "training": {"steps": 4}}),
    "rcsv, last layer": ("text", "rcsv", {"model": {"train_layers": 1}, "training": FEW_STEPS}),
    "erm, lora": ("text", "erm", {"model": {"lora": 2}, "training": FEW_STEPS}),
    "irm, full batch": ("features", "irm", {"l2": 0.01, "training": {"batch_size": "full"}}),
    "ail, swaps": ("features", "ail", AIL | {"clustering": "gaussian_mixture", "penalty": "vrex"}),
    "ail, text": ("text", "ail", AIL | {"training": {"steps": 4, "batch_size": 7}}),
    "erm, batch norm": ("pixels", "erm", {"model": RESNET, "training": FEW_STEPS}),
    # Of three workers, the last has only padding in each micro-batch.
    "wrm, batch norm in micro-batches": (
        "pixels",
        "wrm",
        {
            "ascent_steps": 1,
            "model": RESNET,
            "training": FEW_STEPS | {"steps": 1, "batch_size": 7, "micro_batch": 4},
        },
    ),
}
ON_EIGHT = ("rcsv, odd batch", "rcsv, micro-batches")
ON_RAY = ("rcsv, odd batch", "rcsv, augmented images", OWN)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("cases")
    data = {
        "features": make_features(root / "features", classes=3, environments=True),
        "images": make_images(root / "images"),
        "text": make_text(root / "text"),
        "pixels": make_pixels(root / "pixels"),
    }
    bert = make_bert(root / "bert", layers=2)

    def with_bert(entry):
        return entry | {"model": entry.get("model", {}) | {"name": bert}}

    # The workers can find these files nowhere but in the trial.
    own = shutil.copytree(ROOT / "examples", root / "own")
    model = {"name": f"{own}/own_model.py:Residual", "width": 5}
    plugins = make_trial(f"{own}/own_method.py:SpectralDecoupling", model=model)
    shutil.rmtree(own)
    return {OWN: (plugins, data["features"])} | {
        name: (make_trial(method, **with_bert(entry) if kind == "text" else entry), data[kind])
        for name, (kind, method, entry) in CASES.items()
    }


@pytest.fixture(scope="module")
def clauses(tmp_path_factory):
    home = tmp_path_factory.mktemp("contract")
    # Each worker's softmax would run over its own rows alone.
    loss = "step.map(lambda share: step.model(share.inputs).softmax(-2)).square().mean((-2, -1))"
    methods = {name: name for name in METHODS} | {"faulty": faulty(home, loss)}
    return {
        name: WorkersCheck.of(Subject.of(method, FEWER_FITS.get(name, {}), Folder.at(home)))
        for name, method in methods.items()
    }


@pytest.fixture(scope="module")
def alone(cases):
    return cache(lambda name: trace_of([cases[name][0]], cases[name][1]))


def workers_of(name):
    return (1, 2, 3, 8) if name in ON_EIGHT else (1, 2, 3)


@pytest.fixture(scope="module")
def traces(cases, clauses, tmp_path_factory):
    """The folder to which each rank has written its trace of each case."""
    folder = tmp_path_factory.mktemp("traces")
    out, work = Folder.at(folder), {workers: [] for workers in (1, 2, 3, 8)}
    for name, (trial, dataset) in cases.items():
        for workers in workers_of(name):
            work[workers].append(partial(write_trace, out, name, [trial], dataset))
    wide = make_trial("erm", model={"name": "cnn", "width": 48}, training={"batch_size": 2})
    work[2].append(partial(write_order, out, wide, cases["erm, batch norm"][1]))
    work[2] += [clause.record for clause in clauses.values()]
    run_on_ranks(work, folder)
    return out


@pytest.fixture(scope="module")
def on_ray_train(cases, ray_cluster, tmp_path_factory):
    """The same from two workers of a TorchTrainer, with what Ray Train was told."""
    import ray.train

    from ray_ood.backend.trainer import WarmTrainer

    out = Folder.at(tmp_path_factory.mktemp("ray"))
    chosen = {name: cases[name] for name in ON_RAY}

    class Listener(ray.train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            out.write(f"report-{len(out.files()):03}", json.dumps(metrics).encode())

    def run_cases(context):
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
        told = " ".join(os.environ[name] for name in names)
        out.write(f"variables-{context.distributed.rank}", told.encode())
        for name, (trial, dataset) in chosen.items():
            write_trace(out, name, [trial], dataset, context)

    def with_listener(config, complete=ray.train.RunConfig.__post_init__):
        config.callbacks = [Listener()]
        complete(config)

    with (
        mock.patch.object(ray.train.RunConfig, "__post_init__", with_listener),
        contextlib.closing(WarmTrainer(2, 0.25, 0, out / "ray")) as trainer,
    ):
        trainer.run(run_cases)
    return out


def assert_traced(out, name, workers, expected):
    assert any(value.any() for key, value in expected.items() if key.startswith("gradient"))
    for rank in range(workers):
        assert_same(safetensors.torch.load(out.read(f"{name}-{rank}-{workers}")), expected)


@pytest.mark.parametrize("name", [*CASES, OWN])
def test_workers_take_the_steps_of_a_single_process(name, alone, traces):
    for workers in workers_of(name):
        assert_traced(traces, name, workers, alone(name))


@pytest.mark.parametrize("name", ON_RAY)
def test_ray_trains_workers_take_the_same_steps(name, alone, on_ray_train):
    assert_traced(on_ray_train, name, 2, alone(name))


def test_ray_trains_workers_know_their_ranks(on_ray_train):
    assert [on_ray_train.read(f"variables-{rank}") for rank in (0, 1)] == [b"0 0 2", b"1 1 2"]


def test_ray_train_is_told_the_progress(on_ray_train):
    first = min(name for name in on_ray_train.files() if name.startswith("report"))
    ranks = json.loads(on_ray_train.read(first))
    # The first of four evaluations, after 5 steps of 10 rows.
    assert [(told["done"], told["rows"]) for told in ranks] == [(0.25, 50)] * 2
    assert 0 < ranks[0]["best_score"] <= 1


def test_gradients_are_sent_while_the_backward_pass_goes_on(traces):
    for rank in (0, 1):
        assert traces.read(f"order-{rank}") == b"bucket,first layer,bucket"


@pytest.mark.parametrize("method", METHODS)
def test_every_method_keeps_the_contract_on_two_workers(method, clauses, traces):
    assert clauses[method].verify(2)


def test_the_clause_catches_a_method_that_mixes_rows(clauses, traces):
    with pytest.raises(CheckFailed, match=r"on 2 workers .* gradient.train.0 differs"):
        clauses["faulty"].verify(2)


def test_the_odd_case_has_uneven_shares_that_lack_groups(cases):
    trial, dataset = cases["rcsv, odd batch"]
    labels = dataset.labels("train")
    plan = Plan(["uniform", "group_balanced"], labels, trial.training.batch_size, seed=0, stage=0)
    assert plan.slots % 3
    for world in (2, 3):
        groups = [labels.group[plan.rows(0)[share(plan.slots, r, world)]] for r in range(world)]
        assert any(set(np.concatenate(groups)) - set(own) for own in groups)
