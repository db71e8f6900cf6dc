"""The loops that fit an area of the top level, by changing its records. Each returns the rise in error."""

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.compiled import compiled, inner
from topdown.postprocess.deal.chance import below, random_bits, tolerated
from topdown.postprocess.deal.drawing import Offers
from topdown.postprocess.deal.records import (
    CORE,
    Coding,
    Records,
    Room,
    State,
    broken_zero,
    flagged,
    has_zeros,
    shift,
)

_REPAIRS = 8
"""Draws for each attribute, in search of values that go with a new one. A child who is made an adult needs
a marital status, say, and each draw finds one with a fair chance."""
_REPAIR_EVERY = 8
"""Such a search costs about as much as so many other offers, so only one in so many is made."""


@compiled
def change(records: Records, a: int, offers: Offers, state: State, temperature: float, seed: int) -> float:
    """Offer each record another value of attribute `a`."""
    coding, excess, weights, room = state.coding, state.excess[0], state.weights[0], state.room
    attributes, terms, zeros = len(offers.free), coding.terms, coding.zeros
    listed, starts, lengths, _ = offers
    queries, linked = flagged(coding.used[a], 0, len(weights)), has_zeros(coding, a)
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
                entry, step = records[r, np.uint32(attributes + q)], terms[new, q] - terms[old, q]
                rise += weights[q] * (step != 0) * (excess[np.uint32(entry + step)] - excess[entry] + 1)
        if rise >= allowance or (not possible and (bits >> 12) % _REPAIR_EVERY):
            continue
        for field in range(records.shape[1]):
            trial[0, field] = records[r, field]
        _set(terms, trial, 0, a, new)
        if not possible:
            repaired = _repair(trial, a, offers, coding, bits)
            rise = _rise(excess, weights, records, r, trial, 0) if repaired else np.inf
        if rise < allowance and (
            records[r, CORE] == trial[0, CORE] or _admitted(room, records[r, CORE], trial[0, CORE])
        ):
            _replace(excess, len(weights), records, r, trial, 0)
            total += rise
    return total


@compiled
def copy(records: Records, state: State, seed: int) -> float:
    """Let each record become a copy of a random other, if that lowers the error.

    It shifts records between groups that differ in many attributes, such as children and workers, where
    single changes would have to pass through records that nobody has.
    """
    excess, weights, room, total = state.excess[0], state.weights[0], state.room, 0.0
    for r in range(len(records)):
        s = below(random_bits(seed, r), len(records))
        rise = _rise(excess, weights, records, r, records, s)
        if rise < 0 and _admitted(room, records[r, CORE], records[s, CORE]):
            _replace(excess, len(weights), records, r, records, s)
            total += rise
    return total


@compiled
def interchange(records: Records, a: int, state: State, temperature: float, seed: int) -> float:
    """Let each record exchange its value of attribute `a` with a random other.

    Where invariants fix both the sexes and the ages, say, no single change can alter ages by sex.
    """
    coding, excess, weights, room = state.coding, state.excess[0], state.weights[0], state.room
    before, total = np.empty((2, records.shape[1]), np.uint32), 0.0
    after = np.empty((2, records.shape[1]), np.uint32)
    for r in range(len(records)):
        bits = random_bits(seed, r)
        pair = r, below(bits, len(records))
        if records[r, a] == records[pair[1], a]:
            continue
        rise, valid = 0.0, True
        for k in range(2):
            for field in range(records.shape[1]):
                before[k, field] = after[k, field] = records[pair[k], field]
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
def _admitted(room: Room, source: int, target: int) -> bool:
    """Count a record in another core cell, unless that breaks a bound."""
    if shift(room, 0, source, target):
        return True
    shift(room, 0, target, source)
    return False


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
    first, old = records.shape[1] - 1 - terms.shape[1], records[r, a]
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
    for field in range(records.shape[1]):
        records[r, field] = others[s, field]
