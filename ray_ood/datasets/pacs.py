"""PACS (Li et al. 2017): seven kinds of object, as paintings, cartoons, photos and sketches."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

import pandas as pd

from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source
from ray_ood.datasets.base import Benchmark, Subset, domain_splits
from ray_ood.datasets.download import Download, locate
from ray_ood.datasets.tables import image_rows
from ray_ood.errors import UserError

Domain = Literal["art_painting", "cartoon", "photo", "sketch"]
_DOMAINS: list[str] = list(get_args(Domain))
_CLASSES = ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"]
_SUFFIXES = {".jpg", ".jpeg", ".png"}
_MANUAL_ROUTE = (
    "PACS has no lasting address. Fetch it from its authors or with DomainBed's download script, "
    "and pass the archive, or the folder that holds art_painting/, as --source."
)
_BY_HAND = Download(urls=(), sha256=None, by_hand=_MANUAL_ROUTE, saved_as="PACS.zip")


class Recipe(Subset):
    # The domain that is the test split of a run without folds.
    holdout: Domain = "sketch"


def read(recipe: Recipe, source: Path | None) -> Source:
    if source is None:
        raise UserError(f"pacs cannot be downloaded. {_MANUAL_ROUTE}")
    description = Description(
        name="pacs",
        inputs=Inputs(kind="images", views={"image": (3, 224, 224)}, resize=(224, 224)),
        classes=_CLASSES,
        environments=_DOMAINS,
        origin=recipe.model_dump(),
        notes=recipe.notes(),
    )
    return Source(description, _rows(recipe, source))


def _files(folder: Path, domain: str, name: str) -> list[str]:
    found = sorted(
        path.relative_to(folder).as_posix()
        for path in (folder / domain / name).glob("[!.]*")
        if path.suffix.lower() in _SUFFIXES
    )
    if not found:
        raise UserError(f"{folder / domain / name} holds no images. {_MANUAL_ROUTE}")
    return found


def _rows(recipe: Recipe, source: Path) -> Iterator[Rows]:
    with locate(_DOMAINS[0], source, _BY_HAND) as folder:
        table = pd.DataFrame(
            {"file": file, "label": label, "environment": environment}
            for environment, domain in enumerate(_DOMAINS)
            for label, name in enumerate(_CLASSES)
            for file in _files(folder, domain, name)
        )
        if recipe.rows and recipe.rows < len(table):
            table = table.sample(recipe.rows, random_state=recipe.seed).sort_index(
                ignore_index=True
            )
        holdout = _DOMAINS.index(recipe.holdout)
        splits = domain_splits(table["environment"].to_numpy(), holdout, recipe.seed)
        yield from image_rows(folder, table, splits, folder, "Replace the file, or delete it.")


PACS = Benchmark("objects in four styles of picture; each style is a domain", Recipe, read)
