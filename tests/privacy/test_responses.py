"""The local mechanisms and the median fit their exact laws, and the same tests reject a wrong parameter."""

import itertools
import math
from collections import Counter
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from sampling import PRECISION, Scripted, fit, real
from scipy import stats
from scipy.special import softmax

from topdown.privacy.mechanisms import Median, RandomisedResponse, Rappor
from topdown.privacy.randomness import Stream
from topdown.privacy.samplers import failures

RESPONSES = {each.name: each for each in (RandomisedResponse, Rappor)}
mechanisms = pytest.mark.parametrize("mechanism", ["randomised-response", "rappor"])


def report_law(mechanism, epsilon, cell, cells=3):
    """From the definitions: each report, as a bit for every cell, and its probability."""
    own = np.eye(cells, dtype=int)[cell]
    if mechanism == "rappor":
        weights = {
            bits: math.exp(-epsilon / 2 * (bits != own).sum())
            for bits in itertools.product([0, 1], repeat=cells)
        }
    else:
        weights = {tuple(row): math.exp(epsilon * row[cell]) for row in np.eye(cells, dtype=int).tolist()}
    return {report: weight / sum(weights.values()) for report, weight in weights.items()}


def sum_law(laws):
    law = Counter()
    for choice in itertools.product(*(each.items() for each in laws)):
        law[tuple(np.sum([report for report, _ in choice], axis=0).tolist())] += math.prod(
            p for _, p in choice
        )
    return law


def assert_fits_only(rows, law_at):
    outcomes = {outcome: k for k, outcome in enumerate(law_at(1))}
    drawn = [outcomes[tuple(row)] for row in rows]
    right, *wrong = (fit(drawn, list(law_at(factor).values())) for factor in (1, 0.9, 1.1))
    assert right > 1e-3 and max(wrong) < 1e-6


@mechanisms
def test_one_report_has_its_law(mechanism):
    noise, stream = RESPONSES[mechanism](Fraction(2), 3), Stream.open(1)
    reports = [np.bincount(noise.respond(1, stream), minlength=3).tolist() for _ in range(12_000)]
    assert_fits_only(reports, lambda factor: report_law(mechanism, 2 * factor, 1))


@mechanisms
def test_counts_of_reports_have_the_law_of_a_sum_of_single_reports(mechanism):
    table = np.tile([3, 0, 1], (40_000, 1))
    counts = RESPONSES[mechanism](Fraction(1), 3).draw(table, Stream.open(2))
    assert_fits_only(
        counts.tolist(), lambda factor: sum_law([report_law(mechanism, factor, c) for c in (0, 0, 0, 2)])
    )


@mechanisms
def test_a_schema_of_one_cell_can_be_randomised(mechanism):
    noise = RESPONSES[mechanism](Fraction(200), 1)
    assert noise.respond(0, Stream.open(0)).tolist() == [0]
    assert noise.draw(np.array([[5], [0]]), Stream.open(0)).tolist() == [[5], [0]]


@pytest.mark.parametrize("trials", [7, 1023, 5000])
def test_failures_are_binomial(trials):
    drawn = failures(np.full(40_000, trials), 3, Fraction(3, 2), Stream.open(3))

    def p_value(x):
        law = stats.binom(trials, 1 - 1 / (1 + 3 * math.exp(-x)))
        edges = np.unique(law.ppf([0.001, *np.linspace(0.1, 0.9, 9), 0.99]))
        return fit(edges.searchsorted(drawn), np.diff([0, *law.cdf(edges), 1]))

    assert p_value(1.5) > 1e-3 and p_value(1.5 * 1.03) < 1e-6


def test_failures_change_exactly_at_each_step_of_their_distribution_function():
    with mpmath.workprec(PRECISION):
        odds = 5 * mpmath.exp(-real(Fraction(60)))
        weights = [math.comb(4, k) * odds**k / (1 + odds) ** 4 for k in range(4)]
        for k, step in enumerate(itertools.accumulate(weights)):
            for side in 0, 1:
                stream = Scripted(step + (2 * side - 1) * mpmath.mpf(2) ** -600, [16, 48])
                assert failures(np.array([4]), 5, Fraction(60), stream)[0] == k + side


@pytest.mark.parametrize("row", [[2, 0, 3, 1, 0, 4], [0, 0, 1, 0]])
def test_a_median_has_its_law(row):
    ages = np.repeat(np.arange(len(row)), row)
    scores = np.array([max((ages < age).sum(), (ages > age).sum()) for age in range(len(row))])
    drawn = Median(Fraction(2, 3), len(row)).draw(np.tile(row, (60_000, 1)), Stream.open(4))
    assert_fits_only(drawn.tolist(), lambda f: {(k,): p for k, p in enumerate(softmax(-2 / 3 * f * scores))})


def test_the_median_of_an_empty_area_is_uniform():
    drawn = Median(Fraction(9), 5).draw(np.zeros((9000, 5), int), Stream.open(5))
    assert fit(drawn.ravel(), [0.2] * 5) > 1e-3
