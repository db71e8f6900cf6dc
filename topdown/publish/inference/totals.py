"""The unbiased estimate of every smallest area's total, as two of the driver's passes.

All the cells of a class are alike to least squares, so the classes' sums are estimated apart from the
contrasts within them, and a total needs only those sums. The redistricting file has 16, for 2,016 cells.
Here a *table* is those sums, each divided by the root of its class's size. Where records are dealt, it is
the total alone, from each query's sum, as in `direct`.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.margins import Margin
from topdown.engine.observing import allowed_classes, observe
from topdown.engine.storage import BatchStore
from topdown.geography.batches import Batch
from topdown.pipeline.design import Design
from topdown.pipeline.moments import variance_of
from topdown.pipeline.rules import Facts
from topdown.postprocess.compiled import compiled
from topdown.postprocess.estimate.observed import Observed
from topdown.postprocess.estimate.symmetry import Layout, Symmetry
from topdown.postprocess.estimate.upward import Estimate, Smallest, merge
from topdown.postprocess.groups import combine, narrow_or_float, sum_rows, tally
from topdown.publish.inference.direct import structural_zeros
from topdown.publish.inference.unbiased import family_pulls


@dataclass(frozen=True, eq=False)
class _ByClass(Observed):
    """`values` are Σ weight Qᵀ answers, `(areas, classes)`, and `grams` each query's operator QᵀQ."""

    grams: Floats

    @staticmethod
    def summing(design: Design, observed: Observed, allowed: Bools) -> "_ByClass":
        """Only the classes that are `allowed` in an area get a value."""
        starts, columns, factors, grams = _terms(design, observed.margins)
        values = np.zeros(allowed.shape)
        _add_up(narrow_or_float(observed.values), observed.weights, allowed, starts, columns, factors, values)
        return _ByClass(observed.margins, values, observed.weights, grams)

    def precision(self, symmetry: Symmetry | None = None, weights: Floats | None = None) -> Floats:
        return np.tensordot(self.weights if weights is None else weights, self.grams, 1)

    def pull(self, tables: Floats, allowed: Bools) -> Floats:
        fitted = np.einsum("atkl,al->ak", self.precision(), tables) if tables.any() else 0
        return np.asarray((self.values - fitted) * allowed)


def gather_totals(store: BatchStore, facts: Facts, answers: Ints) -> None:
    """Estimate a batch's areas from their subtrees, after its children. Areas of one kind share operators."""
    design, areas, batch = store.design, facts.areas, facts.areas.batch
    symmetry = _no_symmetry(len(_roots(design)))
    if design.dealt:
        queries = design.budget.levels[batch.depth]
        noisy = Observed.of([q.margin for q in queries], answers, [variance_of(q.noise) for q in queries])
    else:
        noisy = observe(design, areas, answers)
    margins = list(design.rules.invariants[batch.depth].values())
    allowed = np.ones((len(areas), len(symmetry.classes)), bool)
    if not (batch.children or design.dealt):
        allowed = allowed_classes(design, areas)
    own = _ByClass.summing(design, noisy, allowed)
    exact = _ByClass.summing(design, Observed.of(margins, facts.invariants, [1.0] * len(margins)), allowed)
    if batch.children:
        parts = [store.work.load(f"unbiased-families-{key}") for key in batch.child_keys]
        below = Estimate(*map(np.concatenate, zip(*parts, strict=True)))
        estimate, kinds = merge(symmetry, below, own, exact)[0], np.arange(len(areas))
    else:
        estimate, kinds = Smallest(symmetry, allowed, own, exact).by_kind()
    members = tally(areas.families, kinds, areas.family_count, len(estimate.free))
    sums = [combine(members, operators) for operators in estimate[1:]]
    store.work.save(f"unbiased-{batch.key}", [kinds, estimate.mean, estimate.covariance, estimate.unknown])
    store.work.save(
        f"unbiased-families-{batch.key}", [sum_rows(estimate.mean, areas.families, areas.family_count), *sums]
    )


def is_gathered(store: BatchStore, batch: Batch) -> bool:
    return store.work.has(f"unbiased-families-{batch.key}")


def share_totals(store: BatchStore, batch: Batch) -> Floats | None:
    """Correct a batch's estimates by their parents'. Returns the totals, if these are smallest areas."""
    areas, roots, work = store.areas(batch), _roots(store.design), store.work
    kinds, tables, *operators = work.load(f"unbiased-{batch.key}")
    if batch.depth:
        parents = work.load(f"unbiased-final-{batch.parent_key}")[0][areas.parents[0] : areas.parents[-1] + 1]
        sums = Estimate(*work.load(f"unbiased-families-{batch.key}"))
        symmetry = _no_symmetry(len(roots))
        for each, pull in zip(operators, family_pulls(symmetry, sums, parents), strict=False):
            tables = tables + symmetry.apply(each, pull[areas.families], kinds)
    if not batch.children:
        return np.asarray(tables @ roots)
    work.save(f"unbiased-final-{batch.key}", [tables])
    return None


def _roots(design: Design) -> Floats:
    """What a table is multiplied by to give its total."""
    return np.ones(1) if design.dealt else np.sqrt(np.bincount(design.symmetry.classes))


@lru_cache(maxsize=64)
def _terms(design: Design, margins: tuple[Margin, ...]) -> tuple[Ints, NDArray[np.uint64], Floats, Floats]:
    """For each query and then class, where its `columns` of the answers start, and the factor of them all.

    Also each query's operator QᵀQ.
    """
    roots, first = _roots(design), 0
    starts = [0]
    columns: list[Ints] = [np.zeros(0, np.int64)]
    factors, grams = np.zeros((len(margins), len(roots))), np.zeros((len(margins), 1, len(roots), len(roots)))
    for q, margin in enumerate(margins):
        if design.dealt:
            possible = ~structural_zeros(design, margin)
            query = csr_array(possible[None] / possible.sum())
        else:
            cells = tally(design.symmetry.classes, margin.index, len(roots), margin.size)
            query = csr_array(cells / roots[:, None])
        starts += (starts[-1] + query.indptr[1:]).tolist()
        columns.append(first + query.indices)
        factors[q] = query.max(axis=1).toarray().ravel()
        grams[q] = (query @ query.T).toarray()
        first += margin.size
    return np.array(starts), np.concatenate(columns).astype(np.uint64), factors, grams


@compiled
def _add_up(
    answers: NDArray[Any],
    weights: Floats,
    allowed: Bools,
    starts: Ints,
    columns: NDArray[np.uint64],
    factors: Floats,
    sums: Floats,
) -> None:
    """Add Σ weight Qᵀ answers. SciPy would transpose the answers, which takes far longer."""
    for i in range(len(sums)):
        for q in range(len(factors)):
            for k in range(sums.shape[1]):
                if allowed[i, k]:
                    row, total = q * sums.shape[1] + k, 0
                    for j in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
                        total += answers[i, columns[j]]
                    sums[i, k] += weights[i, q] * factors[q, k] * total


def _no_symmetry(size: int) -> Symmetry:
    """That of so many cells, each of which is a class of its own."""
    cells = np.arange(size)
    layout = Layout(cells[None], cells, np.zeros_like(cells), np.full(size, size))
    return Symmetry(
        cells, cells, (frozenset(),), cells[None], np.ones((1, size, size)), np.ones((1, 1)), layout
    )
