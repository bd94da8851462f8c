"""Writes a source's rows as parquet shards: all of them, or nothing."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ray_ood.data.arrays import to_arrow
from ray_ood.data.dataset import NAME_COLUMNS, Dataset, read_manifest
from ray_ood.data.manifest import (
    FORMAT,
    IDENTITY,
    LABEL_COLUMNS,
    MANIFEST,
    SHARD_FORMAT,
    VALUES,
    WEIGHT,
    Description,
    Manifest,
    Shard,
    Split,
)
from ray_ood.errors import UserError
from ray_ood.io.checksums import DamagedFile
from ray_ood.io.events import note
from ray_ood.io.storage import Folder

SHARD_BYTES = 64 << 20
# Row groups are the pieces in which a split that exceeds the cache is sampled.
_ROW_GROUPS = 32
_SHARD = re.compile(r"part-\d{5,}\.parquet")
_STORED_TYPES = {"features": np.float32, "pixels": np.uint8}


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of one split. An attribute or environment of -1 is unknown."""

    split: str
    name: Sequence[str]
    inputs: Mapping[str, Any]
    label: np.ndarray
    attribute: np.ndarray | None = None
    environment: np.ndarray | None = None
    entity: Sequence[str | None] | None = None
    # [rows, identities], true where the row has that one of the description's `identities`.
    identity: np.ndarray | None = None
    weight: np.ndarray | None = None


@dataclass(frozen=True)
class Source:
    description: Description
    rows: Iterable[Rows]
    # See `Manifest.values`.
    values: pa.Table | None = None
    # The splits that must have rows.
    splits: tuple[str, ...] = ("train", "validation", "test")


