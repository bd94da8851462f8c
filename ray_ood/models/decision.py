"""How a model's logits become probabilities and a predicted class."""

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ray_ood.errors import UserError


class AttributeThresholds(BaseModel, frozen=True, allow_inf_nan=False):
    """The thresholds of the attributes that have their own, by each attribute's code."""

    thresholds: dict[int, float]
    # How `predict` finds a new row's attribute: the columns that make it up, and its values.
    columns: tuple[str, ...] = ()
    names: dict[int, str] = {}
    # The cells that `--unknown` made missing.
    unknown: tuple[str, ...] = ()


class Decision(BaseModel):
    """What was fitted on validation rows. The defaults are the plain softmax and its argmax."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    scale: float = 1.0
    # One number for each class, or none.
    bias: tuple[float, ...] = ()
    # With two classes: predict class `positive` where its probability is at least `threshold`.
    positive: int | None = None
    threshold: float | None = None
    # Rows of any other attribute, or of none, take `threshold`.
    per_attribute: AttributeThresholds | None = Field(
        default=None, exclude_if=lambda own: own is None
    )

    def without(self, codes: set[int]) -> "Decision":
        """The decision in which these attributes take the common threshold."""
        own = self.per_attribute.thresholds if self.per_attribute else {}
        kept = {code: threshold for code, threshold in own.items() if code not in codes}
        return self.model_copy(
            update={"per_attribute": AttributeThresholds(thresholds=kept) if kept else None}
        )

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """softmax(scale * logits + bias), in float64."""
        shifted = self.scale * np.asarray(logits, np.float64) + (self.bias or 0.0)
        weights = np.exp(shifted - shifted.max(-1, keepdims=True))
        return np.asarray(weights / weights.sum(-1, keepdims=True))

    def decide(self, logits: np.ndarray, attribute: np.ndarray | None = None) -> np.ndarray:
        """Class codes. Without a threshold these follow the raw logits, as the search's did.

        The most probable class would undo the balance between groups that training won.
        """
        if self.threshold is None or self.positive is None:
            return np.asarray(np.asarray(logits).argmax(-1))
        above = self.probabilities(logits)[..., self.positive] >= self._thresholds(attribute)
        return np.where(above, self.positive, 1 - self.positive)

    def _thresholds(self, attribute: np.ndarray | None) -> np.ndarray:
        if self.per_attribute is None or attribute is None:
            return np.array(self.threshold)
        thresholds = np.full(len(attribute), self.threshold)
        for code, own in self.per_attribute.thresholds.items():
            thresholds[attribute == code] = own
        return thresholds

    def shifted_probabilities(
        self, logits: np.ndarray, attribute: np.ndarray | None = None
    ) -> np.ndarray:
        """Probabilities whose odds are shifted so that the largest is the class of `decide`."""
        if self.threshold is None or self.positive is None:
            return Decision(scale=self.scale).probabilities(logits)
        threshold = self._thresholds(attribute).clip(1e-300, 1 - 1e-16)
        odds = self.probabilities(logits)
        odds[..., self.positive] *= 1 - threshold
        odds[..., 1 - self.positive] *= threshold
        return np.asarray(odds / odds.sum(-1, keepdims=True))

    def turning_point(self) -> float:
        """With two classes, the positive one's probability at which the prediction changes."""
        if self.threshold is not None:
            return self.threshold
        return float(self.probabilities(np.zeros(2))[self.positive])

    def offset(self, classes: int) -> np.ndarray:
        """What to add to the logits so that the largest is the class that `decide` gives."""
        if self.per_attribute:
            raise UserError(
                "This model has a threshold for each attribute, which an exported model cannot "
                "apply. To export it with one threshold, run the same `ray-ood tune` with "
                "decision.threshold=worst_group, which trains nothing again."
            )
        offset = np.zeros(classes)
        if self.threshold is not None and self.positive is not None:
            odds = np.log(np.maximum([self.threshold, 1 - self.threshold], 1e-300))
            bias = self.bias or (0.0, 0.0)
            lead = bias[self.positive] - bias[1 - self.positive]
            offset[self.positive] = (lead - (odds[0] - odds[1])) / self.scale
        return offset
