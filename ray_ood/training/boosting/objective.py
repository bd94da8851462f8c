"""Turns a stage's loss into the targets of a round. Nothing here looks inside the loss."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import numpy as np
import torch
from torch import Tensor, nn

from ray_ood.data.labels import Labels
from ray_ood.data.samplers import generator, shuffle
from ray_ood.data.sampling import row_probabilities
from ray_ood.errors import UserError
from ray_ood.methods.base import Method, Stage, Task
from ray_ood.methods.step import RowFunction, Share, Step
from ray_ood.models.classifier import Classifier
from ray_ood.training.optimizers import SingleOptimizer
from ray_ood.training.trial import TrialConfig

# Independent streams of randomness under one (seed, stage).
_OFFSETS, _SLOTS, _NOISE = range(3)
_CPU = torch.device("cpu")
_LEAST_HESSIAN = 1e-12


class NeedsNetwork(UserError):
    """A method has asked for something that trees do not have."""

    def __init__(self, what: str) -> None:
        super().__init__(f"it {what}, and trees give only logits. Set model.name to mlp")
        self.what = what


class _Unreadable(Tensor):
    """Stands for a batch's inputs. A loss may hand it to the model, and do nothing else with it."""

    @classmethod
    def __torch_function__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NeedsNetwork("reads or changes the model's inputs")


_INPUTS = torch.zeros(0).as_subclass(_Unreadable)


class _LogitsOnly:
    """Stands for the classifier."""

    encoder = nn.Identity()

    def __init__(self, logits: Callable[[Tensor], Tensor]) -> None:
        self.forward = logits

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.forward(inputs)

    def __getattr__(self, name: str) -> NoReturn:
        raise NeedsNetwork("reads the network's layers or weights")


@dataclass(frozen=True)
class TreeRunner:
    """A `SplitRunner`. `blocks` gives a split's feature vectors, in order."""

    logits: Callable[[Tensor], Tensor]
    blocks: Callable[[str], Iterator[np.ndarray]]

    @property
    def model(self) -> Classifier:
        return cast(Classifier, _LogitsOnly(self.logits))

    @torch.no_grad()
    def map(self, function: RowFunction, split: str = "train") -> Tensor:
        outputs, start = [], 0
        for block in self.blocks(split):
            ids = torch.arange(start, start := start + len(block))
            outputs.append(function(Share(torch.from_numpy(block), ids, ids)))
        return torch.cat(outputs, -2)

    def features(self, view: str | None, split: str = "train") -> Tensor:
        return self.map(lambda share: share.inputs, split)


def build_method(trial: TrialConfig, labels: Labels, width: int, rounds: int) -> Method:
    if trial.method.fitted_on_validation() or trial.method.starts_from(trial.config):
        raise NeedsNetwork("refits a network's weights")
    task = Task(
        labels,
        width=width,
        encoder_learns=False,
        steps=rounds,
        seed=trial.training.seed,
        shape=(width,),
        views={trial.model.view or "features": width},
        hidden=width,
    )
    method = trial.method([trial.config], task).to(_CPU, torch.float32).train()
    if method.finder() is not None:
        raise NeedsNetwork("finds environments with a network of its own")
    return method


