"""Registers as they are kept: read right, with a setting if one is needed, or refused for the true cause."""

import io
import os
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from user_files import AREAS, COUNTED, COUNTS, frame

from topdown.common.errors import UserError
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_true_sums

HEADER, *ROWS = COUNTS.splitlines()
WARDS = {"geography": {"area": "id", "levels": {"town": {}, "id": {"column": "id"}}}}
BY_SEX = {"attributes": {"sex": ["m", "f"]}, "queries": {"all": ["sex"]}, "input__count": None}


def workbook(country, **sheets):
    with xlsxwriter.Workbook(country.folder / "a.xlsx") as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row.split(",") if isinstance(row, str) else row)
    return country.folder / "a.xlsx"


def in_wards(country, counts, ids, **settings):
    areas = country.save("wards.csv", "\n".join(["id", *ids]))
    wards = {"geography": WARDS["geography"] | {"path": areas}}
    return country.counted(counts, **wards | BY_SEX | settings)


def sizes(country, homes, persons):
    """The size of each household, where both lists of keys are tables or the lines of a file."""
    members = {"path": country.save("p.csv", persons), "key": "hh"}
    settings = {"attributes": {"size": [1, 2]}, "queries": {"all": ["size"]}, "input__count": None}
    counted = country.counted(
        homes, input__members=members, input__derive={"size": {"members": {}}}, **settings
    )
    return [cell + 1 for _, cell, _ in counted]


@pytest.mark.parametrize(
    "key",
    [
        "1e+06",
        "10e5",
        "1.000000E+06",
        "1 000 000",
        "1\u202f000\u202f000",
        '"1,000,000"',
        "\uff11" + "\uff10" * 6,
    ],
)
def test_a_key_is_the_same_however_its_number_is_written(country, key):
    assert sizes(country, "hh,id\n1000000,01001\n7,01002", f"hh\n{key}\n1000000\n7") == [2, 1]


@pytest.mark.parametrize(
    "persons",
    [
        "hh\n1.23457E+11",
        "hh\n1.23457e+11",
        pd.DataFrame({"hh": [2.0**53]}),
        pd.DataFrame({"hh": np.float32([2e7])}),
    ],
    ids=range(4),
)
def test_a_key_that_may_have_lost_digits_is_refused_for_that(country, persons):
    with pytest.raises(UserError, match="has lost digits"):
        sizes(country, "hh,id\n123457000000,01001", persons)


def test_a_long_key_keeps_all_its_digits_but_not_in_a_workbook(country):
    keys = [2021010000000011.0, 2021010000000012.0]
    homes = pd.DataFrame({"hh": keys, "id": ["01001", "01002"]})
    assert sizes(country, homes, pd.DataFrame({"hh": [*keys, keys[0]]})) == [2, 1]
    with pytest.raises(UserError, match="has lost digits"):
        sizes(country, homes, workbook(country, p=[["hh"], keys[:1]]))


def test_ids_as_r_writes_them_are_written_out_unless_other_ids_have_letters(country):
    counts = "id,sex\n1e+05,m\n1.2e+07,m\n12000001,f\n60150001022000,f"
    counted = in_wards(country, counts, ["100000", "12000000", "12000001", "60150001022e3"])
    assert counted == [(0, 0, 1), (1, 0, 1), (2, 1, 1), (3, 1, 1)]
    assert in_wards(country, "id,sex\n12e3,m\n12f3,m", ["12000", "12e3", "12f3"]) == [(1, 0, 1), (2, 0, 1)]


def test_a_count_may_have_an_exponent_that_hides_no_digit(country):
    assert country.counted(COUNTS.replace("1250", "1.250E+03")) == COUNTED
    with pytest.raises(UserError, match="may have lost digits"):
        country.counted(COUNTS.replace("1250", "1.25E+03"))


def test_a_stray_full_stop_makes_no_other_area(country):
    with pytest.raises(UserError, match="differs only in a full stop"):
        country.geography(AREAS.replace("north", "north.", 1))


def test_a_mark_for_a_missing_parent_makes_no_group_in_a_code_tree(country):
    tree = {"path": country.save("tree.csv", "sex,kind\nmale,NaN\nfemale,-1"), "levels": ["kind"]}
    with pytest.raises(UserError, match=r"kind 'NaN' looks like a mark.*attributes\.sex\.none"):
        country.pipeline(attributes__sex=tree)
    assert list(country.pipeline(attributes__sex=tree | {"none": "NaN"}).recodes["kind"].groups) == [
        "male",
        "-1",
    ]


def test_a_mark_for_not_stated_is_in_no_range(country):
    counts, old = COUNTS.replace("9,2", "99,2"), {"age": {"from": 5, "to": 120}}
    assert country.counted(counts, input__where=old, input__not_stated={"age": 99}) == COUNTED[:1]
    listed = {"from": 0, "to": 9, "not_stated": "99"}
    assert country.counted(counts, input__where=old, attributes__age=listed) == COUNTED[:1]
    with pytest.raises(UserError, match="n '3' is a mark for not stated"):
        country.counted(input__not_stated={"n": 3})


