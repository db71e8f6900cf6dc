"""Households and persons as two products: they agree on any draw, and nobody is dropped."""

import numpy as np
import pandas as pd
import pytest

from topdown import UserError, check, export, run, tabulate, verify

ZONES = pd.DataFrame({"zone": [f"z{k}" for k in range(9)], "district": list("aaabbbccc")})
HEAD, TOP = {"role": ["head"]}, 4
HUGE = {"privacy.rho": 10**9}


def population(seed, largest=9, youngest=0):
    """The last district is empty, and many households pass the top code."""
    rng = np.random.default_rng(seed)
    homes = pd.DataFrame({"home": range(60), "zone": rng.choice(ZONES.zone[:6], 60)})
    homes["tenure"] = rng.choice(["own", "rent"], 60)
    people = pd.DataFrame({"home": homes.home.repeat(rng.integers(1, largest + 1, 60)).to_numpy()})
    people["role"] = np.where(people.home.duplicated(), "other", "head")
    people["age"] = rng.integers(np.where(people.role == "head", 18, youngest), 90)
    return homes, people.assign(sex=rng.choice(["f", "m"], len(people)))


def census(homes, people, cap=TOP):
    size = {"size": {"members": {}}}
    shared = {"size": {"from": 1, "to": TOP, "top_code": True}, "tenure": ["own", "rent"]}
    households = {
        "input": {"path": homes, "area": "zone", "members": {"path": people, "key": "home"}},
        "attributes": shared | {"children": {"from": 0, "to": 2, "top_code": True}},
        "tables": {"H1": {"by": ["size", "tenure"]}, "H2": {"by": ["children"]}},
    }
    households["input"]["derive"] = size | {"children": {"members": {"age": {"from": 0, "to": 17}}}}
    joined = {"path": homes, "key": "home", "max_persons": cap}
    persons = {
        "input": {"path": people, "area": "zone", "households": joined, "derive": size},
        "attributes": shared | {"role": ["head", "other"], "age": {"breaks": [0, 18, 65]}, "sex": ["f", "m"]},
        "tables": {"P1": {"by": ["sex", "age"]}, "P2": {"by": ["tenure", "sex"]}},
        "constraints": [{"where": HEAD | {"age": ["0-17"]}, "max": 0}],
        "ties": [
            {"product": "households", "by": ["size", "tenure"], "persons": "size", "head": HEAD},
            {"product": "households", "by": [], "persons": "children"},
        ],
        "invariants": {"region": ["total"]},
    }
    levels = {"region": {}, "district": {"column": "district"}, "zone": {"column": "zone"}}
    return {
        "geography": {"path": ZONES, "area": "zone", "levels": levels},
        "privacy": {"rho": 1},
        "products": {"households": households, "persons": persons},
    }


def by_zone(table, weights=1):
    return (table["count"] * weights).groupby(table["area"]).sum().reindex(ZONES.zone, fill_value=0)


def released(settings, out, overrides=None, seed=0):
    run(settings, out, overrides=overrides, seed=seed, workers=1)
    return [pd.read_parquet(out / name / "counts" / "zone.parquet") for name in ("households", "persons")]


def assert_agreement(households, persons):
    assert by_zone(persons, persons.role == "head").equals(by_zone(households))
    for name, ours, top in (
        ("size", by_zone(persons), TOP),
        ("children", by_zone(persons, persons.age == "0-17"), 2),
    ):
        surplus = ours - by_zone(households, households[name])
        assert (surplus >= 0).all() and not surplus[by_zone(households, households[name] == top) == 0].any()


