"""Boosted trees: a round's targets, the stored trees, and resuming."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

from ray_ood.data.labels import Labels
from ray_ood.evaluation.selection import RULES
from ray_ood.io.storage import Folder
from ray_ood.methods import METHODS
from ray_ood.models.forest import Columns, Trees
from ray_ood.training.boosting.contract import trains_trees
from ray_ood.training.boosting.family import TreesFamily
from ray_ood.training.boosting.loop import Boosting
from ray_ood.training.boosting.objective import Objective, build_method
from ray_ood.training.boosting.threshold import ThresholdSearch
from ray_ood.training.context import JobContext
from ray_ood.training.contract.subject import INPUTS, CheckFailed, Subject
from ray_ood.training.study_parsing import parse_studies
from tests.methods.faulty import faulty
from tests.own_data import make_loans, prepare

ON_TREES = {"erm", "ermrs_y", "ermrs_yz", "rcsv", "rcsv_u", "group_dro", "irm", "vrex", "jtt"}
ON_TREES |= {"logit_adjustment", "xrm", "mixup"}


def trial_of(method, **entry):
    shared = {"model": {"name": "trees"}, "training": {"steps": 8, "evaluations": 4}}
    study = parse_studies(method, entry, shared, run_code=True)[0]
    return study.trial(study.defaults())


def objective_of(method, labels, **entry):
    trial = trial_of(method, **entry)
    return Objective(build_method(trial, labels, 1, 8).stages()[-1], labels, trial, 0, 8)


def two_classes(label, attribute, **more):
    return Labels(np.array(label), np.array(attribute), None, "ny", "ab", **more)


@pytest.fixture(scope="module")
def loans(tmp_path_factory):
    table = make_loans(600)
    table["repaid"] = table["repaid"].where(table["branch"] != "NA", "No")
    table.loc[::7, "branch"] = None
    return table, prepare(table, tmp_path_factory.mktemp("loans"))


def test_erm_has_the_logistic_gradient_and_hessian():
    labels, scores = two_classes([0, 1, 1, 0, 1], [0] * 5), np.array([[-1.0, 0.5, 2, 0, -3]])
    loss, gradient, hessian = objective_of("erm", labels).targets(scores, 0)
    p = expit(scores)
    assert loss == pytest.approx(-np.log(np.where(labels.label, p, 1 - p)).mean())
    np.testing.assert_allclose(gradient, p - labels.label, rtol=1e-5)
    np.testing.assert_allclose(hessian, p * (1 - p), rtol=1e-5)


def test_a_row_is_drawn_its_mean_number_of_times_rounded_up_or_down():
    weight = np.array([1.0, 1, 1, 3, 1, 1, 1, 1])
    labels = two_classes([0, 0, 0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 1, -1, 0, 0], weight=weight)
    objective = objective_of("ermrs_yz", labels)
    counts = np.array([np.bincount(objective.rows(n), minlength=8) for n in range(400)])
    expected = 8 / 3 * np.array([1 / 6, 1 / 6, 1 / 6, 1 / 2, 1, 0, 1 / 2, 1 / 2])
    assert (counts.sum(1) == 8).all() and (np.abs(counts - expected) < 1).all()
    np.testing.assert_allclose(counts.mean(0), expected, atol=0.08)


def test_rcsv_adds_its_penalty_to_the_worse_group_and_takes_it_from_the_better():
    labels, scores = two_classes([0, 0, 1, 1], [0, 1, 0, 1]), np.array([[-2.0, 1, -1, 3]])
    _, gradient, hessian = objective_of("rcsv", labels, rho=0.01, **{"lambda": 3}).targets(
        scores, 0
    )
    # Each row is a group. Its weight is 1 + rows * lambda * p_k * (+1 or -1).
    p, weights = expit(scores), np.array([-5, 7, 7, -5])
    np.testing.assert_allclose(gradient, weights * (p - labels.label), rtol=1e-5)
    np.testing.assert_allclose(hessian, np.abs(weights) * p * (1 - p), rtol=1e-4)


def test_columns_keep_the_order_of_numbers_their_gaps_and_the_categories(loans):
    table, data = loans
    columns = Columns.of(data.manifest, None)
    branch, _, *_, income = columns.read(data.inputs("train", np.arange(data.rows("train"))))
    names = data.columns("train", ["name"])["name"].to_pylist()
    raw = table.iloc[[int(name.rpartition(":")[2]) - 1 for name in names]]
    assert (np.isnan(income) == raw["yearly income"].isna()).all() and np.isnan(income).any()
    assert (np.diff(income[np.argsort(raw["yearly income"].to_numpy())]) < 0).sum() == 0
    assert len(np.unique(income)) > 350
    assert (pd.factorize(branch)[0] == pd.factorize(raw["branch"].fillna(""))[0]).all()


def test_erm_on_trees_is_lightgbms_own_model(loans):
    trial = trial_of("erm", model={"column_share": 1.0, "leaves": 6})
    boosting = Boosting(trial, loans[1], RULES["accuracy"])
    boosting.run()
    table, label = boosting.table, boosting.labels.label
    parameters = table.grower.parameters(boosting.shape, 1, 0) | {"objective": "binary"}
    categories = np.flatnonzero(table.columns.codes).tolist()
    rows = lightgbm.Dataset(table.read("train").T, label, categorical_feature=categories)
    theirs = lightgbm.train(parameters, rows, 8).predict(table.validation.T, raw_score=True)
    assert boosting.trees.members.any() and np.isnan(table.validation).any()
    ours = boosting.trees.scores(table.validation, table.columns)[0]
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("method", ["rcsv", "jtt"])
def test_a_trial_that_stops_at_every_evaluation_ends_the_same(loans, tmp_path, method):
    trial, rule = trial_of(method, model={"tune_threshold": True}), RULES["worst_group"]
    whole = Boosting(trial, loans[1], rule).run()
    context, stops = JobContext(checkpoints=Folder.at(tmp_path), stop_at=0), 0
    while (board := Boosting(trial, loans[1], rule, None, context).run()).running:
        stops += 1
    assert stops >= 3 and board.outcomes == whole.outcomes
    for name, tensor in whole.best_weights[0].items():
        assert torch.equal(board.best_weights[0][name], tensor)


def test_an_average_of_trees_gives_the_mean_of_their_logits(loans):
    trials = [trial_of("erm", model={"leaves": leaves}) for leaves in (3, 9)]
    fits = [Boosting(trial, loans[1], RULES["accuracy"]) for trial in trials]
    weights, table = [fit.run().best_weights[0] for fit in fits], fits[0].table
    *each, mean = (
        Trees.from_tensors(w).scores(table.validation, table.columns)
        for w in [*weights, TreesFamily().average(weights)]
    )
    np.testing.assert_allclose(mean, np.mean(each, 0), atol=1e-6)


def test_the_threshold_balances_the_two_groups_that_do_worst():
    generator = np.random.default_rng(0)
    label, attribute = generator.integers(2, size=(2, 20_000))
    # The nearest groups have their means at 1 and 3.
    scores = np.array([[-4, 1], [3, 9]])[label, attribute] + generator.normal(size=len(label))
    search = ThresholdSearch(RULES["worst_group"], two_classes(label, attribute))
    assert search.best(scores) == pytest.approx(2, abs=0.06)


@pytest.mark.slow
def test_the_methods_that_read_only_logits_train_trees_and_the_others_say_why_not(tmp_path):
    home, family = Folder.at(tmp_path), TreesFamily()
    for method in METHODS:
        subject = Subject.of(method, {"twin_steps": 20} if method == "xrm" else {}, home)
        assert trains_trees(subject) == (method in ON_TREES), method
    assert "changes the model's inputs" in family.objection(trial_of("wrm"), INPUTS["features"])
    assert "layers or weights" in family.objection(trial_of("irm", l2=0.1), INPUTS["features"])
    assert "holds pixels" in family.objection(trial_of("erm"), INPUTS["pixels"])
    with pytest.raises(CheckFailed, match="on trees, resumed"):
        trains_trees(Subject.of(faulty(tmp_path, "losses.mean(-1) / self.calls"), {}, home))
