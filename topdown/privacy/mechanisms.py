"""The public description of the noise on one query. Drawing it is `topdown.privacy`'s job."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from topdown.common.arrays import Floats, Ints

Mechanism = Literal["discrete_gaussian", "geometric", "randomised-response", "rappor", "exact", "exponential"]


@dataclass(frozen=True)
class Noise:
    """A mechanism and its exact parameter. These add an integer k to each entry of a margin:

    `discrete_gaussian`: P(k) ∝ exp(-k² / 2σ²), and `parameter` is σ².
    `geometric`: P(k) ∝ exp(-|k| / t), and `parameter` is the scale t.
    `exact`: k is 0. It is for the numbers of respondents, which the local model discloses.

    `exponential` chooses a value with P ∝ exp(-x score), and `parameter` is x. It has no variance.
    """

    mechanism: Mechanism
    parameter: Fraction

    @property
    def variance(self) -> float:
        """The true variance, which for a small σ² is below σ². It underflows to 0 at huge budgets."""
        if self.mechanism == "exact":
            return 0.0
        parameter = float(self.parameter)
        if self.mechanism == "geometric":
            return 2 * math.exp(-1 / parameter) / math.expm1(-1 / parameter) ** 2
        if parameter > 4:  # The difference from σ² is of order exp(-2π²σ²).
            return parameter
        masses = {k: math.exp(-k * k / (2 * parameter)) for k in range(-24, 25)}
        return math.fsum(k * k * mass for k, mass in masses.items()) / math.fsum(masses.values())


@dataclass(frozen=True)
class Response(Noise):
    """A local mechanism: each record makes a report that names some of the `cells`, at ε = `parameter`.

    `randomised-response` names one cell, and the record's own is exp(ε) times as likely as each other.
    `rappor` names the record's own cell and no other, and then flips each with odds exp(-ε / 2).
    """

    cells: int

    @property
    def variance(self) -> float:
        """What one respondent adds to the variance of a debiased count, on average over the cells."""
        return self.spread * (1 if self.mechanism == "rappor" else 1 - 1 / self.cells)

    @property
    def spread(self) -> float:
        """The variance of independent errors that, given the area's total, are as large as these."""
        stray, lift = self._chances
        return stray * (1 - stray if self.mechanism == "rappor" else 1 + lift) / lift**2

    def debias(self, reports: Ints, respondents: Ints) -> Floats:
        """Unbiased counts `(areas, cells)` from counts of reports, and of respondents `(areas,)`."""
        stray, lift = self._chances
        return (reports - stray * respondents[:, None]) / lift

    def is_possible(self, reports: Ints, respondents: Ints) -> bool:
        """Whether so many respondents can have made these counts of reports."""
        within = (reports >= 0).all() and (reports <= respondents[:, None]).all()
        return bool(within and (self.mechanism == "rappor" or (reports.sum(axis=1) == respondents).all()))

    @property
    def _chances(self) -> tuple[float, float]:
        """The chance that a report names a given other cell, and how much likelier its own is."""
        others, x = (
            (1, self.parameter / 2) if self.mechanism == "rappor" else (self.cells - 1, self.parameter)
        )
        whole = 1 + others * math.exp(-x)
        return math.exp(-x) / whole, -math.expm1(-x) / whole
