"""The `bayes` estimator: the smallest areas under a prior that is fitted to their measurements.

Least squares clips noise at zero, which moves records from large areas into small ones. Here an area's
total follows a `Mixture` around its expected size, and its records fall into cells much as its parent's do.
Expectation propagation joins that prior to the measurements and the parents' tables, and the prior's
parameters are refitted in each round. Only totals are passed on. Posterior cells would make areas look more
alike, and more mixed, than they are.

A *count* is a cell of one area that is not known to be zero. A *sum* is an answer or a parent's cell: some
counts added up, with a value and a variance.

The mix of cells is Dirichlet-multinomial, which is the law of independent negative binomial counts, given
their total. Count x has the weight Γ(x + shape) / x! * exp(tilt * x), where an area's shapes add up to its
concentration, and the tilt, which is the same for all its cells, sets its size.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from topdown.common.arrays import Bools, Counts, Floats, Ints, run_starts
from topdown.postprocess.compiled import compiled
from topdown.postprocess.deal.dealer import Dealing
from topdown.postprocess.downward import Fitting
from topdown.postprocess.estimate.observed import LEAST_VARIANCE, Observed
from topdown.postprocess.fit.evidence import Totals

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


@dataclass(frozen=True, eq=False)
class Siblings:
    """The areas of a batch whose totals are in doubt, and their counts: the cells that may be non-zero."""

    positions: Ints
    """`(areas,)`: where they stand in the batch."""
    families: Ints
    """`(areas,)`."""
    areas: Ints
    """`(counts,)`, in order."""
    sources: Ints
    """`(counts,)`: the entry of `parents` that the count is part of."""
    parents: Counts

    @staticmethod
    def of(families: Ints, parents: Counts, atoms: Ints, is_open: Bools) -> "Siblings":
        """Cell `c` may be non-zero in area `i` if it is in the parent and `is_open[i, atoms[c]]`."""
        edges = np.searchsorted(parents.areas, np.arange(families[-1] + 2))
        lengths = np.diff(edges)[families]
        areas = np.repeat(np.arange(len(families)), lengths)
        sources = np.arange(len(areas)) + (edges[families + 1] - np.cumsum(lengths))[areas]
        kept = is_open[areas, atoms[parents.cells[sources]]]
        doubtful = np.bincount(areas[kept], minlength=len(families)) > 0
        doubtful &= np.bincount(families, doubtful)[families] > 1
        kept &= doubtful[areas]
        numbers = np.cumsum(doubtful) - 1
        return Siblings(
            np.flatnonzero(doubtful), families[doubtful], numbers[areas[kept]], sources[kept], parents
        )

    def by_area(self, values: Floats) -> Floats:
        """From `(counts,)` to `(areas,)`."""
        return np.asarray(np.add.reduceat(values, self.starts), np.float64)

    def by_family(self, values: Floats) -> Floats:
        """Each area's family's sum: `(areas,)`."""
        return np.asarray(np.bincount(self.families, values)[self.families], np.float64)

    @cached_property
    def starts(self) -> Ints:
        return run_starts(self.areas)

    @cached_property
    def most(self) -> Floats:
        """`(counts,)`: the parent's count."""
        return self.parents.counts[self.sources].astype(np.float64)

    @cached_property
    def whole(self) -> Floats:
        """`(areas,)`: the parent's total."""
        return np.asarray(np.bincount(self.parents.areas, self.parents.counts)[self.families], np.float64)

    def shares(self, sizes: Floats) -> Floats:
        """`(counts,)`: the parent's mix, among the areas of these sizes that may hold each cell."""
        rates = self.most / np.bincount(self.sources, sizes[self.areas] + 1)[self.sources]
        return rates / self.by_area(rates)[self.areas]


_SWEEPS = 8
"""Each round of propagation starts from the last one's prices, so a round need not converge alone."""
_SETTLED = 0.01
"""Raking stops when the mean squared step is below this, in units of the answers' variances."""


class Gaussians(NamedTuple):
    """Factors exp(linear * x − precision * x² / 2)."""

    linear: Floats
    precision: Floats

    def times(self, other: "Gaussians") -> tuple[Floats, Floats]:
        """The means and variances of the products."""
        variances = 1 / (self.precision + other.precision)
        return (self.linear + other.linear) * variances, variances


