"""What every executor must do. A test with `on_ray` runs once in this process and once on Ray.

Each search on Ray starts a process that imports torch, so most tests share one search.
"""

import contextlib
import functools
import io
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import ray_ood
from ray_ood import UserError
from ray_ood.data.dataset import Dataset
from ray_ood.io.storage import Folder
from ray_ood.models.embedding import Embedding
from ray_ood.runs.records import read_records
from ray_ood.search.scheduler import Scheduler
from tests.support import (
    EMBEDDING_TOLERANCE,
    ROOT,
    make_bert,
    make_images,
    make_text,
    make_vit,
    optuna_trials,
    weights,
    without_ray,
)

pytestmark = pytest.mark.slow

MLP = {"model": {"name": "mlp", "width": 8}}
TWO_RATES = {"optimizer": {"lr": {"choice": [0.01, 0.1]}}}
OWN = f"{ROOT}/examples/own_method.py:SpectralDecoupling"
STUDIES = {
    "erm": {},
    "rcsv": {},
    "unpacked": {"method": OWN, "strength": 0.01, **MLP, **TWO_RATES},
    "refit": {"method": "dfr", "start": "unpacked", "heads": 1, "c": 1, **MLP, **TWO_RATES},
    "inferred": {"method": "ermrs_yz", "groups": "weak_view", **TWO_RATES},
    "diverging": {
        "method": "erm",
        "optimizer": {"name": "sgd", "lr": {"choice": [1e30, 0.1]}, "weight_decay": 1},
    },
    "huge": {"method": "erm", "model": {"name": "mlp", "width": 10**15}, "optimizer": {"lr": 1}},
}


@dataclass(frozen=True)
class Search:
    folder: Path
    results: dict
    stdout: str
    stderr: str


@pytest.fixture(scope="module")
def tune(features):
    """Gives `ray_ood.tune` for `STUDIES`, one job at a time, on Ray or in this process."""

    def tune(on_ray, out, methods=None, overrides=None):
        experiment = {
            "data": features.folder.uri,
            "methods": STUDIES,
            "optimizer": {"lr": {"loguniform": [0.01, 0.3]}},
            "training": {"steps": 18, "batch_size": 32, "evaluations": 9},
            "search": {"trials": 12, "seeds": 2},
            "resources": {"ray": on_ray, "max_concurrent": 1},
        }
        return ray_ood.tune(experiment, out=out, methods=methods, overrides=overrides)

    return tune


@pytest.fixture(scope="module")
def search(tune, tmp_path_factory):
    """Gives each executor's one search of all the studies."""

    @functools.cache
    def search(on_ray):
        folder, stdout, stderr = tmp_path_factory.mktemp("search"), io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            results = tune(on_ray, folder)
        return Search(folder, results, stdout.getvalue(), stderr.getvalue())

    return search


def test_a_search_leaves_results_that_its_logits_bear_out(on_ray, search):
    folder, results = search(on_ray).folder, search(on_ray).results
    assert results == json.loads((folder / "results.json").read_text())
    assert "32 trials in 7 studies" in search(on_ray).stderr
    entry = results["methods"]["rcsv"]
    assert (results["format"], entry["trials"], entry["selection"]) == (2, 12, "worst_group")
    assert entry["labels_used"]["train"] == ["label", "attribute"]
    assert results["methods"]["erm"]["labels_used"]["train"] == ["label"]

    logits = pd.read_parquet(folder / "rows/rcsv/logits.parquet").query("split == 'test'")
    logits["right"] = np.stack(logits["logits"]).argmax(1) == logits["label"]
    worst = logits.groupby(["seed", "label", "attribute"])["right"].mean().groupby("seed").min()
    assert [seed["seed"] for seed in entry["seeds"]] == [1, 2]
    own = entry["config"]["training"]["seed"]
    assert entry["saved"]["test"]["worst_group"] == pytest.approx(worst[own])
    assert entry["test"]["worst_group"] == pytest.approx((worst[1] + worst[2]) / 2)

    told = optuna_trials(folder, "rcsv")
    scores = pd.read_parquet(folder / "trials.parquet").query("study == 'rcsv'").groupby("trial")
    assert [trial.value for trial in told] == scores["score"].max().tolist()
    finalists = {row["trial"]: row for row in entry["finalists"]["trials"]}
    assert max(t.value for t in told) == max(row["search"] for row in finalists.values())
    assert finalists[entry["trial"]]["scores"][0] == entry["saved"]["validation"]["worst_group"]
    assert sum(trial.state.name == "PRUNED" for trial in told) == entry["pruned"] > 0
    assert len({json.dumps(trial.params) for trial in told}) == 12
    saved = {str(path.parent.relative_to(folder)) for path in folder.rglob("*.safetensors")}
    winners = {f"winners/{study}" for study in STUDIES if study != "huge"}
    assert saved == winners | {"starts/refit", "rows/refit"}


