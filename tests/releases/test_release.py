"""What the latest release stored opens whole, and programs that follow its docs keep working.

One process of the release's own code makes all that is compared here: see `record.py`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.main import get_command

import ray_ood
from ray_ood.cli import app
from ray_ood.config.files import parse_yaml
from ray_ood.runs.experiment import Experiment
from ray_ood.training.checkpoint import Checkpoint
from tests.releases.interface import interface
from tests.support import ROOT, without_ray
from tests.test_docs import commands

pytestmark = pytest.mark.slow

RELEASE = "1e17204"
TABLES = ["table", "stages", "inferred", "own"]
FROZEN = ["vit", "clip", "siglip", "bert", "sentence"]
RUNS = [*TABLES, *FROZEN, "embedded", "images", "cropped", "fine_tuned"]
# Results are made to be shared, so they lost rows' names and local paths: see CHANGELOG.md.
REMOVED = r"/typical/\d+/name$"


@pytest.fixture(scope="module")
def stored(unpack, tmp_path_factory):
    """The folder in which the release ran. RAY_OOD_TEST_KEEP names one to use again next time."""
    folder = Path(os.environ.get("RAY_OOD_TEST_KEEP") or tmp_path_factory.mktemp("release"))
    if not (folder / "recorded.json").exists():
        unpack(RELEASE, folder / "release")
        own = {"PYTHONPATH": str(folder / "release"), "RAY_OOD_CACHE": str(folder / "cache")}
        line = [sys.executable, ROOT / "tests/releases/record.py"]
        subprocess.run(line, cwd=folder, env=os.environ | own, check=True)
    return folder


@pytest.fixture(scope="module")
def recorded(stored):
    return json.loads((stored / "recorded.json").read_text())


@pytest.fixture(autouse=True)
def copy(stored, tmp_path, monkeypatch):
    """Works where the release did, with an empty cache. Gives the function that copies a run."""
    monkeypatch.chdir(stored)
    monkeypatch.setenv("RAY_OOD_CACHE", str(tmp_path / "cache"))
    with without_ray():
        yield lambda run: shutil.copytree(run, tmp_path / "run")


def flat(value, path=""):
    """Every plain value in nested dicts and lists, by its path."""
    if not isinstance(value, dict | list):
        is_local = path.endswith("/config/model/name") and os.path.isabs(value)
        return {} if re.search(REMOVED, path) else {path: "local-backbone" if is_local else value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, item in items for at, leaf in flat(item, f"{path}/{key}").items()}


def assert_holds(now, then):
    """`now` has all the keys and values of `then`. It may have more."""
    now, then = flat(now), flat(then)
    pairs = {path: (was, now.get(path, "missing")) for path, was in then.items()}
    changed = [f"{p}: {a} -> {b}" for p, (a, b) in pairs.items() if b != pytest.approx(a, abs=1e-5)]
    assert not changed, "\n".join(changed[:20])


def keys(value):
    return {re.sub(r"/\d+", "", path) for path in flat(value)}


def assert_has_keys(now, then):
    """A key that was null may hold keys of its own now."""
    now = keys(now)
    # The release's docs do not show the measures of the shortcut test.
    then = [key for key in keys(then) if "/probe/worst_" not in key]
    assert not [key for key in then if not any(f"{k}/".startswith(f"{key}/") for k in now)]


def assert_predicts_as_then(run, name, then):
    for study in then["results"]["methods"]:
        model = ray_ood.load(run, method=study, trust_code=True)
        assert (model.classes, model.columns) == (then["classes"], then["columns"])
        for source in then["sources"]:
            expected = pd.read_parquet(f"answers/{name}-{study}-{source}.parquet")
            pd.testing.assert_frame_equal(model.predict(source), expected, atol=1e-5)
    return model


def saved_models(run):
    paths = [*run.glob("winners/*/model.safetensors"), *run.glob("winners/*/model.json")]
    return {str(path.relative_to(run)): path.read_bytes() for path in paths}


@pytest.mark.parametrize("name", RUNS)
def test_a_model_reads_and_predicts_as_it_did(name, recorded):
    then = recorded["finished"][name]
    model = assert_predicts_as_then(f"runs/{name}", name, then)
    for source in then["sources"]:
        expected = np.load(f"answers/{name}-{source}.npy")
        np.testing.assert_array_equal(model.inputs(source).astype(expected.dtype), expected)


def test_predictions_are_written_and_audited_as_they_were(recorded, tmp_path):
    ray_ood.predict("runs/table", "loans.csv", out=tmp_path / "scored.csv")
    now, then = pd.read_csv(tmp_path / "scored.csv"), pd.read_csv("scored.csv")
    pd.testing.assert_frame_equal(now, then, atol=1e-5)
    audit = ray_ood.audit("scored.csv", label="repaid", attribute="region", min_worst_group=1)
    assert_holds(audit, recorded["audit"])


@pytest.mark.parametrize("name", [*TABLES, "vit", "bert", "embedded", "cropped", "fine_tuned"])
def test_a_run_has_its_status_and_a_report_with_examples(name, recorded, copy):
    run, then = copy(f"runs/{name}"), recorded["finished"][name]
    status = ray_ood.status(run)
    assert status["state"] == "finished"
    assert_has_keys(status, then["status"])
    assert [(row["name"], row["ended"], row["best"]) for row in status["studies"]] == [
        (row["name"], row["ended"], row["best"]) for row in then["status"]["studies"]
    ]
    (run / "report.html").unlink()
    plain = Path(ray_ood.report(run)).read_text()
    page = Path(ray_ood.report(run, examples=True)).read_text()
    assert len(page) > len(plain)
    for study, entry in then["results"]["methods"].items():
        assert study in page
        worst = entry["test"]["worst_group"]
        assert f"{100 * (entry['test']['worst_class'] if worst is None else worst):.1f}" in page


@pytest.mark.parametrize(
    "name", ["table", "stages", "inferred", "own", "images", "embedded", *FROZEN]
)
def test_a_method_is_added_and_no_saved_model_changes(name, recorded, copy):
    run, then = copy(f"runs/{name}"), recorded["finished"][name]
    before = saved_models(run)
    # The run remembers its decision, so this command does not repeat it.
    experiment = {key: value for key, value in then["experiment"].items() if key != "decision"}
    methods = ray_ood.tune(experiment, out=run, methods=["ermrs_y"])["methods"]
    assert methods["ermrs_y"]["test"]
    assert_holds(methods, then["results"]["methods"])
    assert before.items() < saved_models(run).items()
    assert_predicts_as_then(run, name, then)


@pytest.fixture
def choosing_as_then(monkeypatch):
    """Overrides under which new training ends as the release's did: it broke ties by order."""
    monkeypatch.setattr("ray_ood.evaluation.selection.tie_loss", lambda rows, *_: 0 * rows[..., 0])
    return {"search.finalists": 1}


