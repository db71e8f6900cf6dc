"""New questions for a finished release: recodes, conditions, shares, and areas of one's own."""

import openpyxl
import pandas as pd
import pytest
from exported import AREAS, SETTINGS, counts, make_release, read_csv, tally

from topdown import UserError, export, run, tabulate
from topdown.cli.entry import main

OLDEST = {"oldest": {"of": "age", "breaks": [0, 3]}}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return make_release(tmp_path_factory.mktemp("questions") / "release")


@pytest.fixture(scope="module")
def people(release):
    rows = counts(release, "village").merge(AREAS, left_on="area", right_on="id")
    return rows.assign(oldest=rows.age.map(lambda age: "3+" if age == 3 else "0-2"))


def test_a_new_recode_and_a_condition_give_sums_of_the_published_cells(release, people):
    found = tabulate(
        release, "village", "oldest", recodes=OLDEST, where={"sex": "f", "age": {"from": 1, "to": 3}}
    )
    assert tally(found, ["area", "oldest"]) == tally(
        people.query("sex == 'f' and age > 0"), ["area", "oldest"]
    )
    assert set(tabulate(release, "nation", "age", where={"band": "old"}, zeros=True)["age"]) == {2, 3}


def test_a_condition_has_the_estimate_and_error_of_the_same_entry_in_a_larger_table(release):
    chosen = tabulate(release, "ward", "band", where={"sex": "m", "age": [2, 3]}, interval=0.9)
    whole = tabulate(release, "ward", ["sex", "band"], interval=0.9).query("sex == 'm' and band == 'old'")
    pd.testing.assert_frame_equal(chosen, whole.drop(columns="sex").reset_index(drop=True))


def test_a_share_is_of_the_whole_areas_total_and_nobody_has_none(release, people):
    found = tabulate(release, "region", where={"sex": "f"}, share=True).set_index("area")["share"]
    totals = people.groupby("region")["count"].sum()
    assert found.to_dict() == (people.query("sex == 'f'").groupby("region")["count"].sum() / totals).to_dict()
    villages = tabulate(release, "village", share=True, zeros=True)
    assert villages["share"].isna().equals(villages["count"] == 0)


@pytest.mark.parametrize("heading", ["region", "Region", "id", "area"])
def test_a_list_may_be_of_any_level(release, people, heading):
    listed = pd.DataFrame({heading: ["Süd", "=north", "Süd"], "zone": ["a", "b", "b"]})
    found = tabulate(release, "zone", areas=listed)["count"].tolist()
    assert found == [people.query("region == 'Süd'")["count"].sum(), people["count"].sum()]


def test_a_list_is_read_by_its_smallest_areas_under_the_levels_name(release, people):
    listed = pd.DataFrame({"region": ["Süd"], "village": ["002"]})
    assert tabulate(release, areas=listed)["count"][0] == people.query("id == '002'")["count"].sum()
    with pytest.raises(UserError, match="'Nord' is not a region of this release"):
        tabulate(release, areas=pd.DataFrame({"region": ["Süd", "Nord"]}))


@pytest.mark.parametrize("way", ["list", "pipeline"])
def test_an_export_takes_a_new_recode_new_labels_and_a_new_overlay(release, people, tmp_path, way):
    AREAS.assign(zone=["x", "x", "", "y", ""])[::-1].to_csv(tmp_path / "areas.csv", index=False)
    tables = {"recodes": OLDEST, "labels": {"oldest": {"3+": "Three"}}}
    tables["tables"] = {"t": {"by": ["oldest"], "geographies": ["zone"]}}
    if way == "pipeline":
        tables["geography"] = SETTINGS["geography"] | {"path": tmp_path / "areas.csv", "overlays": ["zone"]}
    areas = tmp_path / "areas.csv" if way == "list" else None
    found = read_csv(export(release, tmp_path / "out", format="csv", tables=tables, areas=areas) / "t.csv")
    assert found["area"].tolist() == ["x", "y", "(none)"] and found["Total"].sum() == people["count"].sum()
    assert found["Three"][1] == people.query("id == '010' and age == 3")["count"].sum()


