"""Summaries of errors over areas, for evaluations, experiments and the optimiser."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Margin
from topdown.geography.tree import Geography
from topdown.lab.evaluation import bands
from topdown.lab.evaluation.comparison import Comparison
from topdown.lab.evaluation.publication import Publication
from topdown.lab.evaluation.queries import Queries
from topdown.pipeline.model import Pipeline

RELIABLE_SIZE = 500
"""The Census Bureau applies its reliability test to areas of at least this many people."""
ALL = "all"
ERROR, QUERY_ERROR, WORST_ENTRY = "mean_absolute_error", "mean_query_error", "max_entry_error"

Key = tuple[str, str, str, str, str]
"""The fields of a `Score` that name it."""


class Score(NamedTuple):
    """One figure for the `areas` that lie in one `group` of a `breakdown`."""

    geography: str
    query: str
    breakdown: str
    group: str
    metric: str
    areas: int
    value: float

    @property
    def key(self) -> Key:
        return self.geography, self.query, self.breakdown, self.group, self.metric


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


def score(
    publication: Publication, names: Sequence[str], queries: Queries, diversity: str | None = None
) -> Iterator[Score]:
    """Every metric of every query, in the named levels and overlays.

    Totals are broken down by size. Given the query that defines `diversity`, every query is broken down
    by size and by diversity, and reliability by size in steps of fifty.
    """
    for name in names:
        sizes = publication.table(name, ()).sizes
        if not len(sizes):
            continue
        whole = {ALL: {ALL: np.arange(len(sizes))}}
        parts, fifties = {"size": bands.by_size(sizes)}, {}
        if diversity:
            groups = publication.table(name, queries.axes[diversity])
            parts["diversity"] = bands.by_diversity(groups.diversities[0], sizes)
            fifties = bands.by_size(sizes, bands.FIFTIES)
        errors = {}
        for query, axes in queries.axes.items():
            table = publication.table(name, axes)
            errors[query] = float(table.absolute.mean()), int(table.worst.max())
            for breakdown, banded in (whole | parts if diversity or not axes else whole).items():
                for group, areas in banded.items():
                    for metric, (count, value) in _summarise(table, areas, not axes).items():
                        yield Score(name, query, breakdown, group, metric, count, value)
            for group, areas in fifties.items() if axes else ():
                yield Score(name, query, "fifties", group, "reliable_share", *_mean(table.reliable[areas]))
        means, worst = zip(*(errors[query] for query in queries.published(name)), strict=True)
        # The total comes first, and counts towards the mean only where it is alone.
        yield Score(name, "", ALL, ALL, QUERY_ERROR, len(sizes), float(np.mean(means[1:] or means)))
        yield Score(name, "", ALL, ALL, WORST_ENTRY, len(sizes), max(worst))


def _summarise(table: Comparison, areas: Ints, total: bool) -> dict[str, tuple[int, float]]:
    """Each metric's number of areas and its value. One that would divide by zero is left out."""
    inhabited = areas[table.sizes[areas] > 0]
    errors, sizes = table.absolute[areas], table.sizes[inhabited]
    true, published, both = (each[areas].sum() for each in table.occupied)
    p90, p99, most = np.sort(errors)[(len(errors) * np.array([90, 99, 100]) - 1) // 100].tolist()
    metrics = {
        ERROR: _mean(errors),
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