class NoisySums(NamedTuple):
    """Count `k` adds to the sums `members[:, k]`, one of each query and last its parent's cell.

    Query `q` has the sums `edges[q]` to `edges[q + 1]`. The detailed query needs none: it is `direct`.
    """

    direct: Gaussians
    members: NDArray[np.uint32]
    edges: Ints
    values: Floats
    variances: Floats
    prices: Floats
    """The sums' Lagrange multipliers, kept so that each fit starts from the last."""

    @staticmethod
    def of(own: Observed, parents: Counts, areas: Ints, sources: Ints) -> "NoisySums":
        """Count `k` is the part of entry `sources[k]` of `parents` that lies in area `areas[k]`.

        Queries of the total are left out, because the prior on totals takes them exactly.
        """
        size, cells = len(own.margins[0].index), parents.cells[sources]
        direct, columns = Gaussians(np.zeros(len(areas)), np.zeros(len(areas))), own.columns(size)
        members, values, variances = [], [], []
        for q in sorted(range(len(own.margins)), key=lambda q: -own.margins[q].size):
            if own.margins[q].size == size > 1:
                direct.linear[:] += own.weights[areas, q] * own.values[areas, columns[q, cells]]
                direct.precision[:] += own.weights[areas, q]
            elif own.margins[q].size > 1:
                numbers, firsts = _number(areas, columns[q, cells])
                members.append(numbers)
                values.append(own.values[areas[firsts], columns[q, cells[firsts]]])
                variances.append(1 / own.weights[areas[firsts], q])
        edges = np.cumsum([0, *map(len, values), len(parents.counts)])
        return NoisySums(
            direct,
            (np.array([*members, sources]) + edges[:-1, None]).astype(np.uint32),
            edges,
            np.concatenate([*values, parents.counts], dtype=np.float64),
            np.concatenate([*variances, np.full(len(parents.counts), LEAST_VARIANCE)]),
            np.zeros(edges[-1]),
        )

    def messages(self, prior: Gaussians) -> Gaussians:
        """What the sums say of each count, given a Gaussian prior on all the other counts."""
        variances = 1 / (prior.precision + self.direct.precision)
        means = (prior.linear + self.direct.linear) * variances
        spreads, precision = self.variances.copy(), self.direct.precision.copy()
        _rake(self, means, variances, spreads, np.empty(len(spreads)), precision)
        return Gaussians(means * (precision + prior.precision) - prior.linear, precision)


@compiled
def _number(areas: Ints, columns: Ints) -> tuple[Ints, Ints]:
    """Number the distinct pairs of area and column, and give the first count of each."""
    numbers, firsts = np.empty(len(areas), np.int64), np.empty(len(areas), np.int64)
    latest, found = np.full(columns.max() + 1, -1), 0
    for k, column in enumerate(columns):
        if latest[column] < 0 or areas[firsts[latest[column]]] != areas[k]:
            latest[column], firsts[found] = found, k
            found += 1
        numbers[k] = latest[column]
    return numbers, firsts[:found]


@compiled
def _rake(
    sums: NoisySums, means: Floats, variances: Floats, spreads: Floats, steps: Floats, precision: Floats
) -> None:
    """Move the counts' `means` towards the sums, a query at a time, and add the sums' `precision`.

    `spreads` come as the sums' own variances, and gain those of their counts. `steps` is scratch space.
    """
    members, edges, prices = sums.members, sums.edges, sums.prices
    for q in range(len(members)):
        for k in range(len(means)):
            spreads[members[q, k]] += variances[k]
            means[k] += variances[k] * prices[members[q, k]]
    for _ in range(_SWEEPS):
        misfit = 0.0
        for q in range(len(members)):
            for s in range(edges[q], edges[q + 1]):
                steps[s] = sums.values[s] - sums.variances[s] * prices[s]
            for k in range(len(means)):
                steps[members[q, k]] -= means[k]
            for s in range(edges[q], edges[q + 1]):
                if q < len(members) - 1:  # The parents' cells have no noise to measure a misfit by.
                    misfit += steps[s] ** 2 / sums.variances[s]
                steps[s] /= spreads[s]
                prices[s] += steps[s]
            for k in range(len(means)):
                means[k] += variances[k] * steps[members[q, k]]
        if misfit <= _SETTLED * edges[-2]:
            break
    for q in range(len(members)):
        for k in range(len(means)):
            # The sum's other counts are noise. A Gaussian cannot stand for less than a record of it.
            others = spreads[members[q, k]] - variances[k]
            precision[k] += 1 / others if others > 1 else 1.0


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


_LOWEST, _FIRST, _HIGHEST = np.array([[np.log(2), 0], [np.log(16), 0.25], [np.log(32), 0.5]])
"""A typical record's log concentration, and its slope in log size. The parent's mix is made from these
very areas, so the likelihood overstates the concentration, and too little of it does little harm."""
_RIDGE, _LONGEST_STEP = np.diag([1, 10]), np.array([1, 0.2])
"""Both keep a step of the line within about a third of its range, when a batch says little about it."""
_OFFSET_PRECISION = 2
"""A priori, two areas in three are within a factor of 2 of the line."""


