"""The covariance of the estimate over the tree, worked out once for each stratum of areas.

A *stratum* is the areas whose subtrees have the same shape and the same known zeros. Two block groups of 20
blocks each, with no group quarters in any, have estimates of one covariance whoever lives there.

In each stratum, a *direction* of the table is known exactly, measured, or neither. With an invariant total
and a query by sex, the total is known exactly, women less men is measured, and nothing tells the young from
the old. That depends on which queries are measured and not on how well, so no rank is decided from weights.

The error in directions that nothing measures is carried as a second covariance, of infinite weight. So arrays
here are `(strata, parts, layers, classes, classes)`, with one layer if everything is determined, and
otherwise two. Parts never mix.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.margins import Margin
from topdown.engine.observing import allowed_classes
from topdown.geography.batches import Areas, Batch
from topdown.geography.tree import Geography
from topdown.pipeline.design import Design
from topdown.postprocess.estimate.symmetry import Symmetry, inverse_on, span
from topdown.postprocess.groups import combine, distinct_rows, tally

_SLICE_NUMBERS = 30_000
"""The several arrays of a slice this large stay in the processor's cache together."""


@dataclass(frozen=True, eq=False)
class Strata:
    """Area `i` is in stratum `of[i]`. An area in stratum `s` has `children[s, k]` children in stratum `k`."""

    of: Ints
    children: csr_array

    def __len__(self) -> int:
        return int(self.children.shape[0])


@dataclass(frozen=True, eq=False)
class Tree:
    """The measured tree by strata. The smallest areas' children are their patterns of known zeros."""

    design: Design
    geography: Geography
    levels: tuple[Strata, ...]
    patterns: Bools
    """`(patterns, classes)`: the classes that may hold somebody."""
    scales: Floats
    """For each stratum of smallest area, what its noise variances are multiplied by."""
    open: Bools
    """`(smallest areas,)`: false where every cell is a known zero. Strata do not count such children."""

    @staticmethod
    def of(design: Design, geography: Geography, respondents: Ints | None = None) -> "Tree":
        """`respondents`, `(smallest areas,)`, scales the local model's noise. By default it is 1."""
        areas, rows = alike_bounds(design, geography)
        allowed = allowed_classes(design, areas)
        examples, kinds = distinct_rows(allowed)
        patterns, pattern = allowed[examples], kinds[rows]
        scale = np.broadcast_to(1 if respondents is None else respondents, pattern.shape)
        if not scale.all():  # An area of no respondents is known to be empty.
            pattern = np.where(scale > 0, pattern, len(patterns))
            patterns = np.vstack([patterns, np.zeros_like(patterns[:1])])
        examples, strata = distinct(pattern + scale * np.int64(len(patterns)))
        count = len(examples)
        levels = [Strata(strata, tally(np.arange(count), pattern[examples], count, len(patterns)))]
        counted = is_open = patterns.sum(axis=1)[pattern] > 0
        for above, level in zip(geography.levels[-2::-1], geography.levels[:0:-1], strict=True):
            below = levels[0]
            levels.insert(0, stratify(level.parents[counted], below.of[counted], len(above), len(below)))
            counted = np.ones(len(above), bool)
        return Tree(design, geography, tuple(levels), patterns, scale[examples].astype(np.float64), is_open)


def stratify(parents: Ints, children: Ints, count: int, strata: int) -> Strata:
    """The strata of `count` parents, from each child's parent and stratum, which is one of `strata`.

    Families are compared by a sum of random 64-bit marks. Among a million strata, the chance that any
    two are confused is about one in ten million.
    """
    sums = np.zeros(count, np.int64)
    np.add.at(sums, parents, _marks(strata)[children])
    examples, of = distinct(sums)
    shown = np.isin(parents, examples, kind="table")
    return Strata(of, tally(of[parents[shown]], children[shown], len(examples), strata))


def distinct(keys: NDArray[Any]) -> tuple[Ints, Ints]:
    """The position of the first of each distinct key, and for each key the number of that example."""
    numbers, values = pd.factorize(keys)
    examples = np.empty(len(values), np.int64)
    examples[numbers[::-1]] = np.arange(len(keys))[::-1]
    return examples, numbers


