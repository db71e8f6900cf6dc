"""Large areas are fitted in bundles of alike records, so that work and memory stop growing with them.

The first stage moves all the records in large bundles. Each later one moves smaller bundles: those that
were too few to make a large one, and the contents of a sample of the large ones. The last moves single
records. A small area has only that stage.
"""

import numpy as np

from topdown.common.arrays import Counts, Floats, Ints

RATIO = 8
"""The bundles of a stage hold so many of the next stage's."""
_FEWEST, _MOST = 2**15, 2**19
"""The range of `capacity`. The fewest keep the sampling error of an unmeasured share under 1%, and the
most take a few seconds to fit."""
_PER_ESTIMATE = 256
"""Within that range, the bundles for each estimate to be met. Fewer would leave small entries without."""
_NEEDED_PER_ESTIMATE = 4
"""With fewer records than this to an estimate, nearly every bundle would have to be opened again."""
_SURPLUS = 4
"""A bundle is opened with so many times the share of its entry that must leave, as not all find a place."""


def capacity(estimates: int) -> int:
    """About how many bundles a stage moves, to fit so many estimates in all."""
    return max(min(max(_PER_ESTIMATE * estimates, _FEWEST), _MOST), _NEEDED_PER_ESTIMATE * estimates)


def bundle_sizes(records: int, most: int) -> list[int]:
    """The size of the bundles in each stage. The first stage has at most `most` of them."""
    sizes = [1]
    while records // sizes[0] > most:
        sizes.insert(0, sizes[0] * RATIO)
    return sizes


def to_move(counts: Ints, size: int, leaving: Floats, most: int, rng: np.random.Generator) -> Ints:
    """How many bundles of `size` each row of a table gives to a stage that is not the first.

    `leaving` is, for each row, the largest share of any of its entries that is in excess.
    """
    larger, rest = np.divmod(counts, size * RATIO)
    # All are opened if there is room. Otherwise a small sample does, beside those that are wanted.
    sampled = 1 if RATIO * larger.sum() <= most else most / RATIO**2 / larger.sum()
    wanted = _SURPLUS * leaving
    wanted *= min(1, most / RATIO / max(float(wanted @ larger), 1))
    return np.asarray(rest // size + RATIO * rng.binomial(larger, np.minimum(sampled + wanted, 1)))


def deal_at_random(parent: Counts, children: Counts, size: int, rng: np.random.Generator) -> Counts:
    """The parent's records dealt to the children, in bundles of up to `size`.

    The parent's `areas` give its rows' core cells, and `children` is a table of the same core cells.
    """
    whole, rest = np.divmod(parent.counts, size)
    rows = np.concatenate([np.repeat(np.arange(len(whole)), whole), np.flatnonzero(rest)])
    counts = np.concatenate([np.full(whole.sum(), size), rest[rest > 0]])
    order = rng.permutation(len(rows))
    order = order[np.argsort(parent.areas[rows[order]], kind="stable")]
    takers = np.argsort(children.cells, kind="stable")
    # Both now run through the core's cells in the same order, so a cut in either ends a piece.
    given, taken = np.cumsum(counts[order]), np.cumsum(children.counts[takers])
    ends = np.union1d(given, taken)
    return Counts(
        children.areas[takers[np.searchsorted(taken, ends)]],
        parent.cells[rows[order[np.searchsorted(given, ends)]]],
        np.diff(ends, prepend=0),
    )
