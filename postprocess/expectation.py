"""What the prior expects of each entry of each measured table, before that entry's own answer is weighed.

An area is expected to have its parent's table, scaled to its own total and one-way margins. Those margins
are noisy too. So each is pooled from all the tables that hold it, and shrunk as any count is: a total
towards the area's public size, and a one-way margin towards the parent's mix. An area of the top level
starts from an even table, and so is expected to have independent attributes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.margins import Axis, Margin
from topdown.postprocess.compiled import compiled
from topdown.postprocess.estimate.observed import LEAST_VARIANCE
from topdown.postprocess.pooling import Pooled
from topdown.postprocess.shrinkage import Noisy, posterior

_TINY = 1e-4
"""Nothing is expected to be smaller, because scaling cannot bring back a zero."""
_REWEIGHTINGS = 4
"""Of the rate per unit of hint. An outlier has lost nearly all of its weight by the second."""


@dataclass(frozen=True, eq=False)
class DoubtfulEntries:
    """The entries of one margin that are in doubt in a batch's areas: `(counts,)` each."""

    margin: Margin
    areas: Ints
    entries: Ints
    values: Floats
    variances: Floats
    expected: Floats
    """At first an even share of the parent's entry. `rake` changes it."""

    @staticmethod
    def of(
        margin: Margin,
        estimates: Pooled,
        families: Ints,
        parents: Counts | None,
        is_open: Bools | bool = True,
    ) -> "DoubtfulEntries":
        """It leaves out an only child, what a parent lacks, and what is not open, `(areas, entries)`."""
        if parents:
            above = parents._replace(cells=margin.entries(parents.cells)).dense(families[-1] + 1, margin.size)
            above[np.bincount(families) < 2] = 0
        else:
            above = np.ones((len(families), margin.size), np.int64)
        areas, entries = np.nonzero((above > 0)[families] & is_open)
        values = estimates.means[areas, entries].astype(np.float64)
        variances = np.broadcast_to(estimates.variances, estimates.means.shape)[areas, entries]
        sources = families[areas] * margin.size + entries
        if parents:
            expected = above.ravel()[sources] / np.bincount(sources)[sources]
        else:
            expected = np.maximum(np.bincount(areas, values)[areas] / np.bincount(areas)[areas], _TINY)
        return DoubtfulEntries(
            margin, areas, entries, values, np.maximum(variances, LEAST_VARIANCE), expected
        )

    def slots(self, axis: Axis | None) -> Ints:
        """Each count's place in the flat table `(areas, values of the axis)`. No axis gives the totals."""
        if axis is None:
            return self.areas
        stride = math.prod(self.margin.shape[self.margin.axes.index(axis) + 1 :])
        positions = np.arange(self.margin.size) // stride % len(axis.values)
        return self.areas * len(axis.values) + positions[self.entries]


class Totals(NamedTuple):
    """The totals of the `areas` that are in doubt."""

    areas: Ints
    noisy: Noisy


def rake(tables: Sequence[DoubtfulEntries], families: Ints, hints: Floats, independent: bool) -> Totals:
    """Scale what the tables expect to their totals, and then to each one-way margin.

    A rough pass finds where each area's records lie, so that the second can pass over the noise of the
    other entries. The tables' noise is `independent` unless they are margins of one estimate.
    """
    axes = list(dict.fromkeys(axis for table in tables for axis in table.margin.axes))
    totals, *one_ways = (_Margin.of(tables, axis, len(families), independent) for axis in (None, *axes))
    areas, has_hint = totals.kept, hints[totals.kept] > 0
    factors = [np.ones(len(margin.kept)) for margin in one_ways]
    sizes = np.zeros(len(families))
    for shrunk in (_roughly_shrunk, _shrunk):
        noisy = totals.pooled()
        expected = expected_sizes(hints[areas], np.maximum(noisy.values, 0), families[areas])
        noisy_totals = noisy._replace(expected=np.maximum(expected, _TINY), kinds=has_hint)
        sizes[areas] = shrunk(noisy_totals)
        totals.scale_to(sizes[areas])
        for margin, factor in zip(one_ways, factors, strict=True):
            noisy = margin.pooled()
            # The margin's own answers must not come back as its expectation, so its last scaling is undone.
            expected = np.maximum(margin.with_totals(noisy.expected / factor, sizes), _TINY)
            means = shrunk(noisy._replace(expected=expected))
            factor[:] = means / expected
            margin.scale_to(margin.with_totals(means, sizes))
    return Totals(areas, noisy_totals)


