"""The variance of sums over any groups of smallest areas.

A *portion* is the part of a group that lies in one area of the tree. One that fills its area is that
area. For the others, the upward pass also carries the covariance of the portion with its area.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Floats, Ints
from topdown.publish.inference.covariances import Tier, slices
from topdown.publish.inference.kinds import Tree, alike, combine, distinct, tally


@dataclass(frozen=True, eq=False)
class Sums:
    """Some sums, by how many whole areas and how many lesser portions of each kind they hold."""

    whole: csr_array
    lesser: csr_array

    @staticmethod
    def of(counts: csr_array, kinds: int) -> "Sums":
        return Sums(counts[:, :kinds], counts[:, kinds:])

    def add(self, whole: Floats, lesser: Floats, rows: slice = slice(None)) -> Floats:
        return combine(self.lesser, lesser, rows, combine(self.whole, whole, rows))


@dataclass(frozen=True, eq=False)
class Portions:
    """For each level above the lowest, from the top: the kinds of portion that do not fill their area,
    by that area's kind and by their children. `groups` is made of the top level's portions."""

    levels: tuple[tuple[Ints, Sums], ...]
    groups: Sums

    @staticmethod
    def of(tree: Tree, members: csr_array) -> "Portions":
        """`members` is `(groups, smallest areas)`. Groups may overlap."""
        (groups, areas), count = members.nonzero(), members.shape[0]
        areas, groups = areas[tree.open[areas]], groups[tree.open[areas]]
        kinds, extra = tree.levels[-1].of[areas], 0
        filled = tree.open
        levels: list[tuple[Ints, Sums]] = []
        for depth in reversed(range(len(tree.levels) - 1)):
            above, below = tree.levels[depth], tree.levels[depth + 1]
            parents = tree.geography.levels[depth + 1].parents
            examples, portion = distinct(parents[areas] * np.int64(count) + groups)
            areas, groups = parents[areas[examples]], groups[examples]
            sizes = np.bincount(parents[filled], minlength=len(above.of))
            lesser = np.bincount(portion[kinds < len(below)], minlength=len(areas)) < sizes[areas]
            inside, numbers, width = lesser[portion], np.cumsum(lesser) - 1, len(below) + extra
            # The area's own kind counts as one more child, so that it tells portions apart too.
            found = alike(
                np.concatenate([numbers[portion[inside]], numbers[lesser]]),
                np.concatenate([kinds[inside], width + above.of[areas[lesser]]]),
                int(lesser.sum()),
                width + len(above),
            )
            levels.insert(
                0, (found.children[:, width:].indices, Sums.of(found.children[:, :width], len(below)))
            )
            kinds, extra, filled = above.of[areas], len(found), sizes > 0
            kinds[lesser] = len(above) + found.of
        top = len(tree.levels[0])
        return Portions(tuple(levels), Sums.of(tally(groups, kinds, count, top + extra), top))

    def each(
        self, tiers: Sequence[Tier], wholes: Sequence[Floats], read: Callable[[Floats], Floats]
    ) -> Floats:
        """Each group's covariance, as the linear function `read` sees it. `wholes` is that of `own`."""
        variances = wholes[-1][:0]
        for depth, changes in self._changes(tiers):
            variances = self.levels[depth][1].add(wholes[depth + 1], variances)
            for rows, change in changes:
                variances[rows] += read(change)
        return self.groups.add(wholes[0], variances)

    def total(self, tiers: Sequence[Tier]) -> Floats:
        """The sum of all the groups' covariances."""
        uses, total = [np.ones(self.groups.whole.shape[0])], np.zeros(tiers[0].own.shape[1:])
        for sums, tier in zip([self.groups, *(sums for _, sums in self.levels)], tiers, strict=True):
            total += np.tensordot(uses[-1] @ sums.whole, tier.own, 1)
            uses.append(uses[-1] @ sums.lesser)
        for depth, changes in self._changes(tiers):
            for rows, change in changes:
                total += (uses[depth + 1][rows] @ change.reshape(len(change), -1)).reshape(total.shape)
        return total

    def _changes(self, tiers: Sequence[Tier]) -> Iterator[tuple[int, Iterator[tuple[slice, Floats]]]]:
        """Level by level upward, what the areas' own measurements change in their portions' covariances."""
        below = tiers[-1].own[:0]
        for depth in reversed(range(len(self.levels))):
            shared = np.empty((len(self.levels[depth][0]), *below.shape[1:]))
            yield (
                depth,
                _level_changes(*self.levels[depth], tiers[depth], (tiers[depth + 1].own, below), shared),
            )
            below = shared


def _level_changes(
    kinds: Ints, children: Sums, tier: Tier, below: tuple[Floats, Floats], shared: Floats
) -> Iterator[tuple[slice, Floats]]:
    """Also fills in `shared`, the covariance of each portion with its area. `below` is the children's."""
    for rows in slices(shared.shape):
        before, kind = children.add(*below, rows), kinds[rows]
        # The portion moves by `slope` times any change in its area.
        slope = (before @ tier.gain[kind]).sum(axis=2, keepdims=True)
        after = np.matmul(slope, tier.own[kind], out=shared[rows])
        yield rows, (slope @ tier.below[kind] + after - 2 * before) @ np.ascontiguousarray(slope.mT)
