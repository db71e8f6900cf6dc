"""True and published tables side by side, and each area's errors.

`Records` holds the tables in memory. `SlicedRecords` holds only each area's figures, and keeps the tables on
disk, encrypted with a key that is never stored.
"""

import pickle
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, TypeAlias

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Counts, Floats, Ints, run_starts
from topdown.common.margins import Margin
from topdown.common.runs import Runs, RunWriter, own_key
from topdown.common.schema import Schema
from topdown.geography.tree import Geography
from topdown.reading.fields import Where

Table: TypeAlias = "csr_array[np.int64, tuple[int, int]]"
"""Counts `(areas, entries)`, with no stored zeros."""

RELIABLE_POINTS = 5
"""The Census Bureau's tolerance on the share of an area's largest group, in percentage points."""
_LISTED = 1 << 16
"""Up to so many entries, each has a column, which saves sorting the occupied ones."""
_SLICE_ENTRIES = 250_000
"""Of both tables in a slice, unless one area has more."""


@dataclass(frozen=True, eq=False)
class Comparison:
    """Two tables `(areas, columns)`. Every property is an array `(areas,)`, unless it says otherwise.

    Of the `size` entries, those in `entries` have a column, in order. The others are zero in both tables.
    """

    true: Table
    published: Table
    entries: Ints
    size: int

    @staticmethod
    def of(geography: Geography, cells: int, truth: Counts, published: Counts) -> "Comparison":
        """The smallest areas' cells, from tables whose areas are rows of the geography."""
        return Comparison.of_areas(len(geography.levels[-1]), cells, truth, published)

    @staticmethod
    def of_areas(areas: int, cells: int, truth: Counts, published: Counts) -> "Comparison":
        entries, columns = _columns(cells, truth.cells, published.cells)
        true = sparse(truth._replace(cells=columns[0]), (areas, len(entries)))
        ours = sparse(published._replace(cells=columns[1]), true.shape)
        return Comparison(true, ours, entries, cells)

    def within(self, geography: Geography, name: str) -> "Comparison":
        """The smallest areas summed into a level's official areas, or into an overlay's."""
        if name == geography.levels[-1].name:
            return self
        sums = membership(geography, name)
        return replace(self, true=sums @ self.true, published=sums @ self.published)

    def by(self, margin: Margin, counted: Bools | None = None) -> "Comparison":
        """The cells summed into a margin's entries: all of them, or those `counted`, `(columns,)`."""
        kept = np.arange(len(self.entries)) if counted is None else np.flatnonzero(counted)
        entries, (columns,) = _columns(margin.size, margin.entries(self.entries[kept]))
        sums = ones_at(kept, columns, (len(self.entries), len(entries)))
        return Comparison(self.true @ sums, self.published @ sums, entries, margin.size)

    @cached_property
    def sizes(self) -> Ints:
        return self.true.sum(axis=1)

    @cached_property
    def published_sizes(self) -> Ints:
        return self.published.sum(axis=1)

    @property
    def signed(self) -> Ints:
        """The published total less the true one."""
        return self.published_sizes - self.sizes

    @cached_property
    def absolute(self) -> Ints:
        """The L1 error: the sum of the entries' absolute errors."""
        return by_row(np.add, self._difference, np.abs(self._difference.data))

    @cached_property
    def worst(self) -> Ints:
        """The largest of the entries' absolute errors."""
        return by_row(np.maximum, self._difference, np.abs(self._difference.data))

    @cached_property
    def squared(self) -> Floats:
        """The mean of the entries' squared errors."""
        return _sums_of_squares(self._difference) / self.size

    @cached_property
    def occupied(self) -> tuple[Ints, Ints, Ints]:
        """How many entries are not zero: in the truth, in the release, and in both."""
        true, published, either = (
            np.diff(table.indptr) for table in (self.true, self.published, self.true + self.published)
        )
        return true, published, true + published - either

    @cached_property
    def diversities(self) -> tuple[Floats, Floats]:
        """One minus the sum of squared shares, in the truth and in the release. An empty area has 0."""
        return _diversity(self.true, self.sizes), _diversity(self.published, self.published_sizes)

    @cached_property
    def reliable(self) -> Bools:
        """Whether the largest published group's share is within five points of its true share.

        Of equal groups the first is taken. An area that is empty on either side fails.
        """
        published = self.published
        largest = by_row(np.maximum, published, published.data)
        at_largest = published.data == np.repeat(largest, np.diff(published.indptr))
        entries = by_row(np.minimum, published, np.where(at_largest, published.indices, published.shape[1]))
        chosen = self.true.indices == np.repeat(entries, np.diff(self.true.indptr))
        true = by_row(np.add, self.true, np.where(chosen, self.true.data, 0))
        # Cross-multiplied, so that an error of exactly five points passes.
        ours, theirs = self.published_sizes.astype(float), self.sizes.astype(float)
        close = 100 * np.abs(largest * theirs - true * ours) <= RELIABLE_POINTS * ours * theirs
        return np.asarray(close & (ours > 0) & (theirs > 0))

    @cached_property
    def _difference(self) -> Table:
        return self.published - self.true


