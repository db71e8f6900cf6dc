"""The tuned least-squares solver: block coordinate descent, a cell at a time, in shuffled order.

One step finds the best way to share a cell's count among all the children, which is a weighted
projection on a simplex. So every sweep over the cells ends non-negative, and sums to the parent. In
shuffled order the rate depends on the least curvature relative to a cell's own, and not on the largest:
a total over thousands of cells does not slow it. A query far more precise than the others does, so the
sweeps gather momentum, which is dropped whenever it points uphill (O'Donoghue and Candès, 2015). Bounds
on rows enter through an augmented Lagrangian.
"""

import math
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.compiled import compiled, inner
from topdown.postprocess.family import Objective, Region


class Descent(NamedTuple):
    """All that one sweep hands to the next. The children are the inner index, so their loops run fast."""

    moving: Floats
    """All that is linear in the table, and so moves with its momentum. The next four are views of it."""
    table: Floats
    """`(cells, children)`."""
    products: Floats
    """`(sums of the layout, children)`: those of a cell add up to its entry of H times the table."""
    sums: Floats
    """`(rows, children)`."""
    penalised: Floats
    """`(sums of the penalty, children)`."""
    previous: Floats
    """`moving`, as the sweep before left it."""
    curvature: Floats
    """`(cells, children)`: the diagonal of H, kept positive. It sets the length of steps, not the optimum."""
    penalties: Floats
    """`(rows, children)`, as are the next two."""
    multipliers: Floats
    aims: Floats
    """A row is pulled towards its aim, which is a point within its bounds less its scaled multiplier."""
    prices: Floats
    """`(cells,)`: the multipliers of the parent's counts."""
    order: Ints
    """`(cells,)`: the active cells come first, in the order of their turns."""
    history: Floats
    """`(2, sweeps)`: the length of the table's path so far, and the fall of the objective per count."""
    scratch: Floats
    """`(3, children)`, for one cell's turn."""
    counters: Ints
    """The shuffle's seed, the number of active cells, and the sweeps since momentum was last dropped."""

    @staticmethod
    def of(objective: Objective, region: Region, sweeps: int) -> "Descent":
        (cells, children), layout = objective.linear.shape, objective.layout
        first_row = cells + len(layout.classes)
        last_row = first_row + len(region.low)
        moving = np.zeros((last_row + len(objective.penalty.weights), children))
        return Descent(
            moving=moving,
            table=moving[:cells],
            products=moving[cells:first_row],
            sums=moving[first_row:last_row],
            penalised=moving[last_row:],
            previous=np.zeros(moving.shape),
            curvature=np.zeros((cells, children)),
            penalties=np.zeros(region.low.shape),
            multipliers=np.zeros(region.low.shape),
            aims=np.zeros(region.low.shape),
            prices=np.zeros(cells),
            order=np.arange(cells),
            history=np.empty((2, sweeps)),
            scratch=np.empty((3, children)),
            counters=np.array([1, cells, 0]),
        )


TOLERANCE = 2e-3
"""The estimated distance from the optimum at which to stop, in records: the root mean square over the
counts that still move. Rounding moves them a hundred times as far."""
_FASTEST, _SLOWEST = 0.2, 0.99
"""The estimated rate is kept between these: a quick start can hide a slow end, and a series must converge."""
_LONG, _LAST_GAIN = 1 / 20, 0.1
"""Past this share of its sweeps, a descent also stops once its second half has gained little for each count:
a share of `_LAST_GAIN` that grows to all of it. The objective is half a χ², so what is left is then a small
part of the counts' standard errors. That ends the drift in what a lopsided split all but leaves
unmeasured."""
_MANY_CELLS, _RUN = 20_000, 8
"""So many cells are shuffled in runs of a cache line. Longer runs share margins, which slows the descent."""
_STILL = 1e-10
"""A smaller change is the rounding error of a count that stays where it is."""
_PLAIN_SWEEPS = 4
"""Most families of blocks are solved by then, with no momentum. It then has as long to prove itself."""
_REVISIT = 8
"""Cells that did not move are passed over, but for one sweep in this many. In a sparse table most are so."""
_LAGGING = 10
"""A row lags if it is this many steps' lengths from its bounds."""
_PATIENCE, _LAST_DOUBLING = 16, 512
"""A lagging row's penalty doubles once in so many sweeps, up to this one. Then the method must settle."""

