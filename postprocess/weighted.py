"""Weighted sums of an area's cells: the persons that its households imply, or the children among its persons.

Least squares and rounding know only margins and nested sets. So once a level is fitted, sisters exchange
records for as long as that brings such sums nearer to their targets, and lowers the weighted squared error
of all that was measured. A target that is a rule is then met by changing as few records as possible.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.margins import Margin
from topdown.postprocess.compiled import compiled, inner
from topdown.postprocess.deal.zeros import Zeros, to_cells
from topdown.postprocess.groups import sum_rows
from topdown.postprocess.pooling import Pooled
from topdown.postprocess.round import highs

FREE = -1
"""The mark of the cells that no rule speaks of. Their records may also come and go."""
_TRIES = 256
"""The exchanges among which an area's next one is the best."""
_PATIENCE = 3
"""An area is left alone once so many turns running have found nothing."""
_SPARE = 8
"""A cell offers so many of its records, and four more for each standard deviation of the noise."""


class Weights(NamedTuple):
    """What a record of each of some cells adds to each sum, and whether it may add more: `(cells, sums)`."""

    least: Ints
    top_coded: Bools

    @property
    def stacked(self) -> Ints:
        """Both as numbers: `(cells, sums, 2)`."""
        return np.stack([self.least, self.top_coded.astype(np.int64)], axis=-1)

    def sums(self, table: Counts, areas: int) -> Floats:
        """Each sum and its top-coded records, if a table's rows have these weights: `(areas, sums, 2)`."""
        return sum_rows(self.stacked * table.counts[:, None, None], table.areas, areas)

    def of(self, cells: Ints) -> "Weights":
        return Weights(self.least[cells], self.top_coded[cells])


class Targets(NamedTuple):
    """The range in which each sum should lie, and the variance of that: `(areas, sums)`."""

    low: Floats
    high: Floats
    variances: Floats


class _Errors(NamedTuple):
    """How the areas stand to their estimates and targets, and what a record of each row does to that."""

    entries: Ints
    """`(rows, queries)`."""
    excess: Floats
    """`(areas, entries)`: the count less its estimate."""
    precisions: Floats
    adds: Ints
    """`(rows + 1, sums, 2)`, like `sums`. The last row is for no record."""
    sums: Floats
    targets: Floats


def exchanged(
    table: Counts,
    families: Ints | None,
    marks: Ints,
    weights: Weights,
    targets: Targets,
    queries: Sequence[Margin],
    estimates: Pooled,
) -> Counts:
    """The table after the exchanges. `marks` and `weights` are those of its rows.

    Only records of one mark change places. With no `families` the areas are the top level's, and each
    exchanges with a copy of itself whose error does not count.
    """
    areas, rows = len(targets.low), len(table.cells)
    entries = np.empty((rows, len(queries)), np.int64)
    for q, margin in enumerate(queries):
        entries[:, q] = margin.entries(table.cells) + sum(each.size for each in queries[:q])
    excess = np.negative(estimates.means, dtype=np.float64)
    np.add.at(excess, (table.areas[:, None], entries), table.counts[:, None])
    adds, sums = np.pad(weights.stacked, [(0, 1), (0, 0), (0, 0)]), weights.sums(table, areas)
    errors = _Errors(entries, excess, 1 / estimates.variances, adds, sums, np.array(targets))
    # A place holds one record of a row, or none: -1.
    spare = _SPARE + 4 * int(np.sqrt(estimates.variances.min(axis=1, initial=2.0**20).max()))
    held = np.repeat(np.arange(rows), table.counts.clip(max=spare))
    room = np.bincount(table.areas[held], minlength=areas) // 4 + _SPARE
    owners = np.append(table.areas[held], np.repeat(np.arange(areas), room))
    held = np.append(held, np.full(room.sum(), -1))
    if families is None:
        families = np.tile(np.arange(areas), 2)
        owners, held = np.append(owners, owners + areas), np.tile(held, 2)
    order = np.argsort(owners, kind="stable")
    owners, before = owners[order], held[order]
    keys = families[owners] * (marks.max(initial=0) + 2) + np.append(marks, FREE)[before]
    _, groups, lengths = np.unique(keys, return_inverse=True, return_counts=True)
    mates, mates_from = np.argsort(groups, kind="stable"), np.cumsum(lengths) - lengths
    firsts, held = np.searchsorted(owners, np.arange(areas + 1)), before.copy()
    rng = np.random.default_rng(zlib.crc32(excess.astype(np.float32).tobytes()))
    failures = np.zeros(areas, np.int64)
    while True:
        missed = ((sums[..., 0] < targets.low) | (sums[..., 0] > targets.high)).any(axis=1)
        if not len(active := np.flatnonzero(missed & (failures < _PATIENCE))):
            break
        ours = rng.integers(firsts[active, None], firsts[active + 1, None], (len(active), _TRIES))
        theirs = mates[mates_from[groups[ours]] + rng.integers(lengths[groups[ours]])]
        _take_turns(ours, theirs, owners, held, failures, errors)
    changes = [table]
    for places, sign in (before, -1), (held, 1):
        real = (places >= 0) & (owners < areas)
        changes.append(Counts(owners[real], table.cells[places[real]], np.full(real.sum(), sign)))
    return Counts.join(changes).summed()


