"""Records as the compiled loops hold them, and the tests that a changed record must pass.

A record is a row of uint32: its value of each attribute, its entry of each query, its core cell, its area.
Values are numbered through all attributes, and entries through all queries, so that each is one look-up.

Numba does not see that the loops of other modules hold copies of the `inner` functions here. After changing
one, delete this folder's `__pycache__`.

The random numbers here are quick and repeatable. They guard no secret: the noise is drawn by then.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.margins import Margin
from topdown.common.schema import Bounds, common_classes
from topdown.postprocess.bounds import Rows
from topdown.postprocess.compiled import compiled, inner
from topdown.postprocess.deal.zeros import Zeros, to_cells
from topdown.postprocess.implications import Implication

Bits = NDArray[np.uint64]
_STEP, _FIRST, _SECOND = (np.uint64(k) for k in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_EXPONENTIAL = -np.log((np.arange(4096) + 0.5) / 4096).astype(np.float32)


@inner
def random_bits(seed: int, number: int) -> int:
    """The 62 bits at a place in a stream, by SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = np.uint64(seed) + np.uint64(number) * _STEP
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(2))  # type: ignore[return-value]


@inner
def below(bits: int, size: int) -> int:
    """A number under `size`, from the top 31 of the bits."""
    return ((bits >> 31) * size) >> 31


@inner
def tolerated(bits: int, temperature: float) -> float:
    """The rise in error that Metropolis's rule accepts this time, from the lowest 12 of the bits."""
    return temperature * _EXPONENTIAL[bits & 4095]  # type: ignore[no-any-return]


@inner
def scatter(key: int, table_bits: int) -> int:
    """A key's place in a table of 2^table_bits places, by Fibonacci hashing."""
    return (np.uint64(key) * _STEP) >> np.uint64(64 - table_bits)  # type: ignore[return-value]


Records = NDArray[np.uint32]
CORE, AREA = -2, -1
"""Where a record holds its core cell and its area."""


class Coding(NamedTuple):
    """How one level's records are numbered."""

    firsts: Ints
    """`(attributes + 1,)`: the number of each attribute's first value."""
    terms: Ints
    """`(values, queries + 1)`: a record's entries, and last its core cell, are the sums of its values'."""
    used: Bools
    """`(attributes, queries)`: whether the query has an axis of the attribute."""
    zeros: Bits
    """`(values, words)`: a bit for each structural zero, which is set unless the value rules it out."""
    named: Bools
    """`(zeros, attributes)`: the attributes that each structural zero speaks of."""
    linked: Bools
    """`(attributes,)`: whether any does."""


class Room(NamedTuple):
    """How far the areas are from their bounds. Core cell `c` counts towards the rows
    `rows[starts[k] : starts[k + 1]]`, where `k` is `kinds[c]`."""

    kinds: Ints
    starts: Ints
    rows: Ints
    spare: Floats
    """`(areas, rows, 2)`: how many records may leave, and how many may come."""


class State(NamedTuple):
    """All that a move reads and keeps up to date. The error to be lowered is ½ Σ weight × excess²."""

    coding: Coding
    excess: Floats
    """`(areas, entries)`: the count less its estimate."""
    weights: Floats
    """`(areas, queries)`."""
    room: Room


