"""A declared sum and its mean, for the areas and entries of a table of counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Counts
from topdown.common.errors import UserError, unknown
from topdown.common.scratch import Scratch
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.model import Pipeline
from topdown.pipeline.statistics import Sum
from topdown.publish.breakdown import Breakdown, example_cells
from topdown.publish.figures import Block, Figures, into_groups
from topdown.publish.groups import holders_of
from topdown.publish.replicates.margins import LEAST_PART_INFLATION, Replicated
from topdown.release.sum_parts import level_sums


def summed_records(pipeline: Pipeline, name: str, table: Breakdown) -> Breakdown:
    """The table, counting only the records that the sum does. It is refused if the sum cannot give it."""
    if name not in (sums := pipeline.sums or {}):
        raise UserError(f"--mean: {unknown('sum', name, sums)}")
    declared, where = sums[name], dict(table.where)
    for axis, values in declared.where.items():
        where[axis] = tuple(each for each in values if str(each) in map(str, where.get(axis, values)))
    if not Crosstab.of(table.schema, declared.by, declared.where).covers(
        Crosstab.of(table.schema, table.by, where)
    ):
        measured = f"by {', '.join(declared.by)}" if declared.by else "for whole areas"
        raise UserError(
            f"--mean: {name} was summed {measured} alone, so --by and --where cannot divide it further"
        )
    return Breakdown(table.schema, table.by, where)


@dataclass(frozen=True, eq=False)
class SumFigures:
    """`figures` count the same records. A sum is known for unions of the areas of its lowest level."""

    figures: Figures
    name: str

    @property
    def reason(self) -> str:
        """Why some sums are not determined, or nothing if all are."""
        return (
            ""
            if self._holders[1].all()
            else f"Nothing measures the sum {self.name} below the level {self._level}"
        )

    def statistics(self, block: Block) -> dict[str, Replicated]:
        declared, rows = self._declared, block.rows
        runs = (
            self._scratch.gather(str(run), rows.start, rows.stop) for run in self.figures.tables.source.runs
        )
        sums = declared.values(self.figures.columns(runs, rows)[0])
        means = sums / np.where(block.tallies > 0, block.tallies, np.nan)
        determined = block.counts.determined & self._holders[1][rows, None]
        inflation = np.maximum(block.inflation, LEAST_PART_INFLATION)
        return {
            "sum": Replicated(sums, determined, inflation, step=float(declared.unit)),
            "mean": Replicated(means, determined, inflation, widest=float(declared.high - declared.low)),
        }

    @property
    def _pipeline(self) -> Pipeline:
        return self.figures.tables.source.release.pipeline

    @property
    def _declared(self) -> Sum:
        return (self._pipeline.sums or {})[self.name]

    @property
    def _level(self) -> str:
        return self._pipeline.levels[self._declared.depth(self._pipeline.levels)]

    @cached_property
    def _holders(self) -> tuple[csr_array, Bools]:
        tables = self.figures.tables
        return holders_of(tables.groups.members, tables.source.release.geography.areas_of(self._level)[1])

    @cached_property
    def _scratch(self) -> Scratch:
        """Each entry of the sum is stored as one of its cells, so that it is read as counts are."""
        source, declared, schema = self.figures.tables.source, self._declared, self._pipeline.cells
        cells = example_cells(schema.margin(declared.by), schema.chosen(declared.where))

        def terms(run: int) -> Iterator[Counts]:
            if run and source.replicates:
                sums = source.replicates.sums(run, self.name)
            else:
                sums = level_sums(source.release, self.name, declared.depth(self._pipeline.levels))
            yield into_groups(sums._replace(cells=cells[sums.cells]), self._holders[0])

        return source.spilled(terms)
