"""A large family's rounding program, solved a tile of cells and children at a time.

The simplex method's time grows about as the square of the variables. So each tile is first solved with
all others held still. That keeps the point feasible, and leaves at most one fractional variable for each
row that the tile touches. Those left are tiled again, and the last tile holds them all, so it ends whole.
"""

import math

import numpy as np
from scipy import sparse

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.round.highs import Program, minimise

TILE = 1_000
"""The variables in a tile. A program with no more than twice as many is solved whole, and so exactly."""
_WHOLE = 1e-6


def minimise_in_tiles(program: Program, start: Floats, cells: Ints, children: Ints) -> Floats | None:
    """A vertex near the optimum, from the feasible point `start`. Each variable has a cell and a child."""
    matrix = sparse.csc_array((program.values, program.rows, program.starts), (len(program.low), len(start)))
    point, free, size = start.copy(), np.arange(len(start)), TILE
    while True:
        last, sums = len(free) <= 2 * size, np.asarray(matrix @ point)
        for tile in [free] if last else (free[each] for each in _tiles(cells[free], children[free], size)):
            part = matrix[:, tile]
            rows, places = np.unique(part.indices, return_inverse=True)
            own = np.bincount(places, part.data * np.repeat(point[tile], np.diff(part.indptr)))
            others = sums[rows] - own
            low, high = program.low[rows] - others, program.high[rows] - others
            if not last:  # The start is feasible only to the tolerance of least squares.
                low, high = np.minimum(low, own), np.maximum(high, own)
            found = minimise(
                Program(program.cost[tile], program.most[tile], part.indptr, places, part.data, low, high),
                integer=False,
            )
            if found is None:
                return None
            point[tile] = np.where(np.abs(found - found.round()) < _WHOLE, found.round(), found)
            sums[rows] = others + np.bincount(
                places, part.data * np.repeat(point[tile], np.diff(part.indptr))
            )
        if last:
            return point
        left = free[point[free] % 1 != 0]
        free, size = left, size * 2 if 2 * len(left) > len(free) else size


def _tiles(cells: Ints, children: Ints, size: int) -> list[Ints]:
    """Sets of about `size` variables that touch few rows, since they are as near square as can be."""
    children = np.unique(children, return_inverse=True)[1]
    count = int(children.max()) + 1
    density = len(cells) / count / len(np.unique(cells))
    bands = children * max(1, round(count / math.sqrt(size / density))) // count
    order = np.lexsort((cells, bands))
    each_band = np.split(order, np.flatnonzero(np.diff(bands[order])) + 1)
    return [tile for band in each_band for tile in np.array_split(band, max(1, round(len(band) / size)))]
