"""One step, as a method sees it: the whole global batch, however many ranks share it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ray_ood.data.labels import Labels
from ray_ood.models.classifier import Classifier
from ray_ood.models.hardware import send


@dataclass(frozen=True)
class Share:
    """Some rows of a batch: their inputs, their row ids, and their places in the batch."""

    inputs: Any
    rows: Tensor
    slots: Tensor


# Gives [..., rows, width] for a share. A row's output must depend on no other row.
RowFunction = Callable[[Share], Tensor]


@dataclass(frozen=True)
class Groups:
    """The groups of some rows. Rows without an attribute take one more place, after the groups."""

    count: int
    place: Tensor
    # The rows in each place, or 1 if it has none.
    sizes: Tensor
    # Which groups have rows, or None if all do.
    present: Tensor | None

    def means(self, values: Tensor) -> Tensor:
        """The mean of [..., rows] in each group, and 0 in one that has no rows."""
        sums = values.new_zeros(*values.shape[:-1], len(self.sizes))
        sums.scatter_add_(-1, self.place.expand_as(values), values)
        sums /= self.sizes
        return sums if sums.shape[-1] == self.count else sums[..., : self.count]

    def row_weights(self, weights: Tensor) -> Tensor:
        """The rows' weights in a sum of the `means` with these weights [..., groups]."""
        if len(self.sizes) > self.count:
            weights = nn.functional.pad(weights, (0, 1))
        return (weights / self.sizes).gather(-1, self.place.expand(*weights.shape[:-1], -1))


@dataclass(frozen=True)
class Step:
    """One training step, which the loop passes to a stage's loss.

    It covers the whole batch, even where several workers share it. If the stage has several
    samplers, their batches are concatenated.

    Attributes
    ----------
    index : int
        The number of the step within its stage.
    model : torch.nn.Module
        The classifier.
    parts : dict of str to slice
        Where each sampler's rows are in the batch.
    rows, label : Tensor
        Each row's id and class.
    attribute, environment : Tensor
        Each row's code, or -1 where it is unknown. The method's `needs` must name them.

    Methods
    -------
    logits
        Run the model, and return [rows, classes].
    losses
        Run the model, and return each row's cross-entropy.
    map
        Apply a function to the rows, with gradients. The function is given some of the rows at a
        time, so its output for one row must not depend on another.
    distinct_rows
        Return the distinct ids in one of the `parts`, and each row's place among them.
    groups
        Return the groups of the rows in one of the `parts`.
    noise
        Return standard normal draws for each row, which are the same on resuming.

    Examples
    --------
    Minimise the loss of the class that does worst in the batch.

    >>> from ray_ood import Method, Stage
    >>> class WorstClass(Method):
    ...     def stages(self):
    ...         return [Stage(self.loss, {"batch": "class_balanced"})]
    ...
    ...     def loss(self, step):
    ...         losses = step.losses()
    ...         return max(losses[step.label == k].mean() for k in step.label.unique())
    """

    index: int
    model: Classifier
    parts: Mapping[str, slice]
    map: Callable[[RowFunction], Tensor]
    _rows: np.ndarray
    _labels: Labels
    _noise: Callable[[int, int], np.ndarray]
    _device: torch.device

    def _tensor(self, values: np.ndarray) -> Tensor:
        return send(torch.from_numpy(values), self._device)

    def _declared(self, name: str) -> Tensor:
        codes = getattr(self._labels, name)
        if codes is None:
            raise LookupError(f"The method reads the {name}, which its `needs` does not declare.")
        return self._tensor(codes[self._rows])

    @cached_property
    def rows(self) -> Tensor:
        return self._tensor(self._rows)

    @cached_property
    def label(self) -> Tensor:
        return self._declared("label")

    @cached_property
    def attribute(self) -> Tensor:
        return self._declared("attribute")

    @cached_property
    def environment(self) -> Tensor:
        return self._declared("environment")

    def distinct_rows(self, part: str) -> tuple[Tensor, Tensor]:
        """`rows[parts[part]].unique(return_inverse=True)`, which on a GPU would wait for it."""
        distinct, places = np.unique(self._rows[self.parts[part]], return_inverse=True)
        return self._tensor(distinct), self._tensor(places)

    def groups(self, part: str) -> Groups:
        labels = self._labels
        count = len(labels.classes) * len(labels.attributes)
        place = labels.groups_of(self._rows[self.parts[part]]) % (count + 1)
        sizes = np.bincount(place, minlength=count)
        present = None if sizes[:count].all() else self._tensor(sizes[:count] > 0)
        return Groups(count, self._tensor(place), self._tensor(np.maximum(sizes, 1)), present)

    def noise(self, width: int) -> Tensor:
        """Standard normal draws [batch, width], fixed by seed, stage, step and slot."""
        return self._tensor(self._noise(self.index, width))

    def logits(self) -> Tensor:
        """[..., batch, classes], in float32 at least, also under autocast."""
        return self.map(lambda share: self.model(share.inputs))

    def losses(self) -> Tensor:
        """Each row's cross-entropy, [..., batch]."""
        return cross_entropy(self.logits(), self.label)


@dataclass(frozen=True)
class WeightedLoss:
    """A stage's loss that is a weighted sum of the rows' cross-entropies.

    `row_weights` takes those, [..., rows], and returns their weights, which take no gradient.
    A pack of heads then needs no autograd.
    """

    row_weights: Callable[[Tensor, Step], Tensor]

    def __call__(self, step: Step) -> Tensor:
        losses = step.losses()
        return (self.row_weights(losses.detach(), step) * losses).sum(-1)


def equal_weights(losses: Tensor, step: Step) -> Tensor:
    return losses.new_full(losses.shape[-1:], 1 / losses.shape[-1])


mean_loss = WeightedLoss(equal_weights)


def cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    """The loss of each row, for logits [..., rows, classes]."""
    if logits.shape[-1] == 2:  # The logistic loss of the margin takes a third of the time.
        first, second = logits.mT.unbind(-2)
        return -nn.functional.logsigmoid((second - first) * (2 * label - 1).to(logits.dtype))
    by_class = logits.mT.log_softmax(-2)
    return -by_class.gather(-2, label.expand(*logits.shape[:-2], 1, -1)).squeeze(-2)


def cell_sizes(cell: Tensor, cells: int) -> Tensor:
    """The rows in each cell, but for cell -1. On a GPU, `bincount` would wait for its input."""
    return cell.new_zeros(cells + 1).scatter_add_(0, cell + 1, torch.ones_like(cell))[1:]


def cell_means(values: Tensor, cell: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """The mean of [..., rows] in each cell, 0 in an empty one, and the cells' sizes.

    Rows in cell -1 are left out.
    """
    # No matrix product: its rounding would depend on the size of the pack.
    place, sizes = cell + 1, cell_sizes(cell, cells).to(values.dtype)
    sums = values.new_zeros(*values.shape[:-1], cells + 1)
    sums = sums.scatter_add(-1, place.expand_as(values), values)[..., 1:]
    return sums / sizes.clamp_min(1), sizes
