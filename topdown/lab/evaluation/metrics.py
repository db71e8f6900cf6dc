"""Summaries of errors over areas, for evaluations, experiments and the optimiser."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Margin
from topdown.geography.tree import Geography
from topdown.lab.evaluation import bands
from topdown.lab.evaluation.comparison import Comparison
from topdown.pipeline.model import Pipeline

RELIABLE_SIZE = 500
"""The Census Bureau applies its reliability test to areas of at least this many people."""
ALL = "all"


class Score(NamedTuple):
    """One figure for the `areas` that lie in one `group` of a `breakdown`."""

    geography: str
    query: str
    breakdown: str
    group: str
    metric: str
    areas: int
    value: float


def mean_error(geography: Geography, name: str, margin: Margin, truth: Counts, published: Counts) -> float:
    """The mean L1 error of a margin per area of a level or an overlay, from the smallest areas' tables."""
    tables = Comparison.of(geography, math.prod(margin.attribute_sizes), truth, published).by(margin)
    errors = tables.within(geography, name).absolute
    return float(errors.mean()) if len(errors) else 0.0


def require_truth(pipeline: Pipeline) -> None:
    if pipeline.input is None:
        raise UserError("input: this section is required, because errors are measured against it")
    if pipeline.input.reports:
        raise UserError(
            "input.reports: the input holds randomised reports, so there is no truth to compare with"
        )


def evaluated_queries(pipeline: Pipeline) -> dict[str, Margin]:
    """The pipeline's queries, with the total first and the full table last even where it measures neither."""
    queries = dict(pipeline.queries)
    total = next((name for name, axes in queries.items() if not axes), _unused("total", queries))
    every = tuple(pipeline.attributes)
    full = next((name for name, axes in queries.items() if set(axes) == set(every)), None)
    full = full or _unused("cells", queries)
    between = {name: axes for name, axes in queries.items() if name not in (total, full)}
    return {name: pipeline.cells.margin(axes) for name, axes in {total: (), **between, full: every}.items()}


def score(
    smallest: Comparison,
    geography: Geography,
    names: Sequence[str],
    queries: Mapping[str, Margin],
    diversity: Margin | None = None,
) -> Iterator[Score]:
    """Every metric of every query, in the named levels and overlays.

    Totals are broken down by size. Given the margin that defines `diversity`, every query is broken down
    by size and by diversity, and reliability by size in steps of fifty.
    """
    for name in names:
        tables = smallest.within(geography, name)
        if not len(tables.sizes):
            continue
        whole = {ALL: {ALL: np.arange(len(tables.sizes))}}
        parts = {"size": bands.by_size(tables.sizes)}
        if diversity:
            parts["diversity"] = bands.by_diversity(tables.by(diversity).diversities[0], tables.sizes)
        fifties = bands.by_size(tables.sizes, bands.FIFTIES) if diversity else {}
        for query, margin in queries.items():
            table, total = tables.by(margin), not margin.axes
            for breakdown, groups in (whole | parts if total or diversity else whole).items():
                for group, areas in groups.items():
                    for metric, (count, value) in _summarise(table, areas, total).items():
                        yield Score(name, query, breakdown, group, metric, count, value)
            for group, areas in () if total else fifties.items():
                yield Score(name, query, "fifties", group, "reliable_share", *_mean(table.reliable[areas]))


def _summarise(table: Comparison, areas: Ints, total: bool) -> dict[str, tuple[int, float]]:
    """Each metric's number of areas and its value. One that would divide by zero is left out."""
    inhabited = areas[table.sizes[areas] > 0]
    errors, sizes = table.absolute[areas], table.sizes[inhabited]
    true, published, both = (each[areas].sum() for each in table.occupied)
    p90, p99, most = np.sort(errors)[(len(errors) * np.array([90, 99, 100]) - 1) // 100].tolist()
    metrics = {
        "mean_absolute_error": _mean(errors),
        "root_mean_square_error": (len(areas), float(np.sqrt(table.squared[areas].mean()))),
        "mean_absolute_percentage_error": _mean(100 * table.absolute[inhabited] / sizes),
        "p90_error": (len(areas), p90),
        "p99_error": (len(areas), p99),
        "max_error": (len(areas), most),
        "share_over_5_percent": _mean(20 * table.absolute[inhabited] > sizes),
        "false_zero_share": _ratio(len(areas), true - both, true),
        "false_nonzero_share": _ratio(len(areas), published - both, published),
    }
    if total:
        signed = table.signed
        metrics["mean_signed_error"] = _mean(signed[areas])
        metrics["mean_signed_percentage_error"] = _mean(100 * signed[inhabited] / sizes)
    else:
        metrics["reliable_share"] = _mean(table.reliable[inhabited[sizes >= RELIABLE_SIZE]])
        weights = table.sizes[areas], table.published_sizes[areas]
        for side, weight, values in zip(("true", "published"), weights, table.diversities, strict=True):
            metrics[f"{side}_diversity"] = _ratio(len(areas), (weight * values[areas]).sum(), weight.sum())
    return {name: each for name, each in metrics.items() if each[0]}


def _mean(values: Ints | Floats | Bools) -> tuple[int, float]:
    return _ratio(len(values), values.sum(), len(values))


def _ratio(areas: int, part: float, whole: float) -> tuple[int, float]:
    return (areas, float(part / whole)) if whole else (0, np.nan)


def _unused(name: str, taken: Mapping[str, object]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name
