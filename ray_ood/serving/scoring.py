"""Scores one source, a chunk at a time."""

import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_ood.data.features import Encoder
from ray_ood.data.image_files import ImageColumn
from ray_ood.data.preprocessing import Preprocessing
from ray_ood.errors import UserError
from ray_ood.serving.attributes import AttributeReader
from ray_ood.serving.sources import (
    FILES,
    ImageReader,
    Options,
    allowed_unseen,
    input_columns,
    open_source,
)
from ray_ood.serving.table_model import Scorer
from ray_ood.tables import Cells, TableSource, header_key
from ray_ood.tables.derived import without_phrases
from ray_ood.tables.values import class_names

# Some rows; the inputs of those that could be read; and which those are.
Block = tuple[Cells, np.ndarray, np.ndarray]


def _typed(classes: list[str]) -> pa.Array:
    """Whole numbers and booleans come back as such, so that they compare equal to the labels."""
    if classes == ["false", "true"]:
        return pa.array([False, True])
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", name) for name in classes)
    return pa.array([*map(int, classes)] if whole else classes)


class Scoring:
    """`added` describes the new columns, and `schema` the whole result."""

    def __init__(self, network: Scorer, source: TableSource, options: Options) -> None:
        self.network, self.options, saved = network, options, network.saved
        self.steps = saved.preprocessing or Preprocessing()
        if network.inputs.kind == "features" and not self.steps.features:
            raise UserError(
                "This model reads a benchmark's own feature vectors, which no table holds. "
                "The run's rows/STUDY/logits.parquet has its predictions on that benchmark."
            )
        self.table = open_source(source, network.inputs, self.steps, options)
        self.classes = _typed(saved.classes)
        self.added = pa.schema(
            [(f"{options.prefix}prediction", self.classes.type)]
            + [(f"{options.prefix}probability_{name}", pa.float64()) for name in saved.classes]
        )
        ours = set(map(header_key, self.added.names))
        if taken := [column for column in self.table.columns if header_key(column) in ours]:
            raise UserError(
                f"{self.table.name} has a column '{taken[0]}' already. Rename it, or keep the new "
                "columns apart with --prefix new_."
            )
        self.kept = [column for column in self.table.columns if column != FILES]
        fields = [self.table.schema.field(column) for column in self.kept]
        # A ClassLabel is written by its names, so that it compares equal to the prediction.
        self.named = {
            field.name: names
            for field in fields
            if (names := class_names(field)) and set(saved.classes) <= set(names)
        }
        fields = [pa.field(f.name, pa.string()) if f.name in self.named else f for f in fields]
        self.schema = pa.schema([*fields, *self.added])
        unseen = allowed_unseen(options, self.steps)
        self.encoder = Encoder(self.steps.features, self.steps.reading, options.dates, unseen)
        self.counts = np.zeros(len(saved.classes), int)
        self.cut_texts, self.reads_images = 0, network.inputs.kind in ("images", "pixels")

    @cached_property
    def images(self) -> ImageReader:
        return ImageReader(self.network.inputs, self.steps)

    @cached_property
    def attributes(self) -> AttributeReader | None:
        own = self.network.saved.decision.per_attribute
        return AttributeReader(self.table, own) if own else None

    @property
    def unread(self) -> list[str]:
        """What was wrong with the first few images that could not be read."""
        return self.images.unread if self.reads_images else []

    def tables(self) -> Iterator[pa.Table]:
        """The source's rows in order, each with its prediction and probabilities."""
        saved = self.network.saved
        for cells, inputs, read in self.blocks():
            data, attribute = cells.data, self.attributes.read(cells) if self.attributes else None
            logits = np.zeros((len(data), len(saved.classes)))
            if read.any():
                logits[read] = self.network.logits(inputs)
                if backbone := self.network.backbone:
                    self.cut_texts += backbone.cut_rows(inputs)
            codes = saved.decision.decide(logits, attribute)
            self.counts += np.bincount(codes[read], minlength=len(self.counts))
            probabilities = saved.decision.probabilities(logits)
            arrays = [
                *self._kept_columns(data),
                self.classes.take(pa.array(codes, mask=~read)),
                *(pa.array(column, mask=~read) for column in probabilities.T),
            ]
            yield pa.table(arrays, schema=self.schema)
        if self.unread and not self.counts.any():
            raise UserError(
                f"No image could be read. {self.unread[0]}. "
                "--image-root names the folder that a table's paths start from."
            )

    def _kept_columns(self, data: pa.Table) -> list[pa.ChunkedArray]:
        columns: list[pa.ChunkedArray] = data.select(self.kept).columns
        for name, names in self.named.items():
            places = pc.index_in(data[name], pa.array(range(len(names)), data[name].type))
            columns[self.kept.index(name)] = pc.take(pa.array(names), places)
        return columns

    def blocks(self) -> Iterator[Block]:
        columns = None
        for cells in filter(len, self.table.chunks()):
            columns = columns or input_columns(
                self.table, cells, self.network.inputs, self.steps, self.options
            )
            yield from self._blocks(cells, columns)

    def _blocks(self, cells: Cells, columns: list[str]) -> Iterator[Block]:
        kind, size = self.network.inputs.kind, self.network.block_rows
        phrases, whole = self.steps.dropped_phrases, cells
        if phrases:
            own = dict(zip(self.steps.needed, columns, strict=True))
            cells = without_phrases(cells, {own[column]: phrases[column] for column in phrases})
        if kind == "features":
            values, size = self.encoder.read(cells, columns), self.encoder.batch_rows
        elif kind == "text":
            values = [cells.text(column).fill_null("") for column in columns]
        else:
            files = ImageColumn(cells, columns[0], self.options.image_root)
        for rows in np.split(np.arange(len(cells)), range(size, len(cells), size)):
            read = np.ones(len(rows), bool)
            if kind == "features":
                inputs = self.encoder.encode(values, rows)
            elif kind == "text":
                inputs = np.stack([np.asarray(text.take(rows)) for text in values], axis=1)
            else:
                images = [self.images.pixels(files, row) for row in rows]
                read = np.array([image is not None for image in images])
                inputs = np.array([image for image in images if image is not None])
            yield whole if len(rows) == len(whole) else whole.take(rows), inputs, read

    def notes(self) -> list[str]:
        """What a user should know about the rows scored so far."""
        notes = [*self.table.notes, *self.encoder.surprises.lines()]
        notes += self.attributes.notes() if self.attributes else []
        notes += self.images.notes() if self.reads_images else []
        if self.cut_texts and (backbone := self.network.backbone):
            notes.append(backbone.cut_note(self.cut_texts, int(self.counts.sum())))
        return notes
