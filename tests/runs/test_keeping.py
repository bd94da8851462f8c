"""A run repairs what is damaged, and changes or deletes nothing that the user did not ask for."""

import json
import random
import shutil
import time
from dataclasses import replace

import pandas as pd
import pytest

import ray_ood
from ray_ood import UserError
from ray_ood.data.writer import write_dataset
from ray_ood.io.storage import Folder
from ray_ood.models.saving import load_model
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.run import Run
from ray_ood.runs.trial_log import TrialLog
from ray_ood.search.final_seeds import FinalSeeds
from ray_ood.search.finalists import Chosen
from ray_ood.search.jobs import TrainJob
from ray_ood.search.rules import with_decision
from ray_ood.search.winners import ScoreJob
from tests.support import feature_source, make_features, tune_here

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def experiment(features):
    return {
        "data": features.folder.uri,
        "methods": {"erm": {}},
        "training": {"steps": 6, "batch_size": 32, "evaluations": 2},
        "search": {"trials": 2, "seeds": 1},
    }


@pytest.fixture(scope="module")
def finished(experiment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, tune_here(experiment, folder)


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def damage(path, draws):
    """Flip a bit or cut the file short, anywhere but in white space, which means nothing."""
    content = bytearray(path.read_bytes())
    place = draws.choice([n for n, byte in enumerate(content) if byte not in b" \n"])
    content[place] ^= 1 << draws.randrange(8)
    path.write_bytes(content if draws.random() < 0.7 else content[:place])


def test_the_same_command_repairs_any_file_of_a_run_or_names_it(
    experiment, finished, tmp_path, capsys
):
    (whole, results), draws = finished, random.Random(0)
    # These are only ever written, or read by other programs.
    unread = ("results.json", "status.json", "trials.parquet", "study.db", "report.html")
    for number, name in enumerate(sorted(contents(whole))):
        if name in unread or name.startswith("tensorboard"):
            continue
        run = shutil.copytree(whole, tmp_path / str(number))
        damage(run / name, draws)
        if name == "run.json":
            with pytest.raises(UserError, match=r"run\.json is damaged"):
                tune_here(experiment, run)
            continue
        assert tune_here(experiment, run) == results, name
        if not name.endswith(".yaml"):  # Those are for editing.
            assert f"{name} is damaged" in capsys.readouterr().err
            for part in ("winners", "rows", "paths"):
                assert contents(run / part) == contents(whole / part), name


def test_zeros_at_the_end_of_a_saved_model_are_named(run):
    weights = run / "winners/erm/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-20] + bytes(20))
    with pytest.raises(UserError, match=r"model\.safetensors is damaged.*ray-ood tune"):
        ray_ood.load(run)


@pytest.mark.parametrize("file", ["checkpoint.safetensors", "model/model.safetensors"])
def test_an_interrupted_run_with_a_damaged_file_ends_as_a_whole_one(
    experiment, finished, tmp_path, monkeypatch, file
):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*((TrainJob, "_save") if "check" in file else (ScoreJob, "run")), interrupt)
        tune_here(experiment, tmp_path, overrides=["resources.checkpoint_seconds=0"])
    files = list(tmp_path.glob(f"jobs/**/{file}"))
    assert files
    for path in files:
        damage(path, random.Random(0))
    assert tune_here(experiment, tmp_path) == finished[1]


def test_held_out_logits_groups_and_first_weights_are_made_again(experiment, tmp_path, capsys):
    methods = {
        "erm": {},
        "dfr": {"start": "erm", "groups": "weak_view"},
    }
    experiment = experiment | {"methods": methods, "search": {"trials": 1, "seeds": 0}}
    whole = tune_here(experiment, tmp_path)
    files = [
        "rows/dfr/held-out.safetensors",
        "groups/weak_view/groups.parquet",
        "starts/dfr/model.safetensors",
    ]
    before = [(tmp_path / name).read_bytes() for name in files]
    for name in files:
        damage(tmp_path / name, random.Random(1))
    assert tune_here(experiment, tmp_path) == whole
    assert [(tmp_path / name).read_bytes() for name in files] == before
    assert "winners/dfr will be trained again" in " ".join(capsys.readouterr().err.split())


def test_a_damaged_shard_stops_the_search_and_fails_no_trial(experiment, tmp_path):
    data = make_features(tmp_path / "data", width=400)
    shard = tmp_path / "data/validation/part-00000.parquet"
    shard.write_bytes(shard.read_bytes()[:80_000] + b"?" + shard.read_bytes()[80_001:])
    experiment = experiment | {"data": data.folder.uri}
    with pytest.raises(UserError, match=r"validation/part-00000\.parquet is damaged"):
        tune_here(experiment, tmp_path / "run")
    assert not list(tmp_path.rglob("failure.json"))


def test_adding_a_method_leaves_a_saved_model_and_its_threshold(experiment, run):
    tune_here(experiment, run, overrides=["decision.sensitivity=0.95"])
    before = contents(run / "winners/erm")
    methods = tune_here(experiment, run, ["ermrs_y"], ["search.trials=1"])["methods"]
    assert contents(run / "winners/erm") == before
    for study in ("erm", "ermrs_y"):
        assert methods[study]["saved"]["validation"]["sensitivity"] >= 0.95


