"""Groups that are inferred, given to methods and selected by, with no attribute read."""

import numpy as np
import pandas as pd
import pytest

import ray_ood
from ray_ood import UserError
from ray_ood.data.labels import judged_groups
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.io.storage import Folder
from ray_ood.search.executor import LocalExecutor
from tests.support import make_images, tune_here

pytestmark = pytest.mark.slow


def two_views(folder, attributes=("train", "validation", "test"), shortcut=3.0):
    """The class token shows the label and the background; the mean patch mostly the background."""
    generator, chunks = np.random.default_rng(0), []
    for split, rows in {"train": 600, "validation": 240, "test": 400}.items():
        label = generator.integers(2, size=rows)
        attribute = label ^ (generator.random(rows) < (0.06 if split == "train" else 0.5))
        views = {
            name: generator.standard_normal((rows, 6)) for name in ("class_token", "mean_patch")
        }
        views["class_token"][:, 0] += (2.5 if shortcut else 1) * label
        views["mean_patch"][:, 0] += (0.3 if shortcut else 1) * label
        for view in views.values():
            view[:, 1:4] += shortcut * attribute[:, None]
        if not shortcut:
            views["mean_patch"] = views["class_token"]
        known = attribute if split in attributes else None
        chunks.append(Rows(split, [f"{split} {row}" for row in range(rows)], views, label, known))
    inputs = Inputs(kind="features", views={"class_token": (6,), "mean_patch": (6,)})
    description = Description(
        name="views", inputs=inputs, classes=["0", "1"], attributes=["a", "b"]
    )
    return write_dataset(Source(description, chunks), Folder.at(folder))


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    return two_views(tmp_path_factory.mktemp("views"))


@pytest.fixture
def experiment(views):
    return {
        "data": views.folder.uri,
        "methods": {"erm": {}, "rcsv": {"groups": "weak_view", "lambda": 3}},
        "optimizer": {"lr": {"loguniform": [0.01, 0.1]}},
        "training": {"steps": 60, "evaluations": 3},
        "search": {"trials": 4, "seeds": 1, "select": "inferred_groups"},
        "inference": {"xrm": {"twin_steps": 200}, "ail": {"vae_steps": 100, "adversary_steps": 50}},
    }


def test_deleting_the_attribute_changes_nothing_in_the_winner(experiment, tmp_path):
    blind = two_views(tmp_path / "data", attributes=["test"])
    experiment["search"]["average"] = 2
    seeing = tune_here(experiment, tmp_path / "seeing")
    unseeing = tune_here(experiment | {"data": blind.folder.uri}, tmp_path / "blind")
    assert seeing["recommended"] == unseeing["recommended"] == "rcsv"
    for name in ("winners/rcsv/model.safetensors", "groups/weak_view/groups.parquet"):
        assert (tmp_path / "seeing" / name).read_bytes() == (tmp_path / "blind" / name).read_bytes()
    trials = [pd.read_parquet(tmp_path / run / "trials.parquet") for run in ("seeing", "blind")]
    pd.testing.assert_frame_equal(*(table.drop(columns="seconds") for table in trials))
    rcsv, erm = (seeing["methods"][name] for name in ("rcsv", "erm"))
    assert rcsv["labels_used"] == {"train": ["label"], "validation": ["label"]}
    assert rcsv["test"]["worst_group"] > erm["test"]["worst_group"] + 0.15


@pytest.mark.parametrize("kind", ["weak_view", "xrm", "ail"])
def test_each_way_finds_the_background_and_feeds_any_method(kind, experiment, views, tmp_path):
    methods = {name: {"groups": kind} for name in ("ermrs_yz", "vrex")}
    methods["dfr"] = {"groups": kind, "heads": 2}
    results = tune_here(experiment | {"methods": methods}, tmp_path, None, ["search.trials=1"])
    assert list(results["inferred"]) == [kind]
    rows = pd.read_parquet(tmp_path / "groups" / kind / "groups.parquet")
    for split in ("train", "validation"):
        labels, found = views.labels(split), rows[rows["split"] == split]["attribute"].to_numpy()
        for k in (0, 1):
            agreement = (found == labels.attribute)[labels.label == k].mean()
            assert max(agreement, 1 - agreement) > 0.85
    for name in ("ermrs_yz", "dfr"):
        assert results["methods"][name]["test"]["worst_group"] > 0.65
        assert results["methods"][name]["labels_used"]["validation"] == ["label"]


