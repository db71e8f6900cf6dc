"""Seeded trial runs in memory, for replicates, experiments, tuning and audits. They are never private."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from topdown.common.arrays import Counts, Ints
from topdown.engine.counting import check_input_bounds
from topdown.engine.driver import Measured, fit_in_memory, postprocess
from topdown.engine.populated import with_populated
from topdown.engine.storage import MemoryStore
from topdown.engine.sum_fitting import sum_tables
from topdown.geography.batches import Areas, Batch, BatchedGeography
from topdown.geography.tree import Geography
from topdown.pipeline.design import Design
from topdown.pipeline.households import member_amounts, member_weights
from topdown.pipeline.rules import Facts
from topdown.privacy.measure import answer, measure, populated, streams
from topdown.privacy.proposal import Draw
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
        if names := design.pipeline.populated:
            flags = populated([truth], geography.areas_of(names[-1])[1])
            geography = with_populated(design.pipeline, geography, flags)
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
        return Measured(
            partial(self._answers, "measurements", {}, seed), self._facts, partial(self._members, seed)
        )

    def run(self, seed: int) -> Counts:
        """The tables of the smallest areas that a run with this seed would publish."""
        return postprocess(self.design, self.batched, self.measured(seed))

    def run_with_sums(
        self, measured: Measured, true_sums: Mapping[str, Counts], seed: int
    ) -> tuple[Counts, dict[str, Counts]]:
        """The tables from what was `measured`, and each sum at its lowest level, by official area.

        `true_sums` are those of the smallest areas, and get the noise of a run with this seed.
        """
        pipeline, batched = self.design.pipeline, self.batched
        draws = measured.draws
        if true_sums:
            draws["sums"] = partial(self._answers, "sums", self._centred(true_sums), seed)
        store = MemoryStore(self.design, batched, draws, measured.facts)
        counts, sums = fit_in_memory(store), {}
        for name in true_sums:
            depth = pipeline.sums[name].depth(pipeline.levels)
            official, parts = batched.geography.official(depth)[1], []
            for batch in batched.batches[depth]:
                own = sum_tables(store, store.areas(batch))[name]
                parts.append(own._replace(areas=own.areas + official[batch.start]))
            sums[name] = Counts.join(parts)
        return counts, sums

    def _truth(self, batch: Batch) -> Counts:
        return self.levels[batch.depth].between(batch.start, batch.stop)

    def _centred(self, true_sums: Mapping[str, Counts]) -> dict[tuple[str, int], Counts]:
        """What the kernel would add noise to, for each sum and measured depth."""
        pipeline, tables = self.design.pipeline, {}
        for depth in range(len(pipeline.levels)):
            for query in self.design.budget.queries("sums", depth):
                assert query.amount
                counts = pipeline.sums[query.name].entries(pipeline.cells, self.levels[-1])
                centres = counts._replace(counts=-query.amount.centre * counts.counts)
                table = Counts.join([true_sums[query.name], centres])
                tables[query.name, depth] = table.into(self.batched.geography.ancestors(depth))
        return tables

    def _answers(
        self, draw: Draw, centred: Mapping[tuple[str, int], Counts], seed: int, batch: Batch
    ) -> Ints:
        layout = MeasurementLayout(self.design, self.batched.areas(batch), draw=draw)
        randomness, noisy = streams(seed, draw, batch.depth, batch.start, layout.queries), []
        counts = [self._truth(batch)]
        for query, stream, mask in zip(layout.queries, randomness, layout.masks, strict=True):
            if query.amount:
                exact = centred[query.name, batch.depth].between(batch.start, batch.stop)
                noisy.append(query.noise.draw(exact.dense(len(batch), query.margin.size), stream))
            else:
                noisy.append(measure(counts, len(batch), query, stream, mask))
        return layout.dense(noisy)

    def _members(self, seed: int, batch: Batch) -> Ints:
        """The truth holds no more than its top codes say."""
        pipeline, truth = self.design.pipeline, self._truth(batch)
        weights = member_weights(pipeline, truth.cells)[0].T
        tables = {
            (amount.name, batch.depth): Counts(
                truth.areas + batch.start, 0 * truth.cells, truth.counts * each
            )
            for amount, each in zip(member_amounts(pipeline).values(), weights, strict=True)
        }
        return self._answers("members", tables, seed, batch)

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


def spread_sums(
    design: Design, geography: Geography, sums: Mapping[str, Counts], counts: Counts
) -> dict[str, Counts]:
    """Published sums as a truth for `Simulator.run_with_sums`: each is shared evenly among its records.

    `sums` are at their lowest levels, by official area, and `counts` is the table of the smallest areas.
    """
    pipeline, spread = design.pipeline, {}
    for name, each in pipeline.sums.items():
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
