"""The upward pass: the best linear unbiased estimate of each area from its own subtree."""

from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Floats, Ints
from topdown.postprocess.estimate.observed import Observed, sum_rows
from topdown.postprocess.estimate.symmetry import Symmetry, inverse_on, span


class Estimate(NamedTuple):
    """What is known of some areas' tables: `mean` is `(areas, cells)`, and the rest are operators.

    A direction outside the range of `free` is known exactly, from known zeros and invariants. About one
    in the range of `unknown`, nothing has been measured. `covariance` covers the others. All four add up
    over independent areas.
    """

    mean: Floats
    covariance: Floats
    free: Floats
    unknown: Floats

    @staticmethod
    def blank(symmetry: Symmetry, allowed: Bools) -> "Estimate":
        """Nothing known, except that the classes not `allowed`, `(areas, classes)`, are empty."""
        free = symmetry.diagonal(allowed)
        return Estimate(np.zeros((len(allowed), len(symmetry.classes))), np.zeros(free.shape), free, free)

    def of(self, areas: slice | Ints) -> "Estimate":
        return Estimate(*(field[areas] for field in self))

    def into(self, groups: Ints, size: int) -> "Estimate":
        """The estimates of sums of areas, where area `i` belongs to `groups[i]`."""
        return Estimate(*(sum_rows(field, groups, size) for field in self))


def merge(symmetry: Symmetry, below: Estimate, own: Observed, exact: Observed) -> tuple[Estimate, Floats]:
    """Combine the sums of the children's estimates with the areas' own measurements and invariants.

    Also returns the precision H, such that (x − mean)ᵀ H (x − mean) is the weighted squared error of
    everything measured in the subtree, for any table x that has the exactly known parts right.
    """
    free = span(below.free)
    allowed = (np.einsum("atkk->ak", free) > 1e-9)[:, symmetry.classes]
    informed = free - span(below.unknown) if below.unknown.any() else free
    inherited = inverse_on(below.covariance, informed)
    start, pull = below.mean, np.zeros_like(below.mean)
    if exact.margins:
        stated = free @ exact.precision(symmetry) @ free
        fixed = span(stated)
        shift = symmetry.apply(inverse_on(stated, fixed), exact.pull(start, allowed))
        start, pull, free = start + shift, -symmetry.apply(inherited, shift), span(free - fixed)
    if informed is not free:
        measured = own.precision(symmetry, np.ones((1, len(own.margins))))
        complete = np.linalg.eigvalsh(measured).min() > 1e-6
        informed = free if complete else span(free @ (measured + informed) @ free)
    precision = own.precision(symmetry) + inherited
    covariance = inverse_on(precision, informed)
    mean = start + symmetry.apply(covariance, pull + own.pull(start, allowed))
    return Estimate(mean, covariance, free, free - informed), precision


def total_variance(symmetry: Symmetry, covariance: Floats) -> Floats:
    """The variance of each area's total: `(areas,)`."""
    return np.asarray(np.einsum("akl,kl->a", covariance[:, -1], symmetry.scale[-1]))
