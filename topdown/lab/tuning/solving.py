"""The best allocation under the closed form, as corrected by the trials so far.

An *allocation* is an array `(..., levels, queries)` of each measurement's ρ, or its ε if the budget is pure.
A goal's *score* is the log of its error over its limit, so a score of zero just meets it.

In the logs of the amounts the problem is smooth and nearly convex, so SLSQP solves it for a given set of
measurements. Which ones to make is not a convex choice: geometric noise, and any noise at a large budget,
rewards a few large amounts over many small ones. So that set is changed one measurement at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.optimize import Bounds, minimize
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax

from topdown.common.arrays import Bools, Floats
from topdown.pipeline.approximation import Approximation
from topdown.pipeline.moments import variance_of
from topdown.postprocess.estimate.observed import LEAST_VARIANCE
from topdown.privacy.mechanisms import Gaussian, Geometric

_LOG_PARTS = np.linspace(-40, 20, 601)
"""The logs of the allocations per unit of sensitivity at which the noise's variance is tabulated."""
_FLOOR = 0.01
"""Added to ratios and to variances, so that an error of zero has a logarithm."""
_CEILING = 1e9
"""A larger variance is as good as no measurement, and is no farther from a small one."""
_OFFSET = 2.0
"""The prior deviation of a constant residual. Sparse tables are published with a tenth of the error."""
_KERNELS = (0.8, 3.0), (0.04, 0.7)
"""The height and width of two Gaussian kernels: a trend across budgets, and a small local correction."""
_JITTER = 0.002
"""The least noise of a score, which keeps the covariance of exact evaluations invertible."""

_BUDGETS = 1e-6, 1e6
"""The range in which the smallest budget is sought."""
_LEAST_SHARE = 1e-6
"""Of a measurement that is made, so that it has a logarithm."""
_NEGLIGIBLE_SHARE = 3e-3
"""Below it, the final allocation loses an amount that changes no error."""
_WORTH = 2e-3
"""A measurement stays only if it lowers the cost by this much."""
_TIE_BREAK = 0.003
"""The weight of the mean score, which spends well what the worst target cannot use."""
_MISSING = 50.0
"""The price of a missed target, where something else is minimised."""
_STEP = 1e-5
"""Of the finite differences, in the logs of the amounts."""
_SWITCHES = 10
"""The most drops, and the most additions, that one pass tries. Each costs a run of SLSQP."""
_PASSES = 4
"""A later trial takes up what these leave."""
_BINDING = 20
"""A goal whose score is 0.1 below the worst counts e² times less in ranking the additions."""


class ClosedForm(NamedTuple):
    """The approximation for allocations, with the variances of the discrete noise that they buy."""

    approximation: Approximation
    sensitivities: Floats
    """`(queries,)`: the noise's parameter is this over the allocation. So it is L1, or half of L2 squared."""
    pure: bool

    def variances(self, allocation: Floats) -> Floats:
        measured, precisions = allocation > 0, np.zeros(allocation.shape)
        parts = np.log((allocation / self.sensitivities)[measured]).clip(*_LOG_PARTS[[0, -1]])
        precisions[measured] = np.exp(_log_precision(self.pure)(parts))
        return self.approximation.variances(precisions)

    def errors(self, allocation: Floats) -> Floats:
        return self.approximation.errors(self.variances(allocation))


@cache
def _log_precision(pure: bool) -> PchipInterpolator:
    noises = ((Geometric if pure else Gaussian)(1 / Fraction(part)) for part in np.exp(_LOG_PARTS))
    variances = np.array([variance_of(noise) for noise in noises])
    return PchipInterpolator(_LOG_PARTS, -np.log(np.hypot(variances, LEAST_VARIANCE)))


class Trial(NamedTuple):
    """An allocation, and each goal's measured error with its Monte Carlo standard error: `(goals,)`."""

    allocation: Floats
    errors: Floats
    std_errors: Floats
    seeds: tuple[int, ...] = ()
    """Of the simulated runs, if there were any."""


@dataclass(frozen=True, eq=False)
class Surrogate:
    """The closed form with a Gaussian process for its *residuals*: measured scores less approximate ones.

    The process is over the logs of the approximate standard errors. That pools the noise of many trials,
    and far from all of them it leaves the closed form's shape.
    """

    form: ClosedForm
    limits: Floats
    """`(goals,)`"""
    features: Floats
    """`(trials, features)`"""
    residuals: Floats
    """`(goals, trials)`"""
    inverses: Floats
    """`(goals, trials, trials)`: of the covariance of the residuals."""

    @staticmethod
    def of(form: ClosedForm, limits: Floats, trials: Sequence[Trial]) -> "Surrogate":
        approximation = form.approximation
        if not trials:
            no_features = np.zeros((0, len(approximation.free) * approximation.loads.shape[0]))
            goals = len(limits)
            return Surrogate(form, limits, no_features, np.zeros((goals, 0)), np.zeros((goals, 0, 0)))
        allocations = np.array([trial.allocation for trial in trials])
        errors = np.array([trial.errors for trial in trials])
        std_errors = np.array([trial.std_errors for trial in trials])
        variances = form.variances(allocations)
        features = _features(variances)
        residuals = _scores(errors, limits) - _scores(approximation.errors(variances), limits)
        noise = score_noise(errors, std_errors, limits) ** 2 + _JITTER**2
        inverses = np.linalg.inv(_covariance(features, features) + noise.T[:, None] * np.eye(len(trials)))
        return Surrogate(form, limits, features, residuals.T, inverses)

    def scores(self, allocations: Floats) -> tuple[Floats, Floats]:
        """The means and variances `(allocations, goals)`, from `(allocations, levels, queries)`."""
        variances = self.form.variances(allocations)
        near = _covariance(_features(variances), self.features)
        weights = near @ self.inverses
        means = _scores(self.form.approximation.errors(variances), self.limits)
        prior = _OFFSET**2 + sum(height**2 for height, _ in _KERNELS)
        posterior = prior - np.einsum("tsn,sn->st", weights, near)
        return means + np.einsum("tsn,tn->st", weights, self.residuals), np.maximum(posterior, 0)


