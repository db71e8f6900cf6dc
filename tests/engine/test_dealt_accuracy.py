"""Dealing is a heuristic, so these tests say how near it must come."""

import numpy as np
import pytest
from wide_worlds import QUERIES, make_wide_world

from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline

NARROW = {"age": 20, "sex": 2, "home": 4, "origin": 7}


def world_of(seed, **settings):
    return make_wide_world(np.random.default_rng(seed), **{"fan_out": 5, "people": 300} | settings)


def errors(world, records):
    """The error of all queries together, at each level."""
    queries = world.settings["queries"].values()
    return np.array([sum(world.error(records, level, by) for by in queries) for level in world.levels])


@pytest.mark.parametrize("estimator", ["full", pytest.param("classic", marks=pytest.mark.slow)])
def test_dealing_comes_near_the_dense_method(estimator):
    world = world_of(0, sizes=NARROW)
    world.forbid({"age": [0, 1], "home": [3]})
    world.bound({"home": [0]}, np.random.default_rng(0))
    world.settings |= {"invariants": {"level0": ["total"]}, "postprocess": {"estimator": estimator}}
    dense, dealt = (
        sum(errors(world, world.simulate(seed, dealt)) for seed in range(2)) for dealt in (False, True)
    )
    assert (dealt < 1.08 * dense).all()


@pytest.mark.parametrize("copies", [1, pytest.param(100_003, marks=pytest.mark.slow)])
def test_a_huge_budget_leaves_little_error_however_many_the_records(copies):
    world = world_of(0, rho="1e6", copies=copies, depth=3 if copies == 1 else 2)
    world.forbid({"age": [0, 1, 2, 3], "job": [1, 2, 3, 4, 5]})
    cases = len(QUERIES) * world.records["n"].sum()
    assert errors(world, world.simulate()).max() < (0.005 if copies == 1 else 0.0002) * cases


def test_a_rule_on_a_group_that_no_query_measures_does_not_bend_the_tables():
    """Least squares can only guess how many are 17 or 18, and the records must be free to overrule it."""
    world = world_of(0, rho="1e6")
    del world.settings["queries"]["age_sex"]
    world.settings["constraints"] = [{"where": {"age": [17, 18], "job": [1]}, "max": 10**6}]
    assert errors(world, world.simulate()).max() < 0.01 * len(QUERIES) * len(world.records)


def test_values_within_a_small_invariant_group_are_fitted_too():
    world = world_of(0, depth=1, people=1, rho="1e6")
    rare = np.repeat([14, 15, 19], [20, 60, 10])
    ages = np.concatenate([rare, np.random.default_rng(0).integers(0, 14, 30_000)])
    world.records = world.records.iloc[[0] * len(ages)].assign(age=ages)
    world.settings["queries"] = {"band": ["band"], "age": ["age"]}
    assert world.error(world.simulate(dealt=True, invariants={"level0": ["band"]}), "level0", ["age"]) == 0


@pytest.mark.parametrize(("alike", "most"), [(True, 0.85), (False, 1.0)])
def test_bayes_helps_small_areas_that_are_alike_and_does_no_harm_to_others(alike, most):
    world = world_of(0, people=30, fan_out=9, rho="1/2")
    if alike:
        world.records["id"] = np.random.default_rng(0).permutation(world.records["id"])
    full, bayes = (
        errors(world, world.simulate(postprocess={"estimator": name}))[-1] for name in ("full", "bayes")
    )
    assert bayes < most * full


@pytest.mark.parametrize("invariants", [[], pytest.param(["age_sex", "faith"], marks=pytest.mark.slow)])
def test_what_nothing_measures_stays_near_independence(invariants):
    world = world_of(0, people=2000, depth=2)
    world.records["faith"] = world.records["age"]  # The truth is as far from it as can be.
    published = world.simulate(invariants={"level0": invariants})
    for _, area in published.groupby("id"):
        table = area.pivot_table("n", area["age"] < 10, area["faith"] < 10, "sum", fill_value=0).to_numpy()
        expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
        assert np.abs(table - expected).max() < 4 * np.sqrt(table.sum()) / 4  # Four standard errors.


@pytest.mark.parametrize(
    ("sizes", "detailed", "dealt", "reason"),
    [
        (NARROW, False, False, "only 1,120 cells"),
        (NARROW | {"faith": 30}, False, True, "the largest query has only 40 entries"),
        (NARROW | {"faith": 30}, True, False, "a query of 33,600 entries"),
        (NARROW | {"faith": 1000}, False, True, "1,120,000 cells, and at most 1,000,000"),
    ],
)
def test_the_dense_method_is_kept_where_it_serves(sizes, detailed, dealt, reason):
    world = world_of(0, sizes=sizes, people=1)
    world.settings["queries"] |= {"all": list(sizes)} if detailed else {}
    design = Design.of(load_pipeline(world.settings, None, world.records, world.areas))
    assert design.dealt == dealt and reason in design.method_reason
