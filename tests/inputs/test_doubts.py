"""Rows that would be counted wrongly are refused, and ordinary ones are not."""

import numpy as np
import pandas as pd
import pytest
from user_files import AREAS, COUNTED, COUNTS, SETTINGS, frame

import topdown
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


def people(counted):
    return sum(count for _, _, count in counted)


def test_every_column_of_a_table_of_counts_is_read_or_ignored(country):
    years = pd.concat([frame(COUNTS).assign(year=year) for year in (2011, 2021)])
    for table in years, years[:3]:
        with pytest.raises(UserError, match=r"the column 'year' is not read.*input.where.*input.ignore"):
            country.counted(table)
    assert people(country.counted(years, input__ignore="year")) == 2 * 1255
    assert country.counted(years, input__where={"year": 2021}) == COUNTED


def test_row_labels_and_empty_columns_need_no_mention(country):
    assert country.counted(frame(COUNTS).assign(note="").to_csv()) == COUNTED
    with pytest.raises(UserError, match="the column '' is not read"):
        country.counted(frame(COUNTS).set_axis([2011, 2021, 2021]).to_csv())


def test_a_folder_is_a_column_unless_it_holds_the_whole_table(country):
    folder = country.folder / "run=3"
    pd.concat([frame(COUNTS).assign(year=year) for year in (2011, 2021)]).to_parquet(
        folder, partition_cols=["year"]
    )
    with pytest.raises(UserError, match="the column 'year' is not read"):
        country.counted(folder)
    assert country.counted(folder / "year=2021") == COUNTED
    assert people(country.counted(folder, input__ignore="year")) == 2 * 1255


@pytest.mark.parametrize("heading", ["n", "Count", "persons"])
def test_a_forgotten_column_of_counts_is_refused(country, heading):
    text = COUNTS.replace(",n\n", f",{heading}\n")
    with pytest.raises(UserError, match=f"'{heading}' looks like counts.*input.count.*input.ignore"):
        country.counted(text, input__count=None)
    assert people(country.counted(text, input__count=None, input__ignore=heading)) == 3


def test_a_table_is_told_from_records_whatever_its_counts_are_called(country):
    cells = pd.MultiIndex.from_product(
        [frame(AREAS).id, ["male", "female"], range(10)], names=["id", "sex", "age"]
    )
    rows = cells.to_frame(index=False).assign(year=2021, name="x", row=range(80), home_id=np.arange(80) * 7)
    assert people(country.counted(rows, input__count=None)) == 80
    table = rows.assign(väkiluku=np.random.default_rng(0).poisson(7, 80))
    with pytest.raises(UserError, match="'väkiluku' looks like counts"):
        country.counted(table, input__count=None)
    records = table.sample(60, replace=True, random_state=0).assign(persons=3)
    assert people(country.counted(records, input__count=None)) == 60


def survey(heading, rows):
    records = frame(COUNTS).drop(columns="n").sample(rows, replace=True, random_state=0)
    return records.assign(**{heading: np.random.default_rng(0).integers(80, 120, rows)})


@pytest.mark.parametrize(
    "records",
    [survey("PWGTP", 1), survey("x", 100), survey("count", 100), survey("x", 100).assign(who=range(100))],
)
def test_weighted_records_are_refused(country, records):
    settings = {"input__count": records.columns[3], "input__ignore": "who"}
    with pytest.raises(UserError, match=r"survey weight.*counts to input.intended"):
        country.counted(records, **settings)
    assert people(country.counted(records, **settings, input__intended="counts")) == records.iloc[:, 3].sum()


@pytest.mark.parametrize(
    "table",
    [
        survey("respondents", 3),
        survey("unweighted", 3),
        survey("x", 15),
        survey("n", 100).assign(n=np.arange(100) % 4),
        pd.concat([frame(COUNTS).assign(job=job) for job in range(30)]).rename(columns={"n": "x"}),
    ],
)
def test_counts_are_not_taken_for_weights(country, table):
    counted = country.counted(table, input__count=table.columns[3], input__ignore="*")
    assert people(counted) == table.iloc[:, 3].sum()


