"""A closed form for the errors of tables that takes microseconds, however many areas there are.

It is the unbiased estimate's variance on a tree in which an area's children are all alike, with one
number for each contrast. It ignores known zeros and non-negativity. So it serves to choose a split, and no
figure that is reported comes from it.

An *allocation* is an array `(..., levels, queries)` of each measurement's ρ, or its ε if the budget is pure.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.margins import Margin
from topdown.common.schema import Schema
from topdown.geography.tree import Geography, members_of
from topdown.pipeline.crosstabs import Crosstab, coarsest_axis
from topdown.pipeline.moments import variance_of
from topdown.postprocess.estimate.observed import LEAST_VARIANCE
from topdown.privacy.mechanisms import Gaussian, Geometric

_LOG_PARTS = np.linspace(-40, 20, 601)
"""The logs of the allocations per unit of sensitivity at which the noise's variance is tabulated."""
_FAN_OUTS = (np.arange(12) + 0.5) / 12
"""The quantiles that stand for a level's numbers of children."""
_UNMEASURED = 1e-24
"""The precision of what nothing measures. It keeps the arithmetic finite."""


class Measurable(NamedTuple):
    """What could be measured, and at what price."""

    schema: Schema
    queries: Sequence[tuple[str, ...]]
    """The axes of each."""
    sensitivities: Floats
    """`(queries,)`: the noise's parameter is this over the allocation. So it is L1, or half of L2 squared."""
    exact: Bools
    """`(levels, queries)`: the invariants."""
    pure: bool


class WantedTable(NamedTuple):
    """A table in a level or an overlay. Its error is `scale` times the standard error of one figure."""

    table: Crosstab
    place: str
    scale: float


@dataclass(frozen=True, eq=False)
class Approximation:
    """Its *margins* are the queries, and then any others that the wanted tables need."""

    log_precision: PchipInterpolator
    """Of one noisy value, from the log of its allocation per unit of sensitivity."""
    sensitivities: Floats
    """`(queries,)`"""
    gains: Floats
    """`(queries, contrasts)`: the precision that a query gives a contrast, per unit of its own."""
    loads: Floats
    """`(margins, contrasts)`: what a contrast's variance adds to that of one entry of a margin."""
    free: Bools
    """`(levels, contrasts)`: false where an invariant fixes the contrast."""
    fan_outs: list[Floats]
    margins: Ints
    """`(tables,)`: the margin of each wanted table."""
    exposures: Floats
    """`(tables, levels)`: a table's squared error, per unit of its margin's variance at each level."""

    @staticmethod
    def of(measurable: Measurable, geography: Geography, wanted: Sequence[WantedTable]) -> "Approximation":
        schema, queries = measurable.schema, len(measurable.queries)
        axes = list(measurable.queries)
        exposures = {place: _exposure(geography, place) for place in {each.place for each in wanted}}
        positions, table_exposures = [], []
        for table, place, scale in wanted:
            # The coarsest declared axes on which the table's figures are sums of entries.
            by = tuple(coarsest_axis(schema, [table], attribute).name for attribute in table.groups)
            if set(by) not in map(set, axes):
                axes.append(by)
            positions.append(list(map(set, axes)).index(set(by)))
            table_exposures.append(exposures[place] * (Crosstab.of(schema, by).terms(table) * scale**2))
        margins = [schema.margin(by) for by in axes]
        contrasts = find_contrasts(schema, margins)
        entries = np.array([margin.size for margin in margins], float)
        gains = contrasts.seen * (schema.size / entries)[:, None]
        return Approximation(
            log_precision=_log_precision(measurable.pure),
            sensitivities=measurable.sensitivities,
            gains=gains[:queries],
            loads=gains * contrasts.sizes / entries[:, None],
            free=~(measurable.exact @ contrasts.seen[:queries]),
            fan_outs=[np.quantile(np.bincount(level.parents), _FAN_OUTS) for level in geography.levels[1:]],
            margins=np.array(positions),
            exposures=np.array(table_exposures),
        )

    def measures(self, allocation: Floats) -> Bools:
        """`(tables,)`: whether the table's figures have unbiased estimates."""
        known_here = (allocation @ self.gains > 0) | ~self.free
        known = np.logical_or.accumulate(known_here[::-1])[::-1]  # Here, or at any level below.
        unknown = ~known @ (self.loads[self.margins] > 0).T
        return np.asarray(~(unknown.T & (self.exposures > 0)).any(axis=1))

    def variances(self, allocation: Floats) -> Floats:
        """`(..., levels, margins)`: of one entry's estimate from an area's own subtree, on average."""
        measured = allocation > 0
        weights = np.zeros(allocation.shape)
        parts = np.log((allocation / self.sensitivities)[measured]).clip(*_LOG_PARTS[[0, -1]])
        weights[measured] = np.exp(self.log_precision(parts))
        precisions = weights @ self.gains + _UNMEASURED
        variances = self.free / precisions
        for depth in reversed(range(len(self.fan_outs))):
            below = variances[..., depth + 1, :, None] * self.fan_outs[depth]
            merged = below / (1 + below * precisions[..., depth, :, None])
            variances[..., depth, :] = merged.mean(axis=-1) * self.free[depth]
        return np.asarray(variances @ self.loads.T)

    def errors(self, variances: Floats) -> Floats:
        """`(..., tables)`, from the result of `variances`."""
        return np.asarray(np.sqrt(np.einsum("...lg,gl->...g", variances[..., self.margins], self.exposures)))


