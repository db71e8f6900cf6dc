"""A margin's unbiased estimates and their standard errors, for any number of groups, a batch at a time.

The upward pass estimates each area from its own subtree. The downward pass shares each parent's further
correction among its children, by their covariances. Nothing is rounded or kept from going negative.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.margins import Margin
from topdown.common.schedule import progress
from topdown.common.scratch import Scratch
from topdown.engine.costs import check_disk
from topdown.engine.driver import Measured, thread_pools
from topdown.engine.observing import observe, observe_invariants, smallest
from topdown.geography.batches import Areas, Batch, BatchedGeography
from topdown.pipeline.design import Design
from topdown.pipeline.moments import unbiased_counts
from topdown.postprocess.estimate.observed import LEAST_VARIANCE, Observed
from topdown.postprocess.estimate.symmetry import Symmetry, inverse_on, span
from topdown.postprocess.estimate.upward import Estimate, Smallest, merge
from topdown.postprocess.groups import sum_rows, tally
from topdown.privacy.mechanisms import RandomisedResponse
from topdown.publish.groups import Groups
from topdown.publish.inference.direct import Direct
from topdown.publish.inference.strata import Tree
from topdown.publish.inference.variances import Joint, noise_variances, settled


@dataclass(frozen=True, eq=False)
class Unbiased:
    """Arrays on disk, with a row for each group."""

    estimates: Floats
    variances: Floats
    representatives: Ints
    excess: Floats | None = None
    """What randomised response adds to each variance, given where the respondents are."""

    @staticmethod
    def of(
        design: Design,
        batched: BatchedGeography,
        measured: Measured,
        groups: Groups,
        margin: Margin,
        folder: Path,
    ) -> "Unbiased":
        """`folder` holds the result for as long as it is used."""
        uneven = isinstance(design.budget.response, RandomisedResponse)
        with thread_pools().limit(limits=1), TemporaryDirectory(dir=folder) as own_folder:
            scratch, noise = Scratch(Path(own_folder)), noise_variances(design)
            direct = Direct.of(design, batched.geography, margin) if design.dealt else None
            with progress("Working out the variances"):
                if direct:
                    own, representatives = direct.variances(groups.members, noise), direct.representatives
                    variances = np.stack([np.nan_to_num(own, posinf=0), np.isinf(own)], axis=1)
                else:
                    tree = Tree.of(design, batched.geography, _respondents(design, batched, measured))
                    joint = Joint(tree, [margin])
                    variances = _zeros(folder / "variances", len(groups), 2, joint.count)
                    joint.add_variances(groups.members, variances)
                    (representatives,) = joint.representatives
            estimates, *excess = _zeros(folder / "estimates", 2 if uneven else 1, len(groups), margin.size)
            with progress("Estimating") as advance:
                if direct:
                    terms = direct.estimates(batched, measured, groups.members, noise, scratch, advance)
                    for rows, tables in terms:
                        _add(estimates, rows, tables)
                else:
                    passes = _Passes(design, batched, measured, scratch, advance)
                    passes.add(groups, margin, estimates, *excess)
        return Unbiased(estimates, variances, representatives, *excess)

    def read(self, rows: slice) -> tuple[Floats, Floats]:
        """The estimates and standard errors, `(groups, entries)`. NaN is what nothing determines."""
        estimates = np.array(self.estimates[rows])
        variances = settled(self.variances[rows])[:, self.representatives]
        exact = variances == 0
        estimates[exact] = np.rint(estimates[exact]) + 0.0  # Counts are whole, and 0 has no sign.
        if self.excess is not None:
            variances[~exact] = np.maximum(variances + self.excess[rows], LEAST_VARIANCE)[~exact]
        estimates[np.isinf(variances)] = variances[np.isinf(variances)] = np.nan
        return estimates, np.sqrt(variances)


@dataclass(frozen=True, eq=False)
class _Passes:
    """`scratch` keeps the upper levels between the passes."""

    design: Design
    batched: BatchedGeography
    measured: Measured
    scratch: Scratch
    advance: Callable[[], object]

    def add(self, groups: Groups, margin: Margin, estimates: Floats, excess: Floats | None = None) -> None:
        """Add the groups' estimates, and their excess variance, to arrays `(groups, entries)`."""
        lowest = len(self.batched.batches) - 1, groups.holders
        depth, holders = groups.coarsest(self.batched.geography) if excess is None else lowest
        sums = tally(np.arange(len(margin.index)), margin.index, len(margin.index), margin.size)
        for top in self.batched.batches[0]:
            if top.children:
                self._upward(top, depth)
            for rows, tables, allowed in self._downward(top, None, depth, holders):
                entries = tables @ sums
                _add(estimates, rows, entries)
                if excess is not None and allowed is not None:
                    _add(excess, rows, _excess(self.design, allowed, entries, sums))

    def _upward(self, batch: Batch, depth: int) -> Estimate:
        """The estimates of the batch's areas from their subtrees, summed by parent."""
        areas = self.batched.areas(batch)
        known: Estimate | Smallest
        if batch.children:
            sums = [self._upward(child, depth) for child in self._children(batch)]
            below = Estimate(*map(np.concatenate, zip(*sums, strict=True)))
            exact = observe_invariants(self.design, self.measured.facts(areas))
            known = merge(self.design.symmetry, below, self._observed(areas), exact)[0]
            if batch.depth <= depth:
                self.scratch.save(batch.key, known)
        else:
            known = smallest(self.design, self.measured.facts(areas), self._observed(areas))
        self.advance()
        return known.into(areas.families, areas.family_count)

    def _downward(
        self, batch: Batch, above: Floats | None, depth: int, holders: csr_array
    ) -> Iterator[tuple[Ints, Floats, Bools | None]]:
        """Some groups, a table to add to each, and the classes that it may hold if it is of smallest areas.

        `above` is the final estimate of the parent batch. `holders` is `(areas at depth, groups)`.
        """
        areas, symmetry = self.batched.areas(batch), self.design.symmetry
        parents = None if above is None else above[areas.parents[0] : areas.parents[-1] + 1]
        if batch.children:
            own = Estimate(*self.scratch.load(batch.key))
            pulls = family_pulls(symmetry, own.into(areas.families, areas.family_count), parents)
            tables = _corrected(symmetry, own, pulls, areas.families)
            if batch.depth == depth:
                rows, groups = holders[batch.start : batch.stop].nonzero()
                yield groups, tables[rows], None
            else:
                for child in self._children(batch):
                    yield from self._downward(child, tables, depth, holders)
            return
        rows, groups = holders[batch.start : batch.stop].nonzero()
        if len(rows):
            known = smallest(self.design, self.measured.facts(areas), self._observed(areas))
            pulls = family_pulls(symmetry, known.into(areas.families, areas.family_count), parents)
            # Only siblings share a correction, so only they are pooled.
            for pairs, own in known.pools(rows, groups * np.int64(areas.family_count) + areas.families[rows]):
                tables = _corrected(symmetry, own, pulls, areas.families[rows[pairs]])
                yield groups[pairs], tables, known.allowed[rows[pairs]]
        self.advance()

    def _children(self, batch: Batch) -> list[Batch]:
        return [self.batched.batches[batch.depth + 1][number] for number in batch.children]

    def _observed(self, areas: Areas) -> Observed:
        return observe(self.design, areas, self.measured.answers(areas.batch))


