"""Attributes that are made from a column, phrases that are cut out, and rows' weights."""

import numpy as np
import pyarrow as pa
import pytest

import ray_ood
from ray_ood import UserError
from ray_ood.data.labels import Labels
from ray_ood.data.sampling import Plan, row_probabilities
from ray_ood.tables.phrases import cut, holds
from tests.own_data import make_loans, prepare


def by_row(dataset, field):
    """The values of all splits, in the order of the table's rows."""
    rows = []
    for split in dataset.manifest.splits:
        lines = [
            int(n.rpartition(":")[2]) for n in dataset.columns(split, ["name"])["name"].to_pylist()
        ]
        rows += zip(lines, getattr(dataset.labels(split), field).tolist(), strict=True)
    return [value for _, value in sorted(rows)]


def test_bins_hold_their_lower_edge_and_take_the_column_out_of_the_inputs(tmp_path):
    loans = make_loans().assign(age=[24.9, 25, 64.9, 65, None, 70] * 20)
    data = prepare(loans, tmp_path / "bins", attribute="AGE:25,65")
    assert data.manifest.attributes == ["under 25", "25 to under 65", "65 or more"]
    assert by_row(data, "attribute") == [0, 1, 1, 2, -1, 2] * 20
    assert "age" not in data.manifest.preprocessing.needed
    both = prepare(loans, tmp_path / "both", attribute="age:25,65", attribute_as_input=True)
    assert "age" in both.manifest.preprocessing.needed


def test_gaps_make_an_attribute_of_a_column_that_may_stay_an_input_or_be_dropped(tmp_path):
    loans = make_loans()
    for name, drop in (("kept", []), ("dropped", ["yearly income"])):
        data = prepare(loans, tmp_path / name, attribute="yearly income:missing", drop=drop)
        assert by_row(data, "attribute") == loans["yearly income"].isna().astype(int).tolist()
        assert ("yearly income" in data.manifest.preprocessing.needed) == (not drop)


def test_a_phrase_matches_whole_words_in_any_case_and_is_no_pattern():
    texts = pa.array(
        ["Good. SENT from  my phone", "absent from my", "sent from myself", None, "a.b"]
    )
    assert holds(texts, "sent from my").tolist() == [True, False, False, False, False]
    assert holds(pa.array(["a.b", "axb"]), "a.b").tolist() == [True, False]
    assert cut(texts, "sent from my").to_pylist() == ["Good. phone", *texts.to_pylist()[1:]]


@pytest.mark.slow
def test_predict_cuts_a_dropped_phrase_out_too(tmp_path):
    loans = make_loans(300)
    words = np.random.default_rng(0).choice(["fine", "late", "good", "slow", "bad"], (300, 6))
    plain = [" ".join(row) for row in words]
    marked = [
        f"{text} {'good loan' * (y == 'Yes')}"
        for text, y in zip(plain, loans["repaid"], strict=True)
    ]
    data = prepare(loans.assign(note=marked), tmp_path / "data", drop="note~good loan")
    ray_ood.train(
        data.folder.uri, method="erm", out=tmp_path / "run", overrides=["training.steps=20"]
    )
    model = ray_ood.load(tmp_path / "run")
    assert "note" in model.columns
    np.testing.assert_array_equal(*(model.inputs(loans.assign(note=n)) for n in (plain, marked)))
    assert model.predict(loans.assign(note=marked))["note"].tolist() == marked


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attribute": "children:2,1"}, "numbers in rising order"),
        ({"attribute": "children:9"}, "every row is 'under 9'"),
        ({"attribute": "childen:2"}, "Did you mean 'children'"),
        ({"attribute": "yearly income"}, "Bin it by giving the edges, as in 'yearly income:"),
        ({"attribute": "repaid~yes"}, "is the label"),
        ({"drop": "branch~Paris"}, "nothing to cut out"),
        ({"weight": "yearly income"}, "A weight must be"),
    ],
)
def test_a_mistake_is_named(options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        prepare(make_loans(), tmp_path, **options)


def test_weights_are_stored_and_rows_of_weight_zero_left_out(tmp_path):
    loans = make_loans()
    data = prepare(loans, tmp_path, weight="children")
    assert by_row(data, "weight") == [n for n in loans["children"] if n]
    assert "children" not in data.manifest.preprocessing.needed


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [("uniform", [0.1, 0.3, 0.2, 0.4]), ("class_balanced", [1 / 8, 3 / 8, 1 / 6, 1 / 3])],
)
def test_a_sampler_draws_by_weight(sampler, expected):
    labels = Labels(np.array([0, 0, 1, 1]), None, None, "ny", weight=np.array([1.0, 3, 2, 4]))
    assert row_probabilities(sampler, labels) == pytest.approx(expected)
    rows = Plan([sampler], labels, 20_000, seed=0, stage=0).rows(0)
    assert np.bincount(rows) / len(rows) == pytest.approx(expected, abs=0.012)
