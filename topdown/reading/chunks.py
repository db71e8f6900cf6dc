"""A user's table, in whatever files and format, as chunks of the rows that count."""

import filecmp
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
import pyarrow as pa

from topdown.common.arrays import Bools
from topdown.common.errors import UserError, unknown
from topdown.reading.columns import Column, Place, ages, stated_numbers
from topdown.reading.formats import plain, spreadsheet, typed
from topdown.reading.formats.tables import Codebook, File, Request, Table
from topdown.reading.formats.text import among, filled, fold
from topdown.reading.sources import EVERY_COLUMN, Choice, Input, Skip, TableFile

_BESIDE_DATA = re.compile(
    r"^(\.|~\$|_SUCCESS|_metadata|_common_metadata|_temporary|__MACOSX)"
    r"|(?i:^((eh)?thumbs\.db|desktop\.ini|icon\r|\$recycle\.bin|readme(\.txt|\.md)?)$)"
    r"|(?i:(~|\.lnk|\.url|\.webloc|:zone\.identifier)$)"
)
"""The names of the files that programs and desktops leave beside data."""
_DOCUMENT = re.compile(r"(?i)^(readme|licen)|\.(pdf|docx?|md|html?|xml|json)$")
"""The names of what a zip archive may hold besides its table."""
_FEW_ROWS = 100
"""A shorter table may lack any value by chance."""

_Part = Path | pd.DataFrame


@dataclass(frozen=True, eq=False)
class Chunk:
    """One or more rows of a table. `folders` and `codebooks` are the table's."""

    arrays: dict[str, pa.Array]
    place: Place
    request: Request
    unread: Sequence[str] = ()
    """The headings of the other columns, but for those that have said nothing so far."""
    folders: Mapping[str, str] = field(default_factory=dict)
    codebooks: Mapping[str, Codebook] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def column(self, name: str, runs: bool = False) -> Column:
        column = Column.of(name, self.arrays[name], self.place, self.request, runs)
        if name in self.codebooks:
            column = column.described(self.codebooks[name])
        day = self.request.file.age_on.get(name)
        return ages(column, day) if day else column

    def texts(self) -> pd.DataFrame:
        return pd.DataFrame({name: self.column(name).texts().to_pandas() for name in self.arrays})

    def only(self, kept: Bools) -> "Chunk":
        rows, place = np.flatnonzero(kept), self.place
        arrays = {name: array.take(rows) for name, array in self.arrays.items()}
        return replace(self, arrays=arrays, place=lambda row: place(int(rows[row])))


def table_name(source: _Part | None, key: str) -> str:
    return str(source) if isinstance(source, Path) else f"the {key} DataFrame"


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
    where = Condition(file.where, f"{key}.where", loses_rows=True)
    kept = 0
    for chunk in _without_copies(Request(file, columns, key, optional, numbers, spellings or {})):
        chosen = chunk.only(where.met(chunk)) if file.where else chunk
        kept += len(chosen)
        if len(chosen):
            yield chosen
    if where.rows and not kept:
        raise UserError(f"{table_name(file.path, key)}: no row meets {key}.where")
    where.check(file, key)
    if isinstance(file, Input) and not (file.count or file.wide):
        check_total(file, kept)


def read_headings(file: TableFile, columns: Sequence[str], key: str) -> list[str]:
    """The header of the table's first file, which is found by the `columns` that it must have."""
    part = _parts(file, key)[0]
    with reading(table_name(part, key)):
        return _open(part, Request(file, columns, key))[0].headings


def check_total(source: Input, found: int) -> None:
    if source.total not in (None, found):
        name = table_name(source.path, "input")
        raise UserError(f"{name}: the input adds up to {found:,}, but input.total is {source.total:,}")


def is_confidential(table: TableFile, source: Input | None) -> bool:
    """Whether a table that is to be published is one of the input's, and that is not said to be meant."""
    if source is None or source.public or "same_file" in table.intended:
        return False
    return any(_share_rows(own, table) for own in (source, source.members, source.households) if own)


def _share_rows(one: TableFile, other: TableFile) -> bool:
    """Whether `other` has a file or a DataFrame of `one`, under any name or as a copy."""
    if isinstance(one.path, pd.DataFrame) and isinstance(other.path, pd.DataFrame):
        return one.path.equals(other.path) or _is_cut_from(one.path, other.path)
    other_sheets = one.sheets and other.sheets and set(one.sheets).isdisjoint(other.sheets)
    if other_sheets or not (isinstance(one.path, Path) and isinstance(other.path, Path)):
        return False
    try:
        by_size = defaultdict(list)
        for file in _list_files(one.path):
            by_size[file.stat().st_size].append(file)
        pairs = ((own, file) for file in _list_files(other.path) for own in by_size[file.stat().st_size])
        return any(own.samefile(file) or filecmp.cmp(own, file, shallow=False) for own, file in pairs)
    except (UserError, OSError):  # A plan needs no input, and a run reports the fault when it reads.
        return False


