"""Rows set aside by the hash of a key, so that two large tables can be joined a part at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from topdown.common.arrays import Ints
from topdown.common.files import owner_only
from topdown.common.scratch import READING
from topdown.inputs.columns import Column
from topdown.inputs.index import hashes

_PART_BITS = 7  # 128 parts, so that one part of a nation has under three million persons.
_PARTS = 1 << _PART_BITS
_ROWS_AT_ONCE = 100_000  # Smaller parts are joined together, while their keys fit the processor's cache.
_SEPARATOR = "\N{INFORMATION SEPARATOR ONE}"

Fields = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Keyed:
    """Rows with their `keys`, and numbers for each. The field `row` counts them through their table."""

    keys: pa.Array
    fields: Fields

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, field: str) -> NDArray[Any]:
        return self.fields[field]


@dataclass(frozen=True, eq=False)
class Partitioned:
    """A table's rows. Part `p` of chunk `c` is batch `c * _PARTS + p` of the `file`, if there are any."""

    file: pa.ipc.RecordBatchFileReader | None
    sizes: Ints
    """The rows in each part."""

    def read(self, parts: range) -> Keyed | None:
        if self.file is None:
            return None
        starts = range(0, self.file.num_record_batches, _PARTS)
        batches = [self.file.get_batch(start + part) for start in starts for part in parts]
        table = pa.Table.from_batches(batches)
        fields = {name: table[name].to_numpy() for name in table.column_names[1:]}
        return Keyed(table["key"].combine_chunks(), fields)


@contextmanager
def partitioned(
    chunks: Iterable[tuple[Sequence[Column], Fields]], path: Path | None
) -> Iterator[Partitioned]:
    """Set aside chunks, each the columns of a key and some fields, in a new file or else in memory."""
    try:
        sink = pa.OSFile(str(owner_only(path)), "wb") if path else pa.BufferOutputStream()
        with sink:
            sizes = _write(chunks, sink)
        with pa.OSFile(str(path)) if path else pa.BufferReader(sink.getvalue()) as source:
            yield Partitioned(pa.ipc.open_file(source, options=READING) if sizes.any() else None, sizes)
    finally:
        if path:
            path.unlink(missing_ok=True)


def rounds(*tables: Partitioned) -> list[range]:
    """Runs of parts, each of which is small enough to be joined in memory."""
    before = np.cumsum(np.sum([table.sizes for table in tables], axis=0))[:-1]
    cuts = 1 + np.flatnonzero(np.diff(before // _ROWS_AT_ONCE, prepend=0))
    return [range(start, stop) for start, stop in pairwise([0, *cuts.tolist(), _PARTS])]


def _write(chunks: Iterable[tuple[Sequence[Column], Fields]], sink: pa.NativeFile) -> Ints:
    sizes, writer = np.zeros(_PARTS, np.int64), None
    for columns, fields in chunks:
        keys, codes = _keys(columns)
        parts = (hashes(keys) >> np.uint64(64 - _PART_BITS)).astype(np.uint8)[codes]
        order, own = np.argsort(parts, kind="stable"), np.bincount(parts, minlength=_PARTS)
        ordered = {name: field[order] for name, field in fields.items()}
        batch = pa.record_batch({"key": keys.take(codes[order]), "row": order + sizes.sum(), **ordered})
        writer = writer or pa.ipc.new_file(sink, batch.schema)
        for start, stop in pairwise([0, *np.cumsum(own).tolist()]):
            writer.write(batch[start:stop])
        sizes += own
    if writer:
        writer.close()
    return sizes


def _keys(columns: Sequence[Column]) -> tuple[pa.Array, Ints]:
    """Some keys as text, and which of them each row has."""
    if len(columns) == 1:
        return _plain(columns[0]), columns[0].codes
    keys = pc.binary_join_element_wise(*(_plain(each).take(each.codes) for each in columns), _SEPARATOR)
    return keys, np.arange(len(keys))


def _plain(column: Column) -> pa.Array:
    """A spreadsheet may have made 007 into 7 or 7.0 in one of the two files, so all three are one key."""
    column.require()
    texts = column.values
    if pc.any(pc.ends_with(texts, ".0")).as_py():
        texts = pc.replace_substring_regex(texts, r"^([0-9]+)\.0$", r"\1")
    if pc.any(pc.starts_with(texts, "0")).as_py():
        texts = pc.if_else(pc.ascii_is_decimal(texts), pc.ascii_ltrim(texts, "0"), texts)
    return texts
