"""A closed form for the errors of tables, whose cost does not grow with the number of areas or of cells.

It is the unbiased estimate's variance on a tree in which an area's children are all alike, with one number
for each kind of *contrast*: the differences between cells that just the same queries see. It ignores known
zeros and non-negativity. So it serves to choose a split, and no figure that is reported comes from it.

*Precisions* are an array `(..., levels, queries)`: 1 over the variance of one noisy answer, or 0 for none.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Floats, Ints
from topdown.geography.tree import Geography, members_of
from topdown.pipeline.crosstabs import Crosstab

_FAN_OUTS = (np.arange(12) + 0.5) / 12
"""The quantiles that stand for a level's numbers of children."""
_UNMEASURED = 1e-30
"""The precision of what nothing measures. It keeps the arithmetic finite."""
_ROUNDING = 1e-12
"""What floating point may leave of a spread of 0, relative to its terms."""


class WantedTable(NamedTuple):
    """A table in a level or an overlay. Its error is `scale` times the standard error of one figure."""

    table: Crosstab
    place: str
    scale: float


@dataclass(frozen=True, eq=False)
class Approximation:
    """Its *margins* are the distinct ones among the queries, the exact tables and the wanted tables."""

    gains: csr_array
    """`(contrasts, queries)`: the precision that a query gives a contrast, per unit of its own."""
    loads: csr_array
    """`(margins, contrasts)`: what a contrast's variance adds to that of one entry of a margin."""
    free: Bools
    """`(levels, contrasts)`: false where an exact table fixes the contrast."""
    fan_outs: list[Floats]
    margins: Ints
    """`(tables,)`: the margin of each wanted table."""
    exposures: Floats
    """`(tables, levels)`: a table's squared error, per unit of its margin's variance at each level."""

    @staticmethod
    def of(
        queries: Sequence[Crosstab],
        exact: Sequence[Sequence[Crosstab]],
        geography: Geography,
        wanted: Sequence[WantedTable],
    ) -> "Approximation":
        """`exact` has the tables that each level knows with no noise. One that leaves out cells is unused."""
        whole = [[each for each in own if all(g.min() >= 0 for g in each.groups.values())] for own in exact]
        tables = [each.table for each in wanted]
        numbers, seen, sizes = contrasts([*queries, *(each for own in whole for each in own), *tables])
        entries = (seen @ sizes)[:, None]
        gains = csr_array(seen / entries)
        exposures = {place: _exposure(geography, place) for place in {each.place for each in wanted}}
        scaled = [exposures[each.place] * each.scale**2 for each in wanted]

        def margins(tables: Sequence[Crosstab]) -> Ints:
            return np.array([numbers[table] for table in tables], int)

        return Approximation(
            gains=csr_array(gains[margins(queries)].T),
            loads=csr_array(csr_array(gains * sizes) * (1 / entries)),
            free=np.array([gains[margins(own)].sum(axis=0) == 0 for own in whole]),
            fan_outs=[np.quantile(np.bincount(level.parents), _FAN_OUTS) for level in geography.levels[1:]],
            margins=margins(tables),
            exposures=np.reshape(scaled, (-1, len(exact))),
        )

    def measures(self, precisions: Floats) -> Bools:
        """`(tables,)`: whether the table's figures have unbiased estimates."""
        known_here = (_times(self.gains, precisions) > 0) | ~self.free
        known = np.logical_or.accumulate(known_here[::-1])[::-1]  # Here, or at any level below.
        unknown = _times(self.loads, (~known).astype(float))[:, self.margins] > 0
        return np.asarray(~(unknown.T & (self.exposures > 0)).any(axis=1))

    def variances(self, precisions: Floats) -> Floats:
        """`(..., levels, margins)`: of one entry's estimate from an area's own subtree, on average."""
        return _times(self.loads, self._pooled(precisions)[0])

    def errors(self, variances: Floats) -> Floats:
        """`(..., tables)`, from the result of `variances`."""
        return np.asarray(np.sqrt(np.einsum("...lg,gl->...g", variances[..., self.margins], self.exposures)))

    def linearised(self, precisions: Floats) -> tuple[Floats, Callable[[Floats], Floats]]:
        """The errors, and what turns a cost's slopes in their logs into its slopes in the `precisions`."""
        pooled, by_own, by_below = self._pooled(precisions)
        errors = self.errors(_times(self.loads, pooled))

        def chain_rule(slopes: Floats) -> Floats:
            by_contrast, by_query = self._backwards
            in_squares = slopes / np.where(errors > 0, 2 * errors**2, np.inf)
            in_pooled = _times(by_contrast, in_squares[..., None, :] * self.exposures.T)
            for depth in range(len(self.fan_outs)):
                in_pooled[..., depth + 1, :] += in_pooled[..., depth, :] * by_below[..., depth, :]
            return _times(by_query, in_pooled * by_own)

        return errors, chain_rule

    @cached_property
    def _backwards(self) -> tuple[csr_array, csr_array]:
        return csr_array(self.loads[self.margins].T), csr_array(self.gains.T)

    def _pooled(self, precisions: Floats) -> tuple[Floats, Floats, Floats]:
        """Variances `(..., levels, contrasts)`, their slopes in own precision, and those in the next's."""
        own = _times(self.gains, precisions) + _UNMEASURED
        variances = self.free / own
        by_own, by_below = -(variances**2), np.zeros(own.shape)
        for depth in reversed(range(len(self.fan_outs))):
            fan_outs, mean = self.fan_outs[depth], np.full(len(_FAN_OUTS), 1 / len(_FAN_OUTS))
            below = variances[..., depth + 1, :, None] * fan_outs
            kept = self.free[depth, :, None] / (1 + below * own[..., depth, :, None])
            variances[..., depth, :] = (below * kept) @ mean
            by_own[..., depth, :] = -((below * kept) ** 2) @ mean
            by_below[..., depth, :] = kept**2 @ (fan_outs * mean)
        return variances, by_own, by_below


