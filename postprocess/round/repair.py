"""Whole tables where rounding to floors and ceilings cannot meet the bounds, or the top level's rules cross.

First each child is given whole counts for its atoms. Below the top level that is always possible (see
`bounds`), and `split_atoms` needs no solver. At the top, `nearest_atoms` uses a program or a search. Then
`with_atoms` moves records between siblings, within atoms, until the table has those counts.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from topdown.common.arrays import Floats, Ints
from topdown.common.schema import Bounds
from topdown.postprocess.bounds import Rows
from topdown.postprocess.clusters import subsets
from topdown.postprocess.compiled import compiled, inner
from topdown.postprocess.estimate.symmetry import Layout
from topdown.postprocess.family import Constraints, Objective, Penalty, Region, each_family
from topdown.postprocess.fit import native
from topdown.postprocess.round.highs import Program, minimise_whole


def round_in_turn(table: Floats, parent: Ints) -> Ints:
    """A whole table that sums to the parent, if there is one, by rounding running sums across children."""
    if not len(parent):
        return np.diff(np.cumsum(table, axis=0).round(), axis=0, prepend=0).astype(np.int64)
    shares = np.where(table.any(axis=1, keepdims=True), table, 1.0)  # An empty cell is shared evenly.
    running: Floats = np.cumsum(shares, axis=1)
    return np.diff((running / running[:, -1:] * parent[:, None]).round(), prepend=0).astype(np.int64)


def split_atoms(rounded: Ints, constraints: Constraints) -> Ints:
    """Counts `(atoms, children)` near those of a table that sums to the parent, and within every bound."""
    rows, (low, high) = constraints.rows, constraints.bounds
    counts = constraints.by_atom(rounded)
    broken = (constraints.excess(rounded) > 0).any(axis=0)
    starts = rows.clusters.starts
    for k in np.unique(np.searchsorted(starts, np.flatnonzero(broken), "right") - 1):
        atoms = [rows.atoms[cells[0]] for cells in rows.clusters.each[k]]
        own = slice(*starts[k : k + 2])
        counts[atoms] = _split(counts[atoms].sum(axis=1), counts[atoms], Bounds(low[:, own], high[:, own]))
    return counts.astype(np.int64)


def with_atoms(rounded: Ints, counts: Ints, constraints: Constraints) -> Ints:
    """The table, changed as little as it must be for its atoms to have these counts."""
    table = rounded.copy()
    surplus = constraints.by_atom(rounded).astype(np.int64) - counts
    order = np.argsort(constraints.atoms, kind="stable")
    edges = np.searchsorted(constraints.atoms[order], np.arange(len(counts) + 1))
    for atom in np.flatnonzero(surplus.any(axis=1)):
        cells = order[edges[atom] : edges[atom + 1]]
        own = table[cells]
        wanted = np.maximum(-surplus[atom], 0)
        for child in np.flatnonzero(surplus[atom] > 0):
            own[:, child] -= _apportion(own[:, child], surplus[atom, child])
        if len(constraints.region.parent):  # The records that were taken are just those that are wanted.
            spare = (table[cells] - own).sum(axis=1)
        else:
            spare = _apportion(own[:, 0], wanted[0])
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
    if not weights.any():
        weights = np.ones_like(weights)
    running = np.cumsum(weights).astype(object)  # The products may pass 64 bits.
    return np.asarray(np.diff(running * int(total) // running[-1], prepend=0), np.int64)


def _north_west_corner(rows: Ints, columns: Ints) -> Ints:
    """A whole table with these sums of its rows and of its columns."""
    row_ends = np.cumsum(rows)[:, None]
    column_ends = np.cumsum(columns)
    overlap = np.minimum(row_ends, column_ends) - np.maximum(row_ends - rows[:, None], column_ends - columns)
    return np.asarray(np.maximum(overlap, 0))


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
    """Counts `(cells,)` of a region of one child, if any are found near the whole numbers `start`.

    Branch and bound is slow on rows that cross, such as all two-way margins of a table, and its work is hard
    to limit. But they have many solutions near any fractional one. So each step takes a broken row, and adds
    or removes the one record that does most for all the rows. A row that stays broken gains weight, until it
    is worth breaking others (Morris's breakout method, 1993).
    """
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
        size = search.starts[row + 1] - search.starts[row]
        best = -1
        least = np.inf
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


def without_table(rows: Rows, bounds: Bounds) -> int | None:
    """The first area for which no integer table is found from its bounds alone, if there is one."""
    for area in range(len(bounds.low)):
        if any_atoms(rows, Bounds(bounds.low[[area]], bounds.high[[area]])) is None:
            return area
    return None


def any_atoms(rows: Rows, bounds: Bounds) -> Ints | None:
    """Counts `(atoms, 1)` that meet one area's bounds. They rest on public facts alone, so they are found
    after the noise is drawn if they were found before."""
    return nearest_atoms(np.zeros((rows.members.shape[0], 1)), rows, bounds)


def nearest_atoms(targets: Floats, rows: Rows, bounds: Bounds) -> Ints | None:
    """The counts `(atoms, 1)` within one area's bounds that are nearest to these, if any are found."""
    allowed = np.flatnonzero(rows.allowed)
    found = np.zeros(targets.shape, np.int64)
    atoms, examples = np.unique(rows.atoms[allowed], return_index=True)
    nearest = _by_search if rows.crossing else _by_program
    for _, constraints in each_family(rows, bounds, np.zeros(1, np.int64), None, allowed[examples]):
        region: Region | None = constraints.region
        while region:
            if (counts := nearest(targets[atoms, 0], region)) is None:
                return None
            found[atoms, 0] = counts
            region = constraints.tighten(region, found[atoms])
    sums = found.T @ rows.members
    return found if ((bounds.low <= sums) & (sums <= bounds.high)).all() else None


def _by_search(targets: Floats, region: Region) -> Ints | None:
    """Least squares finds the nearest table in real numbers, and a local search makes it whole."""
    each = np.arange(len(targets))
    column = targets[:, None]
    layout = Layout(each[None], np.zeros_like(each), each, each + 1)
    unit, penalty = np.ones((1, 1, 1, 1)), Penalty.none(len(targets), 1)
    distance = Objective(unit, np.zeros(1, np.int64), penalty, layout, column.copy(), column.copy())
    table = native.solve(distance, region)[0]
    return walk(round_in_turn(table, region.parent)[:, 0].astype(np.float64), table[:, 0].copy(), region)


def _by_program(targets: Floats, region: Region) -> Ints | None:
    """By L1 distance. A count is its floor, a step to its ceiling and steps beyond, less steps below."""
    layer, atom = np.nonzero(region.rows >= 0)
    sums = sparse.csc_array(
        (np.ones(len(atom)), (region.rows[layer, atom], atom)), (len(region.low), len(targets))
    )
    is_open = region.open[:, 0]
    ones = np.ones(len(targets))
    floors = np.where(is_open, np.floor(targets), 0.0)
    matrix = sparse.hstack([sums, sums, -sums], "csc")
    reached = sums @ floors
    cost = np.concatenate([1 - 2 * (targets % 1), ones, ones])
    most = np.concatenate([is_open, np.where(is_open, np.inf, 0), floors])
    bounds = region.low[:, 0] - reached, region.high[:, 0] - reached
    steps = minimise_whole(Program(cost, most, matrix.indptr, matrix.indices, matrix.data, *bounds))
    if steps is None:
        return None
    up, beyond, down = steps.reshape(3, -1)
    return np.asarray(floors + up + beyond - down).astype(np.int64)