def _is_cut_from(whole: pd.DataFrame, part: pd.DataFrame) -> bool:
    """Whether `part` still has the row labels that `drop_duplicates` leaves. Any frame may have 0, 1, 2."""
    if part.index.equals(pd.RangeIndex(len(part))) or any(part.index.names):
        return False
    fits = whole.index.is_unique and part.index.isin(whole.index).all() and set(part) <= set(whole)
    return bool(fits) and whole.loc[part.index, part.columns].equals(part)


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Report a file that is damaged, or closed to the user, by its name."""
    try:
        yield
    except (OSError, EOFError, NotImplementedError, pa.ArrowInvalid, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{name}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _parts(file: TableFile, key: str) -> Sequence[_Part]:
    if file.path is None:
        raise UserError(f"{key}.path: this key is required")
    return _list_files(file.path) if isinstance(file.path, Path) else [file.path]


def _list_files(path: Path) -> list[Path]:
    """A file, the files under a folder, or those that a glob matches. Each is listed under one name."""
    with reading(path):
        # The pattern starts below the last folder that exists, whose own name may hold brackets.
        base = next(folder for folder in (path, *path.parents) if folder.exists())
        try:
            found = [path] if base == path else sorted(base.glob(str(path.relative_to(base))))
        except ValueError as error:
            raise UserError(f"{path}: {error}") from None
        names: dict[tuple[int, int], Path] = {}
        matched = (each for each in found if _is_data(*each.relative_to(base).parts))
        files = sorted({file for each in matched for file in _under(each, names)})
    if not files:
        raise UserError(f"{path}: {'holds no files' if path.exists() else 'no such file'}")
    return files


def _under(path: Path, names: dict[tuple[int, int], Path]) -> list[Path]:
    """Unlike `rglob`, this fails on a folder that cannot be listed, and follows links."""
    status, kind = path.stat(), "folder" if path.is_dir() else "file"
    identity = status.st_dev, status.st_ino or hash(path.resolve())  # Some network drives number no file.
    if (first := names.setdefault(identity, path)) != path:
        raise UserError(f"{first} and {path} are the same {kind}, and would count twice. Leave one out")
    if kind == "file":
        return [path]
    return [file for child in sorted(path.iterdir()) if _is_data(child.name) for file in _under(child, names)]


def _is_data(*names: str) -> bool:
    return not any(map(_BESIDE_DATA.search, names))


def _table_in_zip(path: Path) -> File:
    with zipfile.ZipFile(path) as archive:
        files = {each: PurePosixPath(each.filename) for each in archive.infolist() if not each.is_dir()}
    tables = [each for each, own in files.items() if _is_data(*own.parts) and not _DOCUMENT.search(own.name)]
    if len(tables) != 1:
        names = [each.filename for each in tables]
        raise UserError(f"{path}: a zip must hold one table, but this holds {names!r:.200}. Unpack it")
    if tables[0].flag_bits & 1:
        raise UserError(f"{path}: the zip is encrypted. Unpack it")
    return File(path, tables[0].filename)


def _open(part: _Part, request: Request) -> Sequence[Table]:
    """The part's one table or, of a workbook, one for each sheet that is read."""
    if isinstance(part, pd.DataFrame):
        return [typed.Frame(part, request, table_name(part, request.key))]
    file = _table_in_zip(part) if part.suffix.lower() == ".zip" else File(part)
    if file.suffix in spreadsheet.SUFFIXES:
        return spreadsheet.worksheets(file, request)
    if file.suffix not in {*typed.PARQUET, *typed.PACKAGES}:
        return [plain.text_file(file, request)]
    if request.file.skip != Skip():
        raise UserError(f"{file}: {request.key}.skip is for text and workbooks. Choose rows with where")
    return [(typed.ParquetFile if file.suffix in typed.PARQUET else typed.PackageFile)(file, request)]


def _chunks(part: _Part, request: Request) -> Iterator[Chunk]:
    with reading(table_name(part, request.key)):
        for table in _open(part, request):
            # pandas stores an index without a name as such a column.
            named = {at: own for at, own in enumerate(table.headings) if not own.startswith("__index_level_")}
            others = {at: named[at] for at in sorted(named.keys() - table.found.values())}
            _check_named_columns(table, list(others.values()))
            start, silent = 0, set(others)
            for batch in table.batches():
                silent = {at for at in silent & batch.keys() if _says_nothing(at, others[at], batch[at])}
                arrays = {name: batch[position] for name, position in table.found.items()}
                unread = [heading for at, heading in others.items() if at not in silent]
                place = _shifted(table.place, start)
                chunk = Chunk(arrays, place, request, unread, table.folders, table.codebooks)
                start += len(chunk)
                if len(chunk):
                    yield chunk


def _check_named_columns(table: Table, unread: Sequence[str]) -> None:
    """A setting may be for a column that is not read this time, as a sum's is when only counts are."""
    for setting in "none", "not_stated", "codes", "decimals", "age_on":
        for name in getattr(table.request.file, setting):
            every = name == EVERY_COLUMN and setting not in ("decimals", "age_on")
            if not (every or name in table.found or fold([name])[0] in fold(unread)):
                raise UserError(f"{table.request.key}.{setting}: {unknown('column', name, table.found)}")