@pytest.mark.parametrize(
    ("level", "rho", "people", "cap"),
    [
        ("region", 1, {}, TOP),
        ("zone", 0.002, {}, TOP),
        pytest.param("district", 0.01, {"largest": 2, "youngest": 18}, TOP, marks=pytest.mark.slow),
        pytest.param("region", 0.002, {"largest": 1}, 2, marks=pytest.mark.slow),
        pytest.param("region", 0.05, {"largest": 40}, 6, marks=pytest.mark.slow),
        pytest.param("zone", 0.05, {}, 1, marks=pytest.mark.slow),
    ],
)
def test_the_products_agree_and_the_population_is_exact_whatever_is_drawn(tmp_path, level, rho, people, cap):
    homes, people = population(1, **people)
    changes = {"privacy.rho": rho, "products.persons.invariants": {level: ["total"]}}
    households, persons = released(census(homes, people, cap), tmp_path / "out", changes)
    assert_agreement(households, persons)
    areas = ZONES.assign(region="all").set_index("zone", drop=False)[level]
    truth = people.merge(homes).groupby("zone").size().reindex(ZONES.zone, fill_value=0)
    assert by_zone(persons).groupby(areas).sum().equals(truth.groupby(areas).sum())
    verify(tmp_path / "out", workers=1)


def test_only_a_table_by_a_households_attribute_leaves_out_those_past_the_cap_and_says_so(tmp_path):
    homes, people = population(2)
    assert_agreement(*released(census(homes, people), tmp_path / "out", HUGE))
    people = people.merge(homes)
    by_sex, by_tenure = (
        tabulate(tmp_path / "out" / "persons", by=[name], geography="zone").set_index(["area", name])["count"]
        for name in ("sex", "tenure")
    )
    assert by_sex.to_dict() == people.groupby(["zone", "sex"]).size().to_dict()
    assert (
        by_tenure.to_dict() == people.groupby("home").head(TOP).groupby(["zone", "tenure"]).size().to_dict()
    )
    export(tmp_path / "out", format="xlsx", out=tmp_path / "tables.xlsx")
    sheets = pd.read_excel(tmp_path / "tables.xlsx", sheet_name=None, header=None)
    noted = [name for name, sheet in sheets.items() if "past that cap are left out" in sheet.to_csv()]
    assert noted and all("P2" in name for name in noted)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"products.persons.ties.1.by": ["tenure"]},
        {"privacy.protect": "household"},
        {"privacy.rho": None, "privacy.epsilon": 1, "postprocess.estimator": "bayes"},
        {"products.households.invariants": {"region": ["total"]}},
    ],
)
def test_heads_equal_households_beside_other_settings(tmp_path, changes):
    households, persons = released(census(*population(3)), tmp_path / "out", changes)
    assert by_zone(persons, persons.role == "head").equals(by_zone(households))
    verify(tmp_path / "out", workers=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"persons.attributes.age": {"breaks": [0, 16, 65]}, "persons.constraints": []}, "sets them apart"),
        ({"households.attributes.children.to": 5}, "Raise the top code of size"),
        ({"persons.attributes.size.to": 6}, "size must have the same values in both products"),
        ({"households.attributes.children": {"breaks": [0, 2]}}, "children must all be whole numbers"),
        ({"persons.invariants.region": ["P1"]}, "cuts across the tie of all members"),
        (
            {"persons.invariants": {"zone": ["total"]}, "households.invariants.region": ["total"]},
            "in each zone too",
        ),
    ],
)
def test_what_a_draw_could_make_impossible_is_refused_beforehand(changes, message):
    with pytest.raises(UserError, match=message):
        check(census(*population(0)), overrides={f"products.{key}": value for key, value in changes.items()})


def test_a_tied_count_by_a_column_that_is_read_as_the_households_too_is_refused():
    homes, people = population(0)
    everybody = people.merge(homes)
    settings = census(everybody, everybody)
    settings["products"]["households"]["attributes"]["age"] = {"breaks": [0, 65]}
    with pytest.raises(UserError, match="children: counts members by age, which is read as the household's"):
        check(settings)


def test_a_level_whose_members_are_exact_is_never_cut_into_pieces():
    whole = census(*population(0))
    geography = whole["geography"] | {"path": ZONES.assign(seat=list("xyxyxyxyx")), "overlays": ["seat"]}
    households = whole["products"]["households"] | {"geography": geography, "privacy": {"rho": 1}}
    households["member_counts"] = {"size": {"exact": "district"}}
    with pytest.raises(UserError, match="cuts district into pieces"):
        check(households, overrides={"geography.align": ["seat"]})
