"""Changing a study's ranges, beginning from another run, and trying nothing twice."""

import json
import random
import shlex
import shutil

import pandas as pd
import pytest
from typer.testing import CliRunner

from ray_ood import UserError
from ray_ood.cli import app
from ray_ood.config.sections import SearchSettings
from ray_ood.io.storage import Folder
from ray_ood.reporting.edges import _edges
from ray_ood.runs import lease
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.records import Record
from ray_ood.runs.run import Run
from ray_ood.runs.trial_log import TrialLog
from ray_ood.search import optuna_study
from ray_ood.search.jobs import TrainJob
from ray_ood.search.proposals import Proposer
from ray_ood.training.study_parsing import parse_studies
from ray_ood.training.trial import TrialResult
from tests.support import make_features, optuna_trials, tune_here, weights

LR, NARROW = "optimizer.lr", {"loguniform": [1e-4, 1e-3]}


@pytest.fixture(scope="module")
def experiment(features):
    return {
        "data": features.folder.uri,
        "methods": {"erm": {}},
        "optimizer": {"lr": NARROW},
        "training": {"steps": 6, "batch_size": 32, "evaluations": 2},
        "search": {"trials": 6, "seeds": 1, "prune": False, "select": "accuracy", "finalists": 1},
    }


@pytest.fixture(scope="module")
def first(experiment, tmp_path_factory):
    """Six steps are so few that the highest learning rate wins."""
    tune_here(experiment, folder := tmp_path_factory.mktemp("first"))
    return folder


@pytest.fixture
def run(first, tmp_path):
    return shutil.copytree(first, tmp_path / "it's a run")


@pytest.fixture
def trained(monkeypatch):
    """The numbers of the search's trials that are trained from here on."""
    numbers, train = [], TrainJob.run

    def counted(job, context):
        is_new = job.folder.uri.rpartition("/")[2].isdigit() and not job.folder.has("records.json")
        train(job, context)
        numbers.extend(job.numbers * is_new)

    monkeypatch.setattr(TrainJob, "run", counted)
    return numbers


def trials(run):
    table = pd.read_parquet(run / "trials.parquet")
    return table[table["best"]].set_index("trial")


def ray_ood(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_the_printed_command_widens_the_range_and_trains_only_new_trials(
    experiment, run, trained, capsys
):
    before, old = trials(run), tune_here(experiment, run)["methods"]["erm"]
    printed = capsys.readouterr().out
    assert "optimizer.lr, 0.001, is at the upper edge" in printed
    [line] = [line for line in printed.splitlines() if "ray-ood tune" in line]
    ray_ood(*shlex.split(line.partition("ray-ood ")[2]))
    after, new = trials(run), json.loads((run / "results.json").read_text())["methods"]["erm"]
    assert sorted(trained) == list(range(6, 14))
    pd.testing.assert_frame_equal(after[:6], before)
    assert 1e-3 < after[f"param.{LR}"][6] < 1e-2  # The new part is tried at once.
    assert new["config"]["optimizer"]["lr"] > 1e-3
    assert new["validation"]["accuracy"] > old["validation"]["accuracy"]


def test_a_trial_outside_the_ranges_stays_and_cannot_win(experiment, run, trained, tmp_path):
    whole, before = tune_here(experiment, run), trials(run)
    second = sorted(before[f"param.{LR}"])[-2]
    narrower = {LR: {"loguniform": [1e-4, second]}}
    winner = tune_here(experiment, run, overrides=narrower)["methods"]["erm"]
    assert (winner["trials"], winner["config"]["optimizer"]["lr"] <= second) == (6, True)
    assert list(trials(run)["eligible"]) == list(before[f"param.{LR}"] <= second)
    assert [t.params[LR] for t in optuna_trials(run, "erm")] == list(before[f"param.{LR}"])
    # The saved model is that trial's own, though its pack had kept another's.
    tune_here(run / "winners/erm/experiment.yaml", tmp_path / "alone", None, ["search.seeds=0"])
    for name, tensor in weights(tmp_path / "alone/winners/erm").items():
        assert tensor.allclose(weights(run / "winners/erm")[name], atol=1e-6)
    assert tune_here(experiment, run)["methods"] == whole["methods"]
    assert trained == [0]  # That of `alone`.


def test_a_setting_is_freed_and_fixed_again(experiment, run):
    def tune(decay, count):
        overrides = {"optimizer.weight_decay": decay}
        tune_here(experiment, run, overrides=overrides, trials=count)
        table = trials(run)
        decays = [json.loads(config)["optimizer"]["weight_decay"] for config in table["config"]]
        return decays, list(table["eligible"])

    assert tune({"choice": [0, 0.5]}, 7) == ([0] * 6 + [0.5], [True] * 7)
    assert tune(0.5, 8) == ([0] * 6 + [0.5] * 2, [False] * 6 + [True] * 2)
    decays, eligible = tune({"loguniform": [0.1, 1]}, 9)
    assert (decays[:8], eligible) == ([0] * 6 + [0.5] * 2, [False] * 6 + [True] * 3)
    assert [trial.params["optimizer.weight_decay"] for trial in optuna_trials(run, "erm")] == decays


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({LR: {"uniform": [0.1, 1]}}, "None of the 6 trials of erm .* --trials 12"),
        ({LR: 0.3}, "lr was .*, and is now 0.3.* --restart erm"),
        ({"methods.erm.method": "ermrs_y"}, "method was erm"),
    ],
)
def test_a_change_that_would_leave_no_winner_is_refused(change, message, experiment, run):
    before = {path: path.read_bytes() for path in run.rglob("*.json")}
    with pytest.raises(UserError, match=message):
        tune_here(experiment, run, overrides=change)
    assert {path: path.read_bytes() for path in run.rglob("*.json")} == before


