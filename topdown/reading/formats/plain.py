"""Tables in plain text: delimited, or with columns of a fixed width."""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.csv

from topdown.common import limits
from topdown.common.errors import UserError
from topdown.reading.formats.tables import Batch, File, Header, Request, Row, TitledTable, find_header
from topdown.reading.formats.text import filled, matches, shape

_OPEN_QUOTE = "a quote opens here and takes in the rows below; close it or remove it"
_BATCH_VALUES = 1 << 18  # Held as Python objects at once.
_DELIMITERS = ",;\t|"
_BLOCK_BYTES = limits.LINE
_Reader = Callable[[], Iterator[Row]]
_R_FILES = {".rda", ".rdata", ".rds"}
_TAR_MARK = slice(257, 262)
_RENAME, _CONVERT = "End its name in", "Save the table as CSV or Parquet"
_SIGNATURES = {
    b"PK\x03\x04": f"a zip archive or a workbook. {_RENAME} .zip, .xlsx or .ods",
    b"\x1f\x8b": f"compressed with gzip. {_RENAME} .gz",
    b"BZh91": f"compressed with bzip2. {_RENAME} .bz2",
    b"\x28\xb5\x2f\xfd": f"compressed with Zstandard. {_RENAME} .zst",
    b"PAR1\x15": f"a Parquet file. {_RENAME} .parquet",
    b"\xd0\xcf\x11\xe0": f"an old or encrypted Office file. {_RENAME} .xls if it is an Excel 97 workbook",
    b"<stata_dta>": f"a Stata file. {_RENAME} .dta",
    b"$FL2@": f"an SPSS file. {_RENAME} .sav",
    bytes(12) + b"\xc2\xea\x81\x60": f"a SAS file. {_RENAME} .sas7bdat",
    b"HEADER RECORD*": f"a SAS transport file. {_RENAME} .xpt",
    b"\xfd7zXZ": "compressed with xz. Unpack it",
    b"7z\xbc\xaf": "a 7-Zip archive. Unpack it",
    b"Rar!\x1a": "a RAR archive. Unpack it",
    b"%PDF-": f"a PDF document. {_CONVERT}",
    b"SQLite format 3": f"an SQLite database. {_CONVERT}",
    b"\x00\x01\x00\x00Standard": f"an Access database. {_CONVERT}",
    b"ARROW1\x00": f"an Arrow or Feather file. {_CONVERT}",
    b"\x00\x00\x27\x0a": f"a shapefile. {_CONVERT}",
    b"\x03": f"a dBase file. {_CONVERT}",
    b"<?xml": f"an XML document. {_CONVERT}",
    b'{"': f"a JSON document. {_CONVERT}",
    b'[{"': f"a JSON document. {_CONVERT}",
}
"""How files begin that are taken for text because of their names, and what to tell the user."""


def text_file(file: File, request: Request) -> "TextFile":
    _require_text(file)
    if not request.file.positions:
        return DelimitedFile(file, request)
    header = Header(list(request.file.positions), last_line=request.file.skip.above)
    return TextFile(file, request, f"{request.key}.positions", header, partial(_cut, file, request))


def _require_text(file: File) -> None:
    """Refuse a file that is plainly in another format, for which no encoding would help."""
    problem = f"{file}: this is not a text table"
    if file.suffix in _R_FILES:  # They are compressed, so their first bytes would mislead.
        raise UserError(f"{problem}, but an R data file. {_CONVERT}")
    with file.stream() as stream:
        start = stream.read(_TAR_MARK.stop)
    if start[_TAR_MARK] == b"ustar":
        raise UserError(f"{problem}, but a tar archive. Unpack it")
    for signature in filter(start.startswith, _SIGNATURES):
        raise UserError(f"{problem}, but {_SIGNATURES[signature]}")
    if bytes(8) in start.partition(b"\n")[0]:  # No encoding of text has so many zeros in a row.
        raise UserError(f"{problem}, nor a format that is read. {_CONVERT}")


