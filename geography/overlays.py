"""Overlays against the tree: how far their areas are from it, and cutting a level along them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from topdown.geography.tree import Geography, Positions


def cut(ids: pa.Array, areas: Positions, overlays: Iterable[Positions]) -> tuple[pa.Array, Positions]:
    """The ids of the pieces, and the piece that each smallest area lies in.

    `areas` and each overlay are `(smallest areas,)`: a position in `ids`, and one in the overlay or -1.
    A piece is the part of an area that no overlay divides. Pieces follow the order of `ids`, and those
    of area `A` are named `A/1`, `A/2` and so on.
    """
    pieces, owners = areas, np.arange(len(ids))
    for overlay in overlays:
        span = int(overlay.max()) + 2
        keys, inverse = np.unique(pieces.astype(np.int64) * span + overlay + 1, return_inverse=True)
        pieces, owners = inverse.astype(np.int32), owners[keys // span]
    numbers = np.arange(len(owners)) - np.searchsorted(owners, owners) + 1
    return pc.binary_join_element_wise(ids.take(owners), pa.array(numbers).cast(pa.string()), "/"), pieces


def off_spine_distances(geography: Geography, overlay: str) -> tuple[pa.Array, NDArray[np.int64]]:
    """An overlay's ids, and for each the fewest measured areas to add or subtract in order to form it.

    For an overlay area E and a tree area A, `inside` is the fewest terms from A's subtree that form
    the part of A in E, and `outside` the fewest that form the rest of A. Either is the sum over A's
    children, or else A itself less the other. Where A and E do not meet they are 0 and 1, so only
    the pairs that meet are held: at most one for each smallest area, at any level.
    """
    ids, members = geography.areas_of(overlay)
    areas = np.flatnonzero(members >= 0)
    members = members[areas]
    inside: NDArray[Any] = np.ones(len(areas))
    outside: NDArray[Any] = np.zeros(len(areas))
    for level in geography.levels[:0:-1]:
        keys = level.parents[areas].astype(np.int64) * len(ids) + members
        keys, pair = np.unique(keys, return_inverse=True)
        areas, members = np.divmod(keys, len(ids))
        inside = np.bincount(pair, inside)
        outside = np.bincount(pair, outside - 1) + np.bincount(level.parents)[areas]
        inside, outside = np.minimum(inside, outside + 1), np.minimum(outside, inside + 1)
    return ids, np.bincount(members, inside, len(ids)).astype(np.int64)