@pytest.mark.slow
def test_a_kill_while_a_range_is_changed_changes_nothing(
    experiment, run, trained, tmp_path, monkeypatch
):
    class Killed(BaseException):
        pass

    change = {LR: {"loguniform": [3e-4, 10]}, "optimizer.momentum": {"uniform": [0.5, 0.95]}}
    whole = shutil.copytree(run, tmp_path / "whole")
    expected = tune_here(experiment, whole, overrides=change, trials=9)
    assert expected["methods"]["erm"]["trial"] >= 6
    trained.clear()
    draws, left = random.Random(0), 0

    def mortal(operation):
        def counted(folder, name="", *content):
            nonlocal left
            counts = lease.LEASES not in f"{folder.uri}/{name}" and (content or folder.has(name))
            if counts and (left := left - 1) < 0:
                raise Killed
            operation(folder, name, *content)

        return counted

    monkeypatch.setattr(Folder, "write", mortal(Folder.write))
    monkeypatch.setattr(Folder, "delete", mortal(Folder.delete))
    for kills in range(100):
        left = kills if kills < 4 else draws.randrange(4, 16)
        try:
            assert tune_here(experiment, run, overrides=change, trials=9) == expected
            break
        except Killed:
            continue
    assert 5 < kills < 99
    assert len(trained) == len(set(trained))
    assert set(trained) <= {6, 7, 8}
    assert trials(run).drop(columns="seconds").equals(trials(whole).drop(columns="seconds"))


def test_a_small_space_ends_the_study_and_a_new_choice_continues_it(
    experiment, tmp_path, trained, capsys
):
    def tune(*rates):
        return tune_here(experiment, tmp_path, overrides={LR: {"choice": list(rates)}})

    assert tune(0.1, 0.2)["methods"]["erm"]["trials"] == 2
    assert "Every configuration of erm has been tried" in capsys.readouterr().err
    assert tune(0.2, 0.3)["methods"]["erm"]["trials"] == 3
    assert (list(trials(tmp_path)[f"param.{LR}"]), sorted(trained)) == ([0.1, 0.2, 0.3], [0, 1, 2])


def scored(number, params, score):
    evaluations = {"score": [score], "tie_break": [score], "worst_class": [score], "step": [1]}
    return Record(number, params, TrialResult("complete", None, evaluations, 0))


