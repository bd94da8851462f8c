"""The mean of METRICS over folds, which have different rows, and may have different groups."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ray_ood.evaluation.metrics import Metrics

# The lists of METRICS that can be pooled, and the keys that name a cell of each.
_CELLS = {
    "groups": ("label", "attribute"),
    "environments": ("environment",),
    "identity_groups": ("label", "identity"),
}


def mean_over_folds(folds: Sequence[Metrics], seeds: Sequence[Sequence[Metrics]] = ()) -> Metrics:
    """Each fold counts the same, whatever its size. A metric that one lacks has no mean.

    `seeds` has the METRICS of every fold for each seed, and gives `std`.
    """
    mean = _numbers(folds)
    mean["one_class"] = any(fold["one_class"] for fold in folds)
    for key, names in _CELLS.items():
        if cells := [cell for fold in folds for cell in fold.get(key, ())]:
            mean[key] = _pooled(cells, names)
    if len(seeds) > 1:
        each = list(map(_numbers, seeds))
        known = [name for name in each[0] if all(one.get(name) is not None for one in each)]
        mean["std"] = {name: float(np.std([one[name] for one in each], ddof=1)) for name in known}
    return mean


def _numbers(folds: Sequence[Metrics]) -> Metrics:
    names = (n for fold in folds for n, value in fold.items() if isinstance(value, float | None))
    values = {name: [fold.get(name) for fold in folds] for name in dict.fromkeys(names)}
    return {
        name: None if None in own else float(np.mean(np.array(own))) for name, own in values.items()
    }


def _pooled(cells: list[dict[str, Any]], names: tuple[str, ...]) -> list[dict[str, Any]]:
    by_name = defaultdict(list)
    for cell in cells:
        by_name[tuple(cell[name] for name in names)].append((cell["accuracy"], cell["n"]))
    pooled = []
    for key, parts in by_name.items():
        accuracies, sizes = zip(*parts, strict=True)
        scores = {"n": sum(sizes), "accuracy": float(np.average(accuracies, weights=sizes))}
        pooled.append(dict(zip(names, key, strict=True)) | scores)
    return pooled
