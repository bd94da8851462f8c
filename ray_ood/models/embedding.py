"""Runs a frozen backbone over a dataset, keeping each finished chunk in a cache."""

import contextlib
import hashlib
import json
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ray_ood.config.sections import EmbedSettings, Focus, FrozenPrecision
from ray_ood.data.dataset import Dataset, read_manifest
from ray_ood.data.embedding_cache import (
    CachedDataset,
    Chunks,
    delete_named_datasets,
    pack_views,
)
from ray_ood.data.feed import Block, read_ahead
from ray_ood.data.manifest import MANIFEST, Description, Embedded, Inputs
from ray_ood.data.pins import Pin, folder_sha256, without_path
from ray_ood.data.row_cache import Chunk, Filling, chunks_of, index_rows
from ray_ood.data.writer import Rows, Source, check_target, taken, write_dataset
from ray_ood.errors import UserError, summary
from ray_ood.io.checksums import DamagedFile
from ray_ood.io.events import note, progress
from ray_ood.io.storage import Folder, cache_folder
from ray_ood.models.backbones import load_backbone, pin_backbone
from ray_ood.models.backbones.base import Backbone, FrozenBackbone
from ray_ood.models.focus import Focused, shrink_for_crops
from ray_ood.models.gpu_decoding import fastest_reader
from ray_ood.models.hardware import local_cpus, own_threads, pick_device, usable_gpus

# Blocks of rows once they are embedded: each one's place in the request, and its packed views.
FeatureBlocks = Generator[tuple[int, bytes], None, None]
Embed = Callable[["Embedding", Sequence[Block]], FeatureBlocks]

# Of a row's length. Rounding in bfloat16 stays within it, and other weights do not.
_SAME_FEATURES = 0.03


def as_recorded(backbone: Backbone, record: Embedded, attending: Backbone | None) -> Backbone:
    """The backbone with the record's settings. A focus needs the `attending` backbone too."""
    if record.max_tokens:
        backbone.architecture["max_tokens"] = record.max_tokens
    if record.image_size:
        backbone.architecture["size"] = [record.image_size] * 2
        try:
            backbone.widths()
        except (AssertionError, RuntimeError, ValueError) as error:
            raise UserError(
                f"'{record.backbone}' cannot read images of {record.image_size} pixels "
                f"({summary(error)}). Leave out the image size."
            ) from error
    elif record.focus == "crop":
        shrink_for_crops(backbone)
    return Focused(backbone, attending, record.focus) if attending and record.focus else backbone


def _pinned(dataset: Dataset, backbone: str, pin: Pin) -> Dataset:
    """A folder has only today's files, whatever `pin` says."""
    if os.path.isdir(backbone):
        pin = Pin(version=pin.version, sha256=folder_sha256(backbone, pin.version))
    return replace(dataset, pins={**dataset.pins, backbone: pin})


def embed_blocks(
    backbone: FrozenBackbone, dataset: Dataset, blocks: Sequence[Block], threads: int
) -> FeatureBlocks:
    """A GPU is given the next block before the last one is fetched, so that it is never idle."""
    read = fastest_reader(read_ahead(threads), threads, backbone.device)
    ahead = int(backbone.device.type == "cuda")
    queued: deque[tuple[int, Callable[[], dict[str, np.ndarray]]]] = deque()
    for place, inputs in enumerate(read(dataset, blocks)):
        queued.append((place, backbone.start(inputs)))
        while len(queued) > (ahead if place + 1 < len(blocks) else 0):
            done, views = queued.popleft()
            yield done, pack_views(views())


def embed_here(
    embedding: "Embedding", blocks: Sequence[Block], use_gpu: bool = True
) -> FeatureBlocks:
    """Embed in this process, on all of its cores or on its first GPU."""
    with own_threads(local_cpus()) as threads:
        backbone = embedding.frozen(use_gpu and usable_gpus())
        try:
            yield from embed_blocks(backbone, embedding.dataset, blocks, threads)
        except (RuntimeError, ValueError, IndexError) as error:
            raise embedding.failure(error) from error


