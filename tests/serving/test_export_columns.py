"""A table's model as an ONNX graph that takes the raw columns, beside `predict`."""

import numpy as np
import pandas as pd
import pytest

import ray_ood
from ray_ood import UserError
from tests.own_data import make_loans, prepare
from tests.support import tune_here

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.slow

WORDS = ["late", "early", "naïve", "paid", "in", "full", "no", "nothing", "贷", "payment"]


def make_table(rows, seed):
    """Every kind of column bears on the label."""
    table, generator = make_loans(rows, seed).drop(columns="loan_id"), np.random.default_rng(seed)
    hours = generator.integers(24, size=rows)
    table["opened"] = pd.to_datetime(table["opened"]) + pd.to_timedelta(hours, "h")
    table["note"] = [" ".join(generator.choice(WORDS, 6)) + "." for _ in range(rows)]
    table["trade"] = generator.choice([*"abcdefghij", None], rows)
    odd = table["trade"].isin([*"aceg"]) | table["note"].str.contains("no ") | (hours > 17)
    table["repaid"] = table["repaid"].where(~odd | (generator.random(rows) < 0.2), "No")
    return table


def train(folder, model, table=None, **options):
    options = {"category": "trade", **options}
    data = prepare(make_table(600, 0) if table is None else table, folder / "data", **options)
    experiment = {"data": data.folder.uri, "methods": ["erm"], "model": {"name": model}}
    experiment |= {"training": {"steps": 20, "evaluations": 1}, "search": {"trials": 1, "seeds": 0}}
    tune_here(experiment, folder / "run", overrides={"decision.calibrate": True})
    return folder / "run", {feature.kind for feature in data.manifest.preprocessing.features}


def feed(session, table):
    """As docs/export.md has it."""
    if "opened" in table:
        table = table.assign(opened=(table["opened"] - pd.Timestamp(0)).dt.total_seconds())
    types = {"tensor(double)": float, "tensor(string)": object}
    return {i.name: table[i.name].to_numpy(types[i.type]) for i in session.get_inputs()}


@pytest.mark.parametrize(("model", "classes"), [("trees", 2), ("trees", 3), ("mlp", 2)])
def test_the_graph_gives_predicts_answers_from_raw_columns(tmp_path, model, classes):
    table = make_table(600, 0)
    table.loc[table.query(f"children < {classes} - 2").index[::2], "repaid"] = "Partly"
    run, kinds = train(tmp_path, model, table)
    assert kinds == {"number", "date", "category", "words"}
    new = make_table(200, 1)
    new.loc[:9, "branch"], new.loc[10:14, "trade"] = "Oslo", "smith"
    new.loc[20:29, "branch"], new.loc[30:39, "branch"] = "  zürich ", None
    new.loc[35:39, "trade"] = ""
    new.loc[40:49, ["children", "opened", "note"]] = None
    new.loc[50:54, "yearly income"], new.loc[60:69, "note"] = np.inf, "NO,Late贷款"
    predictor = ray_ood.load(run)
    expected = predictor.predict(new)

    file = ray_ood.export(run, out=tmp_path / "model.onnx", inputs="columns")
    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file)
    _, probabilities, prediction, unseen = session.run(None, feed(session, new))
    np.testing.assert_allclose(probabilities, expected.filter(like="probability_"), atol=1e-5)
    assert [predictor.classes[code] for code in prediction] == expected["prediction"].tolist()
    assert np.flatnonzero(unseen).tolist() == list(range(15))
    (alone,) = session.run(["probabilities"], feed(session, new[35:36]))
    np.testing.assert_allclose(alone, probabilities[35:36], atol=1e-6)

    if model == "trees":
        session = onnxruntime.InferenceSession(ray_ood.export(run, out=tmp_path / "encoded.onnx"))
        (encoded,) = session.run(["probabilities"], {"features": predictor.inputs(new)})
        np.testing.assert_allclose(encoded, probabilities, atol=1e-6)


def test_the_graph_reads_what_pandas_makes_of_codes_and_gaps(tmp_path):
    table = make_table(600, 0)
    is_repaid = (table["repaid"] == "Yes") ^ (table.index % 5 == 0)
    table["trade"] = np.where(is_repaid, "02134", "94110")
    table["branch"] = np.where(table.index % 2, "Lyon", "Oslo")
    table["note"] = table["note"] + np.where(is_repaid, " none İzmir", "")
    run, _ = train(tmp_path, "mlp", table)
    new = table[:40].assign(trade=table["trade"].astype(int), branch=table["branch"] + "\xa0")
    new.loc[:9, "note"] = None
    file = ray_ood.export(run, out=tmp_path / "model.onnx", inputs="columns")
    session = onnxruntime.InferenceSession(file)
    (probabilities,) = session.run(["probabilities"], feed(session, new))
    expected = ray_ood.load(run).predict(new).filter(like="probability_")
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)


def test_a_graph_that_would_keep_a_dropped_phrase_is_refused(tmp_path):
    run, _ = train(tmp_path, "trees", drop="note~in full")
    with pytest.raises(UserError, match=r"without the phrase 'in full'.*Leave out --inputs"):
        ray_ood.export(run, out=tmp_path / "model.onnx", inputs="columns")
    assert not (tmp_path / "model.onnx").exists()


def test_the_graph_gives_predicts_answers_on_adults_raw_test_rows(real_data, tmp_path):
    names = "age work weight school years married job family race sex gain loss hours country y"
    options = {"label": "y", "attribute": "sex", "columns": names.split()}
    data = ray_ood.prepare("table", source=real_data("adult"), out=tmp_path / "data", **options)
    short = {"model.name": "trees", "training.steps": 30, "search.trials": 1, "search.seeds": 0}
    tune_here(data, run := tmp_path / "run", ["rcsv"], short)
    file = real_data("adult") / "adult.test"
    rows = pd.read_csv(file, names=names.split(), skiprows=1)
    rows.loc[::100, "country"], rows.loc[1::100, ["hours", "job"]] = " Atlantis", None
    expected = ray_ood.load(run).predict(rows)
    graph = ray_ood.export(run, out=tmp_path / "model.onnx", inputs="columns")
    session = onnxruntime.InferenceSession(graph)
    _, probabilities, prediction, unseen = session.run(None, feed(session, rows))
    np.testing.assert_allclose(probabilities, expected.filter(like="probability_"), atol=1e-5)
    assert ((expected["prediction"] == ">50K") == prediction).all() and unseen[::100].all()
