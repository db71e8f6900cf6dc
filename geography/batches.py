"""The tree cut into batches: runs of whole families of one level, each under one batch of the level above.

Batches depend on the public geography and the size of the schema alone.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from topdown.common.arrays import Floats, Ints, run_starts
from topdown.geography.tree import Geography

_NUMBERS = 16_000_000
"""In one array of a batch of smallest areas, whose answers then take 64 MB. An upper batch gets half."""
_SMALLEST_AREAS = 8192
_UPPER_AREAS = 1024
"""The most areas in a batch however small the schema, so that a country has batches for many workers."""


@dataclass(frozen=True)
class Batch:
    """The areas `start` to `stop` of the level at `depth`. `parent` and `children` number other batches."""

    depth: int
    number: int
    start: int
    stop: int
    parent: int | None
    children: range

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def key(self) -> str:
        return f"{self.depth}-{self.number}"

    @property
    def parent_key(self) -> str:
        return f"{self.depth - 1}-{self.parent}"

    @property
    def child_keys(self) -> list[str]:
        return [f"{self.depth + 1}-{number}" for number in self.children]


@dataclass(frozen=True, eq=False)
class Areas:
    """The public facts about the areas of one batch."""

    batch: Batch
    table: pa.RecordBatch

    def __len__(self) -> int:
        return len(self.batch)

    @property
    def ids(self) -> pa.Array:
        return self.table["area"]

    @cached_property
    def parents(self) -> Ints:
        """Each area's parent, as a position in the parent batch. At the top, the area's own position."""
        return np.array(self.table["parent"], np.int64)

    @cached_property
    def families(self) -> Ints:
        """`parents`, numbered from zero."""
        return np.asarray(self.parents - self.parents[0])

    @property
    def family_count(self) -> int:
        return int(self.families[-1]) + 1

    def lineages(self, depth: int) -> Ints:
        """A number for each family, which those share that lie in one area of the level at `depth`."""
        return np.cumsum(np.array(self.table["opens"])[run_starts(self.families)] <= depth)

    @property
    def official(self) -> tuple[pa.Array, Ints]:
        """The ids of the areas that are published, and each area's position among them."""
        encoded = self.table["official"].dictionary_encode()
        return encoded.dictionary, np.array(encoded.indices, np.int64)

    def column(self, name: str) -> NDArray[Any]:
        """A numeric geography column. Above the smallest areas, it is the sum of theirs."""
        return np.array(self.table[f"column {name}"], np.float64)


def possible_starts(geography: Geography) -> list[Ints]:
    """Where each level's batches may start: never within a family, nor between two pieces of one area.

    A batch lies under one batch, so that holds for the pieces of every level below too.
    """
    possible: list[Ints] = []
    apart = np.ones(len(geography.levels[-1]), bool)
    for depth, level in reversed(list(enumerate(geography.levels))):
        if geography.is_cut(depth):
            official = geography.official(depth)[1]
            last_piece = np.zeros(len(level), np.int64)
            np.maximum.at(last_piece, official, np.arange(len(level)))
            apart[1:] &= np.maximum.accumulate(last_piece[official])[:-1] < np.arange(1, len(level))
        families = run_starts(level.parents) if depth else np.arange(len(level))
        apart = apart[families]
        possible.insert(0, families[apart])
    return possible


def plan_starts(
    geography: Geography, numbers_per_area: int, in_smallest: int | None = None
) -> list[list[int]]:
    """Where each level's batches start. A family is never cut, however large.

    `in_smallest` is the numbers for each of the smallest areas, if they need fewer.
    """
    starts: list[list[int]] = []
    for depth, (level, cuts) in enumerate(zip(geography.levels, possible_starts(geography), strict=True)):
        if level is geography.levels[-1]:
            size = min(_SMALLEST_AREAS, _NUMBERS // (in_smallest or numbers_per_area))
        else:
            size = min(_UPPER_AREAS, _NUMBERS // numbers_per_area // 2)
        forced = run_starts(level.parents)[starts[-1]].tolist() if depth else [0]
        own = []
        for first, last in pairwise([*forced, len(level)]):
            even = np.linspace(first, last, math.ceil((last - first) / max(size, 1)), endpoint=False)
            own += np.unique(cuts[np.searchsorted(cuts, even, "right") - 1]).tolist()
        starts.append(own)
    return starts


def _make_batches(geography: Geography, starts: Sequence[Sequence[int]]) -> tuple[tuple[Batch, ...], ...]:
    """Level by level, from the top."""
    batches: list[tuple[Batch, ...]] = []
    below: list[Any] = []  # The parent of each batch of the level below.
    for depth, level in reversed(list(enumerate(geography.levels))):
        parents: list[Any] = [None] * len(starts[depth])
        if depth:
            parents = [bisect_right(starts[depth - 1], area) - 1 for area in level.parents[starts[depth]]]
        own = (
            Batch(depth, k, start, stop, parents[k], range(bisect_left(below, k), bisect_right(below, k)))
            for k, (start, stop) in enumerate(pairwise([*starts[depth], len(level)]))
        )
        batches.insert(0, tuple(own))
        below = parents
    return tuple(batches)


class BatchedGeography:
    """A geography in batches. `columns` are the numeric columns that the smallest areas carry."""

    def __init__(self, geography: Geography, starts: Sequence[Sequence[int]], columns: Sequence[str]) -> None:
        self.geography = geography
        self.starts = starts
        self.batches = _make_batches(geography, starts)
        self._columns = columns
        self._official = [geography.official(depth) for depth in range(len(starts))]

    @property
    def all(self) -> list[Batch]:
        """Every batch, parents before their children."""
        return [batch for level in self.batches for batch in level]

    def areas(self, batch: Batch) -> Areas:
        level, rows = self.geography.levels[batch.depth], slice(batch.start, batch.stop)
        ids, positions = self._official[batch.depth]
        columns = {"area": level.ids[rows], "official": ids.take(positions[rows])}
        columns["opens"] = self._opens[batch.depth][rows]
        if batch.parent is None:
            columns["parent"] = np.arange(len(batch), dtype=np.int32)
        else:
            columns["parent"] = level.parents[rows] - self.starts[batch.depth - 1][batch.parent]
        for name in self._columns:
            columns[f"column {name}"] = (
                self._sums[name][batch.depth][rows]
                if batch.children
                else self.geography.table[name][rows].combine_chunks()
            )
        return Areas(batch, pa.record_batch(columns))

    @cached_property
    def _opens(self) -> list[NDArray[np.int8]]:
        """For the areas of each level, the depth of the highest area in which each one comes first."""
        opens = [np.zeros(len(self.geography.levels[0]), np.int8)]
        for depth, level in enumerate(self.geography.levels[1:], 1):
            own = np.full(len(level), depth, np.int8)
            own[run_starts(level.parents)] = opens[-1]
            opens.append(own)
        return opens

    @cached_property
    def _sums(self) -> dict[str, list[Floats]]:
        """Each column's sums in the areas of each level above the lowest."""
        sums = {}
        for name in self._columns:
            levels: list[Floats] = [np.asarray(self.geography.table[name], np.float64)]
            for level in reversed(self.geography.levels[1:]):
                levels.insert(0, np.bincount(level.parents, levels[0]).astype(np.float64))
            sums[name] = levels[:-1]
        return sums
