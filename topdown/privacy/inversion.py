"""Exact sampling by lazy inversion of a distribution function F.

A draw is the number of outcomes k with F(k) ≤ U, for a uniform real U in [0, 1). Only as many bits
of U are read as it takes to settle that number against rigorous integer bounds on F: 16, then 64,
then twice as many each time. So no float decides an outcome, and no tail is cut.

The bounds are the same on every platform: `decimal` rounds `exp` and `ln` correctly, so the true value lies
between the result's two neighbours.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from decimal import MAX_EMAX, MIN_EMIN, ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from topdown.common.arrays import Ints
from topdown.privacy.randomness import Stream

Interval = tuple[int, int]
"""Integers at or below, and at or above, a non-negative real times 2^precision."""
GUARD = 48
"""Bits of working precision beyond those of U. Too few would cost time, never exactness."""

_BLOCK = 1 << 15  # Draws looked up at once, so that their words stay in the processor's cache.
_REST = 48  # Bits of the 64-bit stage that follow the table's 16.


def decay(x: Fraction, precision: int) -> Interval:
    """Bounds on exp(-x), for x ≥ 0."""
    if x >= precision:
        return 0, 1
    low, high = _enclose(Context.exp, -x, digits=precision // 3 + 5)
    one = 1 << precision
    return math.floor(low * one), min(math.ceil(high * one), one)


def product(a: Interval, b: Interval, precision: int) -> Interval:
    """Bounds on a product, rounded outwards."""
    return a[0] * b[0] >> precision, -(-a[1] * b[1] >> precision)


def log(x: Fraction, digits: int) -> tuple[Fraction, Fraction]:
    """Bounds on the natural logarithm of x > 0."""
    return _enclose(Context.ln, x, digits)


def _enclose(
    increasing: Callable[[Context, Decimal], Decimal], x: Fraction, digits: int
) -> tuple[Fraction, Fraction]:
    down, up = (Context(digits, way, MIN_EMIN, MAX_EMAX, traps=[]) for way in (ROUND_FLOOR, ROUND_CEILING))
    low, high = (increasing(way, way.divide(x.numerator, x.denominator)) for way in (down, up))
    # Only ln 1 is zero, and that is exact. Zero's neighbours are too small to hold in a fraction.
    return Fraction(low and down.next_minus(low)), Fraction(high and up.next_plus(high))


class Law(ABC):
    """A law on the outcomes 0, 1, 2, ..., given by weights of which the largest is at least 1.

    Tables are cached by the law, so it must be immutable and compare by its parameters.
    """

    @abstractmethod
    def weights(self, precision: int) -> tuple[list[Interval], int]:
        """Bounds on the first weights, and an upper bound on the sum of the rest, times 2^precision."""

    def values(self, outcomes: Ints) -> Ints:
        """What the outcomes stand for."""
        return outcomes


def draw(law: Law, size: int, stream: Stream) -> Ints:
    """`size` independent values of the law, in a narrow signed type."""
    table = _table(law)
    values = np.empty(size, table.values.dtype)
    positions, prefixes = [np.zeros(0, np.intp)], [np.zeros(0, np.uint16)]
    for start in range(0, size, _BLOCK):
        block = values[start : start + _BLOCK]
        words = stream.words(len(block), np.uint16)
        table.values.take(words, out=block, mode="wrap")  # No word wraps; the default mode copies `out`.
        unsettled = np.flatnonzero(block == table.unsettled)
        positions.append(start + unsettled)
        prefixes.append(words[unsettled])
    late = law.values(_settle(law, table, np.concatenate(prefixes), stream))
    values = values.astype(np.promote_types(values.dtype, narrowest(late)), copy=False)
    values[np.concatenate(positions)] = late
    return values


def refine(law: Law, prefix: int, stream: Stream) -> int:
    """The outcome for a U whose first 64 bits are `prefix`. It ends with probability 1."""
    bits = 64
    while True:
        for word in stream.words(bits // 64, np.uint64).tolist():
            prefix, bits = prefix << 64 | word, bits + 64
        lows, highs = _cdf(law, bits)
        outcome = bisect_right(highs, prefix)
        if outcome == bisect_right(lows, prefix):
            return outcome


def _cdf(law: Law, bits: int) -> tuple[list[int], list[int]]:
    """Lower and upper bounds on 2^bits F(k), for the first outcomes.

    The last upper bound is 2^bits, so a U beyond the listed outcomes is never taken as settled.
    """
    weights, rest = law.weights(bits + GUARD)
    lows, highs = (list(accumulate(side)) for side in zip(*weights, strict=True))
    least, most, one = lows[-1], highs[-1] + rest, 1 << bits
    return (
        [min((low << bits) // most, one - 1) for low in lows],
        [min((high << bits) // least + 1, one) for high in highs],
    )


def narrowest(values: Ints) -> np.dtype[np.signedinteger[Any]]:
    """The smallest signed type that holds the values, with its own minimum to spare."""
    return np.min_scalar_type(-1 - int(np.abs(values).max(initial=0)))


@dataclass(frozen=True)
class _Table:
    lows: NDArray[np.uint64]
    highs: NDArray[np.uint64]  # Less one, so that 2^64 fits.
    values: Ints  # For each 16-bit prefix, its value or else `unsettled`.
    unsettled: int


@lru_cache(maxsize=1024)
def _table(law: Law) -> _Table:
    low_bounds, high_bounds = _cdf(law, 64)
    lows, highs = np.array(low_bounds, np.uint64), np.array([high - 1 for high in high_bounds], np.uint64)
    first = np.arange(1 << 16, dtype=np.uint64) << _REST
    outcomes = highs.searchsorted(first)
    settled = lows[outcomes] > first + ((1 << _REST) - 1)
    values = law.values(outcomes)
    dtype = narrowest(values[settled])
    unsettled = int(np.iinfo(dtype).min)
    return _Table(lows, highs, np.where(settled, values, unsettled).astype(dtype), unsettled)


def _settle(law: Law, table: _Table, prefixes: NDArray[np.uint16], stream: Stream) -> Ints:
    """The outcomes for the 16-bit prefixes that the table left open."""
    words = prefixes.astype(np.uint64) << _REST | stream.words(len(prefixes), np.uint64) >> 16
    outcomes = table.highs.searchsorted(words)
    for position in np.flatnonzero(table.lows[outcomes] <= words):
        outcomes[position] = refine(law, int(words[position]), stream)
    return outcomes
