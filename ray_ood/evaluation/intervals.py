"""95% intervals: of an accuracy, of the worst group, and of the difference between two models.

The target is the mean score of a new seed, given unlimited rows in each group. The margins for rows
and for seeds are computed separately, and added in quadrature (Zou and Donner's MOVER).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from ray_ood.data.labels import Labels
from ray_ood.evaluation.metrics import Metrics, rows_by_code

Z = NormalDist().inv_cdf(0.975)

_DRAWS = 4000
# Found by simulation, to give a coverage near 95% where groups tie.
_TIED_SHARE = 0.06
# Only this many of each model's lowest groups are resampled.
_MOST_GROUPS = 30


def wilson(accuracy: float, rows: float, z: float = Z) -> list[float]:
    """Wilson's 95% interval, which stays accurate for few rows and near 0 or 1."""
    weight = z**2 / rows
    middle = accuracy + weight / 2
    half = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4)
    low, high = (middle - half) / (1 + weight), (middle + half) / (1 + weight)
    return [max(0.0, min(low, accuracy)), min(1.0, max(high, accuracy))]


def _kish(weight: np.ndarray) -> float:
    """Kish's effective number of rows."""
    return float(weight.sum() ** 2 / np.square(weight).sum())


def with_intervals(metrics: Metrics, labels: Labels) -> Metrics:
    """Adds a 95% interval to the accuracy and to each group, and the worst group by name."""
    weight = labels.weights()
    members = rows_by_code(labels.label if labels.attribute is None else labels.group).values()
    groups = [
        group | {"interval": wilson(group["accuracy"], _kish(weight[rows]))}
        for group, rows in zip(metrics["groups"], members, strict=True)
    ]
    return metrics | {
        "n": len(labels),
        "accuracy_interval": wilson(metrics["accuracy"], _kish(weight)),
        "groups": groups,
        "worst": min(groups, key=lambda group: group["accuracy"]),
    }


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float

    @property
    def holds_zero(self) -> bool:
        return self.low <= 0 <= self.high


@dataclass(frozen=True)
class Hits:
    """Which rows each seed got right, [seeds, rows], and the rows of each group.

    `entity` has a code for each row. The rows of an entity vary together, and count as one draw.
    """

    correct: np.ndarray
    groups: Sequence[np.ndarray]
    entity: np.ndarray
    weight: np.ndarray | None = None

    def _weight(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.weight is None else self.weight[rows]

    @cached_property
    def accuracies(self) -> np.ndarray:
        """[seeds, groups]."""
        return np.stack(
            [np.average(self.correct[:, r], 1, self._weight(r)) for r in self.groups], 1
        )

    @property
    def worst(self) -> float:
        return float(self.accuracies.min(1).mean())

    def influence(self, group: int, seed: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The group's entities, and each one's part in the error of its accuracy."""
        rows = self.groups[group]
        hits = self.correct[:, rows].mean(0) if seed is None else self.correct[seed, rows]
        entities, places = np.unique(self.entity[rows], return_inverse=True)
        weight = self._weight(rows)
        errors = hits - np.average(hits, weights=weight)
        parts = np.bincount(
            places, errors / len(rows) if weight is None else errors * weight / weight.sum()
        )
        return entities, parts * math.sqrt(len(parts) / max(1, len(parts) - 1))

    def effective_rows(self, group: int) -> float:
        """How many independent rows of one model would measure the group as well."""
        mean, parts = self.accuracies[:, group].mean(), self.influence(group)[1]
        variance = np.square(parts).sum()
        if variance < 1e-15:
            return len(parts)
        return float(
            min(mean * (1 - mean) / variance, self.correct.shape[0] * len(self.groups[group]))
        )

    def independent_rows(self) -> np.ndarray:
        """`effective_rows` of every group, for a single model."""
        if self.weight is None and len(np.unique(self.entity)) == len(self.entity):
            return np.array([len(rows) for rows in self.groups])
        return np.array([self.effective_rows(group) for group in range(len(self.groups))])

    def seed_margin(self) -> float:
        """Student's t margin for the seeds' spread, minus the part that the rows' margin covers."""
        from scipy.special import stdtrit

        if (seeds := len(self.correct)) < 2:
            return 0.0
        group = int(self.accuracies.mean(0).argmin())
        shared = self.influence(group)[1]
        own = sum(np.square(self.influence(group, s)[1] - shared).sum() for s in range(seeds))
        quantile = float(stdtrit(seeds - 1, 0.975))
        spread = quantile**2 * self.accuracies.min(1).var(ddof=1) - quantile**2 * own / (seeds - 1)
        return math.sqrt(max(0.0, spread) / seeds)


def worst_interval(hits: Hits) -> Interval:
    """The lowest of the groups' Wilson limits, widened for the seeds.

    Where groups tie, their lowest is too low by chance. The lower limit then hardly ever misses,
    and the groups' upper limits share out the whole error rate.
    """
    means, places = hits.accuracies.mean(0), range(len(hits.groups))
    sizes = np.array([hits.effective_rows(group) for group in places])
    errors = np.sqrt(np.maximum(means * (1 - means), 0.5 / sizes) / sizes)
    worst = int(means.argmin())
    tied = int((means - means[worst] <= Z * np.hypot(errors, errors[worst])).sum())
    upper = NormalDist().inv_cdf(1 - (0.025 if tied == 1 else _TIED_SHARE / tied))
    below = means[worst] - min(wilson(means[g], sizes[g])[0] for g in places)
    above = min(wilson(means[g], sizes[g], upper)[1] for g in places) - hits.worst
    seeds = hits.seed_margin()
    low, high = hits.worst - math.hypot(below, seeds), hits.worst + math.hypot(above, seeds)
    return Interval(hits.worst, max(0.0, low), min(1.0, high))


def paired_interval(first: Hits, second: Hits) -> Interval:
    """The interval of `first` minus `second` on the same rows. Shared mistakes cancel out."""
    from scipy.sparse import csr_array

    lowest = [np.argsort(h.accuracies.mean(0))[:_MOST_GROUPS] for h in (first, second)]
    cells = [(h, int(g)) for h, groups in zip((first, second), lowest, strict=True) for g in groups]
    entities, parts = zip(*(hits.influence(group) for hits, group in cells), strict=True)
    starts = np.cumsum([0, *map(len, parts)])
    influences = csr_array((np.concatenate(parts), np.concatenate(entities), starts))
    covariance = (influences @ influences.T).toarray()
    # A group that is all right or all wrong is not certain: it gets Agresti and Coull's variance.
    sizes = np.diff(starts)
    np.fill_diagonal(covariance, covariance.diagonal().clip(2 * (sizes + 2) / (sizes + 4) ** 3))
    draws = np.random.default_rng(0).multivariate_normal(
        [hits.accuracies[:, group].mean() for hits, group in cells],
        covariance,
        _DRAWS,
        check_valid="ignore",
    )
    own, other = np.split(draws, [len(lowest[0])], axis=1)
    rows = Z * (own.min(1) - other.min(1)).std()
    margin = math.hypot(rows, first.seed_margin(), second.seed_margin())
    gap = first.worst - second.worst
    return Interval(gap, max(-1.0, gap - margin), min(1.0, gap + margin))


def mean_interval(parts: Sequence[Interval]) -> Interval:
    """The interval of the mean of independent estimates, such as those of folds."""
    value = sum(part.value for part in parts)
    below = math.hypot(*(part.value - part.low for part in parts))
    above = math.hypot(*(part.high - part.value for part in parts))
    return Interval(*(end / len(parts) for end in (value, value - below, value + above)))