@compiled
def _take_turns(ours: Ints, theirs: Ints, owners: Ints, held: Ints, failures: Ints, errors: _Errors) -> None:
    """Each row of `ours` and `theirs` is an area's tries, as pairs of places. Make the best, if it gains."""
    entries, excess, _, adds, sums, _ = errors
    for turn in range(len(ours)):
        best, least = -1, -1e-9
        for k in range(ours.shape[1]):
            of_sums = of_queries = 0.0
            for place, mate in (ours[turn, k], theirs[turn, k]), (theirs[turn, k], ours[turn, k]):
                if owners[place] < len(sums) and owners[place] != owners[mate]:
                    of_sums += _rise_of_sums(errors, owners[place], held[place], held[mate])
                    of_queries += _rise_of_queries(errors, owners[place], held[place], held[mate])
            if of_sums < -1e-9 and of_sums + of_queries < least:
                best, least = k, of_sums + of_queries
        if best < 0:
            failures[owners[ours[turn, 0]]] += 1
            continue
        one, other = ours[turn, best], theirs[turn, best]
        for place, mate in (one, other), (other, one):
            area = owners[place]
            if area < len(sums):
                failures[area] = 0
                for row, sign in (held[place], -1), (held[mate], 1):
                    for s in range(sums.shape[1]):
                        sums[area, s, 0] += sign * adds[row, s, 0]
                        sums[area, s, 1] += sign * adds[row, s, 1]
                    for q in range(entries.shape[1] if row >= 0 else 0):
                        excess[area, entries[row, q]] += sign
        held[one], held[other] = held[other], held[one]


@inner
def _rise_of_sums(errors: _Errors, area: int, going: int, coming: int) -> float:
    """The rise in an area's error if a record of the row `coming` took the place of one of `going`."""
    rise, adds = 0.0, errors.adds
    for s in range(adds.shape[1]):
        low, high, variance = (
            errors.targets[0, area, s],
            errors.targets[1, area, s],
            errors.targets[2, area, s],
        )
        for after in range(2):
            total = errors.sums[area, s, 0] + after * (adds[coming, s, 0] - adds[going, s, 0])
            top_coded = errors.sums[area, s, 1] + after * (adds[coming, s, 1] - adds[going, s, 1])
            # Each top-coded record hides about one more, which explains a shortfall.
            error = (
                max(low - total, 0) ** 2 / (variance + top_coded**2) + max(total - high, 0) ** 2 / variance
            )
            rise += error if after else -error
    return rise


@inner
def _rise_of_queries(errors: _Errors, area: int, going: int, coming: int) -> float:
    rise, entries = 0.0, errors.entries
    for q in range(entries.shape[1]):
        if going < 0 or coming < 0 or entries[going, q] != entries[coming, q]:
            for row, sign in (going, -1), (coming, 1):
                if row >= 0:
                    rise += errors.precisions[area, q] * (1 + 2 * sign * errors.excess[area, entries[row, q]])
    return rise


