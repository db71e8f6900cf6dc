"""Overlays against the tree: how far their areas are from it, and cutting its levels along them.

The measured hierarchy is the declared one with some levels cut. A level's pieces either take its place, or
lie under it as a further level. Each measured level nests in the one above, so a cut goes on down through
every level that it divides.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from topdown.geography.tree import FURTHER, Geography, Positions, as_column, from_table, piece_column


@dataclass(frozen=True)
class Cut:
    """A declared level in pieces that none of the overlays `along` divides."""

    level: str
    along: tuple[str, ...]
    further: bool = False

    @property
    def name(self) -> str:
        """Of the measured level. It names files, and an overlay's name may be unfit for that."""
        if not self.further:
            return self.level
        fit = re.fullmatch(r"\w{1,64}", self.along[-1])
        return f"{self.level}{FURTHER}{self.along[-1] if fit else len(self.along)}"


def measured_levels(declared: Iterable[str], cuts: Sequence[Cut]) -> list[str]:
    """The declared levels, each followed by its further ones."""
    further = [each for each in cuts if each.further]
    return [name for level in declared for name in (level, *(c.name for c in further if c.level == level))]


def cut_up(geography: Geography, cuts: Sequence[Cut]) -> Geography:
    """The measured hierarchy, with the rows in its order. Raises `TreeError` if the pieces do not nest."""
    if not cuts:
        return geography
    levels = measured_levels(geography.declared, cuts)
    areas = {level.name: geography.ancestors(depth) for depth, level in enumerate(geography.levels[:-1])}
    table = geography.table
    place = table.column_names.index(levels[-1]) + 1
    for each in cuts:
        overlays = (geography.areas_of(name)[1] for name in each.along)
        ids, areas[each.name] = cut(*geography.areas_of(each.level), overlays)
        column = each.name if each.further else piece_column(levels, levels.index(each.name))
        table = table.add_column(place, column, as_column(ids, areas[each.name]))
    return from_table(table.take(np.lexsort([areas[name] for name in levels[-2::-1]])), levels)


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
