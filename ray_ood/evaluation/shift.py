"""Whether a winner does so much worse on test than on validation that the two splits differ."""

import math
from collections import Counter
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

from ray_ood.evaluation.intervals import wilson
from ray_ood.evaluation.metrics import Metrics

# Choosing on validation costs a few points even where the splits are alike.
_LEAST_FALL = 0.05
# The key of METRICS that lists the groups behind each metric.
_LISTED = {
    "worst_group": "groups",
    "group_mean": "groups",
    "worst_environment": "environments",
    "worst_identity_group": "identity_groups",
}


def _measured(metrics: Metrics, name: str) -> list[tuple[float, float]]:
    """The accuracies of which a metric is the lowest, each with the rows that it rests on."""
    cells = metrics.get(_LISTED.get(name, "groups")) or metrics["groups"]
    if name in _LISTED and name.startswith("worst_"):
        return [(cell["accuracy"], cell["n"]) for cell in cells]
    classes: Counter[str] = Counter()
    for cell in cells:
        classes[cell["label"]] += cell["n"]
    sizes = [cell["n"] for cell in cells] if name in ("group_mean", "worst_auroc") else None
    sizes = sizes or list(classes.values())
    if name == "accuracy":
        return [(metrics[name], sum(sizes))]
    if name.endswith("_mean"):
        return [(metrics[name], len(sizes) ** 2 / sum(1 / size for size in sizes))]
    return [(metrics[name], min(sizes))]


def _margin(validation: Metrics, test: Metrics, name: str) -> float:
    """How far test may lie below validation by chance, at 95%.

    The lowest of many small groups is low by luck, so the test groups share out the error rate.
    """
    lowest = _measured(test, name)
    z = NormalDist().inv_cdf(1 - 0.025 / len(lowest))
    above = min(wilson(accuracy, rows, z)[1] for accuracy, rows in lowest) - test[name]
    below = validation[name] - wilson(*min(_measured(validation, name)))[0]
    return math.hypot(above, below)


def fall_on_test(study: Mapping[str, Any]) -> dict[str, Any] | None:
    """For a study of `results.json`: a metric that falls by 5 points or more, and beyond noise.

    The selection metric is tried first, and then the worst group, or else the worst class.
    """
    validation, test = study["validation"], study["test"]
    if not validation or not test:
        return None
    names = [study["selection"].removeprefix("expected_"), "worst_group", "worst_class"]
    shared = [n for n in names if validation.get(n) is not None and test.get(n) is not None]
    for name in list(dict.fromkeys(shared))[: 1 if shared[0] == "worst_group" else 2]:
        fall = validation[name] - test[name]
        if fall >= _LEAST_FALL and fall > (noise := _margin(validation, test, name)):
            scores = {"validation": validation[name], "test": test[name]}
            return {"metric": name, **scores, "noise": noise}
    return None
