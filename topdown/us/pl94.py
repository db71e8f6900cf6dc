"""From PL 94-171 summary files to input files and pipelines for persons and for housing units.

Every field of the tables is a sum of a block's *entries*: its persons by voting age, Hispanic origin and
race, then its persons by type of group quarters, and then its housing units by occupancy.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from scipy import sparse
from scipy.linalg import block_diag
from scipy.sparse.linalg import spsolve
from tqdm import tqdm

from topdown.common.arrays import Counts
from topdown.common.errors import UserError
from topdown.common.files import owner_only
from topdown.pipeline.model import PathName
from topdown.publish.exports.files import row_writer
from topdown.release.outputs import new_folder
from topdown.us import census
from topdown.us.census import FILE_PARTS, TABLES
from topdown.us.pipelines import PIPELINE, write_census, write_pipeline

_FILE_NAME = re.compile(r"([a-z]{2}|[0-9]{2})(geo|0000[123])(\d{4}.*)\.pl(\.txt|\.gz)?")
_OLDER_CENSUSES = ("2000", "2010")
_ATTRIBUTES = {name: census.ATTRIBUTES[name] for name in TABLES["P1"].by}
_PERSONS, _QUARTERS, _HOMES = slice(0, 252), slice(252, 260), slice(260, 262)  # Among the entries.
_log = logging.getLogger("topdown")


def import_pl94(folder: PathName, out: PathName) -> Path:
    """Import the summary files of one or more states. Returns the path of the pipeline for persons.

    The pipeline for housing units is `housing.yaml`, beside it, unless H1 is empty. `census.yaml` then has
    both as products.
    """
    states = _find_states(Path(folder))
    empty = _empty_tables(states[0])
    headers: dict[str, Path] = {}
    with (
        new_folder(Path(out)) as scratch,
        row_writer(scratch / "areas.parquet") as append_areas,
        row_writer(owner_only(scratch / "counts.parquet")) as append_persons,
        row_writer(owner_only(scratch / "housing.parquet")) as append_housing,
    ):
        for files in tqdm(states, desc="import", unit=" states", disable=None):
            areas, persons, housing = _read_state(files, empty)
            for code in {geoid[:2] for geoid in areas["geoid"].to_pylist()}:
                if headers.setdefault(code, files[0]) != files[0]:
                    raise UserError(f"{files[0]}: state {code} is also in {headers[code]}; keep one of them")
            append_areas(areas)
            append_persons(persons)
            append_housing(housing)
        write_pipeline(scratch / PIPELINE, "pl94", areas.column_names)
        if "H1" in empty:
            (scratch / "housing.parquet").unlink()
        else:
            write_pipeline(scratch / "housing.yaml", "housing", areas.column_names)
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


def _find_states(folder: Path) -> list[list[Path]]:
    """Each state's header and segments, in a folder or below it, by the names that the Bureau gives them."""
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
        if year.startswith(_OLDER_CENSUSES) and FILE_PARTS[-1] not in parts:
            raise UserError(
                f"{min(parts.values())}: is named like a summary file of {year[:4]}, which has a fixed-width "
                "header and two segments. Only the 2020 layout is read"
            )
        if missing := [f"{state}{part}{year}.pl" for part in FILE_PARTS if part not in parts]:
            raise UserError(f"{parent}: lacks {', '.join(missing)}; a state has a header and three segments")
    return [[parts[part] for part in FILE_PARTS] for parts in found.values()]


def _empty_tables(files: Sequence[Path]) -> set[str]:
    """Which of H1 and P5 have no values in the first record, as in an export of a release without them."""
    empty = set()
    for name, segment in ("H1", 2), ("P5", 3):
        first = next(_batches(files[segment], segment, dict.fromkeys(TABLES[name].fields, pa.string())), None)
        if first and not any(column[0].as_py() for column in first.columns):
            empty.add(name)
    return empty


def _read_state(files: Sequence[Path], empty: set[str]) -> tuple[pa.Table, pa.Table, pa.Table]:
    """Its rows of the files of areas, of persons and of housing units."""
    blocks, population = _read_header(files[0])
    first, second, third = (_read_segment(files[k], k, blocks, empty) for k in census.SEGMENTS)
    entries = first + second + third
    cells = entries[:, _PERSONS].tocoo()
    persons = Counts(cells.row, cells.col, cells.data).summed()
    for entry in np.flatnonzero(persons.counts < 0):
        adult, hispanic, race = np.unravel_index(persons.cells[entry], census.SHAPE[1:])
        raise UserError(
            f"{files[1]} and {files[2].name}, LOGRECNO {blocks.index[persons.areas[entry]]}: P1 to P4 "
            f"disagree. They leave {persons.counts[entry]} {'' if hispanic else 'non-'}Hispanic "
            f"{'adults' if adult else 'minors'} of race {race + 1}"
        )
    if pd.notna(population) and population != (total := persons.counts.sum()):
        _log.warning(
            f"{files[0]}: the state's row counts {population:,} people and its blocks {total:,}. "
            "Only blocks are imported, so every larger area will be the sum of those."
        )
    geoids, homes = pa.array(blocks.GEOCODE, pa.string()), entries[:, _HOMES].toarray()
    areas = {"geoid": geoids}
    for name, field in census.OVERLAY_FIELDS.items():
        codes = blocks[field].where(~blocks[field].str.fullmatch(census.IN_NONE))
        areas[name] = pa.array(blocks.GEOCODE.str[:2] + codes, pa.string())
    if "H1" not in empty:
        areas["housing_units"] = homes.sum(axis=1)
    if not empty:
        areas["living_quarters"] = homes.sum(axis=1) + (entries[:, _QUARTERS] > 0).sum(axis=1)
        for block in persons.areas[areas["living_quarters"][persons.areas] == 0]:
            raise UserError(
                f"{files[1]}, LOGRECNO {blocks.index[block]}: block {geoids[block]} has people, but no "
                "housing unit in H1 and no group quarters in P5"
            )
    rows, status = np.nonzero(homes)
    occupancy = pa.array(census.VALUES["occupancy"]).take(status)
    housing = pa.table({"geoid": geoids.take(rows), "occupancy": occupancy, "count": homes[rows, status]})
    return pa.table(areas), census.counts_table(geoids, persons, _ATTRIBUTES), housing


