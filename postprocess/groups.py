"""Dense arrays summed into groups of areas. Sparse tables have `Counts.into`."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.compiled import compiled


def sum_rows(rows: NDArray[Any], groups: Ints, size: int) -> Floats:
    """Add up `(areas, ...)` into `(size, ...)`, where area `i` belongs to `groups[i]`."""
    return combine(tally(groups, np.arange(len(groups)), size, len(groups)), rows)


def tally(rows: Ints, columns: Ints, height: int, width: int) -> csr_array:
    """How often each pair of a row and a column occurs: `(height, width)`."""
    pairs = rows.astype(np.int32), columns.astype(np.int32)
    return csr_array((np.ones(len(rows)), pairs), shape=(height, width))


def combine(
    counts: csr_array, rows: NDArray[Any], part: slice = slice(None), into: Floats | None = None
) -> Floats:
    """`counts[part] @ rows`, where each row is an array of any shape. It is added `into` sums, if given.

    SciPy's product would first copy all the rows as floats, which takes longer than the sum.
    """
    starts = counts.indptr[:-1][part]
    stops = counts.indptr[1:][part]
    size = math.prod(rows.shape[1:])
    sums = np.zeros((len(starts), *rows.shape[1:])) if into is None else into
    flat = narrow_or_float(rows).reshape(len(rows), size)
    _combine(starts, stops, counts.indices, counts.data, flat, sums.reshape(len(starts), size))
    return sums


def narrow_or_float(values: NDArray[Any]) -> NDArray[Any]:
    """Answers as they are read, and all else as floats, since a loop is compiled anew for each type."""
    return np.require(values, np.int32 if values.dtype == np.int32 else np.float64, ["C", "W"])


def distinct_rows(rows: NDArray[Any]) -> tuple[Ints, Ints]:
    """The position of one example of each distinct row, and for each row the number of its example."""
    if not rows.shape[1]:
        return np.zeros(1, np.int64), np.zeros(len(rows), np.int64)
    as_bytes = np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}").ravel()
    _, examples, kinds = np.unique(as_bytes, return_index=True, return_inverse=True)
    return examples, kinds


@compiled
def _combine(
    starts: Ints, stops: Ints, columns: Ints, counts: Floats, rows: NDArray[Any], sums: Floats
) -> None:
    for i in range(len(starts)):
        for k in range(starts[i], stops[i]):
            count, row = counts[k], columns[k]
            for j in range(rows.shape[1]):
                sums[i, j] += count * rows[row, j]
