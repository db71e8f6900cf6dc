"""Cross-tabulations of cells. A cell is one value of every attribute, numbered in C order."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from topdown.common.arrays import Ints
from topdown.common.errors import UserError, unknown

Value = int | str
_LOOKED_UP = 1 << 16  # Up to so many cells, a table of their entries stays in the processor's cache.


@dataclass(frozen=True)
class Axis:
    """An attribute or a recode. Value `v` of attribute number `attribute` is `values[codes[v]]` here."""

    name: str
    values: tuple[Value, ...]
    attribute: int
    codes: tuple[int, ...]

    def positions(self, values: Iterable[Value]) -> list[int]:
        """Where these values stand on the axis."""
        known = {str(value): position for position, value in enumerate(self.values)}
        try:
            return [known[str(value)] for value in values]
        except KeyError as error:
            raise UserError(unknown(f"value of {self.name}", error.args[0], self.values)) from None


@dataclass(frozen=True, eq=False)
class Margin:
    """A cross-tabulation by `axes`, of a schema whose attributes have `attribute_sizes` values."""

    axes: tuple[Axis, ...]
    attribute_sizes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.values) for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def entries(self, cells: Ints) -> Ints:
        """The one entry, in C order of `axes`, that each cell counts towards."""
        return self.index[cells] if math.prod(self.attribute_sizes) <= _LOOKED_UP else self._compute(cells)

    @cached_property
    def index(self) -> Ints:
        """The entry of every cell, `(cells,)`. It is for schemas that are small enough to list."""
        return self._compute(np.arange(math.prod(self.attribute_sizes)))

    def _compute(self, cells: Ints) -> Ints:
        entries = np.zeros(len(cells), np.int64)
        for axis in self.axes:
            stride = np.int64(math.prod(self.attribute_sizes[axis.attribute + 1 :]))
            values = cells // stride % self.attribute_sizes[axis.attribute]
            entries = entries * len(axis.values) + np.array(axis.codes)[values]
        return entries
