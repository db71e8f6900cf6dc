"""Noisy sums of an amount, made to add up the hierarchy and to fit the published counts.

Each entry of a sum's margin is a problem of its own. Going up, an area's measurement is averaged with the
sum of its children's estimates. Going down, a parent's sum is shared among its children by least squares.
"""

import numpy as np

from topdown.common.arrays import Counts, Floats, Ints, run_starts
from topdown.postprocess.pooling import Pooled

_LEAST_VARIANCE = 1e-9  # At a huge budget a variance underflows to 0, which has no inverse.
_HALVINGS = 60  # Enough to narrow a bracket to the last bit of a float.


def measured_sums(answers: Floats, variance: float) -> Pooled:
    """Noisy sums `(areas, entries)`, which all have one variance."""
    return Pooled(answers, np.full((len(answers), 1), max(variance, _LEAST_VARIANCE)))


def fit_sums(estimate: Pooled, low: Ints, high: Ints, families: Ints, parents: Ints | None) -> Ints:
    """Whole sums `(areas, entries)` from `low` to `high`, as near to the estimate as their parents allow.

    Area `i` is a child of `parents[families[i]]`, which must lie between its children's summed bounds. The
    top level has no parents.
    """
    if parents is None:
        return np.rint(np.clip(estimate.means, low, high)).astype(np.int64).clip(low, high)
    fitted = _project(estimate, low, high, families, parents)
    # Rounding running totals moves each sum by less than 1, and keeps the family's total.
    floors = np.floor(fitted)
    carried = np.rint(np.cumsum(fitted - floors, axis=0))
    rounded = (floors + np.diff(carried, axis=0, prepend=0)).astype(np.int64).clip(low, high)
    return _settle(rounded, low, high, families, parents)


def spread_sums(sums: Counts, records: Counts, official: Ints, size: int) -> Counts:
    """Share the sums of `official` areas among their pieces, evenly by record. Both have `size` entries."""
    entries, firsts, rows = np.unique(
        official[records.areas] * size + records.cells, return_index=True, return_inverse=True
    )
    totals = np.zeros(len(entries), np.int64)
    totals[np.searchsorted(entries, sums.areas * size + sums.cells)] = sums.counts
    means, left = np.divmod(totals, np.bincount(rows, records.counts, len(entries)).astype(np.int64))
    shares = means[rows] * records.counts
    shares[firsts] += left
    return records._replace(counts=shares)


def _project(estimate: Pooled, low: Ints, high: Ints, families: Ints, parents: Ints) -> Floats:
    """The weighted least squares solution: each child moves by its variance times its family's multiplier.

    A family's total rises with the multiplier, so bisection finds it.
    """
    starts = run_starts(families)
    variance = estimate.variances
    least = np.minimum.reduceat((low - estimate.means) / variance, starts)
    most = np.maximum.reduceat((high - estimate.means) / variance, starts)
    for _ in range(_HALVINGS):
        middle = (least + most) / 2
        fitted: Floats = np.clip(estimate.means + variance * middle[families], low, high)
        short = np.add.reduceat(fitted, starts) < parents
        least, most = np.where(short, middle, least), np.where(short, most, middle)
    return fitted


def _settle(sums: Ints, low: Ints, high: Ints, families: Ints, parents: Ints) -> Ints:
    """Give what floating point has left over to the first children that have room, in exact integers."""
    starts = run_starts(families)
    left = (parents - np.add.reduceat(sums, starts))[families]
    room = np.where(left > 0, high - sums, sums - low)
    before = np.cumsum(room, axis=0) - room
    taken = np.clip(np.abs(left) - (before - before[starts][families]), 0, room)
    return np.asarray(sums + np.sign(left) * taken)
