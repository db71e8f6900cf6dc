"""The exact laws: of added noise, of choices among a finite set, and of the local model's reports.

The discrete Gaussian, the two-sided geometric and the rejection step are from Canonne, Kamath and Steinke,
"The Discrete Gaussian for Differential Privacy" (2020).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np

from topdown.common.arrays import Bools, Ints
from topdown.privacy.inversion import GUARD, Interval, Law, decay, draw, narrowest, product, refine
from topdown.privacy.randomness import Stream

MAX_STD = 10**9
"""The largest σ, or geometric scale, that can be drawn."""

_TABLE_SIGMA = 512  # Up to this σ, one table serves the whole law.
_TABLE_SCALE = 64  # And up to this geometric scale.
_BASE = 128  # Wider geometric draws are put together from digits in this base.
_BATCH = 1 << 16  # Wide draws made at once, which bounds the memory for their digits.
_PRECISION = 31  # Bits of a vectorised weight, so that the product of two fits in int64.
_NEGLIGIBLE = 22  # exp(-22) < 2^-31.
_DIGIT = 11  # Bits of a score looked up at once.
_BLOCK = 1 << 15  # Scores handled at once, so that their weights stay in the processor's cache.
_TRIAL_BITS = 10  # One draw settles up to 2^10 trials.
_RECORDS = 1 << 20  # Randomised at once, which bounds the memory however large a count is.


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
    failed = np.zeros(len(trials), np.int64)
    low = (trials & ((1 << _TRIAL_BITS) - 1)).astype(np.int16)
    for bit in range(int(low.max(initial=0)).bit_length()):
        some = np.flatnonzero((low & (1 << bit)) != 0)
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
    chosen = np.empty(areas, np.int64)
    rows = _BLOCK // options + 1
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
        low, high = _powers(x * 2**shift).take((scores >> shift) & mask, axis=1)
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


def rappor_report(cell: int, cells: int, epsilon: Fraction, stream: Stream) -> Ints:
    """The cells that the report of one record names, in order."""
    kept = bernoulli(1, epsilon / 2, cells, stream)
    return np.flatnonzero(kept == (np.arange(cells) == cell))


def randomised_response(cell: int, cells: int, epsilon: Fraction, stream: Stream) -> Ints:
    """The one cell that the report of one record names."""
    # The other cell is drawn even if it is not used, or a quick report would be known to be true.
    other = (cell + 1 + uniform(max(cells - 1, 1), 1, stream)) % cells
    return np.where(bernoulli(cells - 1, epsilon, 1, stream), cell, other)


def randomised_responses(table: Ints, epsilon: Fraction, stream: Stream) -> Ints:
    """How many reports name each cell, if every record of `table`, `(areas, cells)`, makes one."""
    cells = table.shape[1]
    reports = table.flatten()
    held = np.flatnonzero(reports)
    moved = failures(reports[held], cells - 1, epsilon, stream)
    reports[held] -= moved
    ends, total = moved.cumsum(), int(moved.sum())
    for start in range(0, total, _RECORDS):
        records = np.arange(start, min(start + _RECORDS, total))
        area, cell = np.divmod(held[ends.searchsorted(records, "right")], cells)
        np.add.at(reports, area * cells + (cell + 1 + uniform(cells - 1, len(cell), stream)) % cells, 1)
    return reports.reshape(table.shape)


def rappor_reports(table: Ints, epsilon: Fraction, stream: Stream) -> Ints:
    """The same for one-time RAPPOR: a cell keeps its own records' bits, and gains others' flipped ones."""
    own, others = table.ravel(), (table.sum(axis=1, keepdims=True) - table).ravel()
    lost, gained = (failures(bits, 1, epsilon / 2, stream) for bits in (own, others))
    return (own - lost + gained).reshape(table.shape)