def code(queries: Sequence[Margin], core: Margin, zeros: Zeros) -> Coding:
    firsts = np.cumsum([0, *core.attribute_sizes])
    terms = np.column_stack([_terms_of(margin) for margin in (*queries, core)])
    terms[: firsts[1], :-1] += np.cumsum([0, *(margin.size for margin in queries)])[:-1]
    named = np.zeros((len(zeros.rules), len(firsts) - 1), bool)
    bits = np.zeros((firsts[-1], math.ceil(len(named) / 64)), np.uint64)
    for k, rule in enumerate(zeros.rules):
        named[k, list(rule.chosen)] = True
        sides = [rule.chosen.get(a, np.ones(size, bool)) for a, size in enumerate(core.attribute_sizes)]
        bits[np.concatenate(sides), k // 64] |= np.uint64(1 << (k % 64))
    used = np.zeros((len(firsts) - 1, len(queries)), bool)
    for q, margin in enumerate(queries):
        used[[axis.attribute for axis in margin.axes], q] = True
    return Coding(firsts, terms.astype(np.int32), used, bits, named, np.asarray(named.any(axis=0)))


def _terms_of(margin: Margin) -> Ints:
    """What each value adds to a record's entry of the margin: `(values,)`."""
    terms = [np.zeros(size, np.int64) for size in margin.attribute_sizes]
    stride = margin.size
    for axis in margin.axes:
        stride //= len(axis.values)
        terms[axis.attribute] = np.array(axis.codes) * stride
    return np.concatenate(terms)


@compiled
def to_records(coding: Coding, areas: Ints, cells: Ints) -> Records:
    firsts, terms = coding.firsts, coding.terms
    attributes = len(firsts) - 1
    records = np.zeros((len(cells), attributes + terms.shape[1] + 1), np.uint32)
    for r in range(len(cells)):
        rest, records[r, AREA] = np.uint64(cells[r]), areas[r]
        for a in range(attributes - 1, -1, -1):
            rest, position = divmod(rest, np.uint64(firsts[a + 1] - firsts[a]))
            records[r, a] = value = np.uint32(firsts[a] + np.int64(position))
            for q in range(terms.shape[1]):
                records[r, np.uint32(attributes + q)] += terms[value, q]
    return records


def to_counts(coding: Coding, records: Records, size: int) -> Counts:
    """The table of these records, where each stands for `size` alike. It is not yet summed."""
    shape = np.diff(coding.firsts)
    cells = to_cells(records[:, : len(shape)] - coding.firsts[:-1], shape.tolist())
    return Counts(records[:, AREA].astype(np.int64), cells, np.full(len(cells), size))


@compiled
def add_up(coding: Coding, records: Records, counts: Ints, into: Floats) -> None:
    """Add `counts[r]` of each record `r` to the answers `(areas, entries)`."""
    first = len(coding.firsts) - 1
    for r in range(len(records)):
        for field in range(first, records.shape[1] + CORE):
            into[records[r, AREA], records[r, field]] += counts[r]


@compiled
def most_in_excess(coding: Coding, records: Records, shares: Floats) -> tuple[Floats, Ints]:
    """For each record, the largest of its entries' `shares`, `(areas, entries)`, or 0, and which entry's."""
    largest, entries = np.zeros(len(records)), np.zeros(len(records), np.int64)
    for r in range(len(records)):
        for field in range(len(coding.firsts) - 1, records.shape[1] + CORE):
            share = shares[records[r, AREA], records[r, field]]
            if share > largest[r]:
                largest[r], entries[r] = share, records[r, field]
    return largest, entries


@compiled
def flagged(flags: Bools, start: int, stop: int) -> Records:
    """The positions from `start` to `stop` whose flags are set. It compiles faster than `flatnonzero`."""
    positions, count = np.empty(stop, np.uint32), 0
    for k in range(start, stop):
        positions[count] = k
        count += flags[k]
    return positions[:count]


@inner
def broken_zero(zeros: Bits, attributes: int, records: Records, r: int) -> int:
    """The number of a structural zero that record `r` lies in, or -1."""
    for word in range(zeros.shape[1]):
        bits = zeros[records[r, 0], word]
        for a in range(1, attributes):
            bits &= zeros[records[r, a], word]
        if bits:
            number = 64 * word
            while not bits & np.uint64(1):
                bits, number = bits >> np.uint64(1), number + 1
            return number
    return -1


@inner
def shift(room: Room, area: int, source: int, target: int) -> bool:
    """Count a record of an area in another core cell, and say whether the area is within its bounds."""
    old, new = room.kinds[source], room.kinds[target]
    if old == new:
        return True
    for kind, step in (old, -1), (new, 1):
        for k in range(room.starts[kind], room.starts[kind + 1]):
            room.spare[area, room.rows[k], 0] += step
            room.spare[area, room.rows[k], 1] -= step
    for kind, side in (old, 0), (new, 1):
        for k in range(room.starts[kind], room.starts[kind + 1]):
            if room.spare[area, room.rows[k], side] < 0:
                return False
    return True


@inner
def admitted(room: Room, area: int, source: int, target: int) -> bool:
    """Count a record of an area in another core cell, unless that breaks a bound."""
    if shift(room, area, source, target):
        return True
    shift(room, area, target, source)
    return False


@dataclass(frozen=True, eq=False)
class Bounded:
    """A level's `Rows`, and after them the two sides of each if_any rule."""

    kinds: Ints
    """`(core cells,)`: cells of one kind lie in the same rows."""
    members: sparse.csr_array
    """`(kinds, rows)`."""

    @staticmethod
    def of(rows: Rows, implications: Sequence[Implication]) -> "Bounded":
        sides = np.array([side for each in implications for side in (each.if_any, each.then_some)], np.int64)
        sides = sides.reshape(-1, len(rows.atoms))
        kinds = common_classes(len(rows.atoms), [rows.atoms, *sides])
        examples = np.unique(kinds, return_index=True)[1]
        members = sparse.hstack([rows.members[rows.atoms[examples]], sparse.csr_array(sides.T[examples])])
        return Bounded(kinds, sparse.csr_array(members))

    def room(self, core: Counts, bounds: Bounds, size: int) -> Room:
        """The room that areas with these core tables have, in bundles of `size`.

        An if_any rule is kept as it stands: an area that has some of `then_some` keeps one, and any other
        takes in no more of `if_any`.
        """
        areas, given = bounds.low.shape
        sums = core.margin(areas, self.kinds, self.members.shape[0]) @ self.members
        low, high = np.zeros(sums.shape), np.full(sums.shape, np.inf)
        low[:, :given], high[:, :given] = bounds
        has_some = sums[:, given + 1 :: 2] > 0
        low[:, given + 1 :: 2] = has_some
        high[:, given::2] = np.where(has_some, np.inf, sums[:, given::2])
        spare = np.floor(np.stack([sums - low, high - sums], axis=-1) / size)
        starts, rows = self.members.indptr.astype(np.int64), self.members.indices.astype(np.int64)
        return Room(self.kinds, starts, rows, spare)


UNBOUNDED = Room(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros((0, 0, 2)))
