"""Rows that would be counted wrongly are refused or warned of, and ordinary ones are not."""

import numpy as np
import pandas as pd
import pytest
from user_files import AREAS, COUNTS, frame

from topdown.common.errors import UserError

FLAT = {"all": {}, "id": {"column": "id"}}


def from_one_table(country, text, levels=FLAT, **settings):
    path = country.save("table.csv", text)
    return country.counted(
        input={"path": path, "area": "id", "wide": "sex", "ignore": "*", "public": True},
        geography={"path": path, "area": "id", "levels": levels},
        attributes={"sex": ["f", "m"]},
        queries={"total": []},
        **settings,
    )


def test_an_unread_column_that_is_summed_over_is_named(country, caplog):
    years = pd.concat([frame(COUNTS).assign(year=year) for year in (2011, 2021)])
    country.counted(years, input__ignore="year")
    country.counted(years, input__where={"year": 2021})
    country.counted(frame(COUNTS).assign(name="x"))
    assert not caplog.text
    country.counted(years)
    assert "the column 'year' is not read" in caplog.text and "input.where" in caplog.text


def test_a_forgotten_column_of_counts_is_named(country, caplog):
    country.counted(input__count=None, input__ignore="n")
    assert not caplog.text
    country.counted(input__count=None)
    assert "the column 'n' is not read" in caplog.text and "input.count" in caplog.text


def test_a_table_is_told_from_records_whatever_its_counts_are_called(country, caplog):
    cells = pd.MultiIndex.from_product(
        [frame(AREAS).id, ["male", "female"], range(10)], names=["id", "sex", "age"]
    )
    table = cells.to_frame(index=False).assign(väkiluku=7)
    country.counted(table.sample(60, replace=True, random_state=0), input__count=None)
    assert not caplog.text
    country.counted(table, input__count=None)
    assert "'väkiluku' is not read" in caplog.text


@pytest.mark.parametrize(("heading", "rows"), [("PWGTP", 1), ("x", 100)])
def test_weighted_records_are_warned_of(country, caplog, heading, rows):
    records = frame(COUNTS).sample(rows, replace=True, random_state=0).rename(columns={"n": heading})
    country.counted(records, input__count=heading)
    assert "THE GUARANTEE DOES NOT HOLD" in caplog.text


def test_a_geography_from_the_inputs_own_file_is_warned_of(country, caplog):
    table = frame(AREAS).assign(sex="male", age=1, n=1)
    path = country.save("both.csv", table.to_csv(index=False))
    country.geography(path, input__path=path, input__public=True)
    assert "own file" not in caplog.text
    (country.folder / "link.csv").symlink_to(path)
    country.geography(path, input__path=country.folder / "link.csv")
    country.geography(table, input__path=table)
    assert caplog.text.count("discloses which areas are inhabited") == 2


@pytest.mark.parametrize(
    ("rows", "levels", "problem"),
    [
        ("Aby,1,2 Bey,3,4 Yhteensä,4,6", FLAT, "'Yhteensä' are the sums of the other areas of its all"),
        ("A0,9,9 A1,4,5 A2,5,4 B1,1,1", {"top": {"prefix": 1}, "id": {"prefix": 2}}, "'A0' are the sums"),
        ("X1,9,9 X11,4,5 X12,5,4 X2,1,1 X21,1,1", FLAT, "'X1' are the sums of the areas whose ids begin"),
        (
            "X,8,9 X1,4,5 Y1,1,1",
            {"top": {"prefix": 1}, "id": {"column": "id"}},
            "line 2: id 'X' is also the id",
        ),
        ("Aby,1,2 Total,7,7", FLAT, "line 3: id 'Total' is a total"),
        ("Aby,1,2 ____,0,0", FLAT, "line 3: id .* looks like a note"),
    ],
)
def test_a_total_among_the_areas_is_refused_unless_all_are_said_to_be_areas(country, rows, levels, problem):
    text = "id,f,m\n" + rows.replace(" ", "\n")
    with pytest.raises(UserError, match=problem):
        from_one_table(country, text, levels)
    counted = from_one_table(country, text, levels, geography__all_areas=True)
    assert sum(count for _, _, count in counted) == frame(text)[["f", "m"]].sum(axis=None)


def test_a_total_that_a_separate_list_vouches_for_is_warned_of(country, caplog):
    country.counted("id,sex,age,n\n01001,male,1,20\n01002,female,1,9\n11001,male,1,20\n11001,female,1,9")
    assert "'11001' are the sums of all the other areas" in caplog.text


def test_areas_that_share_their_ancestors_id_are_warned_of(country, caplog):
    levels = {"region": {"column": "region"}, "id": {"column": "id"}}
    country.geography(AREAS + "north,north,,0\nsouth,south,,0\n", geography__levels=levels)
    assert "line 6: id 'north' is also the id of its region" in caplog.text


def test_real_places_and_chance_sums_pass(country, caplog):
    assert len(from_one_table(country, "id,f,m\nTotal Wreck,1,2\nSum,2,1\nSumner,3,4")) == 6
    counts = np.random.default_rng(0).poisson(np.tile([[3], [4], [7]], (999, 2)))
    rows = "".join(f"\n{k // 3:03}{k % 3},{f},{m}" for k, (f, m) in enumerate(counts))
    assert (counts[::3] + counts[1::3] == counts[2::3]).all(axis=1).any()
    from_one_table(country, "id,f,m" + rows, {"top": {"prefix": 3}, "id": {"prefix": 4}})
    assert not caplog.text


def test_a_folder_that_stands_for_an_unread_column_is_named_and_not_refused(country, caplog):
    table = pd.DataFrame({"id": 1001, "age": 7, "male": 1, "female": 0, "year": [2011, 2021]})
    table.to_parquet(country.folder / "parts", partition_cols=["year"])
    assert country.counted(country.folder / "parts", input__count=None, input__wide="sex") == [(0, 7, 2)]
    assert "the column 'year' is not read" in caplog.text
