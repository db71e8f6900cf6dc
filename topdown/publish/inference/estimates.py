"""The best linear unbiased estimate of a margin in any groups of areas, a batch at a time.

The upward pass estimates each area from its own subtree. The downward pass shares each parent's further
correction among its children, by their covariances. Nothing is rounded or kept from going negative.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Floats, Ints
from topdown.common.scratch import Scratch
from topdown.engine.memory import Measured
from topdown.engine.observing import observe, observe_invariants, smallest
from topdown.geography.batches import Areas, Batch, BatchedGeography
from topdown.pipeline.design import Design
from topdown.postprocess.estimate.observed import Observed
from topdown.postprocess.estimate.symmetry import Symmetry, inverse_on, span
from topdown.postprocess.estimate.upward import Estimate, Smallest, merge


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
            summed = self._smallest(areas).into(areas.families, areas.family_count)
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
            known = self._smallest(areas)
            pulls = _pulls(symmetry, known.into(areas.families, areas.family_count), parents)
            # Only siblings share a correction, so only they are pooled.
            for pairs, own in known.pools(rows, groups * np.int64(areas.family_count) + areas.families[rows]):
                tables = _corrected(symmetry, own, pulls, areas.families[rows[pairs]])
                yield Pooled(areas, rows[pairs], groups[pairs], tables)
        self.advance()

    def _smallest(self, areas: Areas) -> Smallest:
        own = observe(self.design, areas, self.measured.answers(areas.batch))
        return smallest(self.design, self.measured.facts(areas), own)

    def _children(self, batch: Batch) -> list[Batch]:
        return [self.batched.batches[batch.depth + 1][number] for number in batch.children]

    def _observed(self, areas: Areas) -> tuple[Observed, Observed]:
        own = observe(self.design, areas, self.measured.answers(areas.batch))
        return own, observe_invariants(self.design, self.measured.facts(areas))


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
