"""Totals from the sums of classes, against the estimate of the whole table."""

import numpy as np
import pytest
from least_squares import varied_world
from worlds import make_world

from topdown.engine.driver import Driver, Pass
from topdown.engine.simulation import Simulator
from topdown.engine.storage import MemoryStore
from topdown.geography import batches
from topdown.pipeline.design import Design
from topdown.publish.groups import Groups
from topdown.publish.inference.totals import gather_totals, share_totals
from topdown.publish.inference.unbiased import Unbiased


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "_SMALLEST_AREAS", 5)
    monkeypatch.setattr(batches, "_UPPER_AREAS", 3)


def compare(simulator, seed, folder):
    design, batched, measured = simulator.design, simulator.batched, simulator.measured(seed)
    driver = Driver(MemoryStore(design, batched, measured.draws, measured.facts), batched)
    driver.run(Pass("", lambda store, b: gather_totals(store, store.facts(b), measured.answers(b)), "upward"))
    shared = driver.run(Pass("", share_totals, "downward"))
    groups = Groups.named(batched.geography, design.pipeline.levels[-1])
    whole = Unbiased.of(design, batched, measured, groups, design.pipeline.cells.margin([]), folder)
    totals = np.concatenate([shared[batch] for batch in batched.batches[-1]])
    np.testing.assert_allclose(totals, whole.estimates[:, 0], atol=1e-6)


@pytest.mark.parametrize("seed", range(100, 116))
def test_totals_are_those_of_least_squares_on_every_cell(seed, tmp_path):
    compare(varied_world(seed)[1], seed, tmp_path)


@pytest.mark.parametrize("invariants", [{}, {"level1": ["a"]}])
def test_totals_of_dealt_records_are_those_of_the_direct_estimate(invariants, tmp_path):
    world = make_world(np.random.default_rng(1), shape=(3, 2))
    world.settings |= {"queries": {"total": [], "a": ["a"], "ab": ["a", "b"]}, "invariants": invariants}
    dense = world.simulator()
    design = Design.of(dense.design.pipeline, dealt=True)
    compare(Simulator.of(design, dense.batched.geography, dense.levels[-1]), 1, tmp_path)
