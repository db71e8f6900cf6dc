"""What a run remembers of its true tables once they are deleted."""

import hashlib

import numpy as np

from topdown.common.arrays import Counts


class Fingerprint:
    """A sum of salted hashes of the records, so the same however they are ordered or grouped into rows.

    A resumed run compares it, to refuse input that has changed. It is confidential.
    """

    def __init__(self, salt: str) -> None:
        self._salts = np.frombuffer(hashlib.sha256(salt.encode()).digest(), np.uint64)[:2]
        self._sums = np.zeros(2, np.uint64)

    def add(self, chunk: Counts) -> None:
        areas, cells, counts = (column.astype(np.uint64) for column in chunk)
        # The upper half of a cell's number is scrambled, so that it cannot cancel the area's.
        keys = (areas << 32 | cells & 0xFFFFFFFF) + (cells >> 32) * np.uint64(0x9E3779B97F4A7C15)
        mixed = keys + self._salts[:, None]
        for multiplier in np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB):  # SplitMix64's
            mixed ^= mixed >> 30
            mixed *= multiplier
        mixed ^= mixed >> 31
        self._sums += mixed @ counts

    def __str__(self) -> str:
        return self._sums.tobytes().hex()
