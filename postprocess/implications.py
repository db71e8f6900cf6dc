"""Rules of the form "if any of these, then some of those", which no bound can state."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from topdown.common.arrays import Bools, Counts, Ints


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
    """Move one record in each of the smallest areas that no trade has mended."""
    for rule, twin in zip(rules, twins, strict=True):
        at = np.flatnonzero(rule.broken(counts, areas)[counts.areas] & rule.if_any[counts.cells])
        at = at[twin[counts.cells[at]] >= 0]
        at = at[np.unique(counts.areas[at], return_index=True)[1]]
        if len(at):
            one = np.ones(len(at), np.int64)
            leaving = Counts(counts.areas[at], counts.cells[at], -one)
            counts = Counts.join([counts, leaving, Counts(leaving.areas, twin[leaving.cells], one)]).summed()
    return counts


def swap_for_needs(parents: Counts, needs: Ints, lineages: Ints, rule: Implication) -> Counts:
    """The parents' tables, with as many records of `then_some` as each `needs`, if others can spare them.

    A parent swaps records of `if_any` for those of the nearest of its lineage, so the lineage's table stays.
    """
    cells, columns = np.unique(parents.cells, return_inverse=True)
    table = np.zeros((len(needs), len(cells)), np.int64)
    table[parents.areas, columns] = parents.counts
    wanted, returned = rule.then_some[cells], (rule.if_any & ~rule.then_some)[cells]
    spare = table[:, wanted].sum(axis=1) - needs
    for area in np.repeat(np.arange(len(needs)), np.maximum(-spare, 0)):
        # A donor takes in a record of `if_any`, so it must keep one of `then_some` whatever it needs.
        donors = np.flatnonzero((lineages == lineages[area]) & (spare > 0) & (spare + needs > 1))
        if len(donors):
            donor = donors[np.abs(donors - area).argmin()]
            swapped = [(table[donor] * wanted).argmax(), (table[area] * returned).argmax()]
            table[area, swapped] += [1, -1]
            table[donor, swapped] -= [1, -1]
            spare[donor] -= 1
    areas, columns = np.nonzero(table)
    return Counts(areas, cells[columns], table[areas, columns])


def _sides(other: Implication, rule: Implication) -> list[Bools]:
    """The sets of `other` that a move made for `rule` must not cross."""
    if not (rule.then_some & ~other.then_some).any():
        return []  # Every such move satisfies `other` too.
    return [other.if_any, other.then_some]
