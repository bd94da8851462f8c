"""What the methods share that compare given environments, which papers also call domains."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_ood.data.labels import Labels
from ray_ood.errors import UserError
from ray_ood.methods.base import Method
from ray_ood.methods.step import Share, Step


class AcrossEnvironments(Method):
    """A method that needs training rows of two environments or more."""

    @classmethod
    def needs(cls, config: Any) -> set[str]:
        return {"environment"} | super().needs(config)

    @classmethod
    def check(cls, config: Any, labels: Labels) -> None:
        assert labels.environment is not None
        found = np.unique(labels.environment[labels.environment >= 0])
        if len(found) < 2:
            raise UserError(
                f"{cls.__name__} compares environments, and the training rows have only one "
                f"('{labels.environments[found[0]]}'). Use the method ail, which finds its own."
            )

    def membership(self, step: Step, dtype: torch.dtype) -> Tensor:
        """[rows, environments]: 1 where a row is in an environment."""
        codes = torch.arange(len(self.task.labels.environments), device=step.environment.device)
        return (step.environment.unsqueeze(-1) == codes).to(dtype)

    def logits_and_hidden(self, step: Step) -> tuple[Tensor, Tensor]:
        """The logits, and what the last layer made them from. Both are [*pack, rows, width]."""

        def outputs(share: Share) -> Tensor:
            hidden = step.model.hidden(share.inputs)
            logits = step.model.head.layer(-1, hidden)
            return torch.cat([logits, hidden.expand(*logits.shape[:-1], -1)], -1)

        logits, hidden = step.map(outputs).tensor_split([len(self.task.labels.classes)], -1)
        return logits, hidden


def squared_distances(values: Tensor, present: Tensor) -> Tensor:
    """Summed over the `present` environments: the mean squared distance from their mean.

    `values` is [..., environments, entries].
    """
    weight = present.unsqueeze(-1)
    centre = (values * weight).sum(-2, keepdim=True) / present.sum().clamp_min(1)
    return ((values - centre).square() * weight).mean(-1).sum(-1)
