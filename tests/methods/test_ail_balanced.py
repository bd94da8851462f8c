"""Our variant of AIL, and the view that both methods read by default."""

import numpy as np
import pytest
import torch

from ray_ood.data.manifest import Inputs
from ray_ood.data.writer import Source, write_dataset
from ray_ood.io.storage import Folder
from ray_ood.methods.ail_balanced import group_shares, with_label_noise
from ray_ood.training.context import JobContext
from tests.support import assert_same, feature_source, make_loop, make_trial, trace, tune_here

SMALL = {"vae_steps": 4, "vae_width": 6, "latents": 2, "adversary_steps": 4}
SMALL |= {"vae_batch_size": 16, "adversary_batch_size": 16}


def balanced(**entry):
    return make_trial(
        "ail_balanced", **SMALL | {"probe_steps": 4, "training": {"steps": 4}} | entry
    )


@pytest.fixture(scope="module")
def with_background(tmp_path_factory):
    """The background shows the attribute faintly, beside a larger split that means nothing."""
    source, draws = feature_source(), np.random.default_rng(0)
    for rows in source.rows:
        sides = draws.integers(2, size=(len(rows.name), 1)).repeat(7, 1)
        rows.inputs["background"] = np.column_stack([rows.attribute, sides]).astype(np.float32)
    inputs = Inputs(kind="features", views={"features": (8,), "background": (8,)})
    described = Source(source.description.model_copy(update={"inputs": inputs}), source.rows)
    return write_dataset(described, Folder.at(tmp_path_factory.mktemp("background")))


def test_balance_goes_from_equal_groups_over_equal_rows_to_the_largest_group():
    sizes = torch.tensor([[990.0, 90, 0], [0, 0, 0]])
    shares = group_shares(sizes, torch.tensor([1.0, 0, -1]))
    expected = torch.tensor([[0.99, 0.9, 0], [990, 90, 0], [990_000, 9_000, 0]])
    assert_same(shares[:, 0], expected / expected.sum(-1, True), 1e-5)
    assert not shares[:, 1].any()


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_label_noise_moves_a_label_to_each_other_class_alike(rate):
    logits = torch.tensor([[2.0, 0, -1], [-50, 50, 0]], dtype=torch.float64)
    moves = torch.full((3, 3), rate / 2, dtype=torch.float64).fill_diagonal_(1 - rate)
    noisy = with_label_noise(logits, torch.tensor(rate, dtype=torch.float64))
    assert_same(noisy, (logits.softmax(-1) @ moves).log())


@pytest.mark.parametrize("adversarial", [True, False])
def test_only_the_adversary_finds_a_faint_shortcut(adversarial, with_background):
    stages = {"vae_steps": 60, "vae_lr": 0.02, "vae_width": 32, "probe_steps": 80}
    stages |= {"adversary_steps": 200, "adversary_lr": 0.01, "adversary_batch_size": 128}
    loop = make_loop(balanced(**stages, adversarial=adversarial), with_background)
    loop.run()
    labels = with_background.labels("train")
    right = (loop.learner.method.found.numpy() == (labels.attribute != labels.label)).mean()
    assert right == 1 if adversarial else right < 0.75


def test_a_pack_finds_environments_once_and_later_trials_not_at_all(features, tmp_path):
    context = JobContext(shared_stages=Folder.at(tmp_path))
    later = {"lambda": 3.0, "balance": -1.0, "label_noise": 0.3, "optimizer": {"lr": 0.2}}
    trials = [balanced(feature_noise=0.5), balanced(feature_noise=0.5, **later)]
    pack, alone = make_loop(trials, features, context=context), make_loop(trials[1], features)
    pack.run()
    traced = trace(alone)
    assert_same(pack.learner.weights(1), alone.learner.weights(0))
    restored = trace(make_loop(trials[1], features, context=context))
    assert {key.split(".")[1] for key in restored if key.startswith("gradient")} == {"train"}
    assert_same(restored, {key: traced[key] for key in restored}, 0)
    for change in ({"feature_noise": 0}, {"probe_decay": 30.0}):
        other = trace(make_loop(balanced(**later | {"feature_noise": 0.5} | change), features))
        name = "gradient.train.0" if "feature_noise" in change else "method.warm_scores"
        assert not torch.allclose(other[name], traced[name])


@pytest.mark.slow
def test_a_stored_run_keeps_the_view_that_it_began_with(with_background, tmp_path):
    def view(out, **settings):
        experiment = {
            "data": with_background.folder.uri,
            "methods": {"ail": SMALL | settings},
            "training": {"steps": 2, "evaluations": 1},
            "search": {"trials": 1, "seeds": 0},
        }
        return tune_here(experiment, tmp_path / out)["methods"]["ail"]["config"]["view"]

    assert (view("old", view=None), view("old"), view("new")) == (None, None, "auto")
    method = make_loop(make_trial("ail"), with_background).learner.method
    assert method.view.view == "background"
