"""Sources whose columns have types: parquet, Arrow and ARFF files, and frames in memory."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ray_ood.errors import UserError, summary
from ray_ood.tables.arrow_types import plain_column, plain_schema
from ray_ood.tables.cells import Origin
from ray_ood.tables.files import File
from ray_ood.tables.part import Chunk, Part, Request, check_width, chunk_bytes, chunk_rows

# How an Arrow file (which is Feather's format too) and an Arrow stream begin.
ARROW_FILE, ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"


def read_parquet(file: File, request: Request) -> Part:
    with file.seekable() as stream:
        parquet = pq.ParquetFile(stream)
        schema, about = parquet.schema_arrow, parquet.metadata
        check_width(len(schema), file.name)
        size = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
        file.check_unpacked(max(size, about.num_rows * len(schema)))
        # The sizes that the file records count a repeated value once.
        varying = [field.name for field in schema if not pa.types.is_primitive(field.type)]
        if varying and (first := next(parquet.iter_batches(16, columns=varying), None)):
            size = max(size, first.nbytes * about.num_rows // len(first))
    names = schema.names

    def tables(places: Sequence[int]) -> Iterator[pa.Table]:
        asked = [names[place] for place in places]
        # Parquet picks columns by name, so a file that repeats a name is read whole.
        by_name = 0 < len(asked) < len(names) == len(set(names))
        width = len(asked) if by_name else len(names)
        fixed = by_name and set(asked).isdisjoint(varying)
        total = 8 * width * about.num_rows if fixed else size
        rows = min(chunk_rows(width), 1 + chunk_bytes(width) * about.num_rows // max(1, total))
        unpacked = 0
        with file.seekable() as stream:
            reader = pq.ParquetFile(stream, pre_buffer=False)
            for batch in reader.iter_batches(rows, columns=asked if by_name else None):
                unpacked += sum(
                    c.nbytes for c in batch.columns if not pa.types.is_primitive(c.type)
                )
                file.check_unpacked(unpacked)
                yield pa.Table.from_batches([batch]).select(asked if by_name else places)

    return _part(file.name, schema, tables, request, file)


def read_arrow(file: File, request: Request) -> Part:
    """An Arrow or Feather file, or an Arrow stream such as Hugging Face's `save_to_disk` writes."""
    is_stream = file.start.startswith(ARROW_STREAM)
    open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
    with file.seekable() as stream:
        schema = open_reader(stream).schema

    def batches() -> Iterator[pa.RecordBatch]:
        with file.seekable() as stream:
            reader, unpacked = open_reader(stream), 0
            found = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            for batch in found:
                file.check_unpacked(unpacked := unpacked + batch.nbytes)
                batch.validate(full=True)  # A damaged offset would read outside its buffer.
                yield batch

    def tables(places: Sequence[int]) -> Iterator[pa.Table]:
        for batch in batches():
            yield from _slices(pa.Table.from_batches([batch]), places)

    return replace(_part(file.name, schema, tables, request, file), is_columnar=False)


def table_part(name: str, table: pa.Table, request: Request) -> Part:
    return _part(name, table.schema, partial(_slices, table), request)


def _slices(table: pa.Table, places: Sequence[int]) -> Iterator[pa.Table]:
    step = chunk_rows(len(places))
    return (table.select(places).slice(start, step) for start in range(0, len(table), step))


def is_ray_dataset(source: Any) -> bool:
    """Known by its methods, so that reading another kind of table does not import Ray."""
    return hasattr(source, "iter_batches") and hasattr(source, "materialize")


def is_frame(source: Any) -> bool:
    return hasattr(source, "iloc") and hasattr(source, "columns")


def in_order(dataset: Any) -> Any:
    """A Ray Dataset's copy that keeps its rows in order. The user's own is left as it is."""
    ordered = type(dataset).copy(dataset, _deep_copy=True)
    ordered.context.execution_options.preserve_order = True
    return ordered


