"""Targets in the form that the search needs: an error that grows smoothly with the noise, and its limit.

For a target with `within`, the error is the tolerance that its share of the areas reaches.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy.special import ndtri

from topdown.common.arrays import Bools, Floats
from topdown.common.errors import UserError
from topdown.common.margins import Axis, Margin
from topdown.common.schema import Schema
from topdown.geography.tree import Geography
from topdown.lab.evaluation.targets import named_areas
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline
from topdown.pipeline.targets import Target, Tolerance

_CONFIDENCE = 0.9
"""No noise keeps every area within a tolerance for certain. Such a target is to hold in 9 releases of 10."""


@dataclass(frozen=True, eq=False)
class Goal:
    target: Target
    schema: Schema
    table: Crosstab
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
    def deviations(self) -> float:
        """The error per standard error, if entries are alike, independent and normal."""
        if self.target.within is None:
            return float(np.sqrt(2 / np.pi) * self.entries)
        return float(ndtri((1 + self.share ** (1 / self.entries)) / 2))

    @cached_property
    def margin(self) -> Margin:
        """The table's entries, with a last value on each axis for what the table leaves out, if anything."""
        axes = []
        for attribute, groups in self.table.groups.items():
            values, codes = np.unique(np.where(groups < 0, len(groups), groups), return_inverse=True)
            name = self.schema.attributes[attribute].name
            axes.append(Axis(name, tuple(range(len(values))), attribute, tuple(codes.tolist())))
        return Margin(tuple(axes), self.schema.shape)

    @cached_property
    def counted(self) -> Bools:
        """Which entries of `margin` are the table's."""
        counted = np.ones(1, bool)
        for groups in self.table.groups.values():
            counted = np.outer(counted, np.sort(np.unique(groups) < 0) == 0).ravel()
        return counted


@dataclass(frozen=True, eq=False)
class Goals:
    each: tuple[Goal, ...]
    geography: Geography
    """With the overlays of named areas."""

    @staticmethod
    def of(pipeline: Pipeline, geography: Geography, targets: Sequence[Target]) -> "Goals":
        goals = []
        for number, target in enumerate(targets):
            named, place = named_areas(target, geography), target.geography
            if not len(named):
                raise UserError(f"targets.{number}: the overlay {target.geography!r} has no areas")
            if target.areas:
                ids, positions = geography.areas_of(place)
                place, column = (
                    f"target.{number}",
                    ids.take(pa.array(positions, mask=~np.isin(positions, named))),
                )
                geography = replace(geography, table=geography.table.append_column(place, column))
            if target.within is not None and not target.limit:  # Within 0% is within 0 records.
                target = target.model_copy(update={"within": Tolerance(Fraction(0), percent=False)})
            table = Crosstab.of(pipeline.cells, *target.subject(pipeline.queries, pipeline.tables))
            goals.append(Goal(target, pipeline.cells, table, place, len(named)))
        return Goals(tuple(goals), geography)

    @property
    def limits(self) -> Floats:
        return np.array([goal.limit for goal in self.each])


def published_tables(design: Design, geography: Geography) -> list[Target]:
    """Each declared table in each of its geographies or, with none, each query where it is measured.

    They take the form of targets in order to be evaluated, and their limit of 1 means nothing.
    """
    pipeline, limit = design.pipeline, Fraction(1)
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
