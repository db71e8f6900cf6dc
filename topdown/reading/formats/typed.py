"""Tables whose columns have types: Parquet, statistical packages' files and DataFrames."""

import codecs
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from topdown.common.arrays import Bools
from topdown.common.errors import UserError
from topdown.geography.tree import flat
from topdown.reading.formats.header import Request
from topdown.reading.formats.paths import File
from topdown.reading.formats.text import among, as_texts, cell_text, fold, matches

PARQUET = {".parquet", ".parq", ".pq"}
PACKAGES = {
    ".dta": ("Stata", "read_dta"),
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".xpt": ("SAS transport", "read_xport"),
}
"""The program that writes each suffix, and pyreadstat's function for it."""

_ICONV = {"mac-roman": "macintosh", "utf-8-sig": "utf-8"}
"""The encodings that pyreadstat knows by another name than Python's own."""
_OF_DAMAGE = ValueError, TypeError, OverflowError  # What pyreadstat lets through from a damaged file.
_CARD = 80  # A transport file is made of records of so many bytes.
_BATCH_ROWS = 1 << 19
_BATCH_VALUES = 1 << 23


def _batch_rows(request: Request) -> int:
    return max(1, min(_BATCH_ROWS, _BATCH_VALUES // len(request.wanted)))


class ParquetFile:
    """Folders named `column=value` on its path supply columns that the file itself lacks."""

    def __init__(self, file: File, request: Request) -> None:
        self._file, self._request, self._source = file, request, file.seekable()
        with pq.ParquetFile(self._source) as parquet:
            self._stored = parquet.schema_arrow.names
        pairs = (unquote(folder).partition("=") for folder in file.path.parent.parts if "=" in folder)
        self.constants = {
            key: "" if value == "__HIVE_DEFAULT_PARTITION__" else value
            for key, _, value in pairs
            if fold([key])[0] not in fold(self._stored)
        }
        self.headings = [*self._stored, *self.constants]
        self.found = request.locate(self.headings, str(file))

    def place(self, row: int) -> str:
        return f"{self._file}, row {row + 1}"

    def batches(self) -> Iterator[dict[int, pa.Array]]:
        wanted = {position: self.headings[position] for position in self.found.values()}
        stored = sorted(set(wanted.values()) - set(self.constants))
        # Buffered reads, and none ahead, keep a huge row group out of memory.
        with pq.ParquetFile(self._source, buffer_size=1 << 20, pre_buffer=False) as parquet:
            for batch in parquet.iter_batches(_batch_rows(self._request), columns=stored, use_threads=False):
                yield {position: self._column(batch, heading) for position, heading in wanted.items()}

    def _column(self, batch: pa.RecordBatch, heading: str) -> pa.Array:
        if heading in self.constants:
            return pa.repeat(self.constants[heading], len(batch))
        field = batch.schema.field(heading)
        if isinstance(field.type, pa.BaseExtensionType) or b"ARROW:extension:name" in (field.metadata or {}):
            return _array(_as_pandas_wrote(batch, heading))
        return batch[heading].cast(pa.string()) if pa.types.is_string_view(field.type) else batch[heading]


class Frame:
    """A DataFrame. The named levels of its index count as columns."""

    def __init__(self, frame: pd.DataFrame, request: Request, name: str) -> None:
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        self._frame = frame.reset_index(levels) if levels else frame
        self._request, self._name = request, name
        self.headings = list(map(_heading, self._frame.columns))
        self.found = request.locate(self.headings, name)

    def place(self, row: int) -> str:
        return f"{self._name}, iloc[{row}]"

    def batches(self) -> Iterator[dict[int, pa.Array]]:
        return _frame_batches(self._frame, {at: at for at in self.found.values()}, self._request)


@dataclass(frozen=True)
class Codebook:
    """What a statistical package's file says of one column."""

    labels: Mapping[str, str]
    missing: Sequence[tuple[Any, Any]]
    """The first and the last of each range of codes that are declared missing."""

    def is_missing(self, codes: pa.Array) -> Bools:
        """Lettered codes such as `.a` are missing too."""
        missing = matches(codes, r"^\.[a-zA-Z_]$")
        for first, last in self.missing:
            if isinstance(first, int | float):
                numbers = pd.to_numeric(codes.to_pandas(), errors="coerce").to_numpy(float)
                missing = missing | ((first <= numbers) & (numbers <= last))
            else:
                missing = missing | among(codes, [cell_text(first)])
        return missing


class PackageFile:
    """A file of Stata, SPSS or SAS. The wanted columns are held in memory, as codes."""

    def __init__(self, file: File, request: Request) -> None:
        self._file, self._request = file, request
        about = self._read(metadataonly=True)[1]
        self.headings = [name or "" for name in about.column_names]
        self.found = request.locate(self.headings, str(file))
        self.codebooks = {name: _codebook(about, self.headings[at]) for name, at in self.found.items()}

    def place(self, row: int) -> str:
        return f"{self._file}, row {row + 1}"

    def batches(self) -> Iterator[dict[int, pa.Array]]:
        positions = sorted(set(self.found.values()))
        frame, about = self._read(usecols=[self.headings[at] for at in positions])
        if self._file.suffix == ".xpt":
            self._complete_transport(frame)
        for name in frame:
            frame[name] = _as_stored(frame[name], about.readstat_variable_types[name])
        return _frame_batches(frame, {at: own for own, at in enumerate(positions)}, self._request)

    def _complete_transport(self, frame: pd.DataFrame) -> None:
        """pyreadstat reads half such a file, takes a second table for rows, and erases lettered codes."""
        source, about = self._file.seekable(), self._read(metadataonly=True)[1]
        content = source.read_bytes() if isinstance(source, Path) else source.read()
        if content.count(b"HEADER RECORD*******MEMB") > 1:
            raise UserError(f"{self._file}: holds several tables. Save the one that is meant by itself")
        start = content.find(b"HEADER RECORD*******OBS") + _CARD
        stated = re.search(
            rb"! +([0-9]+) ", content[start - _CARD : start]
        )  # Only version 8 counts its rows.
        edges = np.cumsum([0, *(about.variable_storage_width[name] for name in self.headings)])
        rest = content[start + len(frame) * edges[-1] :]
        short = stated and start + int(stated[1]) * edges[-1] > len(content)
        if len(content) % _CARD or rest.strip() or short:
            raise UserError(f"{self._file}: is cut short, after {len(frame):,} rows. Copy it again")
        rows = np.ndarray((len(frame), edges[-1]), np.uint8, content, start)
        for name in frame.select_dtypes(exclude=["object", "string"]):
            letters = rows[:, edges[self.headings.index(name)]]
            if (lettered := frame[name].isna() & (letters != ord("."))).any():
                frame[name] = frame[name].astype(object).mask(lettered, letters.astype(np.uint32).view("U1"))

    def _read(self, **options: Any) -> Any:
        import pyreadstat  # Most runs never need it.

        file, key = self._file, f"{self._request.key}.encoding"
        program, function = PACKAGES[file.suffix]
        if file.suffix != ".xpt":
            options["user_missing"] = True
        # Before version 14, Stata does not record an encoding.
        if encoding := self._request.file.encoding or ("utf-8" if file.suffix == ".dta" else None):
            name = codecs.lookup(encoding).name
            options["encoding"] = _ICONV.get(name, name.replace("_", "-"))
        try:
            return getattr(pyreadstat, function)(file.seekable(), **options)
        except (pyreadstat.PyreadstatError, pyreadstat.ReadstatError, *_OF_DAMAGE) as error:
            of_text = isinstance(error, UnicodeError) or re.search("encoding|character set", str(error))
            hint = f"Set {key} to the file's, such as cp1252" if of_text else "Is it damaged, or cut short?"
            raise UserError(f"{file}: cannot be read as a {program} file: {error}. {hint}") from None


def _codebook(about: Any, heading: str) -> Codebook:
    text = cell_text if about.readstat_variable_types[heading] == "string" else _code_text
    labels = about.variable_value_labels.get(heading, {})
    return Codebook(
        {text(code).strip(): str(label) for code, label in labels.items()},
        [(each["lo"], each["hi"]) for each in about.missing_ranges.get(heading, ())],
    )


def _code_text(code: object) -> str:
    """A code of a numeric column, as its program shows it. pyreadstat gives `.a` as a bare letter."""
    return f".{code}" if isinstance(code, str) else cell_text(code)


def _as_stored(column: "pd.Series[Any]", kind: str) -> "pd.Series[Any]":
    """The column as its program shows it, and so as text if it has lettered codes among its numbers.

    Stata's 32-bit 0.7 arrives as 0.69999999, which would fall below a break at 0.7.
    """
    if kind == "string" or column.dtype.kind != "O":
        return column.astype("float32") if kind == "float" and column.dtype.kind == "f" else column
    lettered = np.array([isinstance(each, str) for each in column], bool)
    others = _array(column[~lettered])
    if kind == "float" and pa.types.is_floating(others.type):
        others = others.cast(pa.float32())
    texts = np.empty(len(column), object)
    texts[lettered] = list(map(_code_text, column[lettered]))
    texts[~lettered] = as_texts(others).to_pylist()
    return pd.Series(texts)


def _frame_batches(
    frame: pd.DataFrame, own: dict[int, int], request: Request
) -> Iterator[dict[int, pa.Array]]:
    """`own` maps the position of each wanted column in the table to its position in the frame."""
    step = _batch_rows(request)
    for start in range(0, len(frame), step):
        yield {position: _array(frame.iloc[start : start + step, at]) for position, at in own.items()}


def _heading(label: object) -> str:
    """A header of several rows is a tuple."""
    return " ".join(filter(None, map(cell_text, label))) if isinstance(label, tuple) else cell_text(label)


def _as_pandas_wrote(batch: pa.RecordBatch, heading: str) -> "pd.Series[Any]":
    """Intervals and periods. Arrow knows their types only once it has converted one from pandas."""
    pa.array(pd.arrays.IntervalArray.from_breaks([0]))
    stored = pa.record_batch([batch[heading]], schema=pa.schema([batch.schema.field(heading)]))
    typed = pa.ipc.read_record_batch(stored.serialize(), pa.ipc.read_schema(stored.schema.serialize()))
    series: pd.Series[Any] = typed.to_pandas()[heading]
    return series


def _array(series: "pd.Series[Any]") -> pa.Array:
    try:
        array = flat(pa.array(series, from_pandas=True))
        kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
        if not isinstance(kind, pa.BaseExtensionType):
            return array.cast(pa.string()) if pa.types.is_string_view(kind) else array
    except (pa.ArrowException, OverflowError):  # Python objects of several types.
        pass
    codes, values = pd.factorize(
        series.map(cell_text, na_action="ignore") if series.dtype == object else series
    )
    return pa.array([*map(cell_text, values), ""], pa.string()).take(codes % (len(values) + 1))
