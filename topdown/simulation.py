"""Seeded trial runs in memory, for experiments, tuning and audits. Their results are never private."""

from dataclasses import dataclass

import numpy as np

from topdown.arrays import Counts, Ints
from topdown.batches import Areas, Atlas, Batch
from topdown.design import Design
from topdown.engine.memory import Measured, postprocess
from topdown.geography.tree import Geography
from topdown.pipeline.model import Pipeline
from topdown.privacy.measure import answer, measure, measure_medians
from topdown.privacy.records import read_records
from topdown.privacy.truth import check_promises
from topdown.release.reader import Release
from topdown.release.ties import borrow
from topdown.rules import Facts


def read_truth(pipeline: Pipeline, geography: Geography) -> Counts:
    """The whole confidential input, sorted, with areas as rows of the geography."""
    return Counts.join([chunk.summed() for chunk in read_records(pipeline, geography)]).summed()


@dataclass(frozen=True, eq=False)
class Simulator:
    design: Design
    atlas: Atlas
    levels: tuple[Counts, ...]
    """The true tables of each measured level."""
    borrowed: Counts

    @staticmethod
    def of(design: Design, geography: Geography, truth: Counts) -> "Simulator":
        """Raises a `UserError` where a run would, for the design or for input that breaks a constraint."""
        atlas, rules = design.atlas(geography), design.rules
        for batch in atlas.batches[-1]:
            check_promises(truth.between(batch.start, batch.stop), atlas.areas(batch), rules, "input")
        levels = [truth]
        for level in reversed(geography.levels[1:]):
            levels.insert(0, levels[0].into(level.parents))
        sources = [Release.open(each.release) for each in rules.borrowed]
        return Simulator(
            design, atlas, tuple(levels), Counts.join(list(borrow(rules, geography, sources))).summed()
        )

    def measured(self, seed: int) -> Measured:
        """What a run with this seed would store."""
        queries = self.design.budget.levels
        return Measured(
            lambda batch: measure(self._truth(batch), batch, queries[batch.depth], seed), self._facts
        )

    def medians(self, seed: int) -> dict[str, Ints]:
        """By level, the medians that a run with this seed would publish, as positions on their attribute.

        Areas are the official ones, in the order of `Geography.areas_of`.
        """
        levels = zip(self.design.pipeline.levels, self.design.budget.medians, self.atlas.batches, strict=True)
        return {
            level: np.concatenate(
                [measure_medians(self._truth(b), self.atlas.areas(b), query, seed) for b in batches]
            )
            for level, query, batches in levels
            if query
        }

    def run(self, seed: int) -> Counts:
        """The tables of the smallest areas that a run with this seed would publish."""
        return postprocess(self.design, self.atlas, self.measured(seed))

    def _truth(self, batch: Batch) -> Counts:
        return self.levels[batch.depth].between(batch.start, batch.stop)

    def _facts(self, areas: Areas) -> Facts:
        batch, rules = areas.batch, self.design.rules
        invariants = answer(self._truth(batch), len(batch), list(rules.invariants[batch.depth].values()))
        if batch.children:
            return Facts(areas, invariants, invariants[:, :0])
        size = sum(each.size for each in rules.borrowed)
        borrowed = self.borrowed.between(batch.start, batch.stop).margin(len(batch), np.arange(size), size)
        return Facts(areas, invariants, borrowed)
