"""Fits each input column's code to the training rows.

The codes are saved with every model, so they hold no value that only a few people have.
"""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_ood.data.columns import parse_quantities, refuse_words
from ray_ood.data.features import RARE_OR_UNSEEN, Encoder, Values, read_dates, split_words
from ray_ood.data.preprocessing import (
    READING_VERSION,
    Category,
    Cycle,
    Date,
    Feature,
    Number,
    Reading,
    Words,
)
from ray_ood.ingest.kinds import FEW, Kind, find_units
from ray_ood.ingest.knots import fit_numbers
from ray_ood.tables import Cells, Coding, affirms, header_key
from ray_ood.tables.names import distinct
from ray_ood.tables.numbers import DURATION, is_currency, matches, split_units
from ray_ood.tables.values import vocabulary_of

_MOST_VALUES, _MOST_WORDS = 200, 500
# How many rows or entities must share a value that is stored, and one among rare values.
_COMMON, _COMMON_AMONG_RARE = 5, 10
# An email address or a phone number points at a person, however many rows hold it.
_CONTACT = r"\S+@\S+\.\w+|(\+\d{1,3}[ .-]?)?\(?\b\d{3}\)?[ .-]\d{3}[ .-]\d{4}\b|\+\d[\d .-]{7,}\d"
# Excel's counts of days from 1970 to 2050.
_SERIAL_DAYS = (25_569, 55_153)


@dataclass
class FittedColumns:
    """`accounts` says what was done with each column, and `remarks` what was odd in other rows."""

    features: list[Feature]
    reading: Reading
    accounts: dict[str, str]
    remarks: list[str]
    warnings: list[str]
    # Each column of numbers or dates as it was read, even if it got no feature.
    numbers: dict[str, np.ndarray]
    _encoder: Encoder
    _read: list[Values]

    @property
    def values(self) -> dict[str, np.ndarray | None]:
        """Each feature's numbers, days or codes for all rows; None for a text."""
        pairs = zip(self.features, self._read, strict=True)
        return {f.column: None if isinstance(f, Words) else values for f, values in pairs}

    @property
    def width(self) -> int:
        return int(self._encoder.width)

    @property
    def batch_rows(self) -> int:
        return self._encoder.batch_rows

    def encode(self, rows: np.ndarray) -> np.ndarray:
        return self._encoder.encode(self._read, rows)


