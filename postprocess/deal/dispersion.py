"""How much more sibling areas differ than they would if their parent's records were dealt at random."""

import numpy as np

from topdown.common.arrays import Floats


def dispersion(counts: Floats, estimates: Floats, weights: Floats) -> float:
    """The variance of the true counts of one query about a proportional share, over that of a random deal.

    `counts`, `(areas, entries)`, are any deal's, and `estimates` are unbiased, with `weights`, `(areas,)`.
    The result is a weighted method-of-moments estimate, and never under 1.
    """
    areas, entries = counts.sum(axis=1, keepdims=True), counts.sum(axis=0, keepdims=True)
    total, noise = areas.sum(), 1 / weights[:, None]
    expected = areas * entries / total
    by_chance = expected * (1 - areas / total) * (1 - entries / total)
    relevance = by_chance / (noise + by_chance) ** 2
    seen, random = (np.vdot(relevance, each) for each in ((estimates - expected) ** 2 - noise, by_chance))
    return max(float(seen / random), 1.0) if random > 0 else 1.0
