"""A local search for whole counts that meet rows which cross, such as all two-way margins of a table.

Branch and bound is slow on such equations, and its work is hard to limit. But they have many solutions
near any fractional one. So each step takes a broken row, and adds or removes the one record that does
most for all the rows. A row that stays broken gains weight, until it is worth breaking others (Morris's
breakout method, 1993).
"""

from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.compiled import compiled, inner
from topdown.postprocess.family import Region

_STEPS_AT_ONCE, _ROUNDS = 20_000, 100
"""The search gives up after two million steps, which take a few seconds."""
_ROWS_AT_ONCE = 200_000_000
"""A step may look at every row to find a broken one, so with over 10,000 rows there are fewer steps."""
_CANDIDATES = 48
"""The counts of a row that one step compares, so that a step takes no longer in a larger table."""
_PRIME = 2**31 - 1
"""Its multiples visit the counts of any row in a scattered order, each once."""
_PULL = 0.3
"""What a record's distance from the targets costs, where a broken row costs 1 at first."""
_TABU = 3
"""A count rests for so many steps after it changes, or the next step would undo the change."""


class _Search(NamedTuple):
    """Row `r` holds the counts `members[starts[r] : starts[r + 1]]`. The last row stands for no row."""

    counts: Floats
    targets: Floats
    changed: Ints
    """The step at which each count last changed."""
    rows: Ints
    starts: Ints
    members: Ints
    sums: Floats
    low: Floats
    high: Floats
    weights: Floats


def walk(start: Floats, targets: Floats, region: Region) -> Ints | None:
    """Counts `(cells,)` of a region of one child, if any are found near the whole numbers `start`."""
    layer, cell = np.nonzero((region.rows >= 0) & region.open.T)
    order = np.argsort(region.rows[layer, cell], kind="stable")
    starts = np.searchsorted(region.rows[layer, cell][order], np.arange(len(region.low) + 1))
    sums = np.append(region.sums(start[:, None]), 0)
    low, high = np.append(region.low, -np.inf), np.append(region.high, np.inf)
    changed = np.full(len(start), -_TABU)
    search = _Search(
        start.copy(), targets, changed, region.rows, starts, cell[order], sums, low, high, np.ones(len(low))
    )
    random = np.random.default_rng(0)
    at_once = min(_STEPS_AT_ONCE, _ROWS_AT_ONCE // len(low))
    for first in range(0, _ROUNDS * at_once, at_once):
        if _steps(search, first, random.integers(2**31, size=(at_once, 2))):
            return search.counts.astype(np.int64)
        search.weights[:] = np.sqrt(search.weights)  # What was hard long ago may be easy now.
    return None


@compiled
def _steps(search: _Search, first: int, draws: Ints) -> bool:
    """Take a step for each pair of random numbers, and say whether every row is met."""
    counts, sums = search.counts, search.sums
    for step in range(first, first + len(draws)):
        row = _broken_row(sums, search.low, search.high, draws[step - first, 0])
        if row < 0:
            return True
        change = 1.0 if sums[row] < search.low[row] else -1.0
        size, best, least = search.starts[row + 1] - search.starts[row], -1, np.inf
        for k in range(min(size, _CANDIDATES)):
            cell = search.members[search.starts[row] + (draws[step - first, 1] + k * _PRIME) % size]
            if counts[cell] + change >= 0 and search.changed[cell] + _TABU <= step:
                cost = _cost(search, cell, change)
                if cost < least:
                    best, least = cell, cost
        if least >= 0:
            search.weights[row] += 1
            continue
        counts[best] += change
        search.changed[best] = step
        for layer in range(len(search.rows)):
            sums[search.rows[layer, best]] += change
    return False


@inner
def _broken_row(sums: Floats, low: Floats, high: Floats, first: int) -> int:
    """The next broken row from a given one on, or -1."""
    row = first % len(sums)
    for _ in range(len(sums)):
        if sums[row] < low[row] or sums[row] > high[row]:
            return row
        row = row + 1 if row + 1 < len(sums) else 0
    return -1


@inner
def _cost(search: _Search, cell: int, change: float) -> float:
    """What a record more or fewer adds to the weighted excess, and to the distance from the target."""
    off = search.counts[cell] - search.targets[cell]
    cost: float = _PULL * (abs(off + change) - abs(off))
    for layer in range(len(search.rows)):
        row = search.rows[layer, cell]
        middle = search.sums[row] + change / 2
        cost += search.weights[row] * change * ((middle > search.high[row]) - (middle < search.low[row]))
    return cost
