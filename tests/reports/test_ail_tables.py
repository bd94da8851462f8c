"""reports/ail.py on tiny files, with its jobs run in this process."""

import json
import runpy
import sys

import numpy as np
import pytest

import ray_ood
from tests.support import ROOT, make_bert, make_mnist, tune_here

pytestmark = pytest.mark.slow
SMALL = ["training.steps=2", "training.batch_size=8", "training.evaluations=1"]


@pytest.fixture
def tables(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ray_ood, "tune", tune_here, raising=False)
    script = runpy.run_path(str(ROOT / "reports" / "ail.py"))
    script["FIXED"].update(vae_steps=2, adversary_steps=2)

    def rows(*arguments):
        line = ["ail.py", "--out", tmp_path / "runs", *SMALL, *arguments]
        monkeypatch.setattr(sys, "argv", [*map(str, line)])
        script["main"]()
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
        return [line.strip("| ").split(" | ") for line in lines]

    return rows


def test_table_3_trains_each_cell_as_named_on_three_seeds(tables, tmp_path):
    source = make_mnist(tmp_path / "mnist")
    sizes = ["prepare.train_rows=20", "prepare.validation_rows=9"]
    header, _, *rows = tables("--table", 3, "--mnist", source, *sizes)
    assert header[2:6] == ["train e=0.1", "train e=0.2", "test e=0.9", "lowest"]
    assert len(rows) == 12
    for noise, beta, adversarial, row in [(0.1, 0, False, rows[0]), (0.25, 0.003, True, rows[-1])]:
        results = json.loads((tmp_path / f"runs/mnist-{noise}/results.json").read_text())
        assert results["data"]["origin"]["label_noise"] == float(row[0]) == noise
        (entry,) = [
            entry
            for entry in results["methods"].values()
            if (entry["config"]["beta"], entry["config"]["adversarial"]) == (beta, adversarial)
        ]
        assert (entry["searched"], len(entry["seeds"])) == ([], 2)
        seeds = [run["test"]["accuracy"] for run in (entry["saved"], *entry["seeds"])]
        assert row[4] == f"{100 * np.mean(seeds):.1f}"
    assert (rows[0][6], rows[-1][6]) == ("65.0", "66.9")


def test_table_1_has_the_five_environments_in_the_papers_order(tables, tmp_path):
    lines = [f"{['bad', 'good'][row % 2]} film\t{row % 2}\n" for row in range(40)]
    (source := tmp_path / "sst2").mkdir()
    for name in ("train.tsv", "dev.tsv"):
        (source / name).write_text("".join(["sentence\tlabel\n", *lines]))
    fine_tuned = ["embed=null", f"model.name={make_bert(tmp_path / 'bert')}", "search.trials=1"]
    sizes = ["prepare.train_rows=30", "prepare.validation_rows=10", "methods.ail.vae_steps=2"]
    header, _, *rows = tables("--table", 1, "--sst2", source, *fine_tuned, *sizes, "search.seeds=0")
    assert header[1:6] == ["train e=0.2", "train e=0.1", "test e=0.7", "test e=0.8", "test e=0.9"]
    assert [row[0] for row in rows] == ["erm", "erm, the paper's", "ail", "ail, the paper's"]
    assert rows[2][6] == min(rows[2][1:6], key=float)
