"""Stopping a run, taking it up again, and keeping two commands apart."""

import json
import random
import resource
import subprocess
import time

import pandas as pd
import pytest
import torch

import ray_ood
from ray_ood import UserError
from ray_ood.io.storage import Folder
from ray_ood.runs import lease
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.run import Run
from ray_ood.search.jobs import TrainJob
from ray_ood.search.preflight import open_data
from ray_ood.search.study_runner import StudyRunner
from ray_ood.training.context import Progress
from tests.support import make_bert, make_features, make_text, tune_here


@pytest.fixture
def experiment(features):
    return {
        "data": features.folder.uri,
        "methods": {"erm": {}, "rcsv": {}},
        "training": {"steps": 6, "batch_size": 32, "evaluations": 3},
        "search": {"trials": 4, "seeds": 1},
    }


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_kill_between_any_two_writes_loses_and_repeats_nothing(experiment, tmp_path, monkeypatch):
    experiment["resources"] = {"checkpoint_seconds": 0}
    whole, draws, left = tune_here(experiment, tmp_path / "whole"), random.Random(0), 0
    recorded = []

    def mortal(operation):
        def counted(folder, name="", *content):
            nonlocal left
            if lease.LEASES not in f"{folder.uri}/{name}" and (content or folder.has(name)):
                if (left := left - 1) < 0:
                    raise Killed
                recorded.extend([folder.uri] * (name == "records.json" and bool(content)))
            operation(folder, name, *content)

        return counted

    monkeypatch.setattr(Folder, "write", mortal(Folder.write))
    monkeypatch.setattr(Folder, "delete", mortal(Folder.delete))
    for kills in range(300):  # noqa: B007
        left = draws.randrange(4, 16)
        try:
            assert tune_here(experiment, tmp_path / "parts") == whole
            break
        except Killed:
            continue
    assert 10 < kills < 299
    assert len(recorded) == len(set(recorded))
    assert files(tmp_path / "parts") == files(tmp_path / "whole")
    trials = [pd.read_parquet(tmp_path / run / "trials.parquet") for run in ("parts", "whole")]
    assert trials[0].drop(columns="seconds").equals(trials[1].drop(columns="seconds"))


@pytest.mark.slow
def test_restart_begins_one_study_anew(experiment, tmp_path):
    first = tune_here(experiment, tmp_path)["methods"]
    experiment["methods"]["rcsv"] = {"gamma": 0.5}
    with pytest.raises(UserError, match=r"gamma was .* is now 0\.5.* --restart rcsv"):
        tune_here(experiment, tmp_path)
    kept = (tmp_path / "jobs/erm/00000/records.json").read_text()
    second = tune_here(experiment, tmp_path, restart=["rcsv"])["methods"]
    assert (second["erm"], second["rcsv"]["trials"]) == (first["erm"], 4)
    assert second["rcsv"]["config"]["gamma"] == 0.5
    assert (tmp_path / "jobs/erm/00000/records.json").read_text() == kept
    with pytest.raises(UserError, match="Did you mean 'rcsv'"):
        ray_ood.tune(experiment, out=tmp_path, restart=["rscv"])


@pytest.mark.parametrize(
    ("options", "named"),
    [({"seed": 1}, "hash of train inputs was"), ({"classes": 3}, "list of classes was")],
)
def test_other_data_is_refused_with_the_difference(options, named, experiment, tmp_path):
    tune_here(experiment, tmp_path / "run", ["erm"], ["search.trials=1"])
    before, other = files(tmp_path / "run"), make_features(tmp_path / "other", **options)
    with pytest.raises(UserError, match=named):
        tune_here(experiment | {"data": other.folder.uri}, tmp_path / "run")
    assert files(tmp_path / "run") == before


@pytest.mark.slow
def test_a_trial_under_way_leaves_off_at_the_deadline(experiment, tmp_path, monkeypatch):
    whole, run, now = tune_here(experiment, tmp_path / "whole", ["erm"]), TrainJob.run, time.time

    def an_hour_passes(job, context):
        if job.numbers == [2]:
            monkeypatch.setattr(time, "time", lambda: now() + 3600)
        run(job, context)

    monkeypatch.setattr(TrainJob, "run", an_hour_passes)
    short = tune_here(experiment, tmp_path / "run", ["erm"], ["search.hours=0.5"])
    assert short["methods"]["erm"]["trials"] == 2
    assert (tmp_path / "run/jobs/erm/00002/checkpoint.safetensors").exists()
    assert tune_here(experiment, tmp_path / "run", ["erm"]) == whole


