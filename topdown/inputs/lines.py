"""Text files as numbered lines, and those whose columns have a fixed width."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice

import pyarrow as pa

from topdown.common import limits
from topdown.common.errors import UserError
from topdown.inputs.files import File
from topdown.inputs.request import Request
from topdown.inputs.rows import Header, Row, columns_of, note_hint, refuse_skipped_data

OPEN_QUOTE = "a quote opens here and takes in the rows below; close it or remove it"
_BATCH_VALUES = 1 << 18  # Held as Python objects at once.


class TextFile(ABC):
    """Rows that all have `_width` values. They are numbered from zero, leaving out the blank ones."""

    _header: Header
    _width: int
    found: dict[str, int]

    def __init__(self, file: File, request: Request) -> None:
        file.require_text()
        self._file, self._request, self._name = file, request, f"{file}, line"
        self._encoding = request.file.encoding or "utf-8"

    @property
    def headings(self) -> list[str]:
        return self._header.headings

    def place(self, row: int) -> str:
        found = next(islice(self._body(), row, None), None)
        return self._place(found) if found else f"{self._file}, row {row + 1}"

    def batches(self) -> Iterator[dict[int, pa.Array]]:
        skipped: list[Row] = []
        rows = map(self._checked, self._header.body(self._rows(), self._request, skipped))
        while batch := list(islice(rows, _BATCH_VALUES // self._width + 1)):
            yield columns_of(batch, self._width)
        refuse_skipped_data(skipped, self.found, self._request, self._name)

    @abstractmethod
    def _rows(self) -> Iterator[Row]:
        """All the rows of the file that are not blank."""

    def _body(self) -> Iterator[Row]:
        return self._header.body(self._rows(), self._request)

    def _checked(self, row: Row) -> Row:
        if len(row.cells) != self._width:
            cause = f"the header has {len(self.headings)} columns but this row has {len(row.cells)}"
            if self._width != len(self.headings):
                cause += f", and the first has {self._width}"
            cause = OPEN_QUOTE if row.last_line > row.line else f"{cause}: {row.cells!r:.80}"
            raise UserError(f"{self._place(row)}: {cause}")
        return row

    def _lines(self) -> Iterator[str]:
        number = 1
        with self._file.stream() as stream:
            text = io.TextIOWrapper(stream, self._encoding, errors="surrogateescape", newline="")
            try:
                while line := text.readline(limits.LINE):
                    if len(line) == limits.LINE:
                        raise UserError(
                            f"{self._name} {number}: over the limit of {limits.LINE:,} characters"
                        )
                    line.encode()  # Fails on an escaped byte, now that its line is known.
                    yield line.removeprefix("\ufeff") if number == 1 else line
                    number += 1
            except UnicodeError:
                raise self._wrong_encoding(
                    f"{self._name} {number}: this is not {self._encoding} text"
                ) from None

    def _wrong_encoding(self, problem: str) -> UserError:
        key = f"{self._request.key}.encoding"
        return UserError(f"{problem}. Set {key} to the file's encoding, such as utf-8, cp1252 or utf-16")

    def _encoding_hint(self, cells: list[str]) -> str:
        """The wrong one-byte encoding raises no error but garbles accents, so name it beside them."""
        doubtful = self._request.file.encoding and not "".join(cells).isascii()
        return f" (read as {self._encoding}, by {self._request.key}.encoding)" if doubtful else ""

    def _place(self, row: Row) -> str:
        hint = note_hint(row, self._width, self._request) or self._encoding_hint(row.cells)
        return f"{self._name} {row.line}{hint}"


class FixedWidthFile(TextFile):
    def __init__(self, file: File, request: Request) -> None:
        super().__init__(file, request)
        positions = request.file.positions
        self._header, self._width = Header(list(positions), 0, 0, request.file.skip.above), len(positions)
        self.found = request.locate(self.headings, f"{request.key}.positions")

    def _rows(self) -> Iterator[Row]:
        spans = [slice(first - 1, last) for first, last in self._request.file.positions.values()]
        for number, line in enumerate(self._lines(), 1):
            if not line.isspace():
                yield Row(number, number, [line[span] for span in spans])
