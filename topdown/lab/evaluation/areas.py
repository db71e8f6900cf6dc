"""Which areas are wrong: the error of each one's total, and those that cannot exist, or hardly can."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from topdown.common.arrays import Bools, Floats, Ints
from topdown.geography.tree import Geography
from topdown.lab.evaluation.comparison import Comparison, SlicedRecords
from topdown.lab.evaluation.metrics import Score
from topdown.lab.reports.words import labelled, spaced
from topdown.pipeline.constraints import Bound
from topdown.pipeline.model import Pipeline
from topdown.pipeline.rules import show
from topdown.reading.fields import Where

IMPOSSIBLE, IMPLAUSIBLE = "impossible", "implausible"
_MOST_VALUES = 200
"""An attribute with more values than this is not searched for uniform areas."""
_Check = tuple[str, str, Bools]
"""Its name for metrics.csv, the same for a reader, and what it finds on each side: `(2, smallest areas)`."""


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
    for breakdown, checks in (IMPOSSIBLE, _impossible), (IMPLAUSIBLE, _implausible):
        for name, label, marked in checks(pipeline, records):
            for metric, areas in zip(("true_areas", "published_areas"), marked, strict=True):
                count = int(areas.sum())
                yield Score(pipeline.levels[-1], "", breakdown, name, metric, len(areas), count), label


def _impossible(pipeline: Pipeline, records: SlicedRecords) -> Iterator[_Check]:
    """Areas that break a constraint."""

    def named(words: str, *conditions: Where) -> tuple[str, str]:
        labels = (labelled(pipeline, where) for where in conditions)
        return words.format(*map(show, conditions)), words.format(*map(show, labels))

    for number, rule in enumerate((each for each in pipeline.constraints if each.if_any is None), 1):
        counts = _counts(records, rule.where)
        low, high = _limit(rule.min, records.geography, 0), _limit(rule.max, records.geography, np.inf)
        yield *named(f"breaks constraint {number} (where {{}})", rule.where), (counts < low) | (counts > high)
    for rule in pipeline.constraints:
        if rule.if_any is not None and rule.then_some is not None:
            broken = (_counts(records, rule.if_any) > 0) & (_counts(records, rule.then_some) == 0)
            yield *named("has somebody whose {}, but nobody whose {}", rule.if_any, rule.then_some), broken


def _implausible(pipeline: Pipeline, records: SlicedRecords) -> Iterator[_Check]:
    """Areas that are empty, at odds with the size hint, or uniform, such as those of children alone."""
    inhabited, level = _counts(records, None) > 0, pipeline.levels[-1]
    yield "empty", "empty", ~inhabited
    if hint := pipeline.geography.size:
        expected = np.array(records.geography.table[hint]) > 0
        yield f"inhabited, but {hint} is 0", f"inhabited, but {spaced(hint)} is 0", inhabited & ~expected
        yield f"empty, but {hint} is above 0", f"empty, but {spaced(hint)} is above 0", ~inhabited & expected
    for axis in pipeline.cells.attributes + pipeline.cells.recodes:
        if 1 < len(axis.values) <= _MOST_VALUES:
            only = np.hstack([_only_values(each) for each in records.slices(level, (axis.name,))])
            for position, label in enumerate(pipeline.labels_of(axis.name)):
                name = f"everyone has {axis.name} {axis.values[position]}"
                yield name, f"everyone's {spaced(axis.name)} is {label}", only == position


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
