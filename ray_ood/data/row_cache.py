"""Fills a dataset's chunks in the cache. A row that any dataset had is found by its content."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ray_ood.data.dataset import Dataset
from ray_ood.data.embedding_cache import Chunks, pack_views
from ray_ood.data.feed import Block
from ray_ood.errors import StorageError

_CHUNK_ROWS = {"images": 64, "pixels": 256, "text": 1024}
# Chunks are put together so many at a time. Shuffled rows would else read every file for each.
_ASSEMBLED_CHUNKS = 128
_KEY_BYTES = 16
_SUFFIX = ".rows"
# A row's file of features, and its place in that file.
Place = tuple[str, int]


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a split, whose features share a file."""

    split: str
    start: int
    stop: int
    file: str

    @property
    def rows(self) -> np.ndarray:
        return np.arange(self.start, self.stop)


def chunks_of(dataset: Dataset) -> list[Chunk]:
    """Chunks are named by their inputs alone, so data with new labels finds them again."""
    size = _CHUNK_ROWS[dataset.manifest.inputs.kind]
    return [
        Chunk(name, start, stop, f"{split.inputs_sha256[:16]}-{start}-{stop}.safetensors")
        for name, split in dataset.manifest.splits.items()
        for start in range(0, split.rows, size)
        for stop in [min(start + size, split.rows)]
    ]


def _digest(parts: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.digest()[:_KEY_BYTES]


def _row_keys(dataset: Dataset, chunk: Chunk) -> list[bytes]:
    """The hash of each row's image file, pixels or texts."""
    stored = dataset.stored(chunk.split, chunk.rows)
    if dataset.manifest.inputs.kind == "text":
        return [_digest(text.encode() for text in row) for row in stored]
    return [_digest([row if isinstance(row, bytes) else row.tobytes()]) for row in stored]


class _RowIndex:
    """Beside each file of features lies `FILE.rows`: a checksum, and then its rows' keys."""

    def __init__(self, chunks: Chunks) -> None:
        self.chunks = chunks

    def __contains__(self, file: str) -> bool:
        return file + _SUFFIX in self.chunks

    def add(self, file: str, keys: Sequence[bytes]) -> None:
        joined = b"".join(keys)
        self.chunks.write(file + _SUFFIX, _digest([file.encode(), joined]) + joined)

    def _keys(self, file: str) -> list[bytes]:
        """None of them, if their list is damaged or another user's."""
        with contextlib.suppress(FileNotFoundError, PermissionError):
            content = self.chunks.folder.read(file + _SUFFIX)
            if content[:_KEY_BYTES] == _digest([file.encode(), content[_KEY_BYTES:]]):
                starts = range(_KEY_BYTES, len(content), _KEY_BYTES)
                return [content[start : start + _KEY_BYTES] for start in starts]
        return []

    def find(self, wanted: Collection[bytes]) -> dict[bytes, Place]:
        """Where those of the rows are that an intact file holds."""
        found: dict[bytes, Place] = {}
        for file in sorted(filter(self.__contains__, self.chunks)):
            keys = enumerate(self._keys(file))
            new = {key: (file, row) for row, key in keys if key in wanted and key not in found}
            if new and self.chunks.read(file):
                found |= new
        return found

    def gather(self, keys: Sequence[bytes], found: Mapping[bytes, Place]) -> dict[str, np.ndarray]:
        """The views of these rows, in their order. Each file is read once."""
        by_file: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        for slot, (file, row) in enumerate(found[key] for key in keys):
            by_file[file].append((slot, row))
        gathered: dict[str, np.ndarray] = {}
        for file, pairs in by_file.items():
            slots, rows = np.transpose(pairs)
            for name, view in self.chunks.require(file).items():
                if name not in gathered:
                    gathered[name] = np.empty((len(keys), *view.shape[1:]), view.dtype)
                gathered[name][slots] = view[rows]
        return gathered


def index_rows(dataset: Dataset, cached: Chunks) -> None:
    """List the rows of the dataset's chunks that an earlier release, or a killed command, wrote."""
    index = _RowIndex(cached)
    # A cache that cannot be written still serves.
    with contextlib.suppress(StorageError):
        for chunk in chunks_of(dataset):
            if chunk.file not in index:
                index.add(chunk.file, _row_keys(dataset, chunk))


class Filling:
    """Chunks that the cache lacks. Only `blocks`, the rows that it has never seen, are computed."""

    def __init__(self, dataset: Dataset, cached: Chunks, missing: Sequence[Chunk]) -> None:
        self.cached, self._index = cached, _RowIndex(cached)
        self._keys = {chunk: _row_keys(dataset, chunk) for chunk in missing}
        self._found = self._index.find({key for keys in self._keys.values() for key in keys})
        self.blocks: list[Block] = []
        # For each block, the file that it goes to and its rows' keys.
        self._files: list[tuple[str, list[bytes]]] = []
        for chunk, keys in self._keys.items():
            if places := [place for place, key in enumerate(keys) if key not in self._found]:
                new = [keys[place] for place in places]
                file = chunk.file if new == keys else f"{_digest(new).hex()}.safetensors"
                self.blocks.append((chunk.split, chunk.rows[places], None))
                self._files.append((file, new))

    @property
    def rows_left(self) -> int:
        return sum(len(rows) for _, rows, _ in self.blocks)

    def store(self, block: int, content: bytes) -> None:
        file, keys = self._files[block]
        self._write(file, keys, content)
        self._found |= {key: (file, row) for row, key in enumerate(keys)}

    def assemble(self) -> None:
        """Once every block is stored, write the chunks whose rows lie in other files."""
        whole = {file for file, _ in self._files}
        chunks = [chunk for chunk in self._keys if chunk.file not in whole]
        for first in range(0, len(chunks), _ASSEMBLED_CHUNKS):
            some, start = chunks[first : first + _ASSEMBLED_CHUNKS], 0
            views = self._index.gather([k for c in some for k in self._keys[c]], self._found)
            for chunk in some:
                stop = start + len(chunk.rows)
                own = {name: view[start:stop] for name, view in views.items()}
                self._write(chunk.file, self._keys[chunk], pack_views(own))
                start = stop

    def _write(self, file: str, keys: Sequence[bytes], content: bytes) -> None:
        self.cached.write(file, content)
        self._index.add(file, keys)
