"""The standard errors that a pipeline will give, and warnings of budget that it wastes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from topdown.common.arrays import Bools, Floats
from topdown.common.margins import Axis, Margin
from topdown.geography.overlays import off_spine_distances
from topdown.geography.tree import Geography
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.design import Design
from topdown.pipeline.moments import variance_of
from topdown.publish.inference.variances import Variances, noise_variances

_LEAST_WEIGHT = 0.02
"""A measurement with less than this weight in its own estimate hardly changes any estimate."""
_NOTABLE_SHARE = 0.01
"""A smaller share of the budget is not worth a warning."""


@dataclass(frozen=True)
class LevelQuery:
    """`variance`, `mechanism` and `parameter` are the noise's, and None where the query is not measured.

    `std_error` is the root mean square over areas and entries, and None if some are not determined.
    """

    level: str
    query: str
    variance: float | None
    std_error: float | None
    share: float = 0.0
    mechanism: str | None = None
    parameter: str | None = None


@dataclass(frozen=True)
class Overlay:
    """An area's distance is the fewest measured areas to add or subtract in order to form it."""

    overlay: str
    areas: int
    aligned: bool
    distance: dict[str, float]
    """The `mean`, `median` and `max` over its areas, if it has any."""
    std_errors: dict[str, float | None]


@dataclass(frozen=True)
class DeclaredTable:
    """`std_errors` are by geography, as root mean squares over areas and entries, or None where unknown."""

    table: str
    title: str | None
    std_errors: dict[str, float | None]


class TableVariances:
    """The variances of some tables' unbiased estimates in some levels and overlays, under any split."""

    def __init__(
        self, design: Design, geography: Geography, places: Sequence[str], tables: Iterable[Crosstab]
    ) -> None:
        schema = design.pipeline.cells
        positions: dict[tuple[Axis, ...], int] = {}  # Tables that tell the same cells apart share a margin.
        self._entries: dict[Crosstab, tuple[int, Bools]] = {}
        for table in tables:
            axes, counted = [], np.ones(1, bool)
            for attribute, groups in table.groups.items():
                left_out = len(groups)  # The cells that the table leaves out are a further, last value.
                values, codes = np.unique(np.where(groups < 0, left_out, groups), return_inverse=True)
                name = schema.attributes[attribute].name
                axes.append(Axis(name, tuple(range(len(values))), attribute, tuple(codes.tolist())))
                counted = np.outer(counted, values != left_out).ravel()
            self._entries[table] = positions.setdefault(tuple(axes), len(positions)), counted
        self._variances = Variances(design, geography, places, [Margin(by, schema.shape) for by in positions])

    def under(self, design: Design) -> dict[tuple[str, Crosstab], Floats]:
        """For each place and table, the variance of each entry, on average over the areas."""
        return {
            (place, table): own[position][counted]
            for place, own in self._variances.mean(noise_variances(design)).items()
            for table, (position, counted) in self._entries.items()
        }


def find_errors(
    design: Design, geography: Geography, scale: float
) -> tuple[list[DeclaredTable], list[LevelQuery], list[Overlay]]:
    """Of the declared tables, and of every query everywhere. Variances are multiplied by `scale`."""
    pipeline = design.pipeline
    reports = {each.name: Crosstab.of_margin(each.margin) for each in design.budget.levels[-1]}
    asked = reports | design.queries  # The local model has a query of its own.
    declared = {name: Crosstab.of(pipeline.cells, own.by, own.where) for name, own in pipeline.tables.items()}
    everywhere = [*pipeline.levels, *pipeline.geography.overlays]
    variances = TableVariances(design, geography, everywhere, [*asked.values(), *declared.values()])
    errors = {
        key: math.sqrt(scale * own.mean()) if np.isfinite(own).all() else None
        for key, own in variances.under(design).items()
    }
    queries: list[LevelQuery] = []
    for level, own in zip(pipeline.levels, design.budget.levels, strict=True):
        rows = {name: LevelQuery(level, name, None, errors[level, asked[name]]) for name in pipeline.queries}
        for each in own:
            error, noise = errors[level, asked[each.name]], each.noise
            terms = float(each.share), noise.name, str(noise.parameter)
            rows[each.name] = LevelQuery(level, each.name, variance_of(noise), error, *terms)
        queries += rows.values()
    overlays = [
        _overlay(design, geography, name, {query: errors[name, asked[query]] for query in pipeline.queries})
        for name in pipeline.geography.overlays
    ]
    empty, tables = {each.overlay for each in overlays if not each.areas}, []
    for name, table in pipeline.tables.items():
        places = [place for place in table.geographies or pipeline.geographies if place not in empty]
        by_place = {place: errors[place, declared[name]] for place in places}
        tables.append(DeclaredTable(name, table.title, by_place))
    return tables, queries, overlays


def _overlay(design: Design, geography: Geography, name: str, errors: dict[str, float | None]) -> Overlay:
    aligned = any(name in each.along for each in design.pipeline.geography.layout)
    steps = off_spine_distances(geography, name)[1]
    if not len(steps):
        return Overlay(name, 0, aligned, {}, {})
    distance = {"mean": float(steps.mean()), "median": float(np.median(steps)), "max": int(steps.max())}
    return Overlay(name, len(steps), aligned, distance, errors)


def find_waste(design: Design, geography: Geography, queries: Sequence[LevelQuery]) -> Iterator[str]:
    """Warnings of budget that buys nothing or next to nothing, and of queries that nothing determines."""
    if not design.budget.response:
        yield from _needless(design, queries)
    # Geometric noise has a variance near 1/ε², so two measurements at ε/2 are half as good as one at ε.
    measured = [level for level, own in zip(geography.levels, design.budget.levels, strict=True) if own]
    for above, below in pairwise(measured):
        if design.budget.pure and len(above) == len(below):
            yield (
                f"{above.name} and {below.name} are the same areas. With a pure epsilon, measuring them "
                "twice wastes budget: give one of them both weights"
            )
    for level in design.pipeline.levels:
        lost = [each.query for each in queries if each.level == level and each.std_error is None]
        if lost and not design.pipeline.tables:  # Those say what is wanted, and have warnings of their own.
            yield (
                f"At the level {level}, the measurements do not determine {', '.join(lost)}. Tables leave "
                "such figures empty, unless they are asked for as modelled"
            )


def _needless(design: Design, queries: Sequence[LevelQuery]) -> Iterator[str]:
    exact = {(each.level, each.query) for each in queries if each.std_error == 0}
    # An exact official area says nothing of its measured pieces.
    cut = {each.level for each in design.pipeline.geography.layout if not each.further}
    for each in queries:
        gets = f"{each.level} {each.query} gets {percent(each.share)} of the budget"
        remedy = f"Give it a weight of 0 in privacy.split.{each.level}"
        weight = each.std_error**2 / each.variance if each.std_error and each.variance else 1
        level = design.pipeline.levels[-1] if each.level in cut else each.level
        if each.share and (level, each.query) in exact:
            yield f"{gets}, which is wasted: the invariants give it exactly. {remedy}"
        elif each.share >= _NOTABLE_SHARE and weight < _LEAST_WEIGHT:
            yield (
                f"{gets}, which is nearly wasted: it has {percent(weight)} of the weight in its own "
                f"estimate, as the rest give that far better. {remedy}"
            )


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"
