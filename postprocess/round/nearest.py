"""The nearest integer table by a mixed-integer program, free to move past floors and ceilings."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from topdown.common.arrays import Bools, Floats, Ints
from topdown.postprocess.family import Region
from topdown.postprocess.round.highs import Program, minimise

Ratio = tuple[Bools, Bools, Floats]
"""Two sets of cells and a number per child: the first set counts at most that many times the second."""


def nearest_table(table: Floats, region: Region, ratios: Sequence[Ratio] = ()) -> Ints | None:
    """The region's integer table nearest to `table` in L1 distance over cells and totals, if there is one."""
    cells, children = table.shape
    free = np.flatnonzero(region.open)
    cell, child = np.divmod(free, children)
    # The unknowns are the open cells, then the children's totals.
    target = np.append(table.ravel()[free], table.sum(axis=0))
    unknowns, each = np.arange(len(free)), np.arange(children)
    entries: list[tuple[Ints, Ints, Floats]] = [
        (child, unknowns, np.ones(len(free))),
        (each, len(free) + each, -np.ones(children)),
    ]
    low: list[Floats] = [np.zeros(children)]
    high: list[Floats] = [np.zeros(children)]

    def require(rows: Ints, columns: Ints, values: Floats, least: Floats, most: Floats) -> None:
        entries.append((rows + sum(map(len, low)), columns, values))
        low.append(least.ravel())
        high.append(most.ravel())

    if len(region.parent):
        require(cell, unknowns, np.ones(len(free)), region.parent * 1.0, region.parent * 1.0)
    number = np.full(table.shape, -1)
    number.ravel()[free] = unknowns
    k, i = np.nonzero(number[region.cells] >= 0)
    require(
        region.rows[k] * children + i, number[region.cells[k], i], np.ones(len(k)), region.low, region.high
    )
    for first, second, times in ratios:
        values = first[cell] - times[child] * second[cell]
        kept = values != 0
        require(child[kept], unknowns[kept], values[kept], np.full(children, -np.inf), np.zeros(children))

    rows, columns, values = (np.concatenate(part) for part in zip(*entries, strict=True))
    floors, least, most = np.floor(target), np.concatenate(low), np.concatenate(high)
    reached = np.bincount(rows, values * floors[columns], len(least))
    # An unknown is its floor, plus a step to its ceiling, plus steps beyond, less steps below.
    size, ones = len(target), np.ones(len(target))
    places = np.tile(rows, 3), np.concatenate([columns + step * size for step in range(3)])
    matrix = sparse.csc_array((np.concatenate([values, values, -values]), places), (len(least), 3 * size))
    cost, limit = np.concatenate([1 - 2 * (target - floors), ones, ones]), [ones, ones * np.inf, floors]
    program = Program(
        cost,
        np.concatenate(limit),
        matrix.indptr,
        matrix.indices,
        matrix.data,
        least - reached,
        most - reached,
    )
    steps = minimise(program, integer=True)
    if steps is None:
        return None
    nearest = np.zeros((cells, children), np.int64)
    nearest.ravel()[free] = (floors + [1, 1, -1] @ steps.round().reshape(3, size))[: len(free)]
    return nearest if region.holds(nearest) else None
