"""Fits the threshold that turns the positive class's probability into a prediction."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ray_ood.data.labels import FEWEST_JUDGED, Labels
from ray_ood.evaluation.fairness import (
    RATES_OF_GAPS,
    excess,
    gaps,
    outcome_cells,
    overall_shares,
    rates,
)
from ray_ood.evaluation.metrics import Cells, rows_by_code

# Under a limit, every group's rates are held for each threshold, so only this many are tried.
_MOST_TRIED = 500


def _candidates(probability: np.ndarray, most: int | None = None) -> np.ndarray:
    """Every threshold that matters. Each lies between two rows, so that rounding moves no row."""
    values = np.unique(probability)
    cuts = np.concatenate([[0.0], (values[:-1] + values[1:]) / 2, [np.nextafter(1, 2)]])
    if most is None or len(cuts) <= most:
        return cuts
    return np.asarray(cuts[np.linspace(0, len(cuts) - 1, most).round().astype(np.int64)])


def _below(cuts: np.ndarray, probability: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The weight of the rows under each threshold."""
    order = np.argsort(probability)
    return np.asarray(np.append(0, weight[order].cumsum())[probability[order].searchsorted(cuts)])


def _accuracy(
    cuts: np.ndarray, probability: np.ndarray, is_positive: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    missed = _below(cuts, probability[is_positive], weight[is_positive])
    rejected = _below(cuts, probability[~is_positive], weight[~is_positive])
    return np.asarray((weight[is_positive].sum() - missed + rejected) / weight.sum())


def _merits(
    cuts: np.ndarray, probability: np.ndarray, labels: Labels, positive: int, metric: str
) -> tuple[np.ndarray, np.ndarray]:
    """What breaks ties between thresholds, and the metric (or its sum over groups) at each."""
    is_positive, weight = labels.label == positive, labels.weights()
    cell = labels.group if "group" in metric else labels.label * (metric != "accuracy")
    lowest, total = np.ones(len(cuts)), np.zeros(len(cuts))
    for rows in rows_by_code(cell).values():
        accuracy = _accuracy(cuts, probability[rows], is_positive[rows], weight[rows])
        lowest, total = np.minimum(lowest, accuracy), total + accuracy
    return (total, lowest) if metric.startswith("worst") else (lowest, total)


def _selected(cuts: np.ndarray, probability: np.ndarray, labels: Labels, positive: int) -> Cells:
    """The share that each threshold selects in each of `outcome_cells`, as [cuts, cells]."""
    cell, weight = outcome_cells(labels, positive), labels.weights()
    cells = Cells.of(probability, cell, weight)
    under = [_below(cuts, probability[rows], weight[rows]) for rows in rows_by_code(cell).values()]
    return replace(cells, means=1 - np.transpose(under) / cells.totals)


def best_threshold(
    probability: np.ndarray,
    labels: Labels,
    positive: int,
    metric: str,
    limit: Mapping[str, float] | None = None,
) -> float:
    """The threshold that maximises the lowest, or the mean, accuracy of the metric's groups.

    With a `limit` on gaps it is the best of those within the limit, or else the nearest to it.
    """
    cuts = _candidates(probability, _MOST_TRIED if limit else None)
    keys = [*_merits(cuts, probability, labels, positive, metric)]
    if limit:
        share = 1 - _below(cuts, probability, labels.weights()) / labels.weights().sum()
        measured = gaps(_selected(cuts, probability, labels, positive))
        keys.append(-excess(measured | overall_shares(share, labels, positive), limit))
    return float(cuts[np.lexsort(keys)[-1]])


def threshold_reaching(
    probability: np.ndarray, labels: Labels, positive: int, metric: str, least: float
) -> float:
    """The threshold where sensitivity or specificity reaches `least` and the other is highest."""
    cuts, is_positive = _candidates(probability), labels.label == positive
    own = is_positive == (metric == "sensitivity")
    reached = _accuracy(cuts, probability[own], is_positive[own], labels.weights()[own])
    enough = cuts[reached >= least]
    return float(enough[-1] if metric == "sensitivity" else enough[0])


def thresholds_by_attribute(
    probability: np.ndarray, labels: Labels, positive: int, metric: str, limit: Mapping[str, float]
) -> dict[int, float]:
    """A threshold for each attribute that has enough rows of both classes to fit one."""
    assert labels.attribute is not None
    fewest = labels.group_counts().min(0)
    parts = {
        code: (probability[rows], labels.take(rows))
        for code, rows in rows_by_code(labels.attribute).items()
        if fewest[code] >= FEWEST_JUDGED
    }
    if not limit or len(parts) < 2:
        return {code: best_threshold(*part, positive, metric) for code, part in parts.items()}
    return dict(zip(parts, _within_limit([*parts.values()], positive, metric, limit), strict=True))


def _within_limit(
    parts: list[tuple[np.ndarray, Labels]], positive: int, metric: str, limit: Mapping[str, float]
) -> list[float]:
    """Try bands of rates as wide as the limit, in which each attribute takes its best threshold.

    The bands lie around the rates that the largest attribute can have.
    """
    widths: dict[str, float] = {}
    for gap, most in limit.items():
        widths |= {name: min(most, widths.get(name, 1)) for name in RATES_OF_GAPS[gap]}
    width = np.array([*widths.values()])

    def rates_at(cuts: np.ndarray, part: tuple[np.ndarray, Labels]) -> np.ndarray:
        found = rates(_selected(cuts, *part, positive))
        return np.concatenate([found[name] for name in widths], axis=1)

    largest = max(parts, key=lambda part: len(part[0]))
    points = rates_at(_candidates(largest[0], _MOST_TRIED)[1:-1], largest)
    shifts = np.array([*itertools.product((0, 0.25, 0.5, 0.75, 1), repeat=len(width))]) * width
    floors = (points[:, None] - shifts).reshape(-1, len(width))
    if not len(floors):  # The model gives all of that attribute's rows one probability.
        floors = np.zeros((1, len(width)))
    chosen, merits, outside = [], [], np.zeros(len(floors))
    for part in parts:
        cuts = _candidates(part[0], _MOST_TRIED)
        merit = _merits(cuts, *part, positive, metric)[1]
        distance = np.zeros((len(floors), len(cuts)))
        for own, floor, wide in zip(rates_at(cuts, part).T, floors.T, width, strict=True):
            distance = np.maximum(distance, np.abs(own - floor[:, None] - wide / 2) - wide / 2)
        nearest = distance.min(1, keepdims=True)
        best = np.where(distance <= nearest + 1e-12, merit, -1).argmax(1)
        chosen.append(cuts[best])
        merits.append(merit[best] * (part[1].weights().sum() if metric == "accuracy" else 1))
        outside = np.maximum(outside, nearest[:, 0].round(12))
    total = np.sum(merits, axis=0)
    score = np.min(merits, axis=0) if metric.startswith("worst") else total
    band = np.lexsort([total, score, -outside])[-1]
    return [float(cuts[band]) for cuts in chosen]
