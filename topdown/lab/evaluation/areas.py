"""Which areas are wrong: the error of each one's total, and those that cannot exist, or hardly can."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from topdown.common.arrays import Bools, Floats, Ints
from topdown.geography.tree import Geography
from topdown.lab.evaluation.comparison import Comparison
from topdown.lab.evaluation.metrics import Score
from topdown.lab.evaluation.slices import SlicedRecords
from topdown.lab.reports.words import labelled, spaced
from topdown.pipeline.constraints import Bound
from topdown.pipeline.model import Pipeline
from topdown.pipeline.rules import show
from topdown.reading.fields import Where

IMPOSSIBLE, IMPLAUSIBLE = "impossible", "implausible"
_MOST_VALUES = 200
"""An attribute with more values than this is not searched for uniform areas."""


class AreaCheck(NamedTuple):
    """`marked` is `(2, smallest areas)`: those that it finds in the truth, and in the release.

    `name` has the pipeline's own names and values, for metrics.csv. `label` says the same for a reader.
    """

    breakdown: str
    name: str
    label: str
    marked: Bools


def area_errors(pipeline: Pipeline, records: SlicedRecords) -> pd.DataFrame:
    """A row for every area's total. There is a column of names if the geography has any."""
    parts = []
    for name in pipeline.geographies:
        totals = records.table(name, ())
        ids = records.geography.areas_of(name)[0].cast(pa.string())
        columns = {"geography": pa.repeat(name, len(ids)), "area": ids}
        columns |= {"true": totals.sizes, "published": totals.published_sizes, "error": totals.signed}
        if (names := records.geography.names_of(name)) is not None:
            columns["name"] = names.cast(pa.string())
        parts.append(pa.table(columns))
    return pd.DataFrame(pa.concat_tables(parts, promote_options="default").to_pandas())


def check_areas(pipeline: Pipeline, records: SlicedRecords) -> Iterator[tuple[Score, str]]:
    """How many areas each check finds on each side, with the check's label."""
    for checks in _impossible(pipeline, records), _implausible(pipeline, records):
        for breakdown, name, label, marked in checks:
            for metric, areas in zip(("true_areas", "published_areas"), marked, strict=True):
                count = int(areas.sum())
                yield Score(pipeline.levels[-1], "", breakdown, name, metric, len(areas), count), label


def _impossible(pipeline: Pipeline, records: SlicedRecords) -> Iterator[AreaCheck]:
    """Areas that break a constraint."""

    def check(words: str, marked: Bools, *conditions: Where) -> AreaCheck:
        name = words.format(*map(show, conditions))
        label = words.format(*(show(labelled(pipeline, where)) for where in conditions))
        return AreaCheck(IMPOSSIBLE, name, label, marked)

    for number, rule in enumerate((each for each in pipeline.constraints if each.if_any is None), 1):
        counts = _counts(records, rule.where)
        low, high = _limit(rule.min, records.geography, 0), _limit(rule.max, records.geography, np.inf)
        yield check(f"breaks constraint {number} (where {{}})", (counts < low) | (counts > high), rule.where)
    for rule in pipeline.constraints:
        if rule.if_any is not None and rule.then_some is not None:
            broken = (_counts(records, rule.if_any) > 0) & (_counts(records, rule.then_some) == 0)
            yield check("has somebody whose {}, but nobody whose {}", broken, rule.if_any, rule.then_some)


def _implausible(pipeline: Pipeline, records: SlicedRecords) -> Iterator[AreaCheck]:
    """Areas that are empty, at odds with the size hint, or uniform, such as those of children alone."""
    inhabited, level = _counts(records, None) > 0, pipeline.levels[-1]
    patterns = {"empty": ~inhabited}
    if hint := pipeline.geography.size:
        expected = np.array(records.geography.table[hint]) > 0
        patterns[f"inhabited, but {hint} is 0"] = inhabited & ~expected
        patterns[f"empty, but {hint} is above 0"] = ~inhabited & expected
    for name, marked in patterns.items():
        yield AreaCheck(IMPLAUSIBLE, name, spaced(name), marked)
    for axis in pipeline.cells.attributes + pipeline.cells.recodes:
        if 1 < len(axis.values) <= _MOST_VALUES:
            only = np.hstack([_only_values(each) for each in records.slices(level, (axis.name,))])
            for position, label in enumerate(pipeline.labels_of(axis.name)):
                name = f"everyone has {axis.name} {axis.values[position]}"
                words = f"everyone's {spaced(axis.name)} is {label}"
                yield AreaCheck(IMPLAUSIBLE, name, words, only == position)


def _only_values(table: Comparison) -> Ints:
    """`(2, areas)`: the position of the one value that everyone in an area has, or else -1."""
    only = np.full((2, len(table.sizes)), -1)
    for row, side in zip(only, (table.true, table.published), strict=True):
        uniform = np.flatnonzero(np.diff(side.indptr) == 1)
        row[uniform] = table.entries[side.indices[side.indptr[uniform]]]
    return only


def _counts(records: SlicedRecords, where: Where | None) -> Ints:
    """Each smallest area's true and published count of some cells: `(2, areas)`."""
    slices = records.slices(records.geography.levels[-1].name, (), where)
    return np.hstack([[each.sizes, each.published_sizes] for each in slices])


def _limit(bound: Bound | None, geography: Geography, otherwise: float) -> Floats | float:
    """A bound that is taken from another release is passed over."""
    if bound is None or bound.release:
        return otherwise
    return np.array(geography.table[bound.column], float) * bound.times if bound.column else bound.times
