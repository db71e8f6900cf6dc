"""Matrices on the cells, stored in the little room that their symmetry needs.

Values of an attribute that no recode or constraint tells apart are *exchangeable*: swapping two of them
changes none of our precisions and covariances. Cells that differ only by such swaps form a *class*. In
the US schema all 63 races are exchangeable, so 2,016 cells fall into 16 classes. As in the analysis of
variance, each matrix is then a sum over *parts* (sets of attributes) T of

    [cells c and d agree on the attributes in T] * coefficients[T, class of c, class of d].

In a basis of means and contrasts of exchangeable values, that matrix is block-diagonal with one distinct
block per part. An *operator* is those blocks, `(..., parts, classes, classes)`: sums, products, inverses and
transposes of matrices are the same operations on their blocks.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from topdown.common import limits
from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Margin
from topdown.common.schema import Schema
from topdown.postprocess.compiled import compiled

_MOST_PARTS = 1024
"""Intersections of the queries can double with each one, so the search for them stops here."""
_STEPS_AT_ONCE = 10_000_000
"""A product returns to Python after about this many steps, so that it can act on a signal."""


class Layout(NamedTuple):
    """The sums that a product with an operator needs, for some of the cells.

    In part `t`, cell `j` adds to sum `entry[t, j]`. Sum `e` is of class `classes[e]`, and interacts with
    the sums `start[e]` to `stop[e]`, which agree with it on the part's attributes.
    """

    entry: Ints
    classes: Ints
    start: Ints
    stop: Ints


@dataclass(frozen=True, eq=False)
class Symmetry:
    classes: Ints
    """The class of each cell: `(cells,)`."""
    examples: Ints
    """One cell of each class: `(classes,)`."""
    parts: tuple[frozenset[int], ...]
    """Largest first, so the last is empty."""
    keys: Ints
    """`(parts, cells)`: the cell's values on the part's attributes, times the classes, plus its class."""
    scale: Floats
    """`(parts, classes, classes)`: what turns a coefficient into its share of a block."""
    within: Floats
    """`(parts, parts)`: 1 where the row's part is a subset of the column's."""
    everything: Layout

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        return len(self.parts), len(self.examples), len(self.examples)

    @cached_property
    def differences(self) -> Floats:
        """The Möbius function of the parts."""
        return np.linalg.inv(self.within).round()

    def gram(self, margin: Margin) -> Floats:
        """The operator QᵀQ of a margin Q that this symmetry was built for."""
        part = self.parts.index(_told_apart(margin) & self.parts[0])
        entries = margin.index[self.examples]
        block = np.where(entries[:, None] == entries, self.scale[part], 0)
        return np.asarray(self.within[:, part, None, None] * block)

    def grams(self, margins: Sequence[Margin]) -> Floats:
        return np.array([self.gram(margin) for margin in margins]).reshape(-1, *self.shape)

    def diagonal(self, values: Floats | Bools) -> Floats:
        """The operators that multiply each class by its value, from `(..., classes)`."""
        blocks = values[..., None, :, None] * np.eye(len(self.examples))
        return np.broadcast_to(blocks, (*values.shape[:-1], *self.shape))

    def coefficients(self, operators: Floats) -> Floats:
        flat = operators.reshape(*operators.shape[:-2], -1)
        return np.asarray((self.differences @ flat).reshape(operators.shape) / self.scale)

    def apply(self, operators: Floats, tables: Floats, kinds: Ints | None = None) -> Floats:
        """Each area's operator times its table, `(areas, cells)`.

        There is one operator for all areas, or one for each, or one for each of their `kinds`.
        """
        coefficients = self.coefficients(operators).reshape(-1, *self.shape)
        kinds = np.arange(len(tables)) % len(coefficients) if kinds is None else kinds.astype(np.int64)
        nonzero = np.asarray(coefficients.any(axis=1))
        tables = np.ascontiguousarray(tables, np.float64)
        touched = np.asarray(nonzero.any(axis=1) | nonzero.any(axis=2))
        products = np.zeros(tables.shape)
        sums = len(self.everything.classes)
        scratch = np.empty(len(self.classes), np.uint64), np.zeros(sums), np.zeros(sums)
        at_once = 1 + _STEPS_AT_ONCE // self.keys.size
        for some in (slice(first, first + at_once) for first in range(0, len(tables), at_once)):
            _apply(coefficients, touched, kinds[some], tables[some], self.everything, scratch, products[some])
        return products

    def layout(self, cells: Ints) -> Layout:
        """The part of `everything` that these cells need."""
        entry, classes, start, stop = self.everything
        entry = entry.take(cells, axis=1)
        used = np.zeros(len(classes), bool)
        used[entry] = True
        kept = np.flatnonzero(used)
        return Layout(kept.searchsorted(entry), classes[kept], *kept.searchsorted([start[kept], stop[kept]]))


def find_symmetry(schema: Schema, margins: Sequence[Margin], sets: Iterable[Bools]) -> Symmetry:
    """The symmetry left by these margins, and by these sets of cells, each a product of sets of values."""
    orbits = _orbits(schema, margins, sets)
    sizes = [np.bincount(orbit) for orbit in orbits]
    exchangeable = frozenset(number for number, size in enumerate(sizes) if size.max() > 1)
    count = math.prod(map(len, sizes))
    parts = _intersections([exchangeable, *(_told_apart(margin) & exchangeable for margin in margins)])
    if len(parts) * max(count**2, schema.size // 16) > limits.PRECISION:
        raise UserError(
            f"recodes and constraints tell apart {count:,} kinds of cell, and the queries overlap in "
            f"{len(parts):,} ways. That needs more than the limit of {limits.PRECISION:,} numbers per area; "
            "use fewer queries, or fewer or coarser recodes"
        )
    values = [schema.codes(axis) for axis in schema.attributes]
    classes = np.zeros(schema.size, np.int64)
    for orbit, size, value in zip(orbits, sizes, values, strict=True):
        classes = classes * len(size) + orbit[value]
    examples = np.unique(classes, return_index=True)[1]
    keys, roots = np.zeros((len(parts), schema.size), np.int64), np.ones((len(parts), count))
    for t, part in enumerate(parts):
        for a, value in enumerate(values):
            if a in part:
                keys[t] = keys[t] * schema.shape[a] + value
            else:
                roots[t] *= np.sqrt(sizes[a][orbits[a][value[examples]]])
    keys = keys * count + classes
    within = np.array([[row <= column for column in parts] for row in parts], float)
    everything = _layout(keys, count)
    return Symmetry(classes, examples, parts, keys, roots[:, :, None] * roots[:, None], within, everything)


def span(operators: Floats) -> Floats:
    """The orthogonal projectors on the ranges of positive semi-definite operators of moderate size."""
    diagonal = np.einsum("...ii->...i", operators)
    if np.count_nonzero(operators) == np.count_nonzero(diagonal):
        return np.asarray((diagonal > 1e-9)[..., None] * np.eye(diagonal.shape[-1]))
    values, vectors = np.linalg.eigh(operators)
    kept = values > 1e-9 + 1e-12 * values[..., -1:]
    return np.asarray(np.where(kept[..., None, :], vectors, 0) @ vectors.mT)


def inverse_on(operators: Floats, projectors: Floats) -> Floats:
    """The inverses within the projectors' ranges, and zero outside them.

    Only the classes that a range touches take part. Known zeros make those few.
    """
    shape = np.broadcast_shapes(operators.shape, projectors.shape)
    operators, projectors = (np.broadcast_to(each, shape).ravel() for each in (operators, projectors))
    size = shape[-1]
    inverses = np.zeros(len(operators))
    touched = projectors.reshape(-1, size, size).diagonal(0, 1, 2) > 1e-12
    counts = touched.sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        blocks = np.flatnonzero(counts == count)
        classes = np.nonzero(touched[blocks])[1].reshape(-1, count)
        places = (blocks[:, None] * size + classes)[:, :, None] * size + classes[:, None]
        inverses[places] = _inverse_on(operators[places], projectors[places])
    return inverses.reshape(shape)


def _inverse_on(blocks: Floats, projectors: Floats) -> Floats:
    """Outside the range, a block is filled in with numbers of its own size, so that it has an inverse."""
    outside = np.eye(blocks.shape[-1]) - projectors
    if not outside.any():
        return np.asarray(np.linalg.inv(blocks))
    inside = projectors @ blocks @ projectors
    size = np.einsum("aii->a", inside)[:, None, None] / inside.shape[-1]
    return np.asarray(projectors @ np.linalg.inv(inside + size * outside) @ projectors)


def _told_apart(margin: Margin) -> frozenset[int]:
    """The attributes whose every value has its own entry in the margin."""
    return frozenset(axis.attribute for axis in margin.axes if len(axis.values) == len(axis.codes))


def _orbits(schema: Schema, margins: Sequence[Margin], sets: Iterable[Bools]) -> list[Ints]:
    """For each attribute, a number for each value, which exchangeable values share."""
    marks: list[list[Sequence[int]]] = [[[0] * size] for size in schema.shape]
    for margin in margins:
        for axis in margin.axes:
            if axis.attribute not in _told_apart(margin):
                marks[axis.attribute].append(axis.codes)
    for cells in sets:
        for a, axis in enumerate(schema.attributes):
            marks[a].append(np.isin(axis.codes, schema.codes(axis)[cells]).tolist())
    return [np.unique(np.array(mark), axis=1, return_inverse=True)[1].ravel() for mark in marks]


def _intersections(sets: Iterable[frozenset[int]]) -> tuple[frozenset[int], ...]:
    closed = {frozenset[int]()}
    for new in sets:
        closed |= {new} | {new & old for old in closed}
        if len(closed) > _MOST_PARTS:
            raise UserError(
                f"queries: their attributes overlap in more ways than the limit of {_MOST_PARTS:,}"
            )
    return tuple(sorted(closed, key=lambda part: (-len(part), sorted(part))))


def _layout(keys: Ints, classes: int) -> Layout:
    cells = keys.shape[1]
    entry = np.empty_like(keys)
    sums = []
    first = 0
    for part, own in enumerate(keys):
        distinct, numbers = np.unique(own, return_inverse=True)
        entry[part], first = first + numbers, first + len(distinct)
        sums.append(distinct + part * cells * classes)
    groups, kinds = np.divmod(np.concatenate(sums), classes)
    return Layout(entry, kinds, np.searchsorted(groups, groups), np.searchsorted(groups, groups, "right"))


@compiled
def _apply(
    coefficients: Floats,
    touched: Bools,
    kinds: Ints,
    tables: Floats,
    layout: Layout,
    scratch: tuple[NDArray[np.uint64], Floats, Floats],
    products: Floats,
) -> None:
    """Fill in `products`, on the classes that each operator has `touched`.

    Unsigned indices spare a test for negative ones, which halves the time.
    """
    entry, classes, start, stop = layout
    cells, sums, mixed = scratch
    count = 0
    for i in range(len(tables)):
        own = np.uint64(kinds[i])
        if i == 0 or kinds[i] != kinds[i - 1]:
            count = 0
            for c in range(tables.shape[1]):
                cells[count] = c
                count += touched[own, np.uint64(classes[np.uint64(entry[0, c])])]
        for t in range(len(entry)):
            for k in range(count):
                e = np.uint64(entry[t, cells[k]])
                sums[e] += tables[i, cells[k]]
                mixed[e] = 0
            for k in range(count):
                e = np.uint64(entry[t, cells[k]])
                held = sums[e]
                row = np.uint64(classes[e])
                if held != 0:
                    for f in range(np.uint64(start[e]), np.uint64(stop[e])):
                        mixed[f] += coefficients[own, t, row, np.uint64(classes[f])] * held
                    sums[e] = 0
            for k in range(count):
                products[i, cells[k]] += mixed[np.uint64(entry[t, cells[k]])]
