"""Margins of error, from how far the replicates' figures fall from the release's."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from topdown.common.arrays import Bools, Floats, Ints
from topdown.publish.groups import Groups
from topdown.publish.replicates.folder import Replicates

SMALL = 10
"""Below this, a count's own replicates say too little: a true 3 that is published as 0 may stay 0 in all."""
_LOST_GROUP = 1 / 9
"""A third of a standard error, squared. What noise can hide is then within a few margins of zero."""
_FEW_AREAS = 20
"""With more small counts than this, a column's own errors begin to be trusted."""
_PART_BIAS = 2
"""A release is smoother than the truth, so a part of a total is taken to have twice its replicates' bias."""
UNRELIABLE = 1 / 2
"""A margin above this part of its figure is flagged. At 90%, that is a relative standard error of 30%."""


@dataclass(frozen=True, eq=False)
class Replicated:
    """Some figures in the release and then in each replicate: `values` is `(1 + runs, areas, columns)`.

    A value is NaN where it has no meaning, as a share of nobody has none. The rest broadcast to
    `(areas, columns)`.
    """

    values: Floats | Ints
    determined: Bools
    inflation: Floats | float = 1.0
    """What the replicates' mean squared error is multiplied by, for the bias that they do not show."""
    least: Floats | float = 0.0
    """The least mean squared error that is believed."""
    step: Floats | float = 0.0
    """Margins are rounded up to a multiple of this, as the errors themselves come in whole records."""
    widest: float = np.inf
    """The most that any figure can be wrong by."""
    is_part: Bools | bool = False
    """Of a total. `Bias` cannot measure the bias of such a figure."""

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
        errors, biases, runs = _mean_squares(self.values)
        biased = errors + (_PART_BIAS**2 - 1) * self.is_part * biases
        errors = np.maximum(np.maximum(errors, self.least) * self.inflation, biased)
        # The errors are taken from the known truth and not from their mean, so no degree of freedom is lost.
        quantiles = stdtrit(np.arange(len(self.values)), (1 + level) / 2)
        margins = quantiles[runs] * np.sqrt(errors)
        margins[runs == 0] = np.inf
        if np.any(self.step):
            margins = np.ceil(margins / self.step) * self.step
        return np.where(self.shown(modelled=False), np.minimum(margins, self.widest), np.nan)

    def minus(self, other: "Replicated") -> "Replicated":
        """Differences are taken within each replicate, so errors that two areas share cancel."""
        return Replicated(
            self.values - other.values,
            self.determined & other.determined,
            np.maximum(self.inflation, other.inflation),
            self.least + other.least,
            np.maximum(self.step, other.step),
            2 * self.widest,
            self.is_part,
        )


def _mean_squares(values: Floats | Ints) -> tuple[Floats, Floats, Ints | int]:
    """The replicates' mean squared error, their squared bias less its noise, and how many have a value."""
    gaps = np.subtract(values[1:], values[0], dtype=np.float64)
    runs: Ints | int = len(gaps)
    if np.issubdtype(values.dtype, np.floating):
        runs = np.isfinite(gaps).sum(axis=0)
        gaps = np.nan_to_num(gaps)
    squares = np.einsum("rac,rac->ac", gaps, gaps)
    products = np.square(gaps.sum(axis=0)) - squares  # Of the errors of two different replicates.
    return squares / np.maximum(runs, 1), products / np.maximum(runs * (runs - 1), 1), runs


def column_errors(counts: Ints) -> Floats:
    """Sums over areas for `small_errors`, as `(4, columns)`. `counts` is `(1 + runs, areas, columns)`."""
    small, weights = counts[0] < SMALL, np.square(np.minimum(counts[0] / SMALL, 1))
    errors, _, _ = _mean_squares(counts)
    return np.array([each.sum(axis=0) for each in (errors * small, small, errors * weights, weights)])


def small_errors(sums: Floats, fixed: Bools) -> Floats:
    """For each column of a table, the mean squared error of its small counts.

    Noise can wipe out a group, which then stays at zero in every replicate. So a column that no rule has
    `fixed` gets at least a part of the error of the table's counts above zero. The small among those have
    little weight, as clipping hides most of their noise. The part shrinks as the column has more areas of
    its own to go by.
    """
    of_small, small, weighted, weights = sums
    lost = _LOST_GROUP * _divided(weighted.sum(), weights.sum())
    lost = lost * _FEW_AREAS / np.maximum(small, _FEW_AREAS)
    return np.asarray(np.maximum(of_small / np.maximum(small, 1), np.where(fixed, 0, lost)))


def least_errors(counts: Ints, inhabitable: Bools, typical: Floats) -> Floats:
    """A small count is given at least the `typical` error of its column's: `(areas, columns)`.

    A count that no replicate moves is left alone, unless it is a zero in an area where somebody may live.
    """
    moved = (counts[1:] != counts[0]).any(axis=0)
    doubtful = (counts[0] == 0) & inhabitable
    return np.where((counts[0] < SMALL) & (moved | doubtful), typical, 0.0)


