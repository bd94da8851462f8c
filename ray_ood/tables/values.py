"""Reads the columns that say what a row is: its label, its attributes and its environment."""

import json
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_ood.errors import UserError
from ray_ood.tables.arrow_types import CLASSES
from ray_ood.tables.cells import Cells
from ray_ood.tables.names import Matching, Vocabulary, affirms, distinct, label_key
from ray_ood.tables.numbers import NUMBER

# What R, pandas, databases, Excel and the UCI files write for a value that is not there.
MISSING = ("na", "n/a", "nan", "<na>", "null", "#n/a", "\\n", "?")
# In the metadata of a derived column, the name of the column that it was derived from.
SOURCE_COLUMN = b"ray_ood.source_column"
# Two codings of yes and no, which meet where tables from different programs were joined.
_CODINGS = ((("1", "true"), ("0", "false")), (("y", "yes"), ("n", "no")))


@dataclass(frozen=True)
class Coding:
    """The flags `--unknown`, `--exact` and `--ignore-case`. Columns are spelt as in the table."""

    unknown: Sequence[str] = ()
    exact: Collection[str] = ()
    ignore_case: Collection[str] = ()

    def __post_init__(self) -> None:
        if both := [column for column in self.exact if column in self.ignore_case]:
            raise UserError(f"Give {both[0]} only one of --exact and --ignore-case.")

    def matching(self, column: str) -> Matching:
        if column in self.exact:
            return "exact"
        return "ignore_case" if column in self.ignore_case else "safe"


@dataclass(frozen=True)
class Coded:
    """`codes` has each row's place in the vocabulary, or -1 where its value is unknown."""

    vocabulary: Vocabulary
    codes: np.ndarray
    notes: list[str]


def class_names(field: pa.Field) -> list[str] | None:
    """The names that a column's integers stand for, if its file gives them."""
    stored = (field.metadata or {}).get(CLASSES)
    return json.loads(stored) if stored else None


def unlabelled(cells: Cells, column: str, coding: Coding) -> np.ndarray:
    """Which rows have no label."""
    text = _known_text(cells, column, coding, is_label=True)
    rows: np.ndarray = text.is_null().to_numpy(False)
    return rows


def read_label(cells: Cells, column: str, coding: Coding) -> Coded:
    """The classes. Where the file names them, they keep the file's order."""
    text = _known_text(cells, column, coding, is_label=True)
    return _code(cells, column, text, coding)


def read_attribute(cells: Cells, columns: Sequence[str], coding: Coding) -> Coded:
    """The intersection of `columns`, which is unknown where any of them is.

    One column's values keep their names. Several read `sex=Female, race=White`.
    """
    if not columns:
        return Coded(Vocabulary([]), np.full(len(cells), -1), [])
    each = [_code(cells, c, _known_text(cells, c, coding, is_label=False), coding) for c in columns]
    if len(each) == 1:
        return each[0]
    codes = np.stack([coded.codes for coded in each])
    known = np.flatnonzero((codes >= 0).all(axis=0))
    first, joint = known[:0], np.zeros(len(known), np.int64)
    for coded, own in zip(each, codes[:, known], strict=True):
        _, first, joint = np.unique(joint * len(coded.vocabulary) + own, True, True)
    titles = [_title(cells.data.schema.field(column)) for column in columns]
    names = [
        ", ".join(f"{t}={v.vocabulary.names[k]}" for t, v, k in zip(titles, each, row, strict=True))
        for row in codes[:, known[first]].T
    ]
    result = np.full(len(cells), -1)
    result[known] = joint
    return Coded(Vocabulary(names), result, [note for coded in each for note in coded.notes])


def read_weights(cells: Cells, column: str) -> np.ndarray:
    weights = cells.numbers(column)
    if (wrong := ~(weights >= 0)).any():
        raise cells.refusal(column, wrong, "A weight must be a finite number, and not negative.")
    if not weights.any():
        raise UserError(f"Every weight in {column} is 0. Name another column.")
    return weights


def _title(field: pa.Field) -> str:
    return str((field.metadata or {}).get(SOURCE_COLUMN, b"").decode() or field.name)


