"""Releases as PL 94-171 summary files in the 2020 layout."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from topdown.common.arrays import Ints
from topdown.common.errors import UserError
from topdown.publish.exports.areas import AreaTables, open_tables
from topdown.publish.exports.destination import Destination
from topdown.publish.exports.notes import listed, write_notes
from topdown.release.reader import Release
from topdown.us import layouts
from topdown.us.codes import POSTAL_CODES
from topdown.us.pl94_dictionary import describe_files
from topdown.us.pl94_header import SummaryAreas, header_fields
from topdown.us.pl94_tables import Source

_FIELDS = sum(len(layouts.segment_fields(segment)) for segment in layouts.SEGMENTS)
_PIPES = pyarrow.csv.WriteOptions(include_header=False, delimiter="|", quoting_style="none")


def export_pl94(release: Release, housing: Release | None, destination: Destination) -> None:
    sources = _sources(release, housing)
    releases = [source.release for source in sources]
    areas, private = SummaryAreas.of(sources[0].ids), all(each.private for each in releases)
    depths = [{level: source.area_depths(areas, level) for level in areas.levels} for source in sources]
    with ExitStack() as stack:
        stores = [stack.enter_context(open_tables(each, destination.folder)) for each in releases]
        for source, own in zip(sources, stores, strict=True):
            for level in areas.levels:
                own.add_up(level, areas.rows_of(level, source.ids))
        for state in areas.states:
            name = POSTAL_CODES.get(state, state)
            for number, fields in _files(areas, state, sources, stores, depths, private):
                part = f"{number:05}" if number else "geo"
                names = layouts.segment_fields(number) if number else layouts.GEO_FIELDS
                _append(destination.folder / f"{name.lower()}{part}2020.pl", names, fields)
    present = [name for source in sources for name in source.tables]
    about = f"These are PL 94-171 summary files in the 2020 layout, with the tables {listed(present)}."
    if absent := [name for name in layouts.TABLES if name not in present]:
        logging.getLogger("topdown").info(
            "The release does not give %s, so those fields are empty.", listed(absent)
        )
        about += f" The fields of {listed(absent)} are empty, which does not mean zero."
    for source, needed in zip(sources, depths, strict=True):
        for gap in source.gaps(needed):
            logging.getLogger("topdown").warning("%s", gap)
            about += f" {gap}"
    write_notes(destination, releases, about, describe_files(present))


def _sources(release: Release, housing: Release | None) -> list[Source]:
    if housing is None:
        return [Source.of(release, list(layouts.TABLES))]
    sources = [
        Source.of(release, [name for name in layouts.TABLES if name != "H1"]),
        Source.of(housing, ["H1"]),
    ]
    if not sources[0].ids.sort().equals(sources[1].ids.sort()):
        raise UserError(f"{release.folder} and {housing.folder} must list the same smallest areas")
    used = {tie["manifest_sha256"] for tie in release.manifest["ties"]}
    if used and housing.identity not in used:
        logging.getLogger("topdown").warning(
            "%s is tied to other releases than %s. Check that the two belong together.",
            release.folder,
            housing.folder,
        )
    return sources


def _files(
    areas: SummaryAreas,
    state: str,
    sources: Sequence[Source],
    stores: Sequence[AreaTables],
    depths: Sequence[Mapping[str, Ints]],
    private: bool,
) -> Iterator[tuple[int, dict[str, pa.Array]]]:
    """Runs of a state's records, as the fields of the header, which is file 0, and of each segment."""
    written = 0
    for level in areas.levels:
        rows = areas.in_state(level, state)
        for runs in zip(*(own.read(level, rows, _FIELDS) for own in stores), strict=True):
            part = runs[0][0]
            size = part.stop - part.start
            constants = {"FILEID": "PLST", "STUSAB": POSTAL_CODES.get(state, state), "CHARITER": "000"}
            fields = {name: pa.repeat(text, size) for name, text in constants.items()}
            fields["LOGRECNO"] = pa.array(written + 1 + np.arange(size))
            fields |= header_fields(areas, level, part, sources[0].release, private)
            for source, own, (_, counts) in zip(sources, depths, runs, strict=True):
                fields |= source.fields(counts, own[level][part])
            totals = {"POP100": "P0010001", "HU100": "H0010001"}
            fields |= {name: fields[total] for name, total in totals.items() if total in fields}
            for number in 0, *layouts.SEGMENTS:
                yield number, fields | {"CIFSN": pa.repeat(f"{number:02}", size)}
            written += size


def _append(path: Path, names: Sequence[str], fields: Mapping[str, pa.Array]) -> None:
    empty = pa.nulls(len(fields["LOGRECNO"]), pa.string())
    with path.open("ab") as file:
        pyarrow.csv.write_csv(
            pa.table([fields.get(name, empty) for name in names], list(names)), file, _PIPES
        )
