"""Attributes that are derived from a column: `age:25,45,65`, `income:missing`, `review~phrase`."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_ood.errors import UserError
from ray_ood.tables.arrow_types import CLASSES
from ray_ood.tables.cells import Cells
from ray_ood.tables.phrases import cut, holds
from ray_ood.tables.table import Table
from ray_ood.tables.values import MISSING, SOURCE_COLUMN, class_names

_GAPS = "missing"


@dataclass(frozen=True)
class Derived:
    """Whether `column` holds `phrase`, or its bin between `edges`, or else whether it is a gap."""

    column: str
    phrase: str | None = None
    edges: tuple[float, ...] = ()

    @property
    def name(self) -> str:
        """As a flag writes it."""
        if self.phrase:
            return f"{self.column}~{self.phrase}"
        return f"{self.column}:{','.join(map(_written, self.edges)) or _GAPS}"

    @classmethod
    def parse(cls, table: Table, name: str) -> "Derived | None":
        """None where `name` is meant as a column. A column's own name may hold `:` or `~`."""
        splits = [] if table.get(name) else _splits(name)
        for column, sign, rest in splits:
            if not (found := table.get(column)):
                continue
            if sign == "~" and rest.strip():
                return cls(found, phrase=" ".join(rest.split()))
            if sign == "~":
                raise UserError(f"{name} names no phrase. Write it as '{found}~sent from my'.")
            return cls(found) if rest.strip() == _GAPS else cls(found, edges=_edges(name, rest))
        if splits and not all(map(table.get, name.split(","))):
            table.find(splits[-1][0])  # Refuses the misspelt column, and suggests the nearest.
        return None

    def read(self, cells: Cells, unknown: Sequence[str] = ()) -> tuple[np.ndarray, list[str]]:
        """Each row's code, which is -1 where it is unknown, and the names of the codes."""
        text = cells.text(self.column)
        if self.phrase:
            names = [f'without "{self.phrase}"', f'with "{self.phrase}"']
            return holds(text, self.phrase).astype(np.int64), names
        words = pa.array([None, *MISSING, *map(str.lower, unknown)], text.type)
        gaps = pc.is_in(pc.utf8_lower(text), words).to_numpy(False)
        if not self.edges:
            return gaps.astype(np.int64), [f"{self.column} given", f"{self.column} missing"]
        values = np.full(len(cells), np.nan)
        values[~gaps] = cells.only(self.column).take(np.flatnonzero(~gaps)).numbers(self.column)
        edges = [_written(edge) for edge in self.edges]
        between = [f"{low} to under {high}" for low, high in itertools.pairwise(edges)]
        names = [f"under {edges[0]}", *between, f"{edges[-1]} or more"]
        return np.where(np.isnan(values), -1, np.digitize(values, self.edges)), names


def _splits(name: str) -> list[tuple[str, str, str]]:
    """Each way to read `name` as a column, a sign and the rest, the longest column first."""
    places = [place for place, sign in enumerate(name) if sign in ":~" and place]
    return [(name[:place], name[place], name[place + 1 :]) for place in reversed(places)]


def _written(edge: float) -> str:
    return f"{edge:.15g}"


def _edges(name: str, listed: str) -> tuple[float, ...]:
    try:
        edges = tuple(map(float, listed.split(",")))
    except ValueError:
        edges = (math.nan,)
    if not np.isfinite(edges).all() or (np.diff(edges) <= 0).any():
        raise UserError(
            f"In {name}, the edges of the bins must be numbers in rising order, as in "
            "'age:25,45,65'."
        )
    return edges


def possible_columns(names: Iterable[str]) -> list[str]:
    """The columns that `names` may speak of, before the table's header is known."""
    return [column for name in names for column in (name, *(s[0] for s in _splits(name)))]


def with_derived(cells: Cells, derived: Iterable[Derived], unknown: Sequence[str] = ()) -> Cells:
    """`cells` with one more column for each of `derived`, under its name."""
    data = cells.data
    for each in derived:
        codes, names = each.read(cells, unknown)
        metadata = {CLASSES: json.dumps(names), SOURCE_COLUMN: each.column}
        field = pa.field(each.name, pa.int64(), metadata=metadata)
        data = data.append_column(field, pa.array(codes, mask=codes < 0))
    return replace(cells, data=data)


def check_variation(cells: Cells, derived: Iterable[Derived]) -> None:
    """Refuse a derived column of `cells` that is the same in every row, as a typo would make it."""
    for each in derived:
        present = cells.data[each.name].drop_null().unique().to_pylist()
        if len(present) == 1:
            name = (class_names(cells.data.schema.field(each.name)) or [])[present[0]]
            raise UserError(
                f"{each.name} makes no groups, since every row is '{name}'. Check the "
                f"{'spelling of the phrase' if each.phrase else 'column and its values'}."
            )


def without_phrases(cells: Cells, phrases: Mapping[str, Sequence[str]]) -> Cells:
    """`cells` with the phrases cut out of their columns."""
    for column, own in phrases.items():
        text = cells.text(column)
        for phrase in own:
            text = cut(text, phrase)
        place = cells.data.column_names.index(column)
        cells = replace(cells, data=cells.data.set_column(place, column, text))
    return cells
