"""The cells of an area's table, and the margins and sets that can be named on them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from topdown.common import limits
from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.errors import UserError, unknown
from topdown.common.margins import Axis, Margin, Value


class Bounds(NamedTuple):
    """The least and the most that each set of cells may count: `(areas, sets)` each."""

    low: Floats
    high: Floats


@dataclass(frozen=True, eq=False)
class Rule:
    """Bounds on disjoint sets: cell `c` of the core is in set `sets[c]`, or in none if that is -1.

    An `exact` rule fixes a margin, so it covers every cell. Unless the core is the whole table, `locate`
    gives the sets of any cells of the whole table.
    """

    name: str
    sets: Ints
    size: int
    exact: bool
    locate: Callable[[Ints], Ints] | None = None
    fixed: bool = False
    """Whether each set's bounds are always equal, although the sets need not cover every cell."""

    def tally(self, counts: Counts, areas: int) -> Ints:
        """What each area of a whole table counts in each set: `(areas, sets)`."""
        sets = self.locate(counts.cells) if self.locate else self.sets[counts.cells]
        return counts._replace(cells=sets + 1).dense(areas, self.size + 1)[:, 1:]


@dataclass(frozen=True)
class Schema:
    """Attributes, whose combinations in C order are the cells, and recodes of them."""

    attributes: tuple[Axis, ...]
    recodes: tuple[Axis, ...] = ()
    trees: tuple[tuple[str, ...], ...] = ()
    """Each code tree's axes, from its top level down to its attribute."""

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.values) for axis in self.attributes)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    def has_idle_leaves(self, entries: int) -> bool:
        """Whether a large tree would cost far more, in each area, than its largest query of `entries`."""
        is_large = any(len(self.axis(tree[-1]).values) > limits.DENSE_LEAVES for tree in self.trees)
        return is_large and self.size > entries * limits.DENSE_DETAIL

    def axis(self, name: str) -> Axis:
        axes = {axis.name: axis for axis in self.attributes + self.recodes}
        if name not in axes:
            raise UserError(unknown("attribute or recode", name, axes))
        return axes[name]

    def levels(self, name: str) -> tuple[Axis, ...]:
        """The levels of a tree from its top down to this axis, which is alone if it is in no tree."""
        tree = next((each for each in self.trees if name in each), (name,))
        return tuple(map(self.axis, tree[: tree.index(name) + 1]))

    def margin(self, names: Sequence[str]) -> Margin:
        """The margin by these attributes and recodes; by none, it is the total."""
        axes = tuple(self.axis(name) for name in names)
        if len({axis.attribute for axis in axes}) < len(axes):
            raise UserError(f"[{', '.join(names)}] uses one attribute twice, itself or through a recode")
        return Margin(axes, self.shape)

    def positions(self, axis: Axis, cells: Ints) -> Ints:
        """The position of each of these cells on the axis."""
        return np.array(axis.codes)[self._values(axis.attribute, cells)]

    def chosen(self, where: Mapping[str, Sequence[Value]]) -> dict[int, Bools]:
        """For the number of each attribute that `where` restricts, which of its values are left.

        Raises a `UserError` for an unknown name or value.
        """
        chosen: dict[int, Bools] = {}
        for name, values in where.items():
            axis = self.axis(name)
            listed = np.isin(axis.codes, axis.positions(values))
            chosen[axis.attribute] = listed & chosen.get(axis.attribute, listed)
        return chosen

    def matches(self, where: Mapping[str, Sequence[Value]], cells: Ints) -> Bools:
        """Whether each of these cells takes one of the listed values on every named axis."""
        matching = np.ones(len(cells), bool)
        for attribute, values in self.chosen(where).items():
            matching &= values[self._values(attribute, cells)]
        return matching

    def codes(self, axis: Axis) -> Ints:
        """`positions` of every cell, `(cells,)`. It is for schemas that are small enough to list."""
        return self.positions(axis, np.arange(self.size))

    def select(self, where: Mapping[str, Sequence[Value]]) -> Bools:
        """`matches` of every cell, `(cells,)`. It is for schemas that are small enough to list."""
        return self.matches(where, np.arange(self.size))

    def _values(self, attribute: int, cells: Ints) -> Ints:
        return cells // np.int64(math.prod(self.shape[attribute + 1 :])) % self.shape[attribute]


def common_classes(size: int, marks: Sequence[Ints]) -> Ints:
    """Number `size` values by first appearance, so that those with the same marks have the same number.

    No mark is negative.
    """
    classes = np.zeros(size, np.int64)
    for mark in marks:
        _, firsts, kinds = np.unique(
            classes * (mark.max() + 1) + mark, return_index=True, return_inverse=True
        )
        classes = np.argsort(np.argsort(firsts))[kinds]
    return classes


def parents(axis: Axis, above: Axis) -> Ints:
    """For each value of an axis, its position on a coarser one."""
    positions = np.zeros(len(axis.values), np.int64)
    positions[list(axis.codes)] = above.codes
    return positions


def stand_in(code: Value) -> str:
    """What a code that stands for itself is called in a level where another code has its text."""
    return f"{code} (itself)"


def follows_from(coarse: Ints, fine: Ints) -> bool:
    """Whether values of the same `fine` class always have the same `coarse` one."""
    implied = np.zeros(fine.max() + 1, np.int64)
    implied[fine] = coarse
    return bool((implied[fine] == coarse).all())
