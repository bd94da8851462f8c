"""CORAL, DANN, Mixup and Fishr, against values that are worked out row by row."""

import itertools

import numpy as np
import pytest
import torch
from scipy.stats import beta
from torch.nn.functional import cross_entropy, one_hot

from ray_ood import UserError
from ray_ood.data.labels import Labels
from ray_ood.data.sampling import Plan, row_probabilities
from ray_ood.methods.coral import moment_gaps
from ray_ood.methods.mixup import partners
from tests.support import make_features, make_loop, make_trial, tune_here


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_features(tmp_path_factory.mktemp("data"), classes=3, environments=True)


def first_step(data, method, **settings):
    """The learner, a step of its last stage, and that step's inputs. The model is one MLP."""
    training = {"batch_size": 48, "precision": "float64"}
    trial = make_trial(method, **settings, model={"name": "mlp", "width": 5}, training=training)
    loop = make_loop(trial, data)
    step, _ = next(loop.batches(len(loop.stages) - 1, range(1)))
    return loop.learner, step, torch.from_numpy(data.inputs("train", step.rows.numpy()))


def risk(losses, environment):
    return torch.stack([losses[environment == e].mean() for e in environment.unique()]).mean()


def test_each_environment_is_drawn_equally_often():
    environment = np.array([0] * 6 + [1] * 2 + [-1])
    labels = Labels(np.arange(9) % 2, None, environment, "ab", (), "xy")
    expected = [1 / 12] * 6 + [1 / 4] * 2 + [0]
    np.testing.assert_allclose(row_probabilities("environment_balanced", labels), expected)
    drawn = Plan(["environment_balanced"], labels, 4000, 0, 0).rows(0)
    np.testing.assert_allclose(np.bincount(drawn, minlength=9) / 4000, expected, atol=0.02)


@pytest.mark.parametrize("method", ["erm", "group_dro", "rcsv", "logit_adjustment"])
def test_any_method_can_take_that_sampler(data, method):
    trial = make_trial(method, sampler="environment_balanced", training={"steps": 2})
    assert "environment" in trial.needs("train")
    assert make_loop(trial, data).run().outcomes[0].status == "complete"


def test_coral_is_the_mean_over_pairs_and_an_environment_of_one_row_sits_out():
    hidden, environment = np.random.default_rng(0).normal(size=(13, 3)), np.arange(13) // 4
    gaps = [
        np.mean((a.mean(0) - b.mean(0)) ** 2) + np.mean((np.cov(a.T) - np.cov(b.T)) ** 2)
        for a, b in itertools.combinations([hidden[environment == e] for e in range(3)], 2)
    ]
    member = one_hot(torch.from_numpy(environment), 5).double()
    assert moment_gaps(torch.from_numpy(hidden), member).item() == pytest.approx(np.mean(gaps))


@pytest.mark.parametrize("conditional", [False, True])
def test_dann_descends_the_discriminators_loss_in_it_and_ascends_that_in_the_features(
    data, conditional
):
    learner, step, inputs = first_step(data, "dann", conditional=conditional, **{"lambda": 0.7})
    model, judge = learner.model, learner.method.discriminator
    first, own = model.head.weights[0], judge.weights[0]
    found = torch.autograd.grad(learner.method.loss(step).sum(), [first, own])

    hidden = model.hidden(inputs)[0]
    read = torch.cat([hidden, one_hot(step.label, 3)], 1) if conditional else hidden
    guesses = (read @ own[0].T + judge.biases[0][0]).relu() @ judge.weights[1][0].T
    told = cross_entropy(guesses + judge.biases[1][0], step.environment, reduction="none")
    told = risk(told, step.environment)
    plain = risk(cross_entropy(model(inputs)[0], step.label, reduction="none"), step.environment)
    torch.testing.assert_close(found[1], torch.autograd.grad(told, own, retain_graph=True)[0])
    torch.testing.assert_close(found[0], torch.autograd.grad(plain - 0.7 * told, first)[0])


def test_a_partner_is_the_next_row_that_suits():
    environment, label = torch.tensor([0, 0, 1, -1, 1, 2]), torch.tensor([0, 1, 1, 0, 0, 2])
    assert partners(environment, None).tolist() == [2, 2, 5, 4, 5, 0]
    assert partners(environment, label).tolist() == [4, 2, 1, 4, 0, 5]


def test_mixup_blends_the_hidden_features_and_the_labels_by_a_beta_weight(data):
    learner, step, inputs = first_step(data, "mixup", alpha=2.0)
    weight = torch.from_numpy(beta(2, 2).ppf(torch.special.ndtr(step.noise(1))))
    hidden, other = learner.model.hidden(inputs)[0], partners(step.environment, None)
    head, labels = learner.model.head, one_hot(step.label, 3).double()
    blend = (weight * hidden + (1 - weight) * hidden[other]) @ head.weights[1][0].T
    expected = cross_entropy(
        blend + head.biases[1][0], weight * labels + (1 - weight) * labels[other]
    )
    assert learner.method.loss(step).item() == pytest.approx(expected.item(), abs=1e-4)


def test_fishr_matches_the_variances_of_each_rows_own_gradient(data):
    learner, step, inputs = first_step(data, "fishr", ema=0.9, **{"lambda": 50})
    last = [learner.model.head.weights[-1], learner.model.head.biases[-1]]
    losses = cross_entropy(learner.model(inputs)[0], step.label, reduction="none")
    each = (torch.autograd.grad(loss, last, retain_graph=True) for loss in losses)
    gradients = torch.stack([torch.cat([part.flatten() for part in parts]) for parts in each])
    own = [gradients[step.environment == e].var(0, False) for e in step.environment.unique()]
    penalty = torch.stack(own).var(0, False).mean()
    # The average is 0.1 of the variances after one step, and 0.19 after a second on the same rows.
    for share in (1, 1.9):
        expected = risk(losses, step.environment) + 50 * share**2 * penalty
        assert learner.method.loss(step).item() == pytest.approx(expected.item())


@pytest.mark.parametrize("method", ["coral", "dann"])
def test_a_linear_model_has_no_features_to_align(data, method, tmp_path):
    with pytest.raises(UserError, match=r"Set model\.name to mlp"):
        tune_here({"data": data.folder.uri, "methods": [method]}, tmp_path)


def test_without_attributes_the_methods_for_groups_take_the_environments(tmp_path):
    data = make_features(tmp_path / "data", attributes=False, environments=True)
    handed = make_trial("group_dro").labels(data, "train")
    assert handed.attributes == ["first", "second"] and handed.environment is None
    np.testing.assert_array_equal(handed.attribute, data.labels("train").environment)
    brief = {"ail": {"vae_steps": 2, "adversary_steps": 2}, "rcsv": {}, "group_dro": {}}
    experiment = {"data": data.folder.uri, "methods": brief, "search": {"trials": 1, "seeds": 0}}
    results = tune_here(experiment, tmp_path / "run", overrides=["training.steps=2"])["methods"]
    used = {name: entry["labels_used"]["train"][1:] for name, entry in results.items()}
    assert used == {"ail": [], "rcsv": ["environment"], "group_dro": ["environment"]}