def fit_features(
    cells: Cells,
    train: np.ndarray,
    kinds: Mapping[str, Kind],
    *,
    coding: Coding,
    lenient: Collection[str] = (),
    dates: str | None = None,
    entities: np.ndarray | None = None,
    all_columns: Sequence[str] = (),
    numbers: Mapping[str, np.ndarray] | None = None,
) -> FittedColumns:
    """Fit a code to each column of numbers, dates, categories or text.

    In the columns of `lenient`, a word is a gap. `dates` is the order of day and month, and
    `entities` has a code for each row. `numbers` are the numbers and dates, if they have been read.
    """
    owners = np.arange(len(train)) if entities is None else entities[train]
    fitter = _Fitter(cells, train, len(kinds), np.unique(owners, return_inverse=True)[1], coding)
    # By name, so that the order of a file's columns does not matter.
    columns = sorted(kinds, key=lambda column: (header_key(column), column))
    if numbers is None:
        numbers = fitter.read_numbers({column: kinds[column] for column in columns}, lenient, dates)
    fitter.read |= numbers
    trained = {column: values[train] for column, values in numbers.items()}
    codes = fit_numbers(trained, 512 // max(1, len(kinds)), fitter.common_rows, lenient)
    features: list[Feature] = []
    for column in columns:
        feature: Feature
        if kinds[column] == "number":
            feature = codes[column]
        elif kinds[column] == "date":
            feature = Date(column=column, days=codes[column], cycles=_cycles(trained[column]))
        else:
            feature = fitter.words(column) if kinds[column] == "text" else fitter.category(column)
        if feature.width:
            features.append(feature)
        elif isinstance(feature, Number | Date):
            fitter.accounts[column] = "left out: it is the same in every training row"
        else:
            fitter.accounts[column] = "left out: too few rows share any of its values"
    names = [feature.column for feature in features]
    reading = fitter.reading(names, all_columns)
    encoder = Encoder(features, reading, allow_unseen=names)
    read = [
        encoder.categories(f, cells, f.column) if isinstance(f, Category) else fitter.read[f.column]
        for f in features
    ]
    encoder.count_odd_numbers(cells, names, read)
    # A column's account has counted its rare values already.
    remarks = [line for line in encoder.surprises.lines() if RARE_OR_UNSEEN not in line]
    return FittedColumns(
        features, reading, fitter.accounts, remarks, fitter.warnings, dict(numbers), encoder, read
    )


def lookalikes(inputs: Sequence[str], all_columns: Sequence[str]) -> list[str]:
    """The columns whose names differ from another input's only in spelling."""
    spellings: dict[str, set[str]] = {}
    for column in inputs:
        spellings.setdefault(header_key(column), set()).add(column)
    return [
        column for column in all_columns if spellings.get(header_key(column), {column}) - {column}
    ]


@dataclass
class _Fitter:
    """`columns` counts the table's inputs: the more there are, the fewer features each gets.

    `owners` numbers the entity of each training row.
    """

    cells: Cells
    train: np.ndarray
    columns: int
    owners: np.ndarray
    coding: Coding
    accounts: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    read: dict[str, Values] = field(default_factory=dict)
    # By the field of `Reading`, what each column showed of the way it is written.
    spelt: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.people = int(self.owners.max()) + 1
        # With repeated measurements, this many rows make about `_COMMON` entities.
        self.common_rows = self._common(_COMMON) * len(self.train) // self.people

    def _common(self, wanted: int) -> int:
        """A small table asks for less, or it would have no categories at all."""
        return min(wanted, max(2, self.people // 20))

    def _remember(self, what: str, column: str, value: object) -> None:
        if value:
            self.spelt.setdefault(what, {})[column] = value

    def reading(self, inputs: Sequence[str], all_columns: Sequence[str]) -> Reading:
        origin = self.cells.origins[self.cells.parts[self.train[0]]]
        return Reading.model_validate(
            self.spelt
            | {
                "version": READING_VERSION,
                "delimiter": origin.delimiter,
                "decimal": None if "?" in origin.decimal else origin.decimal,
                "lookalikes": lookalikes(inputs, all_columns),
            }
        )

    def read_numbers(
        self, kinds: Mapping[str, Kind], lenient: Collection[str], dates: str | None
    ) -> dict[str, np.ndarray]:
        plain = self.cells.plain_numbers([column for column in kinds if kinds[column] == "number"])
        for column, kind in kinds.items():
            if kind == "number":
                self.read_number(column, plain.get(column), column in lenient)
            elif kind == "date":
                self.read_date(column, dates)
        return dict(self.read)

    def read_number(self, column: str, values: np.ndarray | None, lenient: bool) -> None:
        unit, words = None, 0
        if values is None:
            unit = self._unit(column, lenient)
            parsed = parse_quantities(self.cells, column, unit)
            if not lenient:
                refuse_words(self.cells, column, parsed)
            self.cells.refuse_ambiguous(column, parsed)
            self._remember("units", column, unit)
            self._remember("decimals", column, parsed.mark)
            values, words = parsed.values, int(parsed.wrong.sum())
        self.read[column], known = values, values[self.train]
        known = np.where(np.isinf(known), np.nan, known)
        low, high = float(np.fmin.reduce(known)), float(np.fmax.reduce(known))
        account = f"number from {low:.10g} to {high:.10g}"
        if unit:
            shown = {DURATION: "seconds", "%": "percentages, where 1 is 100%"}
            account += f", in {shown.get(unit, unit)}"
        elif _SERIAL_DAYS[0] <= low and high <= _SERIAL_DAYS[1]:
            account += f" (if these are Excel's counts of days, pass --date '{column}')"
        account += _gaps(np.isnan(values))
        self.accounts[column] = account + (f"; {words:,} word(s) taken for gaps" if words else "")

    def _unit(self, column: str, lenient: bool) -> str | None:
        """A column's one unit. With several, `lenient` takes currencies at their face value."""
        units = find_units(self.cells.only(column), column)
        if units in ([], [DURATION]):
            return next(iter(units), None)
        text = self.cells.text(column)
        _, found, places = split_units(text)
        others = (places >= 0) & (places != found.index(units[0]))
        if units[0] == "%":  # Beside `5%`, a bare `0.07` is a fraction, but `7` may not be.
            others |= (places < 0) & matches(text, r"^[+-]?([2-9]|[1-9]\d)")
            if units == ["%"] and others.sum() > (places >= 0).sum() and not lenient:
                fix = "The column's other cells are plain numbers. Write them all alike."
                raise self.cells.refusal(column, places >= 0, fix)
        if not others.any():
            return units[0]
        if lenient:
            return None if all(map(is_currency, units)) else units[0]
        name = shlex.quote(column)
        what = "currencies" if all(map(is_currency, units)) else "units"
        fix = (
            f"Its other cells are in '{units[0]}', so the column mixes {what}. Convert them to "
            f"one, or pass --category {name} or --drop {name}."
        )
        raise self.cells.refusal(column, others, fix)

    def read_date(self, column: str, order: str | None) -> None:
        dates = read_dates(self.cells, column, order, None)
        self.read[column], known = dates.values, dates.values[self.train]
        if not len(known := known[~np.isnan(known)]):
            return
        kept = _cycles(known)
        first, last = np.floor([known.min(), known.max()]).astype(int).astype("datetime64[D]")
        account = f"date from {first} to {last}"
        account += f", and its place in the {', '.join(kept)}" if kept else ""
        self.accounts[column] = account + _gaps(np.isnan(dates.values))
        middle = 1970 + int(np.quantile(known, [0.05, 0.95]).mean() / 365.25)
        self._remember("dates", column, dates.order or order)
        self._remember("first_years", column, dates.first_year or max(middle - 50, 1000))

    def category(self, column: str) -> Category:
        everywhere, matching = self.cells.text(column), self.coding.matching(column)
        text = everywhere.take(self.train)
        vocabulary = vocabulary_of(self.cells.only(column).take(self.train), text, matching)
        codes = vocabulary.codes(text)
        counts = self._owners_of(codes[codes >= 0], np.flatnonzero(codes >= 0), len(vocabulary))
        common = counts >= self._common(_COMMON)
        # Where most values are rare, as names are, a few reach that count by chance.
        if counts[common].sum() < counts.sum() / 2:
            common = counts >= self._common(_COMMON_AMONG_RARE)
        if len(vocabulary) == 2 and None not in map(affirms, vocabulary.names):
            common[:] = True
        common &= ~matches(pa.array(vocabulary.names, pa.string()), _CONTACT)
        most = min(_MOST_VALUES, max(8, 10_000 // self.columns), int(common.sum()))
        kept = np.sort(np.argsort(-counts * common, kind="stable")[:most])
        self._remember("matching", column, matching != "safe" and matching)
        account = f"category of {len(vocabulary):,} values"
        if rest := len(vocabulary) - most:
            account += f"; {rest:,} rare one(s) share a feature"
        self.accounts[column] = account + _gaps(everywhere.is_null().to_numpy(False))
        self._name_currencies(column, text.unique().drop_null())
        return Category(
            column=column,
            values=[vocabulary.names[code] for code in kept],
            others=bool(rest and (most or text.null_count)),
            gaps=bool(text.null_count),
        )

    def _name_currencies(self, column: str, values: pa.Array) -> None:
        if matches(values, r"\p{Sc}").any():
            units = [unit for unit in split_units(values)[1][:FEW] if is_currency(unit)]
            if len(units) > 1:
                self.warnings.append(
                    f"{column} mixes the currencies {', '.join(sorted(units))}, so its amounts are "
                    "read as categories. Convert them to one currency to make it a number."
                )

    def words(self, column: str) -> Words:
        self.read[column] = self.cells.text(column)
        step = -(-len(self.train) // 100_000)
        text = pc.replace_substring_regex(self.read[column].take(self.train[::step]), _CONTACT, " ")
        words, rows = split_words(text)
        names, places = distinct(words)
        counts = self._owners_of(places, rows * step, len(names))
        counts[matches(pa.array(names, pa.string()), r"^$|\d{5}")] = 0
        ranked = sorted(zip(-counts, names, strict=True))[:_MOST_WORDS]
        kept = sorted(word for count, word in ranked if -count >= self._common(_COMMON_AMONG_RARE))
        self.accounts[column] = (
            f"text, as its {len(kept)} commonest words; --text gives it to a language model"
        )
        return Words(column=column, words=kept)

    def _owners_of(self, codes: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
        """How many entities have each code, given the codes of some training rows."""
        return np.bincount(
            np.unique(self.owners[rows] * size + codes) % max(1, size), minlength=size
        )


def _cycles(days: np.ndarray) -> list[Cycle]:
    """A cycle that the training rows go round less than twice would only repeat the trend."""
    if not len(known := days[~np.isnan(days)]):
        return []
    span, has_times = np.ptp(known), (known % 1).any()
    wanted: dict[Cycle, bool] = {"year": span > 730, "week": span > 14, "day": has_times}
    return [cycle for cycle in wanted if wanted[cycle]]


def _gaps(gaps: np.ndarray) -> str:
    return f"; {count:,} gap(s)" if (count := np.count_nonzero(gaps)) else ""
