"""What all formats share: a file, what is wanted of it, and the table whose header has that."""

import io
import re
import zipfile
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import pyarrow as pa

from topdown.common import limits
from topdown.common.errors import UserError, unknown
from topdown.reading.formats.text import NOTE, TOTAL, fold, matches
from topdown.reading.sources import TableFile

_TITLE_ROWS = 50
"""How far down a file the header is looked for."""
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}

Batch = dict[int, pa.Array]
"""Neighbouring rows, by the position of the column: those that are read or, of text and sheets, all."""


@dataclass(frozen=True)
class File:
    """A file, or the one table that a zip archive holds."""

    path: Path
    member: str | None = None

    def __str__(self) -> str:
        return f"{self.path} ({self.member})" if self.member else str(self.path)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.member or self.path.name).suffix.lower()

    def stream(self) -> pa.NativeFile:
        """The unpacked bytes, from start to end."""
        stored = zipfile.Path(self.path, self.member).open("rb") if self.member else self.path
        return pa.input_stream(stored, _CODECS.get(self.suffix))

    def seekable(self) -> Path | IO[bytes]:
        """The file, for a format that is not read from start to end. A zip's member is held in memory."""
        if self.member is None:
            return self.path
        with zipfile.ZipFile(self.path) as archive:
            if archive.getinfo(self.member).file_size > limits.UNPACKED:
                raise UserError(f"{self}: over the limit of {limits.UNPACKED:,} bytes in a zip. Unpack it")
            return io.BytesIO(archive.read(self.member))


@dataclass(frozen=True, eq=False)
class Request:
    """`key` is the section of the pipeline that `file` is, for messages to point to."""

    file: TableFile = field(default_factory=TableFile)
    columns: Sequence[str] = ()
    key: str = "input"
    optional: Sequence[str] = ()
    """Columns that are read if the table has them."""
    numbers: Sequence[str] = ()
    """The columns that are added up, so that a cell merged over several rows cannot stand for each."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Other headings that a column may have, and the name by which it is wanted."""

    @cached_property
    def wanted(self) -> list[str]:
        return list(dict.fromkeys([*self.columns, *self.file.where]))

    def count_missing(self, headers: Sequence[Sequence[str]]) -> list[int]:
        """How many of the wanted columns each of these headers lacks."""
        wanted = set(fold(self.wanted))
        keys = iter(self._keys([heading for headings in headers for heading in headings]))
        return [len(wanted - set(islice(keys, len(headings)))) for headings in headers]

    def locate(self, headings: Sequence[str], place: str) -> dict[str, int]:
        """The position of each column that is read. An exact heading is preferred to a similar one."""
        similar = defaultdict(list)
        for position, key in enumerate(self._keys(headings)):
            similar[key].append(position)
        found: dict[str, int] = {}
        readers: dict[int, str] = {}
        names = list(dict.fromkeys([*self.wanted, *self.optional]))
        for name, key in zip(names, self._keys(names), strict=True):
            positions = [at for at in similar[key] if headings[at] == name] or similar[key]
            if len(positions) > 1 or (not positions and name in self.wanted):
                raise UserError(f"{place}: {self._problem(name, len(positions), headings)}")
            if positions and name in self.columns and readers.setdefault(positions[0], name) != name:
                raise UserError(f"{place}: {readers[positions[0]]!r} and {name!r} are the same column")
            if positions:
                found[name] = positions[0]
        return found

    def _keys(self, headings: Sequence[str]) -> list[str]:
        respelled = dict(zip(fold([*self.spellings]), fold([*self.spellings.values()]), strict=True))
        return [respelled.get(key, key) for key in fold(headings)]

    def _problem(self, name: str, times: int, headings: Sequence[str]) -> str:
        """Why a column may be in the header so many `times`, and not once."""
        unheaded = f"If there is no header, list all {self.key}.headings"
        unheaded += "; if some columns have none, set it as in {2: ward}"
        if times:
            hint = f"If the header has several rows, set {self.key}.header_rows" if name else unheaded
            return f"{times} columns are headed {name!r}. {hint}"
        for heading in headings:
            if fold([name])[0] in fold(re.split(r"[,;|\t\\]", heading)):
                return (
                    f"the column {heading!r:.80} packs several columns into one, with another delimiter "
                    "than the rest. Split it, so that each has its own heading"
                )
        problem = unknown("column", name, (heading[:80] for heading in headings if heading))
        if len(headings) == 1 and len(self.wanted) > 1 and not self.file.positions:
            hint = f"If it has columns of fixed width, give their characters in {self.key}.positions"
            return f"{problem}. The file has no delimiter, or no header. {hint}"
        if not all(headings) or self.count_missing([headings]) == [len(self.wanted)]:
            return f"{problem}. {unheaded}"
        return problem


class Codebook(NamedTuple):
    """What a statistical package's file says of one column."""

    labels: Mapping[str, str]
    missing: Sequence[tuple[Any, Any]]
    """The first and the last of each range of codes that are declared missing."""


