"""What finalists gain over taking the best trial, and what a search spends on saturated data."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import sem

from benchmarks.harness import Bench, Result
from benchmarks.search_cases import CASES, SATURATED_CASES, Case, search_quietly
from ray_ood.io.storage import Folder
from ray_ood.runs.run import Run
from ray_ood.runs.trial_log import stored_records

# The design was developed on the search seeds from 100 upwards.
SEEDS = range(5)

Row = dict[str, float]


def _steps(out: Folder, name: str, entry: Mapping[str, Any], case: Case) -> tuple[int, int]:
    """Those of the search with its finalists, and those of the fresh seeds."""
    run = Run(out)
    records = stored_records(run.jobs(name), run.studies()[name])
    searched = sum(record.outcome.steps for record in records) + entry["finalists"]["steps"]
    return searched, len(entry["seeds"]) * case.steps


def _row(bench: Bench, case: Case, seed: int, out: Folder, finalists: int | None) -> Row:
    experiment = case.experiment(bench, seed, overrides={"search.finalists": finalists})
    entry = search_quietly(experiment, out)["methods"]["rcsv"]
    saved, fresh = (100 * m["validation"]["worst_group"] for m in (entry["saved"], entry))
    means = {row["trial"]: 100 * row["mean"] for row in entry["finalists"]["trials"]}
    return {
        "fall": means.get(entry["trial"], saved) - fresh,
        "saved model's fall": saved - fresh,
        "test": 100 * entry["test"]["worst_group"],
        "saved model's test": 100 * entry["saved"]["test"]["worst_group"],
        "steps": sum(_steps(out, "rcsv", entry, case)) / case.steps,
    }


def compare(bench: Bench, case: Case, seed: int) -> tuple[Row, Row]:
    """The best trial, and the finalists' winner. Both come from the same trials."""
    out = bench.folder()
    best = _row(bench, case, seed, Folder.at(out), finalists=1)
    shutil.rmtree(out / "winners")
    return best, _row(bench, case, seed, Folder.at(out), finalists=None)


def summarize(pairs: Mapping[str, Sequence[tuple[Row, Row]]]) -> Iterator[Result]:
    def both(key: str) -> tuple[np.ndarray, np.ndarray, str]:
        by_case = {name: [[a[key], b[key]] for a, b in own] for name, own in pairs.items()}
        by_case["all"] = [pair for own in by_case.values() for pair in own]
        means = ("{} {:.2f} to {:.2f}".format(n, *np.mean(own, 0)) for n, own in by_case.items())
        before, after = np.transpose(by_case["all"])
        error = f"The change has a standard error of {sem(after - before):.2f}."
        return before, after, f"From the best trial to finalists: {', '.join(means)}. {error}"

    for key, most in (("fall", 0.5), ("saved model's fall", None), ("steps", 1.25)):
        before, after, detail = both(key)
        yield Result(f"Ratio of the {key}", after.mean() / before.mean(), detail, at_most=most)
    for key, least in (("test", 0), ("saved model's test", None)):
        before, after, detail = both(key)
        what = f"Points gained in the {key} worst group"
        yield Result(what, (after - before).mean(), detail, at_least=least)


def measure(bench: Bench) -> Iterator[Result]:
    yield from summarize(
        {name: [compare(bench, case, seed) for seed in SEEDS] for name, case in CASES.items()}
    )


def spent(bench: Bench, case: Case, seed: int) -> tuple[float, bool]:
    """The share of the budget that a search takes, and whether most of all its trials would tie.

    The budget is every trial and fresh seed, trained to its end.
    """
    out, by_class = Folder.at(bench.folder()), {"search.select": "worst_class"}
    experiment = case.experiment(bench, seed, "ermrs_y", by_class)
    entry = search_quietly(experiment, out)["methods"]["ermrs_y"]
    budget = (experiment.search.trials + experiment.search.seeds) * case.steps
    share = sum(_steps(out, "ermrs_y", entry, case)) / budget
    if entry["trials"] < experiment.search.trials:
        to_the_end = by_class | {"search.stop_on_ties": False, "search.seeds": 0}
        search_quietly(case.experiment(bench, seed, "ermrs_y", to_the_end), out)
    records = stored_records(Run(out).jobs("ermrs_y"), experiment.studies[0])
    scores = [record.outcome.at_best("score") for record in records]
    return share, 2 * scores.count(max(scores)) > len(scores)


def saturated(bench: Bench) -> Iterator[Result]:
    shares: dict[bool, dict[str, list[float]]] = {True: defaultdict(list), False: defaultdict(list)}
    for case in SATURATED_CASES:
        for seed in SEEDS:
            share, most_tie = spent(bench, case, seed)
            shares[most_tie][case.name].append(share)
    for most_tie, by_case in shares.items():
        if by_case:
            what = f"Share of the budget spent where {'most' if most_tie else 'fewer'} trials tie"
            detail = ", ".join(f"{n} {np.mean(s):.2f} ({len(s)} seeds)" for n, s in by_case.items())
            mean = float(np.mean([share for own in by_case.values() for share in own]))
            yield Result(what, mean, f"{detail}.", at_most=0.25 if most_tie else None)
