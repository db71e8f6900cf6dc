"""Array types, and the sparse table of counts that passes between stages."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.signedinteger[Any]]
Bools = NDArray[np.bool_]


class Counts(NamedTuple):
    """A table `(areas, cells)` as three parallel arrays."""

    areas: Ints
    cells: Ints
    counts: Ints

    @staticmethod
    def join(parts: "list[Counts]") -> "Counts":
        """The entries of all the parts, one after another."""
        empty = np.zeros(0, np.int64)
        return Counts(*(np.concatenate([empty, *(part[k] for part in parts)]) for k in range(3)))

    def summed(self) -> "Counts":
        """The same table, sorted by area and cell, with repeats added up and zeros left out."""
        span = int(self.cells.max(initial=0)) + 1
        if span * (int(self.areas.max(initial=0)) + 1) < 2**63:  # One key sorts faster than two.
            order = np.argsort(self.areas.astype(np.int64) * span + self.cells, kind="stable")
        else:
            order = np.lexsort((self.cells, self.areas))
        areas, cells, counts = (field[order].astype(np.int64, copy=False) for field in self)
        first = np.ones(len(order), bool)
        first[1:] = (cells[1:] != cells[:-1]) | (areas[1:] != areas[:-1])
        starts = np.flatnonzero(first)
        counts = np.add.reduceat(counts, starts)
        starts = starts[counts != 0]
        return Counts(areas[starts], cells[starts], counts[counts != 0])

    def into(self, groups: Ints) -> "Counts":
        """The sums over groups of areas, where area `i` lies in `groups[i]`."""
        return self._replace(areas=groups[self.areas]).summed()

    def between(self, start: int, stop: int) -> "Counts":
        """The areas `start` to `stop` of a sorted table, numbered from zero."""
        part = slice(*np.searchsorted(self.areas, [start, stop]))
        return Counts(self.areas[part] - start, self.cells[part], self.counts[part])

    def margin(self, areas: int, index: Ints, size: int) -> Ints:
        """The dense table `(areas, size)` in which cell `c` counts towards column `index[c]`."""
        return self._replace(cells=index[self.cells]).dense(areas, size)

    def dense(self, areas: int, size: int) -> Ints:
        """The table as an array `(areas, size)`."""
        table = np.zeros(areas * size, np.int64)
        np.add.at(table, self.areas.astype(np.int64) * size + self.cells, self.counts)
        return table.reshape(areas, size)


def run_starts(labels: NDArray[Any]) -> Ints:
    """Where each run of equal labels starts."""
    first = np.ones(len(labels), bool)
    first[1:] = labels[1:] != labels[:-1]
    return np.flatnonzero(first)
