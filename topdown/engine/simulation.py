"""Seeded trial runs in memory, for experiments, tuning and audits. Their results are never private."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from topdown.common.arrays import Counts, Ints
from topdown.engine.input_bounds import check_input_bounds
from topdown.engine.memory import Measured, postprocess
from topdown.geography.batches import Areas, Batch, BatchedGeography
from topdown.geography.tree import Geography
from topdown.pipeline.design import Design
from topdown.pipeline.rules import Facts
from topdown.privacy.measure import answer, measure, streams
from topdown.release.measurements import Layout
from topdown.release.reader import Release
from topdown.release.ties import borrow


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
        layout, truth = Layout(self.design, self.batched.areas(batch)), [self._truth(batch)]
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
