"""`RobustClassifier`, by scikit-learn's own checks and as a data scientist uses it."""

import pickle
import tempfile

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import ray_ood
from ray_ood import RobustClassifier

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
SHORT = {"search.seeds": 0, "training.steps": 30, "training.evaluations": 1, "optimizer.lr": 0.05}


def birds(rows, agreement, seed=0):
    """The habitat agrees with the bird in that share of rows. The beak's length always helps."""
    generator = np.random.default_rng(seed)
    swims = generator.integers(2, size=rows)
    on_water = swims ^ (generator.random(rows) > agreement)
    habitat = np.array(["land", "water"])[on_water]
    beak = np.where(generator.random(rows) < 0.05, np.nan, generator.normal(2.0 * swims))
    X = pd.DataFrame({"beak": beak, "habitat": habitat}, index=generator.permutation(rows))
    return X, np.array(["NA", "na"])[swims], pd.Series(habitat, name="habitat")


def test_scikit_learns_estimator_checks_pass():
    check_estimator(RobustClassifier(methods=["erm"], trials=1, overrides=SHORT), on_skip=None)


def test_it_resists_a_shortcut_and_leaves_nothing_behind(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    X, y, z = birds(2000, 0.93)
    model = RobustClassifier(methods=["erm", "ermrs_yz"], trials=2, overrides=SHORT)
    model = pickle.loads(pickle.dumps(model.fit(X, y, sensitive_features=z)))
    reversed_rows, labels, _ = birds(500, 0, seed=1)
    assert model.score(reversed_rows, labels) > 0.7
    assert model.classes_.tolist() == ["NA", "na"]
    assert model.results_["recommended"] == "ermrs_yz"
    assert model.predict(pd.DataFrame({"beak": [4.0], "habitat": ["ice"]})).tolist() == ["na"]
    calibrated = model.predict_proba(X, calibrated=True)[:, 1]
    assert calibrated.mean() == pytest.approx((y == "na").mean(), abs=0.03)
    assert not [path for path in tmp_path.iterdir() if not path.name.startswith("torch")]
    assert capsys.readouterr().out == ""

    model.report("report.html")
    assert "ermrs_yz" in (tmp_path / "report.html").read_text()
    (tmp_path / "notes.html").write_text("mine")
    with pytest.raises(ray_ood.UserError, match="did not write"):
        model.report("notes.html")


def test_in_a_pipeline_under_cross_validation():
    X, y, z = birds(900, 0.9)
    inputs = np.column_stack([X["beak"], X["habitat"] == "water"])
    model = RobustClassifier(
        methods=["ermrs_yz"], trials=1, overrides=SHORT | {"optimizer.lr": 0.5}
    )
    params = {"robustclassifier__sensitive_features": z.to_numpy()}
    scores = cross_val_score(make_pipeline(StandardScaler(), model), inputs, y, cv=2, params=params)
    assert (scores > 0.7).all()


def test_a_class_that_weighs_nothing_is_refused():
    X, y, _ = birds(50, 0.9)
    with pytest.raises(ValueError, match="Every row of class NA has weight 0"):
        RobustClassifier().fit(X, y, weights=y == "na")


def test_thresholds_by_attribute_need_the_attribute_and_the_run_can_be_kept(tmp_path):
    X, y, z = birds(1500, 0.7)
    overrides = SHORT | {"decision.threshold": "per_attribute"}
    model = RobustClassifier(methods=["erm"], trials=1, overrides=overrides, out=tmp_path)
    model.fit(X, y, sensitive_features=z)
    with pytest.raises(ValueError, match="Pass sensitive_features"):
        model.predict(X)
    scored = ray_ood.predict(tmp_path / "run", X.assign(**{"habitat 2": z.to_numpy()}))
    assert model.predict(X, sensitive_features=z).tolist() == scored["prediction"].tolist()
