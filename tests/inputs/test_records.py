from collections import Counter

import numpy as np
import pandas as pd
import pytest
from user_files import AREAS, COUNTED, COUNTS, frame
from worlds import SHARED_DATA

from topdown.common import limits
from topdown.common.errors import UserError
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_records
from topdown.pipeline.model import load_pipeline
from topdown.reading.formats import plain, typed

WIDE = "id,age,Male,female\n01001,7,3,0\n01002,0,0,1250\n11001,9,2,0\n"
BY_SEX = {"input__count": None, "input__wide": "sex"}


@pytest.mark.parametrize("seed", range(6))
def test_every_record_is_counted_once_in_every_format(country, monkeypatch, seed):
    monkeypatch.setattr(typed, "_BATCH_ROWS", 64)
    monkeypatch.setattr(plain, "_BLOCK_BYTES", 1024)
    rng = np.random.default_rng(seed)
    areas, cells = rng.integers(4, size=300), rng.integers(20, size=300)
    ids = frame(AREAS)["id"].to_numpy()[np.sort(areas) if seed % 2 else areas]
    sexes = np.array(["male", "female"])[cells // 10]
    records = pd.DataFrame({"id": ids, "a": ids // 1000, "b": ids % 1000, "SEX": sexes, "years": cells % 10})
    records.to_parquet(country.folder / "records.parquet")
    tally = Counter(zip(np.sort(areas) if seed % 2 else areas, cells, strict=True))
    settings = {"input__count": None, "input__columns": {"age": "years"}}
    for table in records, records.to_csv(), country.folder / "records.parquet":
        for area in "id", {"a": 2, "b": 3}:
            counted = country.counted(table, input__area=area, **settings)
            assert counted == sorted((*key, count) for key, count in tally.items())


@pytest.mark.parametrize("empty", ["id,sex,age,n", "id,sex,age,n\n\n,,,\n", frame(COUNTS)[:0]])
def test_an_empty_input_is_valid(country, empty):
    assert country.counted(empty) == []


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("01009,male,7,1", "id '01009' is not one of the geography's smallest areas"),
        (",male,7,1", "id is missing"),
        ("TOTAL,,,1255", "id 'TOTAL' is not one of .* If the row is a total"),
        ("1.1E+04,male,7,1", "id '1.1E.04' has lost digits"),
        ("01001,mael,7,1", "unknown value of sex 'mael'; did you mean 'male'"),
        ("01001,male,10,0", "unknown value of age '10'"),
        ("01001,male,7.5,1", "unknown value of age '7.5'"),
        ("01001,male,,1", "age is missing"),
        ("01001,male,7,", "n is missing"),
        ("01001,male,7,-1", "n '-1' is negative"),
        ("01001,male,7,2.5", "n '2.5' is not a whole number"),
        ("01001,male,7,inf", "n 'inf' is not a number"),
        ("01001,male,7,1.000", "n '1.000' is ambiguous"),
        ('01001,male,7,"1,234"', "n '1,234' is ambiguous"),
        ("01001,male,7,1.23E+06", "n .* may have lost digits"),
        (f"01001,male,7,{2**64 + 1}", "n .* is over the limit"),
        (f"01001,male,7,{limits.POPULATION}", "here the counts pass the limit"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(country, row, problem):
    with pytest.raises(UserError, match=f"counts.csv, line 5: {problem}"):
        country.counted(COUNTS + row)


def test_a_part_that_is_too_long_cannot_spill_into_the_next(country):
    with pytest.raises(UserError, match="line 2: a '110' does not have the 2 characters"):
        country.counted("a,b,sex,age,n\n110,01,male,7,1\n", input__area={"a": 2, "b": 3})


def test_zeros_are_not_guessed_where_ids_vary_in_width(country):
    settings = {"areas": "id,place,homes\n07,,1\nE123,,1\n", "geography__levels": {"id": {"column": "id"}}}
    assert country.counted("id,sex,age,n\ne123,male,0,1\n", **settings) == [(1, 0, 1)]
    with pytest.raises(UserError, match="id '7' is not one"):
        country.counted("id,sex,age,n\n7,male,0,1\n", **settings)


def test_labels_that_differ_only_in_case_are_refused(country):
    with pytest.raises(UserError, match=r"line 2: sex 'male' is ambiguous: .*\['male', 'Male'\]"):
        country.counted(attributes__sex=["male", "Male", "female"])


def test_labels_that_differ_only_in_zeros_must_be_written_exactly(country):
    assert country.counted("id,sex,age,n\n01001,1,0,4\n", attributes__sex=["01", "1"]) == [(0, 10, 4)]
    with pytest.raises(UserError, match="sex '001' is ambiguous"):
        country.counted("id,sex,age,n\n01001,001,0,4\n", attributes__sex=["01", "1"])


def test_a_wide_table_gives_the_counts_of_a_long_one(country):
    assert country.counted(WIDE, **BY_SEX) == COUNTED
    wide = {"boys": {"sex": "male", "age": 7}, "babies": {"age": 0, "sex": "female"}}
    table = "id,boys,babies\n01001,3,0\n01002,0,1250\n"
    assert country.counted(table, input__count=None, input__wide=wide) == COUNTED[:2]


@pytest.mark.parametrize("save", [lambda table: table, lambda table: table.to_csv(index=False)])
def test_a_wide_table_may_leave_no_column_unexplained(country, save):
    table = save(frame(WIDE).assign(Other=1))
    with pytest.raises(UserError, match=r"'Other' is not read.*input\.ignore"):
        country.counted(table, **BY_SEX)
    assert country.counted(table, **BY_SEX, input__ignore=["other"]) == COUNTED


@pytest.mark.parametrize(
    ("wide", "problem"),
    [
        ("gender", "unknown attribute 'gender'"),
        ({"male": {"sex": "m"}}, "input.wide.male: unknown value of sex 'm'"),
        ({"male": {"sex": "male"}, "female": {"age": 1}}, "the same attributes"),
        ({"age": {"sex": "male"}}, "'age' is given two meanings"),
        ({"Male": {"sex": "male"}, "male": {"sex": "female"}}, "'Male' and 'male' are the same column"),
    ],
)
def test_a_wide_layout_that_makes_no_sense_is_refused(country, wide, problem):
    with pytest.raises(UserError, match=problem):
        country.counted(WIDE, input__count=None, input__wide=wide)


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the public data sets are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "areas", "people"),
    [
        ("perry-ppmf", 511, 10_588),
        ("cook-pl94", 76_751, 5_194_675),
        ("england-wales-2021", 188_880, 59_597_884),
    ],
)
def test_real_data_has_its_published_size(name, areas, people):
    pipeline = load_pipeline(SHARED_DATA / name / "pipeline.yaml")
    geography = read_geography(pipeline)
    assert len(geography.table) == areas
    assert sum(chunk.counts.sum() for chunk in read_records(pipeline, geography)) == people
