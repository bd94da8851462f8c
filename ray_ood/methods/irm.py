"""IRM: Arjovsky et al. 2019, "Invariant Risk Minimization"."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import SamplerName
from ray_ood.methods.base import Stage, Task
from ray_ood.methods.domains import AcrossEnvironments
from ray_ood.methods.invariance import mean_risk, slopes, squared_gradient
from ray_ood.methods.step import Step, cross_entropy


class GivenEnvironments(AcrossEnvironments):
    """The environments' mean risk, plus lambda times a penalty on how they differ."""

    class Config(Settings):
        lambda_: float = setting(1.0, {"loguniform": [0.1, 1e6]}, ge=0)
        # The share of the steps for which lambda is 1.
        anneal: float = setting(0.2, ge=0, lt=1)
        # Part of the loss, and so divided by lambda with it, as the optimiser's decay is not.
        l2: float = setting(0.0, ge=0)
        sampler: SamplerName = "uniform"

    PACKED = ("lambda_", "l2")

    lambda_: Tensor
    l2: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__(configs, task)
        self.has_l2 = bool(self.l2.any())

    def stages(self) -> list[Stage]:
        """Two, so that the optimiser starts anew: Adam's old moments would stall the second."""
        sample, first = {"risk": self.config.sampler}, int(self.config.anneal * self.task.steps)
        return [
            Stage(self.early_loss, sample, name="anneal", steps=first, selects=False),
            Stage(
                lambda step: self.loss(step, self.lambda_), sample, steps=self.task.steps - first
            ),
        ]

    def early_loss(self, step: Step) -> Tensor:
        return self.loss(step, torch.ones_like(self.lambda_))

    def loss(self, step: Step, weight: Tensor) -> Tensor:
        """(risk + l2 |weights|^2 + weight penalty) / max(1, weight)."""
        logits = step.logits()
        losses = cross_entropy(logits, step.label)
        member = self.membership(step, losses.dtype)
        risk = mean_risk(losses, member)
        if self.has_l2:
            squares = [p.square().flatten(self.l2.ndim).sum(-1) for p in step.model.parameters()]
            risk = risk + self.l2 * torch.stack(squares).sum(0)
        return (risk + weight * self.penalty(logits, losses, member, step)) / weight.clamp_min(1)

    def penalty(self, logits: Tensor, losses: Tensor, member: Tensor, step: Step) -> Tensor:
        raise NotImplementedError


class IRM(GivenEnvironments):
    """Penalises any given environment's wish to rescale the logits (IRMv1)."""

    def penalty(self, logits: Tensor, losses: Tensor, member: Tensor, step: Step) -> Tensor:
        whole_split = self.config.sampler == "uniform" and len(member) >= len(self.task.labels)
        return squared_gradient(slopes(logits, step.label), member, whole_split)
