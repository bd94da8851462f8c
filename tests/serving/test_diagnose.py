import json
import shlex
import shutil
import stat

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import ray_ood
from ray_ood import UserError
from ray_ood.cli import app
from tests.support import make_bert, make_vit, tune_here

pytestmark = pytest.mark.slow

ONCE = {"search": {"trials": 1, "seeds": 0}, "training": {"steps": 60, "evaluations": 2}}
ADAM = {"optimizer": {"name": "adam", "lr": 0.05}}


def planted(rows):
    draws = np.random.default_rng(0)
    label = draws.integers(2, size=rows)
    part = np.array(["train", "train", "validation", "train", "test"])[np.arange(rows) % 5]
    return draws, {"y": label, "part": part}, (label == 1) == (draws.random(rows) < 0.88)


def prepare(home, rows, **options):
    return ray_ood.prepare("table", source=rows, label="y", split="part", out=home, **options)


def page(run):
    return (run / "report.html").read_text("utf-8")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """`sent by` is both an input and the attribute, so that one model can learn to ignore it."""
    home, (draws, columns, has) = tmp_path_factory.mktemp("table"), planted(2000)
    rows = pd.DataFrame(columns)
    rows["sent by"] = np.where(has, "<b>web</b>", "phone")
    rows["size"] = rows.y + draws.normal(0, 0.8, len(rows))
    rows.to_csv(home / "rows.csv", index=False)
    (home / "rows.csv").chmod(0o600)
    data = prepare(home / "data", home / "rows.csv", attribute="sent by", attribute_as_input=True)
    methods = {
        "erm": {"model": {"name": "linear"}, **ADAM},
        "ermrs_yz": {"model": {"name": "trees"}},
    }
    tune_here({"data": data, "methods": methods, **ONCE}, home / "run")
    return home, rows


def test_both_models_are_measured_as_predict_scores_them(table):
    home, rows = table
    assert "ray-ood diagnose RUN" in page(home / "run")
    printed = CliRunner().invoke(app, ["diagnose", str(home / "run"), "--json"]).stdout
    found = json.loads(printed)
    first = found["cues"][0]
    assert (found["model"], found["erm"], first["name"]) == ("ermrs_yz", "erm", "sent by")
    assert shlex.split(first["flag"]) == ["--drop", "sent by"]
    assert first["rule"] == f"sent by = {first['stands_in_for']}"
    assert first["label"] == str(int(first["stands_in_for"] != "phone"))
    own = rows[rows.part == "validation"]
    against = own[(own["sent by"] == "phone") == (own.y == 1)]
    swapped = own.assign(**{"sent by": np.where(own["sent by"] == "phone", "<b>web</b>", "phone")})
    for study, scores in (("ermrs_yz", first), ("erm", first["erm"])):
        model = ray_ood.load(home / "run", method=study)
        assert scores["n"] == len(against)
        assert scores["accuracy"] == pytest.approx((model(against).prediction == against.y).mean())
        # A shuffle gives half of the rows the other value.
        flips = (model(own).prediction != model(swapped).prediction).mean()
        assert scores["reliance"] == pytest.approx(flips / 2, abs=0.05)
    assert first["erm"]["reliance"] > first["reliance"] + 0.2
    assert "What ermrs_yz leans on" in page(home / "run")
    assert "<b>web</b>" not in page(home / "run")
    assert stat.S_IMODE((home / "run/rows/diagnosis.json").stat().st_mode) == 0o600


def test_it_needs_no_test_row_and_finds_where_erm_fails(table, tmp_path, capsys):
    home, _ = table
    whole = ray_ood.diagnose(home / "run", method="erm")
    assert "sent by" in whole["slices"][0]["name"]
    assert whole["slices"][0]["name"] in capsys.readouterr().out
    moved = shutil.copytree(home / "data", tmp_path / "data")
    shutil.rmtree(moved / "test")
    assert ray_ood.diagnose(home / "run", method="erm", data=moved, examples=True) == whole


