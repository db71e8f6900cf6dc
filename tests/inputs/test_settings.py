"""Ordinary files that need a setting: a message points to it, and with it the counts are right."""

import numpy as np
import pandas as pd
import pytest
from user_files import AREAS, COUNTED, COUNTS, frame

from topdown.common.errors import UserError
from topdown.reading.formats import plain

HEADER, *ROWS = COUNTS.splitlines()
BY_SEX = {"input__count": None, "input__wide": "sex"}
YEARS = "\n".join([f"year,{HEADER}", *(f"{year},{row}" for year in (2011, 2021) for row in ROWS)])
TWO_ROWS = ";male;;female;\nid;7;9;7;9\n01001;3;0;0;1\n11001;0;2;0;0\n"

NEEDED = {
    "totals": (COUNTS + "All,male,7,3\n", {"where": {"id": {"not": "all"}}}, "input.where"),
    "notes": (
        COUNTS + '\nSource: us\n"Note: a\nb"\n\n',
        {"skip": {"below": 3}},
        "line 6 .*a note.*input.skip",
    ),
    "padded notes": (COUNTS + "______,,,\n", {"skip": {"below": 1}}, "line 5 .*looks like a note"),
    "labels": (COUNTS.replace("n\n", "n\nArea,Sex,Age,People\n"), {"skip": {"after_header": 1}}, "line 2"),
    "codes above": ("V1,V2,V3,V4\n" + COUNTS, {"skip": {"above": 1}}, "input.skip.above"),
    "long title": ("Title\n" * 60 + COUNTS, {"skip": {"above": 60}}, "unknown column"),
    "commas": (COUNTS.replace("1250", '"1,250"'), {"thousands": ","}, "input.thousands"),
    "points": (COUNTS.replace("1250", "1.250").replace(",3", ',"3,000"'), {"thousands": "."}, "ambiguous"),
    "dash": (COUNTS + "01001,male,1,-\n", {"zero": "-"}, "input.zero"),
    "blank": (COUNTS + "01001,male,1,\n", {"zero": [""]}, "n is missing"),
    "fixed width": (
        "01001male  7   3\n01002female01250\n11001male  9   2",
        {"positions": {"id": "1-5", "sex": "6-11", "age": 12, "n": "13-16"}},
        "input.positions",
    ),
}


@pytest.mark.parametrize("kind", NEEDED)
def test_a_setting_is_asked_for_and_then_gives_the_clean_counts(country, caplog, kind):
    text, settings, problem = NEEDED[kind]
    with pytest.raises(UserError, match=problem):
        country.counted(text)
    assert country.counted(text, **{f"input__{key}": value for key, value in settings.items()}) == COUNTED
    assert not caplog.text


@pytest.mark.parametrize(
    "written",
    [
        "1,234,567",
        "1.234.567",
        "12,34,567",
        "1'234'567",
        "1,234,567.00",
        "\uff11\uff12\uff13\uff14\uff15\uff16\uff17",
    ],
)
def test_a_number_with_two_marks_is_not_ambiguous(country, written):
    assert country.counted(f'{HEADER}\n01001,male,7,"{written}"') == [(0, 7, 1_234_567)]


def test_one_line_too_many_skipped_is_refused(country):
    text, skip = COUNTS + "Source: us\n", {"below": 2}
    with pytest.raises(UserError, match=r"line 4: input.skip.below leaves out this row.*skipped_rows"):
        country.counted(text, input__skip=skip)
    assert country.counted(text, input__skip=skip, input__intended="skipped_rows") == COUNTED[:2]
    assert (
        country.counted(COUNTS + "Total,all,all,1255\nSource: us,2021,table 3,p. 4", input__skip=skip)
        == COUNTED
    )


def test_a_header_of_two_rows_names_each_column_by_both(country):
    settings = {"input__count": None, "attributes__age": [7, 9]}
    with pytest.raises(UserError, match=r"input\.header_rows"):
        country.counted(
            TWO_ROWS, input__wide="age", input__count=None, attributes={"age": [7, 9]}, queries={"t": []}
        )
    counted = country.counted(TWO_ROWS, input__wide=["sex", "age"], input__header_rows=2, **settings)
    assert counted == [(0, 0, 3), (0, 3, 1), (3, 1, 2)]


def test_all_other_columns_are_listed_and_can_be_ignored_at_once(country):
    table = "id,name,age,male,female,all\n01001,a,7,3,0,3\n"
    with pytest.raises(UserError, match="the columns 'name', 'all' are not read"):
        country.counted(table, **BY_SEX)
    assert country.counted(table, **BY_SEX, input__ignore="*") == COUNTED[:1]


def test_a_column_that_packs_several_is_named(country):
    with pytest.raises(UserError, match="packs several columns"):
        country.counted("sex,age,id\tn\nmale,7,01001\t3\n")


@pytest.mark.parametrize("seed", range(4))
def test_where_chooses_the_rows_that_pandas_would(country, monkeypatch, seed):
    monkeypatch.setattr(plain, "_BLOCK_BYTES", 256)
    rng = np.random.default_rng(seed)
    rows = frame(COUNTS).sample(200, replace=True, random_state=seed)
    rows = rows.assign(year=rng.integers(5, size=200), kind=rng.choice(["a", "B", ""], 200))
    where = {"year": {"from": 1, "to": 3}, "KIND": {"not": ["b", ""]}}
    chosen = rows[rows.year.between(1, 3) & (rows.kind == "a")]
    assert country.counted(rows.to_csv(index=False), input__where=where) == country.counted(
        chosen, input__ignore="*"
    )


def test_a_fault_keeps_its_line_after_where(country):
    with pytest.raises(UserError, match="line 8: unknown value of sex 'x'"):
        country.counted(YEARS + "\n2021,01001,x,1,1", input__where={"year": 2021})


