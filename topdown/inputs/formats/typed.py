"""Tables whose columns have types: Parquet, statistical packages' files and DataFrames."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from topdown.common.errors import UserError
from topdown.geography.tree import flat
from topdown.inputs.formats.header import Request
from topdown.inputs.formats.paths import File
from topdown.inputs.formats.text import cell_text, fold

PARQUET = {".parquet", ".parq", ".pq"}
PACKAGES = {
    ".dta": ("Stata", "read_dta"),
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".xpt": ("SAS transport", "read_xport"),
}
"""The program that writes each suffix, and pyreadstat's function for it."""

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


class PackageFile:
    """A file of Stata, SPSS or SAS. The wanted columns are held in memory, as codes with their labels."""

    def __init__(self, file: File, request: Request) -> None:
        self._file, self._request = file, request
        about = self._read(metadataonly=True)[1]
        self.headings = list(about.column_names)
        self.found = request.locate(self.headings, str(file))
        self.labels = {
            name: {cell_text(code): str(label) for code, label in labels.items()}
            for name, at in self.found.items()
            if (labels := about.variable_value_labels.get(self.headings[at]))
        }

    def place(self, row: int) -> str:
        return f"{self._file}, row {row + 1}"

    def batches(self) -> Iterator[dict[int, pa.Array]]:
        positions = sorted(set(self.found.values()))
        frame, about = self._read(usecols=[self.headings[at] for at in positions])
        # Stata's 32-bit 0.7 arrives as 0.69999999, which would fall below a break at 0.7.
        frame = frame.astype(
            {name: "float32" for name in frame if about.readstat_variable_types[name] == "float"}
        )
        return _frame_batches(frame, {at: own for own, at in enumerate(positions)}, self._request)

    def _read(self, **options: Any) -> Any:
        import pyreadstat  # Most runs never need it.

        program, function = PACKAGES[self._file.suffix]
        try:
            read = getattr(pyreadstat, function)
            return read(self._file.seekable(), encoding=self._request.file.encoding, **options)
        except (pyreadstat.PyreadstatError, pyreadstat.ReadstatError, UnicodeError) as error:
            raise UserError(f"{self._file}: cannot be read as a {program} file: {error}") from None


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
