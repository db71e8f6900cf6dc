"""Methods that change or withhold each figure of each table: cell keys, random rounding and suppression.

They are here to be compared with. None has an ε, and none makes a release.
"""

import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.schema import Schema
from topdown.geography.tree import Geography
from topdown.lab.evaluation.comparison import Comparison, Records
from topdown.reading.fields import Where

_KEYS = 4096
"""The keys in a table of changes that we make. Its chances are right to one part in so many."""
_ONS_ROWS, _ONS_CYCLE = 750, 250
"""ONS's tables have 750 rows, and larger counts go round the last 250."""


class Perturbation(ABC):
    """A rule for one figure. A count of zero always stays zero, so tables stay sparse."""

    @property
    def keys(self) -> int:
        """A record's key is one of so many."""
        return 1

    @property
    def withheld(self) -> tuple[int, ...]:
        return ()

    @abstractmethod
    def protect(self, counts: Ints, keys: Ints, random: np.random.Generator) -> Ints:
        """The figures for these positive counts, whose cells have these keys."""

    @abstractmethod
    def bounds(self, figures: Ints) -> tuple[Ints, Ints]:
        """The least and the greatest count that can give each figure."""

    def publish(self, schema: Schema, geography: Geography, truth: Counts, seed: int) -> "Perturbed":
        # A sum of records' uniform keys is uniform too, so one draw serves all the records of a cell.
        keys = np.random.default_rng(seed).integers(self.keys, size=len(truth.counts))
        return Perturbed.of(self, schema, geography, truth, keys, seed)


@dataclass(frozen=True)
class RandomRounding(Perturbation):
    """To one of the two nearest multiples of `base`, without bias, and anew in each table."""

    base: int

    def protect(self, counts: Ints, keys: Ints, random: np.random.Generator) -> Ints:
        return (counts + random.integers(self.base, size=len(counts))) // self.base * self.base

    def bounds(self, figures: Ints) -> tuple[Ints, Ints]:
        return np.maximum(figures - (self.base - 1), 0), figures + (self.base - 1)


@dataclass(frozen=True)
class Suppression(Perturbation):
    """Counts under `threshold` are withheld, with the `zeros` or without. No other figure is."""

    threshold: int
    zeros: bool

    @property
    def withheld(self) -> tuple[int, ...]:
        return (0,) if self.zeros else (1,)

    def protect(self, counts: Ints, keys: Ints, random: np.random.Generator) -> Ints:
        return np.where(counts < self.threshold, self.withheld[0], counts)

    def bounds(self, figures: Ints) -> tuple[Ints, Ints]:
        return figures, np.where(figures == self.withheld[0], self.threshold - 1, figures)


@dataclass(frozen=True, eq=False)
class CellKey(Perturbation):
    """A count of `n` with the key `k` changes by `changes[n - 1, k]`. Results under `threshold` are withheld.

    The same records always have the same key, and so the same change.
    """

    changes: Ints
    threshold: int

    @property
    def keys(self) -> int:
        return int(self.changes.shape[1])

    @property
    def withheld(self) -> tuple[int, ...]:
        return (0,) if self.threshold else ()

    def protect(self, counts: Ints, keys: Ints, random: np.random.Generator | None = None) -> Ints:
        rows = len(self.changes)
        cycle = _ONS_CYCLE if rows == _ONS_ROWS else 1
        row = np.where(counts > rows, rows - cycle + (counts - 1) % cycle, counts - 1)
        figures = counts + self.changes[row, keys]
        return np.where(figures < self.threshold, 0, figures)

    def bounds(self, figures: Ints) -> tuple[Ints, Ints]:
        (low, high), reach = self._small_bounds, self._reach
        small, places = figures < len(low), np.minimum(figures, len(low) - 1)
        return np.where(small, low[places], figures - reach), np.where(small, high[places], figures + reach)

    @cached_property
    def _reach(self) -> int:
        return int(np.abs(self.changes).max())

    @cached_property
    def _small_bounds(self) -> tuple[Ints, Ints]:
        """Those of each figure up to the table's end, found by trying every count with every key."""
        end = len(self.changes) + self.threshold + self._reach
        counts, keys = np.indices((end + self._reach, self.keys)).reshape(2, -1)
        figures = self.protect(counts + 1, keys)
        low, high = np.full(figures.max() + end, end + self._reach), np.zeros(figures.max() + end, np.int64)
        np.minimum.at(low, figures, counts + 1)
        np.maximum.at(high, figures, counts + 1)
        low[0] = 0
        return low[:end], high[:end]


def even_changes(max_change: int, variance: float) -> Ints:
    """A table of changes `(max_change, keys)` with no bias and no negative result, of the most entropy."""
    rows = []
    for count in range(1, max_change + 1):
        changes = np.arange(-count, max_change + 1)
        edges = np.cumsum(_most_entropy(changes, variance))[:-1]
        rows.append(changes[np.searchsorted(edges, (np.arange(_KEYS) + 0.5) / _KEYS)])
    return np.array(rows)


def _most_entropy(changes: Ints, variance: float) -> Floats:
    """The chances with mean 0 and at most this variance. They are exp(a × change + b × change²), b ≤ 0."""
    powers = np.array([changes, changes**2], float)

    def dual(weights: Floats) -> float:
        return float(logsumexp(weights @ powers) - weights[1] * variance)

    weights = minimize(dual, np.zeros(2), bounds=[(None, None), (None, 0)], tol=1e-12).x
    return np.asarray(softmax(weights @ powers))


@dataclass(frozen=True, eq=False)
class Perturbed:
    """A `Publication` whose tables are each protected on their own, and so need not add up."""

    method: Perturbation
    schema: Schema
    geography: Geography
    keyed: Records
    """The true counts, with the sums of their records' keys in the place of the published ones."""
    seed: int

    @staticmethod
    def of(
        method: Perturbation, schema: Schema, geography: Geography, truth: Counts, keys: Ints, seed: int
    ) -> "Perturbed":
        """`keys` has the sum of the records' keys for each row of `truth`."""
        # A full turn changes no key, and keeps a key of zero from dropping out of a sparse table.
        keyed = Records.of(schema, geography, truth, truth._replace(counts=keys + method.keys))
        return Perturbed(method, schema, geography, keyed, seed)

    @property
    def withheld(self) -> tuple[int, ...]:
        return self.method.withheld

    def table(self, name: str, by: tuple[str, ...], where: Where | None = None) -> Comparison:
        keyed = self.keyed.table(name, by, where)
        true, keys = keyed.true.sorted_indices(), keyed.published.sorted_indices()
        # A table that is asked for again comes out the same.
        random = np.random.default_rng([self.seed, zlib.crc32(repr((name, by, where or {})).encode())])
        published = true.copy()
        published.data = self.method.protect(true.data, keys.data % self.method.keys, random)
        published.eliminate_zeros()
        return replace(keyed, true=true, published=published)

    def bounds(self, figures: Ints) -> tuple[Ints, Ints]:
        return self.method.bounds(figures)
