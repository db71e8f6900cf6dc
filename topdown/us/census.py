"""The 2020 US census: its schema, its codes and ids, and the layouts of its files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Bools, Counts, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Axis, Margin, Value
from topdown.common.schema import Schema
from topdown.reading.formats.text import matches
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

ID_PARTS = {"state": (0, 2), "county": (2, 5), "tract": (5, 11), "block_group": (11, 12), "block": (11, 15)}
"""Where each level's own code starts and stops in a block's id."""
PREFIXES = {level: stop for level, (_, stop) in ID_PARTS.items()}
"""How many leading digits of a block's id name its area at each level."""


def padded(numbers: Ints, width: int = PREFIXES["block"]) -> pa.Array:
    """Ids as text, with their leading zeros."""
    return pc.ascii_lpad(pa.array(numbers).cast(pa.string()), width, "0")


def counts_table(ids: pa.Array, people: Counts, attributes: Mapping[str, range] = ATTRIBUTES) -> pa.Table:
    """Rows of a counts file. The areas are positions in `ids`, and the cells are those of `attributes`."""
    positions = np.unravel_index(people.cells, [len(values) for values in attributes.values()])
    columns = {
        name: (own + values.start).astype(np.int8)
        for (name, values), own in zip(attributes.items(), positions, strict=True)
    }
    return pa.table({"geoid": ids.take(people.areas), **columns, "count": people.counts})


FILE_PARTS = ("geo", "00001", "00002", "00003")
"""What tells apart the names of a state's summary files: the geographic header, and three segments."""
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

OVERLAY_WIDTHS = {
    "place": 5,
    "congressional_district": 2,
    "senate_district": 3,
    "house_district": 3,
    "district": 3,
}
"""The overlays that a list of blocks may have, and the length of each one's codes within a state."""

IN_NONE = "99999|999|Z*"
"""A pattern for what the Bureau puts in such a field for a block in no such area: 9s, Zs or nothing."""

VALUES: dict[str, Sequence[Value]] = {**ATTRIBUTES, "occupancy": ("vacant", "occupied")}
"""A housing-unit release has `occupancy` as its one attribute."""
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


Cells = dict[str, dict[str, Sequence[Value]]]
"""The label of each cell of a summary table, and the values to which it is confined."""


@dataclass(frozen=True, eq=False)
class SummaryTable:
    """A table of the summary file, whose cells are sums of entries of the margin `by`."""

    name: str
    title: str
    by: tuple[str, ...]
    cells: Cells

    @property
    def fields(self) -> list[str]:
        """The cells' names, such as P0010001."""
        return [f"{self.name[0]}{int(self.name[1:]):03}{k + 1:04}" for k in range(len(self.cells))]

    @property
    def conditions(self) -> list[dict[str, Sequence[Value]]]:
        """The values that each cell counts, of every attribute in `by`."""
        return [{name: where.get(name, VALUES[name]) for name in self.by} for where in self.cells.values()]

    @cached_property
    def members(self) -> Bools:
        """Which entries of the margin, in C order, each cell adds up: `(cells, entries)`."""
        counted = ([np.isin(VALUES[name], where[name]) for name in self.by] for where in self.conditions)
        return np.array([reduce(np.logical_and.outer, axes).ravel() for axes in counted])


def _summary_tables() -> list[SummaryTable]:
    races: Cells = {}
    for size, number in enumerate(["one", "two", "three", "four", "five", "six"], 1):
        codes = [code for code, each in enumerate(RACES, 1) if len(each) == size]
        if size == 2:
            races["Population of two or more races"] = {"race": VALUES["race"][codes[0] - 1 :]}
        races[f"Population of {number} {'races' if size > 1 else 'race'}"] = {"race": codes}
        races |= {LABELS["race"][code - 1]: {"race": [code]} for code in codes}
    other, hispanic = LABELS["hispanic"]
    origins: Cells = {hispanic: {"hispanic": [2]}, other: {"hispanic": [1]}}
    origins |= {f"{other}: {label}": {"hispanic": [1], **where} for label, where in races.items()}
    quarters: Cells = {"Total": {"gq_type": range(1, 8)}}
    for label, kinds in ("Institutionalized", range(1, 5)), ("Noninstitutionalized", range(5, 8)):
        quarters[label] = {"gq_type": kinds}
        quarters |= {LABELS["gq_type"][kind]: {"gq_type": [kind]} for kind in kinds}
    homes: Cells = {"Total": {}, "Occupied": {"occupancy": ["occupied"]}, "Vacant": {"occupancy": ["vacant"]}}

    def of_persons(name: str, title: str, cells: Cells, ages: list[int]) -> SummaryTable:
        cells = {label: {"voting_age": ages, **where} for label, where in {"Total": {}, **cells}.items()}
        return SummaryTable(name, title, ("voting_age", "hispanic", "race"), cells)

    by_origin = "Hispanic or Latino, and not Hispanic or Latino by race"
    return [
        of_persons("P1", "Race", races, ages=[1, 2]),
        of_persons("P2", by_origin, origins, ages=[1, 2]),
        of_persons("P3", "Race, 18 and over", races, ages=[2]),
        of_persons("P4", f"{by_origin}, 18 and over", origins, ages=[2]),
        SummaryTable("P5", "Group quarters population", ("gq_type",), quarters),
        SummaryTable("H1", "Housing units", ("occupancy",), homes),
    ]


TABLES = {table.name: table for table in _summary_tables()}


def segment_fields(segment: int) -> list[str]:
    """The columns of a segment's file, which has no headings. Segment 0 is the geographic header."""
    if not segment:
        return list(GEO_FIELDS)
    return [*SEGMENT_KEYS, *(field for table in SEGMENTS[segment] for field in TABLES[table].fields)]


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
