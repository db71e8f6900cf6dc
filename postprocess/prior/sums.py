"""The Gaussian half of the posterior: what noisy answers and parents' tables say about single counts.

A *count* is a cell of one area that is not known to be zero. A *sum* is an answer or a parent's cell:
some counts added up, with a value and a variance.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from topdown.common.arrays import Counts, Floats, Ints
from topdown.postprocess.compiled import compiled
from topdown.postprocess.estimate.observed import LEAST_VARIANCE, Observed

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
