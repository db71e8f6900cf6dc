"""One area's records, rebuilt from margins of its table. Nothing here sees the truth."""

import logging

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.round.highs import Program, minimise

_SWEEPS = 8


def rebuild(entries: Ints, totals: Ints, random: np.random.Generator) -> Ints:
    """Whole counts `(cells,)` with these margins, as near as can be to the margins' most even table.

    Cell `c` counts towards `totals[entries[m, c]]` for each margin `m`. `random` breaks ties.
    """
    counts = np.zeros(entries.shape[1], np.int64)
    possible = np.flatnonzero((totals[entries] > 0).all(axis=0))
    if len(possible):
        used, rows = np.unique(entries[:, possible], return_inverse=True)
        counts[possible] = _solve(rows.reshape(len(entries), -1), totals[used], random)
    return counts


def _solve(rows: Ints, totals: Ints, random: np.random.Generator) -> Ints:
    fit = _proportional_fit(rows, totals)
    rounded: Ints = np.rint(fit).astype(np.int64)
    if _has_margins(rounded, rows, totals):
        return rounded
    program = _nearest(fit, rows, totals, random)
    for integer in False, True:  # The linear program is far quicker, and its answer is usually whole.
        point = minimise(program, integer)
        if point is not None:
            counts: Ints = np.rint(point.reshape(3, -1).sum(axis=0)).astype(np.int64)
            if _has_margins(counts, rows, totals):
                return counts
    logging.getLogger("topdown").warning("HiGHS gave up on one area, so its records fit only roughly")
    return rounded


def _has_margins(counts: Ints, rows: Ints, totals: Ints) -> bool:
    return np.array_equal(np.bincount(rows.ravel(), np.tile(counts, len(rows))), totals)


def _proportional_fit(rows: Ints, totals: Ints) -> Floats:
    """Iterative proportional fitting, which tends to the table of most entropy."""
    fit = np.ones(rows.shape[1])
    for _ in range(_SWEEPS):
        for margin in rows:
            fit *= totals[margin] / np.bincount(margin, fit)[margin]
    return fit


def _nearest(fit: Floats, rows: Ints, totals: Ints, random: np.random.Generator) -> Program:
    """The least L1 distance from `fit`. A count is three parts: up to its floor, one more, and the rest."""
    floor, ones = np.floor(fit), np.ones(len(fit))
    cost = np.concatenate([-ones, 1 - 2 * (fit - floor), ones]) + np.tile(random.random(len(fit)), 3) / 1000
    indices = np.tile(rows.T.ravel(), 3).astype(np.int32)
    starts = np.arange(0, len(indices) + 1, len(rows), dtype=np.int32)
    most, sums = np.concatenate([floor, ones, np.inf * ones]), totals.astype(np.float64)
    return Program(cost, most, starts, indices, np.ones(len(indices)), sums, sums)
