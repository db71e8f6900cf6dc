"""The unknowns of a batch of smallest areas, as flat lists, so that empty cells cost nothing."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from topdown.common.arrays import Bools, Counts, Floats, Ints, run_starts


@dataclass(frozen=True, eq=False)
class Siblings:
    """The areas of a batch whose totals are in doubt, and their counts: the cells that may be non-zero."""

    positions: Ints
    """`(areas,)`: where they stand in the batch."""
    families: Ints
    """`(areas,)`."""
    areas: Ints
    """`(counts,)`, in order."""
    sources: Ints
    """`(counts,)`: the entry of `parents` that the count is part of."""
    parents: Counts

    @staticmethod
    def of(families: Ints, parents: Counts, atoms: Ints, is_open: Bools) -> "Siblings":
        """Cell `c` may be non-zero in area `i` if it is in the parent and `is_open[i, atoms[c]]`."""
        edges = np.searchsorted(parents.areas, np.arange(families[-1] + 2))
        lengths = np.diff(edges)[families]
        areas = np.repeat(np.arange(len(families)), lengths)
        sources = np.arange(len(areas)) + (edges[families + 1] - np.cumsum(lengths))[areas]
        kept = is_open[areas, atoms[parents.cells[sources]]]
        doubtful = np.bincount(areas[kept], minlength=len(families)) > 0
        doubtful &= np.bincount(families, doubtful)[families] > 1
        kept &= doubtful[areas]
        numbers = np.cumsum(doubtful) - 1
        return Siblings(
            np.flatnonzero(doubtful), families[doubtful], numbers[areas[kept]], sources[kept], parents
        )

    def by_area(self, values: Floats) -> Floats:
        """From `(counts,)` to `(areas,)`."""
        return np.asarray(np.add.reduceat(values, self.starts), np.float64)

    def by_family(self, values: Floats) -> Floats:
        """Each area's family's sum: `(areas,)`."""
        return np.asarray(np.bincount(self.families, values)[self.families], np.float64)

    @cached_property
    def starts(self) -> Ints:
        return run_starts(self.areas)

    @cached_property
    def most(self) -> Floats:
        """`(counts,)`: the parent's count."""
        return self.parents.counts[self.sources].astype(np.float64)

    @cached_property
    def whole(self) -> Floats:
        """`(areas,)`: the parent's total."""
        return np.asarray(np.bincount(self.parents.areas, self.parents.counts)[self.families], np.float64)

    def shares(self, sizes: Floats) -> Floats:
        """`(counts,)`: the parent's mix, among the areas of these sizes that may hold each cell."""
        rates = self.most / np.bincount(self.sources, sizes[self.areas] + 1)[self.sources]
        return rates / self.by_area(rates)[self.areas]
