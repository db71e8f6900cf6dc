"""Tables in plain text: delimited, or with columns of a fixed width."""

import csv
import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from topdown.common import limits
from topdown.common.errors import UserError
from topdown.reading.formats.header import Header, Request, Row, columns_of, note_hint, refuse_skipped_data
from topdown.reading.formats.paths import File
from topdown.reading.formats.text import filled, shape

OPEN_QUOTE = "a quote opens here and takes in the rows below; close it or remove it"
_BATCH_VALUES = 1 << 18  # Held as Python objects at once.
_DELIMITERS = ",;\t|"
_BLOCK_BYTES = limits.LINE


class TextFile(ABC):
    """Rows that all have `_width` values. They are numbered from zero, leaving out the blank ones."""

    _header: Header
    _width: int
    found: dict[str, int]

    def __init__(self, file: File, request: Request) -> None:
        file.require_text()
        self._file, self._request = file, request
        self._name = f"{file}, line"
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
        self._header = Header(list(positions), missing=0, line=0, last_line=request.file.skip.above)
        self._width = len(positions)
        self.found = request.locate(self.headings, f"{request.key}.positions")
        self._first = next(self._body(), None)

    def _checked(self, row: Row) -> Row:
        first, key = self._first or row, self._request.key
        if row.length != first.length and "ragged_lines" not in self._request.file.intended:
            raise UserError(
                f"{self._place(row)}: has {row.length} characters, and line {first.line} has {first.length}, "
                f"so it is cut short or its columns are shifted. If {key}.positions count bytes, which an "
                f"accent has several of, set {key}.encoding to latin-1. If lines only lack their last "
                f"spaces, add ragged_lines to {key}.intended"
            )
        return row

    def _rows(self) -> Iterator[Row]:
        spans = [slice(first - 1, last) for first, last in self._request.file.positions.values()]
        for number, line in enumerate(self._lines(), 1):
            if not line.isspace():
                yield Row(number, number, [line[span] for span in spans], len(line.rstrip("\r\n")))


class _OverlongError(UserError):
    """A value is longer than the csv module allows."""


class DelimitedFile(TextFile):
    """The delimiter is the one under which a header has the most of the wanted columns."""

    def __init__(self, file: File, request: Request) -> None:
        super().__init__(file, request)
        csv.field_size_limit(max(csv.field_size_limit(), limits.LINE))  # An area's boundary may be a value.
        headers = {each: header for each in _DELIMITERS if (header := self._header_under(each))}
        if not headers:
            raise UserError(f"{file}: no header is found; is the file empty, or a quote left open?")
        self._delimiter = min(headers, key=lambda each: (headers[each].missing, -len(headers[each].headings)))
        self._header = headers[self._delimiter]
        text = "".join(self.headings)
        garbled = "\0" in text or (request.file.encoding and not any(map(str.isascii, text)))
        if garbled and self._header.missing == len(request.wanted):
            raise self._wrong_encoding(f"{file}: no header is found in it as {self._encoding} text")
        self.found = self._header.locate(request, self._name, self._encoding_hint(request.wanted))
        self._first = next(self._body(), None)
        self._width = _common_width(self.headings, self._first.cells if self._first else self.headings)
        self._quotes_checked = False

    def batches(self) -> Iterator[dict[int, pa.Array]]:
        """pyarrow cannot stop short of the end, so it leaves a table with notes below to the csv module."""
        for batch in super().batches() if self._request.file.skip.below else self._parsed():
            if not self._quotes_checked and any(map(_has_line_break, batch.values())):
                self._check_quotes()
            if self._width > len(self.headings) and filled(batch[self._width - 1]).any():
                self._check_widths()
            yield batch

    def _parsed(self) -> Iterator[dict[int, pa.Array]]:
        if self._first is None:  # pyarrow takes a file without rows for a fault.
            return
        try:
            with self._file.stream() as stream, self._reader(stream, self._first.line - 1) as reader:
                for batch in map(_without_blank_rows, reader):
                    yield dict(enumerate(batch.columns))
        except (pa.ArrowInvalid, UnicodeError) as error:
            self._check_widths()  # pyarrow names no line, so look for the fault again.
            raise UserError(f"{self._file}: {error}") from None

    def _reader(self, stream: pa.NativeFile, skip: int) -> pyarrow.csv.CSVStreamingReader:
        names = [str(position) for position in range(self._width)]
        return pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(
                column_names=names,
                skip_rows=skip,
                encoding=self._encoding,
                block_size=_BLOCK_BYTES,
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "skip" if self._is_blank(row.text) else "error",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )

    def _is_blank(self, line: str) -> bool:
        return not line.replace(self._delimiter, "").replace('""', "").strip()

    def _check_widths(self) -> None:
        for row in map(self._checked, self._body()):
            if (extra := "".join(row.cells[len(self.headings) :])).strip():
                raise UserError(f"{self._place(row)}: the value {extra!r:.80} stands under no heading")

    def _check_quotes(self) -> None:
        """A stray quote turns the rows after it into one value, which a lenient parser does not notice."""
        self._quotes_checked = True
        reader, line = csv.reader(self._lines(), delimiter=self._delimiter, strict=True), 0
        while True:
            try:
                stray = self._holds_rows(next(reader))
            except csv.Error:
                stray = reader.line_num > line + 1
            except StopIteration:
                return
            if stray and line >= self._header.last_line:
                raise UserError(f"{self._name} {line + 1}: {OPEN_QUOTE}")
            line = reader.line_num

    def _holds_rows(self, cells: list[str]) -> bool:
        """Whether the row would be several whole rows that begin alike, but for its quotes."""
        lines = [line for line in self._delimiter.join(cells).splitlines() if line.strip()]
        if len(lines) < 2 or any(line.count(self._delimiter) != self._width - 1 for line in lines):
            return False
        starts = {shape(line.split(self._delimiter)[0]) for line in lines}
        return len(starts) == 1

    def _header_under(self, delimiter: str) -> Header | None:
        def readable() -> Iterator[Row]:
            with suppress(_OverlongError):  # Under the wrong delimiter, a quote may never close.
                yield from self._rows(delimiter)

        return Header.find(readable(), self._request)

    def _rows(self, delimiter: str | None = None) -> Iterator[Row]:
        reader, line = csv.reader(self._lines(), delimiter=delimiter or self._delimiter), 1
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield Row(line, reader.line_num, cells)
                line = reader.line_num + 1
        except csv.Error:
            raise _OverlongError(f"{self._name} {line}: a value runs on too long; is a quote open?") from None


def _common_width(headings: list[str], first: list[str]) -> int:
    """Some programs end the header with a delimiter, and others every row but the header."""
    shorter, longer = sorted([headings, first], key=len)
    return len(first) if len(longer) == len(shorter) + 1 and not longer[-1].strip() else len(headings)


def _has_line_break(column: pa.Array) -> bool:
    controls = np.frombuffer(column.buffers()[2] or b"", np.uint8).min(initial=255) <= ord("\r")
    return bool(controls and pc.any(pc.match_substring_regex(column, r"[\r\n]")).as_py())


def _without_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    kept = np.zeros(len(batch), bool)
    for column in batch.columns:
        kept |= filled(column)
        if kept.all():
            return batch
    return batch.filter(kept)
