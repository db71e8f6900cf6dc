"""What the engine promises to any estimator."""

import numpy as np
import pytest
from worlds import check_tables, make_world

from topdown.engine.simulation import Simulator
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline
from topdown.postprocess.estimators import ESTIMATORS, Full


def simulate(world, dealt):
    pipeline = load_pipeline(world.settings, **world.frames)
    geography = read_geography(pipeline)
    simulator = Simulator.of(Design.of(pipeline, dealt), geography, read_truth(pipeline, geography))
    return world.dense(simulator.run(1))


class Twice(Full):
    def fit(self, batch):
        super().fit(batch)
        return super().fit(batch)

    def deal(self, batch):
        super().deal(batch)
        return super().deal(batch)


@pytest.mark.parametrize("dealt", [False, True])
def test_a_first_try_leaves_the_batch_as_it_was(dealt, monkeypatch):
    world = make_world(np.random.default_rng(0), 3, (4, 2, 3))
    once = simulate(world, dealt)
    monkeypatch.setitem(ESTIMATORS, "full", Twice())
    assert (simulate(world, dealt) == once).all()


@pytest.mark.parametrize("dealt", [False, True])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_estimator_meets_the_rules(name, dealt):
    rng = np.random.default_rng(1)
    world = make_world(rng, 3, (4, 2, 3))
    world.bound({"a": [0]}, rng)
    world.settings["postprocess"] = {"estimator": name}
    check_tables(world, simulate(world, dealt))
