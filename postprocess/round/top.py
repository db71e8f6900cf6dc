"""Whole counts for the atoms of an area of the top level, whose rules may cross in any way."""

import numpy as np
from scipy import sparse

from topdown.common.arrays import Floats, Ints
from topdown.common.schema import Bounds
from topdown.postprocess.bounds import Rows
from topdown.postprocess.constraints import each_family
from topdown.postprocess.estimate.symmetry import Layout
from topdown.postprocess.family import Objective, Region
from topdown.postprocess.fit import native
from topdown.postprocess.round.highs import Program, minimise_whole
from topdown.postprocess.round.repair import round_in_turn
from topdown.postprocess.round.walk import walk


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
    allowed, found = np.flatnonzero(rows.allowed), np.zeros(targets.shape, np.int64)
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
    each, column = np.arange(len(targets)), targets[:, None]
    layout = Layout(each[None], np.zeros_like(each), each, each + 1)
    distance = Objective(
        np.ones((1, 1, 1, 1)), np.zeros(1, np.int64), np.zeros(1), layout, column.copy(), column.copy()
    )
    table = native.solve(distance, region)[0]
    return walk(round_in_turn(table, region.parent)[:, 0] * 1.0, table[:, 0].copy(), region)


def _by_program(targets: Floats, region: Region) -> Ints | None:
    """By L1 distance. A count is its floor, a step to its ceiling and steps beyond, less steps below."""
    layer, atom = np.nonzero(region.rows >= 0)
    sums = sparse.csc_array(
        (np.ones(len(atom)), (region.rows[layer, atom], atom)), (len(region.low), len(targets))
    )
    is_open, ones = region.open[:, 0], np.ones(len(targets))
    floors = np.floor(targets) * is_open
    matrix, reached = sparse.hstack([sums, sums, -sums], "csc"), sums @ floors
    cost = np.concatenate([1 - 2 * (targets % 1), ones, ones])
    most = np.concatenate([is_open, np.where(is_open, np.inf, 0), floors])
    bounds = region.low[:, 0] - reached, region.high[:, 0] - reached
    steps = minimise_whole(Program(cost, most, matrix.indptr, matrix.indices, matrix.data, *bounds))
    if steps is None:
        return None
    up, beyond, down = steps.reshape(3, -1)
    return np.asarray(floors + up + beyond - down).astype(np.int64)
