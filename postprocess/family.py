"""One parent's problem: what its children's table minimises, and all that it must meet."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Counts, Floats, Ints, run_starts
from topdown.common.schema import Bounds
from topdown.postprocess.bounds import Rows
from topdown.postprocess.estimate.symmetry import Layout


class Penalty(NamedTuple):
    """Weights `(sums, children)` on half the squares of some sums of cells.

    The sums come in layers that each cover the cells once: `sums` is `(layers, cells)`, and numbers them.
    """

    sums: Ints
    weights: Floats

    @staticmethod
    def none(cells: int, children: int) -> "Penalty":
        return Penalty(np.zeros((0, cells), np.int64), np.zeros((0, children)))


class Objective(NamedTuple):
    """Σ ½ xᵀHx − linearᵀx over the children, where a child's H has `coefficients[:, :, kinds[i]]`, plus the
    `penalty`. `linear` and `start` are `(cells, children)`."""

    coefficients: Floats
    kinds: Ints
    penalty: Penalty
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


_BROKEN = 0.1
"""A fitted table may pass a bound by this much, as a solver may leave it. Rounding does the rest."""


@dataclass(frozen=True, eq=False)
class Constraints:
    """A family's table is `(cells, children)`. `cells` are the schema's numbers of its cells."""

    rows: Rows
    cells: Ints
    bounds: Bounds
    """`(children, rows)`."""
    region: Region
    """With the basic rows that can bind. `tighten` adds the others as they are broken."""

    @cached_property
    def atoms(self) -> Ints:
        """`(cells,)`."""
        return self.rows.atoms[self.cells]

    def tighten(self, region: Region, table: Floats | Ints) -> Region | None:
        """The region with each child's most broken union of atoms, or None if the table breaks none."""
        unions = self.rows.unions
        if not len(unions):
            return None
        excess = self.excess(table)[:, unions]
        broken = np.unique(unions[excess.argmax(axis=1)[excess.max(axis=1) > _BROKEN]])
        for row in broken:
            cells = self.rows.members[:, [row]].toarray()[self.atoms, 0] > 0
            region = region.with_row(cells, self.bounds.low[:, row], self.bounds.high[:, row])
        return region if len(broken) else None

    def excess(self, table: Floats | Ints, children: slice | Ints = slice(None)) -> Floats:
        """How far the children's table lies outside each bound: `(children, rows)`."""
        sums = (self.rows.atoms_of_rows @ self.by_atom(table)).T
        return np.asarray(np.maximum(self.bounds.low[children] - sums, sums - self.bounds.high[children]))

    def met(self, table: Ints, children: slice | Ints = slice(None)) -> Bools:
        """Whether each of the children meets all its bounds: `(children,)`."""
        return np.asarray((self.excess(table, children) <= 0).all(axis=1))

    def by_atom(self, table: Floats | Ints) -> Floats:
        """`(atoms, children)`."""
        sums = np.zeros((self.rows.members.shape[0], table.shape[1]))
        np.add.at(sums, self.atoms, np.asarray(table, np.float64))
        return sums


def each_family(
    rows: Rows, bounds: Bounds, families: Ints, parents: Counts | None, cells: Ints
) -> Iterator[tuple[slice, Constraints]]:
    """The children and the constraints of each family of a batch, unless its parent is empty.

    Area `i` is a child of area `families[i]` of `parents`. With no parents, each area is a family of its
    own, which may hold any of the `cells`.
    """
    edges = [*run_starts(families).tolist(), len(families)]
    is_open = np.ascontiguousarray(rows.open_atoms(bounds).T)
    low, high, binding = _binding(rows, bounds, families, parents)
    # Each family numbers its own rows. The last column is for the -1 of a cell in no row.
    numbers = np.pad(np.where(binding, binding.cumsum(axis=1) - 1, -1), [(0, 0), (0, 1)], constant_values=-1)
    entries = np.searchsorted(parents.areas, np.arange(len(edges))).tolist() if parents else []
    parent = np.zeros(0, np.int64)
    for k, children in enumerate(map(slice, edges, edges[1:])):
        if parents:
            cells, parent = (each[entries[k] : entries[k + 1]] for each in (parents.cells, parents.counts))
        if len(cells):
            atoms, own = rows.atoms[cells], binding[k].nonzero()[0]
            layers = (
                numbers[k].take(rows.layers.take(atoms, axis=1))
                if len(own)
                else np.zeros((0, len(cells)), np.int64)
            )
            region = Region(parent, is_open[atoms, children], layers, low[own, children], high[own, children])
            own_bounds = Bounds(bounds.low[children], bounds.high[children])
            yield children, Constraints(rows, cells, own_bounds, region)


def _binding(
    rows: Rows, bounds: Bounds, families: Ints, parents: Counts | None
) -> tuple[Floats, Floats, Bools]:
    """The bounds `(rows, areas)` without those that hold anyway, and the basic rows that keep one in each
    family, `(families, rows)`. An upper bound of 0 is left to `Region.open`."""
    reach: Floats | float = np.inf
    if parents:
        reach = (parents.margin(families[-1] + 1, rows.atoms, rows.members.shape[0]) @ rows.members)[families]
    high = np.where((bounds.high > 0) & (bounds.high < reach), bounds.high, np.inf)
    binding = np.logical_or.reduceat((bounds.low > 0) | (high < np.inf), run_starts(families))
    binding[:, rows.unions] = False
    return np.ascontiguousarray(bounds.low.T), np.ascontiguousarray(high.T), binding
