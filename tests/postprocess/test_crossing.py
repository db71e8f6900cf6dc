import numpy as np
import pytest
from worlds import make_world


@pytest.mark.parametrize("estimator", ["full", "classic"])
@pytest.mark.parametrize("seed", range(3))
def test_queries_that_cross_are_about_as_accurate_as_their_noise_in_segregated_areas(seed, estimator):
    rng = np.random.default_rng(seed)
    world = make_world(rng, 4, (5, 2, 3), rho=2)
    areas = len(world.truth)
    world.truth = rng.poisson(
        1000 * rng.gamma(0.3, 3, (areas, 5, 2, 1)) * rng.gamma(0.3, 3, (areas, 1, 2, 3))
    )
    queries = {"total": [], "ab": ["a", "b"], "bc": ["b", "c"]}
    published = world.dense(world.simulator(queries=queries, postprocess={"estimator": estimator}).run(seed))
    for name in "ab", "bc":
        assert np.abs(world.margin(published - world.truth, name)).mean() < 4
