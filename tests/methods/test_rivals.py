"""The papers' rivals, against their losses written out in plain loops."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import conv2d, cross_entropy

from ray_ood import UserError
from ray_ood.data.sampling import Plan
from ray_ood.data.writer import write_dataset
from ray_ood.datasets import read_benchmark
from ray_ood.io.storage import Folder
from ray_ood.methods.dgbr import imbalance
from ray_ood.methods.jigsaw import distant_orders, shuffle_tiles
from tests.support import (
    assert_same,
    feature_source,
    make_bert,
    make_images,
    make_loop,
    make_text,
    make_trial,
    make_vit,
    trace,
    tune_here,
)

MLP, CNN = {"name": "mlp", "width": 5, "depth": 2}, {"name": "cnn", "width": 2}


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    source = read_benchmark("digits", None, {"train_rows": 100})
    return write_dataset(source, Folder.at(tmp_path_factory.mktemp("digits")))


def first_step(method, data, **entry):
    """A loop, its first step, and that step's inputs."""
    loop = make_loop(make_trial(method, **entry), data)
    step, forward = next(loop.batches(0, range(1)))
    return loop, step, forward.own.inputs


def assert_loss(loop, step, expected):
    """The value and every gradient of the method's loss are those of `expected`."""
    parameters = [*loop.learner.model.parameters(), *loop.learner.method.parameters()]
    actual = loop.stages[0].loss(step).sum()
    assert_same(actual, expected)
    assert_same(*(torch.autograd.grad(loss, parameters) for loss in (actual, expected)))


def test_group_dro_at_eta_0_takes_the_steps_of_ermrs_yz_on_equal_groups(tmp_path, monkeypatch):
    source = feature_source(classes=3)
    source.rows[0].attribute[source.rows[0].label == 2] = 0  # An empty group must take no weight.
    data = write_dataset(source, Folder.at(tmp_path))
    group = data.labels("train").group
    members = [np.flatnonzero(group == code) for code in np.unique(group)]

    def traced(method, **entry):
        steps = trace(make_loop(make_trial(method, training={"batch_size": 15}, **entry), data))
        return {key: value for key, value in steps.items() if not key.startswith("method")}

    def equal_groups(plan, steps):
        draws = map(np.random.default_rng, steps)
        return np.array([np.hstack([own.choice(rows, 3) for rows in members]) for own in draws])

    monkeypatch.setattr(Plan, "rows_of", equal_groups)
    balanced = traced("ermrs_yz")
    assert_same(traced("group_dro", eta=0, adjustment=2), balanced)
    with pytest.raises(AssertionError):
        assert_same(traced("group_dro", eta=0.01), balanced)


def test_group_dro_weights_groups_by_their_past_losses(features):
    trial = make_trial("group_dro", eta=0.7, adjustment=2, training={"batch_size": 5})
    loop, counts = make_loop(trial, features), features.labels("train").group_counts().flatten()
    q, sizes = np.full(4, 0.25), set()
    for step, _ in loop.batches(0, range(4)):
        logits, group = step.logits()[0], 2 * step.label + step.attribute
        losses = {
            g: cross_entropy(logits[group == g], step.label[group == g])
            for g in set(group.tolist())
        }
        for g, loss in losses.items():
            q[g] *= np.exp(0.7 * (loss.item() + 2 / np.sqrt(counts[g])))
        q /= q.sum()
        assert_loss(loop, step, sum(q[g] * loss for g, loss in losses.items()))
        sizes.add(len(losses))
    assert min(sizes) < 4, "no batch lacked a group"


@pytest.mark.parametrize("model", [{"name": "linear"}, MLP, CNN], ids=lambda model: model["name"])
def test_correlation_penalises_the_first_layers_variance_within_classes(model, digits):
    loop, step, inputs = first_step("correlation", digits, beta=3, model=model)
    pixels, (weight, *_) = inputs.double() / 255, step.model.parameters()
    if model is CNN:
        first = conv2d(pixels, weight, padding=1).transpose(0, 1).flatten(2)
    else:
        first = (weight[0] @ pixels.flatten(1).T).unsqueeze(-1)
    # The bias is the same for every row, and so adds no variance.
    by_class = [first[:, step.label == k] for k in step.label.unique()]
    squares = sum((h - h.mean((1, 2), keepdim=True)).square().sum() for h in by_class)
    risk = cross_entropy(step.model(inputs).squeeze(0), step.label)
    assert_loss(loop, step, risk + 3 * squares / first.numel())


@pytest.mark.parametrize(
    ("on_pixels", "model"), [(False, {"name": "linear"}), (False, MLP), (True, MLP), (True, CNN)]
)
def test_wrm_trains_on_the_inputs_that_gradient_ascent_finds(on_pixels, model, features, digits):
    data, entry = digits if on_pixels else features, {"gamma": 0.2, "ascent_steps": 4}
    loop, step, inputs = first_step("wrm", data, model=model, **entry)
    unit = 255 if on_pixels else step.model.encoder.scale

    def risk(shift):
        return cross_entropy(step.model(inputs + unit * shift).squeeze(0), step.label)

    shift = torch.zeros(inputs.shape, dtype=torch.float64, requires_grad=True)
    for t in range(1, 5):
        gain = len(inputs) * risk(shift) - 0.2 * shift.square().sum()
        shift = shift + torch.autograd.grad(gain, shift)[0] / (2 * 0.2 * t**0.5)
    assert risk(shift) > risk(0 * shift)
    assert_loss(loop, step, risk(shift.detach()))


