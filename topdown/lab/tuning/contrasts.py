"""The contrasts between cells, grouped by which queries tell something about them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from topdown.common.arrays import Bools, Floats
from topdown.common.margins import Margin
from topdown.common.schema import Schema


@dataclass(frozen=True, eq=False)
class Contrasts:
    """Query `q` sees the `sizes[k]` contrasts of direction `k` where `seen[q, k]`.

    They are the eigenspaces that all the queries' QᵀQ share, if the recodes of each attribute nest and
    have groups of equal size. Otherwise they are an approximation.
    """

    seen: Bools
    sizes: Floats


def find_contrasts(schema: Schema, margins: Sequence[Margin]) -> Contrasts:
    seen, sizes = np.ones((len(margins), 1), bool), np.ones(1)
    for attribute, values in enumerate(schema.shape):
        unused = (0,) * values
        own = _of_attribute(
            [next((a.codes for a in each.axes if a.attribute == attribute), unused) for each in margins]
        )
        pairs = (seen[:, :, None] & own.seen[:, None]).reshape(len(margins), -1)
        seen, merged = np.unique(pairs, axis=1, return_inverse=True)
        sizes = np.bincount(merged.ravel(), np.outer(sizes, own.sizes).ravel()).astype(float)
    kept = seen.any(axis=0) & (sizes > 0)
    return Contrasts(seen[:, kept], sizes[kept])


def _of_attribute(groupings: Sequence[tuple[int, ...]]) -> Contrasts:
    """Each way to group the values adds the contrasts that the coarser ways lack."""
    ways = sorted(dict.fromkeys([(0,) * len(groupings[0]), *groupings]), key=max)
    sizes: list[int] = []
    for way in ways:
        coarser = sum(size for size, other in zip(sizes, ways, strict=False) if _refines(way, other))
        sizes.append(max(max(way) + 1 - coarser, 0))
    seen = [[_refines(grouping, way) for way in ways] for grouping in groupings]
    return Contrasts(np.array(seen), np.array(sizes, float))


def _refines(fine: tuple[int, ...], coarse: tuple[int, ...]) -> bool:
    return len(set(zip(fine, coarse, strict=True))) == len(set(fine))
