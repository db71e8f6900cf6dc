"""Bounds on sets of cells, passed up the tree so that every parent can be split among its children.

The tables that meet bounds on nested or disjoint sets form an integral generalised polymatroid (Frank
and Tardos, 1988). A sum of those is one too: its bound on each union of the sets is the sum of theirs,
and each of its integer points is a sum of theirs. It stays one when its total is bounded. So linked
sets form a *cluster*, an area keeps both bounds on every subset of each cluster's *atoms*, and a parent
that meets the sums of its children's bounds can be split. Rules of any other shape are refused, except
at the top level, whose areas are never summed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from scipy import sparse

from topdown.common import limits
from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError
from topdown.common.schema import Bounds, Rule

Cluster = tuple[Ints, ...]
"""The cells of each atom. Its rows are all subsets of the atoms, numbered by their bits."""


@dataclass(frozen=True, eq=False)
class _Step:
    """How one rule turns bounds on the old rows into bounds on the new."""

    carry: sparse.csr_array  # (old rows, new rows): sums that the old bounds imply
    unbounded: Bools  # new rows that hold cells with no old bound
    rest: Ints  # for each new row, the row of its cluster's other atoms
    sets: Ints  # for each new row, the rule's set that bounds its cluster, or -1
    settled: Ints  # old rows that the rule's exact values decide
    settling: sparse.csr_array  # (sets, settled rows)

    def apply(self, old: Bounds, given: Bounds) -> tuple[Bounds, Bools]:
        low, high = old.low @ self.carry, old.high @ self.carry
        high[:, self.unbounded] = np.inf
        least = np.where(self.sets < 0, -np.inf, given.low[:, self.sets])
        most = np.where(self.sets < 0, np.inf, given.high[:, self.sets])
        new = Bounds(np.maximum(low, least - high[:, self.rest]), np.minimum(high, most - low[:, self.rest]))
        values = given.low @ self.settling
        broken = (values < old.low[:, self.settled]) | (values > old.high[:, self.settled])
        return new, broken.any(axis=1) | (new.low > new.high).any(axis=1)


@dataclass(frozen=True, eq=False)
class _Implied:
    """An exact rule whose values are sums of values fixed already."""

    sums: sparse.csr_array

    def apply(self, old: Bounds, given: Bounds) -> tuple[Bounds, Bools]:
        return old, (old.low @ self.sums != given.low).any(axis=1)


@dataclass(frozen=True, eq=False)
class _Appended:
    """A rule of the top level, which needs only rows of its own."""

    def apply(self, old: Bounds, given: Bounds) -> tuple[Bounds, Bools]:
        new = Bounds(np.hstack([old.low, given.low]), np.hstack([old.high, given.high]))
        return new, np.asarray((given.low > given.high).any(axis=1))


@dataclass(frozen=True, eq=False)
class Rows:
    """The sets of cells that are bounded in one level's areas."""

    allowed: Bools
    """`(cells,)`: false for structural zeros."""
    atoms: Ints
    """`(cells,)`: cells of one atom lie in the same rows."""
    members: sparse.csr_array
    """`(atoms, rows)`."""
    basic: Bools
    """`(rows,)`: single atoms, whole clusters and the top level's own sets. The others seldom bind."""
    steps: tuple[_Step | _Implied | _Appended, ...]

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
    clusters: list[Cluster] = []
    fixed: Rule | None = None
    levels = []
    for own in reversed(rules[1:]):
        steps: list[_Step | _Implied | _Appended] = []
        for rule in own:
            sets = np.where(allowed, rule.sets, -1)
            if fixed and rule.exact and all(len(_sets_of(cluster, sets)) <= 1 for cluster in clusters):
                steps.append(_implied(clusters, sets, rule.size))
            else:
                step, clusters = _narrow(clusters, rule, sets)
                steps.append(step)
                fixed = rule if rule.exact else fixed
        levels.append(_rows(allowed, clusters, steps, []))
    levels.append(_rows(allowed, clusters, [_Appended() for _ in rules[0]], rules[0]))
    return tuple(reversed(levels))


def _sets_of(cluster: Cluster, sets: Ints) -> set[int]:
    return {number for atom in cluster for number in sets[atom].tolist()}


def _offsets(clusters: Sequence[Cluster]) -> list[int]:
    return [0, *accumulate(1 << len(cluster) for cluster in clusters)]


def _incidence(pairs: Sequence[tuple[int, int]], shape: tuple[int, int]) -> sparse.csr_array:
    rows, columns = np.array(pairs, np.int64).reshape(-1, 2).T
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=shape)


