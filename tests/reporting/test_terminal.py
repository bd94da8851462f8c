"""What `tune` prints when it ends."""

import pytest

from tests.support import tune_here


@pytest.mark.slow
def test_one_screen_tells_the_saved_model_from_the_fresh_seeds(features, tmp_path, capsys):
    experiment = {
        "data": features.folder.uri,
        "methods": ["erm", "rcsv"],
        "training": {"steps": 4, "batch_size": 8, "evaluations": 2},
        "search": {"trials": 2, "seeds": 2},
    }
    results = tune_here(experiment, tmp_path)
    short, name = capsys.readouterr().out, results["recommended"]
    best = results["methods"][name]
    saved, mean = (100 * scores["test"]["worst_group"] for scores in (best["saved"], best))
    assert f"{saved:.1f}" != f"{mean:.1f}"
    take, _, table = short.partition("mean of 2 fresh seeds")
    assert f"Take {name}." in take and f"worst-group accuracy {saved:.1f}%" in take
    row = next(line for line in table.splitlines() if line.startswith(f"{name} ")).split()
    assert (row[1], row[4]) == (f"{100 * best['validation']['worst_group']:.1f}", f"{mean:.1f}")
    assert sum(len(line) // 80 + 1 for line in short.splitlines()) <= 30
    assert short.splitlines()[-1].startswith("Next: ray-ood ")

    tune_here(experiment, tmp_path, verbose=True)
    long = capsys.readouterr().out
    assert "Test accuracy by group" in long and "Test accuracy by group" not in short
    assert take in long