def alike_bounds(design: Design, geography: Geography) -> tuple[Areas, Ints]:
    """One smallest area for each distinct row of the columns that constraints name, and each area's row."""
    names, table = design.pipeline.bound_columns, geography.table
    sums = np.zeros(len(table), np.int64)
    for mark, name in zip(_marks(len(names)), names, strict=True):
        sums += mark * np.asarray(table[name], np.int64)
    examples, rows = distinct(sums)
    columns = {f"column {name}": table[name].take(examples).combine_chunks() for name in names}
    batch = Batch(len(geography.levels) - 1, 0, 0, len(examples), None, range(0))
    return Areas(batch, pa.record_batch({"area": geography.levels[-1].ids.take(examples), **columns})), rows


def _marks(count: int) -> Ints:
    """Random 64-bit numbers, the same each time. Their sums wrap around."""
    return np.random.default_rng(0).integers(-(2**63), 2**63, count)


class Directions(NamedTuple):
    """Projectors `(cases, parts, classes, classes)` for one level, where stratum `k` is case `of[k]`."""

    of: Ints
    informed_below: Floats
    """What the children's estimates tell with some error, and `unknown_below` what they do not tell."""
    unknown_below: Floats
    informed: Floats
    """The same two, once the area's own measurements and invariants are added."""
    unknown: Floats


def find_directions(tree: Tree, measured: Sequence[Sequence[Margin]]) -> list[Directions]:
    """For each level from the top, given the margins that are measured in each."""
    symmetry = tree.design.symmetry
    free = unknown = symmetry.diagonal(tree.patterns)
    cases = np.arange(len(free))
    levels: list[Directions] = []
    for strata, margins, exact in zip(
        tree.levels[::-1], measured[::-1], tree.design.rules.invariants[::-1], strict=True
    ):
        parents, children = strata.children.nonzero()
        parents, children = np.divmod(np.unique(parents * np.int64(len(free)) + cases[children]), len(free))
        sets = stratify(parents, children, len(strata), len(free))
        free = span(combine(sets.children, free))
        unknown = combine(sets.children, unknown)
        if unknown.any():
            unknown = span(unknown)
        examples, cases = distinct_rows(_rounded(free, unknown))
        free, unknown_below, cases = free[examples], unknown[examples], cases[sets.of]
        informed_below = free - unknown_below
        free = _unseen(symmetry, free, list(exact.values()))
        unknown = _unseen(symmetry, unknown_below, [*exact.values(), *margins])
        levels.insert(0, Directions(cases, informed_below, unknown_below, free - unknown, unknown))
    return levels


def _unseen(symmetry: Symmetry, projectors: Floats, margins: Sequence[Margin]) -> Floats:
    """The projectors on those of the given directions that change none of the margins."""
    if not margins or not projectors.any():
        return projectors
    seen = span(symmetry.grams(margins).sum(axis=0))
    return span(projectors - span(projectors @ seen @ projectors))


def _rounded(*projectors: Floats) -> Ints:
    return np.hstack([np.rint(each.reshape(len(each), -1) * 2**30).astype(np.int32) for each in projectors])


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
    levels: list[LevelCovariances] = []
    for strata, known, precision in zip(tree.levels[::-1], directions[::-1], precisions[::-1], strict=True):
        shape = (len(strata), len(parts), layers, *precision.shape[1:])
        own, below, gain = (np.zeros(shape) for _ in LevelCovariances._fields)
        for rows in _slices(shape):
            cases = np.ix_(known.of[rows], parts)
            if levels:
                combine(strata.children, levels[0].own, rows, below[rows])
                gain[rows, :, 0] = inverse_on(below[rows, :, 0], known.informed_below[cases])
            own[rows, :, 0] = inverse_on(gain[rows, :, 0] + precision[parts], known.informed[cases])
            if layers == 2:
                own[rows, :, 1] = known.unknown[cases]
            if layers == 2 and levels:
                inverse = inverse_on(below[rows, :, 1], known.unknown_below[cases])
                gain[rows, :, 1] = inverse - inverse @ below[rows, :, 0] @ gain[rows, :, 0]
        if not levels:
            own[:, :, 0] *= tree.scales[:, None, None, None]
        levels.insert(0, LevelCovariances(own, below, gain))
    return levels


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
        for rows in _slices(level.own.shape):
            sums = areas[rows] * level.own[rows]
            if inherited:
                own = _stacked(level.own[rows])
                sums += own.mT @ combine(*inherited, rows) @ own
            total += sums.sum(axis=0)
            passed[rows] = _passed(level.gain[rows], level.below[rows], sums, areas[rows])
        totals.append(total)
        inherited = strata.children.T.tocsr(), passed
    return totals