def score_noise(errors: Floats, std_errors: Floats, limits: Floats) -> Floats:
    """The standard errors of measured scores."""
    return std_errors / (errors + _FLOOR * limits)


def _scores(errors: Floats, limits: Floats) -> Floats:
    return np.log((errors / limits + _FLOOR) / (1 + _FLOOR))


def _features(variances: Floats) -> Floats:
    """Doubling all of a level's standard errors is a step of ln 2, for any number of queries."""
    logs = np.log(np.minimum(variances, _CEILING) + _FLOOR)
    return np.asarray(logs.reshape(len(variances), -1) / (2 * variances.shape[-1] ** 0.5))


def _covariance(first: Floats, second: Floats) -> Floats:
    squares = cdist(first, second, "sqeuclidean")
    return np.asarray(_OFFSET**2 + sum(h**2 * np.exp(-squares / (2 * width**2)) for h, width in _KERNELS))


class Aim(Enum):
    WORST = "the least worst score, for a given budget"
    BUDGET = "the least budget with no positive score"
    SUM = "the least sum of the errors with no positive score, for a given budget"


@dataclass(frozen=True, eq=False)
class Problem:
    """Scores count as `caution` standard deviations worse than expected. Those are the surrogate's own
    doubt together with `noise`, the standard error with which each score will be confirmed."""

    surrogate: Surrogate
    floors: Floats
    """`(levels, queries)`: the least share of each measurement."""
    aim: Aim
    budget: float
    """The given one, or that to start from."""
    caution: float = 0.0
    noise: Floats | float = 0.0

    def scores(self, allocations: Floats) -> Floats:
        means, variances = self.surrogate.scores(allocations)
        return np.asarray(means + self.caution * np.sqrt(variances + np.square(self.noise)))

    def cost(self, allocation: Floats) -> float:
        scores = self.scores(allocation[None])[0]
        ceiling = self.ceiling_price * max(scores.max(), self.lowest_ceiling)
        return float(self.budget_price * np.log(allocation.sum()) + ceiling + self.overall(scores)[0])

    def overall(self, scores: Floats) -> tuple[float, Floats]:
        """The part of the cost that all goals share in, and its slope in each score."""
        if self.aim is Aim.SUM:
            logs = scores + np.log(self.surrogate.limits)
            return float(logsumexp(logs)), softmax(logs)
        weights = np.full(len(scores), _TIE_BREAK / len(scores) if self.aim is Aim.WORST else 0.0)
        return float(weights @ scores), weights

    @property
    def budget_price(self) -> float:
        """The cost per unit of the log of the budget."""
        return 1.0 if self.aim is Aim.BUDGET else 0.0

    @property
    def ceiling_price(self) -> float:
        """The cost per unit of the worst score, down to `lowest_ceiling`."""
        return 1.0 if self.aim is Aim.WORST else _MISSING

    @property
    def lowest_ceiling(self) -> float:
        return -np.inf if self.aim is Aim.WORST else 0.0


def first_allocation(problem: Problem, direct: Bools) -> Floats:
    """From two starts: each goal's query at every level that bears on it, and only where it weighs most.

    `direct` is `(goals, queries)`, and marks those queries.
    """
    exposures = problem.surrogate.form.approximation.exposures
    bearing = np.logical_or.accumulate(exposures[:, ::-1] > 0, axis=1)[:, ::-1]
    lowest = bearing & ~np.c_[bearing[:, 1:], np.zeros(len(bearing), bool)]
    heaviest = (exposures == exposures.max(axis=1, keepdims=True)) & bearing
    starts = (levels.T @ direct + problem.floors for levels in (bearing, heaviest | lowest))
    return min(
        (rearrange(problem, problem.budget * start / start.sum()) for start in starts), key=problem.cost
    )