def test_without_out_the_table_is_printed(release, people, capsys):
    options = ["--by", "old", "--recode", "old={of: age, breaks: [0, 3]}", "--where", "sex=f", "--share"]
    assert main(["tabulate", str(release), "--geography", "nation", *options]) == 0
    headings, _, _, last = (line.split() for line in capsys.readouterr().out.splitlines())
    count = people.query("sex == 'f' and age == 3")["count"].sum()
    assert headings == ["area", "old", "count", "share"]
    assert last == ["nation", "3+", str(count), f"{count / people['count'].sum():.4f}"]


def test_a_workbook_holds_the_same_rows_with_its_methods(release, tmp_path):
    tabulate(release, "village", "job", share=True, out=tmp_path / "t.xlsx")
    book = openpyxl.load_workbook(tmp_path / "t.xlsx")
    rows = pd.DataFrame(
        book["Table"].iter_rows(min_row=int(book["Table"].freeze_panes[1:]), values_only=True)
    )
    expected = tabulate(release, "village", "job", share=True)
    pd.testing.assert_frame_equal(rows.set_axis(expected.columns, axis=1), expected, check_dtype=False)
    assert "Methods" in book.sheetnames


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--where", "sex"], "expected a name, = and its value"),
        (["--where", "sex=f", "sex=m"], "sex is given twice"),
        (["--where", "sex=x"], "where: unknown value of sex 'x'"),
        (["--where", "age=0", "band=old"], "no cell meets"),
        (["--recode", "band={of: age, breaks: [0, 1]}"], "already a recode with other groups"),
        (["--recode", "sex={of: age, breaks: [0, 1]}"], "already an attribute"),
        (["--recode", "x={of: age, groups: {a: [0]}}"], "is in no group"),
        (["--mean", "income"], "unknown sum 'income'"),
        (["--difference", "07", "08", "--interval", "0.9"], "needs --replicates"),
    ],
)
def test_a_wrong_question_is_named(release, options, message, capsys):
    assert main(["tabulate", str(release), "--geography", "ward", *options]) == 2
    assert message in capsys.readouterr().err


def test_labels_and_names_that_are_declared_once_are_in_every_output(tmp_path, caplog):
    settings = {
        "input": {"area": "id"},
        "geography": {"area": "id", "levels": {"village": {"column": "id"}}, "names": {"village": "called"}},
        "attributes": {"sex": [1, 2], "share": {"from": 0, "to": 1, "top_code": True}},
        "labels": {"sex": {1: "Men", 2: "Women"}},
        "queries": {"all": ["sex", "share"]},
        "privacy": {"rho": 1000},
    }
    frames = {"input": pd.DataFrame({"id": ["a"], "sex": [2], "share": [5]})}
    run(
        settings,
        tmp_path / "r",
        **frames,
        geography=pd.DataFrame({"id": ["a"], "called": ["Ash"]}),
        workers=1,
    )
    assert tabulate(tmp_path / "r", "village", ["sex", "share"], share=True).to_dict("records") == [
        {
            "area": "a",
            "area_name": "Ash",
            "sex": 2,
            "sex_label": "Women",
            "share": 1,
            "count": 1,
            "share (2)": 1,
        }
    ]
    found = read_csv(export(tmp_path / "r", tmp_path / "csv", format="csv") / "all.csv")
    assert (found["name"][0], found["Women / share 1+"][0]) == ("Ash", 1)
    assert "The value 1 of share stands for 1 or more" in caplog.text
    french = {"labels": {"sex": {1: "Hommes"}}, "tables": {"t": {"by": ["sex"]}}}
    found = read_csv(export(tmp_path / "r", tmp_path / "french", format="csv", tables=french) / "t.csv")
    assert list(found)[-2:] == ["Hommes", "Women"]
    records = export(tmp_path / "r", tmp_path / "records", format="microdata")
    assert (
        "Women" in (records / "dictionary.csv").read_text() and "Ash" in (records / "areas.csv").read_text()
    )
