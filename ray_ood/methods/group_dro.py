"""GroupDRO: Sagawa et al. 2019, "Distributionally Robust Neural Networks for Group Shifts"."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import SamplerName
from ray_ood.methods.base import Reweighting, Stage, Task
from ray_ood.methods.step import Step


class GroupDRO(Reweighting):
    """Minimises the worst group's loss, by weighting up the groups whose loss stays high."""

    class Config(Settings):
        eta: float = setting(0.01, {"loguniform": [1e-3, 0.1]}, ge=0)
        # The paper's C: a small group overfits more, so its loss counts as C / sqrt(n) higher.
        adjustment: float = setting(0.0, {"uniform": [0, 5]}, ge=0)
        sampler: SamplerName = "group_balanced"

    PACKED = ("eta", "adjustment")

    eta: Tensor
    adjustment: Tensor
    log_q: Tensor
    counts: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__(configs, task)
        counts = torch.from_numpy(task.labels.group_counts()).flatten().double()
        self.register_buffer("counts", counts)
        self.register_member_buffer("log_q", torch.zeros(*task.pack, len(counts)))

    @classmethod
    def needs(cls, config: Any) -> set[str]:
        return {"attribute"} | super().needs(config)

    def stages(self) -> list[Stage]:
        return [Stage(self.loss, {"risk": self.config.sampler})]

    def row_weights(self, losses: Tensor, step: Step) -> Tensor:
        """Algorithm 1: q <- q exp(eta (L + C / sqrt(n))), normalised; then sum_g q_g L_g."""
        groups = step.groups("risk")
        means, present = groups.means(losses), groups.present
        adjusted = means + self.adjustment.unsqueeze(-1) / self.counts.clamp_min(1).sqrt()
        self.log_q += self.eta.unsqueeze(-1) * (adjusted if present is None else adjusted * present)
        self.log_q -= self.log_q.amax(-1, keepdim=True)
        q = self.log_q.masked_fill(self.counts == 0, -torch.inf).softmax(-1)
        return groups.row_weights(q)