def test_with_attributes_on_validation_they_select_and_only_training_is_inferred(
    experiment, tmp_path
):
    entry = tune_here(experiment, tmp_path, ["rcsv"], ["search.select=worst_group"])["methods"][
        "rcsv"
    ]
    assert entry["labels_used"] == {"train": ["label"], "validation": ["label", "attribute"]}
    assert "inferred_groups" not in entry["validation"]


def test_groups_are_inferred_once_and_cannot_change_under_a_run(experiment, tmp_path, capsys):
    first = tune_here(experiment, tmp_path, ["erm"])
    capsys.readouterr()
    more = ["methods.by_xrm={method: ermrs_yz, groups: xrm}"]
    second = tune_here(experiment, tmp_path, ["rcsv", "by_xrm"], more)
    assert [line for line in capsys.readouterr().err.splitlines() if "Inferring" in line] == [
        "Inferring groups by xrm."
    ]
    assert second["methods"]["erm"] == first["methods"]["erm"]
    more += ["inference.xrm.twin_steps=20"]
    third = tune_here(experiment, tmp_path, ["by_xrm"], more, restart={"by_xrm"})
    assert third["inferred"]["xrm"]["asked"]["xrm"] == {"twin_steps": 20}
    for change in ("inference.decay=5", "inference.select_by=xrm"):
        with pytest.raises(UserError, match=r"cannot be continued: .*inference"):
            tune_here(experiment, tmp_path, ["erm"], [change])


def test_a_dataset_without_attributes_shows_its_groups_or_falls_back(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("ray_ood.backend.executor.RayExecutor", LocalExecutor)
    short = ["training.steps=100", "training.evaluations=2"]
    short += ["search.trials=2", "search.seeds=0"]
    data = two_views(tmp_path / "data", attributes=())
    results = ray_ood.tune(data.folder.uri, out=tmp_path / "run", overrides=short)
    best = results["methods"][results["recommended"]]
    assert (best["selection"], best["config"]["groups"]) == ("inferred_groups", "weak_view")
    typical = results["inferred"]["weak_view"]["groups"][1]["typical"][0]
    printed = capsys.readouterr().out
    assert list(typical) == ["row_id"]
    assert data.columns("train", ["name"])["name"][typical["row_id"]].as_py() in printed
    for text in (printed, (tmp_path / "run/report.html").read_text()):
        assert f" {100 * best['validation']['inferred_groups']:.1f}%, erm " in text

    hard = two_views(tmp_path / "hard", attributes=(), shortcut=0)
    results = ray_ood.tune(hard.folder.uri, out=tmp_path / "other", overrides=short)
    assert "We found no shortcut" in capsys.readouterr().out
    best = results["methods"][results["recommended"]]
    assert (best["method"], best["selection"]) == ("erm", "worst_class")
    assert best["test"]["accuracy"] > 0.6
    assert ray_ood.tune(hard.folder.uri, out=tmp_path / "other", overrides=short) == results


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("methods.rcsv.groups=weakview", "Did you mean 'weak_view'"),
        ("methods.erm.groups=xrm", "erm does not use groups"),
        ("methods.logit_adjustment.groups=ail", "means the same in every class"),
        ("groups=xrm", "'groups' belongs in a study"),
        ("inference.view=mean_pach", "Did you mean 'mean_patch'"),
        ("inference.xrm.steps=5", "Did you mean 'twin_steps'"),
        ("inference.fallback=worst_environment", "inference.fallback"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(override, cause, experiment, tmp_path):
    with pytest.raises(UserError, match=cause):
        tune_here(experiment, tmp_path / "run", None, [override])
    assert not (tmp_path / "run").exists()


def test_images_need_a_backbone_to_infer_from(experiment, tmp_path):
    experiment |= {"data": make_images(tmp_path).folder.uri, "model": {"name": "cnn"}}
    with pytest.raises(UserError, match=r"inference\.backbone=NAME"):
        tune_here(experiment, tmp_path / "run")


def test_small_groups_are_pooled_within_their_class_or_left_out():
    sizes = {(0, 0): 30, (0, 1): 6, (0, 2): 6, (1, 0): 3, (1, 1): 20, (2, 2): 4}
    label, attribute = np.repeat(list(sizes), list(sizes.values()), axis=0).T
    group = judged_groups(label, attribute, 3)
    assert np.unique(group, return_counts=True)[1].tolist() == [3, 30, 12, 20, 4]
    assert (group[(label == 1) & (attribute == 0)] == -1).all()
