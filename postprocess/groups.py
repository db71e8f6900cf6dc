"""A large family's rounding program, solved for a few children at a time.

The simplex method's time grows about as the square of the children. So each group of children is first
solved with all others held still. That keeps the point feasible, and leaves few of the group's variables
fractional. Those left are pooled in larger groups, and the last group holds them all, so it ends whole.
"""

import numpy as np
from scipy import sparse

from topdown.arrays import Floats, Ints, run_starts
from topdown.postprocess.highs import Program, minimise

GROUP = 2_000
"""The variables in a group. A program with no more than twice as many is solved whole, and so exactly."""
_WHOLE = 1e-6


def minimise_in_groups(program: Program, start: Floats, owners: Ints) -> Floats | None:
    """A vertex near the optimum, from the feasible point `start`. Variable `v` is of child `owners[v]`."""
    matrix = sparse.csc_array((program.values, program.rows, program.starts), (len(program.low), len(start)))
    point, free, size = start.copy(), np.argsort(owners, kind="stable"), GROUP
    while True:
        last, sums = len(free) <= 2 * size, matrix @ point
        firsts = run_starts(owners[free])
        for group in [free] if last else np.split(free, firsts[run_starts(firsts // size)[1:]]):
            part = matrix[:, group]
            rows, places = np.unique(part.indices, return_inverse=True)
            own = np.asarray(part @ point[group])[rows]
            low, high = (side[rows] - sums[rows] + own for side in (program.low, program.high))
            if not last:  # The start is feasible only to the tolerance of least squares.
                low, high = np.minimum(low, own), np.maximum(high, own)
            found = minimise(
                Program(program.cost[group], program.most[group], part.indptr, places, part.data, low, high),
                integer=False,
            )
            if found is None:
                return None
            found = np.where(np.abs(found - found.round()) < _WHOLE, found.round(), found)
            sums += part @ (found - point[group])
            point[group] = found
        if last:
            return point
        left = free[point[free] % 1 != 0]
        free, size = left, size * 2 if 2 * len(left) > len(free) else size
