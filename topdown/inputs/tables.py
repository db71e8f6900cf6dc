"""A user's table, in whatever files and format, as chunks of rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.errors import UserError
from topdown.inputs.columns import Column, Place
from topdown.inputs.delimited import DelimitedFile
from topdown.inputs.header import Request
from topdown.inputs.typed import Frame, ParquetFile
from topdown.inputs.workbook import Worksheet

_PARQUET = {".parquet", ".parq", ".pq"}
_WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_MARKERS = (".", "~$", "_SUCCESS", "_metadata", "_common_metadata", "_temporary")
"""How the names of the files begin that programs leave beside data."""


@dataclass(frozen=True, eq=False)
class Chunk:
    """One or more neighbouring rows of a table."""

    arrays: dict[str, pa.Array]
    place: Place

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def column(self, name: str, runs: bool = False) -> Column:
        return Column.of(name, self.arrays[name], self.place, runs)


def table_name(source: Path | pd.DataFrame | None, key: str) -> str:
    return str(source) if isinstance(source, Path) else f"the {key} DataFrame"


def read_chunks(source: Path | pd.DataFrame | None, request: Request) -> Iterator[Chunk]:
    """The requested columns of a file, a folder, a glob or a DataFrame, in bounded memory."""
    if source is None:
        raise UserError(f"{request.key}.path: this key is required")
    rows = 0
    for part in _files(source) if isinstance(source, Path) else [source]:
        with _reading(table_name(part, request.key)):
            table, start = _open(part, request), 0
            if isinstance(table, ParquetFile | Frame):
                _check_size(source, request, rows + table.size)
                batches = table.columns()
            else:
                batches = _text_columns(table, request)
            for arrays in batches:
                chunk = Chunk(arrays, _shifted(table.place, start))
                start += len(chunk)
                _check_size(source, request, rows + start)
                if len(chunk):
                    yield chunk
            rows += start


def _open(part: Path | pd.DataFrame, request: Request) -> Frame | ParquetFile | Worksheet | DelimitedFile:
    if isinstance(part, pd.DataFrame):
        return Frame(part, request)
    if part.suffix.lower() in _PARQUET:
        return ParquetFile(part, request)
    return Worksheet(part, request) if part.suffix.lower() in _WORKBOOKS else DelimitedFile(part, request)


def _text_columns(table: Worksheet | DelimitedFile, request: Request) -> Iterator[dict[str, pa.Array]]:
    unread = sorted(set(range(len(table.headings))) - set(table.found.values()))
    start = 0
    for batch in table.batches():
        for position in unread if request.others is not None else ():
            heading = table.headings[position]
            row = pc.index(pc.not_equal(pc.utf8_trim_whitespace(batch[position]), ""), True).as_py()
            if row >= 0 and not request.ignores(heading):
                raise request.unread(heading, table.place(start + row))
        start += len(batch)
        yield {name: batch[position] for name, position in table.found.items()}


def _shifted(place: Place, start: int) -> Place:
    return lambda row: place(start + row)


def _check_size(source: Path | pd.DataFrame, request: Request, rows: int) -> None:
    if request.most_rows is not None and rows > request.most_rows:
        raise UserError(f"{table_name(source, request.key)}: over the limit of {request.most_rows:,} areas")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"{name}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _files(path: Path) -> list[Path]:
    with _reading(str(path)):
        if path.is_file():
            return [path]
        # The pattern starts below the last folder that exists, whose own name may hold brackets.
        base = next(folder for folder in (path, *path.parents) if folder.exists())
        found = [path] if base == path else _glob(base, path)
        files = sorted({file for match in found for file in _under(match)})
    if not files:
        raise UserError(f"{path}: {'holds no files' if path.exists() else 'no such file'}")
    return files


def _glob(base: Path, pattern: Path) -> list[Path]:
    try:
        found = list(base.glob(str(pattern.relative_to(base))))
    except ValueError as error:
        raise UserError(f"{pattern}: {error}") from None
    return [path for path in found if all(map(_is_data, path.relative_to(base).parts))]


def _is_data(name: str) -> bool:
    return not name.startswith(_MARKERS)


def _under(path: Path) -> list[Path]:
    """Unlike `rglob`, this fails on a folder that cannot be listed, and follows links."""
    if not path.is_dir():
        return [path]
    return [file for child in path.iterdir() if _is_data(child.name) for file in _under(child)]
