import json

import numpy as np
import pytest

from benchmarks import slots
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.records import Record, ranked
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
@pytest.mark.parametrize("straggler_leads", [False, True])
def test_no_slot_of_a_large_search_waits_for_a_straggler(straggler_leads, features, tmp_path):
    document = {
        "data": features.folder.uri,
        "methods": {"group_dro": {}},
        "training": {"steps": 9, "evaluations": 9},
    }
    real, model = slots.real_trials(document, tmp_path / "real", 8)
    simulation = slots.Simulation(real, model, slots=6, scale=3600 / real[0].seconds)
    started, plan, top = [], simulation._plan, max(r.outcome.at_best("score") for r in real)

    def planned(job):
        """The last trial ends long after all others."""
        started.append((simulation.now, job))
        if not job.new_trials or 503 not in job.numbers:
            return plan(job)
        outcomes = [simulation._outcome(real[0].outcome, None) for _ in job.numbers]
        for outcome in outcomes:
            outcome.evaluations["score"][outcome.best] = 0.0
        outcomes[-1].evaluations["score"][outcomes[-1].best] = top * straggler_leads
        return 1e6, outcomes

    simulation._plan = planned
    search = {"trials": 504, "stop_on_ties": False, "finalists": 2, "seeds": 1}
    scheduler = slots.searched(document | {"search": search}, tmp_path / "run", simulation)
    (runner,) = scheduler.runners.values()
    assert [record.number for record in runner.trial_log.records] == list(range(504))
    assert simulation.busy(simulation.last_start) > 0.99
    winner = json.loads((tmp_path / "run/winners/group_dro/winner.json").read_text())
    finalists = [row["trial"] for row in winner["finalists"]["trials"]]
    assert finalists == [record.number for record in ranked(runner.trial_log.records)[:2]]
    assert (503 in finalists) == straggler_leads and winner["seeds_asked"] == 1
    # The finalists' contest and their fresh seed run beside the straggler, unless it joins them.
    *late, scoring = [job for start, job in started if start > 1e6]
    assert scoring.title == "group_dro scoring"
    assert all(503 in job.numbers for job in late) and bool(late) == straggler_leads
    assert not list((tmp_path / "run/jobs/group_dro").glob("[wf]*/*/*"))
