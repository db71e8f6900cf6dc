import numpy as np
import pytest
from worlds import make_world

import topdown

CROSSING = {"total": [], "ab": ["a", "b"], "bc": ["b", "c"]}


def segregated(seed, levels=4, scale=1000):
    rng = np.random.default_rng(seed)
    world = make_world(rng, levels, (5, 2, 3), rho=2)
    areas = len(world.truth)
    world.truth = rng.poisson(
        scale * rng.gamma(0.3, 3, (areas, 5, 2, 1)) * rng.gamma(0.3, 3, (areas, 1, 2, 3))
    )
    return world


def errors(world, seed, **settings):
    """Of the entries of both tables, in the smallest areas."""
    difference = world.dense(world.simulator(**settings).run(seed)) - world.truth
    return np.abs(np.concatenate([difference.sum(axis=axis).ravel() for axis in (1, 3)]))


@pytest.mark.parametrize("estimator", ["full", "classic"])
@pytest.mark.parametrize("seed", range(3))
def test_queries_that_cross_are_about_as_accurate_as_their_noise_in_segregated_areas(seed, estimator):
    world = segregated(seed)
    published = world.dense(world.simulator(queries=CROSSING, postprocess={"estimator": estimator}).run(seed))
    for name in "ab", "bc":
        assert np.abs(world.margin(published - world.truth, name)).mean() < 4


def test_a_query_that_crosses_a_tie_is_as_accurate(tmp_path):
    world = segregated(0, levels=3)
    first = world.settings | {"queries": {"ab": ["a", "b"]}}
    topdown.run(first, tmp_path / "first", **world.frames, workers=1, seed=1)
    tied = world.simulator(
        queries={"bc": ["b", "c"]}, ties=[{"release": tmp_path / "first", "by": ["a", "b"]}]
    )
    assert np.abs(world.margin(world.dense(tied.run(2)) - world.truth, "bc")).mean() < 4


@pytest.mark.parametrize("scale", [10, 100_000])
@pytest.mark.parametrize("seed", range(3))
def test_with_no_noise_and_no_joint_query_crossing_tables_are_off_by_a_few_records_at_most(seed, scale):
    off = errors(segregated(seed, scale=scale), seed, queries=CROSSING, privacy={"rho": 10**8})
    assert off.max() <= 3 and off.mean() < 0.5


@pytest.mark.parametrize(("privacy", "most"), [({"rho": 10**6}, 0), ({"epsilon": 1}, 25)])
def test_a_joint_query_makes_declared_tables_exact_without_noise_and_does_no_harm_with_it(privacy, most):
    tables = {"ab": {"by": ["a", "b"]}, "bc": {"by": ["b", "c"]}}
    off = [errors(segregated(seed), seed, queries={}, tables=tables, privacy=privacy) for seed in range(3)]
    assert np.mean([each.mean() for each in off]) <= most
