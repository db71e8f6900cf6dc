"""The error that replicates do not show.

Counts cannot go below zero, so sparse areas come out too large and crowded ones too small. A release is
therefore smoother than the truth, and its replicates are less biased than it was. The gap between an
area's total and its unbiased estimate shows by how much: bias adds to the squared gap what it adds to the
squared error, and the gap is known in the release as well as in the replicates. One area's gap is mostly
noise, so the excess is pooled over areas of similar size.
"""

from dataclasses import dataclass

import numpy as np

from topdown.common.arrays import Bools, Floats, Ints
from topdown.publish.groups import Groups
from topdown.publish.replicates.folder import Replicates
from topdown.publish.replicates.margins import SMALL

_BANDS = np.array([SMALL, 50, 200, 1_000, 5_000, 20_000, 100_000])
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

        (totals, gaps), pooled = read(0), slice(groups.listed_count)
        errors, usual, by_band = np.zeros(len(groups)), np.zeros(len(groups)), np.zeros((2, len(_BANDS) + 1))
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
    precision = _divided(_band_sums(totals, usual)[0] ** 2, 2 * _band_sums(totals, usual**2)[0]) * (
        usual_by_band > 0
    )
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
