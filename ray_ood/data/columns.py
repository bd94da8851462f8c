"""Reads a new column as its training column was written: its unit, decimal mark or coding."""

import re
import shlex
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_ood.data.preprocessing import Category, Number, Reading
from ray_ood.tables import Cells, Vocabulary, affirms, label_key
from ray_ood.tables.cells import Origin, is_numeric
from ray_ood.tables.names import Matching, distinct
from ray_ood.tables.numbers import (
    DURATION,
    NUMBER,
    DecimalMark,
    Parsed,
    is_currency,
    is_gap,
    parse_seconds,
    split_units,
)
from ray_ood.tables.values import MISSING

_TICKS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
# The words that `pandas.read_csv` turns into gaps.
_LOST_IN_PANDAS = ("None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "#N/A", "<NA>")
_ANSWERS = ("1", "0", "y", "n", "yes", "no", "t", "f", "true", "false")
_CASES = (str, str.lower, str.upper, str.title, str.capitalize)


def parse_quantities(cells: Cells, column: str, unit: str | None) -> Parsed:
    """A training column, whose cells may carry `unit`."""
    if unit == DURATION:
        return _durations(cells, column)
    return _without(unit, cells, column).parse_numbers(column)


def read_quantities(cells: Cells, column: str, number: Number, reading: Reading) -> np.ndarray:
    """A new column in the training column's unit. A cell in any other unit is refused."""
    unit = reading.units.get(number.column)
    if reading.version == 1:
        parsed = _as_version_1(cells, column)
    elif unit == DURATION:
        parsed = _durations(cells, column)
    else:
        decimal = partial(_decimal_mark, reading, reading.decimals.get(number.column))
        parsed = _without(unit, cells, column).parse_numbers(column, decimal)
        if unit or not number.lenient:
            _check_units(cells, column, parsed.values, number, unit)
    if parsed.wrong.any() and not number.lenient:
        what = "a length of time, such as 1:30:00" if unit == DURATION else "a number"
        raise cells.refusal(column, parsed.wrong, f"It must be {what}. Fix or empty it.")
    cells.refuse_ambiguous(column, parsed)
    return parsed.values


def with_remembered_marks(cells: Cells, reading: Reading) -> Cells:
    """A file that shows no decimal mark has that of a training file with its delimiter."""
    origins = [
        replace(origin, decimal=reading.decimal)
        if reading.decimal and origin.delimiter == reading.delimiter and "?" in origin.decimal
        else origin
        for origin in cells.origins
    ]
    return cells if origins == list(cells.origins) else replace(cells, origins=origins)


def _decimal_mark(reading: Reading, remembered: str | None, origin: Origin) -> DecimalMark:
    own = origin.decimal_mark
    if remembered is None or own.basis == "given":
        return own
    alike = origin.delimiter == reading.delimiter and own.mark == (reading.decimal or own.mark)
    if alike or own.mark == remembered:
        return DecimalMark(remembered, "remembered")
    # Only a file's own cells can show a comma. A point may be no more than its format's habit.
    if own == DecimalMark(",", "shown") and origin.delimiter != reading.delimiter:
        return own
    return DecimalMark(remembered if origin.delimiter == reading.delimiter else own.mark, "doubted")


def _without(unit: str | None, cells: Cells, column: str) -> Cells:
    if unit is None or is_numeric(cells.data[column].type):
        return cells
    text = cells.text(column)
    bare, units, places = split_units(text)
    own = places == units.index(unit) if unit in units else np.zeros(len(cells), bool)
    return cells.rewritten(column, pc.if_else(own, bare, text))


def _check_units(
    cells: Cells, column: str, values: np.ndarray, number: Number, unit: str | None
) -> None:
    kind, low, high = cells.data[column].type, *(number.bounds or (0.0, 0.0))
    if pa.types.is_duration(kind):
        fix = "It is a length of time, and the training column held numbers. Give it as a number."
        raise cells.refusal(column, cells.data[column].is_valid().to_numpy(False), fix)
    units: list[str] = []
    places = np.full(len(cells), -1)
    if not is_numeric(kind):
        units, places = split_units(cells.text(column))[1:]
    allowed = {unit}
    if unit is None:
        # A spreadsheet adds a currency sign to bare amounts, and shows a fraction as a percentage.
        allowed |= {*[u for u in units if is_currency(u)][:1], "%" if high <= 1.5 else None}
    if (other := np.isin(places, [p for p, u in enumerate(units) if u not in allowed])).any():
        trained = f"is in '{unit}'" if unit else "has plain numbers"
        raise cells.refusal(column, other, f"The training column {trained}. Convert the cell.")
    if unit == "%" and (bare := (places < 0) & (np.abs(values) > 2 * max(high, -low))).any():
        raise cells.refusal(column, bare, "The training column holds percentages. Add its % sign.")


def _durations(cells: Cells, column: str) -> Parsed:
    nowhere = np.zeros(len(cells), bool)
    if pa.types.is_duration(kind := cells.data[column].type):
        ticks = cells.data[column].cast(pa.int64()).cast(pa.float64(), safe=False).to_numpy()
        return Parsed(ticks / _TICKS[kind.unit], nowhere, nowhere)
    text = cells.text(column)
    seconds = parse_seconds(text)
    return Parsed(seconds, np.isnan(seconds) & ~is_gap(text), nowhere)


def _as_version_1(cells: Cells, column: str) -> Parsed:
    if not is_numeric(cells.data[column].type):
        cells = cells.rewritten(column, pc.utf8_normalize(cells.text(column), "NFKC"))
    parsed = cells.parse_numbers(column)
    return replace(parsed, values=np.where(np.isfinite(parsed.values), parsed.values, np.nan))


def refuse_words(cells: Cells, column: str, parsed: Parsed) -> None:
    """Refuse a training column of numbers that has a word in it."""
    if parsed.wrong.any():
        name = shlex.quote(column)
        fix = (
            f"The column holds numbers. Fix the cell, or pass --number {name} to treat words as "
            f"missing values, or --category {name}."
        )
        raise cells.refusal(column, parsed.wrong, fix)


def answer(value: str) -> bool | None:
    """A yes or a no, however it is coded. -1 is neither, since it often means unknown."""
    key = label_key(value)
    initials = {"y": True, "t": True, "n": False, "f": False, "-1": None}
    return initials[key] if key in initials else affirms(key)


class CategoryReader:
    """Reads one column, a chunk at a time. With `allow_unseen`, nothing is refused."""

    def __init__(self, feature: Category, matching: Matching, allow_unseen: bool) -> None:
        self.feature, self.allow_unseen = feature, allow_unseen
        self.vocabulary = Vocabulary(feature.values, matching)
        # Whether an earlier chunk showed the training column's coding.
        self._coded_alike = False
        self._converts = matching in ("safe", "ignore_case")
        given = [c for c, value in enumerate(feature.values) if value.casefold() not in MISSING]
        answers = {answer(feature.values[code]): code for code in given[:2]}
        is_binary = set(answers) == {True, False} and len(given) == 2
        self._answers = answers if is_binary and not feature.others else {}
        # The training value that a gap in a DataFrame stands for, if there is one.
        lost = [code for code, value in enumerate(feature.values) if value in _LOST_IN_PANDAS]
        self._gap = lost[0] if self._converts and len(lost) == 1 and not feature.gaps else -1
        # For each number, the codes of the values that spell it, such as `07` or `1.10`.
        self._spellings: dict[str, list[int]] = {}
        for code, value in enumerate(feature.values):
            if matching != "loose" and re.fullmatch(r"\d+(\.\d+)?", value):
                self._spellings.setdefault(label_key(value), []).append(code)

    def read(self, cells: Cells, column: str) -> tuple[np.ndarray, Counter[tuple[str, str]]]:
        """Each row's code, and the number of rows of each spelling that was read as another."""
        texts, places = distinct(cells.text(column))
        rows = np.bincount(places[places >= 0], minlength=len(texts))
        typed = is_numeric(cells.data[column].type)
        found = [self._code(text, typed) for text in texts]
        if not self.allow_unseen:
            known = np.array(found, int) != Vocabulary.UNKNOWN
            doubtful, fix = self._doubts(texts, known, rows, typed)
            if doubtful.any():
                fix += f", or pass --allow-unseen {shlex.quote(column)} to score them as they are."
                raise cells.refusal(column, np.append(doubtful, False)[places], fix)
        values = [*self.feature.values, ""]
        joins = {
            (text, values[code]): count
            for text, code, count in zip(texts, found, rows.tolist(), strict=True)
            if code != Vocabulary.UNKNOWN and text != values[code]
        }
        gap = -1 if any(origin.delimiter for origin in cells.origins) else self._gap
        if gap >= 0 and (places < 0).any():
            joins["", values[gap]] = int((places < 0).sum())
        return np.array([*found, gap], np.int64)[places], Counter(joins)

    def spellings(self) -> dict[str, int]:
        """The codes of the values' common spellings, for a reader that can only look cells up."""
        stems = [*self.feature.values, *self._spellings, *MISSING, *_LOST_IN_PANDAS, *_ANSWERS]
        cased = [spell(stem) for stem in stems for spell in _CASES]
        texts = dict.fromkeys(text + end for text in cased for end in ("", ".", ".0"))
        # pandas reads `02134` as a number, and a graph trims no no-break space.
        codes = {text: self._code(text, typed=True) for text in texts}
        codes |= {
            padded: codes[v]
            for v in self.feature.values
            for padded in (f"{v}\xa0", f"\xa0{v}")
            if v in codes
        }
        # onnxruntime turns a DataFrame's gaps into these words.
        gaps = dict.fromkeys(("nan", "None", "<NA>"), self._gap)
        return gaps | {text: code for text, code in codes.items() if code != Vocabulary.UNKNOWN}

    def _code(self, text: str, typed: bool) -> int:
        if (code := self.vocabulary.code(text)) >= 0:
            return code
        if self._converts and self.feature.gaps and text.casefold() in MISSING:
            return -1
        # A typed number cannot keep the zeros of `07`, so their absence says nothing.
        if typed and len(spellings := self._spellings.get(label_key(text), [])) == 1:
            return spellings[0]
        return self._answers.get(answer(text), code) if self._answers else code

    def _doubts(
        self, texts: list[str], known: np.ndarray, rows: np.ndarray, typed: bool
    ) -> tuple[np.ndarray, str]:
        """Which of `texts` look like training values under other names, and what to do."""
        values = self.feature.values
        if typed:
            alike = [self._spellings.get(label_key(text), []) for text in texts]
            if several := next((codes for codes in alike if len(codes) > 1), None):
                return np.array([len(codes) > 1 for codes in alike]), (
                    f"Training had both '{values[several[0]]}' and '{values[several[1]]}', which "
                    "a number cannot tell apart. Give the column as text"
                )
        if known.all() or not values:
            self._coded_alike |= bool(known.any())
            return np.zeros(len(texts), bool), ""
        fix = f"Training had values such as '{values[0][:40]}'. Write the column as in training"
        if (lost := self._without_zeros(texts) & ~known).any():
            return lost, f"It seems to have lost its leading zeros. {fix}"
        # Beside a 2 or a -1, a 1 may mean either yes or no.
        if self._answers and self.vocabulary.matching != "loose":
            numbers = np.array([bool(NUMBER.fullmatch(text)) for text in texts])
            if (numbers & ~known).any():
                return numbers & ~known, fix
        self._coded_alike |= bool(rows[known].sum() >= rows[~known].sum())
        unseen = [text for text, is_known in zip(texts, known, strict=True) if not is_known]
        recoded = not self._coded_alike and _is_recoded(self.feature, unseen, bool(known.any()))
        return ~known & recoded, fix

    def _without_zeros(self, texts: list[str]) -> np.ndarray:
        """Which texts are padded training codes, where a spreadsheet took off every padding."""
        widths = {len(self.feature.values[codes[0]]) for codes in self._spellings.values()}
        if len(widths) != 1 or any(re.match(r"0\d", text) for text in texts):
            return np.zeros(len(texts), bool)
        return np.array([text.isdigit() and text in self._spellings for text in texts])


def _is_recoded(feature: Category, unseen: list[str], some_known: bool) -> bool:
    """Whether unseen values look like the training values under other names.

    So do `M` and `F` for `Male` and `Female`, and `1` and `2` for words.
    """
    known = [label_key(value) for value in feature.values]
    new = [label_key(text) for text in unseen]
    if not any(map(NUMBER.fullmatch, known)) and all(map(NUMBER.fullmatch, new)):
        return True
    if set(new) <= {"true", "false"}:
        return True
    if feature.others:
        return False
    if len(new) == 1:
        pairs = [sorted((new[0], name), key=len) for name in known]
        return len(known) <= 3 and any(len(word) > 3 and short == word[0] for short, word in pairs)
    shortened = all(any(k.startswith(n) or n.startswith(k) for k in known) for n in new)
    return shortened or (len(new) == len(known) and not some_known)