def test_the_page_drops_a_diagnosis_of_models_that_have_changed(table, tmp_path):
    run = shutil.copytree(table[0] / "run", tmp_path / "run")
    ray_ood.diagnose(run)
    ray_ood.report(run)
    assert "What ermrs_yz leans on" in page(run)
    tune_here(run / "experiment.yaml", run, overrides={"search.seeds": 1})
    assert "What ermrs_yz leans on" not in page(run)


def test_mistakes_in_the_command_are_explained(table, features, tmp_path):
    run = table[0] / "run"
    for arguments, message in [
        ({"run": tmp_path}, "holds no run"),
        ({"run": run / "winners/erm"}, "Name its run"),
        ({"run": run, "method": "erms"}, "erm"),
        ({"run": run, "data": tmp_path}, "Name it with --data"),
        ({"run": run, "data": features.folder.uri}, "holds other rows"),
    ]:
        with pytest.raises(UserError, match=message):
            ray_ood.diagnose(**arguments)


@pytest.mark.parametrize("key", ["embed.backbone", "model.name"])
def test_a_phrase_reaches_the_page_only_with_examples(tmp_path, capsys, key):
    draws, columns, has = planted(300)
    texts = [" ".join(draws.choice(["the", "good", "bad", "film"], 6)) for _ in has]
    rows = pd.DataFrame(columns | {"review": np.char.add(texts, np.where(has, " zqxj <i>", ""))})
    data, run = prepare(tmp_path / "data", rows, text="review"), tmp_path / "run"
    short = {"training.steps": 30, "optimizer.lr": 0.01, key: make_bert(tmp_path / "bert")}
    tune_here({"data": data, "methods": ["erm"], **ONCE, **ADAM}, run, overrides=short)
    first = ray_ood.diagnose(run)["cues"][0]
    assert first["flag"] == "--drop 'review~zqxj <i>'"
    assert first["flag"] in capsys.readouterr().out
    assert first["reliance"] > 0.5
    assert "review has a certain phrase" in page(run)
    shared = [run / "report.html", run / "results.json", *run.glob("winners/*/*")]
    assert not [file for file in shared if b"zqxj" in file.read_bytes()]
    ray_ood.report(run, examples=True)
    assert "review~zqxj &lt;i&gt;" in page(run)
    assert "zqxj <i>" not in page(run)


def test_images_get_contact_sheets_and_a_setting_that_tune_takes(tmp_path, monkeypatch):
    draws, columns, has = planted(150)
    images = draws.integers(0, 120, (len(has), 8, 8, 1), np.uint8).repeat(3, -1)
    images[has, ..., 1] += 120
    files = [str(tmp_path / f"{row}.png") for row in range(len(has))]
    for image, file in zip(images, files, strict=True):
        Image.fromarray(image).save(file)
    data = prepare(
        tmp_path / "data", pd.DataFrame(columns | {"file": files}), image="file", size=32
    )
    experiment = {"data": data, "embed": {"backbone": make_vit(tmp_path / "vit")}, **ONCE, **ADAM}
    tune_here(experiment | {"methods": ["erm"]}, run := tmp_path / "run")
    first, *others = ray_ood.diagnose(run)["cues"]
    assert (first["name"], first["label"]) == ("a green tint", "1")
    assert first["reliance"] > 0.5
    assert {cue["column"] for cue in others if cue["kind"] == "cluster"} >= {"mean_patch"}
    assert "<img" not in page(run)
    monkeypatch.setenv("RAY_OOD_CACHE", str(tmp_path / "empty"))
    shutil.copytree(data, moved := tmp_path / "moved", ignore=shutil.ignore_patterns("test"))
    assert ray_ood.diagnose(run, examples=True, data=moved)["cues"][0] == first
    assert page(run).count("<img") > 16
    methods = {"methods": {"ermrs_yz": {"groups": "weak_view"}}}
    results = tune_here(experiment | methods, tmp_path / "again", overrides=[first["flag"]])
    assert results["inferred"]["weak_view"]["view"] == "colours"
