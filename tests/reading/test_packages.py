"""Files of Stata, SPSS and SAS keep their missing codes, and are read by codes or by labels, never both."""

from collections import Counter

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from user_files import AREAS, COUNTED, COUNTS, frame

from topdown.common.errors import UserError
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_true_sums

PAY = {"pay": {"from": 0, "to": 5000, "levels": ["region"], "share": "1/2"}}


def spss(country, table, labels=None, missing=None, name="a.sav"):
    pyreadstat.write_sav(table, country.folder / name, variable_value_labels=labels, missing_ranges=missing)
    return country.folder / name


def stata(country, table, labels=None, lettered=None, name="a.dta", **options):
    path = country.folder / name
    pyreadstat.write_dta(table, path, variable_value_labels=labels, missing_user_values=lettered, **options)
    return path


def values_of(country, path, attribute, **settings):
    """How many records have each value of the column `x`."""
    settings |= {"attributes": {"x": attribute}, "queries": {"x": ["x"]}, "input__count": None}
    values = country.pipeline(counts=path, **settings).attributes["x"].values
    return {values[cell]: count for _, cell, count in country.counted(path, **settings)}


def records(*values):
    return pd.DataFrame({"id": "01001", "x": list(values)})


def test_a_column_is_read_by_its_labels_or_by_its_codes(country):
    labels = {"sex": {1: "Male", 2: "Female"}, "id": {1001: "Alton"}, "age": {9: "Nine or more"}}
    path = spss(country, frame(COUNTS).assign(sex=[1, 2, 1]), labels)
    assert country.counted(path) == country.counted(path, attributes__sex=[1, 2]) == COUNTED
    for chosen in 2, "female":
        assert country.counted(path, input__where={"sex": chosen}) == COUNTED[1:2]
    with pytest.raises(UserError, match="unknown value of sex"):
        country.counted(path, attributes__sex=["male", 2])


@pytest.mark.parametrize("missing", [[8, 9], [{"lo": 8, "hi": 9}], [{"lo": 8, "hi": float("inf")}]])
def test_declared_missing_codes_are_kept_or_else_not_stated(country, missing):
    path = spss(country, records(1, 8, 9, 9, None), {"x": {1: "own", 8: "n/a", 9: "refused"}}, {"x": missing})
    for values, counts in [
        (["own", "n/a", "refused"], {"own": 1, "n/a": 1, "refused": 2, "blank": 1}),
        ([1, 8, 9], {1: 1, 8: 1, 9: 2, "blank": 1}),
        (["own"], {"own": 1, "blank": 4}),
    ]:
        found = values_of(country, path, {"values": values, "not_stated": "blank"})
        assert found == {str(value): count for value, count in counts.items()}


@pytest.mark.parametrize("kind", [{"breaks": [0, 65]}, {"from": 0, "to": 120}])
def test_a_declared_missing_code_is_no_age(country, kind):
    path = spss(country, records(70, 99, 99), missing={"x": [99]})
    assert values_of(country, path, kind | {"not_stated": "N"})["N"] == 2
    assert sum(values_of(country, path, kind, input__where={"x": {"from": 65, "to": 120}}).values()) == 1
    with pytest.raises(UserError, match="row 2: x '99' is a mark for not stated"):
        values_of(country, path, kind)


def test_a_number_that_is_only_labelled_as_missing_is_refused_until_it_is_declared(country):
    path, bands = (
        stata(country, records(0, 70, 999), {"x": {0: "infant", 999: "refused"}}),
        {"breaks": [0, 65]},
    )
    with pytest.raises(UserError, match=r"'999' is labelled 'refused'.*input.not_stated"):
        values_of(country, path, bands)
    found = values_of(country, path, bands | {"not_stated": "N"}, input__not_stated={"x": "refused"})
    assert found == {"0-64": 1, "65+": 1, "N": 1}


def test_lettered_codes_are_kept(country):
    path = stata(country, records(1.0, "a", "b", np.nan), {"x": {"a": "refused"}}, {"x": ["a", "b"]})
    assert values_of(country, path, [1, ".a", ".b", ""]) == {"1": 1, ".a": 1, ".b": 1, "not stated": 1}
    assert values_of(country, path, [1, "refused", ""]) == {"1": 1, "refused": 1, "not stated": 2}
    path = country.folder / "a.xpt"
    pyreadstat.write_xport(records(-1, np.nan, np.nan), path)
    path.write_bytes(path.read_bytes().replace(b"01001." + bytes(7), b"01001R" + bytes(7), 1))
    assert values_of(country, path, [-1, ".R", ""]) == {"-1": 1, ".R": 1, "not stated": 1}


def test_a_missing_amount_counts_as_the_sum_says_and_never_as_its_code(country):
    path = spss(
        country, frame(COUNTS).assign(pay=[100, 99998, None]).drop(columns="n"), missing={"pay": [99998]}
    )

    def total(**missing):
        pipeline = country.pipeline(counts=path, input__count=None, sums={"pay": PAY["pay"] | missing})
        return read_true_sums(pipeline, read_geography(pipeline))["pay"].counts.sum()

    assert total(missing={"": 0, "99998": 1000}) == 1100
    assert total(missing=7) == 114
    with pytest.raises(UserError, match="'99998' is not an amount"):
        total()


