"""The sketch, corrected by the trials so far.

A target's *score* is the log of its error over its limit, so a score of zero just meets it. What the
sketch misses of each score is a Gaussian process over the logs of the sketch's own standard errors.
That pools the noise of many trials, and falls back on the sketch far from all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from topdown.common.arrays import Floats
from topdown.lab.tuning.sketch import Sketch

_FLOOR = 0.01
"""Added to ratios and to variances, so that an error of zero has a logarithm."""
_OFFSET = 2.0
_BENDS = (0.8, 3.0), (0.04, 0.7)
"""The prior on what the sketch misses: a constant, and for each of two scales a height and a width."""
_JITTER = 0.002


class Trial(NamedTuple):
    """A spending, and each target's measured error with its Monte Carlo standard error: `(targets,)`."""

    spending: Floats
    errors: Floats
    std_errors: Floats


@dataclass(frozen=True, eq=False)
class Forecast:
    sketch: Sketch
    limits: Floats
    """`(targets,)`"""
    places: Floats
    """`(trials, features)`"""
    misses: Floats
    """`(targets, trials)`"""
    inverses: Floats
    """`(targets, trials, trials)`: of the covariance of the misses."""

    @staticmethod
    def of(sketch: Sketch, limits: Floats, trials: Sequence[Trial]) -> "Forecast":
        if not trials:
            places, misses = np.zeros((0, sketch.exposures[0].size)), np.zeros((len(limits), 0))
            return Forecast(sketch, limits, places, misses, np.zeros((len(limits), 0, 0)))
        spendings, errors, std_errors = map(np.array, zip(*trials, strict=True))
        variances = sketch.variances(spendings)
        places = _places(variances)
        misses = _scores(errors, limits) - _scores(sketch.errors(variances), limits)
        noise = score_noise(errors, std_errors, limits) ** 2 + _JITTER**2
        inverses = np.linalg.inv(_covariance(places, places) + noise.T[:, None] * np.eye(len(trials)))
        return Forecast(sketch, limits, places, misses.T, inverses)

    def scores(self, spendings: Floats) -> tuple[Floats, Floats]:
        """The means and variances `(spendings, targets)`, from `(spendings, levels, queries)`."""
        variances = self.sketch.variances(spendings)
        near = _covariance(_places(variances), self.places)
        weights = near @ self.inverses
        means = _scores(self.sketch.errors(variances), self.limits)
        doubts = _OFFSET**2 + sum(height**2 for height, _ in _BENDS) - np.einsum("tsn,sn->st", weights, near)
        return means + np.einsum("tsn,tn->st", weights, self.misses), np.maximum(doubts, 0)


def score_noise(errors: Floats, std_errors: Floats, limits: Floats) -> Floats:
    """The standard errors of measured scores."""
    return std_errors / (errors + _FLOOR * limits)


def _scores(errors: Floats, limits: Floats) -> Floats:
    return np.log((errors / limits + _FLOOR) / (1 + _FLOOR))


def _places(variances: Floats) -> Floats:
    """Doubling all of a level's standard errors is a step of ln 2, for any number of queries."""
    return np.asarray(
        np.log(variances + _FLOOR).reshape(len(variances), -1) / (2 * variances.shape[-1] ** 0.5)
    )


def _covariance(first: Floats, second: Floats) -> Floats:
    squares = cdist(first, second, "sqeuclidean")
    return np.asarray(_OFFSET**2 + sum(h**2 * np.exp(-squares / (2 * width**2)) for h, width in _BENDS))
