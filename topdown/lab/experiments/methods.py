"""What offices use today: cell keys, random rounding, suppression and swapping, with the usual parameters.

They are here to be compared with. None has an ε, and none makes a release.
"""

import zlib
from abc import abstractmethod
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, model_validator
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.errors import UserError, unknown
from topdown.common.schema import Schema
from topdown.geography.tree import Geography
from topdown.lab.evaluation.comparison import Comparison, Records
from topdown.lab.evaluation.metrics import Axes
from topdown.pipeline.model import Pipeline
from topdown.pipeline.tables import Share
from topdown.reading.chunks import read_table
from topdown.reading.columns import numbers
from topdown.reading.fields import KeyProblem, Location, Positive, Section, Where
from topdown.reading.sources import TableFile

MOST_RECORDS = 100_000_000
"""Swapping holds each record on its own, in about 50 bytes."""
_MOST = 100
"""No office changes or withholds more, and an attack's tables of bounds grow with it."""
_KEYS = 4096
"""The keys in a table of changes that we make. Its chances are right to one part in so many."""
_PTABLE = ("pcv", "ckey", "pvalue")
"""ONS's headings for the count, the cell key and the change."""
_ONS_ROWS, _ONS_CYCLE = 750, 250
"""ONS's tables have 750 rows, and larger counts go round the last 250."""


class Perturbation(Section):
    """A rule for one figure. A count of zero always stays zero, so tables stay sparse."""

    @property
    def key_count(self) -> int:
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
        keys = np.random.default_rng(seed).integers(self.key_count, size=len(truth.counts))
        return Perturbed(self, schema, geography, truth, keys, seed)


class Perturbed(Records):
    """Tables that are each protected on their own, and so need not add up."""

    def __init__(
        self, method: Perturbation, schema: Schema, geography: Geography, truth: Counts, keys: Ints, seed: int
    ) -> None:
        """`keys` has the sum of the records' keys for each row of `truth`. They add up as counts do."""
        # A full turn changes no key, and keeps a key of zero from dropping out of a sparse table.
        keyed = Comparison.of(geography, schema.size, truth, truth._replace(counts=keys + method.key_count))
        super().__init__(schema, geography, keyed, method.withheld)
        self._method = method
        self._seed = seed

    def table(self, name: str, by: tuple[str, ...], where: Where | None = None) -> Comparison:
        keyed = super().table(name, by, where)
        true, keys = keyed.true.sorted_indices(), keyed.published.sorted_indices()
        # A table that is asked for again comes out the same.
        random = np.random.default_rng([self._seed, zlib.crc32(repr((name, by, where or {})).encode())])
        published = true.copy()
        published.data = self._method.protect(true.data, keys.data % self._method.key_count, random)
        published.eliminate_zeros()
        return replace(keyed, true=true, published=published)

    def bounds(self, figures: Ints) -> tuple[Ints, Ints]:
        return self._method.bounds(figures)


class RandomRounding(Perturbation):
    """To one of the two nearest multiples of `base`, without bias, and anew in each table."""

    method: Literal["rounding"] = "rounding"
    base: int = Field(default=3, ge=2, le=_MOST)

    def protect(self, counts: Ints, keys: Ints, random: np.random.Generator) -> Ints:
        return (counts + random.integers(self.base, size=len(counts))) // self.base * self.base

    def bounds(self, figures: Ints) -> tuple[Ints, Ints]:
        return np.maximum(figures - (self.base - 1), 0), figures + (self.base - 1)


class Suppression(Perturbation):
    """Counts under `threshold` are withheld, with the `zeros` or without. No other figure is."""

    method: Literal["suppression"] = "suppression"
    threshold: int = Field(default=3, ge=2, le=_MOST)
    zeros: bool = False

    @property
    def withheld(self) -> tuple[int, ...]:
        return (0,) if self.zeros else (1,)

    def protect(self, counts: Ints, keys: Ints, random: np.random.Generator) -> Ints:
        return np.where(counts < self.threshold, self.withheld[0], counts)

    def bounds(self, figures: Ints) -> tuple[Ints, Ints]:
        return figures, np.where(figures == self.withheld[0], self.threshold - 1, figures)


class CellKey(Perturbation):
    """A count of `n` with the key `k` changes by `changes[n - 1, k]`. Results under `threshold` are withheld.

    The same records always have the same key, and so the same change.
    """

    method: Literal["cell-key"] = "cell-key"
    max_change: int = Field(default=2, ge=1, le=_MOST)
    variance: Positive = Fraction(1)
    ptable: Location | None = None
    threshold: int = Field(default=0, ge=0, le=_MOST)

    @model_validator(mode="after")
    def _one_table(self) -> Self:
        if self.ptable and (unused := sorted(self.model_fields_set & {"max_change", "variance"})):
            raise KeyProblem("has no effect, because ptable gives the changes", unused[0])
        return self

    @cached_property
    def changes(self) -> Ints:
        if self.ptable:
            return _read_changes(self.ptable)
        return even_changes(self.max_change, float(self.variance))

    @property
    def key_count(self) -> int:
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
        low, high, reach = self._small_bounds
        small, places = figures < len(low), np.minimum(figures, len(low) - 1)
        return np.where(small, low[places], figures - reach), np.where(small, high[places], figures + reach)

    @cached_property
    def _small_bounds(self) -> tuple[Ints, Ints, int]:
        """Those of each figure up to the table's end, by trying each count and key, and the most change."""
        reach = int(np.abs(self.changes).max())
        end = len(self.changes) + self.threshold + reach
        counts, keys = np.indices((end + reach, self.key_count)).reshape(2, -1)
        figures = self.protect(counts + 1, keys)
        low, high = np.full(figures.max() + end, end + reach), np.zeros(figures.max() + end, np.int64)
        np.minimum.at(low, figures, counts + 1)
        np.maximum.at(high, figures, counts + 1)
        low[0] = 0
        return low[:end], high[:end], reach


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


