"""Small searches, of about ten seconds each, on which ways of searching are compared.

The folder that `RAY_OOD_TEST_DATA` names must hold the UCI files of `adult/` and `bank_marketing/`.
"""

import contextlib
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sklearn import datasets

import ray_ood
from benchmarks.harness import Bench, data_folder, search_here
from benchmarks.table_peers import ADULT_COLUMNS
from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import MANIFEST
from ray_ood.io.storage import Folder, cache_folder
from ray_ood.runs.experiment import Experiment
from ray_ood.search.plan import Plan


@dataclass(frozen=True)
class Case:
    """A dataset, with the model and ranges that `ray-ood tune DATA` chooses for it."""

    name: str
    data: Callable[[Bench], Dataset]
    # Shorter training than that command's, where it is long.
    steps: int = 400

    def experiment(
        self,
        bench: Bench,
        seed: int,
        method: str = "rcsv",
        overrides: Mapping[str, Any] | None = None,
    ) -> Experiment:
        """One study of 32 trials. No two values of `seed` share a training seed."""
        overrides = dict(overrides or {})
        document = Plan.choose(self.data(bench), 0, overrides).document
        settings = {
            "training.steps": self.steps,
            "training.seed": 1000 * seed,
            "search.seed": seed,
            "search.trials": 32,
            "search.select": "worst_group",
        }
        return Experiment.load(document, [method], settings | overrides)


def search_quietly(experiment: Experiment, out: Folder) -> dict:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return search_here(experiment, out)


def _prepared(name: str, kind: str, source: str = "", **options: Any) -> Callable[[Bench], Dataset]:
    """Prepares a dataset once, into the cache."""

    def data(bench: Bench) -> Dataset:
        folder = cache_folder() / "search-cases" / name
        if not folder.has(MANIFEST):
            path = data_folder() / source if source else None
            with contextlib.redirect_stdout(io.StringIO()):
                ray_ood.prepare(kind, source=path, out=folder.uri, **options)
        return Dataset.open(folder)

    return data


CASES = {
    case.name: case
    for case in (
        Case(
            "adult",
            _prepared(
                "adult",
                "table",
                "adult",
                label="income",
                attribute="sex",
                columns=ADULT_COLUMNS.split(","),
            ),
        ),
        Case(
            "bank",
            _prepared(
                "bank",
                "table",
                "bank_marketing/bank-additional-full.csv.gz",
                label="y",
                attribute="housing",
                unknown="unknown",
                drop="duration",
            ),
        ),
        Case("digits", _prepared("digits", "digits")),
        Case("toy", _prepared("toy", "toy")),
    )
}
# Its classes lie so far apart that nearly every trial gets all validation rows right.
SATURATED = Case(
    "saturated",
    _prepared(
        "saturated",
        "toy",
        settings={"dimensions": 20, "correlation": 0.5, "validation_rows": 200},
    ),
)


def _bundled(name: str, keeps: Callable[[Any], Any] = lambda table: table) -> Case:
    """One of scikit-learn's small tables. They have no attribute."""

    def data(bench: Bench) -> Dataset:
        folder = cache_folder() / "search-cases" / f"sklearn-{name}"
        if not folder.has(MANIFEST):
            table = keeps(getattr(datasets, f"load_{name}")(as_frame=True).frame)
            with contextlib.redirect_stdout(io.StringIO()):
                ray_ood.prepare("table", source=table, label="target", out=folder.uri)
        return Dataset.open(folder)

    return Case(name, data)


# Easy problems with few validation rows, on which many trials tie.
SATURATED_CASES = [
    SATURATED,
    Case(
        "few digits",
        _prepared("few-digits", "digits", settings={"agreement": 0.5, "train_rows": 1700}),
    ),
    _bundled("breast_cancer"),
    _bundled("iris"),
    _bundled("wine"),
    _bundled("digits", lambda table: table[table["target"] < 3]),
]
