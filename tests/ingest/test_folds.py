"""Which rows each fold gets, and how a table's columns are coded for it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ray_ood import UserError
from ray_ood.config.folds import FoldSettings
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.ingest.folds import Cutter
from ray_ood.ingest.pool import Pool
from ray_ood.io.storage import Folder
from tests.own_data import make_sites, prepare_sites


def folds_of(dataset, **settings):
    pool = Pool(dataset)
    return pool, Cutter(pool, FoldSettings(**settings), seed=0).folds()


def test_a_count_tests_each_row_once_and_keeps_entities_and_copies_whole(tmp_path):
    frame = make_sites(200).assign(patient=lambda f: [f"P{n // 2}" for n in range(len(f))])
    copies = frame[:40].assign(patient=[f"Q{n}" for n in range(40)])
    frame = pd.concat([frame, copies], ignore_index=True)
    pool, folds = folds_of(prepare_sites(frame, tmp_path, entity="patient"), count=5)
    rows = frame.iloc[pool.values["row"].to_numpy()]
    tested = np.concatenate([cut.splits["test"] for cut in folds.values()])
    assert sorted(tested) == list(range(240))
    for cut in folds.values():
        parts = [rows.iloc[members] for members in cut.splits.values()]
        assert sum(map(len, parts)) == 240 and 40 <= len(parts[2]) <= 56
        for column in ("patient", "x"):
            assert sum(part[column].nunique() for part in parts) == frame[column].nunique()


def test_a_fold_leaves_out_the_other_rows_of_its_test_entities(tmp_path):
    frame = make_sites().assign(patient=lambda f: [f"P{min(n, 140)}" for n in range(len(f))])
    dataset = prepare_sites(frame, tmp_path, environment="site", entity="patient")
    pool, folds = folds_of(dataset, by="environment")
    rows, east = frame.iloc[pool.values["row"].to_numpy()], folds["east"]
    assert len(east.splits["test"]) == (frame["site"] == "east").sum()
    assert east.left_out == (frame["site"][140:] != "east").sum() > 0
    for split in ("train", "validation"):
        assert "P140" not in set(rows.iloc[east.splits[split]]["patient"])


def test_many_environments_are_dealt_whole_into_a_count_of_folds(tmp_path):
    frame = make_sites(400).assign(site=[f"site {n % 40}" for n in range(400)])
    dataset = prepare_sites(frame, tmp_path, environment="site")
    with pytest.raises(UserError, match=r"Add folds\.count=5"):
        folds_of(dataset, by="environment")
    pool, folds = folds_of(dataset, by="environment", count=4)
    for cut in folds.values():
        tested, trained = (set(pool.labels.environment[cut.splits[s]]) for s in ("test", "train"))
        assert len(tested) == 10 and not tested & trained


def test_texts_that_differ_only_in_case_are_not_trained_on_when_one_is_tested(tmp_path):
    texts = [f"review {number}" for number in range(58)] + ["REVIEW  0", "review 1"]
    inputs = Inputs(kind="text", views={"text": (1,)})
    description = Description(name="t", inputs=inputs, classes=["a", "b"], environments=["x", "y"])
    parts = zip(("train", "validation", "test"), np.split(np.arange(60), 3), strict=True)
    rows = [
        Rows(split, list(map(str, n)), {"text": [texts[i] for i in n]}, n % 2, None, n // 30)
        for split, n in parts
    ]
    pool, folds = folds_of(
        write_dataset(Source(description, rows), Folder.at(tmp_path / "all")), by="environment"
    )
    written, seen = pool.write(folds["y"].splits, Folder.at(tmp_path / "y")), {}
    for split in ("train", "validation"):
        table = written.columns(split, ["name", "text"])
        seen |= dict(zip(table["name"].to_pylist(), table["text"].to_pylist(), strict=True))
    assert seen == {str(number): texts[number] for number in range(2, 30)}


def test_codes_fitted_again_to_the_same_rows_are_those_of_prepare(tmp_path):
    frame = make_sites(300).assign(
        opened=pd.date_range("2020-01-01", periods=300, freq="4D").strftime("%d/%m/%Y"),
        price=lambda f: [f"${n % 17}.50" if n % 9 else None for n in range(len(f))],
        comment=lambda f: [f"the {k} plan was fine on day {n}" for n, k in enumerate(f["kind"])],
    )
    dataset = prepare_sites(frame, tmp_path / "data")
    kinds = {feature.kind for feature in dataset.manifest.preprocessing.features}
    assert kinds == {"number", "date", "category", "words"}
    pool = Pool(dataset)
    splits = {split: pool.rows_of(split) for split in dataset.manifest.splits}
    again = pool.write(splits, Folder.at(tmp_path / "again"))
    assert again.manifest.fingerprint == dataset.manifest.fingerprint


def test_a_table_without_its_values_is_refused_and_so_is_one_without_environments(tmp_path):
    dataset = prepare_sites(make_sites(), tmp_path)
    with pytest.raises(UserError, match="needs two environments or more"):
        folds_of(dataset, by="environment")
    older = replace(dataset, manifest=dataset.manifest.model_copy(update={"values": None}))
    with pytest.raises(UserError, match="Prepare the table again"):
        Pool(older)


@pytest.mark.parametrize("options", [{"time": "day"}, {"time_order": True}])
def test_a_table_that_is_split_by_time_is_refused(options, tmp_path):
    dataset = prepare_sites(make_sites().assign(day=np.arange(150) // 5), tmp_path, **options)
    for settings in ({"by": "environment"}, {"count": 3}):
        with pytest.raises(UserError, match="is split by time"):
            folds_of(dataset, **settings)


@pytest.mark.parametrize("in_training", [False, True])
def test_a_fold_trains_with_attributes_only_if_the_dataset_does(in_training, tmp_path):
    inputs = Inputs(kind="features", views={"features": (1,)})
    description = Description(name="t", inputs=inputs, classes=["a", "b"], attributes=["x", "y"])
    rows = []
    for split, n in zip(("train", "validation", "test"), np.arange(60).reshape(3, 20), strict=True):
        attribute = n // 2 % 2 if in_training or split != "train" else None
        rows.append(Rows(split, list(map(str, n)), {"features": n[:, None]}, n % 2, attribute))
    dataset = write_dataset(Source(description, rows), Folder.at(tmp_path / "all"))
    pool, folds = folds_of(dataset, count=2)
    written = pool.write(folds["1"].splits, Folder.at(tmp_path / "1"))
    known = [written.labels(split).attribute is not None for split in dataset.manifest.splits]
    assert known == [in_training, True, True]
