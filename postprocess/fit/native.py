"""The tuned least-squares solver: block coordinate descent, a cell at a time, in shuffled order.

One step finds the best way to share a cell's count among all the children, which is a weighted
projection on a simplex. So every sweep over the cells ends non-negative, and sums to the parent. In
shuffled order the rate depends on the least curvature relative to a cell's own, and not on the largest:
a total over thousands of cells does not slow it. A query far more precise than the others does, so the
sweeps gather momentum, which is dropped whenever it points uphill (O'Donoghue and Candès, 2015). Bounds
on rows enter through an augmented Lagrangian.

This module bounds the work. `sweeps` has the compiled loops.
"""

import numpy as np

from topdown.common.arrays import Floats
from topdown.postprocess.family import Objective, Region
from topdown.postprocess.fit.state import State
from topdown.postprocess.fit.sweeps import descend

_LEAST_SWEEPS, _MOST_SWEEPS = 300, 2_000
_WORK = 300_000_000
"""Between those two, a family may have as many sweeps as take this many steps: a few seconds' worth."""
_WORK_AT_ONCE = 20_000_000
"""The compiled loop returns after about this many steps, so that Python can act on a signal."""


def solve(objective: Objective, region: Region) -> tuple[Floats, bool]:
    """The best table `(cells, children)`, and whether it converged. If not, it is the last sweep's."""
    steps = objective.linear.size * (len(objective.layout.entry) + len(region.rows))
    most = min(max(_WORK // steps, _LEAST_SWEEPS), _MOST_SWEEPS)
    state, at_once = State.of(objective, region, most), 1 + _WORK_AT_ONCE // steps
    for first in range(0, most, at_once):
        if descend(objective, region, state, first, min(first + at_once, most)):
            return np.maximum(state.table, 0), True
    return np.maximum(state.table, 0), False
