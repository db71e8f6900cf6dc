import numpy as np
import openpyxl
import pandas as pd
import pytest
from exported import AREAS, SETTINGS, counts, make_release, read_csv

from topdown.common.errors import UserError
from topdown.pipeline.model import load_pipeline
from topdown.publish import figures
from topdown.publish.export import export


def table(release, folder, **settings):
    return read_csv(export(release, folder, format="csv", tables={"tables": {"t": settings}}) / "t.csv")


@pytest.mark.parametrize("seed", range(8))
def test_every_cell_of_a_random_table_is_the_sum_that_the_dictionary_states(
    seeded, tmp_path, seed, monkeypatch
):
    monkeypatch.setattr(figures, "_NUMBERS_AT_ONCE", 20)
    rng = np.random.default_rng(seed)
    by = rng.permutation(["sex", rng.choice(["age", "band"])])[: rng.integers(3)].tolist()
    where = [{}, {"sex": ["m"]}, {"age": [2]}, {"band": ["old"], "sex": ["f"]}][rng.integers(4)]
    found = table(seeded, tmp_path, by=by, where=where, totals=bool(seed % 3))
    people = counts(seeded, "village").merge(AREAS.replace("", "(none)"), left_on="area", right_on="id")
    people = people.assign(
        band=np.where(people.age < 2, "young", "old"), nation="nation", village=people.area
    )
    people = people.replace("=north", "'=north")
    assert found.groupby("geography").size().to_dict() == {"nation": 1, "region": 2, "village": 5, "ward": 3}
    meanings = read_csv(tmp_path / "dictionary.csv").set_index("column").meaning
    for column in found.columns[3:-1]:
        chosen = people
        for condition in filter(None, meanings[column].partition(" where ")[2].split(" and ")):
            name, value = condition.split(" is ")
            chosen = chosen[chosen[name].astype(str) == value]
        sums = [chosen["count"][chosen[row.geography] == row.area].sum() for row in found.itertuples()]
        assert found[column].tolist() == sums


def test_each_total_stands_before_its_parts_under_the_labels(release, tmp_path):
    found = table(
        release, tmp_path, by=["sex", "band"], geographies=["village"], labels={"sex": {"f": "Women"}}
    )
    parts = [f"{sex} / {band}" for sex in ("Women", "m") for band in ("Total", "young", "old")]
    assert list(found) == ["geography", "area", "within", "Total", *parts]
    assert dict(zip(found.area, found.within.str.lstrip("'"), strict=True)) == dict(
        AREAS[["id", "region"]].values
    )


def test_values_that_where_excludes_get_no_column(release, tmp_path):
    found = table(release, tmp_path, by=["age"], where={"band": ["old"]}, geographies=["ward"], totals=False)
    assert list(found) == ["geography", "area", "age 2", "age 3"] and found.area.tolist() == [
        "07",
        "08",
        "(none)",
    ]


def test_without_a_tables_section_each_attribute_and_narrow_query_is_a_table(release, tmp_path):
    export(release, tmp_path, format="csv")
    names = {"sex", "age", "job", "sex_band", "detailed", "dictionary"}
    assert {path.stem for path in tmp_path.glob("*.csv")} == names
    assert list(read_csv(tmp_path / "job.csv"))[3:] == ["Total", "'=1+1", "Total (2)", 'a, "b"']


def test_the_releases_own_tables_are_used_under_safe_and_distinct_names(tmp_path):
    tables = {name: {"by": ["sex"]} for name in ("../up", "dictionary", "A", "a")}
    export(make_release(tmp_path / "release", 1, tables=tables), tmp_path / "out", format="csv")
    names = {"___up", "dictionary (2)", "A", "a (2)", "dictionary"}
    assert {path.stem for path in (tmp_path / "out").glob("*.csv")} == names


def test_medians_are_a_table_too(seeded, tmp_path):
    labels = {"young": "Under 2", "old": "2 and over"}
    table(seeded, tmp_path, by=["band"], labels={"band": labels})
    found = read_csv(tmp_path / "medians.csv").replace("'=north", "=north")
    for level in "region", "village":
        drawn = pd.read_parquet(seeded / "medians" / f"{level}.parquet").set_index("area")["median"]
        shown = found[found.geography == level].set_index("area")["Median band"]
        assert shown.to_dict() == {
            area: "" if area == "003" else labels[each] for area, each in drawn.items()
        }


