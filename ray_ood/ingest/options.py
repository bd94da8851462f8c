"""What `prepare` can be told, and the role that this gives each column of a table."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypedDict, TypeVar

from pydantic import BeforeValidator, field_validator

from ray_ood.config.sections import Seed
from ray_ood.config.settings import Settings, setting
from ray_ood.data.preprocessing import DateOrder, Fit
from ray_ood.errors import UserError
from ray_ood.io.storage import Location
from ray_ood.tables import Coding, Table, TableSource
from ray_ood.tables.derived import Derived

_ONE = ("label", "environment", "entity", "split", "image", "weight", "time")
_SEVERAL = ("attribute", "text", "drop", "keep", "category", "number", "date")
_DERIVABLE = ("attribute", "environment")


class PrepareOptions(TypedDict, total=False):
    """The keywords of `ray_ood.prepare`: the command's flags, with `_` for `-`."""

    label: str
    attribute: str | Sequence[str]
    environment: str
    entity: str
    weight: str
    split: str
    draw_splits: bool
    time: str
    time_order: bool
    holdout: str | Sequence[str]
    validation: TableSource
    test: TableSource
    shares: str | Sequence[float]
    seed: int
    text: str | Sequence[str]
    image: str
    image_root: Location
    drop: str | Sequence[str]
    keep: str | Sequence[str]
    unknown: str | int | Sequence[str | int]
    exact: str | Sequence[str]
    ignore_case: str | Sequence[str]
    category: str | Sequence[str]
    number: str | Sequence[str]
    date: str | Sequence[str]
    attribute_as_input: bool
    columns: str | Sequence[str]
    sheet: str
    decimal: str
    dates: str
    table: TableSource
    size: int
    resize: int
    fit: str
    augment: bool
    first_frame: bool
    layout: str


def _several(value: Any) -> Any:
    return [str(item) for item in value] if isinstance(value, list | tuple) else [str(value)]


def _with_commas(value: Any) -> Any:
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


Name = Annotated[str, BeforeValidator(str)]
Names = Annotated[list[str], BeforeValidator(_several)]
CommaNames = Annotated[list[str], BeforeValidator(_with_commas)]


class Options(Settings):
    """What both commands take."""

    label: Name | None = None
    attribute: Names = setting([])
    environment: Name | None = None
    entity: Name | None = None
    weight: Name | None = None
    split: Name | None = None
    draw_splits: bool = False
    holdout: Names = setting([])
    drop: Names = setting([])
    keep: Names = setting([])
    category: Names = setting([])
    unknown: Names = setting([])
    exact: Names = setting([])
    ignore_case: Names = setting([])
    shares: Annotated[tuple[float, ...], BeforeValidator(_with_commas)] = (70, 15, 15)
    seed: Seed = 0
    image: Name | None = None
    columns: CommaNames | None = None
    sheet: Name | None = None
    decimal: Literal["point", "comma"] | None = None
    size: int = setting(224, ge=8, le=4096)
    resize: int | None = setting(None, le=8192)
    fit: Fit = "stretch"
    augment: bool = False
    first_frame: bool = False

    @classmethod
    def given(cls, values: Mapping[str, Any], command: str) -> Self:
        for key in values:
            if key not in cls.names() and key in PrepareOptions.__annotations__:
                raise UserError(f"`prepare {command}` takes no {flag(key)}. Leave it out.")
        return cls.parse(values, "")

    @field_validator("shares")
    @classmethod
    def _three_shares(cls, shares: tuple[float, ...]) -> tuple[float, ...]:
        if len(shares) != 3 or min(shares) <= 0:
            raise ValueError("give three positive numbers, as in 70,15,15")
        return shares

    @property
    def held_out(self) -> list[tuple[str, str]]:
        pairs = [tuple(part.strip() for part in item.partition("=")[::2]) for item in self.holdout]
        for item, pair in zip(self.holdout, pairs, strict=True):
            if not all(pair):
                raise UserError(f"--holdout {item} names no column and value. Write it as site=E.")
        return [(pair[0], pair[1]) for pair in pairs]

    @property
    def coding(self) -> Coding:
        return Coding(self.unknown, self.exact, self.ignore_case)

    @property
    def named(self) -> list[str]:
        """The columns that say something about a row, and are no input."""
        singles = [self.environment, self.entity, self.split, self.weight]
        return [*self.attribute, *filter(None, singles), *(column for column, _ in self.held_out)]


class TableOptions(Options):
    validation: Any = None
    test: Any = None
    time: Name | None = None
    time_order: bool = False
    text: Names = setting([])
    image_root: Annotated[str, BeforeValidator(os.fspath)] | None = None
    number: Names = setting([])
    date: Names = setting([])
    attribute_as_input: bool = False
    dates: DateOrder | None = None

    @property
    def named(self) -> list[str]:
        return [*super().named, *filter(None, [self.time])]

    @property
    def inputs(self) -> list[str]:
        """The columns that a flag makes inputs, whatever they look like."""
        kinds = [*self.category, *self.number, *self.date]
        return [*self.keep, *kinds, *self.text, *filter(None, [self.image])]


