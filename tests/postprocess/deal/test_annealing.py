import numpy as np
import pandas as pd

from topdown.engine.simulation import Simulator
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline


def test_a_small_town_beside_a_city_gets_those_who_work_in_it():
    towns = pd.DataFrame({"town": ["city", "small"]})
    settings = {
        "input": {"area": "town", "count": "count"},
        "geography": {"area": "town", "levels": {"country": {}, "town": {"column": "town"}}},
        "attributes": {"work": ["city", "small"]},
        "tables": {"flows": {"by": ["work"]}},
        "privacy": {"rho": "0.1"},
    }
    counts = towns.assign(work=towns.town, count=[20_000, 600])
    pipeline = load_pipeline(settings, input=counts, geography=towns)
    geography = read_geography(pipeline)
    truth = read_truth(pipeline, geography)
    published = Simulator.of(Design.of(pipeline, dealt=True), geography, truth).run(0)
    assert np.abs(published.dense(2, 2) - truth.dense(2, 2)).max() < 40
