"""Fitting the children of one parent, by moves between their records that leave the parent as it is.

A *swap* exchanges two records whole. A *trade* exchanges only some attributes, between records that agree on
all that those are tabulated with. If disability is measured only by age and sex, two women of 70 can trade
it: each area's table of disability changes, and no table of their parent does.

The loops' indices are unsigned where they can be, which spares Numba a test for negative ones.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Ints
from topdown.common.margins import Axis, Margin
from topdown.common.schema import common_classes, follows_from
from topdown.postprocess.compiled import compiled, inner
from topdown.postprocess.deal.records import (
    AREA,
    CORE,
    Records,
    State,
    admitted,
    below,
    broken_zero,
    flagged,
    random_bits,
    scatter,
    shift,
    tolerated,
)
from topdown.postprocess.deal.zeros import Zeros


class Moves(NamedTuple):
    """Move 0 is the swap of any two records that the exact rules count alike."""

    keys: Ints
    """`(moves, values)`: two records may make a move if the sums of their values' keys are equal."""
    keyed: Bools
    """`(moves, attributes)`: where the keys are not all zero."""
    exchanged: Bools
    """`(moves, attributes + queries)`: the values and the entries that change places."""
    usual: Bools
    """`(moves,)`: the swap, and the trades of single attributes. They do most of the work."""


def plan_moves(
    queries: Sequence[Margin], kept: Sequence[Margin], fixed: Sequence[Axis], zeros: Zeros
) -> Moves:
    """The moves that can improve the areas' `queries`, and change none of the parent's `kept` margins,
    nor any area's counts by the `fixed` axes."""
    sizes = zeros.shape
    moves: dict[bytes, Moves] = {}
    axes = list(dict.fromkeys(axis for margin in (*queries, *kept) for axis in margin.axes))
    having = np.array([[axis in margin.axes for axis in axes] for margin in (*queries, *kept)], bool)
    in_queries, in_kept = np.split(having, [len(queries)])
    for attributes, agreed, usual in _candidates(queries, kept, fixed, zeros):
        inside = [axis for axis in (*fixed, *agreed) if axis.attribute in attributes]
        classes = classes_by(sizes, inside)
        changing = np.array([_alters(attributes, classes, axis) for axis in axes], bool)
        # The two records exchange their entries of a margin that the move alters only if they agree on
        # the rest of its axes.
        beside = compress(axes, (in_kept @ changing) @ in_kept)
        outside = [axis for axis in beside if axis.attribute not in attributes]
        keys, keyed = _keys(classes_by(sizes, inside + outside))
        altered = (in_queries @ changing).tolist()
        if any(altered):
            exchanged = np.array([a in attributes for a in range(len(sizes))] + altered)
            moves.setdefault(keys.tobytes() + bytes(altered), Moves(keys, keyed, exchanged, np.array(usual)))
    return Moves._make(np.array([move[k] for move in moves.values()]) for k in range(len(Moves._fields)))


def _keys(classes: Sequence[Ints]) -> tuple[Ints, Bools]:
    """The values' keys that number the combinations of these classes, and the attributes that have any."""
    counts = np.array([each.max() + 1 for each in classes])
    strides = np.cumprod([1, *counts[:-1]])
    return np.concatenate([each * stride for each, stride in zip(classes, strides, strict=True)]), counts > 1


def _candidates(
    queries: Sequence[Margin], kept: Sequence[Margin], fixed: Sequence[Axis], zeros: Zeros
) -> Iterator[tuple[set[int], Sequence[Axis], bool]]:
    """Attributes to exchange, axes of theirs on which the records are to agree, and whether it is usual."""
    everything = set(range(len(zeros.classes)))
    axes = list(dict.fromkeys(axis for margin in queries for axis in margin.axes))
    axes.sort(key=lambda axis: len(axis.values))
    yield everything, (), True
    if fixed:  # Persons may change places between two kinds of household.
        tabulated = {axis.attribute for each in kept for axis in each.axes}
        yield tabulated - {axis.attribute for axis in fixed}, (), True
    for a in sorted({axis.attribute for axis in axes}):
        own = [axis for axis in axes if axis.attribute == a]
        for coarser in range(len(own)):  # Single years can be traded within an age band, and so on.
            yield {a}, own[:coarser], coarser in (0, len(own) - 1)
        yield everything, [axis for axis in axes if axis.attribute != a], False
    for margin in queries:
        yield {axis.attribute for axis in margin.axes}, (), False
    for rule in zeros.rules:
        yield set(rule.chosen), (), False


def classes_by(sizes: Sequence[int], axes: Sequence[Axis]) -> list[Ints]:
    """For each attribute, the classes of values that these axes tell apart."""
    return [
        common_classes(size, [np.array(axis.codes) for axis in set(axes) if axis.attribute == a])
        for a, size in enumerate(sizes)
    ]


def _alters(attributes: set[int], agreed: Sequence[Ints], axis: Axis) -> bool:
    """Whether exchanging these attributes within their agreed classes can change a record's value."""
    return axis.attribute in attributes and not follows_from(np.array(axis.codes), agreed[axis.attribute])


_CHUNK = 1024
"""So many records are paired and then tried, while they are still in the processor's cache."""
_TABLE_BITS = 15
"""The records that wait for a partner fill at most 512 kB, for the same reason."""


