"""Reads a prepared dataset: labels for a whole split, inputs by row id."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import ValidationError

from ray_ood.data.arrays import entity_codes, from_arrow
from ray_ood.data.labels import FoundGroups, Labels
from ray_ood.data.manifest import (
    FORMAT,
    IDENTITY,
    LABEL_COLUMNS,
    MANIFEST,
    SHARD_FORMAT,
    WEIGHT,
    Manifest,
    Shard,
)
from ray_ood.data.pins import Pin
from ray_ood.data.windows import Piece, Pieces, Windows
from ray_ood.errors import UserError
from ray_ood.io.checksums import CheckedParquet, DamagedFile
from ray_ood.io.events import note
from ray_ood.io.storage import Folder

# A head trains on feature vectors faster than parquet decodes them, so it sees each window often.
_FEATURE_PASSES = 4

# Footers and labels are read once in a process, not for every trial.
_pieces: dict[tuple[str, int, tuple[Shard, ...]], Pieces] = {}
NAME_COLUMNS = ("name", "entity")
_FIX = "Run the same `ray-ood prepare` or `embed` again, which repairs it, or copy the data again."


@lru_cache(maxsize=8)
def _label_table(
    folder: Folder, fingerprint: str, shards: tuple[Shard, ...], columns: tuple[str, ...]
) -> pa.Table:
    return pa.concat_tables(_read(folder, shard, None, list(columns)) for shard in shards)


def _read(folder: Folder, shard: Shard, group: int | None, columns: list[str]) -> pa.Table:
    if group is None:
        return _with_shard(folder, shard, lambda f: f.parquet().read(columns, use_threads=False))
    return _with_shard(folder, shard, lambda f: f.parquet().read_row_group(group, columns, False))


def _with_shard(folder: Folder, shard: Shard, take: Callable[[CheckedParquet], Any]) -> Any:
    def checked(file: CheckedParquet) -> Any:
        if shard.checksum not in (None, file.checksum) or shard.rows != file.metadata.num_rows:
            raise ValueError(f"it is not the file that {MANIFEST} describes")
        return take(file)

    try:
        return folder.read_checked(shard.file, checked, SHARD_FORMAT, _FIX)
    except FileNotFoundError as error:
        raise _missing(folder, shard) from error


def _missing(folder: Folder, shard: Shard) -> DamagedFile:
    return DamagedFile(f"{folder / shard.file} is missing.", _FIX)


def read_manifest(folder: Folder) -> Manifest:
    try:
        return Manifest.model_validate(folder.read_json(MANIFEST, FORMAT, _FIX))
    except ValidationError as error:
        raise folder.damaged(MANIFEST, "it does not describe a dataset", _FIX) from error


def open_cached(folder: Folder) -> "Dataset | None":
    """A dataset in the cache, with every shard checked. None if it has to be written (again)."""
    if not folder.has(MANIFEST):
        return None
    try:
        dataset = Dataset.open(folder)
        dataset.verify()
    except DamagedFile as error:
        note(f"{error.fault} It is made again.")
        folder.delete()
        return None
    return dataset


@dataclass(frozen=True)
class Dataset:
    """A prepared dataset, seen through one view. A row's id is its place in its split."""

    folder: Folder
    manifest: Manifest
    view: str
    cache_bytes: int = 2 << 30
    # The groups that a run has inferred, and which of them judge the validation rows.
    found: tuple[FoundGroups, ...] = ()
    judge: FoundGroups | None = None
    # The backbones that a run has pinned, by name.
    pins: Mapping[str, Pin] = field(default_factory=dict)
    # Features in the cache are stored without names and entities. This dataset has them.
    names_from: "Dataset | None" = None

    @classmethod
    def open(cls, folder: Folder) -> "Dataset":
        if not folder.has(MANIFEST):
            raise UserError(
                f"{folder} is not a prepared dataset: it has no {MANIFEST}. "
                "Make one with `ray-ood prepare`."
            )
        manifest = read_manifest(folder)
        # One listing is quicker on a store; on a disk it would not follow links.
        has = folder.has if folder.is_local else set(folder.files()).__contains__
        if lost := [shard for shard in manifest.shards if not has(shard.file)]:
            raise _missing(folder, lost[0])
        return cls(folder, manifest, manifest.inputs.default_view)

    def verify(self) -> None:
        """Check every shard, whole. Reading checks only the part of a shard that it needs."""
        for shard in self.manifest.shards:
            _with_shard(self.folder, shard, CheckedParquet.verify)

    def viewed(self, view: str | None) -> "Dataset":
        self.manifest.inputs.check(view)
        return replace(self, view=view or self.manifest.inputs.default_view)

    def with_cache(self, gigabytes: float) -> "Dataset":
        return replace(self, cache_bytes=int(gigabytes * 2**30))

    def only(self, *splits: str) -> "Dataset":
        """The same data, with no way to the other splits."""
        kept = {split: self.manifest.splits[split] for split in splits}
        manifest = self.manifest.model_copy(update={"splits": kept, "values": None})
        return replace(self, manifest=manifest)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.manifest.inputs.shape(self.view)

    def rows(self, split: str) -> int:
        return self.manifest.splits[split].rows

    def columns(self, split: str, names: list[str]) -> pa.Table:
        if self.names_from and (named := [name for name in names if name in NAME_COLUMNS]):
            own, theirs = replace(self, names_from=None), self.names_from.columns(split, named)
            ours = own.columns(split, [name for name in names if name not in named])
            return pa.table({name: (theirs if name in named else ours)[name] for name in names})
        shards = self.manifest.splits[split].shards
        return pa.concat_tables(_read(self.folder, shard, None, names) for shard in shards)

    def values(self) -> pa.Table:
        """A table's input columns before they were coded, for all splits in turn."""
        assert self.manifest.values is not None
        return _with_shard(self.folder, self.manifest.values, lambda file: file.parquet().read())

    def labels(self, split: str) -> Labels:
        shards = tuple(self.manifest.splits[split].shards)
        known = self.manifest.splits[split].known
        columns = (*LABEL_COLUMNS, WEIGHT) if known.get(WEIGHT) else LABEL_COLUMNS
        table = _label_table(self.folder, self.manifest.fingerprint, shards, columns)
        codes = {n: table[n].fill_null(-1).to_numpy().astype(np.int64) for n in LABEL_COLUMNS}
        identities, identity = self.manifest.identities, None
        if known.get(IDENTITY):
            identity = from_arrow(self.columns(split, [IDENTITY])[IDENTITY], (len(identities),))
        labels = Labels(
            label=codes["label"],
            attribute=codes["attribute"] if known["attribute"] else None,
            environment=codes["environment"] if known["environment"] else None,
            classes=self.manifest.classes,
            attributes=self.manifest.attributes,
            environments=self.manifest.environments,
            identity=identity,
            identities=identities,
            weight=table[WEIGHT].to_numpy() if WEIGHT in columns else None,
        )
        if self.judge and split == "validation":
            return replace(labels, inferred=self.judge.judged(labels))
        return labels

    def regrouped(self, split: str, kind: str) -> Labels:
        """The classes with an inferred attribute, and no other label.

        Before a run has inferred it, rows take turns at two values, which serves for a dry run.
        """
        labels = self.labels(split).keeping(())
        if found := next((groups for groups in self.found if groups.kind == kind), None):
            return replace(labels, attribute=found.attribute(split), attributes=found.names)
        turns = np.argsort(np.argsort(labels.label, kind="stable")) % 2
        return replace(labels, attribute=turns, attributes=("even", "odd"))

    def entities(self, split: str) -> np.ndarray:
        return entity_codes(self.columns(split, ["entity"])["entity"].combine_chunks())

    def inputs(self, split: str, rows: np.ndarray, draws: np.ndarray | None = None) -> np.ndarray:
        """The inputs of `rows`, in that order. `draws` augment images, three for each row."""
        stored = self.stored(split, rows)
        if self.manifest.inputs.kind != "images":
            return stored
        from ray_ood.data.images import decode

        resize = self.resize(augmented=draws is not None)
        pixels = np.empty((len(rows), *self.shape), np.uint8)
        for slot, content in enumerate(stored):
            pixels[slot] = decode(
                content, resize, self.shape[1:], None if draws is None else draws[slot]
            )
        return pixels

    def stored(self, split: str, rows: np.ndarray) -> np.ndarray:
        """As `inputs`, but an image is the content of its file."""
        return self._pieces(split).gather(rows, self._load)

    def resize(self, augmented: bool) -> tuple[int, int]:
        """The height and width that an image is given before it is cropped."""
        steps = self.manifest.preprocessing
        if augmented and steps and steps.pixels and steps.pixels.augment_resize:
            return steps.pixels.augment_resize
        return self.manifest.inputs.resize or (self.shape[1], self.shape[2])

    def windows(self, split: str) -> Windows | None:
        """How to sample from a split whose inputs do not fit in the cache."""
        pieces, kind = self._pieces(split), self.manifest.inputs.kind
        return None if pieces.fit else Windows(pieces, _FEATURE_PASSES if kind == "features" else 1)

    def resident_rows(self, split: str) -> np.ndarray:
        """All row ids of a split, or if it exceeds the cache, a random part that does not."""
        if (windows := self.windows(split)) is None:
            return np.arange(self.rows(split))
        return windows.pieces.rows(windows.find((0,), 0)[0])

    def _pieces(self, split: str) -> Pieces:
        source = f"{self.manifest.fingerprint} {self.folder.uri} {split} {self.view}"
        stored = tuple(self.manifest.splits[split].shards)
        if (key := (source, self.cache_bytes, stored)) not in _pieces:
            shards = {shard.file: self._row_groups(shard) for shard in stored}
            pieces = Pieces(source, list(itertools.chain(*shards.values())), self.cache_bytes)
            if pieces.fit:
                whole = [
                    Piece(file, None, sum(p.rows for p in parts), sum(p.nbytes for p in parts))
                    for file, parts in shards.items()
                ]
                pieces = Pieces(source, whole, self.cache_bytes)
            _pieces[key] = pieces
        return _pieces[key]

    def _row_groups(self, shard: Shard) -> list[Piece]:
        footer = _with_shard(self.folder, shard, lambda file: file.metadata)
        # Other views share the file, so an array's size is taken from its shape.
        number = {"features": 4, "pixels": 1}.get(self.manifest.inputs.kind, 0)
        each = number * math.prod(self.shape)
        groups = map(footer.row_group, range(footer.num_row_groups))
        return [
            Piece(shard.file, place, group.num_rows, group.num_rows * each or group.total_byte_size)
            for place, group in enumerate(groups)
        ]

    def _load(self, piece: Piece) -> np.ndarray:
        inputs = self.manifest.inputs
        shard = next(shard for shard in self.manifest.shards if shard.file == piece.file)
        table = _read(self.folder, shard, piece.group, inputs.columns(self.view))
        if inputs.kind in ("features", "pixels"):
            parts = [from_arrow(table[name], inputs.views[name]) for name in table.column_names]
            return np.hstack(parts) if parts[1:] else parts[0]
        columns = [column.to_numpy() for column in table.columns]
        return np.stack(columns, axis=1) if inputs.kind == "text" else columns[0]
