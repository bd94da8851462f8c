"""Boosted trees as plain arrays, so that they are saved like any weights and need no LightGBM."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ray_ood.data.manifest import Description
from ray_ood.data.preprocessing import Category, Date, Number

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Columns:
    """Recovers a table's columns from its feature vectors. A column is a weighted sum of features.

    A number's ramps add up to a value that rises with the number, which is all that a tree can
    tell. A category becomes its code, counted from 1, or 0 if training had no place for it.
    """

    # For each feature, its weight; for each column, its first feature.
    weights: np.ndarray
    starts: np.ndarray
    # For each column, the feature that marks its gaps, or -1; and its codes, or 0 for a number.
    gaps: np.ndarray
    codes: np.ndarray
    # Added to each column. It rounds a date's sine of 1e-16 to that of 0, so no split parts them.
    shifts: np.ndarray

    @classmethod
    def of(cls, data: Description, view: str | None) -> "Columns":
        """Of data that was no table, such as a backbone's features, each feature is a column."""
        (width,) = data.inputs.shape(view)
        weights, columns, at = np.ones(width), [], 0
        for feature in data.preprocessing.features if data.preprocessing else ():
            number = feature.days if isinstance(feature, Date) else feature
            end = at + feature.width
            if isinstance(number, Number) and number.width:
                columns.append((at, at + number.width - 1 if number.gaps else -1, 0, 0))
                at += number.width
            elif isinstance(feature, Category):
                weights[at:end] = np.arange(1, feature.width + 1)
                columns.append((at, -1, feature.width + 1, 0))
                at = end
            columns += [(place, -1, 0, 2 * isinstance(feature, Date)) for place in range(at, end)]
            at = end
        columns += [(place, -1, 0, 0) for place in range(at, width)]
        return cls(weights, *np.array(columns).T)

    def __len__(self) -> int:
        return len(self.starts)

    def read(self, vectors: np.ndarray) -> np.ndarray:
        """float32 [columns, rows], with NaN for a gap."""
        sums = np.add.reduceat(vectors * self.weights, self.starts, axis=1)
        sums = (sums + self.shifts).astype(np.float32)
        sums[(self.gaps >= 0) & (vectors[:, self.gaps] > 0)] = np.nan
        return np.ascontiguousarray(sums.T)


@dataclass(frozen=True)
class Trees:
    """Many trees, laid end to end. Their outputs are scores: one for two classes, else one each."""

    # For each tree: how many leaves it has, and the score that it adds to.
    sizes: np.ndarray
    outputs: np.ndarray
    # For each leaf.
    values: np.ndarray
    # For each split. A number goes left if it is at most the threshold, and a category if its bit
    # in `members` is set. A child is a later split of the same tree, or the complement of a leaf.
    columns: np.ndarray
    thresholds: np.ndarray
    gaps_go_left: np.ndarray
    members: np.ndarray
    children: np.ndarray
    # For each score.
    bias: np.ndarray

    @classmethod
    def constant(cls, bias: np.ndarray, columns: Columns) -> "Trees":
        whole, real = np.zeros(0, np.int32), np.zeros(0, np.float32)
        members = np.packbits(np.zeros((0, max(1, columns.codes.max())), bool), axis=1)
        pairs, flags = whole.reshape(0, 2), np.zeros(0, bool)
        return cls(whole, whole, real, whole, real, flags, members, pairs, bias)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Any]) -> "Trees":
        """From torch's tensors or NumPy's arrays."""
        return cls(**{field.name: np.asarray(tensors[field.name]) for field in fields(cls)})

    def tensors(self) -> dict[str, "Tensor"]:
        import torch  # `predict` does without it.

        return {name: torch.from_numpy(array) for name, array in vars(self).items()}

    @classmethod
    def sum(cls, parts: Sequence["Trees"]) -> "Trees":
        joined = {f.name: np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)}
        return cls(**joined | {"bias": np.sum([part.bias for part in parts], axis=0)})

    def fit(self, columns: Columns, classes: int) -> bool:
        """Whether they could have been grown on these columns and classes."""
        none = Trees.constant(np.zeros(classes if classes > 2 else 1), columns)
        shapes = [(len(trees.bias), trees.members.shape[1]) for trees in (self, none)]
        return shapes[0] == shapes[1] and bool((self.columns < len(columns)).all())

    def scaled(self, factor: float) -> Self:
        return replace(self, values=self.values * factor, bias=self.bias * factor)

    def spans(self) -> Iterator[tuple[int, range, slice]]:
        """Each tree's output, splits and leaves."""
        ends = np.cumsum(self.sizes).tolist()
        for tree, (size, end) in enumerate(zip(self.sizes.tolist(), ends, strict=True)):
            splits = range(end - size - tree, end - tree - 1)
            yield int(self.outputs[tree]), splits, slice(end - size, end)

    def scores(self, table: np.ndarray, columns: Columns) -> np.ndarray:
        """float64 [outputs, rows], for the `table` that `columns` has read."""
        scores = np.repeat(self.bias[:, None], table.shape[1], axis=1)
        codes = {int(c): table[c].astype(np.intp) for c in np.flatnonzero(columns.codes)}
        members = np.unpackbits(self.members, axis=1).view(bool)
        sources, children = self.columns.tolist(), self.children.tolist()
        for output, splits, leaves in self.spans():
            # From the last split up, the leaf that each row would reach from there. Arithmetic on
            # whole columns is several times faster than following each row down its own path.
            reached: dict[int, np.ndarray] = {}
            for split in reversed(splits):
                left, right = (reached.pop(c) if c >= 0 else np.int16(~c) for c in children[split])
                if (column := sources[split]) in codes:
                    goes_left = members[split].take(codes[column])
                elif self.gaps_go_left[split]:
                    goes_left = ~(table[column] > self.thresholds[split])
                else:
                    goes_left = table[column] <= self.thresholds[split]
                reached[split - splits.start] = right + goes_left * (left - right)
            scores[output] += self.values[leaves].take(reached.get(0, 0))
        return scores

    def logits(self, vectors: np.ndarray, columns: Columns) -> np.ndarray:
        return as_logits(self.scores(columns.read(vectors), columns))


def as_logits(scores: np.ndarray) -> np.ndarray:
    """float32 [rows, classes]. Of two classes, the first has the logit 0."""
    by_class = np.concatenate([np.zeros_like(scores), scores]) if len(scores) == 1 else scores
    return by_class.astype(np.float32).T
