"""The standard errors that a pipeline will give, and advice on lowering them for the same budget."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Ints
from topdown.common.margins import Axis, Margin
from topdown.common.schema import Schema
from topdown.geography.overlays import off_spine_distances
from topdown.geography.tree import Geography
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined
from topdown.pipeline.moments import variance_of
from topdown.privacy.proposal import Query
from topdown.publish.inference.variances import Variances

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
    share: float
    mechanism: str | None
    parameter: str | None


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


class Accuracy(NamedTuple):
    tables: list[DeclaredTable]
    queries: list[LevelQuery]
    overlays: list[Overlay]


def find_errors(design: Design, geography: Geography, scale: float) -> Accuracy:
    """Of the declared tables, and of every query everywhere. Variances are multiplied by `scale`."""
    pipeline, schema = design.pipeline, design.pipeline.cells
    margins = {name: schema.margin(axes) for name, axes in pipeline.queries.items()}
    margins |= {query.name: query.margin for query in design.budget.levels[-1]}  # The local model's own.
    declared = {
        name: margin_of(schema, Crosstab.of(schema, table.by, table.where))
        for name, table in pipeline.tables.items()
    }
    every = [*margins.values(), *(margin for margin, _ in declared.values())]
    distinct = {_grouping(margin): margin for margin in every}
    means = Variances(design, geography, pipeline.geographies, list(distinct.values())).mean()
    variances = {place: dict(zip(distinct, own, strict=True)) for place, own in means.items()}

    def std_error(place: str, margin: Margin, entries: Bools | slice = slice(None)) -> float | None:
        own = variances[place][_grouping(margin)][entries]
        return math.sqrt(scale * own.mean()) if np.isfinite(own).all() else None

    queries = []
    for level, own in zip(pipeline.levels, design.budget.levels, strict=True):
        measured = {query.name: query for query in own}
        for name in dict.fromkeys([*pipeline.queries, *measured]):
            queries.append(_level_query(level, name, std_error(level, margins[name]), measured.get(name)))
    overlays = []
    for name in pipeline.geography.overlays:
        distances = off_spine_distances(geography, name)[1]
        distance = _summary(distances) if len(distances) else {}
        errors = {query: std_error(name, margins[query]) for query in pipeline.queries if len(distances)}
        overlays.append(Overlay(name, len(distances), name in pipeline.geography.align, distance, errors))
    empty = {each.overlay for each in overlays if not each.areas}
    tables = []
    for name, table in pipeline.tables.items():
        places = [place for place in table.geographies or pipeline.geographies if place not in empty]
        errors = {place: std_error(place, *declared[name]) for place in places}
        tables.append(DeclaredTable(name, table.title, errors))
    return Accuracy(tables, queries, overlays)


def margin_of(schema: Schema, table: Crosstab) -> tuple[Margin, Bools]:
    """The table as a margin of all cells, and which of the margin's entries are the table's.

    An axis has a further, last value for the cells that the table leaves out, if there are any.
    """
    axes, counted = [], np.ones(1, bool)
    for attribute, groups in table.groups.items():
        left_out = len(groups)
        values, codes = np.unique(np.where(groups < 0, left_out, groups), return_inverse=True)
        name = schema.attributes[attribute].name
        axes.append(Axis(name, tuple(range(len(values))), attribute, tuple(codes.tolist())))
        counted = np.outer(counted, values != left_out).ravel()
    return Margin(tuple(axes), schema.shape), counted


def _grouping(margin: Margin) -> tuple[object, ...]:
    """Equal for margins that differ only in their names, as a table does from its own query."""
    return tuple((axis.attribute, axis.codes) for axis in margin.axes)


def _summary(distances: Ints) -> dict[str, float]:
    return {
        "mean": float(distances.mean()),
        "median": float(np.median(distances)),
        "max": int(distances.max()),
    }


def _level_query(level: str, name: str, error: float | None, query: Query | None) -> LevelQuery:
    if query is None:
        return LevelQuery(level, name, None, error, 0.0, None, None)
    noise = query.noise
    return LevelQuery(
        level, name, variance_of(noise), error, float(query.share), noise.name, str(noise.parameter)
    )


def overlay_advice(determined: Determined, overlays: Sequence[Overlay]) -> Iterator[str]:
    """For each overlay that has declared tables and is not aligned."""
    pipeline, levels = determined.design.pipeline, determined.design.pipeline.levels
    for each in overlays:
        tables = [
            name
            for name, own in pipeline.tables.items()
            if each.overlay in (own.geographies or [each.overlay])
        ]
        if each.aligned or not (tables and each.areas and len(levels) > 1):
            continue
        align = f"Set geography.align to [{', '.join([*pipeline.geography.align, each.overlay])}]"
        if pipeline.invariants.get(levels[-2]):
            align = f"Drop invariants.{levels[-2]}, which cannot go with align. {align}"
        problem = f"The overlay {each.overlay}, which has {_tables(tables)}, is not aligned"
        needed = int(determined.area_depths(each.overlay).max())
        if needed == len(levels) - 1:
            yield (
                f"{problem}. It needs measurements at the level {levels[-1]}, and a figure adds the errors "
                f"of {each.distance['mean']:,.3g} measured areas on average. {align}: the level {levels[-2]} "
                "is then measured in pieces that make up the overlay's areas"
            )
        else:
            yield (
                f"{problem}, but it is made of whole areas of the level {levels[needed]}, so it needs no "
                f"measurements below that. {align}, which cuts nothing, and tables that have no queries are "
                f"not measured at the level {levels[-1]} for its sake"
            )


def _tables(names: Sequence[str]) -> str:
    return f"the table {names[0]}" if len(names) == 1 else f"the tables {', '.join(names)}"


def find_waste(design: Design, geography: Geography, queries: Sequence[LevelQuery]) -> list[str]:
    """Warnings of budget that buys nothing or next to nothing, and of queries that nothing determines."""
    warnings = [] if design.budget.response else [*_exact(design, queries), *_outweighed(queries)]
    if design.budget.pure:
        warnings += _repeated(design, geography)
    # Where tables are declared, they say what is wanted, and have warnings of their own.
    return warnings if design.pipeline.tables else [*warnings, *_undetermined(queries)]


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _exact(design: Design, queries: Sequence[LevelQuery]) -> Iterator[str]:
    levels = design.pipeline.levels
    exact = {(each.level, each.query) for each in queries if each.std_error == 0}
    # An exact official area says nothing of its measured pieces.
    measured_as = {levels[-2]: levels[-1]} if design.pipeline.geography.align else {}
    for each in queries:
        if each.share and (measured_as.get(each.level, each.level), each.query) in exact:
            yield f"{_gets(each)}, which is wasted: the invariants give it exactly. {_remedy(each)}"


def _outweighed(queries: Sequence[LevelQuery]) -> Iterator[str]:
    for each in queries:
        if each.share >= _NOTABLE_SHARE and each.variance and each.std_error:
            weight = each.std_error**2 / each.variance
            if weight < _LEAST_WEIGHT:
                yield (
                    f"{_gets(each)}, which is nearly wasted: it has {percent(weight)} of the weight in its "
                    f"own estimate, as the rest give that far better. {_remedy(each)}"
                )


def _repeated(design: Design, geography: Geography) -> Iterator[str]:
    """Geometric noise has a variance near 1/ε², so two measurements at ε/2 are half as good as one at ε."""
    levels = zip(geography.levels, design.budget.levels, strict=True)
    for above, below in pairwise(level for level, queries in levels if queries):
        if len(above) == len(below):
            yield (
                f"{above.name} and {below.name} are the same areas. With a pure epsilon, measuring them "
                "twice wastes budget: give one of them both weights"
            )


def _undetermined(queries: Sequence[LevelQuery]) -> Iterator[str]:
    lost: dict[str, list[str]] = {}
    for each in queries:
        if each.std_error is None:
            lost.setdefault(each.level, []).append(each.query)
    for level, names in lost.items():
        yield (
            f"At the level {level}, the measurements do not determine {', '.join(names)}. Tables leave "
            "such figures empty, unless they are asked for as modelled"
        )


def _gets(each: LevelQuery) -> str:
    return f"{each.level} {each.query} gets {percent(each.share)} of the budget"


def _remedy(each: LevelQuery) -> str:
    return f"Give it a weight of 0 in privacy.split.{each.level}"