def rows_in(target: Geography, source: Geography) -> Ints:
    """The row in one geography of each smallest area of another, or -1."""
    ours = target.levels[-1].ids
    theirs = source.levels[-1].ids.cast(ours.type)
    if ours.equals(theirs):  # The usual case, which needs no large hash table.
        return np.arange(len(ours))
    return np.array(pc.index_in(theirs, ours).fill_null(-1), np.int64)


def by_row(operation: np.ufunc, table: Table, values: NDArray[Any]) -> NDArray[Any]:
    """Reduce each area's `values`, of which there is one for each stored count. An empty area gives zero.

    With scipy, the values would first have to be made a table, and its entries sorted.
    """
    result = np.zeros(table.shape[0], values.dtype)
    filled = np.flatnonzero(np.diff(table.indptr))
    result[filled] = operation.reduceat(values, table.indptr[filled])
    return result


def ones_at(rows: Ints, columns: Ints, shape: tuple[int, int]) -> Table:
    return sparse(Counts(rows, columns, np.ones_like(rows)), shape)


def membership(geography: Geography, name: str) -> Table:
    """`(areas of a level or an overlay, smallest areas)`: one where the second lies in the first."""
    ids, positions = geography.areas_of(name)
    members = np.flatnonzero(positions >= 0)
    return ones_at(positions[members], members, (len(ids), len(positions)))


def sparse(counts: Counts, shape: tuple[int, int]) -> Table:
    positions = counts.areas.astype(np.int32), counts.cells.astype(np.int32)
    table = csr_array((counts.counts.astype(np.int64, copy=False), positions), shape)
    table.eliminate_zeros()
    return table


def _columns(size: int, *used: Ints) -> tuple[Ints, list[Ints]]:
    """The entries that get a column, and the columns of those that are `used`."""
    if size <= _LISTED:
        return np.arange(size), list(used)
    entries = np.unique(np.concatenate([np.zeros(1, np.int64), *used]))
    return entries, [np.searchsorted(entries, each) for each in used]


def _sums_of_squares(table: Table) -> Floats:
    return by_row(np.add, table, np.square(table.data, dtype=float))


def _diversity(table: Table, sizes: Ints) -> Floats:
    return np.where(sizes > 0, 1 - _sums_of_squares(table) / np.maximum(sizes, 1.0) ** 2, 0.0)


@dataclass(eq=False)
class Records:
    """Protected records, as in a release. Every table is a sum of them, so all tables agree."""

    schema: Schema
    geography: Geography
    smallest: Comparison
    withheld: tuple[int, ...] = ()
    """The values that stand for a withheld figure. Such a figure is read as the least it could be."""
    _summed: dict[str, Comparison] = field(default_factory=dict)

    @staticmethod
    def of(schema: Schema, geography: Geography, truth: Counts, published: Counts) -> "Records":
        """From the smallest areas' tables, whose areas are rows of the geography."""
        return Records(schema, geography, Comparison.of(geography, schema.size, truth, published))

    def table(self, name: str, by: tuple[str, ...], where: Where | None = None) -> Comparison:
        """The margin `by` of the cells `where`, in the areas of the named level or overlay."""
        if name not in self._summed:
            self._summed[name] = self.smallest.within(self.geography, name)
        cells = self._summed[name]
        return cells.by(self.schema.margin(by), self.schema.matches(where or {}, cells.entries))

    def bounds(self, figures: Ints) -> tuple[Ints, Ints]:
        """The least and the most that each published figure could have been before it was changed."""
        return figures, figures