@pytest.mark.parametrize("name", ["counts - Copy.csv", "old/counts.csv.gz", "counts.parquet", "counts.xlsx"])
def test_a_copy_in_the_folder_is_refused_in_any_format(country, name):
    copy = country.save("in/counts.csv", COUNTS).parent / name
    copy.parent.mkdir(exist_ok=True)
    write = {".parquet": "to_parquet", ".xlsx": "to_excel"}.get(copy.suffix, "to_csv")
    getattr(frame(COUNTS, dtype={"id": str}), write)(copy, index=False)
    with pytest.raises(UserError, match=r"hold the same rows.*copies to input.intended"):
        country.counted(country.folder / "in")
    assert people(country.counted(country.folder / "in", input__intended="copies")) == 2 * 1255


def test_files_that_differ_anywhere_or_are_empty_are_no_copies(country):
    for number, (year, last) in enumerate([(2011, 2), (2021, 2), (2021, 5)]):
        country.save(f"in/{number}.csv", frame(COUNTS).assign(year=year, n=[1, 1, last]).to_csv(index=False))
        country.save(f"in/empty{number}.csv", "id,sex,age,n\n")
    assert people(country.counted(country.folder / "in", input__ignore="year")) == 15


@pytest.mark.parametrize("way", ["file", "link", "copy", "folder", "glob", "frame", "cut", "lookup"])
def test_a_geography_from_confidential_input_is_refused(country, way):
    table = frame(AREAS).assign(sex="male", age=1, n=1)
    path = country.save("in/both.csv", table.to_csv(index=False))
    (country.folder / "link.csv").symlink_to(path)
    twice = table.loc[table.index.repeat(2)].reset_index(drop=True)
    lookup = {"path": path, "area": "id", "columns": {"place": "place"}}
    areas, settings = {
        "file": (path, {"input__path": path}),
        "link": (country.folder / "link.csv", {"input__path": path}),
        "copy": (path.read_text(), {"input__path": path}),
        "folder": (path, {"input__path": path.parent}),
        "glob": (path.parent / "b*.csv", {"input__path": path.parent / "*.csv"}),
        "frame": (table.copy(), {"input__path": table}),
        "cut": (twice[["id", "region", "place", "homes"]].drop_duplicates(), {"input__path": twice}),
        "lookup": (AREAS, {"input__path": path, "geography__lookups": [lookup]}),
    }[way]
    key = "geography.lookups.0" if way == "lookup" else "geography"
    with pytest.raises(UserError, match=f"{key}.path: this is the confidential input.*{key}.intended"):
        country.geography(areas, **settings)
    for settled in {"input.public": True}, {f"{key}.intended": "same_file"}:
        assert len(country.geography(areas, **settings, **settled).table) == 4


@pytest.mark.parametrize(
    ("settings", "total"),
    [
        ({}, 1255),
        ({"input__where": {"sex": "male"}}, 5),
        ({"input__count": None, "input__ignore": "n"}, 3),
    ],
)
def test_the_input_must_add_up_to_its_control_total(country, settings, total):
    assert people(country.counted(**settings, input__total=total)) == total
    with pytest.raises(UserError, match=f"adds up to {total:,}, but input.total is 4"):
        country.counted(**settings, input__total=4)


def test_a_control_total_covers_the_rows_of_a_joined_input(country):
    homes = {"path": pd.DataFrame({"home": [1]}), "key": "home", "max_persons": 2}
    persons = frame(COUNTS).drop(columns="n").assign(id="01001", home=1)
    settings = {"input__count": None, "input__households": homes | {"columns": []}}
    assert people(country.counted(persons, **settings, input__total=3)) == 2
    with pytest.raises(UserError, match="adds up to 3"):
        country.counted(persons, **settings, input__total=2)


