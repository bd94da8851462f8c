"""`audit` never passes a bad model: it judges every row, and the model that was named."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as sk
from typer.testing import CliRunner

import ray_ood
from ray_ood import UserError
from ray_ood.cli import app
from ray_ood.models.decision import Decision


def table(columns, *rows):
    """Each row begins with the number of its copies."""
    copies = [row[1:] for row in rows for _ in range(row[0])]
    return pd.DataFrame(copies, columns=columns.split())


def audit(rows, **options):
    return ray_ood.audit(rows, label="y", **options)


def groups(metrics):
    return {(g["label"], g["attribute"]): (g["n"], g["accuracy"]) for g in metrics["groups"]}


def command(rows, options, tmp_path):
    rows.to_csv(tmp_path / "rows.csv", index=False)
    line = ["audit", str(tmp_path / "rows.csv"), "--label", "y", *options.split()]
    return CliRunner().invoke(app, line)


@pytest.mark.parametrize("pair", [("042", "0042"), ("3.2", "3.20"), ("Bb", "bb"), ("1e3", "1000")])
def test_codes_that_look_alike_stay_apart(pair):
    a, b = pair
    rows = table("y prediction", (4, a, b), (4, b, a), (2, "X9", "X9"))
    assert audit(rows)["accuracy"] == 0.2
    rows = table("y g prediction", (9, "n", a, "n"), (1, "n", b, "y"), (2, "y", a, "y"))
    assert groups(audit(rows, attribute="g"))["n", b] == (1, 0)


def test_a_prediction_is_not_taken_for_a_code_that_it_resembles():
    assert audit(table("y prediction", (3, "042", "42"), (1, "77", "77")))["accuracy"] == 0.25


def test_each_join_is_counted_on_standard_error_also_with_json(tmp_path):
    rows = table("y prediction", (3, "moth", "MOTH"), (2, "wasp", "wasp"))
    done = command(rows, "--json", tmp_path)
    assert json.loads(done.stdout)["accuracy"] == 1
    assert "In prediction, read 'MOTH' as 'moth' in 3 row(s)." in done.stderr
    assert json.loads(command(rows, "--json --exact y", tmp_path).stdout)["accuracy"] == 0.4


def test_two_spellings_that_a_model_predicts_may_be_two_classes(tmp_path):
    rows = table("y prediction", (8, "March", "march"), (2, "march", "March"), (5, "walk", "walk"))
    with pytest.raises(UserError, match=r"--exact y .* --ignore-case y"):
        audit(rows)
    assert audit(rows, exact="y")["accuracy"] == 1 / 3
    assert command(rows, "--ignore-case y --min-worst-group 100", tmp_path).exit_code == 0


def test_missing_labels_are_left_out_and_counted(tmp_path):
    rows = table("y prediction", (5, "0", "0"), (5, "1", "1"), (3, "NA", "1"), (2, "9", "0"))
    metrics = json.loads(command(rows, "--unknown 9 --json", tmp_path).stdout)
    assert (metrics["n"], metrics["unlabelled"], metrics["accuracy"]) == (10, 5, 1)


def test_a_missing_label_that_the_model_predicts_may_be_a_class():
    rows = table("y prediction", (4, "red", "red"), (4, "blue", "blue"), (4, "?", "red"))
    rows.loc[11, "prediction"] = "?"
    with pytest.raises(UserError, match=r"--exact y .* --unknown '\?'"):
        audit(rows)
    assert (audit(rows, exact="y")["worst_class"], audit(rows, unknown="?")["n"]) == (0.25, 8)


def test_a_gate_does_not_vouch_for_a_site_without_labels(tmp_path):
    rows = table("y g prediction", (20, 0, "a", 0), (20, 1, "a", 1), (12, None, "b", 1))
    assert audit(rows, attribute="g")["n"] == 40
    with pytest.raises(UserError, match="Of the 12 rows of 'b', 12 have no y"):
        audit(rows, attribute="g", min_worst_group=90)
    gate = "--attribute g --min-worst-group 90 --skip-unlabelled"
    assert command(rows, gate, tmp_path).exit_code == 0


def test_rows_without_an_attribute_are_a_group(tmp_path):
    right = [(4, y, g, "f", y) for y in (0, 1) for g in ("a", "unknown")]
    rows = table("y g h prediction", *right, (2, 0, None, "f", 1), (3, 1, "a", None, 1))
    assert command(rows, "--attribute g --min-worst-group 50", tmp_path).exit_code == 1
    assert groups(audit(rows, attribute="g"))["0", "(unknown)"] == (2, 0)
    both = groups(audit(rows, attribute=["g", "h"]))
    assert (both["0", "g=(unknown), h=f"], both["1", "g=a, h=unknown"]) == ((2, 0), (3, 1))


def test_a_gate_of_one_asks_for_every_row():
    rows = table("y prediction", (199, 0, 0), (1, 0, 1), (5, 1, 1))
    assert not audit(rows, min_worst_group=1)["passed"]


@pytest.mark.parametrize(
    ("ours", "theirs"), [((-1, 1), (0, 1)), ((0, 1), (1, -1)), ((1, 2), (0, 1))]
)
def test_two_codings_that_overlap_are_refused(ours, theirs):
    rows = table("y prediction", (3, ours[0], theirs[0]), (3, ours[1], theirs[1]))
    with pytest.raises(UserError, match=f"coded as '{ours[0]}', '{ours[1]}', and prediction as"):
        audit(rows)
    metrics = audit(rows, exact="prediction")
    assert metrics["accuracy"] == (metrics["sensitivity"] + metrics["specificity"]) / 2 <= 0.5


def with_class_label(path, names, **columns):
    data = pa.table(columns)
    features = {"y": {"names": names, "_type": "ClassLabel"}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(data.replace_schema_metadata(about), path)
    return path


@pytest.mark.parametrize("spelt", [[0, 1, 2], ["LABEL_0", "LABEL_1", "LABEL_2"], list("zmq")])
def test_a_class_label_is_matched_by_number_or_by_name(spelt, tmp_path):
    predicted = [spelt[code] for code in (0, 2, 2, 1, 0)]
    file = with_class_label(
        tmp_path / "a.parquet", list("zmq"), y=[0, 0, 2, 2, -1], prediction=predicted
    )
    metrics = audit(file, positive=2)
    assert groups(metrics) == {("z", None): (2, 0.5), ("q", None): (2, 0.5)}
    assert metrics["positive"] == "q"


def test_a_class_label_whose_names_are_other_numbers_is_not_guessed_at(tmp_path):
    def stars(predicted):
        file = tmp_path / "a.parquet"
        return audit(with_class_label(file, list("123"), y=[0, 1, 2], prediction=predicted))

    assert stars([0, 1, 2])["accuracy"] == stars([1, 2, 3])["accuracy"] == 1
    with pytest.raises(UserError, match="or their numbers from 0"):
        stars([1, 2, 2])


RISK = table("y risk", (3, 0, 0.2), (1, 0, 0.6), (4, 1, 0.9))


@pytest.mark.parametrize("name", ["lgbm_3.0", "fold_0", "run 0", "v1.0", "p_not_0"])
def test_a_number_in_a_scores_name_is_no_class(name):
    assert audit(RISK.rename(columns={"risk": name}), score=name, positive=1)["accuracy"] == 7 / 8


@pytest.mark.parametrize("name", ["p_0", "P(y=0)", "lgbm_prob_0", ".pred_0", "prob.0", "0"])
def test_a_scores_name_that_clearly_means_a_class_is_followed(name):
    metrics = audit(RISK.assign(**{name: 1 - RISK["risk"]}), score=name, positive=1)
    assert (metrics["accuracy"], metrics["sensitivity"]) == (7 / 8, 1)


def test_a_scores_name_that_may_mean_the_other_class_needs_positive():
    words = RISK.assign(y=RISK["y"].map({0: "fine", 1: "spam"}))
    for rows, name in ((RISK, "score_0"), (words, "p_not_spam")):
        with pytest.raises(UserError, match="--positive"):
            audit(rows.rename(columns={"risk": name}), score=name)


def test_a_class_that_only_the_scores_have_can_be_predicted():
    rows = table(
        "y p_ant p_bee p_honey_bee",
        *[(2, "ant", 0.7, 0.2, 0.1), (2, "bee", 0.1, 0.8, 0.1), (4, "bee", 0.1, 0.3, 0.6)],
    )
    metrics = audit(rows, score=["p_ant", "p_bee", "p_honey_bee"])
    assert (metrics["accuracy"], metrics["worst_class"]) == (0.5, 1 / 3)
    for some in (["p_ant", "p_bee"], ["p_ant"]):
        with pytest.raises(UserError, match=r"add up to 1 only with .*'p_honey_bee'"):
            audit(rows, score=some)


def two_models(classes):
    """A `prediction` that is always right, beside another model's probabilities."""
    draws = np.random.default_rng(0)
    y, probabilities = np.arange(120) % classes, softmax(draws.normal(size=(120, classes)), 1)
    return pd.DataFrame(probabilities).add_prefix("probability_").assign(y=y, prediction=y)


