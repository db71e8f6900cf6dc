"""The `bayes` estimator: the smallest areas' totals under a prior that is fitted to their measurements.

Least squares clips noise at zero, which moves records from large areas into small ones. Here an area's
total follows a mixture around its expected size (`prior_totals`), and its records fall into cells much
as its parent's do (`prior_cells`). Expectation propagation joins that prior to the measurements and the
parents' tables (`prior_sums`), and the prior's parameters are refitted in each round.

Only totals are passed on. Posterior cells would make areas look more alike, and more mixed, than they are.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.compiled import compiled
from topdown.postprocess.estimate.observed import Observed
from topdown.postprocess.fit.evidence import Totals
from topdown.postprocess.prior.cells import Moments, clusters, moments
from topdown.postprocess.prior.siblings import Siblings
from topdown.postprocess.prior.sums import Gaussians, Sums
from topdown.postprocess.prior.totals import Mixture, Tilted, expected_sizes

_ROUNDS = 6
_DAMPING = 0.7
_ALL_BUT_EXACT = 0.05
"""Under noise of less variance, over 19 in 20 answers are exact, and a prior has nothing to add."""
_FIRMNESS = 10.0
"""A posterior total's weight in least squares, as a multiple of its precision. It holds the answers
already, so it must prevail over them; much more would only slow the solver."""
_LOWEST, _FIRST, _HIGHEST = np.array([[np.log(2), 0], [np.log(16), 0.25], [np.log(32), 0.5]])
"""A typical record's log concentration, and its slope in log size. The parent's mix is made from these
very areas, so the likelihood overstates the concentration, and too little of it does little harm."""


def posterior_totals(own: Observed, siblings: Siblings, hints: Floats) -> Totals | None:
    """What least squares should be told of a batch's totals, if anything. A hint of 0 is no hint."""
    if not len(siblings.areas) or not own.margins or own.weights.max() > 1 / _ALL_BUT_EXACT:
        return None
    measured = _measured_totals(own, siblings.positions)
    means, variances = _propagate(own, measured, siblings, hints[siblings.positions])
    news = np.maximum(1 - variances * measured.precision, 0)  # The share that the total's own answer lacks.
    variances += 1 / 12
    gaps = siblings.whole - siblings.by_family(means)
    means += gaps * variances / siblings.by_family(variances)
    # Propagation need not converge. A family far from its parent or its answers keeps plain least squares.
    settled = gaps**2 < 9 * siblings.by_family(variances)
    settled &= siblings.by_family(_misfits(own, siblings.positions, means) - 2) < 16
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
    sums = Sums.of(own, siblings.parents, siblings.positions[areas], siblings.sources)
    even = most / np.bincount(siblings.sources)[siblings.sources]
    prior = Gaussians(even / (most + most * even), 1 / (most + most * even))
    told = sums.tell(prior)
    totals = _first_totals(siblings, *prior.times(told), measured)
    evenness = _Evenness(_FIRST, np.zeros(len(totals)), totals)
    tilts = np.log(totals / (totals + evenness.concentrations))
    for number in range(_ROUNDS):
        if number in (0, 2):  # Once more when the totals are about right; then the weights must settle.
            expected = np.minimum(expected_sizes(hints, totals, siblings.families), siblings.whole)
            mixture = Mixture.vague(expected, hints > 0, siblings.whole.max())
            shares = siblings.shares(totals)
        concentrations = evenness.concentrations
        cells = moments(concentrations[areas] * shares, told.linear + tilts[areas], told.precision, most)
        mean, variance = (siblings.by_area(each) + 1e-9 for each in cells[:2])
        tilted = Tilted(mean, variance, concentrations, tilts)
        totals, variances = mixture.learn(tilted, measured)
        if number == _ROUNDS - 1:
            break
        prior = Gaussians(*_refit(prior, told, cells, areas, tilted, totals, variances))
        told = sums.tell(prior)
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


@dataclass(frozen=True, eq=False)
class _Evenness:
    """Log concentration is a `line` in log size, plus each area's own offset, which is a priori N(0, ½)."""

    line: Floats
    offsets: Floats
    sizes: Floats

    @cached_property
    def _regressors(self) -> Floats:
        typical = self.sizes @ self.sizes / self.sizes.sum()
        return np.column_stack([np.ones(len(self.sizes)), np.log(self.sizes / typical)])

    @cached_property
    def concentrations(self) -> Floats:
        return np.asarray(np.exp(self._regressors @ self.line + self.offsets))

    def refitted(self, siblings: Siblings, shares: Floats, cells: Moments, tilted: Tilted) -> "_Evenness":
        """One step of Fisher scoring on the likelihood of the measurements."""
        areas, regressors = siblings.areas, self._regressors
        expected = clusters(tilted.concentration, tilted.mean, tilted.variance)
        marginal = tilted.concentration / (tilted.concentration + tilted.mean)
        usual = shares * (expected - marginal * tilted.mean)[areas]
        surprises = cells.clusters - usual - marginal[areas] * cells.means
        scores, information = siblings.by_area(surprises), siblings.by_area(surprises**2)
        step = np.linalg.solve(
            regressors.T * information @ regressors + np.diag([1, 10]), scores @ regressors
        )
        line = np.clip(self.line + np.clip(step, [-1, -0.2], [1, 0.2]), _LOWEST, _HIGHEST)
        offsets = self.offsets + np.clip((scores - 2 * self.offsets) / (information + 2), -1, 1)
        return replace(self, line=line, offsets=offsets, sizes=tilted.mean + 1)


@compiled
def _refit(
    prior: Gaussians,
    told: Gaussians,
    cells: Moments,
    areas: Ints,
    tilted: Tilted,
    totals: Floats,
    variances: Floats,
) -> tuple[Floats, Floats]:
    """The Gaussian prior that, with what the sums tell, gives each count nearly its posterior moments."""
    linear, precision = np.empty(len(areas)), np.empty(len(areas))
    slopes = np.clip((totals - tilted.mean) / tilted.variance, -1, 1)
    widening = (variances - tilted.variance) / tilted.variance**2
    for k, i in enumerate(areas):
        mean, variance = cells.means[k], cells.variances[k]
        shift = variance * slopes[i]  # Each count follows its area's total by regression, but stays positive.
        mean = mean + shift if shift >= 0 else mean**2 / (mean - shift)
        old_variance = 1 / (prior.precision[k] + told.precision[k])
        change = mean - (prior.linear[k] + told.linear[k]) * old_variance
        # A count that is still moving must not look certain, and the prior must stay a proper one.
        variance = min(max(variance + variance**2 * widening[i], abs(change), 1e-3), 0.95 / told.precision[k])
        weight = 1 / (_DAMPING * variance + (1 - _DAMPING) * old_variance)
        linear[k] = (mean - (1 - _DAMPING) * change) * weight - told.linear[k]
        precision[k] = max(weight - told.precision[k], 0.05 * weight)
    return linear, precision
