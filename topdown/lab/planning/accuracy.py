"""The standard errors that a pipeline will give, and warnings of budget that it wastes."""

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
    everywhere = [*pipeline.levels, *pipeline.geography.overlays]
    means = Variances(design, geography, everywhere, list(distinct.values())).mean()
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
        aligned = any(name in each.along for each in pipeline.geography.layout)
        overlays.append(Overlay(name, len(distances), aligned, distance, errors))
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
    measured_as = {each.level: levels[-1] for each in design.pipeline.geography.layout if not each.further}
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
