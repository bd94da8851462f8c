"""The cache of embeddings. It holds features, and no names, entities, label values or paths."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from ray_ood.data.dataset import Dataset, open_cached
from ray_ood.data.manifest import FORMAT, MANIFEST, Description, Manifest
from ray_ood.data.writer import Source, write_dataset
from ray_ood.errors import StorageError, UserError
from ray_ood.io import checksums
from ray_ood.io.events import note
from ray_ood.io.storage import Folder, cache_folder

# Earlier releases kept whole embedded datasets under such names, with their rows' names in them.
_NAMED_DATASET = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}")
_HEADER_BYTES = 4096


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except (StorageError, OSError) as error:
        cause = str(error).rstrip(".")
        if "RAY_OOD_CACHE" in cause:
            raise
        raise StorageError(
            f"{cause}. This is the cache: set RAY_OOD_CACHE to a folder that you can write."
        ) from error


def _open_for_writing(folder: Folder) -> None:
    with _writing():
        folder.write(".writable", b"")
        folder.delete(".writable")


def pack_views(views: dict[str, np.ndarray]) -> bytes:
    # The file sorts its tensors by name, and the first view is the default.
    tensors = {f"{place}:{name}": view for place, (name, view) in enumerate(views.items())}
    blank = {checksums.BINARY_KEY: checksums.BLANK}
    return checksums.sign_safetensors(safetensors.numpy.save(tensors, blank))


def _unpack_views(content: bytes) -> dict[str, np.ndarray]:
    stored = safetensors.numpy.load(content)
    return {key.partition(":")[2]: stored[key] for key in sorted(stored)}


class Chunks:
    """The features that one backbone has given, in a file for each chunk of rows of `source`."""

    def __init__(self, folder: Folder, source: Folder) -> None:
        self.folder = folder
        with _writing():
            self._private = folder.as_private_as(source)
            self._files = set(folder.names())

    def __contains__(self, file: str) -> bool:
        return file in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def require(self, file: str) -> dict[str, np.ndarray]:
        """The views of a file that was found intact a moment ago."""
        if (views := self.read(file)) is None:
            raise UserError(f"{self.folder} changed while it was read. Run the same command again.")
        return views

    def read(self, file: str) -> dict[str, np.ndarray] | None:
        """None if it is absent, damaged, or another user's."""
        if file not in self:
            return None
        try:
            content = self.folder.read(file)
            checksums.verify_safetensors(content)
            views = _unpack_views(content)
        except (FileNotFoundError, PermissionError):
            return None
        except (checksums.Mismatch, ValueError, KeyError, safetensors.SafetensorError):
            note(f"{self.folder / file} is damaged. Its rows are embedded again.")
            self._files.discard(file)
            return None
        if checksums.BINARY_KEY.encode() not in content[:_HEADER_BYTES]:
            # An earlier release wrote it. A cache that cannot be written still serves.
            with contextlib.suppress(StorageError):
                self.write(file, pack_views(views))
        if self.folder.is_local:
            self._private.access.restrict(Path(self.folder.uri, file))
        return views

    def open_for_writing(self) -> None:
        """Other users' features may share the folder, so only the files in it are private."""
        _open_for_writing(self.folder)

    def write(self, file: str, content: bytes) -> None:
        with _writing():
            self._private.write(file, content)
        self._files.add(file)


@dataclass(frozen=True)
class CachedDataset:
    """The features of `source` as parquet shards. All that describes its rows stays in `source`."""

    folder: Folder
    source: Dataset

    def read(self) -> Dataset | None:
        """The dataset as it is stored, or None if it is absent or damaged."""
        with _writing():
            if stored := open_cached(self.folder):
                self.folder.as_private_as(self.source.folder).restrict()
        return stored

    def write(self, embedded: Source, notes: list[str]) -> Dataset:
        """`notes` are those about the embedding itself. No other text is stored."""
        blank = (replace(rows, name=[""] * len(rows.name), entity=None) for rows in embedded.rows)
        with _writing():
            _open_for_writing(Folder(self.folder.uri.rpartition("/")[0]))
            self.folder.delete()
            with self.folder.staging() as staged:
                whole = write_dataset(replace(embedded, rows=blank), staged).manifest
                bare = Manifest(
                    name="features",
                    inputs=whole.inputs,
                    classes=[],
                    notes=notes,
                    splits=whole.splits,
                    fingerprint=whole.fingerprint,
                )
                staged.write_json(MANIFEST, FORMAT, bare.model_dump(mode="json"))
                self.folder.as_private_as(self.source.folder).publish(staged, last=MANIFEST)
        return Dataset.open(self.folder)

    def described(self, stored: Dataset, description: Description) -> Dataset:
        """The stored features, with the description, names and entities of the current data."""
        manifest = stored.manifest.model_copy(update=dict(description))
        return replace(stored, manifest=manifest, names_from=self.source, pins=self.source.pins)


def delete_named_datasets() -> None:
    """Their features are also in the chunks, so nothing has to be computed again."""
    datasets = cache_folder() / "datasets"
    # Those that another user left in a shared cache are that user's to delete.
    with contextlib.suppress(StorageError, OSError):
        for name in filter(_NAMED_DATASET.fullmatch, datasets.names()):
            (datasets / name).delete(MANIFEST)
            (datasets / name).delete_matching(r"[^/]+/part-\d{5,}\.parquet")
