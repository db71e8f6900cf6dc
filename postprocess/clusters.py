"""Sets of cells whose bounds are linked, and what one more rule makes of them.

Say that an area has at most 5 prisoners, at most 8 students, and exactly 10 people in all. Prisoners,
students and everybody else are then three *atoms*: sets of cells that no rule divides. The total links
them into one *cluster*, because it implies bounds that no rule states, such as at least 2 people who are
not students. So a cluster has a *row*, with two bounds, for every subset of its atoms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate

import numpy as np
from scipy import sparse

from topdown.common import limits
from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError
from topdown.common.schema import Bounds, Rule
from topdown.postprocess.compiled import compiled
from topdown.postprocess.groups import narrow_or_float, tally

Cluster = tuple[Ints, ...]
"""The cells of each atom."""


@cache
def subsets(atoms: int) -> Bools:
    """Which atoms each row of a cluster holds: `(rows, atoms)`.

    Rows count in binary, so the first is empty, the last is whole, and reversing them gives complements.
    """
    return np.asarray(np.arange(2**atoms)[:, None] // 2 ** np.arange(atoms) % 2 == 1)


def row_of(held: Bools) -> Ints:
    """The inverse of `subsets`: the row that holds just these atoms, from `(..., atoms)`."""
    return np.asarray(held @ 2 ** np.arange(held.shape[-1]))


@dataclass(frozen=True, eq=False)
class Clusters:
    """Disjoint clusters, whose rows stand one cluster after another."""

    each: tuple[Cluster, ...] = ()

    @cached_property
    def starts(self) -> list[int]:
        """The first row of each cluster, and then the number of rows."""
        return [0, *accumulate(2 ** len(cluster) for cluster in self.each)]

    @cached_property
    def members(self) -> sparse.csr_array:
        """`(atoms, rows)`, with the atoms of one cluster after another."""
        blocks = [_members(len(cluster)) for cluster in self.each]
        firsts = [0, *accumulate(map(len, self.each))]
        atoms = [first + own for first, (own, _) in zip(firsts, blocks, strict=False)]
        rows = [start + own for start, (_, own) in zip(self.starts, blocks, strict=False)]
        return _incidence(atoms, rows, firsts[-1], self.starts[-1])

    @cached_property
    def basic(self) -> Ints:
        """`(2, atoms)`: each atom's own row, and that of its whole cluster, or -1 if that is the same."""
        rows = [
            (start + 2**atom, start + 2 ** len(cluster) - 1 if len(cluster) > 1 else -1)
            for cluster, start in zip(self.each, self.starts, strict=False)
            for atom in range(len(cluster))
        ]
        return np.array(rows, np.int64).reshape(-1, 2).T

    def labels(self, cells: int) -> Ints:
        """`(cells,)`: each cell's atom, or -1."""
        labels = np.full(cells, -1)
        for label, atom in enumerate(atom for cluster in self.each for atom in cluster):
            labels[atom] = label
        return labels

    def lie_within(self, sets: Ints) -> bool:
        """Whether no cluster is divided by these sets, `(cells,)`."""
        return all(len(_touched(cluster, sets)) <= 1 for cluster in self.each)

    def wholes(self, sets: Ints, size: int) -> sparse.csr_array:
        """`(rows, size)`: the rows that add up to each of these sets, which the clusters lie within."""
        filled = [k for k, cluster in enumerate(self.each) if cluster]
        rows = np.array([self.starts[k + 1] - 1 for k in filled])
        return tally(rows, np.array([sets[self.each[k][0][0]] for k in filled]), self.starts[-1], size)


@dataclass(frozen=True, eq=False)
class Narrowing:
    """A rule each of whose sets becomes a cluster, which takes in the old clusters that lie inside it."""

    clusters: Clusters
    """The new clusters."""
    carried: sparse.csr_array
    """`(new rows, old rows)`: the old rows that each new row is made of."""
    unbounded: Bools
    """`(new rows,)`: those that also hold cells with no old bound."""
    sets: Ints
    """`(clusters,)`: the rule's set that each new cluster is, or -1 for an old one that the rule misses."""
    decided: Ints
    """The rows of old clusters that an exact rule refines. They are checked, and then dropped."""
    deciding: sparse.csr_array
    """`(sets, decided rows)`."""

    @staticmethod
    def of(old: Clusters, rule: Rule) -> "Narrowing":
        """Raises a `UserError` if the rule cuts across an old cluster, or makes one too large."""
        refined = _refined(old, rule)
        inside = _inside(old, rule, [k for k in range(len(old.each)) if k not in refined])
        fresh = _fresh_atoms(rule, [old.each[k] for members in inside.values() for k in members])
        sets = [-1] * len(inside[-1]) + list(range(rule.size))
        members = [[k] for k in inside[-1]] + [inside[number] for number in range(rule.size)]
        added = [()] * len(inside[-1]) + fresh
        kept = [tuple(atom for k in own for atom in old.each[k]) for own in members]
        new = Clusters(tuple(atoms + more for atoms, more in zip(kept, added, strict=True)))
        if (most := max(map(len, new.each))) > limits.NESTED_SETS:
            raise UserError(
                f"{rule.name} links {most} separately bounded sets of cells; "
                f"below the top level the limit is {limits.NESTED_SETS}"
            )
        unbounded = [
            subsets(len(now))[:, len(own) :].any(axis=1) for own, now in zip(kept, new.each, strict=True)
        ]
        carried = _carried(old, new, members)
        decided = _decided(old, rule, sorted(refined))
        return Narrowing(new, carried, np.concatenate(unbounded), np.array(sets), *decided)

    def apply(self, old: Bounds, given: Bounds) -> tuple[Bounds, Bools]:
        """The bounds on the new rows, and the areas that cannot meet them."""
        new = Bounds(*np.empty((2, len(given.low), len(self.unbounded))))
        old, given = (Bounds(*map(narrow_or_float, each)) for each in (old, given))
        starts = np.array(self.clusters.starts)
        _narrow(old, given, self.carried.indptr, self.carried.indices, self.unbounded, starts, self.sets, new)
        values = given.low @ self.deciding
        broken = (values < old.low[:, self.decided]) | (values > old.high[:, self.decided])
        return new, broken.any(axis=1) | (new.low > new.high).any(axis=1)


