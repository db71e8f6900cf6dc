import itertools

import numpy as np
import pandas as pd
import pytest
from least_squares import add_places
from worlds import make_world, random_where

import topdown
from topdown.inputs.geography import read_geography
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined, table_warnings
from topdown.pipeline.model import load_pipeline
from topdown.pipeline.split import GROWTH, choose_split
from topdown.release.manifest import public_pipeline, restore_pipeline
from topdown.release.reader import Release

AREAS = pd.DataFrame({"id": ["".join(digits) for digits in itertools.product("123", "1234", "12345")]})
NESTED = {"sex": ["sex"], "job": ["job"], "both": ["sex", "job"], "all": ["sex", "job", "age"]}
SETTINGS = {
    "input": {"area": "id"},
    "geography": {"area": "id", "levels": {"country": {}, "ward": {"prefix": 2}, "block": {"prefix": 3}}},
    "attributes": {"sex": ["f", "m"], "job": ["none", "some"], "age": {"from": 0, "to": 4}},
    "tables": {name: {"by": by} for name, by in NESTED.items()},
    "privacy": {"epsilon": 4},
}


def compared(overrides=None, settings=SETTINGS, areas=AREAS):
    """What the even split achieves, and what the chosen one does."""
    pipeline = load_pipeline(settings, overrides, geography=areas)
    geography = read_geography(pipeline)
    even = restore_pipeline(public_pipeline(pipeline))
    return choose_split(even, geography), choose_split(pipeline, geography)


def shares(chosen):
    return [
        {query.name: query.share for query in level} for level in Design.of(chosen.pipeline).budget.levels
    ]


def test_a_pure_budget_goes_to_few_measurements_and_halves_the_error():
    even, chosen = compared()
    assert sum(map(len, shares(chosen))) <= sum(map(len, shares(even))) / 2
    assert chosen.error < even.error / 2


@pytest.mark.slow
def test_simulated_runs_gain_what_the_closed_form_promises():
    rng = np.random.default_rng(0)
    world = make_world(rng, 3, (5, 2, 3))
    world.truth = rng.poisson(300, world.truth.shape)
    tables = {name: {"by": list(name)} for name in ("a", "b", "ab", "bc", "abc")}
    settings = world.settings | {"queries": {}, "tables": tables, "privacy": {"epsilon": 2}}
    for each in compared(None, settings, world.areas):
        pipeline = public_pipeline(each.pipeline)
        simulator = world.simulator(queries=pipeline["queries"], privacy=pipeline["privacy"])
        errors = [np.abs(world.dense(simulator.run(seed)) - world.truth).sum() for seed in range(5)]
        promised = each.errors["abc", world.levels[-1]]
        assert np.mean(errors) / len(world.truth) == pytest.approx(promised, rel=0.2)


@pytest.mark.parametrize(("key", "power"), [("epsilon", 1), ("rho", 0.5)])
def test_the_size_of_the_budget_only_scales_the_errors(key, power):
    small, large = (compared({"privacy": {key: size}})[1] for size in ("1/8", 2**17))
    assert shares(small) == shares(large)
    assert small.error == pytest.approx(large.error * 2 ** (20 * power))


@pytest.mark.parametrize("privacy", [{"epsilon": 4}, {"rho": 1}])
def test_a_table_of_more_weight_has_less_error(privacy):
    plain, weighted = (compared({"privacy": privacy, "tables.job.weight": w})[1] for w in (None, 10))
    assert weighted.errors["job", "ward"] < 0.8 * plain.errors["job", "ward"]


def test_a_split_by_level_is_kept_and_filled_in():
    split = {"country": {"weight": 1, "queries": {"sex": 1}}, "ward": 0, "block": 3}
    even, chosen = compared({"privacy.split": split})
    country, ward, block = shares(chosen)
    assert (country, ward, sum(block.values())) == ({"sex": 0.25}, {}, 0.75)
    assert chosen.error < 0.7 * even.error


