"""A dataset's rows as the columns that trees read, which a process decodes and bins only once."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ray_ood.data.dataset import Dataset
from ray_ood.models.forest import Columns
from ray_ood.training.boosting.growing import Grower

_BLOCK_NUMBERS = 1 << 21


def blocks(dataset: Dataset, split: str) -> Iterator[np.ndarray]:
    """A split's feature vectors, in order."""
    rows, size = dataset.rows(split), max(1, _BLOCK_NUMBERS // dataset.shape[0])
    for start in range(0, rows, size):
        yield dataset.inputs(split, np.arange(start, min(start + size, rows)))


def fits_in_cache(dataset: Dataset) -> bool:
    """Trees hold all the training rows' columns at once, whereas a network can stream them."""
    columns = Columns.of(dataset.manifest, dataset.view)
    return 4 * len(columns) * dataset.rows("train") <= dataset.cache_bytes


@dataclass
class Table:
    dataset: Dataset
    columns: Columns = field(init=False)

    def __post_init__(self) -> None:
        self.columns = Columns.of(self.dataset.manifest, self.dataset.view)

    @classmethod
    def of(cls, dataset: Dataset) -> "Table":
        """A process keeps the last table from one trial to the next."""
        key = (dataset.folder.uri, dataset.manifest.fingerprint, dataset.view)
        if (table := _last.get(key)) is None:
            _last.clear()
            table = _last[key] = cls(dataset.only("train", "validation"))
        return table

    def read(self, split: str) -> np.ndarray:
        return np.hstack([self.columns.read(block) for block in blocks(self.dataset, split)])

    @cached_property
    def validation(self) -> np.ndarray:
        return self.read("validation")

    @cached_property
    def grower(self) -> Grower:
        return Grower(self.read("train"), self.columns)


_last: dict[tuple[str, str, str], Table] = {}
