import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import fisher_exact
from typer.testing import CliRunner

import ray_ood
from ray_ood import UserError
from ray_ood.cli import app
from ray_ood.groups.cues.base import Condition
from ray_ood.groups.slices import find_slices, p_value


def coins(draws, rows, count=30):
    return [Condition(f"c{n}", draws.random(rows) < 0.4) for n in range(count)]


def test_the_p_value_is_fishers_for_one_class_and_the_sum_over_two():
    holds = np.repeat([True, False], [10, 30])
    wrong = np.r_[np.arange(10) < 6, np.arange(30) < 4]
    expected = fisher_exact([[6, 4], [4, 26]], "greater").pvalue
    assert p_value(holds, wrong, np.zeros(40, int)) == pytest.approx(expected)
    # One row of each class, both wrong, where 1 of 4 and 2 of 4 rows are.
    holds, wrong = np.arange(8) % 4 == 0, np.isin(np.arange(8), [0, 4, 5])
    assert p_value(holds, wrong, np.arange(8) // 4) == pytest.approx(1 / 4 * 2 / 4)


@pytest.mark.parametrize("noise", ["rows", "classes", "entities"])
def test_errors_without_a_pattern_rarely_give_a_slice(noise):
    alarms = 0
    for seed in range(60):
        draws = np.random.default_rng(seed)
        entity = np.arange(600) // (10 if noise == "entities" else 1)
        label = draws.integers(2, size=600)[entity]
        conditions = [Condition(c.name, c.holds[entity]) for c in coins(draws, 600)]
        chance = 0.2
        if noise == "classes":
            chance = np.where(label, 0.5, 0.05)
            conditions.append(Condition("tells the class", label == (draws.random(600) < 0.9)))
        correct = (draws.random(600) > chance)[entity]
        alarms += bool(find_slices(conditions, correct, label, ["a", "b"], entity))
    assert alarms <= 3


def test_a_slice_that_shows_only_within_the_classes_is_found():
    draws = np.random.default_rng(0)
    label, cue = draws.integers(2, size=(2, 2000))
    correct = draws.random(2000) < np.where(cue == label, 0.95, 0.5)
    conditions = [*coins(draws, 2000), Condition("cue", cue == 1), Condition("no cue", cue == 0)]
    found = [s.entry(correct) for s in find_slices(conditions, correct, label, ["y=0", "y=1"])]
    assert {own["name"] for own in found} == {"cue and y=0", "no cue and y=1"}
    assert found[0]["accuracy"] <= found[1]["accuracy"]
    for own in found:
        assert own["interval"][0] < 0.5 < own["interval"][1]
        assert own["n"] == pytest.approx(own["rows"] / 2, rel=0.15)


def audited(rows=3000):
    draws = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "site": draws.choice(["north", "south", "east"], rows),
            "age": draws.integers(18, 90, rows),
            "code": draws.choice(["007", "012", "100"], rows),
            "income": np.where(draws.random(rows) < 0.1, np.nan, draws.normal(size=rows)),
            "day": (np.datetime64("2024-01-01") + draws.integers(300, size=rows)).astype(str),
            "note": [" ".join(draws.choice(list("abcdefghijklmnop"), 5)) for _ in range(rows)],
            "sick": draws.choice(["no", "yes"], rows),
        }
    )


@pytest.mark.parametrize(
    ("parts", "failing"),
    [
        (["site = south", "age >= 6"], lambda t: (t.site == "south") & (t.age >= 60)),
        (["income is missing"], lambda t: t.income.isna()),
        (["code = 007"], lambda t: t.code == "007"),
        (["day >= 2024-0"], lambda t: t.day >= "2024-09-01"),
        (['note has "k"'], lambda t: t.note.str.contains("k")),
    ],
)
def test_audit_names_the_slice_in_any_kind_of_column(tmp_path, parts, failing):
    table = audited()
    wrong = np.random.default_rng(1).random(len(table)) < np.where(failing(table), 0.6, 0.05)
    table["prediction"] = np.where((table.sick == "yes") ^ wrong, "yes", "no")
    table["probability_yes"] = np.where(table.prediction == "yes", 0.9, 0.1)
    table["probability_no"] = 1 - table.probability_yes
    table.to_csv(file := tmp_path / "scored.csv", index=False)
    words = ["audit", str(file), "--label", "sick", "--find-slices", "--json"]
    first = json.loads(CliRunner().invoke(app, words).stdout)["slices"][0]
    assert first["name"].count(" and ") == len(parts) - 1
    assert all(part in first["name"] for part in parts)
    assert first["interval"][0] < 0.4 < first["interval"][1]


def test_audit_says_when_there_is_no_slice_or_no_column(capsys):
    table = audited(200).assign(prediction=lambda table: table.sick)
    assert ray_ood.audit(table, label="sick", find_slices=True)["slices"] == []
    assert "No slice was found" in capsys.readouterr().out
    assert "slices" not in ray_ood.audit(table, label="sick")
    with pytest.raises(UserError, match="needs columns that describe the rows"):
        ray_ood.audit(table[["sick", "prediction"]], label="sick", find_slices=True)
