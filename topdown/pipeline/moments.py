"""What estimation needs to know of each mechanism: its variance, and how to undo a report's bias.

No guarantee rests on these, so they lie outside the kernel, and are in floating point.
"""

import math

from topdown.common.arrays import Floats, Ints
from topdown.privacy.mechanisms import Gaussian, Geometric, Mechanism, RandomisedResponse, Rappor, Response

CLIPPED_MEAN = 1 / math.sqrt(2 * math.pi)
"""The mean of a standard normal variable whose negative values are set to zero."""
MANY_TERMS = 25
"""From so many terms on, the bias of a sum of clipped zeros is twice its standard error."""
_WIDE = 4  # Above this σ², the variance differs from it only by a term of order exp(-2π²σ²).
_TAIL = 24  # Up to that σ², the mass beyond 12σ is too small for a float to add.


def variance_of(noise: Mechanism) -> float:
    """That of one unbiased answer. Where it grows with the area's total, that which one record adds."""
    parameter = float(noise.parameter)
    if isinstance(noise, Gaussian):
        return _gaussian_variance(parameter)
    if isinstance(noise, Geometric):
        return 2 * math.exp(-1 / parameter) / math.expm1(-1 / parameter) ** 2
    if isinstance(noise, RandomisedResponse):
        return spread_of(noise) * (1 - 1 / noise.cells)
    return spread_of(noise) if isinstance(noise, Response) else 0.0


def spread_of(response: Response) -> float:
    """Per record, the variance of independent errors that, given the total, are as large as its own."""
    stray, lift = chances_of(response)
    if isinstance(response, RandomisedResponse):
        return stray * (1 + lift) / lift**2
    return stray * (1 - stray) / lift**2


def chances_of(response: Response) -> tuple[float, float]:
    """The chance that a report names a given other cell, and how much likelier its own is."""
    if isinstance(response, RandomisedResponse):
        others, log_odds = response.cells - 1, response.parameter
    else:  # RAPPOR flips each bit alone.
        others, log_odds = 1, response.parameter / 2
    whole = 1 + others * math.exp(-log_odds)
    return math.exp(-log_odds) / whole, -math.expm1(-log_odds) / whole


def unbiased_counts(response: Response, reports: Ints, respondents: Ints) -> Floats:
    """The records in each cell, from the `reports` `(areas, cells)` of the `respondents` `(areas,)`."""
    stray, lift = chances_of(response)
    return (reports - stray * respondents[:, None]) / lift


def could_report(noise: Mechanism, answers: Ints, respondents: Ints) -> bool:
    """Whether so many respondents can have given these answers to a query of the local model."""
    within = (answers >= 0).all() and (answers <= respondents[:, None]).all()
    return bool(within and (isinstance(noise, Rappor) or (answers.sum(axis=1) == respondents).all()))


def _gaussian_variance(sigma2: float) -> float:
    """For a small σ² it is below σ², and it underflows to 0 at huge budgets."""
    if sigma2 > _WIDE:
        return sigma2
    masses = {k: math.exp(-k * k / (2 * sigma2)) for k in range(-_TAIL, _TAIL + 1)}
    return math.fsum(k * k * mass for k, mass in masses.items()) / math.fsum(masses.values())
