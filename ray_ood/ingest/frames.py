"""Prepares inputs, labels and attributes that come apart, as scikit-learn passes them."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ray_ood.ingest.findings import Prepared
from ray_ood.ingest.options import TableOptions
from ray_ood.ingest.table import prepare_table
from ray_ood.tables import header_key
from ray_ood.tables.arrow_types import CLASSES
from ray_ood.tables.columnar import from_frame


def attribute_frame(sensitive_features: Any) -> pd.DataFrame | None:
    """A column for each attribute. Rows are matched by their place, never by an index."""
    if sensitive_features is None:
        return None
    if isinstance(sensitive_features, dict):
        sensitive_features = {name: list(values) for name, values in sensitive_features.items()}
    frame = pd.DataFrame(sensitive_features).reset_index(drop=True)
    return frame.rename(columns=lambda name: name if isinstance(name, str) else f"attribute {name}")


def _is_unordered(kind: Any) -> bool:
    return isinstance(kind, pd.CategoricalDtype) and not kind.ordered


def prepare_frame(
    inputs: pd.DataFrame,
    label: np.ndarray,
    classes: Sequence[str],
    attributes: pd.DataFrame | None,
    entity: Any,
    weight: Any,
    shares: Sequence[float],
    seed: int,
) -> Prepared:
    """`label` holds places in `classes`. Every column of `inputs` is read, as its user asked."""
    taken, added = set(map(header_key, inputs.columns)), {}

    def add(wanted: str, values: Any) -> str:
        name, copy = wanted, 1
        while header_key(name) in taken:
            name = f"{wanted} {(copy := copy + 1)}"
        taken.add(header_key(name))
        added[name] = values
        return name

    columns = () if attributes is None else attributes.items()
    options: dict[str, Any] = {
        "label": add("label", label),
        "attribute": [add(name, values) for name, values in columns],
        "keep": list(inputs.columns),
        "category": [name for name, kind in inputs.dtypes.items() if _is_unordered(kind)],
        "shares": list(shares),
        "seed": seed,
        "draw_splits": True,
    }
    if entity is not None:
        options["entity"] = add("entity", np.asarray(entity))
    if weight is not None:
        options["weight"] = add("weight", np.asarray(weight, np.float64))
    table = from_frame(pd.concat([inputs, pd.DataFrame(added)], axis=1))
    # Named codes keep the classes in their order, and apart however alike they are spelt.
    field = pa.field(options["label"], pa.int64(), metadata={CLASSES: json.dumps(list(classes))})
    table = table.set_column(len(inputs.columns), field, pa.array(label, pa.int64()))
    return prepare_table(table, TableOptions.given(options, "table"))
