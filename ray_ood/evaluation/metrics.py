"""Accuracy by group, class and environment, conditional spurious variation (CSV), and AUROC."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ray_ood.data.labels import Labels

_GRID = (np.arange(500) + 0.5) / 500

Metrics = dict[str, Any]


def expected_minimum(accuracies: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """E[min_g p_g] = the integral over t of prod_g P(p_g > t), for accuracies [..., groups].

    Each p_g is normal, with the mean and variance of Jeffreys' posterior. One lucky row then
    moves the score less than it moves the plain minimum, and every group near the bottom counts.
    """
    from scipy.special import ndtr

    mean = (accuracies * sizes + 0.5) / (sizes + 1)
    # No narrower than the grid, or the score of large groups would move in steps.
    deviation = np.sqrt(mean * (1 - mean) / (sizes + 2)).clip(_GRID[0])
    above = np.ones((*mean.shape[:-1], len(_GRID)))
    for group in range(len(sizes)):
        above *= ndtr((mean[..., group, None] - _GRID) / deviation[..., group, None])
    return np.asarray(above.mean(-1))


@dataclass(frozen=True)
class Cells:
    """The non-empty cells of a partition of rows: their codes, sizes and mean of some value.

    `totals` are the sums of the rows' weights, or the sizes where rows have none.
    """

    codes: np.ndarray
    sizes: np.ndarray
    means: np.ndarray
    totals: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, cell: np.ndarray, weight: np.ndarray | None = None) -> "Cells":
        """`values` is [..., rows]. Rows in cell -1 are left out."""
        known = np.flatnonzero(cell >= 0)
        codes, sizes = np.unique(cell[known], return_counts=True)
        order, starts = known[np.argsort(cell[known], kind="stable")], np.cumsum(sizes) - sizes
        ordered, totals = values[..., order], sizes
        if weight is not None:
            ordered, totals = ordered * weight[order], np.add.reduceat(weight[order], starts)
        sums = np.add.reduceat(ordered, starts, axis=-1, dtype=np.float64)
        return cls(codes, sizes, sums / totals, totals)

    @classmethod
    def overlapping(cls, values: np.ndarray, members: np.ndarray) -> "Cells":
        """`members` is [cells, rows]: a row may count in several cells, or in none."""
        codes = np.flatnonzero(members.any(-1))
        sizes = members[codes].sum(-1)
        return cls(codes, sizes, values @ members[codes].T.astype(np.float64) / sizes, sizes)


def _losses_and_predictions(logits: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Classes go first: NumPy reduces slowly along a short last axis.
    by_class = np.ascontiguousarray(np.moveaxis(logits, -1, 0))
    top = by_class.max(0)
    prediction = np.zeros(top.shape, np.int64)
    for index in range(len(by_class) - 1, 0, -1):
        prediction[by_class[index] == top] = index
    prediction[by_class[0] == top] = 0
    true = np.take_along_axis(by_class, np.broadcast_to(label, (1, *top.shape)), 0)[0]
    return np.log(np.exp(by_class - top).sum(0)) + top - true, prediction


def conditional_spurious_variation(losses: np.ndarray, labels: Labels) -> np.ndarray:
    """Yi et al., eq. 7: the sum over classes of p_k (max_z L[k,z] - min_z L[k,z])."""
    groups = Cells.of(losses, labels.group, labels.weight)
    shares = labels.class_counts(weighted=True) / len(labels)
    classes = groups.codes // len(labels.attributes)
    return np.asarray(
        sum(shares[k] * np.ptp(groups.means[..., classes == k], axis=-1) for k in set(classes))
    )


class Scores:
    """Scores logits of shape [..., rows, classes]; each summary has the leading shape.

    `train_groups` holds the training rows of each group, and gives `train_weighted`. A
    `prediction` takes the place of the largest logit; without logits, `losses` may be given.
    """

    def __init__(
        self,
        logits: np.ndarray | None,
        labels: Labels,
        train_groups: np.ndarray | None = None,
        prediction: np.ndarray | None = None,
        losses: np.ndarray | None = None,
    ) -> None:
        self.labels, weight = labels, labels.weight
        with np.errstate(invalid="ignore", over="ignore"):
            if logits is not None:
                losses, largest = _losses_and_predictions(logits, labels.label)
                prediction = largest if prediction is None else prediction
            assert prediction is not None
            self.prediction, self.losses = prediction, losses
            correct = prediction == labels.label
            self.classes = Cells.of(correct, labels.label, weight)
            self.summary: dict[str, np.ndarray] = {
                "accuracy": np.average(correct, -1, weight),
                "worst_class": self.classes.means.min(-1),
                "class_mean": self.classes.means.mean(-1),
            }
            if losses is not None:
                counted = losses if weight is None else losses * labels.weights()
                self.summary["loss"] = counted.mean(-1, dtype=np.float64)
            self.groups = self.environments = self.identity_groups = self.inferred = None
            if labels.inferred is not None:
                self.inferred = Cells.of(correct, labels.inferred, weight)
                self.summary["inferred_groups"] = self.inferred.means.min(-1)
                self.summary["inferred_group_mean"] = self.inferred.means.mean(-1)
            if labels.attribute is not None:
                self.groups = Cells.of(correct, labels.group, weight)
                self.summary["worst_group"] = self.groups.means.min(-1)
                self.summary["group_mean"] = self.groups.means.mean(-1)
                if losses is not None:
                    self.summary["csv"] = conditional_spurious_variation(losses, labels)
                if train_groups is not None:
                    weights = train_groups.ravel()[self.groups.codes]
                    if weights.any():
                        self.summary["train_weighted"] = self.groups.means @ weights / weights.sum()
            if labels.environment is not None:
                self.environments = Cells.of(correct, labels.environment, weight)
                self.summary["worst_environment"] = self.environments.means.min(-1)
                self.summary["environment_mean"] = self.environments.means.mean(-1)
            if labels.identity is not None and labels.identity.any():
                members = labels.identity_groups().reshape(-1, len(labels))
                self.identity_groups = Cells.overlapping(correct, members)
                self.summary["worst_identity_group"] = self.identity_groups.means.min(-1)
                self.summary["identity_group_mean"] = self.identity_groups.means.mean(-1)

    def expected_worst(self) -> dict[str, np.ndarray]:
        """The expected worst-group accuracy, which allows for the noise of small groups."""
        named = {"expected_worst_group": self.groups, "expected_inferred_groups": self.inferred}
        return {name: expected_minimum(c.means, c.sizes) for name, c in named.items() if c}

    def metrics(self) -> Metrics:
        """One model's METRICS. With no attributes, each class counts as a group."""
        labels = self.labels
        metrics: Metrics = dict.fromkeys(["worst_group", "group_mean", "train_weighted", "csv"])
        summary = self.summary | self.expected_worst()
        metrics |= {name: float(value) for name, value in summary.items()}
        metrics["one_class"] = bool((self.prediction == self.prediction[0]).all())
        if self.groups is None:
            names = [{"label": labels.classes[k], "attribute": None} for k in self.classes.codes]
        else:
            pairs = [divmod(code, len(labels.attributes)) for code in self.groups.codes]
            names = [
                {"label": labels.classes[k], "attribute": labels.attributes[z]} for k, z in pairs
            ]
        metrics["groups"] = _listed(names, self.groups or self.classes)
        if self.environments is not None:
            names = [{"environment": labels.environments[e]} for e in self.environments.codes]
            metrics["environments"] = _listed(names, self.environments)
        if self.identity_groups is not None:
            pairs = [divmod(code, len(labels.identities)) for code in self.identity_groups.codes]
            names = [
                {"label": labels.classes[k], "identity": labels.identities[i]} for k, i in pairs
            ]
            metrics["identity_groups"] = _listed(names, self.identity_groups)
        return metrics


