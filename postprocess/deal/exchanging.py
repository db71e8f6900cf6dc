"""The loop that fits the children of one parent, by letting their records swap and trade."""

import numpy as np

from topdown.common.arrays import Ints
from topdown.postprocess.compiled import compiled
from topdown.postprocess.deal.chance import below, random_bits, scatter, tolerated
from topdown.postprocess.deal.moves import Moves
from topdown.postprocess.deal.records import AREA, CORE, Coding, Fit, Room, broken_zero, shift


@compiled
def shuffle(records: Ints, seed: int) -> None:
    for r in range(len(records) - 1, 0, -1):
        s = below(random_bits(seed, r), r + 1)
        for field in range(records.shape[1]):
            records[r, field], records[s, field] = records[s, field], records[r, field]


@compiled
def exchange(
    records: Ints, moves: Moves, m: int, coding: Coding, fit: Fit, room: Room, temperature: float, seed: int
) -> tuple[int, int]:
    """Offer move `m` to each record and an earlier one with the same key."""
    attributes, excess, weights = len(coding.firsts) - 1, fit.excess, fit.weights
    keys, keyed = moves.keys[m], np.flatnonzero(moves.keyed[m])
    fields = np.flatnonzero(moves.exchanged[m])
    values, entries = fields[fields < attributes], fields[fields >= attributes]
    linked = len(values) < attributes and coding.named[:, values].any()
    bounded = room.spare.size > 0
    size = min(16, max(4, int(np.log2(len(records) + 1))))
    waiting = np.full((1 << size, 2), -1, np.int64)
    pairs = made = 0
    for r in range(len(records)):
        key = 0
        for a in keyed:
            key += keys[records[r, a]]
        place, bits = scatter(key, 64 - size), random_bits(seed, r)
        s, found = waiting[place, 1], waiting[place, 0] == key
        waiting[place, 0], waiting[place, 1] = key, s if found & (bits >> 12 & 3 == 0) else r
        if not found:
            continue
        here, there, rise = records[r, AREA], records[s, AREA], np.float32(0)
        if here == there:
            continue
        pairs += 1
        for field in entries:
            ours, theirs, q = records[r, field], records[s, field], field - attributes
            rise += np.float32(ours != theirs) * (
                weights[here, q] * (excess[here, theirs] - excess[here, ours] + np.float32(1))
                + weights[there, q] * (excess[there, ours] - excess[there, theirs] + np.float32(1))
            )
        if rise >= tolerated(bits, temperature):
            continue
        step = 0
        for a in values:
            step += coding.terms[records[s, a], -1] - coding.terms[records[r, a], -1]
            records[r, a], records[s, a] = records[s, a], records[r, a]
        valid = not linked or (
            broken_zero(coding.zeros, attributes, records, r) < 0
            and broken_zero(coding.zeros, attributes, records, s) < 0
        )
        if valid and bounded and step:
            valid = _shift_both(room, here, records[r, CORE], there, records[s, CORE], step)
        if not valid:
            for a in values:
                records[r, a], records[s, a] = records[s, a], records[r, a]
            continue
        records[r, CORE] += step
        records[s, CORE] -= step
        made += 1
        for field in entries:
            ours, theirs = records[r, field], records[s, field]
            records[r, field], records[s, field] = theirs, ours
            excess[here, ours] -= 1
            excess[here, theirs] += 1
            excess[there, theirs] -= 1
            excess[there, ours] += 1
    return pairs, made


@compiled
def _shift_both(room: Room, here: int, ours: int, there: int, theirs: int, step: int) -> bool:
    """Move one record's core cell up by `step` and the other's down, if both areas stay in their bounds."""
    if shift(room, here, ours, ours + step) & shift(room, there, theirs, theirs - step):
        return True
    shift(room, here, ours + step, ours)
    shift(room, there, theirs - step, theirs)
    return False
