"""The prior on an area's mix of cells: Dirichlet-multinomial around its parent's mix.

That is the law of independent negative binomial counts, given their total. Count x has the weight
Γ(x + shape) / x! * exp(tilt * x), where an area's shapes add up to its concentration, and the tilt,
which is the same for all its cells, sets its size.
"""

import math
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Floats
from topdown.postprocess.compiled import compiled

_FAR = 4.0
"""A count this many standard deviations above zero has a Gaussian posterior."""
_NEGLIGIBLE = 2e-3
"""A falling series stops at a term that adds less than this share to the mean."""
_UNIT_STEPS = 32
"""Past this count the weights are smooth enough to be summed in steps of a sixteenth of it."""
_NEWTON_STEPS = 30
"""A step divides the count by at most 3, so these reach the mode from any count below 2⁴⁰."""
_LARGEST_EXPONENT, _LARGEST_MASS = 50.0, 1e200
"""Together they keep every weight, times its count squared, below the largest float."""


class Moments(NamedTuple):
    """Of each count's posterior: `(counts,)` each."""

    means: Floats
    variances: Floats
    clusters: Floats
    """The mean of `clusters`."""


def moments(shapes: Floats, linear: Floats, precision: Floats, most: Floats) -> Moments:
    """Of counts from 0 to `most`, weighted Γ(x + shape) / x! * exp(linear * x − precision * x² / 2)."""
    return Moments(*_moments(shapes, linear, precision, most))


def clusters(shape: Floats, mean: Floats, variance: Floats) -> Floats:
    """The mean of shape * (ψ(x + shape) − ψ(shape)), which is the derivative of log weight by log shape.

    It is also the number of clusters that x records form in a Chinese restaurant process. A count has
    fewer of them than expected when its area is more uneven than the prior says.
    """
    low, high = shape + 0.5, mean + shape + 0.5
    difference = np.log(high / low) + (1 / high**2 - 1 / low**2) / 24 - 1 / (mean + shape) + 1 / shape
    return shape * (difference - variance / (2 * high**2))


_clusters = compiled(clusters)


@compiled
def _moments(shapes: Floats, linear: Floats, precision: Floats, most: Floats) -> Floats:
    found = np.empty((3, len(shapes)))
    for k, shape in enumerate(shapes):
        mean, variance = _near_mode(shape, linear[k], precision[k])
        if mean < 0.5 or mean**2 < _FAR**2 * variance:
            found[0, k], found[1, k], found[2, k] = _from_zero(shape, linear[k], precision[k], most[k])
        else:
            found[0, k], found[1, k] = min(mean, most[k]), variance
            found[2, k] = _clusters(shape, found[0, k], found[1, k])
    return found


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
def _from_zero(shape: float, linear: float, precision: float, most: float) -> tuple[float, float, float]:
    """Add up the weights: one by one at first, and then in steps that grow with the count."""
    x, weight, mass, first, second = 0.0, 1.0, 1.0, 0.0, 0.0
    factor, decay = math.exp(min(linear - precision / 2, _LARGEST_EXPONENT)), math.exp(-precision)
    width, formed, found = 1.0, 0.0, 0.0
    while x < most and mass < _LARGEST_MASS:
        if x < _UNIT_STEPS:
            ratio = factor * (x + shape) / (x + 1)
            factor, formed, x = factor * decay, formed + shape / (x + shape), x + 1
        else:
            step = x / 16
            middle, width = x + step / 2, step * 33 / 32
            slope = math.log((middle + shape - 0.5) / (middle + 0.5)) + linear - precision * middle
            formed += step * shape / (middle + shape - 0.5)
            ratio, x = math.exp(min(step * slope, _LARGEST_EXPONENT)), x + step
        weight *= ratio
        share = weight * width
        mass, first, second = mass + share, first + share * x, second + share * x * x
        found += share * formed
        if factor < 1 and ratio < 1 and share * x <= _NEGLIGIBLE * first:
            break
    mean = first / mass
    return mean, max(second / mass - mean**2, 0.0), found / mass
