"""Typed settings, and the ranges that an experiment writes in place of a value to search."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from ray_ood.errors import UserError, unknown

_INTERVALS = ("loguniform", "uniform", "int")
_LISTS = ("choice", "grid")


def setting(default: Any, search: dict[str, Any] | None = None, **limits: Any) -> Any:
    """Declare a setting of a method, with its default and the range to search.

    Parameters
    ----------
    default : number, str, bool or None
        The value that `train` uses, and that a search tries first.
    search : dict, optional
        The range that `tune` searches unless the experiment gives another. It is written as in
        an experiment file: `{"loguniform": [0.01, 10]}`, or with `uniform`, `int` or `choice`.
    **limits
        Bounds on any value of the setting, as for `pydantic.Field`: `ge`, `gt`, `le` and `lt`.

    Returns
    -------
    pydantic.fields.FieldInfo
        A field for the method's `Config` class.

    Examples
    --------
    >>> from ray_ood import Method, setting
    >>> class Config(Method.Config):
    ...     strength: float = setting(0.1, {"loguniform": [1e-3, 1]}, ge=0)
    >>> Config().strength
    0.1
    """
    return Field(default, json_schema_extra={"search": search} if search else None, **limits)


class Settings(BaseModel):
    """A section of an experiment. A keyword such as `lambda` is declared as `lambda_`."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        alias_generator=lambda name: name.removesuffix("_"),
        serialize_by_alias=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_bool_for_number(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[info.field_name or ""]
        if isinstance(value, bool) and "bool" not in str(field.annotation):
            raise ValueError("it is not a true-or-false setting")
        return value

    @classmethod
    def names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def default_ranges(cls) -> dict[str, Any]:
        return {
            field.alias or name: field.json_schema_extra["search"]
            for name, field in cls.model_fields.items()
            if isinstance(field.json_schema_extra, dict)
        }

    @classmethod
    def parse(cls, values: object, where: str) -> Self:
        """Validate `values`, the section at the dotted key `where`. Mistakes raise UserError."""
        prefix = f"{where}." if where else ""
        if not isinstance(values, Mapping):
            raise UserError(f"'{where}' must hold keys and values, not {values!r}.")
        for key in values:
            if key not in cls.names():
                raise unknown("key", key, cls.names(), where)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            causes = [e["msg"] for e in error.errors() if e["loc"][:1] == first["loc"][:1]]
            cause = ", or ".join(
                dict.fromkeys(
                    text.removeprefix("Value error, ").replace("Input should", "it should")
                    for text in causes
                )
            )
            if not first["loc"]:
                raise UserError(f"In '{where}': {cause}.") from error
            key = f"{prefix}{first['loc'][0]}"
            if first["type"] == "missing":
                raise UserError(f"The key '{key}' is missing. Add it.") from error
            raise UserError(f"'{key}' cannot be {first['input']!r}: {cause}.") from error


@dataclass(frozen=True)
class Range:
    """`values` holds an interval's two ends, or a list's options."""

    kind: str
    values: tuple[Any, ...]
    # Replaces the setting's own default, which `train` and a search's first trial use.
    default: Any = None

    @classmethod
    def parse(cls, written: Mapping[str, Any], key: str) -> "Range":
        kinds = [kind for kind in written if kind != "default"]
        for kind in kinds:
            if kind not in _INTERVALS + _LISTS:
                raise unknown("kind of range", kind, _INTERVALS + _LISTS, key)
        if len(kinds) != 1:
            raise UserError(f"'{key}' needs one range, such as {{loguniform: [0.01, 10]}}.")
        kind, values = kinds[0], written[kinds[0]]
        if problem := _problem(kind, values):
            raise UserError(f"The range {{{kind}: {values}}} of '{key}' is impossible: {problem}.")
        return cls(kind, tuple(values), written.get("default"))

    def written(self) -> dict[str, Any]:
        default = {} if self.default is None else {"default": self.default}
        return {self.kind: list(self.values), **default}

    def options(self) -> range | tuple[Any, ...] | None:
        """Every value in the range, or None if the range is continuous."""
        if self.kind in _LISTS:
            return self.values
        return range(self.values[0], self.values[1] + 1) if self.kind == "int" else None

    def share(self, value: Any) -> float:
        """How far along an interval the value lies, from 0 to 1 on the interval's own scale."""
        bent = math.log if self.kind == "loguniform" else float
        low, high = map(bent, (min(self.values), max(self.values)))
        return (bent(value) - low) / (high - low)

    def at(self, share: float) -> Any:
        """The inverse of `share`, within the range. A list gives each option an equal part."""
        if self.kind in _LISTS:
            return self.values[min(int(share * len(self.values)), len(self.values) - 1)]
        low, high = self.values
        if self.kind == "loguniform":
            return self.nearest(low * (high / low) ** share)
        return self.nearest(low + (high - low) * share)

    def nearest(self, value: Any) -> Any:
        """The value of the range that is closest to `value`. None if none can be called so."""
        if self.kind in _LISTS and value in self.values:
            return self.values[self.values.index(value)]
        numbers = [option for option in self.values if _is_number(option)]
        if not _is_number(value) or not numbers:
            return None
        if self.kind in _LISTS:
            return min(numbers, key=lambda option: abs(option - value))
        clipped = min(max(value, self.values[0]), self.values[1])
        return round(clipped) if self.kind == "int" else float(clipped)

    def __contains__(self, value: Any) -> bool:
        if self.kind in _LISTS:
            return value in self.values
        if not _is_number(value) or (self.kind == "int" and value % 1):
            return False
        return bool(self.values[0] <= value <= self.values[1])


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _problem(kind: str, values: Any) -> str | None:
    if kind in _LISTS:
        if not isinstance(values, list) or not values:
            return "list at least one value, as in [1, 2]"
        if any(isinstance(value, list | dict) for value in values):
            return "list plain values only"
        return "list each value once" if len(set(values)) < len(values) else None
    if not isinstance(values, list) or len(values) != 2 or not all(map(_is_number, values)):
        return "give two numbers, as in [low, high]"
    if values[0] >= values[1]:
        return "the first end must be below the second; to fix a value, write it alone"
    if kind == "loguniform" and values[0] <= 0:
        return "a logarithmic range must start above 0"
    if kind == "int" and not all(isinstance(value, int) for value in values):
        return "its ends must be whole numbers"
    return None
