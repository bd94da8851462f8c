"""What a setting is worth: estimated from a search's trials, or measured by an ablation."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import check_grad

import ray_ood
from ray_ood.evaluation.surface import Surface
from ray_ood.reporting.effects import effects
from ray_ood.reporting.html.searches import front
from ray_ood.runs.records import Record, best_record
from ray_ood.training.study_parsing import parse_studies
from ray_ood.training.trial import TrialResult
from tests.support import tune_here

[STUDY] = parse_studies("rcsv", {}, {})


def trial(number, params, score, status="complete", rungs=()):
    evaluations = {"step": [1], "score": [score], "tie_break": [0]}
    return Record(number, params, TrialResult(status, None, evaluations, 0, list(rungs)))


def search(make, count=60):
    """`make` is given each setting's share of its range, and noise of half a point."""
    draws, records = np.random.default_rng(0), []
    for number in range(count):
        shares = {key: draws.random() for key in STUDY.ranges}
        params = {key: STUDY.ranges[key].at(share) for key, share in shares.items()}
        records.append(trial(number, params, *make(shares, draws.normal(0, 0.005))))
    return {effect.key: effect for effect in effects(STUDY, records, best_record(records), [])}


def test_an_effect_is_given_in_points_and_an_idle_setting_has_none():
    def score(at, noise):
        return [0.8 - 0.03 * at["lambda"] - 0.08 * (2 * at["rho"] - 1) ** 2 + noise]

    found = search(score)
    assert list(found)[:2] == ["rho", "lambda"]
    for key, worth in (("lambda", 3), ("rho", 8)):
        assert worth / 3 < found[key].size.low < worth < found[key].size.high < 2 * worth
    assert found["lambda"].best < 0.1 and found["lambda"].worst > 1
    assert found["gamma"].verdict == "no detectable effect" and found["gamma"].size.high < 2
    assert search(score, count=11) == {}


def test_the_low_scores_of_stopped_trials_are_no_effect():
    """Every trial gains 20 points after its rung, but those with a high gamma never get to."""

    def score(at, noise):
        early = 0.6 + noise
        return (
            (early, "pruned", [early]) if at["gamma"] > 0.5 else (early + 0.2, "complete", [early])
        )

    assert not any(effect.is_detected for effect in search(score).values())


def test_a_value_that_no_trial_finished_with_may_only_be_slow():
    def score(at, noise):
        early = 0.6 - 0.1 * at["gamma"] + noise
        return (early, "pruned", [early]) if early < 0.56 else (early + 0.2, "complete", [early])

    assert "points early in training" in search(score)["gamma"].verdict


def test_the_surfaces_gradient_is_that_of_its_cost():
    draws = np.random.default_rng(0)
    scores = [dict(enumerate(draws.normal(70, 3, 1 + n % 3))) for n in range(12)]
    surface = Surface(draws.integers(3, size=(12, 2)) / 2, np.array([False, True]), scores)
    cost, gradient = (lambda logs, part=part: surface._cost(logs)[part] for part in (0, 1))
    assert check_grad(cost, gradient, draws.normal(0, 0.5, 6)) < 1e-3


def test_a_measured_effect_of_two_values_has_the_paired_t_interval():
    winner = trial(0, STUDY.defaults(), 0.9)
    table = {0.9: [0.80, 0.84, 0.76], 0.1: [0.78, 0.81, 0.72], 1: [0.8, -0.1, 0.8]}
    ablation = [
        trial(0, winner.params | {"gamma": gamma, "training.seed": seed}, score)
        for gamma, scores in table.items()
        for seed, score in enumerate(scores)
    ]
    of_another_winner = trial(1, ablation[0].params | {"lambda": 5, "gamma": 0.5}, 0.1)
    [effect] = effects(STUDY, [winner], winner, [*ablation, of_another_winner])
    # The differences are 2, 3 and 4 points, and Student's t for 2 degrees of freedom is 4.3027.
    margin = 4.3027 / math.sqrt(3)
    size = effect.size
    assert (size.value, size.low, size.high) == pytest.approx((3, 3 - margin, 3 + margin), abs=1e-3)
    assert (effect.best, effect.worst, effect.failed) == (0.9, 0.1, [1])


@pytest.mark.slow
def test_an_ablation_is_added_to_a_finished_run_and_trained_once(features, tmp_path, capsys):
    experiment = {
        "data": features.folder.uri,
        "methods": {"ermrs_yz": {}},
        "optimizer": {"lr": {"choice": [1e-9, 0.1]}, "weight_decay": {"choice": [0, 1e-12]}},
        "training": {"steps": 30, "evaluations": 1},
        "search": {"seeds": 0, "finalists": 1, "select": "accuracy"},
    }
    before = tune_here(experiment, tmp_path)
    assert tune_here(experiment, tmp_path, None, ["search.ablation_seeds=4"]) == before
    out = capsys.readouterr().out
    assert "Measured effect" in out and "no detectable effect: optimizer.weight_decay" in out
    files = sorted(tmp_path.glob("jobs/*/ablation/*/*"))
    written = [file.read_bytes() for file in files]
    assert [file.name for file in files] == ["records.json"] * 4
    files[0].write_text("{")
    tune_here(experiment, tmp_path, None, ["search.ablation_seeds=4"])
    assert [file.read_bytes() for file in files[1:]] == written[1:]

    ray_ood.report(tmp_path)
    table = pd.read_csv(tmp_path / "tables/effects.csv").set_index("setting")
    trials = [trial for file in files for trial in json.loads(file.read_text())["trials"]]
    rows = [t["params"] | {"score": t["outcome"]["evaluations"]["score"][0]} for t in trials]
    means = pd.DataFrame(rows).groupby("optimizer.lr")["score"].mean()
    assert table.loc["optimizer.lr", "effect"] == pytest.approx(100 * np.ptp(means), abs=0.051)
    assert table.loc["optimizer.lr", "low"] > 0 and set(table["seeds"]) == {4}
    assert len(ray_ood.trials(tmp_path, quiet=True)) == 4


def test_the_front_holds_the_trials_that_none_beats_in_both():
    points = [(3, 80), (1, 70), (2, 69), (3, 82), (5, 82), (1, 60), (9, 85)]
    assert front(points) == [(1, 70), (3, 82), (9, 85)]
