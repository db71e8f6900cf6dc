"""A user's table, in whatever files and format, as chunks of the rows that count."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd
import pyarrow as pa

from topdown.common.arrays import Bools
from topdown.common.errors import UserError, unknown
from topdown.inputs import typed, workbook
from topdown.inputs.choices import Slips, meets
from topdown.inputs.columns import Column, Place
from topdown.inputs.delimited import DelimitedFile
from topdown.inputs.files import File, list_files, reading
from topdown.inputs.lines import FixedWidthFile
from topdown.inputs.request import Request
from topdown.inputs.text import filled
from topdown.pipeline.reading import EVERY_COLUMN, Choice, Skip, TableFile


class Table(Protocol):
    """One file or DataFrame. `found` is the position among the `headings` of each column that is read."""

    @property
    def headings(self) -> Sequence[str]: ...
    @property
    def found(self) -> Mapping[str, int]: ...
    def place(self, row: int) -> str: ...
    def batches(self) -> Iterator[dict[int, pa.Array]]:
        """Neighbouring rows, by the position of the column: those that are read or, of text, all."""


@dataclass(frozen=True, eq=False)
class Chunk:
    """One or more rows of a table."""

    arrays: dict[str, pa.Array]
    place: Place
    request: Request = field(default_factory=Request)
    unread: Sequence[str] = ()
    """The headings of the other columns, but for those that have been empty so far."""
    folders: Sequence[str] = ()
    """The columns that the names of folders supply."""
    labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def column(self, name: str, runs: bool = False) -> Column:
        column = replace(Column.of(name, self.arrays[name], self.place, runs), request=self.request)
        return column.labelled(self.labels[name]) if name in self.labels else column

    def only(self, kept: Bools) -> "Chunk":
        rows, place = np.flatnonzero(kept), self.place
        arrays = {name: array.take(rows) for name, array in self.arrays.items()}
        return replace(self, arrays=arrays, place=lambda row: place(int(rows[row])))


def table_name(source: Path | pd.DataFrame | None, key: str) -> str:
    return str(source) if isinstance(source, Path) else f"the {key} DataFrame"


def same_table(one: TableFile, other: TableFile) -> bool:
    """Whether the two are read from the same rows."""
    if not (isinstance(one.path, Path) and isinstance(other.path, Path)):
        return one.path is not None and one.path is other.path
    if one.sheet and other.sheet and one.sheet != other.sheet:
        return False
    return one.path == other.path or (
        one.path.exists() and other.path.exists() and one.path.samefile(other.path)
    )


def read_table(
    file: TableFile,
    columns: Sequence[str],
    key: str,
    *,
    optional: Sequence[str] = (),
    numbers: Sequence[str] = (),
    spellings: Mapping[str, str] | None = None,
) -> Iterator[Chunk]:
    """These columns of a file, a folder, a glob or a DataFrame. `Request` explains the arguments."""
    request = Request(file, columns, key, optional, numbers, spellings or {})
    for setting, marks in ("none", file.none), ("not_stated", file.not_stated):
        for name in marks.keys() - {EVERY_COLUMN, *columns}:
            raise UserError(f"{key}.{setting}: {unknown('column', name, columns)}")
    chunks = (chunk for part in _parts(request) for chunk in _chunks(part, request))
    return _chosen(chunks, request) if file.where else chunks


def read_headings(file: TableFile, columns: Sequence[str], key: str) -> list[str]:
    """The header of the table's first file, which is found by the `columns` that it must have."""
    request = Request(file, columns, key)
    part = _parts(request)[0]
    with reading(table_name(part, key)):
        return list(_open(part, request).headings)


def matching(chunk: Chunk, where: Mapping[str, Choice]) -> Bools:
    """Whether each row meets the choice for every named column."""
    chosen = np.ones(len(chunk), bool)
    for name, choice in where.items():
        chosen &= meets(chunk.column(name), choice)
    return chosen


def _parts(request: Request) -> Sequence[Path | pd.DataFrame]:
    path = request.file.path
    if path is None:
        raise UserError(f"{request.key}.path: this key is required")
    return list_files(path) if isinstance(path, Path) else [path]


def _open(part: Path | pd.DataFrame, request: Request) -> Table:
    if isinstance(part, pd.DataFrame):
        return typed.Frame(part, request, table_name(part, request.key))
    file = File.of(part)
    if file.suffix in workbook.SUFFIXES:
        return workbook.Worksheet(file, request)
    if file.suffix not in {*typed.PARQUET, *typed.PACKAGES}:
        return (FixedWidthFile if request.file.positions else DelimitedFile)(file, request)
    if request.file.skip != Skip():
        raise UserError(f"{file}: {request.key}.skip is for text and workbooks. Choose rows with where")
    return (typed.ParquetFile if file.suffix in typed.PARQUET else typed.PackageFile)(file, request)


def _chunks(part: Path | pd.DataFrame, request: Request) -> Iterator[Chunk]:
    with reading(table_name(part, request.key)):
        table, start = _open(part, request), 0
        labels = table.labels if isinstance(table, typed.PackageFile) and not request.file.codes else {}
        folders = list(table.constants) if isinstance(table, typed.ParquetFile) else []
        # pandas stores an index without a name as such a column.
        named = {at for at, name in enumerate(table.headings) if not name.startswith("__index_level_")}
        empty = others = sorted(named - set(table.found.values()))
        for batch in table.batches():
            empty = [at for at in empty if at in batch and not filled(batch[at]).any()]
            arrays = {name: batch[position] for name, position in table.found.items()}
            unread = [table.headings[at] for at in sorted({*others} - {*empty})]
            chunk = Chunk(arrays, _shifted(table.place, start), request, unread, folders, labels)
            start += len(chunk)
            if len(chunk):
                yield chunk


def _shifted(place: Place, start: int) -> Place:
    return lambda row: place(start + row)


def _chosen(chunks: Iterator[Chunk], request: Request) -> Iterator[Chunk]:
    """The rows that `where` chooses."""
    where, key = request.file.where, f"{request.key}.where"
    slips = {name: Slips(choice, f"{key}.{name}") for name, choice in where.items()}
    read = kept = 0
    for chunk in chunks:
        for name in where:
            slips[name].watch(chunk.column(name))
        chosen = chunk.only(matching(chunk, where))
        read, kept = read + len(chunk), kept + len(chosen)
        if len(chosen):
            yield chosen
    table = table_name(request.file.path, request.key)
    if read and not kept:
        raise UserError(f"{table}: no row meets {key}")
    for each in slips.values() if read else ():
        each.warn(table)