def _read_header(path: Path) -> tuple[pd.DataFrame, float]:
    """The blocks, indexed by LOGRECNO and in order of GEOCODE, and the state's own population, or NaN."""
    texts = ("SUMLEV", "GEOCODE", *census.OVERLAY_FIELDS.values())
    types = dict.fromkeys(texts, pa.string()) | dict.fromkeys(("LOGRECNO", "POP100"), pa.int64())
    rows = pa.Table.from_batches(_batches(path, 0, types), pa.schema(types)).to_pandas().set_index("LOGRECNO")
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
    return blocks, rows.POP100[levels == census.SUMMARY_LEVELS["state"]].max()


def _read_segment(path: Path, segment: int, blocks: pd.DataFrame, empty: set[str]) -> sparse.csr_array:
    """What a segment adds to the entries: `(blocks, entries)`. Every subtotal is checked.

    The tables that are `empty` must be so in every record, and are read as zeros.
    """
    fields = census.segment_fields(segment)[len(census.SEGMENT_KEYS) :]
    blank = [field for name in empty for field in TABLES[name].fields if field in fields]
    types = dict.fromkeys(["LOGRECNO", *fields], pa.int32()) | dict.fromkeys(blank, pa.string())
    members, inverse = (sparse.csr_array(each.loc[fields].to_numpy(np.int64)) for each in _layout())
    positions, parts = [np.zeros(0, np.int64)], []
    for batch in _batches(path, segment, types):
        for name in blank:
            if any(batch[name].to_pylist()):
                raise UserError(f"{path}: {name} is empty in some records but not in all")
        found = blocks.index.get_indexer(batch["LOGRECNO"].to_pandas())
        columns = [np.zeros(len(batch), np.int32) if name in blank else batch[name] for name in fields]
        cells, found = np.column_stack(columns)[found >= 0], found[found >= 0]
        entries = sparse.csr_array(cells) @ inverse
        implied = (entries @ members.T).toarray()
        for row, column in np.argwhere(cells < 0 if (cells < 0).any() else cells != implied):
            value = cells[row, column]
            problem = "below 0" if value < 0 else f"but its parts add up to {implied[row, column]}"
            raise UserError(
                f"{path}, LOGRECNO {blocks.index[found[row]]}: {fields[column]} is {value}, {problem}"
            )
        positions.append(found)
        parts.append(entries)
    seen = np.bincount(np.concatenate(positions), minlength=len(blocks))
    for block in np.flatnonzero(seen != 1).tolist():
        raise UserError(
            f"{path}: has {seen[block]} rows for LOGRECNO {blocks.index[block]}, which is block "
            f"{blocks.GEOCODE.iloc[block]}; it must have one"
        )
    return sparse.csr_array(sparse.vstack(parts, format="csr")[np.argsort(np.concatenate(positions))])


@cache
def _layout() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Two of `(fields, entries)`: the entries that each field adds up, and what each field adds to them.

    The fields of one race, one type of quarters or one occupancy are just enough to give the entries. P1 to
    P4 count each race among all, non-Hispanics, adults and non-Hispanic adults, so it takes differences.
    """
    tables = TABLES.values()
    *persons, quarters, homes = (table.members for table in tables)
    fields = [field for table in tables for field in table.fields]
    members = pd.DataFrame(block_diag(np.vstack(persons), quarters, homes), fields, dtype=float)
    single = [len(where[table.by[-1]]) == 1 for table in tables for where in table.conditions]
    finest = members.loc[single].drop_duplicates(keep="last")  # The six races have a subtotal of their own.
    sums = sparse.csc_array(finest.to_numpy())
    inverse = spsolve((sums @ sums.T).tocsc(), sums).toarray().round()
    return members, pd.DataFrame(inverse, finest.index).reindex(fields, fill_value=0)


def _batches(path: Path, segment: int, types: dict[str, pa.DataType]) -> Iterator[pa.RecordBatch]:
    fields = census.segment_fields(segment)
    try:
        yield from pyarrow.csv.open_csv(
            path,
            # Arrow counts rows for its messages only when it has one thread.
            pyarrow.csv.ReadOptions(column_names=fields, encoding="latin-1", use_threads=False),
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