def _says_nothing(position: int, heading: str, texts: pa.Array) -> bool:
    """Whether a column is empty, or is the row labels that R and pandas write first, with no heading."""
    labels = position == 0 and not heading.strip() and len(texts.unique()) == len(texts)
    return labels or not filled(texts).any()


def _shifted(place: Place, start: int) -> Place:
    return lambda row: place(start + row)


def _without_copies(request: Request) -> Iterator[Chunk]:
    """The chunks of every part. Two parts with the same rows are refused, whatever their formats."""
    parts = _parts(request.file, request.key)

    @cache
    def digest(number: int, unread: tuple[str, ...]) -> int:
        chunks = _chunks(parts[number], replace(request, optional=unread))
        hashes = (pd.util.hash_pandas_object(chunk.texts(), index=False).to_numpy() for chunk in chunks)
        return sum(int(each.sum()) for each in hashes) % 2**64

    alike = defaultdict[tuple[int | str, ...], list[int]](list)  # Parts that are as long, and begin alike.
    for number, part in enumerate(parts):
        rows, first, unread = 0, list[str](), set(request.optional)
        for chunk in _chunks(part, request):
            if len(parts) > 1 and not rows:
                first = [Column.of(name, own[:1], chunk.place).text(0) for name, own in chunk.arrays.items()]
            rows += len(chunk)
            unread.update(chunk.unread)
            yield chunk
        # Two files of one record each may well agree.
        if "copies" in request.file.intended or rows < (1 if request.numbers else 2):
            continue
        others = tuple(sorted(unread))
        for twin in alike[rows, *first]:
            if digest(twin, others) == digest(number, others):
                raise UserError(
                    f"{parts[twin]} and {part} hold the same rows, which would count twice. Take one away. "
                    f"If both are meant, add copies to {request.key}.intended"
                )
        alike[rows, *first].append(number)


def matching(chunk: Chunk, where: Mapping[str, Choice]) -> Bools:
    """Whether each row meets the choice for every named column. A range of 0 to 17 takes in 17.5."""
    chosen = np.ones(len(chunk), bool)
    for name, choice in where.items():
        column = chunk.column(name)
        if choice.ends:
            numbers = stated_numbers(column)
            named = (choice.ends[0] <= numbers) & (numbers < choice.ends[1] + 1)
            if column.labels is not None:
                shown = stated_numbers(column.by_labels(), apart=np.isnan(numbers))
                column.refuse_two_readings(np.isfinite(shown) & (shown != numbers))
        else:
            named = column.listed(choice.texts)
        column.refuse_errors(among=~named)
        chosen &= (named != choice.negated)[column.codes]
    return chosen


class Condition:
    """Choices for some columns, which are the setting `key`. It watches for signs that they are slips."""

    def __init__(self, where: Mapping[str, Choice], key: str, loses_rows: bool = False) -> None:
        self.where, self._key, self._loses_rows = where, key, loses_rows
        self.rows = 0
        self._unseen = {name: pa.array(filter(None, own.texts), pa.string()) for name, own in where.items()}
        self._unlisted = {name: set[str]() for name in where}
        """Some of each column's values that its choice does not name. One may be what a slip stands for."""

    def met(self, chunk: Chunk) -> Bools:
        self.rows += len(chunk)
        chosen = matching(chunk, self.where)
        for name, choice in self.where.items():
            column = chunk.column(name)
            for texts in column.values, column.labels:
                if texts and (unseen := self._unseen[name]):
                    self._unseen[name] = unseen.filter(~among(unseen, texts.to_pylist()))
            if self._unseen[name] and len(self._unlisted[name]) < _FEW_ROWS:
                unlisted = column.by_labels().values.filter(~column.listed(choice.texts))
                self._unlisted[name].update(unlisted[:_FEW_ROWS].to_pylist())
            if not (choice.negated or "" in choice.texts):
                self._refuse_unknown(column, choice)
        return chosen

    def check(self, file: TableFile, section: str) -> None:
        """Refuse a listed value that no row had, if it may stand for one that some row had."""
        for name, unlisted in self._unlisted.items():
            for value in self._unseen[name].to_pylist() if "absent_values" not in file.intended else ():
                misspelt = get_close_matches(value, unlisted, cutoff=0.75)
                if unlisted and (self._loses_rows or self.rows >= _FEW_ROWS or misspelt):
                    raise UserError(
                        f"{self._key}.{name}: no row of {table_name(file.path, section)} has {value!r:.80}. "
                        f"Correct it or, if it is right, add absent_values to {section}.intended"
                    )

    def _refuse_unknown(self, column: Column, choice: Choice) -> None:
        """A row that is left out because its value cannot be judged must be declared as not stated."""
        unknown = np.isnan(stated_numbers(column)) if choice.ends else column.empty
        if (row := column.first(unknown & ~column.marked_not_stated())) is not None:
            what = "is not a number" if column.text(row) else "is empty"
            raise column.error(
                row,
                f"{what}, so {self._key}.{column.name} would leave out such rows. To keep them, give what is "
                f"to go instead, under `not`. To leave them out, set {column.request.key}.not_stated to "
                f"{{{column.name}: [{column.text(row)!r:.80}]}}",
            )
