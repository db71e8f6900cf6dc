"""Rules of the form "if any of these, then some of those"."""

import numpy as np
import pandas as pd
import pytest
from worlds import World, check_tables

from topdown.engine.simulation import Simulator
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline
from topdown.postprocess import downward

RULE = {"if_any": {"a": [0]}, "then_some": {"a": [1]}}


def village(rng, homes, adults=0.6, **settings):
    """One parent with many small children, each of which has an adult or nobody."""
    truth = rng.poisson([[0.5], [adults]], (homes, 2, 3))
    truth[:, 1, 0] += truth.any(axis=(1, 2))
    base = {
        "input": {"area": "id", "count": "n"},
        "geography": {"area": "id", "levels": {"village": {"prefix": 1}, "home": {"prefix": 5}}},
        "attributes": {"a": [0, 1], "b": [0, 1, 2]},
        "queries": {"total": [], "a": ["a"], "ab": ["a", "b"]},
        "privacy": {"rho": "1/2"},
        "invariants": {},
        "constraints": [RULE],
    }
    ids = [f"v{k:04}" for k in range(homes)]
    return World(base | settings, pd.DataFrame({"id": ids, "village": "v", "home": ids}), truth)


@pytest.fixture
def no_last_resort(monkeypatch):
    monkeypatch.setattr(downward, "move_to_twins", lambda counts, *others: counts)


@pytest.mark.parametrize("invariants", [{}, {"home": ["total"]}])
def test_a_wide_family_is_mended_by_trades_that_keep_its_parent_and_its_accuracy(invariants, no_last_resort):
    world = village(np.random.default_rng(0), 600, invariants=invariants)
    free, mended = (world.dense(world.simulator(constraints=rules).run(1)) for rules in ([], [RULE]))
    assert (free[:, 0].any(axis=1) & ~free[:, 1].any(axis=1)).sum() > 20
    check_tables(world, mended)
    assert (mended.sum(axis=0) == free.sum(axis=0)).all()
    assert np.abs(mended - world.truth).sum() < 1.01 * np.abs(free - world.truth).sum()


@pytest.mark.parametrize("seed", range(5))
def test_a_rule_that_an_invariant_decides_is_met_with_no_record_to_spare(seed):
    rng = np.random.default_rng(seed)
    world = village(rng, 40, invariants={"village": ["a"]}, privacy={"rho": "1/100"})
    world.truth[:, 1] = 0
    world.truth[0, 1, 0] = 1 + seed % 2
    check_tables(world, world.dense(world.simulator().run(seed)))


@pytest.mark.parametrize("seed", range(5))
def test_mending_one_rule_breaks_no_other(seed):
    other = {"if_any": {"a": [1], "b": [2]}, "then_some": {"a": [1], "b": [0]}}
    world = village(
        np.random.default_rng(seed), 80, constraints=[{**RULE, "then_some": other["then_some"]}, other]
    )
    check_tables(world, world.dense(world.simulator().run(seed)))


@pytest.mark.parametrize("invariants", [{}, {"town": ["a"]}, {"district": ["a"]}])
@pytest.mark.parametrize("dealt", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_an_area_whose_siblings_can_spare_nothing_keeps_its_people(seed, dealt, invariants):
    truth = np.zeros((20, 2, 3), np.int64)
    truth[:, 0], truth[:, 1, 0] = (16, 16, 17), 1
    ids = [f"{k // 10}{k // 2}{k % 2}" for k in range(20)]
    levels = {"town": {"prefix": 1}, "district": {"prefix": 2}, "ward": {"prefix": 3}}
    settings = village(np.random.default_rng(0), 1, geography={"area": "id", "levels": levels}).settings
    areas = pd.DataFrame(
        {"id": ids} | {name: [each[: own["prefix"]] for each in ids] for name, own in levels.items()}
    )
    world = World(settings | {"privacy": {"rho": 2}, "invariants": invariants}, areas, truth)
    pipeline = load_pipeline(world.settings, **world.frames)
    geography = read_geography(pipeline)
    simulator = Simulator.of(Design.of(pipeline, dealt), geography, read_truth(pipeline, geography))
    published = world.dense(simulator.run(seed))
    check_tables(world, published)
    assert np.abs(published.sum(axis=(1, 2)) - 50).max() <= 7
