"""Logging to a real MLflow server on loopback."""

import os
import socket
import subprocess
import sys

import pytest
import requests

import ray_ood
from ray_ood import UserError
from tests.support import tune_here

pytestmark = pytest.mark.slow

CELL = "rcsv[gamma=0.5]"


@pytest.fixture
def experiment(features):
    return {
        "data": features.folder.uri,
        "methods": {"rcsv": {"gamma": {"grid": [0.5]}}},
        "training": {"steps": 4, "batch_size": 32, "evaluations": 2},
        "search": {"trials": 2, "seeds": 0, "finalists": 1},
    }


@pytest.fixture
def port():
    """A port of our own, which refuses connections until it listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


def address(port):
    return f"http://127.0.0.1:{port.getsockname()[1]}"


@pytest.fixture
def server(port, tmp_path, monkeypatch):
    """What `mlflow server` runs, without its launcher and its workers for background jobs."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    settings = {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{tmp_path}/mlflow.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(tmp_path / "artifacts"),
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
    }
    port.listen()
    line = [sys.executable, "-m", "uvicorn", "mlflow.server.fastapi_app:app", "--fd"]
    with subprocess.Popen(
        [*line, str(port.fileno())], env=os.environ | settings, pass_fds=[port.fileno()]
    ) as process:
        try:
            first = f"{address(port)}/api/2.0/mlflow/experiments/get?experiment_id=0"
            requests.get(first, timeout=240).raise_for_status()
            # A busy machine may keep it waiting for longer than a user's server would.
            monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "50")
            yield address(port)
        finally:
            process.kill()


def test_studies_trials_winners_and_the_page_are_logged_once(experiment, server, tmp_path):
    from mlflow import MlflowClient

    client, out = MlflowClient(server), tmp_path / "birds"

    def logged(overrides=(), **options):
        overrides = {"tracking.mlflow": server, **dict(overrides)}
        entry = tune_here(experiment, out, overrides=overrides, **options)["methods"][CELL]
        runs = client.search_runs([client.get_experiment_by_name("birds").experiment_id])
        assert {run.info.status for run in runs} == {"FINISHED"}
        return entry, {run.info.run_name: run for run in runs}, len(runs)

    tune_here(experiment, out, trials=1)  # Logging catches up with what went before it.
    _, before, count = logged()
    assert count == 3
    entry, runs, count = logged({"optimizer.lr": {"loguniform": [0.02, 0.1]}}, trials=3)
    study, last = runs[CELL], runs[f"{CELL} trial 2"]
    assert (count, study.info.run_id) == (4, before[CELL].info.run_id)
    assert study.data.metrics["test_worst_group"] == entry["test"]["worst_group"]
    assert (study.data.tags["winner.trial"], study.data.tags["recommended"]) == ("2", "true")
    assert last.data.tags["mlflow.parentRunId"] == study.info.run_id
    assert float(last.data.params["optimizer.lr"]) == entry["config"]["optimizer"]["lr"]
    assert last.data.metrics["score"] == entry["saved"]["validation"]["worst_group"]
    first = runs[f"{CELL} trial 0"]
    assert first.data.tags["ray_ood.state"].endswith("outside the ranges")
    curve = client.get_metric_history(first.info.run_id, "validation_score")
    assert sorted(point.step for point in curve) == [2, 4]
    (tmp_path / "fetched").mkdir()
    client.download_artifacts(study.info.run_id, "", tmp_path / "fetched")
    for there, here in [("report.html", "report.html"), ("winner/model.json", None)]:
        here = here or f"{entry['folder']}/model.json"
        assert (tmp_path / "fetched" / there).read_bytes() == (out / here).read_bytes()
    assert ray_ood.load(tmp_path / "fetched/winner").classes == ["class 0", "class 1"]
    assert server not in (out / "experiment.yaml").read_text()
    assert logged(trials=1, restart=["rcsv"])[2] == 6


@pytest.mark.parametrize("state", ["refusing", "silent"])
def test_an_unreachable_server_costs_one_warning(
    state, experiment, port, tmp_path, monkeypatch, capsys
):
    if state == "silent":
        port.listen()
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    results = tune_here(experiment, tmp_path, overrides={"tracking.mlflow": address(port)})
    assert results["methods"][CELL]["test"]
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "MLflow" in line]
    assert ("refused" if state == "refusing" else "timed out") in warning
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ


def test_an_address_with_a_password_is_refused_without_repeating_it(experiment, port, tmp_path):
    secret = address(port).replace("//", "//ann:hunter2@")
    with pytest.raises(UserError, match="MLFLOW_TRACKING_PASSWORD") as refusal:
        tune_here(experiment, tmp_path / "run", overrides={"tracking.mlflow": secret})
    assert "hunter2" not in str(refusal.value)
    assert not (tmp_path / "run").exists()
