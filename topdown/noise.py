"""The public description of the noise on one query. Drawing it is `topdown.privacy`'s job."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal


@dataclass(frozen=True)
class Noise:
    """A law on the integers.

    `discrete_gaussian`: P(k) ∝ exp(-k² / 2σ²), and `parameter` is σ².
    `geometric`: P(k) ∝ exp(-|k| / t), and `parameter` is the scale t.
    """

    mechanism: Literal["discrete_gaussian", "geometric"]
    parameter: Fraction

    @property
    def variance(self) -> float:
        """The true variance, which for a small σ² is below σ². It underflows to 0 at huge budgets."""
        parameter = float(self.parameter)
        if self.mechanism == "geometric":
            return 2 * math.exp(-1 / parameter) / math.expm1(-1 / parameter) ** 2
        if parameter > 4:  # The difference from σ² is of order exp(-2π²σ²).
            return parameter
        masses = {k: math.exp(-k * k / (2 * parameter)) for k in range(-24, 25)}
        return math.fsum(k * k * mass for k, mass in masses.items()) / math.fsum(masses.values())
