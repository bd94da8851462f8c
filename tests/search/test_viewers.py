"""TensorBoard and optuna-dashboard open a run as it is."""

import json
import time
from wsgiref.util import setup_testing_defaults

import pandas as pd
import pytest

from ray_ood.backend import cluster
from ray_ood.io.storage import Folder
from ray_ood.runs.run import Run
from ray_ood.runs.trial_log import stored_records
from ray_ood.search import optuna_study
from tests.support import tune_here

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(features, tmp_path_factory):
    experiment = {
        "data": features.folder.uri,
        "methods": {"rcsv": {"sampler": {"choice": ["uniform", "group_balanced"]}}},
        "training": {
            "steps": 6,
            "evaluations": 3,
        },
        "model": {"view": {"choice": [None, features.view]}},
        "search": {"trials": 4, "seeds": 0, "prune": False},
        "resources": {"checkpoint_seconds": 0},
    }
    tune_here(experiment, out := tmp_path_factory.mktemp("viewed"))
    return out


def test_tensorboard_shows_each_trials_curve(run):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    events = EventMultiplexer().AddRunsFromDirectory(str(run)).Reload()
    trials = pd.read_parquet(run / "trials.parquet")
    assert len(events.Runs()) == len(list(run.rglob("events.*"))) == 4
    for number, rows in trials.groupby("trial"):
        points = events.Scalars(f"tensorboard/rcsv/trial-{number:05d}", "validation/worst_group")
        assert [point.step for point in points] == [2, 4, 6]
        assert [point.value for point in points] == pytest.approx(rows["worst_group"].tolist())


def test_optuna_dashboard_shows_the_study(run):
    import optuna
    from optuna_dashboard import wsgi

    app = wsgi(optuna.storages.RDBStorage(f"sqlite:///{run}/study.db"))
    setup_testing_defaults(request := {"PATH_INFO": "/api/studies/1"})
    study = json.loads(b"".join(app(request, lambda *_: None)))
    scores = pd.read_parquet(run / "trials.parquet").groupby("trial")["score"].max()
    assert study["name"] == "rcsv"
    assert [trial["values"] for trial in study["trials"]] == [[score] for score in scores]


def test_optuna_gives_each_trials_time_in_any_time_zone(run, tmp_path):
    import optuna

    stored = Run(Folder.at(run))
    records = stored_records(stored.jobs("rcsv"))
    try:
        with cluster.environment({"TZ": "JST-9"}):
            time.tzset()
            exported = optuna_study.export({"rcsv": (stored.studies()["rcsv"], records)})
            (tmp_path / "study.db").write_bytes(exported)
            study = optuna.load_study(study_name="rcsv", storage=f"sqlite:///{tmp_path}/study.db")
            ended = [trial.datetime_complete.timestamp() for trial in study.trials]
    finally:
        time.tzset()
    assert ended == pytest.approx([record.ended for record in records], abs=0.001)
