"""The variance of a sum over any group of smallest areas, such as a town that cuts across tracts.

The town meets each tract in an *intersection*. One that is the whole tract has the tract's covariance.
For a partial one, the upward pass also carries its covariance with the whole tract, since that says how
far the tract's own measurements move it. Intersections that are built alike form strata, as areas do.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.groups import combine, tally
from topdown.publish.inference.covariances import LevelCovariances, slices
from topdown.publish.inference.strata import Tree, distinct, stratify


@dataclass(frozen=True, eq=False)
class Composition:
    """What some unions of areas are made of: `(unions, strata)` counts of whole and of partial areas."""

    whole: csr_array
    partial: csr_array

    @staticmethod
    def of(counts: csr_array, whole_strata: int) -> "Composition":
        return Composition(counts[:, :whole_strata], counts[:, whole_strata:])

    def add(self, whole: Floats, partial: Floats, rows: slice = slice(None)) -> Floats:
        """Each union's sum of a quantity that is given for every stratum of whole and of partial areas."""
        return combine(self.partial, partial, rows, combine(self.whole, whole, rows))


class Partials(NamedTuple):
    """A level's strata of partial intersections: that of the area which each cuts, and its children."""

    areas: Ints
    children: Composition


@dataclass(frozen=True, eq=False)
class Intersections:
    """`levels` are those above the lowest, from the top. `groups` are unions of the top level's."""

    levels: tuple[Partials, ...]
    groups: Composition

    @staticmethod
    def of(tree: Tree, members: csr_array) -> "Intersections":
        """`members` is `(groups, smallest areas)`. Groups may overlap.

        Going up, intersection `i` is that of `groups[i]` and `areas[i]`, and is in `strata[i]`. A level's
        strata of partial intersections are numbered after its strata of whole areas.
        """
        (groups, areas), count = members.nonzero(), members.shape[0]
        areas, groups = areas[tree.open[areas]], groups[tree.open[areas]]
        strata, partial_strata, counted = tree.levels[-1].of[areas], 0, tree.open
        levels: list[Partials] = []
        for depth in reversed(range(len(tree.levels) - 1)):
            above, below = tree.levels[depth], tree.levels[depth + 1]
            parents = tree.geography.levels[depth + 1].parents
            examples, holder = distinct(parents[areas] * np.int64(count) + groups)
            areas, groups = parents[areas[examples]], groups[examples]
            children = np.bincount(parents[counted], minlength=len(above.of))
            partial = np.bincount(holder[strata < len(below)], minlength=len(areas)) < children[areas]
            inside, numbers, width = partial[holder], np.cumsum(partial) - 1, len(below) + partial_strata
            # The area's own stratum counts as one more child, so that it tells intersections apart too.
            found = stratify(
                np.concatenate([numbers[holder[inside]], numbers[partial]]),
                np.concatenate([strata[inside], width + above.of[areas[partial]]]),
                int(partial.sum()),
                width + len(above),
            )
            made_of = Composition.of(found.children[:, :width], len(below))
            levels.insert(0, Partials(found.children[:, width:].indices, made_of))
            strata, partial_strata, counted = above.of[areas], len(found), children > 0
            strata[partial] = len(above) + found.of
        top = len(tree.levels[0])
        made_of = Composition.of(tally(groups, strata, count, top + partial_strata), top)
        return Intersections(tuple(levels), made_of)

    def each(
        self,
        covariances: Sequence[LevelCovariances],
        wholes: Sequence[Floats],
        read: Callable[[Floats], Floats],
    ) -> Floats:
        """Each group's variances. `read` takes them from a covariance, and `wholes` are each level's own."""
        variances = wholes[-1][:0]
        for depth, changes in self._changes(covariances):
            variances = self.levels[depth].children.add(wholes[depth + 1], variances)
            for rows, change in changes:
                variances[rows] += read(change)
        return self.groups.add(wholes[0], variances)

    def total(self, covariances: Sequence[LevelCovariances]) -> Floats:
        """The sum of all the groups' covariances."""
        uses, total = [np.ones(self.groups.whole.shape[0])], np.zeros(covariances[0].own.shape[1:])
        compositions = [self.groups, *(level.children for level in self.levels)]
        for composition, level in zip(compositions, covariances, strict=True):
            total += np.tensordot(uses[-1] @ composition.whole, level.own, 1)
            uses.append(uses[-1] @ composition.partial)
        for depth, changes in self._changes(covariances):
            for rows, change in changes:
                total += (uses[depth + 1][rows] @ change.reshape(len(change), -1)).reshape(total.shape)
        return total

    def _changes(
        self, covariances: Sequence[LevelCovariances]
    ) -> Iterator[tuple[int, Iterator[tuple[slice, Floats]]]]:
        """Level by level upward, how the areas' own measurements change their intersections' covariances."""
        partial = covariances[-1].own[:0]
        for depth in reversed(range(len(self.levels))):
            shared = np.empty((len(self.levels[depth].areas), *partial.shape[1:]))
            whole = covariances[depth + 1].own
            yield depth, _level_changes(self.levels[depth], covariances[depth], whole, partial, shared)
            partial = shared


def _level_changes(
    partials: Partials, level: LevelCovariances, whole: Floats, partial: Floats, shared: Floats
) -> Iterator[tuple[slice, Floats]]:
    """Also fills in `shared`, the covariance of each intersection with its area.

    `whole` and `partial` are the same covariance for the level below.
    """
    for rows in slices(shared.shape):
        before, area = partials.children.add(whole, partial, rows), partials.areas[rows]
        # The intersection moves by `slope` times any change in its area.
        slope = (before @ level.gain[area]).sum(axis=2, keepdims=True)
        after = np.matmul(slope, level.own[area], out=shared[rows])
        yield rows, (slope @ level.below[area] + after - 2 * before) @ np.ascontiguousarray(slope.mT)
