"""The labels of a split, given or inferred, as sampling, methods and metrics share them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from ray_ood.io.storage import Folder

SamplerName = Literal["uniform", "class_balanced", "group_balanced", "environment_balanced"]

FORMAT = 1
SUMMARY, ROWS = "groups.json", "groups.parquet"
# The accuracy of a smaller group is chance, and would decide every choice.
FEWEST_JUDGED = 10


@dataclass(frozen=True)
class Labels:
    """Codes by row id, with the names that they stand for. -1 is an unknown value."""

    label: np.ndarray
    attribute: np.ndarray | None
    environment: np.ndarray | None
    classes: Sequence[str]
    attributes: Sequence[str] = ()
    environments: Sequence[str] = ()
    # [rows, identities]: which of `identities` each row has. It may have several, or none.
    identity: np.ndarray | None = None
    identities: Sequence[str] = ()
    # On validation, the inferred group in which each row is judged.
    inferred: np.ndarray | None = None
    # How much each row counts, in training and in metrics. All are above 0.
    weight: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.label)

    @property
    def group(self) -> np.ndarray:
        """One code for each (label, attribute); -1 where the attribute is unknown."""
        return self.groups_of(slice(None))

    def groups_of(self, rows: np.ndarray | slice) -> np.ndarray:
        label = self.label[rows]
        if self.attribute is None:
            return np.full(len(label), -1)
        attribute = self.attribute[rows]
        return np.where(attribute < 0, -1, label * len(self.attributes) + attribute)

    def weights(self) -> np.ndarray:
        """Each row's weight, on a scale where the mean row counts 1."""
        return np.ones(len(self)) if self.weight is None else self.weight / self.weight.mean()

    def take(self, rows: np.ndarray) -> "Labels":
        arrays = {name: v[rows] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays)

    def group_counts(self, weighted: bool = False) -> np.ndarray:
        """Rows in each group, as classes by attributes."""
        shape = (len(self.classes), len(self.attributes))
        counts = np.bincount(self.group + 1, self._counted(weighted), 1 + shape[0] * shape[1])
        return counts[1:].reshape(shape)

    def identity_groups(self) -> np.ndarray:
        """[classes, identities, rows]: the members of each (label, identity), which overlap."""
        assert self.identity is not None
        of_class = self.label == np.arange(len(self.classes))[:, None]
        members: np.ndarray = of_class[:, None] & self.identity.T
        return members

    def class_counts(self, weighted: bool = False) -> np.ndarray:
        return np.bincount(self.label, self._counted(weighted), len(self.classes))

    def _counted(self, weighted: bool) -> np.ndarray | None:
        return self.weights() if weighted and self.weight is not None else None

    def keeping(self, needs: Collection[str]) -> "Labels":
        """These labels without the attribute and environment, unless `needs` names them.

        Where rows have only one of the two, it serves as the other too. Identities are for
        evaluation alone.
        """
        attribute = self.attribute if "attribute" in needs else None
        kept = replace(self, attribute=attribute, identity=None)
        if "attribute" in needs and attribute is None and self.environment is not None:
            kept = replace(kept, attribute=self.environment, attributes=self.environments)
        if "environment" not in needs:
            return replace(kept, environment=None)
        if self.environment is None:
            return replace(kept, environment=self.attribute, environments=self.attributes)
        return kept


@dataclass(frozen=True)
class FoundGroups:
    """Holds no rows, so that it is light to send with every job."""

    kind: str
    folder: Folder
    names: tuple[str, ...]
    # Of the rows. It tells them from others that the same folder has held.
    digest: str
    # Whether the validation rows that no group is large enough for are judged as one more group.
    keeps_rare: bool = False

    def attribute(self, split: str) -> np.ndarray:
        return _attribute(self, split)

    def judged(self, validation: Labels) -> np.ndarray:
        group = judged_groups(validation.label, self.attribute("validation"), len(self.names))
        return np.where(group < 0, group.max() + 1, group) if self.keeps_rare else group


@lru_cache(maxsize=8)
def _attribute(groups: FoundGroups, split: str) -> np.ndarray:
    table = groups.folder.read_table(ROWS, ["split", "attribute"])
    return np.array(table.filter(pc.field("split") == split)["attribute"], np.int64)


def judged_groups(label: np.ndarray, attribute: np.ndarray, attributes: int) -> np.ndarray:
    """A code for each row's group. The small groups of a class are pooled.

    A pool that is still small is left out, as -1, unless it is all that its class has.
    """
    group = label * (attributes + 1) + attribute
    small = np.bincount(group)[group] < FEWEST_JUDGED
    group = np.where(small, label * (attributes + 1) + attributes, group)
    sizes = np.bincount(group)[group]
    return np.where((sizes < FEWEST_JUDGED) & (sizes < np.bincount(label)[label]), -1, group)
