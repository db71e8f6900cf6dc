"""The prior of `bayes`: what it expects of each entry of each measured table, and the posterior around that.

An area is expected to have its parent's table, scaled to its own total and one-way margins. Those margins
are noisy too. So each is pooled from all the tables that hold it, and shrunk as any count is: a total
towards the area's public size, and a one-way margin towards the parent's mix. An area of the top level
starts from an even table, and so is expected to have independent attributes.

A count with expected value m is negative binomial, with variance m (1 + excess). The excess is one of a
few *components*, from all but Poisson to so wide that the count is either zero or anything at all. Their
weights are fitted to the noisy counts by maximum evidence, apart for each *band* of expected values. So a
table that follows its expectation is drawn towards it, and one that does not is left nearly as measured.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.margins import Axis, Margin
from topdown.postprocess.compiled import compiled
from topdown.postprocess.estimate.observed import LEAST_VARIANCE
from topdown.postprocess.pooling import Pooled

LEAST_NOISE = 0.25
"""Whole-number noise of less variance is mostly zero, and nothing like a Gaussian."""
_TINY = 1e-4
"""Nothing is expected to be smaller, because scaling cannot bring back a zero."""
_REWEIGHTINGS = 4
"""Of the rate per unit of hint. An outlier has lost nearly all of its weight by the second."""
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


@dataclass(frozen=True, eq=False)
class DoubtfulEntries:
    """The entries of one margin that are in doubt in a batch's areas: `(counts,)` each."""

    margin: Margin
    areas: Ints
    entries: Ints
    values: Floats
    variances: Floats
    expected: Floats
    """At first an even share of the parent's entry. `rake` changes it."""

    @staticmethod
    def of(
        margin: Margin,
        estimates: Pooled,
        families: Ints,
        parents: Counts | None,
        is_open: Bools | bool = True,
    ) -> "DoubtfulEntries":
        """It leaves out an only child, what a parent lacks, and what is not open, `(areas, entries)`."""
        if parents:
            above = parents._replace(cells=margin.entries(parents.cells)).dense(families[-1] + 1, margin.size)
            above[np.bincount(families) < 2] = 0
        else:
            above = np.ones((len(families), margin.size), np.int64)
        areas, entries = np.nonzero((above > 0)[families] & is_open)
        values = estimates.means[areas, entries].astype(np.float64)
        variances = np.broadcast_to(estimates.variances, estimates.means.shape)[areas, entries]
        sources = families[areas] * margin.size + entries
        if parents:
            expected = above.ravel()[sources] / np.bincount(sources)[sources]
        else:
            expected = np.maximum(np.bincount(areas, values)[areas] / np.bincount(areas)[areas], _TINY)
        return DoubtfulEntries(margin, areas, entries, values, variances.clip(LEAST_VARIANCE), expected)

    def slots(self, axis: Axis | None) -> Ints:
        """Each count's place in the flat table `(areas, values of the axis)`. No axis gives the totals."""
        if axis is None:
            return self.areas
        stride = math.prod(self.margin.shape[self.margin.axes.index(axis) + 1 :])
        positions = np.arange(self.margin.size) // stride % len(axis.values)
        return self.areas * len(axis.values) + positions[self.entries]


def rake(
    tables: Sequence[DoubtfulEntries], families: Ints, hints: Floats, independent: bool
) -> tuple[Ints, Noisy]:
    """Scale what the tables expect to their totals, and then to each one-way margin.

    A rough pass finds where each area's records lie, so that the second can pass over the noise of the
    other entries. The tables' noise is `independent` unless they are margins of one estimate.
    Returns the areas whose totals are in doubt, and those totals.
    """
    axes = list(dict.fromkeys(axis for table in tables for axis in table.margin.axes))
    totals, *one_ways = (_Margin.of(tables, axis, len(families), independent) for axis in (None, *axes))
    areas, has_hint = totals.kept, hints[totals.kept] > 0
    factors = [np.ones(len(margin.kept)) for margin in one_ways]
    sizes = np.zeros(len(families))
    for shrunk in (_roughly_shrunk, _shrunk):
        noisy = totals.pooled()
        expected = expected_sizes(hints[areas], np.maximum(noisy.values, 0), families[areas])
        noisy_totals = noisy._replace(expected=np.maximum(expected, _TINY), kinds=has_hint)
        sizes[areas] = shrunk(noisy_totals)
        totals.scale_to(sizes[areas])
        for margin, factor in zip(one_ways, factors, strict=True):
            noisy = margin.pooled()
            # The margin's own answers must not come back as its expectation, so its last scaling is undone.
            expected = np.maximum(margin.with_totals(noisy.expected / factor, sizes), _TINY)
            means = shrunk(noisy._replace(expected=expected))
            factor[:] = means / expected
            margin.scale_to(margin.with_totals(means, sizes))
    return areas, noisy_totals


