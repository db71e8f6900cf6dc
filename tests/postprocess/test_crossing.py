import numpy as np
import pytest
from worlds import make_world

import topdown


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


def test_a_query_that_crosses_a_tie_is_as_accurate(tmp_path):
    rng = np.random.default_rng(0)
    world = make_world(rng, 3, (5, 2, 3), rho=2)
    areas = len(world.truth)
    world.truth = rng.poisson(
        1000 * rng.gamma(0.3, 3, (areas, 5, 2, 1)) * rng.gamma(0.3, 3, (areas, 1, 2, 3))
    )
    first = world.settings | {"queries": {"ab": ["a", "b"]}}
    topdown.run(first, tmp_path / "first", **world.frames, workers=1, seed=1)
    tied = world.simulator(
        queries={"bc": ["b", "c"]}, ties=[{"release": tmp_path / "first", "by": ["a", "b"]}]
    )
    assert np.abs(world.margin(world.dense(tied.run(2)) - world.truth, "bc")).mean() < 4
