"""Bounds on sets of cells, passed up the tree so that every parent can be split among its children.

The tables that meet bounds on nested or disjoint sets form an integral generalised polymatroid (Frank
and Tardos, 1988). A sum of those is one too: its bound on each union of the sets is the sum of theirs,
and each of its integer points is a sum of theirs. It stays one when its total is bounded. So an area
keeps both bounds on every row of its `clusters`, and a parent that meets the sums of its children's
bounds can be split. Rules of any other shape are refused, except at the top level, whose areas are
never summed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from topdown.common.arrays import Bools, Counts, Ints
from topdown.common.schema import Bounds, Rule
from topdown.postprocess.clusters import Clusters, Narrowing
from topdown.postprocess.groups import tally

_Step = Callable[[Bounds, Bounds], tuple[Bounds, Bools]]
"""From the bounds so far and a rule's values, the new bounds and the areas that cannot meet them."""


def _appended(old: Bounds, given: Bounds) -> tuple[Bounds, Bools]:
    """A rule of the top level needs only rows of its own."""
    new = Bounds(np.hstack([old.low, given.low]), np.hstack([old.high, given.high]))
    return new, np.asarray((given.low > given.high).any(axis=1))


def _implied(sums: sparse.csr_array, old: Bounds, given: Bounds) -> tuple[Bounds, Bools]:
    """An exact rule's values may be `sums` of rows that are fixed already."""
    return old, (old.low @ sums != given.low).any(axis=1)


def _remainder(fixed: sparse.csr_array, rest: Narrowing, old: Bounds, given: Bounds) -> tuple[Bounds, Bools]:
    """A rule, as bounds on the cells that a fixed rule leaves out. So it links none of that rule's sets."""
    known = (old.low @ fixed)[:, 1:]
    return rest.apply(old, Bounds(given.low - known, given.high - known))


@dataclass(frozen=True, eq=False)
class Rows:
    """The sets of cells that are bounded in one level's areas: the clusters' rows, then the top level's."""

    allowed: Bools
    """`(cells,)`: false for structural zeros."""
    atoms: Ints
    """`(cells,)`: cells of one atom lie in the same rows."""
    members: sparse.csr_array
    """`(atoms, rows)`."""
    layers: Ints
    """`(layers, atoms)`: the *basic* rows of each atom, or -1. Those are a cluster's single atoms, whole
    clusters and the top level's own sets."""
    unions: Ints
    """The other rows, which seldom bind."""
    crossing: bool
    """Whether the top level's rules cross in such a way that a linear program's vertex need not be whole."""
    clusters: Clusters
    steps: tuple[_Step, ...]
    """How each of the level's own rules changes the bounds."""

    @cached_property
    def atoms_of_rows(self) -> sparse.csr_array:
        """`(rows, atoms)`."""
        return self.members.T.tocsr()

    def open_atoms(self, bounds: Bounds) -> Bools:
        """`(areas, atoms)`: false where some row that holds the atom must be empty."""
        return np.asarray((bounds.high == 0) @ self.atoms_of_rows == 0)

    def only_tables(self, bounds: Bounds) -> Counts | None:
        """The areas' tables if the bounds fix every cell, as a tie by the whole core does."""
        if not len(self.layers) or not np.array_equal(*bounds):
            return None
        cells = np.flatnonzero(self.allowed)
        rows = self.layers[0, self.atoms[cells]]
        if len(np.unique(rows[rows >= 0])) < len(cells):  # Some cell has no row of its own.
            return None
        tables = bounds.low.take(rows, axis=1)
        areas, filled = np.nonzero(tables > 0)
        return Counts(areas, cells[filled], tables[areas, filled].astype(np.int64))

    def bound(self, inherited: Bounds, given: Sequence[Bounds]) -> tuple[Bounds, Ints]:
        """The areas' bounds, from the sums of their children's and the values of the level's own rules.

        Also returns, for each area, the first rule that it cannot meet, or -1.
        """
        bounds, failed = inherited, np.full(len(inherited.low), -1)
        for number, (step, values) in enumerate(zip(self.steps, given, strict=True)):
            bounds, broken = step(bounds, values)
            failed[broken & (failed < 0)] = number
        return bounds, failed


