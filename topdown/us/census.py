"""The 2020 US census: its schema, its codes and ids, and the layouts of its files."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Axis, Margin, Value
from topdown.common.schema import Schema
from topdown.inputs.formats.text import matches
from topdown.release.reader import Release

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


ENCODING = "latin-1"
SUMMARY_LEVELS = {"state": "040", "county": "050", "tract": "140", "block_group": "150", "block": "750"}
SEGMENT_KEYS = ("FILEID", "STUSAB", "CHARITER", "CIFSN", "LOGRECNO")
SEGMENTS = {1: ("P1", "P2"), 2: ("P3", "P4", "H1"), 3: ("P5",)}
"""The tables that follow the keys in each segment's file."""

_GEO_FIELDS = """
    FILEID STUSAB SUMLEV GEOVAR GEOCOMP CHARITER CIFSN LOGRECNO GEOID GEOCODE REGION DIVISION STATE STATENS
    COUNTY COUNTYCC COUNTYNS COUSUB COUSUBCC COUSUBNS SUBMCD SUBMCDCC SUBMCDNS ESTATE ESTATECC ESTATENS
    CONCIT CONCITCC CONCITNS PLACE PLACECC PLACENS TRACT BLKGRP BLOCK AIANHH AIHHTLI AIANHHFP AIANHHCC
    AIANHHNS AITS AITSFP AITSCC AITSNS TTRACT TBLKGRP ANRC ANRCCC ANRCNS CBSA MEMI CSA METDIV NECTA NMEMI
    CNECTA NECTADIV CBSAPCI NECTAPCI UA UATYPE UR CD116 CD118 CD119 CD120 CD121 SLDU18 SLDU22 SLDU24 SLDU26
    SLDU28 SLDL18 SLDL22 SLDL24 SLDL26 SLDL28 VTD VTDI ZCTA SDELM SDSEC SDUNI PUMA AREALAND AREAWATR
    BASENAME NAME FUNCSTAT GCUNI POP100 HU100 INTPTLAT INTPTLON LSADC PARTFLAG UGA
"""
GEO_FIELDS = tuple(_GEO_FIELDS.split())

OVERLAY_FIELDS = {
    "place": "PLACE",
    "congressional_district": "CD116",
    "senate_district": "SLDU18",
    "house_district": "SLDL18",
}
"""An overlay's id is the state's two digits, then this field of the geographic header."""

IN_NONE = "99999|Z*"
"""A pattern for what the Bureau puts in such a field for a block in no such area: 9s, Zs or nothing."""

OCCUPANCY = ("vacant", "occupied")
"""The values of `occupancy`, the one attribute of a housing-unit release."""

PPMF_FILE = "ppmf.csv"
"""The records in a folder that `export` wrote."""

PPMF_AREA = {"TABBLKST": 2, "TABBLKCOU": 3, "TABTRACTCE": 6, "TABBLK": 4}
"""The parts of a block's id, and their widths. TABBLKGRPCE repeats the first digit of TABBLK."""

PPMF_OLD_SPELLINGS = {"TABTRACT": "TABTRACTCE", "TABBLKGRP": "TABBLKGRPCE"}
"""The headings of the 2010 demonstration files, and what they became in 2020."""

PPMF_ATTRIBUTES = {
    "gq_type": "GQTYPE_PL",
    "voting_age": "VOTING_AGE",
    "hispanic": "CENHISP",
    "race": "CENRACE",
}


@dataclass(frozen=True, eq=False)
class SummaryTable:
    """A table of the summary file. Its cells are `margin @ members.T`, for the margin `by` in C order."""

    name: str
    by: tuple[str, ...]
    members: Bools
    """Which entries of the margin each cell adds up: `(table cells, margin entries)`."""

    @property
    def fields(self) -> list[str]:
        """The cells' names, such as P0010001."""
        return [f"{self.name[0]}{int(self.name[1:]):03}{k + 1:04}" for k in range(len(self.members))]


def _race_rows() -> Bools:
    """Everybody, then each number of races with its combinations under it: `(71, 63)`."""
    sizes = np.array([len(races) for races in RACES])
    rows = [sizes > 0]
    for size in range(1, 7):
        if size == 2:
            rows.append(sizes >= 2)
        rows += [sizes == size, *np.eye(len(RACES), dtype=bool)[sizes == size]]
    return np.array(rows)


