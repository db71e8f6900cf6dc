"""A child that breaks an `if_any` rule is mended by a trade with one sibling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from topdown.common.arrays import Bools, Floats, Ints
from topdown.postprocess.constraints import Constraints
from topdown.postprocess.implications import Implication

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
    family = _Family(rounded.copy(), table, constraints, sets)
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
class _Family:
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
            if offers[cell := offers[:, k].argmax(), k] > -np.inf:
                taken[cell] = 1
                yield partners[k], taken
                # Of the child's records, one of the same atom can be given back under any bounds.
                alike = self.constraints.atoms == self.constraints.atoms[cell]
                returned = np.where(alike & (own > 0), want[:, k], np.inf).argmin()
                yield partners[k], taken - (np.arange(len(own)) == returned) * (own > 0)
        given = -own * if_any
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
