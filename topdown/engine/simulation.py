"""Seeded noise, and trial runs in memory for experiments, tuning and audits. They are never private."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from topdown.common.arrays import Counts, Ints
from topdown.engine.counting import check_input_bounds
from topdown.engine.driver import Measured, postprocess
from topdown.engine.populated import with_populated
from topdown.geography.batches import Areas, Batch, BatchedGeography
from topdown.geography.tree import Geography
from topdown.pipeline.design import Design
from topdown.pipeline.households import member_amounts, member_weights
from topdown.pipeline.rules import Facts
from topdown.privacy.measure import answer, measure, populated, streams
from topdown.privacy.proposal import Draw
from topdown.release.borrowing import borrow
from topdown.release.measurements import MeasurementLayout
from topdown.release.parts import Tables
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
        answers = partial(self._answers, seed)
        return Measured(partial(answers, "measurements"), self._facts, partial(answers, "members"))

    def run(self, seed: int) -> Counts:
        """The tables of the smallest areas that a run with this seed would publish."""
        return postprocess(self.design, self.batched, self.measured(seed))

    def _truth(self, batch: Batch) -> Counts:
        return self.levels[batch.depth].between(batch.start, batch.stop)

    def _answers(self, seed: int, draw: Draw, batch: Batch) -> Ints:
        return seeded_answers(self.design, self.batched.areas(batch), draw, seed, self._truth(batch), {})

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


def seeded_answers(design: Design, areas: Areas, draw: Draw, seed: int, truth: Counts, sums: Tables) -> Ints:
    """What a run with this seed would store of a batch. `sums` are the centred truth of a draw of those."""
    batch, layout = areas.batch, MeasurementLayout(design, areas, draw=draw)
    amounts = _true_members(design, truth) if draw == "members" else sums
    randomness, noisy = streams(seed, draw, batch.depth, batch.start, layout.queries), []
    for query, stream, mask in zip(layout.queries, randomness, layout.masks, strict=True):
        if query.amount:
            noisy.append(query.noise.draw(amounts[query.name].dense(len(batch), query.margin.size), stream))
        else:
            noisy.append(measure([truth], len(batch), query, stream, mask))
    return layout.dense(noisy, narrow=draw == "measurements")


def _true_members(design: Design, truth: Counts) -> Tables:
    """The `member_counts` of households that hold no more than their top codes say."""
    weights = member_weights(design.pipeline, truth.cells)[0].T
    return {
        amount.name: Counts(truth.areas, np.zeros_like(truth.cells), truth.counts * each)
        for amount, each in zip(member_amounts(design.pipeline).values(), weights, strict=True)
    }
