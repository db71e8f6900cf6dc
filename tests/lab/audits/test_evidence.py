"""Lower bounds on budgets are valid, and close where the truth is known."""

import numpy as np
import pytest
from scipy.special import expit

from topdown.lab.audits.evidence import least_epsilon, least_rho, lower_bound


def coins(rng, trials):
    """Randomised response on one bit, whose ε is exactly 1."""
    return (rng.random((2, trials)) < expit([[1], [-1]])).astype(float)


def test_the_bound_passes_the_true_epsilon_no_more_often_than_its_risk():
    rng = np.random.default_rng(0)
    bounds = np.array([lower_bound(*coins(rng, 400), least_epsilon(0), 0.2) for _ in range(300)])
    assert 0 < (bounds > 1).mean() <= 0.2


def test_the_bound_nears_the_true_epsilon_and_allows_for_delta():
    scores = coins(np.random.default_rng(0), 200_000)
    assert 0.96 < lower_bound(*scores, least_epsilon(0), 0.001) < 1
    assert lower_bound(*scores, least_epsilon(0.3), 0.001) == pytest.approx(
        np.log((expit(1) - 0.3) / expit(-1)), abs=0.04
    )


@pytest.mark.parametrize("rho", [0.05, 0.5, 2])
def test_gaussian_scores_give_over_half_their_rho_and_no_more_than_all(rho):
    scores = np.random.default_rng(0).normal([[0], [np.sqrt(2 * rho)]], size=(2, 100_000))
    assert rho / 2 < lower_bound(*scores, least_rho, 0.001) < rho


def test_scores_that_tell_nothing_give_zero():
    assert lower_bound(np.ones(100), np.ones(100), least_rho, 0.01) == 0
    assert lower_bound(*np.random.default_rng(0).random((2, 5000)), least_epsilon(0), 0.01) == 0