def _slices(shape: tuple[int, ...]) -> Iterator[slice]:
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


class Unions(NamedTuple):
    """Some unions of areas: `(unions, strata)` counts of the `whole` and the `partial` areas in each."""

    whole: csr_array
    partial: csr_array

    def add(self, whole: Floats, partial: Floats, rows: slice = slice(None)) -> Floats:
        """Each union's sum of a quantity that is given for every stratum of whole and of partial areas."""
        return combine(self.partial, partial, rows, combine(self.whole, whole, rows))


class Intersections:
    """Where groups of smallest areas, such as towns, meet the areas of the tree, such as tracts.

    An intersection that is the whole tract has the tract's covariance. For a partial one, the upward pass
    also carries its covariance with the whole tract, since that says how far the tract's own measurements
    move it. Intersections that are built alike form strata, as areas do.
    """

    def __init__(self, tree: Tree, members: csr_array) -> None:
        """`members` is `(groups, smallest areas)`. Groups may overlap.

        Going up, intersection `i` is that of `groups[i]` and `areas[i]`, and is in `strata[i]`. A level's
        strata of partial intersections are numbered after its strata of whole areas.
        """
        self._unions: list[Unions] = []
        """For each level from the top, what the groups or the level above's partial strata hold of it."""
        self._cut: list[Ints] = []
        """For each level but the lowest, the stratum of the area that each partial stratum cuts."""
        groups, areas = members.nonzero()
        self.count = count = members.shape[0]
        areas, groups = areas[tree.open[areas]], groups[tree.open[areas]]
        strata = tree.levels[-1].of[areas]
        partial_strata = 0
        counted = tree.open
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
            held = found.children
            self._unions.insert(0, Unions(held[:, : len(below)], held[:, len(below) : width]))
            self._cut.insert(0, held[:, width:].indices)
            strata = above.of[areas]
            partial_strata = len(found)
            counted = children > 0
            strata[partial] = len(above) + found.of
        top = len(tree.levels[0])
        held = tally(groups, strata, count, top + partial_strata)
        self._unions.insert(0, Unions(held[:, :top], held[:, top:]))

    def each(
        self, levels: Sequence[LevelCovariances], wholes: Sequence[Floats], read: Callable[[Floats], Floats]
    ) -> Floats:
        """Each group's variances. `read` takes them from a covariance, and `wholes` are each level's own."""
        changes = [np.zeros((each.whole.shape[0], *wholes[0].shape[1:])) for each in self._unions]
        for depth, rows, change in self._changes(levels):
            changes[depth + 1][rows] = read(change)
        variances = wholes[-1][:0]
        for unions, whole in zip(self._unions[::-1], wholes[::-1], strict=True):
            variances = unions.add(whole, variances) + changes.pop()
        return variances

    def total(self, levels: Sequence[LevelCovariances]) -> Floats:
        """The sum of all the groups' covariances."""
        uses = [np.ones(self.count)]
        total = np.zeros(levels[0].own.shape[1:])
        for unions, level in zip(self._unions, levels, strict=True):
            total += np.tensordot(uses[-1] @ unions.whole, level.own, 1)
            uses.append(uses[-1] @ unions.partial)
        for depth, rows, change in self._changes(levels):
            total += (uses[depth + 1][rows] @ change.reshape(len(change), -1)).reshape(total.shape)
        return total

    def _changes(self, levels: Sequence[LevelCovariances]) -> Iterator[tuple[int, slice, Floats]]:
        """Level by level upward, how the areas' own measurements change their intersections' covariances."""
        shared_below = levels[-1].own[:0]
        for depth, cut in reversed(list(enumerate(self._cut))):
            level = levels[depth]
            shared = np.empty((len(cut), *level.own.shape[1:]))  # Each one's covariance with its area.
            for rows in _slices(shared.shape):
                before = self._unions[depth + 1].add(levels[depth + 1].own, shared_below, rows)
                # The intersection moves by `slope` times any change in its area.
                slope = (before @ level.gain[cut[rows]]).sum(axis=2, keepdims=True)
                after = np.matmul(slope, level.own[cut[rows]], out=shared[rows])
                moved = slope @ level.below[cut[rows]] + after - 2 * before
                yield depth, rows, moved @ np.ascontiguousarray(slope.mT)
            shared_below = shared
