"""RCSV_U: RCSV for unobserved attributes, with rows in place of groups (Yi et al.)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import Labels
from ray_ood.methods.base import SplitRunner, Stage, Task
from ray_ood.methods.rcsv import SpuriousVariation, spread_weights
from ray_ood.methods.refitting import FixedView
from ray_ood.methods.step import Step, cell_means

_SIDES = ("the rest", "the tail")


def tail_weights(average: Tensor, present: Tensor, quantile: float) -> Tensor:
    """Eq. 9: the mean of the top `quantile` of the present entries, less that of the bottom."""
    sizes = present.sum(-1, keepdim=True)
    tail = (sizes * quantile - 1e-6).ceil().clamp_min(1)
    rank = torch.where(present, average, torch.inf).argsort(dim=-1, stable=True).argsort(-1)
    signs = (rank >= sizes - tail).to(average.dtype) - (rank < tail).to(average.dtype)
    return signs * present / tail.to(average.dtype)


def centroid_tails(vectors: Tensor, label: Tensor, quantile: float) -> Tensor:
    """Marks the `quantile` of each class that a nearest-centroid classifier finds hardest.

    A row's margin is its squared distance from the nearest other class's mean, less that from
    its own class's. A quantile of 0 marks the classifier's mistakes, whose margin is negative.
    """
    classes, place = label.unique(return_inverse=True)
    own = place.unsqueeze(-1) == torch.arange(len(classes))
    centroids = (own / own.sum(0)).to(vectors.dtype).T @ vectors
    closeness = 2 * vectors @ centroids.T - centroids.square().sum(-1)
    margin: Tensor = closeness[own] - closeness.masked_fill(own, -torch.inf).amax(-1)
    if not quantile:
        return margin < 0
    in_tail = torch.zeros(len(label), dtype=torch.bool)
    for members in own.T:
        rows = members.nonzero()[:, 0]
        size = max(1, math.ceil(len(rows) * quantile - 1e-6))
        in_tail[rows[margin[rows].argsort(stable=True)[:size]]] = True
    return in_tail


class RCSVU(SpuriousVariation):
    """Penalises the gap between the rows' losses within each class (Algorithm 3)."""

    class Config(SpuriousVariation.Config):
        quantile: float = setting(0.0, ge=0, le=0.5)
        risk_sampler: Literal["uniform", "class_balanced"] = "uniform"
        sampler: Literal["uniform", "class_balanced"] = "class_balanced"
        # `centroids` is ours: each class's tail is fixed before training, by `centroid_tails`.
        tails: Literal["loss", "centroids"] = "loss"
        view: str | None = None

        @model_validator(mode="after")
        def _settings_agree(self) -> Self:
            if self.tails == "loss" and self.quantile and self.absent_groups == "zero":
                raise ValueError("with `absent_groups: zero`, a quantile would rank absent rows")
            return self

    in_tail: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        self.fixes_tails = dict(configs[0])["tails"] == "centroids"
        rows, classes = len(task.labels), len(task.labels.classes)
        super().__init__(configs, task, classes * len(_SIDES) if self.fixes_tails else rows)
        if self.fixes_tails:
            self.view = FixedView(task, self.config.view, keeps=False)
            self.register_buffer("in_tail", torch.zeros(rows, dtype=torch.bool))
        elif self.config.absent_groups == "zero":
            self.register_buffer("label", torch.tensor(task.labels.label))

    @classmethod
    def view_read(cls, config: Any) -> str | None:
        view: str | None = config.view if config.tails == "centroids" else None
        return view

    def stages(self) -> list[Stage]:
        (stage,) = super().stages()
        if not self.fixes_tails:
            return [stage]
        # A sampler that balances the classes also balances each one's tail against its other rows.
        samples = dict(stage.samples)
        samples |= {part: "group_balanced" for part in samples if samples[part] != "uniform"}
        return [replace(stage, samples=samples, begin=self.find_tails, relabel=self.with_tails)]

    def find_tails(self, runner: SplitRunner) -> None:
        vectors, label = self.view.read(runner, "train").cpu(), torch.tensor(self.task.labels.label)
        self.in_tail.copy_(centroid_tails(vectors, label, self.config.quantile))

    def with_tails(self, labels: Labels) -> Labels:
        return replace(labels, attribute=self.in_tail.long().cpu().numpy(), attributes=_SIDES)

    def penalty_weights(self, losses: Tensor, step: Step) -> Tensor:
        """For the sum over classes k and their rows i in the batch of p_k w[k,i] l_i."""
        if self.fixes_tails:
            return self.weights_by_group(losses, step)
        label = step.label[step.parts["penalty"]]
        if self.config.absent_groups == "zero":
            # Lines 5 to 10 read literally: every training row takes part, with 0 if it is absent.
            rows, classes = step.rows[step.parts["penalty"]], self.get_buffer("label")
            means, sizes = cell_means(losses, rows, len(classes))
            self.track(means)
            return self.entry_weights(self.average, classes)[..., rows] / sizes[rows]
        # A row drawn twice is one entry of the paper's vector, and is averaged in once.
        distinct, copies = step.distinct_rows("penalty")
        means, sizes = cell_means(losses, copies, len(distinct))
        average = self.averaged(self.average[..., distinct], means, self.seen[distinct])
        self.average[..., distinct] = average
        self.seen.index_fill_(0, distinct, True)
        classes = torch.empty_like(distinct).scatter_(0, copies, label)
        return (self.entry_weights(average, classes) / sizes)[..., copies]

    def entry_weights(self, average: Tensor, label: Tensor) -> Tensor:
        """p_k w[k,i] for rows of these moving averages and classes."""
        classes = torch.arange(len(self.class_shares), device=label.device).unsqueeze(-1)
        average, present = average.unsqueeze(-2), label == classes
        if self.config.quantile:
            weights = tail_weights(average, present, self.config.quantile)
        else:
            weights = spread_weights(average, present, self.rho[..., None, None])
        return (weights * self.class_shares.unsqueeze(-1)).sum(-2)
