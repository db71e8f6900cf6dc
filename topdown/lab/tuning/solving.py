"""The best allocation under a surrogate.

In the logs of the amounts the problem is smooth and nearly convex, so SLSQP solves it for a given set of
measurements. Which ones to make is not a convex choice: geometric noise, and any noise at a large budget,
rewards a few large amounts over many small ones. So that set is changed one measurement at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.optimize import Bounds, minimize

from topdown.common.arrays import Bools, Floats
from topdown.lab.tuning.approximation import Approximation
from topdown.lab.tuning.surrogate import Surrogate

RESERVE = 0.01
"""The share that the lowest level's finest queries keep, so that no table is published unmeasured."""
BUDGETS = 1e-6, 1e6
"""The range in which the smallest budget is sought."""
_LEAST_SHARE = 1e-6
_NEGLIGIBLE_SHARE = 3e-3
_WORTH = 2e-3
"""A measurement stays only if it lowers the cost by this much."""
_TIE_BREAK = 0.003
"""The weight of the mean score, which spends well what the worst target cannot use."""
_MISSING = 50.0
"""The price of a missed target, where the budget is what costs."""
_STEP = 1e-5


@dataclass(frozen=True, eq=False)
class Problem:
    """The least worst score for a `budget` or, if that is None, the least budget with no positive score.

    Scores count as `caution` standard deviations worse than expected. Those are the surrogate's own doubt
    together with `noise`, the standard error with which each score will be confirmed.
    """

    surrogate: Surrogate
    budget: float | None
    caution: float = 0.0
    noise: Floats | float = 0.0

    def scores(self, allocations: Floats) -> Floats:
        means, variances = self.surrogate.scores(allocations)
        return np.asarray(means + self.caution * np.sqrt(variances + np.square(self.noise)))

    def cost(self, allocation: Floats) -> float:
        scores = self.scores(allocation[None])[0]
        if self.budget is None:
            return float(np.log(allocation.sum()) + _MISSING * max(scores.max(), 0))
        return float(scores.max() + _TIE_BREAK * scores.mean())

    @property
    def reserved(self) -> Floats:
        """`(levels, queries)`: the least share of each measurement."""
        approximation = self.surrogate.approximation
        shares = np.zeros(approximation.exposures.shape[1:])
        shares[-1] = RESERVE * approximation.finest / approximation.finest.sum()
        return shares


def first_allocation(problem: Problem, total: float) -> Floats:
    """From two starts: the targets' queries at all levels, and only where each target is most exposed."""
    exposures = problem.surrogate.approximation.exposures
    everywhere = np.broadcast_to(exposures.any(axis=(0, 1)), exposures.shape[1:])
    direct = ((exposures == exposures.max(axis=(1, 2), keepdims=True)) & (exposures > 0)).any(axis=0)
    starts = (chosen + problem.reserved for chosen in (everywhere, direct))
    return min((rearrange(problem, total * start / start.sum()) for start in starts), key=problem.cost)


def rearrange(problem: Problem, start: Floats, add: bool = True) -> Floats:
    """Drop measurements, and `add` others, for as long as that helps."""

    def price(allocation: Floats) -> float:
        return problem.cost(allocation) + _WORTH * np.count_nonzero(allocation)

    best, improved = rebalance(problem, start), True
    while improved:
        improved = False
        for switch in _switches(problem, best):
            if add or best[switch]:
                other = rebalance(problem, _switched(best, switch))
                if price(other) < price(best) - _WORTH / 10:
                    best, improved = other, True
    return best


def without_negligible(approximation: Approximation, allocation: Floats) -> Floats:
    """Drop the tiny amounts that change no approximate error. Caution keeps them, since trials had them."""
    errors = approximation.errors(approximation.variances(allocation))
    for small in np.argwhere((allocation > 0) & (allocation < _NEGLIGIBLE_SHARE * allocation.sum())):
        other = _switched(allocation, tuple(small))
        if (
            approximation.determines(other)
            and (approximation.errors(approximation.variances(other)) <= errors * (1 + _WORTH)).all()
        ):
            allocation = other
    return allocation


def rebalance(problem: Problem, start: Floats) -> Floats:
    """The best amounts for the measurements that `start` makes.

    The variables are the logs of their shares, the log of the total, and a ceiling on the scores.
    """
    made = start > 0
    count, least = int(made.sum()), np.maximum(problem.reserved[made], _LEAST_SHARE)
    totals = np.log(BUDGETS if problem.budget is None else [problem.budget] * 2)
    low, high = np.r_[np.log(least), totals[0]], np.r_[np.zeros(count), totals[1]]
    point = np.log(np.r_[start[made] / start.sum(), start.sum()]).clip(low, high)
    steps = _STEP * np.eye(count + 2, count + 1, -1)

    @lru_cache(1)
    def linearised(logs: tuple[float, ...]) -> tuple[Floats, Floats]:
        """The scores `(targets,)` and their gradients `(targets, variables)`."""
        scores = problem.scores(_allocations(logs + steps, made))
        return scores[0], np.c_[(scores[1:] - scores[0]).T / _STEP, np.zeros(scores.shape[1])]

    def cost(x: Floats) -> tuple[float, Floats]:
        scores, slopes = linearised(tuple(x[:-1]))
        prices = np.r_[np.zeros(count), [1, _MISSING] if problem.budget is None else [0, 1]]
        weight = 0 if problem.budget is None else _TIE_BREAK
        return prices @ x + weight * scores.mean(), prices + weight * slopes.mean(axis=0)

    def slack(x: Floats) -> Floats:
        return np.asarray(np.r_[x[-1] - linearised(tuple(x[:-1]))[0], -np.log(np.exp(x[:count]).sum())])

    def slack_slopes(x: Floats) -> Floats:
        shares = np.exp(x[:count])
        ceiling = np.eye(1, count + 2, count + 1) - linearised(tuple(x[:-1]))[1]
        return np.vstack([ceiling, np.r_[-shares / shares.sum(), 0, 0]])

    lowest = 0 if problem.budget is None else -np.inf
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


def _switches(problem: Problem, allocation: Floats) -> Iterator[tuple[int, ...]]:
    """The measurements that may be dropped, smallest first, and then those that may be added."""
    optional = np.argwhere(problem.reserved == 0)
    amounts = allocation[*optional.T]
    return map(tuple, optional[np.argsort(np.where(amounts > 0, amounts, np.inf), kind="stable")])


def _switched(allocation: Floats, switch: tuple[int, ...]) -> Floats:
    other = allocation.copy()
    other[switch] = 0 if allocation[switch] else allocation[allocation > 0].mean()
    return other
