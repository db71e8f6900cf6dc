"""The one boundary with HiGHS, for linear and mixed-integer programs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Any, NamedTuple

import highspy
import numpy as np

from topdown.common.arrays import Floats, Ints

_OPTIONS = {
    "output_flag": False,
    "threads": 1,
    "mip_rel_gap": 0.0,
    "mip_abs_gap": 0.5,
    "mip_detect_symmetry": False,
    "simplex_scale_strategy": 0,
    "simplex_dual_edge_weight_strategy": 0,
}
_NO_INNER_SEARCH = ("feasibility_jump", "rins", "rens", "root_reduced_cost")
"""These heuristics make no callbacks, so their work could be neither counted nor interrupted."""
_PIVOTS_PER_ROW, _PIVOTS_AT_ONCE = 100, 2_000
"""A linear program usually takes fewer pivots than it has rows. It returns to Python every so many."""
_CALLBACKS = 1_000
"""HiGHS calls back at each node and round of cuts, so this bounds a search in a way that repeats."""
_SEARCHED = 300
"""The most unknowns for which a search is worth trying. In a thousand, one callback takes 40 ms."""
_WHOLE = 1e-6
_solvers = threading.local()


class Program(NamedTuple):
    """Minimise costᵀz for 0 ≤ z ≤ most and low ≤ Az ≤ high, with A in compressed columns."""

    cost: Floats
    most: Floats
    starts: Ints
    rows: Ints
    values: Floats
    low: Floats
    high: Floats


def minimise(program: Program, integer: bool) -> Floats | None:
    """An optimal point, or the best whole one that a bounded search finds, or None."""
    if not len(program.cost):
        return np.zeros(0) if (program.low <= 0).all() and (program.high >= 0).all() else None
    return _search(program) if integer else _pivot(program)


def minimise_whole(program: Program) -> Floats | None:
    """`minimise` in whole numbers. The linear program is far quicker, and its vertex is usually whole."""
    point = minimise(program, integer=False)
    if point is not None and np.abs(point - point.round()).max(initial=0) > _WHOLE:
        point = minimise(program, integer=True) if len(point) <= _SEARCHED else None
    return None if point is None else point.round()


def _pivot(program: Program) -> Floats | None:
    if not hasattr(_solvers, "linear"):  # Making a solver costs more than a small solve.
        _solvers.linear = _solver(presolve="off", simplex_iteration_limit=_PIVOTS_AT_ONCE)
    solver = _solvers.linear
    _load(solver, program, integer=False)
    for _ in range(0, _PIVOTS_PER_ROW * (len(program.low) + 1), _PIVOTS_AT_ONCE):
        solver.run()
        if (status := solver.getModelStatus()) != highspy.HighsModelStatus.kIterationLimit:
            break
    return np.array(solver.getSolution().col_value) if status == highspy.HighsModelStatus.kOptimal else None


def _search(program: Program) -> Floats | None:
    """HiGHS would swallow an interrupt that came during a callback, so this thread only waits for another."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(_branch_and_bound, program, stop).result()
        finally:
            stop.set()


def _branch_and_bound(program: Program, stop: threading.Event) -> Floats | None:
    solver = _solver(**{f"mip_heuristic_run_{name}": False for name in _NO_INNER_SEARCH})
    calls = count()
    solver.cbMipInterrupt.subscribe(lambda event: event.interrupt(stop.is_set() or next(calls) >= _CALLBACKS))
    _load(solver, program, integer=True)
    solver.run()
    found = solver.getInfo().primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
    return np.array(solver.getSolution().col_value) if found else None


def _solver(**options: object) -> Any:
    solver = highspy.Highs()
    # HiGHS fails every solve if the process has already used it with another number of threads.
    solver.resetGlobalScheduler(True)
    for name, value in (_OPTIONS | options).items():
        if solver.setOptionValue(name, value) != highspy.HighsStatus.kOk:
            raise RuntimeError(f"HiGHS refused the option {name}")
    return solver


def _load(solver: Any, program: Program, integer: bool) -> None:
    size = len(program.cost)
    sizes = size, len(program.low), len(program.rows)
    form = int(highspy.MatrixFormat.kColwise), int(highspy.ObjSense.kMinimize), 0.0
    bounds = np.zeros(size), program.most, program.low, program.high
    matrix = program.starts, program.rows, program.values
    status = solver.passModel(*sizes, *form, program.cost, *bounds, *matrix, np.full(size, integer, np.int32))
    if status == highspy.HighsStatus.kError:
        solver.clearModel()  # An empty model is never reported as solved.
