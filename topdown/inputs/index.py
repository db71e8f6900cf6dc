"""Finding ids among millions, many times over."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from topdown.common.arrays import Ints

_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_BATCH = 1 << 16  # Texts hashed at once: few enough to stay in the processor's cache.


class TextIndex:
    """The positions of one or more distinct texts, in a hash table with linear probing.

    pyarrow builds its own table anew for every search, and pandas needs a Python object per text.
    """

    def __init__(self, texts: pa.Array) -> None:
        shortest, longest = pc.min_max(pc.binary_length(texts)).as_py().values()
        # A fixed width saves a visit to the offsets, and visits to memory are most of the cost.
        self._texts = texts.cast(pa.binary(longest) if shortest == longest > 0 else pa.binary())
        self._bits = (2 * len(texts)).bit_length()
        self._table = np.full(1 << self._bits, -1, np.int32)
        waiting, slots = np.arange(len(texts), dtype=np.int32), self._slots(texts)
        while len(waiting):
            free = self._table[slots] < 0
            self._table[slots[free]] = waiting[free]
            left = self._table[slots] != waiting
            waiting, slots = waiting[left], self._next(slots[left])

    def find(self, texts: pa.Array) -> Ints:
        """The position of each text, or -1."""
        positions = np.empty(len(texts), np.int32)
        waiting, slots = np.arange(len(texts)), self._slots(texts)
        texts = texts.cast(pa.binary())
        while len(waiting):
            positions[waiting] = held = self._table.take(slots)
            differs = pc.not_equal(self._texts.take(np.maximum(held, 0)).cast(pa.binary()), texts)
            left = np.flatnonzero(np.asarray(differs) & (held >= 0))
            waiting, slots, texts = waiting[left], self._next(slots[left]), texts.take(left)
        return positions

    def _slots(self, texts: pa.Array) -> Ints:
        slots = np.empty(len(texts), np.int64)
        for start in range(0, len(texts), _BATCH):
            slots[start : start + _BATCH] = hashes(texts[start : start + _BATCH]) >> np.uint64(
                64 - self._bits
            )
        return slots

    def _next(self, slots: Ints) -> Ints:
        return (slots + 1) & (len(self._table) - 1)


def hashes(texts: pa.Array) -> NDArray[np.uint64]:
    """A hash of each text. It mixes in eight bytes of every text at a time, from the array's buffers."""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int32)[texts.offset :][: len(texts) + 1]
    padded = np.concatenate(
        [np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], np.zeros(8, np.uint8)]
    )
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    starts, left = bounds[:-1] - bounds[0], np.diff(bounds)
    mixes = left.astype(np.uint64)
    rows: slice | Ints = slice(None)
    while len(left):
        mixed = (mixes[rows] * _ODD ^ words[starts] & _MASKS[np.minimum(left, 8)]) * _ODD
        mixes[rows] = mixed ^ mixed >> np.uint64(32)
        starts, left = starts + 8, left - 8
        if not (more := left > 0).all():
            rows = np.flatnonzero(more) if isinstance(rows, slice) else rows[more]
            starts, left = starts[more], left[more]
    return mixes * _ODD
