"""The 2020 redistricting schema, its identifiers, and the Arrow tables that hold it."""

from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Ints

RACE_NAMES = (
    "White",
    "Black or African American",
    "American Indian and Alaska Native",
    "Asian",
    "Native Hawaiian and Other Pacific Islander",
    "Some Other Race",
)
RACES = tuple(races for size in range(1, 7) for races in combinations(range(6), size))
"""Race `r`, from 1 to 63, is the combination `RACES[r - 1]` of positions in `RACE_NAMES`."""

ATTRIBUTES = {
    "gq_type": range(8),  # 0 is a household; 1 to 4 are institutions.
    "voting_age": range(1, 3),  # 2 is 18 and over.
    "hispanic": range(1, 3),  # 2 is Hispanic.
    "race": range(1, 64),
}
SHAPE = tuple(len(values) for values in ATTRIBUTES.values())
FACILITY_COLUMNS = tuple(f"gq_{kind}" for kind in ATTRIBUTES["gq_type"][1:])
"""Geography columns: a block's occupied group quarters of each type."""

PREFIXES = {"state": 2, "county": 5, "tract": 11, "block_group": 12, "block": 15}
"""How many leading digits of a block's id name its area at each level."""


def padded(numbers: Ints, width: int = PREFIXES["block"]) -> pa.Array:
    """Ids as text, with their leading zeros."""
    return pc.ascii_lpad(pa.array(numbers).cast(pa.string()), width, "0")


def counts_table(geoids: pa.Array, cells: Ints, counts: Ints, *, gq_type: bool = True) -> pa.Table:
    """Rows of a counts file. `cells` are positions in `SHAPE`, or without `gq_type` in `SHAPE[1:]`."""
    columns = {
        name: (positions + values.start).astype(np.int8)
        for (name, values), positions in zip(ATTRIBUTES.items(), np.unravel_index(cells, SHAPE), strict=True)
        if gq_type or name != "gq_type"
    }
    return pa.table({"geoid": geoids, **columns, "count": counts})