@dataclass(frozen=True, eq=False)
class Evenness:
    """Log concentration is a `line` in log size, plus each area's own offset: `(areas,)`."""

    line: Floats
    offsets: Floats
    sizes: Floats

    @staticmethod
    def first(sizes: Floats) -> "Evenness":
        return Evenness(_FIRST, np.zeros(len(sizes)), sizes)

    @cached_property
    def concentrations(self) -> Floats:
        return np.asarray(np.exp(self._regressors @ self.line + self.offsets))

    def refitted(self, siblings: Siblings, shares: Floats, cells: Moments, tilted: Tilted) -> "Evenness":
        """One step of Fisher scoring on the likelihood of the measurements."""
        areas, regressors = siblings.areas, self._regressors
        expected = clusters(tilted.concentration, tilted.mean, tilted.variance)
        marginal = tilted.concentration / (tilted.concentration + tilted.mean)
        usual = shares * (expected - marginal * tilted.mean)[areas]
        surprises = cells.clusters - usual - marginal[areas] * cells.means
        scores, information = siblings.by_area(surprises), siblings.by_area(surprises**2)
        step = np.linalg.solve(regressors.T * information @ regressors + _RIDGE, scores @ regressors)
        line = np.clip(self.line + np.clip(step, -_LONGEST_STEP, _LONGEST_STEP), _LOWEST, _HIGHEST)
        own_steps = (scores - _OFFSET_PRECISION * self.offsets) / (information + _OFFSET_PRECISION)
        return replace(
            self, line=line, offsets=self.offsets + np.clip(own_steps, -1, 1), sizes=tilted.mean + 1
        )

    @cached_property
    def _regressors(self) -> Floats:
        typical = self.sizes @ self.sizes / self.sizes.sum()
        return np.column_stack([np.ones(len(self.sizes)), np.log(self.sizes / typical)])


_ROUNDS = 6
"""Expectation propagation need not converge, so it stops after so many rounds. Trials on six data sets chose
the number."""
_DAMPING = 0.7
"""The share of each round's change that is taken. All counts move at once, so whole steps overshoot."""
_LEAST_PRIOR_SHARE = 0.05
"""Of a count's posterior precision. A posterior wider than the measurements allow would otherwise give the
count a Gaussian prior of no or negative precision, which raking cannot use."""
_LEAST_COUNT_VARIANCE = 1e-3
"""A count that is surely zero keeps this much, so that its precision is finite and a later round can move
it."""
_ROUNDING_VARIANCE = 1 / 12
"""Of a uniform error within half a record: no total is known better than rounding will leave it."""
_MOST_GAP = 3.0
"""A family's totals may miss their parent's by this many standard deviations, as all but 1 in 370 do by
chance."""
_MOST_MISFIT, _MOST_EXCESS = 2.0, 16.0
"""An area's misfit is 1 on average. A family may have twice that, plus one area four standard errors out."""
_ALL_BUT_EXACT = 0.05
"""Under noise of less variance, over 19 in 20 answers are exact, and a prior has nothing to add."""
_FIRMNESS = 10.0
"""A posterior total's weight in least squares, as a multiple of its precision. It holds the answers
already, so it must prevail over them; much more would only slow the solver."""


class Bayes:
    """Above the smallest areas, it is `full`."""

    pools_children = True
    relative_work = 1.0

    def fit(self, batch: Fitting) -> Counts:
        evidence, rows = batch.evidence(), batch.rows
        # Any invariant fixes the totals, which are all that the prior speaks of.
        if isinstance(batch.known, Observed) and batch.parents and not batch.has_invariants:
            is_open = rows.open_atoms(batch.bounds)
            siblings = Siblings.of(batch.areas.families, batch.parents, rows.atoms, is_open)
            evidence = replace(evidence, prior=posterior_totals(batch.known, siblings, batch.size_hints))
        return batch.fit(evidence)

    def deal(self, batch: Dealing) -> Counts:
        return batch.deal(batch.estimates, posterior=not batch.areas.batch.children)


def posterior_totals(own: Observed, siblings: Siblings, hints: Floats) -> Totals | None:
    """What least squares should be told of a batch's totals, if anything. A hint of 0 is no hint."""
    if not len(siblings.areas) or not own.margins or own.weights.max() > 1 / _ALL_BUT_EXACT:
        return None
    measured = _measured_totals(own, siblings.positions)
    means, variances = _propagate(own, measured, siblings, hints[siblings.positions])
    news = np.maximum(1 - variances * measured.precision, 0)  # The share that the total's own answer lacks.
    variances += _ROUNDING_VARIANCE
    gaps = siblings.whole - siblings.by_family(means)
    means += gaps * variances / siblings.by_family(variances)
    # Propagation need not converge. A family far from its parent or its answers keeps plain least squares.
    settled = gaps**2 < _MOST_GAP**2 * siblings.by_family(variances)
    settled &= siblings.by_family(_misfits(own, siblings.positions, means) - _MOST_MISFIT) < _MOST_EXCESS
    totals = Totals(np.zeros(len(hints)), np.zeros(len(hints)))
    chosen = siblings.positions[settled]
    totals.values[chosen] = means[settled]
    totals.weights[chosen] = _FIRMNESS * (news / variances)[settled]
    return totals