def _shrunk(noisy: Noisy) -> Floats:
    return np.maximum(posterior(noisy).means, _TINY)


def _roughly_shrunk(noisy: Noisy) -> Floats:
    """By linear regression, for counts that may be off their expected values by as much again."""
    spread = noisy.expected + noisy.expected**2
    means = noisy.expected + (noisy.values - noisy.expected) * spread / (spread + noisy.variances)
    return np.maximum(means, noisy.expected * noisy.variances / (spread + noisy.variances))


@dataclass(frozen=True, eq=False)
class _Margin:
    """The totals or a one-way margin, in the tables that hold it. Only the slots `kept` have any count."""

    tables: list[DoubtfulEntries]
    slots: list[Ints]
    """For each table, the number among `kept` of each count's slot."""
    kept: Ints
    areas: Ints
    """Of the slots kept."""
    independent: bool

    @staticmethod
    def of(tables: Sequence[DoubtfulEntries], axis: Axis | None, areas: int, independent: bool) -> "_Margin":
        holding = [table for table in tables if axis is None or axis in table.margin.axes]
        slots, width = [table.slots(axis) for table in holding], len(axis.values) if axis else 1
        used = np.zeros(areas * width, bool)
        for own in slots:
            used[own] = True
        kept, numbers = np.flatnonzero(used), used.cumsum() - 1
        return _Margin(holding, [numbers[own] for own in slots], kept, kept // width, independent)

    def pooled(self) -> Noisy:
        """Each table gives a ratio estimate, in which an entry has little say if it is expected to be far
        below its noise. It is the best linear one if the slot's records fall as expected, but for chance."""
        sums = np.zeros((len(self.tables), len(self.kept), 4))
        for table, slots, own in zip(self.tables, self.slots, sums, strict=True):
            _weigh(slots, table.values, table.variances, table.expected, own)
        expected, weighted, seen, noise = np.moveaxis(np.where(sums[..., :1] > 0, sums, 1), -1, 0)
        precisions = np.where(sums[..., 0] > 0, weighted / (expected * noise), 0)
        values = np.average(expected * seen / weighted, axis=0, weights=precisions)
        precision = precisions.sum(axis=0) if self.independent else precisions.max(axis=0)
        return Noisy(values, 1 / precision, np.average(expected, axis=0, weights=precisions))

    def with_totals(self, counts: Floats, totals: Floats) -> Floats:
        return np.asarray(counts * totals[self.areas] / np.bincount(self.areas, counts)[self.areas])

    def scale_to(self, counts: Floats) -> None:
        for table, slots in zip(self.tables, self.slots, strict=True):
            ratios = counts / np.maximum(np.bincount(slots, table.expected, len(counts)), _TINY)
            np.maximum(table.expected * ratios[slots], _TINY, out=table.expected)


@compiled
def _weigh(slots: Ints, values: Floats, variances: Floats, expected: Floats, sums: Floats) -> None:
    """Add up by slot the expected values, and then, with weights, those, the values and their variances."""
    scatter, by_chance = 0.0, _TINY
    for c, mean in enumerate(expected):
        relevance = mean / (variances[c] + mean) ** 2
        scatter += relevance * ((values[c] - mean) ** 2 - variances[c])
        by_chance += relevance * mean
    dispersion = max(scatter / by_chance, 1.0)  # By the method of moments, against a Poisson count's.
    for c, slot in enumerate(slots):
        weight = expected[c] / (variances[c] + dispersion * expected[c])
        sums[slot, 0] += expected[c]
        sums[slot, 1] += weight * expected[c]
        sums[slot, 2] += weight * values[c]
        sums[slot, 3] += weight * variances[c]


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
        evidence, means, spreads, empty = own
        chances = weights[bands[some]] * evidence
        chances /= chances.sum(axis=1, keepdims=True)
        spreads += (means - np.vecdot(chances, means)[:, None]) ** 2
        moments[:, some] = [np.vecdot(chances, each) for each in (means, spreads, empty)]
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