def test_a_median_of_nobody_is_left_empty_with_the_reason(seeded, tmp_path):
    found = read_csv(export(seeded, tmp_path / "csv", format="csv") / "medians.csv").set_index("area")
    assert found.note[found.note != ""].index.tolist() == ["003"] and "counts nobody" in found.note["003"]
    sheet = openpyxl.load_workbook(export(seeded, tmp_path / "t.xlsx", format="xlsx"))["medians"]
    assert next(row[-2:] for row in sheet.values if row[1] == "003") == (None, found.note["003"])


def test_a_median_is_left_empty_if_noise_alone_could_have_filled_its_group(tmp_path):
    medians = {"attribute": "age", "levels": ["village"], "share": "1/20"}
    release = make_release(tmp_path / "release", 1, 100, medians=medians, privacy={"epsilon": 1})
    assert counts(release, "village").query("area == '003'")["count"].sum() > 0
    found = read_csv(export(release, tmp_path / "out", format="csv") / "medians.csv")
    assert found.area[found["Median age"] == ""].tolist() == ["003"]


def test_a_median_of_a_group_that_nothing_counted_is_shown_only_as_modelled(tmp_path):
    medians = {"attribute": "age", "by": ["sex"], "levels": ["region"], "share": "1/4"}
    queries = {"total": [], "job": ["job"]}
    release = make_release(tmp_path / "release", 1, medians=medians, queries=queries)
    for modelled, fate in (False, "Left empty"), (True, "Modelled"):
        out = export(release, tmp_path / fate, format="csv", modelled=modelled)
        found = read_csv(out / "medians.csv")
        assert ((found["Median age / f"] != "") == modelled).all()
        assert found.note.str.startswith(f"{fate}: nothing measures sex").all()


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ("{by: [sexx]}", "unknown attribute or recode 'sexx'; did you mean 'sex'"),
        ("{by: [age, band]}", "uses one attribute twice"),
        ("{geographies: [county]}", "unknown level or overlay 'county'"),
        ("{geographies: [ward, ward]}", "'ward' is repeated"),
        ("{labels: {sex: {x: Other}}}", "unknown value of sex 'x'"),
        ("{labels: {sex: {f: m}}}", "two values of sex would be labelled 'm'"),
        ("{where: {age: [0], band: [old]}}", "no cell meets"),
        ("{titel: People}", "did you mean 'title'"),
    ],
)
def test_a_wrong_table_is_refused_with_its_line(release, tmp_path, settings, problem):
    (tmp_path / "tables.yaml").write_text(f"version: 1\ntables:\n  T1: {settings}\n")
    with pytest.raises(UserError, match=f"tables.yaml, line 3: tables.T1.*{problem}"):
        export(release, tmp_path / "out", format="csv", tables=tmp_path / "tables.yaml")
    assert not (tmp_path / "out").exists()


def test_a_table_too_large_for_any_format_is_refused_before_any_run():
    wide = {"attributes.sex": {"from": 1, "to": 300_000}, "tables.t": {"by": ["sex", "age"]}}
    with pytest.raises(
        UserError, match=r"tables\.t: the table has 1,200,000 entries; the limit is 1,000,000"
    ):
        load_pipeline(SETTINGS, wide)


def test_each_median_is_a_table_with_a_column_for_each_of_its_groups(tmp_path):
    medians = [{"attribute": name, "levels": ["region"], "share": "1/4"} for name in ("age", "band")]
    medians[0]["by"] = ["sex"]
    export(make_release(tmp_path / "release", 1, medians=medians), tmp_path / "out", format="csv")
    drawn = pd.read_parquet(tmp_path / "release" / "medians" / "region.parquet").query("of == 'age'")
    found = read_csv(tmp_path / "out" / "median age by sex.csv")[["Median age / f", "Median age / m"]]
    assert found.to_numpy().ravel().tolist() == drawn["median"].astype(int).tolist()
    assert (tmp_path / "out" / "median band.csv").exists()
