"""The samplers against their laws, which are computed here by other means: SciPy and mpmath."""

from fractions import Fraction
from itertools import accumulate

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import PRECISION, Scripted, fit, real
from scipy import stats

from topdown.pipeline.moments import variance_of
from topdown.privacy import samplers
from topdown.privacy.mechanisms import Gaussian, Geometric
from topdown.privacy.randomness import Stream
from topdown.privacy.samplers import MAX_STD

AWKWARD = Fraction(10**40 + 7, 10**40 + 3)


def gaussian(sigma):
    return Gaussian(Fraction(sigma) ** 2)


def geometric(scale):
    return Geometric(Fraction(scale))


def sample(noise, size, stream):
    return (samplers.gaussian if isinstance(noise, Gaussian) else samplers.geometric)(
        noise.parameter, size, stream
    )


def p_value(values, noise):
    """The fit over up to 200 bins, whose outermost hold about 20 draws."""
    parameter = float(noise.parameter)
    if noise.name == "geometric":
        law = stats.dlaplace(1 / parameter)
    elif parameter < 1e8:
        support = np.arange(-(reach := int(12 * parameter**0.5) + 2), reach + 1)
        masses = np.exp(-(support**2) / (2 * parameter))
        law = stats.rv_discrete(values=(support, masses / masses.sum()))
    else:
        law = stats.norm(-0.5, parameter**0.5)  # The sum differs from this integral by about 1/σ².
    tail = np.geomspace(20 / len(values), 0.01, 10)
    edges = np.unique(np.floor(law.ppf([*tail, *np.linspace(0.02, 0.98, 180), *(1 - tail)])))[:-1]
    return fit(edges.searchsorted(values), np.diff([0, *law.cdf(edges), 1]))


