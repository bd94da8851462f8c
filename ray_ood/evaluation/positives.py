"""Metrics that stay informative when a class is rare, overall and for each attribute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ray_ood.data.labels import Labels
from ray_ood.errors import unknown
from ray_ood.evaluation.calibration import calibration_error
from ray_ood.evaluation.fairness import fairness, selected
from ray_ood.evaluation.metrics import Metrics, auroc, rows_by_code
from ray_ood.tables import Vocabulary, affirms


def yes_class(classes: Sequence[str]) -> int | None:
    """If the two classes mean yes and no, the code of the yes class."""
    answers = [affirms(name) for name in classes]
    return answers.index(True) if len(answers) == 2 and set(answers) == {True, False} else None


def find_class(name: object, classes: Sequence[str]) -> int:
    """The class that a user means. YAML reads `yes` as true, and `1` as a number."""
    for code, candidate in enumerate(classes):
        if candidate == name or (isinstance(name, bool) and affirms(candidate) is name):
            return code
    if (code := Vocabulary(classes).code(str(name))) < 0:
        raise unknown("positive class", name, classes)
    return code


def positive_class(classes: Sequence[str], counts: np.ndarray, named: object = None) -> int | None:
    """The named class. By default the yes class or the rarer of two, and None for more than two."""
    if named is not None:
        return find_class(named, classes)
    if len(classes) != 2:
        return None
    yes = yes_class(classes)
    return int(counts[1] <= counts[0]) if yes is None else yes


@dataclass(frozen=True)
class Detection:
    """Measures the class `positive` against the rest. If it is None, averages over the classes.

    `scores` is [rows, classes], or a function that gives one class's column at a time. The metrics
    of calibration are given only where the scores are probabilities. `entity` has a code for each
    row, and widens the intervals of the fairness metrics.
    """

    labels: Labels
    prediction: np.ndarray
    positive: int | None
    scores: np.ndarray | Callable[[int], np.ndarray] | None = None
    are_probabilities: bool = True
    entity: np.ndarray | None = None

    def metrics(self) -> Metrics:
        labels, by_attribute = self.labels, rows_by_code(self.labels.attribute)
        parts = [np.arange(len(labels)), *by_attribute.values()]
        columns = zip(self._against_the_rest(parts), self._calibration(parts), strict=True)
        overall, *each = (_with_error_rates(ranking) | fit for ranking, fit in columns)
        attributes = [
            {"attribute": labels.attributes[code], "n": len(rows), **metrics}
            for (code, rows), metrics in zip(by_attribute.items(), each, strict=True)
        ]
        areas = [entry["auroc"] for entry in attributes if entry["auroc"] is not None]
        return {
            "positive": None if self.positive is None else labels.classes[self.positive],
            **fairness(self.prediction, labels, self.positive, self.entity),
            **overall,
            "worst_auroc": min(areas, default=None),
            "attributes": attributes,
        }

    def _column(self, code: int) -> np.ndarray:
        assert self.scores is not None
        return self.scores(code) if callable(self.scores) else self.scores[:, code]

    def _average(self, values: np.ndarray, rows: np.ndarray) -> float:
        weight = self.labels.weight
        return float(np.average(values[rows], weights=None if weight is None else weight[rows]))

    def _against_the_rest(self, parts: Sequence[np.ndarray]) -> list[Metrics]:
        """The metrics of each part of the rows. Each class's scores are fetched once."""
        label, weight = self.labels.label, self.labels.weight
        names = ["sensitivity", "specificity", "positive_share", "selection_rate"]
        names += ["auroc", "average_precision"]
        found: list[dict[str, list[float]]] = [{name: [] for name in names} for _ in parts]
        for k in np.unique(label).tolist() if self.positive is None else [self.positive]:
            score = None if self.scores is None else self._column(k)
            is_k, says_k = label == k, selected(self.prediction, self.labels, k)
            rejects = ~says_k
            for rows, values in zip(parts, found, strict=True):
                own = is_k[rows]
                if self.positive is not None:
                    values["positive_share"].append(self._average(is_k, rows))
                    values["selection_rate"].append(self._average(says_k, rows))
                elif not own.any():
                    continue
                if own.any():
                    values["sensitivity"].append(self._average(says_k, rows[own]))
                if not own.all():
                    values["specificity"].append(self._average(rejects, rows[~own]))
                if score is not None and own.any() and not own.all():
                    ranked = score[rows], own, None if weight is None else weight[rows]
                    values["auroc"].append(float(auroc(*ranked)))
                    values["average_precision"].append(_average_precision(*ranked))
        return [{name: _mean(values[name]) for name in names} for values in found]

    def _calibration(self, parts: Sequence[np.ndarray]) -> list[Metrics]:
        if self.scores is None or not self.are_probabilities:
            return [dict.fromkeys(["mean_probability", "calibration_error", "brier"])] * len(parts)
        if self.positive is None:
            probability, happened, squared_error = self._likeliest()
        else:
            probability, happened = self._column(self.positive), self.labels.label == self.positive
            squared_error = np.square(probability - happened)
        weight = self.labels.weights()
        return [
            {
                "mean_probability": None
                if self.positive is None
                else self._average(probability, r),
                "calibration_error": calibration_error(probability[r], happened[r], weight[r]),
                "brier": self._average(squared_error, r),
            }
            for r in parts
        ]

    def _likeliest(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's largest probability, whether that is its label's, and its squared error.

        scikit-learn's multi-class Brier score would need every class's scores in memory at once.
        """
        label = self.labels.label
        top, squared_error = np.full(len(label), -np.inf), np.zeros(len(label))
        is_right = np.zeros(len(label), bool)
        for k in range(len(self.labels.classes)):
            score = self._column(k)
            is_right = np.where(score > top, label == k, is_right)
            top = np.maximum(top, score)
            squared_error += np.square(score - (label == k))
        return top, is_right, squared_error


def _with_error_rates(metrics: Metrics) -> Metrics:
    rates = {"false_positive_rate": "specificity", "false_negative_rate": "sensitivity"}
    return metrics | {
        name: None if metrics[other] is None else 1 - metrics[other]
        for name, other in rates.items()
    }


def _average_precision(
    score: np.ndarray, is_positive: np.ndarray, weight: np.ndarray | None
) -> float:
    """The mean, over the positives, of the precision among the rows that score at least as high.

    This is scikit-learn's `average_precision_score`, whose import takes a second in each process.
    """
    weight = np.ones(len(score)) if weight is None else weight
    rank = np.unique(score, return_inverse=True)[1]
    positives, rows = (np.bincount(rank, w)[::-1] for w in (weight * is_positive, weight))
    found = positives > 0
    precision = positives.cumsum()[found] / rows.cumsum()[found]
    return float(positives[found] @ precision / positives.sum()) if found.any() else 0.0


def _mean(values: Sequence[float]) -> float | None:
    return sum(map(float, values)) / len(values) if values else None
