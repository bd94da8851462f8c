"""Whole runs with folds."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ray_ood
from ray_ood import UserError
from ray_ood.api.report import read_report_data
from ray_ood.io.storage import Folder
from ray_ood.models.backbones.base import FrozenBackbone
from ray_ood.reporting.html.page import open_examples
from ray_ood.runs.folds import fold_runs
from ray_ood.runs.run import Run
from ray_ood.search.leaving_out import mean_result
from ray_ood.search.scheduler import Scheduler
from ray_ood.training.family import TorchFamily
from ray_ood.training.trial import TrialResult
from tests.own_data import make_sites, prepare_sites
from tests.support import make_vit

pytestmark = pytest.mark.slow

SITES = ["east", "north", "west"]
SEEDS = {"search.seeds": 2}
LEAVING_OUT = {"folds.select": "leave_one_domain_out"}


def sites(frame, out, **options):
    return prepare_sites(frame, out, environment="site", **options).folder.uri


def tune(data, out, overrides=None, **options):
    experiment = {
        "data": data,
        "methods": {"erm": {}},
        "folds": {"by": "environment"},
        "optimizer": {"lr": {"loguniform": [0.01, 1]}},
        "training": {"steps": 6, "evaluations": 3},
        "search": {"trials": 2, "seeds": 0, "select": "accuracy"},
        "resources": {"ray": False, "max_concurrent": 1},
    }
    return ray_ood.tune(experiment, out=out, overrides=overrides, **options)


def logits(run, study="erm"):
    return pd.read_parquet(run / "rows" / study / "logits.parquet")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return sites(make_sites(), tmp_path_factory.mktemp("sites") / "data")


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("folds") / "run"
    return out, tune(data, out, SEEDS)


@pytest.fixture(scope="module")
def left_out(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("left-out") / "run"
    return out, tune(data, out, LEAVING_OUT)


def test_each_site_is_tested_once_and_the_study_has_their_mean(run):
    (out, results), frame = run, make_sites()
    study = results["methods"]["erm"]
    assert results["folds"] == {"by": "environment", "select": "training_domain", "names": SITES}
    for site, fold in study["folds"].items():
        rows = logits(out / "folds" / site).query("split == 'test' and not saved")
        lines = rows["name"].str.rpartition(":")[2].astype(int)
        assert set(lines - 1) == set(np.flatnonzero(frame["site"] == site))
        correct = np.stack(rows["logits"]).argmax(1) == rows["label"]
        assert fold["test"]["accuracy"] == pytest.approx(correct.mean())
        assert site not in [cell["environment"] for cell in fold["validation"]["environments"]]
        assert fold["fold_selection"] == "training_domain"
    each = np.array([[s["test"]["loss"] for s in f["seeds"]] for f in study["folds"].values()])
    assert study["test"]["loss"] == pytest.approx(each.mean())
    assert study["test"]["std"]["loss"] == pytest.approx(each.mean(0).std(ddof=1))
    assert [cell["environment"] for cell in study["test"]["environments"]] == SITES


def test_the_saved_model_knows_every_site_and_the_other_commands_work(run, data, tmp_path):
    out, results = run
    trained = results["methods"]["erm"]["saved"]["train"]["environments"]
    assert [cell["environment"] for cell in trained] == SITES
    assert len(ray_ood.predict(out, source=make_sites())) == len(make_sites())
    status = ray_ood.status(out, quiet=True)
    assert status["state"] == "finished"
    assert [row["fold"] for row in status["studies"]] == [None, *SITES]
    assert len(ray_ood.trials(out)) == len(ray_ood.trials(out / "folds/east")) == 2
    ray_ood.report(out, out=tmp_path / "report")
    assert tune(data, tmp_path / "new", dry_run=True)["studies"]["erm"]["trials"] == 2 * 4
    assert not (out / ".ray-ood-folds").exists()
    with pytest.raises(UserError, match="is a fold, which keeps no dataset"):
        ray_ood.diagnose(out / "folds/east")
    with pytest.raises(UserError, match="cannot be continued: folds was"):
        tune(data, out, {"folds": None})


@pytest.mark.parametrize(("first", "overrides"), [("run", SEEDS), ("left_out", LEAVING_OUT)])
def test_a_held_out_site_changes_nothing_in_its_folds_winner(first, overrides, request, tmp_path):
    frame = make_sites()
    east = frame["site"] == "east"
    frame.loc[east, "y"] = np.random.default_rng(1).choice(["no", "yes"], east.sum(), p=[0.2, 0.8])
    frame.loc[east, ["x", "kind"]] = 1000, "only here"
    out, results = request.getfixturevalue(first)
    changed = tune(sites(frame, tmp_path / "data"), tmp_path / "run", overrides)
    folds = [each["methods"]["erm"]["folds"] for each in (results, changed)]
    before, after = out / "folds", tmp_path / "run/folds"
    weights = "winners/erm/model.safetensors"
    assert (before / "east" / weights).read_bytes() == (after / "east" / weights).read_bytes()
    assert (before / "west" / weights).read_bytes() != (after / "west" / weights).read_bytes()
    for key in ("config", "trial", "step", "validation"):
        assert folds[0]["east"][key] == folds[1]["east"][key]
    assert folds[0]["east"]["test"] != folds[1]["east"]["test"]
    models = [json.loads((f / "east/winners/erm/model.json").read_text()) for f in (before, after)]
    for key in ("preprocessing", "decision"):
        assert models[0][key] == models[1][key]


def test_leaving_out_scores_each_trial_on_every_other_site_and_continues(
    left_out, data, tmp_path, monkeypatch
):
    fit, trained = TorchFamily.fit, []

    def interrupted_once(family, trials, dataset, rule, *others):
        splits = (
            np.unique(dataset.labels(s).environment).tolist() for s in ("train", "validation")
        )
        trained.append((*splits, rule.evaluation))
        if len(trained) == 2:
            raise KeyboardInterrupt
        return fit(family, trials, dataset, rule, *others)

    monkeypatch.setattr(TorchFamily, "fit", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        tune(data, tmp_path / "run", LEAVING_OUT)
    assert ray_ood.status(tmp_path / "run", quiet=True)["state"] == "stopped"
    assert tune(data, tmp_path / "run", LEAVING_OUT) == left_out[1]
    # Two trials on all sites and on each fold, four winners, and the interrupted training.
    assert len(trained) == 2 * (3 + 3 * 2) + 4 + 1
    assert ([1], [2], None) in trained and ([2], [1], None) in trained
    east = left_out[1]["methods"]["erm"]["folds"]["east"]
    assert ([1, 2], [1, 2], east["step"] // 2 - 1) in trained
    assert east["fold_selection"] == "leave_one_domain_out"


def test_the_best_step_is_that_of_the_mean_curve():
    def result(*scores):
        curves = {"step": [2, 4, 6], "score": list(scores), "tie_break": [0, 0, 0]}
        return TrialResult("complete", evaluations=curves, best=int(np.argmax(scores)))

    mean = mean_result([result(0.9, 0.8, 0.1), result(0.1, 0.7, 0.8)])
    assert (mean.at_best("step"), mean.at_best("score")) == (4, 0.75)
    assert mean_result([result(1, 1, 1), TrialResult("failed", "NaN")]).cause == "NaN"


def test_on_ray_the_folds_run_side_by_side_to_the_same_results(
    ray_cluster, run, data, tmp_path, monkeypatch
):
    next_job, together = Scheduler.next_job, []

    def watched(scheduler):
        together.append({scheduler.runners[job.study].fold for job in scheduler.running})
        return next_job(scheduler)

    monkeypatch.setattr(Scheduler, "next_job", watched)
    resources = {"ray": True, "cpus": 0.5, "max_concurrent": 2}
    assert tune(data, tmp_path / "run", SEEDS | {"resources": resources}) == run[1]
    assert max(map(len, together)) == 2


def test_four_folds_of_a_folder_embed_each_image_once(tmp_path, monkeypatch):
    generator, domains = np.random.default_rng(0), ["art", "cartoon", "photo", "sketch"]
    for number in range(48):
        folder = tmp_path / "images" / domains[number % 4] / ["cat", "dog"][number // 4 % 2]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    # With a domain held out, even the saved model's splits are drawn again.
    options = {"size": 32, "holdout": "environment=art", "out": tmp_path / "data"}
    data = ray_ood.prepare("images", source=tmp_path / "images", **options)
    start, embedded = FrozenBackbone.start, []

    def counted(backbone, inputs):
        embedded.append(len(inputs))
        return start(backbone, inputs)

    monkeypatch.setattr(FrozenBackbone, "start", counted)
    overrides = ["folds.by=environment", f"embed.backbone={make_vit(tmp_path / 'vit')}"]
    overrides += ["resources.ray=false", "training.steps=2", "search.seeds=0", "search.trials=1"]
    study = ray_ood.tune(data, out=tmp_path / "run", methods=["erm"], overrides=overrides)
    study = study["methods"]["erm"]
    assert sum(embedded) == 48
    assert list(study["folds"]) == list(fold_runs(Run(Folder.at(tmp_path / "run")))) == domains
    assert [cell["environment"] for cell in study["saved"]["train"]["environments"]] == domains


def test_each_fold_of_trees_infers_its_own_groups(data, tmp_path):
    overrides = {"folds": {"count": 2}, "methods": {"ermrs_yz": {"groups": "weak_view"}}}
    results = tune(data, tmp_path / "run", overrides | {"search.trials": 1, "model.name": "trees"})
    assert results["folds"] == {"by": None, "select": None, "names": ["1", "2"]}
    for fold in (tmp_path / "run/folds" / name for name in "12"):
        inferred = set(pd.read_parquet(fold / "groups/weak_view/groups.parquet")["name"])
        tested = set(logits(fold, "ermrs_yz").query("split == 'test'")["name"])
        assert not inferred & tested and len(inferred | tested) == len(make_sites())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"folds": {}}, "give by: environment, or a count"),
        ({"folds": {"count": 3}} | LEAVING_OUT, "needs by: environment"),
        ({"folds.count": 4}, "has 3 environments, too few for 4 folds"),
        ({"methods": {"vrex": {}}} | LEAVING_OUT, "In the fold east: .* only one"),
        ({"methods": {"rcsv": {"groups": "weak_view"}}} | LEAVING_OUT, "with inferred groups"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run_begins(overrides, message, data, tmp_path):
    with pytest.raises(UserError, match=message):
        tune(data, tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()


def test_a_moved_run_finds_the_splits_that_it_drew_again(tmp_path):
    data = sites(make_sites(), tmp_path / "data", holdout="site=east")
    tune(data, tmp_path / "run", {"search.trials": 1})
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    report_data = read_report_data(Folder.at(moved))
    for given in (None, data):
        assert open_examples(report_data, given).folder.uri == report_data.run.redrawn.uri
    assert ray_ood.diagnose(moved)