def rearrange(problem: Problem, start: Floats, add: bool = True) -> Floats:
    """Drop measurements, and `add` others, for as long as that helps."""

    def price(allocation: Floats) -> float:
        return problem.cost(allocation) + _WORTH * np.count_nonzero(allocation)

    best = rebalance(problem, start)
    for _ in range(_PASSES):
        before = best = min(best, without_negligible(problem, best), key=price)
        for switch in _drops(problem, best) + (_additions(problem, best) if add else []):
            other = _switched(best, switch)
            if problem.surrogate.form.approximation.measures(other).all():
                other = rebalance(problem, other)
                if price(other) < price(best) - _WORTH / 10:
                    best = other
        if best is before:
            break
    return best


def without_negligible(problem: Problem, allocation: Floats) -> Floats:
    """Drop the tiny amounts that change no approximate error. Caution keeps them, since trials had them."""
    errors = problem.surrogate.form.errors(allocation)
    tiny = (allocation > 0) & (allocation < _NEGLIGIBLE_SHARE * allocation.sum()) & (problem.floors == 0)
    for small in np.argwhere(tiny):
        other = _switched(allocation, tuple(small))
        if (problem.surrogate.form.errors(other) <= errors * (1 + _WORTH)).all():
            allocation = other
    return allocation


def rebalance(problem: Problem, start: Floats) -> Floats:
    """The best amounts for the measurements that `start` makes.

    The variables are the logs of their shares, the log of the total, and a ceiling on the scores.
    """
    made = start > 0
    count = int(made.sum())
    least = np.maximum(problem.floors[made], _LEAST_SHARE)
    totals = np.log(_BUDGETS if problem.aim is Aim.BUDGET else [problem.budget] * 2)
    low, high = np.r_[np.log(least), totals[0]], np.r_[np.zeros(count), totals[1]]
    point = np.log(np.r_[start[made] / start.sum(), start.sum()]).clip(low, high)
    steps = _STEP * np.eye(count + 2, count + 1, -1)  # No step, and then one in each variable.

    @lru_cache(1)
    def linearised(logs: tuple[float, ...]) -> tuple[Floats, Floats]:
        """The scores `(goals,)` and their gradients `(goals, variables)`."""
        scores = problem.scores(_allocations(logs + steps, made))
        return scores[0], np.c_[(scores[1:] - scores[0]).T / _STEP, np.zeros(scores.shape[1])]

    def cost(x: Floats) -> tuple[float, Floats]:
        scores, slopes = linearised(tuple(x[:-1]))
        prices = np.r_[np.zeros(count), problem.budget_price, problem.ceiling_price]
        overall, weights = problem.overall(scores)
        return prices @ x + overall, prices + weights @ slopes

    def slack(x: Floats) -> Floats:
        return np.asarray(np.r_[x[-1] - linearised(tuple(x[:-1]))[0], -np.log(np.exp(x[:count]).sum())])

    def slack_slopes(x: Floats) -> Floats:
        shares = np.exp(x[:count])
        ceiling = np.eye(1, count + 2, count + 1) - linearised(tuple(x[:-1]))[1]
        return np.vstack([ceiling, np.r_[-shares / shares.sum(), 0, 0]])

    lowest = problem.lowest_ceiling
    found = minimize(  # type: ignore[call-overload]  # The stubs know only scalar constraints.
        cost,
        np.r_[point, max(linearised(tuple(point))[0].max(), lowest)],
        jac=True,
        method="SLSQP",
        bounds=Bounds(np.r_[low, lowest], np.r_[high, np.inf]),
        constraints={"type": "ineq", "fun": slack, "jac": slack_slopes},
        options={"ftol": 1e-6, "maxiter": 80},
    )
    # Whatever SLSQP's status, both points are allocations, and the cost says which is better.
    points = np.array([point, found.x[:-1]])
    points[:, :count] -= np.log(np.exp(points[:, :count]).sum(axis=1, keepdims=True))
    return np.asarray(min(_allocations(points, made), key=problem.cost))


def _allocations(logs: Floats, made: Bools) -> Floats:
    allocations = np.zeros((len(logs), *made.shape))
    allocations[:, made] = np.exp(logs[:, :-1] + logs[:, -1:])
    return allocations


def _drops(problem: Problem, allocation: Floats) -> list[tuple[int, ...]]:
    """The smallest measurements that have no floor."""
    optional = np.argwhere((problem.floors == 0) & (allocation > 0))
    return list(map(tuple, optional[np.argsort(allocation[*optional.T], kind="stable")[:_SWITCHES]]))


def _additions(problem: Problem, allocation: Floats) -> list[tuple[int, ...]]:
    """The measurements not made that would do most for the worst goals, if they were free."""
    absent = list(map(tuple, np.argwhere(allocation == 0)))
    scores = problem.scores(np.array([allocation, *(_switched(allocation, each) for each in absent)]))
    gains = (scores[0] - scores[1:]) @ np.exp(_BINDING * (scores[0] - scores[0].max()))
    return [absent[k] for k in np.argsort(-gains, kind="stable")[:_SWITCHES] if gains[k] > _WORTH]


def _switched(allocation: Floats, switch: tuple[int, ...]) -> Floats:
    other = allocation.copy()
    other[switch] = 0 if allocation[switch] else allocation[allocation > 0].mean()
    return other
