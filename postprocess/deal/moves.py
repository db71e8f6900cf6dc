"""The ways in which two records of different areas can exchange values and leave their parent as it is.

A *swap* exchanges the two records whole. A *trade* exchanges only some attributes, between records that
agree on all that those are tabulated with. If disability is measured only by age and sex, two women of 70
can trade it: each area's table of disability changes, and no table of their parent does.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Ints
from topdown.common.margins import Axis, Margin
from topdown.common.schema import common_classes, follows_from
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
    sizes = [len(classes) for classes in zeros.classes]
    moves: dict[bytes, Moves] = {}
    for attributes, agreed, usual in _candidates(queries, zeros):
        inside = [axis for axis in (*fixed, *agreed) if axis.attribute in attributes]
        alters = partial(_alters, attributes, classes_by(sizes, inside))
        # The two records exchange their entries of a margin that the move alters only if they agree on
        # the rest of its axes.
        outside = [
            axis for each in filter(alters, kept) for axis in each.axes if axis.attribute not in attributes
        ]
        keys, keyed = _keys(classes_by(sizes, inside + outside))
        altered = [alters(margin) for margin in queries]
        if any(altered):
            exchanged = np.array([a in attributes for a in range(len(sizes))] + altered)
            moves.setdefault(keys.tobytes() + bytes(altered), Moves(keys, keyed, exchanged, np.array(usual)))
    return Moves._make(np.array([move[k] for move in moves.values()]) for k in range(len(Moves._fields)))


def _keys(classes: Sequence[Ints]) -> tuple[Ints, Bools]:
    """The values' keys that number the combinations of these classes, and the attributes that have any."""
    counts = np.array([each.max() + 1 for each in classes])
    strides = np.cumprod([1, *counts[:-1]])
    return np.concatenate([each * stride for each, stride in zip(classes, strides, strict=True)]), counts > 1


def _candidates(queries: Sequence[Margin], zeros: Zeros) -> Iterator[tuple[set[int], Sequence[Axis], bool]]:
    """Attributes to exchange, axes of theirs on which the records are to agree, and whether it is usual."""
    everything = set(range(len(zeros.classes)))
    axes = sorted(
        dict.fromkeys(axis for margin in queries for axis in margin.axes), key=lambda x: len(x.values)
    )
    yield everything, (), True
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


def _alters(attributes: set[int], agreed: Sequence[Ints], margin: Margin) -> bool:
    """Whether exchanging these attributes within their agreed classes can change a record's entry."""
    axes = (axis for axis in margin.axes if axis.attribute in attributes)
    return not all(follows_from(np.array(axis.codes), agreed[axis.attribute]) for axis in axes)
