"""RCSV_U: RCSV for unobserved attributes, with rows in place of groups (Yi et al.)."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from ray_ood.config.settings import Settings, setting
from ray_ood.methods.base import Task
from ray_ood.methods.rcsv import SpuriousVariation, spread_weights
from ray_ood.methods.step import Step, cell_means


def tail_weights(average: Tensor, present: Tensor, quantile: float) -> Tensor:
    """Eq. 9: the mean of the top `quantile` of the present entries, less that of the bottom."""
    sizes = present.sum(-1, keepdim=True)
    tail = (sizes * quantile - 1e-6).ceil().clamp_min(1)
    rank = torch.where(present, average, torch.inf).argsort(dim=-1, stable=True).argsort(-1)
    signs = (rank >= sizes - tail).to(average.dtype) - (rank < tail).to(average.dtype)
    return signs * present / tail.to(average.dtype)


class RCSVU(SpuriousVariation):
    """Penalises the gap between the rows' losses within each class (Algorithm 3)."""

    class Config(SpuriousVariation.Config):
        quantile: float = setting(0.0, ge=0, le=0.5)
        risk_sampler: Literal["uniform", "class_balanced"] = "uniform"
        sampler: Literal["uniform", "class_balanced"] = "class_balanced"

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__(configs, task, len(task.labels))

    def penalty(self, losses: Tensor, step: Step) -> Tensor:
        """The sum over classes k and their rows i in the batch of p_k w[k,i] l_i."""
        label = step.label[step.parts["penalty"]]
        # A row drawn twice is one entry of the paper's vector, and is averaged in once.
        distinct, copies = step.distinct_rows("penalty")
        means, sizes = cell_means(losses, copies, len(distinct))
        self.track(distinct, means, sizes > 0)
        classes = torch.arange(len(self.class_shares), device=label.device).unsqueeze(-1)
        present = torch.empty_like(distinct).scatter_(0, copies, label) == classes
        average = self.average[..., distinct].unsqueeze(-2)
        if self.config.quantile:
            weights = tail_weights(average, present, self.config.quantile)
        else:
            weights = spread_weights(average, present, self.rho[..., None, None])
        return (means * (weights * self.class_shares.unsqueeze(-1)).sum(-2)).sum(-1)
