"""Mixup across environments: Yan et al. 2020, and LISA's pairing from Yao et al. 2022."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import SamplerName
from ray_ood.methods.base import Stage, Task
from ray_ood.methods.domains import AcrossEnvironments
from ray_ood.methods.step import Step, cross_entropy

_QUANTILES, _CANDIDATES = 1024, 32


def partners(environment: Tensor, label: Tensor | None) -> Tensor:
    """For each row, the next one of another environment, and of its own `label` if that is given.

    A batch is in random order, so the next is a random one. A row that finds none keeps itself.
    """
    own = torch.arange(len(environment), device=environment.device)
    later = (own[:, None] + torch.arange(_CANDIDATES + 1, device=own.device)) % len(own)
    suits = (environment[later] != environment[:, None]) & (environment[later] >= 0)
    if label is not None:
        suits &= label[later] == label[:, None]
    return later.gather(1, suits.byte().argmax(1, keepdim=True)).squeeze(1)


class Mixup(AcrossEnvironments):
    """Trains on blends of two rows from different environments."""

    class Config(Settings):
        alpha: float = setting(0.2, {"loguniform": [0.1, 10]}, gt=0)
        pairing: Literal["any_label", "same_label"] = "any_label"
        sampler: SamplerName = "environment_balanced"

    PACKED = ("alpha",)

    quantiles: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        from scipy.special import betaincinv

        super().__init__(configs, task)
        # torch cannot turn given noise into a draw from Beta(alpha, alpha).
        alpha = self.get_buffer("alpha").numpy()[..., None]
        shares = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
        self.register_member_buffer("quantiles", torch.from_numpy(betaincinv(alpha, alpha, shares)))

    def stages(self) -> list[Stage]:
        return [Stage(self.loss, {"risk": self.config.sampler})]

    def loss(self, step: Step) -> Tensor:
        """w loss(f, y1) + (1 - w) loss(f, y2), for the logits f of the blend w h1 + (1 - w) h2.

        h is what the last layer reads. That layer is linear, so f is the same blend of the logits.
        """
        logits, same = step.logits(), self.config.pairing == "same_label"
        other = partners(step.environment, step.label if same else None)
        place = (torch.special.ndtr(step.noise(1)[:, 0]) * _QUANTILES).long()
        weight = self.quantiles[..., place.clamp_max(_QUANTILES - 1)]
        blend = torch.lerp(logits[..., other, :], logits, weight.unsqueeze(-1))
        own, theirs = cross_entropy(blend, step.label), cross_entropy(blend, step.label[other])
        return torch.lerp(theirs, own, weight).mean(-1)
