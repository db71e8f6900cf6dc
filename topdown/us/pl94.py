"""From PL 94-171 summary files to input files and pipelines for persons and for housing units."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from tqdm import tqdm

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.common.files import owner_only
from topdown.pipeline.load import PathName
from topdown.publish.exports.files import row_writer
from topdown.release.outputs import new_folder
from topdown.us import layouts
from topdown.us.census import RACES, SHAPE, counts_table
from topdown.us.pipelines import PIPELINE, write_pipeline
from topdown.us.pl94_files import Header, StateFiles, empty_tables, find_states, read_header, read_segment

_log = logging.getLogger("topdown")

# P1 to P4 count each race among all, non-Hispanics, adults and non-Hispanic adults. Differences of
# those give the four groups of the schema: minors then adults, each not Hispanic then Hispanic.
_SIGNS = {"P1": (0, 1, 0, 0), "P2": (1, -1, 0, 0), "P3": (0, -1, 0, 1), "P4": (-1, 1, 1, -1)}
_SINGLE_RACES = len(layouts.RACE_ROWS) - 1 - layouts.RACE_ROWS[::-1].argmax(axis=0)
"""Each race's own row in P1: the last one that counts it."""


@dataclass(frozen=True)
class _State:
    areas: pa.Table
    persons: pa.Table
    housing: pa.Table


def import_pl94(folder: PathName, out: PathName) -> Path:
    """Import the summary files of one or more states. Returns the path of the pipeline for persons.

    The pipeline for housing units is `housing.yaml`, beside it, unless H1 is empty.
    """
    states = find_states(Path(folder))
    empty = empty_tables(states[0])
    with (
        new_folder(Path(out)) as scratch,
        row_writer(scratch / "areas.parquet") as append_areas,
        row_writer(owner_only(scratch / "counts.parquet")) as append_persons,
        row_writer(owner_only(scratch / "housing.parquet")) as append_housing,
    ):
        for state in _read_states(states, empty):
            append_areas(state.areas)
            append_persons(state.persons)
            append_housing(state.housing)
        for name, template in (PIPELINE, "pl94"), ("housing.yaml", "housing"):
            overlays, columns = tuple(layouts.OVERLAY_FIELDS), state.areas.column_names
            write_pipeline(scratch / name, template, columns=columns, overlays=overlays, gq_type=False)
        if "H1" in empty:
            for path in list(scratch.glob("housing.*")):
                path.unlink()
    _log.info(
        "Summary files do not give group quarters by race, Hispanic origin or age, so the schema has no "
        "gq_type and a release of it has no table P5."
    )
    if empty:
        _log.info(f"The files leave {' and '.join(sorted(empty))} empty, so any block may be given people.")
    homes = "" if "H1" in empty else f" and {Path(out) / 'housing.yaml'} for housing units"
    _log.info(f"Wrote {Path(out) / PIPELINE} for persons{homes}.")
    return Path(out) / PIPELINE


def _read_states(states: list[StateFiles], empty: set[str]) -> Iterator[_State]:
    sources: dict[str, Path] = {}
    for files in tqdm(states, desc="import", unit=" states", disable=None):
        header = read_header(files.header)
        for code in header.blocks.GEOCODE.str[:2].unique():
            if sources.setdefault(code, files.header) != files.header:
                raise UserError(f"{files.header}: state {code} is also in {sources[code]}; keep one of them")
        yield _read_state(files, header, empty)


