"""Strata: areas whose subtrees have the same shape and the same known zeros.

Two block groups of 20 blocks each, with no group quarters in any, have estimates of one covariance
whoever lives there. So a covariance is worked out once for each stratum, and not for each area.

In each stratum, a *direction* of the table is known exactly, measured, or neither. With an invariant total
and a query by sex, the total is known exactly, women less men is measured, and nothing tells the young from
the old. That depends on which queries are measured and not on how well, so no rank is decided from weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
from topdown.postprocess.estimate.symmetry import Symmetry, span
from topdown.postprocess.groups import combine, distinct_rows, tally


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
        patterns, pattern = _patterns(design, geography)
        scale = np.broadcast_to(1 if respondents is None else respondents, pattern.shape)
        if not scale.all():  # An area of no respondents is known to be empty.
            pattern = np.where(scale > 0, pattern, len(patterns))
            patterns = np.vstack([patterns, np.zeros_like(patterns[:1])])
        examples, strata = distinct(pattern + scale * np.int64(len(patterns)))
        levels = [
            Strata(strata, tally(np.arange(len(examples)), pattern[examples], len(examples), len(patterns)))
        ]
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
    shown = np.zeros(count, bool)
    shown[examples] = True
    shown = shown[parents]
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


def _patterns(design: Design, geography: Geography) -> tuple[Bools, Ints]:
    """The patterns of allowed classes, `(patterns, classes)`, and that of each smallest area."""
    areas, rows = alike_bounds(design, geography)
    allowed = allowed_classes(design, areas)
    examples, patterns = distinct_rows(allowed)
    return allowed[examples], patterns[rows]


@dataclass(frozen=True, eq=False)
class Directions:
    """Projectors `(cases, parts, classes, classes)` for one level, where stratum `k` is case `of[k]`."""

    of: Ints
    informed_below: Floats
    """What the children's estimates tell with some error, and `unknown_below` what they do not tell."""
    unknown_below: Floats
    informed: Floats
    """The same two, once the area's own measurements and invariants are added."""
    unknown: Floats

    @property
    def projectors(self) -> list[Floats]:
        return [self.informed_below, self.unknown_below, self.informed, self.unknown]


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
        unknown = _span(combine(sets.children, unknown))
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


def _span(operators: Floats) -> Floats:
    return span(operators) if operators.any() else operators


def _rounded(*projectors: Floats) -> Ints:
    return np.hstack([np.rint(each.reshape(len(each), -1) * 2**30).astype(np.int32) for each in projectors])
