"""The data dictionary of the summary files, which have no header row."""

from collections.abc import Collection

from topdown.publish.exports.notes import Entry
from topdown.us import layouts
from topdown.us.codes import LABELS

_NUMBERS = {1: "one race", 2: "two races", 3: "three races", 4: "four races", 5: "five races", 6: "six races"}
_TITLES = {
    "P1": "Race",
    "P2": "Hispanic or Latino, and not Hispanic or Latino by race",
    "P3": "Race, 18 and over",
    "P4": "Hispanic or Latino, and not Hispanic or Latino by race, 18 and over",
    "P5": "Group quarters population",
    "H1": "Housing units",
}
_FIELDS = {
    "FILEID": "PLST",
    "STUSAB": "The state's postal code, which also begins each file's name",
    "SUMLEV": ", ".join(f"{code} {level}" for level, code in layouts.SUMMARY_LEVELS.items()),
    "GEOVAR": "00",
    "GEOCOMP": "00",
    "CHARITER": "000",
    "CIFSN": "The file's number; 00 is the header",
    "LOGRECNO": "The record's number, on which a state's files are joined",
    "GEOID": "SUMLEV, 0000US and GEOCODE",
    "GEOCODE": "The area's id",
    **{name: f"The {name.lower()}'s code" for name in ("STATE", "COUNTY", "TRACT", "BLOCK")},
    "BLKGRP": "The block group's code",
    **{
        field: f"A smallest area's {name}, if the release has it"
        for name, field in layouts.OVERLAY_FIELDS.items()
    },
    "NAME": "Empty, unless it warns that the release was seeded",
    "POP100": "The same as P0010001",
    "HU100": "The same as H0010001",
}


def describe_files(present: Collection[str]) -> list[Entry]:
    """Every field of the four files, in order. The tables that are not `present` are empty."""
    entries = [Entry("xxgeo2020.pl", name, _FIELDS.get(name, "Empty")) for name in layouts.GEO_FIELDS]
    cells = _cell_names()
    for segment, tables in layouts.SEGMENTS.items():
        file = f"xx{segment:05}2020.pl"
        entries += [Entry(file, name, _FIELDS[name]) for name in layouts.SEGMENT_KEYS]
        for table in tables:
            title = _TITLES[table] + " (empty)" * (table not in present)
            named = zip(layouts.TABLES[table].fields, cells[table], strict=True)
            entries += [Entry(file, field, f"{title}: {cell}") for field, cell in named]
    return entries


def _cell_names() -> dict[str, list[str]]:
    races = ["Total"]
    for size, number in _NUMBERS.items():
        races += ["Population of two or more races"] * (size == 2) + [f"Population of {number}"]
        races += [label for label in LABELS["race"] if label.count(";") == size - 1]
    other, hispanic = LABELS["hispanic"]
    origins = ["Total", hispanic, other, *(f"{other}: {name}" for name in races[1:])]
    kinds = LABELS["gq_type"]
    quarters = ["Total", "Institutionalized", *kinds[1:5], "Noninstitutionalized", *kinds[5:]]
    return {
        "P1": races,
        "P2": origins,
        "P3": races,
        "P4": origins,
        "P5": quarters,
        "H1": ["Total", "Occupied", "Vacant"],
    }
