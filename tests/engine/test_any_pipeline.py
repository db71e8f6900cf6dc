"""Whatever the tree, schema and rules, a run ends in a correct release or in a refusal before any noise."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from worlds import make_world, random_split, random_where

import topdown

seeds = st.integers(0, 2**32)


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


def check(world, out):
    """Everything that is promised, read with pandas and summed with NumPy."""
    smallest = world.published(out, world.levels[-1])
    assert smallest.min() >= 0
    for level in world.levels:
        table = world.published(out, level)
        assert (table == world.sums(smallest, level)).all()
        for query in world.settings["invariants"].get(level, []):
            assert (world.margin(table, query) == world.margin(world.sums(world.truth, level), query)).all()
    for rule in world.settings["constraints"]:
        if "if_any" in rule:
            assert not (
                world.count(smallest, rule["if_any"]) * (world.count(smallest, rule["then_some"]) == 0)
            ).any()
        elif "min" in rule:
            count = world.count(smallest, rule["where"])
            assert (world.areas[rule["min"]["column"]] <= count).all()
            assert (count <= world.areas[rule["max"]["column"]]).all()
        else:
            assert not world.count(smallest, rule["where"]).any()


def release(world, seed):
    with TemporaryDirectory() as folder:
        out = Path(folder) / "release"
        try:
            topdown.run(world.settings, out, **world.frames, seed=seed, workers=1)
        except topdown.UserError:
            assert not list(Path(folder).iterdir())
            raise
        check(world, out)
        return json.loads((out / "manifest.json").read_text())["fallbacks"]


def random_world(rng):
    shape = tuple(rng.integers(1, 5, rng.integers(1, 4)).tolist())
    world = make_world(rng, rng.integers(1, 5), shape, mean=rng.choice([0.3, 3, 300, 3e6]))
    random_split(world, rng, unmeasured=rng.choice([0, 0.4]))
    world.settings["privacy"] |= {
        "rho": None,
        rng.choice(["rho", "epsilon"]): rng.choice(["0.01", "1", "30"]),
    }
    world.settings["postprocess"] = {"estimator": rng.choice(["full", "classic", "bayes"])}
    return world


@examples(120)
@given(seeds)
def test_random_rules_are_met_or_refused_up_front(seed):
    rng = np.random.default_rng(seed)
    world = random_world(rng)
    if rng.random() < 0.4:
        world.forbid(random_where(world, rng))
    for _ in range(rng.integers(0, 4)):
        world.bound(random_where(world, rng), rng)
    for level in rng.choice(world.levels, rng.integers(0, 3)).tolist():
        world.settings["invariants"][level] = [rng.choice(["total", *world.settings["queries"]])]
    if rng.random() < 0.3:
        world.settings["constraints"].append(
            {"if_any": random_where(world, rng), "then_some": random_where(world, rng)}
        )
    try:
        release(world, seed)
    except topdown.UserError as error:
        assert "cannot be guaranteed" in str(error) or "cannot be met" in str(error)


@examples(40)
@given(seeds)
def test_census_rules_with_totals_invariant_at_any_level_are_accepted(seed):
    rng = np.random.default_rng(seed)
    world = make_world(rng, 4, (5, 2, 2), mean=rng.choice([0.5, 20]), rho=rng.choice(["0.001", "1"]))
    world.forbid({"a": [3], "b": [0]})
    for kind in range(5):
        world.bound({"a": [kind]}, rng, empty=0.6)
    world.settings["invariants"] = {rng.choice(world.levels): ["total"]}
    world.settings["postprocess"] = {"estimator": rng.choice(["full", "classic"])}
    if rng.random() < 0.5:
        world.settings["constraints"].append({"if_any": {"b": [0]}, "then_some": {"b": [1]}})
    release(world, seed)


@examples(30)
@given(seeds)
def test_any_one_margin_may_be_invariant_at_any_level(seed):
    rng = np.random.default_rng(seed)
    world = random_world(rng)
    world.forbid(random_where(world, rng))
    world.settings["invariants"] = {rng.choice(world.levels): [rng.choice(list(world.settings["queries"]))]}
    release(world, seed)


@pytest.mark.parametrize("estimator", ["full", "classic", "bayes"])
@pytest.mark.parametrize("budget", [{"rho": "1e9"}, {"epsilon": "1e9"}])
@pytest.mark.parametrize("mean", [2, 1e7])
def test_a_huge_budget_returns_the_input(estimator, budget, mean):
    rng = np.random.default_rng(3)
    world = make_world(rng, mean=mean)
    world.bound({"a": [0]}, rng)
    world.settings |= {"privacy": budget, "postprocess": {"estimator": estimator}}
    assert (world.dense(world.simulator().run(1)) == world.truth).all()


def test_a_parent_is_never_given_a_table_that_its_blocks_cannot_share():
    """Two blocks of exactly 10 that allow the types {0, 1} and {2, 3} cannot share (9, 9, 1, 1)."""
    world = make_world(np.random.default_rng(0), 3, (4,), fan_out=1, rho="0.001")
    world.areas = world.areas.iloc[[0, 0, 0]].assign(
        id=["x000", "x001", "x010"], level1=["x00", "x00", "x01"]
    )
    world.areas["level2"], world.truth = (
        world.areas["id"],
        np.array([[5, 5, 0, 0], [0, 0, 5, 5], [9, 9, 9, 9]]),
    )
    for kind in range(4):
        world.areas[f"low{kind}"], world.areas[f"high{kind}"] = 0, 99 * world.truth[:, kind]
        bounds = {"min": {"column": f"low{kind}"}, "max": {"column": f"high{kind}"}}
        world.settings["constraints"].append({"where": {"a": [kind]}, **bounds})
    world.settings |= {"invariants": {"level2": ["total"]}, "postprocess": {"estimator": "classic"}}
    for seed in range(10):
        assert release(world, seed) == {}
