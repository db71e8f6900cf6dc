"""The prior on an area's total: a mixture around its expected size, with weights fitted to the batch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Floats, Ints
from topdown.postprocess.compiled import compiled
from topdown.postprocess.prior.sums import Gaussians

_STEP = 1 / 16
"""The spacing of the tables' rows and points, in log(1 + total)."""
_WIDTHS, _SHIFTS = np.array([(2.0**-k, shift * 2.0**-k) for k in range(-1, 5) for shift in range(-2, 3)]).T
"""The mixture's 30 Gaussian components in log(1 + total): six standard deviations, from all but flat to
as narrow as the tables allow, each centred at five places around the expected size."""
_EMPTY_ODDS = 0.25
"""At first one area in five is taken to be empty. The fit soon replaces that."""
_NODES = 16
"""A posterior is summed over eight standard deviations, at two points to each."""
_EM_STEPS = 3
"""In each round of propagation. A step costs little, but the posteriors that it rests on go stale."""
_REWEIGHTINGS = 4
"""Of the rate per unit of hint. An outlier has lost nearly all of its weight by the second."""
_LEAST_RISE = 1e-3
"""A binomial has no mass past its last value. The tail that stands in for it there falls this steeply."""
TINY = 1e-9
"""Keeps a quotient finite for an area that is surely empty."""


class Tilted(NamedTuple):
    """The sum of each area's counts, under the negative binomial prior that has these parameters."""

    mean: Floats
    variance: Floats
    concentration: Floats
    tilt: Floats

    def towards(self, means: Floats, concentrations: Floats) -> Floats:
        """The tilts that give about these means, at these new concentrations.

        The step is Newton's, which holds only nearby, so it is kept within a factor of 3.
        """
        odds = np.clip(1 + self.mean * (self.mean - means) / (self.variance * (means + TINY)), 1 / 3, 3)
        return np.asarray(self.tilt + np.log((means + self.concentration) / (means + concentrations) / odds))


