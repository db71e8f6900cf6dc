"""The upward pass: the best linear unbiased estimate of each area from its own subtree."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.margins import Margin
from topdown.postprocess.estimate.crossing import Crossing, answers_of, raked
from topdown.postprocess.estimate.observed import Observed
from topdown.postprocess.estimate.symmetry import Symmetry, inverse_on, span
from topdown.postprocess.groups import combine, distinct_rows, tally

_SLICE_NUMBERS = 400_000
"""Areas are merged in slices of about this many numbers, which stay in the processor's cache."""


class Estimate(NamedTuple):
    """What is known of some areas' tables: `mean` is `(areas, cells)`, and the rest are operators.

    A direction outside the range of `free` is known exactly, from known zeros and invariants. About one
    in the range of `unknown`, nothing has been measured. `covariance` covers the others. All four add up
    over independent areas.
    """

    mean: Floats
    covariance: Floats
    free: Floats
    unknown: Floats

    @staticmethod
    def blank(symmetry: Symmetry, allowed: Bools) -> "Estimate":
        """Nothing known, except that the classes not `allowed`, `(areas, classes)`, are empty."""
        free = symmetry.diagonal(allowed)
        return Estimate(np.zeros((len(allowed), len(symmetry.classes))), np.zeros(free.shape), free, free)

    def of(self, areas: slice | Ints) -> "Estimate":
        return Estimate(*(field[areas] for field in self))

    def guessing(self, symmetry: Symmetry, tables: Floats) -> "Estimate":
        """The same estimate, with a mean that follows `tables` in the directions that are unknown."""
        return self._replace(mean=self.mean + symmetry.apply(span(self.unknown), tables - self.mean))

    def into(self, groups: Ints, size: int) -> "Estimate":
        """The estimates of sums of areas, where area `i` belongs to `groups[i]`."""
        members = tally(groups, np.arange(len(groups)), size, len(groups))
        return Estimate(*(combine(members, field) for field in self))


class Merged(NamedTuple):
    """What the downward pass keeps of the estimates of areas above the lowest level."""

    mean: Floats
    precision: Floats
    covariance: Floats


@dataclass(frozen=True, eq=False)
class Smallest:
    """Smallest areas: the classes `allowed` in them, `(areas, classes)`, their measurements and invariants.

    An estimate is linear in the answers. So a *pool* of areas with the same known zeros and weights is
    estimated at once, from the sums of its answers.
    """

    symmetry: Symmetry
    allowed: Bools
    own: Observed
    exact: Observed

    def into(self, groups: Ints, size: int) -> Estimate:
        """The estimates of sums of the areas, where area `i` belongs to `groups[i]`."""
        sums = _zeros(self.symmetry, size)
        for areas, estimate in self.pools(np.arange(len(groups)), groups):
            _add(sums, estimate, groups[areas])
        return sums

    def pools(self, areas: Ints, groups: Ints) -> Iterator[tuple[Ints, Estimate]]:
        """The estimates of the pools within each group, where `groups[k]` holds the area `areas[k]`.

        They come a slice at a time, in the order of the groups, and with one `k` of each pool.
        """
        keys = np.column_stack([groups, self.allowed[areas], self.own.weights[areas]])
        examples, pools = distinct_rows(keys.astype(">f8"))  # Big-endian bytes sort as the numbers do.
        members = tally(pools, areas, len(examples), len(self.allowed))
        own, exact = (each.pooled(members, areas[examples]) for each in (self.own, self.exact))
        copies = np.bincount(pools)[:, None, None, None]
        for some in _slices(self.symmetry, len(examples)):
            pooled = Smallest(self.symmetry, self.allowed[areas[examples[some]]], own[some], exact[some])
            (mean, *operators), kinds = pooled.by_kind()
            yield examples[some], Estimate(mean, *(copies[some] * each[kinds] for each in operators))

    def by_kind(self) -> tuple[Estimate, Ints]:
        """The estimates, with a mean for each area but operators for each kind, and the areas' kinds."""
        examples, kinds = distinct_rows(np.column_stack([self.allowed, self.own.weights]))
        blank = Estimate.blank(self.symmetry, self.allowed[examples])
        nothing = blank._replace(mean=np.zeros((len(kinds), len(self.symmetry.classes))))
        return merge(self.symmetry, nothing, self.own, self.exact, kinds)[0], kinds


