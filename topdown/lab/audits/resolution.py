"""How finely an attack rebuilds records: on every attribute, or in a wide schema on what its margins show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Axis, Margin
from topdown.common.schema import Schema
from topdown.lab.evaluation.queries import FULL_TABLE_CELLS, Axes, Queries
from topdown.pipeline.model import Pipeline

_DEFAULT_KINDS = 30_000
"""In a wide schema, margins are taken in order until they tell so many kinds of record apart."""


@dataclass(frozen=True, eq=False)
class Resolution:
    """Two records are of one kind, and match, if they fall in one entry of `kinds`."""

    pipeline: Pipeline
    margins: tuple[Axes, ...]
    kinds: Margin

    @staticmethod
    def of(pipeline: Pipeline, margins: Sequence[Axes] = ()) -> "Resolution":
        schema, chosen = pipeline.cells, tuple(margins) or default_margins(pipeline)
        every = [tuple(pipeline.attributes)] if schema.size <= FULL_TABLE_CELLS else []
        kinds = _refinement(schema, [*chosen, *every])
        if kinds.size > FULL_TABLE_CELLS:
            raise UserError(
                f"the margins to attack tell {kinds.size:,} kinds of record apart; the limit is "
                f"{FULL_TABLE_CELLS:,}. Give fewer"
            )
        return Resolution(pipeline, chosen, kinds)

    @staticmethod
    def published(pipeline: Pipeline, queries: Queries) -> "Resolution":
        """That of the most detailed table of the smallest areas, in which exact figures would show every
        unique record. On more attributes than that, no method would seem to have any risk."""
        schema, tables = pipeline.cells, queries.published(pipeline.levels[-1]).values()
        finest = max(tables, key=lambda axes: schema.margin(axes).size)
        if schema.margin(finest).size == schema.size:
            return Resolution.of(pipeline)
        return Resolution(pipeline, (finest,), _refinement(schema, [finest]))

    @property
    def attributes(self) -> list[str]:
        return [axis.name for axis in self.kinds.axes]

    def coarsened(self, counts: Counts) -> Counts:
        """A table of cells as a table of kinds."""
        return counts._replace(cells=self.kinds.entries(counts.cells)).summed()

    def shows(self, axes: Axes) -> bool:
        """Whether a record's kind decides its entry in this margin."""
        finer = _refinement(self.pipeline.cells, [*self.margins, axes])
        return self.kinds.size in (finer.size, self.pipeline.cells.size)

    def entries(self, margins: Sequence[Axes]) -> tuple[Ints, int]:
        """Each possible kind's entries `(margins, kinds)` with the margins side by side, and how many."""
        tables = [self.pipeline.cells.margin(axes) for axes in margins]
        starts = np.cumsum([0, *(table.size for table in tables)])
        cells = self._examples[self.possible]
        return np.array([table.entries(cells) for table in tables]) + starts[:-1, None], int(starts[-1])

    @cached_property
    def possible(self) -> Ints:
        """The kinds that are not structural zeros, which an attacker knows of."""
        schema, allowed = self.pipeline.cells, np.ones(self.kinds.size, bool)
        for rule in self.pipeline.constraints:
            zero = rule.max is not None and not rule.max.times
            if zero and rule.where and all(self.shows((name,)) for name in rule.where):
                allowed &= ~schema.matches(rule.where, self._examples)
        return np.flatnonzero(allowed)

    @cached_property
    def _examples(self) -> Ints:
        """One cell of each kind."""
        cells, shape = np.zeros(1, np.int64), self.pipeline.cells.shape
        for axis in self.kinds.axes:
            firsts = np.unique(axis.codes, return_index=True)[1]
            cells = (cells[:, None] + firsts * math.prod(shape[axis.attribute + 1 :])).ravel()
        return cells


def default_margins(pipeline: Pipeline) -> tuple[Axes, ...]:
    """The queries short of full detail and each attribute alone, less those that another one contains.

    In a wide schema they are the first few queries that are measured in the smallest areas.
    """
    schema = pipeline.cells
    if schema.size > FULL_TABLE_CELLS:
        return _first_measured(pipeline)
    partial = [axes for axes in pipeline.queries.values() if schema.margin(axes).size < schema.size]
    margins = {frozenset(axes): axes for axes in [*partial, *((name,) for name in pipeline.attributes)]}

    def contains(margin: frozenset[str], other: frozenset[str]) -> bool:
        recodes = {name for name, recode in pipeline.recodes.items() if recode.of in margin}
        return margin != other and other <= margin | recodes

    widest = [axes for key, axes in margins.items() if not any(contains(each, key) for each in margins)]
    return tuple(widest or [()])


def _first_measured(pipeline: Pipeline) -> tuple[Axes, ...]:
    chosen: list[Axes] = []
    for axes in filter(None, Queries.of(pipeline).published(pipeline.levels[-1]).values()):
        if not chosen or _refinement(pipeline.cells, [*chosen, axes]).size <= _DEFAULT_KINDS:
            chosen.append(axes)
    return tuple(chosen or [()])


def _refinement(schema: Schema, margins: Sequence[Axes]) -> Margin:
    """The coarsest margin that decides all of these."""
    used = [axis for axes in margins for axis in schema.margin(axes).axes]
    refined = []
    for attribute in schema.attributes:
        if own := [axis.codes for axis in used if axis.attribute == attribute.attribute]:
            groups: dict[tuple[int, ...], int] = {}
            codes = tuple(groups.setdefault(key, len(groups)) for key in zip(*own, strict=True))
            refined.append(Axis(attribute.name, tuple(groups.values()), attribute.attribute, codes))
    return Margin(tuple(refined), schema.shape)
