"""Where a model's numbers lie within their declared ends, from noisy histograms.

Gradient descent crawls on a number that fills little of its scale. So the first epochs each draw one
histogram of every number, whose knots lie at doubling distances from its present centre. A record is shared
between the two knots beside it, which keeps the mean. The next histogram is centred on that mean, and the
last gives the scale. These are sums of vectors no longer than 1, so the kernel treats them as gradients.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import binary_propagation

from topdown.common.arrays import Floats
from topdown.models.settings import SCALING_EPOCHS, Number, Regression

_DISTANCES = 2.0 ** np.arange(-63, 1)
_KNOTS = np.concatenate([-_DISTANCES[::-1], [0], _DISTANCES])
"""In widths of the declared range."""
_SIGNIFICANT, _IN_TAIL = 5, 2
"""Standard deviations. Noise alone puts the first on a knot in about one histogram of 30,000. The second is
enough for a knot beside one that holds records."""
_LEAST_NOISE = 0.01
"""Of a record. A smaller count is the edge of a record that lies at the next knot."""


@dataclass(frozen=True)
class Scale:
    """Of one number, in the units of `Number.position`."""

    centre: float
    reach: float
    """How far from the centre the values lie, but for as few as the noise hides."""
    spread: float
    """How far most of them lie: two standard deviations, and at most the reach."""

    @staticmethod
    def declared(number: Number) -> "Scale":
        return Scale(number.position(float(number.low + number.high) / 2), 1 / 2, 1 / 2)


class Scaling:
    """A learner of the `scales`, which are by the numeric variables' columns in the records."""

    def __init__(self, model: Regression) -> None:
        self._numbers = {k: each.number for k, each in enumerate(model.variables) if each.number}
        self.scales = {k: Scale.declared(number) for k, number in self._numbers.items()}
        # The knots are densest at the centre, and numbers in too wide a range are usually near zero.
        self._centres = dict.fromkeys(self._numbers, 0.0)
        self._batches, self._steps = model.training.batches, 0
        self._counts = np.zeros((len(self._numbers), len(_KNOTS)))
        self._length = math.sqrt(len(self._numbers))
        self._noise = max(model.noise(epoch=0) * self._length * math.sqrt(self._batches), _LEAST_NOISE)

    @property
    def finished(self) -> bool:
        return not self._numbers or self._steps == SCALING_EPOCHS * self._batches

    def gradients(self, records: Floats) -> Floats:
        """`(records, numbers * knots)`: each record's part in the histograms."""
        shares, rows = np.zeros((len(records), *self._counts.shape)), np.arange(len(records))
        for k, (column, centre) in enumerate(self._centres.items()):
            place = np.interp(records[:, column].astype(float) - centre, _KNOTS, np.arange(len(_KNOTS)))
            below = np.minimum(place.astype(int), len(_KNOTS) - 2)
            shares[rows, k, below] = (below + 1 - place) / self._length
            shares[rows, k, below + 1] = (place - below) / self._length
        return shares.reshape(len(records), self._counts.size)

    def step(self, gradient: Floats) -> None:
        self._steps += 1
        self._counts += gradient.reshape(self._counts.shape) * self._length
        if self._steps % self._batches == 0:
            for column, counts in zip(self._numbers, self._counts, strict=True):
                self._update(column, counts)
            self._counts[:] = 0

    def _update(self, column: int, counts: Floats) -> None:
        """A histogram that shows nothing above its noise leaves the scale as it was."""
        significant = counts > _SIGNIFICANT * self._noise
        if not significant.any():
            return
        held = binary_propagation(significant, mask=counts > _IN_TAIL * self._noise)
        knots, weights, number = _KNOTS[held], counts[held], self._numbers[column]
        low, high = number.position(float(number.low)), number.position(float(number.high))
        mean = float(np.average(knots, weights=weights))
        centre = self._centres[column] = min(max(self._centres[column] + mean, low), high)
        if np.ptp(np.flatnonzero(significant)) > 1:
            reach = min(float(np.abs(knots - mean).max()), max(high - centre, centre - low))
            deviation = math.sqrt(np.average((knots - mean) ** 2, weights=weights))
            self.scales[column] = Scale(centre, reach, min(2 * deviation, reach))
        else:  # Two neighbouring knots may hold one common value, which says nothing of the others' spread.
            self.scales[column] = replace(self.scales[column], centre=centre)
