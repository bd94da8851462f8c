"""The bound on node-hours, against values worked by hand."""

import pytest

import ray_ood
from ray_ood.runs.experiment import Experiment
from ray_ood.search.estimate import Cost
from ray_ood.search.node_hours import most_node_hours, most_seconds
from ray_ood.search.resources import Layout, Nodes
from ray_ood.training import timing
from tests.support import ROOT

HOUR = 3600
CLOUD = [Nodes(8, 0, group="head"), Nodes(48, 4, count=2, group="gpu", on_demand=True)]


@pytest.mark.parametrize(
    ("concurrency", "hours", "expected"),
    # 20 trainings of an hour. The longest chain is 4 rounds of trials, and 3 phases after them.
    [(1, None, 20), (4, None, 20 / 4 + 7 * 3 / 4), (1, 2, 2 + 5), (1, 100, 20)],
)
def test_the_longest_that_the_jobs_take(concurrency, hours, expected):
    search = {"trials": 16, "hours": hours}
    experiment = Experiment.load({"data": "toy", "methods": ["erm"], "search": search})
    costs = {"erm": Cost(16, 100, 0, 3, 0, most_trainings=20, longest_seconds=HOUR)}
    assert most_seconds(experiment, costs, concurrency) == pytest.approx(expected * HOUR)


def test_gpu_nodes_are_counted_only_while_they_are_needed():
    fine_tuning = most_node_hours(Layout(2, 8, 1, 4), CLOUD, 10 * HOUR, 0, 0)
    assert fine_tuning == {"head": 10.25, "gpu": 2 * 10.25}
    heads = most_node_hours(Layout(0, 1, 0, 8), CLOUD, 10 * HOUR, HOUR, 2 * HOUR)
    assert heads == {"head": 13.25, "gpu": 1.25}
    assert most_node_hours(Layout(2, 8, 1, 4), CLOUD, 0, 0, 0) == {}


def test_a_dry_run_plans_for_a_cluster_that_is_not_up_yet(features, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(timing, "_TIMED_SECONDS", -1)
    monkeypatch.setenv("RAY_OOD_CLUSTER_FILE", str(ROOT / "clusters/gpu.yaml"))
    experiment = {"data": features.folder.uri, "methods": ["erm"], "resources": {"gpus": 1}}
    experiment |= {"training": {"steps": {"choice": [2, 200], "default": 2}}}
    found = ray_ood.tune(experiment, out=tmp_path, dry_run=True)
    assert found["node_hours"] > 3 * 0.25
    assert "of type gpu" in capsys.readouterr().out
    cost = found["studies"]["erm"]
    assert cost["longest_seconds"] == pytest.approx(100 * cost["seed_seconds"] / 3)
    for other in ("none.yaml", "rayjob.yaml", "slurm.sh"):
        monkeypatch.setenv("RAY_OOD_CLUSTER_FILE", str(ROOT / "clusters" / other))
        with pytest.raises(ray_ood.UserError, match="no cluster file"):
            ray_ood.tune(experiment, out=tmp_path, dry_run=True)
