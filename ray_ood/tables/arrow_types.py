"""Gives a typed column one plain Arrow type, whichever library wrote each of its parts."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_ood.io.pandas_import import use_pandas_for
from ray_ood.tables.cells import as_text

# A field's metadata holds a Hugging Face ClassLabel's names under this key, as a JSON list.
CLASSES = b"ray_ood.classes"
_PANDAS_TYPES = ("pandas.interval", "pandas.period")
TEXT = pa.large_string()


def class_labels(info: Any) -> dict[str, list[str]]:
    """The names of each ClassLabel column in a Hugging Face dataset's description."""
    features = info.get("features") if isinstance(info, dict) else None
    return {
        column: [str(name) for name in feature["names"]]
        for column, feature in (features.items() if isinstance(features, dict) else ())
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        if isinstance(feature.get("names"), list)
    }


def plain_schema(
    schema: pa.Schema, classes: Mapping[str, list[str]], raw_pandas: bool
) -> pa.Schema:
    """`classes` adds to the ClassLabel names in the schema's metadata. See `open_table` too."""
    use_pandas_for(schema)
    try:
        info = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info")
    except (ValueError, AttributeError):
        info = None
    classes = {**class_labels(info), **classes}
    fields = []
    for field in schema:
        if not raw_pandas and _pandas_type(field):
            field = pa.field(field.name, TEXT)
        elif field.name in classes and pa.types.is_integer(field.type):
            field = field.with_metadata({CLASSES: json.dumps(classes[field.name])})
        fields.append(pa.field(field.name, _plain_type(field.type), metadata=field.metadata))
    return pa.schema(fields)


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """Few of Arrow's functions take Polars' views, and 32-bit offsets end at 2 GB."""
    if pa.types.is_primitive(kind):
        return kind
    if pa.types.is_string(kind) or pa.types.is_string_view(kind):
        return TEXT
    if pa.types.is_binary(kind) or pa.types.is_binary_view(kind):
        return pa.large_binary()
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), _plain_type(kind.value_type), kind.ordered)
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _plain_type(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(_plain_type(kind.value_type))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_plain_type(kind.value_type), kind.list_size)
    return kind


def plain_column(column: pa.ChunkedArray, field: pa.Field, raw_pandas: bool) -> pa.ChunkedArray:
    """A column in the type that `plain_schema` gives its field."""
    if not raw_pandas and (found := _pandas_type(field)):
        return pa.chunked_array([_pandas_text(chunk, *found) for chunk in column.chunks], TEXT)
    kind = _plain_type(column.type)
    return column if kind == column.type else column.cast(kind)


def _pandas_type(field: pa.Field) -> tuple[str, dict[str, Any]] | None:
    """The name and settings of an Interval or Period type, whether or not pandas registered it."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if getattr(kind, "extension_name", None) in _PANDAS_TYPES:
        return kind.extension_name, json.loads(kind.__arrow_ext_serialize__())
    metadata = field.metadata or {}
    if (name := metadata.get(b"ARROW:extension:name", b"").decode()) in _PANDAS_TYPES:
        return name, json.loads(metadata[b"ARROW:extension:metadata"])
    return None


def _pandas_text(array: pa.Array, name: str, settings: dict[str, Any]) -> pa.Array:
    """Intervals or periods as `DataFrame.to_csv` writes them: `(17, 30]` or `2024-03`."""
    import pandas as pd

    if pa.types.is_dictionary(array.type):
        return _pandas_text(array.dictionary, name, settings).take(array.indices)

    def spell(value: Any) -> str:
        if name == "pandas.period":
            return str(pd.Period(ordinal=value, freq=settings["freq"]))
        ends = pd.Index([value["left"], value["right"]]).tolist()
        return str(pd.Interval(*ends, closed=settings["closed"]))

    values = getattr(array, "storage", array).to_pylist()
    return pa.array([None if value is None else spell(value) for value in values], TEXT)


def common_field(name: str, fields: Sequence[pa.Field]) -> pa.Field:
    """The field that holds one column of all parts. It is text only where nothing else fits."""
    if len(fields) == 1 and not pa.types.is_null(fields[0].type):
        return fields[0].with_name(name)
    typed = [field for field in fields if not pa.types.is_null(field.type)]
    kind = _common_type({field.type for field in typed})
    marks = [field.metadata or {} for field in typed]
    lists = [json.loads(mark[CLASSES]) for mark in marks if CLASSES in mark]
    if lists and pa.types.is_integer(kind):
        known = set(lists[0])
        added = dict.fromkeys(n for names in lists[1:] for n in names if n not in known)
        return pa.field(name, kind, metadata={CLASSES: json.dumps([*lists[0], *added])})
    agreed = marks and not lists and all(mark == marks[0] for mark in marks)
    return pa.field(name, kind, metadata=marks[0] or None if agreed else None)


def _common_type(kinds: set[pa.DataType]) -> pa.DataType:
    if len(kinds) > 1:
        kinds = {kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds}
    if len(kinds) == 1:
        return kinds.pop()
    if not kinds or TEXT in kinds:
        return TEXT
    if all(pa.types.is_timestamp(kind) or pa.types.is_date(kind) for kind in kinds):
        zones = {getattr(kind, "tz", None) for kind in kinds}
        if len(zones) > 1 and None in zones:
            return TEXT
        # Nanoseconds would end in the year 2262.
        return pa.timestamp("us", zones.pop() if len(zones) == 1 else "UTC")
    kinds = {pa.int8() if pa.types.is_boolean(kind) else kind for kind in kinds}
    schemas = [pa.schema([("column", kind)]) for kind in sorted(kinds, key=str)]
    try:
        kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return TEXT
    return pa.float64() if pa.types.is_floating(kind) else kind


def convert(column: pa.ChunkedArray, own: pa.Field, common: pa.Field) -> pa.ChunkedArray:
    """One part's column in the type of `common_field`. Raises ArrowException if it does not fit."""
    kind = common.type
    if column.type == kind:
        pass
    elif pa.types.is_null(column.type):
        column = pa.chunked_array([pa.nulls(len(column), kind)])
    elif kind == TEXT:
        if pa.types.is_struct(column.type) and "bytes" in column.type.names:
            raise pa.ArrowInvalid("images cannot become text")
        column = pa.chunked_array([as_text(column.combine_chunks())])
    elif pa.types.is_float32(column.type):  # Through text, 0.1 stays 0.1.
        column = column.cast(TEXT).cast(kind)
    else:
        column = column.cast(kind, safe=not pa.types.is_timestamp(kind))
    ours, all_names = (own.metadata or {}).get(CLASSES), (common.metadata or {}).get(CLASSES)
    if ours and all_names and ours != all_names:
        places = {name: place for place, name in enumerate(json.loads(all_names))}
        codes = pa.array([places[name] for name in json.loads(ours)], kind)
        found = pc.index_in(column, pa.array(np.arange(len(codes)), kind))
        column = pc.coalesce(codes.take(found), column)
    return column
