"""DFR: Kirichenko et al. 2023, "Last Layer Re-Training is Sufficient for Robustness"."""

import warnings
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import Labels
from ray_ood.data.samplers import generator
from ray_ood.errors import UserError
from ray_ood.methods.base import SplitRunner, Stage, Task
from ray_ood.methods.refitting import Refitting, moments


def balanced_subsample(
    group: np.ndarray, entity: np.ndarray, draws: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """As many entities of each group as the smallest has, without replacement. -1 is no group.

    Returns all the rows that they have in that group, and weights by which each counts once.
    """
    members = [np.flatnonzero(group == code) for code in np.unique(group[group >= 0])]
    owners = [np.unique(entity[rows], return_inverse=True, return_counts=True) for rows in members]
    size, sample, weights = min(len(entities) for entities, _, _ in owners), [], []
    for rows, (entities, owner, sizes) in zip(members, owners, strict=True):
        turn = np.full(len(entities), size)
        turn[draws.choice(len(entities), size, replace=False)] = np.arange(size)
        drawn = np.argsort(turn[owner], kind="stable")[: (turn[owner] < size).sum()]
        sample.append(rows[drawn])
        weights.append(1 / sizes[owner[drawn]])
    return np.concatenate(sample), np.concatenate(weights)


def halves(group: np.ndarray, entity: np.ndarray, draws: np.random.Generator) -> np.ndarray:
    """A mask of half of each group's entities. Each stays whole, and counts in its rarest group."""
    pairs = np.unique(np.stack([group + 1, entity]), axis=1)
    # A row that has no group is never fitted on, so it is an entity's last choice.
    sizes = np.where(group < 0, len(group), np.bincount(pairs[0])[group + 1])
    by_rarity = np.argsort(sizes, kind="stable")
    home = group[by_rarity[np.unique(entity[by_rarity], return_index=True)[1]]]
    first = np.zeros(len(home), bool)
    first[np.lexsort([draws.random(len(home)), home])[::2]] = True
    mask: np.ndarray = first[entity]
    return mask


class DFR(Refitting):
    """Refits the last layer on group-balanced subsamples of the validation rows."""

    class Config(Refitting.Config):
        # scikit-learn's C: the smaller, the stronger the penalty.
        c: float = setting(1.0, {"loguniform": [0.01, 100]}, gt=0)
        penalty: Literal["l1", "l2"] = "l1"
        heads: int = setting(20, ge=1)

    PACKED = ("c",)

    c: Tensor
    crossed: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__(configs, task)
        assert task.validation is not None and task.validation_entities is not None
        self.labels, self.entities = task.validation, task.validation_entities
        self.first = halves(self.labels.group, self.entities, generator(task.seed))
        shape = (*task.pack, len(self.labels), len(self.labels.classes))
        self.register_member_buffer("crossed", torch.zeros(shape))

    @classmethod
    def fitted_on_validation(cls) -> bool:
        return True

    @classmethod
    def check_validation(cls, labels: Labels) -> None:
        counts = labels.group_counts()
        k, z = divmod(int(counts.argmin()), len(labels.attributes))
        if counts[k, z] < 2:
            raise UserError(
                f"DFR needs 2 validation rows in every group, one to fit and one to score, and "
                f"({labels.classes[k]}, {labels.attributes[z]}) "
                f"{'has 1' if counts[k, z] else 'is empty'}. Add rows, or use another method."
            )

    def stages(self) -> list[Stage]:
        erm = self.first_stage(needed=self.task.hidden_learns)
        return [erm, Stage(erm.loss, {}, name="refit", steps=0, moves=(), begin=self.refit)]

    def held_out(self) -> Tensor:
        return self.crossed

    @torch.no_grad()
    def refit(self, runner: SplitRunner) -> None:
        """Each half is scored by a fit to the other. The model gets the fit to both."""
        head, members = runner.model.head, self.c.numel()
        inputs = self.last_inputs(runner, "validation").expand(members, -1, -1)
        weight = head.weights[-1].view(members, *head.weights[-1].shape[-2:])
        bias = head.biases[-1].view(members, -1)
        crossed = self.crossed.view(members, *self.crossed.shape[-2:])
        for member, c in enumerate(self.c.flatten().tolist()):
            if not inputs[member].isfinite().all():
                crossed[member] = torch.nan
                continue
            vectors = inputs[member].cpu().double()
            mean, scale = moments(vectors)
            rows = (vectors - mean) / scale
            for half in (self.first, ~self.first):
                slopes, offsets = self._fit(rows.numpy(), ~half, c)
                logits = (rows[half] @ slopes.T + offsets).to(crossed.dtype)
                crossed[member, half] = logits.to(crossed.device)
            slopes, offsets = self._fit(rows.numpy(), np.ones_like(self.first), c)
            weight[member] = (slopes / scale).to(weight.dtype)
            bias[member] = (offsets - slopes @ (mean / scale)).to(bias.dtype)

    def _fit(self, rows: np.ndarray, among: np.ndarray, c: float) -> tuple[Tensor, Tensor]:
        """The mean of logistic heads, each class against the rest, on subsamples of `among`."""
        from sklearn.linear_model import LogisticRegression

        label, classes = self.labels.label, len(self.labels.classes)
        group, draws = np.where(among, self.labels.group, -1), generator(self.task.seed, 1)
        if len(np.unique(label[group >= 0])) < classes:
            raise UserError("DFR needs two validation entities in every class, to make two halves.")
        ratio, total = float(self.config.penalty == "l1"), np.zeros((classes, rows.shape[1] + 1))
        for _ in range(self.config.heads):
            sample, weights = balanced_subsample(group, self.entities, draws)
            # With two classes, the first one's logit stays 0.
            for k in range(classes == 2, classes):
                fit = LogisticRegression(C=c, l1_ratio=ratio, solver="liblinear", random_state=0)
                with warnings.catch_warnings(action="ignore"):  # A large C converges slowly.
                    fit.fit(rows[sample], label[sample] == k, weights)
                total[k] += np.append(fit.coef_[0], fit.intercept_)
        average = torch.from_numpy(total / self.config.heads)
        return average[:, :-1], average[:, -1]