def _shrunk(noisy: Noisy) -> Floats:
    return np.maximum(posterior(noisy).means, _TINY)


def _roughly_shrunk(noisy: Noisy) -> Floats:
    """By linear regression, for counts that may be off their expected values by as much again."""
    spread = noisy.expected + noisy.expected**2
    means = noisy.expected + (noisy.values - noisy.expected) * spread / (spread + noisy.variances)
    return np.maximum(means, noisy.expected * noisy.variances / (spread + noisy.variances))


@dataclass(frozen=True, eq=False)
class _Margin:
    """The totals or a one-way margin, in the tables that hold it. Only the slots `kept` have any count."""

    tables: list[DoubtfulEntries]
    slots: list[Ints]
    """For each table, the number among `kept` of each count's slot."""
    kept: Ints
    areas: Ints
    """Of the slots kept."""
    independent: bool

    @staticmethod
    def of(tables: Sequence[DoubtfulEntries], axis: Axis | None, areas: int, independent: bool) -> "_Margin":
        holding = [table for table in tables if axis is None or axis in table.margin.axes]
        slots, width = [table.slots(axis) for table in holding], len(axis.values) if axis else 1
        used = np.zeros(areas * width, bool)
        for own in slots:
            used[own] = True
        kept, numbers = np.flatnonzero(used), used.cumsum() - 1
        return _Margin(holding, [numbers[own] for own in slots], kept, kept // width, independent)

    def pooled(self) -> Noisy:
        """Each table gives a ratio estimate, in which an entry has little say if it is expected to be far
        below its noise. It is the best linear one if the slot's records fall as expected, but for chance."""
        sums = np.zeros((4, len(self.tables), len(self.kept)))
        for t, (table, slots) in enumerate(zip(self.tables, self.slots, strict=True)):
            _weigh(slots, table.values, table.variances, table.expected, *sums[:, t])
        expected, weighted, seen, noise = np.where(sums[0] > 0, sums, 1)
        precisions = (sums[0] > 0) * weighted / (expected * noise)
        values = np.average(expected * seen / weighted, axis=0, weights=precisions)
        precision = precisions.sum(axis=0) if self.independent else precisions.max(axis=0)
        return Noisy(values, 1 / precision, np.average(expected, axis=0, weights=precisions))

    def with_totals(self, counts: Floats, totals: Floats) -> Floats:
        return np.asarray(counts * totals[self.areas] / np.bincount(self.areas, counts)[self.areas])

    def scale_to(self, counts: Floats) -> None:
        for table, slots in zip(self.tables, self.slots, strict=True):
            ratios = counts / np.maximum(np.bincount(slots, table.expected, len(counts)), _TINY)
            np.maximum(table.expected * ratios[slots], _TINY, out=table.expected)


@compiled
def _weigh(
    slots: Ints,
    values: Floats,
    variances: Floats,
    expected: Floats,
    sums: Floats,
    weighted: Floats,
    seen: Floats,
    noise: Floats,
) -> None:
    """Add up by slot the expected values, and then, with weights, those, the values and their variances."""
    scatter, by_chance = 0.0, _TINY
    for c, mean in enumerate(expected):
        relevance = mean / (variances[c] + mean) ** 2
        scatter += relevance * ((values[c] - mean) ** 2 - variances[c])
        by_chance += relevance * mean
    dispersion = max(scatter / by_chance, 1.0)  # By the method of moments, against a Poisson count's.
    for c, slot in enumerate(slots):
        weight = expected[c] / (variances[c] + dispersion * expected[c])
        sums[slot] += expected[c]
        weighted[slot] += weight * expected[c]
        seen[slot] += weight * values[c]
        noise[slot] += weight * variances[c]


def expected_sizes(hints: Floats, totals: Floats, families: Ints) -> Floats:
    """Each hint times its family's records per unit of hint. Without a hint, the family's mean total.

    Areas far from their expectation, such as a prison with one home, have little weight in that rate.
    """
    means = (np.bincount(families, totals) / np.maximum(np.bincount(families), 1))[families]
    expected, weights = means, (hints > 0).astype(np.float64)
    for _ in range(_REWEIGHTINGS):
        records, units = (np.bincount(families, weights * each)[families] for each in (totals, hints))
        expected = np.divide(hints * records, units, out=means.copy(), where=hints > 0)
        # Cauchy weights, for totals that vary as a Poisson count does and by half their size besides.
        weights = (hints > 0) / (1 + (totals - expected) ** 2 / (1 + expected + expected**2 / 4))
    return expected
