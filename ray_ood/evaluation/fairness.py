"""Equalised odds, equal opportunity and demographic parity, as differences between attributes.

Each is the highest rate of any attribute minus the lowest, as in Fairlearn. An attribute that has
no row for a rate is left out of that rate, where Fairlearn would count it as 0.
"""

from collections.abc import Mapping
from statistics import NormalDist

import numpy as np

from ray_ood.data.labels import Labels
from ray_ood.evaluation.intervals import Hits, Z, wilson
from ray_ood.evaluation.metrics import Cells, Metrics, rows_by_code

# Each gap is the largest difference between two attributes in any of these rates.
RATES_OF_GAPS = {
    "equalized_odds": ("true_positive", "false_positive"),
    "equal_opportunity": ("true_positive",),
    "demographic_parity": ("selection",),
}
GAP_NAMES = {
    "equalized_odds": "equalised odds",
    "equal_opportunity": "equal opportunity",
    "demographic_parity": "demographic parity",
}
# A gap is a difference of fractions, and may exceed an equal limit by this rounding error.
ROUNDING = 1e-12
# A model within a limit gives each answer more than this share as often as it is true.
_LEAST_ANSWERED = 0.1
# An interval compares this many of the highest rates with as many of the lowest.
_MOST_COMPARED = 50


def selected(prediction: np.ndarray, labels: Labels, positive: int) -> np.ndarray:
    """Which rows are predicted positive. With two classes, any other answer is a mistake."""
    if len(labels.classes) == 2:
        return np.asarray((prediction == labels.label) == (labels.label == positive))
    return np.asarray(prediction == positive)


def outcome_cells(labels: Labels, positive: int) -> np.ndarray:
    """2z for the negative rows of attribute z, 2z + 1 for its positive ones, and -1 if unknown."""
    assert labels.attribute is not None
    return np.where(labels.attribute < 0, -1, 2 * labels.attribute + (labels.label == positive))


def rates(cells: Cells) -> dict[str, np.ndarray]:
    """Each rate as [..., attributes], from the share selected in each of `outcome_cells`."""
    is_positive = cells.codes % 2 == 1
    starts = np.unique(cells.codes // 2, return_index=True)[1]
    chosen = np.add.reduceat(cells.means * cells.totals, starts, axis=-1)
    return {
        "true_positive": cells.means[..., is_positive],
        "false_positive": cells.means[..., ~is_positive],
        "selection": chosen / np.add.reduceat(cells.totals, starts),
    }


def gaps(cells: Cells) -> dict[str, np.ndarray]:
    """The gaps whose every rate is known for two attributes or more."""
    spread = {name: np.ptp(rate, -1) for name, rate in rates(cells).items() if rate.shape[-1] > 1}
    return {
        gap: np.max([spread[name] for name in names], axis=0)
        for gap, names in RATES_OF_GAPS.items()
        if all(name in spread for name in names)
    }


def gap_summary(prediction: np.ndarray, labels: Labels, positive: int) -> dict[str, np.ndarray]:
    """The gaps of predictions [..., rows], and the shares selected and truly positive."""
    chosen = selected(prediction, labels, positive)
    cells = Cells.of(chosen, outcome_cells(labels, positive), labels.weight)
    return gaps(cells) | overall_shares(np.average(chosen, -1, labels.weight), labels, positive)


def overall_shares(
    selection_rate: np.ndarray, labels: Labels, positive: int
) -> dict[str, np.ndarray]:
    """What `excess` needs beside the gaps."""
    share = np.average(labels.label == positive, weights=labels.weight)
    return {"selection_rate": selection_rate, "positive_share": np.full_like(selection_rate, share)}


def excess(metrics: Mapping[str, np.ndarray | float], limit: Mapping[str, float]) -> np.ndarray:
    """By how much the gap that is furthest over its limit exceeds it; 0 if none does.

    A model that gives nearly every row the same answer has no gap, but does not count as within.
    """
    over = np.max([np.subtract(metrics[gap], most) for gap, most in limit.items()], axis=0)
    given, true = np.asarray(metrics["selection_rate"]), np.asarray(metrics["positive_share"])
    is_trivial = (given <= _LEAST_ANSWERED * true) | (1 - given <= _LEAST_ANSWERED * (1 - true))
    return np.where(is_trivial, 1.0, np.where(over < ROUNDING, 0.0, over))


def fairness(
    prediction: np.ndarray, labels: Labels, positive: int | None, entity: np.ndarray | None = None
) -> Metrics:
    """One model's gaps with their 95% intervals, and the attributes that lack rows for a rate."""
    metrics: Metrics = {f"{gap}{end}": None for gap in RATES_OF_GAPS for end in ("", "_interval")}
    if positive is None or labels.attribute is None:
        return metrics
    chosen, cell = selected(prediction, labels, positive), outcome_cells(labels, positive)
    parts, intervals = rows_by_code(cell), {}
    rows_of_rates = {
        "true_positive": [rows for code, rows in parts.items() if code % 2],
        "false_positive": [rows for code, rows in parts.items() if not code % 2],
        "selection": list(rows_by_code(labels.attribute).values()),
    }
    summary = gap_summary(prediction, labels, positive)
    entity = np.arange(len(labels)) if entity is None else entity
    for name, groups in rows_of_rates.items():
        if len(groups) > 1:
            hits = Hits(chosen[None], groups, entity, labels.weight)
            intervals[name] = hits.accuracies[0], hits.independent_rows()
    for gap in summary.keys() & RATES_OF_GAPS.keys():
        own = [intervals[name] for name in RATES_OF_GAPS[gap]]
        metrics[f"{gap}_interval"] = _interval(own)
    metrics |= {name: float(value) for name, value in summary.items()}
    for key, kind in (("without_positives", 1), ("without_negatives", 0)):
        lacking = [c // 2 for c in parts if c % 2 != kind and c ^ 1 not in parts]
        metrics[key] = [labels.attributes[code] for code in lacking]
    return metrics


def _interval(rates: list[tuple[np.ndarray, np.ndarray]]) -> list[float]:
    """Of the largest difference within any of `rates`, each a pair of values and numbers of rows.

    Each pair of attributes has Newcombe's interval. The largest of many differences is too high
    by chance, so the lower limit has Bonferroni's correction. The upper limit needs none.
    """
    pairs = sum(len(values) * (len(values) - 1) for values, _ in rates)
    strict = NormalDist().inv_cdf(1 - 0.025 / (pairs / 2))
    low = max(_largest_difference(values, sizes, -strict) for values, sizes in rates)
    high = max(_largest_difference(values, sizes, Z) for values, sizes in rates)
    return [max(0.0, low), min(1.0, high)]


def _largest_difference(values: np.ndarray, sizes: np.ndarray, z: float) -> float:
    """The highest upper limit of a difference; with a negative `z`, the highest lower limit."""
    lows, highs = np.transpose([wilson(v, n, abs(z)) for v, n in zip(values, sizes, strict=True)])
    ends, other_ends = (highs, lows) if z > 0 else (lows, highs)
    first = np.argsort(-ends)[:_MOST_COMPARED, None]
    second = np.argsort(other_ends)[None, :_MOST_COMPARED]
    margin = np.hypot((ends - values)[first], (other_ends - values)[second])
    limits = values[first] - values[second] + np.sign(z) * margin
    return float(limits[first != second].max())
