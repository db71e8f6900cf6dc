"""Controlled rounding: each cell, and each member of a chain of margins, goes to its floor or ceiling.

A child's chain and nested bounds form one laminar family of sets, and the sums across children form
another. The matrix of two laminar families is totally unimodular, so the linear program's vertices are
integers. The simplex method's time grows about as the square of the program, so HiGHS is first given
only the choices that are in doubt.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.family import Region
from topdown.postprocess.round.choices import WHOLE, Beliefs, Choices, Fractions
from topdown.postprocess.round.highs import minimise, minimise_whole

TILE = 1_000
"""The choices in a tile. A program with no more than twice as many is solved whole, and so exactly."""


def minimise_in_tiles(choices: Choices, fractions: Fractions) -> Floats | None:
    """A whole point near the optimum, starting from the fractions themselves.

    Each tile of cells and children is first solved with all others held still. That keeps the point feasible,
    and leaves at most one fractional choice for each row that the tile touches. Those left are tiled again,
    and the last tile holds them all, so it ends whole.
    """
    point = fractions.values.copy()
    free = np.arange(len(fractions.values))
    size = TILE
    while len(free) > 2 * size:
        sums = choices.sums(point)
        for tile in _tiles(fractions.cells[free], fractions.children[free], size):
            _improve(choices, free[tile], point, sums)
        left = free[point[free] % 1 != 0]
        if 2 * len(left) > len(free):  # Tiles this small settle too little.
            size *= 2
        free = left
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


_TRIES = 10
"""Each refines the beliefs further. Small families nearly always need one, and a county's tracts two."""
_SHARE, _FEWEST, _MOST = 1 / 8, 12, 1_500
"""Each try gives HiGHS so much more of the choices. It takes no longer over the fewest than over one, and a
twentieth of a second over the most."""
_CHOICES_PER_ROW = 8
"""With fewer of its choices than this to each broken row, HiGHS seldom has room to mend them all."""
_REINFORCEMENT = 0.2
"""Each try strengthens the beliefs by so much more. That ends slow ties, at under 0.1% of the distance."""
_SUSPICION = 4.0
"""The choices of a broken row are this many times more in doubt than their beliefs say."""
_SETTLED = 0.02
"""A margin that the fit leaves this near to a whole number is held there, or a precise measurement could give
way to fractions that nothing measured. It is ten times the fit's tolerance."""


def number_chain(chain: Ints) -> Ints:
    """From each cell's entry in each margin, `(margins, cells)`, to entries numbered through all margins."""
    sizes = chain.max(axis=1) + 1
    return np.asarray(chain + (np.cumsum(sizes) - sizes)[:, None])


def round_table(table: Floats, region: Region, chain: Ints) -> Ints | None:
    """An integer table of the region, all but nearest in L1 distance over the cells and the chain's margins.

    `table` is `(cells, children)`. `chain` is from `number_chain`, with the total first and each margin
    finer than the last. Returns None if no rounding to floors and ceilings is found in the region.
    """
    fractions = Fractions.of(table)
    for raised in _attempts(fractions, region, chain):
        if raised is not None and region.holds(rounded := fractions.rounded(raised)):
            return rounded
    return None


def _attempts(fractions: Fractions, region: Region, chain: Ints) -> Iterator[Floats | None]:
    """Solutions of the program, the quickest way first. The last holds no margin, so it is feasible."""
    choices = fractions.choices(region, chain, _SETTLED)
    beliefs = Beliefs.of(choices)
    for tried in range(_TRIES):
        beliefs.refine(choices, _REINFORCEMENT * tried)
        count = _FEWEST + int((tried + 1) * _SHARE * len(choices.cost))
        yield _decide(choices, beliefs.values, min(count, _MOST))
    yield minimise_in_tiles(fractions.choices(region, chain), fractions)


def _decide(choices: Choices, beliefs: Floats, count: int) -> Floats | None:
    """HiGHS decides the `count` choices that are most in doubt, and the others follow their beliefs."""
    point = (beliefs < 0).astype(np.float64)
    sums = choices.sums(point)
    certainty = np.abs(beliefs)
    broken = (sums < choices.low) | (sums > choices.high)
    if broken.sum() * _CHOICES_PER_ROW > count:
        return None
    certainty[broken[choices.rows].any(axis=0)] /= _SUSPICION
    free = np.argsort(certainty, kind="stable")[:count]
    decided = minimise_whole(choices.program(free, point, sums)[0])
    if decided is None:
        return None
    point[free] = decided
    sums = choices.sums(point)
    return point if ((choices.low <= sums) & (sums <= choices.high)).all() else None


_STACK = 16_000
"""The counts in a stack. Some twenty families of blocks leave HiGHS a few hundred choices."""


class FittedFamily(NamedTuple):
    """A family's fitted table `(cells, children)`, its region, and the schema's number of each cell."""

    table: Floats
    region: Region
    cells: Ints


def round_tables(families: Sequence[FittedFamily], chain: Ints) -> list[Ints | None]:
    """`round_table` for each family, or None if its stack had no rounding. `chain` is of all cells.

    A small program costs more to set up than to solve. So small families are stacked one above the other, as
    if they were one family with the cells of all. They share no row and no margin, so each is rounded as it
    would be alone.
    """
    rounded: list[Ints | None] = [None] * len(families)
    for numbers in _stacks([family.table.shape for family in families]):
        stack = [families[k] for k in numbers]
        lengths = [len(family.cells) for family in stack]
        own = chain.take(np.concatenate([family.cells for family in stack]), axis=1)
        own += np.repeat(np.arange(len(stack)) * (own.max() + 1), lengths)
        if (whole := round_table(*_stacked(stack), own)) is not None:
            for k, stop, length in zip(numbers, np.cumsum(lengths).tolist(), lengths, strict=True):
                rounded[k] = whole[stop - length : stop, : families[k].table.shape[1]]
    return rounded


def _stacks(shapes: Sequence[tuple[int, ...]]) -> Iterator[list[int]]:
    """Families of about as many children go together, so that little of a stack is padding."""
    stack: list[int] = []
    height = 0
    for k in sorted(range(len(shapes)), key=lambda k: shapes[k][1]):
        cells, children = shapes[k]
        if stack and (height + cells) * children > _STACK:
            yield stack
            stack, height = [], 0
        stack.append(k)
        height += cells
    if stack:
        yield stack


def _stacked(stack: Sequence[FittedFamily]) -> tuple[Floats, Region]:
    """A family with too few children gets more, which are empty and have no bounds."""
    regions = [family.region for family in stack]
    cells, rows = sum(len(region.open) for region in regions), sum(len(region.low) for region in regions)
    children = max(region.open.shape[1] for region in regions)
    layers = max(len(region.rows) for region in regions)
    table = np.zeros((cells, children))
    whole = Region(
        parent=np.concatenate([region.parent for region in regions]),
        open=np.zeros(table.shape, bool),
        rows=np.full((layers, cells), -1),
        low=np.zeros((rows, children)),
        high=np.full((rows, children), np.inf),
    )
    cell = row = 0
    for own, region, _ in stack:
        own_cells, own_rows = slice(cell, cell + len(own)), slice(row, row + len(region.low))
        real = slice(own.shape[1])
        table[own_cells, real], whole.open[own_cells, real] = own, region.open
        if len(region.low):
            whole.rows[: len(region.rows), own_cells] = np.where(region.rows < 0, -1, region.rows + row)
            whole.low[own_rows, real], whole.high[own_rows, real] = region.low, region.high
        cell, row = own_cells.stop, own_rows.stop
    return table, whole
