"""Reads delimited text as people and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ray_ood.errors import UserError
from ray_ood.text import decode_text

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 30


def _key(header: str) -> str:
    return re.sub(r"[\s_-]+", "_", header.strip().strip('"').lower())


def _find_header(lines: list[str], columns: Sequence[str], path: Path) -> tuple[int, str]:
    """The first line that names all of `columns`, and the delimiter with which it does."""
    closest: set[str] = set()
    for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        for delimiter in _DELIMITERS:
            found = {_key(cell) for cell in line.split(delimiter)}.intersection(columns)
            if len(found) == len(columns):
                return index, delimiter
            closest = max(closest, found, key=len)
    missing = ", ".join(f"'{column}'" for column in columns if column not in closest)
    raise UserError(f"{path} has no column {missing}. Its header must name {', '.join(columns)}.")


def read_table(path: Path, columns: Sequence[str], quoted: bool = True) -> pd.DataFrame:
    """The named columns as text, indexed by line number, without blank rows."""
    lines = io.StringIO(decode_text(path.read_bytes(), path), newline="").readlines()
    start, delimiter = _find_header(lines, columns, path)
    reader = csv.reader(
        lines[start:],
        delimiter=delimiter,
        skipinitialspace=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    header = [_key(cell) for cell in next(reader)]
    if twice := [column for column in columns if header.count(column) > 1]:
        raise UserError(f"{path} has two columns named '{twice[0]}'. Remove or rename one.")
    places = [header.index(column) for column in columns]
    rows = {}
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells) or [_key(c) for c in cells] == header:
                continue
            if len(cells) <= max(places) or any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells, where the header has {len(header)}")
            rows[start + reader.line_num] = [cells[place] for place in places]
    except csv.Error as error:
        line = start + reader.line_num
        raise UserError(f"{path}, line {line}: {error}. Mend or remove that line.") from error
    if not rows:
        raise UserError(f"{path} has a header and no rows. Fetch the file again.")
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=list(columns), dtype=str)


def read_codes(table: pd.DataFrame, column: str, count: int, path: Path) -> np.ndarray:
    """A column of whole numbers below `count`, which may be spelt `1`, `1.0` or `1,0`."""
    numbers = pd.to_numeric(table[column].str.strip().str.replace(",", "."), errors="coerce")
    if len(wrong := table.index[~numbers.isin(range(count))]):
        raise UserError(
            f"{path}, line {wrong[0]}: {column} is '{table[column][wrong[0]]}'. "
            f"It must be one of {', '.join(map(str, range(count)))}."
        )
    codes: np.ndarray = numbers.to_numpy(np.int64)
    return codes
