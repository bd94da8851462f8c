"""Whole searches, in this process. test_executors.py holds those that also run on Ray."""

import numpy as np
import pandas as pd
import pytest
import torch

import ray_ood
from ray_ood import UserError
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.io.storage import Folder
from ray_ood.methods import METHODS
from ray_ood.methods.base import Method, Stage
from ray_ood.models.saving import load_model
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.run import Run
from ray_ood.search.jobs import TrainJob
from ray_ood.search.preflight import open_data
from ray_ood.search.study_runner import StudyRunner
from ray_ood.training.context import JobContext
from tests.support import (
    assert_same,
    feature_source,
    make_features,
    optuna_trials,
    tune_here,
    weights,
)


@pytest.fixture
def experiment(features):
    return {
        "data": features.folder.uri,
        "methods": {"erm": {}, "rcsv": {}},
        "optimizer": {"lr": {"loguniform": [0.01, 0.3]}},
        "training": {"steps": 18, "batch_size": 32, "evaluations": 9},
        "search": {"trials": 12, "seeds": 2},
    }


class Scripted(Method):
    """Pulls the head to a threshold on x that gets 5, then 9, then 6 rows of ten right."""

    def stages(self):
        return [Stage(self.loss, {"risk": "uniform"})]

    def loss(self, step):
        threshold = [-0.5, 3.5, 8.5][step.index]
        head = step.model.head
        weight, bias = torch.tensor([[0.0], [1.0]]), torch.tensor([0.0, -threshold])
        return (
            (head.weights[0] - weight).square().sum() + (head.biases[0] - bias).square().sum()
        ) / 2


def test_what_is_reported_is_what_was_saved(tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "scripted", Scripted)
    x, label = np.arange(10.0).reshape(10, 1), np.repeat([0, 1], 5)
    inputs = Inputs(kind="features", views={"x": (1,)})
    rows = [Rows(s, list("0123456789"), {"x": x}, label) for s in ("train", "validation", "test")]
    source = Source(Description(name="line", inputs=inputs, classes=["low", "high"]), rows)
    experiment = {
        "data": write_dataset(source, Folder.at(tmp_path / "data")).folder.uri,
        "model": {"standardize": False},
        "methods": ["scripted"],
        "optimizer": {"name": "sgd", "lr": 1, "momentum": 0},
        "training": {"steps": 3},
        "search": {"select": "accuracy", "seeds": 0},
    }
    entry = tune_here(experiment, tmp_path / "run")["methods"]["scripted"]

    trials = pd.read_parquet(tmp_path / "run/trials.parquet")
    assert trials["score"].tolist() == [0.5, 0.9, 0.6]
    assert trials["best"].tolist() == [False, True, False]
    assert [trial.value for trial in optuna_trials(tmp_path / "run", "scripted")] == [0.9]
    assert (entry["saved"]["validation"]["accuracy"], entry["step"]) == (0.9, 2)
    model = load_model(Folder.at(tmp_path / "run/winners/scripted")).classifier
    assert (model(torch.tensor(x).float()).argmax(1).numpy() == label).mean() == 0.9


@pytest.mark.slow
def test_a_winners_saved_configuration_alone_reproduces_it(experiment, tmp_path):
    entry = tune_here(experiment, tmp_path / "run", ["rcsv"])["methods"]["rcsv"]
    winner = tmp_path / "run/winners/rcsv"
    from_config = {"data": experiment["data"], "methods": {"rcsv": entry["config"]}}
    for name, saved in {"file": winner / "experiment.yaml", "config": from_config}.items():
        again = ray_ood.train(saved, out=tmp_path / name)["methods"]["rcsv"]
        assert_same(weights(tmp_path / name / "winners/rcsv"), weights(winner), 1e-5)
        assert again["test"]["groups"] == entry["saved"]["test"]["groups"]


@pytest.mark.slow
def test_test_rows_do_not_touch_the_search(experiment, tmp_path):
    source = feature_source()
    source.rows[2] = feature_source(seed=5).rows[2]
    other = write_dataset(source, Folder.at(tmp_path / "other")).folder.uri
    first = tune_here(experiment, tmp_path / "a", ["rcsv"])["methods"]["rcsv"]
    second = tune_here(experiment | {"data": other}, tmp_path / "b", ["rcsv"])["methods"]["rcsv"]
    assert (first["config"], first["validation"]) == (second["config"], second["validation"])
    assert first["test"] != second["test"]


@pytest.mark.slow
def test_a_one_class_winner_is_flagged_and_one_seed_has_no_spread(experiment, tmp_path, capsys):
    overrides = {
        "optimizer": {"name": "sgd", "lr": 0.01, "weight_decay": 100, "momentum": 0},
        "training.batch_size": "full",
        "model": {"name": "mlp"},
        "search.seeds": 1,
    }
    tune_here(experiment, tmp_path, ["erm"], overrides)
    printed = capsys.readouterr().out
    assert "predicts one class" in printed
    assert "±" not in printed


