import json

import numpy as np
import pandas as pd
import pytest
from least_squares import add_places
from worlds import make_world, random_where

from topdown import UserError, run
from topdown.inputs.geography import read_geography
from topdown.pipeline.default_queries import with_earlier_choice
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined, table_warnings
from topdown.pipeline.model import load_pipeline
from topdown.release.manifest import public_pipeline, restore_pipeline

AREAS = pd.DataFrame({"id": ["11", "12", "21", "22"], "place": ["p", "q", "q", "q"]})
SETTINGS = {
    "input": {"area": "id"},
    "geography": {
        "area": "id",
        "levels": {"country": {}, "ward": {"prefix": 1}, "block": {"prefix": 2}},
        "overlays": ["place"],
    },
    "attributes": {"age": {"from": 0, "to": 9}, "job": ["none", "some"], "sex": ["f", "m"]},
    "tables": {
        "T1": {"by": ["sex"]},
        "T2": {"by": ["age", "sex"], "geographies": ["country"]},
        "T3": {"by": ["job"], "where": {"age": {"from": 3, "to": 9}}, "geographies": ["country", "ward"]},
    },
    "privacy": {"rho": 1},
}


def loaded(overrides=None):
    return load_pipeline(SETTINGS, overrides, geography=AREAS)


def measured(overrides=None):
    return [{q.name: str(q.share) for q in level} for level in Design.of(loaded(overrides)).budget.levels]


def test_each_table_is_measured_down_to_its_lowest_geography():
    """A change of this choice would stop an unfinished run from being resumed."""
    pipeline = loaded()
    assert pipeline.queries == {
        "total": (),
        "T1": ("sex",),
        "T2": ("age", "sex"),
        "T3_all": ("job", "age_in_T3"),
        "joint_country": ("age", "job", "sex"),
        "joint_ward": ("age_in_T3", "job", "sex"),
    }
    assert pipeline.cells.axis("age_in_T3").codes == (0,) * 3 + (1,) * 7
    names = [["total", "T1", "T2", "T3_all"], ["total", "T1", "T3_all"], ["total", "T1"]]
    assert measured() == [
        dict.fromkeys(names[0], "50/459") | {"joint_country": "4/459"},
        dict.fromkeys(names[1], "50/459") | {"joint_ward": "1/153"},
        dict.fromkeys(names[2], "1/9"),
    ]


def test_an_overlay_needs_the_smallest_areas_unless_it_is_aligned():
    on_places = {"tables.T2.geographies": ["place"]}
    assert "T2" in measured(on_places)[2]
    assert ["T2" in level for level in measured(on_places | {"geography.align": ["place"]})] == [
        True,
        True,
        False,
    ]


def test_nothing_is_spent_on_an_invariant_a_tie_or_a_repeat():
    assert [
        list(level) for level in measured({"invariants.ward": ["T1"], "tables.T3": {"by": ["sex", "age"]}})
    ] == [
        ["T3"],
        ["T3"],
        ["total", "T1", "T3"],
    ]
    tied = measured({"ties": [{"release": "earlier", "by": ["age", "sex"]}]})
    assert list(tied[0]) == ["T3_all", "joint_country"]


def test_weights_of_levels_and_of_queries_are_kept():
    split = {"country": {"weight": 1, "queries": {"T2": 1}}, "ward": 0, "block": 3}
    assert measured({"privacy.split": split}) == [{"T2": "1/4"}, {}, {"total": "3/8", "T1": "3/8"}]


def test_the_records_behind_a_sum_are_measured_as_far_down_as_it_is():
    pay = {"from": 0, "to": 100, "by": ["job"], "levels": ["ward"], "share": "1/2"}
    assert [list(level) for level in measured({"tables": None, "sums.pay": pay})] == [
        ["total", "pay_count"],
        ["total", "pay_count"],
        ["total"],
    ]


@pytest.mark.parametrize("privacy", [{"rho": 10**6}, {"epsilon": 100}])
def test_a_trial_at_a_huge_budget_measures_what_a_real_run_does(privacy):
    assert measured({"privacy": privacy}) == measured()


def test_the_groups_of_a_median_are_counted_as_far_down_as_it_is():
    medians = {"attribute": "age", "by": ["job"], "levels": ["ward"], "share": "1/2"}
    assert ["median_age_count" in level for level in measured({"medians": medians})] == [True, True, False]


def test_a_tie_of_heads_alone_saves_no_measurement():
    tie = {"release": "earlier", "by": ["sex"], "head": {"job": ["some"]}}
    for tied, free in zip(measured({"ties": [tie]}), measured(), strict=True):
        assert tied.keys() >= free.keys()


def test_an_earlier_choice_is_kept_unless_the_pipeline_says_otherwise():
    queries = loaded().queries | {"joint": ("job", "sex")}
    split = dict.fromkeys(["country", "ward", "block"], 1)
    stored = public_pipeline(loaded({"privacy.split": split})) | {"queries": queries}
    earlier = restore_pipeline(stored)
    for same in {}, {"tables.T1.title": "Sex"}, {"privacy.split": split}:
        assert with_earlier_choice(loaded(same), earlier).queries == queries
    for other in (
        {"tables.T1.by": ["job"]},
        {"privacy.split": split | {"ward": 2}},
        {"queries": {"total": []}},
    ):
        assert with_earlier_choice(loaded(other), earlier).queries == loaded(other).queries


def test_the_release_stores_the_choice(tmp_path):
    people = pd.DataFrame({"id": ["11", "22"], "age": 5, "job": "none", "sex": "f"})
    targets = {"targets": [{"geography": "ward", "query": "T3", "error": 2}], "invariants.country": ["total"]}
    run(SETTINGS, tmp_path / "out", overrides=targets, input=people, geography=AREAS, workers=1)
    stored = json.loads((tmp_path / "out" / "manifest.json").read_text())["pipeline"]
    assert stored["queries"]["T3_all"] == ["job", "age_in_T3"] and "age_in_T3" in stored["recodes"]
    assert (
        public_pipeline(restore_pipeline(stored | {"tables": {}, "targets": []}))["privacy"]
        == stored["privacy"]
    )


@pytest.mark.parametrize("seed", range(10))
def test_every_declared_table_is_determined_and_measured_directly(seed):
    rng = np.random.default_rng(seed)
    world = make_world(rng, shape=(5, 2, 3))
    add_places(world, rng, align=seed % 2)
    del world.settings["queries"]
    world.settings["tables"] = {
        f"T{k}": {
            "by": [str(rng.choice(["a", "band"])), "b", "c"][rng.integers(3) : rng.integers(4)],
            "where": random_where(world, rng) if k % 2 else {},
            "geographies": rng.choice([*world.levels, "place"], 2, replace=False).tolist(),
        }
        for k in range(4)
    }
    pipeline = load_pipeline(world.settings, geography=world.areas)
    assert table_warnings(Determined.of(Design.of(pipeline), read_geography(pipeline))) == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tables": None}, "queries: is missing. Declare the `tables`"),
        ({"invariants.country": ["T3"]}, "the table T3 has a where"),
        ({"tables.total": {"by": ["sex"]}}, "give this table another name"),
        ({"tables.T1.by": ["sx"]}, "did you mean 'sex'"),
        ({"privacy.split": {"country": 1}}, "no weight for level 'ward'"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(UserError, match=message):
        loaded(overrides)
