"""The areas of a table: a level, an overlay, or a user's own groups of smallest areas."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from topdown.common.arrays import Ints
from topdown.geography.tree import Geography
from topdown.postprocess.groups import tally


@dataclass(frozen=True, eq=False)
class Groups:
    """`members` is `(groups, smallest areas)`: 1 where the area lies in the group. Groups may overlap."""

    ids: pa.Array
    members: csr_array

    @staticmethod
    def named(geography: Geography, name: str) -> "Groups":
        """The official areas of a level, or the areas of an overlay."""
        ids, groups = geography.areas_of(name)
        areas = np.flatnonzero(groups >= 0)
        return Groups.listed(geography, ids, areas, groups[areas])

    @staticmethod
    def listed(geography: Geography, ids: pa.Array, areas: Ints, groups: Ints) -> "Groups":
        """Smallest area `areas[i]` lies in `ids[groups[i]]`. A pair that is repeated counts once."""
        return Groups(ids, tally(groups, areas, len(ids), len(geography.table)).sign())

    def __len__(self) -> int:
        return len(self.ids)

    def coarsest(self, geography: Geography) -> tuple[int, csr_array]:
        """The depth of the highest level whose areas no group cuts, and its `(areas, groups)`."""
        holders = self.members.T.tocsr()
        for depth in range(len(geography.levels) - 1, 0, -1):
            parents = geography.levels[depth].parents
            sizes = np.bincount(parents)
            held = tally(parents, np.arange(len(parents)), len(sizes), len(parents)) @ holders
            if (held.data < np.repeat(sizes, np.diff(held.indptr))).any():
                return depth, holders
            holders = held.sign()
        return 0, holders
