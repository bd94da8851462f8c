"""Arrow imports pandas with its first array, which takes a third of a short command's time."""

import sys

import pyarrow as pa


class _NoPandas:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def put_off_pandas() -> None:
    """Have Arrow work as if pandas were not installed, until it is asked for a DataFrame.

    Meanwhile it would not know a DataFrame that it is given, so this is only for our own commands.
    """
    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)


def use_pandas_for(schema: pa.Schema) -> None:
    """Only pandas has Python values for times in nanoseconds."""
    if any("[ns" in str(kind) for kind in set(schema.types)):
        pa.array([], pa.int8()).to_pandas()
