"""The number of workers does not change the algorithm. All cases share one TorchTrainer."""

import contextlib

import numpy as np
import pytest
import safetensors.torch

from ray_ood.data.feed import share
from ray_ood.data.sampling import Plan
from ray_ood.models.saving import pack_tensors
from ray_ood.storage import Folder
from tests.support import (
    assert_same,
    make_bert,
    make_features,
    make_images,
    make_loop,
    make_text,
    make_trial,
    trace,
)

pytestmark = pytest.mark.slow

PENALTY = {"lambda": 2.0, "rho": 0.1, "gamma": 0.5}
MLP = {"name": "mlp", "width": 5}
AIL = {"vae_steps": 4, "vae_width": 6, "latents": 2, "adversary_steps": 4, "clusters": 3}
AIL |= {"beta": 0.01, "vae_batch_size": 7, "adversary_batch_size": 11, "adversary_slow_lr": 1e-3}
# Each case: the data, the method, and its entry.
CASES = {
    "rcsv": ("features", "rcsv", PENALTY | {"model": MLP}),
    "rcsv_u": ("features", "rcsv_u", PENALTY | {"model": MLP}),
    # With two samples a step the global batch is even, so only three workers share it unevenly.
    "rcsv, odd batch": ("features", "rcsv", PENALTY | {"training": {"batch_size": 5}}),
    "rcsv_u, odd batch": ("features", "rcsv_u", PENALTY | {"training": {"batch_size": 5}}),
    "erm, odd batch": ("features", "erm", {"training": {"batch_size": 7}}),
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
    "irm": ("features", "irm", {"lambda": 3.0, "l2": 0.01, "model": MLP}),
    "irm, full batch": ("features", "irm", {"lambda": 3.0, "training": {"batch_size": "full"}}),
    "vrex, odd batch": ("features", "vrex", {"l2": 0.01, "training": {"batch_size": 5}}),
    "ail": ("features", "ail", AIL | {"model": MLP}),
    "ail, swaps": ("features", "ail", AIL | {"clustering": "gaussian_mixture", "penalty": "vrex"}),
    "ail, text": ("text", "ail", AIL | {"training": {"steps": 4, "batch_size": 7}}),
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("cases")
    data = {
        "features": make_features(root / "features", classes=3, environments=True),
        "images": make_images(root / "images"),
        "text": make_text(root / "text"),
    }
    bert = {"model": {"name": make_bert(root / "bert")}}
    return {
        name: (make_trial(method, **entry | (bert if kind == "text" else {})), data[kind])
        for name, (kind, method, entry) in CASES.items()
    }


@pytest.fixture(scope="module", params=[1, 2, 3])
def traces(request, cases, ray_cluster, tmp_path_factory):
    from ray_ood.training.trainer import WarmTrainer

    workers, out = request.param, Folder.at(tmp_path_factory.mktemp("traces"))

    def run_cases(around):
        for name, (trial, dataset) in cases.items():
            traced = trace(make_loop(trial, dataset, around=around))
            out.write(f"{name}-{around.team.rank}", pack_tensors(traced))

    with contextlib.closing(WarmTrainer(workers, 0.25, 0, out / "ray")) as trainer:
        trainer.run(run_cases)
    return {
        name: [safetensors.torch.load(out.read(f"{name}-{rank}")) for rank in range(workers)]
        for name in cases
    }


@pytest.mark.parametrize("name", CASES)
def test_workers_take_the_steps_of_a_single_process(name, cases, traces):
    alone = trace(make_loop(*cases[name]))
    assert any(value.any() for key, value in alone.items() if key.startswith("gradient"))
    for traced in traces[name]:
        assert_same(traced, alone)


def test_the_odd_case_has_uneven_shares_that_lack_groups(cases):
    trial, dataset = cases["rcsv, odd batch"]
    labels = dataset.labels("train")
    plan = Plan(["uniform", "group_balanced"], labels, trial.training.batch_size, seed=0, stage=0)
    assert plan.slots % 3
    for world in (2, 3):
        groups = [labels.group[plan.rows(0)[share(plan.slots, r, world)]] for r in range(world)]
        assert any(set(np.concatenate(groups)) - set(own) for own in groups)
