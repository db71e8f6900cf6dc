"""The tuned least-squares solver: block coordinate descent, a cell at a time, in shuffled order.

One step finds the best way to share a cell's count among all the children, which is a weighted
projection on a simplex. So every iterate is non-negative and sums to the parent. In shuffled order
the rate depends on the least curvature relative to a cell's own, and not on the largest: precise totals
over thousands of cells do not slow it. Bounds on rows enter through an augmented Lagrangian.
"""

import numpy as np

from topdown.common.arrays import Bools, Floats, Ints
from topdown.postprocess.compiled import compiled
from topdown.postprocess.family import Objective, Region

TOLERANCE = 5e-4
"""The estimated distance from the optimum at which to stop, in records, on average over non-zero cells."""
_WORST = 200
"""How many times farther any one cell may be. The last few of a million would take most of the time."""
SWEEPS = 20_000
_WINDOW = 3


def solve(objective: Objective, region: Region) -> tuple[Floats, bool]:
    """The best table `(cells, children)`, and whether it converged."""
    table, sweeps = _descend(*objective, *region, TOLERANCE, SWEEPS)
    return table, sweeps < SWEEPS


@compiled
def _descend(
    coefficients: Floats,
    kinds: Ints,
    total_weights: Floats,
    layout: tuple[Ints, Ints, Ints, Ints],
    linear: Floats,
    start: Floats,
    parent: Ints,
    is_open: Bools,
    row_starts: Ints,
    row_cells: Ints,
    low: Floats,
    high: Floats,
    tolerance: float,
    most_sweeps: int,
) -> tuple[Floats, int]:
    entry, classes, first, last = layout
    cells, children = linear.shape
    blocks, classes = _gather_blocks(coefficients, kinds, total_weights, classes)
    curvature = _curvature(blocks, entry, classes)
    penalty = _penalties(curvature, low, high)
    cell_starts, cell_rows = _transpose(row_starts, row_cells, cells)

    table = np.zeros((cells, children))
    sums, row_sums = np.zeros((len(classes), children)), np.zeros(low.shape)
    # A row is pulled towards its aim, which is a point within its bounds less its scaled multiplier.
    aims, multipliers = np.zeros(low.shape), np.zeros(low.shape)
    slope, give, best = np.empty(children), np.empty(children), np.empty(children)
    prices, order, steps = np.zeros(cells), np.arange(cells), np.full(_WINDOW, np.inf)
    state = 1

    for sweep in range(most_sweeps):
        state = _shuffle(order, state)
        largest, moved, movers = 0.0, 0.0, 1
        for j in order:
            for i in range(children):
                slope[i], give[i] = -linear[j, i], curvature[j, i]
            if sweep:
                for t in range(len(entry)):
                    e = entry[t, j]
                    for f in range(first[e], last[e]):
                        a, b, g = np.uint64(classes[e]), np.uint64(classes[f]), np.uint64(f)
                        for i in range(children):
                            slope[i] += blocks[t, a, b, i] * sums[g, i]
                for k in range(cell_starts[j], cell_starts[j + 1]):
                    r = cell_rows[k]
                    for i in range(children):
                        slope[i] += penalty[r, i] * (row_sums[r, i] - aims[r, i])
                        give[i] += penalty[r, i]
            for i in range(children):
                give[i] = is_open[j, i] / give[i]
                best[i] = (table[j, i] - slope[i] * give[i] if sweep else start[j, i]) * is_open[j, i]
            if len(parent):
                prices[j] = _price(best, give, parent[j], prices[j])
            for i in range(children):
                change = max(best[i] + prices[j] * give[i], 0.0) - table[j, i]
                if change != 0:
                    largest, moved, movers = max(largest, abs(change)), moved + abs(change), movers + 1
                    table[j, i] += change
                    for t in range(len(entry)):
                        sums[entry[t, j], i] += change
                    for k in range(cell_starts[j], cell_starts[j + 1]):
                        row_sums[cell_rows[k], i] += change
        excess = _update_rows(row_sums, low, high, aims, multipliers, penalty, largest, sweep)
        step = max(moved / movers, largest / _WORST)
        rate = min((step / steps[sweep % _WINDOW]) ** (1 / _WINDOW), 0.995) if step else 0.0
        steps[sweep % _WINDOW] = step
        if sweep > _WINDOW and step <= tolerance * (1 - rate) and excess <= tolerance / 2:
            return table, sweep
    return table, most_sweeps