def _race_tables(first: str, second: str, ages: list[int]) -> list[SummaryTable]:
    """Race, then Hispanic origin with the race of those who are not, among the chosen ages."""
    by_race = np.kron([1, 1], RACE_ROWS)
    by_origin = np.vstack([by_race[0], np.kron([0, 1], RACE_ROWS[0]), np.kron([1, 0], RACE_ROWS)])
    return [
        SummaryTable(name, ("voting_age", "hispanic", "race"), np.kron(ages, rows).astype(bool))
        for name, rows in ((first, by_race), (second, by_origin))
    ]


def _listed(name: str, attribute: str, size: int, cells: list[range]) -> SummaryTable:
    return SummaryTable(name, (attribute,), np.array([np.isin(range(size), cell) for cell in cells]))


def _with_parts(values: range) -> list[range]:
    return [values, *(range(value, value + 1) for value in values)]


RACE_ROWS = _race_rows()
TABLES = {
    table.name: table
    for table in (
        *_race_tables("P1", "P2", ages=[1, 1]),
        *_race_tables("P3", "P4", ages=[0, 1]),
        _listed("P5", "gq_type", 8, [range(1, 8), *_with_parts(range(1, 5)), *_with_parts(range(5, 8))]),
        _listed("H1", "occupancy", 2, [range(2), range(1, 2), range(1)]),
    )
}


def segment_fields(segment: int) -> list[str]:
    """The columns of a segment's file, which has no header."""
    return [*SEGMENT_KEYS, *(field for table in SEGMENTS[segment] for field in TABLES[table].fields)]


VALUES: dict[str, Sequence[Value]] = {**ATTRIBUTES, "occupancy": OCCUPANCY}
LABELS = {
    "gq_type": (
        "In a household",
        "Correctional facilities for adults",
        "Juvenile facilities",
        "Nursing facilities",
        "Other institutional facilities",
        "College housing",
        "Military quarters",
        "Other noninstitutional facilities",
    ),
    "voting_age": ("Under 18", "18 and over"),
    "hispanic": ("Not Hispanic or Latino", "Hispanic or Latino"),
    "race": (
        *(f"{name} alone" for name in RACE_NAMES),
        *("; ".join(RACE_NAMES[k] for k in races) for races in RACES if len(races) > 1),
    ),
}
_STATES = """
    01AL 02AK 04AZ 05AR 06CA 08CO 09CT 10DE 11DC 12FL 13GA 15HI 16ID 17IL 18IN 19IA 20KS 21KY 22LA 23ME 24MD
    25MA 26MI 27MN 28MS 29MO 30MT 31NE 32NV 33NH 34NJ 35NM 36NY 37NC 38ND 39OH 40OK 41OR 42PA 44RI 45SC 46SD
    47TN 48TX 49UT 50VT 51VA 53WA 54WV 55WI 56WY 60AS 66GU 69MP 72PR 78VI
"""
POSTAL_CODES = {state[:2]: state[2:] for state in _STATES.split()}


def bureau_margin(schema: Schema, names: Sequence[str]) -> Margin | None:
    """The margin by `names`, with each one's values in the Bureau's order.

    It is None unless each name is an attribute or a recode with exactly the Bureau's values, in any order.
    """
    own = {axis.name: axis for axis in schema.attributes + schema.recodes}
    axes = []
    for name in names:
        if name not in own or set(own[name].values) != set(VALUES[name]):
            return None
        positions = [VALUES[name].index(value) for value in own[name].values]
        codes = tuple(positions[code] for code in own[name].codes)
        axes.append(Axis(name, tuple(VALUES[name]), own[name].attribute, codes))
    return Margin(tuple(axes), schema.shape)


def needed(names: Sequence[str]) -> str:
    """The attributes with their values, for a message."""
    return ", ".join(f"{name} ({VALUES[name][0]} to {VALUES[name][-1]})" for name in names)


def geoids(release: Release, lengths: Sequence[int]) -> pa.Array:
    """The smallest areas' ids, which must all be digits, and of one of these lengths."""
    ids = release.geography.levels[-1].ids.cast(pa.string())
    length = len(ids[0].as_py())
    wrong = ~matches(ids, f"^[0-9]{{{length if length in lengths else lengths[-1]}}}$")
    if wrong.any():
        raise UserError(
            f"{release.folder}: {pc.filter(ids, wrong)[0].as_py()!r} is not a US census id of "
            f"{' or '.join(map(str, lengths))} digits. Use --format microdata, csv or xlsx"
        )
    return ids
