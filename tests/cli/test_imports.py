"""A short command imports only what it uses, and answers as it would with everything."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import ray_ood
from ray_ood.runs.winners import find_winner
from ray_ood.serving.network import Network
from ray_ood.serving.table_model import TableModel, load_scorer
from tests.own_data import make_loans, prepare

pytestmark = pytest.mark.slow

HEAVY = {"torch", "ray", "pandas", "scipy", "sklearn", "optuna", "lightgbm", "transformers"}
MODELS = {
    "linear": {"training.precision": "float64"},
    "mlp": {"model.depth": 2, "model.width": 8},
    "trees": {},
}
WITH_ITS_MODULES = """
import atexit, runpy, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
runpy.run_module("ray_ood", run_name="__main__")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imports")
    data = prepare(make_loans(300), folder / "data").folder.uri
    for name, own in MODELS.items():
        overrides = {"model.name": name, "training.steps": 10, "training.evaluations": 1} | own
        ray_ood.train(data, method="erm", out=folder / name, overrides=overrides)
    make_loans(10, seed=1).assign(prediction="No").to_csv(folder / "scored.csv", index=False)
    make_loans(10, seed=1).to_csv(folder / "new.csv", index=False)
    return folder


def heavy_imports(line, folder):
    arguments = [sys.executable, "-c", WITH_ITS_MODULES, *line.split()]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    modules = set(done.stderr.splitlines()[-1].split())
    assert "typer" in modules
    return modules & HEAVY


@pytest.mark.parametrize(
    ("line", "used"),
    [
        ("predict mlp --source new.csv --out mlp.csv", set()),
        ("predict trees --source new.csv --out trees.parquet", set()),
        ("status mlp", set()),
        ("audit scored.csv --label repaid --attribute region", {"scipy"}),
    ],
)
def test_a_command_imports_only_what_it_uses(line, used, folder):
    assert heavy_imports(line, folder) <= used


def test_times_in_nanoseconds_are_written_whole(folder):
    moment = "2024-03-04 05:06:07.123456789"
    make_loans(3).assign(seen=pd.Timestamp(moment)).to_parquet(folder / "exact.parquet")
    heavy_imports("predict linear --source exact.parquet --out exact.jsonl", folder)
    assert json.loads((folder / "exact.jsonl").read_text().splitlines()[0])["seen"] == moment


@pytest.mark.parametrize("name", MODELS)
def test_numpy_gives_the_logits_that_torch_does(name, folder):
    winner = find_winner(folder / name)
    scorer, rows = (
        load_scorer(winner, None, False),
        ray_ood.load(winner.uri).inputs(make_loans(seed=2)),
    )
    expected = Network.load(winner).logits(rows)
    assert isinstance(scorer, TableModel) and np.ptp(expected[:, 1]) > 1e-3
    np.testing.assert_allclose(scorer.logits(rows), expected, rtol=0, atol=1e-6)
