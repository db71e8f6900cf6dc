import pandas as pd

from topdown.inputs.geography import read_geography
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined, table_warnings
from topdown.pipeline.model import load_pipeline

SETTINGS = {
    "geography": {"area": "id", "levels": {"country": {}, "ward": {"prefix": 1}}},
    "attributes": {"age": {"from": 0, "to": 99}, "job": {"from": 1, "to": 10}, "race": ["a", "b", "c"]},
    "queries": {"detailed": ["age", "job", "race"]},
    "privacy": {"rho": 1},
    "tables": {"T": {"by": ["race"]}, "All": {}},
}


def warnings(overrides=None):
    pipeline = load_pipeline(SETTINGS, overrides, geography=pd.DataFrame({"id": ["1", "2"]}))
    return table_warnings(Determined.of(Design.of(pipeline), read_geography(pipeline)))


def test_a_table_that_is_a_sum_of_many_sparse_counts_is_named_with_its_cure():
    (warning,) = warnings()
    assert warning.startswith("Small figures of the table T may be far too large for country, ward")
    assert "1,000 counts of the query detailed" in warning and warning.endswith("Add a query by [race]")


def test_a_direct_measurement_an_invariant_or_a_huge_budget_ends_the_warning():
    direct = {"queries.race": ["race"]}
    assert warnings(direct) == warnings({"privacy.rho": 1000}) == []
    unmeasured = {level: {"weight": 1, "queries": {"detailed": 1}} for level in ("country", "ward")}
    (warning,) = warnings(direct | {"privacy.split": unmeasured, "invariants.country": ["race"]})
    assert "too large for ward," in warning and warning.endswith("race a weight in privacy.split.ward")


def test_an_undetermined_table_is_named_with_its_geographies():
    (warning,) = warnings({"queries": {"age": ["age"]}})
    assert warning == (
        "The table T is not determined for country, ward, so exports will leave figures of it empty. "
        "Nothing measures race at any level. Add a query by [race]"
    )
