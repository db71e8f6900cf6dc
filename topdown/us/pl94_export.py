"""Releases as PL 94-171 summary files in the 2020 layout."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from scipy import sparse

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Margin
from topdown.common.scratch import Scratch
from topdown.geography.tree import members_of
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.determined import Determined
from topdown.publish.exports.files import Destination
from topdown.publish.exports.notes import DictionaryEntry, listed, write_notes
from topdown.release.determination import determined
from topdown.release.reader import Release
from topdown.us.census import (
    GEO_FIELDS,
    OVERLAY_FIELDS,
    POSTAL_CODES,
    PREFIXES,
    SEGMENT_KEYS,
    SEGMENTS,
    SUMMARY_LEVELS,
    TABLES,
    SummaryTable,
    bureau_margin,
    geoids,
    needed,
    padded,
    segment_fields,
)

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


def describe_files(present: Collection[str]) -> list[DictionaryEntry]:
    """Every field of the four files, in order. The tables that are not `present` are empty."""
    entries = [DictionaryEntry("xxgeo2020.pl", name, _MEANINGS.get(name, "Empty")) for name in GEO_FIELDS]
    for segment, tables in SEGMENTS.items():
        file = f"xx{segment:05}2020.pl"
        entries += [DictionaryEntry(file, name, _MEANINGS[name]) for name in SEGMENT_KEYS]
        for table in (TABLES[name] for name in tables):
            title = table.title if table.name in present else f"{table.title} (empty)"
            named = zip(table.fields, table.cells, strict=True)
            entries += [DictionaryEntry(file, field, f"{title}: {label}") for field, label in named]
    return entries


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
    codes = padded(areas.levels[level][part], PREFIXES[level])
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


@dataclass(frozen=True, eq=False)
class _MeasuredTable:
    layout: SummaryTable
    margin: Margin
    depths: Ints
    """The lowest level of the release at which each field is determined: `(fields,)`."""

    @staticmethod
    def of(layout: SummaryTable, margin: Margin, known: Determined) -> "_MeasuredTable":
        schema, lowest = known.design.pipeline.cells, len(known.geography.levels) - 1
        depths = np.full(len(layout.cells), lowest)
        if known.depths(Crosstab.of_margin(margin)).min() < lowest:
            depths = np.array(
                [known.depths(Crosstab.of(schema, (), where))[0] for where in layout.conditions]
            )
        return _MeasuredTable(layout, margin, depths)

    def cells(self, counts: Counts, rows: int) -> Ints:
        """`(rows, fields)`."""
        places = counts.areas, self.margin.entries(counts.cells)
        table = sparse.csr_array((counts.counts, places), shape=(rows, self.margin.size))
        return np.asarray((table @ sparse.csr_array(self.layout.members.T.astype(np.int64))).toarray())


@dataclass(frozen=True, eq=False)
class SummarySource:
    """A release, its smallest areas' ids, and the tables that its schema can give."""

    release: Release
    ids: pa.Array
    known: Determined
    tables: dict[str, _MeasuredTable]

    @staticmethod
    def of(release: Release, names: Sequence[str]) -> "SummarySource":
        known, tables = determined(release), {}
        for name in names:
            if margin := bureau_margin(release.pipeline.cells, TABLES[name].by):
                tables[name] = _MeasuredTable.of(TABLES[name], margin, known)
        if not tables:
            margins = dict.fromkeys(needed(TABLES[name].by) for name in names)
            raise UserError(
                f"{release.folder} gives none of {', '.join(names)}, which need {'; or '.join(margins)}"
            )
        return SummarySource(release, geoids(release, list(PREFIXES.values())), known, tables)

    def area_depths(self, areas: SummaryAreas, level: str) -> Ints:
        """For each area of a summary level, the level of the release at which its figures must be known."""
        size, lowest = len(areas.levels[level]), len(self.release.pipeline.levels) - 1
        if all(table.depths.min() == lowest for table in self.tables.values()):
            return np.broadcast_to(lowest, size)  # Every figure is known, so the areas need not be looked at.
        return self.known.area_depths(members_of(areas.rows_of(level, self.ids), size))

    def fields(self, counts: Counts, area_depths: Ints) -> dict[str, pa.Array]:
        """Every field of the tables, for a run of areas."""
        fields = {}
        for table in self.tables.values():
            cells = table.cells(counts, len(area_depths)).T
            for name, column, depth in zip(table.layout.fields, cells, table.depths, strict=True):
                fields[name] = pa.array(column, mask=area_depths > depth)
        return fields

    def gaps(self, area_depths: Mapping[str, Ints]) -> Iterator[str]:
        """A sentence for each table that has empty figures."""
        for name, table in self.tables.items():
            if levels := [level for level, own in area_depths.items() if own.max() > table.depths.min()]:
                yield (
                    f"The release did not measure all of {name} in every {listed(levels)}, so those figures "
                    "are empty, which does not mean zero."
                )


