"""Quick, repeatable random numbers for annealing. They guard no secret: the noise is drawn by then."""

import numpy as np
from numpy.typing import NDArray

from topdown.postprocess.compiled import inner

Bits = NDArray[np.uint64]
_STEP, _FIRST, _SECOND = (np.uint64(k) for k in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_EXPONENTIAL = -np.log((np.arange(4096) + 0.5) / 4096).astype(np.float32)


@inner
def random_bits(seed: int, number: int) -> int:
    """The 62 bits at a place in a stream, by SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = np.uint64(seed) + np.uint64(number) * _STEP
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(2))  # type: ignore[return-value]


@inner
def below(bits: int, size: int) -> int:
    """A number under `size`, from the top 31 of the bits."""
    return (bits >> 31) * size >> 31


@inner
def tolerated(bits: int, temperature: float) -> float:
    """The rise in error that Metropolis's rule accepts this time, from the lowest 12 of the bits."""
    return temperature * _EXPONENTIAL[bits & 4095]  # type: ignore[no-any-return]


@inner
def scatter(key: int, table_bits: int) -> int:
    """A key's place in a table of 2^table_bits places, by Fibonacci hashing."""
    return np.uint64(key) * _STEP >> np.uint64(64 - table_bits)  # type: ignore[return-value]
