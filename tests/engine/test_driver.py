"""The driver's passes give the same tables however they are scheduled, and however often they are taken."""

import numpy as np
import pytest
from worlds import make_world

from topdown.common.schedule import Scheduler
from topdown.engine.driver import Driver, fit_in_memory
from topdown.engine.storage import MemoryStore


@pytest.mark.parametrize("seed", range(3))
def test_passes_on_dask_leave_the_tables_of_a_trial_and_are_not_taken_again(seed):
    simulator = make_world(np.random.default_rng(seed)).simulator()
    measured = simulator.measured(seed)
    store = MemoryStore(
        simulator.design, simulator.batched, {"measurements": measured.answers}, measured.facts
    )
    driver = Driver(store, simulator.batched, Scheduler())
    driver.bound()
    driver.fit(["measurements"])

    store.draws = {"measurements": lambda batch: pytest.fail("a finished step was taken again")}
    for ours, theirs in zip(fit_in_memory(store), simulator.run(seed), strict=True):
        assert ours.tolist() == theirs.tolist()