@pytest.mark.parametrize(
    ("methods", "overrides", "message"),
    [
        (["rcsv"], [], "rcsv needs the attribute .* do not need it: erm, ermrs_y, rcsv_u"),
        (["erm"], ["methods.erm.sampler=group_balanced"], "erm needs the attribute"),
        (["erm"], ["search.select=worst_group"], "one of: worst_class, accuracy"),
        (["erm"], ["model.name=cnn"], "cnn reads images"),
        (["erm"], ["model.view=patches"], "Unknown view"),
        (["erm"], ["resources.workers=10000"], "there are at most"),
        (["erm"], ["data=no/where"], "not a prepared dataset"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(
    methods, overrides, message, experiment, tmp_path
):
    experiment["data"] = make_features(tmp_path / "data", attributes=False).folder.uri
    with pytest.raises(UserError, match=message):
        ray_ood.tune(experiment, out=tmp_path / "run", methods=methods, overrides=overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_run_is_extended_but_never_changed(experiment, tmp_path):
    first = tune_here(experiment, tmp_path, ["erm"])["methods"]["erm"]
    assert tune_here(experiment, tmp_path, ["rcsv"])["methods"]["erm"] == first
    more = tune_here(experiment, tmp_path, ["erm"], ["search.trials=15", "search.seeds=3"])[
        "methods"
    ]
    assert (more["erm"]["trials"], len(more["erm"]["seeds"]), more["rcsv"]["trials"]) == (15, 3, 12)
    with pytest.raises(UserError, match=r"training\.steps was 18, and is now 5"):
        tune_here(experiment, tmp_path, overrides=["training.steps=5"])
    with pytest.raises(UserError, match="holds other files"):
        tune_here(experiment, tmp_path / "winners")


@pytest.mark.slow
def test_grid_cells_share_their_seeds_and_names_stay_text(experiment, tmp_path, capsys):
    experiment["methods"] = {"[bold]x/y": {"method": "rcsv", "gamma": {"grid": [0.5, 1]}}}
    names = list(tune_here(experiment, tmp_path, overrides=["search.trials=3"])["methods"])
    assert names == ["[bold]x/y[gamma=0.5]", "[bold]x/y[gamma=1]"]
    assert names[0] in capsys.readouterr().out
    first, second = ([trial.params for trial in optuna_trials(tmp_path, name)] for name in names)
    assert first == second


@pytest.mark.slow
def test_a_seed_that_raised_is_tried_again_and_none_is_taken_away(
    experiment, tmp_path, monkeypatch
):
    run = TrainJob.run

    def second_seed_raises(job, context):
        if job.title.endswith("seed 2"):
            raise OSError("the node is gone")
        run(job, context)

    with monkeypatch.context() as patch:
        patch.setattr(TrainJob, "run", second_seed_raises)
        entry = tune_here(experiment, tmp_path, ["erm"])["methods"]["erm"]
    assert entry["failed_seeds"] == [{"seed": 2, "cause": "OSError: the node is gone"}]
    for overrides in ([], ["search.seeds=1"]):
        entry = tune_here(experiment, tmp_path, ["erm"], overrides)["methods"]["erm"]
        assert ([seed["seed"] for seed in entry["seeds"]], entry["failed_seeds"]) == ([1, 2], [])


@pytest.mark.slow
def test_a_study_whose_trials_all_failed_can_be_fixed(experiment, tmp_path):
    wild = {"optimizer": {"name": "sgd", "lr": 1e30, "weight_decay": 1}}
    with pytest.raises(UserError, match="Every trial failed"):
        tune_here(experiment, tmp_path, ["erm"], wild)
    assert tune_here(experiment, tmp_path, ["erm"])["methods"]["erm"]["failed"] == []


@pytest.mark.slow
def test_unusual_ranges_reach_the_table(experiment, tmp_path, capsys):
    overrides = [
        "methods.rcsv.lambda={int: [0, 9]}",
        "model.view={choice: [null]}",
        "model.name={choice: [linear, mlp]}",
    ]
    tune_here(experiment, tmp_path, ["rcsv"], [*overrides, "search.seeds=0"], verbose=True)
    assert {trial.params["lambda"] % 1 for trial in optuna_trials(tmp_path, "rcsv")} == {0}
    assert "view=None" in capsys.readouterr().out


def test_a_big_models_next_trial_starts_as_soon_as_one_ends(tmp_path):
    overrides = ["model={name: cnn, width: 1}", "training.steps=1", "search.trials=16"]
    experiment, dataset = open_data(Experiment.load("demo", ["erm"], overrides))
    course = StudyRunner(
        experiment.studies[0], experiment, dataset, Run(Folder.at(tmp_path)), slots=99
    )
    jobs = list(iter(course.next_job, None))
    assert [job.numbers for job in jobs] == [[0], [1], [2], [3]]
    jobs[2].run(JobContext())
    course.finish(jobs[2])
    assert [job.numbers for job in iter(course.next_job, None)] == [[4]]