def test_a_slip_in_where_does_not_lose_rows_in_silence(country):
    with pytest.raises(UserError, match=r"no row meets input\.where"):
        country.counted(YEARS, input__where={"year": 2012})
    with pytest.raises(UserError, match="line 8: year '#REF!' is a spreadsheet's error"):
        country.counted(f"{YEARS}\n#REF!,{ROWS[0]}", input__where={"year": 2021})
    blank = f"{YEARS}\n,{ROWS[0]}"
    with pytest.raises(UserError, match=r"line 8: year '' is empty.*input.not_stated to \{year: \[''\]\}"):
        country.counted(blank, input__where={"year": 2021})
    assert country.counted(blank, input__where={"year": 2021}, input__not_stated={"year": [""]}) == COUNTED
    slip = {"input__where": {"year": [2021, 2012]}}
    with pytest.raises(UserError, match=r"has '2012'.*absent_values to input.intended"):
        country.counted(YEARS, **slip)
    assert country.counted(YEARS, **slip, input__intended="absent_values") == COUNTED
    assert country.counted(frame(COUNTS).assign(year=2021), **slip) == COUNTED  # No row is left out.


def test_the_geography_and_its_lookups_take_the_same_settings(country):
    lookup = country.save("seats.csv", "id,year,seat\n01001,1,A\n01001,2,B\n01002,2,ZZZ\nSource: us")
    settings = {"path": lookup, "area": "id", "columns": {"seat": "seat"}, "none": "ZZZ"}
    table = country.geography(
        AREAS.replace(",12", ',"1,200"') + "Total,,,24\n",
        geography__where={"id": {"not": "Total"}},
        geography__thousands=",",
        geography__overlays=["seat"],
        geography__lookups=[settings | {"where": {"year": 2}, "skip": {"below": 1}}],
    ).table
    assert table["seat"].to_pylist() == ["B", None, None, None]
    assert table["homes"].to_pylist() == [1200, 5, 0, 7]


def test_blanks_and_marks_are_read_as_not_stated_once_that_is_declared(country):
    table = f"{HEADER}\n01001,,7,3\n01001,male,99,1\n"
    settings = {"attributes__age": {"from": 0, "to": 9, "top_code": True}, "input__not_stated": {"age": 99}}
    with pytest.raises(UserError, match=r"line 2: sex is missing.* not_stated"):
        country.counted(table, **settings)
    settings["attributes__sex"] = ["male", ""]
    with pytest.raises(UserError, match="line 3: age '99' is a mark for not stated"):
        country.counted(table, **settings)
    assert country.counted(table, **settings, attributes__age__not_stated="?") == [(0, 10, 1), (0, 18, 3)]


def test_raw_numbers_are_top_coded_and_banded(country):
    table = "id,age,pay\n01001,89,-0.5\n01001,2.0,9999.99\n01002,3,10 000\n01002,0,N\n"
    pay = {"breaks": [-10, 0, 10_000], "not_stated": "N"}
    settings = {"attributes": {"age": {"from": 0, "to": 3, "top_code": True}, "pay": pay}}
    settings |= {"input__count": None, "queries": {"total": []}}
    assert country.counted(table, **settings) == [(0, 9, 1), (0, 12, 1), (1, 3, 1), (1, 14, 1)]
    for row, problem in (
        ("1,-11", "below the first break"),
        ("-1,0", "value of age"),
        ("1,inf", "is not a number"),
    ):
        with pytest.raises(UserError, match=f"line 6: .*{problem}"):
            country.counted(f"{table}01001,{row}", **settings)


def test_totals_alone_need_no_attribute(country):
    assert country.counted(attributes=None, queries={"total": []}, input__ignore="*") == [
        (0, 0, 3),
        (1, 0, 1250),
        (3, 0, 2),
    ]


def test_cells_are_numbered_past_32_bits(country):
    attributes = {name: {"from": 0, "to": 999} for name in "abcde"}
    counted = country.counted(
        "id,a,b,c,d,e,n\n01001,999,8,7,6,5,1", attributes=attributes, queries={"a": ["a"]}
    )
    assert counted == [(0, 999_008_007_006_005, 1)]


def test_a_pivot_table_is_read_as_pandas_holds_it_and_as_it_saves_it(country):
    cells = pd.MultiIndex.from_product([["male", "female"], range(10)])
    pivot = frame(COUNTS).pivot(index="id", columns=["sex", "age"], values="n").reindex(columns=cells)
    pivot.to_excel(country.folder / "pivot.xlsx", engine="openpyxl")
    wide = {"input__count": None, "input__wide": ["sex", "age"], "input__zero": ""}
    assert country.counted(pivot, **wide) == COUNTED
    assert country.counted(country.folder / "pivot.xlsx", **wide, input__header_rows=3) == COUNTED


def test_a_range_chooses_numbers_of_any_size_and_names_other_text(country):
    table = frame(COUNTS + "01001,male,1,1\n01001,male,2,1").assign(pay=["0", "17.5", "9e8", "-0.5", "N"])
    paid, marked = {"pay": {"from": 0, "to": 10**9}}, {"input__not_stated": {"pay": "N"}}
    with pytest.raises(UserError, match=r"pay 'N' is not a number, so input.where.pay would leave out"):
        country.counted(table, input__where=paid)
    assert country.counted(table, input__where=paid, **marked) == COUNTED
    assert (0, 2, 1) in country.counted(table, input__where={"pay": {"not": {"from": 0, "to": 17}}})
    assert country.counted(table, input__where={"pay": {"from": 0, "to": 17}}, **marked) == COUNTED[:2]