def family_pulls(symmetry: Symmetry, sums: Estimate, parents: Floats | None) -> list[Floats]:
    """What each child's covariance, and then its unknown directions, multiply to give its correction."""
    if parents is None:
        return []
    gap = parents - sums.mean
    unknown = span(sums.unknown)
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


def _excess(design: Design, allowed: Bools, tables: Floats, sums: csr_array) -> Floats:
    """An unbiased estimate of how far the variances are from those of evenly spread respondents.

    Among n respondents, randomised response gives an entry with a share f of the allowed cells and a
    count of x the further variance (1 / lift − 1)(1 − 2f)(x − nf), which is linear in x.
    """
    response = design.budget.response
    assert response is not None
    allowed = allowed[:, design.symmetry.classes]
    shares = allowed @ sums / np.maximum(allowed.sum(axis=1, keepdims=True), 1)
    surplus = tables - tables.sum(axis=1, keepdims=True) * shares
    inverse_lift = unbiased_counts(response, np.ones((1, 1), np.int64), np.zeros(1, np.int64))
    return np.asarray((inverse_lift - 1) * (1 - 2 * shares) * surplus)


def _respondents(design: Design, batched: BatchedGeography, measured: Measured) -> Ints | None:
    """In the local model, their number in each smallest area."""
    if not design.budget.response:
        return None
    smallest_areas = map(batched.areas, batched.batches[-1])
    return np.concatenate([measured.facts(areas).invariants[:, 0] for areas in smallest_areas])


def _add(sums: Floats, groups: Ints, rows: Floats) -> None:
    if len(groups):
        touched, positions = np.unique(groups, return_inverse=True)
        sums[touched] += sum_rows(rows, positions, len(touched))


def _zeros(path: Path, *shape: int) -> Floats:
    check_disk(path.parent, 8 * math.prod(shape))
    return np.memmap(path, np.float64, "w+", shape=shape) if math.prod(shape) else np.zeros(shape)