def test_where_both_readings_fit_and_differ_the_user_must_choose(country):
    path = stata(country, records(1, 2, 2), {"x": {1: "0", 2: "1"}})
    for settings in {}, {"input__where": {"x": [1]}}, {"input__where": {"x": {"from": 1, "to": 2}}}:
        with pytest.raises(UserError, match=r"either might be meant. Set input.codes to {x: true}"):
            values_of(country, path, [0, 1, 2], **settings)
    assert values_of(country, path, [0, 1, 2], input__codes=True) == {1: 1, 2: 2}
    assert values_of(country, path, [0, 1, 2], input__codes={"x": False}) == {0: 1, 1: 2}
    assert values_of(country, path, [0, 1]) == {0: 1, 1: 2}


def test_the_codes_of_age_groups_are_not_taken_for_ages(country):
    path = stata(country, records(1, 2, 3), {"x": {1: "child", 2: "adult", 3: "old"}})
    with pytest.raises(UserError, match="'1' is labelled 'child'"):
        values_of(country, path, {"breaks": [0, 18, 65]})


def test_ids_are_codes_and_names_are_labels(country):
    areas = frame(AREAS, dtype={"id": str}).assign(place=[11, 99, 12, 12])
    path = spss(country, areas, {"place": {11: "Newton", 12: "Newton"}}, {"place": [99]})
    table = country.geography(path, geography__names={"place": "place"}).table.to_pydict()
    assert table["place"] == ["11", None, "12", "12"]
    assert table["place.name"] == ["Newton", None, "Newton", "Newton"]


def test_an_old_stata_file_is_utf_8_unless_its_encoding_is_given(country):
    path = stata(country, records("Växby"), version=13)
    assert values_of(country, path, ["Växby"]) == {"Växby": 1}
    path.write_bytes(path.read_bytes().replace("Växby".encode(), "Växby\0".encode("latin-1")))
    assert values_of(country, path, ["Växby"], input__encoding="latin-1") == {"Växby": 1}
    with pytest.raises(UserError, match=r"Set input\.encoding"):
        values_of(country, path, ["Växby"])


@pytest.mark.parametrize(("version", "lost"), [(5, 3), (5, 80), (8, 80), (8, 1040)])
def test_a_transport_file_that_is_cut_short_is_refused(country, version, lost):
    path = country.folder / "a.xpt"
    pyreadstat.write_xport(records(*[1] * 160), path, file_format_version=version)
    assert values_of(country, path, [1]) == {1: 160}
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(UserError, match="is cut short"):
        values_of(country, path, [1])


def test_a_transport_file_with_two_tables_is_refused(country):
    path = country.folder / "a.xpt"
    pyreadstat.write_xport(records(1), path, file_format_version=5)
    path.write_bytes(path.read_bytes() + path.read_bytes()[240:])
    with pytest.raises(UserError, match="several tables"):
        values_of(country, path, [1])


@pytest.mark.parametrize("seed", range(5))
def test_one_table_gives_the_same_counts_in_every_format(country, seed):
    rng, size = np.random.default_rng(seed), 60
    keys = 2 * 10**15 + rng.choice(10**6, 20, replace=False)  # Sixteen digits, of which the first nine agree.
    homes = pd.DataFrame({"hh": keys, "id": rng.choice([1001, 1002, 2001, 11001], len(keys))})
    jobs = {1: "farm", 2: "shop", 8: "none", 9: "refused"}
    persons = pd.DataFrame(
        {
            "hh": rng.permutation(np.resize(keys, size)),
            "job": rng.choice([*jobs, np.nan], size),
            "age": rng.choice([0, 17, 18, 64, 65, 90, 99], size),
        }
    )
    labels = {"job": jobs, "age": {0: "under 1", 90: "90 and over"}}
    plain = persons.assign(job=persons.job.map(jobs))
    lettered = persons.assign(job=[{8: "a", 9: "b"}.get(job, job) for job in persons.job])
    lettered["age"] = ["c" if age == 99 else float(age) for age in persons.age]
    files = [country.folder / name for name in ("p.csv", "p.parquet", "p.xlsx")]
    plain.to_csv(files[0], index=False)
    plain.astype({"hh": float}).to_parquet(files[1])
    plain.astype({"hh": str}).to_excel(files[2], index=False)
    marks = {file: {"age": [99]} for file in files}
    files.append(spss(country, persons.astype(float), labels, {"job": [8, 9], "age": [99]}))
    labels["job"] = {1: "farm", 2: "shop", "a": "none", "b": "refused"}
    files.append(stata(country, lettered.astype({"hh": float}), labels, {"job": ["a", "b"], "age": ["c"]}))

    area = dict(zip(homes.hh, homes.id.map({1001: 0, 1002: 1, 2001: 2, 11001: 3}), strict=True))
    truth = Counter()
    for key, job, age in persons.itertuples(index=False):
        band = 3 if age == 99 else int(age >= 18) + int(age >= 65)
        truth[area[key], 4 * (list(jobs).index(job) if job in jobs else 4) + band] += 1
    settings = {
        "attributes": {"job": [*jobs.values(), ""], "age": {"breaks": [0, 18, 65], "not_stated": "N"}},
        "queries": {"all": ["job", "age"]},
        "input__count": None,
        "input__households": {"path": spss(country, homes, name="h.sav"), "key": "hh", "max_persons": 3},
    }
    for file in files:
        counted = country.counted(file, input__not_stated=marks.get(file, {}), **settings)
        assert counted == sorted((*entry, count) for entry, count in truth.items()), file.name