def test_imbalance_is_the_gap_between_the_two_sides_of_each_dimension():
    # Two signs that agree on three rows in four: either moves the other's mean from -1/2 to 1/2.
    codes = torch.tensor([[1.0, 1]] * 3 + [[-1, -1]] * 3 + [[1, -1], [-1, 1]])
    even, mending = torch.full((8,), 1 / 8), torch.tensor([1.0] * 6 + [3, 3]) / 12
    assert imbalance(7 * codes + 2, even).item() == pytest.approx(1, abs=1e-4)
    assert imbalance(codes, mending).item() == pytest.approx(0, abs=1e-9)
    with_constant = torch.cat([codes, torch.full((8, 1), 0.3)], 1)
    assert imbalance(with_constant, even).item() == pytest.approx(2 / 6, abs=1e-4)


def test_dgbrs_row_weights_scale_both_losses(digits):
    factors = {"reconstruction": 2, "balance": 3, "evenness": 5, "weight_lr": 0.5}
    loop, step, inputs = first_step("dgbr", digits, model=MLP, **factors)
    method = loop.learner.method
    torch.nn.init.normal_(method.scores[0])
    weights = (0.5 * method.scores[0][0, step.rows]).softmax(0)
    codes = step.model.hidden(inputs)[0]
    decoded = codes @ method.decoder.weights[0][0].T + method.decoder.biases[0][0]
    errors = (decoded - inputs.flatten(1).double() / 255).square().mean(1)
    losses = cross_entropy(step.model(inputs)[0], step.label, reduction="none")
    penalties = 3 * imbalance(codes, weights) + 5 * (16 * weights).var(correction=0)
    assert_loss(loop, step, weights @ (losses + 2 * errors) + penalties)


def test_tiles_move_whole_and_the_rim_stays():
    images, orders = torch.arange(2 * 2 * 14 * 7).view(2, 2, 14, 7), distant_orders()[[3, 17]]
    expected = images.clone()

    def tile(place):
        top, left = 1 + place // 3 * 4, place % 3 * 2
        return slice(None), slice(top, top + 4), slice(left, left + 2)

    for row, place in itertools.product(range(2), range(9)):
        expected[row][tile(place)] = images[row][tile(orders[row, place])]
    assert torch.equal(shuffle_tiles(images, orders), expected)


def test_the_puzzles_are_thirty_orders_that_lie_far_apart():
    orders = distant_orders()
    assert orders.sort().values.tolist() == [orders[0].tolist()] * 31
    assert min((a != b).sum() for a, b in itertools.combinations(orders, 2)) >= 6


def test_jigsaw_classifies_only_whole_images_and_names_every_order(digits):
    entry = {"alpha": 2, "whole_share": 0.6, "training": {"batch_size": 400}}
    loop, step, inputs = first_step("jigsaw", digits, model=MLP, **entry)
    seen, method = [], loop.learner.method
    step.model.encoder.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    loop.stages[0].loss(step)
    options = [shuffle_tiles(inputs, order.expand(400, -1)) for order in method.orders]
    matches, puzzle = (torch.stack(options) == seen[0]).flatten(2).all(2).max(0)
    whole = puzzle == 0
    assert matches.all()
    assert len(puzzle.unique()) == 31
    assert whole.double().mean().item() == pytest.approx(0.6, abs=0.07)
    guesses = step.model.hidden(seen[0])[0] @ method.solver.weights[0][0].T
    risk = cross_entropy(step.model(inputs[whole])[0], step.label[whole])
    assert_loss(loop, step, risk + 2 * cross_entropy(guesses + method.solver.biases[0], puzzle))


@pytest.mark.parametrize(
    ("method", "kind", "extra", "cause"),
    [
        ("jigsaw", "text", {"model": {"name": "some/bert"}}, "the model is given text"),
        ("jigsaw", "features", {"model": MLP}, "the model is given features"),
        ("jigsaw", "pixels", {"model": MLP, "embed": {"backbone": "a/b"}}, "without `embed`"),
        ("jigsaw", "pixels", {}, "Set model.name to mlp"),
        ("dgbr", "features", {}, "Set model.name to mlp"),
        ("wrm", "text", {"model": {"name": "some/bert"}}, "tokens do not allow"),
    ],
)
def test_what_a_method_cannot_use_is_refused_before_training(
    method, kind, extra, cause, features, digits, tmp_path
):
    data = {"features": features, "pixels": digits}.get(kind) or make_text(tmp_path / "text")
    with pytest.raises(UserError, match=f"{method} cannot run here: .*{cause}"):
        tune_here({"data": data.folder.uri, **extra}, tmp_path / "run", [method])
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["images", "text"])
def test_the_rivals_fine_tune_a_backbone(kind, tmp_path):
    methods = {"group_dro": {}, "correlation": {}, "dgbr": {}}
    if kind == "text":
        data, name = make_text(tmp_path / "text"), make_bert(tmp_path / "model")
    else:
        data, name = make_images(tmp_path), make_vit(tmp_path / "model")
        methods |= {"wrm": {"ascent_steps": 2}, "jigsaw": {"whole_share": 0.5}}
    training = {"steps": 1, "batch_size": 4, "micro_batch": 3, "precision": "bfloat16"}
    for method, entry in methods.items():
        loop = make_loop(make_trial(method, model={"name": name}, training=training, **entry), data)
        assert loop.run().outcomes[0].status == "complete"
        assert next(loop.learner.model.parameters()).grad.any(), method
