"""A release's files of sums: the noisy ones in `sum_measurements/`, and the fitted ones in `sums/`.

A fitted file has a row for each area, sum and entry that has published records: `area`, `sum`, a column for
each attribute that some sum is by, and `value`. Here a sum is a table `(areas, entries)` of whole units.
The noisy sums are of amounts less their query's centre.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from topdown.common.arrays import Counts, Ints, run_starts
from topdown.common.errors import CheckError
from topdown.geography.batches import Areas
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline
from topdown.pipeline.moments import variance_of
from topdown.pipeline.statistics import Sum
from topdown.release.measurements import MeasurementLayout
from topdown.release.parts import (
    Tables,
    difference,
    key_columns,
    positions_in,
    read_keys,
    read_part,
)
from topdown.release.reader import Release


def level_sums(release: Release, name: str, depth: int) -> Counts:
    """One sum at one level, with areas as positions in `geography.official(depth)`."""
    official, parts = release.geography.official(depth)[1], []
    for batch in release.batched.batches[depth]:
        sums = _batch_sums(release, release.batched.areas(batch))[name]
        parts.append(sums._replace(areas=sums.areas + official[batch.start]))
    return Counts.join(parts)


def sum_rows(ids: pa.Array, pipeline: Pipeline, sums: Mapping[str, Counts]) -> pa.Table:
    declared, tables = pipeline.sums, []
    for name, table in sums.items():
        columns = key_columns(ids, pipeline.cells.margin(declared[name].by).axes, table)
        columns |= {"sum": pa.repeat(name, len(table.areas)), "value": declared[name].values(table.counts)}
        tables.append(pa.table(columns))
    joined = pa.concat_tables(tables, promote_options="permissive")
    return joined.select(_headings({name: declared[name] for name in sums}))


def read_sums(path: Path, ids: pa.Array, pipeline: Pipeline, depth: int) -> dict[str, Counts]:
    """The inverse of `sum_rows`. Rows stay as they stand, those with a sum of 0 too."""
    table, declared = read_part(path), pipeline.sums_at(depth)
    if table.column_names != _headings(declared):
        raise CheckError(f"{path}: the columns should be {', '.join(_headings(declared))}")
    positions_in(path, table, "sum", pa.array(list(declared)))
    sums = {}
    for name, each in declared.items():
        rows = table.filter(pc.equal(table["sum"], name))
        areas, entries = read_keys(path, rows, ids, pipeline.cells.margin(each.by).axes)
        sums[name] = Counts(areas, entries, _units(path, rows["value"], each))
    return sums


def write_sum_tables(path: Path, design: Design, areas: Areas, tables: Tables) -> None:
    pq.write_table(sum_rows(areas.official[0], design.pipeline, tables), path, compression="zstd")


def read_sum_tables(path: Path, design: Design, areas: Areas) -> Tables:
    return read_sums(path, areas.official[0], design.pipeline, areas.batch.depth)


def check_sums(release: Release, areas: Areas, children: Sequence[Tables]) -> Tables:
    """Every sum fits its count and is the sum of its children's. Returns the sums added up by parent."""
    pipeline, batch = release.pipeline, areas.batch
    declared = pipeline.sums_at(batch.depth)
    if not declared:
        return {}
    layout = MeasurementLayout(release.design, areas, release.format_version, "sums")
    if layout.queries:
        variances = [variance_of(query.noise) for query in layout.queries]
        layout.check(release.part("sums", batch), np.tile(variances, (len(areas), 1)))
    level = pipeline.levels[batch.depth]
    ids, official = areas.official
    cells, sums = release.counts(areas), _batch_sums(release, areas)
    for name, each in declared.items():
        own, counts = sums[name], each.entries(pipeline.cells, cells).summed()
        if not (np.array_equal(own.areas, counts.areas) and np.array_equal(own.cells, counts.cells)):
            raise CheckError(f"sums of {level}: {name} should have a row for each entry with records")
        low, high = (counts.counts * end for end in each.ends)
        faults = {
            "is not within its count times its ends": own.areas[(own.counts < low) | (own.counts > high)]
        }
        if batch.depth < each.depth(pipeline.levels):
            below = Counts.join([child[name] for child in children]).into(official)
            faults["is not the sum of its children's"] = difference(below, own).areas
        for fault, faulty in faults.items():
            if len(faulty):
                raise CheckError(f"the sum {name} of {level} {ids[int(faulty[0])]} {fault}")
    return {name: own.into(areas.parents[run_starts(official)]) for name, own in sums.items()}


def _batch_sums(release: Release, areas: Areas) -> Tables:
    return read_sum_tables(release.part("fitted_sums", areas.batch), release.design, areas)


def _headings(declared: Mapping[str, Sum]) -> list[str]:
    return ["area", "sum", *dict.fromkeys(name for each in declared.values() for name in each.by), "value"]


def _units(path: Path, column: pa.ChunkedArray, declared: Sum) -> Ints:
    values, unit = column.to_numpy(), declared.unit
    if pa.types.is_integer(column.type):
        units = values // unit.numerator
    else:
        units = np.rint(np.nan_to_num(values * unit.denominator / unit.numerator).clip(-(2.0**62), 2.0**62))
    if column.null_count or (declared.values(units.astype(np.int64)) != values).any():
        raise CheckError(f"{path}: a value is not a whole number of its sum's units")
    return np.asarray(units, np.int64)
