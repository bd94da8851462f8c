"""Reads dates and times as people spell them, into days since 1970 in UTC.

A cell's shape chooses its format. Left to choose by itself, pandas would take
`Marketing 2024` and `1.5` for dates, and decide the order of day and month cell by cell.
"""

import datetime
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_ood.tables.cells import Cells
from ray_ood.tables.names import distinct
from ray_ood.tables.numbers import INFINITY, Parsed, is_gap, matches, parse_seconds

_MONTH_NAMES = (
    "jan january januar janvier janv enero",
    "feb february februar février févr febrero",
    "mar march märz mär mrz mars marzo",
    "apr april avril avr abril",
    "may mai mayo",
    "jun june juni juin junio",
    "jul july juli juillet juil julio",
    "aug august août agosto",
    "sep sept september septembre septiembre",
    "oct october oktober okt octobre octubre",
    "nov november novembre noviembre",
    "dec december dezember dez décembre déc diciembre",
)
_MONTHS = {name: n + 1 for n, names in enumerate(_MONTH_NAMES) for name in names.split()}
# Hours ahead of UTC. Where an abbreviation has several meanings, this is the commonest.
_ZONES = {
    **{"": 0, "z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2},
    **{"eet": 2, "eest": 3, "msk": 3, "ist": 5.5, "sgt": 8, "hkt": 8, "awst": 8, "jst": 9},
    **{"kst": 9, "aest": 10, "aedt": 11, "nzst": 12, "nzdt": 13, "brt": -3, "edt": -4, "est": -5},
    **{"cdt": -5, "cst": -6, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8, "akst": -9, "hst": -10},
}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_CELL = (
    rf"^{_WEEKDAY}(?P<date>[\pL\d][\pL\d ,./-]{{3,28}}?)"
    r"(?:(?:[t ,:]+|,? at )(?P<clock>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?P<half>[ap]m)?"
    rf" ?(?P<zone>{'|'.join(filter(None, _ZONES))})? ?(?P<offset>[+-]\d\d(?::?\d\d)?)?)?$"
)
_NAME, _DAY, _YEAR = r"([^\W\d]{3,})\.?", r"(\d\d?)(?:st|nd|rd|th)?", r"(\d{4}|\d\d)"
# Each shape with the order of its fields; the second order holds where the month comes first.
_SHAPES = [
    (re.compile(shape), orders.split())
    for shape, orders in (
        (r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", "Ymd"),
        (rf"(\d\d?)[/-](\d\d?)[/-]{_YEAR}", "dmY mdY"),
        (rf"(\d\d?)\. ?(\d\d?)\. ?{_YEAR}", "dmY"),
        (rf"{_DAY}\.?[ /-]?{_NAME}[ ,/-]*{_YEAR}", "dmY"),
        (rf"{_NAME} {_DAY},? {_YEAR}", "mdY"),
        (rf"(\d{{4}})[ /-]{_NAME}[ /-](\d\d?)", "Ymd"),
        (r"((?:19|20)\d\d)([01]\d)([0-3]\d)", "Ymd"),
        (r"(\d{4})年(\d\d?)月(\d\d?)日", "Ymd"),
        (r"(\d{4})-(\d\d)", "Ym"),
        (r"((?:19|20)\d\d)/(\d\d)", "Ym"),
        (r"(\d\d?)/((?:19|20)\d\d)", "mY"),
        (rf"{_NAME}[ -](\d{{4}})", "mY"),
    )
]
# Excel counts days from this one, and writes the count when a cell loses its format.
_EXCEL_EPOCH = -25569


@dataclass(frozen=True)
class Dates(Parsed):
    """`order` is the one that the column's own values show, if they need one and show one."""

    order: str | None = None
    # Whether some value that reads both ways took the order that was given.
    assumed: bool = False
    # The earliest year that two digits were taken to mean, if some year had only two.
    first_year: int | None = None


def parse_dates(
    cells: Cells,
    column: str,
    order: str | None,
    serials: bool = False,
    first_year: int | None = None,
) -> Dates:
    """`03/04/2024` follows the rest of its file's column; where that settles nothing, `order`.

    A year of two digits lies in the hundred years from `first_year`, or else follows its column.
    """
    text, values = cells.text(column), np.empty(len(cells))
    ambiguous = np.zeros(len(cells), bool)
    encoded = pc.utf8_lower(text.fill_null("")).dictionary_encode()
    spelt, places = encoded.dictionary, encoded.indices.to_numpy()
    both, first_year = _readings(spelt, first_year)
    day_first, month_first = both[:, places]
    shown, assumed = None, False
    # Each part's rows lie together.
    edges = [0, *np.flatnonzero(np.diff(cells.parts)) + 1, len(cells)]
    for rows in map(slice, edges, edges[1:]):
        readings = {"day-first": day_first[rows], "month-first": month_first[rows]}
        lost = {name: np.isnan(days).sum() for name, days in readings.items()}
        own = min(lost, key=lost.__getitem__) if len(set(lost.values())) > 1 else None
        either = np.abs(day_first[rows] - month_first[rows]) > 0
        # One or two odd cells do not overrule `order` for many others. They are wrong themselves.
        odd = max(lost.values()) - min(lost.values())
        if order and own != order and odd <= 2 and either.sum() > 3 * odd:
            own = None
        values[rows], shown = readings[own or order or "day-first"], own or shown
        if not own:
            ambiguous[rows] = either
    if order:
        assumed, ambiguous = bool(ambiguous.any()), np.zeros_like(ambiguous)
    if serials and (counts := matches(spelt, r"^[1-7]\d{4}([.,]\d+)?$")[places]).any():
        written = pc.replace_substring(text.filter(counts), ",", ".")
        values[counts] = written.cast(pa.float64()).to_numpy() + _EXCEL_EPOCH
    # MySQL writes zeros for a date that is not there.
    gaps = is_gap(spelt) | matches(spelt, f"{INFINITY}|^0000-00-00")
    wrong = np.isnan(values) & ~gaps[places]
    return Dates(values, wrong, ambiguous, None, shown, assumed, first_year)


def _readings(text: pa.Array, first_year: int | None) -> tuple[np.ndarray, int | None]:
    """The days if `03/04` names the day first, and if it names the month first."""
    # Unix and Java put the year after the time: `Mar 4 10:00:00 EST 2024`.
    year_last = r"( \d\d:\d\d:\d\d(?: [a-z]+| [+-]\d{4})?)( \d{4})$"
    text = pc.replace_substring_regex(text, year_last, r"\2\1")
    date, clock, half, zone, offset = pc.extract_regex(text, _CELL).flatten()
    dates, places = distinct(date)
    fields = [_fields(date) for date in dates]
    if not any(fields):
        return np.full((2, len(text)), np.nan), None
    short = [int(f[0]["Y"]) for f in fields if f and len(f[0]["Y"]) == 2]
    first_year = (first_year or _first_year(short)) if short else None
    days = np.empty((2, len(dates) + 1))
    for row, order in enumerate((0, -1)):
        days[row] = [_day(f[order], first_year or 0) if f else np.nan for f in [*fields, []]]
    seconds = _seconds(clock, half, zone, offset) if matches(clock, ".").any() else 0
    return (days[:, places] * 86400 + seconds) / 86400, first_year


def _fields(date: str) -> list[dict[str, str]]:
    """A date's year, month and day, for each order that its shape allows."""
    for shape, orders in _SHAPES:
        if found := shape.fullmatch(date):
            each = [dict(zip(order, found.groups(), strict=True)) for order in orders]
            return each if each[0]["m"].isdigit() or each[0]["m"] in _MONTHS else []
    return []


def _day(fields: dict[str, str], first_year: int) -> float:
    """Days since 1970, or NaN for a date that no calendar has."""
    year = int(fields["Y"])
    if len(fields["Y"]) == 2:
        year = first_year + (year - first_year) % 100
    try:
        month = int(_MONTHS.get(fields["m"], fields["m"]))
        date = np.datetime64(f"{year:04}-{month:02}-{int(fields.get('d', 1)):02}", "D")
    except ValueError:
        return np.nan
    return float(date.astype(np.int64))


def _first_year(short_years: list[int]) -> int:
    """The hundred years in which a column's years lie closest together, and not far ahead."""
    now, years = datetime.date.today().year, np.unique(short_years)
    gaps = np.diff(years, append=years[0] + 100)
    if (gap := int(gaps.max())) <= 3:
        return now - 99
    first = now + 3 - (now + 3 - int(years[(gaps.argmax() + 1) % len(years)])) % 100
    if first + (100 - gap) / 2 > now + 15:
        first -= 100
    return first - gap // 2


def _seconds(clock: pa.Array, half: pa.Array, zone: pa.Array, offset: pa.Array) -> np.ndarray:
    """The time of day in UTC."""
    seconds = np.where(matches(clock, "."), parse_seconds(pc.replace_substring(clock, ",", ".")), 0)
    seconds = np.where(seconds < 25 * 3600, seconds, np.nan)
    on_a_dial = seconds % (12 * 3600) + 12 * 3600 * matches(half, "p")
    seconds = np.where(matches(half, "m"), on_a_dial, seconds)
    zones, places = distinct(zone)
    seconds -= 3600 * np.array([*map(_ZONES.get, zones), 0])[places]
    offsets, places = distinct(offset)
    ahead = [
        int(f"{o[0]}1") * (int(o[1:3]) * 60 + int(o[3:].lstrip(":") or 0)) if o else 0
        for o in offsets
    ]
    result: np.ndarray = seconds - 60 * np.array([*ahead, 0])[places]
    return result


def shorten_months(text: pa.Array) -> pa.Array:
    """Each word as its first three letters. Models of format 1 know a month by those alone."""
    months = "|".join(names[:3] for names in _MONTH_NAMES)
    return pc.replace_substring_regex(text, f"(?i)({months})[a-z]+", r"\1")
