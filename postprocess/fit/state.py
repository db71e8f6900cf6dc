"""The arrays of the `native` solver. The children are the inner index, so that their loops run fast."""

from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.family import Objective, Region


class State(NamedTuple):
    """All that one sweep hands to the next."""

    moving: Floats
    """All that is linear in the table, and so moves with its momentum. The next three are views of it."""
    table: Floats
    """`(cells, children)`."""
    products: Floats
    """`(sums of the layout, children)`: those of a cell add up to its entry of H times the table."""
    sums: Floats
    """`(rows + 1, children)`."""
    previous: Floats
    """`moving`, as the sweep before left it."""
    curvature: Floats
    """`(cells, children)`: the diagonal of H, kept positive. It sets the length of steps, not the optimum."""
    penalties: Floats
    """`(rows, children)`, as are the next two."""
    multipliers: Floats
    aims: Floats
    """A row is pulled towards its aim, which is a point within its bounds less its scaled multiplier."""
    prices: Floats
    """`(cells,)`: the multipliers of the parent's counts."""
    order: Ints
    """`(cells,)`: the active cells come first, in the order of their turns."""
    history: Floats
    """`(2, sweeps)`: the length of the table's path so far, and the fall of the objective per count."""
    scratch: Floats
    """`(3, children)`, for one cell's turn."""
    counters: Ints
    """The shuffle's seed, the number of active cells, and the sweeps since momentum was last dropped."""

    @staticmethod
    def of(objective: Objective, region: Region, sweeps: int) -> "State":
        (cells, children), layout = objective.linear.shape, objective.layout
        first_row = cells + len(layout.classes)
        moving = np.zeros((first_row + len(region.low) + 1, children))
        curvature = _curvature(objective)
        return State(
            moving=moving,
            table=moving[:cells],
            products=moving[cells:first_row],
            sums=moving[first_row:],
            previous=np.zeros(moving.shape),
            curvature=curvature,
            penalties=_penalties(curvature[0], region),
            multipliers=np.zeros(region.low.shape),
            aims=np.zeros(region.low.shape),
            prices=np.zeros(cells),
            order=np.arange(cells),
            history=np.empty((2, sweeps)),
            scratch=np.empty((3, children)),
            counters=np.array([1, cells, 0]),
        )


def _curvature(objective: Objective) -> Floats:
    by_class = (
        objective.coefficients.diagonal(0, 2, 3)[objective.kinds].sum(axis=1).T + objective.total_weights
    )
    largest = by_class.max() or 1.0
    by_class[by_class <= 1e-12 * largest] = largest  # Nothing measures these, up to rounding error.
    return np.asarray(by_class[objective.layout.classes[objective.layout.entry[0]]])


def _penalties(curvatures: Floats, region: Region) -> Floats:
    """As stiff as a child's first cell, or as the softest of its siblings, one of which must move with it."""
    if not len(region.low):
        return np.zeros(region.low.shape)
    least = np.sort(curvatures)[:2].max()
    return np.where((region.low > 0) | (region.high < np.inf), np.maximum(curvatures, least), 0.0)