def test_a_command_changes_only_the_keys_of_the_decision_that_it_names(
    experiment, features, tmp_path
):
    run = Run(Folder.at(tmp_path))

    def decided(in_file, *overrides):
        loaded = Experiment.load(experiment | {"decision": in_file}, None, overrides)
        loaded = with_decision(loaded, run)
        run.open(loaded, features.manifest)
        return loaded.decision.model_dump(exclude_defaults=True)

    assert decided({"sensitivity": 0.9}, "decision.sensitivity=0.95") == {"sensitivity": 0.95}
    assert decided({"sensitivity": 0.9}) == decided({}) == {"sensitivity": 0.95}
    assert decided({"sensitivity": 0.8}) == {"sensitivity": 0.8}
    assert decided({}, "decision.calibrate=false") == {"sensitivity": 0.8, "calibrate": False}
    assert decided({}, "decision.threshold=0.3") == {"threshold": 0.3, "calibrate": False}
    assert decided({}, "decision.threshold=null") == {"calibrate": False}
    assert decided({}, "decision=null") == decided({}) == {}


def test_a_users_files_outlive_a_longer_search_and_a_restart(experiment, run):
    places = [
        *("scratch/notes.txt", "scratch/stages/notes.txt", "jobs/erm/notes.txt"),
        *("jobs/erm/backup/asked.json", "jobs/erm/00000/model/notes.txt"),
        *(f"jobs/erm/winner-0000{number}/notes.txt" for number in range(2)),
        *("winners/erm/README.md", "winners/erm/backup/model.json", "rows/erm/mine.parquet"),
        "winners/erm/logits.parquet",
        *("winners/rcsv/README.md", "tensorboard/erm/trial-00000/notes.txt", "experiment.yaml"),
    ]
    for place in places:
        (run / place).parent.mkdir(parents=True, exist_ok=True)
        (run / place).write_text("mine: true")
    with (run / "winners/erm/experiment.yaml").open("a") as file:
        file.write("# mine\n")
    tune_here(experiment, run, ["erm", "rcsv"], ["search.seeds=2"])
    tune_here(experiment, run, overrides=["training.steps=4"], restart=["erm"])
    assert [place for place in places if contents(run).get(place) != b"mine: true"] == []
    (edited,) = run.glob("winners/erm/experiment-edited-*.yaml")
    assert edited.read_text().endswith("# mine\n")
    assert "steps: 4" in (run / "winners/erm/experiment.yaml").read_text()


def test_rows_that_lie_beside_a_model_move_out_when_it_is_scored_again(experiment, finished, run):
    (run / "rows/erm/logits.parquet").rename(run / "winners/erm/logits.parquet")
    shutil.rmtree(run / "paths")
    weights = (run / "winners/erm/model.safetensors").read_bytes()
    assert tune_here(experiment, run) == finished[1]
    tune_here(experiment, run, overrides=["search.seeds=2"])
    assert list(run.rglob("logits.parquet")) == [run / "rows/erm/logits.parquet"]
    assert (run / "winners/erm/model.safetensors").read_bytes() == weights


def test_a_users_own_run_json_is_not_overwritten(experiment, tmp_path):
    (tmp_path / "run.json").write_text('{"format": 1}')
    with pytest.raises(UserError, match="already holds other files"):
        tune_here(experiment, tmp_path)
    assert contents(tmp_path) == {"run.json": b'{"format": 1}'}


def test_looking_at_a_finished_study_deletes_no_model(experiment, run):
    loaded, stored = Experiment.load(experiment), Run(Folder.at(run))
    trial_log = TrialLog(stored.jobs("erm"))
    shutil.copytree(run / "winners/erm", trial_log.best_model.uri)
    best = trial_log.best
    chosen = Chosen(best, best.params, trial_log.entries[best.number], trial_log.best_model, {})
    assert FinalSeeds(loaded.studies[0], loaded, trial_log, stored, chosen).scored
    assert load_model(trial_log.best_model).classes == ["class 0", "class 1"]


def test_a_finished_jobs_files_are_waited_for_where_misses_are_cached(
    experiment, finished, tmp_path, monkeypatch
):
    """As on NFS, a file that was not found stays so for a while, whoever writes it meanwhile."""
    has, hidden = Folder.has, set()

    def cached(folder, name=""):
        if name in ("records.json", "winner.json") and not has(folder, name):
            hidden.add((folder / name).uri)
        return has(folder, name) and (folder / name).uri not in hidden

    monkeypatch.setattr(Folder, "has", cached)
    monkeypatch.setattr(time, "sleep", lambda seconds: hidden.clear())
    assert tune_here(experiment, tmp_path) == finished[1]


def test_a_run_that_is_continued_takes_the_datas_current_names(experiment, tmp_path):
    def prepare(prefix):
        source = feature_source(environments=True)
        names = [[prefix + name for name in rows.name] for rows in source.rows]
        rows = [replace(r, name=n, entity=n) for r, n in zip(source.rows, names, strict=True)]
        return write_dataset(replace(source, rows=rows), Folder.at(tmp_path / "data")).folder.uri

    methods = {"rcsv": {"groups": "weak_view"}}
    experiment = experiment | {"methods": methods, "search": {"trials": 1, "seeds": 0}}
    first = tune_here(experiment | {"data": prepare("real ")}, tmp_path / "run")
    assert tune_here(experiment | {"data": prepare("coded ")}, tmp_path / "run") == first
    files = ("rows/rcsv/logits", "rows/rcsv/train-logits", "groups/weak_view/groups")
    for rows in (pd.read_parquet(tmp_path / f"run/{file}.parquet") for file in files):
        expected = "coded " + rows["split"] + "-" + rows["row_id"].astype(str)
        assert rows["name"].tolist() == rows.get("entity", expected).tolist() == expected.tolist()
    summary = json.loads((tmp_path / "run/groups/weak_view/groups.json").read_text())
    assert {row["name"][:5] for group in summary["groups"] for row in group["typical"]} == {"coded"}