class Table(ABC):
    """One file, sheet or DataFrame. `found` is the position among the `headings` of each column to read."""

    codebooks: Mapping[str, Codebook] = {}
    folders: Mapping[str, str] = {}
    """The columns that the names of folders supply, and the value of each."""

    def __init__(self, request: Request, name: str, headings: Sequence[str]) -> None:
        self.request, self.name, self.headings = request, name, list(headings)
        self.found = request.locate(headings, name)

    def place(self, row: int) -> str:
        """The words for a row, which is numbered from zero through all the batches."""
        return f"{self.name}, row {row + 1}"

    @abstractmethod
    def batches(self) -> Iterator[Batch]: ...


class Row(NamedTuple):
    """A row that is not blank. Lines are numbered as an editor shows them, and a value may span several."""

    line: int
    last_line: int
    cells: list[str]
    length: int = 0
    """The characters in a line of a fixed-width file."""


class Header(NamedTuple):
    """`missing` of the wanted columns are not among the `headings`. `title` is the rows above them."""

    headings: list[str]
    missing: int = 0
    line: int = 0
    last_line: int = 0
    title: Sequence[Row] = ()


def find_header(rows: Iterable[Row], request: Request) -> Header | None:
    """The first header that has all the wanted columns, or else the likeliest."""
    file, height = request.file, request.file.header_rows

    def named(headings: Sequence[str]) -> list[str]:
        return [own if own.strip() else file.headings.get(at, own) for at, own in enumerate(headings, 1)]

    top = list(islice((row for row in rows if row.line > file.skip.above), _TITLE_ROWS))
    if len(top) < max(height, 1):
        return None
    if not height:
        names = named([""] * len(top[0].cells))
        # Of the parts of a file that was split, the first may have kept the header.
        above = top[0].last_line if fold(top[0].cells) == fold(names) else file.skip.above
        return Header(names, request.count_missing([names])[0], top[0].line, above)
    texts = [named(_joined(top[start : start + height])) for start in range(len(top) - height + 1)]
    headers = [
        Header(texts[start], missing, top[start].line, top[start + height - 1].last_line, top[:start])
        for start, missing in enumerate(request.count_missing(texts))
    ]
    likeliest = min(headers, key=lambda each: (each.missing, -sum(map(bool, each.headings))))
    return next((each for each in headers if not each.missing), likeliest)


def _joined(rows: Sequence[Row]) -> list[str]:
    """Each column's headings from the top down. A heading above others also covers the gap to its right."""
    if len(rows) == 1:
        return rows[0].cells
    headings: list[str] = []
    left: list[str] = []
    for column in zip_longest(*(row.cells for row in rows), fillvalue=""):
        cells = [cell.strip() for cell in column]
        first = next((depth for depth, cell in enumerate(cells) if cell), 0)
        if any(left[first:]):
            cells[:first] = left[:first]
        headings.append(" ".join(filter(None, cells)))
        left = cells
    return headings


class TitledTable(Table):
    """Text or a sheet, which may have a title and notes. To leave out what could be data is refused.

    A row is named by the `prefix` and its number.
    """

    def __init__(self, request: Request, name: str, header: Header, prefix: str) -> None:
        super().__init__(request, name, header.headings)
        self._header, self._prefix = header, prefix
        for row in filter(self._could_be_data, header.title):
            raise UserError(
                f"{prefix} {row.line}: this row stands above the header but looks like data. "
                f"If it is not, set {request.key}.skip.above or {request.key}.header_rows"
            )

    def _body(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Of all the rows, the table's own."""
        file, key, held = self.request.file, self.request.key, deque[Row]()
        for row in rows:
            if row.line > self._header.last_line + file.skip.after_header:
                held.append(row)
            while held and row.last_line - held[0].last_line >= file.skip.below:
                yield held.popleft()
        for row in () if "skipped_rows" in file.intended else filter(self._could_be_data, held):
            cells = pa.array([cell.strip() for cell in row.cells])
            if not (matches(cells, TOTAL).any() or matches(cells, NOTE)[0]):
                raise UserError(
                    f"{self._prefix} {row.line}: {key}.skip.below leaves out this row, which looks like "
                    f"data: {row.cells!r:.80}. If that is meant, add skipped_rows to {key}.intended"
                )

    def _could_be_data(self, row: Row) -> bool:
        cells = [row.cells[at].strip() if at < len(row.cells) else "" for at in set(self.found.values())]
        return all(cells) and (len(cells) > 1 or bool(re.fullmatch(r"\w*\d", cells[0])))

    def _place(self, row: Row, hint: str = "") -> str:
        """A faulty row that is only some text in the first of several columns is likely a note."""
        alone = len(self.headings) > 1 and not "".join(row.cells[1:]).strip()
        if alone and re.search(r"\s|[^\w.-]|__", row.cells[0]):
            hint = f" (this looks like a note, which {self.request.key}.skip can leave out)"
        return f"{self._prefix} {row.line}{hint}"

    def _batch(self, rows: Sequence[Row]) -> Batch:
        columns = range(len(self.headings))
        return {at: pa.array([row.cells[at] for row in rows], pa.string()) for at in columns}
