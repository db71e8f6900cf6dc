"""Rounding as a linear program: each fractional count chooses between its floor and its ceiling.

Min-sum message passing (Gamarnik, Shah and Wei, 2012) finds which choices are in doubt. A row tells each of
its choices the price at which it would change places with another. A choice's *belief* is its cost less all
those prices: what its ceiling would cost the whole family. Most beliefs are far from zero after a few rounds,
so HiGHS is left a small program.
"""

from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.compiled import compiled, inner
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
        entries = rows[present]
        lengths = present.sum(axis=1)
        used, places = np.unique(entries, return_inverse=True)
        own = np.bincount(places, point[free].repeat(lengths), len(used))
        others = sums[used] - own
        starts = np.zeros(len(free) + 1, np.int64)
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
            held = region.sums(self.floors)
            first = len(low)
            own = region.rows[:, self.cells]
            binds = (own >= 0) & ((region.low > held) | (region.high < np.inf))[own, self.children]
            layers.append(np.where(binds, first + own * held.shape[1] + self.children, 0))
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
        entries = np.unique(chain, return_inverse=True)[1].reshape(chain.shape)  # A sparse table has few.
        rows = 1 + entries[:, self.cells] * children + self.children
        sizes = np.bincount(rows.ravel(), minlength=1)
        fractions = _sums(rows, self.values, len(sizes))
        slopes = 1 - 2 * (fractions % 1)
        cost = slopes[rows[0]]
        # An entry needs no row if it rounds with its one cell, or with the coarser entry that holds it.
        members = sizes[rows]
        needed = members > 1
        needed[1:] &= members[1:] < members[:-1]
        rows = np.where(needed, rows, 0)
        low = np.floor(fractions + settled)
        high = np.floor(fractions - settled) + 1
        used = np.zeros(len(low), bool)
        used[rows] = True
        slopes[0], low[0], high[0] = 0, 0, np.inf
        return cost + slopes[rows[1:]].sum(axis=0), rows, np.where(used, low, 0), high


def _sums(rows: Ints, point: Floats, size: int) -> Floats:
    return np.asarray(np.bincount(rows.ravel(), point[None].repeat(len(rows), 0).ravel(), size), np.float64)


_ROUNDS = 5
"""The rounds of messages in one refinement. After them a family of blocks breaks about one row."""
_BOLDNESS = 0.9
"""At 1 the messages are min-sum's, which can oscillate. At 0 they are one price for the row, which stalls."""
_FORCED = 100.0
"""Far above any cost: the price of a choice that a row's bounds leave no way around."""
_GOLDEN, _JITTER = (5**0.5 - 1) / 2, 1e-4
"""Equal costs would leave all their choices in doubt, so multiples of the golden ratio set them apart."""


class Beliefs(NamedTuple):
    """Row `r` holds the choices `members[starts[r] : starts[r + 1]]`, and has told them those `prices`."""

    values: Floats
    starts: Ints
    members: Ints
    prices: Floats

    @staticmethod
    def of(choices: Choices) -> "Beliefs":
        rows, size = choices.rows, len(choices.cost)
        starts = np.bincount(rows.ravel(), minlength=len(choices.low) + 1).cumsum()
        members = np.empty(rows.size, np.int64)
        _list_members(rows, starts, members)
        return Beliefs(
            choices.cost + np.arange(size) * _GOLDEN % 1 * _JITTER, starts, members, np.zeros(rows.size)
        )

    def refine(self, choices: Choices, reinforcement: float) -> None:
        """Add so much of each belief to its choice's cost, and pass a few more rounds of messages."""
        self.values[:] *= 1 + reinforcement
        _pass_messages(self, choices.low, choices.high, np.empty(len(self.values)))


@compiled
def _list_members(rows: Ints, ends: Ints, members: Ints) -> None:
    """Fill in each row's members, from its end. That turns the rows' ends into their starts."""
    for layer in range(rows.shape[0]):
        for v in range(rows.shape[1]):
            ends[rows[layer, v]] -= 1
            members[ends[rows[layer, v]]] = v


@compiled
def _pass_messages(beliefs: Beliefs, low: Floats, high: Floats, costs: Floats) -> None:
    """`costs` is scratch space for one row's choices, as the other rows see them."""
    values, starts, members, prices = beliefs
    for _ in range(_ROUNDS):
        for row in range(1, len(low)):
            first, stop = starts[row], starts[row + 1]
            if first == stop:
                continue
            for k in range(first, stop):
                costs[k - first] = values[members[k]] + prices[k]
            to_enter, to_leave = _margins(costs, stop - first, low[row], high[row])
            middle, half = (to_enter + to_leave) / 2, (to_leave - to_enter) / 2 * _BOLDNESS
            for k in range(first, stop):
                cost = values[members[k]] + prices[k]
                prices[k] = middle + half if cost < middle else middle - half
                values[members[k]] = cost - prices[k]


@inner
def _margins(costs: Floats, size: int, low: float, high: float) -> tuple[float, float]:
    """A row raises its cheapest choices. Below what cost would another enter, and above what one leave?"""
    raised = 0
    for k in range(size):
        raised += costs[k] < 0
    if raised < low:
        raised = int(low)
    elif raised > high:
        raised = int(high)
    _partition(costs, size, raised)
    dearest_in, cheapest_out = -_FORCED, _FORCED
    for k in range(size):
        if k < raised:
            dearest_in = costs[k] if costs[k] > dearest_in else dearest_in
        else:
            cheapest_out = costs[k] if costs[k] < cheapest_out else cheapest_out
    # Where the row's bounds allow one more or one fewer, a choice need not take another's place.
    to_enter = dearest_in if raised == high or dearest_in > 0 else 0.0
    to_leave = cheapest_out if raised == low or cheapest_out < 0 else 0.0
    return to_enter, to_leave


@inner
def _partition(values: Floats, size: int, count: int) -> None:
    """Bring the `count` smallest of the first `size` values to the front, by Hoare's selection."""
    left, right = 0, size - 1
    while left < count <= right:
        pivot = values[(left + right) // 2]
        i = left
        j = right
        while i <= j:
            while values[i] < pivot:
                i += 1
            while values[j] > pivot:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                i, j = i + 1, j - 1
        left, right = (left, j) if count <= j else (i, right)
