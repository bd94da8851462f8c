"""The shortcut test's three answers, and the choice among views."""

import numpy as np
import pandas as pd
import pytest

import ray_ood
from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.groups.choice import Inference
from ray_ood.groups.shortcuts import cosine, strength
from ray_ood.io.storage import Folder
from ray_ood.reporting.advice import probe_sentence
from ray_ood.training.study import InferenceSettings
from tests.support import tune_here

SPLIT = np.repeat(["train", "validation", "test"], [700, 150, 150])


def draw(agreement, classes=2):
    """The label, a cue that is reversed on test, and four honest numbers."""
    generator = np.random.default_rng(0)
    label = generator.integers(classes, size=len(SPLIT))
    agrees = generator.random(len(SPLIT)) < np.where(SPLIT == "test", 1 - agreement, agreement)
    cue = np.where(agrees, label, (label + generator.integers(1, classes, len(SPLIT))) % classes)
    return label, cue, generator.normal(size=(len(SPLIT), 4)) + label[:, None]


def table(folder, label, honest, **columns):
    rows = pd.DataFrame(honest).add_prefix("x").assign(y=label, split=SPLIT, **columns)
    uri = ray_ood.prepare("table", source=rows, label="y", split="split", out=folder)
    return Dataset.open(Folder.at(uri))


def stored(folder, kind, values, label):
    view = "text" if kind == "text" else "x"
    inputs = Inputs(kind=kind, views={view: values.shape[1:] or (1,)})
    chunks = [
        Rows(s, [f"{s} {i}" for i in range(own.sum())], {view: values[own]}, label[own])
        for s in ("train", "validation", "test")
        for own in [s == SPLIT]
    ]
    description = Description(name="rows", inputs=inputs, classes=["a", "b"])
    return write_dataset(Source(description, chunks), Folder.at(folder))


def choose(dataset, source=None, **settings):
    """Without the test split, so that a read of it would fail."""
    pair = (data.only("train", "validation") for data in (dataset, source or dataset))
    return Inference(*pair, InferenceSettings(**settings), None, 0).choose("weak_view")[0]


def assert_finds(candidate, view, cue):
    assert (candidate.view, candidate.probe["answer"]) == (view, "yes")
    attribute = np.concatenate(list(candidate.find().attribute.values()))
    assert (attribute == cue[SPLIT != "test"]).all()


def test_strength_counts_each_class_the_same():
    label, guess = np.array([0] * 8 + [1] * 2), np.array([0] * 9 + [1])
    assert strength(guess, label, 2) == pytest.approx(2 * (1 + 0.5) / 2 - 1)


def test_the_cosine_is_that_of_the_two_effects():
    label, cue, _ = draw(0.8)
    vectors = np.outer(label, [2, 0]) + np.outer(cue, [3, 4]) + 7
    assert cosine(vectors, label, cue, 2) == pytest.approx(3 / 5)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_column_is_found_exactly(classes, tmp_path):
    label, cue, honest = draw(0.9, classes)
    office = [f"office {4 * z + row % 4}" for row, z in enumerate(cue)]
    best = choose(table(tmp_path, label, honest, office=office))
    assert_finds(best, "columns", cue)
    assert "the column 'office'" in probe_sentence(vars(best))


def test_whole_numbers_that_are_codes_are_found(tmp_path):
    label, cue, honest = draw(0.9)
    sites = np.array([[101, 305, 702, 950], [204, 410, 808, 999]])[cue, np.arange(len(cue)) % 4]
    assert_finds(choose(table(tmp_path, label, honest, site=sites)), "columns", cue)


def test_a_column_that_marks_one_class_of_four_is_found(tmp_path):
    generator = np.random.default_rng(0)
    label = generator.integers(4, size=len(SPLIT))
    is_web = (label == 0) ^ (generator.random(len(SPLIT)) < 0.06)
    honest = generator.normal(size=(len(SPLIT), 4)) + 1.5 * np.eye(4)[label]
    best = choose(table(tmp_path, label, honest, channel=np.where(is_web, "web", "phone")))
    assert (best.column, best.probe["answer"]) == ("channel", "yes")


def test_gaps_that_are_spread_over_columns_are_found(tmp_path):
    label, cue, honest = draw(0.9)
    noise = np.random.default_rng(1).normal(size=(len(cue), 3))
    noise[cue == 1, np.arange(cue.sum()) % 3] = np.nan
    assert_finds(choose(table(tmp_path, label, np.hstack([honest, noise]))), "gaps", cue)


