"""The best allocation under the closed form, as corrected by the trials so far.

An *allocation* is an array `(..., levels, queries)` of each measurement's ρ, or its ε if the budget is pure.
A goal's *score* is the log of its error over its limit, so a score of zero just meets it.

In the logs of the amounts the problem is smooth and nearly convex, so SLSQP solves it for a given set of
measurements. Which ones to make is not a convex choice: geometric noise, and any noise at a large budget,
rewards a few large amounts over many small ones. So that set is changed one measurement at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from functools import cache, lru_cache

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.optimize import Bounds, minimize
from scipy.spatial.distance import cdist

from topdown.common.arrays import Floats
from topdown.lab.tuning.goals import Goals, Trial
from topdown.pipeline.approximation import Approximation, WantedTable
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.design import Design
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

Surrogate = Callable[[Floats], tuple[Floats, Floats]]
"""The means and variances of the scores `(allocations, goals)`, from `(allocations, levels, queries)`."""


def allocation_of(design: Design) -> Floats:
    """`(levels, queries)`: the ρ, or the pure ε, of each measurement. Medians and sums are not part of it."""
    shares = [{query.name: query.share for query in level} for level in design.budget.levels]
    table = [[level.get(name, 0) for name in design.pipeline.queries] for level in shares]
    return np.asarray(np.array(table) * design.budget.whole, float)


class ClosedForm:
    """The approximation for allocations, with the variances of the discrete noise that they buy."""

    def __init__(self, goals: Goals) -> None:
        self.limits: Floats = goals.limits
        design, self._pure = goals.design, goals.design.budget.pure
        exact = [list(map(Crosstab.of_margin, level.values())) for level in design.rules.invariants]
        wanted = [WantedTable(goal.table, goal.place, goal.scale()) for goal in goals.each]
        self.approximation = Approximation.of(list(design.queries.values()), exact, goals.geography, wanted)
        margins = map(design.pipeline.cells.margin, design.pipeline.queries.values())
        moves = map(design.budget.contribution.sensitivity, margins)
        # The parameter of a query's noise is this over its allocation.
        self._sensitivities = np.array([each.l1 if self._pure else each.l2_squared / 2 for each in moves])

    def variances(self, allocation: Floats) -> Floats:
        measured, precisions = allocation > 0, np.zeros(allocation.shape)
        parts = np.log((allocation / self._sensitivities)[measured]).clip(*_LOG_PARTS[[0, -1]])
        precisions[measured] = np.exp(_log_precision(self._pure)(parts))
        return self.approximation.variances(precisions)

    def errors(self, allocation: Floats) -> Floats:
        return self.approximation.errors(self.variances(allocation))

    def corrected(self, trials: Sequence[Trial]) -> Surrogate:
        """With a Gaussian process for the *residuals*: measured scores less approximate ones.

        The process is over the logs of the approximate standard errors. That pools the noise of many trials,
        and far from all of them it leaves the closed form's shape.
        """
        prior = _OFFSET**2 + sum(height**2 for height, _ in _KERNELS)
        if not trials:
            return lambda allocations: (self._scores(self.errors(allocations)), np.array(prior))
        tried = self.variances(np.array([allocation_of(trial.design) for trial in trials]))
        errors = np.array([trial.errors for trial in trials])
        residuals = self._scores(errors) - self._scores(self.approximation.errors(tried))
        noise = self.score_noise(errors, np.array([trial.std_errors for trial in trials])) ** 2 + _JITTER**2
        known = _features(tried)
        inverses = np.linalg.inv(_covariance(known, known) + noise.T[:, None] * np.eye(len(trials)))

        def scores(allocations: Floats) -> tuple[Floats, Floats]:
            variances = self.variances(allocations)
            near = _covariance(_features(variances), known)
            weights = near @ inverses  # `(goals, allocations, trials)`
            means = self._scores(self.approximation.errors(variances))
            posterior = prior - np.einsum("gat,at->ag", weights, near)
            return means + np.einsum("gat,tg->ag", weights, residuals), np.maximum(posterior, 0)

        return scores

    def score_noise(self, errors: Floats, std_errors: Floats) -> Floats:
        """The standard errors of measured scores."""
        return std_errors / (errors + _FLOOR * self.limits)

    def _scores(self, errors: Floats) -> Floats:
        return np.log((errors / self.limits + _FLOOR) / (1 + _FLOOR))


@cache
def _log_precision(pure: bool) -> PchipInterpolator:
    noises = ((Geometric if pure else Gaussian)(1 / Fraction(part)) for part in np.exp(_LOG_PARTS))
    variances = np.array([variance_of(noise) for noise in noises])
    return PchipInterpolator(_LOG_PARTS, -np.log(np.hypot(variances, LEAST_VARIANCE)))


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

    form: ClosedForm
    surrogate: Surrogate
    floors: Floats
    """`(levels, queries)`: the least share of each measurement."""
    aim: Aim
    budget: float
    """The given one, or that to start from."""
    caution: float = 0.0
    noise: Floats | float = 0.0

    def scores(self, allocations: Floats) -> Floats:
        means, variances = self.surrogate(allocations)
        return np.asarray(means + self.caution * np.sqrt(variances + np.square(self.noise)))

    def cost(self, allocation: Floats) -> float:
        scores = self.scores(allocation[None])[0]
        return float(self._costs(scores, np.log(allocation.sum()), scores.max(initial=self._lowest_ceiling)))

    def _costs(self, scores: Floats, log_budgets: Floats, ceilings: Floats | float) -> Floats:
        """No score `(..., goals)` is above its ceiling."""
        if self.aim is Aim.WORST:
            return np.asarray(ceilings + _TIE_BREAK * scores.mean(axis=-1))
        log_sums = np.logaddexp.reduce(scores + np.log(self.form.limits), axis=-1)
        return np.asarray((log_sums if self.aim is Aim.SUM else log_budgets) + _MISSING * ceilings)

    @property
    def _lowest_ceiling(self) -> float:
        return -np.inf if self.aim is Aim.WORST else 0.0

    def rearrange(self, start: Floats, add: bool = True) -> Floats:
        """Drop measurements, the smallest first, and `add` others, for as long as that helps."""

        def price(allocation: Floats) -> float:
            return self.cost(allocation) + _WORTH * np.count_nonzero(allocation)

        best = self.rebalance(start)
        for _ in range(_PASSES):
            before = best = min(best, self.without_negligible(best), key=price)
            drops = sorted(map(tuple, np.argwhere((self.floors == 0) & (best > 0))), key=best.item)
            for switch in drops[:_SWITCHES] + (self._additions(best) if add else []):
                other = _switched(best, switch)
                if self.form.approximation.measures(other).all():
                    other = self.rebalance(other)
                    if price(other) < price(best) - _WORTH / 10:
                        best = other
            if best is before:
                break
        return best

    def _additions(self, allocation: Floats) -> list[tuple[int, ...]]:
        """The measurements not made that would do most for the worst goals, if they were free."""
        absent = list(map(tuple, np.argwhere(allocation == 0)))
        scores = self.scores(np.array([allocation, *(_switched(allocation, each) for each in absent)]))
        gains = (scores[0] - scores[1:]) @ np.exp(_BINDING * (scores[0] - scores[0].max()))
        return [absent[k] for k in np.argsort(-gains, kind="stable")[:_SWITCHES] if gains[k] > _WORTH]

    def without_negligible(self, allocation: Floats) -> Floats:
        """Drop tiny amounts that change no approximate error. Caution keeps them, since trials had them."""
        errors = self.form.errors(allocation)
        tiny = (allocation > 0) & (allocation < _NEGLIGIBLE_SHARE * allocation.sum()) & (self.floors == 0)
        for small in np.argwhere(tiny):
            other = _switched(allocation, tuple(small))
            if (self.form.errors(other) <= errors * (1 + _WORTH)).all():
                allocation = other
        return allocation

    def rebalance(self, start: Floats) -> Floats:
        """The best amounts for the measurements that `start` makes.

        A *point* has the logs of their shares, the log of the budget, and a ceiling on the scores.
        """
        made = start > 0
        totals = np.log(_BUDGETS if self.aim is Aim.BUDGET else [self.budget] * 2)
        low = np.r_[np.log(np.maximum(self.floors[made], _LEAST_SHARE)), totals[0], self._lowest_ceiling]
        high = np.r_[np.zeros(made.sum()), totals[1], np.inf]
        steps = _STEP * np.eye(len(low) + 1, len(low), -1)  # No step, and then one in each variable.

        def allocations(points: Floats) -> Floats:
            amounts = np.zeros((len(points), *made.shape))
            amounts[:, made] = np.exp(points[:, :-2] + points[:, -2:-1])
            return amounts

        @lru_cache(1)
        def linearised(*point: float) -> tuple[Floats, Floats]:
            """The cost, and then the slack of each score and of the sum of the shares; and their slopes."""
            near = point + steps
            scores, spent = self.scores(allocations(near)), np.logaddexp.reduce(near[:, :-2], axis=1)
            values = np.c_[self._costs(scores, near[:, -2], near[:, -1]), near[:, -1:] - scores, -spent]
            return values[0], np.ascontiguousarray((values[1:] - values[0]).T / _STEP)

        first = np.log(np.r_[start[made] / start.sum(), start.sum(), 1]).clip(low, high)
        first[-1] = self.scores(allocations(first[None])).max(initial=self._lowest_ceiling)
        slack = {"fun": lambda x: linearised(*x)[0][1:], "jac": lambda x: linearised(*x)[1][1:]}
        found = minimize(  # type: ignore[call-overload]  # The stubs know only scalar constraints.
            lambda x: linearised(*x)[0][0],
            first,
            jac=lambda x: linearised(*x)[1][0],
            method="SLSQP",
            bounds=Bounds(low, high),
            constraints={"type": "ineq", **slack},
            options={"ftol": 1e-6, "maxiter": 80},
        )
        # Whatever SLSQP's status, both points are allocations, and the cost says which is better.
        points = np.array([first, found.x])
        points[:, :-2] -= np.logaddexp.reduce(points[:, :-2], axis=1, keepdims=True)
        return np.asarray(min(allocations(points), key=self.cost))


def _switched(allocation: Floats, switch: tuple[int, ...]) -> Floats:
    other = allocation.copy()
    other[switch] = 0 if allocation[switch] else allocation[allocation > 0].mean()
    return other
