"""Structural zeros in a schema that is too large to list: where records can be, and random ones there.

The attributes are summed out one at a time, as in variable elimination (Dechter, 1999). So the work
follows the few attributes that zeros link to each other, and not the number of cells.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.errors import UserError

_LINKED = 2**24
"""Combinations of values that zeros may link, so that no table passes 128 MB."""
_DRAWN_AT_ONCE = 2**22
"""Numbers held while drawing, which is 32 MB."""


@dataclass(frozen=True, eq=False)
class Zero:
    """No record has one of the `chosen` values, `(values,)`, in every one of the attributes listed."""

    name: str
    chosen: Mapping[int, Bools]


@dataclass(frozen=True, eq=False)
class Zeros:
    """A schema's structural zeros. Value `v` of attribute `a` is `classes[a][v]` in the core."""

    rules: tuple[Zero, ...]
    classes: tuple[Ints, ...]

    @cached_property
    def allowed(self) -> Bools:
        """`(core cells,)`: whether a record can be there. Raises a `UserError` if zeros link too much."""
        *_, (_, possible) = self._eliminate([np.ones(size) for size in self.shape])
        return np.broadcast_to(possible > 0, self._core_shape).ravel()

    def draw(self, core_cells: Ints, shares: Sequence[Floats], rng: np.random.Generator) -> Ints:
        """A record in each of these core cells, as its values: `(records, attributes)`.

        Apart from the zeros, the attributes are independent, with positive `shares`, `(values,)` each.
        """
        wanted = np.array(np.unravel_index(core_cells, self._core_shape))
        known = wanted.copy()
        values = np.empty((len(core_cells), len(self.classes)), np.int64)
        for a, table in reversed(list(self._eliminate(shares))[:-1]):
            step = 1 + _DRAWN_AT_ONCE // table.shape[a]
            for part in (slice(start, start + step) for start in range(0, len(core_cells), step)):
                odds = _along(table, a, known[:, part]) * (self._atom_classes(a) == wanted[a, part, None])
                ends = odds.cumsum(axis=1)
                known[a, part] = (ends <= ends[:, -1:] * rng.random((len(ends), 1))).sum(axis=1)
            values[:, a] = _draw_within(self._atoms[a], shares[a], known[a], rng)
        return values

    def keep(self, old: Ints, new: Ints) -> Ints:
        """The `new` records, `(records, attributes)`, with each value of the `old` that changes no core
        cell and leads into no zero."""
        for a, classes in enumerate(self.classes):
            trial = new.copy()
            trial[:, a] = old[:, a]
            valid = classes[old[:, a]] == classes[new[:, a]]
            for rule in self.rules:
                valid &= ~np.all([chosen[trial[:, b]] for b, chosen in rule.chosen.items()], axis=0)
            new = np.where(valid[:, None], trial, new)
        return new

    def moved(self, cells: Ints, core_cells: Ints, rng: np.random.Generator) -> Ints:
        """Records in these core cells, `(records, attributes)`, as like those in `cells` as can be."""
        old = np.column_stack(np.unravel_index(cells, self.shape))
        return self.keep(old, self.draw(core_cells, [np.ones(size) for size in self.shape], rng))

    @property
    def shape(self) -> list[int]:
        return [len(classes) for classes in self.classes]

    @cached_property
    def _core_shape(self) -> tuple[int, ...]:
        return tuple(int(each.max()) + 1 for each in self.classes)

    @cached_property
    def _atoms(self) -> list[Ints]:
        """For each attribute, its values numbered so that neither a zero nor the core parts equal ones."""
        marks = [
            [classes, *(rule.chosen[a] for rule in self.rules if a in rule.chosen)]
            for a, classes in enumerate(self.classes)
        ]
        return [np.unique(np.array(each), axis=1, return_inverse=True)[1].ravel() for each in marks]

    def _examples(self, a: int) -> Ints:
        return np.unique(self._atoms[a], return_index=True)[1]

    def _atom_classes(self, a: int) -> Ints:
        """The core's class of each atom. It never decreases."""
        return self.classes[a][self._examples(a)]

    def _eliminate(self, shares: Sequence[Floats]) -> Iterator[tuple[int, Floats]]:
        """Each attribute in turn with the odds of its atoms, and last -1 with those of the core's cells.

        A table has an axis for every attribute. That axis runs over the atoms until the attribute's turn
        is past, and then over its classes. It has length 1 if the table does not depend on it.
        """
        rules, left = list(self.rules), list(range(len(self.classes)))
        tables: list[Floats] = []
        while left:
            a = min(left, key=lambda b: self._size(b, rules, tables))
            linked = [rule for rule in rules if a in rule.chosen]
            if (size := self._size(a, rules, tables)) > _LINKED:
                raise UserError(
                    f"constraints: {(linked or self.rules)[0].name} cannot be guaranteed: with other "
                    f"structural zeros it links {size:,} combinations of values, and the limit is "
                    f"{_LINKED:,}. Drop some zeros, or let each name fewer attributes"
                )
            table = self._on_axis(a, np.bincount(self._atoms[a], shares[a]))
            table = reduce(np.multiply, (each for each in tables if each.shape[a] > 1), table)
            for rule in linked:
                sides = (self._on_axis(b, chosen[self._examples(b)]) for b, chosen in rule.chosen.items())
                table = table * ~reduce(np.logical_and, sides)
            yield a, table
            firsts = np.unique(self._atom_classes(a), return_index=True)[1]
            tables = [*(each for each in tables if each.shape[a] == 1), np.add.reduceat(table, firsts, a)]
            rules = [rule for rule in rules if a not in rule.chosen]
            left.remove(a)
        # A rule that names no attribute is still left, and forbids everything.
        yield -1, reduce(np.multiply, tables) * (not rules)

    def _size(self, a: int, rules: Sequence[Zero], tables: Sequence[Floats]) -> int:
        """The numbers in the table of attribute `a`, if its turn came now."""
        linked = {a, *(b for rule in rules if a in rule.chosen for b in rule.chosen)}
        shape = [int(atoms.max()) + 1 if b in linked else 1 for b, atoms in enumerate(self._atoms)]
        shapes = [shape, *(each.shape for each in tables if each.shape[a] > 1)]
        return math.prod(map(max, zip(*shapes, strict=True)))

    def _on_axis(self, a: int, values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape([-1 if b == a else 1 for b in range(len(self.classes))])


def to_cells(values: Ints, shape: Sequence[int]) -> Ints:
    """The cells of records `(records, attributes)`."""
    return np.asarray(np.ravel_multi_index(tuple(values.T), tuple(shape)))


def _along(table: Floats, axis: int, positions: Ints) -> Floats:
    """The lines of a table along one axis, through the `(axes, records)` positions: `(records, length)`."""
    others = tuple(positions[b] if size > 1 else 0 for b, size in enumerate(table.shape) if b != axis)
    return np.asarray(np.moveaxis(table, axis, -1)[others])


def _draw_within(atoms: Ints, shares: Floats, drawn: Ints, rng: np.random.Generator) -> Ints:
    """A value of each drawn atom, by the values' shares."""
    order = np.argsort(atoms, kind="stable")
    ends = np.cumsum(shares[order])
    edges = np.searchsorted(atoms[order], np.arange(atoms.max() + 2))
    starts = np.append(0, ends)[edges]
    points = starts[drawn] + np.diff(starts)[drawn] * rng.random(len(drawn))
    return np.asarray(order[np.clip(np.searchsorted(ends, points), edges[drawn], edges[drawn + 1] - 1)])
