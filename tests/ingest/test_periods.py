"""Splits and periods by time."""

import numpy as np
import pandas as pd
import pytest

import ray_ood
from ray_ood import UserError
from tests.own_data import make_loans, prepare
from tests.support import tune_here


def rows_of(dataset, table):
    """The table with each kept row's `split` and `period`."""
    parts = []
    for split in dataset.manifest.splits:
        names = dataset.columns(split, ["name"])["name"].to_pylist()
        periods = np.array(dataset.manifest.environments)[dataset.labels(split).environment]
        places = [int(name.rpartition(":")[2]) - 1 for name in names]
        parts.append(table.iloc[places].assign(split=split, period=periods))
    return pd.concat(parts)


@pytest.mark.parametrize("spelling", [None, "%d/%m/%Y", "%Y%m%d"])
def test_the_latest_rows_are_held_out_and_periods_follow_one_another(spelling, tmp_path):
    table = make_loans(400)
    days = pd.to_datetime(table["opened"])
    source = table.assign(opened=days.dt.strftime(spelling)) if spelling else table
    data = prepare(source, tmp_path, time="opened")
    rows = rows_of(data, table.assign(opened=days))
    sizes = rows["split"].value_counts()[["train", "validation", "test"]]
    assert sizes.tolist() == pytest.approx([280, 60, 60], abs=2)
    spans = rows.groupby("period").agg({"opened": ["min", "max"], "split": "unique"}).to_numpy()
    assert [[*own] for own in spans[:, 2]] == [["train"]] * 4 + [["validation"]] + [["test"]] * 3
    assert (spans[:-1, 1] < spans[1:, 0]).all()
    assert "opened" not in data.manifest.preprocessing.needed
    assert str(days.min().year) in data.manifest.environments[0]


def test_each_split_gets_a_year_however_uneven_they_are(tmp_path):
    table = make_loans(400).assign(year=[2020] * 380 + [2021] * 10 + [2022] * 10)
    data = prepare(table, tmp_path / "data", time="year")
    assert data.manifest.environments == [f"period {n + 1} ({2020 + n})" for n in range(3)]
    assert [data.rows(split) for split in data.manifest.splits] == [380, 10, 10]


def test_an_entity_stays_in_its_earliest_split(tmp_path):
    table = make_loans(400).assign(customer_id=np.r_[0:380, 0:20])
    data = prepare(table, tmp_path, time_order=True, entity="customer_id")
    assert rows_of(data, table).index.sort_values().tolist() == list(range(380))
    assert "Left out 20 validation and test rows" in " ".join(data.manifest.warnings)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"time": "opened", "draw_splits": True}, "--time and --draw-splits both give the splits"),
        ({"time": "yearly income"}, "needs each row's time"),
        ({"time": "branch"}, "holds dates"),
        ({"time": "half"}, "only 2 different time"),
        ({"time_order": True, "entity": "children"}, "has earlier rows too"),
    ],
)
def test_what_gives_no_order_is_refused(options, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        prepare(make_loans(200).assign(half=np.arange(200) // 100), tmp_path, **options)


@pytest.mark.slow
def test_the_page_gives_each_test_period_and_predict_needs_no_time(tmp_path):
    table = make_loans(400)
    data = prepare(table, tmp_path / "data", time="opened")
    short = {"model.name": "trees", "training.steps": 4, "search.trials": 1, "search.seeds": 0}
    results = tune_here(data.folder.uri, run := tmp_path / "run", ["mixup"], short)
    section = (run / "report.html").read_text().partition("Test accuracy by environment")[2]
    periods = results["methods"]["mixup"]["test"]["environments"]
    assert len(periods) == 3
    for period in periods:
        assert period["environment"] in section and f">{100 * period['accuracy']:.1f}" in section
    assert len(ray_ood.predict(run, table.drop(columns="opened"))) == 400