def _lines(file: File, request: Request) -> Iterator[str]:
    number, encoding = 1, request.file.encoding or "utf-8"
    with io.TextIOWrapper(file.stream(), encoding, errors="surrogateescape", newline="") as text:
        try:
            while line := text.readline(limits.LINE):
                if len(line) == limits.LINE:
                    raise UserError(f"{file}, line {number}: over the limit of {limits.LINE:,} characters")
                line.encode()  # Fails on an escaped byte, now that its line is known.
                yield line.removeprefix("\ufeff") if number == 1 else line
                number += 1
        except UnicodeError:
            raise _wrong_encoding(f"{file}, line {number}: this is not", request) from None


def _wrong_encoding(problem: str, request: Request) -> UserError:
    hint = f"Set {request.key}.encoding to the file's encoding, such as utf-8, cp1252 or utf-16"
    return UserError(f"{problem} {request.file.encoding or 'utf-8'} text. {hint}")


def _encoding_hint(cells: list[str], request: Request) -> str:
    """The wrong one-byte encoding raises no error but garbles accents, so name it beside them."""
    doubtful = request.file.encoding and not "".join(cells).isascii()
    return f" (read as {request.file.encoding}, by {request.key}.encoding)" if doubtful else ""


def _cut(file: File, request: Request) -> Iterator[Row]:
    spans = [slice(first - 1, last) for first, last in request.file.positions.values()]
    for number, line in enumerate(_lines(file, request), 1):
        if not line.isspace():
            yield Row(number, number, [line[span] for span in spans], len(line.rstrip("\r\n")))


class _OverlongError(UserError):
    """A value is longer than the csv module allows."""


