"""The true labels of audited rows, their groups, and the groups' shares in training."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ray_ood import limits
from ray_ood.data.labels import Labels
from ray_ood.errors import UserError
from ray_ood.io.events import note
from ray_ood.tables import (
    Cells,
    Coded,
    Coding,
    Table,
    Vocabulary,
    read_attribute,
    read_label,
    unlabelled,
)
from ray_ood.tables.derived import Derived, with_derived

# The group of the rows that have no attribute.
UNKNOWN = "unknown"
# Grades such as 0.5, 1 and 1.5 are classes; more values than this, with fractions, are a measure.
_MOST_GRADES = 12
# Fewer rows without a label, such as a line of totals, are no group that a gate could miss.
_FEWEST_MISSED = 10
_FRACTION = re.compile(r"[+-]?\d*[.,]\d+(e[+-]?\d+)?|[+-]?\d+e-\d+", re.IGNORECASE)


def some(names: Sequence[str]) -> str:
    return ", ".join(f"'{name[:40]}'" for name in names[:4]) + ", ..." * (len(names) > 4)


def has_fractions(names: Sequence[str]) -> bool:
    return any(_FRACTION.fullmatch(name) for name in names)


def find_attributes(table: Table, names: Sequence[str]) -> tuple[list[str], list[Derived]]:
    """The attributes as the table spells them, and those of them that are derived from a column."""
    derived = [Derived.parse(table, name) for name in names]
    found = (d.name if d else table.find(name) for name, d in zip(names, derived, strict=True))
    return list(dict.fromkeys(found)), list(dict.fromkeys(filter(None, derived)))


def source_columns(names: Iterable[str], derived: Sequence[Derived]) -> list[str]:
    """The table's own columns from which these are read."""
    sources = {each.name: each.column for each in derived}
    return list(dict.fromkeys(sources.get(name, name) for name in names))


def labelled_rows(cells: Cells, label: str, coding: Coding) -> np.ndarray:
    """The places of the rows that have a label. The others are counted."""
    missing = unlabelled(cells, label, coding)
    if missing.all():
        raise UserError(f"The label {label} is missing in every row. Name another column.")
    if missing.any():
        first = cells.where(int(missing.argmax()))
        note(
            f"Rows left out because they have no {label}: {missing.sum():,}. The first is {first}."
        )
    return np.flatnonzero(~missing)


def check_coverage(
    cells: Cells, rows: np.ndarray, label: str, attributes: Sequence[str], coding: Coding, gate: str
) -> None:
    """Refuse a gate where most rows of the file, or of an attribute, are not among `rows`."""
    if len(cells) - len(rows) < _FEWEST_MISSED:
        return
    groups = read_groups(cells, attributes, coding)
    parts = [("rows", len(cells), len(rows))]
    if attributes:
        names, sizes = groups.vocabulary.names, np.bincount(groups.codes)
        judged = np.bincount(groups.codes[rows], minlength=len(sizes))
        parts += zip((f"rows of '{name}'" for name in names), sizes, judged, strict=True)
    for which, size, kept in parts:
        if size - kept > kept and size - kept >= _FEWEST_MISSED:
            raise UserError(
                f"Of the {size:,} {which}, {size - kept:,} have no {label}, so {gate} "
                "cannot check them. Pass --skip-unlabelled to judge the other rows alone."
            )


