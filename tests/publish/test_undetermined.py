"""A figure that nothing measured is never published as if it were real."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from exported import make_release, read_csv
from least_squares import add_places
from worlds import make_world, random_split

from topdown import UserError, export, replicate, run, tabulate


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """No child has a job, but only age and job are measured, each on its own."""
    settings = {
        "input": {"area": "id", "count": "n"},
        "geography": {"area": "id", "levels": {"country": {}, "ward": {"prefix": 1}}},
        "attributes": {"age": ["child", "adult"], "job": ["none", "employed"]},
        "queries": {"age": ["age"], "job": ["job"]},
        "privacy": {"rho": 1000},
        "tables": {"T": {"by": ["age", "job"], "geographies": ["country"]}},
    }
    people = pd.DataFrame({"id": "a", "age": ["child", "adult"], "job": ["none", "employed"], "n": 500})
    folder = tmp_path_factory.mktemp("undetermined") / "release"
    run(settings, folder, input=people, geography=pd.DataFrame({"id": ["a", "b"]}), workers=1)
    return folder


def test_tabulate_lists_every_such_figure_as_empty_with_the_reason(release, caplog):
    found = tabulate(release, "ward", ["age", "job"], share=True)
    assert len(found) == 8 and found[["count", "share"]].isna().all(axis=None)
    assert set(found["note"]) == {"Left empty: nothing measures age by job at any level"}
    assert "figures in 8 of the rows are not determined" in caplog.text
    assert tabulate(release, "country", where={"age": "child", "job": "employed"})["count"].isna().all()
    assert list(tabulate(release, "ward", "age")) == ["area", "age", "count"]


def test_modelled_figures_are_marked_and_have_no_margin(release, tmp_path):
    found = tabulate(release, "country", ["age", "job"], modelled=True)
    assert found["count"].sum() == 1000 and found["note"].str.startswith("Modelled: nothing measures").all()
    options = {"modelled": True, "replicates": replicate(release, tmp_path / "replicates", runs=2)}
    assert tabulate(release, "country", ["age", "job"], **options)["margin"].isna().all()
    row = read_csv(export(release, tmp_path / "out", format="csv", **options) / "T.csv").iloc[0]
    assert [row[f"child / employed / {each}"] for each in ("margin", "flag")] == ["", "modelled"]
    assert [row[f"child / Total{each}"] for each in ("", " / margin", " / flag")] == [500, 0, ""]


def test_an_export_keeps_the_subtotals_that_are_determined_and_says_why_the_rest_is_empty(
    release, tmp_path, caplog
):
    row = read_csv(export(release, tmp_path / "csv", format="csv") / "T.csv").iloc[0]
    assert (row["Total"], row["child / Total"], row["child / employed"]) == (1000, 500, "")
    assert "nothing measures age by job" in row["note"] and "T: Nothing measures age by job" in caplog.text
    rows = list(openpyxl.load_workbook(export(release, tmp_path / "t.xlsx", format="xlsx"))["T"].values)
    assert "left empty, which does not mean zero" in rows[1][0] and rows[-1][2:6] == (1000, 500, None, None)


def test_microdata_with_unmeasured_crossings_is_refused_or_marked(release, tmp_path):
    with pytest.raises(UserError, match=r"Nothing measures age by job.*--modelled"):
        export(release, tmp_path, format="microdata")
    assert not list(tmp_path.iterdir())
    export(release, tmp_path, format="microdata", modelled=True)
    assert set(read_csv(tmp_path / "microdata.csv").MODELLED) == {"modelled"}
    assert "MODELLED" in set(read_csv(tmp_path / "dictionary.csv").column)
    text = " ".join((tmp_path / "methods.txt").read_text("utf-8").split())
    assert "Modelled records. Nothing measures age by job" in text
    assert "For the whole territory, and each ward: counts by age; counts by job." in text
    assert "Any other cross-tabulation" in text


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(k, marks=pytest.mark.slow) for k in range(3, 12))])
def test_an_export_holds_exactly_the_figures_that_tabulate_gives(seed, tmp_path):
    rng = np.random.default_rng(seed)
    world = make_world(rng, shape=(3, 2, 2))
    add_places(world, rng, align=seed % 3 == 0)
    world.settings["queries"] = {
        "total": [],
        "a": ["a"],
        "band_b": ["band", "b"],
        "c": ["c"],
        "bc": ["b", "c"],
    }
    random_split(world, rng, unmeasured=0.4)
    if seed % 2:
        world.forbid({"a": [0], "b": [1]})
    run(world.settings, tmp_path / "release", **world.frames, workers=1, seed=seed)
    by, where = [["a", "b"], ["b", "c"], ["band", "c"]][rng.integers(3)], [{}, {"c": [1]}][rng.integers(2)]
    tables = {"tables": {"t": {"by": by, "where": where}}}
    found = pd.read_csv(export(tmp_path / "release", tmp_path / "out", format="csv", tables=tables) / "t.csv")
    for name, rows in found.query("area != '(none)'").groupby("geography"):
        figures = rows.loc[:, "Total":].drop(columns=["note", "NOT_PRIVATE"], errors="ignore")
        fixed = [sum(part != "Total" for part in heading.split(" / ")) for heading in figures]
        for depth in range(3):
            table = tabulate(tmp_path / "release", name, by[:depth], where=where, zeros=True)
            np.testing.assert_array_equal(
                figures.loc[:, np.equal(fixed, depth)].to_numpy().ravel(), table["count"]
            )


@pytest.mark.slow
def test_every_output_works_where_the_cells_are_too_many_to_list(tmp_path):
    rng, names = np.random.default_rng(0), list("abcdefghijkl")
    settings = {
        "input": {"area": "id"},
        "geography": {"area": "id", "levels": {"country": {}, "ward": {"prefix": 1}}},
        "attributes": {name: {"from": 0, "to": 9} for name in names},
        "queries": {"ab": ["a", "b"], **{name: [name] for name in names[2:]}},
        "privacy": {"rho": 20},
    }
    people = pd.DataFrame(rng.integers(10, size=(400, 12)), columns=names).assign(id=list("wxyz") * 100)
    release = tmp_path / "release"
    run(settings, release, input=people, geography=pd.DataFrame({"id": list("wxyz")}), workers=1)
    truth = people.groupby(["id", "a"]).size().unstack(fill_value=0).to_numpy().ravel()
    for options in {}, {"replicates": replicate(release, tmp_path / "replicates", runs=5)}:
        found = tabulate(release, "ward", "a", interval=0.99, **options)
        assert pd.Series(truth).between(found["lower"], found["upper"]).mean() > 0.9
    records = pd.read_csv(export(release, tmp_path / "records.csv", format="microdata", modelled=True))
    assert len(records) == tabulate(release, "ward", names, modelled=True)["count"].sum()
    book = openpyxl.load_workbook(export(release, tmp_path / "t.xlsx", format="xlsx", **options))
    assert book.sheetnames[1:-2] == [*names, "ab"]
    with pytest.raises(UserError, match="1,000,000,000,000 entries in each area"):
        tabulate(release, "ward", names)


def test_a_table_that_clipping_swamps_says_so_wherever_it_is_shown(tmp_path, caplog):
    sparse = {"attributes.age": {"from": 0, "to": 99}, "recodes": None, "privacy": {"rho": "1/10"}}
    release = make_release(
        tmp_path / "release", queries={"total": [], "all": ["sex", "age", "job"]}, **sparse
    )
    tabulate(release, "region", "job")
    assert "Small figures of the table by job may be far too large for region" in caplog.text
    dictionary = export(release, tmp_path / "out", format="csv") / "dictionary.csv"
    assert "Small figures of the table job may be far too large" in dictionary.read_text("utf-8")
