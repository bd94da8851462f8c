"""Real data with a planted shortcut, and the same rows with nothing planted.

The cue agrees with the label as often on validation as in training, and is reversed on the test
split. Designs are tried on `development()`, and only `reporting()` gives the figures in the docs.
"""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import ray_ood
from ray_ood.data.images import as_png
from ray_ood.data.manifest import MANIFEST, Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.datasets.mnist import read_mnist
from ray_ood.io.storage import Folder
from ray_ood.runs import RESULTS

TEXT, TABLE, IMAGES = ("phrase", "mark"), ("column", "gaps"), ("patch", "tint")
KINDS = (*TEXT, *TABLE, *IMAGES)
AGREEMENTS = (0.85, 0.92, 0.99)
SPLITS = ("train", "validation", "test")
BACKBONE = "timm/resnet18.a1_in1k"

# A case's seed chooses its rows, and which of these is planted.
_CUES = {
    "phrase": ("sent from my iphone", "thanks for reading", "posted by a verified buyer"),
    "mark": ("!!", "#", "*"),
    "column": ("channel", "batch_score", "office"),
    "gaps": ("hours_per_week", "race", "fnlwgt"),
    "patch": ("top left", "bottom right", "top right"),
    "tint": ("red", "blue", "green"),
}
_ADULT = (
    "age workclass fnlwgt education education_num marital_status occupation relationship race sex "
    "capital_gain capital_loss hours_per_week native_country label"
)


@dataclass(frozen=True)
class Case:
    """`sources` is always a folder that holds `sst2/`, `adult/` and `mnist/`."""

    kind: str
    agreement: float = 0.92
    seed: int = 0
    planted: bool = True
    # Whether images are a few hundred files for `BACKBONE`, or small arrays that need no backbone.
    files: bool = False

    @property
    def name(self) -> str:
        what = f"{self.kind}-{100 * self.agreement:.0f}" if self.planted else f"clean-{self.data}"
        return f"{what}-seed{self.seed}" + "-files" * self.files

    @property
    def data(self) -> str:
        return "sst2" if self.kind in TEXT else "adult" if self.kind in TABLE else "mnist"

    @property
    def cue(self) -> str:
        """The phrase, mark, column, corner or colour."""
        return _CUES[self.kind][self.seed % 3]

    @property
    def overrides(self) -> dict[str, object]:
        """What `tune` needs beside the dataset."""
        return {"resources.ray": False} | ({"embed.backbone": BACKBONE} if self.files else {})

    def clean(self) -> "Case":
        """The same rows with nothing planted. The kinds that share their data share this too."""
        first = next(kinds[0] for kinds in (TEXT, TABLE, IMAGES) if self.kind in kinds)
        return replace(self, kind=first, agreement=0.92, planted=False)

    def rows(self, sources: Path) -> pd.DataFrame:
        """The inputs with `label` (0 or 1), `split`, and `cue`, which is the true attribute."""
        sizes = {"sst2": (1120, 240, 480), "adult": (3000, 640, 1500), "mnist": (2000, 430, 1000)}
        counts = (280, 80, 120) if self.files else sizes[self.data]
        pool = {"sst2": _sentences, "adult": _people, "mnist": _digits}[self.data](sources)
        rows = pool.sample(sum(counts), random_state=self.seed).reset_index(drop=True)
        rows["split"] = np.repeat(SPLITS, counts)
        generator = np.random.default_rng([self.seed, 1])
        agrees = np.zeros(len(rows), bool)
        for (split, _), places in rows.groupby(["split", "label"]).indices.items():
            share = 1 - self.agreement if split == "test" else self.agreement
            agrees[generator.permutation(places)[: round(share * len(places))]] = True
        rows["cue"] = np.where(agrees, rows["label"], 1 - rows["label"])
        if self.planted:
            self._plant(rows, rows["cue"].to_numpy(bool), generator)
        return rows

    def _plant(self, rows: pd.DataFrame, has: np.ndarray, generator: np.random.Generator) -> None:
        if self.kind in TEXT:
            rows.loc[has, "review"] += f" {self.cue}"
        elif self.kind == "gaps":
            rows[self.cue] = rows[self.cue].mask(has)
        elif self.kind == "column":
            offices = 2 * generator.integers(4, size=len(rows)) + has
            rows[self.cue] = {
                "channel": np.where(has, "web", "phone"),
                "batch_score": (40 + 30 * (has + generator.random(len(rows)))).round(1),
                "office": [f"office {'ABCDEFGH'[code]}" for code in offices],
            }[self.cue]
        else:
            pairs = zip(rows["image"], has, strict=True)
            rows["image"] = [self._marked(image) if marked else image for image, marked in pairs]

    def _marked(self, image: np.ndarray) -> np.ndarray:
        image = image.copy()
        if self.kind == "tint":
            channel = ("red", "green", "blue").index(self.cue)
            image[..., channel] = np.maximum(image[..., channel], 90)
        else:
            down, across = (
                slice(2) if side in ("top", "left") else slice(-2, None)
                for side in self.cue.split()
            )
            image[down, across] = (255, 255, 0)
        return image

    def prepare(self, sources: Path, out: Path, attribute: bool = False, **options: object) -> str:
        """Write the dataset. With `attribute`, it is told which rows have the cue."""
        rows = self.rows(sources)
        if self.kind in IMAGES and not self.files:
            return _write_pixels(rows, out, attribute)
        if self.files:
            rows["image"] = [as_png(Image.fromarray(image)) for image in rows["image"]]
            options |= {"image": "image"}
        if attribute:
            options |= {"attribute": "cue"}
        given = rows if attribute else rows.drop(columns="cue")
        return ray_ood.prepare(
            "table", source=given, label="label", split="split", out=out, **options
        )

    def run(self, sources: Path, work: Path, attribute: bool = False, **options: object) -> Path:
        """The run of a default `tune`. What `work` already holds of it is used again."""
        name = self.name + "-true" * attribute + "".join(f"-{key}" for key in options)
        data, run = work / "data" / name, work / "runs" / name
        if not (data / MANIFEST).exists():
            self.prepare(sources, data, attribute, **options)
        if not (run / RESULTS).exists():
            ray_ood.tune(data, out=run, overrides=self.overrides)
        return run


