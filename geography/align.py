"""Cutting a level along overlays, so that each of the overlays' areas is a sum of measured pieces."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.geography.ids import Positions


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
