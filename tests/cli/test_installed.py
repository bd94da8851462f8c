"""The package as users get it: installed outside the checkout, and run from an empty folder."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT, tune_here

pytestmark = pytest.mark.slow


def pip(*arguments):
    line = [sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-build-isolation", "--quiet"]
    subprocess.run(line, check=True)


def run_demo(requirement, folder, command):
    pip("install", requirement, "--target", folder / "site")
    options = {
        "cwd": folder,
        "env": os.environ | {"PYTHONPATH": str(folder / "site")},
        "text": True,
    }
    where = [sys.executable, "-c", "from ray_ood.config.files import BUNDLED; print(BUNDLED)"]
    assert subprocess.check_output(where, **options).startswith(str(folder / "site"))
    line = [folder / "site/bin/ray-ood", command, "demo", "--out", "runs/demo"]
    done = subprocess.run(line, capture_output=True, timeout=900, **options)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "runs/demo/results.json").read_text())["methods"], done


@pytest.mark.xdist_group("ray")
def test_from_a_wheel_the_demo_shows_rcsv_repair_the_shortcut(tmp_path):
    pip("wheel", ROOT, "--wheel-dir", tmp_path)
    methods, done = run_demo(next(tmp_path.glob("*.whl")), tmp_path, "tune")
    # One search's lead has a deviation of about 5 points, and a change of rounding draws it anew.
    searches = [methods]
    for seed in (1, 2, 3):
        overrides = {"search.seed": seed, "training.seed": 100 * seed}
        searches.append(tune_here("demo", tmp_path / str(seed), overrides=overrides)["methods"])
    scores = {name: [each[name]["test"]["worst_group"] for each in searches] for name in methods}
    leads = np.subtract(scores["rcsv"], scores["erm"])
    assert leads.min() > 0 and leads.mean() >= 0.25, leads
    assert "32 trials in 2 studies" in done.stderr
    assert "Take rcsv." in done.stdout and "mean of 3 fresh seeds" in done.stdout
    assert sum(len(line) // 80 + 1 for line in done.stdout.splitlines()) <= 30
    assert not [word for word in ("INFO", "WARNING", "pid=") if word in done.stdout + done.stderr]


def test_from_a_git_url_the_demo_runs(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    methods, _ = run_demo(f"git+{ROOT.as_uri()}", tmp_path, "train")
    assert [entry["trials"] for entry in methods.values()] == [1]