class SlicedRecords:
    """As `Records`, from the smallest areas' tables in chunks of any order."""

    def __init__(
        self, schema: Schema, geography: Geography, truth: Iterable[Counts], published: Iterable[Counts]
    ) -> None:
        self.schema = schema
        self.geography = geography
        self._smallest = _Slices(len(geography.levels[-1]), schema.size, truth, published)
        self._summed = {geography.levels[-1].name: self._smallest}

    def table(self, name: str, by: tuple[str, ...], where: Where | None = None) -> Comparison:
        return _StoredComparison(len(self.geography.areas_of(name)[0]), self.slices(name, by, where))

    def slices(self, name: str, by: tuple[str, ...], where: Where | None = None) -> Iterator[Comparison]:
        """The table, in the order of its areas."""
        if name not in self._summed:
            ids, positions = self.geography.areas_of(name)
            sides = self._grouped("true", positions), self._grouped("published", positions)
            self._summed[name] = _Slices(len(ids), self.schema.size, *sides)
        margin = self.schema.margin(by)
        for _, cells in self._summed[name]:
            yield cells.by(margin, self.schema.matches(where or {}, cells.entries))

    def into(self, side: str, groups: Ints) -> Counts:
        """The "true" or the "published" table in memory, summed into `groups`. An area in -1 is left out."""
        return Counts.join(list(self._grouped(side, groups))).summed()

    def _grouped(self, side: str, groups: Ints) -> Iterator[Counts]:
        for start, part in self._smallest:
            table = getattr(part, side).tocoo()
            areas = groups[start + table.row]
            kept = areas >= 0
            yield Counts(areas[kept], part.entries[table.col[kept]], table.data[kept]).summed()


ProtectedTables = Records | SlicedRecords


class _Slices:
    """The cells of some areas, in a file that has no name and goes when this does."""

    def __init__(self, areas: int, cells: int, truth: Iterable[Counts], published: Iterable[Counts]) -> None:
        self._file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: list[tuple[int, int, int]] = []
        with TemporaryDirectory(prefix="topdown-evaluate-") as scratch:
            folders = Path(scratch, "true"), Path(scratch, "published")
            entries = 1 + _spill(folders[0], truth, areas) + _spill(folders[1], published, areas)
            starts = run_starts(entries.cumsum() // _SLICE_ENTRIES).tolist() or [0]
            for start, stop in pairwise([*starts, areas]):
                tables = (Counts.join(list(Runs(own, own_key(), range(start, stop)))) for own in folders)
                part = Comparison.of_areas(stop - start, cells, *tables)
                sealed = own_key().seal(pickle.dumps(part), str(start))
                self._places.append((start, self._file.tell(), self._file.write(sealed)))

    def __iter__(self) -> Iterator[tuple[int, Comparison]]:
        """Each slice, with its first area. Only what this process sealed can open, so it is safe to load."""
        for start, offset, size in self._places:
            self._file.seek(offset)
            yield start, pickle.loads(own_key().open(self._file.read(size), str(start)))


def _spill(folder: Path, chunks: Iterable[Counts], areas: int) -> Ints:
    """Write a table in short runs. Returns each area's number of rows."""
    folder.mkdir()
    writer, rows, held = RunWriter(folder, own_key()), np.zeros(areas, np.int64), 0
    for chunk in chunks:
        writer.add(chunk)
        np.add.at(rows, chunk.areas, 1)
        if (held := held + len(chunk.areas)) >= _SLICE_ENTRIES:
            writer.flush()
            held = 0
    writer.flush()
    return rows


class _StoredComparison(Comparison):
    """What a comparison says of each area, without its tables."""

    _NAMES = "sizes", "published_sizes", "absolute", "worst", "squared", "occupied", "diversities", "reliable"

    def __init__(self, areas: int, slices: Iterable[Comparison]) -> None:
        figures, start = vars(self), 0
        for part in slices:
            for name in self._NAMES:
                own = np.asarray(getattr(part, name))
                if name not in figures:
                    figures[name] = np.empty((*own.shape[:-1], areas), own.dtype)
                figures[name][..., start : start + own.shape[-1]] = own
            start += len(part.sizes)
