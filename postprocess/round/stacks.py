"""Small families are rounded several at a time, since a program costs more to set up than to solve.

Their tables are stacked one above the other, as if they were one family with the cells of all. They
share no row and no margin, so each is rounded as it would be alone.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.family import Region
from topdown.postprocess.round.rounding import round_table

_STACK = 16_000
"""The counts in a stack. Some twenty families of blocks leave HiGHS a few hundred choices."""


class Fitted(NamedTuple):
    """A family's fitted table `(cells, children)`, its region, and the schema's number of each cell."""

    table: Floats
    region: Region
    cells: Ints


def round_tables(families: Sequence[Fitted], chain: Ints) -> list[Ints | None]:
    """`round_table` for each family, or None if its stack had no rounding. `chain` is of all cells."""
    rounded: list[Ints | None] = [None] * len(families)
    for numbers in _stacks([family.table.shape for family in families]):
        stack = [families[k] for k in numbers]
        lengths = [len(family.cells) for family in stack]
        own = chain.take(np.concatenate([family.cells for family in stack]), axis=1)
        own += np.repeat(np.arange(len(stack)) * (own.max() + 1), lengths)
        if (whole := round_table(*_stacked(stack), own)) is not None:
            for k, stop, length in zip(numbers, np.cumsum(lengths).tolist(), lengths, strict=True):
                rounded[k] = whole[stop - length : stop, : families[k].table.shape[1]]
    return rounded


def _stacks(shapes: Sequence[tuple[int, ...]]) -> Iterator[list[int]]:
    """Families of about as many children go together, so that little of a stack is padding."""
    stack: list[int] = []
    height = 0
    for k in sorted(range(len(shapes)), key=lambda k: shapes[k][1]):
        cells, children = shapes[k]
        if stack and (height + cells) * children > _STACK:
            yield stack
            stack, height = [], 0
        stack.append(k)
        height += cells
    if stack:
        yield stack


def _stacked(stack: Sequence[Fitted]) -> tuple[Floats, Region]:
    """A family with too few children gets more, which are empty and have no bounds."""
    regions = [family.region for family in stack]
    cells, rows = sum(len(region.open) for region in regions), sum(len(region.low) for region in regions)
    children, layers = (
        max(region.open.shape[1] for region in regions),
        max(len(each.rows) for each in regions),
    )
    table = np.zeros((cells, children))
    whole = Region(
        parent=np.concatenate([region.parent for region in regions]),
        open=np.zeros(table.shape, bool),
        rows=np.full((layers, cells), -1),
        low=np.zeros((rows, children)),
        high=np.full((rows, children), np.inf),
    )
    cell = row = 0
    for own, region, _ in stack:
        own_cells, own_rows = slice(cell, cell + len(own)), slice(row, row + len(region.low))
        real = slice(own.shape[1])
        table[own_cells, real], whole.open[own_cells, real] = own, region.open
        if len(region.low):
            whole.rows[: len(region.rows), own_cells] = np.where(region.rows < 0, -1, region.rows + row)
            whole.low[own_rows, real], whole.high[own_rows, real] = region.low, region.high
        cell, row = own_cells.stop, own_rows.stop
    return table, whole
