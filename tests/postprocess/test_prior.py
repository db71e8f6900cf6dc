import numpy as np
import pandas as pd
import pytest
from scipy import stats
from worlds import World, make_world, random_split, random_where

from topdown.postprocess.estimate.upward import entry_variances
from topdown.postprocess.prior import Noisy, expected_sizes, negative_binomial, posterior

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
@pytest.mark.parametrize("seed", range(24))
def test_tiny_random_worlds_keep_their_rules_and_stay_accurate(seed):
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
    ours, theirs = (np.abs((each - world.truth).sum(axis=(1, 2, 3))).mean() for each in (bayes, full))
    assert ours <= 2 * theirs + 2
    assert np.abs(bayes - world.truth).mean() <= 1.5 * np.abs(full - world.truth).mean() + 0.5


def test_areas_that_resemble_their_parent_have_better_cells():
    world = town(np.random.default_rng(6), {"rho": 1})
    bayes, full = (world.dense(world.simulator(**each).run(1)) - world.truth for each in (BAYES, {}))
    assert np.abs(bayes).sum() < 0.9 * np.abs(full).sum()


@pytest.mark.parametrize("queries", [{"abc": ["a", "b", "c"]}, {"ab": ["a", "b"], "bc": ["b", "c"]}])
def test_the_empty_cells_of_a_sparse_table_stay_empty_at_the_top(queries):
    world = town(np.random.default_rng(7), {"rho": "1/10"})
    world.settings["attributes"] = {"a": list(range(12)), "b": list(range(12)), "c": [0, 1]}
    world.settings["queries"] = queries
    truth = np.zeros((len(world.truth), 12, 12, 2), np.int64)
    truth[:, :4, :3, 0] = world.truth
    world.truth = truth
    bayes, full = (world.dense(world.simulator(**each).run(1))[:, 4:].sum() for each in (BAYES, {}))
    assert bayes < 0.5 * full


def test_fewer_empty_areas_are_shown_as_inhabited_where_the_others_stand_out_from_the_noise():
    world = town(np.random.default_rng(8), {"rho": 2}, empty=0.6, hint=None)
    empty = world.truth.sum(axis=(1, 2)) == 0
    assert (total_errors(world, **BAYES)[:, empty] > 0).sum() < (total_errors(world)[:, empty] > 0).sum()


def test_a_crowd_in_a_cell_that_its_siblings_lack_is_kept():
    world = town(np.random.default_rng(9), {"rho": 1})
    world.truth[:25, 3, 2] = 0
    world.truth[7, 3, 2] = 60
    assert abs(world.dense(world.simulator(**BAYES).run(1))[7, 3, 2] - 60) < 10


def test_a_family_too_large_for_the_prior_is_fitted_by_least_squares(monkeypatch):
    world = town(np.random.default_rng(13), {"rho": 1})
    monkeypatch.setattr("topdown.postprocess.bayes._MOST_ENTRIES", 100)
    assert np.array_equal(total_errors(world, **BAYES), total_errors(world))


def test_both_solvers_weigh_the_prior_alike():
    world = make_world(np.random.default_rng(10), depth=3, mean=3, rho="1")
    native, cvxpy = (
        world.dense(world.simulator(**BAYES, **{"postprocess.solver": name}).run(1))
        for name in ("native", "cvxpy")
    )
    assert np.abs(native - cvxpy).sum() <= 0.1 * np.abs(native - world.truth).sum()


def test_the_variances_of_a_margin_are_those_of_the_whole_covariance():
    world = town(np.random.default_rng(11), {"rho": 1})
    world.settings["recodes"] = {"low": {"of": "a", "groups": {"yes": [0], "no": [1, 2, 3]}}}
    world.settings["queries"]["low_b"] = ["low", "b"]
    design = world.simulator().design
    margins = list(design.informed(0).values())
    covariance = np.linalg.inv(design.symmetry.grams(margins).sum(axis=0))[None]
    whole = design.symmetry.apply(covariance, np.eye(12))
    for margin in margins:
        query = np.eye(margin.size)[margin.index].T
        found = entry_variances(design.symmetry, covariance, margin)
        assert found[0] == pytest.approx(np.diag(query @ whole @ query.T))


@pytest.mark.parametrize("sd", [0.7, 3, 40])
@pytest.mark.parametrize(("expected", "excess"), [(0.02, 0.1), (1, 5), (30, 0.1), (30, 300), (200, 2)])
@pytest.mark.parametrize("distance", [-2, 0, 2, 6])
def test_one_component_matches_a_plain_sum(sd, expected, excess, distance):
    x, answer = np.arange(5001), expected + distance * sd
    prior = stats.nbinom.pmf(x, expected / excess, 1 / (1 + excess))
    weights = prior * np.exp(-((answer - x) ** 2) / sd**2 / 2)
    chances = weights / weights.sum()
    mean, variance = chances @ x, chances @ x**2 - (chances @ x) ** 2
    found = negative_binomial(float(answer), float(sd**2), float(expected), float(excess))
    assert found[0] == pytest.approx(np.log(weights.sum()), abs=0.1)
    assert found[1] == pytest.approx(mean, abs=0.2 * variance**0.5)
    assert found[2] == pytest.approx(variance, rel=0.15)
    assert found[3] == pytest.approx(chances[0], abs=0.02)


@pytest.mark.parametrize("excess", [0.1, 3, 100])
def test_the_fitted_mixture_does_nearly_as_well_as_the_true_prior(excess, monkeypatch):
    monkeypatch.setattr("topdown.postprocess.prior._AT_ONCE", 2000)
    rng, ones = np.random.default_rng(12), np.ones(3000)
    law, x = stats.nbinom(6 / excess, 1 / (1 + excess)), np.arange(1000)
    counts = law.rvs(3000, rng)
    answers = rng.normal(counts, 4)
    weights = law.pmf(x) * stats.norm.pdf(answers[:, None], x, 4)
    ideal, found = weights @ x / weights.sum(axis=1), posterior(Noisy(answers, 16 * ones, 6 * ones)).means
    assert np.square(found - counts).mean() < 1.1 * np.square(ideal - counts).mean()


def test_one_crowded_area_does_not_set_its_siblings_expected_sizes():
    hints, totals = np.array([10.0, 20, 30, 40, 1, 0]), np.array([25.0, 50, 75, 100, 900, 50])
    expected = expected_sizes(hints, totals, np.zeros(6, np.int64))
    assert expected == pytest.approx([25, 50, 75, 100, 2.5, totals.mean()], rel=0.02)
