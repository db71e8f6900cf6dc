"""Delimited text. pyarrow parses it; the csv module reads the header, and counts lines for messages."""

import csv
import io
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from topdown.common.errors import UserError
from topdown.inputs.columns import flags
from topdown.inputs.header import TITLE_ROWS, Request, check_title

_DELIMITERS = ",;\t|"
_BLOCK_BYTES = 1 << 22
_OPEN_QUOTE = "a quote opens here and takes in the rows below; close it or remove it"


class _Record(NamedTuple):
    line: int
    last_line: int
    cells: list[str]


class _Guess(NamedTuple):
    """The file's first records under one delimiter. `top[header]` has `named` of the wanted columns."""

    named: int
    delimiter: str
    top: list[_Record]
    header: int

    def merit(self) -> tuple[int, int]:
        return self.named, len(self.top[self.header].cells) if self.top else 0


class _OverlongError(UserError):
    """A value is longer than the csv module allows."""


class DelimitedFile:
    """A file of rows under a header. Rows are numbered from zero, leaving out the blank ones."""

    def __init__(self, path: Path, request: Request) -> None:
        self._path, self._request = path, request
        self._encoding = request.encoding or "utf-8"
        named, self._delimiter, top, number = max(map(self._guess, _DELIMITERS), key=_Guess.merit)
        if not top:
            raise UserError(f"{path}: no header is found; is the file empty, or a quote left open?")
        self._header = top[number]
        self.headings = self._header.cells
        if "\0" in "".join(self.headings) or (request.encoding and not named):
            raise self._wrong_encoding(f"{path}: no header is found in it as {self._encoding} text")
        self.found = request.locate(self.headings, self._place(self._header))
        for record in top[:number]:
            check_title(record.cells, self.found, self._at(record.line))

    def place(self, row: int) -> str:
        with closing(self._rows()) as rows:
            record = next(islice(rows, row, None), None)
        return self._place(record) if record else f"{self._path}, row {row + 1}"

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Every column, as text."""
        with closing(self._rows()) as rows:
            if next(rows, None) is None:  # pyarrow takes a file without rows for a fault.
                return
        start = 0
        try:
            with pa.input_stream(self._path) as stream, self._reader(stream) as reader:
                for batch in map(_without_blank_rows, reader):
                    self._check_quotes(batch, start)
                    yield batch
                    start += len(batch)
        except (pa.ArrowInvalid, UnicodeError) as error:
            raise self._explain(error) from None

    def _reader(self, stream: pa.NativeFile) -> pyarrow.csv.CSVStreamingReader:
        names = [str(position) for position in range(len(self.headings))]
        return pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(
                column_names=names,
                skip_rows=self._header.last_line,
                encoding=self._encoding,
                block_size=_BLOCK_BYTES,
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if self._filled(row.text) else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )

    def _filled(self, line: str) -> bool:
        return bool(line.replace(self._delimiter, "").replace('""', "").strip())

    def _check_quotes(self, batch: pa.RecordBatch, start: int) -> None:
        """A stray quote turns the rows after it into one value, which the parser cannot know is wrong."""
        for column in batch.columns:
            if len(column) and np.frombuffer(column.buffers()[2], np.uint8).min(initial=255) <= ord("\r"):
                broken = flags(pc.match_substring_regex(column, r"[\r\n]"))
                broken = broken & (
                    pc.count_substring(column, self._delimiter).to_numpy() >= batch.num_columns - 1
                )
                if broken.any():
                    raise UserError(f"{self.place(start + int(broken.argmax()))}: {_OPEN_QUOTE}")

    def _explain(self, error: Exception) -> UserError:
        """pyarrow names no line, so look for the fault again."""
        width = len(self.headings)
        for record in self._rows():
            if len(record.cells) != width:
                shown = self._delimiter.join(record.cells)
                cause = f"the header has {width} columns but this row has {len(record.cells)}: {shown!r:.80}"
                cause = _OPEN_QUOTE if record.last_line > record.line else cause
                return UserError(f"{self._at(record.line)}: {cause}")
        return UserError(f"{self._path}: {error}")

    def _guess(self, delimiter: str) -> _Guess:
        top: list[_Record] = []
        # The wrong delimiter can make one overlong value of a wide row.
        with closing(self._records(delimiter)) as records, suppress(_OverlongError):
            top.extend(islice(records, TITLE_ROWS + 1))
        named, header = self._request.best_row([record.cells for record in top[:TITLE_ROWS]])
        return _Guess(named, delimiter, top, header)

    def _rows(self) -> Generator[_Record, None, None]:
        return (record for record in self._records(self._delimiter) if record.line > self._header.line)

    def _records(self, delimiter: str) -> Generator[_Record, None, None]:
        reader = csv.reader(self._lines(), delimiter=delimiter)
        line = 1
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield _Record(line, reader.line_num, cells)
                line = reader.line_num + 1
        except csv.Error:
            raise _OverlongError(
                f"{self._at(line)}: a value runs on too long; is a quote left open?"
            ) from None

    def _lines(self) -> Iterator[str]:
        number = 1
        stream = pa.input_stream(self._path)
        with io.TextIOWrapper(stream, self._encoding, errors="surrogateescape", newline="") as text:
            try:
                for number, line in enumerate(text, 1):
                    line.encode()  # Fails on an escaped byte, now that its line is known.
                    yield line.removeprefix("\ufeff") if number == 1 else line
            except UnicodeError:
                raise self._wrong_encoding(f"{self._at(number)}: this is not {self._encoding} text") from None

    def _wrong_encoding(self, problem: str) -> UserError:
        key = f"{self._request.key}.encoding"
        return UserError(f"{problem}. Set {key} to the file's encoding, such as utf-8, cp1252 or utf-16")

    def _place(self, record: _Record) -> str:
        """The wrong one-byte encoding raises no error but garbles accents, so name it beside them."""
        if self._request.encoding and not "".join(record.cells).isascii():
            return f"{self._at(record.line)} (read as {self._encoding}, by {self._request.key}.encoding)"
        return self._at(record.line)

    def _at(self, line: int) -> str:
        return f"{self._path}, line {line}"


def _without_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    blank = np.ones(len(batch), bool)
    for column in batch.columns:
        blank &= flags(pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)))
        if not blank.any():
            return batch
    return batch.filter(~blank)
