"""Smallest areas that cannot exist, or hardly can, counted in the truth and in the release."""

from collections.abc import Iterator

import numpy as np

from topdown.common.arrays import Bools, Floats, Ints
from topdown.geography.tree import Geography
from topdown.lab.evaluation.comparison import Records
from topdown.lab.evaluation.metrics import Score
from topdown.pipeline.constraints import Bound
from topdown.pipeline.fields import Where
from topdown.pipeline.model import Pipeline
from topdown.pipeline.rules import show

_MOST_VALUES = 200
"""An attribute with more values than this is not searched for uniform areas."""

Check = tuple[str, Bools]
"""A name, and the areas that it marks in the truth and in the release: `(2, areas)`."""


def impossible_areas(pipeline: Pipeline, records: Records) -> Iterator[Score]:
    """The breakdown `impossible` counts areas that break a constraint. `implausible` counts those that are
    empty, at odds with the size hint, or in which everyone has one value, such as areas of children alone."""
    for breakdown, find in ("impossible", _broken), ("implausible", _odd):
        for check, marked in find(pipeline, records):
            for metric, areas in zip(("true_areas", "published_areas"), marked, strict=True):
                yield Score(pipeline.levels[-1], "", breakdown, check, metric, len(areas), int(areas.sum()))


def _broken(pipeline: Pipeline, records: Records) -> Iterator[Check]:
    for number, rule in enumerate((each for each in pipeline.constraints if each.if_any is None), 1):
        counts = _counts(records, rule.where)
        low, high = _limit(rule.min, records.geography, 0), _limit(rule.max, records.geography, np.inf)
        yield f"breaks constraint {number} (where {show(rule.where)})", (counts < low) | (counts > high)
    for rule in pipeline.constraints:
        if rule.if_any is not None:
            check = f"has somebody whose {show(rule.if_any)}, but nobody whose {show(rule.then_some)}"
            yield check, (_counts(records, rule.if_any) > 0) & (_counts(records, rule.then_some) == 0)


def _odd(pipeline: Pipeline, records: Records) -> Iterator[Check]:
    inhabited, hint = _counts(records, None) > 0, pipeline.geography.size
    yield "empty", ~inhabited
    if hint:
        expected = np.array(records.geography.table[hint]) > 0
        yield f"inhabited, but {hint} is 0", inhabited & ~expected
        yield f"empty, but {hint} is above 0", ~inhabited & expected
    for axis in pipeline.cells.attributes + pipeline.cells.recodes:
        if 1 < len(axis.values) <= _MOST_VALUES:
            table, only = records.table(pipeline.levels[-1], (axis.name,)), np.full(inhabited.shape, -1)
            for row, side in zip(only, (table.true, table.published), strict=True):
                uniform = np.flatnonzero(np.diff(side.indptr) == 1)
                row[uniform] = table.entries[side.indices[side.indptr[uniform]]]
            for position, value in enumerate(axis.values):
                yield f"everyone has {axis.name} {value}", only == position


def _counts(records: Records, where: Where | None) -> Ints:
    """Each smallest area's true and published count of some cells: `(2, areas)`."""
    table = records.table(records.geography.levels[-1].name, (), where)
    return np.array([table.sizes, table.published_sizes])


def _limit(bound: Bound | None, geography: Geography, otherwise: float) -> Floats | float:
    """A bound that is taken from another release is passed over."""
    if bound is None or bound.release:
        return otherwise
    return np.array(geography.table[bound.column], float) * bound.times if bound.column else bound.times
