"""Which entries of one cross-tabulation follow from others, in a schema of any size.

An entry follows if every change of the cells that leaves the known cross-tabulations as they are leaves it
too. One random change of that kind, found by least squares, tests all entries at once. It is made on a
small copy of the schema: values that nothing tells apart are merged, and an attribute is left out unless
the wanted table uses it, or a structural zero links it to one that is used.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, hstack
from scipy.sparse.linalg import lsqr

from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.margins import Axis, Margin, Value
from topdown.common.schema import Schema

_MOST_CELLS = 250_000
"""In the small copy, which then takes about a second. Past it, fewer entries are found, never more."""
_UNCHANGED = 1e-6
"""An entry that can change does so by about 1, and least squares is right to about 1e-10."""
_DRAWS = 2
"""One draw leaves a free entry unchanged by chance once in a million times."""


@dataclass(frozen=True, eq=False)
class Crosstab:
    """A margin of some of the cells. Value `v` of attribute `a` is in group `groups[a][v]`, or left out (-1).

    An entry is one group of each attribute, in C order. Attributes that are not listed are summed over.
    """

    groups: Mapping[int, Ints]
    sizes: Mapping[int, int]

    @staticmethod
    def of(
        schema: Schema, by: Sequence[str] = (), where: Mapping[str, Sequence[Value]] | None = None
    ) -> "Crosstab":
        return Crosstab.of_margin(schema.margin(by)).within(schema, where)

    @staticmethod
    def of_margin(margin: Margin) -> "Crosstab":
        groups = {axis.attribute: np.array(axis.codes) for axis in margin.axes}
        return Crosstab(groups, {axis.attribute: len(axis.values) for axis in margin.axes})

    def within(self, schema: Schema, where: Mapping[str, Sequence[Value]] | None) -> "Crosstab":
        """The same entries, counting only the cells `where`."""
        table = self
        for attribute, counted in schema.chosen(where or {}).items():
            table = table.crossed(Crosstab({attribute: np.where(counted, 0, -1)}, {attribute: 1}))
        return table

    def crossed(self, other: "Crosstab") -> "Crosstab":
        """An entry for each pair of theirs, of the cells that both count."""
        groups, sizes = dict(self.groups), dict(self.sizes)
        for attribute, theirs in other.groups.items():
            ours, size = groups.get(attribute, 0), other.sizes[attribute]
            groups[attribute] = np.where(np.minimum(ours, theirs) < 0, -1, ours * size + theirs)
            sizes[attribute] = sizes.get(attribute, 1) * size
        return Crosstab(groups, sizes)

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())

    def along(self, attribute: int) -> "Crosstab":
        """What it tells apart of one attribute."""
        return Crosstab({attribute: self.groups[attribute]}, {attribute: self.sizes[attribute]})

    @cached_property
    def divided(self) -> frozenset[int]:
        """The attributes whose values it does not treat all alike."""
        return frozenset(attribute for attribute, groups in self.groups.items() if np.ptp(groups))

    def covers(self, other: "Crosstab") -> bool:
        """Whether each entry of the other is a sum of entries of this one."""
        if not other.divided <= self.divided:  # That settles most pairs, at next to no cost.
            return False
        for attribute in {*self.groups, *other.groups}:
            ours, theirs = np.broadcast_arrays(self.groups.get(attribute, 0), other.groups.get(attribute, 0))
            kept = ours >= 0
            image = np.full(self.sizes.get(attribute, 1), -1)
            image[ours[kept]] = theirs[kept]
            if (image[ours[kept]] != theirs[kept]).any() or (theirs[~kept] >= 0).any():
                return False
        return True

    def is_given_by(self, known: Iterable["Crosstab"]) -> bool:
        """Whether any one of them covers it."""
        return any(each.covers(self) for each in known)

    def terms(self, other: "Crosstab") -> float:
        """How many entries of this one an entry of the other is the sum of, on average. It must cover it."""
        terms = 1.0
        for attribute, ours in self.groups.items():
            theirs = np.broadcast_to(other.groups.get(attribute, 0), ours.shape)
            terms *= len(np.unique(ours[theirs >= 0])) / max(len(np.unique(theirs[theirs >= 0])), 1)
        return terms

    def entries(self, values: Mapping[int, Ints], cells: int) -> Ints:
        """The entry of each of some cells, or -1. Attributes that have no `values` are summed over."""
        entries, counted = np.zeros(cells, np.int64), np.ones(cells, bool)
        for attribute, groups in self.groups.items():
            if attribute in values:
                own = groups[values[attribute]]
                entries, counted = entries * self.sizes[attribute] + own, counted & (own >= 0)
            elif groups.min() < 0:  # What is left out cannot be summed over.
                counted[:] = False
        return np.where(counted, entries, -1)


def finest(crosstabs: Sequence[Crosstab]) -> list[Crosstab]:
    """Those that no other one covers. Of equal ones, the first."""
    kept: list[Crosstab] = []
    for new in crosstabs:
        if not new.is_given_by(kept):
            kept = [*(old for old in kept if not new.covers(old)), new]
    return kept


def coarsest_axis(schema: Schema, tables: Sequence[Crosstab], attribute: int) -> Axis:
    """Of an attribute and its recodes, the one of fewest values that tells apart all that the tables do."""
    own = [axis for axis in schema.attributes + schema.recodes if axis.attribute == attribute]
    parts = [table.along(attribute) for table in tables if attribute in table.groups]
    serving = [axis for axis in own if all(map(Crosstab.of(schema, [axis.name]).covers, parts))]
    return min(serving, key=lambda axis: len(axis.values))


def implied(wanted: Crosstab, known: Sequence[Crosstab], zeros: Sequence[Crosstab]) -> Bools:
    """Which entries follow from the `known` counts and the structural `zeros`: `(entries,)` or `(1,)`."""
    if wanted.is_given_by(known):
        return np.ones(1, bool)
    if wanted.size > _MOST_CELLS or (values := _small_copy(wanted, known, zeros)) is None:
        return np.zeros(1, bool)
    cells = len(next(iter(values.values()), [0]))
    possible = np.ones(cells, bool)
    for zero in zeros:
        possible &= zero.entries(values, cells) < 0
    changes = _unseen_changes([each.entries(values, cells)[possible] for each in known], int(possible.sum()))
    entries = wanted.entries(values, cells)[possible]
    moves = [np.bincount(entries + 1, change, wanted.size + 1)[1:] for change in changes]
    return np.asarray(np.abs(moves).max(axis=0) < _UNCHANGED)


def _small_copy(
    wanted: Crosstab, known: Sequence[Crosstab], zeros: Sequence[Crosstab]
) -> dict[int, Ints] | None:
    """For each attribute that matters, its value in each cell of the copy. None if that is too large."""
    used = {attribute for each in (wanted, *zeros) for attribute in each.groups}
    examples = {attribute: _examples(attribute, [wanted, *zeros], known) for attribute in used}

    def fits(attributes: set[int]) -> bool:
        return math.prod(len(examples[each]) for each in attributes) <= _MOST_CELLS

    chosen = set(wanted.groups)
    if not fits(chosen):
        return None
    while linked := [
        wider
        for zero in zeros
        if not chosen.isdisjoint(zero.groups) and (wider := {*chosen, *zero.groups}) != chosen and fits(wider)
    ]:
        chosen = linked[0]
    grids = np.meshgrid(*(examples[each] for each in sorted(chosen)), indexing="ij")
    return {attribute: grid.ravel() for attribute, grid in zip(sorted(chosen), grids, strict=True)}


def _examples(attribute: int, exact: Sequence[Crosstab], known: Sequence[Crosstab]) -> Ints:
    """One value for each set that is treated alike. What knows every value knows such sets too."""
    marks = [each.groups[attribute] for each in exact if attribute in each.groups]
    for each in known:
        if (groups := each.groups.get(attribute)) is not None:
            marks.append(groups if each.sizes[attribute] < len(groups) else groups.clip(max=0))
    return np.unique(np.array(marks), axis=1, return_index=True)[1]


def _unseen_changes(known: Sequence[Ints], cells: int) -> list[Floats]:
    """Random changes `(cells,)` that alter no entry, given each cell's entry in each known table."""
    changes = list(np.random.default_rng(0).standard_normal((_DRAWS, cells)))
    if not known or not cells:
        return changes
    seen = hstack([_indicators(entries) for entries in known], format="csr")
    fits = (lsqr(seen, change, atol=1e-13, btol=1e-13, iter_lim=2000)[0] for change in changes)
    return [change - seen @ fit for change, fit in zip(changes, fits, strict=True)]


def _indicators(entries: Ints) -> csr_array:
    """`(cells, entries in use)`, with columns of length 1, on which least squares converges in few steps."""
    cells = np.flatnonzero(entries >= 0)
    _, columns, counts = np.unique(entries[cells], return_inverse=True, return_counts=True)
    return csr_array((counts[columns] ** -0.5, (cells, columns)), shape=(len(entries), max(len(counts), 1)))
