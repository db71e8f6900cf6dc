"""The amounts that sums add up, as whole units."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from topdown.common.arrays import Floats, Ints
from topdown.common.errors import UserError
from topdown.inputs.columns import Column
from topdown.inputs.numbers import parsed
from topdown.inputs.text import flags
from topdown.pipeline.budget import amounts_of
from topdown.pipeline.model import Pipeline
from topdown.pipeline.sums import Sum

_MISSING = np.iinfo(np.int64).min
_FARTHEST = 2**53  # Far past any end, so that cutting an amount here changes no clipped one.


def read_amounts(column: Column, declared: Sum) -> Ints:
    """Each row's amount, unclipped. One that is missing is marked, for `counted_amounts` to judge."""
    unstated = flags(pc.equal(column.values, "")) | column.marked(column.request.file.not_stated)
    marks = {mark: column.marked({column.name: [mark]}) if mark else unstated for mark in declared.missing}
    marked = np.any([column.marked(column.request.file.not_stated), *marks.values()], axis=0)
    numbers = parsed(replace(column, values=pc.if_else(marked, "", column.values), unlabelled=None))
    numbers = np.where(marked, np.nan, numbers)
    for mark in sorted(marks):  # A mark that is named wins over the amount for all that are not stated.
        numbers[marks[mark]] = float(declared.missing[mark])
    return in_units(numbers, declared)[column.codes]


def in_units(numbers: Floats | Ints, declared: Sum) -> Ints:
    """The nearest whole number of units. Halves go to the even one, which keeps sums unbiased."""
    known = np.isfinite(numbers)
    scaled = np.where(known, numbers, 0).clip(-_FARTHEST, _FARTHEST) * float(declared.unit.denominator)
    units = np.rint(scaled / declared.unit.numerator).clip(-_FARTHEST, _FARTHEST).astype(np.int64)
    return np.where(known, units, _MISSING)


def counted_amounts(
    pipeline: Pipeline, name: str, amounts: Ints, cells: Ints, error: Callable[[int, str], UserError]
) -> Ints:
    """The amounts as the kernel takes them. `error` names a record's place, with a cause.

    A record outside the sum's `where` gets the centre of the range, which adds nothing to what is measured.
    """
    assert pipeline.sums
    if where := pipeline.sums[name].where:
        amounts = np.where(pipeline.cells.matches(where, cells), amounts, amounts_of(pipeline)[name].centre)
    for record in np.flatnonzero(amounts == _MISSING)[:1].tolist():
        raise error(
            record,
            f"is not an amount. Say what it counts as in sums.{name}.missing, or leave such records out "
            f"with sums.{name}.where",
        )
    return amounts
