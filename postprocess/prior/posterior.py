"""The `bayes` estimator: the smallest areas' totals under a prior that is fitted to their measurements.

Least squares clips noise at zero, which moves records from large areas into small ones. Here an area's
total follows a mixture around its expected size (`totals`), and its records fall into cells much
as its parent's do (`cells`). Expectation propagation joins that prior to the measurements and the
parents' tables (`sums`), and the prior's parameters are refitted in each round.

Only totals are passed on. Posterior cells would make areas look more alike, and more mixed, than they are.
"""

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.estimate.observed import Observed
from topdown.postprocess.fit.evidence import Totals
from topdown.postprocess.prior.cells import Moments, moments
from topdown.postprocess.prior.evenness import Evenness
from topdown.postprocess.prior.siblings import Siblings
from topdown.postprocess.prior.sums import Gaussians, NoisySums
from topdown.postprocess.prior.totals import TINY, Mixture, Tilted, expected_sizes

_ROUNDS = 6
"""Of expectation propagation. It need not converge, so the number is fixed; trials on six data sets chose
it."""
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
