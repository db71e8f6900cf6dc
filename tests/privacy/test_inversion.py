from fractions import Fraction

import mpmath
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sampling import PRECISION, real

from topdown.privacy.inversion import decay, log, product

NUMBERS = st.builds(Fraction, st.integers(1, 10**40), st.integers(1, 10**40))


@settings(derandomize=True, deadline=None)
@given(NUMBERS | st.fractions(0, 400), st.integers(1, 400))
@mpmath.workprec(PRECISION)
def test_decay_and_its_square_are_enclosed_tightly(x, precision):
    low, high = bounds = decay(x, precision)
    assert low <= mpmath.exp(-real(x)) * 2**precision <= high <= low + 2
    low, high = product(bounds, bounds, precision)
    assert low <= mpmath.exp(-2 * real(x)) * 2**precision <= high <= low + 6


@settings(derandomize=True, deadline=None)
@given(NUMBERS)
@example(Fraction(1))
@example(1 + Fraction(1, 10**50))
@mpmath.workprec(PRECISION)
def test_log_is_enclosed_tightly(x):
    low, high = log(x, 30)
    assert real(low) <= mpmath.log(real(x)) <= real(high) <= real(low) + 1e-26
