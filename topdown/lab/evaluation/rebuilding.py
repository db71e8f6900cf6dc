"""One area's records, rebuilt from margins of its table. Nothing here sees the truth."""

import logging
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Floats, Ints
from topdown.postprocess.round.highs import Program, minimise

_SWEEPS = 8
"""The fit only guides HiGHS, so it need not converge."""
_LEAST_FIT = 0.01
"""A cell that is expected to hold less is taken as empty, which keeps the linear program small."""
_MANY_CELLS, _CELLS_PER_RECORD = 1000, 10
"""Of more cells, HiGHS is first offered a sample. With so many for each record, that nearly always serves."""
_TOLERANCE = 1e-6
_FIT_COST, _CHANGE_COST, _BREACH_COST = 0.5, 1.0, 10.0
"""Per record of distance from the fit, from a published figure, and from that figure's bounds."""


class AreaFigures(NamedTuple):
    """An area's published figures, and what they say of the counts behind them. Each is `(entries,)`."""

    values: Ints
    low: Ints
    high: Ints
    withheld: Bools


def margins_of(entries: Ints, counts: Ints, size: int) -> Ints:
    """The `size` totals of these counts. Cell `c` counts towards `entries[m, c]` for each margin `m`."""
    return np.bincount(entries.ravel(), np.tile(counts, len(entries)), size).astype(np.int64)


def rebuild(entries: Ints, totals: Ints, random: np.random.Generator) -> Ints:
    """Whole counts `(cells,)` with these margins, as near as can be to the margins' most even table.

    `random` breaks ties.
    """
    counts, possible = np.zeros(entries.shape[1], np.int64), _possible(entries, totals)
    if len(possible):
        rows = np.cumsum(totals > 0)[entries[:, possible]] - 1
        counts[possible] = _solve(rows, totals[totals > 0], random)
    return counts


def rebuild_near(entries: Ints, figures: AreaFigures, prior: Floats, random: np.random.Generator) -> Ints:
    """The same from figures that were changed or withheld, and so may contradict each other.

    The counts keep within every figure's bounds, differ least from the figures as published, and
    otherwise follow `prior`, a positive guess at the counts `(cells,)`.
    """
    counts, possible = np.zeros(entries.shape[1], np.int64), _possible(entries, figures.high)
    fit = proportional_fit(entries[:, possible], figures.low, figures.high, prior[possible])
    likely, fit = possible[fit >= _LEAST_FIT], fit[fit >= _LEAST_FIT]
    if len(likely):
        used, rows = np.unique(entries[:, likely], return_inverse=True)
        own = AreaFigures._make(each[used] for each in figures)
        found = _nearest(fit, rows.reshape(len(entries), -1), own.values, random, loosened=own)
        counts[likely] = np.rint(fit if found is None else found)
    return counts


def proportional_fit(rows: Ints, low: Ints | Floats, high: Ints | Floats, start: Floats) -> Floats:
    """Iterative proportional fitting, which tends to the table nearest `start` in relative entropy."""
    fit = start.copy()
    for _ in range(_SWEEPS):
        for margin in rows:
            sums = np.bincount(margin, fit)[margin]
            fit *= np.clip(sums, low[margin], high[margin]) / sums
    return fit


def _possible(entries: Ints, most: Ints) -> Ints:
    """The cells that no margin shows to be empty."""
    cells = np.flatnonzero((most > 0)[entries[0]])
    for margin in entries[1:]:
        cells = cells[most[margin[cells]] > 0]
    return cells


def _solve(rows: Ints, totals: Ints, random: np.random.Generator) -> Ints:
    """The fit itself if it rounds to the margins, or else a dive's answer, or else a search's."""
    fit = proportional_fit(rows, totals, totals, np.ones(rows.shape[1]))
    rounded: Ints = np.rint(fit).astype(np.int64)
    if np.array_equal(margins_of(rows, rounded, len(totals)), totals):
        return rounded
    if (counts := _dive(fit, rows, totals, random)) is not None:
        return counts
    if (found := _nearest(fit, rows, totals, random, integer=True)) is not None:
        return np.rint(found).astype(np.int64)
    logging.getLogger("topdown").warning("HiGHS gave up on one area, so its records fit only roughly")
    return rounded


def _dive(fit: Floats, rows: Ints, totals: Ints, random: np.random.Generator) -> Ints | None:
    """Keep the whole part of a linear program's answer, and solve again for the few records that are left.

    It is far quicker than a search, but may come to a dead end.
    """
    counts, left = np.zeros(len(fit), np.int64), totals
    while left.any():
        offers = [possible := _possible(rows, left)]
        if len(possible) > _MANY_CELLS:
            offers.insert(0, possible[random.random(len(possible)) < _CELLS_PER_RECORD * fit[possible]])
        for cells in offers:
            if (found := _nearest((fit - counts)[cells].clip(0), rows[:, cells], left, random)) is not None:
                break
        else:
            return None
        whole = np.floor(found + _TOLERANCE).astype(np.int64)
        whole[found.argmax()] = max(whole.max(), 1)
        counts[cells] += whole
        left = left - margins_of(rows[:, cells], whole, len(left))
    return counts


def _nearest(
    fit: Floats,
    rows: Ints,
    totals: Ints,
    random: np.random.Generator,
    integer: bool = False,
    loosened: AreaFigures | None = None,
) -> Floats | None:
    """The counts at the least L1 distance from `fit`. Each is three parts: its floor, one more, the rest."""
    floor, ones = np.floor(fit), np.ones(len(fit))
    cost = np.concatenate([-ones, 1 - 2 * (fit - floor), ones]) + np.tile(random.random(len(fit)), 3) / 1000
    most = np.concatenate([floor, ones, np.inf * ones])
    parts = np.flatnonzero(most)
    cells, sums = parts % len(fit), totals.astype(np.float64)
    indices = rows[:, cells].T.ravel().astype(np.int32)
    starts = np.arange(0, len(indices) + 1, len(rows), dtype=np.int32)
    program = Program(cost[parts], most[parts], starts, indices, np.ones(len(indices)), sums, sums)
    point = minimise(_loosened(program, loosened) if loosened else program, integer)
    return None if point is None else np.asarray(np.bincount(cells, point[: len(cells)]), float)


def _loosened(exact: Program, figures: AreaFigures) -> Program:
    """Each figure may be missed, at a cost: upward or downward, within its bounds or beyond them."""
    values, count = figures.values, len(figures.values)
    change, breach = np.where(figures.withheld, 0, _CHANGE_COST), np.full(count, _BREACH_COST)
    room = [figures.high - values, np.full(count, np.inf), values - figures.low, np.full(count, np.inf)]
    return exact._replace(
        cost=np.concatenate([_FIT_COST * exact.cost, change, breach, change, breach]),
        most=np.concatenate([exact.most, *np.maximum(room, 0)]),
        starts=np.append(exact.starts, exact.starts[-1] + np.arange(1, 4 * count + 1)).astype(np.int32),
        rows=np.append(exact.rows, np.tile(np.arange(count), 4)).astype(np.int32),
        values=np.append(exact.values, np.repeat([-1.0, 1.0], 2 * count)),
    )
