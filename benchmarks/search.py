"""The training steps that the search needs to match a random search of whole trials."""

import contextlib
import io
import math
import statistics
from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Bench, Result, search_here
from ray_ood.evaluation.selection import RULES
from ray_ood.io.storage import Folder
from ray_ood.models.hardware import own_threads
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.records import read_records
from ray_ood.runs.run import Run
from ray_ood.training.loop import Loop
from ray_ood.training.study import Study
from ray_ood.training.trial import TrialConfig

TRIALS, SEEDS = 200, 20


def random_trials(study: Study, count: int, seed: int) -> list[TrialConfig]:
    generator = np.random.default_rng(seed)
    return [study.trial(study.random_point(generator)) for _ in range(count)]


def _random_search(experiment: Experiment, bench: Bench, seed: int) -> tuple[float, int]:
    """Its best score and its steps. Packs make it quicker, and change neither."""
    trials = random_trials(experiment.studies[0], TRIALS, seed)
    outcomes = Loop(trials, bench.features, RULES["worst_group"]).run().outcomes
    return max(o.rank[0] for o in outcomes if o.rank), sum(o.steps for o in outcomes)


def _progress(experiment: Experiment, out: Folder) -> np.ndarray:
    """After each pack, all the steps so far and the best score so far."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        search_here(experiment, out)
    jobs = Run(out).jobs("rcsv")
    packs = [[r.outcome for r in read_records(jobs / name)] for name in sorted(jobs.names())]
    steps = np.cumsum([sum(outcome.steps for outcome in pack) for pack in packs])
    best = [max(outcome.rank[0] if outcome.rank else 0 for outcome in pack) for pack in packs]
    return np.array([steps, np.maximum.accumulate(best)])


def _share_to_reach(targets: list[float], curves: list[np.ndarray]) -> float:
    """The share of steps at which the mean of the searches' best scores reaches the targets'."""
    for share in np.sort(np.concatenate([shares for shares, _ in curves])):
        reached = [best[shares <= share].max(initial=0) for shares, best in curves]
        if np.mean(reached) >= np.mean(targets):
            return float(share)
    return math.inf


def measure(bench: Bench) -> Iterator[Result]:
    targets, curves = [], []
    for seed in range(SEEDS):
        overrides = {"data": bench.features.folder.uri, "training.seed": seed}
        overrides["search"] = {"trials": TRIALS, "seed": seed, "seeds": 0}
        # The experiment's defaults were found on this validation split, and would be a head start.
        experiment = Experiment.load("waterbirds_frozen", ["rcsv"], overrides | _no_defaults())
        with own_threads(1):
            target, steps = _random_search(experiment, bench, seed)
        targets.append(target)
        curves.append(_progress(experiment, Folder.at(bench.folder())) / [[steps], [1]])
    shares = [_share_to_reach([t], [curve]) for t, curve in zip(targets, curves, strict=True)]
    detail = (
        f"The mean best score of {SEEDS} seeds reaches theirs, {100 * np.mean(targets):.2f}, and "
        f"ends at {100 * np.mean([best[-1] for _, best in curves]):.2f}. Seed by seed, the median "
        f"is {statistics.median(shares):.2f}, and {shares.count(math.inf)} never match."
    )
    what = f"Steps to match {TRIALS} random trials, as a share of theirs"
    yield Result(what, _share_to_reach(targets, curves), detail, at_most=0.25)


def _no_defaults() -> dict[str, None]:
    keys = ("methods.rcsv.lambda", "optimizer.lr", "optimizer.weight_decay")
    return {f"{key}.default": None for key in keys}
