"""XRM: Pezeshki et al. 2024, "Discovering Environments with XRM".

Its twins find groups by imitating each other's confident mistakes.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import Labels
from ray_ood.methods.base import SplitRunner, Stage, Task
from ray_ood.methods.group_dro import GroupDRO
from ray_ood.methods.refitting import FixedView

NAMES = ("both twins right", "a twin wrong")
# Every step uses all the rows, and more rows than this would barely change a linear model.
MOST_ROWS = 20_000


class TwinSettings(Settings):
    twin_steps: int = setting(3000, ge=1)
    twin_lr: float = setting(0.01, gt=0)
    # The first pair's weight decay. Each further pair has a tenth of the last one's.
    twin_decay: float = setting(1.0, ge=0)
    pairs: int = setting(3, ge=1)


@dataclass(frozen=True)
class Twins:
    """Two linear models: `weight` is [2, classes, width], and `bias` [2, classes, 1]."""

    weight: Tensor
    bias: Tensor

    def logits(self, vectors: Tensor) -> Tensor:
        """[2, classes, rows]."""
        return self.weight @ vectors.T.to(self.weight) + self.bias

    def attribute(self, vectors: Tensor, label: Tensor) -> Tensor:
        """1 where either twin misses the row's label."""
        return (self.logits(vectors).argmax(-2) != label).any(0).long()


# The trials of a study find the same twins, so a warm process trains them once.
_trained: dict[str, Twins] = {}


def train_twins(
    vectors: Tensor, label: Tensor, classes: int, settings: TwinSettings, seed: int
) -> Twins:
    """Of several pairs, the one that flipped most labels and left no group empty, if any did."""
    draws = torch.Generator().manual_seed(seed)
    rows = torch.randperm(len(label), generator=draws)[:MOST_ROWS]
    vectors, label = vectors.cpu()[rows], label.cpu()[rows]
    asked = [classes, seed, *(getattr(settings, name) for name in TwinSettings.model_fields)]
    content = vectors.numpy().tobytes() + label.numpy().tobytes() + repr(asked).encode()
    if (key := hashlib.sha256(content).hexdigest()) not in _trained:
        weight, bias, flipped = _train(vectors, label, classes, settings, draws)
        pairs = [Twins(*pair) for pair in zip(weight, bias, strict=True)]
        filled = [len((2 * label + pair.attribute(vectors, label)).unique()) for pair in pairs]
        complete = [count == 2 * len(label.unique()) for count in filled]
        _trained[key] = pairs[max(range(len(pairs)), key=lambda i: (complete[i], flipped[i]))]
    return _trained[key]


@torch.no_grad()
def _train(
    vectors: Tensor, label: Tensor, classes: int, settings: TwinSettings, draws: torch.Generator
) -> tuple[Tensor, Tensor, list[int]]:
    """All pairs at once: full-batch SGD with momentum, from zero weights."""
    pairs, (rows, width) = settings.pairs, vectors.shape
    inputs = torch.cat([vectors, vectors.new_ones(rows, 1)], 1)
    columns = inputs.T.contiguous()
    first = torch.rand(pairs, 1, 1, rows, generator=draws) < 0.5
    own = torch.cat([first, ~first], 1).to(inputs)
    decay = settings.twin_decay * 0.1 ** torch.arange(pairs).to(inputs).view(-1, 1, 1, 1)
    weight, velocity = inputs.new_zeros(2, pairs, 2, classes, width + 1)
    codes, current = torch.arange(classes).view(-1, 1), label.expand(pairs, 1, 1, rows)
    for _ in range(settings.twin_steps):
        p = (weight.view(-1, width + 1) @ columns).view(pairs, 2, classes, rows).softmax(2)
        target = (current == codes).to(inputs)
        # The gradient of the mean over classes of each class's mean loss.
        balance = (target / (classes * target.sum(-1, True).clamp_min(1))).sum(2, True)
        gradient = ((p - target) * (own * balance)).view(-1, rows) @ inputs
        velocity.mul_(0.9).add_(gradient.view_as(weight)).addcmul_(decay, weight)
        weight.sub_(velocity, alpha=settings.twin_lr)
        confidence, guess = (p * (1 - own)).sum(1, True).max(2, True)
        chance = (confidence - 1 / classes) * classes / (classes - 1)
        current = torch.where(torch.rand(chance.shape, generator=draws) < chance, guess, current)
    return weight[..., :-1], weight[..., -1:], (current != label).sum((1, 2, 3)).tolist()


class XRM(GroupDRO):
    """Finds groups by the mistakes of two twins, and then runs GroupDRO on those."""

    class Config(GroupDRO.Config, TwinSettings):
        view: str | None = None

    found: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        unfound = np.zeros(len(task.labels), np.int64)
        labels = replace(task.labels, attribute=unfound, attributes=NAMES)
        super().__init__(configs, replace(task, labels=labels))
        self.view = FixedView(task, self.config.view, keeps=False)
        self.register_buffer("found", torch.from_numpy(unfound).clone())

    @classmethod
    def needs(cls, config: Any) -> set[str]:
        return super().needs(config) - {"attribute"}

    @classmethod
    def view_read(cls, config: Any) -> str | None:
        view: str | None = config.view
        return view

    def stages(self) -> list[Stage]:
        sample = {"risk": self.config.sampler}
        return [Stage(self.loss, sample, begin=self.find_groups, relabel=self.grouped)]

    def find_groups(self, runner: SplitRunner) -> None:
        labels, vectors = self.task.labels, self.view.read(runner, "train").cpu()
        label = torch.from_numpy(labels.label)
        twins = train_twins(vectors, label, len(labels.classes), self.config, self.task.seed)
        self.found.copy_(twins.attribute(vectors, label))
        self.counts.copy_(torch.from_numpy(self.grouped(labels).group_counts()).flatten())

    def grouped(self, labels: Labels) -> Labels:
        return replace(labels, attribute=self.found.cpu().numpy(), attributes=NAMES)

    def remark(self, member: int) -> str | None:
        filled = (self.counts.view(-1, 2) > 0).sum(1)
        if not (filled == 1).any():
            return None
        return "every pair of twins left a group empty. Try another `view`, or more `twin_decay`"
