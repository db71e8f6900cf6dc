"""Rows of totals that stand among the areas, whose people would count twice. They are found by structure."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from topdown.common.arrays import Counts, Floats, Ints, run_starts
from topdown.common.errors import UserError
from topdown.geography.ids import changes, ranked
from topdown.geography.tree import Geography
from topdown.inputs.columns import Column
from topdown.inputs.ids import id_lengths
from topdown.pipeline.sources import LevelSource

LEAVE_OUT = "Leave such rows out with geography.where"
ALL_AREAS = "If every row is an area, set geography.all_areas to true"
MOST_AREAS = 2**20
"""The rows of a worksheet. A longer list of areas comes from a database, and is not searched for sums."""

_ODDS = 20
"""How many times more areas must equal the sum of their siblings than chance would bring about."""
_ODDS_OF_ONE = 200
"""The same for a single area, which is all that a tiny table can show."""
_MIXER = np.int64(0x2545F4914F6CDD1D)


def check_own_ancestors(ids: Column, ancestors: Column, level: LevelSource) -> None:
    """Look for smallest areas that have siblings, and the id of their ancestor at this level."""
    if pc.max(pc.binary_length(ancestors.values)).as_py() < pc.min(pc.binary_length(ids.values)).as_py():
        return
    own = np.asarray(pc.index_in(ids.values, ancestors.values).fill_null(-1))[ids.codes] == ancestors.codes
    families = np.bincount(ancestors.codes) > 1
    if not len(rows := np.flatnonzero(own & families[ancestors.codes])):
        return
    # Now and then a district is named after its town.
    if level.prefix or (len(rows) > 1 and 2 * len(rows) > families.sum()):
        cause = f"is also the id of its {ancestors.name}, so this row looks like a total"
        raise ids.error(int(rows[0]), f"{cause}. {LEAVE_OUT}. {ALL_AREAS}")


class Subtotals:
    """Finds an area whose counts are the sums of its siblings', from two numbers for each area.

    They are its total, and a hash of its counts that adds up as they do.
    """

    def __init__(self, geography: Geography) -> None:
        self._geography = geography
        self._sums = np.zeros((2, len(geography.table)), np.int64)
        self._largest = np.zeros(len(geography.table), np.int64)
        self._filled = np.zeros(len(geography.table), np.int64)
        self._unit = 0
        """The greatest common divisor of all the counts."""

    def add(self, rows: Counts) -> None:
        mixed = (rows.cells + 1) * _MIXER
        np.add.at(self._sums[0], rows.areas, rows.counts)
        np.add.at(self._sums[1], rows.areas, (mixed ^ mixed >> 32) * rows.counts)
        np.maximum.at(self._largest, rows.areas, rows.counts)
        np.add.at(self._filled, rows.areas, np.sign(rows.counts))
        if self._unit != 1:
            self._unit = int(np.gcd.reduce(rows.counts, initial=self._unit))

    def check(self, table: str) -> None:
        for found, tried, others in self._searches():
            odds = _ODDS if len(found) > 1 else _ODDS_OF_ONE
            if len(found) and np.median(self._rarity(found)) * len(found) >= odds * tried:
                area = self._geography.levels[-1].ids[int(found[0])].as_py()
                raise UserError(
                    f"{table}: the counts of {area!r} are the sums of {others}, so it looks like a total, "
                    f"whose people would count twice. {LEAVE_OUT} and input.where. {ALL_AREAS}"
                )

    def _rarity(self, areas: Ints) -> Floats:
        """About once in how many groups chance would make each of these areas the sum of its siblings.

        A count of n matches once in n, and more often if all counts are round. The area's other counts must
        match too, unless they only repeat the first.
        """
        totals, largest = self._sums[0, areas], self._largest[areas]
        others = np.where(totals == largest * self._filled[areas], 1, totals - largest)
        rarity: Floats = largest / self._unit * others
        return rarity

    def _searches(self) -> Iterator[tuple[Ints, int, str]]:
        """For each kind of group: the areas that equal the rest of theirs, the groups tried, and its name."""
        for level in self._geography.levels[-2::-1]:
            groups = self._geography.areas_of(level.name)[1]
            yield *self._halves(groups), f"the other areas of its {level.name}"
        yield *self._halves(np.zeros(self._sums.shape[1], np.int32)), "all the other areas"
        if np.ptp(id_lengths(self._geography.levels[-1].ids)):
            yield *self._beginnings(), "the areas whose ids begin with its own"

    def _halves(self, groups: Ints) -> tuple[Ints, int]:
        """The areas that are half of their group, and the groups tried. A group's areas stand together."""
        starts = run_starts(groups)
        sums = np.add.reduceat(self._sums, starts, axis=1)
        tried = np.add.reduceat(self._sums[0] > 0, starts, dtype=np.int32) > 2  # Two equal areas are no sum.
        halves = np.flatnonzero(2 * self._sums[1] == sums[1].take(groups))
        own = groups[halves]
        return halves[(2 * self._sums[0, halves] == sums[0, own]) & tried[own]], int(tried.sum())

    def _beginnings(self) -> tuple[Ints, int]:
        """Codes such as NUTS, where XA1 is the sum of XA11 and XA12 though no level says so."""
        ids, ranks = ranked(self._geography.levels[-1].ids)
        lengths, order = id_lengths(ids), np.argsort(ranks)
        sums = np.vstack([self._sums, self._sums[:1] > 0])[:, order]
        found, tried = [np.zeros(0, np.int64)], 0
        for length in np.unique(lengths)[:-1].tolist():
            starts = np.flatnonzero(changes(pc.utf8_slice_codeunits(ids, 0, length)))
            whole = np.add.reduceat(sums, starts, axis=1)
            heads = (lengths[starts] == length) & (whole[2] > 2)
            found.append(order[starts[heads & (2 * sums[:2, starts] == whole[:2]).all(axis=0)]])
            tried += int(heads.sum())
        return np.concatenate(found), tried
