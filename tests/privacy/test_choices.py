import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import PRECISION, Scripted, fit, real
from scipy.special import softmax

from topdown.privacy.randomness import Stream
from topdown.privacy.samplers import bernoulli, choose, uniform

CLOSENESS = st.sampled_from([10, 25, 28, 31, 34, 64, 92, 200])


@pytest.mark.parametrize(("n", "bins"), [(2, 2), (5, 5), (129, 129), (3 * 2**61, 3), (2**63, 8)])
def test_uniform_integers_have_no_bias(n, bins):
    assert fit(uniform(n, 100_000, Stream.open(1)) // (n // bins), [1 / bins] * bins) > 1e-3


@pytest.mark.parametrize(("m", "x"), [(1, Fraction(1, 2)), (2015, Fraction(7)), (10**30, Fraction(69))])
def test_trials_fit_their_probability_and_not_one_a_tenth_off(m, x):
    trials = bernoulli(m, x, 400_000, Stream.open(2))
    right, wrong = (1 / (1 + m * math.exp(-exponent)) for exponent in (x, 1.1 * x))
    assert fit(trials, [1 - right, right]) > 1e-3
    assert fit(trials, [1 - wrong, wrong]) < 1e-20


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(1, 10**6), st.fractions(0, 200, max_denominator=1000), CLOSENESS)
@mpmath.workprec(PRECISION)
def test_a_trial_falls_on_the_right_side_of_its_probability_however_close(m, x, closeness):
    chance = 1 / (1 + m * mpmath.exp(-real(x)))
    gap = chance * (1 - chance) / 2**closeness
    for side in (-1, 1):
        assert bernoulli(m, x, 1, Scripted(chance + side * gap, [16, 48])).tolist() == [side < 0]


@pytest.mark.parametrize("unit", [1, 1000, 10**15 + 1])
def test_each_area_chooses_by_its_own_scores_and_not_by_ones_a_tenth_off(unit):
    patterns = np.array([[3, 0, 1, 9, 1], [1000, 1004, 1002, 1001, 1007]])
    chosen = choose(np.tile(patterns * unit, (100_000, 1)), Fraction(1, 2 * unit), Stream.open(3))
    for pattern, outcomes in zip(patterns, chosen.reshape(-1, 2).T, strict=True):
        assert fit(outcomes, softmax(-0.5 * pattern)) > 1e-3
        assert fit(outcomes, softmax(-0.55 * pattern)) < 1e-20


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 10**7), min_size=4, max_size=7),
    st.fractions(0, 150, max_denominator=1000),
    st.integers(0, 2),
    CLOSENESS,
)
@mpmath.workprec(PRECISION)
def test_a_choice_falls_on_the_right_side_of_a_boundary_however_close(scores, spread, option, closeness):
    x = spread / (max(scores) + 1)
    weights = [mpmath.exp(-real(x) * score) for score in scores]
    for side, expected in [(-1, option), (1, option + 1)]:
        point = (sum(weights[: option + 1]) + side * weights[expected] / 2**closeness) / sum(weights)
        assert choose(np.array([scores]), x, Scripted(point, [])).tolist() == [expected]


def test_certain_outcomes():
    stream, huge = Stream.open(4), Fraction(10**30)
    assert not uniform(1, 100, stream).any()
    assert bernoulli(0, Fraction(1), 200_000, stream).all()
    assert bernoulli(10**6, huge, 200_000, stream).all()
    assert choose(np.array([[5, 4, 2**62], [0, 1, 1]]), huge, stream).tolist() == [1, 0]
    assert choose(np.array([[7]], np.int8), Fraction(0), stream).tolist() == [0]
    assert choose(np.zeros((0, 3), int), huge, stream).shape == (0,)


@pytest.mark.parametrize(
    "call",
    [
        lambda stream: uniform(0, 1, stream),
        lambda stream: bernoulli(1, Fraction(-1), 1, stream),
        lambda stream: choose(np.array([[0, -1]]), Fraction(1), stream),
        lambda stream: choose(np.zeros((1, 0), int), Fraction(1), stream),
    ],
)
def test_arguments_out_of_range_are_refused(call):
    with pytest.raises(ValueError, match=r"must|expected"):
        call(Stream.open(0))
