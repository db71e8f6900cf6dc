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
from typing import NamedTuple

import numpy as np

from topdown.common import limits
from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Margin
from topdown.common.schema import Schema
from topdown.postprocess.compiled import compiled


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

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.parts), len(self.examples), len(self.examples)

    def gram(self, margin: Margin) -> Floats:
        """The operator QᵀQ of a margin Q that this symmetry was built for."""
        part = self.parts.index(_told_apart(margin) & self.parts[0])
        entries = margin.index[self.examples]
        block = self.scale[part] * (entries[:, None] == entries)
        return np.asarray(self.within[:, part, None, None] * block)

    def diagonal(self, values: Floats | Bools) -> Floats:
        """The operators that multiply each class by its value, from `(..., classes)`."""
        blocks = values[..., None, :, None] * np.eye(len(self.examples))
        return np.broadcast_to(blocks, (*values.shape[:-1], *self.shape))

    def coefficients(self, operators: Floats) -> Floats:
        flat = operators.reshape(*operators.shape[:-2], -1)
        return np.asarray((np.linalg.inv(self.within).round() @ flat).reshape(operators.shape) / self.scale)

    def apply(self, operators: Floats, tables: Floats) -> Floats:
        """Each area's operator times its table, `(areas, cells)`. One operator may serve all areas."""
        coefficients = self.coefficients(operators).reshape(-1, *self.shape)
        return _apply(coefficients, np.ascontiguousarray(tables, np.float64), self.everything)

    def layout(self, cells: Ints) -> Layout:
        return Layout(*_layout(self.keys, cells, len(self.examples)))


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
    everything = Layout(*_layout(keys, np.arange(schema.size), count))
    return Symmetry(classes, examples, parts, keys, roots[:, :, None] * roots[:, None], within, everything)


def span(operators: Floats) -> Floats:
    """The orthogonal projectors on the ranges of positive semi-definite operators of moderate size."""
    diagonal = np.einsum("...ii->...i", operators)
    if np.count_nonzero(operators) == np.count_nonzero(diagonal):
        return np.asarray((diagonal > 1e-9)[..., None] * np.eye(diagonal.shape[-1]))
    values, vectors = np.linalg.eigh(operators)
    kept = values > 1e-9 + 1e-12 * values[..., -1:]
    return np.asarray((vectors * kept[..., None, :]) @ vectors.mT)


def inverse_on(operators: Floats, projectors: Floats) -> Floats:
    """The inverses within the projectors' ranges, and zero outside them."""
    inside = projectors @ operators @ projectors
    size = np.einsum("...ii->...", inside)[..., None, None] / inside.shape[-1]
    filler = np.where(np.einsum("...ii->...", projectors)[..., None, None] > 0.5, size, 1.0)
    inverse = np.linalg.inv(inside + filler * (np.eye(inside.shape[-1]) - projectors))
    return np.asarray(projectors @ inverse @ projectors)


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
        if len(closed) <= 1024:
            closed |= {new} | {new & old for old in closed}
    if len(closed) > 1024:
        raise UserError("queries: their attributes overlap in more ways than the limit of 1,024")
    return tuple(sorted(closed, key=lambda part: (-len(part), sorted(part))))


@compiled
def _layout(keys: Ints, cells: Ints, classes: int) -> tuple[Ints, Ints, Ints, Ints]:
    entry = np.empty((len(keys), len(cells)), np.int64)
    kinds, start = np.empty(entry.size, np.int64), np.empty(entry.size, np.int64)
    e = -1
    for t in range(len(keys)):
        own, last, first = keys[t][cells], -1, 0
        for j in np.argsort(own):
            if own[j] != last:
                e += 1
                if last < 0 or own[j] // classes != last // classes:
                    first = e
                kinds[e], start[e], last = own[j] % classes, first, own[j]
            entry[t, j] = e
    stop = np.empty(e + 1, np.int64)
    for k in range(e, -1, -1):
        stop[k] = stop[k + 1] if k < e and start[k + 1] == start[k] else k + 1
    return entry, kinds[: e + 1], start[: e + 1], stop


@compiled
def _apply(coefficients: Floats, tables: Floats, layout: Layout) -> Floats:
    entry, classes, start, stop = layout
    products = np.zeros(tables.shape)
    sums, mixed = np.zeros(len(classes)), np.zeros(len(classes))
    for i in range(len(tables)):
        own = coefficients[i % len(coefficients)]
        mixed[:] = 0
        for t in range(len(entry)):
            for c in range(tables.shape[1]):
                if tables[i, c] != 0:  # Known zeros leave most cells empty.
                    sums[entry[t, c]] += tables[i, c]
            for c in range(tables.shape[1]):
                e = entry[t, c]
                if sums[e] != 0:
                    for f in range(start[e], stop[e]):
                        mixed[f] += own[t, classes[e], classes[f]] * sums[e]
                    sums[e] = 0
            for c in range(tables.shape[1]):
                products[i, c] += mixed[entry[t, c]]
    return products
