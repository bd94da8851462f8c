"""`ray-ood report`: what it says, and that it says so from any run."""

import csv
import html
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from markdown_it import MarkdownIt

import ray_ood
from ray_ood import UserError
from ray_ood.api.report import read_report_data
from ray_ood.data.writer import write_dataset
from ray_ood.io.storage import Folder
from ray_ood.reporting.edges import edge_warnings
from ray_ood.reporting.html.sheets import Sheet, latex
from ray_ood.runs.records import Record, write_records
from ray_ood.search.study_runner import StudyRunner
from ray_ood.training.study_parsing import parse_studies
from ray_ood.training.trial import TrialResult
from tests.support import HOSTILE, feature_source, make_bert, make_images, make_text, tune_here

pytestmark = pytest.mark.slow
SHORT = {
    "training": {"steps": 4, "batch_size": 8, "evaluations": 2},
    "search": {"trials": 2, "seeds": 2},
}


def text_of(page):
    return " ".join(
        html.unescape(re.sub("<style.*</style>|<[^>]*>", " ", page.read_text(), flags=re.S)).split()
    )


def test_the_page_opens_with_the_answer_and_the_tables_hold_the_runs_figures(hostile_run, tmp_path):
    results = json.loads((hostile_run / "results.json").read_text())
    assert ray_ood.report(hostile_run, out=tmp_path) == str(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_bytes() == (hostile_run / "report.html").read_bytes()
    text, best = text_of(tmp_path / "report.html"), results["recommended"]
    opening = text[: text.index(" Methods ")]
    assert f"Take {best} " in opening
    entry = results["methods"][best]
    assert (
        f"uses, scores: {100 * entry['saved']['test']['worst_group']:.1f}% worst-group" in opening
    )
    assert f"is {100 * entry['validation']['worst_group']:.1f}% (mean of 3 fresh seeds)" in opening
    for name, title in ((best, f"of {best}"), ("erm", "ERM's")):
        assert f"{title} is {100 * results['methods'][name]['test']['worst_group']:.1f}%" in opening
    for due in (
        "broken: 1 of 1 trials failed",
        results["data"]["fingerprint"],
        "Pairs of settings",
    ):
        assert due in text
    assert not re.search(r" (test|train)-\d", text)  # No row is named unless asked for.

    table = pd.read_csv(tmp_path / "tables/methods.csv").set_index("study")
    assert table["labels"].to_dict() == {
        f"'{HOSTILE}": "Group labels in training",
        "dfr": "Group labels on validation, to fit",
        **dict.fromkeys(["erm", "same", "inferred"], "Group labels on validation, only to select"),
    }
    for name, row in table.iterrows():
        worst = 100 * results["methods"][name.lstrip("'")]["test"]["worst_group"]
        assert row["low"] < row["worst"] == pytest.approx(worst, abs=0.051) and worst < row["high"]
        if row["verdict"] != "first":
            assert ("cannot be told" in row["verdict"]) == (row["gap high"] >= 0)
    assert table.loc["same", "gap"] == table.loc["erm", "gap"] < 0
    assert len(set(read_report_data(Folder.at(hostile_run)).winners["erm"].hits.entity)) == 40


def test_names_stay_text_in_every_table(hostile_run, tmp_path):
    ray_ood.report(hostile_run, out=tmp_path)
    for file in (tmp_path / "tables").glob("*.csv"):
        cells = [cell for row in csv.reader(file.read_text().splitlines()) for cell in row]
        assert f"'{HOSTILE}" in cells
        assert not [cell for cell in cells if re.match(r"[=@+]|-\D", cell)]
    rendered = MarkdownIt().enable("table").render((tmp_path / "tables/groups.md").read_text())
    cells = re.findall("<td[^>]*>(.*?)</td>", rendered)
    assert not [cell for cell in cells if "<" in cell]
    assert {HOSTILE, "=1+1, @a|b", "=1+1, \\end{x} & y"} <= set(map(html.unescape, cells))
    assert latex(Sheet(["a_b", "n"], [["[1] \\end{x} & 5% $y$\n#~", 2.25]])).splitlines()[2:5] == [
        r"a\_b & n \\",
        r"\midrule",
        r"{[}1] \textbackslash{}end\{x\} \& 5\% \$y\$ \#\textasciitilde{} & 2.2 \\",
    ]


def test_runs_are_compared_where_their_test_rows_are_the_same(features, hostile_run, tmp_path):
    experiment = {"data": features.folder.uri, "methods": ["erm"], **SHORT}
    tune_here(experiment, tmp_path / "short")
    tune_here(experiment, tmp_path / "long", None, ["training.steps=200", "optimizer.lr=0.1"])
    ray_ood.report([tmp_path / "short", tmp_path / "long", hostile_run], out=tmp_path / "all")
    table = pd.read_csv(tmp_path / "all/tables/methods.csv").set_index("study")
    own = table.loc[["short: erm", "long: erm"]].sort_values("worst")
    assert own["gap"].iloc[0] == pytest.approx(-np.ptp(own["worst"]), abs=0.11)
    assert own["verdict"].iloc[1] == table.loc["run: dfr", "verdict"] == "first"


def test_several_runs_get_one_answer_and_share_their_erm(features, tmp_path, capsys):
    experiment = {"data": features.folder.uri, **SHORT, "optimizer": {"lr": 1e-9}}
    good = {"ermrs_yz": {"optimizer": {"lr": 0.1}, "training": {"steps": 60}}}
    runs = {"a": ["erm"], "good": good, "b": ["erm"]}
    found = {n: tune_here(experiment | {"methods": m}, tmp_path / n) for n, m in runs.items()}
    capsys.readouterr()
    ray_ood.report([tmp_path / name for name in runs], out=tmp_path / "all")
    text, out = text_of(tmp_path / "all/report.html"), capsys.readouterr().out
    for shown in (text, out):
        assert re.findall(r"Take \w+ from \w+", shown) == ["Take ermrs_yz from good"]
    best, erm = found["good"]["methods"]["ermrs_yz"], found["a"]["methods"]["erm"]
    gain = 100 * (best["test"]["worst_group"] - erm["test"]["worst_group"])
    assert f"The difference is {gain:+.1f} points" in text and f"from a by {gain:+.1f}" in out
    table = pd.read_csv(tmp_path / "all/tables/methods.csv")
    assert sorted(table["study"]) == ["a, b: erm", "good: ermrs_yz"]


def test_the_page_shows_the_gaps_the_error_rates_the_front_and_the_limit(features, tmp_path):
    experiment = {"data": features.folder.uri, "methods": ["rcsv"], **SHORT}
    limited = {"search.limit": {"demographic_parity": 0.9}, "search.trials": 4}
    test = tune_here(experiment, tmp_path, None, limited)["methods"]["rcsv"]["saved"]["test"]
    text, page = text_of(tmp_path / "report.html"), (tmp_path / "report.html").read_text()
    low, high = (f"{100 * end:.1f}" for end in test["demographic_parity_interval"])
    gap = f"{100 * test['demographic_parity']:.1f}"
    assert f"demographic parity {gap} {low}\N{EN DASH}{high} 90.0" in text
    for row in test["attributes"]:
        rates = (row[f"{kind}_rate"] for kind in ("selection", "false_positive", "false_negative"))
        assert f"{row['attribute']} {row['n']} {' '.join(f'{100 * r:.1f}' for r in rates)}" in text
    assert (page.count("<title>the front"), page.count("<title>the limit")) == (3, 1)


def test_it_overwrites_nothing_of_anothers(hostile_run, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(UserError, match="did not write"):
        ray_ood.report(hostile_run, out=tmp_path)
    with pytest.raises(UserError, match="holds no run"):
        ray_ood.report(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_search_renews_our_tables_and_spares_a_users_page(features, tmp_path, capsys):
    experiment = {"data": features.folder.uri, "methods": ["erm", "rcsv"], **SHORT}
    tune_here(experiment, tmp_path, ["erm"])
    ray_ood.report(tmp_path)
    tune_here(experiment, tmp_path, ["rcsv"])
    assert "rcsv" in (tmp_path / "tables/methods.tex").read_text()
    (tmp_path / "report.html").write_text("mine")
    tune_here(experiment, tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"
    assert "writes the report elsewhere" in capsys.readouterr().err


def test_further_test_splits_are_shown_and_erm_is_taken_at_its_best(tmp_path):
    rates = {"method": "erm", "optimizer": {"lr": {"grid": [1e-9, 0.1]}}}
    methods = {"plain": rates, "ermrs_yz": {"optimizer": {"lr": 0.1}}}
    experiment = {"data": "toy", "methods": methods, **SHORT, "training": {"steps": 100}}
    results = tune_here(experiment, tmp_path, None, ["search.select=accuracy"])["methods"]
    ray_ood.report(tmp_path)
    best = max(list(results)[:2], key=lambda name: results[name]["validation"]["accuracy"])
    assert f"ERM is the study {best}:" in text_of(tmp_path / "report.html")
    table = pd.read_csv(tmp_path / "tables/splits.csv")
    assert len(table) == 3 * 5
    for _, split, study, _, accuracy in table.values:
        assert accuracy == pytest.approx(100 * results[study][split]["accuracy"], abs=0.051)


def test_an_unfinished_run_is_reported_as_far_as_it_has_come(features, tmp_path, monkeypatch):
    finish = StudyRunner.finish

    def interrupt(course, *arguments):
        finish(course, *arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(StudyRunner, "finish", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tune_here({"data": features.folder.uri, "methods": ["erm", "rcsv"], **SHORT}, tmp_path)
    ray_ood.report(tmp_path, examples=True)
    text = text_of(tmp_path / "report.html")
    assert "unfinished" in text and "No winner yet" in text and "erm has reached" in text


def test_a_run_without_the_newer_files_and_columns_is_reported(features, tmp_path):
    tune_here({"data": features.folder.uri, "methods": ["erm"], **SHORT}, tmp_path / "run")
    ray_ood.report(tmp_path / "run", out=tmp_path / "new")
    (tmp_path / "run/about.json").unlink()
    logits = tmp_path / "run/rows/erm/logits.parquet"
    pq.write_table(pq.read_table(logits).drop(["entity", "environment"]), logits)
    ray_ood.report(tmp_path / "run", out=tmp_path / "old")
    assert len({(tmp_path / out / "tables/methods.csv").read_text() for out in ("new", "old")}) == 1


@pytest.mark.parametrize("kind", ["class", "few attributes", "environment", "identity group"])
def test_the_headline_is_the_worst_of_what_the_data_has(kind, tmp_path):
    few = kind == "few attributes"
    source = feature_source(classes=3, attributes=few, environments=kind == "environment")
    if few:
        kind, source.rows[2].attribute[3:] = "class", -1
    if kind == "identity group":
        marks = [np.random.default_rng(0).random((len(r.label), 2)) < 0.5 for r in source.rows]
        rows = [replace(r, identity=m) for r, m in zip(source.rows, marks, strict=True)]
        description = source.description.model_copy(update={"identities": ["x", "y"]})
        source = replace(source, description=description, rows=rows)
    data = write_dataset(source, Folder.at(tmp_path / "data"))
    experiment = {"data": data.folder.uri, "methods": ["erm"], "optimizer": {"lr": 0.2}, **SHORT}
    entry = tune_here(experiment, tmp_path / "run")["methods"]["erm"]
    winner = read_report_data(Folder.at(tmp_path / "run")).winners["erm"]
    metrics = entry["all_environments" if kind == "environment" else "test"]
    assert winner.cell == kind
    assert winner.interval.value == pytest.approx(metrics[f"worst_{kind.replace(' ', '_')}"])
    assert winner.hits.accuracies.mean(0) == pytest.approx([c["accuracy"] for c in winner.cells])


@pytest.mark.parametrize("kind", ["images", "text"])
def test_examples_are_the_worst_groups_mistakes_and_need_the_same_data(kind, features, tmp_path):
    data = (make_images if kind == "images" else make_text)(tmp_path / "data")
    model = {"name": "cnn", "width": 1} if kind == "images" else {"name": make_bert(tmp_path / "b")}
    experiment = {"data": data.folder.uri, "methods": ["erm"], "model": model, **SHORT}
    entry = tune_here(experiment, tmp_path / "run", None, ["optimizer.lr=1e-9"])["methods"]["erm"]
    page, shown = (
        tmp_path / "run/report.html",
        '<img src="data:image/jpeg' if kind == "images" else "<blockquote>",
    )
    assert shown not in page.read_text()
    moved = shutil.move(data.folder.uri, tmp_path / "moved")
    for given, cause in ((None, "Name it with --data"), (features.folder.uri, "other rows")):
        with pytest.raises(UserError, match=cause):
            ray_ood.report(tmp_path / "run", examples=True, data=given)
    ray_ood.report(tmp_path / "run", examples=True, data=moved)
    worst = min(entry["saved"]["test"]["groups"], key=lambda group: group["accuracy"])
    assert page.read_text().count(shown) == round(worst["n"] * (1 - worst["accuracy"])) > 0


def record(number, params, score):
    logged = ("score", "tie_break", "accuracy", "worst_group", "worst_class", "train_loss", "csv")
    evaluations = {"step": [1, 2], **{name: [score / 2, score] for name in logged}}
    evaluations["accuracy"] = [0.5, number * 7919 % 10_000 / 10_000]
    return Record(number, params, TrialResult("complete", None, evaluations, 1), seconds=0.1)


def random_records(count):
    """Only rho matters."""
    draws = np.random.default_rng(0)
    points = 10 ** draws.uniform([-2, -5, -1, -4], [1, 0, 0, -2], (count, 4))
    params = [
        dict(zip(["lambda", "rho", "gamma", "optimizer.lr"], p, strict=True))
        for p in points.tolist()
    ]
    return [
        record(n, p, 1 - abs(np.log10(p["rho"]) + 3) / 4 - draws.random() / 5)
        for n, p in enumerate(params)
    ]


@pytest.mark.parametrize(
    ("best", "warned"),
    [
        ({"lambda": 9}, ["upper edge of its range, 0.01 to 10"]),
        ({"rho": 1.2e-5}, ["lower edge of its range, 1e-05 to 1"]),
        ({"lambda": 0.05}, []),
        ({"gamma": 0.99}, []),  # No range could go beyond 1.
    ],
)
def test_a_winner_at_the_edge_of_its_range_is_warned_of(best, warned):
    middle = {"lambda": 1, "rho": 0.01, "gamma": 0.5, "optimizer.lr": 1e-3}
    records = [record(0, middle, 0.5), record(1, middle | best, 0.9)]
    warnings = edge_warnings(parse_studies("rcsv", {}, {})[0], records)
    assert [re.search(r"\w+ edge.*\d", text)[0] for text in warnings] == warned


def test_ten_thousand_trials_fit_in_five_megabytes(features, tmp_path):
    tune_here({"data": features.folder.uri, "methods": ["rcsv"], **SHORT}, tmp_path)
    job = Folder.at(tmp_path / "jobs/rcsv/00002")
    records = random_records(10_002)[2:]
    asked = {"numbers": [r.number for r in records], "params": [r.params for r in records]}
    job.write_json("asked.json", 1, asked | {"rungs": None})
    write_records(job, records)
    ray_ood.report(tmp_path)
    page = (tmp_path / "report.html").read_bytes()
    assert b"10,002" in page and page.count(b"h0") > 20_000 and len(page) < 5_000_000
