"""The table of studies by held-out fold, and the verdict on ERM that opens a page."""

import csv
import html
import math
import re

import numpy as np
import pandas as pd
import pytest

import ray_ood
from ray_ood.api.report import read_report_data
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.evaluation.intervals import Interval, mean_interval
from ray_ood.io.storage import Folder
from ray_ood.reporting.folds import fold_tables
from ray_ood.reporting.verdict import Verdict
from tests.support import tune_here

SITES = ["<b>north", "R&D_2", "south"]
TRAINED = {"optimizer": {"lr": 0.1}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The label shows less at each further site."""
    generator, chunks = np.random.default_rng(0), []
    for split, rows in {"train": 240, "validation": 90, "test": 30}.items():
        label, site = np.arange(rows) % 2, np.arange(rows) % 3
        inputs = generator.normal(size=(rows, 2)) + ((2 * label - 1) * (2 - site / 2))[:, None]
        names = [f"{split}-{row}" for row in range(rows)]
        chunks.append(Rows(split, names, {"features": inputs}, label, environment=site))
    inputs = Inputs(kind="features", views={"features": (2,)})
    about = Description(name="sites", inputs=inputs, classes=["no", "yes"], environments=SITES)
    return write_dataset(Source(about, chunks), Folder.at(tmp_path_factory.mktemp("sites")))


def search(data, out, methods, select="accuracy", seeds=2, **more):
    experiment = {
        "data": data.folder.uri,
        "methods": methods,
        "optimizer": {"name": "sgd", "lr": 1e-9, "weight_decay": 0},
        "training": {"steps": 8, "evaluations": 1},
        "search": {"select": select, "seeds": seeds},
    }
    results = tune_here(experiment | more, out)
    page = (out / "report.html").read_text("utf-8").partition("<main")[2]
    return results, page


def paragraphs(page):
    found = re.findall(r"<(?:p|h1)>(.*?)</(?:p|h1)>", page, re.S)
    return [html.unescape(re.sub("<.*?>", "", text)) for text in found]


@pytest.mark.slow
def test_the_table_has_each_folds_test_score_their_mean_and_the_worst(data, tmp_path, capsys):
    methods = {"erm": {}, "swad": TRAINED}
    results, page = search(data, tmp_path, methods, folds={"by": "environment"})
    printed = capsys.readouterr().out
    ray_ood.report(tmp_path)
    erm, swad, best = csv.DictReader((tmp_path / "tables/folds.csv").read_text().splitlines())

    entry = results["methods"]["swad"]
    scores = [100 * entry["folds"][site]["test"]["accuracy"] for site in SITES]
    expected = [f"{score:.1f}" for score in (*scores, np.mean(scores), min(scores))]
    assert len(set(expected[:3])) > 1
    for row in (swad, best):
        assert [row[column] for column in (*SITES, "mean", "worst")] == expected
        assert row["chosen by"] == "training-domain validation accuracy"
    mean = f"{expected[3]} ± {100 * entry['test']['std']['accuracy']:.1f}"
    assert mean in printed and "chosen by training-domain validation accuracy" in printed

    tex = (tmp_path / "tables/folds.tex").read_text()
    assert r"\textless{}b\textgreater{}north & R\&D\_2 & south & mean & worst" in tex
    assert mean.replace("±", r"$\pm$") in tex and tex in html.unescape(page)
    assert "<b>north" not in page

    (table,) = fold_tables(read_report_data(Folder.at(tmp_path)))
    gain = table.verdict.gains["swad"]
    assert 100 * gain.value == pytest.approx(np.mean(scores) - float(erm["mean"]), abs=0.05)


@pytest.mark.slow
def test_leaving_out_ranks_the_studies_by_their_scores_on_the_sites_left_out(data, tmp_path):
    methods = {"still": {"method": "erm"}, "trained": {"method": "erm"} | TRAINED}
    folds = {"by": "environment", "select": "leave_one_domain_out"}
    search(data, tmp_path, methods, seeds=0, folds=folds)
    report_data = read_report_data(Folder.at(tmp_path))
    still, trained = (report_data.results["methods"][name]["folds"] for name in methods)
    trials = pd.read_parquet(tmp_path / "folds/south/trials.parquet").query("best")
    assert trained["south"]["left_out_score"] == trials.set_index("study")["score"]["trained"]
    for site in SITES:
        assert trained[site]["validation"]["accuracy"] > still[site]["validation"]["accuracy"]
        still[site]["left_out_score"] = trained[site]["left_out_score"] + 0.01
    (table,) = fold_tables(report_data)
    assert {table.erm.name, *(winner.study for winner in table.best.winners)} == {"still"}


@pytest.mark.slow
def test_a_search_for_the_worst_class_is_judged_by_it_and_no_gain_is_said_first(data, tmp_path):
    methods = {"erm": TRAINED, "swad": {}}
    results, page = search(data, tmp_path, methods, "worst_class", 0, folds={"count": 2})
    assert paragraphs(page)[0] == "No clear gain over ERM"
    erm, swad = (results["methods"][name]["test"]["worst_class"] for name in methods)
    assert "in mean worst-class accuracy on the held-out folds" in paragraphs(page)[1]
    assert f"by {100 * (swad - erm):+.1f} points" in paragraphs(page)[1]
    assert page.index("Worst-class accuracy on each") < page.index("Accuracy on each held-out fold")


@pytest.mark.slow
@pytest.mark.parametrize("trained", ["erm", "swad"])
def test_without_folds_the_page_opens_with_the_verdict_only_if_none_wins(data, tmp_path, trained):
    methods = {"erm": {}, "swad": {}} | {trained: TRAINED}
    first = paragraphs(search(data, tmp_path, methods, seeds=0)[1])[0]
    assert first.startswith("No method beats ERM" if trained == "erm" else "Take swad")


def test_a_method_beats_erm_only_if_its_whole_interval_is_above():
    wide, clear = Interval(0.05, -0.01, 0.11), Interval(0.02, 0.01, 0.03)
    assert Verdict("accuracy", "erm", {"wide": wide}).sentence.startswith("No method beats ERM")
    assert Verdict("accuracy", "plain", {"wide": wide, "clear": clear}).sentence == (
        "clear beats ERM in accuracy, by +2.0 points (95% interval +1.0 to +3.0). "
        "ERM is the study plain."
    )


def test_the_margins_of_folds_add_in_quadrature():
    mean = mean_interval([Interval(0.1, 0.07, 0.15), Interval(0.3, 0.26, 0.35)])
    assert (mean.value, mean.low) == pytest.approx((0.2, 0.175))
    assert mean.high == pytest.approx(0.2 + 0.05 / math.sqrt(2))
