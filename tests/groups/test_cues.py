"""Cues are found in rows alone, so no model is trained here."""

import math
import shlex

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ray_ood
from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.groups.cues.base import gain
from ray_ood.groups.cues.columns import Column
from ray_ood.groups.cues.search import draw_sample, find_cues
from ray_ood.io.storage import Folder

ROWS = 400
WORDS = ["my", "from", "plot", "cast", "long", "slow", "warm", "odd", "the", "film", "of", "it"]


def planted(agreement=0.9, rows=ROWS):
    draws = np.random.default_rng(0)
    label = draws.integers(2, size=rows)
    return draws, label, (label == 1) == (draws.random(rows) < agreement)


def sentences(draws):
    return np.array([" ".join(draws.choice(WORDS, 7)) + " ." for _ in range(ROWS)], object)


def prepared(folder, rows, **options):
    uri = ray_ood.prepare("table", source=pd.DataFrame(rows), label="y", out=folder, **options)
    return Dataset.open(Folder.at(uri))


def cues_of(dataset, attribute=None):
    sample = draw_sample(dataset)
    return sample, find_cues(sample, {}, attribute and attribute(sample)).cues


def pixels(folder, images, label):
    inputs = Inputs(kind="pixels", views={"pixels": images.shape[1:]})
    parts = {"train": slice(300), "validation": slice(300, 380), "test": slice(380, None)}
    names = np.arange(len(label)).astype(str)
    chunks = [Rows(s, list(names[p]), {"pixels": images[p]}, label[p]) for s, p in parts.items()]
    source = Source(Description(name="own", inputs=inputs, classes=["a", "b"]), chunks)
    return write_dataset(source, Folder.at(folder))


def test_the_gain_is_the_rows_times_the_mutual_information():
    by_hand = 100 * (math.log(2) + 0.9 * math.log(0.9) + 0.1 * math.log(0.1))
    assert gain(np.array([[45, 5], [5, 45]])) == pytest.approx(by_hand)
    assert gain(np.array([[30, 10], [60, 20]])) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    "phrase",
    ["Sent from my iPhone", "!!", "it's $5 (or `less`), we say", "来自我的手机", "धन्यवाद जी"],
)
def test_a_phrase_is_named_whole_and_its_flag_cuts_out_nothing_else(tmp_path, phrase):
    draws, label, has = planted()
    plain = sentences(draws)
    rows = {"review": np.where(has, plain + f" {phrase}", plain), "y": label}
    sample, cues = cues_of(prepared(tmp_path / "with", rows, text="review"))
    assert [(cue.kind, cue.name) for cue in cues] == [("phrase", phrase)]
    assert sample.class_of(cues[0].holds) == 1
    option, value = shlex.split(cues[0].flags["drop"])
    assert option == "--drop"
    after, left = cues_of(prepared(tmp_path / "cut", rows, text="review", drop=value))
    assert left == []
    assert set(after.inputs()[:, 0]) <= set(plain)
    assert set(cues[0].without(np.flatnonzero(cues[0].holds))[:, 0]) <= set(plain)


def test_a_texts_length_is_a_cue(tmp_path):
    draws, label, has = planted()
    texts = [" ".join(map(str, draws.integers(10**5, 10**6, 5 + 4 * long))) for long in has]
    _, cues = cues_of(prepared(tmp_path, {"note": texts, "y": label}, text="note"))
    assert [(cue.kind, cue.column) for cue in cues] == [("length", "note")]


def table_columns(draws, has):
    days = np.where(has, 200, 0) + draws.integers(200, size=ROWS)
    middle = np.where(draws.random(ROWS) < 0.5, 0, 60) + 30 * draws.random(ROWS)
    return {
        "office is one of ": np.array(list("ABCDEF"))[2 * draws.integers(3, size=ROWS) + has],
        "office is missing": np.where(has, np.nan, draws.normal(size=ROWS)),
        "office ": 40 + 30 * (has + draws.random(ROWS)),
        "30 <= office < 60": np.where(has, 30 + 30 * draws.random(ROWS), middle),
        'office has "': np.where(has, sentences(draws) + " kind regards", sentences(draws)),
        "office  ": (np.datetime64("2020-01-01") + days).astype(str),
    }


@pytest.mark.parametrize("place", range(6))
def test_a_columns_cue_means_the_planted_rows_and_each_of_its_flags_runs(tmp_path, place):
    draws, label, has = planted()
    start, values = list(table_columns(draws, has).items())[place]
    rows = {"size": draws.normal(size=ROWS) + label / 2, "office": values, "y": label}
    rows |= {"part": np.repeat(["train", "validation", "test"], [300, 60, 40])}
    sample, (first, *_) = cues_of(prepared(tmp_path / "data", rows, split="part"))
    assert first.column == "office"
    assert first.condition.name.startswith(start.replace("  ", " "))
    # Either side of one edge describes the same cue.
    assert abs((first.holds == has[: len(sample)]).mean() - 0.5) > 0.48
    for key, flag in first.flags.items():
        options = {key: shlex.split(flag)[1::2]}
        acted = prepared(tmp_path / key, rows, split="part", **options)
        if key == "drop":
            assert all(cue.column != "office" for cue in cues_of(acted)[1])
        else:
            groups = acted.labels("train").attribute
            assert pd.Series(first.holds[sample.train]).groupby(groups).nunique().max() == 1


