"""How a user's raw rows become a dataset's inputs. It is fitted once, and saved with each model."""

import json
import re
import unicodedata
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from ray_ood.data.pixels import PixelCoding

Fit = Literal["stretch", "crop", "pad"]
Cycle = Literal["year", "week", "day"]
DateOrder = Literal["day-first", "month-first"]
READING_VERSION = 2


class Number(BaseModel, frozen=True):
    """A piecewise-linear code (Gorishniy et al. 2022): one ramp from each knot to the next.

    A gap takes the value `fill`. With `gaps`, one more feature marks it.
    """

    kind: Literal["number"] = "number"
    column: str
    knots: list[float]
    fill: float
    gaps: bool
    # Whether a word in the column counts as a gap. Otherwise it is refused.
    lenient: bool = False
    # The training rows lie between these, which the outer knots may stop short of.
    bounds: tuple[float, float] | None = Field(default=None, exclude_if=lambda both: both is None)

    @property
    def width(self) -> int:
        return len(self.knots) - 1 + self.gaps


class Date(BaseModel, frozen=True):
    """Days since 1970 as a `Number`, and the sine and cosine of each of its `cycles`."""

    kind: Literal["date"] = "date"
    column: str
    days: Number
    cycles: list[Cycle]

    @property
    def width(self) -> int:
        return self.days.width + 2 * len(self.cycles)


class Category(BaseModel, frozen=True):
    """One feature for each of `values`; with `others`, one for any other; with `gaps`, one more."""

    kind: Literal["category"] = "category"
    column: str
    values: list[str]
    others: bool
    gaps: bool

    @property
    def width(self) -> int:
        return len(self.values) + self.others + self.gaps


class Words(BaseModel, frozen=True):
    """Whether a text holds each of `words`."""

    kind: Literal["words"] = "words"
    column: str
    words: list[str]

    @property
    def width(self) -> int:
        return len(self.words)


Feature = Annotated[Number | Date | Category | Words, Field(discriminator="kind")]


class Reading(BaseModel, frozen=True):
    """How the training file was spelt: a guide to reading the next one, and no part of the data."""

    # The ways to name the columns of a file without a header, the likeliest first.
    headers: list[list[str]] = []
    dates: dict[str, DateOrder] = {}
    # Version 1 matches categories loosely, knows no units, and takes infinity for a gap.
    version: int = 1
    # The training file's delimiter and decimal mark, and that of each column that groups digits.
    delimiter: str | None = None
    decimal: str | None = None
    decimals: dict[str, str] = {}
    units: dict[str, str] = {}
    # For each column of dates, the earliest year that two digits may mean.
    first_years: dict[str, int] = {}
    # The categories that `--exact` or `--ignore-case` named.
    matching: dict[str, Literal["exact", "ignore_case"]] = {}
    # Other columns of the training file, whose names differ from an input's only in spelling.
    lookalikes: list[str] = []

    def matching_of(self, column: str) -> Literal["safe", "exact", "ignore_case", "loose"]:
        return "loose" if self.version == 1 else self.matching.get(column, "safe")


class Preprocessing(BaseModel, frozen=True):
    """A table of `features`, or else the `columns` that hold one or two texts, or an image."""

    features: list[Feature] = []
    columns: list[str] = []
    fit: Fit = "stretch"
    augment: bool = False
    pixels: PixelCoding | None = Field(default=None, exclude_if=lambda pixels: pixels is None)
    # By column, the phrases that are cut out before anything reads it.
    dropped_phrases: dict[str, list[str]] = Field(default={}, exclude_if=lambda cut: not cut)
    reading: Reading = Reading()

    @property
    def needed(self) -> list[str]:
        return [feature.column for feature in self.features] or self.columns

    def essence(self) -> str:
        """What a fingerprint covers: all but the way in which the source spelt things."""
        from ray_ood.tables.names import label_key

        plain = self.model_dump(exclude={"reading"})
        plain["columns"] = [_plain_name(column) for column in self.columns]
        for feature in plain["features"]:
            for part in (feature, feature.get("days", {})):
                part["column"] = _plain_name(feature["column"])
            feature["values"] = [label_key(value) for value in feature.get("values", [])]
        return json.dumps(plain)


def _plain_name(column: str) -> str:
    """A column's name in a fingerprint. Stored runs are tied to it, so it never changes."""
    folded = unicodedata.normalize("NFKC", column).casefold().strip().strip("\"'")
    return re.sub(r"[\s_.\ufeff-]+", "", folded) or folded
