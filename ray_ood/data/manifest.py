"""`dataset.json`: what a prepared dataset holds. docs/formats.md describes the format."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

from ray_ood.config.sections import Focus, FrozenPrecision
from ray_ood.data.pins import Pin
from ray_ood.data.preprocessing import Preprocessing
from ray_ood.errors import UserError, unknown

FORMAT, SHARD_FORMAT = 2, 1
MANIFEST, VALUES = "dataset.json", "values.parquet"
LABEL_COLUMNS = ("label", "attribute", "environment")
IDENTITY, WEIGHT = "identity", "weight"
# With a focus, the view that is 1 for each patch that was kept.
FOCUS_MASK = "focus_mask"
# Between the names of views that are read side by side.
JOIN = "+"


class Inputs(BaseModel, frozen=True):
    """The model's inputs.

    `features` are float32 vectors, `pixels` small uint8 arrays (channels first), `images`
    encoded files, and `text` one or two strings. `views` gives each view's shape as a model
    receives it; the first is the default.
    """

    kind: Literal["features", "pixels", "images", "text"]
    views: dict[str, tuple[int, ...]]
    # Images are resized to this height and width, then cropped to their view's shape.
    resize: tuple[int, int] | None = None

    @property
    def default_view(self) -> str:
        return next(iter(self.views))

    def check(self, view: str | None) -> None:
        """Refuse a view that these inputs do not have."""
        for name in self._parts(view):
            if name not in self.views:
                raise unknown("view", name, self.views)
            if self._parts(view).count(name) > 1:
                raise UserError(f"The view {view} names {name} twice. Leave one out.")

    def shape(self, view: str | None = None) -> tuple[int, ...]:
        first, *others = (self.views[name] for name in self._parts(view))
        return (first[0] + sum(shape[0] for shape in others), *first[1:])

    def _parts(self, view: str | None) -> list[str]:
        view = view or self.default_view
        return view.split(JOIN) if self.kind == "features" else [view]

    def columns(self, view: str) -> list[str]:
        """The parquet columns that hold a view."""
        if self.kind == "text":
            return ["text", "text_pair"][: self.views[view][0]]
        return self._parts(view)


class Embedded(BaseModel, frozen=True):
    """The frozen backbone that made a dataset's features, and the `inputs` that it read."""

    # The keys of `embed`, beside the backbones and `max_tokens`, that change the features.
    SETTINGS: ClassVar[tuple[str, ...]] = ("focus", "image_size", "precision")

    backbone: str
    inputs: Inputs
    max_tokens: int | None = None
    precision: FrozenPrecision = "auto"
    # Of its files, where the backbone is a local folder.
    sha256: str | None = None
    # See `Pin`.
    version: int = Field(default=1, exclude_if=lambda version: version == 1)
    revision: str | None = Field(default=None, exclude_if=lambda revision: revision is None)
    sentence_modules: bool = Field(default=False, exclude_if=lambda modules: not modules)
    image_size: int | None = Field(default=None, exclude_if=lambda size: size is None)
    focus: Focus | None = Field(default=None, exclude_if=lambda focus: focus is None)
    # With a focus, the backbone whose attention found the foreground.
    attending: "Embedded | None" = Field(default=None, exclude_if=lambda other: other is None)

    @property
    def pin(self) -> Pin:
        return Pin.model_validate(self.model_dump(include=set(Pin.model_fields)))


class Shard(BaseModel, frozen=True):
    file: str
    rows: int
    # The one in its footer. It tells the shard from an intact one of other data.
    checksum: str | None = None


class Split(BaseModel, frozen=True):
    shards: list[Shard]
    inputs_sha256: str
    # How many rows know each of their labels.
    known: dict[str, int]

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)


class Description(BaseModel, frozen=True):
    """What a source says about its rows. A label's code is its place in these lists."""

    name: str
    inputs: Inputs
    classes: list[str]
    attributes: list[str] = []
    environments: list[str] = []
    # Marks of which a row may have several. An empty list is not written, since fingerprints
    # cover what is, and most datasets have none.
    identities: list[str] = Field(default=[], exclude_if=lambda names: not names)
    # How a user's raw rows became inputs, and what then embedded them. Models keep a copy of both.
    preprocessing: Preprocessing | None = Field(
        default=None, exclude_if=lambda steps: steps is None
    )
    embedded: Embedded | None = Field(default=None, exclude_if=lambda embedded: embedded is None)
    # How the rows were made: a recipe's settings, a backbone.
    origin: dict[str, Any] = {}
    # What must be said beside any result on this data.
    notes: list[str] = []
    # What `prepare` warned of. The report opens with these, so they name no row and no path.
    warnings: list[str] = Field(default=[], exclude_if=lambda warnings: not warnings)

    @property
    def asks_for_augmentation(self) -> bool:
        """Frozen features are made once, so only a model that reads the images themselves can."""
        return bool(self.preprocessing and self.preprocessing.augment) and (
            self.inputs.kind == "images"
        )

    @property
    def public_name(self) -> str:
        """The name in files that are made to be shared. A user's own data has its file's name."""
        if self.preprocessing is None:
            return self.name
        kind = (self.embedded or self).inputs.kind
        return {"features": "table", "pixels": "images"}.get(kind, kind)

    def essence(self) -> str:
        """What a fingerprint covers. The name of a user's file does not count."""
        apart = {"origin", "notes", "warnings", "embedded", "preprocessing"}
        if self.preprocessing is None:
            return self.model_dump_json(exclude=apart)
        return self.model_dump_json(exclude={"name", *apart}) + self.preprocessing.essence()


class Manifest(Description, frozen=True):
    splits: dict[str, Split]
    fingerprint: str
    # A table's input columns before they were coded. The fingerprint does not cover them.
    values: Shard | None = Field(default=None, exclude_if=lambda values: values is None)

    @property
    def shards(self) -> list[Shard]:
        shards = [shard for split in self.splits.values() for shard in split.shards]
        return [*shards, self.values] if self.values else shards
