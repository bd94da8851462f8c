"""A limit on the gap, thresholds by attribute and rows' weights, in whole runs and in `audit`."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml

import ray_ood
from ray_ood import UserError
from tests.support import tune_here

SHORT = {"model.name": "linear", "training.steps": 60, "search.trials": 4, "search.seeds": 1}


def applicants(rows, seed):
    """The older an applicant, the higher the grade, whether they are hired or not."""
    generator = np.random.default_rng(seed)
    hired, age = generator.integers(2, size=rows), generator.uniform(20, 60, rows).round(1)
    return pd.DataFrame(
        {
            "grade": 2 * hired + 1.5 * (age >= 40) + generator.normal(size=rows),
            "age": age,
            "sex": generator.choice(["F", "M"], rows),
            "count": generator.integers(1, 4, rows),
            "hired": np.array(["no", "yes"])[hired],
        }
    )


TEST = applicants(600, 1)
ATTRIBUTES = ["age:40", "sex"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return ray_ood.prepare(
        "table",
        source=applicants(600, 0),
        validation=applicants(1200, 2),
        test=TEST,
        label="hired",
        attribute=ATTRIBUTES,
        weight="count",
        out=tmp_path_factory.mktemp("data"),
    )


@pytest.mark.slow
def test_a_limit_that_only_thresholds_by_attribute_can_keep(data, tmp_path, capsys):
    asked = SHORT | {"search.select": "accuracy", "search.limit.equalized_odds": 0.05}
    single = tune_here(data, tmp_path, ["erm"], asked | {"decision.threshold": None})
    assert single["methods"]["erm"]["within_limit"] is False
    assert "no model keeps the limit of 5 on equalised odds" in " ".join(
        capsys.readouterr().out.split()
    )

    asked["decision.threshold"] = "per_attribute"
    study = tune_here(data, tmp_path, ["erm"], asked)["methods"]["erm"]
    assert "`predict` needs age:40 and sex" in " ".join(capsys.readouterr().out.split())
    saved = study["saved"]
    assert study["within_limit"] and saved["validation"]["equalized_odds"] <= 0.05
    assert saved["test"]["accuracy"] > 0.78

    # New rows may spell the columns otherwise. `audit` then finds what the run reported.
    scored = ray_ood.predict(tmp_path, TEST.rename(columns={"age": "AGE", "sex": "Sex"}))
    audited = ray_ood.audit(scored, label="hired", attribute=ATTRIBUTES, weight="count")
    for metric in ("accuracy", "worst_group", "equalized_odds", "demographic_parity", "auroc"):
        assert audited[metric] == pytest.approx(saved["test"][metric])

    with pytest.raises(UserError, match="a threshold for each value of sex"):
        ray_ood.predict(tmp_path, TEST.drop(columns="sex"))
    ray_ood.predict(tmp_path, TEST.assign(sex=["X", None, *TEST["sex"][2:]]))
    assert "2 row(s) took the common threshold" in "".join(capsys.readouterr())
    with pytest.raises(UserError, match="threshold for each attribute"):
        ray_ood.export(tmp_path, out=tmp_path / "model.onnx")
    with pytest.raises(UserError, match=r"search\.limit was"):
        tune_here(data, tmp_path, ["erm"], asked | {"search.limit.equalized_odds": 0.1})


@pytest.mark.slow
def test_a_plan_keeps_the_limit_and_a_rare_attribute_gets_no_threshold(tmp_path, capsys):
    rows = applicants(900, 0).assign(person=range(900), split=["train", "validation", "test"] * 300)
    rows.loc[:239, ["sex", "person"]] = [("Alice", -1 - row % 3) for row in range(240)]
    rows.loc[240:254, "sex"], rows.loc[255:300, "sex"] = "X", "-1"
    roles = {"label": "hired", "attribute": "sex", "entity": "person", "split": "split"}
    data = ray_ood.prepare("table", source=rows, **roles, unknown="-1", out=tmp_path / "data")
    search = {"select": "accuracy", "limit": {"equalized_odds": 0.2}}
    asked = SHORT | {"search": search, "decision.threshold": "per_attribute"}
    study = tune_here(data, run := tmp_path / "run", ["erm"], asked)["methods"]["erm"]
    assert "a rate of the attribute 'X' rests on" in " ".join(capsys.readouterr().err.split())
    assert search.items() <= yaml.safe_load((run / "plan.yaml").read_text())["search"].items()
    assert list(study["decision"]["thresholds"]) == ["F", "M"] and not study["finalists"]["trials"]
    model = (run / "winners/erm/model.json").read_text()
    assert "Alice" not in model
    assert json.loads(model)["decision"]["per_attribute"]["unknown"] == ["-1"]


def test_a_limit_needs_attributes(tmp_path):
    data = ray_ood.prepare("table", source=TEST, label="hired", out=tmp_path / "data")
    with pytest.raises(UserError, match="Prepare the data with --attribute"):
        tune_here(data, tmp_path / "run", ["erm"], {"search.limit.demographic_parity": 0.1})


def test_audit_gates_on_each_gap():
    """True positive rates are 1 and 0.75, and false positive rates 0.5 and 0."""
    rows = pd.DataFrame(
        {
            "site": list("aaaaaaaabbbbbbbb"),
            "sick": [1, 1, 1, 1, 0, 0, 0, 0] * 2,
            "prediction": [1, 1, 1, 1, 1, 1, 0, 0, 1, 1, 1, 0, 0, 0, 0, 0],
        }
    )

    def audit(**options):
        return ray_ood.audit(rows, **{"label": "sick", "attribute": "site"} | options)

    bounds = {"max_equalized_odds": 49, "max_equal_opportunity": 0.25, "max_demographic_parity": 40}
    metrics = audit(**bounds, min_worst_group=0.5)
    assert (metrics["failed"], metrics["passed"]) == (["max_equalized_odds"], False)
    assert [site["false_positive_rate"] for site in metrics["attributes"]] == [0.5, 0]
    assert audit(max_equalized_odds=0.5)["passed"]
    with pytest.raises(UserError, match="could mean 1% or 100%"):
        audit(max_equalized_odds=1)
    with pytest.raises(UserError, match="Name one with --attribute"):
        audit(max_equalized_odds=0.5, attribute=None)
