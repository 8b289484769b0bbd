"""Parquet files. They need the `parquet` extra."""

import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from umbel.errors import InputError
from umbel.io.tables.cells import as_cell_text, encodable
from umbel.io.tables.streams import BinaryFile
from umbel.io.tables.table import Row, Table, distinct_titles
from umbel.support.extras import needed

READ_ROWS = 256
GROUP_ROWS = 4096
MAX_EXACT_FLOAT = 1 << 53
MAX_INT64 = (1 << 63) - 1
NANOSECOND_RANGE_MS = MAX_INT64 // 10**6
ARROW_TYPES = {
    str: "string",
    bool: "bool",
    int: "int64",
    float: "float64",
    datetime.datetime: "timestamp[us]",
    datetime.date: "date32",
}


def arrow() -> Any:
    """The pyarrow module, with its Parquet part."""
    needed("pyarrow.parquet", "parquet", "Parquet")
    return needed("pyarrow", "parquet", "Parquet")


def python_values(column: Any) -> list[Any]:
    """An Arrow column's values. Those that Python lacks, such as nanoseconds or the year 10000, become text."""
    with suppress(ValueError, OverflowError, LookupError):
        has_nanoseconds = getattr(column.type, "unit", "") == "ns"
        if has_nanoseconds:  # as text, a duration would be a number without its unit
            column = column.cast(arrow().duration("us") if arrow().types.is_duration(column.type) else "string")
        return list(column.to_pylist())
    return list(map(_python_value, column))


def _python_value(scalar: Any) -> Any:
    with suppress(ValueError, OverflowError, LookupError):
        return scalar.as_py()
    if isinstance(scalar, arrow().StructScalar):
        return {name: _python_value(field) for name, field in scalar.items()}
    if isinstance(scalar, arrow().ListScalar):
        return python_values(scalar.values)
    if isinstance(scalar, arrow().StringScalar):  # which is not UTF-8
        return scalar.as_buffer().to_pybytes().decode(errors="backslashreplace")
    with suppress(ValueError, NotImplementedError):
        return scalar.cast("string").as_py()
    return str(scalar.value)


def read_parquet(file: BinaryFile) -> Table:
    with _opened(file, "ms") as parquet:
        header = parquet.schema_arrow.names
        int96_unit = "us" if _has_far_int96_times(parquet) else "ns"

    def rows() -> Iterator[Row]:
        number = 0
        with _opened(file, int96_unit) as parquet:
            for batch in parquet.iter_batches(READ_ROWS):
                for index, cells in enumerate(zip(*map(python_values, batch.columns), strict=True)):
                    number += 1
                    yield Row(number, list(cells), arrow_batch=batch, arrow_index=index)

    return Table(file.source, "parquet", header, rows)


@contextmanager
def _opened(file: BinaryFile, int96_unit: str) -> Iterator[Any]:
    pa = arrow()
    with file.open() as content:
        try:
            yield pa.parquet.ParquetFile(content, buffer_size=1 << 20, coerce_int96_timestamp_unit=int96_unit)
        except (pa.ArrowException, OSError):
            raise InputError(
                f"{file.source} is not a readable Parquet file: it is damaged, cut short or encrypted, "
                "or it needs a newer pyarrow"
            ) from None


def _has_far_int96_times(parquet: Any) -> bool:
    """Whether a time in Spark's old type, such as 9999-12-31, would wrap around if it were read in nanoseconds."""
    int96_paths = {column.path for column in parquet.schema if column.physical_type == "INT96"}
    names = [name for name in parquet.schema_arrow.names if name in int96_paths]
    if not names:
        return False
    columns = (column for batch in parquet.iter_batches(columns=names) for column in batch.columns)
    return any(abs(time or 0) > NANOSECOND_RANGE_MS for column in columns for time in column.cast("int64").to_pylist())


def write_parquet(path: Path, table: Table, added: Mapping[str, type], rows: Iterable[Row]) -> None:
    """Writes the rows in groups. Columns that came from Parquet never pass through Python, so they keep their types."""
    pa = arrow()
    first_row = next(table.rows(), None) if table.kind == "parquet" else None
    if first_row:
        schema = first_row.arrow_batch.schema
        built_columns = dict(added)
    else:
        schema = pa.schema([])
        built_columns = dict(zip(distinct_titles(table.header), _column_types(table), strict=True)) | dict(added)
    first_built = len(schema)
    for name, kind in built_columns.items():
        schema = schema.append(pa.field(encodable(name), ARROW_TYPES[kind]))

    remaining = iter(rows)
    with pa.parquet.ParquetWriter(path, schema) as writer:
        while group := list(islice(remaining, GROUP_ROWS)):
            arrays = _original_columns(group) if first_row else []
            for column, kind in enumerate(built_columns.values(), first_built):
                arrays.append(_array([row.cells[column] for row in group], kind))
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))


def _array(cells: list[Any], kind: type) -> Any:
    if kind is str:
        cells = [None if cell is None else encodable(as_cell_text(cell)) for cell in cells]
    return arrow().array(cells, ARROW_TYPES[kind])


def _original_columns(group: Sequence[Row]) -> list[Any]:
    """The columns of consecutive rows, cut from the batches in which they were read."""
    slices = []
    for _, batch_rows in groupby(group, key=lambda row: row.line - row.arrow_index):
        first, *others = batch_rows
        slices.append(first.arrow_batch.slice(first.arrow_index, 1 + len(others)))
    return list(arrow().Table.from_batches(slices).columns)


def _column_types(table: Table) -> list[type]:
    """Each column's type: that of all its cells if they have the same, and text otherwise."""
    if table.kind == "csv":
        return [str] * len(table.header)
    cell_types = [set[type]() for _ in table.header]
    largest_ints = [0] * len(table.header)
    for row in table.rows():
        for column, cell in enumerate(row.cells):
            if cell is not None:
                cell_types[column].add(type(cell))
            if type(cell) is int:
                largest_ints[column] = max(largest_ints[column], abs(cell))
    return list(map(common_type, cell_types, largest_ints))


def common_type(cell_types: set[type], largest_int: int) -> type:
    if cell_types == {int, float} and largest_int <= MAX_EXACT_FLOAT:
        return float
    if len(cell_types) == 1 and cell_types <= ARROW_TYPES.keys() and largest_int <= MAX_INT64:
        return cell_types.pop()
    return str
