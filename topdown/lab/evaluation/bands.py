"""Ways to group areas, by their true tables alone, so that every release of one input has the same groups."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from topdown.common.arrays import Floats, Ints

Bands = dict[str, Ints]
"""The positions of each band's areas, by its label, in order. No band is empty."""

SIZES = (0, 1, 10, 50, 200, 1_000, 5_000, 20_000, 100_000)
FIFTIES = (1, *range(50, 1_001, 50))
"""The steps in which the Census Bureau reports reliability."""


def by_size(sizes: Ints, starts: Sequence[int] = SIZES) -> Bands:
    """Areas by true total. The labels say "1 to 9", because a spreadsheet takes "1-9" for a date."""
    labels = [f"{low:,}" if high == low + 1 else f"{low:,} to {high - 1:,}" for low, high in pairwise(starts)]
    numbers = np.searchsorted(starts, sizes, "right") - 1
    bands = {
        label: np.flatnonzero(numbers == k) for k, label in enumerate([*labels, f"{starts[-1]:,} and up"])
    }
    return {label: areas for label, areas in bands.items() if len(areas)}


def by_diversity(diversity: Floats, sizes: Ints) -> Bands:
    """Inhabited areas in fifths, from the least diverse. Areas that agree to three decimals stay together."""
    inhabited = np.flatnonzero(sizes)
    if not len(inhabited):
        return {}
    values = diversity[inhabited].round(3)
    numbers = np.searchsorted(np.quantile(values, [0.2, 0.4, 0.6, 0.8], method="inverted_cdf"), values)
    members = (numbers == number for number in np.unique(numbers))
    return {f"{values[each].min():.3f} to {values[each].max():.3f}": inhabited[each] for each in members}
