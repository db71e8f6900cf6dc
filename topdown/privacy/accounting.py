"""Conversions between budgets. Nothing here sees data, and every rounding errs on the safe side.

ρ-zCDP gives (ε, δ)-DP with ε = αρ + ln(1 - 1/α) + (ln(1/δ) - ln α) / (α - 1), for every order α > 1
(Canonne, Kamath and Steinke, "The Discrete Gaussian for Differential Privacy", 2020). So the search
for the best order affects only how tight a result is, never whether it holds.
"""

import math
from collections.abc import Callable
from decimal import ROUND_CEILING, Context
from fractions import Fraction

from topdown.privacy.inversion import log

REPORTING_DELTA = Fraction(1, 10**10)
"""The δ at which a ρ is reported when nobody names one."""
_DIGITS = 30


def epsilon_for(rho: Fraction, delta: Fraction) -> Fraction:
    """An ε, of 12 significant digits and rounded up, for which ρ-zCDP gives (ε, δ)-DP."""
    return shortened(_epsilon(rho, delta), 12, ROUND_CEILING) if rho else Fraction(0)


def round_up(x: Fraction) -> float:
    """The least float that is at least x."""
    nearest = float(x)
    return nearest if nearest >= x else math.nextafter(nearest, math.inf)


def figure(x: Fraction | float, rounding: str = ROUND_CEILING, digits: int = 6) -> str:
    """A budget as it is printed. What is spent is rounded up, and what is left should be rounded down.

    A float is first cut to 15 digits, or a stored ε of 0.1 would print as 0.100001.
    """
    exact = x if isinstance(x, Fraction) else Fraction(f"{x:.15g}")
    return f"{float(shortened(exact, digits, rounding)):.{max(digits, 6)}g}"


def _epsilon(rho: Fraction, delta: Fraction) -> Fraction:
    if rho < 0:
        raise ValueError(f"rho must not be negative, not {rho}")
    surprise = surprise_of(delta)
    order = first_order(lambda order: suited_rho(order, surprise) <= rho)
    return max(order * rho + overhead(order, surprise), Fraction(0))


def surprise_of(delta: Fraction) -> Fraction:
    """An upper bound on ln(1/δ)."""
    if not 0 < delta < 1:
        raise ValueError(f"delta must be between 0 and 1, not {delta}")
    return _log(1 / delta)[1]


def overhead(order: Fraction, surprise: Fraction) -> Fraction:
    """An upper bound on ε - αρ."""
    return _log(1 - 1 / order)[1] + (surprise - _log(order)[0]) / (order - 1)


def suited_rho(order: Fraction, surprise: Fraction) -> Fraction:
    """The ρ at which ε has its minimum at this order."""
    return (surprise - _log(order)[0]) / (order - 1) ** 2


def first_order(holds: Callable[[Fraction], bool]) -> Fraction:
    """The order from which on a condition holds, with α - 1 right to 24 bits."""
    low = high = Fraction(1)
    while holds(1 + low):
        low, high = low / 16, low
    while not holds(1 + high):
        low, high = high, high * 16
    for _ in range(28):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(1 + middle) else (middle, high)
    return 1 + low


def _log(x: Fraction) -> tuple[Fraction, Fraction]:
    """Bounds on ln x that keep their significant digits when x is near 1."""
    lost = x.denominator.bit_length() - (x.numerator - x.denominator).bit_length()
    return log(x, _DIGITS + max(lost, 0) // 3)


def shortened(x: Fraction, digits: int, rounding: str) -> Fraction:
    return Fraction(Context(digits, rounding, traps=[]).divide(x.numerator, x.denominator))
