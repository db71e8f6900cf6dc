"""A parent's table can be shared so that each child keeps what was measured in it."""

import numpy as np
import pytest
from worlds import make_world


def errors(world, tables, seed):
    declared = {name: {"by": world.settings["queries"][name]} for name in tables}
    published = world.dense(world.simulator(queries=None, tables=declared).run(seed))
    return np.concatenate([np.abs(world.margin(published - world.truth, name)).ravel() for name in tables])


def segregated(seed, mean, rho):
    rng = np.random.default_rng(seed)
    world = make_world(rng, 4, (5, 2, 3), rho=rho)
    areas = len(world.truth)
    world.truth = rng.poisson(
        mean * rng.gamma(0.3, 3, (areas, 5, 1, 1)) * rng.gamma(0.3, 3, (areas, 1, 2, 3))
    )
    return world


@pytest.mark.parametrize("tables", [["b", "band"], ["ab"], ["ab", "bc"], ["ab", "bc", "ac"], ["a", "b", "c"]])
@pytest.mark.parametrize("mean", [1, 300])
def test_at_a_huge_budget_the_declared_tables_are_the_truth(tables, mean):
    for seed in range(3):
        assert not errors(segregated(seed, mean, 10**6), tables, seed).any()


@pytest.mark.parametrize("seed", range(3))
def test_tables_that_cross_are_about_as_accurate_as_their_noise_however_large_the_counts(seed):
    assert errors(segregated(seed, 1000, 2), ["ab", "bc"], seed).mean() < 5