def merge_upper(
    symmetry: Symmetry,
    below: Estimate,
    own: Observed,
    exact: Observed,
    families: Ints,
    crossing: Crossing | None,
) -> tuple[Estimate, Merged]:
    """`merge` for many areas, in little memory. Gives the estimates summed by family, and each area's own."""
    sums = _zeros(symmetry, int(families[-1]) + 1)
    merged = Merged(*(np.empty(each.shape) for each in (below.mean, below.covariance, below.covariance)))
    for some in _slices(symmetry, len(families)):
        estimate, merged.precision[some] = merge(symmetry, below.of(some), own[some], exact[some])
        if crossing:
            guess = raked(crossing.start[some], answers_of(estimate.mean, crossing.margins))
            estimate = estimate.guessing(symmetry, guess)
        merged.mean[some] = estimate.mean
        merged.covariance[some] = estimate.covariance
        _add(sums, estimate, families[some])
    return sums, merged


def merge(
    symmetry: Symmetry, below: Estimate, own: Observed, exact: Observed, kinds: Ints | None = None
) -> tuple[Estimate, Floats]:
    """Combine the sums of the children's estimates with the areas' own measurements and invariants.

    Also returns the precision H, such that (x − mean)ᵀ H (x − mean) is the weighted squared error of
    everything measured in the subtree, for any table x that has the exactly known parts right.
    If the areas are of some `kinds`, the operators that come and go are one for each kind.
    """
    kinds = np.arange(len(below.mean)) if kinds is None else kinds
    examples = np.unique(kinds, return_index=True)[1]
    free = span(below.free)
    allowed = (np.einsum("atkk->ak", free) > 1e-9).take(symmetry.classes, axis=1)[kinds]
    informed = free - span(below.unknown) if below.unknown.any() else free
    inherited = inverse_on(below.covariance, informed)
    start, pull = below.mean, np.zeros_like(below.mean)
    if exact.margins:
        stated = free @ exact.precision(symmetry, exact.weights[examples]) @ free
        fixed = span(stated)
        shift = symmetry.apply(inverse_on(stated, fixed), exact.pull(start, allowed), kinds)
        start = start + shift
        pull = -symmetry.apply(inherited, shift, kinds)
        free = span(free - fixed)
    if informed is not free:
        measured = own.precision(symmetry, np.ones((1, len(own.margins))))
        complete = np.linalg.eigvalsh(measured).min() > 1e-6
        informed = free if complete else span(free @ (measured + informed) @ free)
    precision = own.precision(symmetry, own.weights[examples]) + inherited
    covariance = inverse_on(precision, informed)
    mean = start + symmetry.apply(covariance, pull + own.pull(start, allowed), kinds)
    return Estimate(mean, covariance, free, free - informed), precision


def total_variance(symmetry: Symmetry, covariance: Floats) -> Floats:
    """The variance of each area's total: `(areas,)`."""
    return np.asarray(np.einsum("akl,kl->a", covariance[:, -1], symmetry.scale[-1]))


def entry_variances(symmetry: Symmetry, covariance: Floats, margin: Margin) -> Floats:
    """The variance of each entry of a margin that is measured: `(areas, entries)`."""
    # The diagonal of this product holds each cell's covariance with the entry that it is in.
    by_class = np.einsum("atkk->ak", symmetry.coefficients(covariance @ symmetry.gram(margin)))
    return np.asarray(by_class @ tally(symmetry.classes, margin.index, len(symmetry.examples), margin.size))


def _slices(symmetry: Symmetry, areas: int) -> Iterator[slice]:
    size = 1 + _SLICE_NUMBERS // (len(symmetry.classes) + math.prod(symmetry.shape))
    return (slice(start, start + size) for start in range(0, areas, size))


def _zeros(symmetry: Symmetry, areas: int) -> Estimate:
    mean = np.zeros((areas, len(symmetry.classes)))
    return Estimate(mean, *(np.zeros((areas, *symmetry.shape)) for _ in Estimate._fields[1:]))


def _add(sums: Estimate, estimate: Estimate, groups: Ints) -> None:
    """Add area `i` of the estimate to area `groups[i]` of the sums. The groups are in order."""
    first = int(groups[0])
    stop = int(groups[-1]) + 1
    members = tally(groups - first, np.arange(len(groups)), stop - first, len(groups))
    for total, field in zip(sums, estimate, strict=True):
        combine(members, field, into=total[first:stop])
