"""The covariance of the estimate over the tree, by kinds of area.

An estimate's error has a covariance, and may also be arbitrary in directions that nothing measures.
Those are carried as a second covariance of infinite weight, so arrays here are `(kinds, parts, layers,
classes, classes)`: one layer where everything is determined, and otherwise two. Parts never mix.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.compiled import compiled
from topdown.publish.inference.directions import Directions
from topdown.publish.inference.kinds import Tree, combine

_SLICE_NUMBERS = 30_000


class Tier(NamedTuple):
    """One level after the upward pass.

    `own` is the covariance of an area's estimate from its subtree, and `below` that of the sum of its
    children's. Of a change in the area's table, a child takes Σ over layers of its `own` times `gain`.
    """

    own: Floats
    below: Floats
    gain: Floats


def upward(tree: Tree, directions: Sequence[Directions], precisions: Floats, parts: Ints) -> list[Tier]:
    """Each level from the top. `precisions` holds the operator of each level's own measurements."""
    layers = 1 + bool(directions[-1].unknown[:, parts].any())
    tiers: list[Tier] = []
    for kinds, known, precision in zip(tree.levels[::-1], directions[::-1], precisions[::-1], strict=True):
        shape = (len(kinds), len(parts), layers, *precision.shape[1:])
        tier = Tier(np.zeros(shape), np.zeros(shape), np.zeros(shape))
        projectors = [each[:, parts] for each in known.projectors]
        for rows in slices(shape):
            if tiers:
                combine(kinds.children, tiers[0].own, rows, tier.below[rows])
            _merge(
                Tier(*(each[rows] for each in tier)),
                projectors,
                known.of[rows],
                precision[parts],
                bool(tiers),
            )
        if not tiers:
            tier.own[:, :, 0] *= tree.scales[:, None, None, None]
        tiers.insert(0, tier)
    return tiers


def _merge(tier: Tier, projectors: Sequence[Floats], cases: Ints, precision: Floats, upper: bool) -> None:
    """Fill in `own` and `gain`, from `below` and the areas' own measurements."""
    (own, below, gain), (informed_below, unknown_below, informed, unknown) = tier, projectors
    if upper:
        _invert(below[:, :, 0], informed_below, cases, gain[:, :, 0])
    _invert(gain[:, :, 0] + precision, informed, cases, own[:, :, 0])
    if own.shape[2] == 2:
        own[:, :, 1] = unknown[cases]
        if upper:
            _invert(below[:, :, 1], unknown_below, cases, gain[:, :, 1])
            gain[:, :, 1] -= gain[:, :, 1] @ below[:, :, 0] @ gain[:, :, 0]


def downward(tree: Tree, tiers: Sequence[Tier]) -> list[Floats]:
    """For each of these top levels, the sum over its areas of the final estimate's covariance.

    A child's covariance is linear in its parent's, so sums over the areas of each kind are enough.
    """
    totals: list[Floats] = []
    inherited = None
    for kinds, tier in zip(tree.levels, tiers, strict=False):
        count, parts, layers, size, _ = tier.own.shape
        areas, total = np.bincount(kinds.of)[:, None, None, None, None] * 1.0, np.zeros(tier.own.shape[1:])
        passed = np.empty((count, parts, layers, layers * size, layers * size))
        for rows in slices(tier.own.shape):
            sums = areas[rows] * tier.own[rows]
            if inherited:
                own = _stacked(tier.own[rows])
                sums += own.mT @ combine(*inherited, rows) @ own
            total += sums.sum(axis=0)
            passed[rows] = _passed(tier.gain[rows], tier.below[rows], sums, areas[rows])
        totals.append(total)
        inherited = kinds.children.T.tocsr(), passed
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


@compiled
def _invert(operators: Floats, projectors: Floats, cases: Ints, inverses: Floats) -> None:
    """`symmetry.inverse_on`, into zeroed `inverses`. It visits only the classes in the projector's range,
    which known zeros make few."""
    size = operators.shape[-1]
    used, block = np.empty(size, np.int64), np.empty(size * size)
    for i in range(len(operators)):
        for t in range(operators.shape[1]):
            projector, n, plain = projectors[cases[i], t], 0, True
            for k in range(size):
                if projector[k, k] > 1e-12:
                    used[n], n, plain = k, n + 1, plain and projector[k, k] > 1 - 1e-14
            inside = block[: n * n].reshape(n, n)
            for j in range(n):
                for k in range(n):
                    inside[j, k] = operators[i, t, used[j], used[k]]
            if plain:
                _sweep(inside)
            else:
                on = np.ascontiguousarray(projector[used[:n]][:, used[:n]])
                inside = on @ inside @ on
                inside += np.trace(inside) / n * (np.eye(n) - on)
                _sweep(inside)
                inside = on @ inside @ on
            for j in range(n):
                for k in range(n):
                    inverses[i, t, used[j], used[k]] = inside[j, k]


@compiled
def _sweep(matrix: Floats) -> None:
    """Invert a positive definite matrix in place, by Gauss-Jordan elimination."""
    for k in range(len(matrix)):
        pivot = 1 / matrix[k, k]
        matrix[k, k] = 1
        for j in range(len(matrix)):
            matrix[k, j] *= pivot
        for i in range(len(matrix)):
            if i != k:
                factor, matrix[i, k] = matrix[i, k], 0
                for j in range(len(matrix)):
                    matrix[i, j] -= factor * matrix[k, j]
