"""Empirical Bayes for noisy counts that have expected values.

A count with expected value m is negative binomial, with variance m (1 + excess). The excess is one of a
few *components*, from all but Poisson to so wide that the count is either zero or anything at all. Their
weights are fitted to the noisy counts by maximum evidence, apart for each *band* of expected values. So a
table that follows its expectation is drawn towards it, and one that does not is left nearly as measured.
"""

import math
from itertools import chain
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Floats, Ints
from topdown.postprocess.compiled import compiled

LEAST_NOISE = 0.25
"""Whole-number noise of less variance is mostly zero, and nothing like a Gaussian."""
_COMPONENTS = 6
"""With four, totals that have no hint of size are fitted badly."""
_LEAST_EXCESS = 0.1
_BAND = 4.0
"""The expected values of one band lie within this ratio."""
_EM_STEPS = 16
"""From equal weights. The evidence is flat near its maximum, so it need not be reached."""
_AT_ONCE = 2**15
"""So many counts are enough to fit the weights, and their components take little memory."""
_FAR = 4.0
"""A count this many standard deviations above zero has a Gaussian posterior."""
_NEGLIGIBLE = 5e-3
"""A falling series stops at a term that adds less than this share to the mean."""
_UNIT_STEPS = 32
"""Past this count the weights are smooth enough to be summed in steps of a sixteenth of it."""
_NEWTON_STEPS = 30
"""A step divides the count by at most 3, so these reach the mode from any count below 2⁴⁰."""
_LARGEST_EXPONENT, _LARGEST_MASS = 50.0, 1e200
"""Together they keep every weight, times its count squared, below the largest float."""


class Noisy(NamedTuple):
    """Counts that were measured as `values`, with noise of these `variances`: `(counts,)` each."""

    values: Floats
    variances: Floats
    expected: Floats
    kinds: Bools | bool = False
    """Counts of different kinds share no band."""


class Posterior(NamedTuple):
    """Of each count: `(counts,)` each."""

    means: Floats
    variances: Floats
    empty: Floats
    """The chance that it is zero."""


