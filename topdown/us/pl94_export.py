"""Releases as PL 94-171 summary files in the 2020 layout.

The areas are those that the smallest areas' ids imply, whatever levels were measured.
"""

import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from scipy.sparse import csr_array

from topdown.common.arrays import Ints
from topdown.common.errors import UserError
from topdown.common.scratch import Scratch
from topdown.common.terminal import listed
from topdown.geography.tree import members_of
from topdown.pipeline.crosstabs import Crosstab
from topdown.publish.exports.files import Destination
from topdown.publish.exports.notes import DictionaryEntry, write_notes
from topdown.release.determination import determined
from topdown.release.reader import Release
from topdown.us import census
from topdown.us.census import OVERLAY_FIELDS, PREFIXES, SUMMARY_LEVELS, TABLES, padded

_MEANINGS = {
    "FILEID": "PLST",
    "STUSAB": "The state's postal code, which also begins each file's name",
    "SUMLEV": ", ".join(f"{code} {level}" for level, code in SUMMARY_LEVELS.items()),
    "GEOVAR": "00",
    "GEOCOMP": "00",
    "CHARITER": "000",
    "CIFSN": "The file's number; 00 is the header",
    "LOGRECNO": "The record's number, on which a state's files are joined",
    "GEOID": "SUMLEV, 0000US and GEOCODE",
    "GEOCODE": "The area's id",
    **{name: f"The {name.lower()}'s code" for name in ("STATE", "COUNTY", "TRACT", "BLOCK")},
    "BLKGRP": "The block group's code",
    **{field: f"A smallest area's {name}, if the release has it" for name, field in OVERLAY_FIELDS.items()},
    "NAME": "Empty, unless it warns that the release was seeded",
    "POP100": "The same as P0010001",
    "HU100": "The same as H0010001",
}
_CODE_FIELDS = dict(
    zip(["STATE", "COUNTY", "TRACT", "BLKGRP", "BLOCK"], census.ID_PARTS.values(), strict=True)
)
_RECORDS_AT_ONCE = 2_000_000 // sum(len(table.cells) for table in TABLES.values())
"""So that their fields take 16 MB."""
_PIPES = pyarrow.csv.WriteOptions(include_header=False, delimiter="|", quoting_style="none")
_log = logging.getLogger("topdown")


class _Source:
    """A release, and those of the tables `names` that its schema can give."""

    def __init__(self, release: Release, names: Sequence[str]) -> None:
        margins = {name: census.bureau_margin(release.pipeline.cells, TABLES[name].by) for name in names}
        self.margins = {name: margin for name, margin in margins.items() if margin}
        if not self.margins:
            needed = "; or ".join(dict.fromkeys(census.needed(TABLES[name].by) for name in names))
            raise UserError(f"{release.folder} gives none of {', '.join(names)}, which need {needed}")
        self.release = release
        self.ids = census.geoids(release, list(PREFIXES.values()))
        self.order = pc.sort_indices(self.ids)
        self._known = determined(release)
        self._lowest = len(release.pipeline.levels) - 1
        self._field_depths = {name: self._depths_of(name) for name in self.margins}

    def _depths_of(self, table: str) -> Ints:
        """The lowest level of the release at which each field is determined: `(fields,)`."""
        conditions, schema = TABLES[table].conditions, self.release.pipeline.cells
        if self._known.depths(Crosstab.of_margin(self.margins[table])).min() == self._lowest:
            return np.full(len(conditions), self._lowest)
        return np.array([self._known.depths(Crosstab.of(schema, (), where))[0] for where in conditions])

    def add_up(self, folder: Path) -> None:
        """Sum the counts by summary level, sorted on disk, so that any run of records can be written."""
        folder.mkdir()
        self._scratch = Scratch(folder)
        self.areas: dict[str, Ints] = {}  # Each level's ids as numbers, in order.
        self._area_depths: dict[str, Ints] = {}  # The release's level at which their figures must be known.
        all_known = all(depths.min() == self._lowest for depths in self._field_depths.values())
        for level in (level for level, length in PREFIXES.items() if length <= len(self.ids[0].as_py())):
            numbers = pc.utf8_slice_codeunits(self.ids, 0, PREFIXES[level]).cast(pa.int64())
            self.areas[level], rows = np.unique(numbers, return_inverse=True)
            size = len(self.areas[level])
            self._area_depths[level] = (
                np.broadcast_to(0, size) if all_known else self._known.area_depths(members_of(rows, size))
            )
            parts = (each._replace(areas=rows[each.areas]) for each in self.release.smallest_counts())
            self._scratch.spill(level, parts)

    def fields(self, level: str, part: slice) -> Iterator[tuple[str, pa.Array]]:
        """Every field of the tables, for a run of one level's areas."""
        areas, cells, counts = self._scratch.gather(level, part.start, part.stop)
        area_depths = self._area_depths[level][part]
        for name, margin in self.margins.items():
            entries = csr_array((counts, (areas, margin.entries(cells))), (len(area_depths), margin.size))
            columns = (entries @ csr_array(TABLES[name].members.T)).toarray().T
            for field, own, depth in zip(TABLES[name].fields, columns, self._field_depths[name], strict=True):
                yield field, pa.array(own, mask=area_depths > depth)

    def gaps(self) -> Iterator[str]:
        """A sentence for each table that has empty figures."""
        for name, depths in self._field_depths.items():
            if levels := [level for level, own in self._area_depths.items() if own.max() > depths.min()]:
                yield (
                    f"The release did not measure all of {name} in every {listed(levels)}, so those figures "
                    "are empty, which does not mean zero."
                )


