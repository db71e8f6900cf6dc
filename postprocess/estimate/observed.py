"""Answers to queries, side by side, as least squares uses them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.margins import Margin
from topdown.postprocess.compiled import compiled
from topdown.postprocess.estimate.symmetry import Symmetry
from topdown.postprocess.groups import combine

LEAST_VARIANCE = 1e-4
"""At huge budgets the true variance underflows, and a weight must stay finite."""


@dataclass(frozen=True, eq=False)
class Observed:
    """Unbiased answers `(areas, answers)`, query after query, and their weights `(areas, queries)`."""

    margins: tuple[Margin, ...]
    values: NDArray[Any]
    weights: Floats

    @staticmethod
    def of(
        margins: Sequence[Margin], values: NDArray[Any], variances: Sequence[float | Floats]
    ) -> "Observed":
        """From the answers and each query's variance, which is one for all areas or one for each."""
        weights = np.empty((len(values), len(margins)))
        for q, variance in enumerate(variances):
            weights[:, q] = 1 / np.maximum(variance, LEAST_VARIANCE)
        return Observed(tuple(margins), values, weights)

    def columns(self, cells: int) -> Ints:
        """`(queries, cells)`: the column of `values` that each cell counts towards."""
        offsets = np.cumsum([0, *(margin.size for margin in self.margins)])
        columns = [margin.index + offset for margin, offset in zip(self.margins, offsets, strict=False)]
        return np.array(columns, np.int64).reshape(-1, cells)

    def precision(self, symmetry: Symmetry, weights: Floats | None = None) -> Floats:
        """The operators Σ weight QᵀQ, with the areas' own weights unless others are given."""
        return np.tensordot(self.weights if weights is None else weights, symmetry.grams(self.margins), 1)

    def pull(self, tables: Floats, allowed: Bools) -> Floats:
        """Σ weight Qᵀ(answers − Q table) on the allowed cells, else zero: `(areas, cells)`."""
        columns = self.columns(tables.shape[1]).T.astype(np.uint64, order="C")
        pulls = np.zeros(tables.shape)
        _pull(self.values.astype(np.float64, order="C"), self.weights, columns, tables, allowed, pulls)
        return pulls

    def __getitem__(self, areas: slice) -> "Observed":
        return Observed(self.margins, self.values[areas], self.weights[areas])

    def apart(self, query: int) -> tuple["Observed", "Observed"]:
        """The answers to all the other queries, and those to this one."""
        queries = np.arange(len(self.margins))
        columns = np.repeat(queries, [margin.size for margin in self.margins])
        others = self.margins[:query] + self.margins[query + 1 :]
        return (
            Observed(others, self.values[:, columns != query], self.weights[:, queries != query]),
            Observed((self.margins[query],), self.values[:, columns == query], self.weights[:, [query]]),
        )

    def pooled(self, members: csr_array, examples: Ints) -> "Observed":
        """The answers summed over pools `(pools, areas)` of equally weighted areas, at their weights."""
        return Observed(self.margins, combine(members, self.values), self.weights[examples])


@compiled
def _pull(
    residuals: Floats,
    weights: Floats,
    columns: NDArray[np.uint64],
    tables: Floats,
    allowed: Bools,
    pulls: Floats,
) -> None:
    for i in range(len(tables)):
        for c in range(len(columns)):
            if tables[i, c] != 0:
                for q in range(columns.shape[1]):
                    residuals[i, columns[c, q]] -= tables[i, c]
        for c in range(len(columns)):
            if allowed[i, c]:
                pull = 0.0
                for q in range(columns.shape[1]):
                    pull += weights[i, q] * residuals[i, columns[c, q]]
                pulls[i, c] = pull