@pytest.mark.parametrize("cache", ["empty", "the release's"])
@pytest.mark.parametrize("name", ["bert", "sentence", "clip"])
def test_a_new_study_gets_the_features_of_its_run(
    name, cache, recorded, copy, tmp_path, choosing_as_then
):
    run, then = copy(f"runs/{name}"), recorded["finished"][name]
    if cache != "empty":
        shutil.copytree("cache", tmp_path / "cache")
    experiment = then["experiment"] | {"methods": {"erm": {}, "again": {"method": "erm"}}}
    again = ray_ood.tune(experiment, out=run, overrides=choosing_as_then)["methods"]["again"]
    assert_holds(again["test"], then["results"]["methods"]["erm"]["test"])
    [source] = then["sources"]
    expected = pd.read_parquet(f"answers/{name}-erm-{source}.parquet")
    pd.testing.assert_frame_equal(ray_ood.predict(run, source, method="again"), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["table", "stages", "inferred", "own", "bert", "fine_tuned"])
def test_trials_are_added_to_those_that_a_run_has(name, recorded, copy):
    run, then = copy(f"runs/{name}"), recorded["finished"][name]
    before, trials = pd.read_parquet(run / "trials.parquet"), then["experiment"]["search"]["trials"]
    results = ray_ood.tune(then["experiment"], out=run, overrides={"search.trials": trials + 1})
    after = pd.read_parquet(run / "trials.parquet")
    kept = after[after["trial"] < trials].reset_index(drop=True)
    # The values of `config` are compared below, since it may gain keys.
    columns = before.columns.drop("config")
    pd.testing.assert_frame_equal(kept[columns], before[columns])
    for study, was in then["results"]["methods"].items():
        now = results["methods"][study]
        assert (now["trials"], now["failed"]) == (trials + 1, [])
        if now["trial"] != trials:
            assert now["pruned"] - was["pruned"] in (0, 1)  # The new trial may be stopped early.
            assert_holds(now, was | {"trials": trials + 1, "pruned": now["pruned"]})


def test_a_range_is_widened_and_a_setting_is_freed(recorded, copy):
    run, then = copy("runs/table"), recorded["finished"]["table"]
    before = {path: path.read_bytes() for path in run.glob("jobs/rcsv/0*/records.json")}
    wider = {
        "methods.rcsv.lambda": {"loguniform": [0.01, 1e4]},
        "optimizer.weight_decay": {"choice": [0, 0.1]},
    }
    ray_ood.tune(then["experiment"], out=run, methods=["rcsv"], overrides=wider, trials=11)
    assert {path: path.read_bytes() for path in before} == before != {}
    trials = pd.read_parquet(run / "trials.parquet").query("study == 'rcsv' and best")
    assert (len(trials), trials["eligible"].all()) == (11, True)
    assert set(trials["param.optimizer.weight_decay"][:8]) == {0}
    assert trials["param.lambda"].max() > 10