def test_a_control_total_does_not_reach_the_release(country):
    frames = {"input": frame(COUNTS).assign(n=[3, 987654316, 2]), "geography": frame(AREAS)}
    out, overrides = country.folder / "out", {"input.total": 987654321}
    topdown.run(
        SETTINGS, out, overrides=overrides | {"privacy.rho": "1/1000000"}, **frames, workers=1, seed=0
    )
    texts = [path.read_bytes() for path in out.rglob("*") if path.is_file()]
    assert texts and not any(b"987654321" in text or b"987,654,321" in text for text in texts)
    topdown.evaluate(
        SETTINGS, out=country.folder / "report", protected=frame(COUNTS), overrides=overrides, **frames
    )


@pytest.mark.parametrize(
    ("rows", "levels", "problem"),
    [
        ("Aby,11,20 Bey,32,41 Yhteensä,43,61", FLAT, "'Yhteensä' are the sums of the other areas of its all"),
        (
            "A0,90,91 A1,40,50 A2,50,41 B1,1,1",
            {"top": {"prefix": 1}, "id": {"prefix": 2}},
            "'A0' are the sums",
        ),
        (
            "X1,90,91 X11,40,50 X12,50,41 X2,1,1 X21,1,1",
            FLAT,
            "'X1' are the sums of the areas whose ids begin",
        ),
        (
            "X,8,9 X1,4,5 Y1,1,1",
            {"top": {"prefix": 1}, "id": {"column": "id"}},
            "line 2: id 'X' is also the id",
        ),
        ("Aby,1,2 Total,7,7", FLAT, "line 3: id 'Total' is a total"),
        ("A1,1,2 A2,1,1 A3,5,0 Insgesamt,8,3", FLAT, "line 5: id 'Insgesamt' has no digit"),
        ("Aby,1,2 ____,0,0", FLAT, "line 3: id .* looks like a note"),
    ],
)
def test_a_total_among_the_areas_is_refused_unless_all_are_said_to_be_areas(country, rows, levels, problem):
    text = "id,f,m\n" + rows.replace(" ", "\n")
    with pytest.raises(UserError, match=problem):
        from_one_table(country, text, levels)
    counted = from_one_table(country, text, levels, geography__all_areas=True)
    assert sum(count for _, _, count in counted) == frame(text)[["f", "m"]].sum(axis=None)


def test_a_total_is_refused_though_a_separate_list_has_it(country):
    with pytest.raises(UserError, match="'11001' are the sums of all the other areas"):
        country.counted(
            "id,sex,age,n\n01001,male,1,20\n01002,female,1,19\n11001,male,1,20\n11001,female,1,19"
        )


def test_areas_that_share_their_ancestors_id_are_refused_if_that_is_the_rule(country):
    levels = {"region": {"column": "region"}, "id": {"column": "id"}}
    assert len(country.geography(AREAS + "S,S,,0\n1,S,,0\n", geography__levels=levels).table) == 6
    with pytest.raises(UserError, match="line 6: id 'N' is also the id of its region"):
        country.geography(
            "id,region,place,homes\n1,N,,0\n2,N,,0\n3,S,,0\n4,S,,0\nN,N,,0\nS,S,,0\n",
            geography__levels=levels,
        )


@pytest.mark.parametrize(
    "rows",
    ["A,100,0 B,200,0 C,300,0", "A,50,50 B,50,50 C,100,100", "A,1,2 B,3,4 C,4,6", "A,12,0 B,25,0 C,37,0"],
)
def test_a_tiny_table_may_add_up_by_chance(country, rows):
    text = "id,f,m\n" + rows.replace(" ", "\n")
    assert people(from_one_table(country, text)) == frame(text)[["f", "m"]].sum(axis=None)


def test_real_places_and_chance_sums_pass(country):
    assert len(from_one_table(country, "id,f,m\nTotal Wreck,1,2\nSum,2,1\nSumner,3,4")) == 6
    counts = np.random.default_rng(0).poisson(np.tile([[3], [4], [7]], (999, 2)))
    rows = "".join(f"\n{k // 3:03}{k % 3},{f},{m}" for k, (f, m) in enumerate(counts))
    assert (counts[::3] + counts[1::3] == counts[2::3]).all(axis=1).any()
    from_one_table(country, "id,f,m" + rows, {"top": {"prefix": 3}, "id": {"prefix": 4}})