@dataclass(frozen=True, eq=False)
class Mixture:
    """Areas of about one expected size share a row, and rows of one magnitude share a group's weights."""

    rows: Ints
    """`(areas,)`."""
    groups: Floats
    """`(groups, rows)`: 1 where the row is in the group."""
    components: Floats
    """`(rows, components, points)`: the chance of a total at each point. The last is an empty area."""
    weights: Floats
    """`(groups, components)`, which `learn` changes."""

    @staticmethod
    def vague(expected: Floats, hinted: Bools, largest: float) -> "Mixture":
        """Equal weights, for totals up to `largest`. Areas with and without a hint share no group."""
        keys, rows = np.unique(np.rint(np.log1p(expected) / _STEP) * 2 + hinted, return_inverse=True)
        centres, points = (keys // 2).astype(np.int64), np.arange(int(math.log1p(largest) / _STEP) + 3)
        labels = np.unique(centres * _STEP // 1 * 2 + keys % 2, return_inverse=True)[1]
        weights = np.tile([*[1 / len(_WIDTHS)] * len(_WIDTHS), _EMPTY_ODDS], (labels.max() + 1, 1))
        weights /= 1 + _EMPTY_ODDS
        return Mixture(rows, np.eye(len(weights))[labels].T, _components(centres, points), weights)

    def learn(self, tilted: Tilted, measured: Gaussians) -> tuple[Floats, Floats]:
        """The totals' means and variances with this prior in place of the tilt. Refits the weights too."""
        chances = self._chances()
        moments, seen = _posterior(np.log(chances), self.rows, tilted, measured)
        for _ in range(_EM_STEPS):
            shares = self.weights * (self.groups @ (self.components @ (seen / chances)[..., None])[..., 0])
            shares += 1 / shares.shape[1]  # One imagined area keeps a small group vague.
            self.weights[:] = shares / shares.sum(axis=1, keepdims=True)
            chances = self._chances()
        return moments[0], moments[1]

    def _chances(self) -> Floats:
        """`(rows, points)`."""
        return np.asarray(((self.groups.T @ self.weights)[:, None] @ self.components)[:, 0])


def expected_sizes(hints: Floats, totals: Floats, families: Ints) -> Floats:
    """Each hint times its family's records per unit of hint. Without a hint, the family's mean total.

    Areas far from their expectation, such as a prison with one home, have little weight in that rate.
    """
    means = (np.bincount(families, totals) / np.maximum(np.bincount(families), 1))[families]
    expected, weights = means, (hints > 0).astype(np.float64)
    for _ in range(_REWEIGHTINGS):
        records, units = (np.bincount(families, weights * each)[families] for each in (totals, hints))
        expected = np.divide(hints * records, units, out=means.copy(), where=hints > 0)
        # Cauchy weights, for totals that vary as a Poisson count does and by half their size besides.
        weights = (hints > 0) / (1 + (totals - expected) ** 2 / (1 + expected + expected**2 / 4))
    return expected


def _components(centres: Ints, points: Ints) -> Floats:
    """`Mixture.components`, for rows centred on these points."""
    distances = (np.arange(-len(points), len(points)) * _STEP - _SHIFTS[:, None]) / _WIDTHS[:, None]
    curves, thinning = np.exp(-np.minimum(distances**2 / 2, 50)), (points > 0) / np.exp(points * _STEP)
    spans, components = _spans(points), np.empty((len(centres), len(curves) + 1, len(points)))
    for row, start in zip(components, len(points) - centres, strict=True):
        chances = curves[:, start : start + len(points)] * thinning
        row[:-1], row[-1] = chances / (chances @ spans)[:, None], points == 0
    return components


def _spans(points: Ints) -> Floats:
    """How many whole numbers lie nearest to each point."""
    return np.asarray(np.ceil(np.expm1((points + 0.5) * _STEP)) - np.ceil(np.expm1((points - 0.5) * _STEP)))


@compiled
def _posterior(log_chances: Floats, rows: Ints, tilted: Tilted, measured: Gaussians) -> tuple[Floats, Floats]:
    """The means and variances `(2, areas)`, and the expected number of each row's areas at each point.

    The tilted total is taken to be binomial, Poisson or negative binomial, whichever has its mean and
    variance. Dividing that by the negative binomial prior leaves the likelihood.
    """
    seen, moments = np.zeros(log_chances.shape), np.empty((2, len(rows)))
    all_weights, points = np.empty(_NODES + 1), np.empty(_NODES + 1, np.int64)
    for i, row in enumerate(rows):
        mean, variance, chances = tilted.mean[i], tilted.variance[i], log_chances[row]
        linear, precision = measured.linear[i], measured.precision[i]
        spread = 1 / (1 / variance + precision)
        centre, reach = max((mean / variance + linear) * spread, 0.0), 4 * math.sqrt(spread) + 3
        first = max(math.floor(centre - reach), 0)
        stride = math.ceil((centre + reach - first) / _NODES)
        weights, likelihood = all_weights[: int((centre + reach - first) / stride) + 1], 0.0
        for k in range(len(weights)):
            total = first + k * stride
            place = min(math.log(1 + total) / _STEP, len(chances) - 1.001)
            low, points[k] = int(place), int(place + 0.5)
            weights[k] = likelihood + chances[low] + (place - low) * (chances[low + 1] - chances[low])
            middle = total + (stride - 1) / 2
            rise = max(middle + mean * (mean - middle) / variance, _LEAST_RISE * mean) / (
                middle + tilted.concentration[i]
            )
            likelihood += stride * (math.log(rise) - tilted.tilt[i] + linear - precision * (middle + 0.5))
        if first == 0:
            weights[0] -= math.log(stride)  # Each other node stands for `stride` totals.
        moments[0, i], moments[1, i] = _summarise(weights, first, stride)
        for k, weight in enumerate(weights):
            seen[row, points[k]] += weight
    return moments, seen


@compiled
def _summarise(weights: Floats, first: int, stride: int) -> tuple[float, float]:
    """Turn logarithms of weights on evenly spaced totals into chances. Gives their mean and variance."""
    top, mass = weights.max(), 0.0
    for k in range(len(weights)):
        weights[k] = math.exp(weights[k] - top)
        mass += weights[k]
    mean, square = 0.0, 0.0
    for k in range(len(weights)):
        weights[k] /= mass
        mean, square = mean + weights[k] * k, square + weights[k] * k * k
    return first + stride * mean, stride**2 * max(square - mean**2, 0.0)
