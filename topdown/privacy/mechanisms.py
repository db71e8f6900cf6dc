"""The mechanisms. Each has a cost and a draw."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import numpy as np

from topdown.common.arrays import Ints
from topdown.privacy import samplers
from topdown.privacy import samplers as responses
from topdown.privacy.randomness import Stream
from topdown.privacy.samplers import choose
from topdown.privacy.sensitivity import Sensitivity


class Refused(RuntimeError):
    """The kernel cannot vouch for a proposal. That is a bug of ours, and nothing is spent."""


@dataclass(frozen=True)
class Mechanism(ABC):
    """A way to publish a query's answers. Arrays are `(areas, entries)`."""

    parameter: Fraction
    name: ClassVar[str]

    def cost(self, sensitivity: Sensitivity, pure: bool) -> Fraction:
        """What one draw over a whole level spends: its ε if the budget is `pure`, and otherwise its ρ."""
        return self._epsilon(sensitivity) if pure else self._rho(sensitivity)

    @abstractmethod
    def draw(self, truth: Ints, stream: Stream) -> Ints:
        """What may be published of the true answers, which it may overwrite."""

    @abstractmethod
    def _epsilon(self, sensitivity: Sensitivity) -> Fraction: ...

    def _rho(self, sensitivity: Sensitivity) -> Fraction:
        return self._epsilon(sensitivity) ** 2 / 2


class Gaussian(Mechanism):
    """Adds k with P(k) ∝ exp(-k² / 2σ²) to each entry. `parameter` is σ²."""

    name = "discrete_gaussian"

    def draw(self, truth: Ints, stream: Stream) -> Ints:
        truth += samplers.gaussian(self.parameter, truth.size, stream).reshape(truth.shape)
        return truth

    def _epsilon(self, sensitivity: Sensitivity) -> Fraction:
        raise Refused("Gaussian noise has no pure epsilon")

    def _rho(self, sensitivity: Sensitivity) -> Fraction:
        return sensitivity.l2_squared / (2 * self.parameter)


class Geometric(Mechanism):
    """Adds k with P(k) ∝ exp(-|k| / t) to each entry. `parameter` is the scale t."""

    name = "geometric"

    def draw(self, truth: Ints, stream: Stream) -> Ints:
        truth += samplers.geometric(self.parameter, truth.size, stream).reshape(truth.shape)
        return truth

    def _epsilon(self, sensitivity: Sensitivity) -> Fraction:
        return sensitivity.l1 / self.parameter


class Exact(Mechanism):
    """Adds nothing. It is for invariant amounts, and for the totals of the local model."""

    name = "exact"

    def draw(self, truth: Ints, stream: Stream) -> Ints:
        return truth

    def _epsilon(self, sensitivity: Sensitivity) -> Fraction:
        if sensitivity.l1:
            raise Refused("no budget covers an exact answer")
        return Fraction(0)


@dataclass(frozen=True)
class Median(Mechanism):
    """The exponential mechanism. From each run of `values` entries, it picks a position with
    P ∝ exp(-x score), where `parameter` is x."""

    values: int
    name = "exponential"

    def draw(self, truth: Ints, stream: Stream) -> Ints:
        scores = self.scores(truth.reshape(-1, self.values))
        return choose(scores, self.parameter, stream).reshape(len(truth), -1)

    @staticmethod
    def scores(truth: Ints) -> Ints:
        """The records below each value or those above it, whichever are more. A median has the least.

        Adding a record raises each score by 0 or 1.
        """
        up_to = truth.cumsum(axis=1)
        scores: Ints = np.maximum(up_to - truth, up_to[:, -1:] - up_to)
        return scores

    def _epsilon(self, sensitivity: Sensitivity) -> Fraction:
        return sensitivity.l1 * self.parameter

    def _rho(self, sensitivity: Sensitivity) -> Fraction:
        """The privacy loss lies in an interval of width ε. docs/privacy.md derives the cost from that."""
        return self._epsilon(sensitivity) ** 2 / 8


@dataclass(frozen=True)
class Response(Mechanism):
    """The local model: each record makes a report that names some of the `cells`, at ε = `parameter`."""

    cells: int

    @abstractmethod
    def respond(self, cell: int, stream: Stream) -> Ints:
        """The cells that the report of one record names, in order."""

    def _epsilon(self, sensitivity: Sensitivity) -> Fraction:
        if not sensitivity.in_place:
            raise Refused("randomised reports show each record's area, so they need local neighbours")
        return self.parameter * sensitivity.l1 / 2  # Each changed record leaves one cell and enters another.


class RandomisedResponse(Response):
    """A report names one cell, and the record's own is exp(ε) times as likely as each other."""

    name = "randomised-response"

    def draw(self, truth: Ints, stream: Stream) -> Ints:
        return responses.randomised_responses(truth, self.parameter, stream)

    def respond(self, cell: int, stream: Stream) -> Ints:
        return responses.randomised_response(cell, self.cells, self.parameter, stream)


class Rappor(Response):
    """A report names the record's own cell and no other, and then flips each with odds exp(-ε / 2)."""

    name = "rappor"

    def draw(self, truth: Ints, stream: Stream) -> Ints:
        return responses.rappor_reports(truth, self.parameter, stream)

    def respond(self, cell: int, stream: Stream) -> Ints:
        return responses.rappor_report(cell, self.cells, self.parameter, stream)
