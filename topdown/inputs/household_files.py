"""The persons' file and the households', each read into the numbers that the join needs of it.

Rows are set aside by the hash of their key, so that two large files can be joined a part at a time.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError
from topdown.common.runs import Key
from topdown.inputs.cells import CellReader, read_amounts, with_marks
from topdown.inputs.grids import Locator
from topdown.pipeline.model import Pipeline
from topdown.reading.chunks import Chunk, Condition, matching, read_table, table_name
from topdown.reading.columns import Column
from topdown.reading.fields import Where
from topdown.reading.formats.text import matches
from topdown.reading.ids import bare_digits, hashes, in_full, refuse_rounded
from topdown.reading.sources import Choice, TableFile

NO_AREA = -1
"""The `area` of every row of a file that has no columns for it."""
_PART_BITS = 7  # 128 parts, so that one part of a nation has under three million persons.
_PARTS = 1 << _PART_BITS
_ROWS_AT_ONCE = 100_000  # Smaller parts are joined together, while their keys fit the processor's cache.
_SEPARATOR = "\N{INFORMATION SEPARATOR ONE}"

_Fields = dict[str, NDArray[Any]]


class Columns(NamedTuple):
    """The column of each of some attributes, and of each of some sums."""

    attributes: Mapping[str, str] = {}
    sums: Mapping[str, str] = {}


@dataclass(frozen=True, eq=False)
class KeyedFile:
    """A table whose columns `key` name a household. What follows `own` is for the persons' file alone."""

    pipeline: Pipeline
    file: TableFile
    section: str
    key: Sequence[str]
    own: Columns
    of_head: Columns = field(default_factory=Columns)
    """What a household takes from its head."""
    counted: Mapping[str, Condition] = field(default_factory=dict)
    """For each derived count, whom it counts."""
    head_rows: Mapping[str, Choice] | None = None
    head_cells: Where | None = None
    """The head is known by the file's columns or, failing that, by the person's own attributes."""

    @property
    def name(self) -> str:
        return table_name(self.file.path, self.section)

    def set_aside(self, store: IO[bytes], index: Locator, needed: "Parts | None" = None) -> "Parts":
        """The file's rows. If only the keys of another table are `needed`, the others may hold anything."""
        parts, start = Parts(self, store), 0
        readers = [CellReader(self.pipeline, each.attributes) for each in (self.own, self.of_head)]
        for chunk in self._chunks():
            keys, codes = _keys([chunk.column(name, runs=True) for name in self.key])
            rows = start + np.arange(len(chunk))
            start += len(chunk)
            try:
                fields = self._fields(chunk, index, *readers)
            except UserError:  # Looking every key up would slow the usual file, whose rows are all valid.
                if needed is None:
                    raise
                if not (wanted := np.isin(hashes(keys), needed.key_hashes)[codes]).any():
                    continue
                fields = self._fields(chunk.only(wanted), index, *readers)
                codes, rows = codes[wanted], rows[wanted]
            parts.add(keys, codes, {"row": rows, **fields})
        for condition in self.counted.values():  # A slip would leave members uncounted, with no other sign.
            condition.check(self.file, self.section)
        return parts

    def _fields(self, chunk: Chunk, index: Locator, own: CellReader, of_head: CellReader) -> _Fields:
        """Each row's area, its part of the cell, its amounts, and what it adds to its household's record."""
        has_area = set(index.columns) <= chunk.arrays.keys()
        areas = np.full(len(chunk), index.positions(chunk) if has_area else NO_AREA, np.int32)
        fields: _Fields = {"area": areas, "cell": own.cells(chunk), "head": np.zeros(len(chunk), bool)}
        for name, column in {**self.own.sums, **self.of_head.sums}.items():
            fields[f"amount {name}"] = read_amounts(chunk.column(column), self.pipeline.sums[name])
        fields |= {f"count {name}": condition.met(chunk) for name, condition in self.counted.items()}
        if self.head_rows:
            fields["head"] = matching(chunk, self.head_rows)
        elif self.head_cells:
            fields["head"] = self.pipeline.cells.matches(self.head_cells, fields["cell"])
        if self.of_head.attributes:  # Only a head's value need be one of the attribute's.
            fields["head's cell"] = np.zeros(len(chunk), np.int64)
            if (heads := fields["head"]).any():
                fields["head's cell"][heads] = of_head.cells(chunk.only(heads))
        return fields

    def find(self, row: int) -> tuple[Chunk, int]:
        """A row's chunk and its position there. Keeping every row's place would cost more than the join."""
        for chunk in self._chunks():
            if row < len(chunk):
                return chunk, row
            row -= len(chunk)
        raise UserError(f"{self.name}: changed while it was being read")

    def _chunks(self) -> Iterator[Chunk]:
        assert self.pipeline.input
        amounts = [*self.own.sums.values(), *self.of_head.sums.values()]
        columns = [*self.key, *self.own.attributes.values(), *self.of_head.attributes.values(), *amounts]
        columns += [name for each in self.counted.values() for name in each.where] + [*(self.head_rows or ())]
        file, areas = with_marks(self.pipeline, self.file, columns), self.pipeline.input.area_columns
        return read_table(file, columns, self.section, optional=areas, numbers=amounts)


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a file, with their `keys` and their fields. The field `row` counts them through it."""

    file: KeyedFile
    keys: pa.Array
    fields: _Fields

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.fields[name]

    def only(self, kept: Bools) -> "Rows":
        fields = {name: values[kept] for name, values in self.fields.items()}
        return replace(self, keys=self.keys.filter(kept), fields=fields)

    def in_order(self, chosen: Bools) -> Ints:
        """The positions of the chosen rows, as they stand in the file."""
        return np.flatnonzero(chosen)[np.argsort(self["row"][chosen])]

    def place(self, position: int) -> str:
        chunk, at = self.file.find(int(self["row"][position]))
        return chunk.place(at)

    def error(self, position: int, cause: str, column: str | None = None) -> UserError:
        """An error that quotes a row's key, or another of its columns."""
        chunk, at = self.file.find(int(self["row"][position]))
        names = [column] if column else self.file.key
        quoted = ", ".join(f"{name} {chunk.column(name).text(at)!r:.80}" for name in names)
        return UserError(f"{chunk.place(at)}: {quoted} {cause}")

    def refuse(self, faulty: Bools, cause: str) -> None:
        if faulty.any():
            raise self.error(self.in_order(faulty)[0], cause)


