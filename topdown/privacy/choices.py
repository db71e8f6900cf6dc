"""Exact draws among a finite set of options, for mechanisms that do not add noise."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np

from topdown.common.arrays import Bools, Ints
from topdown.privacy.enclosures import Interval, decay, product
from topdown.privacy.inversion import GUARD, Law, draw, refine
from topdown.privacy.randomness import Stream

_PRECISION = 31  # Bits of a vectorised weight, so that the product of two fits in int64.
_NEGLIGIBLE = 22  # exp(-22) < 2^-31.
_DIGIT = 11  # Bits of a score looked up at once.
_BLOCK = 1 << 15  # Scores handled at once, so that their weights stay in the processor's cache.
_TRIAL_BITS = 10  # One draw settles up to 2^10 trials.


def uniform(n: int, size: int, stream: Stream) -> Ints:
    """`size` independent integers, each uniform on 0 to n - 1, for 1 ≤ n ≤ 2^63."""
    if not 1 <= n <= 2**63:
        raise ValueError(f"n must be from 1 to 2^63, not {n}")
    mask = (1 << (n - 1).bit_length()) - 1
    values, done = np.empty(size, np.int64), 0
    while done < size:
        words = stream.words(size - done, np.uint64) & mask
        kept = words[words < n]
        values[done : done + len(kept)] = kept
        done += len(kept)
    return values


def bernoulli(m: int, x: Fraction, size: int, stream: Stream) -> Bools:
    """`size` independent trials, each true with probability 1 / (1 + m exp(-x)), for m, x ≥ 0."""
    if m < 0 or x < 0:
        raise ValueError(f"m and x must not be negative, but are {m} and {x}")
    return np.equal(draw(_Odds(m, x), size, stream), 0)


def failures(trials: Ints, m: int, x: Fraction, stream: Stream) -> Ints:
    """For each of `trials` `(n,)`, how many of so many `bernoulli(m, x)` trials are false.

    A sum of binomials is binomial, so one draw serves for each binary digit of a number of trials.
    """
    failed, low = np.zeros(len(trials), np.int64), (trials & (1 << _TRIAL_BITS) - 1).astype(np.int16)
    for bit in range(int(low.max(initial=0)).bit_length()):
        some = np.flatnonzero(low & 1 << bit != 0)
        failed[some] += draw(_Binomial(1 << bit, m, x), len(some), stream)
    some = np.flatnonzero(trials >> _TRIAL_BITS)
    ends = (trials[some] >> _TRIAL_BITS).cumsum()
    for start in range(0, ends.max(initial=0), _BLOCK):
        owners = some[ends.searchsorted(np.arange(start, min(start + _BLOCK, ends[-1])), "right")]
        counts = draw(_Binomial(1 << _TRIAL_BITS, m, x), len(owners), stream)
        np.add.at(failed, owners, counts.astype(np.int64))
    return failed


def choose(scores: Ints, x: Fraction, stream: Stream) -> Ints:
    """For each row of `scores` `(areas, options)`, option j with probability ∝ exp(-x scores[j]).

    The scores and x must not be negative. Rows are independent.
    """
    areas, options = scores.shape
    if x < 0 or not 0 < options < 2**30 or scores.min(initial=0) < 0:
        raise ValueError("expected from 1 to 2^30 - 1 options, and neither x nor a score below 0")
    chosen, rows = np.empty(areas, np.int64), _BLOCK // options + 1
    for start in range(0, areas, rows):
        block = scores[start : start + rows].astype(np.int64, casting="safe")
        chosen[start : start + rows] = _choose(block - block.min(axis=1, keepdims=True), x, stream)
    return chosen


@dataclass(frozen=True)
class _Odds(Law):
    """The two weights 1 and m exp(-x)."""

    m: int
    x: Fraction

    def weights(self, precision: int) -> tuple[list[Interval], int]:
        one, finer = 1 << precision, precision + self.m.bit_length()
        return [(one, one), product((self.m * one, self.m * one), decay(self.x, finer), finer)], 0


@dataclass(frozen=True)
class _Binomial(Law):
    """The weights C(n, k) (m exp(-x))^k."""

    n: int
    m: int
    x: Fraction

    def weights(self, precision: int) -> tuple[list[Interval], int]:
        (one, odds), _ = _Odds(self.m, self.x).weights(precision)
        weights = [one]
        for k in range(self.n):
            low, high = product(weights[-1], odds, precision)
            weights.append((low * (self.n - k) // (k + 1), -(-high * (self.n - k) // (k + 1))))
        return weights, 0


@dataclass(frozen=True)
class _Scored(Law):
    """The weights exp(-x score), where the least score is 0."""

    scores: tuple[int, ...]
    x: Fraction

    def weights(self, precision: int) -> tuple[list[Interval], int]:
        return [decay(self.x * score, precision) for score in self.scores], 0


def _choose(scores: Ints, x: Fraction, stream: Stream) -> Ints:
    """Lazy inversion of each row's own law, for all rows at once with the first 64 bits of U."""
    prefixes = stream.words(len(scores), np.uint64).astype(object)  # Their products pass 64 bits.
    lows, highs = (side.cumsum(axis=1) for side in _weights(scores, x))
    # U times the total weight lies between these two.
    least = (prefixes * lows[:, -1] >> 64).astype(np.int64)
    most = ((prefixes + 1) * highs[:, -1] >> 64).astype(np.int64) + 1
    chosen: Ints = (highs > least[:, None]).argmax(axis=1)
    for row in np.flatnonzero(lows[np.arange(len(scores)), chosen] < most):
        chosen[row] = refine(_Scored(tuple(scores[row].tolist()), x), prefixes[row], stream)
    return chosen


def _weights(scores: Ints, x: Fraction) -> tuple[Ints, Ints]:
    """Lower and upper bounds on 2^31 exp(-x scores), as a product over the scores' digits."""
    largest = int(scores.max())
    if x * largest > _NEGLIGIBLE:  # From here on, every score has the lower bound 0.
        largest = math.ceil(_NEGLIGIBLE / x)
        scores = np.minimum(scores, largest)
    mask = (1 << _DIGIT) - 1
    lows, highs = _powers(x).take(scores & mask, axis=1)
    for shift in range(_DIGIT, largest.bit_length(), _DIGIT):
        low, high = _powers(x * 2**shift).take(scores >> shift & mask, axis=1)
        lows, highs = lows * low >> _PRECISION, (highs * high >> _PRECISION) + 1
    return lows, highs


@lru_cache(maxsize=64)
def _powers(x: Fraction) -> Ints:
    """Bounds `(2, digits)` on 2^31 exp(-x digit)."""
    precision = _PRECISION + GUARD
    powers, ratio = [(1 << precision, 1 << precision)], decay(x, precision)
    while len(powers) < 1 << _DIGIT:
        powers.append(product(powers[-1], ratio, precision))
    return np.array([[low >> GUARD for low, _ in powers], [-(-high >> GUARD) for _, high in powers]])
