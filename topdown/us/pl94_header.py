"""The areas of a summary file, and their geographic header."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Ints
from topdown.release.reader import Release
from topdown.us.census import PREFIXES
from topdown.us.layouts import OVERLAY_FIELDS, SUMMARY_LEVELS

SEEDED_NAME = "NOT PRIVATE (seeded)"
_PARTS = {"STATE": (0, 2), "COUNTY": (2, 5), "TRACT": (5, 11), "BLKGRP": (11, 12), "BLOCK": (11, 15)}


@dataclass(frozen=True, eq=False)
class SummaryAreas:
    """The areas of each summary level that the smallest areas' ids imply, whatever levels were measured."""

    levels: dict[str, Ints]
    """Each level's ids as numbers, in order."""
    order: Ints
    """The row in the release's geography of each area of the last level."""

    @staticmethod
    def of(ids: pa.Array) -> "SummaryAreas":
        names = [name for name, length in PREFIXES.items() if length <= len(ids[0].as_py())]
        return SummaryAreas(
            {name: np.unique(_numbers(ids, name)) for name in names}, pc.sort_indices(ids).to_numpy()
        )

    @property
    def states(self) -> list[str]:
        return [f"{number:02}" for number in self.levels["state"]]

    def rows_of(self, level: str, ids: pa.Array) -> Ints:
        """The position in a level of the area that holds each of these smallest areas."""
        return np.searchsorted(self.levels[level], _numbers(ids, level))

    def in_state(self, level: str, state: str) -> range:
        scale = 10 ** (PREFIXES[level] - PREFIXES["state"])
        return range(*np.searchsorted(self.levels[level], [int(state) * scale, (int(state) + 1) * scale]))


def header_fields(
    areas: SummaryAreas, level: str, part: slice, release: Release, private: bool
) -> dict[str, pa.Array]:
    """The fields that follow from the ids and overlays of a run of one level's areas."""
    codes = pc.ascii_lpad(pa.array(areas.levels[level][part]).cast(pa.string()), PREFIXES[level], "0")
    constants = {"SUMLEV": SUMMARY_LEVELS[level], "GEOVAR": "00", "GEOCOMP": "00"}
    if not private:
        constants["NAME"] = SEEDED_NAME
    fields = {name: pa.repeat(text, len(codes)) for name, text in constants.items()}
    fields["GEOCODE"] = codes
    fields["GEOID"] = pc.binary_join_element_wise(f"{SUMMARY_LEVELS[level]}0000US", codes, "")
    for name, (start, stop) in _PARTS.items():
        if stop <= PREFIXES[level]:
            fields[name] = pc.utf8_slice_codeunits(codes, start, stop)
    if level == list(areas.levels)[-1]:
        for name in OVERLAY_FIELDS.keys() & release.pipeline.geography.overlays:
            ids = release.geography.table[name].take(areas.order[part]).combine_chunks().cast(pa.string())
            fields[OVERLAY_FIELDS[name]] = _overlay_codes(name, ids, fields["STATE"])
    return fields


def _overlay_codes(name: str, ids: pa.Array, states: pa.Array) -> pa.Array:
    """The inverse of the import. An id that is not the state's digits and a code has no field to go in."""
    code = "[0-9]{5}" if name == "place" else "[0-9A-Z-]{2,5}"
    fits = pc.and_(
        pc.match_substring_regex(ids, f"^[0-9]{{2}}{code}$"),
        pc.equal(pc.utf8_slice_codeunits(ids, 0, 2), states),
    )
    in_none = {"place": "99999", "congressional_district": "ZZ"}.get(name, "ZZZ")
    return pc.if_else(fits, pc.utf8_slice_codeunits(ids, 2), "").fill_null(in_none)


def _numbers(ids: pa.Array, level: str) -> Ints:
    return np.asarray(pc.utf8_slice_codeunits(ids, 0, PREFIXES[level]).cast(pa.int64()))