def _read_changes(path: Path) -> Ints:
    """A table of changes `(counts, keys)`, from a file with a row for each count and key."""
    chunks = read_table(TableFile(path=path), _PTABLE, "ptable")
    parts = [[numbers(column)[column.codes] for column in map(chunk.column, _PTABLE)] for chunk in chunks]
    rows = np.concatenate([np.zeros((3, 0)), *parts], axis=1)
    rows = rows[:, (rows[0] != 0) | (rows[2] != 0)]  # Rows that leave a zero alone say nothing.
    counts, keys, changes = rows[:, np.lexsort(rows[1::-1])]
    width = max(len(np.unique(keys)), 1)
    expected = np.array(np.divmod(np.arange(max(len(keys) // width, 1) * width), width))
    if not np.array_equal([counts - 1, keys], expected):
        raise UserError(
            f"{path}: expected one row for every pcv from 1 up with every ckey from 0 up. A count of zero "
            "cannot be changed"
        )
    if (wrong := (changes % 1 != 0) | (np.abs(changes) > _MOST) | (counts + changes < 0)).any():
        raise UserError(
            f"{path}: at pcv {counts[wrong][0]:g} and ckey {keys[wrong][0]:g}, pvalue must be a whole number "
            f"from -{_MOST} to {_MOST} that leaves no negative count"
        )
    return np.asarray(changes.reshape(-1, width).astype(np.int64))


class Swapping(Section):
    """Targeted record swapping. A share `rate` of the records is picked, and pairs of them trade areas.

    Records are picked first if fewer than `threshold` in their area share their values of `rare`, and then
    at random, the rarer the likelier. Partners agree on `similar`, and lie in one area of `within`.
    """

    method: Literal["swapping"] = "swapping"
    rate: Share = Fraction(1, 20)
    threshold: int = Field(default=3, ge=0)
    rare: Axes | None = None
    similar: Axes = ()
    within: str | None = None

    def prepared(self, pipeline: Pipeline) -> Self:
        """By default, `rare` is all attributes, and `within` is two levels up if there are so many."""
        rare = tuple(pipeline.attributes) if self.rare is None else self.rare
        above = list(pipeline.geography.levels)[:-1]
        for axes in rare, self.similar:
            pipeline.cells.margin(axes)  # Refuses an unknown name.
        if self.within is not None and self.within not in above:
            raise UserError(f"within: {unknown('level above the smallest areas', self.within, above)}")
        return self.replacing(rare=rare, within=self.within or next(iter(above[-2:]), None))

    def swap(self, schema: Schema, geography: Geography, truth: Counts, seed: int) -> tuple[Counts, float]:
        """The swapped table, and the share of records that moved. Some find no partner elsewhere."""
        random = np.random.default_rng(seed)
        rows = self._picked(schema, truth, random)
        areas, cells = truth.areas[rows], truth.cells[rows]
        regions = geography.areas_of(self.within)[1][areas] if self.within else np.zeros_like(areas)
        shuffled = random.permutation(len(geography.levels[-1]))[areas]
        partners = _partners([regions, schema.margin(self.similar).entries(cells)], shuffled)
        ones = np.ones_like(rows)
        swapped = Counts.join([truth, Counts(areas, cells, -ones), Counts(areas[partners], cells, ones)])
        return swapped.summed(), np.count_nonzero(areas != areas[partners]) / max(int(truth.counts.sum()), 1)

    def _picked(self, schema: Schema, truth: Counts, random: np.random.Generator) -> Ints:
        """For each record that is picked, its row of `truth`."""
        groups = [truth.areas, schema.margin(self.rare or ()).entries(truth.cells)]
        rows = np.repeat(np.arange(len(truth.counts)), truth.counts)
        alike = pd.Series(truth.counts).groupby(groups).transform("sum").to_numpy()[rows]
        # The first to arrive in a race of exponential times are a weighted sample without replacement.
        times = random.exponential(alike)
        times = np.where(alike < self.threshold, -1 / times, times)
        return rows[np.argsort(times)[: round(float(self.rate) * len(rows))]]


def _partners(groups: list[Ints], areas: Ints) -> Ints:
    """Each record's partner in its group, or itself if it is the odd one out.

    A group is sorted by area and its halves are paired, so that as few pairs as can be share an area.
    """
    order = np.lexsort([areas, *groups])
    members = pd.Series(order).groupby([each[order] for each in groups])
    places, sizes = members.cumcount().to_numpy(), members.transform("size").to_numpy()
    first = np.flatnonzero(places < sizes // 2)
    second = first + (sizes[first] + 1) // 2
    partners = np.arange(len(areas))
    partners[order[first]], partners[order[second]] = order[second], order[first]
    return partners


Method = Annotated[CellKey | RandomRounding | Suppression | Swapping, Field(discriminator="method")]
