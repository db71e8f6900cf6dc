"""The public tree of areas."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Level:
    """The areas of one level. Siblings stand together, so `parents` never decreases.

    `parents[i]` is the position of area `i`'s parent in the level above, and 0 at the top.
    """

    name: str
    ids: pa.Array
    parents: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.parents)


@dataclass(frozen=True, eq=False)
class Geography:
    """The measured tree, and a table with a row per smallest area, in the tree's order.

    The table has a column of ids named after each level, and the other public columns. Where the
    level above the lowest is cut along overlays, that level's `Level` holds the pieces, the table's
    column `piece` holds their ids, and the column named after the level holds the official areas.
    """

    levels: tuple[Level, ...]
    table: pa.Table
