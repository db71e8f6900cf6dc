"""The driver's passes give the same tables however they are scheduled, and however often they are taken."""

import numpy as np
import pytest
from worlds import make_world

import topdown
from topdown.common.schedule import Scheduler
from topdown.engine.driver import Driver, fit_in_memory
from topdown.engine.storage import MemoryStore
from topdown.privacy.store import commit_once


@pytest.mark.parametrize("seed", range(3))
def test_passes_on_dask_leave_the_tables_of_a_trial_and_are_not_taken_again(seed):
    simulator = make_world(np.random.default_rng(seed)).simulator()
    measured = simulator.measured(seed)
    store = MemoryStore(
        simulator.design, simulator.batched, {"measurements": measured.answers}, measured.facts
    )
    driver = Driver(store, simulator.batched, Scheduler())
    driver.bound()
    driver.fit()

    store.draws = {"measurements": lambda batch: pytest.fail("a finished step was taken again")}
    for ours, theirs in zip(fit_in_memory(store), simulator.run(seed), strict=True):
        assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("rival_first", [True, False])
def test_the_tables_rest_on_the_committed_draw_when_another_lost_the_race(tmp_path, monkeypatch, rival_first):
    def racing(part, receipt, draw):
        def loser():
            if rival_first:
                commit_once(part, receipt, draw)
                return draw()
            content = draw()
            commit_once(part, receipt, draw)
            return content

        return commit_once(part, receipt, loser)

    monkeypatch.setattr("topdown.privacy.curator.commit_once", racing)
    world = make_world(np.random.default_rng(0))
    topdown.run(world.settings, tmp_path / "out", **world.frames, workers=1)
    assert not any(topdown.verify(tmp_path / "out", replay=True, workers=1).distances.values())
