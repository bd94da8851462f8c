"""`status` of a command that died, and what `--dry-run` counts."""

import json

import pytest

import ray_ood
from ray_ood.io.storage import Folder
from ray_ood.methods import dfr
from ray_ood.methods import xrm as twins
from ray_ood.runs import lease
from ray_ood.search import scheduler as sweep
from ray_ood.search.jobs import TrainJob
from ray_ood.training import timing
from tests.support import tune_here


class Killed(BaseException):
    pass


@pytest.fixture
def experiment(features):
    return {
        "data": features.folder.uri,
        "methods": {"erm": {}},
        "training": {"steps": 2, "evaluations": 1},
        "search": {"trials": 10, "seeds": 2, "pack": False},
    }


def test_status_counts_the_trials_that_ended_before_a_kill(experiment, tmp_path, monkeypatch):
    run = TrainJob.run

    def killed_in_the_fourth(job, context):
        if job.numbers == [3]:
            raise Killed
        run(job, context)

    monkeypatch.setattr(TrainJob, "run", killed_in_the_fourth)
    monkeypatch.setattr(sweep, "_STATUS_SECONDS", 3600)
    with pytest.raises(Killed):
        tune_here(experiment, tmp_path)
    assert json.loads((tmp_path / "status.json").read_text())["studies"][0]["ended"] == 0
    status = ray_ood.status(tmp_path)
    assert (status["state"], status["jobs"]) == ("stopped", {})
    assert status["studies"][0]["ended"] == 3 and status["studies"][0]["best"] is not None


@pytest.mark.parametrize("seen", [{"space": "another container"}, {"renewed": 0.0}])
def test_a_dead_command_is_not_running(seen, tmp_path, capsys):
    """Its process id means nothing in another container, or has gone to a younger process."""
    folder = Folder.at(tmp_path)
    for name in ("run.json", "results.json"):
        folder.write_json(name, 1, {})
    with lease.Lease(folder) as held, held.renewing:
        left = folder.read_json(held.permit.file, 1) | seen
        if "space" in seen:
            folder.write_json(held.permit.file, 1, left)
        assert ray_ood.status(tmp_path)["state"] == "running"
        # As when its process dies.
        held.released.set()
        held.unlock.close()
        folder.write_json(held.permit.file, 1, left)
        assert ray_ood.status(tmp_path)["state"] == "stopped"
    assert "its command died" in capsys.readouterr().out


def test_a_damaged_lease_keeps_no_command_out(tmp_path):
    folder = Folder.at(tmp_path)
    folder.write(f"{lease.LEASES}/old.json", b"")
    with lease.Lease(folder) as held:
        assert folder.files() == [held.permit.file]


@pytest.mark.slow
def test_a_dry_run_counts_fits_inference_and_seeds(experiment, tmp_path, monkeypatch, capsys):
    """On a clock that only fits advance: by 1 s for each of DFR's heads and each twins' step."""
    clock, fit, train = [0.0], dfr.DFR._fit, twins._train

    def timed_fit(method, *arguments):
        clock[0] += method.config.heads
        return fit(method, *arguments)

    def timed_twins(vectors, label, classes, settings, draws):
        clock[0] += settings.twin_steps
        return train(vectors, label, classes, settings, draws)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(timing, "_TIMED_SECONDS", -1)
    monkeypatch.setattr(dfr.DFR, "_fit", timed_fit)
    monkeypatch.setattr(twins, "_train", timed_twins)
    monkeypatch.setattr(twins, "_trained", {})
    experiment["methods"] = {"dfr": {"heads": 20}, "xrm": {}, "group_dro": {"groups": "xrm"}}
    experiment["inference"] = {"xrm": {"twin_steps": 500, "pairs": 1}}
    found = ray_ood.tune(experiment, out=tmp_path, dry_run=True)
    costs = {name: (c["seconds"], c["seed_seconds"]) for name, c in found["studies"].items()}
    # A trial of DFR fits both halves and the whole. XRM's trials share one seed's twins.
    assert costs == {"dfr": (12 * 60, 2 * 60), "xrm": (3 * 3000, 2 * 3000), "group_dro": (0, 0)}
    assert found["inference_seconds"] == 500
    printed = capsys.readouterr().out
    assert "inferring groups by xrm" in printed and "dfr, fresh seeds" in printed


@pytest.mark.slow
def test_a_dry_run_of_a_finished_search_has_nothing_left(experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_TIMED_SECONDS", -1)
    experiment["search"]["trials"] = 1
    tune_here(experiment, tmp_path)
    assert ray_ood.tune(experiment, out=tmp_path, dry_run=True)["seconds"] == 0
