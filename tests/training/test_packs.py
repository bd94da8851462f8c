"""What packs do beyond the contract's clause: float32, the optimisers, NaN and pruning."""

import pytest
import torch

from ray_ood.config.sections import OptimizerSettings
from ray_ood.methods import METHODS
from ray_ood.training.optimizers import PackOptimizer, SingleOptimizer
from ray_ood.training.scoreboard import Pruner
from tests.support import assert_same, make_features, make_loop, make_trial


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_features(tmp_path_factory.mktemp("data"), environments=True, width=48)


def members(method, count=3, model="linear", optimizer="sgd", **training):
    """Trials that differ in every setting in which members may differ."""
    defaults = METHODS[method].Config()
    return [
        make_trial(
            method,
            **{
                name.removesuffix("_"): getattr(defaults, name) / (1 + place)
                for name in METHODS[method].PACKED
            },
            model={"name": model},
            optimizer={
                "name": optimizer,
                "lr": 0.03 / (1 + place),
                "weight_decay": 0.1 * place,
                "momentum": 0.9 / (1 + place),
            },
            training=training,
        )
        for place in range(count)
    ]


def assert_members_match_alone(trials, data, tolerance):
    assert len({trial.pack_key for trial in trials}) == 1
    pack = make_loop(trials, data)
    board = pack.run()
    for place, trial in enumerate(trials):
        alone = make_loop(trial, data)
        outcome = alone.run().outcomes[0]
        assert_same(pack.learner.weights(place), alone.learner.weights(0), tolerance)
        assert_same(board.best_weights[place], alone.board.best_weights[0], tolerance)
        assert board.outcomes[place].evaluations["score"] == outcome.evaluations["score"]
    assert not torch.equal(*(pack.learner.weights(m)["head.weights.0"] for m in (0, 1)))


@pytest.mark.parametrize(("model", "optimizer"), [("linear", "sgd"), ("mlp", "adam")])
@pytest.mark.parametrize("method", ["rcsv", "rcsv_u"])
@pytest.mark.slow
def test_packed_and_lone_trials_agree_in_float32_with_the_papers_small_rho(
    method, model, optimizer, data
):
    training = {"precision": "float32", "steps": 100, "batch_size": 64}
    assert_members_match_alone(members(method, 5, model, optimizer, **training), data, 1e-4)


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw"])
@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_the_pack_optimizer_follows_torchs(name, schedule):
    torch.manual_seed(0)
    settings = [
        OptimizerSettings(name=name, lr=lr, weight_decay=decay, momentum=beta, schedule=schedule)
        for lr, decay, beta in [(0.1, 0.0, 0.9), (0.01, 0.5, 0.5), (0.05, 0.1, 0.0)]
    ]
    packed = torch.randn(3, 4, 2, dtype=torch.float64)
    singles = [member.clone() for member in packed]
    pack = PackOptimizer([packed], settings)
    references = [SingleOptimizer([p], s) for p, s in zip(singles, settings, strict=True)]
    for step in range(10):
        packed.grad = torch.randn_like(packed)
        for single, gradient, reference in zip(singles, packed.grad, references, strict=True):
            single.grad = gradient.clone()
            reference.step(step, 10)
        pack.step(step, 10)
    assert_same(packed, torch.stack(singles))


def test_nan_in_one_member_leaves_its_neighbours_untouched(data):
    sound = members("rcsv", 2)
    wild = make_trial("rcsv", optimizer={"lr": 1e200, "weight_decay": 1e200})
    pack, reference = make_loop([sound[0], wild, sound[1]], data), make_loop(sound, data)
    outcomes = pack.run().outcomes
    reference.run()
    assert [outcome.status for outcome in outcomes] == ["complete", "failed", "complete"]
    assert "NaN" in outcomes[1].cause
    assert outcomes[1].rank is None
    assert_same(pack.learner.state(), reference.learner.state())


def test_pruned_members_leave_the_pack_and_survivors_go_on_unchanged(data):
    trials = members("rcsv", 9, steps=36, evaluations=9)
    pruned, whole = make_loop(trials, data, pruner=Pruner()), make_loop(trials, data)
    board = pruned.run()
    whole.run()
    survivors = [i for i, outcome in enumerate(board.outcomes) if outcome.status == "complete"]
    assert 0 < len(survivors) < 6
    assert len(pruned.learner.model.head.weights[0]) == len(survivors)
    assert {o.steps for o in board.outcomes if o.status == "pruned"} <= {4, 12}
    for member, trial in enumerate(survivors):
        assert_same(pruned.learner.weights(member), whole.learner.weights(trial))