def read_object(source: Any, request: Request) -> Part:
    if is_ray_dataset(source):
        return _read_ray(in_order(source), request)
    if is_frame(source):
        name, table = "the DataFrame", from_frame(source)
    elif isinstance(source, pa.Table):
        name, table = "the table", source
    elif isinstance(getattr(getattr(source, "data", None), "table", None), pa.Table):
        # A Hugging Face Dataset. Its own table lacks what `select`, `filter` and `shuffle` did.
        name, table = "the Dataset", source.with_format("arrow")[:]
    elif hasattr(source, "__arrow_c_stream__") and not hasattr(source, "iloc"):
        name, table = "the table", pa.table(source)
    else:
        raise UserError(
            f"Cannot read a {type(source).__name__} as a table. Give a file's path, a pandas "
            "DataFrame, an Arrow table or a Ray Dataset."
        )
    return table_part(name, table, request)


def _read_ray(ordered: Any, request: Request) -> Part:
    def tables(places: Sequence[int]) -> Iterator[pa.Table]:
        asked = [fields.field(place).name for place in places]
        for table in ordered.iter_batches(batch_size=4096, batch_format="pyarrow"):
            yield table.select(asked)

    if (schema := ordered.schema()) is None:
        raise UserError("The Ray Dataset has no rows.")
    # A column of Python objects, or of nothing but gaps, has no type until more of it is read.
    kinds = [
        kind if isinstance(kind, pa.DataType) and kind != pa.null() else pa.large_string()
        for kind in schema.types
    ]
    fields = pa.schema(list(zip(schema.names, kinds, strict=True)))
    return replace(_part("the Ray Dataset", fields, tables, request), is_columnar=False)


def from_frame(frame: Any) -> pa.Table:
    if named := [n for n in frame.index.names if n is not None and n not in frame.columns]:
        frame = frame.reset_index(named)
    columns = []
    for _, column in frame.items():
        try:
            columns.append(pa.array(column, from_pandas=True))
        except (pa.ArrowException, OverflowError):  # Numbers and words in one column.
            columns.append(pa.array(column.astype("string"), from_pandas=True))
    return pa.table(columns, names=[str(name) for name in frame.columns])


def _part(
    name: str,
    schema: pa.Schema,
    tables: Callable[[Sequence[int]], Iterable[pa.Table]],
    request: Request,
    file: File | None = None,
) -> Part:
    check_width(len(schema), name)
    # In a file, pandas stores an index that has no name as a column.
    is_index = [file is not None and c.startswith("__index_level_") for c in schema.names]
    kept = [place for place, left_out in enumerate(is_index) if not left_out]
    fields = [schema.field(place) for place in kept]
    classes = file.classes if file else {}
    plain = plain_schema(pa.schema(fields, schema.metadata), classes, request.raw_pandas)

    def chunks(places: Sequence[int]) -> Iterator[Chunk]:
        done, asked = 0, [fields[place] for place in places]
        for table in tables([kept[place] for place in places]):
            columns = [
                plain_column(column, field, request.raw_pandas)
                for column, field in zip(table.columns, asked, strict=True)
            ]
            yield pa.table(columns, names=table.column_names), np.arange(len(table)) + done + 1
            done += len(table)

    return Part(Origin(name), plain, chunks, is_columnar=True)


def is_arff(file: File) -> bool:
    with file.text() as stream:
        lines = (line.strip() for line in itertools.islice(stream, 10_000))
        first = next((line for line in lines if line and not line.startswith("%")), "")
    return first[:10].lower() in ("@relation ", "@relation\t")


def read_arff(file: File, request: Request) -> Part:
    from scipy.io import arff

    with file.text() as stream:
        text = io.StringIO(stream.read(), newline=None)
    try:
        rows, about = arff.loadarff(text)
    except Exception as error:  # Its parser fails in many ways, on valid files too.
        raise UserError(
            f"Cannot read {file.name} as ARFF ({summary(error)}). Only numeric, date and plain "
            "ASCII nominal attributes are read, and no sparse rows. Save it as CSV or parquet."
        ) from error
    names = [name.strip("'\"") for name in about.names()]
    table = pa.table([_column(rows[name]) for name in about.names()], names=names)
    return table_part(file.name, table, request)


def _column(values: np.ndarray) -> pa.Array:
    if values.dtype.kind == "M":
        values = values.astype("datetime64[s]")
    if values.dtype.kind != "S":
        return pa.array(np.ascontiguousarray(values), from_pandas=True)
    text = pa.array(values.astype(str).tolist(), pa.large_string())
    return pc.if_else(pc.equal(text, "?"), None, text)
