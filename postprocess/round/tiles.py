"""A large family's rounding program, solved a tile of cells and children at a time.

The simplex method's time grows about as the square of the choices. So each tile is first solved with
all others held still. That keeps the point feasible, and leaves at most one fractional choice for each
row that the tile touches. Those left are tiled again, and the last tile holds them all, so it ends whole.
"""

import math

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.round.choices import WHOLE, Choices, Fractions
from topdown.postprocess.round.highs import minimise, minimise_whole

TILE = 1_000
"""The choices in a tile. A program with no more than twice as many is solved whole, and so exactly."""


def minimise_in_tiles(choices: Choices, fractions: Fractions) -> Floats | None:
    """A whole point near the optimum, starting from the fractions themselves."""
    point, free, size = fractions.values.copy(), np.arange(len(fractions.values)), TILE
    while len(free) > 2 * size:
        sums = choices.sums(point)
        for tile in _tiles(fractions.cells[free], fractions.children[free], size):
            _improve(choices, free[tile], point, sums)
        left = free[point[free] % 1 != 0]
        free, size = left, size * 2 if 2 * len(left) > len(free) else size
    decided = minimise_whole(choices.program(free, point, choices.sums(point))[0])
    if decided is None:
        return None
    point[free] = decided
    return point


def _improve(choices: Choices, tile: Ints, point: Floats, sums: Floats) -> None:
    """Move one tile of the point to its best vertex, and keep the rows' sums up to date."""
    program, rows, own = choices.program(tile, point, sums)
    # The start is feasible only to the tolerance of least squares.
    program = program._replace(low=np.minimum(program.low, own), high=np.maximum(program.high, own))
    if (found := minimise(program, integer=False)) is not None:
        point[tile] = np.where(np.abs(found - found.round()) < WHOLE, found.round(), found)
        sums[rows] += np.bincount(program.rows, point[tile].repeat(np.diff(program.starts))) - own


def _tiles(cells: Ints, children: Ints, size: int) -> list[Ints]:
    """Sets of about `size` choices that touch few rows, since they are as near square as can be."""
    children = np.unique(children, return_inverse=True)[1]
    count = int(children.max()) + 1
    density = len(cells) / count / len(np.unique(cells))
    bands = children * max(1, round(count / math.sqrt(size / density))) // count
    order = np.lexsort((cells, bands))
    each_band = np.split(order, np.flatnonzero(np.diff(bands[order])) + 1)
    return [tile for band in each_band for tile in np.array_split(band, max(1, round(len(band) / size)))]
