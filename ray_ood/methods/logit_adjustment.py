"""Logit adjustment: Menon et al. 2021, "Long-tail Learning via Logit Adjustment", by group."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import SamplerName
from ray_ood.methods.base import Method, Stage, Task
from ray_ood.methods.step import Step, cross_entropy


class LogitAdjustment(Method):
    """Hands the model what the attribute says of the label, so that it gains nothing from it."""

    class Config(Settings):
        tau: float = setting(1.0, {"uniform": [0.5, 2]}, ge=0)
        sampler: SamplerName = "uniform"

    PACKED = ("tau",)

    tau: Tensor
    log_prior: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__(configs, task)
        # The last row serves an unknown attribute, -1. An empty group counts as half a row.
        groups = task.labels.group_counts(weighted=True).T
        counts = np.vstack([groups, task.labels.class_counts(weighted=True)]).clip(0.5)
        self.register_buffer("log_prior", torch.from_numpy(counts / counts.sum(1)[:, None]).log())

    @classmethod
    def needs(cls, config: Any) -> set[str]:
        return {"attribute"} | super().needs(config)

    def stages(self) -> list[Stage]:
        return [Stage(self.loss, {"risk": self.config.sampler})]

    def loss(self, step: Step) -> Tensor:
        """The cross-entropy of logits + tau log p(y | z). Predictions use the logits alone."""
        offsets = self.tau[..., None, None] * self.log_prior[step.attribute]
        return cross_entropy(step.logits() + offsets, step.label).mean(-1)
