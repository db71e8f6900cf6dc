"""Tables whose columns have types: Parquet files and DataFrames. Only the wanted columns are read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from topdown.geography.ids import flat
from topdown.inputs.columns import float_text
from topdown.inputs.header import Request

_BATCH_ROWS = 1 << 19
_BATCH_VALUES = 1 << 23


def _batch_rows(request: Request) -> int:
    return max(1, min(_BATCH_ROWS, _BATCH_VALUES // len(request.columns)))


def _locate(request: Request, headings: list[str], place: str) -> dict[str, int]:
    found = request.locate(headings, place)
    for position in sorted(set(range(len(headings))) - set(found.values())):
        heading = headings[position]
        if not request.ignores(heading) and not heading.startswith("__index_level_"):  # pandas adds these.
            raise request.unread(heading, place)
    return found


class ParquetFile:
    """Folders named `column=value` on its path supply columns that the file itself lacks."""

    def __init__(self, path: Path, request: Request) -> None:
        self._path, self._request = path, request
        with pq.ParquetFile(path) as file:
            self.size, names = int(file.metadata.num_rows), file.schema_arrow.names
        pairs = (unquote(folder).partition("=") for folder in path.parent.parts if "=" in folder)
        self._constants = {
            key: "" if value == "__HIVE_DEFAULT_PARTITION__" else value
            for key, _, value in pairs
            if key not in names and key in request.columns
        }
        headings = [*names, *self._constants]
        self._headings = {name: headings[at] for name, at in _locate(request, headings, str(path)).items()}

    def place(self, row: int) -> str:
        return f"{self._path}, row {row + 1}"

    def columns(self) -> Iterator[dict[str, pa.Array]]:
        stored = sorted(set(self._headings.values()) - set(self._constants))
        # Buffered reads, and none ahead, keep a huge row group out of memory.
        with pq.ParquetFile(self._path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(_batch_rows(self._request), columns=stored, use_threads=False):
                yield {
                    name: batch[heading]
                    if heading in stored
                    else pa.repeat(self._constants[heading], len(batch))
                    for name, heading in self._headings.items()
                }


class Frame:
    """A DataFrame. The named levels of its index count as columns."""

    def __init__(self, frame: pd.DataFrame, request: Request) -> None:
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        self._frame, self._request = frame.reset_index(levels) if levels else frame, request
        self._name, self.size = f"the {request.key} DataFrame", len(frame)
        self._found = _locate(request, list(map(str, self._frame.columns)), self._name)

    def place(self, row: int) -> str:
        return f"{self._name}, iloc[{row}]"

    def columns(self) -> Iterator[dict[str, pa.Array]]:
        step = _batch_rows(self._request)
        for start in range(0, self.size, step):
            rows = self._frame.iloc[start : start + step]
            yield {name: _array(rows.iloc[:, position]) for name, position in self._found.items()}


def _array(series: "pd.Series[Any]") -> pa.Array:
    try:
        return flat(pa.array(series, from_pandas=True))
    except (pa.ArrowException, OverflowError):  # Python objects of several types.
        texts = [float_text(value) if isinstance(value, float) else str(value) for value in series]
        return pa.array(texts, pa.string(), mask=series.isna().to_numpy())