def posterior(noisy: Noisy) -> Posterior:
    """The noise is taken to be Gaussian. The wider components absorb the tails of any other."""
    values, variances, expected = noisy.values, np.maximum(noisy.variances, LEAST_NOISE), noisy.expected
    bands = np.floor(np.log(expected) / math.log(_BAND)).astype(np.int64)
    bands = 2 * (bands - bands.min()) + noisy.kinds
    widest = _BAND * (expected + np.sqrt(variances) + 1)
    ratios = (widest / _LEAST_EXCESS) ** (1 / (_COMPONENTS - 2))
    last = max(values.max(), widest.max())

    def components(some: Ints) -> Floats:
        found = np.empty((4, len(some), _COMPONENTS))
        _components(values[some], variances[some], expected[some], ratios[some], last, found)
        return found

    # The first part is a fair sample, and the same one whenever the counts are.
    parts = np.array_split(np.random.default_rng(0).permutation(len(values)), 1 + len(values) // _AT_ONCE)
    found, weights = components(parts[0]), np.ones((bands.max() + 1, _COMPONENTS))
    for _ in range(_EM_STEPS):
        seen = np.full(weights.shape, 1 / _COMPONENTS)  # One imagined count keeps a small band vague.
        _add_chances(found[0], bands[parts[0]], weights, seen)
        weights = seen
    moments = np.empty((3, len(values)))
    for some, own in zip(parts, chain([found], map(components, parts[1:])), strict=True):
        _mix(own, bands[some], weights, some, moments)
    return Posterior(*moments)


@compiled
def _components(
    values: Floats, variances: Floats, expected: Floats, ratios: Floats, last: float, found: Floats
) -> None:
    """Fill in `negative_binomial` for each count and component, with each count's best evidence as 1.

    Excesses rise by the count's ratio. The `last` lets any count be the largest, however little is expected.
    """
    for c in range(len(values)):
        excess, best = _LEAST_EXCESS, -np.inf
        for k in range(_COMPONENTS):
            own = negative_binomial(values[c], variances[c], expected[c], excess)
            found[0, c, k], found[1, c, k], found[2, c, k], found[3, c, k] = own
            excess = excess * ratios[c] if k < _COMPONENTS - 2 else last
            best = max(best, own[0])
        for k in range(_COMPONENTS):
            found[0, c, k] = math.exp(found[0, c, k] - best)


@compiled
def _add_chances(evidence: Floats, bands: Ints, weights: Floats, seen: Floats) -> None:
    """Add up, by band, the chance that each count is of each component."""
    for c, band in enumerate(bands):
        total = 0.0
        for k in range(_COMPONENTS):
            total += weights[band, k] * evidence[c, k]
        scale = 1 / total
        for k in range(_COMPONENTS):
            seen[band, k] += weights[band, k] * evidence[c, k] * scale


@compiled
def _mix(found: Floats, bands: Ints, weights: Floats, places: Ints, moments: Floats) -> None:
    """Fill in these places of the fields of the `Posterior`."""
    for c, band in enumerate(bands):
        total, mean, variance, empty = 0.0, 0.0, 0.0, 0.0
        for k in range(_COMPONENTS):
            weight = weights[band, k] * found[0, c, k]
            total += weight
            mean += weight * found[1, c, k]
            empty += weight * found[3, c, k]
        for k in range(_COMPONENTS):
            spread = found[2, c, k] + (found[1, c, k] - mean / total) ** 2
            variance += weights[band, k] * found[0, c, k] * spread
        at = places[c]
        moments[0, at], moments[1, at], moments[2, at] = mean / total, variance / total, empty / total


@compiled
def negative_binomial(
    value: float, variance: float, expected: float, excess: float
) -> tuple[float, float, float, float]:
    """Under one component: the log evidence, and the posterior's mean, variance and chance of zero.

    Count x has the weight Γ(x + shape) / (Γ(shape) x!) * exp(linear * x − precision * x² / 2).
    """
    shape, precision = expected / excess, 1 / variance
    widening, tilt = math.log1p(excess), -math.log1p(1 / excess)
    linear = value * precision + tilt
    at_zero = -shape * widening - value**2 * precision / 2
    mode, spread = _near_mode(shape, linear, precision)
    if mode < 0.5 or mode**2 < _FAR**2 * spread:
        mass, mean, spread = _from_zero(shape, linear, precision)
        return at_zero + math.log(mass), mean, spread, 1 / mass
    evidence = math.lgamma(mode + shape) - math.lgamma(shape) - math.lgamma(mode + 1) + tilt * mode
    evidence += math.log(2 * math.pi * spread) / 2 - shape * widening - (value - mode) ** 2 * precision / 2
    return evidence, mode, spread, 0.0


@compiled
def _near_mode(shape: float, linear: float, precision: float) -> tuple[float, float]:
    """Laplace's approximation, by Newton's method on log x. Zero where the mode is plainly small."""
    if linear < 0.5 * _FAR * math.sqrt(precision) and shape < _FAR**2:
        return 0.0, 0.0
    x, curvature = max(linear / precision, shape, 1.0), precision
    for _ in range(_NEWTON_STEPS):
        curvature = max(precision + (shape - 1) / ((x + 0.5) * (x + shape - 0.5)), precision / 2)
        step = (math.log((x + shape - 0.5) / (x + 0.5)) + linear - precision * x) / curvature
        x = max(x + step, x / 3)
        if x < 0.5 or step**2 * curvature < 0.1**2:  # Within a tenth of a standard deviation.
            break
    return x, 1 / curvature


@compiled
def _from_zero(shape: float, linear: float, precision: float) -> tuple[float, float, float]:
    """The sum of the weights, their mean and their variance: count by count, and then in growing steps."""
    x, weight, width, mass, first, second = 0.0, 1.0, 1.0, 1.0, 0.0, 0.0
    factor, decay = math.exp(min(linear - precision / 2, _LARGEST_EXPONENT)), math.exp(-precision)
    while mass < _LARGEST_MASS:
        if x < _UNIT_STEPS:
            ratio = factor * (x + shape) / (x + 1)
            factor, x = factor * decay, x + 1
        else:
            step = x / 16
            middle, width = x + step / 2, step * 33 / 32
            slope = math.log((middle + shape - 0.5) / (middle + 0.5)) + linear - precision * middle
            ratio, x = math.exp(min(step * slope, _LARGEST_EXPONENT)), x + step
        weight *= ratio
        share = weight * width
        mass, first, second = mass + share, first + share * x, second + share * x * x
        if linear < precision * x and ratio < 1 and share * x <= _NEGLIGIBLE * first:
            break
    mean = first / mass
    return mass, mean, max(second / mass - mean**2, 0.0)
