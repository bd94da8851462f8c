"""Finds the threshold between two classes at which the worst validation group does best."""

import numpy as np

from ray_ood.data.labels import Labels
from ray_ood.evaluation.selection import Rule
from ray_ood.evaluation.thresholds import best_threshold

_CUTS_FOR_A_CLASS = 256
_PAIRS_OF_DRAWS = 32


class ThresholdSearch:
    """Holds the cells of validation rows whose accuracies the rule reads. They may overlap."""

    def __init__(self, rule: Rule, labels: Labels) -> None:
        self.rule, self.labels, self.label = rule, labels, labels.label
        if rule.needs == "identity":
            cells, self.rows = labels.identity_groups().reshape(-1, len(labels)).nonzero()
        else:
            codes = {"attribute": labels.group, "environment": labels.environment}
            cell = labels.inferred if rule.inferred else codes.get(rule.needs or "", labels.label)
            assert cell is not None
            self.rows = np.flatnonzero(cell >= 0)
            cells = cell[self.rows]
        self.cells = np.unique(cells, return_inverse=True)[1]
        weight = np.ones(len(self.rows)) if labels.weight is None else labels.weight[self.rows]
        self.shares = weight / np.bincount(self.cells, weight)[self.cells]
        self.sizes = np.bincount(self.cells)
        draws = np.random.default_rng(0).standard_normal((_PAIRS_OF_DRAWS, len(self.sizes), 1))
        self.draws = np.concatenate([draws, -draws])

    @classmethod
    def of(cls, rule: Rule, labels: Labels) -> "ThresholdSearch | None":
        """None unless the rows are of two classes."""
        helps = len(labels.classes) == 2 and labels.class_counts().all()
        return cls(rule, labels) if helps else None

    def best(self, scores: np.ndarray) -> float:
        """The score above which to predict the second class."""
        if self.rule.limit or self.rule.name == "accuracy":
            return self._by_the_rule_itself(scores)
        cuts = self._cuts(scores)
        # Each cell's accuracy is uncertain, as in `expected_minimum`. The mean over some draws of
        # the lowest is then smooth in the cut, and a small cell's luck does not place it.
        sizes = self.sizes[:, None]
        mean = (self._accuracies(scores, cuts) * sizes + 0.5) / (sizes + 1)
        deviation = np.sqrt(mean * (1 - mean) / (sizes + 2))
        expected = sum((mean + deviation * draw).min(0) for draw in self.draws)
        best = cuts[expected == np.max(expected)]
        return float(best[np.abs(best).argmin()])

    def _by_the_rule_itself(self, scores: np.ndarray) -> float:
        name, positive = self.rule.name, 1 if self.rule.positive is None else self.rule.positive
        metric = name if name in ("accuracy", "group_mean", "worst_class") else "worst_group"
        # Any rising map onto (0, 1) serves as the positive class's probability.
        scale = (2 * positive - 1) * 2 * (np.abs(scores).max() + 1)
        cut = best_threshold(scores / scale + 0.5, self.labels, positive, metric, self.rule.limit)
        return float((cut - 0.5) * scale)

    def _cuts(self, scores: np.ndarray) -> np.ndarray:
        """0, and each class's quantiles. These lie between rows, so that rounding moves none."""
        values, shares = np.unique(scores), np.linspace(0, 1, _CUTS_FOR_A_CLASS)
        own = [np.sort(scores[self.label == k]) for k in (0, 1)]
        chosen = np.concatenate([s[(shares * (len(s) - 1)).astype(int)] for s in own])
        places = values.searchsorted(chosen)
        places = places[places < len(values) - 1]
        return np.unique(np.append((values[places] + values[places + 1]) / 2, 0.0))

    def _accuracies(self, scores: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        """[cells, cuts]. As a cut passes a row, the row turns right or wrong by its class."""
        width, positive = len(cuts) + 1, self.label[self.rows] == 1
        places = self.cells * width + cuts.searchsorted(scores[self.rows])
        turns = np.bincount(
            places, np.where(positive, -self.shares, self.shares), len(self.sizes) * width
        )
        at_first = np.bincount(self.cells, self.shares * positive)
        return np.asarray(at_first[:, None] + turns.reshape(-1, width).cumsum(1)[:, :-1]).round(9)
