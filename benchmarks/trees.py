"""The default search on tables: beside LightGBM and Fairlearn, and on ten times the rows."""

import json
import os
import time
from collections.abc import Iterator

import numpy as np
from sklearn.metrics import roc_auc_score

import ray_ood
from benchmarks.harness import Bench, Result, data_folder, timed
from benchmarks.table_peers import (
    ADULT_COLUMNS,
    CASES,
    PEERS,
    Answers,
    Case,
    groups_of,
    worst_group,
)
from benchmarks.tables import ROWS, write_loans

_RESAMPLES = 1000


def our_answers(case: Case, bench: Bench) -> Answers:
    """Of the saved model that `tune` recommends."""
    data, run = case.prepare(bench.folder() / "data"), bench.folder()
    ray_ood.tune(data, out=run, overrides={"resources.ray": False})
    scored = ray_ood.load(run).predict(case.rows("test")[0])
    return Answers(scored["prediction"].to_numpy(), scored["probability_1"].to_numpy())


def _describe(answers: Answers, label: np.ndarray, groups: np.ndarray) -> str:
    correct = answers.prediction == label
    text = f"worst group {worst_group(correct, groups):.1%}, accuracy {correct.mean():.1%}"
    return (
        text
        if answers.score is None
        else f"{text}, AUROC {roc_auc_score(label, answers.score):.1%}"
    )


def _lead(
    ours: np.ndarray, theirs: np.ndarray, groups: np.ndarray, units: np.ndarray
) -> np.ndarray:
    """The 95% interval of the lead in the worst group, over resamples of rows or of patients."""
    generator, units = np.random.default_rng(0), np.unique(units, return_inverse=True)[1]
    leads = []
    for _ in range(_RESAMPLES):
        weight = generator.exponential(size=units.max() + 1)[units]
        each = (
            np.bincount(groups, weight * c) / np.bincount(groups, weight) for c in (ours, theirs)
        )
        leads.append(np.subtract(*map(np.min, each)))
    return np.percentile(leads, [2.5, 97.5])


def beside_peers(bench: Bench) -> Iterator[Result]:
    for name, load in CASES.items():
        case = load()
        _, label, attribute = case.rows("test")
        groups, correct, lines = groups_of(label, attribute), {}, []
        for model, fit in {"ray-ood": lambda case: our_answers(case, bench), **PEERS}.items():
            began = time.process_time()
            answers = fit(case)
            correct[model], seconds = answers.prediction == label, time.process_time() - began
            lines.append(f"\n  {model}: {_describe(answers, label, groups)}, {seconds:.0f} CPU-s")
        best = max(PEERS, key=lambda peer: worst_group(correct[peer], groups))
        units = case.roles.get("entity", np.arange(len(case.label)))[case.split == "test"]
        low, high = 100 * _lead(correct["ray-ood"], correct[best], groups, units)
        lead = 100 * (worst_group(correct["ray-ood"], groups) - worst_group(correct[best], groups))
        detail = f"The 95% interval is {low:+.1f} to {high:+.1f}.{''.join(lines)}"
        yield Result(
            f"{name}, points ahead of {best}", lead, detail, at_least=round((low - high) / 2, 1)
        )


def adult(bench: Bench) -> Iterator[Result]:
    """The two commands of reports/adult.md."""
    data, run = bench.folder() / "data", bench.folder()
    source = ("--source", data_folder() / "adult", "--columns", ADULT_COLUMNS)
    timed(
        "ray_ood", "prepare", "table", *source, "--label=income", "--attribute=sex", "--out", data
    )
    usage = timed("ray_ood", "tune", data, "--out", run, "resources.ray=false")
    results = json.loads((run / "results.json").read_text())
    name = results["recommended"]
    test, detail = results["methods"][name]["saved"]["test"], f"{name}, in {usage.seconds:.0f} s."
    yield Result("Adult, worst group", 100 * test["worst_group"], detail, at_least=80)
    yield Result("Adult, AUROC", 100 * test["auroc"], detail, at_least=92)


def scale(bench: Bench) -> Iterator[Result]:
    """Both sizes take trees, whichever family would win on them."""
    costs = []
    for rows in ROWS:
        folder = bench.folder()
        source = write_loans(folder / "loans.csv", rows)
        roles = ("--label=repaid", "--attribute=region", "--out", folder / "data")
        timed("ray_ood", "prepare", "table", "--source", source, *roles)
        options = ("--method=rcsv", "search.seeds=0", "search.trials=1", "model.name=trees")
        before = sum(os.times()[2:4])
        usage = timed(
            "ray_ood",
            "tune",
            folder / "data",
            "--out",
            folder / "run",
            "resources.ray=false",
            *options,
        )
        costs.append((usage.seconds, sum(os.times()[2:4]) - before, usage.megabytes))
    detail = "; ".join(f"{s:.0f} s, {cpu:.0f} CPU-s and {mb:,.0f} MB" for s, cpu, mb in costs[::-1])
    yield Result(
        "tune, ten times the rows, time", costs[1][0] / costs[0][0], f"{detail}.", at_most=12
    )
