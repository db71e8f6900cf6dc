"""Controlled rounding: each cell, and each member of a chain of margins, goes to its floor or ceiling.

A child's chain and nested bounds form one laminar family of sets, and the sums across children form
another. The matrix of two laminar families is totally unimodular, so the linear program's vertices are
integers. The simplex method's time grows about as the square of the program, so HiGHS is first given
only the choices that are in doubt.
"""

from collections.abc import Iterator

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.family import Region
from topdown.postprocess.round import tiles
from topdown.postprocess.round.beliefs import Beliefs
from topdown.postprocess.round.choices import Choices, Fractions
from topdown.postprocess.round.highs import minimise_whole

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
    yield tiles.minimise_in_tiles(fractions.choices(region, chain), fractions)


def _decide(choices: Choices, beliefs: Floats, count: int) -> Floats | None:
    """HiGHS decides the `count` choices that are most in doubt, and the others follow their beliefs."""
    point = (beliefs < 0).astype(np.float64)
    sums, certainty = choices.sums(point), np.abs(beliefs)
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
