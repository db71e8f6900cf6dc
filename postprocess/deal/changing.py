"""The loop that fits an area of the top level, by changing the values of its records."""

import numpy as np

from topdown.common.arrays import Ints
from topdown.postprocess.compiled import compiled
from topdown.postprocess.deal.chance import below, random_bits, tolerated
from topdown.postprocess.deal.records import CORE, Coding, Fit, Room, broken_zero, shift

_REPAIRS = 8
"""Draws for each attribute, in search of values that go with a new one. A child who is made an adult needs
a marital status, say, and each draw finds one with a fair chance."""


@compiled
def change(
    records: Ints, a: int, offers: Ints, coding: Coding, fit: Fit, room: Room, temperature: float, seed: int
) -> None:
    """Offer each record another value of attribute `a`, from its row of `offers`, `(attributes, any)`."""
    attributes, terms, zeros = len(offers), coding.terms, coding.zeros
    excess, weights = fit.excess[0], fit.weights[0]
    queries = np.flatnonzero(_varying(terms[coding.firsts[a] : coding.firsts[a + 1], :-1]))
    linked = coding.named[:, a].any()
    trial = np.empty((1, records.shape[1]), np.int32)
    for r in range(len(records)):
        bits = random_bits(seed, r)
        old, new = records[r, a], offers[a, below(bits, offers.shape[1])]
        if old == new:
            continue
        allowance, simple = tolerated(bits, temperature), True
        if linked:
            records[r, a] = new
            simple = broken_zero(zeros, attributes, records, r) < 0
            records[r, a] = old
        if simple:  # Most offers end here, having looked at this attribute's queries alone.
            rise = 0.0
            for q in queries:
                entry, step = records[r, attributes + q], terms[new, q] - terms[old, q]
                rise += weights[q] * (step != 0) * (excess[entry + step] - excess[entry] + 1)
            if rise >= allowance:
                continue
        for field in range(records.shape[1]):
            trial[0, field] = records[r, field]
        _set(terms, attributes, trial, 0, a, new)
        if not simple and not (
            _repair(trial, a, offers, coding, bits) and _rise(fit, attributes, records, r, trial) < allowance
        ):
            continue
        if records[r, CORE] == trial[0, CORE] or shift(room, 0, records[r, CORE], trial[0, CORE]):
            _replace(fit, attributes, records, r, trial)
        else:
            shift(room, 0, trial[0, CORE], records[r, CORE])


@compiled
def interchange(
    records: Ints, a: int, coding: Coding, fit: Fit, room: Room, temperature: float, seed: int
) -> None:
    """Let each record exchange its value of attribute `a` with a random other.

    Where invariants fix both the sexes and the ages, say, no single change can alter ages by sex.
    """
    attributes = len(coding.firsts) - 1
    for r in range(len(records)):
        bits = random_bits(seed, r)
        s = below(bits, len(records))
        if records[r, a] == records[s, a]:
            continue
        before = records[np.array([r, s])]
        after = before.copy()
        for k in 0, 1:
            _set(coding.terms, attributes, after, k, a, before[1 - k, a])
        if max([broken_zero(coding.zeros, attributes, after, k) for k in (0, 1)]) >= 0:
            continue
        rise = _rise(fit, attributes, records, r, after)
        _replace(fit, attributes, records, r, after)
        rise += _rise(fit, attributes, records, s, after[1:])
        _replace(fit, attributes, records, s, after[1:])
        for k in 0, 1:
            shift(room, 0, before[k, CORE], after[k, CORE])
        if rise >= tolerated(bits, temperature) or not _within(room, before[:, CORE], after[:, CORE]):
            for k, t in enumerate((r, s)):
                shift(room, 0, after[k, CORE], before[k, CORE])
                _replace(fit, attributes, records, t, before[k:])


@compiled
def _varying(terms: Ints) -> Ints:
    return (terms != terms[0]).sum(axis=0)  # type: ignore[no-any-return]


@compiled
def _within(room: Room, before: Ints, after: Ints) -> bool:
    """Whether every row that holds one of these core cells is within its bounds."""
    for cells in before, after:
        for cell in cells:
            for k in range(room.starts[room.kinds[cell]], room.starts[room.kinds[cell] + 1]):
                if min(room.spare[0, room.rows[k], 0], room.spare[0, room.rows[k], 1]) < 0:
                    return False
    return True


@compiled
def _set(terms: Ints, attributes: int, records: Ints, r: int, a: int, value: int) -> None:
    for q in range(terms.shape[1]):
        records[r, attributes + q] += terms[value, q] - terms[records[r, a], q]
    records[r, a] = value


@compiled
def _repair(trial: Ints, changed: int, offers: Ints, coding: Coding, seed: int) -> bool:
    """Draw other attributes again until the record lies in no structural zero, and say whether it does."""
    attributes = len(offers)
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
        _set(coding.terms, attributes, trial, 0, a, offers[a, below(bits, offers.shape[1])])
        zero = broken_zero(coding.zeros, attributes, trial, 0)
        if zero < 0:
            return True
    return False


@compiled
def _rise(fit: Fit, attributes: int, records: Ints, r: int, trial: Ints) -> float:
    """The rise in error if the first record of `trial` took the place of record `r`."""
    rise = 0.0
    for q in range(fit.weights.shape[1]):
        old, new = records[r, attributes + q], trial[0, attributes + q]
        rise += fit.weights[0, q] * (old != new) * (fit.excess[0, new] - fit.excess[0, old] + 1)
    return rise


@compiled
def _replace(fit: Fit, attributes: int, records: Ints, r: int, trial: Ints) -> None:
    for q in range(fit.weights.shape[1]):
        fit.excess[0, records[r, attributes + q]] -= 1
        fit.excess[0, trial[0, attributes + q]] += 1
    for field in range(records.shape[1]):
        records[r, field] = trial[0, field]
