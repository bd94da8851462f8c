"""How finely validation can rank models: a smooth score for ties, and the noise of an accuracy."""

import math

import numpy as np

from ray_ood.data.labels import Labels
from ray_ood.evaluation.metrics import Cells

# Models that have learned nothing yet tie too, at this score or below. They may still improve.
CHANCE = 0.5


def judged_cells(values: np.ndarray, labels: Labels, needs: str | None, inferred: bool) -> Cells:
    """The means of `values` in the groups that a rule judges by, or else in the classes."""
    if needs == "identity":
        members = labels.identity_groups().reshape(-1, len(labels))
        return Cells.overlapping(values, members)
    by_need = {"attribute": labels.group, "environment": labels.environment}
    codes = labels.inferred if inferred else by_need.get(needs or "")
    return Cells.of(values, labels.label if codes is None else codes, labels.weight)


def tie_loss(losses: np.ndarray, labels: Labels, needs: str | None, inferred: bool) -> np.ndarray:
    """The mean over those groups of their mean loss. `losses` is [..., rows]."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(judged_cells(losses, labels, needs, inferred).means.mean(-1))


def standard_error(score: float, rows: int) -> float:
    """Of an accuracy on so many rows. Agresti and Coull's form, which is above 0 even at 100%."""
    share = (min(max(score, 0.0), 1.0) * rows + 2) / (rows + 4)
    return math.sqrt(share * (1 - share) / (rows + 4))