@pytest.mark.parametrize(("study", "jobs"), [("rcsv", [3, 3, 3, 3]), ("unpacked", [1, 1])])
def test_trials_share_a_job_if_their_method_packs_and_the_winner_gets_fresh_seeds(
    study, jobs, on_ray, search
):
    files = sorted(search(on_ray).folder.glob(f"jobs/{study}/[0-9]*/records.json"))
    assert [len(read_records(Folder.at(file.parent))) for file in files] == jobs
    first, second = search(on_ray).results["methods"][study]["seeds"]
    assert (first["seed"], second["seed"]) == (1, 2) and first["test"] != second["test"]


def test_failed_trials_are_shown_never_win_and_stop_nothing(on_ray, tune, search, tmp_path):
    methods, printed = search(on_ray).results["methods"], search(on_ray).stdout
    assert methods["diverging"]["config"]["optimizer"]["lr"] == 0.1
    assert methods["huge"]["test"] is None
    states = [trial.state.name for trial in optuna_trials(search(on_ray).folder, "diverging")]
    assert states == ["FAIL", "COMPLETE"]
    assert re.search(r"diverging: 1 of 2 trials failed \(0\): the \w+ loss reached NaN", printed)
    assert "huge: 1 of 1 trials failed (0): RuntimeError" in printed
    with pytest.raises(UserError, match="Every trial failed"):
        tune(False, shutil.copytree(search(on_ray).folder, tmp_path / "run"), ["huge"])


def test_a_study_with_a_start_begins_from_the_other_studys_winner(on_ray, search):
    start, own = (weights(search(on_ray).folder / "winners" / s) for s in ("unpacked", "refit"))
    changed = {key for key in own if not torch.equal(own[key], start[key])}
    assert changed == {"head.weights.1", "head.biases.1"}


def test_a_study_trains_on_inferred_groups(on_ray, search):
    results = search(on_ray).results
    assert list(results["inferred"]) == ["weak_view"]
    entry = results["methods"]["inferred"]
    assert (entry["failed"], entry["labels_used"]["train"]) == ([], ["label"])


def assert_same_run(folder, expected):
    """The trials and the saved models are the same, bit for bit."""
    tables = [pd.read_parquet(run / "trials.parquet") for run in (folder, expected)]
    pd.testing.assert_frame_equal(*(t.drop(columns="seconds") for t in tables), check_exact=True)
    models = [
        {file.parent.name: file.read_bytes() for file in run.glob("winners/*/model.safetensors")}
        for run in (folder, expected)
    ]
    assert models[0] and models[0] == models[1]


def test_at_equal_concurrency_both_executors_give_the_same_run(ray_cluster, search):
    assert search(True).results == search(False).results
    assert_same_run(search(True).folder, search(False).folder)


def test_an_interrupted_search_ends_as_an_uninterrupted_one(on_ray, tune, tmp_path, monkeypatch):
    studies, parts = ["erm", "rcsv"], tmp_path / "parts"
    whole = tune(False, tmp_path / "whole", studies)
    next_job, titles, interruptions = Scheduler.next_job, [], 1 if on_ray else 5

    def every_third_is_interrupted(scheduler):
        if job := next_job(scheduler):
            titles.append(job.title)
            if len(titles) % 3 == 0 and len(titles) <= 3 * interruptions:
                raise KeyboardInterrupt
        return job

    monkeypatch.setattr(Scheduler, "next_job", every_third_is_interrupted)
    for _ in range(interruptions):
        with pytest.raises(KeyboardInterrupt):
            tune(on_ray, parts, studies)
    assert tune(on_ray, parts, studies) == whole
    assert len(titles) == len(set(titles)) + interruptions
    assert_same_run(parts, tmp_path / "whole")