class Objective:
    """One stage. A round is one of its steps, on batches as large as the training split."""

    def __init__(
        self, stage: Stage, labels: Labels, trial: TrialConfig, index: int, rounds: int
    ) -> None:
        if stage.averaged:
            raise NeedsNetwork("averages a network's weights")
        if stage.split != "train" or any(move.last_layer for move in stage.moves):
            raise NeedsNetwork("refits a network's weights")
        self.stage, self.rounds, self.key = stage, rounds, (trial.training.seed, index)
        self.labels = stage.relabel(labels) if stage.relabel else labels
        self.size = size = len(labels)
        self.parts = {name: slice(i * size, (i + 1) * size) for i, name in enumerate(stage.samples)}
        chances = [row_probabilities(s, self.labels, stage.rows) for s in stage.samples.values()]
        self.edges = [
            np.append(0, np.cumsum(chance)[:-1] * size).clip(0, size) for chance in chances
        ]
        self.mean_draws = (size * np.sum(chances, axis=0)).astype(np.float32)
        self.slots = torch.arange(size * len(chances))
        classes = len(labels.classes)
        outputs = np.arange(classes) if classes > 2 else np.array([1])
        self.is_label = torch.from_numpy(self.labels.label == outputs[:, None]).float()
        self.grows = any(move.module is None for move in stage.moves)
        self.optimizers = [
            SingleOptimizer(list(move.module.parameters()), move.optimizer or trial.optimizer)
            for move in stage.moves
            if move.module is not None
        ]

    def prior(self) -> np.ndarray:
        """The scores that suit the classes' shares of the batches."""
        classes = len(self.labels.classes)
        logs = np.log(np.bincount(self.labels.label, self.mean_draws, classes).clip(0.5))
        return np.asarray(logs - logs.mean() if classes > 2 else np.diff(logs))

    def rows(self, number: int) -> np.ndarray:
        """Systematic resampling: each row is drawn its mean number of times, rounded at random."""
        offsets = generator(*self.key, _OFFSETS, number).random(len(self.edges))
        batches = []
        for place, (edges, offset) in enumerate(zip(self.edges, offsets, strict=True)):
            # A row fills the slots from its own first to the next row's. Away from 0 and 1, the
            # rounding of `edges` cannot cost a row its one draw.
            firsts = (edges + offset.clip(1e-3, 1 - 1e-3)).astype(np.intp)
            ordered = np.bincount(firsts[1:], minlength=self.size)[: self.size].cumsum()
            batches.append(ordered.take(shuffle((*self.key, _SLOTS, place), self.size)))
        return np.concatenate(batches)

    def _noise(self, number: int, width: int) -> np.ndarray:
        return generator(*self.key, _NOISE, number).standard_normal((len(self.slots), width))

    def targets(self, scores: np.ndarray, number: int) -> tuple[float, np.ndarray, np.ndarray]:
        """The loss of round `number`, and the gradient and Hessian of scores [outputs, rows]."""
        current, rows = torch.from_numpy(scores).float(), self.rows(number)
        ids = torch.from_numpy(rows)
        drawn = torch.from_numpy(current.numpy().take(rows, axis=1)).requires_grad_()
        logits = (drawn if len(drawn) > 1 else nn.functional.pad(drawn, (0, 0, 1, 0))).T
        model, share = (
            cast(Classifier, _LogitsOnly(lambda _: logits)),
            Share(_INPUTS, ids, self.slots),
        )
        step = Step(
            number, model, self.parts, lambda f: f(share), rows, self.labels, self._noise, _CPU
        )
        loss = self.stage.loss(step)
        if not isinstance(loss, Tensor) or loss.shape != ():
            raise UserError(
                "A method's loss must return a tensor of one number, as `.mean()` does."
            )
        if not loss.requires_grad:
            raise UserError("A method's loss has no gradient. Compute it from `step.logits()`.")
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step(number, self.rounds)
            optimizer.optimizer.zero_grad()
        gradient = torch.zeros_like(current)
        if drawn.grad is not None:
            gradient.scatter_add_(1, ids.expand_as(drawn), drawn.grad).mul_(self.size)
        if not gradient.sum().isfinite():
            return np.nan, np.zeros_like(current.numpy()), np.ones_like(current.numpy())
        return loss.item(), gradient.numpy(), self._hessian(current, gradient).numpy()

    def _hessian(self, scores: Tensor, gradient: Tensor) -> Tensor:
        """p (1 - p) times the row's mean number of draws, or times its weight if that is larger.

        A cross-entropy of weight w has the gradient w (p - y), so the gradient tells the weight.
        Without that, a method that weights some rows up would make their leaves overshoot.
        """
        p = scores.softmax(0) if len(scores) > 1 else scores.sigmoid()
        by_draws = p * (1 - p) * torch.from_numpy(self.mean_draws)
        by_weight = gradient.abs() * (1 - (p - self.is_label).abs())
        return torch.maximum(by_draws, by_weight).clamp_min_(_LEAST_HESSIAN)
