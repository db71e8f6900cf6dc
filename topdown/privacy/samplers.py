"""Exact discrete Gaussian and two-sided geometric noise.

Both laws, and the rejection step, are from Canonne, Kamath and Steinke, "The Discrete Gaussian for
Differential Privacy" (2020).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from topdown.common.arrays import Ints
from topdown.privacy.enclosures import Interval, decay, product
from topdown.privacy.inversion import GUARD, Law, draw, narrowest
from topdown.privacy.randomness import Stream

MAX_STD = 10**9
"""The largest σ, or geometric scale, that can be drawn."""

_TABLE_SIGMA = 512  # Up to this σ, one table serves the whole law.
_TABLE_SCALE = 64  # And up to this geometric scale.
_BASE = 128  # Wider geometric draws are put together from digits in this base.
_BATCH = 1 << 16  # Wide draws made at once, which bounds the memory for their digits.


def gaussian(sigma2: Fraction, size: int, stream: Stream) -> Ints:
    """`size` independent draws with exactly P(k) ∝ exp(-k² / 2σ²).

    The type may be as narrow as int8 and depends on the draws: widen it before any arithmetic.
    """
    if not 0 < sigma2 <= MAX_STD**2:
        raise ValueError(f"σ must be above 0 and at most {MAX_STD:,}, but σ² is {sigma2}")
    if sigma2 <= _TABLE_SIGMA**2:
        return draw(_TwoSided(1 / (2 * sigma2), 1 / sigma2), size, stream)
    return _in_batches(_wide_gaussian, sigma2, size, stream)


def geometric(scale: Fraction, size: int, stream: Stream) -> Ints:
    """The same with P(k) ∝ exp(-|k| / scale)."""
    if not 0 < scale <= MAX_STD:
        raise ValueError(f"the scale must be above 0 and at most {MAX_STD:,}, not {scale}")
    if scale <= _TABLE_SCALE:
        return draw(_TwoSided(1 / scale), size, stream)
    return _in_batches(_wide_geometric, scale, size, stream)


def _in_batches(
    wide: Callable[[Fraction, int, Stream], Ints], parameter: Fraction, size: int, stream: Stream
) -> Ints:
    values, done = np.empty(size, np.int64), 0
    while done < size:
        batch = wide(parameter, min(size - done, _BATCH), stream)
        values[done : done + len(batch)] = batch
        done += len(batch)
    return values.astype(narrowest(values), copy=False)


@dataclass(frozen=True)
class _Falling(Law):
    """Weights w(0) = 1 and w(k + 1) = w(k) exp(-slope - k bend), for k below `stop` if there is one."""

    slope: Fraction
    bend: Fraction = Fraction(0)
    stop: int | None = None

    def weights(self, precision: int) -> tuple[list[Interval], int]:
        one = 1 << precision
        weight, ratio, bend = (one, one), decay(self.slope, precision), decay(self.bend, precision)
        weights = []
        while weight[0] >> GUARD // 2:
            weights.append(weight)
            if len(weights) == self.stop:
                return weights, 0
            weight, ratio = product(weight, ratio, precision), product(ratio, bend, precision)
        # The ratios only fall from here, so a geometric series bounds the rest.
        return weights, weight[1] * one // (one - ratio[1]) + 1


class _TwoSided(_Falling):
    """The same weights on both sides of zero, in the order 0, 1, -1, 2, -2, ..."""

    def weights(self, precision: int) -> tuple[list[Interval], int]:
        weights, rest = super().weights(precision)
        return [weight for weight in weights for _ in "+-"][1:], 2 * rest

    def values(self, outcomes: Ints) -> Ints:
        return np.where(outcomes & 1, (outcomes + 1) >> 1, -(outcomes >> 1))


def _one_sided(scale: Fraction, size: int, stream: Stream) -> Ints:
    """Draws with P(k) ∝ exp(-k / scale) for k ≥ 0, as Python integers if int64 might not hold them.

    The weight of k = base × high + low factorises, so `high` and `low` are independent.
    """
    if scale <= _TABLE_SCALE:
        return draw(_Falling(1 / scale), size, stream).astype(np.int64)
    high = _exact_below(2**63 // _BASE, _one_sided(scale / _BASE, size, stream))
    values: Ints = np.add(high * _BASE, draw(_Falling(1 / scale, stop=_BASE), size, stream))
    return values


def _wide_geometric(scale: Fraction, size: int, stream: Stream) -> Ints:
    """The difference of two one-sided geometric draws is two-sided geometric."""
    return _one_sided(scale, size, stream) - _one_sided(scale, size, stream)


def _wide_gaussian(sigma2: Fraction, size: int, stream: Stream) -> Ints:
    """Those accepted of `size` geometric proposals: about 76%.

    For any c > 0, exp(-k² / 2σ²) ∝ exp(-|k| c / σ²) exp(-(|k| - c)² / 2σ²). With a whole c, the
    last factor is the chance that a one-sided draw of scale 2σ² reaches (|k| - c)².
    """
    centre = math.isqrt(math.floor(sigma2))
    proposals = _wide_geometric(sigma2 / centre, size, stream)
    distances = _exact_below(2**31, np.abs(np.abs(proposals) - centre))
    return proposals[_one_sided(2 * sigma2, size, stream) >= distances * distances]


def _exact_below(limit: int, values: Ints) -> Ints:
    """The values, as Python integers if one reaches the limit past which the next step would overflow."""
    return values if values.max() < limit else values.astype(object)
