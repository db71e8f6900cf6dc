"""One parent's problem: the records that pass between the downward pass and its solvers."""

from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Floats, Ints
from topdown.postprocess.estimate.symmetry import Layout


class Objective(NamedTuple):
    """Σ ½ xᵀHx − linearᵀx over the children, where a child's H has its `coefficients[kinds[i]]`, plus
    `total_weights[i]` on the square of its total. `linear` and `start` are `(cells, children)`."""

    coefficients: Floats
    kinds: Ints
    total_weights: Floats
    layout: Layout
    linear: Floats
    start: Floats


class Region(NamedTuple):
    """The tables `(cells, children)` that a family may take, on the parent's non-zero cells.

    They are non-negative, zero where not `open`, and sum to `parent`, which is empty at the top level.
    Row `r` holds the cells `cells[starts[r] : starts[r + 1]]`; `low` and `high` are `(rows, children)`.
    """

    parent: Ints
    open: Bools
    starts: Ints
    cells: Ints
    low: Floats
    high: Floats

    @property
    def rows(self) -> Ints:
        """The row of each entry of `cells`."""
        return np.repeat(np.arange(len(self.low)), np.diff(self.starts))

    def holds(self, table: Ints) -> bool:
        """Whether an integer table lies in the region, in exact arithmetic."""
        if table.min(initial=0) < 0 or table[~self.open].any():
            return False
        if len(self.parent) and (table.sum(axis=1) != self.parent).any():
            return False
        if not len(self.low):
            return True
        sums = np.zeros(self.low.shape, np.int64)
        np.add.at(sums, self.rows, table[self.cells])
        return bool(((self.low <= sums) & (sums <= self.high)).all())

    def with_totals(self, low: Floats, high: Floats) -> "Region":
        """The region with one more row, of all cells."""
        size = len(self.open)
        return self._replace(
            starts=np.append(self.starts, self.starts[-1] + size),
            cells=np.append(self.cells, np.arange(size)),
            low=np.vstack([self.low, low]),
            high=np.vstack([self.high, high]),
        )
