"""Ties in which a record of the earlier release, a household, stands for several of the later one's."""

import numpy as np
import pandas as pd
import pytest

import topdown

AREAS = pd.DataFrame({"id": [f"x{district}{zone}" for district in range(2) for zone in range(3)]})
COMMON = {
    "input": {"area": "id"},
    "geography": {"area": "id", "levels": {"district": {"prefix": 2}, "zone": {"prefix": 3}}},
    "privacy": {"rho": "1/2"},
}
HEAD = {"role": ["head"]}
_RNG = np.random.default_rng(0)
HOMES = pd.DataFrame(
    {"id": _RNG.choice(AREAS["id"], 200), "size": _RNG.integers(1, 5, 200), "kind": _RNG.integers(0, 2, 200)}
)
PERSONS = HOMES.loc[HOMES.index.repeat(HOMES["size"])].assign(
    role=lambda rows: np.where(rows.index.duplicated(), "other", "head"), age=30
)


def households(out, size=(1, 2, 3, 4), records=HOMES):
    settings = {"attributes": {"size": size, "kind": [0, 1]}, "queries": {"all": ["size", "kind"]}}
    topdown.run(COMMON | settings, out, input=records, geography=AREAS, seed=0, workers=1)
    return out


def persons(out, tie, ages=2, constraints=()):
    settings = {
        "attributes": {"size": [1, 2, 3, 4], "kind": [0, 1], "role": ["head", "other"]},
        "queries": {"role_age": ["role", "age"], "size": ["size"]},
        "ties": [tie],
        "constraints": constraints,
    }
    settings["attributes"]["age"] = {"from": 30, "to": 29 + ages}
    topdown.run(COMMON | settings, out, input=PERSONS, geography=AREAS, seed=1, workers=1)
    return out


def zones(folder):
    return pd.read_parquet(folder / "counts" / "zone.parquet")


def sums(rows, by):
    return rows.groupby(["area", *by])["count"].sum().to_dict()


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    return households(tmp_path_factory.mktemp("links") / "households")


@pytest.mark.parametrize("ages", [2, 2000], ids=["dense", "dealt"])
@pytest.mark.parametrize(
    "keys",
    [
        {"by": ["size", "kind"], "persons": "size", "head": HEAD},
        {"by": ["kind"], "persons": "size"},
        {"by": ["size"], "head": HEAD},
    ],
)
def test_heads_equal_households_and_persons_equal_their_sizes(earlier, tmp_path, keys, ages):
    later = persons(tmp_path / "persons", {"release": earlier, **keys}, ages)
    homes, people, by = zones(earlier), zones(later), keys["by"]
    assert sums(homes, by) != sums(HOMES.assign(area=HOMES["id"], count=1), by)
    if "head" in keys:
        assert sums(people[people["role"] == "head"], by) == sums(homes, by)
    if "persons" in keys:
        assert sums(people, by) == sums(homes.assign(count=homes["count"] * homes["size"]), by)
    assert "ties to earlier releases" in topdown.verify(later, tied_to=[earlier], workers=1).checks


@pytest.mark.parametrize("ages", [2, 2000], ids=["dense", "dealt"])
def test_a_tie_that_leaves_some_members_no_cell_is_refused_before_measuring(tmp_path, ages):
    earlier = households(tmp_path / "households", (1, 2, 3, 4), HOMES.assign(size=HOMES["size"].clip(2)))
    tie = {"release": earlier, "by": ["kind"], "persons": "size", "head": HEAD}
    nobody = {"where": {"role": ["other"]}, "max": {"release": earlier, "times": 0}}
    with pytest.raises(topdown.UserError, match=r"tie 1 (cannot be met in zone x00|cuts across)"):
        persons(tmp_path / "persons", tie, ages, [nobody])
    assert not (tmp_path / "persons").exists()


@pytest.mark.parametrize(
    ("size", "records", "problem"),
    [
        ({"from": 1, "to": 4, "top_code": True}, HOMES, "size is top-coded at 4"),
        ([0, 1, 2, 3, 4], HOMES.assign(size=0), "a size of 0, so they can have no head"),
        ([1, 2, 3, 4, "5+"], HOMES, "must all be whole numbers"),
    ],
)
def test_a_size_that_does_not_count_the_persons_is_refused(tmp_path, size, records, problem):
    tie = {
        "release": households(tmp_path / "households", size, records),
        "by": [],
        "persons": "size",
        "head": HEAD,
    }
    with pytest.raises(topdown.UserError, match=problem):
        persons(tmp_path / "persons", tie)
