import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import digamma, gammaln
from worlds import World, make_world, random_split, random_where

from topdown.common.arrays import Counts
from topdown.postprocess.bayes import Gaussians, Mixture, NoisySums, Tilted, expected_sizes, moments
from topdown.postprocess.estimate.observed import Observed

BAYES = {"postprocess.estimator": "bayes"}


def town(rng, privacy, empty=0.2, hint="homes"):
    """24 districts of 25 lots, each district with its own mix of 12 cells."""
    ids = [f"{district:02}{lot:02}" for district in range(24) for lot in range(25)]
    homes = np.ceil(rng.lognormal(2, 1, len(ids))) * (rng.random(len(ids)) > empty)
    mixes = np.repeat(rng.dirichlet(np.full(12, 0.4), 24), 25, axis=0)
    truth = rng.poisson(rng.gamma(20 * mixes + 1e-9, 2.5 * homes[:, None] / 20))
    settings = {
        "input": {"area": "id", "count": "n"},
        "geography": {"area": "id", "levels": {"district": {"prefix": 2}, "lot": {"prefix": 4}}},
        "attributes": {"a": [0, 1, 2, 3], "b": [0, 1, 2]},
        "queries": {"a": ["a"], "ab": ["a", "b"]},
        "privacy": {**privacy, "split": {"district": 5, "lot": 1}},
    }
    if hint:
        settings["geography"]["size"] = hint
    areas = pd.DataFrame({"id": ids, "homes": homes, "junk": rng.permutation(homes)})
    return World(settings, areas, truth.reshape(-1, 4, 3))


def total_errors(world, **overrides):
    """The signed errors `(runs, lots)` of the totals."""
    simulator = world.simulator(**overrides)
    return np.array([(world.dense(simulator.run(seed)) - world.truth).sum(axis=(1, 2)) for seed in (1, 2)])


@pytest.mark.parametrize(
    ("privacy", "empty", "hint", "most"),
    [
        ({"rho": 1}, 0.2, "homes", 0.85),
        ({"epsilon": 8}, 0.2, "homes", 0.85),
        ({"rho": "1/100"}, 0.2, "homes", 0.7),
        ({"rho": 1}, 0.2, None, 0.98),
        ({"rho": 1}, 0.2, "junk", 1.0),
        ({"rho": 1}, 0.9, "homes", 0.7),
        ({"rho": 1}, 0.9, None, 0.9),
    ],
)
def test_totals_are_better_than_by_least_squares(privacy, empty, hint, most):
    world = town(np.random.default_rng(0), privacy, empty, hint)
    assert np.abs(total_errors(world, **BAYES)).mean() < most * np.abs(total_errors(world)).mean()


def test_small_areas_lose_most_of_their_upward_bias():
    world = town(np.random.default_rng(1), {"rho": 1})
    small = world.truth.sum(axis=(1, 2)) < 10
    assert abs(total_errors(world, **BAYES)[:, small].mean()) < 0.4 * total_errors(world)[:, small].mean()


def test_a_crowd_where_the_hint_says_nobody_is_kept():
    world = town(np.random.default_rng(2), {"rho": 1})
    lot = np.flatnonzero(world.areas["homes"] == 0)[0]
    world.truth[lot, 3, 2] = 2000
    assert np.abs(total_errors(world, **BAYES)[:, lot]).max() < 30


def test_the_unit_of_the_hint_does_not_matter():
    world = town(np.random.default_rng(3), {"rho": 1})
    before = total_errors(world, **BAYES)
    world.areas["homes"] /= 1024
    assert np.array_equal(total_errors(world, **BAYES), before)


@pytest.mark.parametrize("privacy", [{"rho": 10**9}, {"epsilon": 10**6}, {"rho": 1000}])
def test_a_huge_budget_returns_the_input(privacy):
    world = town(np.random.default_rng(4), privacy)
    assert np.array_equal(world.dense(world.simulator(**BAYES).run(1)), world.truth)


def test_invariant_totals_leave_nothing_to_the_prior():
    world = town(np.random.default_rng(5), {"rho": 1})
    world.settings["queries"]["total"] = []
    world.settings["invariants"] = {"lot": ["total"]}
    assert not total_errors(world, **BAYES).any()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", [*range(24), 45, 173])  # In the last two, raking does not converge.
