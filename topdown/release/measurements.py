"""A batch's noisy answers as a part.

The full layout has a value for every entry. It serves sums, and counts in format version 1. Later versions
leave out the counts that public rules make zero, and each row says in `entries` which it holds, as in
"0-251,504-755". Their rows come query after query, as they are drawn.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from topdown.common.arrays import Floats, Ints
from topdown.common.errors import CheckError
from topdown.geography.batches import Areas
from topdown.pipeline import zeros
from topdown.pipeline.budget import variances
from topdown.pipeline.design import Design
from topdown.postprocess.compiled import compiled
from topdown.privacy.proposal import Draw
from topdown.release.manifest import FORMAT_VERSION
from topdown.release.parts import encode_answers, encode_rows, lists_of, read_answers

_VALUES_AT_ONCE = 2**18
"""Parquet's lists are decoded twice as fast in pieces that stay in the processor's cache."""


class _Entries(NamedTuple):
    """The entries that a part's rows hold: those of area `i` in query `q` are `texts[choices[q, i]]`."""

    texts: list[str]
    choices: Ints
    sizes: list[int]
    """Of the queries."""

    @property
    def lengths(self) -> Ints:
        """`(queries, areas)`."""
        return np.array([np.diff(_stretches(text)).sum() for text in self.texts], np.int64)[self.choices]

    def spread(self, pieces: Iterable[Ints], dtype: type) -> Ints:
        """The answers `(areas, entries)`, from the rows' values in pieces of whole rows.

        Raises an `OverflowError` if they do not fit the type.
        """
        each, areas, width = list(map(_stretches, self.texts)), self.choices.shape[1], sum(self.sizes)
        stretches, firsts = np.concatenate([_stretches(""), *each]), np.cumsum([0, *map(len, each)])
        origins = np.add.outer(np.cumsum([0, *self.sizes])[:-1], np.arange(areas) * width).ravel()
        texts, answers, row = self.choices.ravel().astype(np.int64), np.zeros(areas * width, dtype), 0
        for values in pieces:
            values = values.astype(np.int64, copy=False).view()
            values.flags.writeable = False  # As Arrow's are, so that the loop is compiled once.
            if (row := _spread(values, row, texts, firsts, stretches, origins, answers)) < 0:
                raise OverflowError
        return answers.reshape(areas, width)


@compiled
def _spread(
    values: Ints, row: int, texts: Ints, firsts: Ints, stretches: Ints, origins: Ints, answers: Ints
) -> int:
    """Put the values of `row` and of those after it in their places. Returns the next row, or -1 if some
    value is too large. Text `t` names `stretches[firsts[t] : firsts[t + 1]]`."""
    done = lost = 0
    while done < len(values):
        for k in range(firsts[texts[row]], firsts[texts[row] + 1]):
            places = answers[origins[row] + stretches[k, 0] : origins[row] + stretches[k, 1]]
            own = values[done:]
            for j in range(len(places)):
                places[j] = own[j]
                lost |= places[j] ^ own[j]
            done += len(places)
        row += 1
    return -1 if lost else row


