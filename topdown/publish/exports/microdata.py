"""A row for each record that a release counts."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from topdown.common.arrays import Ints
from topdown.common.errors import UserError
from topdown.geography.tree import PIECE, name_column
from topdown.publish.exports.areas import population
from topdown.publish.exports.destination import AREAS, Destination, distinct
from topdown.publish.exports.files import write_rows
from topdown.publish.exports.notes import Entry, write_notes
from topdown.release.reader import Release

MOST_RECORDS = 5_000_000_000
_ROWS_AT_ONCE = 500_000

ABOUT = (
    "Each row is one record that the published tables count, so counting rows gives exactly those tables. "
    "The rows are made from the tables: none stands for a particular respondent."
)


def export_microdata(release: Release, destination: Destination) -> None:
    schema, path = release.pipeline.cells, destination.main("microdata.csv")

    def tables() -> Iterator[pa.Table]:
        for ids, areas, cells in records(release):
            values = {
                axis.name: spelled(pa.array(axis.values), schema.positions(axis, cells))
                for axis in schema.attributes
            }
            yield pa.table({"area": spelled(ids, areas), **values})

    write_rows(path, tables(), release.private)
    entries = [Entry(path.name, "area", f"The id of the record's {release.pipeline.levels[-1]}, as text")]
    for axis in schema.attributes:
        for value, label in zip(map(str, axis.values), release.pipeline.labels_of(axis.name), strict=True):
            entries.append(
                Entry(
                    path.name, axis.name, f"The record's {axis.name}" + f": {label}" * (label != value), value
                )
            )
    write_notes(destination, [release], ABOUT, entries + write_areas(release, destination, "area"))


def records(release: Release) -> Iterator[tuple[pa.Array, Ints, Ints]]:
    """Runs of records: some smallest areas' ids, then each record's position among them, and its cell."""
    if (total := population(release)) > MOST_RECORDS:
        raise UserError(f"{release.folder} counts {total:,} records; the limit on rows is {MOST_RECORDS:,}")
    for batch in release.batched.batches[-1]:
        areas = release.batched.areas(batch)
        counts = release.counts(areas)
        edges = np.concatenate([[0], np.cumsum(counts.counts)])
        for start in range(0, max(edges[-1], 1), _ROWS_AT_ONCE):
            times = np.diff(np.clip(edges, start, start + _ROWS_AT_ONCE))
            yield areas.official[0], np.repeat(counts.areas, times), np.repeat(counts.cells, times)


def spelled(values: pa.Array, positions: Ints) -> pa.Array:
    """`values[positions]`. Text stays coded, so that each distinct value is looked at once."""
    if pa.types.is_integer(values.type):
        return values.take(positions)
    return pa.DictionaryArray.from_arrays(positions.astype(np.int32), values, safe=False)


def write_areas(release: Release, destination: Destination, heading: str) -> list[Entry]:
    """The list of smallest areas, with `heading` for their ids. Records alone leave out the empty ones."""
    pipeline, table, path = release.pipeline, release.geography.table, destination.companion(AREAS)
    others = [name for name in table.column_names if name not in (pipeline.levels[-1], PIECE)]
    renamed = distinct(others, [heading])
    table = table.select([pipeline.levels[-1], *others]).rename_columns([heading, *renamed])
    parts = (table.slice(start, _ROWS_AT_ONCE) for start in range(0, len(table), _ROWS_AT_ONCE))
    write_rows(path, parts, release.private)
    entries = [Entry(path.name, heading, f"The id of each {pipeline.levels[-1]}, empty or not, as text")]
    meanings = {name: f"The {name} that it lies in, if any" for name in pipeline.geographies}
    meanings |= {name_column(name): f"The name of its {name}" for name in pipeline.geographies}
    for name, column in zip(others, renamed, strict=True):
        entries.append(Entry(path.name, column, meanings.get(name, "A public number, without noise")))
    return entries
