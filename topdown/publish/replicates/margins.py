"""Margins of error, from how far the replicates' figures fall from the release's."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from topdown.common.arrays import Bools, Floats, Ints

SMALL = 10
"""Below this, a count's own replicates say too little: a true 3 that is published as 0 may stay 0 in all."""
_LOST_GROUP = 1 / 9
"""A third of a standard error, squared. What noise can hide is then within a few margins of zero."""
_FEW_AREAS = 20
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


def column_errors(counts: Ints) -> Floats:
    """Sums over areas for `small_errors`, as `(4, columns)`. `counts` is `(1 + runs, areas, columns)`."""
    small, above_zero = counts[0] < SMALL, counts[0] > 0
    errors = np.square(counts[1:] - counts[0], dtype=np.float64).mean(axis=0)
    return np.array([each.sum(axis=0) for each in (errors * small, small, errors * above_zero, above_zero)])


def small_errors(sums: Floats, fixed: Bools) -> Floats:
    """For each column of a table, the mean squared error of its small counts.

    Noise can wipe out a group, which then stays at zero in every replicate. So a column that no rule has
    `fixed` gets at least a part of the error of the table's counts above zero. That part shrinks as
    the column has more areas of its own to go by.
    """
    of_small, small, of_above_zero, above_zero = sums
    lost = _LOST_GROUP * of_above_zero.sum() / max(above_zero.sum(), 1)
    lost = lost * _FEW_AREAS / np.maximum(small, _FEW_AREAS)
    return np.asarray(np.maximum(of_small / np.maximum(small, 1), np.where(fixed, 0, lost)))


def least_errors(counts: Ints, inhabitable: Bools, typical: Floats) -> Floats:
    """A small count is given at least the `typical` error of its column's: `(areas, columns)`.

    A count that no replicate moves is left alone, unless it is a zero in an area where somebody may live.
    """
    moved = (counts[1:] != counts[0]).any(axis=0)
    doubtful = (counts[0] == 0) & inhabitable
    return np.where((counts[0] < SMALL) & (moved | doubtful), typical, 0.0)
