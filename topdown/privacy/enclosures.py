"""Rigorous bounds on exp and log, the same on every platform.

`decimal` rounds `exp` and `ln` correctly, so the true value lies between the result's two neighbours.
"""

import math
from collections.abc import Callable
from decimal import MAX_EMAX, MIN_EMIN, ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction

Interval = tuple[int, int]
"""Integers at or below, and at or above, a non-negative real times 2^precision."""


def decay(x: Fraction, precision: int) -> Interval:
    """Bounds on exp(-x), for x ≥ 0."""
    if x >= precision:
        return 0, 1
    low, high = _enclose(Context.exp, -x, digits=precision // 3 + 5)
    one = 1 << precision
    return math.floor(low * one), min(math.ceil(high * one), one)


def product(a: Interval, b: Interval, precision: int) -> Interval:
    """Bounds on a product, rounded outwards."""
    return a[0] * b[0] >> precision, -(-a[1] * b[1] >> precision)


def log(x: Fraction, digits: int) -> tuple[Fraction, Fraction]:
    """Bounds on the natural logarithm of x > 0."""
    return _enclose(Context.ln, x, digits)


def _enclose(
    increasing: Callable[[Context, Decimal], Decimal], x: Fraction, digits: int
) -> tuple[Fraction, Fraction]:
    down, up = (Context(digits, way, MIN_EMIN, MAX_EMAX, traps=[]) for way in (ROUND_FLOOR, ROUND_CEILING))
    low, high = (increasing(way, way.divide(x.numerator, x.denominator)) for way in (down, up))
    # Only ln 1 is zero, and that is exact. Zero's neighbours are too small to hold in a fraction.
    return Fraction(low and down.next_minus(low)), Fraction(high and up.next_plus(high))