_SLOPE, _GIVE, _BEST = range(3)
"""The rows of `Descent.scratch`."""
_SEED, _ACTIVE, _MOMENTUM = range(3)
"""The places in `Descent.counters`."""


@compiled
def descend(objective: Objective, region: Region, state: Descent, first: int, stop: int) -> bool:
    """Make the sweeps `first` to `stop`, and say whether the table has converged."""
    counters, cells = state.counters, len(state.order)
    if first == 0:
        _set_curvature(objective, state.curvature)
        _set_penalties(region, state.curvature, state.penalties)
    for sweep in range(first, stop):
        complete = sweep <= _PLAIN_SWEEPS or sweep % _REVISIT == 0 or counters[_ACTIVE] == cells
        if complete:
            counters[_ACTIVE] = cells
            for j in range(cells):
                state.order[j] = j
        momentum = counters[_MOMENTUM] / (counters[_MOMENTUM] + 3)
        _push(state.moving, state.previous, momentum)
        _shuffle(state.order, counters)
        step, gain, downhill, movers = _sweep(objective, region, state, sweep == 0)
        excess, strain = _update_rows(region, state, step, sweep, 1 - momentum if sweep else 0.0)
        # Momentum is dropped when it leads uphill, or when the rows have more to do than the table.
        uphill = downhill < 0 and counters[_MOMENTUM] >= _PLAIN_SWEEPS
        dropped = uphill or gain < strain or sweep < _PLAIN_SWEEPS
        counters[_MOMENTUM] = 0 if dropped else counters[_MOMENTUM] + 1
        if _is_near(state.history, sweep, step, gain / max(movers, 1), excess):
            if complete:
                return True
            counters[_ACTIVE] = cells
    return False


@inner
def _set_curvature(objective: Objective, curvature: Floats) -> None:
    layout, (sums, weights) = objective.layout, objective.penalty
    largest = 0.0
    for j in range(curvature.shape[0]):
        own = layout.classes[layout.entry[0, j]]
        for i in range(curvature.shape[1]):
            measured = penalised = 0.0
            for part in range(len(layout.entry)):
                measured += objective.coefficients[part, own, objective.kinds[i], own]
            for layer in range(len(sums)):
                penalised += weights[sums[layer, j], i]
            curvature[j, i] = measured + penalised
            largest = max(largest, curvature[j, i])
    for j in range(curvature.shape[0]):
        for i in range(curvature.shape[1]):
            if curvature[j, i] <= 1e-12 * largest:  # Nothing measures these, up to rounding error.
                curvature[j, i] = largest or 1.0


@inner
def _set_penalties(region: Region, curvature: Floats, penalties: Floats) -> None:
    """As stiff as a child's first cell, or as the softest of its siblings, one of which must move with it."""
    children = curvature.shape[1]
    softest = second = np.inf
    for i in range(children):
        softest, second = min(softest, curvature[0, i]), min(second, max(softest, curvature[0, i]))
    for row in range(len(penalties)):
        for i in range(children):
            if region.low[row, i] > 0 or region.high[row, i] < np.inf:
                penalties[row, i] = max(curvature[0, i], second if children > 1 else softest)


@inner
def _push(moving: Floats, previous: Floats, momentum: float) -> None:
    for k in range(moving.shape[0]):
        for i in range(moving.shape[1]):
            here = moving[k, i]
            moving[k, i] += momentum * (here - previous[k, i])
            previous[k, i] = here


