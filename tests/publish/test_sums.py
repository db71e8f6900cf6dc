"""Sums and means, against pandas on the records."""

import numpy as np
import pandas as pd
import pytest
from exported import read_csv

from topdown import UserError, export, replicate, run, tabulate

_RNG = np.random.default_rng(0)
BLOCKS = [f"{k // 2:02}{k % 2}" for k in range(40)]
PEOPLE = pd.DataFrame(
    {
        "id": _RNG.choice(BLOCKS, 4000),
        "sex": _RNG.choice(["f", "m"], 4000),
        "age": _RNG.integers(3, size=4000),
        "pay": _RNG.integers(240, size=4000) / 2,
    }
)
EARNERS = PEOPLE.query("age > 0").assign(pay=PEOPLE.pay.clip(upper=100), tract=PEOPLE.id.str[:2])


def release_at(folder, rho):
    settings = {
        "input": {"area": "id"},
        "geography": {"area": "id", "levels": {"nation": {}, "tract": {"prefix": 2}, "block": {"prefix": 3}}},
        "attributes": {"sex": ["f", "m"], "age": [0, 1, 2]},
        "queries": {"all": ["sex", "age"]},
        "sums": {
            "pay": {"from": 0, "to": 100, "unit": "0.5", "by": ["sex"], "where": {"age": [1, 2]}}
            | {"levels": ["tract"], "share": "1/2"}
        },
        "privacy": {"rho": rho},
    }
    run(settings, folder, input=PEOPLE, geography=pd.DataFrame({"id": BLOCKS}), workers=1, seed=1)
    return folder


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return release_at(tmp_path_factory.mktemp("sums") / "release", 10**8)


@pytest.mark.parametrize("by", [[], ["sex"]])
def test_at_a_huge_budget_they_are_the_clipped_amounts_of_the_records_that_count(exact, by, caplog):
    expected = EARNERS.groupby(["tract", *by])["pay"].agg(["count", "sum", "mean"])
    np.testing.assert_allclose(tabulate(exact, "tract", by, mean="pay")[list(expected)], expected)
    assert "clipped to between 0 and 100" in caplog.text


def test_a_sum_is_given_for_unions_of_its_areas_and_is_not_divided_further(exact):
    listed = pd.DataFrame({"id": ["000", "001", "010"], "zone": ["whole", "whole", "cut"]})
    found = tabulate(exact, "zone", areas=listed, mean="pay", where={"sex": "f"}).set_index("area")
    assert found["sum"]["whole"] == EARNERS.query("tract == '00' and sex == 'f'")["pay"].sum()
    assert np.isnan(found["mean"]["cut"]) and "the sum pay below the level tract" in found["note"]["cut"]
    for question in {"by": "age"}, {"where": {"age": 1}}:
        with pytest.raises(UserError, match="pay was summed by sex alone"):
            tabulate(exact, "tract", mean="pay", **question)


def test_means_have_margins_that_cover_and_an_export_shows_the_same(tmp_path):
    release = release_at(tmp_path / "release", 1)
    replicates = replicate(release, tmp_path / "replicates", runs=8)
    found = tabulate(release, "tract", "sex", mean="pay", replicates=replicates)
    errors = abs(found["mean"] - EARNERS.groupby(["tract", "sex"])["pay"].mean().to_numpy())
    assert (errors <= found["mean_margin"]).mean() >= 0.8 and found["mean_margin"].mean() < 4 * errors.mean()
    table = read_csv(export(release, tmp_path / "out", format="csv", replicates=replicates) / "pay.csv")
    assert set(table.geography) == {"nation", "tract"} and table["Total / sum / margin"].gt(0).all()
    shown = table.query("geography == 'tract'")[["f / sum", "f / mean", "f / mean / margin"]]
    np.testing.assert_allclose(shown, found.query("sex == 'f'")[["sum", "mean", "mean_margin"]], atol=1e-6)
