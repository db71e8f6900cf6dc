"""Pooling up the tree, an entry at a time: an area's own answer, and the sum of its children's estimates.

That needs no table of all the cells, so it serves dealt releases, their margins of error, and sums.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.common.margins import Margin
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

    def by_query(self, queries: Mapping[str, Margin]) -> dict[str, "Pooled"]:
        """The estimates of each of its queries alone."""
        parts, start = {}, 0
        for q, (name, margin) in enumerate(queries.items()):
            parts[name] = Pooled(self.means[:, start : start + margin.size], self.variances[:, [q]])
            start += margin.size
        return parts

    @staticmethod
    def side_by_side(queries: Sequence["Pooled"]) -> "Pooled":
        """The inverse of `by_query`."""
        means, variances = map(np.hstack, zip(*queries, strict=True))
        small = max(means.max(initial=0), -means.min(initial=0)) < _SINGLE_PRECISION
        return Pooled(means.astype(np.float32) if small else means, variances)


def pool(sources: Sequence[Pooled]) -> Pooled:
    """The mean, weighted by precision, of independent estimates of the same entries.

    Each has one variance for all of an area's entries, or one for every entry. A variance is 0 for what is
    exact, and infinite for what is unknown.
    """
    variances = [source.variances for source in sources]
    precision = _precision(variances)
    exact_sources = sum(each == 0 for each in variances)
    means = np.zeros(sources[0].means.shape)
    with np.errstate(divide="ignore", invalid="ignore"):
        for source in sources:
            weights = np.nan_to_num(1 / (source.variances * precision))
            means += np.where(source.variances == 0, 1 / exact_sources, weights) * source.means
    return Pooled(means, pooled_variance(variances))


def pooled_variance(variances: Sequence[Floats]) -> Floats:
    """The variance of what `pool` makes of estimates with these variances."""
    with np.errstate(divide="ignore"):
        return 1 / _precision(variances)


def _precision(variances: Sequence[Floats]) -> Floats:
    with np.errstate(divide="ignore"):
        return np.asarray(sum(1 / each for each in variances))
