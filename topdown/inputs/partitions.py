"""Rows set aside by the hash of a key, so that two large tables can be joined a part at a time."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from topdown.common.arrays import Bools, Ints
from topdown.common.runs import Key
from topdown.reading.columns import Column
from topdown.reading.formats.text import matches
from topdown.reading.ids import bare_digits, hashes, in_full, refuse_rounded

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

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.fields[name]

    def only(self, kept: Bools) -> "Keyed":
        return Keyed(self.keys.filter(kept), {name: values[kept] for name, values in self.fields.items()})


@dataclass(eq=False)
class Partitioned:
    """A table's rows in a `file`, encrypted with a key that only this object holds."""

    file: IO[bytes]
    sizes: Ints = field(default_factory=lambda: np.zeros(_PARTS, np.int64))
    """The rows in each part."""
    _key: Key = field(default_factory=Key)
    _schema: pa.Schema | None = None
    _edges: list[list[int]] = field(default_factory=list)
    """For each chunk, where each of its parts starts in the file, and where the last one ends."""

    def add(self, columns: Sequence[Column], fields: Fields) -> None:
        keys, codes = _keys(columns)
        parts = (hashes(keys) >> np.uint64(64 - _PART_BITS)).astype(np.uint8)[codes]
        order, own = np.argsort(parts, kind="stable"), np.bincount(parts, minlength=_PARTS)
        ordered = {name: values[order] for name, values in fields.items()}
        batch = pa.record_batch({"key": keys.take(codes[order]), "row": order + self.sizes.sum(), **ordered})
        edges = [self.file.tell()]
        for start, stop in pairwise([0, *np.cumsum(own).tolist()]):
            self.file.write(self._key.seal(batch[start:stop].serialize().to_pybytes(), str(edges[-1])))
            edges.append(self.file.tell())
        self._schema = batch.schema
        self._edges.append(edges)
        self.sizes += own

    def holds(self, columns: Sequence[Column]) -> Bools:
        """Whether the table has each row's key, or by a rare chance another with its hash."""
        keys, codes = _keys(columns)
        return np.isin(hashes(keys), self._hashes)[codes]

    @cached_property
    def _hashes(self) -> NDArray[np.uint64]:
        parts = (rows for parts in rounds(self) if (rows := self.read(parts)))
        return np.concatenate([np.zeros(0, np.uint64), *(np.unique(hashes(rows.keys)) for rows in parts)])

    def read(self, parts: range) -> Keyed | None:
        if not self.sizes.any():
            return None
        batches = []
        for edges in self._edges:
            self.file.seek(edges[parts.start])
            for start, stop in pairwise(edges[parts.start : parts.stop + 1]):
                content = self._key.open(self.file.read(stop - start), str(start))
                batches.append(pa.ipc.read_record_batch(pa.py_buffer(content), self._schema))
        table = pa.Table.from_batches(batches)
        fields = {name: table[name].to_numpy() for name in table.column_names[1:]}
        return Keyed(table["key"].combine_chunks(), fields)


@contextmanager
def partitioned(
    chunks: Iterable[tuple[Sequence[Column], Fields]], folder: Path | None
) -> Iterator[Partitioned]:
    """Set aside chunks, each the columns of a key and some fields, in a folder or else in memory.

    The file has no name, so it goes with the process even if that is killed.
    """
    with TemporaryFile(dir=folder) if folder else io.BytesIO() as file:
        table = Partitioned(file)
        for columns, fields in chunks:
            table.add(columns, fields)
        yield table


def rounds(*tables: Partitioned) -> list[range]:
    """Runs of parts, each of which is small enough to be joined in memory."""
    before = np.cumsum(np.sum([table.sizes for table in tables], axis=0))[:-1]
    cuts = 1 + np.flatnonzero(np.diff(before // _ROWS_AT_ONCE, prepend=0))
    return [range(start, stop) for start, stop in pairwise([0, *cuts.tolist(), _PARTS])]


def _keys(columns: Sequence[Column]) -> tuple[pa.Array, Ints]:
    """Some keys as text, and which of them each row has."""
    if len(columns) == 1:
        return _plain(columns[0]), columns[0].codes
    keys = pc.binary_join_element_wise(*(_plain(each).take(each.codes) for each in columns), _SEPARATOR)
    return keys, np.arange(len(keys))


def _plain(column: Column) -> pa.Array:
    """A spreadsheet may have made 007 into 7 or 7.0 in one of the two files, so all three are one key."""
    column.require()
    column.refuse(column.declared(), "is declared missing")
    texts = column.values
    if matches(texts.filter(pc.invert(pc.ascii_is_decimal(texts))), r"^[\pN\pP\p{Z}eE+]+$").any():
        column = in_full(column)
        refuse_rounded(column)
        texts = bare_digits(column)
    if pc.any(pc.starts_with(texts, "0")).as_py():
        texts = pc.if_else(pc.ascii_is_decimal(texts), pc.ascii_ltrim(texts, "0"), texts)
    return texts
