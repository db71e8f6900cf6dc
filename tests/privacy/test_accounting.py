import math
from fractions import Fraction

import mpmath
import opendp.prelude as dp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import real

from topdown.pipeline.budget import rho_for
from topdown.privacy.accounting import epsilon_for, round_up
from topdown.release import spending

DELTA = Fraction(1, 10**10)
BUDGETS = st.builds(lambda x, power: x * Fraction(10) ** power, st.fractions(1, 10), st.integers(-9, 12))
DELTAS = st.integers(1, 30).map(lambda power: Fraction(1, 10**power))

dp.enable_features("contrib", "honest-but-curious")


def measurement(measure, loss):
    space = dp.atom_domain(T=int), dp.absolute_distance(T=int)
    return dp.m.make_user_measurement(*space, measure, lambda value: value, lambda _: float(loss))


def opendp_epsilon(epsilons, rhos, delta):
    parts = [dp.c.make_pureDP_to_zCDP(measurement(dp.max_divergence(), epsilon)) for epsilon in epsilons]
    parts += [measurement(dp.zero_concentrated_divergence(), rho) for rho in rhos]
    return dp.c.make_zCDP_to_approxDP(dp.c.make_composition(parts)).map(1).epsilon(float(delta))


@pytest.mark.parametrize(("rho", "epsilon"), [(Fraction(293764, 114921), 17.1436), (Fraction(1), 10.0343)])
def test_the_census_bureau_s_figures(rho, epsilon):
    assert float(epsilon_for(rho, DELTA)) == pytest.approx(epsilon, abs=5e-5)


@pytest.mark.parametrize("rho", ["1e-9", "1e-4", "1/3", "2.56", "1000"])
@pytest.mark.parametrize("delta", ["1e-6", "1e-10", "1e-30"])
def test_the_conversion_agrees_with_opendp(rho, delta):
    rho, delta = Fraction(rho), Fraction(delta)
    assert float(epsilon_for(rho, delta)) == pytest.approx(opendp_epsilon([], [rho], delta), rel=1e-9)


@mpmath.workdps(60)
def least_log_delta(rho, epsilon):
    """The bound in its other form, as δ for a given ε, minimised over ln(α - 1) by ternary search."""

    def at(log_excess):
        order = 1 + mpmath.exp(log_excess)
        decay = (order - 1) * (order * real(rho) - real(epsilon))
        return decay - log_excess + order * mpmath.log(1 - 1 / order)

    low, high = mpmath.mpf(-40), mpmath.mpf(40)
    for _ in range(100):
        left, right = (2 * low + high) / 3, (low + 2 * high) / 3
        low, high = (low, right) if at(left) < at(right) else (left, high)
    return at(low)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(BUDGETS, DELTAS)
@mpmath.workdps(60)
def test_epsilon_is_an_upper_bound_and_tight(rho, delta):
    epsilon, allowed = epsilon_for(rho, delta), mpmath.log(real(delta))
    assert least_log_delta(rho, epsilon) <= allowed
    assert epsilon == 0 or least_log_delta(rho, epsilon * (1 - Fraction(1, 10**10))) > allowed


@settings(max_examples=40, derandomize=True, deadline=None)
@given(BUDGETS, DELTAS)
def test_rho_is_the_most_that_stays_within_epsilon(epsilon, delta):
    rho = rho_for(epsilon, delta)
    assert epsilon_for(rho, delta) <= epsilon < epsilon_for(rho * (1 + Fraction(1, 10**8)), delta)
    assert Fraction(f"{float(rho):.9e}") == rho


@settings(derandomize=True)
@given(BUDGETS)
def test_rounding_up_gives_the_least_float_that_is_not_below(x):
    assert math.nextafter(round_up(x), 0) < x <= round_up(x)


@pytest.mark.parametrize("convert", [epsilon_for, rho_for])
@pytest.mark.parametrize(("budget", "delta"), [(-1, DELTA), (1, 0), (1, 1)])
def test_arguments_out_of_range_are_refused(convert, budget, delta):
    with pytest.raises(ValueError, match="must"):
        convert(Fraction(budget), Fraction(delta))


def test_compositions_of_mixed_releases_agree_with_opendp():
    epsilons, rhos = [Fraction(1), Fraction(1, 3)], [Fraction(1, 2), Fraction(2)]
    basic = 4 / 3 + sum(opendp_epsilon([], [rho], DELTA / 2) for rho in rhos)
    each = [1, 1 / 3, *(opendp_epsilon([], [rho], DELTA / 4) for rho in rhos)]
    advanced = sum(e * math.tanh(e / 2) for e in each) + math.hypot(*each) * math.sqrt(2 * math.log(2e10))
    for compose, expected in [
        (spending.basic_composition, basic),
        (spending.advanced_composition, advanced),
        (spending.renyi_composition, opendp_epsilon(epsilons, rhos, DELTA)),
    ]:
        assert float(compose(epsilons, rhos, DELTA)) == pytest.approx(expected, rel=1e-9)
        assert compose([], [], DELTA) == 0


def test_many_small_releases_compose_no_better_than_randomised_response_does():
    """Repeated randomised response is a pure release whose δ at any ε can be summed outright."""
    times, each = 400, Fraction(1, 50)
    truthful = 1 / (1 + math.exp(-each))

    def true_delta(epsilon):
        chances = [
            math.comb(times, k) * truthful**k * (1 - truthful) ** (times - k) for k in range(times + 1)
        ]
        return sum(p * max(0, -math.expm1(epsilon - (2 * k - times) * each)) for k, p in enumerate(chances))

    renyi = spending.renyi_composition([each] * times, [], DELTA)
    advanced = spending.advanced_composition([each] * times, [], DELTA)
    assert renyi < advanced < spending.basic_composition([each] * times, [], DELTA) == 8
    assert true_delta(renyi) <= DELTA < true_delta(0.9 * renyi)
