"""Rules of the form "if any of these, then some of those", which no bound can state."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.postprocess.family import Region
from topdown.postprocess.round.nearest import nearest_table

_PARTNERS = 2


@dataclass(frozen=True, eq=False)
class Implication:
    """An area with a record in the cells `if_any` has one in `then_some`: `(cells,)` each."""

    name: str
    if_any: Bools
    then_some: Bools

    def broken(self, counts: Counts, areas: int) -> Bools:
        """Which areas break the rule: `(areas,)`."""
        broken = np.zeros(areas, bool)
        broken[counts.areas[self.if_any[counts.cells]]] = True
        broken[counts.areas[self.then_some[counts.cells]]] = False
        return broken


def obey(rounded: Ints, table: Floats, region: Region, cells: Ints, rules: Sequence[Implication]) -> Ints:
    """A table of the region near `table` in which every child obeys the rules, or else `rounded`.

    The children that break a rule are first solved with a few partners, which is far quicker than the
    whole family and nearly always enough.
    """
    sets = [(rule.if_any[cells], rule.then_some[cells]) for rule in rules]
    broken = _broken(rounded, sets)
    if not broken.any() or any(first.any() and not second.any() for first, second in sets):
        return rounded
    partners = _partners(rounded, table, broken, sets)
    count = int(broken.sum()) + _PARTNERS
    while True:
        chosen = partners[:count]
        share = rounded[:, chosen].sum(axis=1)
        local = region._replace(
            parent=share[: len(region.parent)],
            open=region.open[:, chosen] & ((share > 0)[:, None] | (not len(region.parent))),
            low=region.low[:, chosen],
            high=region.high[:, chosen],
        )
        # A small multiplier keeps the relaxation tight; the last try allows every table.
        last = count >= len(partners)
        room = [share[first].sum() if last else count for first, _ in sets]
        ratios = [
            (a, b, rounded[a][:, chosen].sum(axis=0) + 1.0 * more)
            for (a, b), more in zip(sets, room, strict=True)
        ]
        mended = nearest_table(table[:, chosen] * local.open, local, ratios)
        if mended is not None and not _broken(mended, sets).any():
            rounded = rounded.copy()
            rounded[:, chosen] = mended
            return rounded
        if last:
            return rounded
        count *= 4


def find_twins(rules: Sequence[Implication], marks: Ints, allowed: Bools) -> list[Ints]:
    """For each rule and cell of its `if_any`, a cell of its `then_some` that a record can move to, or -1.

    A twin has the same `marks`, so the move changes no bound or invariant, and breaks no other rule. Of
    several twins, the nearest in the order of cells differs least.
    """
    twins = []
    for rule in rules:
        others = [cells for other in rules if other is not rule for cells in _sides(other, rule)]
        kinds = np.unique(np.array([marks, *others]), axis=1, return_inverse=True)[1].ravel()
        keys = kinds * len(kinds) + np.arange(len(kinds))
        offered = np.sort(np.concatenate([[-len(kinds) * 2], keys[rule.then_some & allowed], [2**62]]))
        pair = offered[np.searchsorted(offered, keys) + np.array([[-1], [0]])]
        distance = np.where(pair // len(kinds) == kinds, np.abs(pair - keys), np.inf)
        nearest = pair[distance.argmin(axis=0), np.arange(len(keys))] % len(kinds)
        twins.append(np.where(np.isfinite(distance.min(axis=0)), nearest, -1))
    return twins


def move_to_twins(counts: Counts, areas: int, rules: Sequence[Implication], twins: Sequence[Ints]) -> Counts:
    """The last resort for smallest areas whose parent could not be split: move one record in each."""
    for rule, twin in zip(rules, twins, strict=True):
        at = np.flatnonzero(rule.broken(counts, areas)[counts.areas] & rule.if_any[counts.cells])
        at = at[twin[counts.cells[at]] >= 0]
        at = at[np.unique(counts.areas[at], return_index=True)[1]]
        if len(at):
            one = np.ones(len(at), np.int64)
            leaving = Counts(counts.areas[at], counts.cells[at], -one)
            counts = Counts.join([counts, leaving, Counts(leaving.areas, twin[leaving.cells], one)]).summed()
    return counts


def _sides(other: Implication, rule: Implication) -> list[Bools]:
    """The sets of `other` that a move made for `rule` must not cross."""
    if not (rule.then_some & ~other.then_some).any():
        return []  # Every such move satisfies `other` too.
    return [other.if_any, other.then_some]


def _broken(table: Ints, sets: Sequence[tuple[Bools, Bools]]) -> Bools:
    return np.asarray(np.any([table[a].any(axis=0) & ~table[b].any(axis=0) for a, b in sets], axis=0))


def _partners(rounded: Ints, table: Floats, broken: Bools, sets: Sequence[tuple[Bools, Bools]]) -> Ints:
    """The children in order of use: the broken, then those that can spare a record and were rounded up."""
    spare = np.min([rounded[second].sum(axis=0) for _, second in sets], axis=0)
    surplus = np.sum([(rounded - table)[second].sum(axis=0) for _, second in sets], axis=0)
    return np.lexsort((-surplus, spare <= broken.sum(), ~broken))