def read_classes(cells: Cells, label: str, coding: Coding) -> Coded:
    coded = read_label(cells, label, coding)
    count, names = len(coded.vocabulary), some(coded.vocabulary.names)
    if count == 1:
        raise UserError(
            f"The label {label} has one value, {names}. An audit needs rows of two classes or more."
        )
    if has_fractions(coded.vocabulary.names) and count > min(_MOST_GRADES, max(2, len(cells) // 2)):
        raise UserError(
            f"The label {label} is continuous: it has {count:,} values ({names}). "
            "Cut it into classes, or name another column."
        )
    if count > limits.CLASSES or count > max(_MOST_GRADES, len(cells) // 2):
        raise UserError(
            f"The label {label} has {count:,} values in {len(cells):,} rows ({names}), so it is "
            f"continuous or an id. Name a column of at most {limits.CLASSES:,} classes, "
            "with several rows of each."
        )
    note(*coded.notes)
    return coded


def read_groups(cells: Cells, attributes: Sequence[str], coding: Coding) -> Coded:
    """The intersection of the attributes. In each, `unknown` is a value, so no row is left out."""
    notes, texts = [], []
    for column in attributes:
        coded = read_attribute(cells, [column], coding)
        names, lacking = coded.vocabulary.names, int((coded.codes < 0).sum())
        if not names:
            raise UserError(f"No row has its {column}. Name another attribute.")
        unknown = UNKNOWN
        while unknown in names:
            unknown = f"({unknown})"
        notes += coded.notes
        if lacking:
            notes.append(f"Rows with no {column}, which are grouped as '{unknown}': {lacking:,}.")
        texts.append(np.array([*names, unknown], object)[coded.codes])
    if not attributes:
        return read_attribute(cells, attributes, coding)
    filled = pa.table([pa.array(text, pa.large_string()) for text in texts], names=attributes)
    groups = read_attribute(replace(cells, data=filled), attributes, Coding(exact=attributes))
    return replace(groups, notes=notes)


def read_labels(
    cells: Cells, label: str, classes: Coded, attributes: Sequence[str], coding: Coding
) -> Labels:
    groups = read_groups(cells, attributes, coding)
    names = groups.vocabulary.names
    if (count := len(names) * len(classes.vocabulary)) > limits.GROUPS:
        raise UserError(
            f"{label} by {' by '.join(attributes)} makes {count:,} groups, and the limit is "
            f"{limits.GROUPS:,}. Name fewer attributes, or bin a continuous one."
        )
    note(*groups.notes)
    attribute = groups.codes if attributes else None
    return Labels(classes.codes, attribute, None, classes.vocabulary.names, names)


def training_labels(table: Table, label: str, attributes: Sequence[str], coding: Coding) -> Labels:
    """The labels of a training table, whose columns may be spelt otherwise."""
    found, derived = find_attributes(table, attributes)
    spelling = dict(zip([table.find(label), *found], [label, *attributes], strict=True))
    cells = table.read(source_columns(spelling, derived))
    cells = with_derived(cells, derived, coding.unknown)
    cells = replace(cells, data=cells.data.select(list(spelling)))
    schema = pa.schema([field.with_name(spelling[field.name]) for field in cells.data.schema])
    cells = replace(cells, data=pa.table(cells.data.columns, schema=schema))
    cells = cells.take(labelled_rows(cells, label, coding))
    return read_labels(cells, label, read_label(cells, label, coding), attributes, coding)


def train_groups(train: Labels, audited: Labels) -> np.ndarray:
    """The training rows of each audited group, as classes by attributes."""
    if train.attribute is not None:
        # A prepared dataset has no name for an unknown attribute.
        codes = np.where(train.attribute < 0, len(train.attributes), train.attribute)
        train = replace(train, attribute=codes, attributes=[*train.attributes, UNKNOWN])
    classes, attributes = Vocabulary(audited.classes), Vocabulary(audited.attributes)
    counts, present = np.zeros_like(audited.group_counts()), audited.group_counts() > 0
    for (k, z), rows in np.ndenumerate(train.group_counts()):
        group = classes.code(train.classes[k]), attributes.code(train.attributes[z])
        if min(group) >= 0 and present[group]:
            counts[group] += rows
    if not counts.any():
        named = [train.attributes[z] for z in np.flatnonzero(train.group_counts().any(0)).tolist()]
        raise UserError(
            "No group of --train is among the audited rows. Its labels are "
            f"{some(train.classes)}, and its attributes {some(named) or 'missing'}. "
            "Give both the same names."
        )
    if others := int(train.group_counts().sum() - counts.sum()):
        note(
            "Training rows left out of train_weighted because their group is not among the "
            f"audited rows: {others:,}."
        )
    return counts
