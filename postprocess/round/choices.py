"""Rounding as a linear program: each fractional count chooses between its floor and its ceiling."""

from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.family import Region
from topdown.postprocess.round.highs import Program

WHOLE = 1e-6
"""A number this near to an integer is taken for it."""


class Choices(NamedTuple):
    """Choice `v` is 1 for the ceiling, at `cost[v]`, and counts towards the rows `rows[:, v]`.

    The sum of a row lies between its `low` and `high`. Row 0 has no bounds, and stands for no row.
    """

    cost: Floats
    rows: Ints
    low: Floats
    high: Floats

    def sums(self, point: Floats) -> Floats:
        """`(rows,)`, from a value for each choice."""
        return _sums(self.rows, point, len(self.low))

    def program(self, free: Ints, point: Floats, sums: Floats) -> tuple[Program, Ints, Floats]:
        """The program of the choices `free`, while the others stay at `point`, whose `sums` these are.

        Also gives the rows that it has, and what the free choices now add to each of those.
        """
        rows = self.rows.T[free]
        present = rows > 0
        entries, lengths = rows[present], present.sum(axis=1)
        used, places = np.unique(entries, return_inverse=True)
        own = np.bincount(places, point[free].repeat(lengths), len(used))
        others, starts = sums[used] - own, np.zeros(len(free) + 1, np.int64)
        lengths.cumsum(out=starts[1:])
        bounds = self.low[used] - others, self.high[used] - others
        program = Program(self.cost[free], np.ones(len(free)), starts, places, np.ones(len(places)), *bounds)
        return program, used, np.asarray(own, np.float64)


class Fractions(NamedTuple):
    """A table's `floors`, `(cells, children)`, and the places and `values` of what lies above them."""

    floors: Ints
    cells: Ints
    children: Ints
    values: Floats

    @staticmethod
    def of(table: Floats) -> "Fractions":
        floors = (table + WHOLE).astype(np.int64)
        above = table - floors
        cells, children = np.nonzero(above > WHOLE)
        return Fractions(floors, cells, children, above[cells, children])

    def rounded(self, raised: Floats) -> Ints:
        table = self.floors.copy()
        table[self.cells, self.children] += raised > 0.5
        return table

    def choices(self, region: Region, chain: Ints, settled: float = 0) -> Choices:
        """The L1 distance from the table, over its cells and the `chain`'s margins, within the region.

        Between its floor and its ceiling, the distance of a sum from its fraction f is linear with slope
        1 − 2f. So each margin adds its slope to the costs of its cells. A sum that is nearer than
        `settled` to a whole number must round to that.
        """
        slopes, rows, low, high = self._margins(chain, settled)
        layers, lows, highs = [rows], [low], [high]
        if len(region.low):
            held, first = region.sums(self.floors), len(low)
            own = region.rows[:, self.cells]
            binds = (own >= 0) & ((region.low > held) | (region.high < np.inf))[own, self.children]
            layers.append(binds * (first + own * held.shape[1] + self.children))
            lows.append((region.low - held).ravel())
            highs.append((region.high - held).ravel())
        if len(region.parent):
            left = region.parent - self.floors.sum(axis=1)
            layers.append(sum(map(len, lows)) + self.cells[None])
            lows.append(left)
            highs.append(left)
        cost = 1 - 2 * self.values + slopes
        return Choices(cost, np.concatenate(layers), np.concatenate(lows), np.concatenate(highs))

    def _margins(self, chain: Ints, settled: float) -> tuple[Floats, Ints, Floats, Floats]:
        """What the chain adds to each choice's cost, and its rows with their bounds, from row 0 on."""
        children = self.floors.shape[1]
        rows = 1 + chain[:, self.cells] * children + self.children
        sizes = np.bincount(rows.ravel(), minlength=1)
        fractions = _sums(rows, self.values, len(sizes))
        slopes = 1 - 2 * (fractions % 1)
        cost = slopes[rows[0]]
        # An entry needs no row if it rounds with its one cell, or with the coarser entry that holds it.
        members = sizes[rows]
        rows[1:] *= members[1:] < members[:-1]
        rows *= members > 1
        low, high = np.floor(fractions + settled), np.floor(fractions - settled) + 1
        used = np.zeros(len(low), bool)
        used[rows] = True
        slopes[0], low[0], high[0] = 0, 0, np.inf
        return cost + slopes[rows[1:]].sum(axis=0), rows, low * used, high


def _sums(rows: Ints, point: Floats, size: int) -> Floats:
    return np.asarray(np.bincount(rows.ravel(), point[None].repeat(len(rows), 0).ravel(), size), np.float64)
