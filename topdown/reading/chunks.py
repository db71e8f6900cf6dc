"""A user's table, in whatever files and format, as chunks of the rows that count."""

import filecmp
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Bools
from topdown.common.errors import UserError, unknown
from topdown.reading.columns import Column, Place, ages, stated_numbers
from topdown.reading.formats import spreadsheet, typed
from topdown.reading.formats.header import Request
from topdown.reading.formats.paths import File, list_files, reading
from topdown.reading.formats.plain import DelimitedFile, FixedWidthFile
from topdown.reading.formats.text import SPREADSHEET_ERROR, among, filled, flags, fold, matches
from topdown.reading.sources import EVERY_COLUMN, Choice, Input, Skip, TableFile

_FEW_ROWS = 100
"""A shorter table may lack any value by chance."""


class TableReader(Protocol):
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
    """The headings of the other columns, but for those that have said nothing so far."""
    folders: Mapping[str, str] = field(default_factory=dict)
    """The columns that the names of folders supply, and the value of each."""
    codebooks: Mapping[str, typed.Codebook] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def column(self, name: str, runs: bool = False) -> Column:
        column = replace(Column.of(name, self.arrays[name], self.place, runs), request=self.request)
        if name in self.codebooks:
            column = column.described(self.codebooks[name])
        day = self.request.file.age_on.get(name)
        return ages(column, day) if day else column

    def only(self, kept: Bools) -> "Chunk":
        rows, place = np.flatnonzero(kept), self.place
        arrays = {name: array.take(rows) for name, array in self.arrays.items()}
        return replace(self, arrays=arrays, place=lambda row: place(int(rows[row])))


def table_name(source: Path | pd.DataFrame | None, key: str) -> str:
    return str(source) if isinstance(source, Path) else f"the {key} DataFrame"


def share_rows(one: TableFile, other: TableFile) -> bool:
    """Whether `other` has a file or a DataFrame of `one`, under any name or as a copy."""
    if isinstance(one.path, pd.DataFrame) and isinstance(other.path, pd.DataFrame):
        return one.path.equals(other.path) or _is_cut_from(one.path, other.path)
    if not (isinstance(one.path, Path) and isinstance(other.path, Path)):
        return False
    if one.sheets and other.sheets and set(one.sheets).isdisjoint(other.sheets):
        return False
    try:
        by_size = defaultdict(list)
        for file in list_files(one.path):
            by_size[file.stat().st_size].append(file)
        pairs = ((own, file) for file in list_files(other.path) for own in by_size[file.stat().st_size])
        return any(own.samefile(file) or filecmp.cmp(own, file, shallow=False) for own, file in pairs)
    except (UserError, OSError):  # A plan needs no input, and a run reports the fault when it reads.
        return False


def _is_cut_from(whole: pd.DataFrame, part: pd.DataFrame) -> bool:
    """Whether `part` still has the row labels that `drop_duplicates` leaves. Any frame may have 0, 1, 2."""
    if part.index.equals(pd.RangeIndex(len(part))) or any(part.index.names):
        return False
    fits = whole.index.is_unique and part.index.isin(whole.index).all() and set(part) <= set(whole)
    return bool(fits) and whole.loc[part.index, part.columns].equals(part)


