"""The covariance of the estimate over the tree, for each stratum of areas.

An estimate's error has a covariance, and may also be arbitrary in directions that nothing measures.
Those are carried as a second covariance of infinite weight, so arrays here are `(strata, parts, layers,
classes, classes)`: one layer where everything is determined, and otherwise two. Parts never mix.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.estimate.symmetry import inverse_on
from topdown.postprocess.groups import combine
from topdown.publish.inference.directions import Directions
from topdown.publish.inference.strata import Tree

_SLICE_NUMBERS = 30_000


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
        areas, total = np.bincount(strata.of)[:, None, None, None, None] * 1.0, np.zeros(level.own.shape[1:])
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
    size, gain = gain.shape[-1], _stacked(gain)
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
