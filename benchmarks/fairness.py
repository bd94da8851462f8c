"""On Adult, beside Fairlearn: the most accurate model within a limit, and the estimator's time."""

import time
from collections.abc import Iterator

import numpy as np
from fairlearn.metrics import equalized_odds_difference

import ray_ood
from benchmarks.harness import Bench, Result
from benchmarks.table_peers import adult, exponentiated_gradient, groups_of, worst_group

LIMIT = 0.03


def limit(bench: Bench) -> Iterator[Result]:
    """Fairlearn measures both models' gaps. Neither model reads sex."""
    case, folder = adult(), bench.folder()
    x, y, sex = case.rows("test")
    asked = {"search.select": "accuracy", "search.limit.equalized_odds": LIMIT}
    ray_ood.tune(
        case.prepare(folder / "data"),
        out=folder / "run",
        overrides=asked | {"resources.ray": False},
    )
    ours = ray_ood.predict(folder / "run", x)["prediction"].to_numpy()
    peer = exponentiated_gradient(case).prediction
    (accuracy, gap), (peer_accuracy, peer_gap) = (
        (100 * np.mean(p == y), 100 * equalized_odds_difference(y, p, sensitive_features=sex))
        for p in (ours, peer)
    )
    beside = "ExponentiatedGradient has"
    yield Result("Test accuracy", accuracy, f"{accuracy:.2f}; {beside} {peer_accuracy:.2f}", 87.0)
    yield Result("Test gap in equalised odds", gap, f"{beside} {peer_gap:.2f}", at_most=4)


def estimator(bench: Bench) -> Iterator[Result]:
    """Both are fitted on the same rows, with their default settings."""
    case = adult()
    (x, y, sex), (test_x, test_y, test_sex) = case.rows("train"), case.rows("test")
    model, started = ray_ood.RobustClassifier(), time.perf_counter()
    prediction = model.fit(x, y, sensitive_features=sex).predict(test_x)
    between = time.perf_counter()
    exponentiated_gradient(case)
    ours, peer = between - started, time.perf_counter() - between
    worst = 100 * worst_group(prediction == test_y, groups_of(test_y, test_sex))
    detail = f"{ours:.1f} s against {peer:.1f} s; its worst group on test is {worst:.1f}"
    yield Result("RobustClassifier's time over Fairlearn's", ours / peer, detail, at_most=1)
