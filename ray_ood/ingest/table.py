"""`prepare table`: chooses what the model reads, and turns the rows into a dataset's."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa

from ray_ood.data.features import Encoder
from ray_ood.data.image_files import ImageColumn, holds_bytes
from ray_ood.data.manifest import Inputs
from ray_ood.data.preprocessing import Category, Feature, Preprocessing, Reading
from ray_ood.data.writer import Rows
from ray_ood.errors import UserError
from ray_ood.ingest.columns import FittedColumns, fit_features, lookalikes
from ray_ood.ingest.copies import row_contents, text_codes, text_contents
from ray_ood.ingest.entities import find_entity
from ray_ood.ingest.findings import Prepared
from ray_ood.ingest.given import given_splits, splits_of_paths
from ray_ood.ingest.images import encode_images, image_contents, scan_column
from ray_ood.ingest.kinds import Kind, find_kinds
from ray_ood.ingest.leaks import check_inputs
from ray_ood.ingest.options import (
    TableOptions,
    assign_roles,
    derived_groups,
    dropped_phrases,
    spelt_as,
    with_binned_columns,
)
from ray_ood.ingest.periods import split_by_time
from ray_ood.ingest.screening import Sample
from ray_ood.ingest.targets import Targets, check_label, make_source, read_targets, usable_rows
from ray_ood.ingest.values import values_of
from ray_ood.io.storage import Folder
from ray_ood.tables import Cells, Table, TableSource, label_key, open_table
from ray_ood.tables.derived import check_variation, possible_columns, with_derived, without_phrases
from ray_ood.tables.phrases import holds

_UNUSED = {
    "id": "left out: it looks like an id",
    "constant": "left out: it is the same in every training row",
    "nested": "left out: it holds lists or objects",
}
# What a model reads, how new rows become that, and the rows to write.
Chosen = tuple[Inputs, Preprocessing, Iterator[Rows]]


@dataclass
class InputChooser:
    """`choose` adds to `roles`, `remarks` and `warnings`, and parts copies in `targets`."""

    columns: list[str]
    cells: Cells
    label: str
    targets: Targets
    options: TableOptions
    roles: dict[str, str]
    remarks: list[str]
    # The attribute's columns that are inputs too.
    also_inputs: list[str]
    # The codes of a dataset of the first format that is being prepared again.
    earlier: Preprocessing | None = None
    warnings: list[str] = field(default_factory=list)
    # The image files and folders that the rows name.
    image_places: list[str] = field(default_factory=list)
    # The input columns before they are coded, if the model reads columns.
    values: pa.Table | None = None

    def choose(self) -> Chosen:
        options = self.options
        free = [c for c in self.columns if c not in self.roles or c in self.also_inputs]
        texts, images = options.text, list(filter(None, [options.image]))
        if not texts and not images:
            kinds = self._kinds(free)
            texts, images = ([c for c in kinds if kinds[c] == kind] for kind in ("text", "image"))
            used = [column for column in kinds if kinds[column] not in _UNUSED]
            if images and len(used) > 1:
                other = next(column for column in used if column != images[0])
                raise UserError(
                    f"{images[0]} holds images, and a model cannot read them together with other "
                    f"columns, such as {other}. Pass --image '{images[0]}' to read the images "
                    f"alone, or --drop '{images[0]}' to read the other columns."
                )
            if not images and not 0 < len(texts) == len(used) <= 2:
                return self._features(kinds)
        for column in free:
            alone = "text" if texts else "image"
            self.roles.setdefault(column, f"left out: the model reads the {alone} alone")
        return self._texts(texts) if texts else self._images(images[0])

    def _kinds(self, free: list[str]) -> dict[str, Kind]:
        options = self.options
        forced: dict[str, Kind] = dict.fromkeys(options.category, "category")
        forced |= dict.fromkeys(options.number, "number")
        forced |= dict.fromkeys(options.date, "date")
        unforced = [column for column in free if column not in forced]
        found = find_kinds(self.cells, self.targets.train, unforced, options.keep) | forced
        self.roles |= {c: _UNUSED[found[c]] for c in free if found[c] in _UNUSED}
        for column in (column for column in free if found[column] == "id"):
            self.warnings.append(
                f"{column} looks like an id, and is left out. If rows share it, pass it as "
                "--entity. --keep makes it an input."
            )
        return {column: found[column] for column in free}

    def _part_copies(self, contents: np.ndarray) -> None:
        if len(np.unique(contents)) < len(contents):
            given = self.targets.given
            self.targets = read_targets(self.cells, self.label, self.options, given, contents)

    def _features(self, kinds: dict[str, Kind]) -> Chosen:
        used = {column: kind for column, kind in kinds.items() if kind not in _UNUSED}
        ordered = {column for column, kind in used.items() if kind in ("number", "date")}
        fitted, train = self._fit(used), self.targets.train
        label, values = self.targets.labels.label, fitted.values
        # A column with no feature still tells rows apart.
        numbers = {column: values.get(column) if column in ordered else None for column in used}
        ids = [column for column, kind in kinds.items() if kind == "id"]
        contents = (
            row_contents(self.cells, numbers, ids, self.targets, self.remarks) if used else None
        )
        if contents is not None:
            self._part_copies(contents)
            if not np.array_equal(train, self.targets.train):
                fitted = self._fit(used)
        sample = Sample.of(self.targets.train, label, self.targets.entity_codes, contents)
        values = fitted.values
        if not self.options.entity:
            unread = [c for c in kinds if kinds[c] in ("id", "category") and c not in values]
            values |= {column: text_codes(self.cells.text(column)) for column in unread}
        vouched = self.options.model_copy(update={"keep": self.options.keep + self.also_inputs})
        self.warnings += check_inputs(self.cells, values, ordered, sample, vouched)
        for column, account in fitted.accounts.items():
            self.roles[column] = "; ".join(filter(None, [self.roles.get(column), account]))
        if not fitted.features:
            fates = "; ".join(f"{column} is {role}" for column, role in [*self.roles.items()][:12])
            name = self.cells.origins[0].name
            raise UserError(f"{name} has no column left to learn from: {fates}.")
        if self.earlier and _encodes_alike(self.earlier.features, fitted.features, used):
            encoder = Encoder(self.earlier.features, self.earlier.reading)
            read = encoder.read(self.cells, self.earlier.needed)
            rows = self.targets.rows(
                encoder.batch_rows, self._names, lambda p: {"features": encoder.encode(read, p)}
            )
            return Inputs(kind="features", views={"features": (encoder.width,)}), self.earlier, rows
        self.remarks += fitted.remarks
        self.warnings += fitted.warnings
        self.values = values_of(self.cells, used, fitted, self.targets.splits.codes, contents)
        rows = self.targets.rows(
            fitted.batch_rows, self._names, lambda part: {"features": fitted.encode(part)}
        )
        inputs = Inputs(kind="features", views={"features": (fitted.width,)})
        return inputs, Preprocessing(features=fitted.features, reading=fitted.reading), rows

    def _fit(self, kinds: dict[str, Kind]) -> FittedColumns:
        return fit_features(
            self.cells,
            self.targets.train,
            kinds,
            coding=self.options.coding,
            lenient=self.options.number,
            dates=self.options.dates,
            entities=self.targets.entity_codes,
            all_columns=self.columns,
        )

    def _texts(self, columns: list[str]) -> Chosen:
        self._part_copies(text_contents(self.cells, columns))
        inputs = Inputs(kind="text", views={"text": (len(columns),)})
        texts: dict[str, pa.Array] = {}
        for stored, column in zip(inputs.columns("text"), columns, strict=True):
            text = self.cells.text(column)
            gaps = f"; {text.null_count:,} empty" if text.null_count else ""
            self.roles[column] = ("the second text" if texts else "the text") + gaps
            texts[stored] = text.fill_null("")
        rows = self.targets.rows(
            8192, self._names, lambda part: {n: t.take(part).to_pylist() for n, t in texts.items()}
        )
        return inputs, self._reading(Preprocessing(), columns), rows

    def _images(self, column: str) -> Chosen:
        options = self.options
        files = ImageColumn(self.cells, column, options.image_root)
        if files.empty.any():
            raise self.cells.refusal(column, files.empty, f"--image '{column}' skips such rows.")
        self.roles[column] = "the image"
        in_table = holds_bytes(self.cells.data[column].type)
        names = self._names if in_table else lambda part: [files.name(row) for row in part]
        is_settled = in_table or options.draw_splits or self.targets.given.how
        if not is_settled and (given := splits_of_paths(self.cells, column)):
            self.targets = read_targets(self.cells, self.label, options, given)
        scans = scan_column(files, options)
        self._part_copies(image_contents(scans))
        self.image_places += sorted(files.files_read)
        inputs, steps, rows = encode_images(
            files, scans, names, self.targets, options, self.remarks, self.warnings
        )
        return inputs, self._reading(steps, [column]), rows

    def _reading(self, steps: Preprocessing, columns: list[str]) -> Preprocessing:
        reading = Reading(lookalikes=lookalikes(columns, self.columns))
        return steps.model_copy(update={"columns": columns, "reading": reading})

    def _names(self, part: np.ndarray) -> list[str]:
        files = [PurePosixPath(origin.name).name for origin in self.cells.origins]
        pairs = zip(self.cells.parts[part].tolist(), self.cells.lines[part].tolist(), strict=True)
        return [f"{files[file]}:{line}" for file, line in pairs]


def _encodes_alike(earlier: list[Feature], now: list[Feature], kinds: dict[str, Kind]) -> bool:
    """Whether codes of the first format took each column for what it is, and merged no values."""
    before = {feature.column: feature.kind.replace("words", "text") for feature in earlier}
    values = (feature.values for feature in now if isinstance(feature, Category))
    return (
        before.items() <= kinds.items()
        and all(feature.column in before for feature in now)
        and all(len({*map(label_key, names)}) == len(names) for names in values)
    )


def prepare_table(
    source: TableSource, options: TableOptions, earlier: Preprocessing | None = None
) -> Prepared:
    """`earlier` holds the codes of a dataset of the first format, which are kept if they fit."""
    sources = {"train": source, "validation": options.validation, "test": options.test}
    given = [
        (split, item)
        for split, items in sources.items()
        for item in (items if isinstance(items, list | tuple) else [items])
        if item is not None
    ]
    named = possible_columns(options.named)
    table = open_table(
        [item for _, item in given],
        expect=[*filter(None, [options.label, options.image]), *named, *options.text],
        columns=options.columns,
        sheet=options.sheet,
        decimal=options.decimal,
    )
    if options.label is None:
        listed = ", ".join(table.columns[:30])
        raise UserError(f"Say which column to predict with --label. {table.name} has: {listed}.")
    label, options = table.find(options.label), spelt_as(table, options)
    derived, phrases = derived_groups(table, options), dropped_phrases(table, options)
    sources_of_groups = [each.column for each in derived]
    if label in [*sources_of_groups, *phrases]:
        raise UserError(f"{label} is the label, and cannot have another role too.")
    plain = with_binned_columns(options, derived)
    roles = assign_roles(plain, label)
    remarks = list(table.notes)
    read = [c for c in table.columns if roles.get(c) != "dropped" or c in sources_of_groups]
    cells = usable_rows(table.read(read), label, options, remarks)
    cells = with_derived(cells, derived, options.unknown)
    check_variation(cells, derived)
    phrases = {column: own for column, own in phrases.items() if column not in roles}
    remarks += _count_phrases(cells, phrases)
    cells = without_phrases(cells, phrases)
    check_label(cells, label, vouched=label in options.category)
    if options.time or options.time_order:
        splits, cells, options = split_by_time(cells, options)
    else:
        splits = given_splits(table, cells, [split for split, _ in given], options, roles)
    targets = read_targets(cells, label, options, splits)
    taken = {*roles, *options.inputs}
    candidates = [] if options.entity else [c for c in table.columns if c not in taken]
    if entity := find_entity(cells, candidates, targets, remarks):
        options = options.model_copy(update={"entity": entity})
        roles[entity] = "the entity; not an input"
        targets = read_targets(cells, label, options, splits)
    also_inputs = plain.attribute if options.attribute_as_input else []
    chooser = InputChooser(
        table.columns, cells, label, targets, options, roles, remarks, also_inputs, earlier
    )
    inputs, steps, rows = chooser.choose()
    cut = {column: own for column, own in phrases.items() if column in steps.needed}
    steps = _with_headers(steps, table, plain).model_copy(update={"dropped_phrases": cut})
    targets = chooser.targets
    made = make_source(_name(given[0][1]), inputs, steps, targets, options, rows)
    made = replace(made, values=chooser.values)
    accounts = {column: roles[column] for column in table.columns}
    prepared = Prepared(made, accounts, remarks, chooser.warnings)
    files = [place for place, (_, item) in enumerate(given) if isinstance(item, str | os.PathLike)]
    parts = zip(table.origins, table.sources, strict=True)
    prepared.read = [_on_disk(origin.name) for origin, place in parts if place in files]
    prepared.read += chooser.image_places
    prepared.describe(cells, options.attribute, targets)
    return prepared


def _count_phrases(cells: Cells, phrases: dict[str, list[str]]) -> list[str]:
    remarks = []
    for column, phrase in ((column, p) for column, own in phrases.items() for p in own):
        if not (rows := int(holds(cells.text(column), phrase).sum())):
            raise UserError(
                f"No row's {column} holds '{phrase}' as whole words, so --drop has nothing to cut "
                "out. Check the spelling of the phrase."
            )
        remarks.append(f"Cut '{phrase}' out of {column} in {rows:,} row(s). `predict` does so too.")
    return remarks


def _name(source: TableSource) -> str:
    if not isinstance(source, str | os.PathLike):
        return "table"
    return PurePosixPath(Folder.at(source).uri).name.split(".")[0] or "table"


def _on_disk(name: str) -> str:
    """The file itself, or the archive that holds it."""
    places = [name, *map(str, PurePosixPath(name).parents)]
    return name if "://" in name else next(filter(os.path.exists, places))


def _with_headers(steps: Preprocessing, table: Table, options: TableOptions) -> Preprocessing:
    """Remember the names that --columns gave, so that `predict` reads such files without it."""
    if not options.columns:
        return steps
    unlabelled = [column for column in table.columns if column != options.label]
    unread = {*options.named} - {*steps.needed}
    headers = [table.columns, unlabelled, [c for c in unlabelled if c not in unread]]
    return steps.model_copy(
        update={"reading": steps.reading.model_copy(update={"headers": headers})}
    )
