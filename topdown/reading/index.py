"""Finding ids among millions, many times over."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from topdown.arrays import Ints

_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15)


class TextIndex:
    """The positions of distinct texts.

    pyarrow builds its hash table anew for every search, and pandas keeps one but needs a Python
    object for each text. So pandas holds 64-bit hashes, and a hit is confirmed against the text.
    """

    def __init__(self, texts: pa.Array) -> None:
        self._texts = texts
        for self._seed in range(1, 9):
            self._hashes = pd.Index(_hashes(texts, self._seed), copy=False)
            if self._hashes.is_unique:
                return
        raise ValueError("the texts of an index must be distinct")

    def find(self, texts: pa.Array) -> Ints:
        """The position of each text, or -1."""
        positions = self._hashes.get_indexer(pd.Index(_hashes(texts, self._seed), copy=False))
        same = pc.equal(self._texts.take(np.maximum(positions, 0)), texts)
        return np.where(np.asarray(same), positions, -1)


def _hashes(texts: pa.Array, seed: int) -> NDArray[np.uint64]:
    """Mixes in eight bytes of every text at a time, straight from the buffers of a string array."""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int32)[texts.offset :][: len(texts) + 1]
    padded = np.concatenate([np.frombuffer(data or b"", np.uint8), np.zeros(8, np.uint8)])
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    starts, left = bounds[:-1], np.diff(bounds)
    hashes = left.astype(np.uint64) + np.uint64(seed << 32)
    rows: slice | Ints = slice(None)
    while len(left):
        mixed = (hashes[rows] * _ODD ^ words[starts] & _MASKS[np.minimum(left, 8)]) * _ODD
        hashes[rows] = mixed ^ mixed >> np.uint64(32)
        starts, left = starts + 8, left - 8
        if not (more := left > 0).all():
            rows = np.flatnonzero(more) if isinstance(rows, slice) else rows[more]
            starts, left = starts[more], left[more]
    return hashes
