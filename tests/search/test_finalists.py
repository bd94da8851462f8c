"""Finalists, ties, and searches in which validation cannot choose."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import ray_ood
from ray_ood.data.labels import Labels
from ray_ood.data.writer import write_dataset
from ray_ood.evaluation.selection import RULES
from ray_ood.io.storage import Folder
from ray_ood.runs import WINNER, WINNER_FORMAT, lease
from ray_ood.runs.records import Record, best_record
from ray_ood.search.finalists import affordable, shape, within_noise
from ray_ood.search.jobs import TrainJob
from ray_ood.search.saturation import Saturation, saturation
from ray_ood.training.scoreboard import Pruner, Scoreboard
from ray_ood.training.trial import TrialResult
from tests.support import assert_same, feature_source, tune_here, weights


def record(number, score, status="complete", steps=10, eligible=True, **more):
    logged = {"step": 1, "score": score, "tie_break": score, "worst_class": score} | more
    outcome = TrialResult(status, None, {k: [v] for k, v in logged.items()}, 0, steps=steps)
    return Record(number, {}, outcome, eligible=eligible)


def records(*scores, **options):
    return [record(number, score, **options) for number, score in enumerate(scores)]


def test_the_loss_that_breaks_ties_weighs_each_group_alike():
    labels = Labels(np.array([0, 0, 0, 1]), np.array([0, 0, 1, 1]), None, "ab", "xy")
    right = np.array([1 / 2, 1 / 8, 1 / 2, 1 / 16])
    logits = np.log([[p, 1 - p] for p in right[:3]] + [[1 - right[3], right[3]]])
    bits = {
        rule: RULES[rule].metrics(logits, labels, None)["tie_loss"] / np.log(2)
        for rule in ("worst_group", "worst_class")
    }
    assert bits == pytest.approx({"worst_group": (2 + 1 + 4) / 3, "worst_class": (5 / 3 + 4) / 2})


def log(board, step, losses, score=1.0):
    scores = np.full(len(losses), score)
    metrics = {"worst_group": scores, "group_mean": scores, "tie_loss": np.array(losses)}
    board.record(step, metrics, lambda member: {"step": step})


def test_tied_steps_and_trials_are_told_apart_by_their_loss():
    board = Scoreboard([TrialResult(), TrialResult()], RULES["worst_group"])
    for step, losses in enumerate([[0.5, 0.4], [0.3, 0.2], [0.4, 0.3]], 1):
        log(board, step, losses)
    assert (board.leader, board.best_weights[1]) == (1, {"step": 2})
    assert best_record([Record(n, {}, o) for n, o in enumerate(board.outcomes)]).number == 1


def test_a_trial_of_an_earlier_release_goes_on_with_the_metrics_that_it_has():
    begun = {"step": [1], "score": [1.0], "tie_break": [1.0], "worst_group": [1.0]}
    board = Scoreboard([TrialResult(evaluations=begun, best=0)], RULES["worst_group"])
    log(board, 2, [0.1])
    assert {len(values) for values in begun.values()} == {2} and board.outcomes[0].best == 0


@pytest.mark.parametrize(("score", "going_on"), [(1.0, [2, 4]), (0.0, [0, 1, 2, 3, 4, 5])])
def test_a_pack_that_ties_is_cut_by_its_loss_unless_it_has_learned_nothing(score, going_on):
    board = Scoreboard([TrialResult() for _ in range(6)], RULES["worst_group"])
    log(board, 1, [0.6, 0.5, 0.1, 0.4, 0.2, 0.3], score)
    board.prune(Pruner())
    assert board.running == going_on


def test_finalists_are_the_eligible_trials_within_two_standard_errors():
    # The smaller class has 96 rows, so the standard error at 50% is 5 points.
    labels = Labels(np.repeat([0, 1], [96, 900]), None, None, "ab")
    found = [*records(0.39, 0.5, 0.41), record(3, 0.9, eligible=False)]
    assert [r.number for r in within_noise(found, labels, "worst_class")] == [1, 2]
    assert [r.number for r in within_noise(found, labels, "accuracy")] == [1]


def test_by_default_finalists_add_at_most_a_quarter():
    # 13 whole trainings, and 3 fresh seeds.
    assert affordable(records(*[0.5] * 9, steps=10) + records(*[0.5] * 20, steps=2)) == 4
    for close in range(1, 9):
        for trainings in range(30):
            count, seeds = shape(close, trainings, None)
            assert count * seeds <= trainings and count <= close
            assert (count > 1) == (seeds > 0) == (close > 1 and trainings > 1)
    assert (shape(9, 0, 5), shape(9, 99, 1)) == ((5, 2), (1, 0))


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (records(*[1.0] * 4), Saturation(1.0, 4, 4)),
        (records(*[1.0] * 4) + records(*[0.9] * 9, status="pruned"), Saturation(1.0, 4, 13)),
        (records(*[0.9] * 5, 0.8, 0.8, 0.8), Saturation(0.9, 5, 8)),
        (records(*[0.9] * 5, *[0.8] * 5), None),
        (records(*[0.9] * 4), None),
        (records(*[1.0] * 4, *[0.9] * 4), None),
        (records(*[0.0] * 9), None),
        (records(*[0.52] * 5) + records(*[0.4] * 11, status="pruned"), None),
        (records(*[0.97] * 9, worst_class=0), None),
        (records(*[1.0] * 9, eligible=False), None),
    ],
)
def test_validation_is_saturated_when_most_trials_tie_with_some_skill(found, expected):
    assert saturation(found) == expected


@pytest.fixture(scope="module")
def experiment(features):
    return {
        "data": features.folder.uri,
        "methods": {"ermrs_yz": {}},
        "optimizer": {"lr": {"loguniform": [0.1, 1]}},
        "training": {"steps": 8, "batch_size": 8, "evaluations": 2},
        "search": {"trials": 4, "seeds": 1, "finalists": 3, "prune": False},
    }


@pytest.fixture(scope="module")
def finished(experiment, tmp_path_factory):
    run = tmp_path_factory.mktemp("finalists")
    return run, tune_here(experiment, run)["methods"]["ermrs_yz"]


def tuned(experiment, run, *overrides):
    return tune_here(experiment, run, None, list(overrides))["methods"]["ermrs_yz"]


@pytest.mark.slow
def test_the_best_mean_on_other_seeds_wins(experiment, finished, tmp_path):
    run, entry = finished
    rows = entry["finalists"]["trials"]
    winner = max(rows, key=lambda row: np.mean(row["scores"]))
    assert entry["trial"] == winner["trial"] != rows[0]["trial"]
    assert rows[0]["search"] == pd.read_parquet(run / "trials.parquet")["score"].max()
    assert entry["saved"]["validation"]["worst_group"] == winner["scores"][0]
    assert entry["config"]["training"]["seed"] == 100_000 and entry["seeds"][0]["seed"] == 1
    ray_ood.train(run / "winners/ermrs_yz/experiment.yaml", out=tmp_path)
    assert_same(weights(tmp_path / "winners/ermrs_yz"), weights(run / "winners/ermrs_yz"), 1e-5)
    assert [path.name for path in (run / "jobs/ermrs_yz").glob("[fw]*/**/*.*")] == []


@pytest.mark.slow
def test_more_fresh_seeds_neither_change_the_winner_nor_train_a_finalist(
    experiment, finished, tmp_path, monkeypatch
):
    shutil.copytree(finished[0], run := tmp_path / "run")
    titles, train = [], TrainJob.run
    monkeypatch.setattr(TrainJob, "run", lambda job, c: (titles.append(job.title), train(job, c)))
    entry = tuned(experiment, run, "search.seeds=2", "search.finalists=null")
    assert (entry["finalists"], entry["saved"]) == (finished[1]["finalists"], finished[1]["saved"])
    assert titles == ["ermrs_yz winner on seed 1", "ermrs_yz winner on seed 2"]


@pytest.mark.slow
def test_an_earlier_releases_winner_stands_until_finalists_are_asked_for(
    experiment, finished, tmp_path, monkeypatch
):
    monkeypatch.setattr("ray_ood.search.finalists.affordable", lambda records: 6)
    plain = tuned(experiment, tmp_path, "search.finalists=1")
    winner = Folder.at(tmp_path / "winners/ermrs_yz")
    stored = winner.read_json(WINNER, WINNER_FORMAT)
    del stored["finalists"], plain["finalists"]
    winner.write_json(WINNER, WINNER_FORMAT, stored)
    assert tuned(experiment, tmp_path, "search.finalists=null") == plain
    assert tuned(experiment, tmp_path) == finished[1]


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_kill_after_any_step_of_the_finalists_changes_nothing(
    experiment, finished, tmp_path, monkeypatch
):
    seen = set()

    def mortal(operation):
        def once(folder, name="", *content):
            path = f"{folder.uri}/{name}".rstrip("/")
            counts = "/finalists/" in path or path.endswith(WINNER)
            changes = lease.LEASES not in path and (content or folder.has(name))
            operation(folder, name, *content)
            if counts and changes and (key := (operation, path.rpartition("/")[2])) not in seen:
                seen.add(key)
                raise Killed

        return once

    monkeypatch.setattr(Folder, "write", mortal(Folder.write))
    monkeypatch.setattr(Folder, "delete", mortal(Folder.delete))
    for _ in range(20):
        try:
            entry = tuned(experiment, tmp_path)
            break
        except Killed:
            continue
    assert entry == finished[1] and len(seen) >= 6
    assert_same(*(weights(run / "winners/ermrs_yz") for run in (tmp_path, finished[0])))


@pytest.mark.slow
def test_a_saturated_search_stops_and_says_first_that_test_is_different(
    experiment, tmp_path, capsys
):
    source = feature_source()
    for rows in source.rows:
        # A feature gives the label away, except on test, where it says the opposite.
        rows.inputs["features"][:, -1] = 99 * (rows.label ^ (rows.split == "test"))
        rows.inputs["features"][:, :-1] = 0
    data = write_dataset(source, Folder.at(tmp_path / "data")).folder.uri
    experiment = experiment | {"data": data, "search": {"trials": 16, "seeds": 1}}
    entry = tuned(experiment, run := tmp_path / "run")
    assert entry["saturation"] == {"score": 1.0, "tied": 4, "trials": 4}
    assert (entry["fall_on_test"]["validation"], entry["fall_on_test"]["test"]) == (1, 0)
    trials = pd.read_parquet(run / "trials.parquet").query("best").set_index("trial")
    assert entry["trial"] == trials["tie_loss"].idxmin()
    assert json.loads((run / "results.json").read_text())["methods"]["ermrs_yz"]["trials"] == 4
    assert ray_ood.status(run, quiet=True)["state"] == "finished"
    printed = capsys.readouterr()
    said = " ".join((printed.err + printed.out).split())
    assert "stops after 4 of 16 trials" in said and "time ran out" not in said
    for text in (said, (run / "report.html").read_text()):
        assert text.index("is not like the test split") < text.index("Take ermrs_yz")
        assert "4 of its 4 trials tie at 100.0%" in text
    assert tuned(experiment, run, "search.stop_on_ties=false", "search.trials=5")["trials"] == 5


@pytest.mark.slow
def test_where_every_finalist_fails_the_best_trial_wins_each_time(experiment, tmp_path):
    (file := tmp_path / "shaky.py").write_text(
        "import torch\nfrom ray_ood.methods.erm import ERM\n"
        "class Shaky(ERM):\n"
        "    def loss(self, step):\n"
        "        return super().loss(step) * (1 if torch.initial_seed() < 99 else torch.nan)\n"
    )
    shaky = experiment | {"methods": {"ermrs_yz": {"method": f"{file}:Shaky"}}}
    entry = tuned(shaky, tmp_path / "run")
    assert [row["mean"] for row in entry["finalists"]["trials"]] == [None] * 3
    assert tuned(shaky, tmp_path / "run") == entry
