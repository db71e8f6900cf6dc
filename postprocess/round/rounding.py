"""Controlled rounding: each cell, and each member of a chain of margins, goes to its floor or ceiling.

A child's chain and nested bounds form one laminar family of sets, and the sums across children form
another. The matrix of two laminar families is totally unimodular, so the linear program's vertices are
integers.
"""

from collections.abc import Iterator

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.compiled import compiled
from topdown.postprocess.family import Region
from topdown.postprocess.round import tiles
from topdown.postprocess.round.highs import Program, minimise

_WHOLE = 1e-6


def round_table(table: Floats, region: Region, chain: Ints) -> Ints | None:
    """The nearest integer table of the region in L1 distance over the cells and the chain's margins.

    `table` is `(cells, children)`, and `chain[m, j]` is cell `j`'s entry in margin `m`, coarsest first.
    Returns None if no rounding to floors and ceilings lies in the region.
    """
    floors, places, arrays = _program(table, chain, region.parent, *region[2:])
    for raised in _attempts(Program(*arrays), table, places):
        rounded = floors.copy()
        rounded.ravel()[places] += raised > 0.5
        if region.holds(rounded):
            return rounded
    return None


def _attempts(program: Program, table: Floats, places: Ints) -> Iterator[Floats]:
    """Solutions of the program, the quickest way first."""
    if len(places) > 2 * tiles.TILE:
        cells, children = np.divmod(places, table.shape[1])
        raised = tiles.minimise_in_tiles(program, table[cells, children] % 1, cells, children)
        if raised is not None:
            yield raised
    for integer in (False, True):  # Where rules cross, a vertex may be fractional.
        if (raised := minimise(program, integer)) is None:
            return
        yield raised


@compiled
def _program(
    table: Floats, chain: Ints, parent: Ints, row_starts: Ints, row_cells: Ints, low: Floats, high: Floats
) -> tuple[Ints, Ints, tuple[Floats, Floats, Ints, Ints, Floats, Floats, Floats]]:
    """The floors, the flat positions of the fractional cells, and a program with a variable for each.

    A variable is 1 for the ceiling. Between its floor and its ceiling, the distance of a sum from its
    fraction f is linear with slope 1 − 2f, so each margin adds its slope to the costs of its cells.
    """
    cells, children = table.shape
    floors, column, count = np.empty(table.shape, np.int64), np.full(table.shape, -1, np.int32), 0
    for i in range(children):
        for j in range(cells):
            floors[j, i] = np.floor(table[j, i] + _WHOLE)
            if table[j, i] - floors[j, i] > _WHOLE:
                column[j, i] = count
                count += 1
    widest = 1 + len(chain) + _most_rows(row_cells, cells)
    most_rows = cells + low.size + count * len(chain)
    places, parts, cost = np.empty(count, np.int64), np.empty(count), np.empty(count)
    lows, highs = np.empty(most_rows), np.empty(most_rows)
    entries, filled = np.empty((count, widest), np.int32), np.zeros(count, np.int64)

    rows = 0
    for j in range(cells):
        left, used = (parent[j] if len(parent) else 0), False
        for i in range(children):
            left -= floors[j, i]
            v = column[j, i]
            if v >= 0:
                places[v], parts[v] = j * children + i, table[j, i] - floors[j, i]
                cost[v], entries[v, 0], filled[v], used = 1 - 2 * parts[v], rows, len(parent) > 0, True
        if used and len(parent):
            lows[rows] = highs[rows] = left
            rows += 1

    for r in range(len(low)):
        for i in range(children):
            if low[r, i] > 0 or high[r, i] < np.inf:
                lows[rows], highs[rows] = low[r, i], high[r, i]
                for j in row_cells[row_starts[r] : row_starts[r + 1]]:
                    lows[rows], highs[rows] = lows[rows] - floors[j, i], highs[rows] - floors[j, i]
                    if column[j, i] >= 0:
                        entries[column[j, i], filled[column[j, i]]] = rows
                        filled[column[j, i]] += 1
                rows += 1

    coarser = np.zeros(count, np.int64)
    size, first = chain.max() + 1, 0
    fraction, members, row_of = np.zeros(size), np.zeros(size, np.int64), np.zeros(size, np.int64)
    for i in range(children):
        last = first
        while last < count and places[last] % children == i:
            last += 1
        for m in range(len(chain)):
            for v in range(first, last):
                g = chain[m, places[v] // children]
                fraction[g], members[g], row_of[g] = 0.0, 0, -1
            for v in range(first, last):
                g = chain[m, places[v] // children]
                fraction[g], members[g] = fraction[g] + parts[v], members[g] + 1
            for v in range(first, last):
                g = chain[m, places[v] // children]
                if members[g] < 2 or members[g] == coarser[v]:  # It rounds with its cell or its parent entry.
                    continue
                coarser[v] = members[g]
                if row_of[g] < 0:
                    row_of[g], lows[rows], highs[rows] = (
                        rows,
                        np.floor(fraction[g]),
                        np.floor(fraction[g]) + 1,
                    )
                    rows += 1
                cost[v] += 1 - 2 * (fraction[g] % 1)
                entries[v, filled[v]] = row_of[g]
                filled[v] += 1
        first = last

    starts, indices = np.zeros(count + 1, np.int32), np.empty(filled.sum(), np.int32)
    for v in range(count):
        starts[v + 1] = starts[v] + filled[v]
        for k in range(filled[v]):
            indices[starts[v] + k] = entries[v, k]
    return (
        floors,
        places,
        (cost, np.ones(count), starts, indices, np.ones(len(indices)), lows[:rows], highs[:rows]),
    )


@compiled
def _most_rows(row_cells: Ints, cells: int) -> int:
    """The most rows that any one cell lies in."""
    rows, most = np.zeros(cells, np.int64), 0
    for j in row_cells:
        rows[j] += 1
        most = max(most, rows[j])
    return most