def test_out_of_time_there_is_a_winner_and_the_search_can_go_on(on_ray, tune, tmp_path, capsys):
    whole = tune(False, tmp_path / "whole", ["rcsv"])
    short = tune(on_ray, tmp_path / "run", ["rcsv"], ["search.hours=1e-9"])["methods"]["rcsv"]
    assert short["test"] and short["trials"] == 3  # The first job, a pack, may run over.
    assert "The time ran out after 3 of 12 trials" in capsys.readouterr().out
    assert ray_ood.status(tmp_path / "run")["state"] == "stopped"
    # A run that either executor began goes on in this process.
    assert tune(False, tmp_path / "run", ["rcsv"]) == whole


@pytest.mark.parametrize("kind", ["images", "text"])
def test_embedding_gives_each_row_the_backbones_features(kind, on_ray, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_OOD_CACHE", str(tmp_path / "cache"))
    if kind == "images":
        dataset, backbone = make_images(tmp_path), make_vit(tmp_path / "vit")
    else:
        dataset, backbone = make_text(tmp_path / "text", pairs=True), make_bert(tmp_path / "bert")
    with contextlib.nullcontext() if on_ray else without_ray():
        out = ray_ood.embed(dataset.folder.uri, backbone=backbone, out=tmp_path / "out")
    embedded, frozen = Dataset.open(Folder.at(out)), Embedding(dataset, backbone).frozen(False)
    for split in dataset.manifest.splits:
        rows, kept = np.arange(dataset.rows(split)), ["row_id", "name", "label", "attribute"]
        views = frozen(dataset.inputs(split, rows))
        assert list(views) == list(embedded.manifest.inputs.views)
        for view, expected in views.items():
            actual = embedded.viewed(view).inputs(split, rows)
            np.testing.assert_allclose(actual, expected, atol=EMBEDDING_TOLERANCE)
        assert embedded.columns(split, kept) == dataset.columns(split, kept)


def test_workers_are_refused_without_ray(tune, tmp_path):
    with pytest.raises(UserError, match="workers run on Ray Train"):
        tune(False, tmp_path / "run", overrides=["resources.workers=2"])
    assert not (tmp_path / "run").exists()


WITHOUT_RAY = """
import contextlib, io, sys
import ray_ood
from ray_ood.backend.executor import choose_executor
from ray_ood.io.storage import Folder
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.lease import Lease
from ray_ood.search.steps import Request, prepare, search, summarize

experiment = Experiment.load("experiment.yaml")
executor = choose_executor(experiment.resources)
prepared = prepare(Request(experiment, Folder.at("steps")), executor)
with Lease(prepared.run.folder) as lease:
    results = summarize(search(prepared, executor, lease)).results
assert results["methods"]["rcsv"]["test"] and results["inferred"]

with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
    assert ray_ood.tune("experiment.yaml", out="tuned")["methods"] == results["methods"]
assert "ray" not in sys.modules
"""


def test_without_ray_none_is_imported_and_with_no_listener_nothing_is_printed(tmp_path):
    experiment = {
        "data": make_text(tmp_path / "text").folder.uri,
        "embed": {"backbone": make_bert(tmp_path / "bert")},
        "methods": {"rcsv": {"groups": "weak_view"}},
        "training": {"steps": 2, "evaluations": 1},
        "search": {"trials": 2, "seeds": 1},
        "resources": {"ray": False},
    }
    (tmp_path / "experiment.yaml").write_text(json.dumps(experiment))
    own = {"PYTHONPATH": str(ROOT), "RAY_OOD_CACHE": str(tmp_path / "cache")}
    line = [sys.executable, "-c", WITHOUT_RAY]
    done = subprocess.run(line, cwd=tmp_path, env=os.environ | own, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert list((tmp_path / "cache").rglob("*.parquet"))