def _implied(clusters: Sequence[Cluster], sets: Ints, size: int) -> _Implied:
    offsets = _offsets(clusters)
    pairs = [(offsets[k + 1] - 1, sets[cluster[0][0]]) for k, cluster in enumerate(clusters) if cluster]
    return _Implied(_incidence(pairs, (offsets[-1], size)))


def _narrow(old: Sequence[Cluster], rule: Rule, sets: Ints) -> tuple[_Step, list[Cluster]]:
    """Each of the rule's sets becomes a cluster that takes in the old clusters inside it."""
    offsets, sizes = _offsets(old), np.bincount(sets + 1, minlength=rule.size + 1)[1:]
    inside: dict[int, list[int]] = {number: [] for number in range(-1, rule.size)}
    settled: list[int] = []
    settling: list[tuple[int, int]] = []
    loose = sets.copy()
    for k, cluster in enumerate(old):
        touched = [np.unique(sets[atom]) for atom in cluster]
        if rule.exact and all(
            sizes[own].sum() == len(atom) for own, atom in zip(touched, cluster, strict=True)
        ):
            for subset in range(2 ** len(cluster)):
                settling += [
                    (s, len(settled)) for a, own in enumerate(touched) if subset >> a & 1 for s in own
                ]
                settled.append(offsets[k] + subset)
            continue
        numbers = _sets_of(cluster, sets)
        if len(numbers) > 1:
            raise UserError(
                f"{rule.name} cuts across another bound or invariant at or below its level, so a parent's "
                "table might be impossible to split. Such rules cannot be guaranteed: bounded sets must be "
                "nested or disjoint, and below the top level one invariant margin must refine the others"
            )
        inside[numbers.pop() if numbers else -1].append(k)
        for atom in cluster:
            loose[atom] = -1
    order = np.argsort(loose, kind="stable")
    leftovers = np.split(order, np.searchsorted(loose[order], np.arange(rule.size)))[1:]
    merged = [(-1, [k], order[:0]) for k in inside[-1]] + [
        (s, inside[s], leftovers[s]) for s in range(rule.size)
    ]

    new: list[Cluster] = []
    carry: list[tuple[int, int]] = []
    rows: list[tuple[bool, int, int]] = []
    for number, members, leftover in merged:
        atoms = [atom for k in members for atom in old[k]]
        new.append((*atoms, leftover) if len(leftover) else tuple(atoms))
        if len(new[-1]) > limits.NESTED_SETS:
            raise UserError(
                f"{rule.name} links {len(new[-1])} separately bounded sets of cells; "
                f"below the top level the limit is {limits.NESTED_SETS}"
            )
        first, subsets = len(rows), 2 ** len(new[-1])
        for subset in range(subsets):
            bits = subset
            for k in members:
                bits, own = divmod(bits, 2 ** len(old[k]))
                carry.append((offsets[k] + own, len(rows)))
            rows.append((bits > 0, first + subsets - 1 - subset, number))
    unbounded, rest, numbers_of = np.array(rows, np.int64).T
    step = _Step(
        _incidence(carry, (offsets[-1], len(rows))),
        unbounded.astype(bool),
        rest,
        numbers_of,
        np.array(settled, np.int64),
        _incidence(settling, (rule.size, len(settled))),
    )
    return step, new


def _rows(
    allowed: Bools,
    clusters: Sequence[Cluster],
    steps: Sequence[_Step | _Implied | _Appended],
    extra: Sequence[Rule],
) -> Rows:
    offsets = _offsets(clusters)
    places = [(k, a) for k, cluster in enumerate(clusters) for a in range(len(cluster))]
    labels = np.full(len(allowed), -1)
    for label, (k, a) in enumerate(places):
        labels[clusters[k][a]] = label
    marks = np.array([labels, *(rule.sets for rule in extra)]).T
    kinds, atoms = np.unique(marks, axis=0, return_inverse=True)
    firsts = np.cumsum([offsets[-1], *(rule.size for rule in extra)])
    pairs = []
    for atom, (label, *sets) in enumerate(kinds.tolist()):
        if label >= 0:
            k, a = places[label]
            pairs += [
                (atom, offsets[k] + subset) for subset in range(2 ** len(clusters[k])) if subset >> a & 1
            ]
        pairs += [(atom, first + number) for first, number in zip(firsts, sets, strict=False) if number >= 0]
    basic = np.arange(firsts[-1]) >= offsets[-1]
    for k, a in places:
        basic[[offsets[k] + 2**a, offsets[k + 1] - 1]] = True
    return Rows(allowed, atoms.ravel(), _incidence(pairs, (len(kinds), len(basic))), basic, tuple(steps))
