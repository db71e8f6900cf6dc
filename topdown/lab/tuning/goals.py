"""Targets in the form that the search needs: an error that grows smoothly with the noise, and its limit.

For a target with `within`, the error is the tolerance that its share of the areas reaches.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import pyarrow as pa
from scipy.special import ndtri

from topdown.common.arrays import Bools, Floats
from topdown.common.errors import UserError
from topdown.common.margins import Margin
from topdown.geography.tree import Geography
from topdown.lab.evaluation.targets import named_areas
from topdown.lab.planning.accuracy import margin_of
from topdown.lab.tuning.solving import ClosedForm
from topdown.pipeline.approximation import Approximation, WantedTable
from topdown.pipeline.crosstabs import Crosstab, finest
from topdown.pipeline.default_queries import records_of_statistics
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined
from topdown.pipeline.model import Pipeline
from topdown.pipeline.tables import Target, Tolerance

_CONFIDENCE = 0.9
"""No noise keeps every area within a tolerance for certain. Such a target is to hold in 9 releases of 10."""
_TYPICAL_TOTAL = 1000
"""What a percentage is taken of, with no `min_total`. The first trial corrects it."""
RESERVE = 0.01
"""The share that the finest queries keep between them, each at the lowest level that measured it."""
TABLE_RESERVE = 0.05
"""The share that the declared tables keep between them. A table then has at most √20 times the noise that
it would have if all tables shared the whole budget equally."""


@dataclass(frozen=True, eq=False)
class Goal:
    target: Target
    table: Crosstab
    margin: Margin
    counted: Bools
    """Which entries of `margin` are the table's."""
    place: str
    """The level or overlay. For named areas, it is an overlay of those alone."""
    areas: int

    @property
    def percent(self) -> bool:
        return self.target.within is not None and self.target.within.percent

    @property
    def margin_for_rounding(self) -> float:
        """Whole errors are treated as rounded ones, so "within 3" becomes "below 3.5"."""
        return 0.5 if self.target.within is not None and not self.percent else 0.0

    @property
    def limit(self) -> float:
        return float(self.target.limit) + self.margin_for_rounding

    @property
    def share(self) -> float:
        """The chance that each area must have of being within the tolerance."""
        share = self.target.share or 1
        return float(share) if share < 1 else float(_CONFIDENCE ** (1 / self.areas))

    @property
    def entries(self) -> int:
        return int(self.counted.sum())

    @property
    def scale(self) -> float:
        """The error per standard error, if entries are alike, independent and normal."""
        if self.target.within is None:
            return float(np.sqrt(2 / np.pi) * self.entries)
        unit = 100 / (self.target.min_total or _TYPICAL_TOTAL) if self.percent else 1
        return unit * float(ndtri((1 + self.share ** (1 / self.entries)) / 2))


@dataclass(frozen=True, eq=False)
class Goals:
    each: tuple[Goal, ...]
    geography: Geography
    """With the overlays of named areas."""

    @staticmethod
    def of(pipeline: Pipeline, geography: Geography, targets: Sequence[Target]) -> "Goals":
        goals = []
        for number, target in enumerate(targets):
            named = named_areas(target, geography)
            place = target.geography
            if not len(named):
                raise UserError(f"targets.{number}: the overlay {target.geography!r} has no areas")
            if target.areas:
                ids, positions = geography.areas_of(place)
                column = ids.take(pa.array(positions, mask=~np.isin(positions, named)))
                place = f"target.{number}"
                geography = replace(geography, table=geography.table.append_column(place, column))
            if target.within is not None and not target.limit:  # Within 0% is within 0 records.
                target = target.model_copy(update={"within": Tolerance(Fraction(0), percent=False)})
            table = Crosstab.of(pipeline.cells, *target.subject(pipeline.queries, pipeline.tables))
            margin, counted = margin_of(pipeline.cells, table)
            goals.append(Goal(target, table, margin, counted, place, len(named)))
        return Goals(tuple(goals), geography)

    @property
    def limits(self) -> Floats:
        return np.array([goal.limit for goal in self.each])

    def closed_form(self, design: Design) -> ClosedForm:
        pipeline, budget = design.pipeline, design.budget
        moves = [
            budget.contribution.sensitivity(pipeline.cells.margin(by)) for by in pipeline.queries.values()
        ]
        exact = [list(map(Crosstab.of_margin, level.values())) for level in design.rules.invariants]
        wanted = [WantedTable(goal.table, goal.place, goal.scale) for goal in self.each]
        return ClosedForm(
            Approximation.of(_query_tables(design), exact, self.geography, wanted),
            np.array([each.l1 if budget.pure else each.l2_squared / 2 for each in moves]),
            budget.pure,
        )

    def direct_queries(self, design: Design) -> Bools:
        """`(goals, queries)`: each goal's most direct query, or all of them if it is no one's margin."""
        queries = _query_tables(design)
        direct = [_most_direct(queries, goal.table) for goal in self.each]
        return np.array([[own in (number, None) for number in range(len(queries))] for own in direct])