class Kinds(NamedTuple):
    """The allowed cells of the core, by what the rules and the sums tell apart."""

    of_cells: Ints
    """`(core cells,)`, with -1 for those that are not allowed."""
    marks: Ints
    weights: Weights

    @staticmethod
    def of(allowed: Bools, marks: Ints, weights: Weights) -> "Kinds":
        _, examples, kinds = np.unique(np.column_stack([marks, *weights])[allowed], True, True, axis=0)
        of_cells, examples = np.full(len(allowed), -1), np.flatnonzero(allowed)[examples]
        of_cells[allowed] = kinds.ravel()
        return Kinds(of_cells, marks[examples], weights.of(examples))


def mended(
    table: Counts, targets: Targets, kinds: Kinds, zeros: Zeros, to_core: Callable[[Ints], Ints]
) -> Counts:
    """The table with every sum in its range, or below it where a top-coded record can make up the rest.

    A record that changes keeps its mark, and as many of its values as it can.
    """
    of_rows = kinds.of_cells[to_core(table.cells)]
    sums = kinds.weights.of(of_rows).sums(table, len(targets.low))
    broken = (sums[..., 0] > targets.high) | ((sums[..., 0] < targets.low) & (sums[..., 1] == 0))
    changes, rng = [table], np.random.default_rng(zlib.crc32(sums.tobytes()))
    for area in np.flatnonzero(broken.any(axis=1)):
        rows = np.arange(*np.searchsorted(table.areas, [area, area + 1]))
        counts = np.bincount(of_rows[rows], table.counts[rows], len(kinds.marks))
        gains = _fewest_changes(counts, kinds, targets.low[area], targets.high[area])
        leaving: dict[int, list[int]] = {}
        for kind in np.flatnonzero(gains < 0):
            own = rows[of_rows[rows] == kind]
            taken = rng.multivariate_hypergeometric(table.counts[own], -gains[kind])
            leaving.setdefault(kinds.marks[kind], []).extend(np.repeat(table.cells[own], taken))
            changes.append(Counts(table.areas[own], table.cells[own], -taken))
        for kind in np.repeat(np.arange(len(gains)), gains.clip(0)):
            old = leaving[kinds.marks[kind]].pop() if leaving.get(kinds.marks[kind]) else 0
            options = rng.permutation(np.flatnonzero(kinds.of_cells == kind))
            moved = zeros.moved(np.full(len(options), old), options, rng)
            nearest = (moved == np.unravel_index(old, zeros.shape)).sum(axis=1).argmax(keepdims=True)
            changes.append(Counts(np.array([area]), to_cells(moved[nearest], zeros.shape), np.array([1])))
    return Counts.join(changes).summed()


def _fewest_changes(counts: Floats | Ints, kinds: Kinds, low: Floats, high: Floats) -> Ints:
    """What each kind gains or loses in one area. The unknowns are the gains, and then the losses."""
    least, top_coded = (each.T for each in kinds.weights)
    ruled = np.unique(kinds.marks[kinds.marks != FREE])
    gap = np.abs(least @ counts - low)[:, None] + least.max()  # No nearest table falls short by more.
    rows = np.vstack([least, least + gap * top_coded, ruled[:, None] == kinds.marks])
    now, nothing = rows @ counts, np.zeros(len(ruled))
    below, above = np.split(now[: 2 * len(low)], 2)[::-1]
    matrix = sparse.csc_array(np.hstack([rows, -rows]))
    program = highs.Program(
        np.ones(2 * len(counts)),
        np.append(np.full(len(counts), np.inf), counts),
        matrix.indptr,
        matrix.indices,
        matrix.data,
        np.concatenate([np.full(len(low), -np.inf), low - below, nothing]),
        np.concatenate([high - above, np.full(len(low), np.inf), nothing]),
    )
    point = highs.minimise(program, integer=True)
    if point is None:  # The check of the release then names the rule.
        return np.zeros(len(counts), np.int64)
    return np.asarray(np.subtract(*np.split(point.round().astype(np.int64), 2)))
