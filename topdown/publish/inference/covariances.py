"""The covariance of the estimate over the tree, for each stratum of areas.

An estimate's error has a covariance, and may also be arbitrary in directions that nothing measures.
Those are carried as a second covariance of infinite weight, so arrays here are `(strata, parts, layers,
classes, classes)`: one layer where everything is determined, and otherwise two. Parts never mix.

A group of smallest areas, such as a town, meets each tract in an *intersection*. One that is the whole tract
has the tract's covariance. For a partial one, the upward pass also carries its covariance with the whole
tract, since that says how far the tract's own measurements move it. Intersections that are built alike form
strata, as areas do.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.estimate.symmetry import inverse_on
from topdown.postprocess.groups import combine, tally
from topdown.publish.inference.strata import Directions, Tree, distinct, stratify

_SLICE_NUMBERS = 30_000
"""The several arrays of a slice this large stay in the processor's cache together."""


class LevelCovariances(NamedTuple):
    """One level after the upward pass.

    `own` is the covariance of an area's estimate from its subtree, and `below` that of the sum of its
    children's. Of a change in the area's table, a child takes Σ over layers of its `own` times `gain`.
    """

    own: Floats
    below: Floats
    gain: Floats


def upward(
    tree: Tree, directions: Sequence[Directions], precisions: Floats, parts: Ints
) -> list[LevelCovariances]:
    """Each level from the top. `precisions` holds the operator of each level's own measurements."""
    layers = 1 + bool(directions[-1].unknown[:, parts].any())
    covariances: list[LevelCovariances] = []
    for strata, known, precision in zip(tree.levels[::-1], directions[::-1], precisions[::-1], strict=True):
        shape = (len(strata), len(parts), layers, *precision.shape[1:])
        level = LevelCovariances(np.zeros(shape), np.zeros(shape), np.zeros(shape))
        projectors = [each[:, parts] for each in known.projectors]
        for rows in slices(shape):
            if covariances:
                combine(strata.children, covariances[0].own, rows, level.below[rows])
            _merge(
                LevelCovariances(*(each[rows] for each in level)),
                projectors,
                known.of[rows],
                precision[parts],
                bool(covariances),
            )
        if not covariances:
            level.own[:, :, 0] *= tree.scales[:, None, None, None]
        covariances.insert(0, level)
    return covariances


def _merge(
    level: LevelCovariances, projectors: Sequence[Floats], cases: Ints, precision: Floats, upper: bool
) -> None:
    """Fill in `own` and `gain`, from `below` and the areas' own measurements."""
    (own, below, gain), (informed_below, unknown_below, informed, unknown) = level, projectors
    if upper:
        gain[:, :, 0] = inverse_on(below[:, :, 0], informed_below[cases])
    own[:, :, 0] = inverse_on(gain[:, :, 0] + precision, informed[cases])
    if own.shape[2] == 2:
        own[:, :, 1] = unknown[cases]
        if upper:
            gain[:, :, 1] = inverse_on(below[:, :, 1], unknown_below[cases])
            gain[:, :, 1] -= gain[:, :, 1] @ below[:, :, 0] @ gain[:, :, 0]


def downward(tree: Tree, covariances: Sequence[LevelCovariances]) -> list[Floats]:
    """For each of these top levels, the sum over its areas of the final estimate's covariance.

    A child's covariance is linear in its parent's, so sums over the areas of each stratum are enough.
    """
    totals: list[Floats] = []
    inherited = None
    for strata, level in zip(tree.levels, covariances, strict=False):
        count, parts, layers, size, _ = level.own.shape
        areas = np.bincount(strata.of)[:, None, None, None, None].astype(np.float64)
        total = np.zeros(level.own.shape[1:])
        passed = np.empty((count, parts, layers, layers * size, layers * size))
        for rows in slices(level.own.shape):
            sums = areas[rows] * level.own[rows]
            if inherited:
                own = _stacked(level.own[rows])
                sums += own.mT @ combine(*inherited, rows) @ own
            total += sums.sum(axis=0)
            passed[rows] = _passed(level.gain[rows], level.below[rows], sums, areas[rows])
        totals.append(total)
        inherited = strata.children.T.tocsr(), passed
    return totals


def slices(shape: tuple[int, ...]) -> Iterator[slice]:
    """Runs of an array's rows that stay in the processor's cache."""
    size = 1 + _SLICE_NUMBERS // math.prod(shape[1:])
    return (slice(start, start + size) for start in range(0, shape[0], size))


def _passed(gain: Floats, below: Floats, sums: Floats, counts: Floats) -> Floats:
    """What parents add to a child's covariance, once it is multiplied on both sides by the child's own.

    A child with share K and own covariance U ends with U − KU − UKᵀ + K(below + parent's)Kᵀ.
    """
    size = gain.shape[-1]
    gain = _stacked(gain)
    passed = gain @ (counts * below + sums) @ gain.mT
    shares = (counts * gain)[:, :, 0]
    for layer in range(sums.shape[2]):
        own = slice(layer * size, (layer + 1) * size)
        passed[:, :, layer, :, own] -= shares
        passed[:, :, layer, own, :] -= shares.mT
    return np.asarray(passed)


def _stacked(layers: Floats) -> Floats:
    """The layers one above the other, as a single layer."""
    return layers.reshape(*layers.shape[:2], 1, -1, layers.shape[-1])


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
        (groups, areas) = members.nonzero()
        count = members.shape[0]
        areas, groups = areas[tree.open[areas]], groups[tree.open[areas]]
        strata = tree.levels[-1].of[areas]
        partial_strata = 0
        counted = tree.open
        levels: list[Partials] = []
        for depth in reversed(range(len(tree.levels) - 1)):
            above, below = tree.levels[depth], tree.levels[depth + 1]
            parents = tree.geography.levels[depth + 1].parents
            examples, holder = distinct(parents[areas] * np.int64(count) + groups)
            areas, groups = parents[areas[examples]], groups[examples]
            children = np.bincount(parents[counted], minlength=len(above.of))
            partial = np.bincount(holder[strata < len(below)], minlength=len(areas)) < children[areas]
            inside = partial[holder]
            numbers = np.cumsum(partial) - 1
            width = len(below) + partial_strata
            # The area's own stratum counts as one more child, so that it tells intersections apart too.
            found = stratify(
                np.concatenate([numbers[holder[inside]], numbers[partial]]),
                np.concatenate([strata[inside], width + above.of[areas[partial]]]),
                int(partial.sum()),
                width + len(above),
            )
            made_of = Composition.of(found.children[:, :width], len(below))
            levels.insert(0, Partials(found.children[:, width:].indices, made_of))
            strata = above.of[areas]
            partial_strata = len(found)
            counted = children > 0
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
        uses = [np.ones(self.groups.whole.shape[0])]
        total = np.zeros(covariances[0].own.shape[1:])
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
        before = partials.children.add(whole, partial, rows)
        area = partials.areas[rows]
        # The intersection moves by `slope` times any change in its area.
        slope = (before @ level.gain[area]).sum(axis=2, keepdims=True)
        after = np.matmul(slope, level.own[area], out=shared[rows])
        yield rows, (slope @ level.below[area] + after - 2 * before) @ np.ascontiguousarray(slope.mT)
