"""A guess at how measured margins cross, where nothing measures that.

A parent's whole table binds its children. If its crossing is arbitrary, they cannot share it and keep their
own margins. But a sum of tables that have each child's margins can always be shared. So such tables are
passed up the tree in the unknown directions, where they change no estimate and only say where the fit starts.
"""

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.common.margins import Margin
from topdown.postprocess.compiled import compiled
from topdown.postprocess.estimate.observed import Observed
from topdown.postprocess.groups import sum_rows

_SWEEPS = 5
"""Margins that form no cycle need one or two. Noisy ones never agree, so there is no test of convergence."""
_LEAST = 1e-6
"""Raking cannot fill a cell that starts at zero."""


def margins_of(tables: Floats, margins: tuple[Margin, ...]) -> Observed:
    """The answers that tables `(areas, cells)` give."""
    answers = [sum_rows(tables.T, margin.index, margin.size).T for margin in margins]
    return Observed.of(margins, np.hstack(answers), [1.0] * len(margins))


def raked(start: Floats, answers: Observed) -> Floats:
    """Non-negative tables `(areas, cells)` near `start`, scaled in turn to each query's answers."""
    tables = np.maximum(start, _LEAST, order="C")
    _rake(tables, answers.columns(tables.shape[1]), np.maximum(answers.values, 0.0, dtype=float, order="C"))
    return tables


@compiled
def _rake(tables: Floats, columns: Ints, answers: Floats) -> None:
    sums = np.empty(answers.shape[1])
    for i in range(len(tables)):
        for _ in range(_SWEEPS):
            sums[:] = 0
            for q in range(len(columns)):
                for c in range(columns.shape[1]):
                    sums[columns[q, c]] += tables[i, c]
                for c in range(columns.shape[1]):
                    if tables[i, c] > 0:
                        tables[i, c] *= answers[i, columns[q, c]] / sums[columns[q, c]]
