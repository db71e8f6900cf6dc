"""Plans and tuning with sums, and with queries of different sensitivities."""

import math

import pandas as pd
import pytest

from topdown import UserError, optimize, plan

AREAS = pd.DataFrame({"zone": ["1", "2", "3"]})


@pytest.fixture
def persons(tmp_path):
    """Only the headings of its files exist."""
    (tmp_path / "persons.csv").write_text("home,sex,pay\n")
    (tmp_path / "homes.csv").write_text("home,zone,tenure\n")
    homes = {"path": tmp_path / "homes.csv", "key": "home", "max_persons": 4}
    return {
        "input": {"path": tmp_path / "persons.csv", "area": "zone", "households": homes},
        "geography": {"area": "zone", "levels": {"zone": {"column": "zone"}}},
        "attributes": {"sex": ["f", "m"], "tenure": ["own", "rent"]},
        "queries": {"sex": ["sex"], "tenure": ["tenure"]},
        "privacy": {"rho": 1},
    }


def test_a_query_on_the_households_attribute_has_the_larger_sensitivity(persons):
    result = plan(persons, geography=AREAS)
    assert result.sensitivities["tenure"] == pytest.approx(9 * result.sensitivities["sex"])
    assert "Sensitivity" in result.text(details=True) and not result.warnings
    assert result.losses.attributes == {} and "sex changes" not in result.text(details=True)


def test_without_the_files_a_plan_says_that_it_overstates_the_noise(persons, tmp_path):
    (tmp_path / "homes.csv").unlink()
    result = plan(persons, geography=AREAS)
    assert result.sensitivities["tenure"] == result.sensitivities["sex"]
    assert "headings of the input could not be read" in result.warnings[0]


def test_equal_targets_get_shares_in_proportion_to_the_squared_sensitivities(persons):
    persons["attributes"] = {name: {"from": 1, "to": 40} for name in ("sex", "tenure")}
    persons["targets"] = [{"geography": "zone", "query": name, "error": 9} for name in ("sex", "tenure")]
    sex, tenure = optimize(persons, geography=AREAS).split["after"]
    assert tenure / sex == pytest.approx(81, rel=0.1)


def test_a_sums_noise_is_in_the_columns_own_units_and_it_keeps_its_share(persons):
    del persons["input"]["households"]
    persons["sums"] = {
        "pay": {"from": 0, "to": 1000, "unit": 10, "by": ["sex"], "levels": ["zone"], "share": "1/2"}
    }
    result = plan(persons, geography=AREAS)
    assert [(each.sum, each.by, each.share) for each in result.sums] == [("pay", ["sex"], 0.5)]
    assert result.sums[0].noise == pytest.approx(1000 / math.sqrt(2 * 0.5)) and "sum pay by sex" in str(
        result
    )
    assert result.losses.attributes["tenure"].rho == pytest.approx(0.75)
    persons["targets"] = [{"geography": "zone", "query": "tenure", "error": 9}]
    tuned = plan(optimize(persons, geography=AREAS, smallest_budget=True).pipeline, geography=AREAS)
    assert [each.share for each in tuned.queries] == pytest.approx([0.0275, 0.4725], rel=0.02)
    with pytest.raises(UserError, match="a sum is fitted to the number of its records"):
        plan(persons, overrides={"sums.pay.by": ["sex", "tenure"]}, geography=AREAS)
