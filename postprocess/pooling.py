"""The upward pass for dealing: each query on its own, pooled with the sum of the children's estimates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.groups import sum_rows

_SINGLE_PRECISION = 2**17
"""Estimates under this keep six binary places as float32, and so take half the room."""


class Pooled(NamedTuple):
    """Unbiased estimates `(areas, entries)`, query after query, and their variances `(areas, queries)`."""

    means: Floats
    variances: Floats

    def of(self, areas: slice) -> "Pooled":
        return Pooled(self.means[areas], self.variances[areas])

    def into(self, groups: Ints, size: int) -> "Pooled":
        """The estimates of sums of areas, where area `i` belongs to `groups[i]`."""
        return Pooled(*(sum_rows(field, groups, size) for field in self))


def pool(sizes: Sequence[int], sources: Sequence[tuple[Sequence[int], Pooled]]) -> Pooled:
    """The precision-weighted mean of independent estimates of queries of these sizes.

    Each source comes with the numbers of the queries that it covers, and every query is covered by some.
    """
    starts, areas = np.cumsum([0, *sizes]), len(sources[0][1].means)
    precisions, means = np.zeros((areas, len(sizes))), np.zeros((areas, starts[-1]))
    for queries, source in sources:
        precisions[:, queries] += 1 / source.variances
    for queries, source in sources:
        first = 0
        for q, variances in zip(queries, source.variances.T, strict=True):
            weights = 1 / (variances * precisions[:, q])
            means[:, starts[q] : starts[q + 1]] += (
                weights[:, None] * source.means[:, first : first + sizes[q]]
            )
            first += sizes[q]
    small = max(means.max(initial=0), -means.min(initial=0)) < _SINGLE_PRECISION
    return Pooled(means.astype(np.float32) if small else means, 1 / precisions)
