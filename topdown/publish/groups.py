"""The areas of a table: a level, an overlay, or a user's own groups of areas."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array, vstack

from topdown.common.arrays import Bools, Ints
from topdown.geography.tree import Geography, members_of
from topdown.postprocess.groups import tally

IN_NONE = "(none)"
"""The id of the group of the smallest areas that lie in no other."""


@dataclass(frozen=True, eq=False)
class Groups:
    """`members` is `(groups, smallest areas)`: 1 where the area lies in the group. Groups may overlap."""

    ids: pa.Array
    members: csr_array
    names: pa.Array | None = None
    parents: pa.Array | None = None
    """Each one's parent's id, where that is published."""
    geography: str | None = None
    """The release's level or overlay that these are, if any, and if they are in its order."""
    has_rest: bool = False
    """Whether the last group is `IN_NONE`."""

    @staticmethod
    def named(geography: Geography, name: str) -> "Groups":
        """The official areas of a level, or the areas of an overlay."""
        ids, groups = geography.areas_of(name)
        inside = np.flatnonzero(groups >= 0)
        members = tally(groups[inside], inside, len(ids), len(groups))
        return Groups(ids.cast(pa.string()), members, geography.names_of(name), geography=name)

    @staticmethod
    def published(geography: Geography, name: str) -> "Groups":
        """`named`, with a level's areas in the order that they would have if nothing were cut."""
        own = Groups.named(geography, name)
        if name not in geography.declared or (np.diff(order := geography.declared_order(name)) > 0).all():
            return own
        names = None if own.names is None else own.names.take(order)
        return Groups(own.ids.take(order), own.members[order], names)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def holders(self) -> csr_array:
        """`(smallest areas, groups)`."""
        return self.members.T.tocsr()

    @property
    def listed_count(self) -> int:
        """The number of groups without `IN_NONE`."""
        return len(self) - self.has_rest

    def with_rest(self) -> "Groups":
        """These groups and, if they leave out any area, `IN_NONE`."""
        rest = self.members.sum(axis=0) == 0
        if not rest.any():
            return self
        return Groups(
            pa.concat_arrays([self.ids, pa.array([IN_NONE])]),
            csr_array(vstack([self.members, csr_array(rest[None] * 1.0)], format="csr")),
            None if self.names is None else pa.concat_arrays([self.names, pa.array([""])]),
            has_rest=True,
        )

    def within(self, larger: "Groups") -> Ints | None:
        """For each of these groups, the larger one that it is part of. None unless they add up to those."""
        shared = csr_array(self.members @ larger.members.T)
        has_one_holder = (np.diff(shared.indptr) == 1).all()
        if not (has_one_holder and (shared.sign().T @ self.members != larger.members).nnz == 0):
            return None
        return shared.indices.astype(np.int64)

    def coarsest(self, geography: Geography) -> tuple[int, csr_array]:
        """The depth of the highest level whose areas no group cuts, and its `(areas, groups)`."""
        holders = self.holders
        for depth in range(len(geography.levels) - 1, 0, -1):
            parents = geography.levels[depth].parents
            sizes = np.bincount(parents)
            held = members_of(parents, len(sizes)) @ holders
            if (held.data < np.repeat(sizes, np.diff(held.indptr))).any():
                return depth, holders
            holders = held.sign()
        return 0, holders


def holders_of(members: csr_array, larger: Ints) -> tuple[csr_array, Bools]:
    """Which groups meet each of some larger areas, `(larger areas, groups)`, and which cut none of them.

    Smallest area `i` lies in the area `larger[i]`.
    """
    sizes = np.bincount(larger)
    holders = (members_of(larger, len(sizes)) @ members.T).sign().tocsr()
    return holders, sizes @ holders == members.sum(axis=1)
