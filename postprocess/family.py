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
    A *row* is a set of cells whose sum lies between `low` and `high`, which are `(rows, children)`. Rows
    come in layers of disjoint sets: `rows` is `(layers, cells)`, and gives each cell's row, or -1.
    """

    parent: Ints
    open: Bools
    rows: Ints
    low: Floats
    high: Floats

    def sums(self, table: Floats | Ints) -> Floats:
        """What a table holds in each row: `(rows, children)`. Whole numbers add up exactly."""
        children = table.shape[1]
        layer, cell = np.nonzero(self.rows >= 0)
        places = self.rows[layer, cell, None] * children + np.arange(children)
        sums = np.bincount(places.ravel(), table[cell].ravel(), self.low.size)
        return np.asarray(sums, np.float64).reshape(self.low.shape)

    def holds(self, table: Ints) -> bool:
        """Whether an integer table lies in the region."""
        if table.min(initial=0) < 0 or table[~self.open].any():
            return False
        if len(self.parent) and (table.sum(axis=1) != self.parent).any():
            return False
        if not len(self.low):
            return True
        sums = self.sums(table)
        return bool(((self.low <= sums) & (sums <= self.high)).all())

    def without_rows(self) -> "Region":
        return self._replace(rows=self.rows[:0], low=self.low[:0], high=self.high[:0])

    def with_row(self, cells: Bools, low: Floats, high: Floats) -> "Region":
        """The region with one more row, whose bounds are `(children,)`."""
        return self._replace(
            rows=np.vstack([self.rows, np.where(cells, len(self.low), -1)]),
            low=np.vstack([self.low, low]),
            high=np.vstack([self.high, high]),
        )