def check_total(source: Input, found: int) -> None:
    if source.total not in (None, found):
        raise UserError(
            f"{table_name(source.path, 'input')}: the input adds up to {found:,}, but input.total is "
            f"{source.total:,}"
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
    chunks = _chosen(_without_copies(request), request) if file.where else _without_copies(request)
    if isinstance(file, Input) and not (file.count or file.wide):
        return _counted(chunks, file)
    return chunks


def read_headings(file: TableFile, columns: Sequence[str], key: str) -> list[str]:
    """The header of the table's first file, which is found by the `columns` that it must have."""
    request = Request(file, columns, key)
    part = _parts(request)[0]
    with reading(table_name(part, key)):
        return list(_open(part, request)[0].headings)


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


def _open(part: Path | pd.DataFrame, request: Request) -> Sequence[TableReader]:
    """The part's one table or, of a workbook, one for each sheet that is read."""
    if isinstance(part, pd.DataFrame):
        return [typed.Frame(part, request, table_name(part, request.key))]
    file = File.of(part)
    if file.suffix in spreadsheet.SUFFIXES:
        return spreadsheet.worksheets(file, request)
    if file.suffix not in {*typed.PARQUET, *typed.PACKAGES}:
        return [(FixedWidthFile if request.file.positions else DelimitedFile)(file, request)]
    if request.file.skip != Skip():
        raise UserError(f"{file}: {request.key}.skip is for text and workbooks. Choose rows with where")
    return [(typed.ParquetFile if file.suffix in typed.PARQUET else typed.PackageFile)(file, request)]


def _chunks(part: Path | pd.DataFrame, request: Request) -> Iterator[Chunk]:
    with reading(table_name(part, request.key)):
        for table in _open(part, request):
            _check_named_columns(table, request)
            yield from _table_chunks(table, request)


def _check_named_columns(table: TableReader, request: Request) -> None:
    """A setting may be for a column that is not read this time, as a sum's is when only counts are."""
    read = set(table.found.values())
    unread = fold([heading for at, heading in enumerate(table.headings) if at not in read])
    for setting in "none", "not_stated", "codes", "decimals", "age_on":
        for name in getattr(request.file, setting):
            every = name == EVERY_COLUMN and setting not in ("decimals", "age_on")
            if not (every or name in table.found or fold([name])[0] in unread):
                raise UserError(f"{request.key}.{setting}: {unknown('column', name, table.found)}")


def _table_chunks(table: TableReader, request: Request) -> Iterator[Chunk]:
    codebooks = table.codebooks if isinstance(table, typed.PackageFile) else {}
    folders = table.constants if isinstance(table, typed.ParquetFile) else {}
    # pandas stores an index without a name as such a column.
    named = {at for at, name in enumerate(table.headings) if not name.startswith("__index_level_")}
    empty = others = sorted(named - set(table.found.values()))
    start = 0
    for batch in table.batches():
        empty = [at for at in empty if _says_nothing(table, batch, at)]
        arrays = {name: batch[position] for name, position in table.found.items()}
        unread = [table.headings[at] for at in sorted({*others} - {*empty})]
        chunk = Chunk(arrays, _shifted(table.place, start), request, unread, folders, codebooks)
        start += len(chunk)
        if len(chunk):
            yield chunk


def _says_nothing(table: TableReader, batch: Mapping[int, pa.Array], position: int) -> bool:
    """Whether a column is empty, or is the row labels that R and pandas write first, with no heading."""
    if position not in batch:
        return isinstance(table, DelimitedFile)  # A delimiter ends its header. Other formats are not read.
    texts = batch[position]
    labels = position == 0 and not table.headings[0].strip() and len(texts.unique()) == len(texts)
    return labels or not filled(texts).any()


def _without_copies(request: Request) -> Iterator[Chunk]:
    """The chunks of every part. Two parts with the same rows are refused, whatever their formats."""
    parts = _parts(request)
    alike: dict[tuple[str | int, ...], list[int]] = {}
    digest = cache(lambda number, unread: _digest(parts[number], replace(request, optional=unread)))
    for number, part in enumerate(parts):
        rows = 0
        first: list[str] = []
        unread = set(request.optional)
        for chunk in _chunks(part, request):
            if len(parts) > 1 and not rows:
                first = [Column.of(name, own[:1], chunk.place).text(0) for name, own in chunk.arrays.items()]
            rows += len(chunk)
            unread.update(chunk.unread)
            yield chunk
        # Two files of one record each may well agree.
        if "copies" in request.file.intended or rows < (1 if request.numbers else 2):
            continue
        earlier = alike.setdefault((rows, *first), [])
        others = tuple(sorted(unread))
        for twin in earlier:
            if digest(twin, others) == digest(number, others):
                raise UserError(
                    f"{parts[twin]} and {part} hold the same rows, which would count twice. Take one away. "
                    f"If both are meant, add copies to {request.key}.intended"
                )
        earlier.append(number)


def _digest(part: Path | pd.DataFrame, request: Request) -> int:
    """A hash of the rows' text."""
    digest = 0
    for chunk in _chunks(part, request):
        texts = pd.DataFrame({name: chunk.column(name).texts().to_pandas() for name in chunk.arrays})
        digest += int(pd.util.hash_pandas_object(texts, index=False).to_numpy().sum())
    return digest % 2**64


def _counted(chunks: Iterator[Chunk], source: Input) -> Iterator[Chunk]:
    """Rows that are one record each, which must be as many as the control total."""
    rows = 0
    for chunk in chunks:
        rows += len(chunk)
        yield chunk
    check_total(source, rows)


def _shifted(place: Place, start: int) -> Place:
    return lambda row: place(start + row)


def _chosen(chunks: Iterator[Chunk], request: Request) -> Iterator[Chunk]:
    """The rows that `where` chooses."""
    where, key = request.file.where, f"{request.key}.where"
    slips = {name: Slips(choice, f"{key}.{name}", loses_rows=True) for name, choice in where.items()}
    read = kept = 0
    for chunk in chunks:
        for name in where:
            slips[name].watch(chunk.column(name))
        chosen = chunk.only(matching(chunk, where))
        read += len(chunk)
        kept += len(chosen)
        if len(chosen):
            yield chosen
    table = table_name(request.file.path, request.key)
    if read and not kept:
        raise UserError(f"{table}: no row meets {key}")
    for each in slips.values():
        each.check(table)


def meets(column: Column, choice: Choice) -> Bools:
    """Whether each row meets the choice. A range is of completed units, so 0 to 17 takes in 17.5."""
    if choice.ends:
        numbers = stated_numbers(column)
        named = (choice.ends[0] <= numbers) & (numbers < choice.ends[1] + 1)
        if column.labels is not None:
            shown = stated_numbers(column.by_labels(), apart=np.isnan(numbers))
            column.refuse_two_readings(np.isfinite(shown) & (shown != numbers))
    else:
        named = column.marked({column.name: choice.texts})
    column.refuse(matches(column.values, SPREADSHEET_ERROR) & ~named, "is a spreadsheet's error")
    chosen: Bools = named != choice.negated
    return chosen[column.codes]


class Slips:
    """Watches a column for signs that its choice, which is the setting `key`, is not what was meant."""

    def __init__(self, choice: Choice, key: str, loses_rows: bool = False) -> None:
        self._choice, self._key, self._loses_rows = choice, key, loses_rows
        self._unseen = pa.array(filter(None, choice.texts), pa.string())
        self._unlisted: set[str] = set()
        """Some of the column's values that the choice does not name. One may be what a slip stands for."""
        self._rows = 0
        self._request = Request()

    def watch(self, column: Column) -> None:
        self._rows += len(column.codes)
        self._request = column.request
        for texts in column.values, column.labels:
            if texts and len(self._unseen):
                self._unseen = self._unseen.filter(~among(self._unseen, texts.to_pylist()))
        if len(self._unseen) and len(self._unlisted) < _FEW_ROWS:
            unlisted = column.by_labels().values.filter(~column.marked({column.name: self._choice.texts}))
            self._unlisted.update(unlisted[:_FEW_ROWS].to_pylist())
        if not (self._choice.negated or "" in self._choice.texts):
            self._refuse_unknown(column)

    def check(self, table: str) -> None:
        """Refuse a listed value that no row has, if it may stand for one that some row has."""
        if not self._unlisted or "absent_values" in self._request.file.intended:
            return
        for value in self._unseen.to_pylist():
            misspelt = get_close_matches(value, self._unlisted, cutoff=0.75)
            if self._loses_rows or self._rows >= _FEW_ROWS or misspelt:
                raise UserError(
                    f"{self._key}: no row of {table} has {value!r:.80}. Correct it or, if it is right, add "
                    f"absent_values to {self._request.key}.intended"
                )

    def _refuse_unknown(self, column: Column) -> None:
        """A row that is left out because its value cannot be judged must be declared as not stated."""
        unknown = (
            np.isnan(stated_numbers(column)) if self._choice.ends else flags(pc.equal(column.values, ""))
        )
        unknown &= ~(column.marked(column.request.file.not_stated) | column.declared())
        unknown &= ~matches(column.values, SPREADSHEET_ERROR)  # `meets` refuses these.
        if (row := column.first(unknown)) is not None:
            what = "is not a number" if column.text(row) else "is empty"
            raise column.error(
                row,
                f"{what}, so {self._key} would leave out such rows. To keep them, give what is to go "
                f"instead, under `not`. To leave them out, set {column.request.key}.not_stated to "
                f"{{{column.name}: [{column.text(row)!r:.80}]}}",
            )