def study_of(entry):
    return parse_studies("erm", entry, {})[0]


@pytest.mark.parametrize("budget", [13, 99])
def test_no_configuration_is_asked_for_twice_with_four_trials_running(budget, tmp_path):
    model = {"name": {"choice": ["linear", "mlp"]}, "width": {"choice": [2, 4, 8, 16, 32, 64]}}
    study = study_of({"model": model, "optimizer": {"lr": {"choice": [0.1, 0.2]}}})
    log = TrialLog(Folder.at(tmp_path), study)
    proposer = Proposer(study, log, SearchSettings(trials=budget))
    for number in range(proposer.budget):
        log.ask([proposer.next(1)], None)
        if (ended := number - 3) >= 0:
            log.take([scored(ended, log.asked[ended], log.asked[ended][LR])])
    # A linear model has no width, so there are 2 + 12 configurations.
    distinct = {(p[LR], p["model.name"] == "mlp" and p["model.width"]) for p in log.asked}
    assert len(distinct) == len(log.asked) == min(budget, 14)


def test_tpe_keeps_away_from_running_trials_and_learns_from_those_outside_the_range():
    study = study_of({"optimizer": {"lr": {"uniform": [1, 2]}}})
    rates = [1 + n / 20 for n in range(21)]

    def mean_point(records, **more):
        points = [optuna_study.ask(study, records, 50, 1, seed, **more)[0][LR] for seed in range(8)]
        return sum(points) / len(points)

    two_peaks = [scored(n, {LR: lr}, abs(lr - 1.5)) for n, lr in enumerate(rates)]
    low, high = ([{LR: lr} for lr in 2 * some] for some in (rates[:4], rates[-4:]))
    assert mean_point(two_peaks, pending=low) > mean_point(two_peaks, pending=high) + 0.3
    outside = list(enumerate([0.5, 0.6, 0.7, 0.8, 0.9, 2.1, 2.2, 2.3, 2.4, 2.5]))
    rising, falling = ([scored(n, {LR: x}, sign * x) for n, x in outside] for sign in (1, -1))
    assert mean_point(rising) > mean_point(falling) + 0.2


@pytest.mark.parametrize(
    ("key", "span", "best", "wider"),
    [
        ("lr", {"loguniform": [0.01, 10]}, 9, (0.01, 1000)),
        ("lr", {"uniform": [0.2, 1]}, 0.2, (0.1, 1)),
        ("lr", {"choice": [1, 2, 4]}, 4, (1, 2, 4, 8)),
        ("lr", {"int": [2, 9]}, 9, (2, 13)),
        ("momentum", {"uniform": [0.5, 0.9]}, 0.9, (0.5, 0.95)),
        ("momentum", {"uniform": [0, 0.9]}, 0, None),
    ],
)
def test_a_range_is_widened_no_further_than_its_setting_allows(key, span, best, wider):
    study = study_of({"optimizer": {"lr": 1, key: span}})
    records = [scored(n, {f"optimizer.{key}": best}, 1 - n) for n in range(2)]
    assert [edge.wider.values for edge in _edges(study, records, None)] == [wider] * bool(wider)


