"""The entries of queries that the public constraints make zero. They get no noise and are not stored.

For example, a tract with no prison has nobody in any entry for prisoners, and a block with no dwelling of
any kind has nobody in any entry at all. Only constraints that the input is checked against are used.
Format version 2 of a release is defined by these masks, so a change to them is a change of format.
"""

import math
from functools import lru_cache

import numpy as np

from topdown.common.arrays import Bools
from topdown.common.margins import Margin
from topdown.geography.batches import Areas
from topdown.pipeline.design import Design
from topdown.privacy.measure import Mask

_COMBINATIONS = 1 << 14
"""Of the attributes that the constraints name. Each batch lists them, so a constraint that would make more
is passed over. The US detailed file has 4,872."""
_KINDS_KEPT = 256
"""Kinds of area whose masks are kept from batch to batch."""


class _Zeros:
    """The constraints that can make cells empty, and what they leave of one level's queries."""

    def __init__(self, design: Design, depth: int) -> None:
        schema, named, used = design.pipeline.cells, frozenset[int](), []
        for each in design.pipeline.constraints:
            more = named.union(schema.chosen(each.where))
            if each.can_empty and math.prod(schema.shape[k] for k in more) <= _COMBINATIONS:
                named = more
                used.append(each)
        # A constraint applies where its column is 0 or, if it has none, everywhere.
        self.columns = [each.max.column if each.max and each.max.times else None for each in used]
        # One cell stands for each combination of the values of the attributes that are named.
        values = (np.arange(size if k in named else 1) for k, size in enumerate(schema.shape))
        cells = np.ravel(np.ravel_multi_index(np.ix_(*values), schema.shape))
        self.members = np.array([schema.matches(each.where, cells) for each in used], bool)
        self.queries = []
        for axes in (query.margin.axes for query in design.budget.levels[depth]):
            entries = Margin(tuple(a for a in axes if a.attribute in named), schema.shape).entries(cells)
            self.queries.append((entries, [len(a.values) if a.attribute in named else 1 for a in axes]))
        self.open_entries = lru_cache(maxsize=_KINDS_KEPT)(self._open_entries)

    def _open_entries(self, applies: bytes) -> list[Bools]:
        """For each query, which entries these constraints leave a cell. It broadcasts to its margin."""
        possible = ~(np.frombuffer(applies, bool) @ self.members)
        return [
            np.bincount(entries[possible], minlength=math.prod(shape)).reshape(shape) > 0
            for entries, shape in self.queries
        ]


_zeros_of = lru_cache(maxsize=8)(_Zeros)


def masks(design: Design, areas: Areas) -> list[Mask | None]:
    """For each of the level's queries, the entries to draw, or None if that is all of them."""
    zeros, queries = _zeros_of(design, areas.batch.depth), design.budget.levels[areas.batch.depth]
    if not zeros.columns or design.budget.response:  # Randomised reports obey no constraint.
        return [None] * len(queries)
    applies = np.zeros((len(areas), len(zeros.columns)), bool)
    for k, column in enumerate(zeros.columns):
        applies[:, k] = column is None or areas.column(column) == 0
    # Areas in which the same constraints apply are of one kind. Rows are far quicker to sort as bytes.
    packed = np.packbits(applies, axis=1)
    rows = packed.view(f"V{packed.shape[1]}").ravel()
    _, examples, kinds = np.unique(rows, return_index=True, return_inverse=True)
    by_kind = [zeros.open_entries(applies[area].tobytes()) for area in examples]
    found: list[Mask | None] = []
    for query, own in zip(queries, zip(*by_kind, strict=True), strict=True):
        patterns = np.broadcast_to(own, (len(own), *query.margin.shape)).reshape(len(own), -1)
        found.append(None if patterns.all() else Mask(patterns, kinds))
    return found