@pytest.mark.parametrize("constant", [False, True])
def test_a_named_score_is_not_passed_on_another_models_predictions(constant):
    rows = two_models(2).rename(columns={"probability_1": "risk"})
    rows = rows.assign(risk=0.5) if constant else rows
    with pytest.raises(UserError, match=r"--prediction prediction.*--threshold"):
        audit(rows, score="risk", min_worst_group=80)
    assert not audit(rows, score="risk", threshold=0.5, min_worst_group=80)["passed"]
    assert audit(rows, score="risk", prediction="prediction", min_worst_group=80)["passed"]


@pytest.mark.parametrize("classes", [2, 4])
def test_probabilities_are_not_mixed_with_another_models_predictions(classes):
    rows = two_models(classes)
    with pytest.raises(UserError, match="may come from two models"):
        audit(rows)
    alone = audit(rows, prediction="prediction")
    assert (alone["accuracy"], alone["auroc"]) == (1, None)
    if classes > 2:
        assert audit(rows, score=list(rows)[:classes])["accuracy"] < 0.4
        with pytest.raises(UserError, match="may come from two models"):
            audit(rows, score="probability_1", min_worst_group=80)


@pytest.mark.parametrize("decimals", [2, 15])
@pytest.mark.parametrize(
    "decision",
    [Decision(positive=1, threshold=0.1, bias=(0, 0)), Decision(scale=0.7, bias=(2, 0, -1))],
)
def test_our_own_predictions_need_not_have_the_largest_probability(decision, decimals):
    draws, classes = np.random.default_rng(0), len(decision.bias)
    y = draws.integers(classes, size=400)
    logits = draws.normal(size=(400, classes)) + 2 * np.eye(classes)[y]
    probabilities, predicted = decision.probabilities(logits), decision.decide(logits)
    rows = pd.DataFrame(probabilities.round(decimals)).add_prefix("probability_")
    metrics = audit(rows.assign(y=y, prediction=predicted))
    assert (predicted != probabilities.argmax(1)).sum() > 20
    assert metrics["accuracy"] == (predicted == y).mean() and metrics["auroc"] > 0.8


