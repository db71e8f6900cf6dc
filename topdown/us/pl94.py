"""From PL 94-171 summary files to input files and pipelines for persons and for housing units."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from tqdm import tqdm

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.common.files import owner_only
from topdown.pipeline.model import PathName
from topdown.publish.exports.files import row_writer
from topdown.release.outputs import new_folder
from topdown.us import census
from topdown.us.census import RACES, SHAPE, counts_table
from topdown.us.pipelines import PIPELINE, InputFiles, write_census

_FILE_NAME = re.compile(r"([a-z]{2}|[0-9]{2})(geo|0000[123])(\d{4}.*)\.pl(\.txt|\.gz)?")
_PARTS = ("geo", "00001", "00002", "00003")
_OLDER_CENSUSES = ("2000", "2010")


@dataclass(frozen=True)
class StateFiles:
    header: Path
    segments: dict[int, Path]


@dataclass(frozen=True)
class GeographicHeader:
    """What the geographic header says."""

    blocks: pd.DataFrame
    """The text fields that we use, indexed by LOGRECNO and in order of GEOCODE."""
    population: int | None
    """That of the state's own row, if there is one."""


def find_states(folder: Path) -> list[StateFiles]:
    """The sets of files in a folder and below it, by the names that the Bureau gives them."""
    if not folder.is_dir():
        raise UserError(f"{folder}: not a folder. Unzip the summary files into one, and name that")
    found: dict[tuple[Path, str, str], dict[str, Path]] = {}
    for path in sorted(folder.rglob("*")):
        if (match := _FILE_NAME.fullmatch(path.name.lower())) and path.is_file():
            state, part, year, _ = match.groups()
            other = found.setdefault((path.parent, state, year), {}).setdefault(part, path)
            if other != path:
                raise UserError(f"{path}: is the same part of the summary as {other.name}; keep one")
    if not found:
        raise UserError(
            f"{folder}: holds no files named like rigeo2020.pl and ri000012020.pl. Are they zipped?"
        )
    for (parent, state, year), parts in found.items():
        if year.startswith(_OLDER_CENSUSES) and _PARTS[-1] not in parts:
            raise UserError(
                f"{min(parts.values())}: is named like a summary file of {year[:4]}, which has a fixed-width "
                "header and two segments. Only the 2020 layout is read"
            )
        if missing := [f"{state}{part}{year}.pl" for part in _PARTS if part not in parts]:
            raise UserError(f"{parent}: lacks {', '.join(missing)}; a state has a header and three segments")
    return [
        StateFiles(parts["geo"], {segment: parts[_PARTS[segment]] for segment in census.SEGMENTS})
        for parts in found.values()
    ]


def read_header(path: Path) -> GeographicHeader:
    texts = ("SUMLEV", "GEOCODE", *census.OVERLAY_FIELDS.values())
    types = dict.fromkeys(texts, pa.string()) | dict.fromkeys(("LOGRECNO", "POP100"), pa.int64())
    batches = _batches(path, census.GEO_FIELDS, types)
    rows = pa.Table.from_batches(batches, pa.schema(types)).to_pandas().set_index("LOGRECNO")
    for name in texts:
        rows[name] = rows[name].str.strip().str.upper()
    for record in rows.index[rows.index.duplicated()]:
        raise UserError(f"{path}: LOGRECNO {record} is repeated")
    for record, level in rows.SUMLEV[~rows.SUMLEV.str.fullmatch("[0-9]{1,3}")].items():
        raise UserError(f"{path}, LOGRECNO {record}: SUMLEV is {level!r}, not a number")
    levels = rows.SUMLEV.str.zfill(3)
    blocks = rows[levels == census.SUMMARY_LEVELS["block"]].sort_values("GEOCODE")
    if blocks.empty:
        raise UserError(f"{path}: lists no blocks (SUMLEV 750)")
    for record, code in blocks.GEOCODE[~blocks.GEOCODE.str.fullmatch("[0-9]{15}")].items():
        raise UserError(f"{path}, LOGRECNO {record}: a block's GEOCODE has 15 digits, not {code!r}")
    for record, code in blocks.GEOCODE[blocks.GEOCODE.duplicated()].items():
        raise UserError(f"{path}, LOGRECNO {record}: block {code} is repeated")
    for field in census.OVERLAY_FIELDS.values():
        for record, code in blocks[field][~blocks[field].str.fullmatch("[0-9A-Z-]{0,5}")].items():
            raise UserError(f"{path}, LOGRECNO {record}: {field} is {code!r}, not a code such as 059 or 12A")
    state = rows.POP100[levels == census.SUMMARY_LEVELS["state"]]
    return GeographicHeader(blocks, int(state.max()) if len(state) else None)


def empty_tables(files: StateFiles) -> set[str]:
    """Which of H1 and P5 have no values in the first record, as in an export of a release without them."""
    empty = set()
    for name, segment in ("H1", 2), ("P5", 3):
        types = dict.fromkeys(census.TABLES[name].fields, pa.string())
        first = next(_batches(files.segments[segment], census.segment_fields(segment), types), None)
        if first and not any(column[0].as_py() for column in first.columns):
            empty.add(name)
    return empty


