"""A benchmark's table of metadata: its known columns, its codes, and the images that it names."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ray_ood.data.images import BadImage, open_image
from ray_ood.data.manifest import LABEL_COLUMNS
from ray_ood.data.writer import Rows
from ray_ood.errors import UserError
from ray_ood.io.events import progress
from ray_ood.tables import open_table
from ray_ood.tables.cells import as_text

_CHUNK_ROWS = 256


def read_table(path: Path, columns: Sequence[str], quoted: bool = True) -> pd.DataFrame:
    """The named columns as text, indexed by line number. `""` is a first column without a name."""
    table = open_table(path, expect=[column for column in columns if column], quoted=quoted)
    names = [table.find(column or "column 1") for column in columns]
    cells = table.read(names)
    texts = [as_text(cells.data[name].combine_chunks()).fill_null("") for name in names]
    frame = pd.DataFrame({c: text.to_pandas() for c, text in zip(columns, texts, strict=True)})
    return frame.set_axis(cells.lines)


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


def _refuse(table: pd.DataFrame, column: str, right: pd.Series, path: Path, expected: str) -> None:
    if len(wrong := table.index[~right]):
        value = table[column][wrong[0]]
        raise UserError(f"{path}, line {wrong[0]}: {column} is {value!r}. It must be {expected}.")


def _cells(table: pd.DataFrame, column: str) -> pd.Series:
    return table[column].str.strip().str.replace("\N{MINUS SIGN}", "-").str.replace(",", ".")


def read_words(table: pd.DataFrame, column: str, words: Sequence[str], path: Path) -> np.ndarray:
    """Each cell's place in `words`, whatever its case, and whether or not a number ends in `.0`."""
    cells = _cells(table, column).str.lower().str.replace(r"^\+|\.0+$", "", regex=True)
    _refuse(table, column, cells.isin(words), path, f"one of {', '.join(words)}")
    codes: np.ndarray = pd.Index(words).get_indexer(cells)
    return codes


def read_shares(table: pd.DataFrame, column: str, path: Path, blank: str = "") -> np.ndarray:
    """Numbers from 0 to 1. An empty cell stands for `blank`, and is refused without one."""
    numbers = pd.to_numeric(_cells(table, column).replace("", blank), errors="coerce")
    _refuse(table, column, numbers.between(0, 1), path, "a number from 0 to 1")
    shares: np.ndarray = numbers.to_numpy(np.float64)
    return shares


def image_rows(
    folder: Path, table: pd.DataFrame, splits: Mapping[str, np.ndarray], listing: Path, fix: str
) -> Iterator[Rows]:
    """`table` has a `file` in `folder` and a `label` for lines of `listing`.

    It may have an `attribute` and an `environment`. `splits` gives the places in it of each
    split's rows.
    """
    files = table["file"].str.strip().str.replace("\\", "/")
    wanted = np.sort(np.concatenate(list(splits.values())))
    _check_files(folder, files.iloc[wanted], listing, fix)
    with progress("Reading images", len(wanted)) as advance:
        for split, members in splits.items():
            for start in range(0, len(members), _CHUNK_ROWS):
                part = members[start : start + _CHUNK_ROWS]
                names = files.iloc[part].tolist()
                yield Rows(
                    split,
                    name=names,
                    inputs={"image": [_read_image(folder / name, fix) for name in names]},
                    **{key: table[key].to_numpy()[part] for key in LABEL_COLUMNS if key in table},
                )
                advance(len(part))


def _check_files(folder: Path, files: pd.Series, listing: Path, fix: str) -> None:
    for line, name in files.items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise UserError(f"{listing}, line {line}: '{name}' lies outside the folder. {fix}")
    if missing := [name for name in files if not (folder / name).is_file()]:
        raise UserError(
            f"The image {folder / missing[0]} is missing "
            f"({len(missing):,} of {len(files):,} are). {fix}"
        )


def _read_image(path: Path, fix: str) -> bytes:
    try:
        content = path.read_bytes()
        open_image(content)
    except (OSError, BadImage) as error:
        cause = getattr(error, "strerror", None) or "it is cut short, or not an image"
        raise UserError(f"Cannot read the image {path}: {cause}. {fix}") from error
    return content
