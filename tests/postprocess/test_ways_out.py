"""Whatever the solvers do, the tables meet every rule."""

from types import SimpleNamespace

import numpy as np
import pytest
from worlds import check_tables, make_world, random_rules, random_world

from topdown.common.errors import UserError
from topdown.postprocess import downward
from topdown.postprocess.downward import explain
from topdown.postprocess.round import rounding


@pytest.fixture
def failing_solvers(monkeypatch):
    """Least squares gives any numbers at all, and no rounding is ever found."""
    rng = np.random.default_rng(0)

    def anything(objective, region):
        return rng.exponential(rng.choice([0, 0.1, 100]), region.open.shape), False

    monkeypatch.setattr(downward, "native", SimpleNamespace(solve=anything))
    monkeypatch.setattr(downward, "_reference", anything)
    for module in downward, rounding:
        monkeypatch.setattr(module, "round_table", lambda *problem: None)


@pytest.mark.slow
def test_random_rules_are_met_when_every_solver_fails(failing_solvers):
    made = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        world = random_rules(random_world(rng), rng)
        try:
            tables = world.simulator().run(seed)
        except UserError:
            continue
        check_tables(world, world.dense(tables))
        made += 1
    assert made > 30


@pytest.mark.parametrize("seed", range(6))
def test_linked_bounds_are_met_when_every_solver_fails(seed, failing_solvers):
    rng = np.random.default_rng(seed)
    world = make_world(rng, 4, (6, 2), mean=rng.choice([1, 1e7]))
    for kinds in [0], [1], [2], [3], [0, 1, 2], [4]:
        world.bound({"a": kinds}, rng, empty=0.2)
    world.settings["invariants"] = {world.levels[-1 - seed % 3]: ["total"]}
    check_tables(world, world.dense(world.simulator().run(seed)))


def test_the_way_out_of_rounding_keeps_the_tables_near_the_fit(monkeypatch):
    rng = np.random.default_rng(1)
    world = make_world(rng, 3, (4, 2), fan_out=9, mean=200, rho="0.01")
    for kind in range(3):
        world.bound({"a": [kind]}, rng)
    world.settings["invariants"] = {world.levels[-1]: ["total"]}
    usual = world.dense(world.simulator().run(1))
    monkeypatch.setattr(downward, "_TIGHTENINGS", 0)
    widened = world.dense(world.simulator().run(1))
    check_tables(world, widened)
    assert np.abs(widened - world.truth).sum() < 1.1 * np.abs(usual - world.truth).sum()


def test_a_warning_says_what_a_fallback_means_and_what_still_holds():
    assert explain({}) == []
    first, last = explain({"fit_unfinished": 1200})
    assert "1,200 families" in first and "more error" in first
    assert "meet every rule" in last and "privacy guarantee is unchanged" in last
