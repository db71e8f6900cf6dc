"""Bounds on sets of cells, passed up the tree so that every parent can be split among its children.

The tables that meet bounds on nested or disjoint sets form an integral generalised polymatroid (Frank
and Tardos, 1988). A sum of those is one too: its bound on each union of the sets is the sum of theirs,
and each of its integer points is a sum of theirs. It stays one when its total is bounded. So an area
keeps both bounds on every row of its `clusters`, and a parent that meets the sums of its children's
bounds can be split. Rules of any other shape are refused, except at the top level, whose areas are
never summed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from topdown.common.arrays import Bools, Ints
from topdown.common.schema import Bounds, Rule
from topdown.postprocess.clusters import Clusters, Implied, Narrowing, incidence, row_of, subsets


@dataclass(frozen=True, eq=False)
class _Appended:
    """A rule of the top level, which needs only rows of its own."""

    def apply(self, old: Bounds, given: Bounds) -> tuple[Bounds, Bools]:
        new = Bounds(np.hstack([old.low, given.low]), np.hstack([old.high, given.high]))
        return new, np.asarray((given.low > given.high).any(axis=1))


_Step = Narrowing | Implied | _Appended


@dataclass(frozen=True, eq=False)
class Rows:
    """The sets of cells that are bounded in one level's areas: the clusters' rows, then the top level's."""

    allowed: Bools
    """`(cells,)`: false for structural zeros."""
    atoms: Ints
    """`(cells,)`: cells of one atom lie in the same rows."""
    members: sparse.csr_array
    """`(atoms, rows)`."""
    basic: Bools
    """`(rows,)`: single atoms, whole clusters and the top level's own sets. The others seldom bind."""
    clusters: Clusters
    steps: tuple[_Step, ...]
    """How each of the level's own rules changes the bounds."""

    def bound(self, inherited: Bounds, given: Sequence[Bounds]) -> tuple[Bounds, Ints]:
        """The areas' bounds, from the sums of their children's and the values of the level's own rules.

        Also returns, for each area, the first rule that it cannot meet, or -1.
        """
        bounds, failed = inherited, np.full(len(inherited.low), -1)
        for number, (step, values) in enumerate(zip(self.steps, given, strict=True)):
            bounds, broken = step.apply(bounds, values)
            failed[broken & (failed < 0)] = number
        return bounds, failed


def plan_rows(allowed: Bools, rules: Sequence[Sequence[Rule]]) -> tuple[Rows, ...]:
    """Each level's rows, from each level's rules. Smaller sets must come before those that hold them."""
    clusters, totals_fixed, levels = Clusters(), False, []
    for own in reversed(rules[1:]):
        steps: list[_Step] = []
        for rule in (replace(each, sets=np.where(allowed, each.sets, -1)) for each in own):
            if totals_fixed and rule.exact and clusters.lie_within(rule.sets):
                steps.append(Implied.of(clusters, rule))
            else:
                steps.append(narrowing := Narrowing.of(clusters, rule))
                clusters, totals_fixed = narrowing.clusters, totals_fixed or rule.exact
        levels.append(_rows(allowed, clusters, steps, []))
    levels.append(_rows(allowed, clusters, [_Appended() for _ in rules[0]], rules[0]))
    return tuple(reversed(levels))


def _rows(allowed: Bools, clusters: Clusters, steps: Sequence[_Step], top: Sequence[Rule]) -> Rows:
    """The rules `top` divide the clusters' atoms further."""
    labels, held, singles = np.full(len(allowed), -1), [], []
    for cluster, start in zip(clusters.each, clusters.starts, strict=False):
        for atom, rows in zip(cluster, subsets(len(cluster)).T, strict=True):
            labels[atom] = len(held)
            held.append(start + np.flatnonzero(rows))
        if cluster:
            singles += [*(start + row_of(np.eye(len(cluster), dtype=bool))), start + 2 ** len(cluster) - 1]
    owners = [np.full(len(rows), label) for label, rows in enumerate(held)]
    memberships = [incidence(owners, held, len(held), clusters.starts[-1])]
    memberships += [sparse.eye_array(rule.size, format="csr") for rule in top]
    marks = [labels, *(rule.sets for rule in top)]
    examples, atoms = _common_refinement(marks)
    members = [
        _selector(mark[examples], each.shape[0]) @ each for mark, each in zip(marks, memberships, strict=True)
    ]
    basic = np.arange(sum(each.shape[1] for each in members)) >= clusters.starts[-1]
    basic[singles] = True
    return Rows(allowed, atoms, sparse.hstack(members, "csr").sorted_indices(), basic, clusters, tuple(steps))


def _common_refinement(marks: Sequence[Ints]) -> tuple[Ints, Ints]:
    """One cell of each set that no mark divides, and each cell's set. Marks are `(cells,)`, from -1 up."""
    sets = np.zeros(len(marks[0]), np.int64)
    for mark in marks:
        _, examples, sets = np.unique(sets * (mark.max() + 2) + mark, return_index=True, return_inverse=True)
    return examples, sets


def _selector(labels: Ints, size: int) -> sparse.csr_array:
    """`(len(labels), size)`, with a one at each label but -1."""
    labelled = np.flatnonzero(labels >= 0)
    return incidence([labelled], [labels[labelled]], len(labels), size)
