"""A release's files of medians, which are published as they are drawn.

A file has a row for each area, median and group: `area`, `of`, a column for each attribute that makes groups,
and `median` as text. Before format version 3, a lone median had only `area` and `median`, in its own type.
"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from topdown.common.arrays import Ints
from topdown.common.errors import CheckError
from topdown.geography.batches import Areas
from topdown.pipeline.design import Design
from topdown.privacy.proposal import Query
from topdown.release.manifest import FORMAT_VERSION
from topdown.release.parts import Encoding


def median_encoding(design: Design, areas: Areas, version: int) -> Encoding:
    """Medians are of official areas, as those of pieces could not be put together."""
    ids, groups = areas.official
    queries = design.budget.queries("medians", areas.batch.depth)
    return Encoding(partial(_encode, ids, queries, version), groups=groups)


def _encode(ids: pa.Array, queries: Sequence[Query], version: int, positions: Sequence[Ints]) -> bytes:
    """`positions` has each query's medians, `(areas, groups)`, as positions on its margin's last axis."""
    medians = [_values(query).take(each.ravel()) for query, each in zip(queries, positions, strict=True)]
    table = _keys(ids, queries).append_column(
        "median", pa.concat_arrays([m.cast(pa.string()) for m in medians])
    )
    if _is_old_lone_median(queries, version):  # A run that began so has other parts like this already.
        table = pa.table({"area": table["area"], "median": medians[0]})
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return bytes(sink.getvalue().to_pybytes())


def read_medians(
    path: Path, ids: pa.Array, queries: Sequence[Query], version: int = FORMAT_VERSION
) -> list[Ints]:
    """Each query's medians, `(areas, groups)`, as positions on its margin's last axis."""
    with pq.ParquetFile(path) as file:
        table = file.read(use_threads=False)
    keys = _keys(ids, queries)
    if _is_old_lone_median(queries, version):
        keys = keys.drop_columns("of")
    names = keys.column_names
    if table.column_names != [*names, "median"] or not table.select(names).cast(keys.schema).equals(keys):
        raise CheckError(f"{path} does not give each of its areas one median")
    found, start = [], 0
    for query in queries:
        rows = len(ids) * _groups(query)
        texts = table["median"][start : start + rows].cast(pa.string())
        positions = pc.index_in(texts, _values(query).cast(pa.string()))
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
        columns = {"area": ids.cast(pa.string()).take(areas), "of": pa.repeat(of.name, len(areas))}
        columns |= {
            axis.name: pa.array(axis.values).take(each) for axis, each in zip(by, groups, strict=True)
        }
        tables.append(pa.table(columns))
    return pa.concat_tables(tables, promote_options="default")


def _groups(query: Query) -> int:
    return math.prod(query.margin.shape[:-1])


def _values(query: Query) -> pa.Array:
    return pa.array(query.margin.axes[-1].values)


def _is_old_lone_median(queries: Sequence[Query], version: int) -> bool:
    return version < 3 and len(queries) == 1 and len(queries[0].margin.axes) == 1
