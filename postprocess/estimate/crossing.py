"""A guess at how measured margins cross, where nothing measures that.

A parent's whole table binds its children. If its crossing is arbitrary, they cannot share it and keep their
own margins. But a sum of tables that have each child's margins can always be shared. So such tables are
passed up the tree in the unknown directions, where they change no estimate and only say where the fit starts.

A level's *joint* query crosses its margins, on a small share of the budget. Least squares would follow its
noise to a crossing that the children cannot share. So on the way up it only says where raking starts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.common.margins import Margin
from topdown.postprocess.compiled import compiled
from topdown.postprocess.estimate.observed import LEAST_VARIANCE, Observed
from topdown.postprocess.groups import sum_rows

_SWEEPS = 10
"""Margins that form no cycle need one or two. Noisy ones never agree, so there is no test of convergence."""
_LEAST = 1e-6
"""Raking cannot fill a cell that starts at zero."""

Answers = tuple[Ints, Floats]
"""The entry that each cell counts towards, or -1, and the entries' counts `(areas, entries)`."""


class Crossing(NamedTuple):
    """The margins that a level knows, and tables `(areas, cells)` that suggest how they cross."""

    margins: tuple[Margin, ...]
    start: Floats


def answers_of(tables: Floats, margins: Sequence[Margin]) -> list[Answers]:
    return [(margin.index, sum_rows(tables.T, margin.index, margin.size).T) for margin in margins]


def crossed_as(joint: Observed, start: Floats) -> Floats:
    """Tables `(areas, cells)` that cross as the answers to a joint query do, as far as its noise allows.

    Adding the variance to every answer leaves precise ones as they are, and makes noisy ones all alike.
    """
    variances = 1 / joint.weights - LEAST_VARIANCE
    return raked(start, [(joint.margins[0].index, np.maximum(joint.values, 0) + variances)])


def raked(start: Floats, answers: Sequence[Answers]) -> Floats:
    """Non-negative tables `(areas, cells)` near `start`, scaled to each of the answers in turn."""
    tables = np.maximum(start, _LEAST, order="C")
    clipped = [(entries.astype(np.int64), np.maximum(counts, 0.0, order="C")) for entries, counts in answers]
    for _ in range(_SWEEPS):
        for entries, counts in clipped:
            _scale(tables, entries, counts)
    return tables


@compiled
def _scale(tables: Floats, entries: Ints, counts: Floats) -> None:
    sums = np.empty(counts.shape[1])
    for i in range(len(tables)):
        sums[:] = 0
        for c in range(len(entries)):
            if entries[c] >= 0:
                sums[entries[c]] += tables[i, c]
        for c in range(len(entries)):
            if entries[c] >= 0 and tables[i, c] > 0:
                tables[i, c] = tables[i, c] / sums[entries[c]] * counts[i, entries[c]]