@pytest.mark.slow
def test_a_full_disk_stops_the_sweep_and_fails_no_trial(experiment, tmp_path):
    experiment["model"] = {"name": "mlp", "width": 20_000}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .*: File too large.* continues it"):
            tune_here(experiment, tmp_path, ["erm"], ["search.trials=1"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ray_ood.status(tmp_path)["state"] == "stopped"
    assert not [name for name in files(tmp_path) if "failure" in name or "/." in name]
    assert tune_here(experiment, tmp_path, ["erm"], ["search.trials=1"])["methods"]["erm"]["test"]


@pytest.mark.slow
def test_a_dry_run_checks_and_estimates_and_writes_nothing(experiment, tmp_path, capsys):
    def seconds(steps):
        overrides = [f"training.steps={steps}"]
        found = ray_ood.tune(
            experiment, out=tmp_path / "new", methods=["erm"], overrides=overrides, dry_run=True
        )
        assert (found["studies"]["erm"]["trials"], found["studies"]["erm"]["steps"]) == (4, steps)
        return found["seconds"]

    assert seconds(10**8) > seconds(6) > 0
    assert "All checks passed" in capsys.readouterr().out
    assert not (tmp_path / "new").exists()
    tune_here(experiment, tmp_path / "old", ["erm"], ["search.trials=1"])
    with pytest.raises(UserError, match="steps was 6"):
        ray_ood.tune(experiment, out=tmp_path / "old", overrides=["training.steps=7"], dry_run=True)


def test_status_follows_a_run(experiment, tmp_path, monkeypatch, capsys):
    run, seen = TrainJob.run, []

    def watched(job, context):
        seen.append(ray_ood.status(tmp_path))
        run(job, context)

    with pytest.raises(UserError, match="holds no run"):
        ray_ood.status(tmp_path)
    monkeypatch.setattr(TrainJob, "run", watched)
    best = tune_here(experiment, tmp_path, ["rcsv"])["methods"]["rcsv"]["saved"]["validation"]
    assert {status["state"] for status in seen} == {"running"}
    capsys.readouterr()
    status = ray_ood.status(tmp_path)
    assert (status["state"], status["studies"][0]["best"]) == ("finished", best["worst_group"])
    assert "4 of 4 trials" in capsys.readouterr().out


def test_a_second_command_is_refused(experiment, tmp_path, quick_beats):
    with lease.Lease(Folder.at(tmp_path)) as first:
        with pytest.raises(UserError, match="Another command is running"):
            tune_here(experiment, tmp_path)
        first.check()
        assert files(tmp_path) == [first.permit.file]


def test_a_dead_command_holds_no_lease(tmp_path, capsys):
    with lease.Lease(Folder.at(tmp_path)) as first:
        written = json.loads((tmp_path / first.permit.file).read_text())
    (gone := subprocess.Popen(["true"])).wait()
    Folder.at(tmp_path).write_json(first.permit.file, 1, written | {"pid": gone.pid})
    assert lease.holder(Folder.at(tmp_path)) is None
    with lease.Lease(Folder.at(tmp_path)) as second:
        assert files(tmp_path) == [second.permit.file]
    assert "Checking" not in capsys.readouterr().err


def test_a_stalled_command_and_its_workers_write_no_more(tmp_path, quick_beats):
    with lease.Lease(Folder.at(tmp_path)) as first:
        first.renewing.acquire()
        with lease.Lease(Folder.at(tmp_path)) as second:
            first.renewing.release()
            with pytest.raises(UserError, match="Another command took over"):
                first.check()
            with pytest.raises(UserError, match="no longer holds"):
                first.permit.check()
            second.permit.check()


@pytest.mark.parametrize(
    "uri", ["s3://key:hunter2@bucket/run", "s3://bucket/run?secret_key=hunter2"]
)
def test_an_address_with_a_credential_is_refused_without_repeating_it(uri, experiment):
    for call in (
        lambda: ray_ood.tune(experiment, out=uri),
        lambda: ray_ood.tune(experiment | {"data": uri}),
        lambda: ray_ood.status(uri),
    ):
        with pytest.raises(UserError, match="cannot hold credentials") as refusal:
            call()
        assert "hunter2" not in str(refusal.value)


def test_a_lost_job_is_run_again_for_as_long_as_it_gets_further(experiment, tmp_path, monkeypatch):
    run, progress = TrainJob.run, {"erm": [0.1, 0.2, 0.3, 0.3], "rcsv": [0.1, 0.1, 0.1, 0.1]}

    def losing(job, context):
        if not progress[job.study]:
            return run(job, context)
        context.report(Progress(progress[job.study].pop(0)))
        (tmp_path / "jobs" / job.study / f".checkpoint.safetensors.{'0' * 32}").touch()
        raise torch.distributed.DistNetworkError("a peer is gone")

    monkeypatch.setattr(TrainJob, "run", losing)
    methods = tune_here(experiment, tmp_path, overrides=["search.trials=1"])["methods"]
    assert (methods["erm"]["failed"], progress["rcsv"]) == ([], [0.1])
    assert "a peer is gone" in methods["rcsv"]["failed"][0]["cause"]
    assert not list(tmp_path.rglob(".checkpoint*"))


def test_a_checkpoint_is_not_thrown_away_for_a_changed_range(experiment, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(TrainJob, "_save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tune_here(experiment, tmp_path, ["erm"], ["resources.checkpoint_seconds=0"])
    with pytest.raises(UserError, match="steps was 6, and is now 7"):
        tune_here(experiment, tmp_path, ["erm"], ["training.steps=7"])


def test_only_one_of_a_studys_first_jobs_may_run_over_its_time(tmp_path):
    overrides = ["model={name: cnn, width: 1}", "search.hours=1"]
    experiment, dataset = open_data(Experiment.load("demo", ["erm"], overrides))
    course = StudyRunner(
        experiment.studies[0], experiment, dataset, Run(Folder.at(tmp_path)), slots=9
    )
    assert [job.stop_at for job in iter(course.next_job, None)] == [None, *[course.deadline] * 3]


@pytest.mark.slow
def test_a_dry_run_times_the_embedding_without_doing_it(tmp_path):
    experiment = {
        "data": make_text(tmp_path / "data").folder.uri,
        "embed": {"backbone": make_bert(tmp_path / "bert")},
        "methods": {"rcsv": {}, "ail": {"vae_steps": 2, "adversary_steps": 2}},
        "training": {"steps": 4},
    }
    found = ray_ood.tune(experiment, out=tmp_path / "run", dry_run=True)
    assert found["embedding_seconds"] > 0
    assert [study["steps"] for study in found["studies"].values()] == [4, 2 + 1 + 2 + 4]
    with pytest.raises(UserError, match="Unknown view"):
        ray_ood.tune(experiment, out=tmp_path / "run", overrides=["model.view=x"], dry_run=True)
