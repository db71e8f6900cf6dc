"""The plain least-squares formulation on cvxpy and Clarabel: the reference, the oracle and the fallback."""

import warnings

import cvxpy as cp
import numpy as np
from scipy import sparse

from topdown.common.arrays import Floats
from topdown.postprocess.family import Objective, Region

_FAR = 1e4
"""A bound this far from the start is left out at first: huge slacks defeat an interior-point method."""


def solve(objective: Objective, region: Region) -> tuple[Floats, bool]:
    """The best table `(cells, children)`, and whether it was found."""
    for factored in (True, False):
        table, solved = _solve(objective, region, objective.start, _FAR, factored)
        if not solved or np.abs(table - objective.start).max() > _FAR / 2:
            table, solved = _solve(objective, region, table, np.inf, factored)
        if solved:
            break
    return np.maximum(table, 0), solved


def _solve(
    objective: Objective, region: Region, start: Floats, far: float, factored: bool
) -> tuple[Floats, bool]:
    """Solve for the step from `start`, since raw counts in the millions lose the solver's precision.

    The `factored` form has a variable for each sum of cells, and is far sparser than H. But above the
    smallest areas it is convex only where those sums are right, and now and then Clarabel fails on it.
    """
    cells, children = start.shape
    free = np.flatnonzero(region.open)
    origin = start.ravel()[free]

    def for_each_child(matrix: sparse.csr_array) -> sparse.csr_array:
        return sparse.csr_array(sparse.kron(matrix, sparse.eye_array(children), "csc")[:, free])

    sums = for_each_child(_sums(objective))
    mixing = _mixing(objective)
    slope = sums.T @ (mixing @ (sums @ origin)) - objective.linear.ravel()[free]
    step, constraints = cp.Variable(len(free)), []
    if factored:
        summed = cp.Variable(sums.shape[0])
        square = cp.quad_form(summed, mixing, assume_PSD=True)
        constraints = [summed == sums @ step]
    else:
        square = cp.quad_form(step, sums.T @ mixing @ sums, assume_PSD=True)
    error = square / 2 + slope @ step

    layer, cell = np.nonzero(region.rows >= 0)
    rows = sparse.csr_array((np.ones(len(cell)), (region.rows[layer, cell], cell)), (len(region.low), cells))
    bounded = sparse.vstack([sparse.eye_array(len(free)), for_each_child(rows)], "csr")
    least = np.append(np.zeros(len(free)), np.where(region.low > 0, region.low, -np.inf)) - bounded @ origin
    most = np.append(np.full(len(free), np.inf), region.high) - bounded @ origin
    equal = least == most
    above, below = ~equal & (least > -far), ~equal & (most < far)
    if equal.any():
        constraints.append(bounded[equal] @ step == least[equal])
    if above.any():
        constraints.append(bounded[above] @ step >= least[above])
    if below.any():
        constraints.append(bounded[below] @ step <= most[below])
    if len(region.parent):
        across = sparse.csr_array(
            (np.ones(len(free)), (free // children, np.arange(len(free)))), (cells, len(free))
        )
        constraints.append(across @ step == region.parent - across @ origin)

    problem = cp.Problem(cp.Minimize(error / (abs(mixing).max() or 1)), constraints)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The status is checked below.
            problem.solve(cp.CLARABEL, max_threads=1)
    except cp.SolverError:
        return start, False
    if problem.status not in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
        return start, False
    table = np.zeros(start.size)
    table[free] = origin + step.value
    return table.reshape(start.shape), True


def _sums(objective: Objective) -> sparse.csr_array:
    """`(sums, cells)`: H is this matrix's transpose, times the mixing, times this matrix."""
    entry = np.vstack([objective.layout.entry, objective.penalty.sums + len(objective.layout.classes)])
    return sparse.csr_array((np.ones(entry.size), (entry.ravel(), np.indices(entry.shape)[1].ravel())))


def _mixing(objective: Objective) -> sparse.csr_array:
    """How the sums interact, for all children at once, with the child as the inner index."""
    entry, classes, start, stop = objective.layout
    children = len(objective.kinds)
    parts = np.empty(len(classes), np.int64)
    parts[entry] = np.indices(entry.shape)[0]
    left = np.repeat(np.arange(len(classes)), stop - start)[:, None]
    right = np.concatenate([np.arange(*ends) for ends in zip(start, stop, strict=True)])[:, None]
    values = objective.coefficients[parts[left], classes[left], objective.kinds, classes[right]]
    kept = np.abs(values) > 1e-12 * np.abs(values).max()
    places = ((ends * children + np.arange(children))[kept] for ends in (left, right))
    mixing = sparse.csr_array((values[kept], tuple(places)), (len(classes) * children,) * 2)
    penalty = sparse.diags_array(objective.penalty.weights.ravel())
    return sparse.csr_array(sparse.block_diag([(mixing + mixing.T) / 2, penalty]))
