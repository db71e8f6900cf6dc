"""The entries of a table: the values of `by`, among the cells that `where` leaves, and their subtotals."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Axis, Margin, Value
from topdown.common.schema import Schema, parents, stand_in
from topdown.pipeline.crosstabs import Crosstab
from topdown.reading.fields import Where


@dataclass(frozen=True, eq=False)
class Breakdown:
    """A value that `where` excludes has no entry: by age, where adults, starts at 18."""

    schema: Schema
    by: tuple[str, ...] = ()
    where: Where = field(default_factory=dict)

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return self.schema.margin(self.by).axes

    @cached_property
    def shown(self) -> list[Ints]:
        """For each axis, the positions of the values that have entries."""
        chosen = self.schema.chosen(self.where)
        if not all(values.any() for values in chosen.values()):
            raise UserError("no cell meets all the conditions in where")
        return [np.unique(np.array(axis.codes)[chosen.get(axis.attribute, ...)]) for axis in self.axes]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.shown))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def entries(self, cells: Ints) -> Ints:
        """The entry that each cell counts towards, or -1."""
        if len(cells) > self.schema.size:  # Looking them up is quicker.
            return _all_entries(self)[cells]
        entries = np.zeros(len(cells), np.int64)
        for axis, shown in zip(self.axes, self.shown, strict=True):
            entries = entries * len(shown) + np.searchsorted(shown, self.schema.positions(axis, cells))
        return np.where(self.schema.matches(self.where, cells), entries, -1)

    def positions(self, entries: Ints) -> list[Ints]:
        """For each axis, the position on it of each of these entries."""
        numbers = np.unravel_index(entries, self.shape) if self.axes else ()
        return [shown[own] for shown, own in zip(self.shown, numbers, strict=True)]

    def in_margin(self, entries: Ints) -> Ints:
        """Where these entries stand in the whole margin `by`."""
        places = np.zeros(len(entries), np.int64)
        for axis, positions in zip(self.axes, self.positions(entries), strict=True):
            places = places * len(axis.values) + positions
        return places

    def margins(self, leading: bool = False) -> list["Breakdown"]:
        """The total, the subtotals and lastly itself. Each axis is summed over, or is at a level of its tree.

        The `leading` ones sum over no axis without all that follow it, as the headings of a sheet do.
        """
        levels = [[level.name for level in self.schema.levels(name)] for name in self.by]
        if leading:
            chosen = [by for count in range(len(levels) + 1) for by in product(*levels[:count])]
        else:
            chosen = [tuple(filter(None, by)) for by in product(*(["", *own] for own in levels))]
        return [Breakdown(self.schema, by, self.where) for by in chosen]

    def within(self, margin: "Breakdown") -> Ints:
        """For each entry, the one that it counts towards in one of its `margins`."""
        entries = np.zeros((), np.int64)
        coarser = {axis.attribute: number for number, axis in enumerate(margin.axes)}
        for axis, shown in zip(self.axes, self.shown, strict=True):
            if axis.attribute in coarser:
                above, kept = margin.axes[coarser[axis.attribute]], margin.shown[coarser[axis.attribute]]
                entries = entries[..., None] * len(kept) + np.searchsorted(kept, parents(axis, above)[shown])
            else:
                entries = entries[..., None].repeat(len(shown), axis=-1)
        return entries.ravel()

    def as_margin(self) -> tuple[Margin, Ints]:
        """A margin of all cells that holds the entries, and their places in it.

        Each attribute that `where` restricts gets one more value, for all that is left out.
        """
        axes, kept = [], np.ones(1, bool)
        for attribute, groups in Crosstab.of(self.schema, self.by, self.where).groups.items():
            values, codes = np.unique(groups, return_inverse=True)
            axes.append(Axis("", tuple(values.tolist()), attribute, tuple(codes.tolist())))
            kept = np.outer(kept, values >= 0).ravel()
        return Margin(tuple(axes), self.schema.shape), np.flatnonzero(kept)


@lru_cache(maxsize=1)
def _all_entries(breakdown: Breakdown) -> Ints:
    return breakdown.entries(np.arange(breakdown.schema.size))


class Code(NamedTuple):
    """A value of the `axis` at some `depth` of a tree, and its parent's number."""

    axis: Axis
    depth: int
    position: int
    parent: int

    @property
    def value(self) -> Value:
        return self.axis.values[self.position]


class Outline:
    """The codes of an axis and of the `levels` above it, each before its parts.

    They are numbered from 1, as 0 is the total. `numbers` has those of each level's values, with -1 for a
    value that only repeats the one below it, as happens in a ragged tree.
    """

    def __init__(self, levels: tuple[Axis, ...]) -> None:
        self.levels = levels
        self.codes: list[Code] = []
        self.numbers = [np.full(len(level.values), -1, np.int32) for level in levels]
        self._children: list[list[list[int]]] = [[[] for _ in level.values] for level in levels]
        for depth, lower in enumerate(levels[1:]):
            for child, parent in enumerate(parents(lower, levels[depth]).tolist()):
                self._children[depth][parent].append(child)
        for position in range(len(levels[0].values)):
            self._add(Code(levels[0], 0, position, 0))

    def _add(self, code: Code) -> None:
        depth, parent = code.depth + 1, code.parent
        children = self._children[code.depth][code.position]
        only_child = str(self.levels[depth].values[children[0]]) if len(children) == 1 else None
        if only_child is None or str(code.value) not in (only_child, stand_in(only_child)):
            self.codes.append(code)
            parent = self.numbers[code.depth][code.position] = len(self.codes)
        for child in children:
            self._add(Code(self.levels[depth], depth, child, parent))


def example_cells(margin: Margin, chosen: Mapping[int, Bools] | None = None) -> Ints:
    """One cell of each entry, `(entries,)`. It takes `chosen` values of the attributes where it can."""
    sizes, chosen = margin.attribute_sizes, dict(chosen or {})
    cells = np.zeros(1, np.int64)
    for axis in margin.axes:
        values = np.argsort(~chosen.pop(axis.attribute, np.ones(len(axis.codes), bool)), kind="stable")
        examples = values[np.unique(np.array(axis.codes)[values], return_index=True)[1]]
        cells = (cells[:, None] + examples * math.prod(sizes[axis.attribute + 1 :])).ravel()
    return cells + sum(int(own.argmax()) * math.prod(sizes[each + 1 :]) for each, own in chosen.items())
