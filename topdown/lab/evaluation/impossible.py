"""Smallest areas that cannot exist, or hardly can, counted in the truth and in the release."""

from collections.abc import Iterator

import numpy as np

from topdown.common.arrays import Bools, Ints
from topdown.geography.batches import BatchedGeography
from topdown.geography.tree import Geography
from topdown.lab.evaluation.comparison import Comparison, Table, row_sums
from topdown.lab.evaluation.metrics import Score
from topdown.pipeline.model import Pipeline
from topdown.pipeline.rules import Rules, show

_MOST_VALUES = 200
"""An attribute with more values than this is not searched for uniform areas."""


def impossible_areas(pipeline: Pipeline, geography: Geography, smallest: Comparison) -> Iterator[Score]:
    """The breakdown `impossible` counts areas that break a constraint. `implausible` counts those that are
    empty, at odds with the size hint, or in which everyone has one value, such as areas of children alone."""
    level, areas = pipeline.levels[-1], len(smallest.sizes)
    for breakdown, find in ("impossible", _broken), ("implausible", _odd):
        for metric, table in ("true_areas", smallest.true), ("published_areas", smallest.published):
            for check, count in dict(find(pipeline, geography, table)).items():
                yield Score(level, "", breakdown, check, metric, areas, count)


def _broken(pipeline: Pipeline, geography: Geography, table: Table) -> Iterator[tuple[str, int]]:
    def count(cells: Bools) -> Ints:
        return row_sums(table, table.data * cells[table.indices])

    whole = BatchedGeography(geography, [[0]] * len(geography.levels), pipeline.bound_columns)
    for rule, bounds in Rules(pipeline).input_bounds(whole.areas(whole.batches[-1][0])):
        counts = count(rule.sets == 0)[:, None]
        yield f"breaks {rule.name}", int(np.count_nonzero((counts < bounds.low) | (counts > bounds.high)))
    for each in pipeline.constraints:
        if each.if_any is not None and each.then_some is not None:
            some, needed = (count(pipeline.cells.select(where)) for where in (each.if_any, each.then_some))
            check = f"has somebody whose {show(each.if_any)}, but nobody whose {show(each.then_some)}"
            yield check, int(np.count_nonzero((some > 0) & (needed == 0)))


def _odd(pipeline: Pipeline, geography: Geography, table: Table) -> Iterator[tuple[str, int]]:
    inhabited, hint = np.diff(table.indptr) > 0, pipeline.geography.size
    yield "empty", int(np.count_nonzero(~inhabited))
    if hint:
        expected = np.array(geography.table[hint]) > 0
        yield f"inhabited, but {hint} is 0", int(np.count_nonzero(inhabited & ~expected))
        yield f"empty, but {hint} is above 0", int(np.count_nonzero(~inhabited & expected))
    for axis in pipeline.cells.attributes + pipeline.cells.recodes:
        if 1 < len(axis.values) <= _MOST_VALUES:
            codes, starts = pipeline.cells.codes(axis)[table.indices], table.indptr[:-1][inhabited]
            least, most = np.minimum.reduceat(codes, starts), np.maximum.reduceat(codes, starts)
            uniform = np.bincount(least[least == most], minlength=len(axis.values))
            for value, areas in zip(axis.values, uniform.tolist(), strict=True):
                yield f"everyone has {axis.name} {value}", areas
