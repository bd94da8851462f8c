"""RCSV and RCSV_U against the paper's literal form: a softmax over all pairs."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from ray_ood.data.labels import Labels
from ray_ood.errors import UserError
from ray_ood.io.storage import Folder
from ray_ood.methods import METHODS
from ray_ood.methods.base import Task
from ray_ood.methods.rcsv_u import centroid_tails
from ray_ood.methods.step import Step
from ray_ood.training.contract.checks import CHECKS
from ray_ood.training.contract.subject import Subject
from tests.support import assert_same, make_loop, make_trial

CLASSES, ATTRIBUTES, ROWS, SIZE = 3, 3, 30, 8
LABELS = Labels(
    label=np.repeat([0, 1, 2], [15, 9, 6]),
    attribute=np.arange(ROWS) % ATTRIBUTES,
    environment=None,
    classes=list("xyz"),
    attributes=list("abc"),
)
SHARES = [0.5, 0.3, 0.2]


def make(name, **settings):
    kind = METHODS[name]
    config = kind.Config.parse(settings, "")
    labels = LABELS.keeping(kind.needs(config))
    return kind([config], Task(labels, 1, False, steps=1, seed=0)).double()


def loss_of(method, rows, logits):
    half = len(rows) // 2
    parts = {"risk": slice(0, half), "penalty": slice(half, None)}
    labels = method.task.labels
    return method.loss(Step(0, None, parts, lambda _: logits, rows, labels, None, logits.device))


class Literal:
    """Algorithms 2 and 3 in plain loops. An entry is a group, or for RCSV_U a row."""

    def __init__(self, by_row, weight, rho, gamma):
        self.by_row, self.weight, self.rho, self.gamma, self.average = (
            by_row,
            weight,
            rho,
            gamma,
            {},
        )

    def loss(self, rows, logits):
        losses = cross_entropy(logits, torch.from_numpy(LABELS.label[rows]), reduction="none")
        total, entries = losses[:SIZE].mean(), {}
        for row, loss in zip(rows[SIZE:], losses[SIZE:], strict=True):
            key = (LABELS.label[row], row if self.by_row else LABELS.attribute[row])
            entries.setdefault(key, []).append(loss)
        means = {key: torch.stack(values).mean() for key, values in entries.items()}
        for key, mean in means.items():
            old = self.average.get(key, mean.item())
            self.average[key] = (1 - self.gamma) * old + self.gamma * mean.item()
        for k, share in enumerate(SHARES):
            if pairs := list(itertools.product([key for key in means if key[0] == k], repeat=2)):
                gaps = [self.average[a] - self.average[b] for a, b in pairs]
                weights = (torch.tensor(gaps, dtype=torch.float64) / self.rho).softmax(0)
                current = torch.stack([means[a] - means[b] for a, b in pairs])
                total = total + self.weight * share * weights @ current
        return total


@pytest.mark.parametrize("name", ["rcsv", "rcsv_u"])
@given(
    seed=st.integers(0, 999),
    weight=st.floats(0.01, 10),
    rho=st.sampled_from([1e-4, 0.01, 1.0]),
    gamma=st.floats(0.1, 1),
)
def test_loss_and_gradient_match_the_pairwise_form(name, seed, weight, rho, gamma):
    generator = np.random.default_rng(seed)
    method = make(name, **{"lambda": weight, "rho": rho, "gamma": gamma})
    literal = Literal(name == "rcsv_u", weight, rho, gamma)
    for _ in range(4):  # Small batches: groups are absent, return, and rows are drawn twice.
        rows = generator.integers(ROWS, size=2 * SIZE)
        logits = torch.tensor(generator.normal(size=(2 * SIZE, CLASSES)), requires_grad=True)
        ours, theirs = loss_of(method, rows, logits), literal.loss(rows, logits)
        assert_same(ours, theirs)
        assert_same(torch.autograd.grad(ours, logits), torch.autograd.grad(theirs, logits))


def logits_with_losses(rows, losses):
    true = torch.tensor(losses, dtype=torch.float64).neg().exp()
    probabilities = ((1 - true) / (CLASSES - 1)).unsqueeze(1).repeat(1, CLASSES)
    probabilities[range(len(rows)), LABELS.label[rows]] = true
    return probabilities.log()


@pytest.mark.parametrize(
    ("settings", "spread"),
    [({"rho": 1e-4}, 16 - 1), ({"quantile": 0.4}, (16 + 8) / 2 - (1 + 2) / 2)],
)
def test_rcsv_u_is_the_range_of_a_class_or_the_gap_between_its_tails(settings, spread):
    rows = np.array([0, 1, 2, 3, 4] * 2)
    logits = logits_with_losses(rows, [1] * 5 + [4, 16, 1, 8, 2])
    loss = loss_of(make("rcsv_u", **{"lambda": 3, **settings}), rows, logits)
    assert loss.item() == pytest.approx(1 + 3 * 0.5 * spread)


def test_a_class_with_one_group_adds_nothing():
    rows = np.array([0, 1, 2, 0, 3, 15])
    assert loss_of(
        make("rcsv"), rows, logits_with_losses(rows, [1, 2, 3, 9, 5, 7])
    ) == pytest.approx(2)


def test_where_absent_groups_count_as_zero_the_penalty_is_each_classs_worst_loss():
    rows = np.array([0, 1, 2, 0, 1, 15])
    method = make("rcsv", absent_groups="zero", gamma=1, **{"lambda": 1})
    loss = loss_of(method, rows, logits_with_losses(rows, [1, 2, 3, 9, 5, 7]))
    assert loss.item() == pytest.approx(2 + 0.5 * 9 + 0.3 * 7)


def test_uniform_class_weights_apply_to_both_terms():
    rows = np.array([0, 1, 15, 0, 1, 15])
    method = make("rcsv", class_weights="uniform", **{"lambda": 1})
    loss = loss_of(method, rows, logits_with_losses(rows, [1, 3, 6, 1, 4, 9]))
    assert loss.item() == pytest.approx((2 + 6) / 2 + (4 - 1) / 3)


def test_only_rcsv_is_handed_the_attribute():
    assert make("rcsv_u").task.labels.attribute is None
    assert make("rcsv").task.labels.attribute is not None


def test_where_absent_rows_count_as_zero_rcsv_u_penalises_each_classs_worst_loss():
    rows = np.array([0, 1, 2, 0, 1, 15])
    method = make("rcsv_u", absent_groups="zero", gamma=0.9, **{"lambda": 1})
    loss = loss_of(method, rows, logits_with_losses(rows, [1, 2, 3, 9, 5, 7]))
    assert loss.item() == pytest.approx(2 + 0.5 * 9 + 0.3 * 7)
    # Row 0 is absent now, but its average of 0.9 is still the highest of its class.
    rows = np.array([0, 1, 2, 2, 3, 15])
    loss = loss_of(method, rows, logits_with_losses(rows, [1, 2, 3, 0.5, 0.7, 4]))
    assert loss.item() == pytest.approx(2 + 0.3 * 4)


def test_a_tail_holds_the_rows_that_lie_furthest_towards_another_class():
    # The means are -3 and 6. Row 0 is far from its own, but away from the other; class 1 is empty.
    vectors = torch.tensor([-20.0, -1, 0, 2, 4, 3, 6, 9]).unsqueeze(-1)
    label = torch.tensor([0] * 5 + [2] * 3)
    assert centroid_tails(vectors, label, 0.4).nonzero().flatten().tolist() == [3, 4, 5, 6]
    assert centroid_tails(vectors, label, 0.01).nonzero().flatten().tolist() == [4, 5]
    assert centroid_tails(vectors, label, 0).nonzero().flatten().tolist() == [3, 4]


CENTROIDS = {"tails": "centroids", "quantile": 0.1, "risk_sampler": "class_balanced"}


def test_centroid_tails_find_the_minority_without_the_attribute_and_draw_it_often(features):
    loop = make_loop(make_trial("rcsv_u", **CENTROIDS), features)
    loop.run()
    method, labels = loop.learner.method, features.labels("train")
    assert method.task.labels.attribute is None
    in_tail, minority = method.in_tail.numpy(), labels.attribute != labels.label
    assert minority[in_tail].mean() > 4 * minority.mean()
    drawn = np.stack([step.rows for step, _ in loop.batches(0, range(20))])
    for part in np.split(drawn, 2, axis=1):
        assert in_tail[part].mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("check", ["resumes exactly", "packs without change"])
@pytest.mark.parametrize("settings", [CENTROIDS, {"absent_groups": "zero"}])
def test_the_other_forms_of_rcsv_u_resume_and_pack(settings, check, tmp_path):
    assert CHECKS[check](Subject.of("rcsv_u", settings, Folder.at(tmp_path)))


def test_a_quantile_of_absent_rows_is_refused():
    with pytest.raises(UserError, match="would rank absent rows"):
        make("rcsv_u", absent_groups="zero", quantile=0.1)
