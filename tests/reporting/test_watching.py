"""`trials`, the server of `watch`, and output that stays in proportion."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import psutil
import pytest
import requests
from typer.testing import CliRunner

import ray_ood
from ray_ood import UserError
from ray_ood.api.report import read_report_data
from ray_ood.cli import app
from ray_ood.io.storage import Folder
from ray_ood.reporting.html.server import PageServer
from ray_ood.reporting.terminal import live
from ray_ood.reporting.terminal.tables import status_table
from ray_ood.runs import abridging
from ray_ood.runs.status import Status, StudyRow
from tests.support import HOSTILE, tune_here

SHORT = {"steps": 4, "batch_size": 8, "evaluations": 2}


@pytest.mark.slow
def test_trials_lists_every_trial_with_the_best_first(hostile_run, capsys):
    listed = json.loads(CliRunner().invoke(app, ["trials", str(hostile_run), "--json"]).stdout)
    logged = pd.read_parquet(hostile_run / "trials.parquet").groupby(["study", "trial"])
    assert len(listed) == len(logged)
    scores = [row["score"] for row in listed[:-1]]
    assert scores == sorted(scores, reverse=True)
    for row in listed[:-1]:
        own = logged.get_group((row["study"], row["trial"]))
        assert (row["score"], row["status"]) == (own["score"].max(), own["status"].iloc[0])
        assert row["config"] == json.loads(own["config"].iloc[0])
    assert [listed[-1][key] for key in ("study", "status", "score")] == ["broken", "failed", None]
    assert ray_ood.trials(hostile_run, top=3) == listed[:3]
    out = capsys.readouterr().out
    assert f"The best 3 of {len(listed)} trials" in out and f"{100 * scores[0]:.1f}" in out
    with pytest.raises(UserError, match="1 or more"):
        ray_ood.trials(hostile_run, top=0)
    with pytest.raises(UserError, match="holds no run"):
        ray_ood.trials(hostile_run / "jobs")


@pytest.mark.slow
def test_a_trial_outside_the_present_ranges_is_marked_and_cannot_lead(features, tmp_path, capsys):
    def tune(rates):
        experiment = {
            "data": features.folder.uri,
            "methods": {"erm": {"optimizer": {"lr": {"choice": rates}}}},
            "training": SHORT | {"steps": 40},
            "search": {"seeds": 0, "select": "accuracy", "prune": False, "finalists": 1},
        }
        tune_here(experiment, tmp_path)
        capsys.readouterr()
        return ray_ood.trials(tmp_path)

    best = tune([1e-9, 1e-8, 0.1])[0]
    assert best["params"] == {"optimizer.lr": 0.1}
    *inside, last = tune([1e-9, 1e-8])
    assert last == best | {"eligible": False} and last["score"] > inside[0]["score"]
    assert "complete, outside the ranges" in capsys.readouterr().out
    assert (tmp_path / "report.html").read_text().count(">outside the ranges<") == 1


@pytest.mark.slow
def test_watch_serves_the_page_alone_and_only_on_loopback(hostile_run):
    with ray_ood.watch(hostile_run, port=0, wait=False) as server:
        port = int(server.url.rstrip("/").rpartition(":")[2])
        listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]

        def get(path="", **headers):
            return requests.get(server.url + path, headers=headers, timeout=60)

        page = get()
        assert "The search is finished" in page.text and "The best trials" in page.text
        assert HOSTILE not in page.text and str(hostile_run) not in page.text
        assert get(**{"If-None-Match": page.headers["ETag"]}).status_code == 304
        assert get(Host="localhost:9000").status_code == 200
        for host in ("example.org", f"localhost.example.org:{port}", ""):
            assert get(Host=host).status_code == 403
        for path in ("results.json", "report.html", "%2e%2e/data/dataset.json"):
            assert get(path).status_code == 404
        with pytest.raises(UserError, match="Choose another --port"):
            ray_ood.watch(hostile_run, port=port)
    with pytest.raises(ConnectionError):
        socket.create_connection(("127.0.0.1", port))


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="needs root, on Linux")
def test_another_user_of_the_machine_is_refused_the_page():
    with PageServer(lambda: b"private", [0]) as server:
        port = server.url.rstrip("/").rpartition(":")[2]
        ask = f"exec 3<>/dev/tcp/127.0.0.1/{port}; "
        ask += r"printf 'GET / HTTP/1.0\r\nHost: localhost\r\n\r\n' >&3; cat <&3"
        own, other = (
            subprocess.check_output(["bash", "-c", ask], user=user, cwd="/") for user in (0, 65534)
        )
    assert own.endswith(b"private") and other.startswith(b"HTTP/1.0 403")


def test_a_large_grid_prints_short_lines():
    row = StudyRow("", "searching", 1, 2, 0, 0, None)
    rows = [replace(row, name=f"rcsv[lambda={n},rho=0.01]", best=n / 100) for n in range(100)]
    status = Status("worst_group", rows, {}, 1, None, 0, None)
    line = live._bests(status)
    assert line.startswith("rcsv[lambda=99,rho=0.01] 99.0, ") and line.endswith(", and 98 more")
    assert status_table(status).row_count == 25


@pytest.mark.slow
def test_results_list_the_worst_of_very_many_groups_and_the_report_all(
    features, tmp_path, monkeypatch
):
    monkeypatch.setattr(abridging, "_LONGEST", 3)
    monkeypatch.setattr(abridging, "_KEPT", 2)
    experiment = {"data": features.folder.uri, "methods": ["erm"], "training": SHORT}
    entry = tune_here(experiment, tmp_path, None, ["search.trials=1"])["methods"]["erm"]
    whole = json.loads((tmp_path / "winners/erm/winner.json").read_text())
    for kept, listed in ((entry, whole), (entry["saved"], whole["saved"])):
        worst = sorted(listed["test"]["groups"], key=lambda group: group["accuracy"])[:2]
        assert kept["test"] == listed["test"] | {"groups": worst, "omitted": {"groups": 2}}
    assert len(entry["seeds"][0]["validation"]["groups"]) == 2
    winner = read_report_data(Folder.at(tmp_path)).winners["erm"]
    assert winner.hits.accuracies.mean(0) == pytest.approx([c["accuracy"] for c in winner.cells])