def test_tiny_random_worlds_keep_their_parents_and_rules_and_stay_accurate(seed):
    rng = np.random.default_rng(seed)
    mean, rho = rng.choice([0, 0.05, 3, 300, 1e6]), rng.choice(["1/10000", "1/10", "3", "100"])
    world = make_world(rng, depth=rng.integers(1, 4), mean=mean, rho=str(rho))
    random_split(world, rng, unmeasured=rng.choice([0, 0.6]))
    where = random_where(world, rng)
    world.bound(where, rng)
    if seed % 2:
        world.areas["size"] = rng.choice([0, 1e-6, 1, 1e9], len(world.areas))
        world.settings["geography"]["size"] = "size"
    bayes, full = (world.dense(world.simulator(**each).run(seed)) for each in (BAYES, {}))
    assert bayes.min() >= 0
    assert (
        world.count(bayes, where).tolist()
        == np.clip(world.count(bayes, where), *world.areas[["low0", "high0"]].T.values).tolist()
    )
    for level in world.levels[:-1]:
        assert np.array_equal(world.sums(bayes, level), world.sums(full, level))
    ours, theirs = (np.abs((each - world.truth).sum(axis=(1, 2, 3))).mean() for each in (bayes, full))
    assert ours <= 2 * theirs + 2


@pytest.mark.parametrize("sd", [0.7, 3, 40])
@pytest.mark.parametrize("shape", [0.02, 1, 30])
@pytest.mark.parametrize("answer", [-2, 0, 2, 5, 30])
def test_moments_of_a_count_match_a_plain_sum(sd, shape, answer):
    x, linear = np.arange(5001.0), answer / sd - 0.3
    logs = gammaln(x + shape) - gammaln(x + 1) + linear * x - x**2 / (2 * sd**2)
    chances = np.exp(logs - logs.max()) / np.exp(logs - logs.max()).sum()
    mean, variance = chances @ x, chances @ x**2 - (chances @ x) ** 2
    found = moments(*np.array([[shape], [linear], [sd**-2], [5000]], float).copy())
    assert found.means[0] == pytest.approx(mean, abs=0.2 * variance**0.5)
    assert found.variances[0] == pytest.approx(variance, rel=0.15)
    assert found.clusters[0] == pytest.approx(
        shape * chances @ (digamma(x + shape) - digamma(shape)), rel=0.05
    )


def test_raking_finds_the_gaussian_posterior_means():
    rng = np.random.default_rng(6)
    schema = make_world(rng, shape=(2, 3)).simulator().design.pipeline.cells
    margins = [schema.margin(["a"]), schema.margin(["a", "b"])]
    own = Observed.of(margins, rng.integers(0, 30, (3, 8)), [4.0, 9.0])
    parent = Counts(np.zeros(6, np.int64), np.arange(6), rng.integers(20, 60, 6))
    sums = NoisySums.of(own, parent, np.repeat(np.arange(3), 6), np.tile(np.arange(6), 3))
    prior = Gaussians(rng.random(18), rng.random(18) / 5)
    for _ in range(20):
        messages = sums.messages(prior)
    query = np.kron(np.eye(3), np.vstack([np.eye(margin.size)[margin.index].T for margin in margins]))
    weights, across = np.tile([1 / 4] * 2 + [1 / 9] * 6, 3), np.tile(np.eye(6), 3)
    precision = query.T * weights @ query + np.diag(prior.precision) + 1e4 * across.T @ across
    linear = query.T @ (weights * own.values.ravel()) + prior.linear + 1e4 * across.T @ parent.counts
    assert prior.times(messages)[0] == pytest.approx(np.linalg.solve(precision, linear), abs=1e-3)


def test_the_mixture_learns_how_many_areas_are_empty():
    rng = np.random.default_rng(7)
    totals = rng.poisson(12, 3000) * (rng.random(3000) < 0.3)
    answers, ones = rng.normal(totals, 3), np.ones(3000)
    mixture = Mixture.vague(12 * ones, ones > 0, 1000)
    no_news = Tilted(8 * ones, 40 * ones, 2 * ones, np.log(0.8) * ones)  # The negative binomial itself.
    for _ in range(10):
        means, _ = mixture.learn(no_news, Gaussians(answers / 9, ones / 9))
    values = np.arange(60)
    ideal = (0.3 * stats.poisson.pmf(values, 12) + 0.7 * (values == 0)) * stats.norm.pdf(
        answers[:, None], values, 3
    )
    assert mixture.weights[0, -1] == pytest.approx(0.7, abs=0.07)
    assert np.abs(means - ideal @ values / ideal.sum(axis=1)).mean() < 0.3


def test_one_crowded_area_does_not_set_its_siblings_expected_sizes():
    hints, totals = np.array([10.0, 20, 30, 40, 1, 0]), np.array([25.0, 50, 75, 100, 900, 50])
    expected = expected_sizes(hints, totals, np.zeros(6, np.int64))
    assert expected == pytest.approx([25, 50, 75, 100, 2.5, totals.mean()], rel=0.02)