def vocabulary_of(cells: Cells, text: pa.Array, matching: Matching) -> Vocabulary:
    """The values of `text`, which has a row for each of `cells`."""
    edges = [0, *np.flatnonzero(np.diff(cells.parts)) + 1, len(cells)]
    # Rows that were joined from several tables do not lie together, and count as one file's.
    edges = edges if len(edges) <= len(cells.origins) + 1 else [0, len(cells)]
    return Vocabulary.of(*(text[part] for part in map(slice, edges, edges[1:])), matching=matching)


def _code(cells: Cells, column: str, text: pa.Array, coding: Coding) -> Coded:
    if names := class_names(cells.data.schema.field(column)):
        present = set(distinct(text)[0])
        vocabulary = Vocabulary([name for name in dict.fromkeys(names) if name in present])
        return Coded(vocabulary, vocabulary.codes(text), [])
    vocabulary = vocabulary_of(cells, text, coding.matching(column))
    if vocabulary.unsure:
        first, second = vocabulary.unsure[0][:2]
        name = shlex.quote(column)
        raise UserError(
            f"{column} holds both '{first[:40]}' and '{second[:40]}', which may be one value or "
            f"two. Pass --exact {name} to keep them apart, or --ignore-case {name} to join them."
        )
    keys = {label_key(name): name for name in vocabulary.names[:5]}
    for coded in _CODINGS if column not in coding.exact else ():
        twice = [pair for pair in coded if set(pair) <= keys.keys()]
        if twice and keys.keys() <= {*coded[0], *coded[1]}:
            raise UserError(
                f"{column} holds both '{keys[twice[0][0]]}' and '{keys[twice[0][1]]}'. Write them "
                f"alike, or pass --exact {shlex.quote(column)} if they really differ."
            )
    return Coded(vocabulary, vocabulary.codes(text), vocabulary.joins(column, text))


def _known_text(cells: Cells, column: str, coding: Coding, is_label: bool) -> pa.Array:
    """A column as text, which is null where the value is unknown."""
    text = cells.text(column)
    values = distinct(text)[0]
    told = Vocabulary(coding.unknown, coding.matching(column))
    unknown = [value for value in values if told.code(value) >= 0] if len(told) else []
    field = cells.data.schema.field(column)
    if names := class_names(field):
        unknown = [] if SOURCE_COLUMN in field.metadata else unknown
        numbers = pa.array([str(number) for number in range(len(names))], text.type)
        places = pc.index_in(text, numbers)
        wrong = places.is_null().to_numpy(False) & ~_among(text, [*unknown, "-1", None])
        if wrong.any():
            raise cells.refusal(column, wrong, f"The file names only {len(names)} classes.")
        named = pa.array(names, text.type).take(places)
        return pc.if_else(_among(text, unknown) | _among(named, coding.unknown), None, named)
    if column not in coding.exact:
        unknown += _missing_words([v for v in values if v not in unknown], column, is_label)
    return pc.if_else(_among(text, unknown), None, text) if unknown else text


def _among(text: pa.Array, values: Sequence[str | None]) -> np.ndarray:
    found: np.ndarray = pc.is_in(text, pa.array(values, text.type)).to_numpy(False)
    return found


def _missing_words(values: list[str], column: str, is_label: bool) -> list[str]:
    """The values that stand for a gap. `NA` does beside 0 and 1, but not beside `EU`."""
    words = [value for value in values if value.casefold() in MISSING]
    others = [value for value in values if value.casefold() not in MISSING]
    if not words or all(affirms(v) is not None or NUMBER.fullmatch(v) for v in others):
        return words
    # An attribute's `NA` makes a group of its own, so no row is lost by keeping it.
    if not is_label:
        return []
    # Sodium, or the `null` beside `alternative`. R writes `NA`, and databases write `NULL`.
    words = [word for word in words if word not in ("Na", "Nan", "Null")]
    doubtful = [word for word in words if label_key(word) in ("na", "null")]
    if "?" in words and any(re.fullmatch(r"[.,;:!]+", value) for value in others):
        words.remove("?")  # It is one of the punctuation marks.
    symbols = all(re.fullmatch(r"[A-Z]{2,5}", value) for value in others)
    if doubtful and (symbols or doubtful != [word for word in doubtful if word.isupper()]):
        raise UserError(
            f"In the label {column}, '{doubtful[0]}' may be a class or a missing label. Pass "
            f"--exact {shlex.quote(column)} if it is a class, or --unknown {doubtful[0]} to leave "
            "those rows out."
        )
    return words
