"""RCSV: Yi et al., "Breaking Correlation Shift via Conditional Invariant Regularizer"."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import SamplerName
from ray_ood.methods.base import Reweighting, Stage, Task
from ray_ood.methods.step import Step, cell_sizes, equal_weights


def spread_weights(average: Tensor, present: Tensor | None, rho: Tensor) -> Tensor:
    """softmax(A / rho) - softmax(-A / rho) over the present entries of the last axis.

    The paper's softmax over all pairs (z1, z2) of A[z1] - A[z2] factorises into these two.
    With None, all entries are present.
    """
    scaled = average / rho
    both = torch.stack([scaled, -scaled])
    if present is not None:
        both = torch.where(present, both, torch.finfo(scaled.dtype).min)
    high, low = both.softmax(-1).unbind()
    return high - low


class SpuriousVariation(Reweighting):
    """Risk plus lambda times a penalty on the spread of losses within each class."""

    class Config(Settings):
        lambda_: float = setting(0.1, {"loguniform": [0.01, 10]}, ge=0)
        rho: float = setting(1e-4, {"loguniform": [1e-5, 1]}, gt=0)
        gamma: float = setting(0.9, {"uniform": [0.1, 1]}, gt=0, le=1)
        class_weights: Literal["train", "uniform"] = "train"
        risk_sampler: SamplerName = "uniform"
        sampler: SamplerName = "group_balanced"
        # `zero` is line 5 read literally. It suits data with far more groups than a batch has rows.
        absent_groups: Literal["skip", "zero"] = "skip"

    PACKED = ("lambda_", "rho", "gamma")

    lambda_: Tensor
    rho: Tensor
    gamma: Tensor
    average: Tensor
    seen: Tensor
    class_shares: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task, tracked: int) -> None:
        super().__init__(configs, task)
        self.register_member_buffer("average", torch.zeros(*task.pack, tracked))
        self.register_buffer("seen", torch.zeros(tracked, dtype=torch.bool))
        counts = torch.from_numpy(task.labels.class_counts(weighted=True)).double()
        weights = counts.sign() if self.config.class_weights == "uniform" else counts
        self.register_buffer("class_shares", weights / weights.sum())

    def stages(self) -> list[Stage]:
        samples = {"risk": self.config.risk_sampler, "penalty": self.config.sampler}
        return [Stage(self.loss, samples)]

    def row_weights(self, losses: Tensor, step: Step) -> Tensor:
        """Algorithm 2, line 13, with the current batch weighted in full."""
        sampled = losses[..., step.parts["penalty"]]
        penalty = self.lambda_.unsqueeze(-1) * self.penalty_weights(sampled, step)
        if self.config.class_weights == "uniform":
            label = step.label[step.parts["risk"]]
            sizes = cell_sizes(label, len(self.class_shares)).to(losses.dtype)
            risk = (sizes[label] * (sizes > 0).sum()).reciprocal()
        else:
            risk = equal_weights(sampled, step)
        return torch.cat([risk.expand_as(penalty), penalty], -1)

    def penalty_weights(self, losses: Tensor, step: Step) -> Tensor:
        """The penalty is the sum of these rows' losses, with the weights that this returns."""
        raise NotImplementedError

    def weights_by_group(self, losses: Tensor, step: Step) -> Tensor:
        """For the sum over k and z of p_k w[k,z] L[k,z]. An absent group sits out, or has L = 0."""
        groups, shape = step.groups("penalty"), (len(self.class_shares), -1)
        counted = None if self.config.absent_groups == "zero" else groups.present
        self.track(groups.means(losses), counted)
        weights = spread_weights(
            self.average.view(*self.rho.shape, *shape),
            None if counted is None else counted.view(shape),
            self.rho[..., None, None],
        )
        return groups.row_weights((weights * self.class_shares.unsqueeze(-1)).flatten(-2))

    def track(self, losses: Tensor, visited: Tensor | None = None) -> None:
        """Line 10 for the entries that were `visited`, or else for all of them."""
        average, seen = self.average, self.seen
        after = self.averaged(average, losses, seen)
        if visited is None:
            average.copy_(after)
            seen.fill_(True)
        else:
            torch.where(visited, after, average, out=average)
            seen.logical_or_(visited)

    def averaged(self, before: Tensor, losses: Tensor, seen: Tensor) -> Tensor:
        """Line 10: A <- (1 - gamma) A + gamma L. A first visit sets A."""
        return before.lerp(losses, torch.where(seen, self.gamma.unsqueeze(-1), 1.0))


class RCSV(SpuriousVariation):
    """Penalises the gap between the groups' losses within each class (Algorithm 2)."""

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__(configs, task, len(task.labels.classes) * len(task.labels.attributes))

    @classmethod
    def needs(cls, config: Any) -> set[str]:
        return {"attribute"} | super().needs(config)

    def penalty_weights(self, losses: Tensor, step: Step) -> Tensor:
        return self.weights_by_group(losses, step)
