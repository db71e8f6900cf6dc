"""The best linear unbiased estimate of a margin in any groups of areas, a batch at a time.

The upward pass estimates each area from its own subtree. The downward pass shares each parent's further
correction among its children, by their covariances. Nothing is rounded or kept from going negative.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.scratch import Scratch
from topdown.engine.memory import Measured
from topdown.engine.observing import allowed_classes, observe, observe_invariants
from topdown.geography.batches import Areas, Batch, BatchedGeography
from topdown.pipeline.design import Design
from topdown.postprocess.estimate.observed import Observed
from topdown.postprocess.estimate.symmetry import Symmetry, inverse_on, span
from topdown.postprocess.estimate.upward import Estimate, merge
from topdown.postprocess.fit.evidence import distinct_rows
from topdown.publish.inference.kinds import combine, distinct, tally

_SLICE_NUMBERS = 200_000


@dataclass(frozen=True, eq=False)
class Pooled:
    """Estimated `tables`, `(rows, cells)`. Row `i` adds to `groups[i]`, and is a sum of alike areas of
    the batch `areas`, one of which is `examples[i]`."""

    areas: Areas
    examples: Ints
    groups: Ints
    tables: Floats


@dataclass(frozen=True, eq=False)
class Estimator:
    """`holders` is `(areas at depth, groups)`. `scratch` keeps the upper levels between the passes."""

    design: Design
    batched: BatchedGeography
    measured: Measured
    depth: int
    holders: csr_array
    scratch: Scratch
    advance: Callable[[], object] = lambda: None

    def __iter__(self) -> Iterator[Pooled]:
        for batch in self.batched.batches[0]:
            if batch.children:
                self._upward(batch)
            yield from self._downward(batch, None)

    def _upward(self, batch: Batch) -> Estimate:
        """The estimates of the batch's areas from their subtrees, summed by parent."""
        areas, symmetry = self.batched.areas(batch), self.design.symmetry
        if batch.children:
            sums = [self._upward(child) for child in self._children(batch)]
            below = Estimate(*map(np.concatenate, zip(*sums, strict=True)))
            own = merge(symmetry, below, *self._observed(areas))[0]
            if batch.depth <= self.depth:
                self.scratch.save(batch.key, own)
            summed = own.into(areas.families, areas.family_count)
        else:
            summed = _Smallest.of(self.design, areas, *self._observed(areas)).by_family()
        self.advance()
        return summed

    def _downward(self, batch: Batch, above: Floats | None) -> Iterator[Pooled]:
        """`above` is the final estimate of the parent batch."""
        areas, symmetry = self.batched.areas(batch), self.design.symmetry
        parents = None if above is None else above[areas.parents[0] : areas.parents[-1] + 1]
        if not batch.children:
            yield from self._downward_smallest(areas, parents)
            return
        own = Estimate(*self.scratch.load(batch.key))
        pulls = _pulls(symmetry, own.into(areas.families, areas.family_count), parents)
        tables = _corrected(symmetry, own, pulls, areas.families)
        if batch.depth == self.depth:
            rows, groups = self.holders[batch.start : batch.stop].nonzero()
            yield Pooled(areas, rows, groups, tables[rows])
        else:
            for child in self._children(batch):
                yield from self._downward(child, tables)

    def _downward_smallest(self, areas: Areas, parents: Floats | None) -> Iterator[Pooled]:
        rows, groups = self.holders[areas.batch.start : areas.batch.stop].nonzero()
        if len(rows):
            symmetry = self.design.symmetry
            smallest = _Smallest.of(self.design, areas, *self._observed(areas))
            pulls = _pulls(symmetry, smallest.by_family(), parents)
            for pairs, own in smallest.pools(rows, groups):
                tables = _corrected(symmetry, own, pulls, areas.families[rows[pairs]])
                yield Pooled(areas, rows[pairs], groups[pairs], tables)
        self.advance()

    def _children(self, batch: Batch) -> list[Batch]:
        return [self.batched.batches[batch.depth + 1][number] for number in batch.children]

    def _observed(self, areas: Areas) -> tuple[Observed, Observed]:
        own = observe(self.design, areas, self.measured.answers(areas.batch))
        return own, observe_invariants(self.design, self.measured.facts(areas))


@dataclass(frozen=True, eq=False)
class _Smallest:
    """A batch of smallest areas. Siblings with the same zeros and weights are of one of the `kinds`.

    An estimate is linear in the answers, so the sum of such siblings is estimated from their sums.
    """

    symmetry: Symmetry
    areas: Areas
    own: Observed
    exact: Observed
    allowed: Bools
    kinds: Ints

    @staticmethod
    def of(design: Design, areas: Areas, own: Observed, exact: Observed) -> "_Smallest":
        allowed = allowed_classes(design, areas)
        kinds = distinct_rows(np.column_stack([areas.families, allowed, own.weights]))[1]
        return _Smallest(design.symmetry, areas, own, exact, allowed, kinds)

    def pools(self, rows: Ints, groups: Ints) -> Iterator[tuple[Ints, Estimate]]:
        """The sums of alike areas `rows` that are in the same `groups`, and the first pair of each."""
        examples, pools = distinct(groups * np.int64(len(self.areas)) + self.kinds[rows])
        members = tally(pools, rows, len(examples), len(self.areas))
        size = 1 + _SLICE_NUMBERS // (len(self.symmetry.classes) + int(np.prod(self.symmetry.shape)))
        for start in range(0, len(examples), size):
            pairs, some = examples[start : start + size], members[start : start + size]
            first, copies = rows[pairs], some.sum(axis=1)[:, None, None, None]
            own, exact = (
                Observed(each.margins, combine(some, each.values), each.weights[first])
                for each in (self.own, self.exact)
            )
            one = merge(self.symmetry, Estimate.blank(self.symmetry, self.allowed[first]), own, exact)[0]
            yield pairs, Estimate(one.mean, *(copies * operators for operators in one[1:]))

    def by_family(self) -> Estimate:
        families, count = self.areas.families, self.areas.family_count
        sums = Estimate(*map(np.array, Estimate.blank(self.symmetry, self.allowed[:count] & False)))
        for rows, own in self.pools(np.arange(len(families)), families):
            first, last = families[rows[[0, -1]]]
            for total, part in zip(sums, own.into(families[rows] - first, last - first + 1), strict=True):
                total[first : last + 1] += part
        return sums


def _pulls(symmetry: Symmetry, sums: Estimate, parents: Floats | None) -> list[Floats]:
    """What each child's covariance, and then its unknown directions, multiply to give its correction."""
    if parents is None:
        return []
    gap, unknown = parents - sums.mean, span(sums.unknown)
    pull = symmetry.apply(inverse_on(sums.covariance, span(sums.free) - unknown), gap)
    if not unknown.any():
        return [pull]
    left = gap - symmetry.apply(sums.covariance, pull)
    return [pull, symmetry.apply(inverse_on(sums.unknown, unknown), left)]


def _corrected(symmetry: Symmetry, own: Estimate, pulls: list[Floats], families: Ints) -> Floats:
    tables = own.mean
    for operators, pull in zip((own.covariance, own.unknown), pulls, strict=False):
        tables = tables + symmetry.apply(operators, pull[families])
    return tables