@dataclass(frozen=True, eq=False)
class Contrasts:
    """Query `q` sees the `sizes[k]` contrasts of direction `k` where `seen[q, k]`.

    They are the eigenspaces that all the queries' QᵀQ share, if the recodes of each attribute nest and
    have groups of equal size. Otherwise they are an approximation.
    """

    seen: Bools
    sizes: Floats


def find_contrasts(schema: Schema, margins: Sequence[Margin]) -> Contrasts:
    seen, sizes = np.ones((len(margins), 1), bool), np.ones(1)
    for attribute, values in enumerate(schema.shape):
        unused = (0,) * values
        own = _of_attribute(
            [next((a.codes for a in each.axes if a.attribute == attribute), unused) for each in margins]
        )
        pairs = (seen[:, :, None] & own.seen[:, None]).reshape(len(margins), -1)
        seen, merged = np.unique(pairs, axis=1, return_inverse=True)
        sizes = np.bincount(merged.ravel(), np.outer(sizes, own.sizes).ravel()).astype(float)
    kept = seen.any(axis=0) & (sizes > 0)
    return Contrasts(seen[:, kept], sizes[kept])


def _of_attribute(groupings: Sequence[tuple[int, ...]]) -> Contrasts:
    """Each way to group the values adds the contrasts that the coarser ways lack."""
    ways = sorted(dict.fromkeys([(0,) * len(groupings[0]), *groupings]), key=max)
    sizes: list[int] = []
    for way in ways:
        coarser = sum(size for size, other in zip(sizes, ways, strict=False) if _refines(way, other))
        sizes.append(max(max(way) + 1 - coarser, 0))
    seen = [[_refines(grouping, way) for way in ways] for grouping in groupings]
    return Contrasts(np.array(seen), np.array(sizes, float))


def _refines(fine: tuple[int, ...], coarse: tuple[int, ...]) -> bool:
    return len(set(zip(fine, coarse, strict=True))) == len(set(fine))


def _log_precision(pure: bool) -> PchipInterpolator:
    noises = ((Geometric if pure else Gaussian)(1 / Fraction(part)) for part in np.exp(_LOG_PARTS))
    variances = np.array([variance_of(noise) for noise in noises])
    return PchipInterpolator(_LOG_PARTS, -np.log(np.hypot(variances, LEAST_VARIANCE)))


def _exposure(geography: Geography, name: str) -> Floats:
    """`(levels,)`: the variance of an average area of a level or an overlay, per unit of each level's.

    An area takes some fraction of the error of each node of the tree. Least squares spreads a parent's
    error evenly over alike children, so a level adds only the spread of those fractions among siblings.
    """
    ids, positions = geography.areas_of(name)
    fractions = members_of(positions, len(ids))
    exposures = []
    for level in reversed(geography.levels[1:]):
        siblings = np.bincount(level.parents)
        squares = np.sum(fractions.data**2)
        fractions = fractions @ csr_array((np.ones(len(level)), (np.arange(len(level)), level.parents)))
        fractions.data /= siblings[fractions.indices]
        exposures.append(squares - np.sum(fractions.data**2 * siblings[fractions.indices]))
    exposures.append(np.sum(fractions.data**2))
    return np.maximum(exposures[::-1], 0) / max(len(ids), 1)