class MeasurementLayout:
    """Which of a batch's answers are drawn, and how they are stored."""

    def __init__(
        self, design: Design, areas: Areas, version: int = FORMAT_VERSION, draw: Draw = "measurements"
    ) -> None:
        self.queries = design.budget.queries(draw, areas.batch.depth)
        self._areas = areas
        self._full = version == 1 or draw != "measurements"
        self.masks = [None] * len(self.queries) if self._full else zeros.masks(design, areas)

    def encode(self, noisy: Sequence[Ints]) -> bytes:
        """The part, from each query's drawn answers."""
        first = noisy[0] if noisy and not self.masks[0] else np.zeros((len(self._areas), 0), np.int64)
        variance = variances(self.queries, first)
        if self._full:
            sizes = {query.name: query.margin.size for query in self.queries}
            return encode_answers(self._areas.ids, sizes, self.dense(noisy), variance)
        lists = [lists_of(each.ravel(), own) for each, own in zip(noisy, self._entries.lengths, strict=True)]
        labels = self._labels()
        columns = {name: labels.pop(name) for name in ("area", "query")}
        columns["values"] = pa.chunked_array(lists or [lists_of(first.ravel(), first.ravel())])
        return encode_rows(columns | {"variance": self._by_row(variance.T)} | labels, noisy=True)

    def dense(self, noisy: Sequence[Ints], narrow: bool = False) -> Ints:
        """What `read_measurements` would give of that part."""
        try:
            return self._entries.spread((each.ravel() for each in noisy), np.int32 if narrow else np.int64)
        except OverflowError:
            return self.dense(noisy)

    def check(self, path: Path, variance: Floats) -> None:
        """Raise a `CheckError` unless the part has this layout and `variance`, `(areas, queries)`."""
        labels = self._labels()
        with pq.ParquetFile(path) as file:
            table = file.read([*labels, "variance"], use_threads=False)
            groups = (file.metadata.row_group(k) for k in range(file.num_row_groups))
            values = sum(group.column(2).num_values for group in groups)
        found = (
            (table[name].combine_chunks(), column.dictionary_decode()) for name, column in labels.items()
        )
        # Parquet counts an empty list as one value.
        if values != self._entries.lengths.clip(1).sum() or not all(ours.equals(its) for its, ours in found):
            raise CheckError(f"{path} does not measure each of its areas, queries and cells once")
        if not np.allclose(table["variance"], self._by_row(variance.T), rtol=1e-9, atol=1e-300):
            raise CheckError(f"{path}: a variance is not that of the manifest's noise")

    def _labels(self) -> dict[str, pa.DictionaryArray]:
        query, area = map(self._by_row, np.indices((len(self.queries), len(self._areas)), np.int32))
        labels = {
            "area": (area, self._areas.ids.cast(pa.string())),
            "query": (query, pa.array([each.name for each in self.queries], pa.string())),
        }
        if not self._full:
            labels["size"] = query, pa.array(self._entries.sizes, pa.int64())
            labels["entries"] = self._entries.choices.ravel(), pa.array(self._entries.texts, pa.string())
        return {name: pa.DictionaryArray.from_arrays(*each) for name, each in labels.items()}

    @cached_property
    def _entries(self) -> _Entries:
        texts: dict[str, int] = {}
        choices = np.empty((len(self.queries), len(self._areas)), np.int32)
        for k, (query, mask) in enumerate(zip(self.queries, self.masks, strict=True)):
            patterns = mask.patterns if mask else np.ones((1, query.margin.size), bool)
            own = np.array([texts.setdefault(_text(each.tobytes()), len(texts)) for each in patterns])
            choices[k] = own[mask.kinds] if mask else own
        return _Entries(list(texts), choices, [query.margin.size for query in self.queries])

    def _by_row(self, table: np.ndarray) -> np.ndarray:
        """From `(queries, areas)`, in the order of the part's rows."""
        return (table.T if self._full else table).ravel()


def read_measurements(path: Path, areas: int, narrow: bool = False) -> Ints:
    """The noisy answers `(areas, entries)`, query after query, with 0 where nothing was drawn.

    They are 64-bit integers or, if they fit and the caller takes them `narrow`, 32-bit ones.
    """
    if "entries" not in pq.read_metadata(path).schema.names:
        return read_answers(path, areas)
    with pq.ParquetFile(path, read_dictionary=["entries"]) as file:
        entries = _read_entries(path, file.read(["size", "entries"], use_threads=False), areas)
        lengths = entries.lengths.ravel()
        at_once = 1 + _VALUES_AT_ONCE * len(lengths) // max(int(lengths.sum()), 1)

        def checked(number: int, rows: pa.RecordBatch) -> Ints:
            lists = rows.column(0)
            if not np.array_equal(np.diff(lists.offsets.to_numpy()), lengths[number * at_once :][:at_once]):
                raise CheckError(f"{path}: a row has other than one value for each of its entries")
            return np.asarray(lists.flatten().to_numpy())

        batches = file.iter_batches(at_once, columns=["values"], use_threads=False)
        try:
            return entries.spread(starmap(checked, enumerate(batches)), np.int32 if narrow else np.int64)
        except OverflowError:
            return read_measurements(path, areas)


def _read_entries(path: Path, table: pa.Table, areas: int) -> _Entries:
    if len(table) % areas:
        raise CheckError(f"{path} leaves out some area or query")
    column = table["entries"].combine_chunks()
    texts, choices = column.dictionary.to_pylist(), column.indices.to_numpy().reshape(-1, areas)
    sizes = table["size"].to_numpy()[::areas]
    # Otherwise the compiled loop could reach outside its arrays.
    ends = np.array([_stretches(text).max(initial=0) for text in texts])
    if (ends[choices] > sizes[:, None]).any() or any((np.diff(_stretches(text)) < 1).any() for text in texts):
        raise CheckError(f"{path}: a row names entries that its query does not have")
    return _Entries(texts, choices, sizes.tolist())


@lru_cache(maxsize=256)  # A country has few kinds of area, and they come again in every batch.
def _text(pattern: bytes) -> str:
    edges = np.flatnonzero(np.diff(np.frombuffer(pattern, bool), prepend=False, append=False))
    return ",".join(f"{start}-{stop - 1}" for start, stop in edges.reshape(-1, 2).tolist())


@lru_cache(maxsize=256)
def _stretches(text: str) -> Ints:
    """The start and the stop of each stretch that a text names: `(stretches, 2)`."""
    stretches = [(int(first), int(last) + 1) for first, last in re.findall(r"(\d+)-(\d+)", text)]
    return np.array(stretches, np.int64).reshape(-1, 2)
