"""The slices of an audited table, from all the columns that are not the model's own."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_ood.auditing.scores import own_columns
from ray_ood.data.labels import Labels
from ray_ood.data.samplers import generator
from ray_ood.errors import UserError
from ray_ood.groups.cues.base import Condition
from ray_ood.groups.cues.columns import Column
from ray_ood.groups.cues.text import word_conditions
from ray_ood.groups.slices import find_slices
from ray_ood.io.events import note
from ray_ood.tables import Cells, Table
from ray_ood.tables.dates import parse_dates
from ray_ood.tables.names import distinct
from ray_ood.tables.numbers import is_gap
from ray_ood.tables.values import class_names

_MOST_ROWS = 100_000
# A column of numbers or dates may have this share of other cells, which count as gaps.
_STRAY = 0.02


def table_slices(
    table: Table,
    rows: np.ndarray,
    label: str,
    outputs: Collection[str | None],
    labels: Labels,
    prediction: np.ndarray,
) -> list[dict[str, Any]]:
    """`labels` and `prediction` are those of the `rows` of the table. `outputs` are the model's."""
    ours = {label, *outputs, *own_columns(table.columns)}
    columns = [c for c in table.columns if c not in ours and _is_plain(table.schema.field(c))]
    if not columns:
        raise UserError(
            f"--find-slices needs columns that describe the rows, and {table.name} has only the "
            "label and the model's outputs. Add the model's inputs to it."
        )
    if len(rows) > _MOST_ROWS:
        note(f"Slices are sought in {_MOST_ROWS:,} random rows of the {len(rows):,}.")
    chosen = np.sort(generator(2).permutation(len(rows))[:_MOST_ROWS])
    cells, correct = table.read(columns).take(rows[chosen]), (labels.label == prediction)[chosen]
    conditions = (each for column in columns for each in _conditions(cells, column))
    # A column that says whether the prediction was right explains every mistake, and nothing.
    conditions = (each for each in conditions if 0 < (each.holds == correct).sum() < len(correct))
    names = [f"{label} = {name}" for name in labels.classes]
    slices = find_slices(conditions, correct, labels.label[chosen], names)
    return [found.entry(correct) for found in slices]


def _is_plain(field: pa.Field) -> bool:
    kinds = (pa.types.is_nested, pa.types.is_binary, pa.types.is_large_binary)
    return not any(is_kind(field.type) for is_kind in kinds)


def _conditions(cells: Cells, name: str) -> Iterator[Condition]:
    text = cells.text(name)
    gaps = is_gap(text)
    values, codes = distinct(pc.if_else(gaps, None, text))
    parsed, stray = cells.parse_numbers(name), _STRAY * (~gaps).sum()
    if named := class_names(cells.data.schema.field(name)):
        known = (parsed.values >= 0) & (parsed.values < len(named))
        return Column(name, np.where(known, parsed.values, np.nan), named).conditions()
    # A code such as 007 is no quantity, and a slice should spell it as the file does.
    padded = any(value[0] == "0" and value[1:2].isdigit() for value in values[:100])
    if parsed.wrong.sum() <= stray and not padded:
        return Column(name, np.where(np.isinf(parsed.values), np.nan, parsed.values)).conditions()
    if np.mean([value.count(" ") for value in values]) >= 3 and len(values) > len(text) / 10:
        return word_conditions(name, text.fill_null("").to_pylist())
    dates = parse_dates(cells, name, None)
    if dates.wrong.sum() <= stray and not dates.ambiguous.any():
        return Column(name, dates.values, is_date=True).conditions()
    return Column(name, np.where(codes < 0, np.nan, codes), values).conditions()
