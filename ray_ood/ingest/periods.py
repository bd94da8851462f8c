"""`--time` and `--time-order`: the latest rows are held out, and periods are the environments."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ray_ood.data.features import read_dates
from ray_ood.errors import UserError
from ray_ood.ingest.options import TableOptions, flag
from ray_ood.ingest.splits import SPLITS, Splits
from ray_ood.tables import Cells
from ray_ood.tables.arrow_types import CLASSES

# Validation is one period, so that a search selects by its groups or classes as usual.
_PERIODS = {"train": 4, "validation": 1, "test": 3}


def split_by_time(cells: Cells, options: TableOptions) -> tuple[Splits, Cells, TableOptions]:
    """The splits, and the cells and options with a column of periods as their environment."""
    _refuse_other_splits(options)
    times, is_date = _read_times(cells, options)
    codes = _cut(times, np.array(options.shares))
    if len(np.unique(codes)) < len(SPLITS):
        raise UserError(
            f"The rows have only {len(np.unique(times))} different time(s), too few for training, "
            "validation and test. Name a finer column with --time."
        )
    order = f"in order of {options.time}" if options.time else "in the order of the rows"
    splits = Splits(SPLITS, codes, f"{order}, with the latest rows in test", by_time=True)
    if options.environment:
        return splits, cells, options

    period, names = np.zeros(len(cells), np.int64), list[str]()
    for code, split in enumerate(SPLITS):
        rows = np.flatnonzero(codes == code)
        parts = _cut(times[rows], np.ones(_PERIODS[split]))
        for own in (rows[parts == part] for part in np.unique(parts)):
            period[own] = len(names)
            names.append(f"period {len(names) + 1} ({_span(times[own], is_date, options)})")
    column = "period"
    while column in cells.data.column_names:
        column += "_"
    field = pa.field(column, pa.int64(), metadata={CLASSES: json.dumps(names)})
    cells = replace(cells, data=cells.data.append_column(field, pa.array(period)))
    return splits, cells, options.model_copy(update={"environment": column})


def _refuse_other_splits(options: TableOptions) -> None:
    ways = ("time", "time_order", "split", "draw_splits", "validation", "test")
    first, *others = [flag(way) for way in ways if _is_given(getattr(options, way))]
    if others:
        raise UserError(f"{first} and {others[0]} both give the splits. Leave one of them out.")


def _is_given(value: object) -> bool:
    return value is not None and value is not False


def _read_times(cells: Cells, options: TableOptions) -> tuple[np.ndarray, bool]:
    """Each row's time, and whether that counts the days since 1970."""
    if not (column := options.time):
        return np.arange(1.0, len(cells) + 1), False
    is_date = pa.types.is_temporal(cells.data[column].type) or column in options.date
    is_date |= bool(cells.parse_numbers(column).wrong.mean() > 0.5)
    times = (
        read_dates(cells, column, options.dates, None).values if is_date else cells.numbers(column)
    )
    if np.isnan(times).any():
        raise cells.refusal(column, np.isnan(times), "--time needs each row's time. Fill it in.")
    return times, is_date


def _cut(times: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Consecutive parts with about those shares of the rows. Rows of one time stay together.

    Each part gets a time of its own, as far as there are enough.
    """
    _, place, sizes = np.unique(times, return_inverse=True, return_counts=True)
    middles = (sizes.cumsum() - sizes / 2) / len(times)
    starts = middles.searchsorted(shares.cumsum()[:-1] / shares.sum())
    order = np.arange(len(starts))
    starts = np.maximum.accumulate((starts - order).clip(1, max(1, len(sizes) - len(starts))))
    return np.asarray((starts + order).searchsorted(place, "right"))


def _span(times: np.ndarray, is_date: bool, options: TableOptions) -> str:
    ends = [times.min(), times.max()]
    if is_date:
        spelt = [str(np.datetime64(int(np.floor(end)), "D")) for end in ends]
    else:
        spelt = [f"{end:.15g}" for end in ends]
    return "rows " * (not options.time) + " to ".join(dict.fromkeys(spelt))
