"""The one boundary with HiGHS, for linear and mixed-integer programs."""

import threading
from typing import Any, NamedTuple

import highspy
import numpy as np

from topdown.common.arrays import Floats, Ints

_OPTIONS = {
    "output_flag": False,
    "threads": 1,
    # Limits count work, not time, so that a run repeats.
    "simplex_iteration_limit": 50_000_000,
    "mip_max_nodes": 100_000,
    "mip_rel_gap": 0.0,
    "mip_abs_gap": 0.5,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_detect_symmetry": False,
    "simplex_scale_strategy": 0,
    "simplex_dual_edge_weight_strategy": 0,
}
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
    """An optimal point, or None if HiGHS reports anything else."""
    size = len(program.cost)
    if not size:
        return np.zeros(0) if (program.low <= 0).all() and (program.high >= 0).all() else None
    solver = _solver(integer)
    status = solver.passModel(
        size,
        len(program.low),
        len(program.rows),
        int(highspy.MatrixFormat.kColwise),
        int(highspy.ObjSense.kMinimize),
        0.0,
        program.cost,
        np.zeros(size),
        program.most,
        program.low,
        program.high,
        program.starts,
        program.rows,
        program.values,
        np.full(size, integer, np.int32),
    )
    if status == highspy.HighsStatus.kError or solver.run() == highspy.HighsStatus.kError:
        return None
    if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        return None
    return np.array(solver.getSolution().col_value)


def _solver(integer: bool) -> Any:
    """This thread's solver of one kind. Making one costs more than a small solve."""
    made = vars(_solvers)
    kind = "integer" if integer else "linear"
    if kind not in made:
        solver = highspy.Highs()
        # HiGHS fails every solve if the process has already used it with another number of threads.
        solver.resetGlobalScheduler(True)
        for name, value in {**_OPTIONS, "presolve": "on" if integer else "off"}.items():
            if solver.setOptionValue(name, value) != highspy.HighsStatus.kOk:
                raise RuntimeError(f"HiGHS refused the option {name}")
        made[kind] = solver
    return made[kind]
