"""A pack's closed-form gradients, against autograd on each member as a plain torch network."""

import math

import pytest
import torch
from torch import nn

from ray_ood.methods import METHODS
from ray_ood.methods.base import Move, Stage
from ray_ood.methods.step import WeightedLoss
from tests.support import assert_same, make_features, make_loop, make_trial


def first_step(loop):
    stage = loop.stages[0]
    loop.learner.begin(stage)
    return stage, *next(loop.batches(0, range(1)))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_losses_and_gradients_are_those_of_autograd(classes, depth, tmp_path):
    model = {"name": "mlp", "width": 5, "depth": depth} if depth else {"name": "linear"}
    trials = [make_trial("erm", model=model)] * 3
    loop = make_loop(trials, make_features(tmp_path, classes=classes))
    torch.manual_seed(0)
    layers, weights = loop.learner.model.head.layers(), torch.randn(3, 16).double()
    for parameter in loop.learner.model.parameters():
        # The last member's logits are far beyond what an exponential could hold.
        parameter.data.normal_()[-1] *= 1000
    _, step, forward = first_step(loop)
    loss = WeightedLoss(lambda losses, step: weights)
    found = loop.learner.head_gradients.backward(loss, step, forward.own.inputs)
    for member in range(3):
        own = [[values[member].detach().requires_grad_() for values in pair] for pair in layers]
        rows = loop.learner.model.encoder(forward.own.inputs)
        for index, pair in enumerate(own):
            rows = nn.functional.linear(rows.relu() if index else rows, *pair)
        expected = weights[member] @ nn.functional.cross_entropy(rows, step.label, reduction="none")
        assert_same(found[member], expected)
        gradients = torch.autograd.grad(expected, [values for pair in own for values in pair])
        assert_same([values.grad[member] for pair in layers for values in pair], list(gradients))


def test_a_row_that_is_far_on_the_right_side_keeps_its_small_gradient_in_float32(features):
    loop = make_loop(make_trial("erm", training={"precision": "float32"}), features)
    _, step, forward = first_step(loop)
    ((weight, bias),) = loop.learner.model.head.layers()
    weight.data.zero_(), bias.data.copy_(torch.tensor([0.0, 30.0]))
    loss = WeightedLoss(lambda losses, step: step.label / step.label.sum())
    loop.learner.head_gradients.backward(loss, step, forward.own.inputs)
    assert bias.grad[0, 0].item() == pytest.approx(math.exp(-30), rel=1e-5, abs=0)


@pytest.mark.parametrize("name", ["erm", "group_dro", "jtt", "rcsv", "rcsv_u"])
def test_a_subclass_that_changes_the_loss_is_trained_on_its_own(name, features):
    class Doubled(METHODS[name]):
        def loss(self, step):
            return 2 * super().loss(step)

    gradients = []
    for kind in (METHODS[name], Doubled):
        loop = make_loop(make_trial(name), features)
        loop.stages = kind([loop.trial.config], loop.learner.method.task).double().stages()[-1:]
        loop.backward(*first_step(loop))
        gradients.append(loop.learner.model.head.weights[0].grad)
    assert gradients[0].any()
    assert_same(gradients[1], 2 * gradients[0])


def test_autograd_can_take_over_in_a_later_stage_that_moves_only_the_last_layer(features):
    loop = make_loop(make_trial("erm", model={"name": "mlp"}), features)
    loop.backward(*first_step(loop))
    moves = [Move(last_layer=True)]
    loop.stages = [Stage(lambda step: step.losses().mean(-1), {"risk": "uniform"}, moves=moves)]
    loop.backward(*first_step(loop))
    assert loop.learner.model.head.weights[-1].grad.any()