NAMES = [["0", "1"], ["07", "007", "7"], ["1.1", "1.10", "2"], ["ok", "né", "a b", "=1"]]


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(NAMES), st.integers(0, 2**16), st.sampled_from([0, 0.2]), st.integers(1, 2))
def test_an_audit_agrees_with_pandas_and_scikit_learn(names, seed, gaps, attributes):
    draws, count, by = np.random.default_rng(seed), len(names), ["g", "h"][:attributes]
    y = np.append(np.arange(count), draws.integers(count, size=60))
    # Whole logits make ties, which AUROC and average precision must count as scikit-learn does.
    p = softmax(draws.integers(3, size=(len(y), count)) + np.eye(count)[y], 1).round(12)
    rows = pd.DataFrame(p, columns=[f"p_{name}" for name in names]).assign(y=np.take(names, y))
    for column, values in (("g", ["1.5", "1.50"]), ("h", ["x", "y", "z"])):
        rows[column] = np.where(draws.random(len(y)) < gaps, None, draws.choice(values, len(y)))
    predicted = p.argmax(1)
    rows["prediction"] = np.take(names, predicted)
    kept = (draws.random(len(y)) >= gaps) | (np.arange(len(y)) < count)
    rows.loc[~kept, "y"] = None

    metrics = audit(rows, attribute=by, score=list(rows)[:count])
    rows, y, p, predicted = rows[kept], y[kept], p[kept], predicted[kept]
    cells = rows.assign(hit=y == predicted).groupby(["y", *by], dropna=False)["hit"]
    assert sorted(groups(metrics).values()) == sorted(zip(cells.size(), cells.mean(), strict=True))
    hot, judged = np.eye(count)[y], slice(1, 2) if count == 2 else slice(None)
    precisions = [
        np.mean([hot[p[:, k] >= own, k].mean() for own in p[y == k, k]]) for k in range(count)
    ]
    expected = {
        "worst_group": cells.mean().min(),
        "accuracy": sk.accuracy_score(y, predicted),
        "sensitivity": sk.recall_score(y, predicted, average=None)[judged].mean(),
        "auroc": sk.roc_auc_score(hot[:, judged], p[:, judged]),
        "average_precision": np.mean(precisions[judged]),
        "brier": np.square(p - hot)[:, judged].sum(1).mean(),
        "loss": sk.log_loss(y, p),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_many_score_columns_are_read_in_pieces(form, tmp_path, monkeypatch):
    monkeypatch.setattr("ray_ood.auditing.model._IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr("ray_ood.tables.grid.chunk_rows", lambda columns: 64)
    draws, y = np.random.default_rng(0), np.arange(200) % 40
    p = softmax(draws.normal(size=(200, 40)) + 2 * np.eye(40)[y], 1)
    rows, file = pd.DataFrame(p).add_prefix("probability_").assign(y=y), tmp_path / f"a.{form}"
    getattr(rows, f"to_{form}")(file, index=False)
    metrics = audit(file)
    assert metrics["accuracy"] == (p.argmax(1) == y).mean()
    assert metrics["auroc"] == pytest.approx(sk.roc_auc_score(y, p, multi_class="ovr"))
    rows.loc[150, "probability_37"] = None
    getattr(rows, f"to_{form}")(file, index=False)
    with pytest.raises(UserError, match=r"(line 152|row 151): probability_37 is empty"):
        audit(file)
