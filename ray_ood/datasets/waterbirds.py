"""Waterbirds (Sagawa et al. 2020): birds from CUB-200-2011 on backgrounds from Places."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from ray_ood.config.settings import Settings
from ray_ood.console import progress_bar
from ray_ood.data.images import DECODING_ERRORS, open_image
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source
from ray_ood.datasets.base import SPLITS, Benchmark
from ray_ood.datasets.download import Download, locate
from ray_ood.datasets.tables import read_codes, read_table
from ray_ood.errors import UserError

_ARCHIVE = "waterbird_complete95_forest2water2.tar.gz"
DOWNLOAD = Download(
    urls=(
        f"https://nlp.stanford.edu/data/dro/{_ARCHIVE}",
        f"https://downloads.cs.stanford.edu/nlp/data/dro/{_ARCHIVE}",
    ),
    sha256="56c51b77f7d17283ac97003d973e9107e8af9ceebffcb0c8be14d024f846f951",
)
_CHUNK_ROWS = 256
_MEND = "Unpack the archive again, or leave out --source to download it."


def read(recipe: Settings, source: Path | None) -> Source:
    description = Description(
        name="waterbirds",
        inputs=Inputs(kind="images", views={"image": (3, 224, 224)}, resize=(256, 256)),
        classes=["landbird", "waterbird"],
        attributes=["land", "water"],
    )
    return Source(description, _rows(source))


def _rows(source: Path | None) -> Iterator[Rows]:
    with locate("metadata.csv", source, DOWNLOAD) as folder:
        path = folder / "metadata.csv"
        table = read_table(path, ["img_filename", "y", "place", "split"])
        for column, count in (("y", 2), ("place", 2), ("split", len(SPLITS))):
            table[column] = read_codes(table, column, count, path)
        files = table["img_filename"].str.strip().str.replace("\\", "/")
        _check_files(folder, files)
        with progress_bar("Reading images", len(table)) as advance:
            for code, split in enumerate(SPLITS):
                members = np.flatnonzero(table["split"] == code)
                for start in range(0, len(members), _CHUNK_ROWS):
                    part = members[start : start + _CHUNK_ROWS]
                    names = files.iloc[part].tolist()
                    yield Rows(
                        split,
                        name=names,
                        inputs={"image": [_read_image(folder / name) for name in names]},
                        label=table["y"].to_numpy()[part],
                        attribute=table["place"].to_numpy()[part],
                    )
                    advance(len(part))


def _check_files(folder: Path, files: pd.Series) -> None:
    for line, name in files.items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise UserError(
                f"{folder / 'metadata.csv'}, line {line}: '{name}' lies outside the folder. {_MEND}"
            )
    if missing := [name for name in files if not (folder / name).is_file()]:
        raise UserError(
            f"The image {folder / missing[0]} is missing "
            f"({len(missing):,} of {len(files):,} are). {_MEND}"
        )


def _read_image(path: Path) -> bytes:
    try:
        content = path.read_bytes()
        open_image(content)
    except DECODING_ERRORS as error:
        cause = getattr(error, "strerror", None) or "it is cut short, or not an image"
        raise UserError(f"Cannot read the image {path}: {cause}. {_MEND}") from error
    return content


WATERBIRDS = Benchmark("birds on land or water; the background is the shortcut", Settings, read)
