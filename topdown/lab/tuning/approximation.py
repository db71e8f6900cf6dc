"""A closed form for the targets' errors that takes microseconds, however many areas there are.

It is the unbiased estimate's variance on a tree in which an area's children are all alike, with one
number for each direction. It ignores known zeros and non-negativity. So it only steers the search:
every figure that is reported comes from an evaluator.

An *allocation* is an array `(..., levels, queries)` of each measurement's ρ, or its ε if the budget is pure.
"""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Floats
from topdown.geography.tree import Geography
from topdown.lab.tuning.allocation import whole_budget
from topdown.lab.tuning.contrasts import find_contrasts
from topdown.pipeline.design import Design
from topdown.postprocess.estimate.observed import LEAST_VARIANCE

_LOG_PARTS = np.linspace(-40, 20, 601)
_FAN_OUTS = (np.arange(12) + 0.5) / 12
"""The quantiles that stand for a level's numbers of children."""
_UNMEASURED = 1e-24
"""The precision of what nothing measures. It keeps the arithmetic finite."""


@dataclass(frozen=True, eq=False)
class Approximation:
    log_precision: PchipInterpolator
    """Of one noisy value, from the log of its allocation."""
    gains: Floats
    """`(queries, contrasts)`: the precision that a query gives a direction, per unit of its own."""
    loads: Floats
    """`(queries, contrasts)`: what a direction's variance adds to that of one entry of a query."""
    free: Bools
    """`(levels, contrasts)`: false where an invariant fixes the direction."""
    fan_outs: list[Floats]
    exposures: Floats
    """`(targets, levels, queries)`: a target's squared error, per unit of each of `variances`."""
    finest: Bools

    @staticmethod
    def of(design: Design, geography: Geography) -> "Approximation":
        pipeline, names = design.pipeline, list(design.pipeline.queries)
        margins = [pipeline.cells.margin(axes) for axes in pipeline.queries.values()]
        contrasts = find_contrasts(pipeline.cells, margins)
        entries = np.array([margin.size for margin in margins])
        gains = contrasts.seen * (pipeline.cells.size / entries)[:, None]
        exact = np.array([[name in level for name in names] for level in design.rules.invariants])
        exposures = np.zeros((len(pipeline.targets), *exact.shape))
        by_level = {name: _exposure(geography, name) for name in {t.geography for t in pipeline.targets}}
        for own, target in zip(exposures, pipeline.targets, strict=True):
            query = names.index(target.query)
            # The mean absolute value of a normal variable is √(2/π) σ.
            own[:, query] = by_level[target.geography] * 2 / np.pi * entries[query] ** 2
        return Approximation(
            _log_precision(design),
            gains,
            gains * contrasts.sizes / entries[:, None],
            ~(exact @ contrasts.seen),
            [np.quantile(np.bincount(level.parents), _FAN_OUTS) for level in geography.levels[1:]],
            exposures,
            contrasts.finest,
        )

    def determines(self, allocation: Floats) -> bool:
        """Whether every query of the smallest areas has an unbiased estimate."""
        return bool(((allocation[-1] @ self.gains > 0) | ~self.free[-1]).all())

    def variances(self, allocation: Floats) -> Floats:
        """`(..., levels, queries)`: of one entry's estimate from an area's own subtree, on average."""
        measured = allocation > 0
        weights = np.zeros(allocation.shape)
        weights[measured] = np.exp(
            self.log_precision(np.log(allocation[measured]).clip(*_LOG_PARTS[[0, -1]]))
        )
        precisions = weights @ self.gains + _UNMEASURED
        variances = self.free / precisions
        for depth in reversed(range(len(self.fan_outs))):
            below = variances[..., depth + 1, :, None] * self.fan_outs[depth]
            merged = below / (1 + below * precisions[..., depth, :, None])
            variances[..., depth, :] = merged.mean(axis=-1) * self.free[depth]
        return np.asarray(variances @ self.loads.T)

    def errors(self, variances: Floats) -> Floats:
        """`(..., targets)`: the mean L1 errors, from the result of `variances`."""
        return np.asarray(np.sqrt(np.einsum("...lq,tlq->...t", variances, self.exposures)))


def _log_precision(design: Design) -> PchipInterpolator:
    """Both kinds of noise have a parameter that is inversely proportional to the allocation."""
    query = next(query for level in design.budget.levels for query in level)
    sensitivity = query.noise.parameter * query.share * whole_budget(design.budget)
    noises = (type(query.noise)(sensitivity / Fraction(part)) for part in np.exp(_LOG_PARTS))
    variances = np.array([noise.variance for noise in noises])
    return PchipInterpolator(_LOG_PARTS, -np.log(np.hypot(variances, LEAST_VARIANCE)))


def _exposure(geography: Geography, name: str) -> Floats:
    """`(levels,)`: the variance of an average area of a level or an overlay, per unit of each level's.

    An area takes some fraction of the error of each node of the tree. Least squares spreads a parent's
    error evenly over alike children, so a level adds only the spread of those fractions among siblings.
    """
    ids, positions = geography.areas_of(name)
    members = np.flatnonzero(positions >= 0)
    fractions = csr_array((np.ones(len(members)), (positions[members], members)), (len(ids), len(positions)))
    exposures = []
    for level in reversed(geography.levels[1:]):
        siblings, squares = np.bincount(level.parents), np.sum(fractions.data**2)
        fractions = fractions @ csr_array((np.ones(len(level)), (np.arange(len(level)), level.parents)))
        fractions.data /= siblings[fractions.indices]
        exposures.append(squares - np.sum(fractions.data**2 * siblings[fractions.indices]))
    exposures.append(np.sum(fractions.data**2))
    return np.maximum(exposures[::-1], 0) / max(len(ids), 1)
