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
        keys = self.areas.astype(np.int64) << 32 | self.cells
        order = np.argsort(keys, kind="stable")
        starts = run_starts(keys[order])
        counts = np.add.reduceat(self.counts[order].astype(np.int64), starts)
        keys = keys[order[starts[counts != 0]]]
        return Counts(keys >> 32, keys & 0xFFFFFFFF, counts[counts != 0])

    def into(self, groups: Ints) -> "Counts":
        """The sums over groups of areas, where area `i` lies in `groups[i]`."""
        return self._replace(areas=groups[self.areas]).summed()

    def between(self, start: int, stop: int) -> "Counts":
        """The areas `start` to `stop` of a sorted table, numbered from zero."""
        part = slice(*np.searchsorted(self.areas, [start, stop]))
        return Counts(self.areas[part] - start, self.cells[part], self.counts[part])

    def margin(self, areas: int, index: Ints, size: int) -> Ints:
        """The dense table `(areas, size)` in which cell `c` counts towards column `index[c]`."""
        table = np.zeros(areas * size, np.int64)
        np.add.at(table, self.areas.astype(np.int64) * size + index[self.cells], self.counts)
        return table.reshape(areas, size)


def run_starts(labels: NDArray[Any]) -> Ints:
    """Where each run of equal labels starts."""
    first = np.ones(len(labels), bool)
    first[1:] = labels[1:] != labels[:-1]
    return np.flatnonzero(first)
