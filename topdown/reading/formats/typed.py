"""Tables whose columns have types: Parquet, statistical packages' files and DataFrames."""

import codecs
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from topdown.common.errors import UserError
from topdown.geography.tree import flat
from topdown.reading.formats.tables import Batch, Codebook, File, Request, Table
from topdown.reading.formats.text import as_texts, cell_text, fold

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
_Series: TypeAlias = "pd.Series[Any]"


def _batch_rows(request: Request) -> int:
    return max(1, min(_BATCH_ROWS, _BATCH_VALUES // len(request.wanted)))


def _in_batches(columns: Mapping[int, _Series], rows: int, request: Request) -> Iterator[Batch]:
    step = _batch_rows(request)
    for start in range(0, rows, step):
        yield {position: _array(own.iloc[start : start + step]) for position, own in columns.items()}


class ParquetFile(Table):
    """Folders named `column=value` on its path supply columns that the file itself lacks."""

    def __init__(self, file: File, request: Request) -> None:
        self._source = file.seekable()
        stored = pq.read_schema(self._source).names
        pairs = (unquote(folder).partition("=") for folder in file.path.parent.parts if "=" in folder)
        self.folders = {
            key: "" if value == "__HIVE_DEFAULT_PARTITION__" else value
            for key, _, value in pairs
            if fold([key])[0] not in fold(stored)
        }
        super().__init__(request, str(file), [*stored, *self.folders])

    def batches(self) -> Iterator[Batch]:
        wanted = {position: self.headings[position] for position in self.found.values()}
        stored = sorted(set(wanted.values()) - set(self.folders))
        # Buffered reads, and none ahead, keep a huge row group out of memory.
        with pq.ParquetFile(self._source, buffer_size=1 << 20, pre_buffer=False) as parquet:
            for batch in parquet.iter_batches(_batch_rows(self.request), columns=stored, use_threads=False):
                yield {position: self._column(batch, heading) for position, heading in wanted.items()}

    def _column(self, batch: pa.RecordBatch, heading: str) -> pa.Array:
        if heading in self.folders:
            return pa.repeat(self.folders[heading], len(batch))
        field = batch.schema.field(heading)
        if isinstance(field.type, pa.BaseExtensionType) or b"ARROW:extension:name" in (field.metadata or {}):
            # Intervals and periods. Arrow knows their types only once it has converted one from pandas.
            pa.array(pd.arrays.IntervalArray.from_breaks([0]))
            stored = pa.record_batch([batch[heading]], schema=pa.schema([field]))
            schema = pa.ipc.read_schema(stored.schema.serialize())
            return _array(pa.ipc.read_record_batch(stored.serialize(), schema).to_pandas()[heading])
        return batch[heading].cast(pa.string()) if pa.types.is_string_view(field.type) else batch[heading]


class Frame(Table):
    """A DataFrame. The named levels of its index count as columns, and a header of several rows is tuples."""

    def __init__(self, frame: pd.DataFrame, request: Request, name: str) -> None:
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        self._frame = frame.reset_index(levels) if levels else frame
        labels = [each if isinstance(each, tuple) else (each,) for each in self._frame.columns]
        super().__init__(request, name, [" ".join(filter(None, map(cell_text, each))) for each in labels])

    def place(self, row: int) -> str:
        return f"{self.name}, iloc[{row}]"

    def batches(self) -> Iterator[Batch]:
        columns = {position: self._frame.iloc[:, position] for position in self.found.values()}
        return _in_batches(columns, len(self._frame), self.request)


class PackageFile(Table):
    """A file of Stata, SPSS or SAS. The wanted columns are held in memory, as codes."""

    def __init__(self, file: File, request: Request) -> None:
        self._file, self._about = file, _read_package(file, request, metadataonly=True)[1]
        super().__init__(request, str(file), [name or "" for name in self._about.column_names])
        self.codebooks = {name: self._codebook(self.headings[at]) for name, at in self.found.items()}

    def batches(self) -> Iterator[Batch]:
        wanted = {position: self.headings[position] for position in self.found.values()}
        frame, _ = _read_package(self._file, self.request, usecols=list(wanted.values()))
        if self._file.suffix == ".xpt":
            self._complete_transport(frame)
        kinds = self._about.readstat_variable_types
        columns = {position: _as_stored(frame.pop(name), kinds[name]) for position, name in wanted.items()}
        return _in_batches(columns, len(frame), self.request)

    def _codebook(self, heading: str) -> Codebook:
        text = cell_text if self._about.readstat_variable_types[heading] == "string" else _code_text
        labels = self._about.variable_value_labels.get(heading, {})
        missing = [(each["lo"], each["hi"]) for each in self._about.missing_ranges.get(heading, ())]
        return Codebook({text(code).strip(): str(label) for code, label in labels.items()}, missing)

    def _complete_transport(self, frame: pd.DataFrame) -> None:
        """pyreadstat reads half such a file, takes a second table for rows, and erases lettered codes."""
        with self._file.stream() as stream:
            content = stream.read()
        if content.count(b"HEADER RECORD*******MEMB") > 1:
            raise UserError(f"{self.name}: holds several tables. Save the one that is meant by itself")
        start = content.find(b"HEADER RECORD*******OBS") + _CARD
        stated = re.search(rb"! +([0-9]+) ", content[start - _CARD : start])  # Only version 8 counts rows.
        edges = np.cumsum([0, *(self._about.variable_storage_width[name] for name in self.headings)])
        rest = content[start + len(frame) * edges[-1] :]
        short = stated and start + int(stated[1]) * edges[-1] > len(content)
        if len(content) % _CARD or rest.strip() or short:
            raise UserError(f"{self.name}: is cut short, after {len(frame):,} rows. Copy it again")
        rows = np.ndarray((len(frame), edges[-1]), np.uint8, content, start)
        for name in frame.select_dtypes(exclude=["object", "string"]).columns:
            letters = rows[:, edges[self.headings.index(name)]]
            if (lettered := frame[name].isna() & (letters != ord("."))).any():
                frame[name] = frame[name].astype(object).mask(lettered, letters.astype(np.uint32).view("U1"))


def _read_package(file: File, request: Request, **options: Any) -> Any:
    import pyreadstat  # Most runs never need it.

    key, (program, function) = f"{request.key}.encoding", PACKAGES[file.suffix]
    if file.suffix != ".xpt":
        options["user_missing"] = True
    # Before version 14, Stata does not record an encoding.
    if encoding := request.file.encoding or ("utf-8" if file.suffix == ".dta" else None):
        name = codecs.lookup(encoding).name
        options["encoding"] = _ICONV.get(name, name.replace("_", "-"))
    try:
        return getattr(pyreadstat, function)(file.seekable(), **options)
    except (pyreadstat.PyreadstatError, pyreadstat.ReadstatError, *_OF_DAMAGE) as error:
        of_text = isinstance(error, UnicodeError) or re.search("encoding|character set", str(error))
        hint = f"Set {key} to the file's, such as cp1252" if of_text else "Is it damaged, or cut short?"
        raise UserError(f"{file}: cannot be read as a {program} file: {error}. {hint}") from None


def _code_text(code: object) -> str:
    """A code of a numeric column, as its program shows it. pyreadstat gives `.a` as a bare letter."""
    return f".{code}" if isinstance(code, str) else cell_text(code)


def _as_stored(column: _Series, kind: str) -> _Series:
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


def _array(series: _Series) -> pa.Array:
    try:
        array = flat(pa.array(series, from_pandas=True))
        kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
        if not isinstance(kind, pa.BaseExtensionType):
            return array.cast(pa.string()) if pa.types.is_string_view(kind) else array
    except (pa.ArrowException, OverflowError):  # Python objects of several types.
        pass
    hashable = series.map(cell_text, na_action="ignore") if series.dtype == object else series
    codes, values = pd.factorize(hashable)
    return pa.array([*map(cell_text, values), ""], pa.string()).take(codes % (len(values) + 1))