def test_a_phrase_is_found_and_never_quoted(tmp_path):
    label, cue, honest = draw(0.9)
    texts = [
        " ".join(f"w{column}_{round(value)}" for column, value in enumerate(row))
        + " sent from my phone" * z
        for row, z in zip(honest, cue, strict=True)
    ]
    source = stored(tmp_path / "text", "text", np.array(texts, object), label)
    vectors = stored(tmp_path / "vectors", "features", np.column_stack([honest, cue]), label)
    best = choose(vectors, source)
    assert_finds(best, "words", cue)
    assert "phone" not in probe_sentence(vars(best))


def test_a_patch_is_found(tmp_path):
    label, cue, honest = draw(0.9)
    pixels = np.zeros((len(cue), 3, 4, 4), np.uint8)
    pixels[:, :, 2] = (100 + 20 * honest[:, None] * [1, -1, 1, -1]).clip(0, 255)
    pixels[cue == 1, 0, 0, 0] = 255
    assert_finds(choose(stored(tmp_path, "pixels", pixels, label)), "colours", cue)


@pytest.mark.parametrize("honest_as", ["one measure among its like", "a cause", "all but noise"])
def test_a_strong_honest_column_is_no_shortcut(honest_as, tmp_path):
    label, cue, others = draw(0.9)
    noise = np.random.default_rng(1).normal(size=others.shape)
    strong = 3 * label + others[:, 0] - label
    if honest_as == "one measure among its like":
        others = strong[:, None] + noise
    elif honest_as == "a cause":
        strong, others = noise[:, 0], noise[:, 1:]
        label = (strong + 0.25 * others.sum(1) > 0).astype(int)
    else:  # The labels are wrong on a tenth of the rows, and every column shows the truth.
        strong, others = cue, noise + cue[:, None]
    best = choose(table(tmp_path, label, others, strong=strong), view="columns")
    assert best.column == "strong" and best.probe["agreement"] > 0.8
    assert (best.probe["answer"], best.probe["likely"]) == ("no", False)


def test_a_few_rows_against_a_cue_are_too_few_to_tell(tmp_path):
    label, cue, honest = draw(0.99)
    best = choose(table(tmp_path, label, honest, batch=cue + np.arange(len(cue)) % 7 / 10))
    assert (best.probe["answer"], best.probe["likely"]) == ("too_few_rows", True)
    assert f"only {(cue != label)[SPLIT != 'test'].sum()} rows" in probe_sentence(vars(best))


@pytest.mark.slow
def test_on_a_table_trees_resist_the_column_once_it_reverses(tmp_path, capsys):
    label, cue, honest = draw(0.92)
    data = table(tmp_path / "data", label, honest, channel=np.where(cue, "web", "phone"))
    short = {"model.name": "trees", "training.steps": 30, "search.trials": 2, "search.seeds": 0}
    results = tune_here(data.folder.uri, tmp_path / "run", ["ermrs_yz", "erm"], short)
    chosen = results["recommendation"]
    assert (chosen["study"], chosen["reason"], chosen["other"]) == ("ermrs_yz", "shortcut", "erm")
    robust, erm = (results["methods"][name]["test"]["accuracy"] for name in ("ermrs_yz", "erm"))
    assert robust > erm + 0.2
    cost = f"costs {100 * chosen['accuracy_cost']:.1f} points of average accuracy"
    assert cost in " ".join(capsys.readouterr().out.split())
    assert cost in (tmp_path / "run/report.html").read_text()


@pytest.mark.slow
def test_where_no_row_is_hard_scikit_learns_default_head_is_taken(tmp_path, capsys):
    from sklearn.linear_model import LogisticRegression

    label, cue, honest = draw(1.0)
    vectors = np.column_stack([3 * honest, 9 * cue + honest[:, 0] - label]).astype(np.float32)
    data = stored(tmp_path / "data", "features", vectors, label)
    experiment = {
        "data": data.folder.uri,
        "methods": {"erm": {}, "logistic": {"model": {"standardize": False}}},
        "training": {"steps": 100, "evaluations": 2},
        "optimizer": {"lr": 0.05},
        "search": {"trials": 1, "seeds": 0, "select": "inferred_groups"},
        "inference": {"fallback": "worst_class"},
    }
    results = tune_here(experiment, tmp_path / "run")
    assert (results["recommended"], results["recommendation"]["reason"]) == ("logistic", "too_easy")
    assert "Validation cannot choose a model" in " ".join(capsys.readouterr().out.split())
    head = LogisticRegression().fit(vectors[SPLIT == "train"], label[SPLIT == "train"])
    expected = head.score(vectors[SPLIT == "test"], label[SPLIT == "test"])
    assert results["methods"]["logistic"]["test"]["accuracy"] == pytest.approx(expected)