def _split(file: File, request: Request, delimiter: str) -> Iterator[Row]:
    reader, line = csv.reader(_lines(file, request), delimiter=delimiter), 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Row(line, reader.line_num, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise _OverlongError(f"{file}, line {line}: a value runs on too long; is a quote open?") from None


class TextFile(TitledTable):
    """`rows` reads the file anew, without its blank rows. Those of the table must be like its first."""

    def __init__(self, file: File, request: Request, name: str, header: Header, rows: _Reader) -> None:
        super().__init__(request, name, header, f"{file}, line")
        self._file, self._rows, self._width = file, rows, len(self.headings)
        self._first = next(self._body(rows()), None)

    def place(self, row: int) -> str:
        found = next(islice(self._body(self._rows()), row, None), None)
        return self._place(found) if found else f"{self._file}, row {row + 1}"

    def batches(self) -> Iterator[Batch]:
        rows = self._checked_rows()
        while batch := list(islice(rows, _BATCH_VALUES // self._width + 1)):
            yield self._batch(batch)

    def _place(self, row: Row, hint: str = "") -> str:
        return super()._place(row, _encoding_hint(row.cells, self.request))

    def _checked_rows(self) -> Iterator[Row]:
        key, columns = self.request.key, len(self.headings)
        for row in self._body(self._rows()):
            first = self._first or row
            if len(row.cells) != self._width:
                cause = f"the header has {columns} columns but this row has {len(row.cells)}"
                if self._width != columns:
                    cause += f", and the first has {self._width}"
                cause = _OPEN_QUOTE if row.last_line > row.line else f"{cause}: {row.cells!r:.80}"
                raise UserError(f"{self._place(row)}: {cause}")
            if self._width > columns and (extra := row.cells[-1]).strip():
                raise UserError(f"{self._place(row)}: the value {extra!r:.80} stands under no heading")
            if row.length != first.length and "ragged_lines" not in self.request.file.intended:
                raise UserError(
                    f"{self._place(row)}: has {row.length} characters, and line {first.line} has "
                    f"{first.length}, so it is cut short or its columns are shifted. If {key}.positions "
                    f"count bytes, which an accent has several of, set {key}.encoding to latin-1. If lines "
                    f"only lack their last spaces, add ragged_lines to {key}.intended"
                )
            yield row


class DelimitedFile(TextFile):
    """The delimiter is the one under which a header has the most of the wanted columns."""

    def __init__(self, file: File, request: Request) -> None:
        def readable(delimiter: str) -> Iterator[Row]:
            with suppress(_OverlongError):  # Under the wrong delimiter, a quote may never close.
                yield from _split(file, request, delimiter)

        csv.field_size_limit(max(csv.field_size_limit(), limits.LINE))  # An area's boundary may be a value.
        headers = {each: header for each in _DELIMITERS if (header := find_header(readable(each), request))}
        if not headers:
            raise UserError(f"{file}: no header is found; is the file empty, or a quote left open?")
        self._delimiter = min(headers, key=lambda each: (headers[each].missing, -len(headers[each].headings)))
        header = headers[self._delimiter]
        text = "".join(header.headings)
        garbled = "\0" in text or (request.file.encoding and not any(map(str.isascii, text)))
        if garbled and header.missing == len(request.wanted):
            raise _wrong_encoding(f"{file}: no header is found in it as", request)
        name = f"{file}, line {header.line}{_encoding_hint(request.wanted, request)}"
        super().__init__(file, request, name, header, partial(_split, file, request, self._delimiter))
        # Some programs end the header with a delimiter, and others every row but the header.
        first = self._first.cells if self._first else self.headings
        shorter, longer = sorted([self.headings, first], key=len)
        if len(longer) == len(shorter) + 1 and not longer[-1].strip():
            self._width = len(first)
            self.headings = self.headings[: self._width]

    def batches(self) -> Iterator[Batch]:
        """pyarrow cannot stop short of the end, so it leaves a table with notes below to the csv module."""
        quotes_checked = False
        for batch in super().batches() if self.request.file.skip.below else self._parsed():
            if not quotes_checked and any(map(_has_line_break, batch.values())):
                self._check_quotes()
                quotes_checked = True
            yield batch

    def _parsed(self) -> Iterator[Batch]:
        if self._first is None:  # pyarrow takes a file without rows for a fault.
            return
        names = [str(position) for position in range(self._width)]
        reading = pyarrow.csv.ReadOptions(
            column_names=names,
            skip_rows=self._first.line - 1,
            encoding=self.request.file.encoding or "utf-8",
            block_size=_BLOCK_BYTES,
            use_threads=False,
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self._delimiter, newlines_in_values=True, invalid_row_handler=self._skip_if_blank
        )
        types = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        try:
            with self._file.stream() as stream, pyarrow.csv.open_csv(stream, reading, parsing, types) as rows:
                for batch in map(_without_blank_rows, rows):
                    if self._width > len(self.headings) and filled(batch.columns[-1]).any():
                        self._check_rows()
                    yield dict(enumerate(batch.columns))
        except (pa.ArrowInvalid, UnicodeError) as error:
            self._check_rows()
            raise UserError(f"{self._file}: {error}") from None

    def _skip_if_blank(self, row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.replace(self._delimiter, "").replace('""', "").strip() else "skip"

    def _check_rows(self) -> None:
        """pyarrow names no line, so a fault that it meets is looked for again."""
        for _ in self._checked_rows():
            pass

    def _check_quotes(self) -> None:
        """A stray quote turns the rows after it into one value, which a lenient parser does not notice."""
        reader, line = csv.reader(_lines(self._file, self.request), delimiter=self._delimiter, strict=True), 0
        while True:
            try:
                stray = self._holds_rows(next(reader))
            except csv.Error:
                stray = reader.line_num > line + 1
            except StopIteration:
                return
            if stray and line >= self._header.last_line:
                raise UserError(f"{self._prefix} {line + 1}: {_OPEN_QUOTE}")
            line = reader.line_num

    def _holds_rows(self, cells: list[str]) -> bool:
        """Whether the row would be several whole rows that begin alike, but for its quotes."""
        lines = self._delimiter.join(cells).splitlines()
        rows = [line.split(self._delimiter) for line in lines if line.strip()]
        whole = len(rows) > 1 and all(len(row) == self._width for row in rows)
        return whole and len({shape(row[0]) for row in rows}) == 1


def _has_line_break(column: pa.Array) -> bool:
    controls = np.frombuffer(column.buffers()[2] or b"", np.uint8).min(initial=255) <= ord("\r")
    return bool(controls and matches(column, r"[\r\n]").any())


def _without_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    kept = np.zeros(len(batch), bool)
    for column in batch.columns:
        kept |= filled(column)
        if kept.all():
            return batch
    return batch.filter(kept)