@compiled
def shuffle(records: Records, seed: int) -> None:
    for r in range(len(records) - 1, 0, -1):
        s = below(random_bits(seed, r), r + 1)
        for field in range(records.shape[1]):
            records[r, field], records[s, field] = records[s, field], records[r, field]


@compiled
def exchange(
    records: Records, moves: Moves, chosen: Ints, state: State, temperature: float, seed: int, found: Ints
) -> float:
    """Offer each `chosen` move in turn to every record and an earlier one with the same key.

    Returns the rise in error, and sets `found[m]` to the number of pairs that could make move `m`.
    """
    attributes = len(state.coding.firsts) - 1
    rise = 0.0
    table_bits = 1
    while table_bits < _TABLE_BITS and (1 << table_bits) <= len(records):
        table_bits += 1
    waiting, pairs = np.empty((1 << table_bits, 2), np.int64), np.empty((_CHUNK, 2), np.uint32)
    for turn in range(len(chosen)):
        m = chosen[turn]
        keyed = flagged(moves.keyed[m], 0, attributes)
        values = flagged(moves.exchanged[m], 0, attributes)
        entries = flagged(moves.exchanged[m], attributes, moves.exchanged.shape[1])
        found[m] = 0
        waiting[:, 0] = -1
        for start in range(0, len(records), _CHUNK):
            stream = random_bits(seed + turn, start)
            count = _pair(records, start, moves.keys[m], keyed, values, waiting, table_bits, pairs, stream)
            rise += _try(records, pairs[:count], values, entries, state, temperature, stream + 1)
            found[m] += count
    return rise


@inner
def _pair(
    records: Records,
    start: int,
    keys: Ints,
    keyed: Records,
    values: Records,
    waiting: Ints,
    table_bits: int,
    pairs: Records,
    seed: int,
) -> int:
    """Fill `pairs` for one chunk, and return their number. `waiting` holds a key and a record in each row."""
    count = 0
    single = len(values) == 1
    first = values[0]
    for r in range(np.uint32(start), np.uint32(min(start + _CHUNK, len(records)))):
        key = 0
        for k in range(len(keyed)):
            key += keys[records[r, keyed[k]]]
        place = scatter(key, table_bits)
        alike = waiting[place, 0] == key
        s = np.uint32(waiting[place, 1] if alike else r)
        # The earlier record sometimes stays, so that the next sweep makes other pairs.
        stays = (random_bits(seed, r) & 3) == 0
        waiting[place, 0] = key
        waiting[place, 1] = s if stays else r
        # A pair is kept unless it is of one area, or has the same value to trade. A branch would be slower.
        pairs[count, 0], pairs[count, 1] = r, s
        count += (records[r, AREA] != records[s, AREA]) & (
            (records[r, first] != records[s, first]) | (not single)
        )
    return count


@inner
def _try(
    records: Records,
    pairs: Records,
    values: Records,
    entries: Records,
    state: State,
    temperature: float,
    seed: int,
) -> float:
    """Let each pair exchange these values and entries, if Metropolis's rule and the release's allow it.

    Returns the rise in error.
    """
    coding, excess, weights, room = state
    attributes = len(coding.firsts) - 1
    terms, zeros = coding.terms, coding.zeros
    one = np.float32(1)
    linked = False
    bounded = room.spare.size > 0
    total = 0.0
    for a in values:
        linked |= coding.linked[a] and len(values) < attributes  # A whole record lies in no zero.
    for k in range(len(pairs)):
        r, s = pairs[k, 0], pairs[k, 1]
        here = records[r, AREA]
        there = records[s, AREA]
        rise = np.float32(0)
        for j in range(len(entries)):
            ours, theirs = records[r, entries[j]], records[s, entries[j]]
            q = np.uint32(entries[j] - attributes)
            rise += np.float32(ours != theirs) * (
                weights[here, q] * (excess[here, theirs] - excess[here, ours] + one)
                + weights[there, q] * (excess[there, ours] - excess[there, theirs] + one)
            )
        if rise >= tolerated(random_bits(seed, k), temperature):
            continue
        step = 0
        for j in range(len(values)):
            ours, theirs = records[r, values[j]], records[s, values[j]]
            records[r, values[j]], records[s, values[j]] = theirs, ours
            step += terms[theirs, -1] - terms[ours, -1]
        valid = True
        if linked:
            valid = broken_zero(zeros, attributes, records, r) < 0
            valid &= broken_zero(zeros, attributes, records, s) < 0
        if valid and bounded and step:
            ours, theirs = records[r, CORE], records[s, CORE]
            valid = admitted(room, here, ours, ours + step)
            if valid and not admitted(room, there, theirs, theirs - step):
                shift(room, here, ours + step, ours)
                valid = False
        if not valid:
            for j in range(len(values)):
                records[r, values[j]], records[s, values[j]] = records[s, values[j]], records[r, values[j]]
            continue
        records[r, CORE] += step
        records[s, CORE] -= step
        total += float(rise)
        for j in range(len(entries)):
            ours, theirs = records[r, entries[j]], records[s, entries[j]]
            records[r, entries[j]], records[s, entries[j]] = theirs, ours
            excess[here, ours] -= one
            excess[here, theirs] += one
            excess[there, theirs] -= one
            excess[there, ours] += one
    return total
