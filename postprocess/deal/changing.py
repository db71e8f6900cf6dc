"""New records for an area of the top level, and the loops that fit it by changing them.

Each loop returns the rise in error. Its innermost sum multiplies by a condition, so that it has no branch.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.margins import Margin
from topdown.postprocess.compiled import compiled, inner
from topdown.postprocess.deal.records import (
    CORE,
    Coding,
    Records,
    Room,
    State,
    admitted,
    below,
    broken_zero,
    flagged,
    random_bits,
    shift,
    tolerated,
)
from topdown.postprocess.deal.zeros import Zeros, to_cells

_EVEN_SHARE = 0.1
"""This part of an attribute's shares is spread evenly, so that even its rarest values are often offered."""
_OFFERS_PER_VALUE, _MOST_OFFERS = 64, 2**22
"""The length of a list of offers. With the even share, the rarest value stands in it six times."""


class Offers(NamedTuple):
    """The values that may take a value's place, each listed about as often as its share says.

    Those for value `v` are the `lengths[v]` from `starts[v]` on. Values are numbered as in records.
    """

    values: Records
    starts: Ints
    lengths: Ints
    free: Bools
    """`(attributes,)`: whether there is any choice."""

    @staticmethod
    def of(shares: Sequence[Floats], fixed: Sequence[Ints]) -> "Offers":
        """A value is only replaced by another of its class by the exact rules, which is `fixed[a][v]`."""
        firsts = np.cumsum([0, *(classes.max() + 1 for classes in fixed)])
        classes, odds = np.concatenate([*map(np.add, fixed, firsts)]), np.concatenate(shares)
        sizes = np.bincount(classes)
        order = np.argsort(classes, kind="stable")
        times = min(_OFFERS_PER_VALUE, 1 + _MOST_OFFERS // len(classes))
        copies = np.ceil(odds * (times * sizes / np.bincount(classes, odds))[classes]).astype(np.int64)
        lengths = np.bincount(classes, copies).astype(np.int64)
        values = np.repeat(order, copies[order]).astype(np.uint32)
        starts = np.cumsum(lengths) - lengths
        return Offers(values, starts[classes], lengths[classes], np.diff(firsts) < [*map(len, fixed)])


def value_shares(sizes: Sequence[int], queries: Sequence[Margin], means: Floats) -> list[Floats]:
    """For attributes of these sizes, each value's share of the records, by the query that tells most of
    the values apart. `means` are the estimates `(areas, entries)`."""
    sums, seen = means.sum(axis=0, dtype=np.float64), []
    edges = np.cumsum([0, *(margin.size for margin in queries)])
    for margin, (start, stop) in zip(queries, pairwise(edges), strict=True):
        for k, axis in enumerate(margin.axes):
            table = np.moveaxis(sums[start:stop].reshape(margin.shape), k, 0).reshape(len(axis.values), -1)
            seen.append((len(table), -margin.size, axis, np.maximum(table.sum(axis=1), 1)))
    shares = [np.full(size, 1 / size) for size in sizes]
    for *_, axis, counts in sorted(seen, key=lambda each: each[:2]):
        spread = (counts / counts.sum() / np.bincount(axis.codes))[list(axis.codes)]
        shares[axis.attribute] = (1 - _EVEN_SHARE) * spread + _EVEN_SHARE / len(spread)
    return list(shares)


def with_twins(parent: Counts, taken: Counts, zeros: Zeros, rng: np.random.Generator) -> Counts:
    """A parent's table, whose `areas` give its rows' core cells, with as many in each as its children take.

    They differ only where an if_any rule has moved a record to a twin cell. Such a record keeps what it
    can of its values.
    """
    given = Counts(np.zeros_like(parent.areas), parent.areas, parent.counts)
    surplus = Counts.join([given, Counts(np.zeros_like(taken.areas), taken.cells, -taken.counts)]).summed()
    if not len(surplus.counts):
        return parent
    counts = parent.counts.copy()
    rows = []
    for cell in np.repeat(surplus.cells, np.maximum(surplus.counts, 0)):
        odds = np.where(parent.areas == cell, counts, 0)
        rows.append(rng.choice(len(odds), p=odds / odds.sum()))
        counts[rows[-1]] -= 1
    wanted = np.repeat(surplus.cells, np.maximum(-surplus.counts, 0))
    cells = to_cells(zeros.moved(parent.cells[rows], wanted, rng), zeros.shape)
    twins = Counts(wanted, cells, np.ones(len(wanted), np.int64))
    return Counts.join([parent._replace(counts=counts), twins]).summed()


_REPAIRS = 8
"""Draws for each attribute, in search of values that go with a new one. A child who is made an adult needs
a marital status, say, and each draw finds one with a fair chance."""
_REPAIR_EVERY = 8
"""Such a search costs about as much as so many other offers, so only one in so many is made."""


@compiled
def change(records: Records, a: int, offers: Offers, state: State, temperature: float, seed: int) -> float:
    """Offer each record another value of attribute `a`."""
    coding, (excess,), (weights,), room = state
    attributes = len(offers.free)
    terms, zeros = coding.terms, coding.zeros
    listed, starts, lengths, _ = offers
    queries = flagged(coding.used[a], 0, len(weights))
    linked = coding.linked[a]
    trial, total = np.empty((1, records.shape[1]), np.uint32), 0.0
    for r in range(len(records)):
        bits = random_bits(seed, r)
        old = records[r, a]
        new = listed[np.uint32(starts[old] + below(bits, lengths[old]))]
        if old == new:
            continue
        records[r, a] = new
        possible = not linked or broken_zero(zeros, attributes, records, r) < 0
        records[r, a] = old
        allowance, rise = tolerated(bits, temperature), 0.0
        if possible:  # Most offers end here, having looked at this attribute's queries alone.
            for k in range(len(queries)):
                q = queries[k]
                entry = records[r, np.uint32(attributes + q)]
                step = terms[new, q] - terms[old, q]
                rise += weights[q] * (step != 0) * (excess[np.uint32(entry + step)] - excess[entry] + 1)
        if rise >= allowance or (not possible and (bits >> 12) % _REPAIR_EVERY):
            continue
        _copy(trial, 0, records, r)
        _set(terms, trial, 0, a, new)
        if not possible:
            repaired = _repair(trial, a, offers, coding, bits)
            rise = _rise(excess, weights, records, r, trial, 0) if repaired else np.inf
        if rise < allowance and admitted(room, 0, records[r, CORE], trial[0, CORE]):
            _replace(excess, len(weights), records, r, trial, 0)
            total += rise
    return total


@compiled
def copy(records: Records, state: State, seed: int) -> float:
    """Let each record become a copy of a random other, if that lowers the error.

    It shifts records between groups that differ in many attributes, such as children and workers, where
    single changes would have to pass through records that nobody has.
    """
    _, (excess,), (weights,), room = state
    total = 0.0
    for r in range(len(records)):
        s = below(random_bits(seed, r), len(records))
        rise = _rise(excess, weights, records, r, records, s)
        if rise < 0 and admitted(room, 0, records[r, CORE], records[s, CORE]):
            _replace(excess, len(weights), records, r, records, s)
            total += rise
    return total


@compiled
def interchange(records: Records, a: int, state: State, temperature: float, seed: int) -> float:
    """Let each record exchange its value of attribute `a` with a random other.

    Where invariants fix both the sexes and the ages, say, no single change can alter ages by sex.
    """
    coding, (excess,), (weights,), room = state
    before, total = np.empty((2, records.shape[1]), np.uint32), 0.0
    after = np.empty((2, records.shape[1]), np.uint32)
    for r in range(len(records)):
        bits = random_bits(seed, r)
        pair = r, below(bits, len(records))
        if records[r, a] == records[pair[1], a]:
            continue
        rise, valid = 0.0, True
        for k in range(2):
            _copy(before, k, records, pair[k])
            _copy(after, k, records, pair[k])
        for k in range(2):
            _set(coding.terms, after, k, a, before[1 - k, a])
            valid &= broken_zero(coding.zeros, len(coding.firsts) - 1, after, k) < 0
            rise += _rise(excess, weights, records, pair[k], after, k)
            _replace(excess, len(weights), records, pair[k], after, k)
            shift(room, 0, before[k, CORE], after[k, CORE])
        if valid and rise < tolerated(bits, temperature) and _within(room, before) and _within(room, after):
            total += rise
            continue
        for k in range(2):
            shift(room, 0, after[k, CORE], before[k, CORE])
            _replace(excess, len(weights), records, pair[k], before, k)
    return total


@inner
def _within(room: Room, records: Records) -> bool:
    """Whether every row that holds one of these records is within its bounds."""
    for r in range(len(records)):
        kind = room.kinds[records[r, CORE]]
        for k in range(room.starts[kind], room.starts[kind + 1]):
            if min(room.spare[0, room.rows[k], 0], room.spare[0, room.rows[k], 1]) < 0:
                return False
    return True


@inner
def _set(terms: Ints, records: Records, r: int, a: int, value: int) -> None:
    first = records.shape[1] - 1 - terms.shape[1]
    old = records[r, a]
    for q in range(terms.shape[1]):
        records[r, np.uint32(first + q)] += terms[value, q] - terms[old, q]
    records[r, a] = value


@inner
def _repair(trial: Records, changed: int, offers: Offers, coding: Coding, seed: int) -> bool:
    """Draw other attributes again until the record lies in no structural zero, and say whether it does."""
    attributes = len(offers.free)
    zero = broken_zero(coding.zeros, attributes, trial, 0)
    for attempt in range(_REPAIRS * attributes):
        bits = random_bits(seed, attempt)
        a = bits % attributes
        for _ in range(attributes):
            if coding.named[zero, a] and a != changed:
                break
            a = a + 1 if a + 1 < attributes else 0
        else:
            return False
        old = trial[0, a]
        _set(coding.terms, trial, 0, a, offers.values[offers.starts[old] + below(bits, offers.lengths[old])])
        zero = broken_zero(coding.zeros, attributes, trial, 0)
        if zero < 0:
            return True
    return False


@inner
def _rise(excess: Floats, weights: Floats, records: Records, r: int, others: Records, s: int) -> float:
    """The rise in error if `others[s]` took the place of `records[r]`."""
    rise, first = 0.0, records.shape[1] + CORE - len(weights)
    for q in range(len(weights)):
        old, new = records[r, np.uint32(first + q)], others[s, np.uint32(first + q)]
        rise += weights[q] * (old != new) * (excess[new] - excess[old] + 1)
    return rise


@inner
def _replace(excess: Floats, queries: int, records: Records, r: int, others: Records, s: int) -> None:
    for field in range(records.shape[1] + CORE - queries, records.shape[1] + CORE):
        excess[records[r, np.uint32(field)]] -= 1
        excess[others[s, np.uint32(field)]] += 1
    _copy(records, r, others, s)


@inner
def _copy(records: Records, r: int, others: Records, s: int) -> None:
    for field in range(records.shape[1]):
        records[r, field] = others[s, field]