@inner
def _shuffle(order: Ints, counters: Ints) -> None:
    """By Lehmer's generator from a fixed seed, so that the same problem always gets the same answer."""
    seed = counters[_SEED]
    run = _RUN if counters[_ACTIVE] > _MANY_CELLS else 1
    for k in range(1, counters[_ACTIVE] // run):
        seed = seed * 48271 % 2147483647
        other = seed * (k + 1) // 2147483648
        for a in range(k * run, (k + 1) * run):
            b = a - (k - other) * run
            order[a], order[b] = order[b], order[a]
    counters[_SEED] = seed


@inner
def _sweep(
    objective: Objective, region: Region, state: Descent, starting: bool
) -> tuple[float, float, float, int]:
    """Share out each active cell in turn, and keep active those that move. `starting` projects the start.

    Gives the length of the step from the last sweep's table, the objective's fall along that step and
    along the momentum's part of it, and the number of counts that moved.
    """
    table, scratch, order = state.table, state.scratch, state.order
    squares, movers, gain, downhill, active = 0.0, 0, 0.0, 0.0, 0
    for k in range(state.counters[_ACTIVE]):
        j, before = order[k], movers
        _slopes(objective, region, state, j)
        for i in range(table.shape[1]):
            # `give` is how far a count moves for a unit of price, and `best` is where it stands at none.
            give = region.open[j, i] / scratch[_GIVE, i]
            best = objective.start[j, i] if starting else table[j, i] - scratch[_SLOPE, i] * give
            scratch[_GIVE, i], scratch[_BEST, i] = give, best * region.open[j, i]
        if len(region.parent):
            state.prices[j] = _price(scratch, region.parent[j], state.prices[j])
        for i in range(table.shape[1]):
            count = scratch[_BEST, i] + state.prices[j] * scratch[_GIVE, i]
            count = count if count > 0 else 0.0
            change, step = count - table[j, i], count - state.previous[j, i]
            if abs(change) + abs(step) > _STILL:
                _move(objective, region, state, j, i, change)
                squares += step * step
                movers += 1
                if count > 0:
                    gain += change * step * state.curvature[j, i]
                    downhill += change * (step - change) * state.curvature[j, i]
        if movers > before:
            order[active] = j
            active += 1
    state.counters[_ACTIVE] = active
    return math.sqrt(squares / movers) if movers else 0.0, gain, downhill, movers


@inner
def _slopes(objective: Objective, region: Region, state: Descent, j: int) -> None:
    """The first and second derivatives of the augmented Lagrangian by each child's cell `j`."""
    scratch = state.scratch
    entry = objective.layout.entry
    children = state.scratch.shape[1]
    for i in range(children):
        scratch[_SLOPE, i] = -objective.linear[j, i]
        scratch[_GIVE, i] = state.curvature[j, i]
    for part in range(len(entry)):
        e = np.uint64(entry[part, j])
        for i in range(children):
            scratch[_SLOPE, i] += state.products[e, i]
    for layer in range(len(objective.penalty.sums)):
        e = np.uint64(objective.penalty.sums[layer, j])
        for i in range(children):
            scratch[_SLOPE, i] += objective.penalty.weights[e, i] * state.penalised[e, i]
    for layer in range(len(region.rows)):
        row = region.rows[layer, j]
        if row >= 0:
            for i in range(children):
                scratch[_SLOPE, i] += state.penalties[row, i] * (state.sums[row, i] - state.aims[row, i])
                scratch[_GIVE, i] += state.penalties[row, i]


@inner
def _price(scratch: Floats, count: int, price: float) -> float:
    """The price at which Σ max(best + price * give, 0) is `count`, by Newton's method from a guess."""
    children = scratch.shape[1]
    before = -1
    everyone = False
    for _ in range(children + 3):
        held, give, holders = 0.0, 0.0, 0
        for i in range(children):
            holds = everyone | (scratch[_BEST, i] + price * scratch[_GIVE, i] > 0)
            held += holds * scratch[_BEST, i]  # A product, so that the innermost loop has no branch.
            give += holds * scratch[_GIVE, i]
            holders += holds
        if holders == before:
            break
        if holders:
            price = (count - held) / give
        before = -1 if everyone or not holders else holders
        everyone = not holders  # The guess was too low for anybody, so start again from all the children.
    return price


@inner
def _move(objective: Objective, region: Region, state: Descent, j: int, child: int, change: float) -> None:
    """Change one count, and all that is linear in it. Unsigned indices spare a test for negative ones."""
    layout = objective.layout
    i = np.uint64(child)
    kind = np.uint64(objective.kinds[child])
    state.table[j, i] += change
    for layer in range(len(objective.penalty.sums)):
        state.penalised[np.uint64(objective.penalty.sums[layer, j]), i] += change
    for part in range(len(layout.entry)):
        e = np.uint64(layout.entry[part, j])
        own = np.uint64(layout.classes[e])
        for f in range(np.uint64(layout.start[e]), np.uint64(layout.stop[e])):
            state.products[f, i] += (
                change * objective.coefficients[part, own, kind, np.uint64(layout.classes[f])]
            )
    for layer in range(len(region.rows)):
        if region.rows[layer, j] >= 0:
            state.sums[region.rows[layer, j], i] += change


@inner
def _update_rows(region: Region, state: Descent, step: float, sweep: int, pace: float) -> tuple[float, float]:
    """Update the multipliers. Gives the largest distance of a row from its point, and the penalty of all.

    The multipliers integrate the rows' excess, so under momentum they would swing ever wider at full `pace`.
    """
    worst = 0.0
    strain = 0.0
    may_double = sweep % _PATIENCE == _PATIENCE - 1 and sweep < _LAST_DOUBLING
    for row in range(len(region.low)):
        for i in range(region.low.shape[1]):
            point = state.sums[row, i] + state.multipliers[row, i]
            point = min(max(point, region.low[row, i]), region.high[row, i])
            excess = state.sums[row, i] - point
            state.multipliers[row, i] += pace * excess
            if may_double and abs(excess) > _LAGGING * step + TOLERANCE:
                # The table has settled while this row has not, so its multiplier must move faster.
                state.penalties[row, i] *= 2
                state.multipliers[row, i] /= 2
            state.aims[row, i] = point - state.multipliers[row, i]
            worst = max(worst, abs(excess))
            strain = strain + state.penalties[row, i] * excess**2
    return worst, strain


@inner
def _is_near(history: Floats, sweep: int, step: float, gain: float, excess: float) -> bool:
    """Record a sweep, and say whether the optimum is near. The distance that is left is estimated by
    continuing the last two quarters of the path as a geometric series."""
    path, fall = history[0], history[1]
    path[sweep], fall[sweep] = (path[sweep - 1] + step, fall[sweep - 1] + abs(gain)) if sweep else (0.0, 0.0)
    if sweep < 2:
        return False
    quarter = (sweep + 2) // 4
    last, earlier = path[sweep] - path[sweep - quarter], path[sweep - quarter] - path[sweep - 2 * quarter]
    ratio = last / earlier if last < _SLOWEST * earlier else _SLOWEST
    if last * max(ratio, _FASTEST) / (1 - ratio) <= TOLERANCE and excess <= TOLERANCE:
        return True
    spent = sweep / len(path)
    return spent >= _LONG and max(fall[sweep] - fall[sweep // 2], excess) <= _LAST_GAIN * spent * spent


_LEAST_SWEEPS, _MOST_SWEEPS = 300, 2_000
_WORK = 300_000_000
"""Between those two, a family may have as many sweeps as take this many steps: a few seconds' worth."""
_WORK_AT_ONCE = 20_000_000
"""The compiled loop returns after about this many steps, so that Python can act on a signal."""


def solve(objective: Objective, region: Region) -> tuple[Floats, bool]:
    """The best table `(cells, children)`, and whether it converged. If not, it is the last sweep's."""
    steps = objective.linear.size * (len(objective.layout.entry) + len(region.rows))
    most = min(max(_WORK // steps, _LEAST_SWEEPS), _MOST_SWEEPS)
    state = Descent.of(objective, region, most)
    at_once = 1 + _WORK_AT_ONCE // steps
    for first in range(0, most, at_once):
        if descend(objective, region, state, first, min(first + at_once, most)):
            return np.maximum(state.table, 0), True
    return np.maximum(state.table, 0), False
