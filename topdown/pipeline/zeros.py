"""The entries of queries that the public constraints make zero. They get no noise and are not stored.

For example, a tract with no prison has nobody in any entry for prisoners, and a block with no dwelling of
any kind has nobody in any entry at all. Only constraints that the input is checked against are used.
Format version 2 of a release is defined by these masks, so a change to them is a change of format.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from topdown.common.arrays import Bools, Ints
from topdown.common.margins import Margin
from topdown.common.schema import Schema
from topdown.geography.batches import Areas
from topdown.pipeline.constraints import Constraint
from topdown.pipeline.design import Design
from topdown.privacy.measure import Mask

_COMBINATIONS = 1 << 14
"""Of the attributes that the constraints name. Each batch lists them, so a constraint that would make more
is passed over. The US detailed file has 4,872."""


def masks(design: Design, areas: Areas) -> list[Mask | None]:
    """For each of the level's queries, the entries to draw, or None if that is all of them."""
    zeros, queries = _zeros_of(design), design.budget.levels[areas.batch.depth]
    if not zeros.columns or design.budget.response:  # Randomised reports obey no constraint.
        return [None] * len(queries)
    applies, kinds = zeros.kinds(areas)
    possible = ~(applies @ zeros.members)
    patterns = (zeros.open_entries(possible, query.margin) for query in queries)
    return [None if each.all() else Mask(each, kinds) for each in patterns]


@dataclass(frozen=True, eq=False)
class _Zeros:
    attributes: frozenset[int]
    """The numbers of those that the constraints name."""
    cells: Ints
    """One cell for each combination of their values."""
    members: Bools
    """`(constraints, cells)`."""
    columns: tuple[str | None, ...]
    """For each constraint, the column whose zeros say where it applies, or None if it does everywhere."""

    def kinds(self, areas: Areas) -> tuple[Bools, Ints]:
        """Which constraints apply in each kind of area, `(kinds, constraints)`, and each area's kind."""
        applies = np.zeros((len(areas), len(self.columns)), bool)
        for k, column in enumerate(self.columns):
            applies[:, k] = column is None or areas.column(column) == 0
        packed = np.packbits(applies, axis=1)
        _, examples, kinds = np.unique(
            packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True
        )
        return applies[examples], kinds

    def open_entries(self, possible: Bools, margin: Margin) -> Bools:
        """`(kinds, entries)`: whether the entry has a cell that is `possible`, `(kinds, cells)`."""
        shape = [len(axis.values) if axis.attribute in self.attributes else 1 for axis in margin.axes]
        named = Margin(
            tuple(a for a in margin.axes if a.attribute in self.attributes), margin.attribute_sizes
        )
        kinds, cells = np.nonzero(possible)
        found = np.zeros((len(possible), named.size), bool)
        found[kinds, named.entries(self.cells)[cells]] = True
        return np.broadcast_to(found.reshape(-1, *shape), (len(found), *margin.shape)).reshape(len(found), -1)


@lru_cache(maxsize=2)
def _zeros_of(design: Design) -> _Zeros:
    schema, attributes = design.pipeline.cells, frozenset[int]()
    used: list[Constraint] = []
    for each in design.pipeline.constraints:
        if each.can_empty:
            more = attributes.union(schema.chosen(each.where))
            if math.prod(schema.shape[k] for k in more) <= _COMBINATIONS:
                attributes = more
                used.append(each)
    cells = _combinations(schema, attributes)
    members = np.array([schema.matches(each.where, cells) for each in used], bool)
    columns = tuple(each.max.column if each.max and each.max.times else None for each in used)
    return _Zeros(attributes, cells, members, columns)


def _combinations(schema: Schema, attributes: frozenset[int]) -> Ints:
    """The cells in which every other attribute has its first value."""
    cells = np.zeros(1, np.int64)
    for k, size in enumerate(schema.shape):
        cells = np.add.outer(cells * size, np.arange(size if k in attributes else 1)).ravel()
    return cells
