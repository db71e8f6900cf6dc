"""Seeded trial runs in memory, for experiments, tuning and audits. Their results are never private."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from topdown.common.arrays import Counts, Ints
from topdown.engine.counting import check_input_bounds
from topdown.engine.driver import Measured, postprocess
from topdown.engine.sum_fitting import SumFit
from topdown.geography.batches import Areas, Batch, BatchedGeography
from topdown.geography.tree import Geography
from topdown.pipeline.design import Design
from topdown.pipeline.rules import Facts
from topdown.privacy.measure import answer, measure, streams
from topdown.release.borrowing import borrow
from topdown.release.measurements import MeasurementLayout
from topdown.release.reader import Release


@dataclass(frozen=True, eq=False)
class Simulator:
    design: Design
    batched: BatchedGeography
    levels: tuple[Counts, ...]
    """The true tables of each measured level."""
    borrowed: Counts

    @staticmethod
    def of(
        design: Design, geography: Geography, truth: Counts, sources: Sequence[Release] | None = None
    ) -> "Simulator":
        """Raises a `UserError` where a run would, for the design or for input that breaks a constraint.

        `sources` stand in for the earlier releases behind the borrowed counts.
        """
        batched, rules = design.batched(geography), design.rules
        for batch in batched.batches[-1]:
            check_input_bounds(truth.between(batch.start, batch.stop), batched.areas(batch), rules, "input")
        levels = [truth]
        for level in reversed(geography.levels[1:]):
            levels.insert(0, levels[0].into(level.parents))
        if sources is None:
            sources = [Release.open(each.release) for each in rules.borrowed]
        return Simulator(
            design, batched, tuple(levels), Counts.join(list(borrow(rules, geography, sources))).summed()
        )

    def measured(self, seed: int) -> Measured:
        """What a run with this seed would store."""
        return Measured(partial(self._answers, seed), self._facts)

    def run(self, seed: int) -> Counts:
        """The tables of the smallest areas that a run with this seed would publish."""
        return postprocess(self.design, self.batched, self.measured(seed))

    def _truth(self, batch: Batch) -> Counts:
        return self.levels[batch.depth].between(batch.start, batch.stop)

    def _answers(self, seed: int, batch: Batch) -> Ints:
        layout, truth = MeasurementLayout(self.design, self.batched.areas(batch)), [self._truth(batch)]
        randomness = streams(seed, "measurements", batch.depth, batch.start, layout.queries)
        draws = zip(layout.queries, randomness, layout.masks, strict=True)
        return layout.dense([measure(truth, len(batch), *each) for each in draws])

    def _facts(self, areas: Areas) -> Facts:
        batch, rules = areas.batch, self.design.rules
        margins = rules.invariants[batch.depth].values()
        invariants = _side_by_side(
            batch, (answer([self._truth(batch)], len(batch), each) for each in margins)
        )
        if batch.children:
            return Facts(areas, invariants, invariants[:, :0])
        size = sum(each.size for each in rules.borrowed)
        borrowed = self.borrowed.between(batch.start, batch.stop).dense(len(batch), size)
        return Facts(areas, invariants, borrowed)


def _side_by_side(batch: Batch, answers: Iterable[Ints]) -> Ints:
    return np.hstack([np.zeros((len(batch), 0), np.int64), *answers])


# JOINED: Seeded trial runs of the sums in memory. Their results are never private.
# JOINED:
# JOINED: A sum is a table `(areas, entries of its margin)` of whole units.


def simulate_sums(
    design: Design,
    batched: BatchedGeography,
    true_sums: Mapping[str, Counts],
    truth: Counts,
    published: Counts,
    seed: int,
) -> dict[str, Counts]:
    """Each sum at its lowest level, as a run with this seed would publish it, by official area.

    `true_sums`, the true table and the table that the run `published` are those of the smallest areas.
    """
    pipeline, geography = design.pipeline, batched.geography
    declared, fit, published = pipeline.sums or {}, SumFit(design, _Memory()), published.summed()
    centred = _centred(design, geography, true_sums, truth)
    for batch in reversed(batched.all) if declared else ():
        smallest = None if batch.children else published.between(batch.start, batch.stop)
        fit.upward(batched.areas(batch), smallest, _measure(design, centred, batch, seed))
    parts: dict[str, list[Counts]] = {name: [] for name in declared}
    for depth, batches in enumerate(batched.batches if declared else ()):
        official = geography.official(depth)[1]
        for batch in batches:
            for name, sums in fit.downward(batched.areas(batch)).items():
                if depth == declared[name].depth(pipeline.levels):
                    parts[name].append(sums._replace(areas=sums.areas + official[batch.start]))
    return {name: Counts.join(own) for name, own in parts.items()}


def spread_sums(
    design: Design, geography: Geography, sums: Mapping[str, Counts], counts: Counts
) -> dict[str, Counts]:
    """Published sums as a truth for `simulate_sums`: each is shared evenly among its records.

    `sums` are at their lowest levels, by official area, and `counts` is the table of the smallest areas.
    """
    pipeline, spread = design.pipeline, {}
    for name, each in (pipeline.sums or {}).items():
        own, size = each.entries(pipeline.cells, counts).summed(), pipeline.cells.margin(each.by).size
        official = geography.areas_of(pipeline.levels[each.depth(pipeline.levels)])[1].astype(np.int64)
        entries, firsts, rows = np.unique(
            official[own.areas] * size + own.cells, return_index=True, return_inverse=True
        )
        totals = np.zeros(len(entries), np.int64)
        totals[np.searchsorted(entries, sums[name].areas * size + sums[name].cells)] = sums[name].counts
        means, left = np.divmod(totals, np.bincount(rows, own.counts, len(entries)).astype(np.int64))
        shares = means[rows] * own.counts
        shares[firsts] += left
        spread[name] = own._replace(counts=shares)
    return spread


@dataclass(frozen=True)
class _Memory:
    arrays: dict[str, Sequence[NDArray[Any]]] = field(default_factory=dict)

    def save(self, name: str, arrays: Sequence[NDArray[Any]]) -> None:
        self.arrays[name] = arrays

    def load(self, name: str) -> Sequence[NDArray[Any]]:
        return self.arrays[name]


def _centred(
    design: Design, geography: Geography, true_sums: Mapping[str, Counts], truth: Counts
) -> dict[tuple[str, int], Counts]:
    """What the kernel would add noise to, for each sum and measured depth."""
    pipeline, tables = design.pipeline, {}
    for depth, queries in enumerate(design.budget.sums):
        for query in queries:
            assert pipeline.sums and query.amount
            counts = pipeline.sums[query.name].entries(pipeline.cells, truth)
            centres = counts._replace(counts=-query.amount.centre * counts.counts)
            table = Counts.join([true_sums[query.name], centres])
            tables[query.name, depth] = table.into(geography.ancestors(depth))
    return tables


def _measure(
    design: Design, centred: Mapping[tuple[str, int], Counts], batch: Batch, seed: int
) -> list[Ints]:
    queries, noisy = design.budget.sums[batch.depth], []
    for query, stream in zip(queries, streams(seed, "sums", batch.depth, batch.start, queries), strict=True):
        exact = centred[query.name, batch.depth].between(batch.start, batch.stop)
        noisy.append(query.noise.draw(exact.dense(len(batch), query.margin.size), stream))
    return noisy
