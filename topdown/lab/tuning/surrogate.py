"""The approximate errors, corrected by the trials so far.

A goal's *score* is the log of its error over its limit, so a score of zero just meets it. A *residual*
is a measured score less the approximate one. Residuals are modelled as a Gaussian process over the logs of
the approximate standard errors. That pools the noise of many trials, and far from all of them it leaves
the approximation's shape.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from topdown.common.arrays import Floats
from topdown.lab.tuning.approximation import Approximation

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


class Trial(NamedTuple):
    """An allocation, and each goal's measured error with its Monte Carlo standard error: `(goals,)`."""

    allocation: Floats
    errors: Floats
    std_errors: Floats


@dataclass(frozen=True, eq=False)
class Surrogate:
    approximation: Approximation
    limits: Floats
    """`(goals,)`"""
    features: Floats
    """`(trials, features)`"""
    residuals: Floats
    """`(goals, trials)`"""
    inverses: Floats
    """`(goals, trials, trials)`: of the covariance of the residuals."""

    @staticmethod
    def of(approximation: Approximation, limits: Floats, trials: Sequence[Trial]) -> "Surrogate":
        if not trials:
            size = len(approximation.free) * len(approximation.loads)
            shapes = (0, size), (len(limits), 0), (len(limits), 0, 0)
            return Surrogate(approximation, limits, *map(np.zeros, shapes))
        allocations, errors, std_errors = map(np.array, zip(*trials, strict=True))
        variances = approximation.variances(allocations)
        features = _features(variances)
        residuals = _scores(errors, limits) - _scores(approximation.errors(variances), limits)
        noise = score_noise(errors, std_errors, limits) ** 2 + _JITTER**2
        inverses = np.linalg.inv(_covariance(features, features) + noise.T[:, None] * np.eye(len(trials)))
        return Surrogate(approximation, limits, features, residuals.T, inverses)

    def scores(self, allocations: Floats) -> tuple[Floats, Floats]:
        """The means and variances `(allocations, goals)`, from `(allocations, levels, queries)`."""
        variances = self.approximation.variances(allocations)
        near = _covariance(_features(variances), self.features)
        weights = near @ self.inverses
        means = _scores(self.approximation.errors(variances), self.limits)
        posterior = (
            _OFFSET**2 + sum(height**2 for height, _ in _KERNELS) - np.einsum("tsn,sn->st", weights, near)
        )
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
