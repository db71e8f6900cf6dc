"""A batch's noisy answers as a part.

The full layout has a value for every entry. It serves sums, and counts in format version 1. Later versions
leave out the counts that public rules make zero, and each row says in `entries` which it holds, as in
"0-251,504-755". Their rows come query after query, as they are drawn.
"""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.errors import CheckError
from topdown.geography.batches import Areas
from topdown.pipeline import zeros
from topdown.pipeline.budget import variances
from topdown.pipeline.design import Design
from topdown.privacy.measure import Mask
from topdown.privacy.proposal import Draw
from topdown.release.manifest import FORMAT_VERSION
from topdown.release.parts import encode_answers, encode_rows, lists_of, read_answers

_NARROW = np.iinfo(np.int32)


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
        values = np.concatenate([np.zeros(0, np.int64), *(each.ravel() for each in noisy)])
        labels = self._labels()
        columns = {name: labels.pop(name) for name in ("area", "query")}
        columns |= {"values": lists_of(values, self._lengths()), "variance": self._by_row(variance)}
        return encode_rows(columns | labels, noisy=True)

    def dense(self, noisy: Sequence[Ints]) -> Ints:
        """What `read_measurements` would give of that part."""
        return _side_by_side(len(self._areas), [q.margin.size for q in self.queries], self.masks, noisy)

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
        if values != self._lengths().clip(1).sum() or not all(ours.equals(its) for its, ours in found):
            raise CheckError(f"{path} does not measure each of its areas, queries and cells once")
        if not np.allclose(table["variance"], self._by_row(variance), rtol=1e-9, atol=1e-300):
            raise CheckError(f"{path}: a variance is not that of the manifest's noise")

    def _labels(self) -> dict[str, pa.DictionaryArray]:
        area, query = map(self._by_row, np.indices((len(self._areas), len(self.queries)), np.int32))
        labels = {
            "area": (area, self._areas.ids.cast(pa.string())),
            "query": (query, pa.array([each.name for each in self.queries], pa.string())),
        }
        if not self._full:
            labels["size"] = query, pa.array([each.margin.size for each in self.queries], pa.int64())
            labels["entries"] = self._entries()
        return {name: pa.DictionaryArray.from_arrays(*each) for name, each in labels.items()}

    def _entries(self) -> tuple[Ints, pa.Array]:
        """Each row's text, as a position among the distinct ones."""
        texts: dict[str, int] = {}
        positions = np.empty((len(self._areas), len(self.queries)), np.int32)
        for k, (query, mask) in enumerate(zip(self.queries, self.masks, strict=True)):
            patterns = mask.patterns if mask else np.ones((1, query.margin.size), bool)
            own = np.array([texts.setdefault(_text(each.tobytes()), len(texts)) for each in patterns])
            positions[:, k] = own[mask.kinds] if mask else own
        return self._by_row(positions), pa.array(list(texts), pa.string())

    def _lengths(self) -> Ints:
        lengths = np.empty((len(self._areas), len(self.queries)), np.int64)
        for k, (query, mask) in enumerate(zip(self.queries, self.masks, strict=True)):
            lengths[:, k] = mask.patterns.sum(axis=1)[mask.kinds] if mask else query.margin.size
        return self._by_row(lengths)

    def _by_row(self, table: np.ndarray) -> np.ndarray:
        """From `(areas, queries)`, in the order of the part's rows."""
        return (table if self._full else table.T).ravel()


def read_measurements(path: Path, areas: int, narrow: bool = False) -> Ints:
    """The noisy answers `(areas, entries)`, query after query, with 0 where nothing was drawn.

    They are 64-bit integers or, if they fit and the caller takes them `narrow`, 32-bit ones.
    """
    if "entries" not in pq.read_metadata(path).schema.names:
        return read_answers(path, areas)
    with pq.ParquetFile(path, read_dictionary=["entries"]) as file:
        table = file.read(["values", "size", "entries"], use_threads=False).unify_dictionaries()
    lists, sizes, entries = (_whole(column) for column in table.columns)
    if len(table) % areas:
        raise CheckError(f"{path} leaves out some area or query")
    texts, positions = entries.dictionary.to_pylist(), entries.indices.to_numpy().reshape(-1, areas)
    sizes, lengths = sizes.to_numpy()[::areas].tolist(), lists.value_lengths().to_numpy().reshape(-1, areas)
    masks = [_mask(texts, *each) for each in zip(positions, sizes, strict=True)]
    for mask, size, own in zip(masks, sizes, lengths, strict=True):
        if (own != (mask.patterns.sum(axis=1)[mask.kinds] if mask else size)).any():
            raise CheckError(f"{path}: a row has other than one value for each of its entries")
    values = lists.flatten().to_numpy()
    if narrow and _NARROW.min <= values.min(initial=0) and values.max(initial=0) <= _NARROW.max:
        values = values.astype(np.int32)
    return _side_by_side(areas, sizes, masks, np.split(values, lengths.sum(axis=1).cumsum())[:-1])


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()  # Which always copies.


def _side_by_side(areas: int, sizes: list[int], masks: Sequence[Mask | None], noisy: Sequence[Ints]) -> Ints:
    answers, start = np.zeros((areas, sum(sizes)), noisy[0].dtype if noisy else np.int64), 0
    for size, mask, values in zip(sizes, masks, noisy, strict=True):
        if mask:
            answers[:, start : start + size][mask.patterns[mask.kinds]] = values
        else:
            answers[:, start : start + size] = values.reshape(areas, size)
        start += size
    return answers


def _mask(texts: list[str], positions: Ints, size: int) -> Mask | None:
    distinct, kinds = np.unique(positions, return_inverse=True)
    patterns = np.array([_pattern(texts[each], size) for each in distinct])
    return None if patterns.all() else Mask(patterns, kinds)


@lru_cache(maxsize=256)  # A country has few kinds of area, and they come again in every batch.
def _text(pattern: bytes) -> str:
    edges = np.flatnonzero(np.diff(np.frombuffer(pattern, bool), prepend=False, append=False))
    return ",".join(f"{start}-{stop - 1}" for start, stop in edges.reshape(-1, 2).tolist())


@lru_cache(maxsize=256)
def _pattern(text: str, size: int) -> Bools:
    pattern = np.zeros(size, bool)
    for stretch in filter(None, text.split(",")):
        first, last = map(int, stretch.split("-"))
        pattern[first : last + 1] = True
    return pattern
