"""Summaries of errors over areas, for evaluations, experiments and the optimiser."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Margin
from topdown.geography.tree import Geography
from topdown.lab.evaluation.comparison import Comparison, ProtectedTables
from topdown.pipeline.budget import allocate
from topdown.pipeline.model import Pipeline

Axes = tuple[str, ...]
"""A margin's attributes and recodes."""

FULL_TABLE_CELLS = 1_000_000
"""In a schema with more cells nearly every record is alone in its cell, so the full table says nothing."""


@dataclass(frozen=True)
class Queries:
    """`axes` runs from the total to the most detailed query, and has both even if neither is measured.

    `measured` has, for each level, the names of the total and of the queries measured at it or below it.
    """

    axes: Mapping[str, Axes]
    measured: Mapping[str, tuple[str, ...]]

    @staticmethod
    def of(pipeline: Pipeline) -> "Queries":
        given, schema = dict(pipeline.queries), pipeline.cells
        total = next((name for name, axes in given.items() if not axes), _unused("total", given))
        axes = {total: (), **given}
        measured: dict[str, tuple[str, ...]] = {}
        names = {total, *(given if pipeline.privacy.local else ())}
        for level, queries in zip(pipeline.levels[::-1], allocate(pipeline).levels[::-1], strict=True):
            names |= {query.name for query in queries}
            measured[level] = tuple(name for name in axes if name in names)
        if schema.size > FULL_TABLE_CELLS:
            last = max(measured[pipeline.levels[-1]], key=lambda name: schema.margin(axes[name]).size)
        else:
            every = tuple(pipeline.attributes)
            last = next((name for name in axes if set(axes[name]) == set(every)), _unused("cells", axes))
            axes[last] = every
        if last != total:
            axes[last] = axes.pop(last)
        return Queries(axes, measured)

    @property
    def total(self) -> str:
        return next(iter(self.axes))

    @property
    def detailed(self) -> str:
        return list(self.axes)[-1]

    def published(self, geography: str) -> dict[str, Axes]:
        """What an office would publish in a level. An overlay has what the smallest areas have."""
        names = self.measured.get(geography, min(self.measured.values(), key=len))
        return {name: self.axes[name] for name in names}