def _listed(names: Sequence[dict[str, Any]], cells: Cells) -> list[dict[str, Any]]:
    return [
        {**name, "n": int(size), "accuracy": float(mean)}
        for name, size, mean in zip(names, cells.sizes, cells.means, strict=True)
    ]


def average(runs: Sequence[Metrics]) -> Metrics:
    """The mean of each metric over seeds; `std` holds their spread, if there are two or more."""
    mean: Metrics = _mean(runs)
    if len(runs) > 1:
        names = [name for name, value in mean.items() if isinstance(value, float)]
        mean["std"] = {name: float(np.std([run[name] for run in runs], ddof=1)) for name in names}
    return mean


def _mean(values: Sequence[Any]) -> Any:
    """Names and counts are the same for every seed. A flag is true if it is for any seed."""
    first = values[0]
    if isinstance(first, dict):
        return {key: _mean([value[key] for value in values]) for key in first}
    if isinstance(first, list):
        return [_mean(cells) for cells in zip(*values, strict=True)]
    if isinstance(first, bool):
        return any(values)
    return float(np.mean(values)) if isinstance(first, float) else first


def auroc(
    score: np.ndarray, is_positive: np.ndarray, weight: np.ndarray | None = None
) -> np.ndarray:
    """P(a positive outscores a negative), ties counting half. `score` is [..., rows].

    This is scikit-learn's `roc_auc_score` for a whole pack of trials, as a search needs it at
    every evaluation.
    """
    flat = score.reshape(-1, score.shape[-1])
    if weight is not None:
        from sklearn.metrics import roc_auc_score

        areas = [roc_auc_score(is_positive, np.nan_to_num(s), sample_weight=weight) for s in flat]
        return np.reshape(areas, score.shape[:-1])
    # Sorted keys make the searches run through memory in order.
    positives, negatives = np.sort(flat[:, is_positive]), np.sort(flat[:, ~is_positive])
    doubled = [
        others.searchsorted(own, "left").sum() + others.searchsorted(own, "right").sum()
        for own, others in zip(positives, negatives, strict=True)
    ]
    pairs = positives.shape[-1] * negatives.shape[-1]
    return np.asarray(np.reshape(doubled, score.shape[:-1]) / (2 * pairs))


