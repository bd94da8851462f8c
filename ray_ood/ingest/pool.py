"""All the rows of a prepared dataset, from which datasets with other splits are written."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_ood.data.arrays import entity_codes
from ray_ood.data.dataset import NAME_COLUMNS, Dataset
from ray_ood.data.labels import Labels
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.errors import UserError
from ray_ood.ingest.values import COPY, ROW, refit
from ray_ood.io.storage import Folder

# The rows of each split, by their places in a pool.
Splits = Mapping[str, np.ndarray]
_BLOCK_BYTES, _IMAGE_BYTES, _TEXT_BYTES = 256 << 20, 128 << 10, 4 << 10


class Pool:
    """A row's place counts through the dataset's splits, one after another.

    `prepare` draws its splits within each class, so those places depend on every row's label.
    `order` does not: it is the order of a table's file, or else that of the inputs' hashes.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, manifest = dataset, dataset.manifest
        self.starts = np.cumsum([0, *map(dataset.rows, manifest.splits)])
        self.labels = _joined([dataset.labels(split) for split in manifest.splits])
        self.names = pa.concat_tables(
            dataset.columns(split, list(NAME_COLUMNS)) for split in manifest.splits
        ).combine_chunks()
        self.entity = entity_codes(self.names["entity"].combine_chunks())
        self.values = _table_values(dataset)
        if self.values is None:
            position, self.copies = self._hashes()
        else:
            position, self.copies = (self.values[name].to_numpy() for name in (ROW, COPY))
        keys = {"position": position, "entity": self.names["entity"]}
        keys |= {k: v for k, v in vars(self.labels).items() if getattr(v, "ndim", 0) == 1}
        ascending = [(key, "ascending") for key in keys]
        self.order: np.ndarray = pc.sort_indices(pa.table(keys), ascending).to_numpy().astype(int)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def rows_of(self, *splits: str) -> np.ndarray:
        """The rows of some of the dataset's own splits, in `order`."""
        homes = self.starts.searchsorted(self.order, "right") - 1
        return self.order[np.isin(list(self.dataset.manifest.splits), splits)[homes]]

    def labels_as(self, split: str, rows: np.ndarray) -> Labels:
        """No row trains with an attribute unless the dataset's own training rows have some."""
        labels = self.labels.take(rows)
        if split == "train" and not self.dataset.manifest.splits["train"].known["attribute"]:
            return replace(labels, attribute=None)
        return labels

    def _hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """A hash of each row's input, and a code that is equal among copies."""
        kind, exact = self.dataset.manifest.inputs.kind, []
        alike: list[int] = []
        for block in _blocks(np.arange(len(self)), self.dataset.manifest.inputs):
            for row in self._stored(self.dataset, block):
                if kind == "text":
                    exact.append(_hash("\0".join(row).encode()))
                    plain = "\0".join(" ".join(text.lower().split()) for text in row)
                    alike.append(_hash(plain.encode()) if plain.strip("\0") else len(alike))
                else:
                    exact.append(_hash(row if kind == "images" else row.tobytes()))
        return np.array(exact), np.array(alike or exact)

    def _stored(self, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
        homes, splits = self.starts.searchsorted(rows, "right") - 1, list(dataset.manifest.splits)
        parts = [
            dataset.stored(splits[home], rows[homes == home] - self.starts[home])
            for home in np.unique(homes)
        ]
        return np.concatenate(parts)[np.argsort(np.argsort(homes, kind="stable"))]

    def _inputs(self, dataset: Dataset, rows: np.ndarray) -> dict[str, Any]:
        inputs = dataset.manifest.inputs
        if inputs.kind == "text":
            texts = self._stored(dataset, rows).T.tolist()
            return dict(zip(inputs.columns(dataset.view), texts, strict=True))
        return {view: self._stored(dataset.viewed(view), rows) for view in inputs.views}

    def write(self, splits: Splits, out: Folder, dataset: Dataset | None = None) -> Dataset:
        """Write these rows in place of `out`, with a table's codes fitted to their `train`.

        The inputs are those of `dataset`, which is the pool's own or its embedding.
        """
        dataset = dataset or self.dataset
        description = Description.model_validate(dict(dataset.manifest))
        fitted = None
        if self.values is not None and (steps := description.preprocessing):
            fitted = refit(self.values, splits["train"], self.entity, steps)
            changed = {
                "inputs": Inputs(kind="features", views={"features": (fitted.width,)}),
                "preprocessing": steps.model_copy(update={"features": fitted.features}),
            }
            description = description.model_copy(update=changed)

        def inputs(rows: np.ndarray) -> dict[str, Any]:
            return {"features": fitted.encode(rows)} if fitted else self._inputs(dataset, rows)

        rows = (
            self._rows(split, block, inputs(block))
            for split, members in splits.items()
            for block in _blocks(members, description.inputs)
        )
        out.delete()
        written = write_dataset(Source(description, rows, splits=tuple(splits)), out)
        return replace(written, pins=dataset.pins)

    def _rows(self, split: str, rows: np.ndarray, inputs: Mapping[str, Any]) -> Rows:
        labels, names = self.labels_as(split, rows), self.names.take(rows)
        return Rows(
            split,
            names["name"].to_pylist(),
            inputs,
            labels.label,
            labels.attribute,
            labels.environment,
            names["entity"].to_pylist(),
            labels.identity,
            labels.weight,
        )


def _table_values(dataset: Dataset) -> pa.Table | None:
    steps = dataset.manifest.preprocessing
    if not steps or not steps.features:
        return None
    if dataset.manifest.values is None:
        raise UserError(
            f"Each fold fits the codes of a table's columns to its own training rows, and "
            f"{dataset.folder} does not keep the columns' values, because an earlier release "
            "prepared it. Prepare the table again, into a new --out."
        )
    return dataset.values()


def _joined(splits: list[Labels]) -> Labels:
    """A split that lacks a label which others have gets its value for unknown."""
    joined: dict[str, Any] = {}
    unknown = {"label": -1, "attribute": -1, "environment": -1, "identity": False, "weight": 1.0}
    for name, gap in unknown.items():
        arrays = [getattr(labels, name) for labels in splits]
        if known := [array for array in arrays if array is not None]:
            joined[name] = np.concatenate(
                [
                    np.full((len(labels), *known[0].shape[1:]), gap) if array is None else array
                    for labels, array in zip(splits, arrays, strict=True)
                ]
            )
    return replace(splits[0], **joined)


def _blocks(rows: np.ndarray, inputs: Inputs) -> Iterator[np.ndarray]:
    """Large ones, since each may take a pass over a dataset that does not fit in memory."""
    numbers = sum(int(np.prod(shape)) for shape in inputs.views.values())
    each = {"images": _IMAGE_BYTES, "text": _TEXT_BYTES}.get(inputs.kind, 4 * numbers)
    size = max(1, _BLOCK_BYTES // each)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())
