"""The way out when no rounding to floors and ceilings meets the bounds. It needs no solver.

First each child is given whole counts for its atoms, which is always possible below the top level
(see `bounds`). Then records move between siblings, within atoms, until the table has those counts.
"""

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.common.schema import Bounds
from topdown.postprocess.clusters import subsets
from topdown.postprocess.constraints import Constraints


def round_in_turn(table: Floats, parent: Ints) -> Ints:
    """A whole table that sums to the parent, if there is one, by rounding running sums across children."""
    if not len(parent):
        return np.diff(np.cumsum(table, axis=0).round(), axis=0, prepend=0).astype(np.int64)
    running = np.cumsum(table + ~table.any(axis=1, keepdims=True), axis=1)
    return np.diff((running / running[:, -1:] * parent[:, None]).round(), prepend=0).astype(np.int64)


def split_atoms(rounded: Ints, constraints: Constraints) -> Ints:
    """Counts `(atoms, children)` near those of a table that sums to the parent, and within every bound."""
    rows, (low, high) = constraints.rows, constraints.bounds
    counts, broken = constraints.by_atom(rounded), (constraints.excess(rounded) > 0).any(axis=0)
    starts = rows.clusters.starts
    for k in np.unique(np.searchsorted(starts, np.flatnonzero(broken), "right") - 1):
        atoms, own = [rows.atoms[cells[0]] for cells in rows.clusters.each[k]], slice(*starts[k : k + 2])
        counts[atoms] = _split(counts[atoms].sum(axis=1), counts[atoms], Bounds(low[:, own], high[:, own]))
    return counts.astype(np.int64)


def with_atoms(rounded: Ints, counts: Ints, constraints: Constraints) -> Ints:
    """The table, changed as little as it must be for its atoms to have these counts."""
    table, surplus = rounded.copy(), constraints.by_atom(rounded).astype(np.int64) - counts
    order = np.argsort(constraints.atoms, kind="stable")
    edges = np.searchsorted(constraints.atoms[order], np.arange(len(counts) + 1))
    for atom in np.flatnonzero(surplus.any(axis=1)):
        cells = order[edges[atom] : edges[atom + 1]]
        own, wanted = table[cells], np.maximum(-surplus[atom], 0)
        for child in np.flatnonzero(surplus[atom] > 0):
            own[:, child] -= _apportion(own[:, child], surplus[atom, child])
        # Below the top level, the records that were taken are just those that are wanted.
        spare = (
            (table[cells] - own).sum(axis=1)
            if len(constraints.region.parent)
            else _apportion(own[:, 0], wanted[0])
        )
        table[cells] = own + _north_west_corner(spare, wanted)
    return table


def _split(parent: Floats, near: Floats, bounds: Bounds) -> Floats:
    """Share one cluster's counts `(atoms,)` among children, half of them at a time: `(atoms, children)`."""
    half = near.shape[1] // 2
    if not half:
        return parent[:, None]
    left, right = (Bounds(*(side[part] for side in bounds)) for part in (slice(half), slice(half, None)))
    share = (near[:, :half].sum(axis=1) + 1e-9 * half) / (near + 1e-9).sum(axis=1)
    whole = subsets(len(parent)) @ parent
    first = _common_point(
        (parent * share).round(),
        Bounds(left.low.sum(axis=0), left.high.sum(axis=0)),
        Bounds(whole - right.high.sum(axis=0), whole - right.low.sum(axis=0)),
    )
    return np.hstack([_split(first, near[:, :half], left), _split(parent - first, near[:, half:], right)])


def _common_point(near: Floats, one: Bounds, other: Bounds) -> Floats:
    """A whole point of two generalised polymatroids that meet, whose bounds are `(subsets,)`.

    They meet just when no subset's lower bound in one passes its upper bound in the other (Frank, 1984).
    So each atom in turn takes the value nearest to `near` at which that stays true of the other atoms.
    """
    point = near.copy()
    for atom in reversed(range(len(near))):
        # Row 0 of each array has the subsets without this atom, and row 1 the same subsets with it.
        one, other = (Bounds(*(side.reshape(2, -1) for side in each)) for each in (one, other))
        least = max((one.low[1] - other.high[0]).max(), (other.low[1] - one.high[0]).max())
        most = min((one.high[1] - other.low[0]).min(), (other.high[1] - one.low[0]).min())
        point[atom] = value = min(max(near[atom], least), most)
        one, other = (
            Bounds(np.maximum(low[0], low[1] - value), np.minimum(high[0], high[1] - value))
            for low, high in (one, other)
        )
    return point


def _apportion(weights: Ints, total: int) -> Ints:
    """Whole shares of a total in proportion to the weights, or even ones if those are all zero."""
    running = np.cumsum(weights + (not weights.any())).astype(object)  # The products may pass 64 bits.
    return np.asarray(np.diff(running * int(total) // running[-1], prepend=0), np.int64)


def _north_west_corner(rows: Ints, columns: Ints) -> Ints:
    """A whole table with these sums of its rows and of its columns."""
    row_ends, column_ends = np.cumsum(rows)[:, None], np.cumsum(columns)
    overlap = np.minimum(row_ends, column_ends) - np.maximum(row_ends - rows[:, None], column_ends - columns)
    return np.asarray(np.maximum(overlap, 0))
