"""Invariants of the top level that cross each other."""

import itertools

import numpy as np
import pytest
from worlds import check_tables, make_world

import topdown
from topdown.postprocess.round import repair

PAIRS = ["".join(pair) for pair in itertools.combinations("abcd", 2)]


def crossed(seed, mean=3.0, invariants=PAIRS):
    world = make_world(np.random.default_rng(seed), 2, (6, 5, 4, 4), mean=mean, rho="1/10")
    world.settings["invariants"] = {"level0": invariants}
    return world


@pytest.mark.parametrize(
    ("invariants", "crossing"),
    [(["a", "b"], False), (["total", "a", "ab", "c", "cd"], False), (["a", "b", "c"], True), (PAIRS, True)],
)
def test_rules_cross_when_they_make_more_than_two_nested_families(invariants, crossing):
    assert crossed(0, invariants=invariants).simulator().design.rows[0].crossing == crossing


@pytest.mark.parametrize("mean", [0.2, 3, 1e6])
def test_all_two_way_margins_are_met_and_make_the_tables_no_worse(mean):
    world = crossed(1, mean)
    with_them, without = (world.dense(world.simulator(**each).run(1)) for each in ({}, {"invariants": {}}))
    check_tables(world, with_them)
    errors = [np.abs(world.sums(each - world.truth, "level0")).sum() for each in (with_them, without)]
    assert errors[0] <= errors[1]


def test_a_search_that_fails_is_a_refusal_before_any_noise(tmp_path, monkeypatch):
    monkeypatch.setattr(repair, "walk", lambda *problem: None)
    world = crossed(2)
    with pytest.raises(topdown.UserError, match=r"they cross.*fewer invariants"):
        topdown.run(world.settings, tmp_path / "out", **world.frames, workers=1)
    assert not list(tmp_path.iterdir())


def test_a_search_that_fails_after_the_draw_falls_back_on_the_rehearsed_table(tmp_path, monkeypatch, caplog):
    search = repair._by_search
    monkeypatch.setattr(
        repair, "_by_search", lambda near, region: None if near.any() else search(near, region)
    )
    world = crossed(3)
    topdown.run(world.settings, tmp_path / "out", **world.frames, workers=1, seed=1)
    check_tables(world, world.published(tmp_path / "out", "level1"))
    assert "invariants_only" in caplog.text
