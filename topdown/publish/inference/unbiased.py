"""A margin's unbiased estimates and their standard errors, for any number of groups."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Floats, Ints
from topdown.common.margins import Margin
from topdown.common.schedule import progress
from topdown.common.scratch import Scratch
from topdown.engine.costs import check_disk
from topdown.engine.memory import Measured, thread_pools
from topdown.engine.observing import allowed_classes
from topdown.geography.batches import BatchedGeography
from topdown.pipeline.design import Design
from topdown.postprocess.estimate.observed import LEAST_VARIANCE
from topdown.postprocess.groups import sum_rows, tally
from topdown.privacy.mechanisms import RandomisedResponse
from topdown.publish.groups import Groups
from topdown.publish.inference.direct import Direct
from topdown.publish.inference.entries import Entries
from topdown.publish.inference.estimates import Estimator, Pooled
from topdown.publish.inference.strata import Tree
from topdown.publish.inference.variances import add_variances, noise_variances, settled


@dataclass(frozen=True, eq=False)
class Unbiased:
    """Arrays on disk, with a row for each group."""

    estimates: Floats
    variances: Floats
    representatives: Ints
    excess: Floats | None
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
        with thread_pools().limit(limits=1), TemporaryDirectory(dir=folder) as scratch:
            with progress("Working out the variances"):
                variances, representatives = _variances(design, batched, measured, groups, margin, folder)
            uneven = isinstance(design.budget.response, RandomisedResponse)
            check_disk(folder, 8 * len(groups) * (1 + uneven) * margin.size)
            estimates = _zeros(folder / "estimates", len(groups), margin.size)
            excess = _zeros(folder / "excess", len(groups), margin.size) if uneven else None
            with progress("Estimating") as advance:
                estimating = _Estimating(design, batched, measured, Scratch(Path(scratch)), advance)
                estimating.add(groups, margin, estimates, excess)
        return Unbiased(estimates, variances, representatives, excess)

    def read(self, rows: slice) -> tuple[Floats, Floats]:
        """The estimates and standard errors, `(groups, entries)`. NaN is what nothing determines."""
        estimates, variances = (
            np.array(self.estimates[rows]),
            settled(self.variances[rows])[:, self.representatives],
        )
        exact = variances == 0
        estimates[exact] = np.rint(estimates[exact]) + 0.0  # Counts are whole, and 0 has no sign.
        if self.excess is not None:
            variances[~exact] = np.maximum(variances + self.excess[rows], LEAST_VARIANCE)[~exact]
        estimates[np.isinf(variances)] = variances[np.isinf(variances)] = np.nan
        return estimates, np.sqrt(variances)


def smallest_totals(
    design: Design, batched: BatchedGeography, measured: Measured, scratch: Scratch
) -> Floats:
    """The unbiased estimate of each smallest area's total."""
    groups = Groups.named(batched.geography, design.pipeline.levels[-1])
    totals = np.zeros((len(groups), 1))
    with thread_pools().limit(limits=1):
        _Estimating(design, batched, measured, scratch).add(groups, design.pipeline.cells.margin([]), totals)
    return totals[:, 0]


@dataclass(frozen=True, eq=False)
class _Estimating:
    design: Design
    batched: BatchedGeography
    measured: Measured
    scratch: Scratch
    advance: Callable[[], object] = lambda: None

    def add(self, groups: Groups, margin: Margin, estimates: Floats, excess: Floats | None = None) -> None:
        """Add the groups' estimates, and their excess variance, to arrays `(groups, entries)`."""
        design, batched, geography = self.design, self.batched, self.batched.geography
        if design.dealt:
            terms = Direct.of(design, geography, margin).estimates(
                batched, self.measured, groups.members, noise_variances(design), self.scratch, self.advance
            )
            for rows, tables in terms:
                _add(estimates, rows, tables)
            return
        lowest = len(batched.batches) - 1, groups.members.T.tocsr()
        depth, holders = groups.coarsest(geography) if excess is None else lowest
        sums = tally(np.arange(len(margin.index)), margin.index, len(margin.index), margin.size)
        for pooled in Estimator(design, batched, self.measured, depth, holders, self.scratch, self.advance):
            tables = pooled.tables @ sums
            _add(estimates, pooled.groups, tables)
            if excess is not None:
                _add(excess, pooled.groups, _excess(design, pooled, tables, sums))


def _variances(
    design: Design,
    batched: BatchedGeography,
    measured: Measured,
    groups: Groups,
    margin: Margin,
    folder: Path,
) -> tuple[Floats, Ints]:
    """`(groups, 2 layers, representatives)`, and the representative of each entry."""
    if design.dealt:
        direct = Direct.of(design, batched.geography, margin)
        own = direct.variances(groups.members, noise_variances(design))
        return np.stack([np.nan_to_num(own, posinf=0), np.isinf(own)], axis=1), direct.representatives
    entries = Entries.of(design, [margin])
    check_disk(folder, 16 * len(groups) * entries.count)
    variances = _zeros(folder / "variances", len(groups), 2, entries.count)
    respondents = _respondents(batched, measured) if design.budget.response else None
    add_variances(Tree.of(design, batched.geography, respondents), entries, groups, variances)
    return variances, entries.representatives[0]


def _excess(design: Design, pooled: Pooled, tables: Floats, sums: csr_array) -> Floats:
    """An unbiased estimate of how far the variances are from those of evenly spread respondents.

    Among n respondents, randomised response gives an entry with a share f of the allowed cells and a
    count of x the further variance (1 / lift − 1)(1 − 2f)(x − nf), which is linear in x.
    """
    response = design.budget.response
    assert response is not None
    allowed = allowed_classes(design, pooled.areas)[pooled.examples][:, design.symmetry.classes]
    shares = allowed @ sums / np.maximum(allowed.sum(axis=1, keepdims=True), 1)
    surplus = tables - tables.sum(axis=1, keepdims=True) * shares
    inverse_lift = response.unbiased(np.ones((1, 1), np.int64), np.zeros(1, np.int64))
    return np.asarray((inverse_lift - 1) * (1 - 2 * shares) * surplus)


def _respondents(batched: BatchedGeography, measured: Measured) -> Ints:
    return np.concatenate(
        [measured.facts(batched.areas(batch)).invariants[:, 0] for batch in batched.batches[-1]]
    )


def _add(sums: Floats, groups: Ints, rows: Floats) -> None:
    if len(groups):
        touched, positions = np.unique(groups, return_inverse=True)
        sums[touched] += sum_rows(rows, positions, len(touched))


def _zeros(path: Path, *shape: int) -> Floats:
    return np.memmap(path, np.float64, "w+", shape=shape) if math.prod(shape) else np.zeros(shape)
