"""A run holds all that another person needs to repeat it."""

import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import ray_ood
from ray_ood.cli import app
from ray_ood.config.files import parse_overrides, with_override
from tests.support import ROOT, tune_here


@pytest.mark.slow
def test_a_colleague_repeats_a_run_from_its_folder_and_the_raw_table(tmp_path, monkeypatch):
    mine, theirs = tmp_path / "mine", tmp_path / "theirs"
    for folder in (mine, theirs):
        folder.mkdir()
        draws = np.random.default_rng(0)
        table = pd.DataFrame({name: draws.normal(size=200).round(2) for name in "abc"})
        table = table.assign(sick=table["a"] > 0, site=draws.choice(["x", "y z", "w"], 200))
        table.to_csv(folder / "my visits.csv", index=False)
    monkeypatch.chdir(mine)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    options = {"label": "sick", "drop": ["b", "c"], "holdout": "site=y z", "seed": 3}
    data = ray_ood.prepare("table", source=mine / "my visits.csv", out="data", **options)
    for name in ("own_method.py", "own_model.py"):
        shutil.copy(ROOT / "examples" / name, mine)
    experiment = {"data": data, "methods": {"own": {"method": "own_method.py:SpectralDecoupling"}}}
    overrides = ["model.name=own_model.py:Residual", "training.steps=4", "training.evaluations=1"]
    first = tune_here(experiment, "run", overrides=[*overrides, "search.seeds=0"], trials=1)

    run = shutil.copytree(mine / "run", theirs / "shared")
    monkeypatch.chdir(theirs)
    shutil.rmtree(mine)
    about = json.loads((run / "about.json").read_text())
    assert about["packages"]["numpy"] == np.__version__
    assert "training.steps=4" in about["commands"][0]
    [prepare] = about["prepared_with"]
    assert CliRunner().invoke(app, shlex.split(prepare)[1:], catch_exceptions=False).exit_code == 0
    again = ray_ood.tune(run / "experiment.yaml", out="again", overrides=["data=DATA"])
    assert again["data"]["fingerprint"] == first["data"]["fingerprint"]
    assert again["methods"] == first["methods"]
    assert not [file for file in run.rglob("*.*") if b"hunter2" in file.read_bytes()]


@pytest.mark.parametrize("name", ["rcsv[model.width=8,gamma=0.5]", "mine.py:Mine"])
def test_an_override_reaches_a_study_whose_name_holds_dots(name):
    [(key, value)] = parse_overrides([f"methods.{name}.optimizer.lr={{choice: [1, 2]}}"]).items()
    changed = with_override({"methods": {name: {}}}, key, value)
    assert changed == {"methods": {name: {"optimizer": {"lr": {"choice": [1, 2]}}}}}
