"""SWAD against the paper's algorithm, written out over a whole history of weights."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from ray_ood.data.labels import Labels
from ray_ood.methods.base import Task
from ray_ood.methods.swad import SWAD
from tests.support import assert_same, make_features, make_loop, make_trial


def window(losses, first, last, tolerance):
    """The evaluations t_s and t_e. Until there is a t_s, ours is the lowest so far."""
    start, level = int(np.argmin(losses)), None
    for i in range(first - 1, len(losses)):
        latest = losses[i - first + 1 : i + 1]
        if level is None:
            if latest[0] == min(latest):
                start, level = i - first + 1, tolerance * np.mean(latest)
        elif i + 1 >= last and level < min(losses[i - last + 1 : i + 1]):
            return start, i - last
    return start, len(losses) - 1


def averages(histories, first, last, tolerance):
    """The last average of each member, where the only weight is the evaluation's number."""
    config = SWAD.Config(optimum_patience=first, overfit_patience=last, tolerance=tolerance)
    labels, pack = Labels(np.zeros(1), None, None, "ab"), (len(histories),)
    swad = SWAD([config] * pack[0], Task(labels, 1, False, 1, 0, pack, parameters=1)).double()
    for number, losses in enumerate(torch.tensor(histories).T):
        weights = torch.full((*pack, 1), float(number), dtype=torch.float64)
        average = swad.observe(weights, losses)
        swad.accumulate(weights)
    return average[:, 0].tolist()


def test_the_average_runs_from_the_first_optimum_to_the_last_low_loss_before_overfitting():
    # It starts at 1.0, and the level is 1.2 * 1.1. One high loss is borne, and two end it.
    losses = np.array([[3.0, 1.5, 1.6, 1.0, 1.2, 1.1, 1.4, 1.3, 1.4, 1.5, 0.1]])
    assert window(losses[0], 3, 2, 1.2) == (3, 7)
    assert averages(losses, 3, 2, 1.2) == pytest.approx([5])


@pytest.mark.parametrize(("first", "last"), [(3, 6), (3, 1), (1, 2), (4, 2)])
def test_each_member_of_a_pack_averages_over_its_own_window(first, last):
    histories = np.exp(np.random.default_rng(0).normal(0, 0.4, (200, 16)).cumsum(1))
    windows = [window(losses, first, last, 1.1) for losses in histories]
    assert len(set(windows)) > 10
    assert averages(histories, first, last, 1.1) == pytest.approx(np.mean(windows, 1))


def test_the_kept_model_is_the_mean_of_erms_weights_at_every_step_of_the_window(tmp_path):
    data, steps, every = make_features(tmp_path), 60, 3
    shared = {
        "model": {"name": "mlp", "width": 4},
        "training": {"steps": steps, "evaluations": steps // every},
        "optimizer": {"lr": 0.2},
    }
    erm, history, losses = make_loop(make_trial("erm", **shared), data), [], []
    label = torch.from_numpy(erm.validation.label)
    erm.learner.begin(erm.stages[0])
    for step, forward in erm.batches(0, range(steps)):
        erm.backward(erm.stages[0], step, forward)
        erm.learner.step(step.index, steps)
        history.append(erm.learner.weights(0))
        losses.append(cross_entropy(torch.from_numpy(erm.whole.logits("validation"))[0], label))
    start, end = window(np.array(losses[every - 1 :: every]), 3, 2, 1.05)
    assert 0 < start < end < steps // every - 1
    dense = history[(start + 1) * every - 1 : (end + 1) * every]

    trial = make_trial("swad", overfit_patience=2, tolerance=1.05, **shared)
    swad = make_loop(trial, data)
    board = swad.run()
    expected = {name: torch.stack([w[name] for w in dense]).mean(0) for name in dense[0]}
    assert_same(board.best_weights[0], expected)
    assert_same(swad.learner.weights(0), history[-1])
    assert board.outcomes[0].at_best("step") == steps
