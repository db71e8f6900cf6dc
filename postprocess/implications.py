"""Rules of the form "if any of these, then some of those", which no bound can state.

A child that breaks one is mended by a trade with a sibling (`obey`). What is left in the smallest areas is
mended by moving a record to a *twin* cell, which no other rule tells apart from its own (`move_to_twins`).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.postprocess.family import Constraints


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
            swapped = [
                np.where(wanted, table[donor], 0).argmax(),
                np.where(returned, table[area], 0).argmax(),
            ]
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


_PARTNERS = 32
"""The siblings that one child considers, so that a wide family takes time in proportion to its width."""
_TRIES = 8
"""The cheapest trades of each kind that are checked against the bounds."""
_TWIN_COST = 4 + 1e-6
"""What moving a record to a twin cell costs: two cells of the child change by one, and two of its parent.
No trade of a single record costs more."""


def obey(
    rounded: Ints,
    table: Floats,
    constraints: Constraints,
    rules: Sequence[Implication],
    twins: Sequence[Ints],
) -> Ints:
    """The rounded table, changed to obey the rules by trades, and kept near the fitted `table`.

    A child takes a record of `then_some`, or swaps for one, or gives up all its records of `if_any`. The
    last is always possible where a parent obeys the rule and its children have no bounds. Where
    records have `twins`, a child that no small trade mends is left to `move_to_twins`, which changes less.
    """
    sets = [(rule.if_any[constraints.cells], rule.then_some[constraints.cells]) for rule in rules]
    family = _Trading(rounded.copy(), table, constraints, sets)
    for (if_any, then_some), twin in zip(sets, twins, strict=True):
        has_twins = (twin[constraints.cells][if_any & ~then_some] >= 0).all()
        dearest = _TWIN_COST if has_twins else np.inf
        has_some = np.asarray(family.rounded[then_some].any(axis=0))
        for child in np.flatnonzero(family.rounded[if_any].any(axis=0) & ~has_some).tolist():
            holders = np.flatnonzero(has_some)
            nearest = holders[np.argsort(np.abs(holders - child), kind="stable")[:_PARTNERS]]
            if len(nearest):
                pair = family.mend(child, nearest, if_any, then_some, dearest)
                has_some[pair] = family.rounded[then_some][:, pair].any(axis=0)
    return family.rounded


@dataclass(frozen=True, eq=False)
class _Trading:
    """`rounded`, which trades change, and the fitted `table` are `(cells, children)`."""

    rounded: Ints
    table: Floats
    constraints: Constraints
    sets: Sequence[tuple[Bools, Bools]]

    def mend(self, child: int, partners: Ints, if_any: Bools, then_some: Bools, dearest: float) -> Ints:
        """Make the cheapest trade that is allowed, and give the children that it changed."""
        trades = [
            (self._cost(child, *each), *each) for each in self._trades(child, partners, if_any, then_some)
        ]
        for cost, partner, taken in sorted(trades, key=lambda trade: trade[0]):
            if cost > dearest:
                break
            pair = np.array([child, partner])
            before = self.rounded[:, pair]
            after = before + np.outer(taken, [1, -1])
            if self._improves(before, after) and self.constraints.met(after, pair).all():
                self.rounded[:, pair] = after
                return pair
        return partners[:0]

    def _trades(
        self, child: int, partners: Ints, if_any: Bools, then_some: Bools
    ) -> Iterator[tuple[int, Ints]]:
        """Partners, each with what the child would take from it: `(cells,)`, negative for what it gives."""
        own, theirs = self.rounded[:, child], self.rounded[:, partners]
        # How much better the fit would be served by one more record in the child than in the partner.
        want = (self.table[:, child] - own)[:, None] - (self.table[:, partners] - theirs)
        can_spare = (theirs[then_some].sum(axis=0) > 1) | ~theirs[if_any & ~then_some].any(axis=0)
        offers = np.where(then_some[:, None] & (theirs > 0) & can_spare, want, -np.inf)
        for k in np.argsort(-offers.max(axis=0), kind="stable")[:_TRIES]:
            taken = np.zeros_like(own)
            cell = offers[:, k].argmax()
            if offers[cell, k] > -np.inf:
                taken[cell] = 1
                yield partners[k], taken
                # Of the child's records, one of the same atom can be given back under any bounds.
                alike = self.constraints.atoms == self.constraints.atoms[cell]
                returned = np.where(alike & (own > 0), want[:, k], np.inf).argmin()
                swapped = taken.copy()
                if own[returned]:
                    swapped[returned] -= 1
                yield partners[k], swapped
        given = np.where(if_any, -own, 0)
        for k in np.argsort(-(given @ want), kind="stable")[:_TRIES]:
            yield partners[k], given

    def _cost(self, child: int, partner: int, taken: Ints) -> float:
        """The pair's added L1 distance from the fitted table, over cells and totals."""
        before = self.rounded[:, [child, partner]] - self.table[:, [child, partner]]
        after = before + np.outer(taken, [1, -1])
        cells, totals = np.abs(after) - np.abs(before), np.abs(after.sum(axis=0)) - np.abs(before.sum(axis=0))
        return float(cells.sum() + totals.sum())

    def _improves(self, before: Ints, after: Ints) -> bool:
        """Whether a trade mends some rule in one of the pair, and breaks none."""
        was, now = (
            np.array([table[first].any(axis=0) & ~table[second].any(axis=0) for first, second in self.sets])
            for table in (before, after)
        )
        return bool((was & ~now).any() and not (now & ~was).any())