def allocation_of(design: Design) -> Floats:
    """`(levels, queries)`: the ρ, or the pure ε, of each measurement. Medians and sums are not part of it."""
    shares = [{query.name: query.share for query in level} for level in design.budget.levels]
    table = [[level.get(name, 0) for name in design.pipeline.queries] for level in shares]
    return np.asarray(np.array(table) * design.budget.whole, float)


def published_tables(design: Design, geography: Geography) -> list[Target]:
    """Each declared table in each of its geographies or, with none, each query where it is measured.

    They take the form of targets in order to be evaluated, and their limit of 1 means nothing.
    """
    pipeline = design.pipeline
    limit = Fraction(1)
    if not pipeline.tables:
        levels = zip(pipeline.levels, design.budget.levels, strict=True)
        return [
            Target(geography=level, query=each.name, error=limit) for level, own in levels for each in own
        ]
    places = [place for place in pipeline.geographies if len(geography.areas_of(place)[0])]
    return [
        Target(geography=place, table=name, error=limit)
        for name, table in pipeline.tables.items()
        for place in places
        if place in (table.geographies or places)
    ]


def find_floors(design: Design, geography: Geography) -> Floats:
    """`(levels, queries)`: the least shares, which keep the search from starving what no target names."""
    queries = _query_tables(design)
    detailed, declared = _finest(design, queries), _declared(design, geography, queries)
    return np.asarray(RESERVE * detailed / detailed.sum() + TABLE_RESERVE * declared / max(declared.sum(), 1))


def _query_tables(design: Design) -> list[Crosstab]:
    return [Crosstab.of(design.pipeline.cells, by) for by in design.pipeline.queries.values()]


def _most_direct(queries: list[Crosstab], table: Crosstab) -> int | None:
    """The query of which the table is the shortest sums, if it is any one's margin."""
    covering = [number for number, query in enumerate(queries) if query.covers(table)]
    return min(covering, key=lambda number: queries[number].terms(table), default=None)


def _finest(design: Design, queries: list[Crosstab]) -> Floats:
    """A query that was measured nowhere is kept in the smallest areas, and those always keep one."""
    names, levels = list(design.pipeline.queries), design.budget.levels
    kept = np.zeros((len(levels), len(queries)))
    lowest = {query.name: depth for depth, own in enumerate(levels) for query in own}
    for number in map(queries.index, finest(queries)):
        kept[lowest.get(names[number], -1), number] = 1
    if not kept[-1].any():
        kept[-1, np.argmin([query.size for query in queries])] = 1
    return kept


def _declared(design: Design, geography: Geography, queries: list[Crosstab]) -> Floats:
    """The own query of each declared table and statistic, at the level that each geography needs."""
    pipeline, determined = design.pipeline, Determined.of(design, geography)
    kept = np.zeros((len(pipeline.levels), len(queries)))
    for table in [*pipeline.tables.values(), *(table for _, table in records_of_statistics(pipeline))]:
        for place in table.geographies or pipeline.geographies:
            support = determined.support(table.by, table.where, place)
            if not support.exact and (number := _most_direct(queries, support.wanted)) is not None:
                kept[support.needed, number] = 1
    return kept
