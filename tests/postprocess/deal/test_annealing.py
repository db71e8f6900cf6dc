import numpy as np
import pandas as pd
import pytest

from topdown.engine.simulation import Simulator
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline


def worst_error_of_flows(truth):
    """`truth` is `(towns, towns)`: those who live in one and work in the other."""
    names = np.array([f"town {k:03}" for k in range(len(truth))])
    settings = {
        "input": {"area": "town", "count": "count"},
        "geography": {"area": "town", "levels": {"country": {}, "town": {"column": "town"}}},
        "attributes": {"work": names.tolist()},
        "tables": {"flows": {"by": ["work"]}},
        "privacy": {"rho": "0.1"},
    }
    home, work = np.nonzero(truth)
    counts = pd.DataFrame({"town": names[home], "work": names[work], "count": truth[home, work]})
    pipeline = load_pipeline(settings, input=counts, geography=pd.DataFrame({"town": names}))
    geography = read_geography(pipeline)
    simulator = Simulator.of(Design.of(pipeline, dealt=True), geography, read_truth(pipeline, geography))
    return np.abs(simulator.run(0).dense(*truth.shape) - truth).max()


def test_a_small_town_beside_a_city_gets_those_who_work_in_it():
    assert worst_error_of_flows(np.diag([20_000, 600])) < 40


@pytest.mark.parametrize("people", [100_000, 3_000_000])
def test_each_of_many_towns_gathers_those_who_work_in_it(people):
    rng = np.random.default_rng(0)
    sizes = rng.dirichlet(np.ones(100))
    assert worst_error_of_flows(rng.poisson(people / 2 * (np.diag(sizes) + np.outer(sizes, sizes)))) < 100
