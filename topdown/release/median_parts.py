"""The Parquet files that hold a level's medians.

One median for each area is stored as the columns `area` and `median`. Several are stored as a row for each
area, median and group: `area`, `of`, a column for each attribute that makes groups, and `median` as text.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from topdown.common.arrays import Ints
from topdown.common.errors import CheckError
from topdown.privacy.proposal import Query


def encode_medians(ids: pa.Array, queries: Sequence[Query], positions: Sequence[Ints]) -> bytes:
    """`positions` has each query's medians, `(areas, groups)`, as positions on its margin's last axis."""
    values = [
        _values(query, queries).take(each.ravel()) for query, each in zip(queries, positions, strict=True)
    ]
    sink = pa.BufferOutputStream()
    pq.write_table(
        _keys(ids, queries).append_column("median", pa.concat_arrays(values)), sink, compression="zstd"
    )
    return bytes(sink.getvalue().to_pybytes())


def read_medians(path: Path, ids: pa.Array, queries: Sequence[Query]) -> list[Ints]:
    """The inverse of `encode_medians`."""
    with pq.ParquetFile(path) as file:
        table = file.read(use_threads=False)
    keys = _keys(ids, queries)
    names = keys.column_names
    if table.column_names != [*names, "median"] or not table.select(names).cast(keys.schema).equals(keys):
        raise CheckError(f"{path} does not give each of its areas one median")
    found, start = [], 0
    for query in queries:
        rows = len(ids) * _groups(query)
        positions = pc.index_in(table["median"][start : start + rows], _values(query, queries))
        if positions.null_count:
            raise CheckError(f"{path}: a median is not a value of {query.margin.axes[-1].name}")
        found.append(np.array(positions, np.int64).reshape(len(ids), -1))
        start += rows
    return found


def _keys(ids: pa.Array, queries: Sequence[Query]) -> pa.Table:
    """Every column but the medians themselves."""
    tables = []
    for query in queries:
        *by, of = query.margin.axes
        areas, *groups = np.indices((len(ids), *query.margin.shape[:-1])).reshape(1 + len(by), -1)
        columns = {"area": ids.cast(pa.string()).take(areas)}
        if not _is_single(queries):
            columns["of"] = pa.repeat(of.name, len(areas))
        columns |= {
            axis.name: pa.array(axis.values).take(each) for axis, each in zip(by, groups, strict=True)
        }
        tables.append(pa.table(columns))
    return pa.concat_tables(tables, promote_options="default")


def _values(query: Query, queries: Sequence[Query]) -> pa.Array:
    values = pa.array(query.margin.axes[-1].values)
    return values if _is_single(queries) else values.cast(pa.string())


def _groups(query: Query) -> int:
    return math.prod(query.margin.shape[:-1])


def _is_single(queries: Sequence[Query]) -> bool:
    return len(queries) == 1 and len(queries[0].margin.axes) == 1