@pytest.mark.parametrize(
    ("family", "scale"),
    [(gaussian, sigma) for sigma in ("1/2", 3, 90, 511, 513, 10**5, MAX_STD // 2)]
    + [(geometric, scale) for scale in ("1/2", 2, 63, 65, 10**5, MAX_STD // 2)],
)
def test_draws_fit_their_law_and_not_one_whose_scale_is_a_tenth_off(family, scale):
    scale = Fraction(scale) * AWKWARD
    fits = {
        factor: p_value(sample(family(scale * Fraction(factor)), 200_000, Stream.open(1)), family(scale))
        for factor in ("0.9", "1", "1.1")
    }
    assert fits["1"] > 1e-3
    assert max(fits["0.9"], fits["1.1"]) < 1e-30


@pytest.mark.parametrize("family", [gaussian, geometric])
def test_the_method_for_wide_noise_is_exact_where_single_values_can_be_told_apart(family, monkeypatch):
    for name, value in {"_TABLE_SIGMA": 1, "_TABLE_SCALE": 1, "_BASE": 2}.items():
        monkeypatch.setattr(samplers, name, value)
    noise = family("7/2")
    assert p_value(sample(noise, 1_000_000, Stream.open(2)), noise) > 1e-3


@pytest.mark.parametrize("family", [gaussian, geometric])
def test_the_widest_noise_has_its_variance_and_uniform_last_digits(family):
    values = sample(family(MAX_STD), 100_000, Stream.open(3))
    assert values.astype(float).var() == pytest.approx(variance_of(family(MAX_STD)), rel=0.03)
    assert fit(values % 256, np.full(256, 1 / 256)) > 1e-3


def boundaries(noise, reach):
    """The values 0, 1, -1, 2, ... and the distribution function over them in that order."""
    values = [0, *(sign * k for k in range(1, reach) for sign in (1, -1))]
    parameter = real(noise.parameter)
    if noise.name == "geometric":
        weights = [mpmath.exp(-abs(k) / parameter) for k in values]
        total = mpmath.coth(1 / (2 * parameter))
    else:
        weights = [mpmath.exp(-k * k / (2 * parameter)) for k in values]
        total = mpmath.jtheta(3, 0, mpmath.exp(-1 / (2 * parameter)))
    return values, [partial / total for partial in accumulate(weights)]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from([gaussian, geometric]),
    st.fractions(Fraction(3, 4), 6, max_denominator=10**20),
    st.integers(0, 24),
    st.sampled_from([20, 50, 63, 64, 65, 100, 127, 128, 300]),
)
@mpmath.workprec(PRECISION)
def test_a_draw_falls_on_the_right_side_of_a_boundary_however_close(family, scale, outcome, closeness):
    values, cdf = boundaries(family(scale), 14)
    gap = (cdf[outcome + 1] - cdf[outcome]) / 2**closeness
    for side, expected in [(-1, values[outcome]), (1, values[outcome + 1])]:
        assert sample(family(scale), 1, Scripted(cdf[outcome] + side * gap, [16, 48])).tolist() == [expected]


@pytest.mark.parametrize("noise", [gaussian(10), geometric(1)])
@mpmath.workprec(PRECISION)
def test_no_tail_is_cut_and_the_type_widens_to_hold_it(noise):
    values, cdf = boundaries(noise, 301)
    assert sample(noise, 1, Stream.open(0)).dtype == np.int8
    for value in (127, 128, -128, -129, 300):
        outcome = values.index(value)
        assert sample(noise, 1, Scripted((cdf[outcome - 1] + cdf[outcome]) / 2, [16, 48])).tolist() == [value]


@pytest.mark.parametrize("noise", [gaussian(20), geometric(5)])
@mpmath.workprec(PRECISION)
def test_draws_beyond_the_table_fit_the_tail(noise):
    class LastPrefix(Stream):
        def words(self, size, dtype):
            return np.full(size, 0xFFFF, dtype) if dtype is np.uint16 else super().words(size, dtype)

    values, cdf = boundaries(noise, 200)
    tail = np.array([float((share - 1) * 2**16 + 1) for share in cdf])
    first, last = tail.searchsorted([0, 0.999])
    drawn = sample(noise, 100_000, LastPrefix.open(4)).astype(int)
    outcomes = np.where(drawn > 0, 2 * drawn - 1, -2 * drawn)
    assert [values[outcome] for outcome in outcomes[:9]] == drawn[:9].tolist()
    assert fit(np.minimum(outcomes, last) - first, np.diff([0, *tail[first:last], 1])) > 1e-3


def test_neighbouring_draws_and_successive_calls_are_unrelated():
    stream = Stream.open(5)
    parities = np.concatenate([sample(gaussian(90), 2**16, stream) for _ in range(2)]) % 2
    for lag in (1, 2**15, 2**16):
        assert fit(2 * parities[:-lag] + parities[lag:], [0.25] * 4) > 1e-3


@pytest.mark.parametrize("family", [gaussian, geometric])
def test_a_huge_budget_adds_nothing(family):
    assert not sample(family(Fraction(1, 10**30)), 1_000_000, Stream.open(6)).any()


@pytest.mark.parametrize("noise", [gaussian(1), gaussian(10**4), geometric(1), geometric(10**4)])
@pytest.mark.parametrize("size", [0, 1, 2**16 + 1])
def test_a_seed_repeats_draws_of_any_size(noise, size):
    first, second = (sample(noise, size, Stream.open(7)) for _ in range(2))
    assert (first.shape, first.dtype.kind) == ((size,), "i")
    assert np.array_equal(first, second)


@pytest.mark.parametrize("noise", [gaussian(0), gaussian(MAX_STD + 1), geometric(-1), geometric(MAX_STD + 1)])
def test_a_parameter_out_of_range_is_refused(noise):
    with pytest.raises(ValueError, match="above 0 and at most 1,000,000,000"):
        sample(noise, 1, Stream.open(0))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.fractions(Fraction(1, 4), 100), st.just(0) | st.fractions(0, 2), st.sampled_from([112, 176]))
@mpmath.workprec(400)
def test_every_weight_and_the_unlisted_tail_lie_within_their_bounds(slope, bend, precision):
    """An error here could be too small for any draw to show."""
    bounds, rest = samplers._TwoSided(slope, Fraction(bend)).weights(precision)
    sizes = [(outcome + 1) // 2 for outcome in range(len(bounds) + 200)]
    weights = [mpmath.exp(-real(k * slope + k * (k - 1) // 2 * bend)) * 2**precision for k in sizes]
    assert all(low <= weight <= high for (low, high), weight in zip(bounds, weights, strict=False))
    assert sum(weights[len(bounds) :]) <= rest < 2**32