def test_columns_of_noise_give_no_cue(tmp_path):
    draws, label, _ = planted()
    rows = {f"x{n}": draws.normal(size=ROWS) for n in range(30)}
    rows |= {f"c{n}": draws.choice(WORDS, ROWS) for n in range(10)}
    assert cues_of(prepared(tmp_path, rows | {"y": label}))[1] == []


def test_a_column_that_stands_in_for_the_attribute_is_listed(tmp_path):
    draws, label, _ = planted()
    sex = draws.choice(["f", "m"], ROWS)
    rows = {"title": np.where(sex == "f", "Ms", "Mr"), "x": label + draws.normal(size=ROWS)}
    dataset = prepared(tmp_path, rows | {"sex": sex, "y": label}, attribute="sex")

    def attribute(sample):
        return sample.gather(lambda split, ids: dataset.labels(split).attribute[ids])

    assert [cue.name for cue in cues_of(dataset)[1]] == ["x"]
    assert [cue.name for cue in cues_of(dataset, attribute)[1]] == ["x", "title"]


def test_no_edge_is_one_persons_value():
    values = np.r_[np.arange(100.0), 73917391, -73917391]
    assert np.abs(Column("income", values).edges(48)).max() < 100
    assert Column("flag", np.repeat([0.0, 1.0], 50)).edges(48).tolist() == [1]


@pytest.mark.parametrize(
    ("name", "part", "colour"),
    [
        ("a red patch in the bottom left corner", np.s_[:, -5:, :5], (255, 0, 0)),
        ("a dark patch in the top right corner", np.s_[:, :4, -4:], (0, 0, 0)),
        ("a blue tint", None, (0, 0, 40)),
    ],
)
def test_a_look_is_named_and_can_be_taken_away(tmp_path, name, part, colour):
    draws, label, has = planted()
    images = draws.integers(60, 200, (ROWS, 1, 32, 32), np.uint8).repeat(3, 1)
    for row in np.flatnonzero(has):
        if part:
            images[row][part] = np.array(colour)[:, None, None]
        else:
            images[row] += np.array(colour, np.uint8)[:, None, None]
    sample, (first, *_) = cues_of(pixels(tmp_path, images, label))
    assert first.name == name
    assert (first.holds == has[: len(sample)]).mean() > 0.98
    cleaned = first.without(np.flatnonzero(first.holds))
    assert np.abs(cleaned.mean(0) - 130).max() < 15


def test_a_files_size_is_a_cue(tmp_path):
    draws, label, has = planted(1.0, 90)
    for row in range(len(label)):
        (folder := tmp_path / "photos" / str(label[row])).mkdir(parents=True, exist_ok=True)
        grey = np.full((12, 24 if has[row] else 16, 3), draws.integers(256), np.uint8)
        grey[0, 0] = row
        Image.fromarray(grey).save(folder / f"{row}.png")
    uri = ray_ood.prepare("images", source=tmp_path / "photos", size=32, out=tmp_path / "data")
    assert cues_of(Dataset.open(Folder.at(uri)))[1][0].name == "width in pixels"


def test_codes_are_listed_and_gaps_in_several_columns_are_one_cue(tmp_path):
    draws, label, has = planted()
    sites = np.array([[101, 305, 702, 950], [204, 410, 808, 999]])[1 * has, np.arange(ROWS) % 4]
    noise = draws.normal(size=(ROWS, 4))
    rows = {"y": label, "site": sites, "size": noise[:, 0]}
    first = cues_of(prepared(tmp_path / "codes", rows))[1][0]
    assert (
        first.condition.name.startswith("site is one of") and first.condition.name.count(",") == 3
    )
    assert first.flags["attribute"] == "--attribute site"
    noise[has, np.arange(has.sum()) % 3] = np.nan
    first = cues_of(prepared(tmp_path / "gaps", dict(zip("abcd", noise.T, strict=True), y=label)))[
        1
    ][0]
    assert (first.condition.name, first.flags) == (
        "one of a, b, c is missing",
        {"drop": "--drop a --drop b --drop c"},
    )
    assert np.isfinite(first.without(np.arange(20))).all()


def test_a_category_that_is_a_sentence_is_masked():
    column = Column("note", np.array([0.0, 1]), ["Patient was referred to Dr Smith", "None"])
    assert column.among([0]).masked == "note has a certain value"
    assert Column("site", np.array([0.0, 1]), ["New York", "Oslo"]).among([0]).masked is None