_BANDS = np.array([SMALL, 50, 200, 1_000, 5_000, 20_000, 100_000])
"""The totals that divide areas into those of similar size."""
_PRIOR, _PRIOR_SPREAD = 0.5, 0.15
"""The excess, as a part of the replicates' squared gap, where there are too few areas to measure it. It is
on the safe side of what a real census gave: 0.05 for blocks, 0.15 for districts and 0.45 for towns."""
_BAND_SPREAD = 0.3
"""How far one band's excess is expected to be from that of all."""
_MOST_INFLATION = 4.0
"""An unbiased estimate can be far noisier than the count, and must not then decide the margin."""
LEAST_PART_INFLATION = 1.25
"""A part of a total is clipped too, even where the total is exact and shows no gap. For a county's counts
by race, the true mean squared error was 1.2 times the replicates'."""
_LARGE_EXCESS = 2.0
"""Past this, bias outweighs noise in the release, and one figure for a band no longer describes it."""
_NO_GAP = 1e-9
"""A squared gap below this is the rounding of floats: the total and its unbiased estimate are both exact."""


@dataclass(frozen=True, eq=False)
class Bias:
    """The error that replicates do not show.

    Counts cannot go below zero, so sparse areas come out too large and crowded ones too small. A release is
    therefore smoother than the truth, and its replicates are less biased than it was. The gap between an
    area's total and its unbiased estimate shows by how much: bias adds to the squared gap what it adds to
    the squared error, and the gap is known in the release as well as in the replicates. One area's gap is
    mostly noise, so the excess is pooled over areas of similar size.
    """

    inflation: Floats
    """`(groups,)`: each total's mean squared error, as a multiple of that in the replicates."""
    severe: Ints
    """The groups for which that is likely to be too little."""
    noisy: Bools
    """`(groups,)`: whether the total rests on noise, even if clipping makes it 0 in every replicate."""

    @staticmethod
    def of(replicates: Replicates, groups: Groups) -> "Bias":
        def read(run: int) -> tuple[Floats, Floats]:
            totals, estimates = replicates.totals(run)
            return groups.members @ totals, np.square(groups.members @ (totals - estimates))

        totals, gaps = read(0)
        pooled = slice(groups.listed_count)
        errors = np.zeros(len(groups))  # The replicates' mean squared error.
        usual = np.zeros(len(groups))  # Their mean squared gap.
        by_band = np.zeros((2, len(_BANDS) + 1))
        for run in range(1, replicates.runs + 1):
            their_totals, their_gaps = read(run)
            errors += np.square(their_totals - totals) / replicates.runs
            usual += their_gaps / replicates.runs
            # Noise moves an area between bands, and its gap with it. So each run is banded by its own totals.
            by_band += _band_sums(their_totals[pooled], their_gaps[pooled])
        excess = _excess(totals[pooled], gaps[pooled], usual[pooled], _divided(*by_band))[_band(totals)]
        small = totals < SMALL
        errors[small] = np.maximum(
            errors[small], _divided(errors[pooled] @ small[pooled], small[pooled].sum())
        )
        inflation = 1 + _divided(excess * usual, errors)
        severe = np.flatnonzero((excess > _LARGE_EXCESS) & (inflation > _MOST_INFLATION))
        return Bias(np.minimum(inflation, _MOST_INFLATION), severe, usual > _NO_GAP)


def _excess(totals: Floats, gaps: Floats, usual: Floats, usual_by_band: Floats) -> Floats:
    """For each band, by what part the release's squared gaps exceed the replicates', shrunk to the prior."""
    measured = _divided(_divided(*_band_sums(totals, gaps)), usual_by_band) - 1
    # A squared normal variable has a variance of twice its squared mean.
    precision = _divided(_band_sums(totals, usual)[0] ** 2, 2 * _band_sums(totals, usual**2)[0])
    precision[usual_by_band <= 0] = 0
    weights = precision / (1 + precision * _BAND_SPREAD**2)
    overall = (_PRIOR / _PRIOR_SPREAD**2 + weights @ measured) / (1 / _PRIOR_SPREAD**2 + weights.sum())
    return np.asarray(np.maximum(overall + weights * _BAND_SPREAD**2 * (measured - overall), 0))


def _band(totals: Floats) -> Ints:
    return np.searchsorted(_BANDS, totals, "right")


def _band_sums(totals: Floats, values: Floats) -> Floats:
    """Each band's sum of the values, and its number of areas."""
    return np.array(
        [np.bincount(_band(totals), each, len(_BANDS) + 1) for each in (values, None)], np.float64
    )


def _divided(top: Floats, bottom: Floats) -> Floats:
    """Zero where the bottom is."""
    return np.asarray(top / np.where(bottom > 0, bottom, np.inf))