def test_a_workbook_s_number_is_what_the_program_shows(country):
    path = workbook(country, a=[HEADER, ["01001", "male", 0.58 * 100, 3]])
    assert country.counted(path, attributes__age={"breaks": [0, 58]}) == [(0, 1, 3)]


def test_a_chart_on_a_sheet_of_its_own_hides_no_uncalculated_formula(country):
    with xlsxwriter.Workbook(country.folder / "a.xlsx") as book:
        sheet, chart = book.add_worksheet("a"), book.add_chart({"type": "bar"})
        sheet.write_row(0, 26, HEADER.split(","))
        sheet.write_row(1, 26, ["01001", "male", 7, "=1+2"])
        chart.add_series({"values": "=a!$AD$2:$AD$2"})
        book.add_chartsheet().set_chart(chart)
    with pytest.raises(UserError, match="row 2: n is a formula with no stored value"):
        country.counted(country.folder / "a.xlsx")


def test_a_strict_workbook_with_a_formula_is_read(country):
    path = country.folder / "a.xlsx"
    with xlsxwriter.Workbook(content := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, HEADER.split(","))
        sheet.write_row(1, 0, ["01001", "male", 7])
        sheet.write_formula("D2", "=1+2", None, 3)
    with zipfile.ZipFile(content) as usual, zipfile.ZipFile(path, "w") as strict:
        for name in usual.namelist():
            text = usual.read(name).decode()
            for kind in "spreadsheetml", "officeDocument":
                text = text.replace(f"schemas.openxmlformats.org/{kind}/2006", f"purl.oclc.org/ooxml/{kind}")
            strict.writestr(name, text)
    assert country.counted(path) == COUNTED[:1]


@pytest.mark.parametrize("again", [[], [HEADER]], ids=["bare", "headed"])
def test_records_that_go_on_in_another_sheet_are_refused_until_both_are_listed(country, again):
    path = workbook(country, one=[HEADER, ROWS[0]], two=[*again, *ROWS[1:]], notes=["Made,by,our,office"])
    with pytest.raises(UserError, match=r"'two'.*input\.sheet"):
        country.counted(path)
    assert country.counted(path, input__sheet=["one", "two"]) == COUNTED
    assert country.counted(workbook(country, one=[HEADER, *ROWS], notes=["Made,by,our,office"])) == COUNTED


def test_a_fixed_width_line_of_another_length_is_refused(country):
    positions = {"input__positions": {"id": "1-5", "sex": 12}}
    text = "01001Växby m\n01002Elmby f\n"
    assert country.counted(text, **BY_SEX, **positions) == [(0, 0, 1), (1, 1, 1)]
    in_bytes = text.replace("Växby ", "Växby")
    with pytest.raises(UserError, match=r"line 2: has 12 characters, and line 1 has 11.*latin-1"):
        country.counted(in_bytes, **BY_SEX, **positions)
    assert country.counted(in_bytes, **BY_SEX, **positions, input__encoding="latin-1") == [
        (0, 0, 1),
        (1, 1, 1),
    ]
    ragged = text.replace("m\n", "m  \n")
    assert len(country.counted(ragged, **BY_SEX, **positions, input__intended="ragged_lines")) == 2


@pytest.mark.parametrize("delimiter", ",;\t")
def test_headings_for_a_file_with_none_or_for_columns_with_none(country, delimiter):
    bare = "\n".join(ROWS).replace(",", delimiter)
    with pytest.raises(UserError, match=r"input\.headings"):
        country.counted(bare)
    for table in bare, "\ufeff" + bare, COUNTS, workbook(country, a=ROWS):
        assert country.counted(table, input__headings=HEADER.split(",")) == COUNTED
    gaps = "Residents\n" + COUNTS.replace("id,sex", ",").replace(",", delimiter)
    assert country.counted(gaps, input__headings={1: "id", 2: "sex"}) == COUNTED
    with pytest.raises(UserError, match="unknown column"):  # The first row is not lost as a header.
        country.counted(bare, input__headings=dict(enumerate(HEADER.split(","), 1)))


def test_amounts_that_are_all_clipped_are_refused_and_may_have_implied_decimals(country):
    pay = {"from": 0, "to": 500, "unit": "0.01", "levels": ["region"], "share": "1/2", "missing": 0}
    text = "id,sex,pay\n01001,m,012550\n01001,f,009925\n01002,m,010000\n"

    def cents(text, **settings):
        pipeline = country.pipeline(counts=text, sums={"pay": pay}, **BY_SEX, **settings)
        return read_true_sums(pipeline, read_geography(pipeline))["pay"].counts.sum()

    for table in text, text + "01001,m,99999\n01001,m,0\n" * 20:
        with pytest.raises(UserError, match=r"sums.pay: every amount.*input\.decimals"):
            cents(table)
    assert cents(text, input__intended="clipping") == 150_000
    implied = {"input__decimals": {"pay": 2}, "input__not_stated": {"pay": 999999}}
    assert cents(text + "01001,m,999999\n", **implied) == 32_475
    assert len(country.counted(text, sums={"pay": pay}, **BY_SEX, **implied)) == 3
    with pytest.raises(UserError, match="has decimals of its own"):
        cents(text + "01001,m,1.5\n", **implied)


