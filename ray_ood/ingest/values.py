"""`values.parquet`: a table's input columns before they are coded, so that a fold can code them.

It has a row for each of the dataset's, split after split. A column is named `KIND.NAME`.
"""

from collections.abc import Mapping
from typing import cast

import numpy as np
import pyarrow as pa

from ray_ood.data.preprocessing import Number, Preprocessing
from ray_ood.errors import UserError
from ray_ood.ingest.columns import FittedColumns, fit_features
from ray_ood.ingest.kinds import Kind
from ray_ood.tables import Cells, Coding
from ray_ood.tables.cells import Origin

# A row's place in the source, and a code that is equal among copies.
ROW, COPY = "row", "copy"


def values_of(
    cells: Cells,
    kinds: Mapping[str, Kind],
    fitted: FittedColumns,
    splits: np.ndarray,
    contents: np.ndarray | None,
) -> pa.Table:
    """`splits` has the code of each row's split, and `contents` is None if there are no copies."""
    rows = np.arange(len(cells))
    columns = {ROW: rows, COPY: rows if contents is None else contents}
    for name in sorted(kinds):
        is_read = name in fitted.numbers
        columns[f"{kinds[name]}.{name}"] = fitted.numbers[name] if is_read else cells.text(name)
    return pa.table(columns).take(np.argsort(splits, kind="stable")[(splits < 0).sum() :])


def refit(
    values: pa.Table, train: np.ndarray, entities: np.ndarray, steps: Preprocessing
) -> FittedColumns:
    """Codes that are fitted to the rows `train` alone. `steps` are the dataset's own."""
    values = values.drop_columns([ROW, COPY]).combine_chunks()
    kinds = {
        name: cast(Kind, kind) for kind, name in (c.split(".", 1) for c in values.column_names)
    }
    values, rows = values.rename_columns(list(kinds)), np.arange(len(values))
    matching = steps.reading.matching
    exact = [name for name in matching if matching[name] == "exact"]
    fitted = fit_features(
        Cells(values, rows, 0 * rows, [Origin("the dataset")]),
        train,
        kinds,
        coding=Coding(exact=exact, ignore_case=matching.keys() - exact),
        lenient=[f.column for f in steps.features if isinstance(f, Number) and f.lenient],
        entities=entities,
        numbers={n: values[n].to_numpy() for n in kinds if kinds[n] in ("number", "date")},
    )
    if not fitted.features:
        raise UserError("No column varies among the training rows. Add columns, or more rows.")
    return fitted