def test_another_runs_best_settings_come_first_on_another_model_and_dataset(
    experiment, first, tmp_path
):
    best = json.loads((first / "winners/erm/winner.json").read_text())["config"]["optimizer"]["lr"]
    other = experiment | {
        "data": make_features(tmp_path / "data", seed=1).folder.uri,
        "model": {"name": "mlp", "width": {"choice": [4, 8]}},
        "optimizer": {"lr": {"loguniform": [1e-5, 1], "default": 0.5}},
        "methods": {"erm": {}, "rcsv": {"search": {"trials": 1}}},
    }
    (file := tmp_path / "other.yaml").write_text(json.dumps(other))
    out = ["--out", tmp_path / "run", "resources.ray=false"]
    ray_ood("tune", file, "--from", first, "search.seeds=0", *out)
    table = trials(tmp_path / "run")
    assert table["study"].value_counts().to_dict() == {"erm": 6, "rcsv": 1}
    assert list(table[f"param.{LR}"][0]) == [best, best]
    ray_ood("tune", file, "--trials", 2, "search.seeds=0", *out)
    assert trials(tmp_path / "run")["study"].value_counts().to_dict() == {"erm": 6, "rcsv": 2}
    with pytest.raises(UserError, match="is not a run"):
        tune_here(other, tmp_path / "new", from_run=tmp_path / "data")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.width": {"int": [2, 9]}}, "'model.width', .* linear has no width"),
        ({"model.depth": {"grid": [1, 2]}}, "'model.depth', .* linear has no depth"),
        ({"model.leaves": {"int": [2, 9]}}, "linear does not read it"),
        ({"model.name": "trees", "optimizer.momentum": {"uniform": [0, 0.9]}}, "trees does not"),
        ({"model.pretrained": {"choice": [True, False]}}, "for a pretrained backbone"),
        ({"methods": {"rcsv": {"lambda": 0, "rho": {"uniform": [1, 2]}}}}, "lambda is 0"),
    ],
)
def test_a_setting_that_does_nothing_is_not_searched(change, message, experiment, tmp_path):
    with pytest.raises(UserError, match=message):
        tune_here(experiment, tmp_path / "run", overrides=change)
    assert not (tmp_path / "run").exists()


def test_a_run_that_searched_such_a_setting_is_continued(experiment, features, tmp_path):
    change = {"model.width": {"int": [2, 9]}, "search.seeds": 0}
    Run(Folder.at(tmp_path)).open(Experiment.load(experiment, None, change), features.manifest)
    results = tune_here(experiment, tmp_path, overrides=change, trials=1)
    assert results["methods"]["erm"]["searched"] == ["model.width", LR]


def test_a_shared_or_default_range_is_searched_only_where_it_matters(experiment, tmp_path):
    methods = {"erm": {"model": {"name": "mlp"}}, "rcsv": {"lambda": 0}}
    change = {"methods": methods, "model.width": {"int": [2, 9]}, "search.seeds": 0}
    for count in (1, 2):
        results = tune_here(experiment, tmp_path, overrides=change, trials=count)["methods"]
        assert [entry["searched"] for entry in results.values()] == [["model.width", LR], [LR]]


@pytest.mark.slow
def test_a_width_that_a_trial_never_read_neither_rules_it_out_nor_is_widened(
    experiment, tmp_path, trained, capsys
):
    linear = experiment | {"optimizer": {"lr": {"choice": [0.01, 0.03]}}}
    tune_here(linear, tmp_path)
    freed = ["model.name={choice: [linear, mlp]}", "model.width={choice: [2, 3, 4]}"]
    tune_here(linear, tmp_path, None, [*freed, "search.trials=12"])
    assert "2 of them can still win" in " ".join(capsys.readouterr().err.split())
    assert len(trained) == 2 + 2 * 3


@pytest.mark.slow
def test_a_run_records_a_restart_a_command_that_returns_and_all_its_trials(experiment, run):
    tune_here(experiment, run, restart=["erm"])
    tune_here(experiment, run)
    tune_here(experiment, run, None, ["search.trials=2"])
    first, restarted, again, _ = json.loads((run / "about.json").read_text())["commands"]
    assert "--restart erm" in restarted and "--restart" not in first + again
    assert Experiment.load(run / "experiment.yaml").studies[0].budget(2) == 6


@pytest.mark.slow
def test_a_range_that_another_study_of_the_file_needs_is_not_refused(experiment, tmp_path):
    methods = {"big": {"method": "erm"}, "small": {"method": "erm", "model": {"name": "linear"}}}
    shared = experiment | {
        "model": {"name": "mlp", "width": {"choice": [8, 16]}},
        "methods": methods,
    }
    assert (
        "model.width" not in tune_here(shared, tmp_path, ["small"])["methods"]["small"]["searched"]
    )