def _times(matrix: csr_array, vectors: Floats) -> Floats:
    """The matrix applied along the last axis."""
    rows = vectors.reshape(math.prod(vectors.shape[:-1]), -1)
    return np.asarray((matrix @ rows.T).T.reshape(*vectors.shape[:-1], -1))


Partition = frozenset[tuple[int, bytes]]
"""For each attribute that a table divides, the first value of each value's group, as bytes to be hashed."""


def partition_of(table: Crosstab) -> Partition:
    """It is the same for tables that tell the same cells apart. Those left out form a group."""
    ways = []
    for attribute, groups in table.groups.items():
        firsts = np.full(groups.max() + 2, len(groups))
        np.minimum.at(firsts, groups, np.arange(len(groups)))
        if firsts[groups].any():
            ways.append((attribute, firsts[groups].astype(np.int32).tobytes()))
    return frozenset(ways)


def contrasts(tables: Sequence[Crosstab]) -> tuple[dict[Crosstab, int], csr_array, Floats]:
    """Each table's margin, which kinds of contrast each margin sees, and how many there are of each kind.

    The kinds are the eigenspaces that all the margins' QᵀQ share, if the recodes of each attribute nest and
    have groups of equal size. Otherwise they are an approximation.
    """
    margins: dict[Partition, int] = {}
    numbers = {each: margins.setdefault(partition_of(each), len(margins)) for each in dict.fromkeys(tables)}
    users: dict[int, dict[bytes, int]] = defaultdict(lambda: defaultdict(int))
    for margin, number in margins.items():
        for attribute, way in sorted(margin):
            users[attribute][way] |= 1 << number  # A set of margins is held as the bits of an integer.
    kinds = {(1 << len(margins)) - 1: 1.0}
    for ways in users.values():
        crossed = defaultdict(float, kinds)  # Every margin sees the attribute's sum.
        for (theirs, size), (ours, sizes) in product(_kinds_of_attribute(ways), kinds.items()):
            if ours & theirs:
                crossed[ours & theirs] += sizes * size
        kinds = crossed
    kind, margin_seeing = np.array([(k, m) for k, seers in enumerate(kinds) for m in _members(seers)]).T
    return numbers, csr_array((np.ones(len(kind)), (margin_seeing, kind))), np.array(list(kinds.values()))


def _kinds_of_attribute(users: dict[bytes, int]) -> list[tuple[int, int]]:
    """For each way to group the values: the margins that refine it, and the contrasts that it adds."""
    ways = np.array([np.frombuffer(way, np.int32) for way in users])
    groups = (ways == np.arange(ways.shape[1])).sum(axis=1)
    seers, sizes = [0] * len(ways), np.zeros(len(ways), int)
    for fine, own in sorted(enumerate(users.values()), key=lambda each: groups[each[0]]):
        refined = (ways[:, ways[fine]] == ways).all(axis=1)
        sizes[fine] = max(groups[fine] - 1 - sizes[refined].sum(), 1)
        for coarse in np.flatnonzero(refined):
            seers[coarse] |= own
    return list(zip(seers, sizes.tolist(), strict=True))


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (highest := bits.bit_length() - 1)
        bits -= 1 << highest


def _exposure(geography: Geography, name: str) -> Floats:
    """`(levels,)`: the variance of a typical area of a level or an overlay, per unit of each level's.

    An area takes some fraction of the error of each node of the tree. Least squares spreads a parent's
    error evenly over alike children, so a level adds only the spread of those fractions among siblings.
    Areas are averaged by their standard errors, so that one city does not stand for all places.
    """
    ids, positions = geography.areas_of(name)
    spreads = np.zeros((len(geography.levels), len(ids)))
    fractions = members_of(positions, len(ids))
    for depth in reversed(range(1, len(geography.levels))):
        parents = geography.levels[depth].parents
        siblings, squares = np.bincount(parents), (fractions**2).sum(axis=1)
        fractions = fractions @ csr_array((1 / siblings[parents], parents, np.arange(len(parents) + 1)))
        spread = squares - fractions**2 @ siblings
        spreads[depth] = np.where(spread > _ROUNDING * squares, spread, 0)
    spreads[0] = (fractions**2).sum(axis=1)
    errors = np.sqrt(spreads.sum(axis=0))
    return np.asarray(spreads @ (1 / errors) * errors.sum() / max(len(ids), 1) ** 2)
