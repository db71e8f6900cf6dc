"""A row for each record that a release counts."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from topdown.common.arrays import Ints
from topdown.common.errors import UserError
from topdown.geography.tree import name_column, piece_column
from topdown.publish.exports.files import AREAS, Destination, distinct, repeated, write_rows
from topdown.publish.exports.notes import DictionaryEntry, write_notes
from topdown.publish.figures import population
from topdown.publish.table import MODELLED
from topdown.release.determination import determined
from topdown.release.reader import Release

MOST_RECORDS = 5_000_000_000
_ROWS_AT_ONCE = 500_000

_MARK = "MODELLED"
_ABOUT = (
    "Each row is one record that the published tables count, so counting rows gives exactly those tables. "
    "The rows are made from the tables: none stands for a particular respondent."
)


class RecordFile:
    """Counting records gives every crossing of their `attributes`, of which some may be only guesses.

    Such records are refused unless `modelled`. Then they are marked, and `about` and `entries` say why.
    """

    def __init__(self, release: Release, path: Path, attributes: Sequence[str], modelled: bool) -> None:
        self.path = path
        self.about = [_ABOUT]
        self.entries: list[DictionaryEntry] = []
        self._private = release.private
        if reason := determined(release).support(attributes, None, release.pipeline.levels[-1]).reason:
            doubt = f"{reason}, so the records combine values in ways that the fit only assumed."
            if not modelled:
                raise UserError(
                    f"{doubt} Give --modelled to write them all the same, marked as such; or publish the "
                    "measured tables with --format csv or xlsx"
                )
            self.about.insert(0, f"Modelled records. {doubt} They may be wrong by any amount.")
            (mark,) = distinct([_MARK], release.pipeline.attributes)
            self.entries.append(DictionaryEntry(path.name, mark, self.about[0]))

    def write(self, tables: Iterable[pa.Table], *, quoted: bool = True) -> None:
        if self.entries:
            (mark,) = self.entries
            logging.getLogger("topdown").warning("%s", mark.meaning)
            tables = (each.append_column(mark.column, repeated(MODELLED, len(each))) for each in tables)
        write_rows(self.path, tables, self._private, quoted=quoted)


def export_microdata(release: Release, destination: Destination, modelled: bool) -> None:
    pipeline, schema = release.pipeline, release.pipeline.cells
    path = destination.main("microdata.csv")
    file = RecordFile(release, path, list(pipeline.attributes), modelled)

    def tables() -> Iterator[pa.Table]:
        for ids, areas, cells in records(release):
            values = {
                axis.name: spelled(pa.array(axis.values), schema.positions(axis, cells))
                for axis in schema.attributes
            }
            yield pa.table({"area": spelled(ids, areas), **values})

    file.write(tables())
    entries = [DictionaryEntry(path.name, "area", f"The id of the record's {pipeline.levels[-1]}, as text")]
    for axis in schema.attributes:
        for value, label in zip(map(str, axis.values), pipeline.labels_of(axis.name), strict=True):
            meaning = f"The record's {axis.name}" if label == value else f"The record's {axis.name}: {label}"
            entries.append(DictionaryEntry(path.name, axis.name, meaning, value))
    entries += file.entries
    entries += write_areas(release, destination, "area")
    write_notes(destination, [release], file.about, entries)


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


def write_areas(release: Release, destination: Destination, heading: str) -> list[DictionaryEntry]:
    """The list of smallest areas, with `heading` for their ids. Records alone leave out the empty ones."""
    pipeline, table = release.pipeline, release.geography.table
    path = destination.companion(AREAS)
    levels = pipeline.levels
    pieces = [piece_column(levels, depth) for depth in range(len(levels))]
    pieces += [each.name for each in pipeline.geography.cuts if each.further]
    others = [name for name in table.column_names if name not in (levels[-1], *pieces)]
    names = [levels[-1], *others]
    table = table.select(names).rename_columns(distinct([heading, *others]))
    parts = (table.slice(start, _ROWS_AT_ONCE) for start in range(0, len(table), _ROWS_AT_ONCE))
    write_rows(path, parts, release.private)
    meanings = {name: f"The {name} that it lies in, if any" for name in pipeline.geographies}
    meanings |= {name_column(name): f"The name of its {name}" for name in pipeline.geographies}
    meanings[levels[-1]] = f"The id of each {levels[-1]}, empty or not, as text"
    return [
        DictionaryEntry(path.name, column, meanings.get(name, "A public number, without noise"))
        for name, column in zip(names, table.column_names, strict=True)
    ]
