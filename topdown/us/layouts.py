"""The Census Bureau's 2020 file layouts: the PL 94-171 summary file and the microdata file (PPMF)."""

from dataclasses import dataclass

import numpy as np

from topdown.common.arrays import Bools
from topdown.us.census import RACES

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