def test_a_pipeline_with_queries_of_its_own_is_left_alone():
    even, chosen = compared({"queries": NESTED})
    assert chosen.pipeline.privacy.split is None and chosen.error == pytest.approx(even.error)


def test_one_joint_table_stands_in_for_those_that_cross():
    pairs = {"_".join(by): {"by": by} for by in itertools.combinations(["sex", "job", "age"], 2)}
    chosen = compared({"tables": pairs})[1]
    assert "by_sex_job_age" in shares(chosen)[-1] and "joint_block" not in shares(chosen)[-1]


def test_a_subtotal_that_is_a_long_sum_is_measured_only_if_it_is_published():
    wide = {"attributes.age": {"from": 0, "to": 39}, "attributes.job": {"from": 0, "to": 39}}
    wide |= {"tables": {"T": {"by": ["job", "age"], "weight": 1}}, "privacy": {"rho": 1}}
    assert "by_job" in compared(wide)[1].pipeline.queries
    assert "by_job" not in compared(wide | {"tables.T.totals": False})[1].pipeline.queries


def test_the_smallest_areas_keep_a_measurement_where_their_total_is_exact():
    tables = {"T": {"by": ["sex"], "geographies": ["country"]}}
    *_, block = shares(compared({"tables": tables, "invariants.block": ["total"]})[1])
    assert 0 < block["total"] < 0.02


@pytest.mark.parametrize("seed", range(8))
def test_no_table_loses_much_or_is_swamped_or_undetermined_even_on_a_tiny_budget(seed):
    rng = np.random.default_rng(seed)
    world = make_world(rng, shape=(5, 2, 3))
    add_places(world, rng, align=seed % 4 == 0)
    tables = {
        f"T{k}": {
            "by": [str(rng.choice(["a", "band"])), "b", "c", "d"][rng.integers(4) : rng.integers(2, 5)],
            "where": random_where(world, rng) if k == 0 else {},
            "geographies": rng.choice([*world.levels, "place"], 2, replace=False).tolist(),
        }
        for k in range(int(rng.integers(2, 12)))
    }
    world.settings["attributes"]["d"] = {"from": 0, "to": int(rng.integers(1, 12))}
    privacy = {"epsilon": "1/100"} if seed % 3 else {"rho": "1/10000"}
    settings = world.settings | {"queries": {}, "tables": tables, "privacy": privacy}
    even, chosen = compared(None, settings, world.areas)
    assert all(chosen.errors[key] <= 1.05 * GROWTH * error for key, error in even.errors.items())
    assert table_warnings(Determined.of(Design.of(chosen.pipeline), read_geography(chosen.pipeline))) == []


def test_of_many_nested_tables_none_is_best_measured_as_a_long_sum():
    tables = {
        "".join(by): {"by": by} for size in range(1, 7) for by in itertools.combinations("abcdef", size)
    }
    attributes = {name: [0, 1] for name in "abcdef"}
    chosen = compared({"attributes": attributes, "tables": tables, "privacy.epsilon": "1/10"})[1].pipeline
    assert table_warnings(Determined.of(Design.of(chosen), read_geography(chosen))) == []


def test_a_release_keeps_its_choice_when_the_weights_change(tmp_path):
    people = pd.DataFrame({"id": ["111", "222"], "sex": "f", "job": "none", "age": 3})
    frames = {"input": people, "geography": AREAS, "workers": 1}
    topdown.run(SETTINGS, tmp_path / "first", **frames)
    weighted = {"tables.job.weight": 10}
    topdown.run(SETTINGS, tmp_path / "again", overrides=weighted, measurements=tmp_path / "first", **frames)
    first, again = (Release.open(tmp_path / name).pipeline for name in ("first", "again"))
    assert first.privacy.split == again.privacy.split == compared()[1].pipeline.privacy.split