@dataclass(frozen=True)
class Embedding:
    """A dataset and the backbone to run over it."""

    dataset: Dataset
    backbone: str
    max_tokens: int | None = None
    precision: FrozenPrecision = "auto"
    image_size: int | None = None
    focus: Focus | None = None
    # With a focus, the backbone whose attention finds the foreground.
    attention_backbone: str | None = None

    @classmethod
    def of(cls, dataset: Dataset, embed: EmbedSettings) -> "Embedding":
        if (embed.focus or embed.image_size) and dataset.manifest.inputs.kind == "text":
            raise UserError("A focus and an image size are for images, and the data is text.")
        given = embed.model_dump(exclude_none=True, exclude={"attention_backbone"})
        return cls(dataset, attention_backbone=embed.attending, **given)

    @classmethod
    def like(
        cls, record: Embedded, dataset: Dataset, name: str, attending: str | None
    ) -> "Embedding":
        """Gives other rows the features that `record` describes. A folder may have a new name."""
        pins = {name: record.pin}
        pins |= {attending: record.attending.pin} if attending and record.attending else {}
        settings = record.model_dump(include={"max_tokens", *Embedded.SETTINGS})
        return cls(replace(dataset, pins=pins), name, attention_backbone=attending, **settings)

    @cached_property
    def _attending(self) -> "Embedding | None":
        name = self.attention_backbone
        return Embedding(self.dataset, name, precision=self.precision) if name else None

    def load_backbone(self) -> Backbone:
        backbone = load_backbone(self.backbone, self.dataset.manifest.inputs.kind, pin=self.pin)
        attending = self._attending.load_backbone() if self._attending else None
        return as_recorded(backbone, self.record, attending)

    def frozen(self, gpus: float) -> FrozenBackbone:
        return FrozenBackbone(self.load_backbone(), pick_device(gpus), self.precision)

    def failure(self, cause: BaseException) -> UserError:
        return UserError(
            f"'{self.backbone}' failed on {self.dataset.folder} ({summary(cause)}). "
            "What was finished is kept; the same command continues."
        )

    @cached_property
    def pin(self) -> Pin:
        """The one that the run has recorded, or else the backbone as it is today."""
        if pin := self.dataset.pins.get(self.backbone):
            return pin
        return pin_backbone(self.backbone, self.dataset.manifest.inputs.kind)

    def _as_of(self, pin: Pin) -> "Embedding":
        """The same request for an earlier version or revision."""
        return replace(self, dataset=_pinned(self.dataset, self.backbone, pin))

    @property
    def record(self) -> Embedded:
        """What a saved model needs in order to embed new rows in the same way."""
        return Embedded(
            backbone=os.path.abspath(self.backbone) if self.pin.sha256 else self.backbone,
            inputs=self.dataset.manifest.inputs,
            max_tokens=self.max_tokens,
            precision=self.precision,
            image_size=self.image_size,
            focus=self.focus,
            attending=self._attending.record if self._attending else None,
            **dict(self.pin),
        )

    @cached_property
    def key(self) -> str:
        """Names the numbers that this backbone gives, apart from the rows that it is given."""
        inputs, pin = self.dataset.manifest.inputs.model_dump(mode="json"), self.pin
        request = [pin.version, pin.sha256 or self.backbone, self.max_tokens, inputs]
        request += [] if self.precision == "auto" else [self.precision]
        request += [pin.revision, pin.sentence_modules] if pin.version > 1 else []
        request += [self.image_size] if self.image_size else []
        request += [self.focus, self._attending.key] if self._attending else []
        return hashlib.sha256(json.dumps(request).encode()).hexdigest()[:16]

    @property
    def cache(self) -> Folder:
        return cache_folder() / "embeddings" / self.key

    @property
    def _cached_dataset(self) -> CachedDataset:
        name = f"{self.dataset.manifest.fingerprint[:16]}-{self.key}"
        return CachedDataset(cache_folder() / "features" / name, self.dataset)

    def _cached_chunks(self) -> Chunks:
        return Chunks(self.cache, self.dataset.folder)

    def _missing(self) -> list[Chunk]:
        """The chunks to compute. Those of version 1 are taken over, where they still hold."""
        cached = self._cached_chunks()
        missing = [chunk for chunk in chunks_of(self.dataset) if not cached.read(chunk.file)]
        # A few texts cannot show that none was cut, so only images are taken over.
        if not missing or self.pin.version == 1 or self.dataset.manifest.inputs.kind == "text":
            return missing
        earlier = self._as_of(Pin())._cached_chunks()
        first = next((chunk for chunk in missing if chunk.file in earlier), None)
        if first and (views := earlier.read(first.file)) and self._gives(first, views):
            cached.open_for_writing()
            for chunk in missing.copy():
                if views := earlier.read(chunk.file):
                    cached.write(chunk.file, pack_views(views))
                    missing.remove(chunk)
        return missing

    def _gives(self, chunk: Chunk, stored: dict[str, np.ndarray]) -> bool:
        """Whether the backbone still gives these features, judged by the chunk's first rows."""
        rows = chunk.rows[:4]
        backbone = FrozenBackbone(self.load_backbone(), pick_device(0), "float32")
        views, norm = backbone(self.dataset.inputs(chunk.split, rows)), np.linalg.norm
        return list(views) == list(stored) and all(
            norm(view - stored[name][: len(rows)]) <= _SAME_FEATURES * norm(view)
            for name, view in views.items()
        )

    def rows_left(self) -> int:
        if self._cached_dataset.read():
            return 0
        return Filling(self.dataset, self._cached_chunks(), self._missing()).rows_left

    def features(self, split: str, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The views of some rows, given in rising order. No other split is read or embedded."""
        own = replace(self, dataset=self.dataset.only(split))
        wanted = {
            c: rows[(rows >= c.start) & (rows < c.stop)] - c.start for c in chunks_of(own.dataset)
        }
        if missing := [chunk for chunk in own._missing() if len(wanted[chunk])]:
            own._compute(missing, embed_here)
        cached = own._cached_chunks()
        parts = [
            {name: view[places] for name, view in cached.require(chunk.file).items()}
            for chunk, places in wanted.items()
            if len(places)
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def write(self, out: Folder | None = None, embed: Embed = embed_here) -> Dataset:
        """Embed what the cache lacks, and write the dataset to `out`, or into the cache."""
        if self.dataset.manifest.inputs.kind == "features":
            raise UserError(
                f"{self.dataset.folder} holds feature vectors already. Embed images or text."
            )
        delete_named_datasets()
        if out is not None:
            private = out.as_private_as(self.dataset.folder)
            return write_dataset(self._continuing(out)._source(embed), private)
        cached = self._cached_dataset
        if stored := cached.read():
            note(*stored.manifest.notes)
        else:
            stored = cached.write(self._source(embed), self._cut_notes)
        description = self._description(stored.manifest.inputs, stored.manifest.notes)
        return cached.described(stored, description)

    def _continuing(self, out: Folder) -> "Embedding":
        """The request as it made the dataset in `out`. Another dataset there is refused at once."""
        check_target(out)
        if not out.has(MANIFEST):
            return self
        try:
            there, manifest = read_manifest(out), self.dataset.manifest
        except DamagedFile:
            return self  # Writing repairs it, if the shards show that it described these rows.
        pin = there.embedded.pin if there.embedded else Pin()
        again = self._as_of(pin)
        origin = {key: value for key, value in there.origin.items() if key != "backbone"}
        made_by = pin.sha256 or there.origin.get("backbone")
        is_same = made_by in (again.pin.sha256 or self.backbone, self.backbone)
        made = there.embedded or self.record
        is_same &= all(getattr(made, key) == getattr(self, key) for key in Embedded.SETTINGS)
        if made.attending and (name := self.attention_backbone):
            again = replace(again, dataset=_pinned(again.dataset, name, made.attending.pin))
            attended_by = made.attending.sha256 or made.attending.backbone
            is_same &= attended_by == (again.dataset.pins[name].sha256 or name)
        if not is_same or (there.name, origin) != (manifest.name, manifest.origin):
            raise taken(out)
        return again

    @cached_property
    def _cut_notes(self) -> list[str]:
        cuts = self.max_tokens or self.pin.version == 1
        if self.dataset.manifest.inputs.kind != "text" or not cuts:
            return []
        return self.load_backbone().cut_notes(self.dataset)

    def _description(self, inputs: Inputs, notes: list[str]) -> Description:
        manifest = self.dataset.manifest
        changed = {
            "inputs": inputs,
            "origin": manifest.origin | {"backbone": without_path(self.backbone)},
            "embedded": self.record,
            "notes": [*manifest.notes, *notes],
        }
        return Description.model_validate(dict(manifest) | changed)

    def _source(self, embed: Embed) -> Source:
        note(*self._cut_notes)
        if missing := self._missing():
            self._compute(missing, embed)
        cached, chunks = self._cached_chunks(), chunks_of(self.dataset)
        index_rows(self.dataset, cached)
        views = {name: view.shape[1:] for name, view in cached.require(chunks[0].file).items()}
        description = self._description(Inputs(kind="features", views=views), self._cut_notes)
        return Source(description, self._rows(cached, chunks))

    def _compute(self, chunks: list[Chunk], embed: Embed) -> None:
        filling = Filling(self.dataset, self._cached_chunks(), chunks)
        filling.cached.open_for_writing()
        if filling.rows_left:
            self.load_backbone()  # Downloads it once, and refuses a wrong name before Ray starts.
            rows = sum(split.rows for split in self.dataset.manifest.splits.values())
            done = rows - filling.rows_left
            note(
                f"Embedding {filling.rows_left:,} rows with {self.backbone}"
                + (f"; {done:,} more are in the cache." if done else ".")
            )
            with (
                progress("Embedding", rows, done) as advance,
                contextlib.closing(embed(self, filling.blocks)) as embedded,
            ):
                for index, content in embedded:
                    filling.store(index, content)
                    advance(len(filling.blocks[index][1]))
        filling.assemble()

    def _rows(self, cached: Chunks, chunks: list[Chunk]) -> Iterator[Rows]:
        for split in self.dataset.manifest.splits:
            labels = self.dataset.labels(split)
            table = self.dataset.columns(split, ["name", "entity"])
            for chunk in (chunk for chunk in chunks if chunk.split == split):
                part = slice(chunk.start, chunk.stop)
                yield Rows(
                    split,
                    name=table["name"][part].to_pylist(),
                    inputs=cached.require(chunk.file),
                    label=labels.label[part],
                    attribute=None if labels.attribute is None else labels.attribute[part],
                    environment=None if labels.environment is None else labels.environment[part],
                    entity=table["entity"][part].to_pylist(),
                    identity=None if labels.identity is None else labels.identity[part],
                    weight=None if labels.weight is None else labels.weight[part],
                )
