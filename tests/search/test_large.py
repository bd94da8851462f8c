import json

import numpy as np
import pytest

from benchmarks import slots
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.records import Record
from ray_ood.search import optuna_study
from ray_ood.training.scoreboard import Pruner, thinned
from ray_ood.training.trial import TrialResult


def test_thinned_scores_give_nearly_the_same_cut():
    scores = np.random.default_rng(0).permutation(np.linspace(0, 1, 3001)).tolist()
    assert thinned(scores[:50], 128) == scores[:50]
    assert len(few := thinned(scores, 128)) == 128
    assert Pruner([few]).cut(0, [0.5]) == pytest.approx(2 / 3, abs=0.01)


def test_points_from_one_fit_of_tpe_are_distinct_and_near_the_best_trials():
    ranges = {"lambda": 1, "rho": 1, "gamma": {"uniform": [0.1, 1]}, "sampler": "group_balanced"}
    ranges |= {"class_weights": {"choice": ["train", "uniform"]}, "optimizer": {"lr": 0.1}}
    (study,), records = Experiment.load({"data": "toy", "methods": {"rcsv": ranges}}).studies, []
    for number, gamma in enumerate(np.linspace(0.1, 1, 200).tolist()):
        weights = ["train", "uniform"][number % 2]
        curve = {"score": [number % 2 - abs(gamma - 0.3)], "tie_break": [0]}
        outcome = TrialResult("complete", evaluations=curve, best=0)
        records.append(Record(number, {"gamma": gamma, "class_weights": weights}, outcome))
    points = optuna_study.ask(study, records, 200, 32, seed=0)
    assert len({point["gamma"] for point in points}) == 32
    assert (
        sum(abs(p["gamma"] - 0.3) < 0.15 and p["class_weights"] == "uniform" for p in points) > 24
    )


@pytest.mark.slow
def test_no_slot_of_a_large_search_waits_for_a_straggler(features, tmp_path, monkeypatch):
    document = {
        "data": features.folder.uri,
        "methods": {"group_dro": {}},
        "training": {"steps": 9, "evaluations": 9},
    }
    real, model = slots.real_trials(document, tmp_path / "real", 8)
    simulation = slots.Simulation(real, model, slots=6, scale=3600 / real[0].seconds)
    search = {"trials": 504, "stop_on_ties": False, "finalists": 2, "seeds": 1}
    started, plan = [], simulation._plan
    monkeypatch.setattr(simulation, "_plan", lambda job: (started.append(job), plan(job))[1])
    scheduler = slots.searched(document | {"search": search}, tmp_path / "run", simulation)
    (runner,) = scheduler.runners.values()
    assert [record.number for record in runner.trial_log.records] == list(range(504))
    assert simulation.busy(simulation.last_start) > 0.99
    winner = json.loads((tmp_path / "run/winners/group_dro/winner.json").read_text())
    assert winner["seeds_asked"] == 1
    # Both finalists train on the fresh seed beside their contest, and nothing follows but scoring.
    *_, first, second, scoring = started
    assert {job.numbers[0] for job in (first, second)} == {
        row["trial"] for row in winner["finalists"]["trials"]
    }
    assert [job.folder.uri[-6:] for job in (first, second)] == ["seed-1"] * 2
    assert scoring.title == "group_dro scoring"
    assert not list((tmp_path / "run/jobs/group_dro").glob("winner-*/*/*"))
