"""Rows as CSV or Parquet, written as they come."""

import gzip
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

MARK = "NOT_PRIVATE"
"""The last column of every file that is made from a seeded release."""


def write_rows(path: Path, tables: Iterable[pa.Table], private: bool, *, quoted: bool = True) -> None:
    """Write one or more tables with the same columns. The path's ending picks Parquet, CSV or gzipped CSV.

    Unless `quoted`, the text must be ours, and free of commas.
    """
    marked = iter(tables if private else map(_marked, tables))
    first = next(marked)
    if path.suffix == ".parquet":
        with pyarrow.parquet.ParquetWriter(
            path, first.schema, compression="zstd", store_schema=False
        ) as file:
            for table in chain([first], marked):
                file.write_table(table)
        return
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="needed" if quoted else "none")
    # Arrow's own gzip is fixed at the slowest level.
    with gzip.open(path, "wb", compresslevel=3) if path.suffix == ".gz" else path.open("wb") as sink:
        headings = [pa.array([name]) for name in first.column_names]
        for table in chain([pa.table(headings, first.column_names), first], marked):
            pyarrow.csv.write_csv(
                pa.table(list(map(inert, table.columns)), table.column_names), sink, options
            )


def _marked(table: pa.Table) -> pa.Table:
    return table.append_column(MARK, repeated("seeded", len(table)))


def repeated(text: str, rows: int) -> pa.Array:
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int8()), rows), [text])


def inert(column: pa.ChunkedArray | pa.Array) -> pa.Array:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front. Quotes do not stop it."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_dictionary(column.type):
        return pa.DictionaryArray.from_arrays(column.indices, inert(column.dictionary))
    if column.type not in (pa.string(), pa.large_string()):
        return column
    guarded = pc.replace_substring_regex(column, r"^(\s*[-=+@])", r"'\1")
    return pc.if_else(pc.match_substring_regex(column, r"^[-+]?[0-9]+$"), column, guarded)