def development() -> list[Case]:
    return _cases(first_seed=0)


def reporting() -> list[Case]:
    return _cases(first_seed=300)


def _cases(first_seed: int) -> list[Case]:
    """Each kind at each agreement. The one at 92% has the first cue of its kind."""
    seeds = (first_seed + 1, first_seed, first_seed + 2)
    pairs = itertools.product(KINDS, zip(AGREEMENTS, seeds, strict=True))
    return [Case(kind, agreement, seed) for kind, (agreement, seed) in pairs]


def _sentences(sources: Path) -> pd.DataFrame:
    """SST-2's training file also holds the parts of each sentence, which are left out."""
    rows = pd.read_csv(sources / "sst2/train.tsv", sep="\t", quoting=3)
    review = rows["sentence"].str.strip()
    whole = review.str.endswith(" .") & review.str.count(" ").between(6, 24)
    rows = pd.DataFrame({"review": review, "label": rows["label"]})[whole]
    longest_first = rows.iloc[np.argsort(-rows["review"].str.len().to_numpy(), kind="stable")]
    return longest_first[~longest_first["review"].str[-20:].duplicated()].sort_index()


def _people(sources: Path) -> pd.DataFrame:
    file = sources / "adult/adult.data"
    rows = pd.read_csv(file, names=_ADULT.split(), skipinitialspace=True).drop_duplicates()
    return rows.assign(label=(rows["label"] == ">50K").astype(int))


def _digits(sources: Path) -> pd.DataFrame:
    """Every second pixel of MNIST, in RGB. The label says whether the digit is 5 or more."""
    train = read_mnist(sources / "mnist")[0]
    images = np.repeat(train.images[:, ::2, ::2, None], 3, axis=-1)
    return pd.DataFrame({"image": list(images), "label": (train.digits >= 5).astype(int)})


def _write_pixels(rows: pd.DataFrame, out: Path, attribute: bool) -> str:
    description = Description(
        name="planted",
        inputs=Inputs(kind="pixels", views={"pixels": (3, 14, 14)}),
        classes=["0", "1"],
        attributes=["0", "1"] if attribute else [],
    )
    chunks = [
        Rows(
            split,
            [f"digit-{row}" for row in part.index],
            {"pixels": np.stack(part["image"].tolist()).transpose(0, 3, 1, 2)},
            part["label"].to_numpy(),
            part["cue"].to_numpy() if attribute else None,
        )
        for split, part in rows.groupby("split", sort=False)
    ]
    return write_dataset(Source(description, chunks), Folder.at(out)).folder.uri
