"""Amazon reviews (Blitzer, Dredze and Pereira 2007): sentiment about four kinds of product."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import pandas as pd

from ray_ood.config.sections import Seed
from ray_ood.config.settings import Settings
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source
from ray_ood.datasets.base import Benchmark, domain_splits
from ray_ood.datasets.tables import read_table, read_words
from ray_ood.errors import UserError
from ray_ood.io.events import note

Domain = Literal["books", "dvd", "electronics", "kitchen"]
_DOMAINS: list[str] = list(get_args(Domain))
_CLASSES = ["negative", "positive"]
_MANUAL_ROUTE = (
    "Pass a table with the columns text, label (negative or positive) and domain "
    f"({', '.join(_DOMAINS)}) as --source, or a folder that holds it as reviews.csv."
)


class Recipe(Settings):
    # The domain that is the test split of a run without folds.
    holdout: Domain = "kitchen"
    seed: Seed = 0


def read(recipe: Recipe, source: Path | None) -> Source:
    if source is None:
        raise UserError(f"amazon_reviews cannot be downloaded. {_MANUAL_ROUTE}")
    description = Description(
        name="amazon_reviews",
        inputs=Inputs(kind="text", views={"text": (1,)}),
        classes=_CLASSES,
        environments=_DOMAINS,
        origin=recipe.model_dump(),
    )
    return Source(description, _rows(recipe, source))


def _find(source: Path) -> Path:
    if source.is_file():
        return source
    found = sorted(source.glob("reviews.*")) or sorted(source.glob("*/reviews.*"))
    if not found:
        raise UserError(f"There is no table of reviews at {source}. {_MANUAL_ROUTE}")
    return found[0]


def _rows(recipe: Recipe, source: Path) -> Iterator[Rows]:
    path = _find(source)
    table = read_table(path, ["text", "label", "domain"])
    label = read_words(table, "label", _CLASSES, path)
    domain = read_words(table, "domain", _DOMAINS, path)
    copies, _ = pd.factorize(table["text"].str.casefold().str.split().str.join(" "))
    first = np.unique(copies, return_index=True)[1][copies]
    # A text that is in two domains would be on both sides of a fold.
    kept = np.flatnonzero(domain == domain[first])
    if left_out := len(table) - len(kept):
        note(f"Reviews left out because another domain has the same text: {left_out:,}.")
    names = np.array([f"{path.name}:{line}" for line in table.index], object)
    holdout = _DOMAINS.index(recipe.holdout)
    for split, places in domain_splits(domain[kept], holdout, recipe.seed, copies[kept]).items():
        members = kept[places]
        yield Rows(
            split,
            name=names[members].tolist(),
            inputs={"text": table["text"].iloc[members].tolist()},
            label=label[members],
            environment=domain[members],
            # Folds keep an entity whole, and so keep a text's copies together.
            entity=names[first[members]].tolist(),
        )


AMAZON_REVIEWS = Benchmark("reviews of four kinds of product; each kind is a domain", Recipe, read)
