"""Fishr: Rame et al. 2022, "Invariant Gradient Variances for Out-of-Distribution
Generalization"."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import SamplerName
from ray_ood.methods.base import Stage, Task
from ray_ood.methods.domains import AcrossEnvironments, squared_distances
from ray_ood.methods.invariance import mean_risk
from ray_ood.methods.step import Step, cross_entropy


def gradient_variances(logits: Tensor, hidden: Tensor, label: Tensor, member: Tensor) -> Tensor:
    """[..., environments, weights]: the variance over rows of the last layer's gradient.

    A row's gradient is the outer product of p - onehot(y) and [h, 1], so none is formed.
    """
    is_label = label.unsqueeze(-1) == torch.arange(logits.shape[-1], device=label.device)
    error = (logits.softmax(-1) - is_label.to(logits.dtype)).unsqueeze(-3)
    read = nn.functional.pad(hidden, (0, 1), value=1).unsqueeze(-3)
    share = (member / member.sum(0).clamp_min(1)).T.unsqueeze(-1)
    means, squares = (error * share).mT @ read, (error.square() * share).mT @ read.square()
    return (squares - means.square()).flatten(-2)


class Fishr(AcrossEnvironments):
    """Matches the variances of the last layer's gradients between environments."""

    class Config(Settings):
        lambda_: float = setting(1000.0, {"loguniform": [10, 1e4]}, ge=0)
        # The weight of the old value in the variances' moving average.
        ema: float = setting(0.95, {"uniform": [0.9, 0.99]}, ge=0, lt=1)
        # The share of the steps that have no penalty.
        anneal: float = setting(0.3, ge=0, lt=1)
        sampler: SamplerName = "environment_balanced"

    PACKED = ("lambda_", "ema")

    lambda_: Tensor
    ema: Tensor
    average: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__(configs, task)
        shape = len(task.labels.environments), len(task.labels.classes) * (task.hidden + 1)
        self.register_member_buffer("average", torch.zeros(*task.pack, *shape))

    def stages(self) -> list[Stage]:
        """Two, so that the optimiser starts anew when the penalty begins."""
        sample, first = {"risk": self.config.sampler}, int(self.config.anneal * self.task.steps)
        return [
            Stage(partial(self.loss, on=False), sample, name="anneal", steps=first, selects=False),
            Stage(self.loss, sample, steps=self.task.steps - first),
        ]

    def loss(self, step: Step, on: bool = True) -> Tensor:
        """The risk + lambda * the mean over environments of mean((v - the mean of all v)^2).

        v is the moving average over 1 - ema, so that its gradient does not depend on ema.
        """
        logits, hidden = self.logits_and_hidden(step)
        member, ema = self.membership(step, hidden.dtype), self.ema[..., None, None]
        present = member.sum(0) > 1
        latest = gradient_variances(logits, hidden, step.label, member)
        average = torch.where(present[:, None], torch.lerp(latest, self.average, ema), self.average)
        self.average = average.detach()
        risk = mean_risk(cross_entropy(logits, step.label), member)
        if not on:
            return risk
        penalty = squared_distances(average / (1 - ema), present) / present.sum().clamp_min(1)
        return risk + self.lambda_ * penalty