class FolderOptions(Options):
    table: Any = None
    layout: str | None = None


def flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


_AnyOptions = TypeVar("_AnyOptions", bound=Options)


def spelt_as(table: Table, options: _AnyOptions) -> _AnyOptions:
    """The options with each column spelt as `table` spells it. `a,b` may name two columns."""

    def find_all(name: str) -> list[str]:
        return [table.find(part) for part in ([name] if table.get(name) else name.split(","))]

    def derived(key: str, name: str) -> list[str]:
        allowed = key in _DERIVABLE or (key == "drop" and isinstance(options, TableOptions))
        found = Derived.parse(table, name) if allowed else None
        if found and key == "drop" and not found.phrase:
            raise UserError(f"--drop takes a column, or COLUMN~PHRASE, and not {name}.")
        return [found.name] if found else []

    spelt: dict[str, Any] = {
        key: (derived(key, name) or [table.find(name)])[0]
        for key in _ONE
        if (name := getattr(options, key, None)) is not None
    }
    for key in _SEVERAL:
        if names := getattr(options, key, None):
            each = (derived(key, name) or find_all(name) for name in names)
            spelt[key] = list(dict.fromkeys(found for several in each for found in several))
    for key in ("exact", "ignore_case"):
        # With class folders, these may also name the classes, which are no column of the table.
        names = getattr(options, key)
        spelt[key] = [
            found
            for name in names
            for found in (
                find_all(name) if isinstance(options, TableOptions) else [table.get(name) or name]
            )
        ]
    spelt["holdout"] = [f"{table.find(column)}={value}" for column, value in options.held_out]
    return options.model_copy(update=spelt)


def derived_groups(table: Table, options: Options) -> list[Derived]:
    """The attributes and the environment that are derived from a column. See `spelt_as`."""
    names = dict.fromkeys([*options.attribute, *filter(None, [options.environment])])
    return [found for name in names if (found := Derived.parse(table, name))]


def dropped_phrases(table: Table, options: TableOptions) -> dict[str, list[str]]:
    """The phrases that `--drop` cuts out of each column."""
    phrases: dict[str, list[str]] = {}
    for found in (Derived.parse(table, name) for name in options.drop):
        if found and found.phrase:
            phrases.setdefault(found.column, []).append(found.phrase)
    return phrases


def with_binned_columns(options: TableOptions, derived: Sequence[Derived]) -> TableOptions:
    """The options with a binned column in place of its bins, since it takes over their role.

    A column stays an input where only a phrase in it, or its gaps, make the groups.
    """
    source = {each.name: each.column for each in derived if each.edges}
    attribute = [source.get(name, name) for name in options.attribute]
    environment = source.get(options.environment or "", options.environment)
    return options.model_copy(update={"attribute": attribute, "environment": environment})


def assign_roles(options: TableOptions, label: str) -> dict[str, str]:
    """The columns that are no input, each with what it is."""
    if len(options.text) > 2:
        raise UserError(
            "--text takes one column or a pair. Merge any other text columns into those first."
        )
    if options.text and options.image:
        raise UserError("A model reads either --text or --image. Leave one of them out.")
    inputs = [*options.text, *filter(None, [options.image])]
    if inputs and options.attribute_as_input:
        raise UserError("--attribute-as-input is for a table of numbers and categories.")
    if label in [*options.named, *inputs, *options.drop, *options.number, *options.date]:
        raise UserError(f"{label} is the label, and cannot have another role too.")
    if both := [column for column in options.drop if column in inputs]:
        raise UserError(f"{both[0]} cannot be both dropped and the model's input.")
    if options.attribute_as_input and (both := [c for c in options.drop if c in options.attribute]):
        raise UserError(
            f"--attribute-as-input keeps {both[0]} as an input. Leave out that flag, or --drop."
        )
    if both := [column for column in options.keep if column in options.drop]:
        raise UserError(f"--keep and --drop both name {both[0]}. Leave one of them out.")
    no_inputs = {label, *options.drop, *options.named}
    no_inputs -= {*options.attribute} if options.attribute_as_input else set()
    if both := [column for column in options.keep if column in no_inputs]:
        raise UserError(f"{both[0]} has another role, so --keep cannot make it an input.")
    kinds = Counter([*options.category, *options.number, *options.date])
    if twice := [column for column, count in kinds.items() if count > 1]:
        raise UserError(f"Give {twice[0]} only one of --category, --number and --date.")
    roles = dict.fromkeys(options.drop, "dropped")
    roles |= {column: "used by --holdout; not an input" for column, _ in options.held_out}
    for role in ("time", "environment", "entity", "weight"):
        column = getattr(options, role)
        roles |= {column: f"the {role}; not an input"} if column else {}
    attribute = "an attribute" if options.attribute_as_input else "an attribute; not an input"
    roles |= dict.fromkeys(options.attribute, attribute)
    return roles | ({options.split: "the split"} if options.split else {}) | {label: "the label"}
