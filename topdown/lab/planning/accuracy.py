"""The noise on each query, and the standard error of its unbiased estimate."""

import math
from dataclasses import dataclass

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.geography.distance import off_spine_distances
from topdown.geography.tree import Geography
from topdown.pipeline.design import Design
from topdown.privacy.proposal import Query
from topdown.publish.inference.variances import Variances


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


def find_errors(design: Design, geography: Geography, scale: float) -> tuple[list[LevelQuery], list[Overlay]]:
    """Every query in every level and overlay. The estimate's variances are multiplied by `scale`."""
    pipeline = design.pipeline
    margins = {name: pipeline.cells.margin(axes) for name, axes in pipeline.queries.items()}
    margins |= {query.name: query.margin for query in design.budget.levels[-1]}  # The local model's own.
    variances = Variances(design, geography, pipeline.geographies, list(margins.values())).mean()
    errors = {
        name: {query: _root(each, scale) for query, each in zip(margins, own, strict=True)}
        for name, own in variances.items()
    }
    queries = []
    for level, own in zip(pipeline.levels, design.budget.levels, strict=True):
        measured = {query.name: query for query in own}
        for name in dict.fromkeys([*pipeline.queries, *measured]):
            queries.append(_level_query(level, name, errors[level][name], measured.get(name)))
    overlays = []
    for name in pipeline.geography.overlays:
        distances = off_spine_distances(geography, name)[1]
        distance = _summary(distances) if len(distances) else {}
        shown = {query: errors[name][query] for query in pipeline.queries if len(distances)}
        overlays.append(Overlay(name, len(distances), name in pipeline.geography.align, distance, shown))
    return queries, overlays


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
        level, name, noise.variance, error, float(query.share), noise.name, str(noise.parameter)
    )


def _root(variances: Floats, scale: float) -> float | None:
    return math.sqrt(scale * variances.mean()) if np.isfinite(variances).all() else None