@pytest.mark.parametrize("data", ["blind", "reviews"])
def test_the_same_command_follows_the_plan_that_the_release_chose(data, recorded, copy):
    run, then = copy(f"planned/{data}"), recorded["planned"][data]
    before, plan = saved_models(run), (run / "plan.yaml").read_bytes()
    results = ray_ood.tune(f"data/{data}", out=run, overrides=then["overrides"])
    assert_holds(results["methods"], then["results"]["methods"])
    assert results["recommended"] == then["results"]["recommended"]
    assert (saved_models(run), (run / "plan.yaml").read_bytes()) == (before, plan)
    more = ray_ood.tune(f"data/{data}", out=run, overrides=then["overrides"] | {"search.seeds": 1})
    assert {len(entry["seeds"]) for entry in more["methods"].values()} == {1}


@pytest.mark.parametrize("name", ["pack", "ail", "text"])
def test_an_interrupted_run_continues_from_its_checkpoint(
    name, recorded, copy, monkeypatch, choosing_as_then
):
    run, then = copy(f"interrupted/{name}"), recorded["interrupted"][name]
    assert list(run.glob("jobs/*/*/checkpoint.safetensors"))
    assert ray_ood.status(run)["state"] == "stopped"
    load, steps = Checkpoint.load, []

    def watched(*arguments):
        checkpoint = load(*arguments)
        steps.append(checkpoint and checkpoint.step)
        return checkpoint

    monkeypatch.setattr(Checkpoint, "load", watched)
    results = ray_ood.tune(then["experiment"], out=run, overrides=choosing_as_then)
    assert_holds(results["methods"], then["results"]["methods"])
    assert any(steps)


def test_a_table_model_is_exported_as_onnx(recorded, tmp_path):
    import onnxruntime

    file = ray_ood.export("runs/table", method="rcsv", out=tmp_path / "model.onnx")
    inputs = {"features": np.load("answers/table-new.csv.npy")}
    session = onnxruntime.InferenceSession(file)
    probabilities, prediction = session.run(["probabilities", "prediction"], inputs)
    expected = pd.read_parquet("answers/table-rcsv-new.csv.parquet")
    np.testing.assert_allclose(probabilities[:, 1], expected["probability_Yes"], atol=1e-5)
    classes = recorded["finished"]["table"]["classes"]
    assert [classes[place] for place in prediction] == list(expected["prediction"])


@pytest.mark.parametrize("name", ["bert", "fine_tuned"])
def test_a_text_model_is_exported_for_transformers(name, tmp_path):
    import transformers

    folder = ray_ood.export(f"runs/{name}", out=tmp_path / "model")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = pd.read_parquet(f"answers/{name}-erm-reviews.csv.parquet")
    tokens = tokenizer(list(expected["review"]), padding=True, truncation=True, return_tensors="pt")
    places = model(**tokens).logits.argmax(-1).tolist()
    assert [model.config.id2label[place] for place in places] == list(expected["prediction"])


def test_every_function_flag_and_key_is_still_there(recorded):
    then = set(recorded["interface"])
    some = ["prepare(label=)", "ray-ood audit --json", "methods.rcsv.lambda", "Step.noise"]
    assert then >= {*some, "sampler class_balanced", "variable RAY_OOD_CACHE"}
    assert sorted(then - interface(ROOT)) == []


def test_the_commands_and_experiments_of_its_docs_are_still_understood():
    program, pages = (
        get_command(app),
        [Path("release/README.md"), *Path("release/docs").glob("*.md")],
    )
    lines = [words for page in pages for words in commands(page)]
    assert len(lines) > 20
    for verb, *words in lines:
        assert program.commands[verb].make_context(verb, words).params is not None
    text = "".join(page.read_text("utf-8") for page in pages)
    blocks = [parse_yaml(block, "") for block in re.findall(r"```yaml\n(data:.*?)```", text, re.S)]
    for experiment in [*blocks, *Path("release/search_spaces").glob("*.yaml")]:
        assert Experiment.load(experiment).studies


@pytest.mark.parametrize("name", ["table", "stages", "inferred", "own"])
def test_a_new_run_on_its_dataset_has_every_key_of_its_results(name, recorded, tmp_path):
    then = recorded["finished"][name]
    results = ray_ood.tune(f"runs/{name}/experiment.yaml", out=tmp_path / "run")
    assert_has_keys(results, then["results"])
    assert_has_keys(ray_ood.status(tmp_path / "run"), then["status"])
    assert_has_keys(json.loads((tmp_path / "run/results.json").read_text()), then["results"])


def test_check_and_a_dry_run_return_the_same_keys(recorded, tmp_path):
    method = "release/examples/own_method.py:SpectralDecoupling"
    assert_holds(ray_ood.check(method, workers=0), recorded["check"])
    experiment = recorded["finished"]["table"]["experiment"]
    assert_has_keys(
        ray_ood.tune(experiment, out=tmp_path / "run", dry_run=True), recorded["dry_run"]
    )