@compiled
def _gather_blocks(
    coefficients: Floats, kinds: Ints, total_weights: Floats, classes: Ints
) -> tuple[Floats, Ints]:
    """The coefficients of the classes in use, children innermost, and those classes renumbered."""
    used, numbers, count = np.empty(len(classes), np.int64), np.full(coefficients.shape[2], -1), 0
    for k in classes:
        if numbers[k] < 0:
            numbers[k], used[count] = count, k
            count += 1
    parts = coefficients.shape[1]
    blocks = np.empty((parts, count, count, len(kinds)))
    for i in range(len(kinds)):
        for t in range(parts):
            extra = total_weights[i] if t == parts - 1 else 0.0
            for a in range(count):
                for b in range(count):
                    blocks[t, a, b, i] = coefficients[kinds[i], t, used[a], used[b]] + extra
    return blocks, numbers[classes]


@compiled
def _curvature(blocks: Floats, entry: Ints, classes: Ints) -> Floats:
    """The diagonal of each child's H, kept positive. It sets the length of steps, not the optimum."""
    curvature, largest = np.zeros((entry.shape[1], blocks.shape[3])), 0.0
    for j in range(len(curvature)):
        k = classes[entry[0, j]]
        for i in range(curvature.shape[1]):
            for t in range(len(entry)):
                curvature[j, i] += blocks[t, k, k, i]
            largest = max(largest, curvature[j, i])
    for j in range(len(curvature)):
        for i in range(curvature.shape[1]):
            if curvature[j, i] <= 1e-12 * largest:
                curvature[j, i] = largest if largest else 1.0
    return curvature


@compiled
def _penalties(curvature: Floats, low: Floats, high: Floats) -> Floats:
    penalty = np.zeros(low.shape)
    for r in range(len(low)):
        for i in range(low.shape[1]):
            if low[r, i] > 0 or high[r, i] < np.inf:
                penalty[r, i] = curvature[0, i]
    return penalty


@compiled
def _update_rows(
    sums: Floats,
    low: Floats,
    high: Floats,
    aims: Floats,
    multipliers: Floats,
    penalty: Floats,
    step: float,
    sweep: int,
) -> float:
    """Update the multipliers, and return the largest distance of a row from its point."""
    worst = 0.0
    for r in range(len(low)):
        for i in range(low.shape[1]):
            point = min(max(sums[r, i] + multipliers[r, i], low[r, i]), high[r, i])
            excess = sums[r, i] - point
            multipliers[r, i] += excess if sweep else 0.0
            if sweep % 16 == 15 and sweep < 1024 and abs(excess) > 10 * step + 1e-6:
                # The table has settled while this row has not, so its multiplier must move faster.
                penalty[r, i] *= 2
                multipliers[r, i] /= 2
            aims[r, i] = point - multipliers[r, i]
            worst = max(worst, abs(excess))
    return worst


@compiled
def _price(best: Floats, give: Floats, count: int, price: float) -> float:
    """The price at which Σ max(best + price * give, 0) is `count`, by Newton's method from a guess."""
    before = -1
    for _ in range(len(best) + 3):
        held, elastic, active = 0.0, 0.0, 0
        for i in range(len(best)):
            if best[i] + price * give[i] > 0:
                held, elastic, active = held + best[i], elastic + give[i], active + 1
        if active == before:
            break
        if not active:
            held, elastic, active = best.sum(), give.sum(), -1
        price, before = (count - held) / elastic, active
    return price


@compiled
def _transpose(starts: Ints, cells: Ints, size: int) -> tuple[Ints, Ints]:
    """From each row's cells to each cell's rows."""
    ends = np.zeros(size + 1, np.int64)
    for j in cells:
        ends[j] += 1
    for j in range(size):
        ends[j + 1] += ends[j]
    rows = np.empty(len(cells), np.int64)
    for r in range(len(starts) - 1):
        for j in cells[starts[r] : starts[r + 1]]:
            ends[j] -= 1
            rows[ends[j]] = r
    return ends, rows


@compiled
def _shuffle(order: Ints, state: int) -> int:
    """A fixed sequence of orders, so that the same problem always gets the same answer."""
    for k in range(len(order) - 1, 0, -1):
        state = state * 48271 % 2147483647
        other = state * (k + 1) >> 31
        order[k], order[other] = order[other], order[k]
    return state
