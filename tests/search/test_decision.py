"""Calibration, thresholds and the recommendation, in whole runs."""

import numpy as np
import pytest
import torch

from ray_ood import UserError
from ray_ood.evaluation.recommendation import recommend
from ray_ood.io.storage import Folder
from ray_ood.models.saving import load_model
from ray_ood.search.jobs import TrainJob
from tests.support import make_features, tune_here


def experiment(dataset, **more):
    return {
        "data": dataset.folder.uri,
        "methods": ["ermrs_y"],
        "optimizer": {"lr": 0.05},
        "training": {"steps": 20, "batch_size": 32, "evaluations": 4},
        "search": {"seeds": 1},
    } | more


@pytest.mark.slow
def test_a_threshold_is_fitted_on_validation_saved_and_changed_without_training(
    tmp_path, monkeypatch
):
    data = make_features(tmp_path / "data", environments=True)
    wanted = experiment(data, decision={"sensitivity": 0.95})
    direct = tune_here(wanted, tmp_path / "direct")["methods"]["ermrs_y"]
    plain = tune_here(experiment(data), tmp_path / "run")["methods"]["ermrs_y"]
    monkeypatch.delattr(TrainJob, "run")
    assert tune_here(wanted, tmp_path / "run")["methods"]["ermrs_y"] == direct
    assert plain["saved"]["validation"]["sensitivity"] < 0.95
    assert direct["saved"]["validation"]["sensitivity"] >= 0.95

    model = load_model(Folder.at(tmp_path / "run/winners/ermrs_y"))
    label, test = data.labels("test").label, direct["saved"]["test"]
    with torch.no_grad():
        logits = model.classifier(torch.tensor(data.inputs("test", np.arange(len(label))))).numpy()
    assert (model.decision.decide(logits) == label).mean() == test["accuracy"]
    assert (logits.argmax(1) == label).mean() == plain["saved"]["test"]["accuracy"]
    probability = model.decision.probabilities(logits)[:, 1]
    assert np.mean((probability - label) ** 2) == pytest.approx(test["brier"])
    np.testing.assert_array_equal(probability >= plain["decision"]["threshold"], logits.argmax(1))
    assert tune_here(experiment(data), tmp_path / "run")["methods"]["ermrs_y"] == direct
    reset = tune_here(experiment(data), tmp_path / "run", overrides=["decision=null"])
    assert reset["methods"]["ermrs_y"] == plain


def test_worst_auroc_chooses_the_step(features, tmp_path):
    chosen = experiment(features, search={"select": "worst_auroc", "seeds": 0})
    entry = tune_here(chosen, tmp_path)["methods"]["ermrs_y"]
    scores = Folder.at(tmp_path).read_table("trials.parquet")["worst_auroc"].to_pylist()
    assert len(set(scores)) > 1
    assert entry["validation"]["worst_auroc"] == pytest.approx(max(scores))


def test_the_recommendation_goes_by_validation_alone():
    def entry(worst, mean, test):
        validation = {"worst_group": worst, "group_mean": mean}
        return {"selection": "worst_group", "validation": validation, "test": {"worst_group": test}}

    studies = {"lucky": entry(0.7, 0.9, 1), "tied": entry(0.8, 0.8, 1), "best": entry(0.8, 0.9, 0)}
    assert recommend({"failed": {"validation": None}, **studies}) == "best"
    assert recommend({"failed": {"validation": None}}) is None


@pytest.mark.parametrize(
    ("options", "decision", "cause"),
    [
        ({"classes": 3}, {"threshold": 0.3}, "is for two classes"),
        ({"attributes": False}, {"threshold": "worst_group"}, "needs the attribute"),
        ({}, {"threshold": 30}, "'decision.threshold' cannot be 30"),
        ({}, {"threshold": 0.3, "sensitivity": 0.9}, "give one of"),
        ({}, {"positive": "clas 1"}, "Did you mean 'class 1'"),
    ],
)
def test_a_decision_that_cannot_be_made_is_refused_first(options, decision, cause, tmp_path):
    data = make_features(tmp_path / "data", **options)
    with pytest.raises(UserError, match=cause):
        tune_here(experiment(data, decision=decision), tmp_path / "run")
    assert not (tmp_path / "run").exists()
