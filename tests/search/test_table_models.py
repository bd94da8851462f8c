"""A table's plan takes the better of trees and a network."""

import sys

import numpy as np
import pandas as pd
import pytest
import yaml

import ray_ood
from ray_ood import UserError
from ray_ood.io.storage import Folder
from ray_ood.runs.experiment import Experiment
from ray_ood.search.plan import Plan
from ray_ood.training.boosting import growing
from tests.own_data import prepare
from tests.support import ROOT, tune_here

pytestmark = pytest.mark.slow
SHORT = {"search.trials": 2, "search.seeds": 1, "training.steps": 20, "training.evaluations": 2}
OWN = f"{ROOT}/examples/own_method.py:SpectralDecoupling"


def make_table(label):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(500, 8)).round(3)).add_prefix("x")
    return table.assign(repaid=label(table), region=generator.choice(["EU", "US"], len(table)))


@pytest.fixture(scope="module")
def banded(tmp_path_factory):
    """No line parts its classes."""
    table = make_table(lambda table: (table["x0"].abs() < 0.5) | (table["x1"].abs() > 1.6))
    return table, prepare(table, tmp_path_factory.mktemp("banded"))


def models(data, out, methods=None, overrides=None):
    overrides = overrides or {}
    plan = Plan.choose(data, 0, overrides).settled(Folder.at(out), methods)
    studies = Experiment.load(plan.document, methods, overrides).studies
    return {study.name: study.trial({}).model.name for study in studies}, plan.reasons


def test_trees_win_are_saved_without_pickle_and_predict_as_they_were_scored(banded, tmp_path):
    table, data = banded
    results = tune_here(data.folder.uri, tmp_path, overrides=SHORT)
    assert list(results["methods"]) == ["group_dro", "ermrs_yz", "rcsv", "erm"]
    for name, entry in results["methods"].items():
        model = entry["config"]["model"]
        assert (model["name"], model["tune_threshold"]) == ("trees", name != "erm")
        assert entry["test"]["accuracy"] > 0.9
    assert [file.name for file in (tmp_path / "winners/rcsv").glob("model.*")] in (
        ["model.json", "model.safetensors"],
        ["model.safetensors", "model.json"],
    )
    stored = pd.read_parquet(tmp_path / "rows/rcsv/logits.parquet").query("saved")
    scored = ray_ood.load(tmp_path, method="rcsv").predict(table)
    right = (scored["prediction"] == table["repaid"]).to_numpy()[
        stored["name"].str.extract(r"(\d+)$")[0].astype(int) - 1
    ]
    assert (right == (np.stack(stored["logits"]).argmax(1) == stored["label"])).all()

    plan = (tmp_path / "plan.yaml").read_text()
    more = tune_here(data.folder.uri, tmp_path, ["wrm", OWN], SHORT | {"search.trials": 1})
    used = [entry["config"]["model"]["name"] for entry in more["methods"].values()]
    assert used == ["trees"] * 4 + ["mlp", "trees"]
    assert (tmp_path / "plan.yaml").read_text() == plan and "wrm" not in yaml.safe_load(plan)[
        "methods"
    ]
    with pytest.raises(UserError, match=r"dfr cannot run here: .* Set model\.name to mlp"):
        tune_here(data.folder.uri, tmp_path, ["dfr"], SHORT | {"model.name": "trees"})
    estimate = tune_here(data.folder.uri, tmp_path / "dry", ["rcsv"], SHORT, dry_run=True)
    assert estimate["studies"]["rcsv"]["steps"] == 20 and estimate["seconds"] > 0


def test_a_linear_model_wins_where_a_line_parts_the_classes(tmp_path):
    data = prepare(make_table(lambda table: table.sum(axis=1) > 0), tmp_path / "data")
    chosen, reasons = models(data, tmp_path / "run")
    assert set(chosen.values()) == {"linear"} and "for trees" in reasons[0]


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ({"model.standardize": True}, "linear"),
        ({"methods.erm.optimizer": {"lr": 1e-3}}, "linear"),
        ({"training.epochs": 2}, "linear"),
        ({"model.leaves": 3, "optimizer.lr": 0.2}, "trees"),
    ],
)
def test_a_setting_of_one_family_chooses_it(banded, tmp_path, overrides, name):
    chosen, reasons = models(banded[1], tmp_path, overrides=overrides)
    assert set(chosen.values()) == {name} and "AUROC" not in reasons[0]


def test_a_kept_plan_of_trees_gives_way_to_a_setting_of_networks(banded, tmp_path):
    Plan.choose(banded[1], 0, {"model.name": "trees"}).keep(Folder.at(tmp_path))
    chosen, _ = models(banded[1], tmp_path, overrides={"methods.rcsv.model.width": 8})
    assert chosen == {"group_dro": "trees", "ermrs_yz": "trees", "rcsv": "mlp", "erm": "trees"}
    chosen, _ = models(banded[1], tmp_path, ["erm", "afr"], {"methods.afr.start": "erm"})
    assert chosen == {"erm": "mlp", "afr": "mlp"}
    assert models(banded[1], tmp_path, ["erm"], {"model.name": "linear"})[0] == {"erm": "linear"}


@pytest.mark.parametrize("fault", ["missing", "crash"])
def test_a_plan_survives_a_lightgbm_that_cannot_load_or_crashes(banded, tmp_path, fault):
    growing.lightgbm_fault.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        if fault == "missing":
            patch.setitem(sys.modules, "lightgbm", None)
        else:
            patch.setattr(growing, "_ON_MACOS", True)
            patch.setattr(growing, "_BESIDE_TORCH", "import os; os.kill(os.getpid(), 9)")
        try:
            chosen, reasons = models(banded[1], tmp_path)
            with pytest.raises(UserError, match=r"LightGBM .* or set model\.name to mlp"):
                tune_here(banded[1].folder.uri, tmp_path, overrides={"model.name": "trees"})
        finally:
            growing.lightgbm_fault.cache_clear()
    assert set(chosen.values()) == {"linear"} and "Trees were not tried: LightGBM" in reasons[0]