def read_segment(
    path: Path, segment: int, header: GeographicHeader, empty: set[str]
) -> Iterator[tuple[Ints, Ints]]:
    """Batches of blocks: their positions in the header `(rows,)`, and their cells `(rows, cells)`.

    The tables that are `empty` must be so in every record, and are read as zeros.
    """
    fields = census.segment_fields(segment)
    numbers = fields[fields.index("LOGRECNO") :]
    seen = np.zeros(len(header.blocks), np.int64)
    blank = {field for name in empty for field in census.TABLES[name].fields}
    for batch in _batches(
        path, fields, {name: pa.string() if name in blank else pa.int32() for name in numbers}
    ):
        for name in sorted(blank.intersection(numbers)):
            if any(batch[name].to_pylist()):
                raise UserError(f"{path}: {name} is empty in some records but not in all")
        columns = [np.zeros(len(batch), np.int32) if name in blank else batch[name] for name in numbers]
        rows = np.column_stack(columns).astype(np.int64)
        blocks = header.blocks.index.get_indexer(pd.Index(rows[:, 0]))
        rows, blocks = rows[blocks >= 0], blocks[blocks >= 0]
        for row, column in np.argwhere(rows < 0):
            raise UserError(
                f"{path}, LOGRECNO {rows[row, 0]}: {numbers[column]} is {rows[row, column]}, below 0"
            )
        np.add.at(seen, blocks, 1)
        yield blocks, rows[:, 1:]
    for block in np.flatnonzero(seen != 1).tolist():
        raise UserError(
            f"{path}: has {seen[block]} rows for LOGRECNO {header.blocks.index[block]}, which is block "
            f"{header.blocks.GEOCODE.iloc[block]}; it must have one"
        )


def _batches(path: Path, fields: Sequence[str], types: dict[str, pa.DataType]) -> Iterator[pa.RecordBatch]:
    try:
        yield from pyarrow.csv.open_csv(
            path,
            # Arrow counts rows for its messages only when it has one thread.
            pyarrow.csv.ReadOptions(column_names=fields, encoding=census.ENCODING, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter="|",
                quote_char=False,
                invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
        )
    except (pa.ArrowInvalid, OSError) as error:
        raise UserError(
            f"{path}: {str(error)[:160]!r}\n"
            f"In the 2020 layout this file has {len(fields)} fields separated by |, and no header row"
        ) from None


_log = logging.getLogger("topdown")

# P1 to P4 count each race among all, non-Hispanics, adults and non-Hispanic adults. Differences of
# those give the four groups of the schema: minors then adults, each not Hispanic then Hispanic.
_SIGNS = {"P1": (0, 1, 0, 0), "P2": (1, -1, 0, 0), "P3": (0, -1, 0, 1), "P4": (-1, 1, 1, -1)}
_RACE_ROWS = census.TABLES["P1"].members[:, : len(RACES)]
"""The races that each row of P1 counts. P2 to P4 end with the same rows."""
_SINGLE_RACES = len(_RACE_ROWS) - 1 - _RACE_ROWS[::-1].argmax(axis=0)
"""Each race's own row in P1: the last one that counts it."""


@dataclass(frozen=True)
class _State:
    areas: pa.Table
    persons: pa.Table
    housing: pa.Table


def import_pl94(folder: PathName, out: PathName) -> Path:
    """Import the summary files of one or more states. Returns the path of the pipeline for persons.

    The pipeline for housing units is `housing.yaml`, beside it, unless H1 is empty. `census.yaml` then has
    both as products.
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
        files = InputFiles(state.areas.column_names, tuple(census.OVERLAY_FIELDS), gq_type=False)
        files.write_pipeline(scratch / PIPELINE, "pl94")
        if "H1" in empty:
            (scratch / "housing.parquet").unlink()
        else:
            files.write_pipeline(scratch / "housing.yaml", "housing")
            write_census(scratch, {"housing": "housing.yaml", "persons": PIPELINE})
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


def _read_state(files: StateFiles, header: GeographicHeader, empty: set[str]) -> _State:
    geoids = pa.array(header.blocks.GEOCODE, pa.string())
    units, kinds_of_quarters = np.zeros((len(geoids), 2), np.int64), np.zeros(len(geoids), np.int64)
    parts = []
    for segment, path in files.segments.items():
        for blocks, cells in read_segment(path, segment, header, empty):
            detail, implied = _split(segment, cells)
            for row, column in np.argwhere(cells != implied):
                field = census.segment_fields(segment)[len(census.SEGMENT_KEYS) + column]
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
    housing = {"geoid": geoids.take(blocks), "occupancy": pa.array(census.OCCUPANCY).take(status)}
    return _State(
        pa.table({"geoid": geoids, **_overlays(header.blocks), **public}),
        counts_table(geoids.take(persons.areas), persons.cells, persons.counts, gq_type=False),
        pa.table(housing | {"count": units[blocks, status]}),
    )


def _split(segment: int, cells: Ints) -> tuple[dict[str, Ints], Ints]:
    """The finest cells of each table in a segment, and the whole rows `(rows, cells)` that they imply."""
    detail: dict[str, Ints] = {}
    implied: list[Ints] = []
    for name in census.SEGMENTS[segment]:
        members = census.TABLES[name].members
        table, cells = cells[:, : len(members)], cells[:, len(members) :]
        if name in _SIGNS:
            detail[name] = table[:, -len(_RACE_ROWS) :][:, _SINGLE_RACES]
            if name in ("P2", "P4"):  # They open with the total of the table before, and its Hispanics.
                total = implied[0][:, :1]
                implied += [total, total - detail[name].sum(axis=1, keepdims=True)]
            members = _RACE_ROWS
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


def _check_persons(persons: Counts, files: StateFiles, header: GeographicHeader) -> None:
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
    for name, field in census.OVERLAY_FIELDS.items():
        codes = blocks[field].where(~blocks[field].str.fullmatch(census.IN_NONE))
        overlays[name] = pa.array(blocks.GEOCODE.str[:2] + codes, pa.string())
    return overlays