@pytest.mark.parametrize("form", [None, "%Y-%m-%d", "%Y%m%d", "%d.%m.%Y", "%m/%d/%Y", "%d%m%Y", "%d%b%Y"])
def test_an_age_is_the_completed_years_on_the_reference_day(country, form):
    born = pd.Series(pd.to_datetime(["2014-03-01", "2020-03-02", "2012-02-29"]))
    table = frame(COUNTS).assign(age=born.dt.strftime(form).str.lstrip("0") if form else born)
    settings = {"input__age_on": {"age": "2021-03-01"}, "input__not_stated": 7}
    if form and not form.startswith("%Y"):
        with pytest.raises(UserError, match=r"is not a date.*input\.date_format"):
            country.counted(table, **settings)
        settings["input__date_format"] = form
    assert country.counted(table, **settings) == COUNTED


def test_a_date_that_is_not_stated_impossible_or_too_late(country):
    def counted(born, **settings):
        settings |= {
            "input__age_on": {"age": "2021-03-01"},
            "attributes__age": {"breaks": [0], "not_stated": "N"},
        }
        return country.counted(f"{HEADER}\n01001,male,{born},3", **settings)

    assert counted("9999-12-31", input__not_stated="9999-12-31") == counted("") == [(0, 1, 3)]
    for born, problem in (
        ("2019-02-30", "not a date"),
        ("1980", "not a date"),
        ("2021-03-02", "below the first"),
    ):
        with pytest.raises(UserError, match=problem):
            counted(born)


def test_a_value_that_is_the_sum_of_others_is_refused(country):
    wide = pd.DataFrame({"id": ["A1", "A2"], "m": [500, 401], "f": [513, 429], "x": [17, 9]})
    for total, table in [
        ("Both", wide.assign(Both=wide.m + wide.f)),
        ("Total", wide.assign(m=2, f=1, x=0, Total=3)),
    ]:
        values = {"attributes": {"sex": [total, "m", "f", "x"]}}
        long = table.melt("id", var_name="sex", value_name="n")
        for rows, layout in (table, {"input__wide": "sex"}), (long, {"input__count": "n"}):
            with pytest.raises(UserError, match=f"sex '{total}' are sums of other values"):
                in_wards(country, rows, wide.id, **values, **layout)
            assert in_wards(country, rows, wide.id, **values, **layout, input__intended="subtotals")


@pytest.mark.parametrize(
    "rows",
    [
        "0A,5100,5300 0B,2111,2207 01,1500,1610 02,2203,2301 03,1807,1790 04,1701,1806",
        "01,1500,1610 02,2203,2301 0A,3703,3911 03,1807,1790 04,1701,1806",
    ],
)
def test_several_rows_of_subtotals_are_refused(country, rows):
    ids = [row[:2] for row in rows.split()]
    with pytest.raises(UserError, match=r"counts of '0[AB]' are the sums of"):
        in_wards(country, "\n".join(["id,m,f", *rows.split()]), ids, input__wide="sex")


def test_chance_is_not_taken_for_subtotals(country):
    rng = np.random.default_rng(0)
    for areas, size in [(areas, size) for areas in (4, 30, 3000) for size in (2, 30, 1000, 50_000)]:
        counts = rng.poisson(size * rng.lognormal(size=(areas, 1)), (areas, 2))
        table = pd.DataFrame(counts, columns=["m", "f"]).assign(id=[f"A{at:04}" for at in range(areas)])
        assert sum(row[2] for row in in_wards(country, table, table.id, input__wide="sex")) == counts.sum()


def test_desktop_clutter_in_a_folder_is_passed_over(country):
    for name in (
        "Thumbs.db",
        "desktop.ini",
        ".DS_Store",
        "README.txt",
        "a.csv~",
        "a.csv:Zone.Identifier",
        "a.lnk",
    ):
        country.save(f"all/{name}", b"\x00\x01")
    assert country.counted(country.save("all/a.csv", COUNTS).parent) == COUNTED


def test_a_misspelt_column_is_not_blamed_on_the_encoding(country):
    with pytest.raises(UserError, match="unknown column 'id'") as refusal:
        country.counted("distrikt;kön\nA1;m".encode("cp1252"), input__encoding="cp1252")
    assert "input.encoding" not in str(refusal.value)


def test_an_ascii_terminal_shows_what_it_can():
    code = "import topdown.cli as c, topdown; topdown.check = lambda **_: 'V\\xe4xby'; c.main(['check', 'a'])"
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-c", code], env=ascii_only, capture_output=True, check=True)
    assert done.stdout.strip() == rb"V\xe4xby"