def _unused(name: str, taken: Mapping[str, object]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


Bands = dict[str, Ints]
"""The positions of each band's areas, by its label, in order. No band is empty."""

SIZES = (0, 1, 10, 50, 200, 1_000, 5_000, 20_000, 100_000)
FIFTIES = (1, *range(50, 1_001, 50))
"""The steps in which the Census Bureau reports reliability."""


def by_size(sizes: Ints, starts: Sequence[int] = SIZES) -> Bands:
    """Areas by true total. The labels say "1 to 9", because a spreadsheet takes "1-9" for a date."""
    labels = [f"{low:,}" if high == low + 1 else f"{low:,} to {high - 1:,}" for low, high in pairwise(starts)]
    numbers = np.searchsorted(starts, sizes, "right") - 1
    bands = {
        label: np.flatnonzero(numbers == k) for k, label in enumerate([*labels, f"{starts[-1]:,} and up"])
    }
    return {label: areas for label, areas in bands.items() if len(areas)}


def by_diversity(diversity: Floats, sizes: Ints) -> Bands:
    """Inhabited areas in fifths, from the least diverse. Areas that agree to three decimals stay together."""
    inhabited = np.flatnonzero(sizes)
    if not len(inhabited):
        return {}
    values = diversity[inhabited].round(3)
    numbers = np.searchsorted(np.quantile(values, [0.2, 0.4, 0.6, 0.8], method="inverted_cdf"), values)
    members = (numbers == number for number in np.unique(numbers))
    return {f"{values[each].min():.3f} to {values[each].max():.3f}": inhabited[each] for each in members}


RELIABLE_SIZE = 500
"""The Census Bureau applies its reliability test to areas of at least this many people."""
ALL = "all"
ERROR, BIAS = "mean_absolute_error", "mean_signed_error"
QUERY_ERROR, WORST_ENTRY = "mean_query_error", "max_entry_error"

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


def key_of(geography: str, metric: str, query: str = "", breakdown: str = ALL, group: str = ALL) -> Key:
    return geography, query, breakdown, group, metric


class Scores:
    """Scores to look up: an evaluation's, or the means of a variant's trials. One that is missing is NaN."""

    def __init__(self, scores: Iterable[Score]) -> None:
        self.areas: dict[Key, int] = {}
        self._groups: dict[tuple[str, str, str, str], dict[str, float]] = {}
        for each in scores:
            self.areas[each.key] = each.areas
            groups = self._groups.setdefault((each.geography, each.metric, each.query, each.breakdown), {})
            groups[each.group] = each.value

    def groups(self, geography: str, metric: str, query: str = "", breakdown: str = ALL) -> dict[str, float]:
        """The value in each group of a breakdown."""
        return self._groups.get((geography, metric, query, breakdown), {})

    def value(
        self, geography: str, metric: str, query: str = "", breakdown: str = ALL, group: str = ALL
    ) -> float:
        return self.groups(geography, metric, query, breakdown).get(group, math.nan)

    def at(self, key: Key) -> float:
        geography, query, breakdown, group, metric = key
        return self.value(geography, metric, query, breakdown, group)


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
    publication: ProtectedTables, names: Sequence[str], queries: Queries, diversity: str | None = None
) -> Iterator[Score]:
    """Every metric of every query, in the named levels and overlays.

    Totals are broken down by size. Given the query that defines `diversity`, every query is broken down
    by size and by diversity, and reliability by size in steps of fifty.
    """
    for name in names:
        if len(sizes := publication.table(name, ()).sizes):
            yield from _score_geography(publication, name, sizes, queries, diversity)


def _score_geography(
    publication: ProtectedTables, name: str, sizes: Ints, queries: Queries, diversity: str | None
) -> Iterator[Score]:
    breakdowns = {ALL: {ALL: np.arange(len(sizes))}, "size": by_size(sizes)}
    fifties: Bands = {}
    if diversity:
        axes = queries.axes[diversity]
        breakdowns["diversity"] = by_diversity(publication.table(name, axes).diversities[0], sizes)
        fifties = by_size(sizes, FIFTIES)
    means, worst = {}, {}
    for query, axes in queries.axes.items():
        table = publication.table(name, axes)
        means[query], worst[query] = float(table.absolute.mean()), int(table.worst.max())
        for breakdown in breakdowns if diversity or not axes else [ALL]:
            for group, areas in breakdowns[breakdown].items():
                for metric, (count, value) in _summarise(table, areas, total=not axes).items():
                    yield Score(name, query, breakdown, group, metric, count, value)
        if axes:
            for group, areas in fifties.items():
                yield Score(name, query, "fifties", group, "reliable_share", *_mean(table.reliable[areas]))
        del table  # Before the next is made.
    published = list(queries.published(name))
    tables = published[1:] or published  # The total comes first, and counts only where it is alone.
    yield Score(*key_of(name, QUERY_ERROR), len(sizes), float(np.mean([means[query] for query in tables])))
    yield Score(*key_of(name, WORST_ENTRY), len(sizes), max(worst[query] for query in published))


def _summarise(table: Comparison, areas: Ints, total: bool) -> dict[str, tuple[int, float]]:
    """Each metric's number of areas and its value. One that would divide by zero is left out."""
    inhabited = areas[table.sizes[areas] > 0]
    errors, sizes = table.absolute[areas], table.sizes[inhabited]
    true, published, both = (each[areas].sum() for each in table.occupied)
    # The errors that so many percent of the areas do not exceed, with the ranks found in whole numbers.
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
        metrics[BIAS] = _mean(signed[areas])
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