class _SplitWriter:
    def __init__(self, folder: Folder, split: str, description: Description, limit: int) -> None:
        self.folder, self.split, self.limit = folder, split, limit
        self.kind = description.inputs.kind
        self.pending: list[pa.Table] = []
        self.shards: list[Shard] = []
        self.count = 0
        self.known = dict.fromkeys(LABEL_COLUMNS, 0)
        # One digest for each column, so that none depends on how the rows were chunked.
        self.digests: dict[str, Any] = {}

    def add(self, rows: Rows) -> None:
        size = len(rows.name)
        columns = {
            "row_id": pa.array(np.arange(self.count, self.count + size)),
            "name": pa.array(rows.name, pa.string()),
            "entity": pa.array(rows.entity or [None] * size, pa.string()),
        }
        for name in LABEL_COLUMNS:
            given = getattr(rows, name)
            codes = np.full(size, -1, np.int32) if given is None else given.astype(np.int32)
            columns[name] = pa.array(codes, mask=codes < 0)
            self.known[name] += int((codes >= 0).sum())
            self._digest(name).update(codes.tobytes())
        if rows.identity is not None:
            marks = np.ascontiguousarray(rows.identity, bool)
            columns[IDENTITY] = to_arrow(marks)
            self.known[IDENTITY] = self.known.get(IDENTITY, 0) + size
            self._digest(IDENTITY).update(marks.tobytes())
        if rows.weight is not None:
            weights = np.ascontiguousarray(rows.weight, np.float64)
            columns[WEIGHT] = pa.array(weights)
            self.known[WEIGHT] = self.known.get(WEIGHT, 0) + size
            self._digest(WEIGHT).update(weights.tobytes())
        for name, values in rows.inputs.items():
            columns[name] = self._inputs(name, values)
        self.pending.append(pa.table(columns))
        self.count += size
        if sum(table.nbytes for table in self.pending) >= self.limit:
            self._flush()

    def _digest(self, column: str) -> Any:
        return self.digests.setdefault(column, hashlib.sha256())

    def _inputs(self, column: str, values: Any) -> pa.Array:
        digest = self._digest(column)
        if self.kind in _STORED_TYPES:
            array = np.ascontiguousarray(values, _STORED_TYPES[self.kind])
            digest.update(array.tobytes())
            return to_arrow(array)
        for value in values:
            content = value.encode() if isinstance(value, str) else value
            digest.update(len(content).to_bytes(8, "little") + content)
        return pa.array(values, pa.large_string() if self.kind == "text" else pa.large_binary())

    def _flush(self) -> None:
        if not self.pending:
            return
        table = pa.concat_tables(self.pending)
        self.pending = []
        step = max(1, -(-table.num_rows // max(1, table.nbytes // self.limit)))
        for start in range(0, table.num_rows, step):
            part = table.slice(start, step)
            file = f"{self.split}/part-{len(self.shards):05d}.parquet"
            together = max(1, table.num_rows * self.limit // (_ROW_GROUPS * table.nbytes))
            checksum = self.folder.write_table(
                file, SHARD_FORMAT, part, use_dictionary=False, row_group_size=together
            )
            self.shards.append(Shard(file=file, rows=part.num_rows, checksum=checksum))

    def hash(self, labels: bool) -> str:
        names = sorted(name for name in self.digests if (name in self.known) == labels)
        return hashlib.sha256(b"".join(self.digests[name].digest() for name in names)).hexdigest()

    def close(self) -> Split:
        self._flush()
        return Split(shards=self.shards, inputs_sha256=self.hash(labels=False), known=self.known)


def check_target(out: Folder) -> None:
    if out.names() and not out.has(MANIFEST):
        raise UserError(f"{out} already holds other files. Choose a new or empty folder.")


def taken(out: Folder) -> UserError:
    return UserError(f"{out} already holds a different dataset. Delete it, or choose another.")


def write_dataset(source: Source, out: Folder, shard_bytes: int = SHARD_BYTES) -> Dataset:
    """Write `source` to `out`, which may hold the same dataset already but nothing else.

    That dataset is then repaired if it is damaged, and takes the rows' current names and entities.
    """
    check_target(out)
    with out.staging() as staged:
        writers: dict[str, _SplitWriter] = {}
        for rows in source.rows:
            if len(rows.name) == 0:
                continue
            if rows.split not in writers:
                writers[rows.split] = _SplitWriter(
                    staged, rows.split, source.description, shard_bytes
                )
            writers[rows.split].add(rows)
        manifest = _manifest(source.description, writers, source.splits)
        if source.values is not None:
            checksum = staged.write_table(VALUES, SHARD_FORMAT, source.values)
            values = Shard(file=VALUES, rows=source.values.num_rows, checksum=checksum)
            manifest = manifest.model_copy(update={"values": values})
        staged.write_json(MANIFEST, FORMAT, manifest.model_dump(mode="json"))
        if not out.has(MANIFEST):
            out.publish(staged, last=MANIFEST)
        elif not _renew(out, Dataset.open(staged)):
            return Dataset.open(out)  # Its user may have shared it since, so its modes stay too.
    out.restrict(MANIFEST, *manifest.splits, *(shard.file for shard in manifest.shards))
    return Dataset.open(out)


def _renew(out: Folder, new: Dataset) -> bool:
    """Bring a dataset of the same rows in line with `new`. Return whether anything was written."""
    files = {shard.file for shard in new.manifest.shards}
    try:
        old = read_manifest(out)
    except DamagedFile as error:
        # Only the shards can now show that the file was ours, and described these rows.
        if not all(out.has(file) and out.read(file) == new.folder.read(file) for file in files):
            raise UserError(f"{error.fault} Choose a new or empty folder.") from error
        out.write(MANIFEST, new.folder.read(MANIFEST))
        note(f"{error.fault} It was written again.")
        return True
    if old.fingerprint != new.manifest.fingerprint:
        raise taken(out)
    if (change := _change(Dataset(out, old, new.view), new)) is None:
        note(f"Nothing changed: {out} already holds exactly this dataset.")
        return False
    # The manifest goes first. If this is cut short, it shows which shards are still the old ones.
    for name in (MANIFEST, *files):
        out.write(name, new.folder.read(name))
    for split in new.manifest.splits:
        ours = (f"{split}/{name}" for name in (out / split).names() if _SHARD.fullmatch(name))
        for file in set(ours) - files:
            out.delete(file)
    note(change)
    return True


def _change(old: Dataset, new: Dataset) -> str | None:
    """A sentence that says why a dataset with the same fingerprint was written again."""
    try:
        old.verify()
    except DamagedFile as error:
        return f"{error.fault} It was written again."
    names = list(NAME_COLUMNS)
    if any(not old.columns(s, names).equals(new.columns(s, names)) for s in new.manifest.splits):
        return f"{old.folder} held these rows under other names or entities, which were replaced."
    if old.manifest.model_dump(exclude={"splits"}) != new.manifest.model_dump(exclude={"splits"}):
        return f"{old.folder} held these rows already. Its description was updated."
    if not all(shard.checksum for shard in old.manifest.shards):
        return f"{old.folder} held these rows already, and now has checksums too."
    return None


def _manifest(
    description: Description, writers: dict[str, _SplitWriter], usual: Sequence[str]
) -> Manifest:
    if missing := [split for split in usual if split not in writers]:
        raise UserError(
            f"The {' and '.join(missing)} split of {description.name} has no rows. "
            "A dataset needs train, validation and test rows."
        )
    order = [*usual, *(split for split in writers if split not in usual)]
    splits = {split: writers[split].close() for split in order}
    digest = hashlib.sha256(description.essence().encode())
    for split in order:
        digest.update(f"{split}{splits[split].inputs_sha256}{writers[split].hash(True)}".encode())
    return Manifest(**dict(description), splits=splits, fingerprint=digest.hexdigest())
