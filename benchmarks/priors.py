"""The first trials in `ray_ood/search/priors.py`: settings that do well across our benchmarks.

Waterbirds takes no part, so that `search` can judge them on it.
"""

from collections.abc import Iterator

import numpy as np
from scipy.stats import qmc

from benchmarks.harness import Bench, Result, data_folder, timed
from benchmarks.trees import ADULT_COLUMNS
from ray_ood.data.dataset import Dataset
from ray_ood.evaluation.selection import RULES
from ray_ood.models.hardware import own_threads
from ray_ood.runs.experiment import Experiment
from ray_ood.search.preflight import open_data
from ray_ood.training.loop import Loop
from ray_ood.training.study import Params, Study

METHODS, CANDIDATES, OPTIMIZERS, KEPT = ("rcsv", "rcsv_u", "group_dro"), 32, 8, 3
_SHARED = {
    "model": {"name": "linear"},
    "optimizer": {
        "name": "sgd",
        "lr": {"loguniform": [1e-4, 3e-2]},
        "weight_decay": {"loguniform": [1e-3, 10]},
    },
    "training": {"steps": 400, "batch_size": 128, "evaluations": 8},
}


def _datasets(bench: Bench) -> list[dict]:
    adult, source = bench.folder() / "adult", ("--source", data_folder() / "adult")
    roles = ("--columns", ADULT_COLUMNS, "--label=income", "--attribute=sex")
    timed("ray_ood", "prepare", "table", *source, *roles, "--out", adult)
    mnist = {"data": "colored_mnist", "source": str(data_folder() / "mnist")}
    return [{"data": "digits"}, {"data": "toy"}, {"data": str(adult)}, mnist]


def _spread(study: Study, keys: list[str], count: int) -> list[Params]:
    """Points that cover these ranges evenly, to two digits."""
    shares = qmc.Sobol(len(keys), rng=0).random(count)
    values = [[study.ranges[k].at(s) for k, s in zip(keys, own, strict=True)] for own in shares]
    return [{k: float(f"{v:.2g}") for k, v in zip(keys, own, strict=True)} for own in values]


def _scores(study: Study, data: Dataset, candidates: list[Params]) -> np.ndarray:
    """Each candidate's validation worst group, as a mean over its better half of the optimisers."""
    optimizers = _spread(study, [key for key in study.ranges if "." in key], OPTIMIZERS)
    trials = [study.trial(own | optimizer) for own in candidates for optimizer in optimizers]
    outcomes = Loop(trials, data, RULES["worst_group"]).run().outcomes
    scores = np.reshape([o.rank[0] if o.rank else 0 for o in outcomes], (len(candidates), -1))
    return np.sort(scores)[:, OPTIMIZERS // 2 :].mean(1)


def measure(bench: Bench) -> Iterator[Result]:
    """Greedily, each next point is the one that most lowers the mean regret of the best so far."""
    documents = _datasets(bench)
    for method in METHODS:
        rows = []
        for document in documents:
            experiment = Experiment.load(document | _SHARED | {"methods": {method: {}}})
            (study,), data = experiment.studies, open_data(experiment)[1]
            candidates = _spread(study, [key for key in study.ranges if "." not in key], CANDIDATES)
            with own_threads(1):
                rows.append(_scores(study, data, candidates))
        regrets = np.max(rows, 1, keepdims=True) - np.array(rows)
        left = np.full((len(rows), 1), np.inf)
        for _ in range(KEPT):
            place = int(np.minimum(left, regrets).mean(0).argmin())
            left = np.minimum(left, regrets[:, [place]])
            yield Result(f"{method}, points of regret", 100 * left.mean(), str(candidates[place]))