@compiled
def _narrow(
    old: Bounds,
    given: Bounds,
    firsts: Ints,
    carried: Ints,
    unbounded: Bools,
    starts: Ints,
    sets: Ints,
    new: Bounds,
) -> None:
    """A subset of a bounded set holds at least the set's least, less the most that the rest can hold."""
    low, high = np.empty(len(unbounded)), np.empty(len(unbounded))
    for area in range(len(new.low)):
        for row in range(len(unbounded)):
            low[row], high[row] = 0, np.inf if unbounded[row] else 0
            for k in range(firsts[row], firsts[row + 1]):
                low[row] += old.low[area, carried[k]]
                high[row] += old.high[area, carried[k]]
        for cluster, own in enumerate(sets):
            least = given.low[area, own] if own >= 0 else -np.inf
            most = given.high[area, own] if own >= 0 else np.inf
            for row in range(starts[cluster], starts[cluster + 1]):
                rest = starts[cluster] + starts[cluster + 1] - 1 - row
                new.low[area, row] = max(low[row], least - high[rest])
                new.high[area, row] = min(high[row], most - low[rest])


def _incidence(
    rows: Sequence[Ints | list[int]], columns: Sequence[Ints | list[int]], height: int, width: int
) -> sparse.csr_array:
    """The matrix with a one at each place, from the places' rows and columns in runs."""
    nothing = np.zeros(0, np.int64)
    return tally(np.concatenate([nothing, *rows]), np.concatenate([nothing, *columns]), height, width)


@cache
def _members(atoms: int) -> tuple[Ints, ...]:
    return np.nonzero(subsets(atoms).T)


def _touched(cluster: Cluster, sets: Ints) -> set[int]:
    return {number for atom in cluster for number in sets[atom].tolist()}


def _refined(old: Clusters, rule: Rule) -> set[int]:
    """The clusters whose every atom is a union of an exact rule's sets."""
    if not rule.exact:
        return set()
    sizes = np.bincount(rule.sets + 1, minlength=rule.size + 1)[1:]
    whole = [all(sizes[np.unique(rule.sets[atom])].sum() == len(atom) for atom in each) for each in old.each]
    return {k for k, is_whole in enumerate(whole) if is_whole}


def _inside(old: Clusters, rule: Rule, kept: Sequence[int]) -> dict[int, list[int]]:
    """The kept clusters that lie in each of the rule's sets, and under -1 those that lie in none."""
    inside: dict[int, list[int]] = {number: [] for number in range(-1, rule.size)}
    for k in kept:
        touched = _touched(old.each[k], rule.sets)
        if len(touched) > 1:
            raise UserError(
                f"{rule.name} cuts across another bound or invariant at or below its level, so a parent's "
                "table might be impossible to split. Such rules cannot be guaranteed: bounded sets must be "
                "nested or disjoint, and below the top level one invariant margin must refine the others"
            )
        inside[touched.pop() if touched else -1].append(k)
    return inside


def _fresh_atoms(rule: Rule, kept: Sequence[Cluster]) -> list[Cluster]:
    """For each of the rule's sets, its cells that no kept cluster holds: one atom, or none."""
    sets = rule.sets.copy()
    for cluster in kept:
        for atom in cluster:
            sets[atom] = -1
    order = np.argsort(sets, kind="stable")
    each_set = np.split(order, np.searchsorted(sets[order], np.arange(rule.size)))[1:]
    return [(cells,) if len(cells) else () for cells in each_set]


def _carried(old: Clusters, new: Clusters, members: Sequence[Sequence[int]]) -> sparse.csr_array:
    """`Narrowing.carried`. New cluster `n` begins with the atoms of the old clusters `members[n]`."""
    old_rows, new_rows = [], []
    for n, own in enumerate(members):
        held = subsets(len(new.each[n]))
        for k in own:
            atoms = len(old.each[k])
            old_rows.append(old.starts[k] + row_of(held[:, :atoms]))
            new_rows.append(np.arange(new.starts[n], new.starts[n + 1]))
            held = held[:, atoms:]
    return _incidence(new_rows, old_rows, new.starts[-1], old.starts[-1])


def _decided(old: Clusters, rule: Rule, refined: Sequence[int]) -> tuple[Ints, sparse.csr_array]:
    """`Narrowing.decided` and `Narrowing.deciding`."""
    decided: list[int] = []
    sets, places = [], []
    for k in refined:
        for atom, held in zip(old.each[k], subsets(len(old.each[k])).T, strict=True):
            own, rows = np.meshgrid(np.unique(rule.sets[atom]), len(decided) + np.flatnonzero(held))
            sets.append(own.ravel())
            places.append(rows.ravel())
        decided += range(old.starts[k], old.starts[k + 1])
    return np.array(decided, np.int64), _incidence(sets, places, rule.size, len(decided))