def rows_by_code(cell: np.ndarray | None) -> dict[int, np.ndarray]:
    """The rows of each attribute, or other cell, that has any. Rows in cell -1 are left out."""
    if cell is None:
        return {}
    order = np.argsort(cell, kind="stable")
    codes, starts = np.unique(cell[order], return_index=True)
    parts = zip(codes.tolist(), np.split(order, starts[1:]), strict=True)
    return {code: rows for code, rows in parts if code >= 0}


def _mean_auroc(scores: np.ndarray, labels: Labels) -> np.ndarray | None:
    """Each class against the rest, averaged. None where the rows are all of one class."""
    label, weight, present = labels.label, labels.weight, np.unique(labels.label)
    if len(present) < 2:
        return None
    if len(scores) == 1:
        return auroc(scores[0], label == 1, weight)
    return np.asarray(np.mean([auroc(scores[k], label == k, weight) for k in present], axis=0))


def auroc_summary(logits: np.ndarray, labels: Labels) -> dict[str, np.ndarray]:
    """`auroc` and `worst_auroc` of logits [..., rows, classes], where they exist."""
    by_class = np.moveaxis(logits, -1, 0)
    with np.errstate(invalid="ignore", over="ignore"):
        if len(by_class) == 2:
            scores = by_class[1:] - by_class[:1]
        else:
            shifted = by_class.astype(np.float64) - by_class.max(0)
            scores = shifted - np.log(np.exp(shifted).sum(0))
    parts = [
        _mean_auroc(scores[..., rows], labels.take(rows))
        for rows in rows_by_code(labels.attribute).values()
    ]
    defined = [part for part in parts if part is not None]
    summary = {
        "auroc": _mean_auroc(scores, labels),
        "worst_auroc": np.min(defined, axis=0) if defined else None,
    }
    return {name: value for name, value in summary.items() if value is not None}
