"""Conversions between NumPy rows and Arrow columns."""

import math

import numpy as np
import pyarrow as pa


def to_arrow(rows: np.ndarray) -> pa.Array:
    """One fixed-size list for each row, whatever the row's shape."""
    flat = pa.array(rows.reshape(-1), pa.large_string() if rows.dtype == object else None)
    return pa.FixedSizeListArray.from_arrays(flat, math.prod(rows.shape[1:]))


def from_arrow(column: pa.ChunkedArray, shape: tuple[int, ...]) -> np.ndarray:
    flat: np.ndarray = column.combine_chunks().flatten().to_numpy(zero_copy_only=False)
    return flat.reshape(-1, *shape)
