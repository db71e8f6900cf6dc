"""Controlled rounding: each cell, and each member of a chain of margins, goes to its floor or ceiling.

A child's chain and nested bounds form one laminar family of sets, and the sums across children form
another. The matrix of two laminar families is totally unimodular, so the linear program's vertices are
integers.
"""

from collections.abc import Iterator

import numpy as np

from topdown.arrays import Floats, Ints
from topdown.postprocess import groups
from topdown.postprocess.compiled import compiled
from topdown.postprocess.family import Region
from topdown.postprocess.highs import Program, minimise

_WHOLE = 1e-6


def round_table(table: Floats, region: Region, chain: Ints) -> Ints | None:
    """The nearest integer table of the region in L1 distance over the cells and the chain's margins.

    `table` is `(cells, children)`, and `chain[m, j]` is cell `j`'s entry in margin `m`, coarsest first.
    Returns None if no rounding to floors and ceilings lies in the region.
    """
    floors, places, owners, arrays = _program(table, chain, region.parent, *region[2:])
    for raised in _attempts(Program(*arrays), owners):
        rounded = floors.copy()
        rounded.ravel()[places] += raised[: len(places)] > 0.5
        if region.holds(rounded):
            return rounded
    return None


def _attempts(program: Program, owners: Ints) -> Iterator[Floats]:
    """Solutions of the program, the quickest way first."""
    if len(owners) > 2 * groups.GROUP:
        fractions = (1 - program.cost) / 2
        if (raised := groups.minimise_in_groups(program, fractions, owners)) is not None:
            yield raised
    for integer in (False, True):  # Where rules cross, a vertex may be fractional.
        if (raised := minimise(program, integer)) is None:
            return
        yield raised


@compiled
def _program(
    table: Floats, chain: Ints, parent: Ints, row_starts: Ints, row_cells: Ints, low: Floats, high: Floats
) -> tuple[Ints, Ints, Ints, tuple[Floats, Floats, Ints, Ints, Floats, Floats, Floats]]:
    """The floors, the flat positions of the fractional cells, and a program that has a variable for each
    of those and then for each margin entry with several, with each variable's child. 1 is the ceiling."""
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
    places, cost = np.empty(count, np.int64), np.zeros(count + count * len(chain))
    lows, highs, owners = np.empty(most_rows), np.empty(most_rows), np.empty(len(cost), np.int64)
    entries, filled = np.empty((count, widest), np.int32), np.zeros(count, np.int64)

    rows = 0
    for j in range(cells):
        left, used = (parent[j] if len(parent) else 0), False
        for i in range(children):
            left -= floors[j, i]
            v = column[j, i]
            if v >= 0:
                places[v], cost[v] = j * children + i, 1 - 2 * (table[j, i] - floors[j, i])
                entries[v, 0], filled[v], owners[v], used = rows, len(parent) > 0, i, True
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
    first_margin, size, first = rows, chain.max() + 1, 0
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
                fraction[g], members[g] = fraction[g] + (1 - cost[v]) / 2, members[g] + 1
            for v in range(first, last):
                g = chain[m, places[v] // children]
                if members[g] < 2 or members[g] == coarser[v]:  # It rounds with its cell or its parent entry.
                    continue
                coarser[v] = members[g]
                if row_of[g] < 0:
                    row_of[g] = rows
                    lows[rows] = highs[rows] = np.floor(fraction[g])
                    cost[count + rows - first_margin] = 1 - 2 * (fraction[g] - lows[rows])
                    owners[count + rows - first_margin] = i
                    rows += 1
                entries[v, filled[v]] = row_of[g]
                filled[v] += 1
        first = last

    variables = count + rows - first_margin
    starts, indices = np.zeros(variables + 1, np.int32), np.empty(filled.sum() + variables - count, np.int32)
    values = np.ones(len(indices))
    for v in range(variables):
        if v < count:
            for k in range(filled[v]):
                indices[starts[v] + k] = entries[v, k]
            starts[v + 1] = starts[v] + filled[v]
        else:
            indices[starts[v]], values[starts[v]] = first_margin + v - count, -1.0
            starts[v + 1] = starts[v] + 1
    return (
        floors,
        places,
        owners[:variables],
        (cost[:variables], np.ones(variables), starts, indices, values, lows[:rows], highs[:rows]),
    )


@compiled
def _most_rows(row_cells: Ints, cells: int) -> int:
    """The most rows that any one cell lies in."""
    rows, most = np.zeros(cells, np.int64), 0
    for j in row_cells:
        rows[j] += 1
        most = max(most, rows[j])
    return most