def export_pl94(release: Release, housing: Release | None, destination: Destination) -> None:
    sources = _with_housing(release, housing) if housing else [_Source(release, list(TABLES))]
    with TemporaryDirectory(dir=destination.folder) as scratch:
        for number, source in enumerate(sources):
            source.add_up(Path(scratch, str(number)))
        for state in sources[0].areas["state"].tolist():
            _write_state(sources, state, destination.folder)
    present = [name for source in sources for name in source.margins]
    about = f"These are PL 94-171 summary files in the 2020 layout, with the tables {listed(present)}."
    if absent := [name for name in TABLES if name not in present]:
        _log.info("The release does not give %s, so those fields are empty.", listed(absent))
        about += f" The fields of {listed(absent)} are empty, which does not mean zero."
    for gap in (gap for source in sources for gap in source.gaps()):
        _log.warning("%s", gap)
        about += f" {gap}"
    write_notes(destination, [source.release for source in sources], [about], _dictionary(present))


def _with_housing(release: Release, housing: Release) -> list[_Source]:
    sources = [_Source(release, [name for name in TABLES if name != "H1"]), _Source(housing, ["H1"])]
    if not sources[0].ids.sort().equals(sources[1].ids.sort()):
        raise UserError(f"{release.folder} and {housing.folder} must list the same smallest areas")
    used = {tie["manifest_sha256"] for tie in release.manifest["ties"]}
    if used and housing.identity not in used:
        _log.warning(
            f"{release.folder} is tied to other releases than {housing.folder}. "
            "Check that the two belong together."
        )
    return sources


def _write_state(sources: Sequence[_Source], state: int, folder: Path) -> None:
    postal, written = census.POSTAL_CODES.get(f"{state:02}", f"{state:02}"), 0
    for level, numbers in sources[0].areas.items():
        scale = 10 ** (PREFIXES[level] - PREFIXES["state"])
        first, stop = np.searchsorted(numbers, [state * scale, (state + 1) * scale])
        for start in range(first, stop, _RECORDS_AT_ONCE):
            size = min(_RECORDS_AT_ONCE, stop - start)
            fields = _fields(sources, level, slice(start, start + size))
            fields |= {
                "STUSAB": pa.repeat(postal, size),
                "LOGRECNO": padded(written + 1 + np.arange(size), 7),
            }
            empty = pa.nulls(size, pa.string())
            for segment, part in enumerate(census.FILE_PARTS):
                fields["CIFSN"] = pa.repeat(f"{segment:02}", size)
                table = pa.table({name: fields.get(name, empty) for name in census.segment_fields(segment)})
                with (folder / f"{postal.lower()}{part}2020.pl").open("ab") as file:
                    pyarrow.csv.write_csv(table, file, _PIPES)
            written += size


def _fields(sources: Sequence[_Source], level: str, part: slice) -> dict[str, pa.Array]:
    """Those that follow from the ids, overlays and counts of a run of one level's areas."""
    main = sources[0]
    ids = padded(main.areas[level][part], PREFIXES[level])
    constants = {name: _MEANINGS[name] for name in ("FILEID", "GEOVAR", "GEOCOMP", "CHARITER")}
    constants["SUMLEV"] = SUMMARY_LEVELS[level]
    if not all(source.release.private for source in sources):
        constants["NAME"] = "NOT PRIVATE (seeded)"
    fields = {name: pa.repeat(text, len(ids)) for name, text in constants.items()}
    fields["GEOCODE"] = ids
    fields["GEOID"] = pc.binary_join_element_wise(f"{SUMMARY_LEVELS[level]}0000US", ids, "")
    for name, (start, stop) in _CODE_FIELDS.items():
        if stop <= PREFIXES[level]:
            fields[name] = pc.utf8_slice_codeunits(ids, start, stop)
    if level == list(main.areas)[-1]:
        for name in OVERLAY_FIELDS.keys() & main.release.pipeline.geography.overlays:
            own = main.release.geography.table[name].take(main.order[part]).combine_chunks()
            fields[OVERLAY_FIELDS[name]] = _overlay_codes(name, own.cast(pa.string()), fields["STATE"])
    for source in sources:
        fields.update(source.fields(level, part))
    totals = {"POP100": "P0010001", "HU100": "H0010001"}
    return fields | {name: fields[total] for name, total in totals.items() if total in fields}


def _overlay_codes(name: str, ids: pa.Array, states: pa.Array) -> pa.Array:
    """The inverse of the import. An id that is not the state's digits and a code has no field to go in."""
    code = "[0-9]{5}" if name == "place" else "[0-9A-Z-]{2,5}"
    fits = pc.and_(
        pc.match_substring_regex(ids, f"^[0-9]{{2}}{code}$"),
        pc.equal(pc.utf8_slice_codeunits(ids, 0, 2), states),
    )
    in_none = {"place": "99999", "congressional_district": "ZZ"}.get(name, "ZZZ")
    return pc.if_else(fits, pc.utf8_slice_codeunits(ids, 2), "").fill_null(in_none)


def _dictionary(present: Collection[str]) -> list[DictionaryEntry]:
    """Every field of the four files, in order. The tables that are not `present` are empty."""
    meanings = dict(_MEANINGS)
    for name, table in TABLES.items():
        title = table.title if name in present else f"{table.title} (empty)"
        meanings.update(zip(table.fields, (f"{title}: {label}" for label in table.cells), strict=True))
    return [
        DictionaryEntry(f"xx{part}2020.pl", field, meanings.get(field, "Empty"))
        for segment, part in enumerate(census.FILE_PARTS)
        for field in census.segment_fields(segment)
    ]