def _read_state(files: StateFiles, header: Header, empty: set[str]) -> _State:
    geoids = pa.array(header.blocks.GEOCODE, pa.string())
    units, kinds_of_quarters = np.zeros((len(geoids), 2), np.int64), np.zeros(len(geoids), np.int64)
    parts = []
    for segment, path in files.segments.items():
        for blocks, cells in read_segment(path, segment, header, empty):
            detail, implied = _split(segment, cells)
            for row, column in np.argwhere(cells != implied):
                field = layouts.segment_fields(segment)[len(layouts.SEGMENT_KEYS) + column]
                raise UserError(
                    f"{path}, LOGRECNO {header.blocks.index[blocks[row]]}: {field} is {cells[row, column]}, "
                    f"but its parts add up to {implied[row, column]}"
                )
            parts += [_signed(blocks, detail[name], _SIGNS[name]) for name in detail if name in _SIGNS]
            if "H1" in detail:
                units[blocks] = detail["H1"]
            if "P5" in detail:
                kinds_of_quarters[blocks] = np.count_nonzero(detail["P5"], axis=1)
    persons = Counts.join(parts).summed()
    _check_persons(persons, files, header)
    homes = units.sum(axis=1)
    public = {} if "H1" in empty else {"housing_units": homes}
    if not empty:
        public["living_quarters"] = homes + kinds_of_quarters
        for block in persons.areas[public["living_quarters"][persons.areas] == 0]:
            raise UserError(
                f"{files.segments[1]}, LOGRECNO {header.blocks.index[block]}: block {geoids[block]} has "
                "people, but no housing unit in H1 and no group quarters in P5"
            )
    blocks, status = np.nonzero(units)
    housing = {"geoid": geoids.take(blocks), "occupancy": pa.array(layouts.OCCUPANCY).take(status)}
    return _State(
        pa.table({"geoid": geoids, **_overlays(header.blocks), **public}),
        counts_table(geoids.take(persons.areas), persons.cells, persons.counts, gq_type=False),
        pa.table(housing | {"count": units[blocks, status]}),
    )


def _split(segment: int, cells: Ints) -> tuple[dict[str, Ints], Ints]:
    """The finest cells of each table in a segment, and the whole rows `(rows, cells)` that they imply."""
    detail: dict[str, Ints] = {}
    implied: list[Ints] = []
    for name in layouts.SEGMENTS[segment]:
        members = layouts.TABLES[name].members
        table, cells = cells[:, : len(members)], cells[:, len(members) :]
        if name in _SIGNS:
            detail[name] = table[:, -len(layouts.RACE_ROWS) :][:, _SINGLE_RACES]
            if name in ("P2", "P4"):  # They open with the total of the table before, and its Hispanics.
                total = implied[0][:, :1]
                implied += [total, total - detail[name].sum(axis=1, keepdims=True)]
            members = layouts.RACE_ROWS
        else:
            finest = members & (members.sum(axis=1, keepdims=True) == 1)
            detail[name] = table @ finest
        implied.append(detail[name] @ members.T)
    return detail, np.hstack(implied)


def _signed(blocks: Ints, by_race: Ints, signs: tuple[int, ...]) -> Counts:
    """What one table's races `(blocks, 63)` add to, or take from, each of the four groups of `_SIGNS`."""
    rows, races = np.nonzero(by_race)
    return Counts.join(
        [
            Counts(blocks[rows], group * len(RACES) + races, sign * by_race[rows, races])
            for group, sign in enumerate(signs)
            if sign
        ]
    )


def _check_persons(persons: Counts, files: StateFiles, header: Header) -> None:
    for entry in np.flatnonzero(persons.counts < 0).tolist():
        adult, hispanic, race = np.unravel_index(persons.cells[entry], SHAPE[1:])
        group = f"{'' if hispanic else 'non-'}Hispanic {'adults' if adult else 'minors'}"
        raise UserError(
            f"{files.segments[1]} and {files.segments[2].name}, LOGRECNO "
            f"{header.blocks.index[persons.areas[entry]]}: P1 to P4 disagree. They leave "
            f"{persons.counts[entry]} {group} of race {race + 1}"
        )
    if header.population not in (None, total := persons.counts.sum()):
        _log.warning(
            f"{files.header}: the state's row counts {header.population:,} people and its blocks {total:,}. "
            "Only blocks are imported, so every larger area will be the sum of those."
        )


def _overlays(blocks: pd.DataFrame) -> dict[str, pa.Array]:
    overlays = {}
    for name, field in layouts.OVERLAY_FIELDS.items():
        codes = blocks[field].where(~blocks[field].str.fullmatch(layouts.IN_NONE))
        overlays[name] = pa.array(blocks.GEOCODE.str[:2] + codes, pa.string())
    return overlays
