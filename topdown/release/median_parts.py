"""A release's files of medians: those drawn in `median_measurements/`, and those to publish in `medians/`.

A file has a row for each official area, median and group: `area`, `of`, a column for each attribute that
makes groups, and `median` as text. To publish, a median that says nothing is null, and a `note` says why.
Here a median is `(areas, groups)`, of positions among its attribute's values.

Before format version 3 there was only the draw, and a lone median had only `area` and `median`, not as text.
"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.errors import CheckError
from topdown.geography.batches import Areas
from topdown.pipeline.design import Design
from topdown.privacy.proposal import Query
from topdown.release.manifest import FORMAT_VERSION
from topdown.release.parts import FITTED_MEDIANS_SINCE, Encoding, Tables, key_columns, read_part

TOO_FEW, UNDETERMINED = -1, -2
"""What stands for the position of a median that is left null."""
NOTES = {
    TOO_FEW: "Left empty: the release counts nobody there, or too few for a median to be more than chance",
    UNDETERMINED: "Left empty: the release does not determine how many are there, so there may be nobody",
}
_LEAST_LOG_ODDS = 2
"""With lower odds of the true median against the farthest value, a draw is nearly uniform."""


def too_few(query: Query, records: Ints | Floats) -> Bools:
    """Which medians say nothing, given the published numbers of their records.

    Every group gets a median, or the draw would show who is there. So the published counts must tell which
    are of nobody. Noise may put a few records in an empty group, but so few would not move the draw
    either: the values' scores differ by about half the records.
    """
    return np.asarray(records / 2 * float(query.noise.parameter) < _LEAST_LOG_ODDS)


def to_publish(query: Query, drawn: Ints, counts: Counts, determined: Bools) -> Ints:
    """`counts` are the areas' published tables, and `determined` says for which groups they are no guess."""
    groups = query.margin.entries(counts.cells) // query.margin.shape[-1]
    records = counts._replace(cells=groups).summed().dense(*drawn.shape)
    return np.where(determined, np.where(too_few(query, records), TOO_FEW, drawn), UNDETERMINED)


def group_count(query: Query) -> int:
    return math.prod(query.margin.shape[:-1])


def as_table(positions: Ints) -> Counts:
    areas, groups = np.indices(positions.shape).reshape(2, -1)
    return Counts(areas, groups, positions.ravel())


def median_encoding(design: Design, areas: Areas, version: int) -> Encoding:
    """Medians are of official areas, as those of pieces could not be put together."""
    ids, groups = areas.official
    return Encoding(partial(_encode, ids, _queries(design, areas), version), groups=groups)


def read_medians(
    path: Path, ids: pa.Array, queries: Sequence[Query], version: int = FORMAT_VERSION
) -> list[Ints]:
    """Each query's drawn medians."""
    keys = _keys(ids, queries)
    if _is_old_lone_median(queries, version):
        keys = keys.drop_columns("of")
    table = _read(path, keys, ["median"])
    return _positions(path, table["median"], np.zeros(len(table), np.int64), ids, queries)


def read_drawn_medians(path: Path, design: Design, areas: Areas) -> Ints:
    return np.hstack(read_medians(path, areas.official[0], _queries(design, areas)))


def write_median_tables(path: Path, design: Design, areas: Areas, tables: Tables) -> None:
    queries = _queries(design, areas)
    positions = [tables[query.name].counts for query in queries]
    notes = pa.array(list(NOTES.values())).take(pc.index_in(np.concatenate(positions), pa.array(list(NOTES))))
    table = _rows(areas.official[0], queries, positions)
    pq.write_table(table.append_column(_note_heading(table), notes), path, compression="zstd")


def read_median_tables(path: Path, design: Design, areas: Areas) -> Tables:
    ids, queries = areas.official[0], _queries(design, areas)
    keys = _keys(ids, queries)
    note = _note_heading(keys)
    table = _read(path, keys, ["median", note])
    reasons = pa.array(list(NOTES)).take(pc.index_in(table[note], pa.array(list(NOTES.values()))))
    positions = _positions(path, table["median"], np.array(reasons.fill_null(0), np.int64), ids, queries)
    return {query.name: as_table(own) for query, own in zip(queries, positions, strict=True)}


def _encode(ids: pa.Array, queries: Sequence[Query], version: int, positions: Sequence[Ints]) -> bytes:
    if _is_old_lone_median(queries, version):  # A run that began so may have other parts like this already.
        medians = _values(queries[0]).take(positions[0].ravel())
        table = pa.table({"area": ids.cast(pa.string()), "median": medians})
    else:
        table = _rows(ids, queries, positions)
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return bytes(sink.getvalue().to_pybytes())


def _rows(ids: pa.Array, queries: Sequence[Query], positions: Sequence[Ints]) -> pa.Table:
    texts = [
        _values(query).cast(pa.string()).take(pa.array(own.ravel(), mask=own.ravel() < 0))
        for query, own in zip(queries, positions, strict=True)
    ]
    return _keys(ids, queries).append_column("median", pa.concat_arrays(texts))


def _keys(ids: pa.Array, queries: Sequence[Query]) -> pa.Table:
    """The columns that say which median a row holds."""
    tables = []
    for query in queries:
        *by, of = query.margin.axes
        table = pa.table(key_columns(ids, by, as_table(np.zeros((len(ids), group_count(query)), np.int64))))
        tables.append(table.add_column(1, "of", pa.repeat(of.name, len(table))))
    return pa.concat_tables(tables, promote_options="default")


def _read(path: Path, keys: pa.Table, others: Sequence[str]) -> pa.Table:
    """The file, which must hold `keys` and then the `others` columns."""
    table, names = read_part(path), keys.column_names
    if table.column_names != [*names, *others] or not table.select(names).cast(keys.schema).equals(keys):
        raise CheckError(f"{path} does not give each of its areas one median")
    return table


def _note_heading(keys: pa.Table) -> str:
    """An attribute may be called note."""
    heading = "note"
    while heading in keys.column_names:
        heading += "_"
    return heading


def _positions(
    path: Path, medians: pa.ChunkedArray, reasons: Ints, ids: pa.Array, queries: Sequence[Query]
) -> list[Ints]:
    """`reasons` is 0 for each row that must have a median, and otherwise says why it must not."""
    found, start = [], 0
    for query in queries:
        rows = slice(start, start + len(ids) * group_count(query))
        texts, empty = medians[rows].cast(pa.string()), reasons[rows] < 0
        positions = np.array(pc.index_in(texts, _values(query).cast(pa.string())).fill_null(-1), np.int64)
        if (positions[~empty] < 0).any():
            raise CheckError(f"{path}: a median is not a value of {query.margin.axes[-1].name}")
        if texts.null_count != empty.sum():
            raise CheckError(f"{path}: a median is given where its note says that it is left empty")
        found.append(np.where(empty, reasons[rows], positions).reshape(len(ids), -1))
        start = rows.stop
    return found


def _queries(design: Design, areas: Areas) -> Sequence[Query]:
    return design.budget.queries("medians", areas.batch.depth)


def _values(query: Query) -> pa.Array:
    return pa.array(query.margin.axes[-1].values)


def _is_old_lone_median(queries: Sequence[Query], version: int) -> bool:
    return version < FITTED_MEDIANS_SINCE and len(queries) == 1 and len(queries[0].margin.axes) == 1
