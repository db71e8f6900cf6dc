"""Margins of error, from how far the replicates' figures fall from the release's."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from topdown.common.arrays import Bools, Floats, Ints

SMALL = 10
"""Below this, a count's own replicates say too little: a true 3 that is published as 0 may stay 0 in all."""
UNRELIABLE = 1 / 2
"""A margin above this part of its figure is flagged. At 90%, that is a relative standard error of 30%."""


@dataclass(frozen=True, eq=False)
class Statistic:
    """Some figures in the release and then in each replicate: `values` is `(1 + runs, areas, columns)`.

    A value is NaN where it has no meaning, as a share of nobody has none. The rest broadcast to
    `(areas, columns)`.
    """

    values: Floats | Ints
    determined: Bools
    inflation: Floats
    """What the replicates' mean squared error is multiplied by, for the bias that they do not show."""
    least: Floats | float = 0.0
    """The least mean squared error that is believed."""
    step: Floats | float = 0.0
    """Margins are rounded up to a multiple of this, as the errors themselves come in whole records."""
    widest: float = np.inf
    """The most that any figure can be wrong by."""

    @property
    def published(self) -> Floats | Ints:
        return np.asarray(self.values[0])

    def shown(self, modelled: bool) -> Bools:
        """The figures that have a value, and are determined unless `modelled` ones are wanted."""
        return np.asarray(np.isfinite(self.published) & (self.determined | modelled))

    def unreliable(self, margins: Floats) -> Bools:
        return margins > UNRELIABLE * np.abs(self.published)

    def margins(self, level: float) -> Floats:
        """`(areas, columns)`. A modelled figure has none: the replicates cannot show how wrong a model is."""
        squares = np.square(self.values[1:] - self.published, dtype=np.float64)
        runs = np.isfinite(squares).sum(axis=0)
        errors = np.maximum(np.nansum(squares, axis=0) / np.maximum(runs, 1), self.least) * self.inflation
        # The errors are taken from the known truth and not from their mean, so no degree of freedom is lost.
        quantiles = stdtrit(np.arange(1, len(self.values)), (1 + level) / 2)
        margins = np.where(runs > 0, quantiles[runs - 1] * np.sqrt(errors), np.inf)
        if np.any(self.step):
            margins = np.ceil(margins / self.step) * self.step
        return np.where(self.shown(modelled=False), np.minimum(margins, self.widest), np.nan)

    def minus(self, other: "Statistic") -> "Statistic":
        """Differences are taken within each replicate, so errors that two areas share cancel."""
        return Statistic(
            self.values - other.values,
            self.determined & other.determined,
            np.maximum(self.inflation, other.inflation),
            self.least + other.least,
            np.maximum(self.step, other.step),
            2 * self.widest,
        )


def small_errors(counts: Ints) -> Floats:
    """For each column, the sum of its small counts' mean squared errors, and their number: `(2, columns)`.

    `counts` is `(1 + runs, areas, columns)`.
    """
    small, errors = counts[0] < SMALL, np.square(counts[1:] - counts[0], dtype=np.float64).mean(axis=0)
    return np.array([(errors * small).sum(axis=0), small.sum(axis=0)])


def least_errors(counts: Ints, inhabitable: Bools, typical: Floats) -> Floats:
    """A small count is given at least the `typical` error of its column's: `(areas, columns)`.

    A count that no replicate moves is left alone, unless it is a zero in an area where somebody may live.
    """
    moved = (counts[1:] != counts[0]).any(axis=0)
    doubtful = (counts[0] == 0) & inhabitable
    return np.where((counts[0] < SMALL) & (moved | doubtful), typical, 0.0)
