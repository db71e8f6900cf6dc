"""Finding and parsing the four files of a state's PL 94-171 summary."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from topdown.common.arrays import Ints
from topdown.common.errors import UserError
from topdown.us import layouts

_FILE_NAME = re.compile(r"([a-z]{2}|[0-9]{2})(geo|0000[123])(\d{4}.*)\.pl(\.txt|\.gz)?")
_PARTS = ("geo", "00001", "00002", "00003")
_OLDER_CENSUSES = ("2000", "2010")


@dataclass(frozen=True)
class StateFiles:
    header: Path
    segments: dict[int, Path]


@dataclass(frozen=True)
class Header:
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
        StateFiles(parts["geo"], {segment: parts[_PARTS[segment]] for segment in layouts.SEGMENTS})
        for parts in found.values()
    ]


def read_header(path: Path) -> Header:
    texts = ("SUMLEV", "GEOCODE", *layouts.OVERLAY_FIELDS.values())
    types = dict.fromkeys(texts, pa.string()) | dict.fromkeys(("LOGRECNO", "POP100"), pa.int64())
    batches = _batches(path, layouts.GEO_FIELDS, types)
    rows = pa.Table.from_batches(batches, pa.schema(types)).to_pandas().set_index("LOGRECNO")
    for name in texts:
        rows[name] = rows[name].str.strip().str.upper()
    for record in rows.index[rows.index.duplicated()]:
        raise UserError(f"{path}: LOGRECNO {record} is repeated")
    for record, level in rows.SUMLEV[~rows.SUMLEV.str.fullmatch("[0-9]{1,3}")].items():
        raise UserError(f"{path}, LOGRECNO {record}: SUMLEV is {level!r}, not a number")
    levels = rows.SUMLEV.str.zfill(3)
    blocks = rows[levels == layouts.SUMMARY_LEVELS["block"]].sort_values("GEOCODE")
    if blocks.empty:
        raise UserError(f"{path}: lists no blocks (SUMLEV 750)")
    for record, code in blocks.GEOCODE[~blocks.GEOCODE.str.fullmatch("[0-9]{15}")].items():
        raise UserError(f"{path}, LOGRECNO {record}: a block's GEOCODE has 15 digits, not {code!r}")
    for record, code in blocks.GEOCODE[blocks.GEOCODE.duplicated()].items():
        raise UserError(f"{path}, LOGRECNO {record}: block {code} is repeated")
    for field in layouts.OVERLAY_FIELDS.values():
        for record, code in blocks[field][~blocks[field].str.fullmatch("[0-9A-Z-]{0,5}")].items():
            raise UserError(f"{path}, LOGRECNO {record}: {field} is {code!r}, not a code such as 059 or 12A")
    state = rows.POP100[levels == layouts.SUMMARY_LEVELS["state"]]
    return Header(blocks, int(state.max()) if len(state) else None)


def empty_tables(files: StateFiles) -> set[str]:
    """Which of H1 and P5 have no values in the first record, as in an export of a release without them."""
    empty = set()
    for name, segment in ("H1", 2), ("P5", 3):
        types = dict.fromkeys(layouts.TABLES[name].fields, pa.string())
        first = next(_batches(files.segments[segment], layouts.segment_fields(segment), types), None)
        if first and not any(column[0].as_py() for column in first.columns):
            empty.add(name)
    return empty


def read_segment(path: Path, segment: int, header: Header, empty: set[str]) -> Iterator[tuple[Ints, Ints]]:
    """Batches of blocks: their positions in the header `(rows,)`, and their cells `(rows, cells)`.

    The tables that are `empty` must be so in every record, and are read as zeros.
    """
    fields = layouts.segment_fields(segment)
    numbers = fields[fields.index("LOGRECNO") :]
    seen = np.zeros(len(header.blocks), np.int64)
    blank = {field for name in empty for field in layouts.TABLES[name].fields}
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
            pyarrow.csv.ReadOptions(column_names=fields, encoding=layouts.ENCODING, use_threads=False),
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