def _propagate(
    own: Observed, measured: Gaussians, siblings: Siblings, hints: Floats
) -> tuple[Floats, Floats]:
    """The posterior means and variances of the totals."""
    areas, most = siblings.areas, siblings.most
    sums = NoisySums.of(own, siblings.parents, siblings.positions[areas], siblings.sources)
    # At first a count is an even share of its parent's, give or take about as much as the parent has.
    even = most / np.bincount(siblings.sources)[siblings.sources]
    prior = Gaussians(even / (most + most * even), 1 / (most + most * even))
    messages = sums.messages(prior)
    totals = _first_totals(siblings, *prior.times(messages), measured)
    evenness = Evenness.first(totals)
    tilts = np.log(totals / (totals + evenness.concentrations))
    for number in range(_ROUNDS):
        if number in (0, 2):  # Once more when the totals are about right; then the weights must settle.
            expected = np.minimum(expected_sizes(hints, totals, siblings.families), siblings.whole)
            mixture = Mixture.vague(expected, hints > 0, siblings.whole.max())
            shares = siblings.shares(totals)
        concentrations = evenness.concentrations
        cells = moments(
            concentrations[areas] * shares, messages.linear + tilts[areas], messages.precision, most
        )
        mean, variance = (siblings.by_area(each) + TINY for each in (cells.means, cells.variances))
        tilted = Tilted(mean, variance, concentrations, tilts)
        totals, variances = mixture.learn(tilted, measured)
        if number == _ROUNDS - 1:
            break
        prior = _refit(prior, messages, _following(cells, areas, tilted, totals, variances))
        messages = sums.messages(prior)
        if number:
            evenness = evenness.refitted(siblings, shares, cells, tilted)
        tilts = tilted.towards(totals, evenness.concentrations)
    return totals, variances


def _measured_totals(own: Observed, positions: Ints) -> Gaussians:
    queries = [q for q, margin in enumerate(own.margins) if margin.size == 1]
    columns = own.columns(len(own.margins[0].index))[queries, 0]
    weights, values = own.weights[:, queries][positions], own.values[:, columns][positions]
    return Gaussians((weights * values).sum(axis=1), weights.sum(axis=1))


def _misfits(own: Observed, positions: Ints, totals: Floats) -> Floats:
    """The squared distance of each total from the sums of its answers, in standard errors: 1 on average."""
    sizes = np.array([margin.size for margin in own.margins])
    sums = np.add.reduceat(own.values, np.cumsum(sizes) - sizes, axis=1, dtype=np.float64)[positions]
    weights = own.weights[positions] / sizes
    return np.asarray((weights * (sums - totals[:, None])).sum(axis=1) ** 2 / weights.sum(axis=1))


def _first_totals(siblings: Siblings, means: Floats, variances: Floats, measured: Gaussians) -> Floats:
    clipped, precision = siblings.by_area(np.maximum(means, 0)), 1 / siblings.by_area(variances)
    return np.maximum(Gaussians(clipped * precision, precision).times(measured)[0], 1)


def _following(
    cells: Moments, areas: Ints, tilted: Tilted, totals: Floats, variances: Floats
) -> tuple[Floats, Floats]:
    """The counts' means and variances once their areas' totals have these. Each follows by regression."""
    slopes = np.clip((totals - tilted.mean) / tilted.variance, -1, 1)
    widening = (variances - tilted.variance) / tilted.variance**2
    shifts = cells.variances * slopes[areas]
    means = cells.means + shifts
    np.divide(
        cells.means**2, cells.means - shifts, out=means, where=shifts < 0
    )  # A fall stops short of zero.
    return means, cells.variances + cells.variances**2 * widening[areas]


def _refit(prior: Gaussians, messages: Gaussians, posterior: tuple[Floats, Floats]) -> Gaussians:
    """The Gaussian prior that, with the sums' messages, gives each count nearly its posterior moments."""
    (means, variances), (old_means, old_variances) = posterior, prior.times(messages)
    changes = means - old_means
    # A count that is still moving must not look certain.
    variances = np.maximum(np.maximum(variances, np.abs(changes)), _LEAST_COUNT_VARIANCE)
    variances = np.minimum(variances, (1 - _LEAST_PRIOR_SHARE) / messages.precision)
    precision = 1 / (_DAMPING * variances + (1 - _DAMPING) * old_variances)
    return Gaussians(
        (means - (1 - _DAMPING) * changes) * precision - messages.linear,
        np.maximum(precision - messages.precision, _LEAST_PRIOR_SHARE * precision),
    )