_RECORDS_AT_ONCE = 2_000_000 // sum(len(segment_fields(segment)) for segment in SEGMENTS)
"""So that their fields take 16 MB."""
_log = logging.getLogger("topdown")
_PIPES = pyarrow.csv.WriteOptions(include_header=False, delimiter="|", quoting_style="none")


def export_pl94(release: Release, housing: Release | None, destination: Destination) -> None:
    sources = _sources(release, housing)
    with TemporaryDirectory(dir=destination.folder) as scratch:
        writer = _SummaryWriter(sources, Scratch(Path(scratch)))
        for state in writer.areas.states:
            writer.write(state, destination.folder)
    present = [name for source in sources for name in source.tables]
    about = f"These are PL 94-171 summary files in the 2020 layout, with the tables {listed(present)}."
    if absent := [name for name in TABLES if name not in present]:
        _log.info("The release does not give %s, so those fields are empty.", listed(absent))
        about += f" The fields of {listed(absent)} are empty, which does not mean zero."
    for source in sources:
        for gap in source.gaps(writer.depths[source]):
            _log.warning("%s", gap)
            about += f" {gap}"
    write_notes(destination, [source.release for source in sources], about, describe_files(present))


def _sources(release: Release, housing: Release | None) -> list[SummarySource]:
    if housing is None:
        return [SummarySource.of(release, list(TABLES))]
    sources = [
        SummarySource.of(release, [name for name in TABLES if name != "H1"]),
        SummarySource.of(housing, ["H1"]),
    ]
    if not sources[0].ids.sort().equals(sources[1].ids.sort()):
        raise UserError(f"{release.folder} and {housing.folder} must list the same smallest areas")
    used = {tie["manifest_sha256"] for tie in release.manifest["ties"]}
    if used and housing.identity not in used:
        _log.warning(
            "%s is tied to other releases than %s. Check that the two belong together.",
            release.folder,
            housing.folder,
        )
    return sources


class _SummaryWriter:
    """Adds up each release by summary level, sorted on disk, so that any run of records can be written."""

    def __init__(self, sources: Sequence[SummarySource], scratch: Scratch) -> None:
        self._sources = sources
        self._scratch = scratch
        self.areas = SummaryAreas.of(sources[0].ids)
        self.depths = {
            source: {level: source.area_depths(self.areas, level) for level in self.areas.levels}
            for source in sources
        }
        for number, source in enumerate(sources):
            for level in self.areas.levels:
                rows = self.areas.rows_of(level, source.ids)
                parts = (each._replace(areas=rows[each.areas]) for each in source.release.smallest_counts())
                scratch.spill(f"{level}-{number}", parts)

    def write(self, state: str, folder: Path) -> None:
        """Write a state's header, which is its file 0, and its three segments."""
        postal, written = POSTAL_CODES.get(state, state), 0
        for level in self.areas.levels:
            rows = self.areas.in_state(level, state)
            for start in rows[::_RECORDS_AT_ONCE]:
                size = min(_RECORDS_AT_ONCE, rows.stop - start)
                fields = self._fields(level, slice(start, start + size))
                for name, text in {"FILEID": "PLST", "STUSAB": postal, "CHARITER": "000"}.items():
                    fields[name] = pa.repeat(text, size)
                fields["LOGRECNO"] = pc.ascii_lpad(
                    pa.array(written + 1 + np.arange(size)).cast(pa.string()), 7, "0"
                )
                for number in 0, *SEGMENTS:
                    fields["CIFSN"] = pa.repeat(f"{number:02}", size)
                    part, names = (f"{number:05}", segment_fields(number)) if number else ("geo", GEO_FIELDS)
                    _append(folder / f"{postal.lower()}{part}2020.pl", names, fields)
                written += size

    def _fields(self, level: str, part: slice) -> dict[str, pa.Array]:
        private = all(source.release.private for source in self._sources)
        fields = header_fields(self.areas, level, part, self._sources[0].release, private)
        for number, source in enumerate(self._sources):
            counts = self._scratch.gather(f"{level}-{number}", part.start, part.stop)
            fields |= source.fields(counts, self.depths[source][level][part])
        totals = {"POP100": "P0010001", "HU100": "H0010001"}
        return fields | {name: fields[total] for name, total in totals.items() if total in fields}


def _append(path: Path, names: Sequence[str], fields: Mapping[str, pa.Array]) -> None:
    empty = pa.nulls(len(fields["LOGRECNO"]), pa.string())
    with path.open("ab") as file:
        pyarrow.csv.write_csv(
            pa.table([fields.get(name, empty) for name in names], list(names)), file, _PIPES
        )