def plan_rows(allowed: Bools, rules: Sequence[Sequence[Rule]]) -> tuple[Rows, ...]:
    """Each level's rows, from each level's rules. Smaller sets must come before those that hold them."""
    clusters = Clusters()
    totals_fixed, fixed = False, None
    levels = []
    for own in reversed(rules[1:]):
        steps: list[_Step] = []
        for rule in (replace(each, sets=np.where(allowed, each.sets, -1)) for each in own):
            if totals_fixed and rule.exact and clusters.lie_within(rule.sets):
                steps.append(partial(_implied, clusters.wholes(rule.sets, rule.size)))
            elif fixed and clusters.lie_within(np.where(fixed.sets < 0, -2, rule.sets)):
                left = replace(rule, sets=np.where(fixed.sets < 0, rule.sets, -1), exact=False)
                known = clusters.wholes(np.where(fixed.sets < 0, 0, rule.sets + 1), rule.size + 1)
                steps.append(partial(_remainder, known, rest := Narrowing.of(clusters, left)))
                clusters = rest.clusters
            else:
                fixed = rule if rule.fixed and not rule.exact else None
                narrowing = Narrowing.of(clusters, rule)
                steps.append(narrowing.apply)
                clusters = narrowing.clusters
            totals_fixed = totals_fixed or rule.exact
        levels.append(_rows(allowed, clusters, steps, []))
    levels.append(_rows(allowed, clusters, [_appended for _ in rules[0]], rules[0]))
    return tuple(reversed(levels))


def _rows(allowed: Bools, clusters: Clusters, steps: Sequence[_Step], top: Sequence[Rule]) -> Rows:
    """The rules `top` divide the clusters' atoms further."""
    marks = [clusters.labels(len(allowed)), *(rule.sets for rule in top)]
    examples, atoms = _common_refinement(marks)
    labels, *sets = (mark[examples] for mark in marks)
    members = [_selector(labels, clusters.members.shape[0]) @ clusters.members]
    members += [_selector(own, rule.size) for own, rule in zip(sets, top, strict=True)]
    firsts = np.cumsum([each.shape[1] for each in members])
    layers = np.vstack(
        [
            np.pad(clusters.basic, [(0, 0), (0, 1)], constant_values=-1)[:, labels],
            *(np.where(own < 0, -1, first + own) for own, first in zip(sets, firsts, strict=False)),
        ]
    )
    unions = np.setdiff1d(np.arange(firsts[0]), [*clusters.starts, *clusters.basic.ravel()])
    # Two families of nested or disjoint sets, of which the clusters are one, leave whole vertices.
    crossing = _families(sets) + bool(clusters.each) > 2
    layers = layers[(layers >= 0).any(axis=1)]
    matrix = sparse.hstack(members, "csr")
    return Rows(allowed, atoms, matrix, layers, unions, crossing, clusters, tuple(steps))


def _families(rules: Sequence[Ints]) -> int:
    """Into how many families of nested or disjoint sets these rules fall, at most. Totals fit in any."""
    families: list[list[Ints]] = []
    for sets in rules:
        if sets.any():
            fitting = (own for own in families if all(_nested(sets, other) for other in own))
            if own := next(fitting, None):
                own.append(sets)
            else:
                families.append([sets])
    return len(families)


def _nested(first: Ints, second: Ints) -> bool:
    """Whether every set of one rule that meets a set of the other holds it, or lies in it."""
    examples, _ = _common_refinement([first, second])
    first, second = first[examples] + 1, second[examples] + 1
    divided = [(np.bincount(sets)[sets] > 1) & (sets > 0) for sets in (first, second)]
    return not (divided[0] & divided[1]).any()


def _common_refinement(marks: Sequence[Ints]) -> tuple[Ints, Ints]:
    """One cell of each set that no mark divides, and each cell's set. Marks are `(cells,)`, from -1 up."""
    sets = np.zeros(len(marks[0]), np.int64)
    for mark in marks:
        _, examples, sets = np.unique(sets * (mark.max() + 2) + mark, return_index=True, return_inverse=True)
    return examples, sets


def _selector(labels: Ints, size: int) -> sparse.csr_array:
    """`(len(labels), size)`, with a one at each label but -1."""
    labelled = np.flatnonzero(labels >= 0)
    return tally(labelled, labels[labelled], len(labels), size)
