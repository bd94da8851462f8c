"""Winners that are an average of trials, and studies that start from another's winner."""

import numpy as np
import pandas as pd
import pytest
import torch

import ray_ood
from ray_ood import UserError
from ray_ood.io.storage import Folder
from ray_ood.models.saving import load_model
from tests.support import assert_same, tune_here, weights

pytestmark = pytest.mark.slow


@pytest.fixture
def experiment(features):
    return {
        "data": features.folder.uri,
        "methods": {"ermrs_yz": {}},
        "optimizer": {"lr": {"loguniform": [0.1, 1]}},
        "training": {"steps": 20, "batch_size": 8, "evaluations": 2},
        "search": {"trials": 8, "seeds": 2, "finalists": 1, "average": 4, "prune": False},
    }


def test_an_average_is_of_the_best_trials_and_is_what_was_saved(experiment, features, tmp_path):
    entry = tune_here(experiment, tmp_path / "run")["methods"]["ermrs_yz"]
    average, folder = entry["average"], tmp_path / "run" / entry["folder"]
    trials = pd.read_parquet(tmp_path / "run/trials.parquet").query("best").set_index("trial")
    best = trials.sort_values(["score", "tie_break", "tie_loss"], ascending=[False, False, True])[
        :4
    ]
    assert average["trials"] == best.index.tolist() and average["kept"]
    assert average["validation"]["average"] == pytest.approx(entry["validation"]["worst_group"])

    for number, rate in best["param.optimizer.lr"].items():
        ray_ood.train(experiment, out=tmp_path / str(number), overrides={"optimizer.lr": rate})
    alone = [weights(tmp_path / f"{number}/winners/ermrs_yz") for number in best.index]
    mean = {name: torch.stack([own[name] for own in alone]).mean(0) for name in alone[0]}
    assert_same(weights(folder), mean, 1e-5)
    inputs = torch.from_numpy(features.inputs("test", np.arange(80)))
    prediction = load_model(Folder.at(folder)).classifier(inputs).argmax(-1).numpy()
    assert (prediction == features.labels("test").label).mean() == entry["saved"]["test"][
        "accuracy"
    ]
    assert not list((tmp_path / "run/jobs").rglob("*.safetensors"))


def test_an_average_that_is_extended_ends_as_if_asked_for_at_once(experiment, tmp_path):
    for overrides in (["search.average=1"], ["search.average=3", "search.seeds=1"], []):
        extended = tune_here(experiment, tmp_path / "extended", None, overrides)
    assert extended["methods"] == tune_here(experiment, tmp_path / "direct")["methods"]
    assert_same(*(weights(tmp_path / run / "winners/ermrs_yz") for run in ("extended", "direct")))


def test_an_average_that_does_worse_on_validation_is_dropped(experiment, tmp_path):
    # Two trials, of which one barely leaves its random start.
    overrides = ["optimizer={lr: {choice: [0.001, 0.0101]}, name: sgd}", "training.steps=100"]
    entry = tune_here(experiment, tmp_path / "tried", None, overrides)["methods"]["ermrs_yz"]
    plain = tune_here(experiment, tmp_path / "plain", None, [*overrides, "search.average=1"])
    assert not entry.pop("average")["kept"]
    assert entry == plain["methods"]["ermrs_yz"]


@pytest.fixture
def refits(experiment):
    methods = {"dfr": {"start": "rcsv", "heads": 2}, "afr": {"start": "rcsv", "refit_steps": 5}}
    search = {"trials": 2, "seeds": 1}
    return experiment | {
        "methods": methods | {"rcsv": {}},
        "model": {"name": "mlp"},
        "search": search,
    }


def test_a_refit_keeps_all_but_the_last_layer_of_the_study_that_it_starts_from(refits, tmp_path):
    methods = tune_here(refits, tmp_path)["methods"]
    start = weights(tmp_path / "winners/rcsv")
    for name in ("dfr", "afr"):
        own = weights(tmp_path / "winners" / name)
        changed = {key for key in own if not torch.equal(own[key], start[key])}
        assert changed == {"head.weights.1", "head.biases.1"}
        assert methods[name]["labels_used"]["train"] == ["label", "attribute"]

    # Its trials stay comparable when the other study gets a new winner.
    tune_here(refits, tmp_path, ["rcsv"], ["training.seed=5"], restart={"rcsv"})
    assert (
        tune_here(refits, tmp_path, ["dfr"], ["search.trials=4"])["methods"]["dfr"]["trials"] == 4
    )
    assert_same(weights(tmp_path / "winners/dfr")["head.weights.0"], start["head.weights.0"])


@pytest.mark.parametrize(
    ("methods", "override", "cause"),
    [
        (["dfr"], "search.seeds=0", "not in this search and has no winner"),
        (None, "methods.dfr.model.width=3", "both need the same `model`"),
        (None, "methods={dfr: {}, afr: {start: dfr}}", "fitted on the validation rows"),
        (None, "methods.dfr.start=afr", "has a `start` itself"),
    ],
)
def test_a_start_that_cannot_be_is_refused(refits, methods, override, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        tune_here(refits, tmp_path, methods, [override])
