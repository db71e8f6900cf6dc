"""What a table can say of its entries: counts, shares, sums with their means, and medians.

Each statistic is worked out from, or beside, the counts of the same areas and entries. A new one is a
subclass of `StatisticFigures`, which `table.py` then gives margins, flags and notes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Counts
from topdown.common.errors import UserError, unknown
from topdown.common.scratch import Scratch
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.model import Pipeline
from topdown.pipeline.statistics import Sum
from topdown.publish.breakdown import Breakdown, example_cells
from topdown.publish.figures import Block, Figures, Source, into_groups
from topdown.publish.groups import holders_of
from topdown.publish.replicates.margins import LEAST_PART_INFLATION, Replicated
from topdown.release.median_parts import NOTES, TOO_FEW, too_few
from topdown.release.sum_parts import level_sums


@dataclass(frozen=True, eq=False)
class StatisticFigures(ABC):
    """One statistic, for the areas and entries of `counts`."""

    counts: Figures
    kinds: ClassVar[tuple[str, ...]]
    """The names of its figures."""
    fitted: ClassVar[bool] = True
    """Whether it is post-processed with the counts. If so, replicates repeat it, and it has margins."""
    why_empty: ClassVar[str] = ""
    """The note for a figure that is determined and yet has no value, if that needs one."""

    @property
    def source(self) -> Source:
        return self.counts.tables.source

    @property
    def reason(self) -> str:
        """Why some of its figures are not determined, or nothing if all are."""
        return self.counts.reason

    @abstractmethod
    def figures(self, block: Block) -> dict[str, Replicated]:
        """Each kind of figure that it gives, by name, in the block's areas."""


class CountFigures(StatisticFigures):
    kinds = ("count",)

    def figures(self, block: Block) -> dict[str, Replicated]:
        return {"count": block.counts}


class ShareFigures(StatisticFigures):
    """Each count's part of its area's total, whatever `where` leaves out."""

    kinds = ("share",)

    @property
    def reason(self) -> str:
        return self.counts.reason or self.counts.total_support.reason

    def figures(self, block: Block) -> dict[str, Replicated]:
        return {"share": block.shares}


@dataclass(frozen=True, eq=False)
class SumFigures(StatisticFigures):
    """A declared sum and its mean. They are known for unions of the areas of the sum's lowest level."""

    name: str
    kinds = ("sum", "mean")

    @property
    def reason(self) -> str:
        if self.counts.reason or self.reaches_all:
            return self.counts.reason
        return f"Nothing measures the sum {self.name} below the level {self._level}"

    @property
    def reaches_all(self) -> bool:
        """Whether each of the table's areas is made of areas that have the sum."""
        _, whole = self._holders
        return bool(whole.all())

    def figures(self, block: Block) -> dict[str, Replicated]:
        declared = self._declared
        units, _ = self.counts.gather(self._stored, self.source.runs, block.rows)
        sums = declared.values(units)
        means = sums / np.where(block.tallies > 0, block.tallies, np.nan)
        _, whole = self._holders
        determined = block.counts.determined & whole[block.rows, None]
        inflation = np.maximum(block.inflation, LEAST_PART_INFLATION)
        return {
            "sum": Replicated(sums, determined, inflation, step=float(declared.unit)),
            "mean": Replicated(means, determined, inflation, widest=float(declared.high - declared.low)),
        }

    @property
    def _declared(self) -> Sum:
        return self.source.release.pipeline.sums[self.name]

    @property
    def _level(self) -> str:
        levels = self.source.release.pipeline.levels
        return levels[self._declared.depth(levels)]

    @cached_property
    def _holders(self) -> tuple[csr_array, Bools]:
        _, larger = self.source.release.geography.areas_of(self._level)
        return holders_of(self.counts.tables.groups.members, larger)

    @cached_property
    def _stored(self) -> Scratch:
        """Each entry of the sum is stored as one of its cells, so that it is read as counts are."""
        source, declared = self.source, self._declared
        pipeline = source.release.pipeline
        cells = example_cells(pipeline.cells.margin(declared.by), pipeline.cells.chosen(declared.where))
        holders, _ = self._holders

        def terms(run: int) -> Iterator[Counts]:
            if run and source.replicates:
                sums = source.replicates.sums(run, self.name)
            else:
                sums = level_sums(source.release, self.name, declared.depth(pipeline.levels))
            yield into_groups(sums._replace(cells=cells[sums.cells]), holders)

        return source.spilled(terms, source.runs)


def summed_records(pipeline: Pipeline, name: str, table: Breakdown) -> Breakdown:
    """The table, counting only the records that the sum does. It is refused if the sum cannot give it."""
    if name not in pipeline.sums:
        raise UserError(f"--mean: {unknown('sum', name, pipeline.sums)}")
    declared = pipeline.sums[name]
    where = dict(table.where)
    for axis, values in declared.where.items():
        where[axis] = tuple(each for each in values if str(each) in map(str, where.get(axis, values)))
    summed = Crosstab.of(table.schema, declared.by, declared.where)
    if not summed.covers(Crosstab.of(table.schema, table.by, where)):
        measured = f"by {', '.join(declared.by)}" if declared.by else "for whole areas"
        raise UserError(
            f"--mean: {name} was summed {measured} alone, so --by and --where cannot divide it further"
        )
    return Breakdown(table.schema, table.by, where)


@dataclass(frozen=True, eq=False)
class MedianFigures(StatisticFigures):
    """Median `number` of the level at `depth`, as a position among its attribute's values."""

    depth: int
    number: int
    kinds = ("median",)
    fitted = False
    why_empty = NOTES[TOO_FEW]

    @property
    def reason(self) -> str:
        return f"{self.counts.reason}, so a group may have nobody" if self.counts.reason else ""

    def figures(self, block: Block) -> dict[str, Replicated]:
        query = self.source.release.design.budget.medians[self.depth][self.number]
        determined = self.counts.determined(block.rows)
        ranks, _ = self.counts.gather(self._stored, range(1), block.rows)
        positions = np.where(determined & too_few(query, block.tallies[0]), np.nan, ranks - 1)
        return {"median": Replicated(positions, determined)}

    @cached_property
    def _stored(self) -> Scratch:
        """Each median is stored as a count of its group: its position, from 1."""
        release = self.source.release
        cells = example_cells(release.pipeline.cells.margin(self.counts.parts[-1].by))

        def terms(run: int) -> Iterator[Counts]:
            start, rows = 0, np.argsort(release.geography.declared_order(release.pipeline.levels[self.depth]))
            for batch in release.batched.batches[self.depth]:
                positions = release.medians(release.batched.areas(batch))[self.number]
                areas, groups = np.indices(positions.shape).reshape(2, -1)
                yield Counts(rows[start + areas], cells[groups], positions.ravel() + 1)
                start += len(positions)

        return self.source.spilled(terms, range(1))
