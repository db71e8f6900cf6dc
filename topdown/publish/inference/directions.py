"""Which directions of an area's table are known exactly, which are measured, and which are neither.

With an invariant total and a query by sex, the total is known exactly, women less men is measured, and
nothing tells the young from the old.
That depends on which queries are measured and not on how well, so no rank is ever decided from weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.common.margins import Margin
from topdown.postprocess.estimate.symmetry import Symmetry, span
from topdown.postprocess.groups import combine, distinct_rows
from topdown.publish.inference.strata import Tree, stratify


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
        free, unknown = span(combine(sets.children, free)), _span(combine(sets.children, unknown))
        examples, cases = distinct_rows(_rounded(free, unknown))
        free, unknown_below, cases = free[examples], unknown[examples], cases[sets.of]
        informed_below = free - unknown_below
        free = _unseen(symmetry, free, list(exact.values()))
        unknown = _unseen(symmetry, unknown_below, [*exact.values(), *margins])
        levels.insert(0, Directions(cases, informed_below, unknown_below, free - unknown, unknown))
    return levels


def grams(symmetry: Symmetry, margins: Sequence[Margin]) -> Floats:
    """The operator QᵀQ of each margin Q."""
    return np.array([symmetry.gram(margin) for margin in margins]).reshape(-1, *symmetry.shape)


def _unseen(symmetry: Symmetry, projectors: Floats, margins: Sequence[Margin]) -> Floats:
    """The projectors on those of the given directions that change none of the margins."""
    if not margins or not projectors.any():
        return projectors
    seen = span(grams(symmetry, margins).sum(axis=0))
    return span(projectors - span(projectors @ seen @ projectors))


def _span(operators: Floats) -> Floats:
    return span(operators) if operators.any() else operators


def _rounded(*projectors: Floats) -> Ints:
    return np.hstack([np.rint(each.reshape(len(each), -1) * 2**30).astype(np.int32) for each in projectors])
