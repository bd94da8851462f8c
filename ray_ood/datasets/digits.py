"""The demo: scikit-learn's bundled digits, on a background whose colour gives the label away."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ray_ood.config.sections import Seed
from ray_ood.config.settings import Settings, setting
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source
from ray_ood.datasets.base import SPLITS, Benchmark

_FILE = "datasets/data/digits.csv.gz"


class Recipe(Settings):
    train_rows: int = setting(1000, ge=20, le=1700)
    agreement: float = setting(0.95, ge=0, le=1)
    seed: Seed = 0


def read(recipe: Recipe, source: Path | None) -> Source:
    description = Description(
        name="digits",
        inputs=Inputs(kind="pixels", views={"pixels": (3, 8, 8)}),
        classes=["0-4", "5-9"],
        attributes=["red", "green"],
        origin=recipe.model_dump(),
    )
    return Source(description, _rows(recipe))


def _digits() -> tuple[np.ndarray, np.ndarray]:
    """The images and their digits. Importing scikit-learn to read its file takes a second."""
    package = importlib.util.find_spec("sklearn")
    if package and (file := Path(str(package.origin)).parent / _FILE).is_file():
        table = np.loadtxt(file, delimiter=",")
        return table[:, :-1].reshape(-1, 8, 8), table[:, -1]
    from sklearn.datasets import load_digits

    digits = load_digits()
    return digits.images, digits.target


def _rows(recipe: Recipe) -> Iterator[Rows]:
    images, digits = _digits()
    generator = np.random.default_rng(recipe.seed)
    order = generator.permutation(len(digits))
    parts = [order[: recipe.train_rows], *np.array_split(order[recipe.train_rows :], 2)]
    for split, part in zip(SPLITS, parts, strict=True):
        rows = np.sort(part)
        label = (digits[rows] >= 5).astype(np.int64)
        colour = label.copy()
        disagreement = 1 - recipe.agreement if split == "train" else 0.5
        for value in (0, 1):
            members = generator.permutation(np.flatnonzero(label == value))
            colour[members[: round(disagreement * len(members))]] = 1 - value
        # White ink on a red or green ground: the ground's channel is full everywhere.
        pixels = np.repeat(np.round(images[rows, None] / 16 * 255), 3, axis=1)
        pixels[np.arange(len(rows)), colour] = 255
        yield Rows(split, [f"digit-{row}" for row in rows], {"pixels": pixels}, label, colour)


DIGITS = Benchmark("8x8 digits on red or green; no download", Recipe, read, takes_source=False)
