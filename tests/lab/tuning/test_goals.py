"""Targets in an office's terms, and the tables that have none."""

import math

import numpy as np
import pandas as pd
import pytest

from topdown import UserError, optimize
from topdown.engine.simulation import Simulator
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.targets import score_targets
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline

AREAS = pd.DataFrame(
    [(f"{a}{b:02}", "city" if b < 20 else f"v{a}{b}") for a in range(8) for b in range(25)],
    columns=["id", "place"],
)
PEOPLE = pd.DataFrame(
    [(area, kind, 0, 40 + 7 * (k % 30)) for k, area in enumerate(AREAS["id"]) for kind in range(4)],
    columns=["id", "kind", "age", "n"],
)
SETTINGS = {
    "input": {"area": "id", "count": "n"},
    "geography": {
        "area": "id",
        "levels": {"tract": {"prefix": 1}, "block": {"prefix": 3}},
        "overlays": ["place"],
    },
    "attributes": {"kind": [0, 1, 2, 3], "age": [0, 1, 2]},
    "queries": {"total": [], "kind": ["kind"], "age": ["age"]},
    "privacy": {"rho": "1/10"},
}
ONE_QUERY = {"queries": {"kind": ["kind"]}, "geography.levels": {"block": {"prefix": 3}}}


def tuned(targets, overrides=None, **options):
    return optimize(SETTINGS, overrides={"targets": targets, **(overrides or {})}, geography=AREAS, **options)


def least_rho(target, overrides=ONE_QUERY):
    return tuned([target], overrides, smallest_budget=True).budgets.loc["after", "rho"]


@pytest.mark.parametrize(
    ("terms", "deviations"),
    [
        ({"within": 10, "where": {"kind": [2]}}, 1.95996),
        ({"within": 10}, 2.49091),  # Each of 4 entries is within it with a chance of 0.95 ** (1 / 4).
        ({"within": "2%", "min_total": 550, "where": {"kind": [2]}}, 1.95996),
    ],
)
def test_the_smallest_budget_for_a_tolerance_is_the_normal_one(terms, deviations):
    rho = least_rho({"geography": "block", "query": "kind", "share": 0.95, **terms})
    assert rho == pytest.approx((deviations / 10.5) ** 2, rel=0.01)


def test_a_tolerance_under_a_pure_budget_allows_for_the_heavy_tails():
    target = {"geography": "block", "query": "kind", "within": 10}
    changes = ONE_QUERY | {"privacy": {"epsilon": 1}}
    ratio = math.exp(-tuned([target], changes, smallest_budget=True).budgets.loc["after", "epsilon"] / 2)
    assert (1 - 2 * ratio**11 / (1 + ratio)) ** (4 * len(AREAS)) == pytest.approx(0.9, abs=0.01)


def test_a_named_area_gets_the_budget_that_its_own_size_needs():
    target = {"geography": "place", "query": "kind", "error": 200}
    city, village = (least_rho(target | {"areas": [name]}) for name in ("city", "v020"))
    assert city / village == pytest.approx(160, rel=0.01)


def test_a_group_of_several_values_adds_up_their_noise():
    rho = least_rho({"geography": "block", "where": {"kind": [0, 1, 2]}, "error": 5})
    assert rho == pytest.approx(3 * 2 / math.pi / 25, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("within", ["2%", 3])
def test_a_simulated_tolerance_holds_in_fresh_runs_with_little_to_spare(within):
    target = {"geography": "block", "query": "kind", "within": within, "share": 0.9, "min_total": 300}
    optimum = tuned([target], {"input.public": True}, smallest_budget=True, trials=8, input=PEOPLE)
    assert "public" not in optimum.pipeline["input"]  # It was said of the DataFrame alone.
    pipeline = load_pipeline(optimum.pipeline, input=PEOPLE, geography=AREAS)
    geography = read_geography(pipeline)
    truth = read_truth(pipeline, geography)
    runs = map(Simulator.of(Design.of(pipeline), geography, truth).run, range(20))
    assert 0.89 < np.mean([score_targets(pipeline, geography, truth, run)[0].value for run in runs]) < 0.95


def test_a_declared_table_stays_measured_and_its_loss_is_named():
    tables = {"tables": {"Ages": {"by": ["age"], "geographies": ["tract"]}}}
    optimum = tuned([{"geography": "block", "query": "total", "error": 5}], tables)
    assert optimum.split.set_index(["level", "query"]).loc[("tract", "age"), "after"] == pytest.approx(
        0.05, 0.02
    )
    ((name, place, before, after),) = optimum.others.to_numpy()
    assert (name, place) == ("Ages", "tract") and 1.5 < after / before < 2.5
    for text in str(optimum), repr(optimum), optimum._repr_html_():
        assert "Every target is met" in text and "What has no target gets worse: Ages" in text


def test_a_declared_table_that_no_query_serves_is_warned_of(caplog):
    tuned(
        [{"geography": "block", "query": "total", "error": 5}], {"tables": {"Both": {"by": ["kind", "age"]}}}
    )
    assert "The table Both is not determined for tract, block, place" in caplog.text


@pytest.mark.parametrize("ages", [30, 3000], ids=["dense", "dealt"])
def test_with_tables_alone_their_summed_error_falls_and_none_grows_much(ages):
    changes = {
        "queries": None,
        "attributes.age": {"from": 1, "to": ages},
        "attributes.other": {"from": 1, "to": 20},
        "recodes.band": {"of": "age", "breaks": list(range(1, 30, 2))},
        "tables": {
            "Big": {"by": ["band", "kind"], "geographies": ["tract"]},
            "Some": {"by": ["kind"], "where": {"other": [1, 2]}, "geographies": ["tract", "block"]},
        },
    }
    optimum = tuned(None, changes)
    errors = optimum.errors
    assert errors["after"].sum() < 0.9 * errors["before"].sum()
    assert (errors["after"] < 1.26 * errors["before"]).all()
    assert "queries" not in optimum.pipeline and ("Dealing adds" in str(optimum)) == (ages > 30)
    assert Design.of(load_pipeline(optimum.pipeline, geography=AREAS)).dealt == (ages > 30)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"within": "5%"}, "a percentage needs the sizes of the areas"),
        ({"query": "kind", "where": {"age": [0]}, "error": 3}, r"no query measures kind by \[kind, age\]"),
        ({"areas": ["9999"], "error": 3}, "unknown block '9999'"),
    ],
)
def test_refusals(target, message):
    with pytest.raises(UserError, match=message):
        tuned([{"geography": "block", **target}])
