"""The rules that dealing must keep to, as bounds on sums of core cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from topdown.common.arrays import Counts, Ints
from topdown.common.schema import Bounds, common_classes
from topdown.postprocess.bounds import Rows
from topdown.postprocess.deal.records import Room
from topdown.postprocess.implications import Implication


@dataclass(frozen=True, eq=False)
class Bounded:
    """A level's `Rows`, and after them the two sides of each if_any rule."""

    kinds: Ints
    """`(core cells,)`: cells of one kind lie in the same rows."""
    members: sparse.csr_array
    """`(kinds, rows)`."""

    @staticmethod
    def of(rows: Rows, implications: Sequence[Implication]) -> "Bounded":
        sides = np.array([side for each in implications for side in (each.if_any, each.then_some)], np.int64)
        sides = sides.reshape(-1, len(rows.atoms))
        kinds = common_classes(len(rows.atoms), [rows.atoms, *sides])
        examples = np.unique(kinds, return_index=True)[1]
        members = sparse.hstack([rows.members[rows.atoms[examples]], sparse.csr_array(sides.T[examples])])
        return Bounded(kinds, sparse.csr_array(members))

    def room(self, core: Counts, bounds: Bounds, size: int) -> Room:
        """The room that areas with these core tables have, in bundles of `size`.

        An if_any rule is kept as it stands: an area that has some of `then_some` keeps one, and any other
        takes in no more of `if_any`.
        """
        areas, given = bounds.low.shape
        sums = core.margin(areas, self.kinds, self.members.shape[0]) @ self.members
        low, high = np.zeros(sums.shape), np.full(sums.shape, np.inf)
        low[:, :given], high[:, :given] = bounds
        has_some = sums[:, given + 1 :: 2] > 0
        low[:, given + 1 :: 2] = has_some
        high[:, given::2] = np.where(has_some, np.inf, sums[:, given::2])
        spare = np.floor(np.stack([sums - low, high - sums], axis=-1) / size)
        starts, rows = self.members.indptr.astype(np.int64), self.members.indices.astype(np.int64)
        return Room(self.kinds, starts, rows, spare)


def unbounded() -> Room:
    nothing = np.zeros(0, np.int64)
    return Room(nothing, nothing, nothing, np.zeros((0, 0, 2)))
