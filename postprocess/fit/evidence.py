"""What the downward pass knows about a batch of areas, ready to be cut down to one family."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.compiled import compiled
from topdown.postprocess.estimate.observed import Observed
from topdown.postprocess.estimate.symmetry import Symmetry
from topdown.postprocess.family import Objective, Penalty
from topdown.postprocess.groups import distinct_rows, narrow_or_float


@dataclass(frozen=True, eq=False)
class SumTerms:
    """½ weights * s² − linear * s, for some sums s of each area's cells: `(areas, sums)` each.

    Cell `c` counts towards the sums `columns[:, c]`.
    """

    columns: Ints
    weights: Floats
    linear: Floats

    def added_to(self, objective: Objective, children: slice, cells: Ints) -> Objective:
        """A family's objective on the given cells, which has no penalty yet, with these terms."""
        columns = self.columns.take(cells, axis=1)
        used = np.unique(columns)
        sums = used.searchsorted(columns)
        weights, linear = (each[children].T.take(used, axis=0) for each in (self.weights, self.linear))
        return objective._replace(
            penalty=Penalty(sums, weights), linear=objective.linear + linear[sums].sum(axis=0)
        )

    def instead_of(self, objective: Objective, children: slice, cells: Ints) -> Objective:
        nothing = objective._replace(
            coefficients=np.zeros_like(objective.coefficients[:, :, :1], order="C"),
            kinds=np.zeros_like(objective.kinds),
            linear=np.zeros_like(objective.linear),
        )
        return self.added_to(nothing, children, cells)


@dataclass(frozen=True, eq=False)
class Evidence:
    """Area `i` minimises ½ xᵀHx − bᵀx, where H has `coefficients[:, :, kinds[i]]`, and
    b[c] = Σ_q weights[i, q] * values[i, columns[q, c]].

    If `guess` is not empty, `values[i, guess[c]]` is an estimate of cell `c` to start from.
    """

    coefficients: Floats
    kinds: Ints
    values: NDArray[Any]
    weights: Floats
    columns: Ints
    guess: Ints
    prior: SumTerms | None = None
    """Weighed together with the rest."""
    first: SumTerms | None = None
    """The totals are fitted to this alone, before the cells."""

    @staticmethod
    def measured(symmetry: Symmetry, own: Observed) -> "Evidence":
        """From the areas' own measurements alone."""
        weights, kinds = distinct_rows(own.weights)
        columns = own.columns(len(symmetry.classes))
        detailed = [q for q, margin in enumerate(own.margins) if margin.size == len(symmetry.classes)]
        guess = columns[detailed[0]] if detailed else np.zeros(0, np.int64)
        coefficients = _coefficients(symmetry, own.precision(symmetry, own.weights[weights]))
        return Evidence(coefficients, kinds, narrow_or_float(own.values), own.weights, columns, guess)

    @staticmethod
    def estimated(symmetry: Symmetry, mean: Floats, precision: Floats) -> "Evidence":
        """From estimates `(areas, cells)` and their precision operators."""
        areas, cells = mean.shape
        values = np.hstack([symmetry.apply(precision, mean), mean])
        coefficients = _coefficients(symmetry, precision)
        every = np.arange(cells)
        return Evidence(
            coefficients, np.arange(areas), values, np.ones((areas, 1)), every[None], every + cells
        )

    def objective(self, symmetry: Symmetry, children: slice, cells: Ints, parent: Ints) -> Objective:
        """The objective of one family, on the given cells."""
        values, kinds = self.values[children], self.kinds[children]
        linear = np.zeros((len(cells), len(kinds)))
        _gather(values, self.weights[children], self.columns.take(cells, axis=1), linear)
        start, penalty = self._start(values, cells, parent), Penalty.none(*linear.shape)
        objective = Objective(self.coefficients, kinds, penalty, symmetry.layout(cells), linear, start)
        return self.prior.added_to(objective, children, cells) if self.prior else objective

    def _start(self, values: NDArray[Any], cells: Ints, parent: Ints) -> Floats:
        if not len(self.guess):
            even_shares = parent[:, None] / len(values) if len(parent) else 0.0
            return np.full((len(cells), len(values)), even_shares)
        guess = values.take(self.guess[cells], axis=1).T.astype(np.float64, order="C")
        # With no parent to hold it down, a sparse table's clipped noise would add up to far too much.
        return guess if len(parent) else _lowered(guess)


def _coefficients(symmetry: Symmetry, operators: Floats) -> Floats:
    """`(parts, classes, kinds, classes)`, so that a cell's turn reads those of its children in a row."""
    return np.ascontiguousarray(symmetry.coefficients(operators).transpose(1, 2, 0, 3))


def _lowered(tables: Floats) -> Floats:
    """The nearest non-negative columns with the same sums, or zeros where a sum is negative."""
    running = np.cumsum(-np.sort(-tables, axis=0), axis=0)
    levels = (running - np.maximum(running[-1], 0)) / np.arange(1, len(tables) + 1)[:, None]
    return np.asarray(np.maximum(tables - levels.max(axis=0), 0))


@compiled
def _gather(values: NDArray[Any], weights: Floats, columns: Ints, linear: Floats) -> None:
    for i in range(len(values)):
        for q in range(len(columns)):
            for j in range(len(linear)):
                linear[j, i] += weights[i, q] * values[i, columns[q, j]]
