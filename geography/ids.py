"""Columns of ids as integer codes, so that the rest is arithmetic."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Positions = NDArray[np.int32]


def flat(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The column in one piece, copied only if it was in several."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def changes(values: pa.Array) -> NDArray[np.bool_]:
    """Whether each value starts a run of equal ones."""
    first = np.ones(len(values), bool)
    first[1:] = pc.not_equal(values[1:], values[:-1]).fill_null(True).to_numpy(zero_copy_only=False)
    return first


def run_numbers(first: NDArray[np.bool_]) -> Positions:
    """The run that each row lies in, given the rows that start one."""
    return np.cumsum(first, dtype=np.int32) - np.int32(1)


def ranked(texts: pa.Array) -> tuple[pa.Array, Positions]:
    """The distinct texts in byte order, and the position of each of `texts` among them."""
    if pc.all(pc.less(texts[:-1], texts[1:]), min_count=0).as_py():
        return texts, np.arange(len(texts), dtype=np.int32)
    order = _sort_order(texts)
    texts = texts.take(order)
    first = changes(texts)
    ranks = np.empty(len(texts), np.int32)
    ranks[order] = run_numbers(first)
    return texts if first.all() else texts.filter(first), ranks


def _sort_order(texts: pa.Array) -> NDArray[Any]:
    shortest, longest = pc.min_max(pc.binary_length(texts)).as_py().values()
    if shortest == longest <= 18 and pc.all(pc.ascii_is_decimal(texts)).as_py():
        return np.argsort(texts.cast(pa.int64()).to_numpy())  # The same order, several times sooner.
    return np.asarray(pc.sort_indices(texts))


def coded(column: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, Positions]:
    """The distinct ids that occur, in byte order, and each row's position among them, or -1 for a null."""
    encoded = flat(pc.dictionary_encode(column))
    codes = encoded.indices.cast(pa.int32()).fill_null(-1).to_numpy()
    used = np.zeros(len(encoded.dictionary) + 1, bool)
    used[codes] = True
    used[-1] = False
    positions = np.full(len(used), -1, np.int32)
    ids, positions[used] = ranked(encoded.dictionary.filter(used[:-1]).cast(pa.string()))
    return ids, positions[codes]


def as_column(ids: pa.Array, positions: Positions) -> pa.Array:
    """The inverse of `coded`, dictionary-encoded."""
    absent = positions < 0
    return pa.DictionaryArray.from_arrays(pa.array(positions, mask=absent if absent.any() else None), ids)
