"""True and published tables side by side, and each area's errors."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.margins import Margin
from topdown.common.schema import Schema
from topdown.geography.tree import Geography
from topdown.reading.fields import Where

Table: TypeAlias = "csr_array[np.int64, tuple[int, int]]"
"""Counts `(areas, entries)`, with no stored zeros."""

RELIABLE_POINTS = 5
"""The Census Bureau's tolerance on the share of an area's largest group, in percentage points."""
_LISTED = 1 << 16
"""Up to so many entries, each has a column, which saves sorting the occupied ones."""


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
        shape = areas, len(entries)
        true, ours = (
            sparse(counts._replace(cells=own), shape)
            for counts, own in zip((truth, published), columns, strict=True)
        )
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
        sums = sparse(Counts(kept, columns, np.ones_like(kept)), (len(self.entries), len(entries)))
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


def reordered(counts: Counts, source: Geography, target: Geography) -> Counts:
    """A table of one geography's smallest areas, in the rows of another that lists the same areas."""
    ours = target.levels[-1].ids
    theirs = source.levels[-1].ids.cast(ours.type)
    return counts if ours.equals(theirs) else counts.into(np.array(pc.index_in(theirs, ours), np.int64))


def by_row(operation: np.ufunc, table: Table, values: NDArray[Any]) -> NDArray[Any]:
    """Reduce each area's `values`, of which there is one for each stored count. An empty area gives zero.

    With scipy, the values would first have to be made a table, and its entries sorted.
    """
    result = np.zeros(table.shape[0], values.dtype)
    filled = np.flatnonzero(np.diff(table.indptr))
    result[filled] = operation.reduceat(values, table.indptr[filled])
    return result


def ones_of(table: Table) -> Table:
    """The table with only its counts of 1."""
    ones = csr_array(
        ((table.data == 1).astype(np.int64), table.indices, table.indptr), table.shape, copy=True
    )
    ones.eliminate_zeros()
    return ones


def membership(geography: Geography, name: str) -> Table:
    """`(areas of a level or an overlay, smallest areas)`: one where the second lies in the first."""
    ids, positions = geography.areas_of(name)
    members = np.flatnonzero(positions >= 0)
    return sparse(Counts(positions[members], members, np.ones_like(members)), (len(ids), len(positions)))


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


class ProtectedTables(Protocol):
    @property
    def withheld(self) -> tuple[int, ...]:
        """The values that stand for a withheld figure. Such a figure is read as the least it could be."""

    @property
    def schema(self) -> Schema: ...

    @property
    def geography(self) -> Geography: ...

    def table(self, name: str, by: tuple[str, ...], where: Where | None = None) -> Comparison:
        """The margin `by` of the cells `where`, in the areas of the named level or overlay."""

    def bounds(self, figures: Ints) -> tuple[Ints, Ints]:
        """The least and the most that each published figure could have been before it was changed."""


@dataclass(frozen=True, eq=False)
class Records:
    """Protected records, as in a release. Every table is a sum of them, so all tables agree."""

    schema: Schema
    geography: Geography
    smallest: Comparison
    _summed: dict[str, Comparison] = field(default_factory=dict)
    withheld: tuple[int, ...] = ()

    @staticmethod
    def of(schema: Schema, geography: Geography, truth: Counts, published: Counts) -> "Records":
        """From the smallest areas' tables, whose areas are rows of the geography."""
        return Records(schema, geography, Comparison.of(geography, schema.size, truth, published))

    def table(self, name: str, by: tuple[str, ...], where: Where | None = None) -> Comparison:
        if name not in self._summed:
            self._summed[name] = self.smallest.within(self.geography, name)
        cells = self._summed[name]
        return cells.by(self.schema.margin(by), self.schema.matches(where or {}, cells.entries))

    def bounds(self, figures: Ints) -> tuple[Ints, Ints]:
        return figures, figures