class Parts:
    """A file's rows in a `store`, encrypted with a key that only this object holds."""

    def __init__(self, file: KeyedFile, store: IO[bytes]) -> None:
        self._file, self._store, self._key = file, store, Key()
        self._schema = pa.schema({"key": pa.string(), "row": pa.int64()})
        self._edges: list[list[int]] = []
        """For each chunk, where each of its parts starts in the store, and where the last one ends."""
        self.sizes = np.zeros(_PARTS, np.int64)

    def add(self, keys: pa.Array, codes: Ints, fields: _Fields) -> None:
        """Row `i` has the key `keys[codes[i]]`."""
        parts = (hashes(keys) >> np.uint64(64 - _PART_BITS)).astype(np.uint8)[codes]
        order, sizes = np.argsort(parts, kind="stable"), np.bincount(parts, minlength=_PARTS)
        ordered = {name: values[order] for name, values in fields.items()}
        batch = pa.record_batch({"key": keys.take(codes[order]), **ordered})
        edges = [self._store.seek(0, os.SEEK_END)]
        for start, stop in pairwise([0, *np.cumsum(sizes).tolist()]):
            self._store.write(self._key.seal(batch[start:stop].serialize().to_pybytes(), str(edges[-1])))
            edges.append(self._store.tell())
        self._schema = batch.schema
        self._edges.append(edges)
        self.sizes += sizes

    def read(self, parts: range) -> Rows:
        batches = []
        for edges in self._edges:
            self._store.seek(edges[parts.start])
            for start, stop in pairwise(edges[parts.start : parts.stop + 1]):
                content = self._key.open(self._store.read(stop - start), str(start))
                batches.append(pa.ipc.read_record_batch(pa.py_buffer(content), self._schema))
        table = pa.Table.from_batches(batches, self._schema)
        fields = {name: table[name].to_numpy() for name in table.column_names[1:]}
        return Rows(self._file, table["key"].combine_chunks(), fields)

    @cached_property
    def key_hashes(self) -> NDArray[np.uint64]:
        return np.concatenate([np.unique(hashes(self.read(parts).keys)) for parts in rounds(self)])


def rounds(*files: Parts) -> list[range]:
    """Runs of parts, each of which is small enough to be joined in memory."""
    before = np.cumsum(np.sum([file.sizes for file in files], axis=0))[:-1]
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
