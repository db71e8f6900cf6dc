"""Each format gives the counts of a clean CSV file, and one that cannot be read is named."""

import bz2
import gzip
import io
import lzma
import tarfile
import tracemalloc
import unicodedata
import zipfile
from datetime import date
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from user_files import AREAS, COUNTED, COUNTS, frame

from topdown.common import limits
from topdown.common.errors import UserError

HEADER, *ROWS = COUNTS.splitlines()


def zipped(**members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def parquet(country, table):
    pq.write_table(table, country.folder / "counts.parquet")
    return country.folder / "counts.parquet"


WRITERS = {
    "a.DTA": lambda table, path: table.to_stata(path, write_index=False),
    "a.sav": pyreadstat.write_sav,
    "a.xpt": pyreadstat.write_xport,
    "a.PARQUET": pd.DataFrame.to_parquet,
    "a.XLSX": lambda table, path: table.to_excel(path, engine="openpyxl"),
    "a.CSV.GZ": lambda table, path: path.write_bytes(gzip.compress(table.to_csv().encode())),
    "a.csv.zst": lambda table, path: path.write_bytes(pa.compress(table.to_csv().encode(), "zstd")),
    "a.csv.bz2": lambda table, path: path.write_bytes(bz2.compress(table.to_csv().encode())),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_is_read_as_it_is_or_from_a_zip_and_named_under_another_suffix(country, name):
    path = country.folder / name
    WRITERS[name](frame(COUNTS), path)
    archive = zipped(**{f"data/{name}": path.read_bytes(), "README.txt": "Hello", "__MACOSX/._a": "?"})
    assert country.counted(path) == country.counted(country.save("a.Zip", archive)) == COUNTED
    with pytest.raises(UserError, match=r"cannot be read|not a readable"):
        country.counted(country.save(name, path.read_bytes()[:60]))


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.csv", zipped(a=COUNTS), "a zip archive or a workbook"),
        ("a.csv", gzip.compress(COUNTS.encode()), "compressed with gzip"),
        ("a.csv.xz", lzma.compress(COUNTS.encode()), "compressed with xz"),
        ("a.json", frame(COUNTS).to_json(orient="records"), "a JSON document"),
        ("a.sas7bdat", COUNTS, "cannot be read as a SAS file"),
        ("a.zip", zipped(a=COUNTS, b=COUNTS), r"one table, but this holds \['a', 'b'\]"),
        ("a.RData", gzip.compress(b"RDX3\n"), "an R data file"),
        ("a.zip", COUNTS, "cannot be read"),
        ("a.tar.gz", gzip.compress(tarfile.TarInfo("a.csv").tobuf()), "a tar archive"),
        ("a.bin", b"\xff\x01" + bytes(20), "nor a format that is read"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_read_is_named_for_what_it_is(country, name, content, problem):
    with pytest.raises(UserError, match=problem):
        country.counted(country.save(name, content))


@pytest.mark.parametrize(
    ("column", "values"),
    [
        (pd.cut([1, 30, 1], [0, 17, 99]), ["(0, 17]", "(17, 99]"]),
        (pd.arrays.IntervalArray.from_tuples([(0, 5), (5, 9), (0, 5)], "left"), ["[0, 5)", "[5, 9)"]),
        (pd.to_datetime(["2021-03-21", "2022-01-01", "2021-03-21"]), ["2021-03-21", "2022-01-01"]),
        ([date(2021, 3, 21), date(2022, 1, 1), date(2021, 3, 21)], ["2021-03-21", "2022-01-01"]),
        (pd.PeriodIndex(["2021Q1", "2021Q2", "2021Q1"], freq="Q"), ["2021Q1", "2021Q2"]),
        ([Decimal("0E-10"), Decimal("1.5000000000"), Decimal("0E-10")], ["0", "1.5"]),
        ([True, False, True], ["True", "False"]),
    ],
    ids=["cut", "intervals", "timestamps", "dates", "periods", "decimals", "booleans"],
)
def test_a_typed_column_is_read_as_it_prints(country, column, values):
    table = frame(COUNTS).assign(sex=column)
    assert country.counted(table, attributes__sex=values) == COUNTED
    if isinstance(column, pd.Categorical):  # pandas writes these as plain intervals or not at all.
        table["sex"] = pd.IntervalIndex(column)
    table.to_parquet(country.folder / "a.parquet")
    assert country.counted(country.folder / "a.parquet", attributes__sex=values) == COUNTED


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 21, reason="this pyarrow cannot write string views")
def test_parquet_as_spark_and_polars_write_it(country):
    table = {
        "id": pa.array(["01001", "01002", "11001"], pa.string_view()),
        "age": pa.array([7, 0, 9], pa.uint8()),
        "n": pa.array([Decimal(3), Decimal(1250), Decimal(2)], pa.decimal128(38, 18)),
        "sex": pa.array([b"male", b"female", b"male"]),
    }
    assert country.counted(parquet(country, pa.table(table))) == COUNTED
    frame(COUNTS).rename(columns=str.upper).to_parquet(country.folder / "parts", partition_cols=["SEX"])
    assert country.counted(country.folder / "parts") == COUNTED


def test_text_is_the_same_in_either_normal_form(country):
    composed, decomposed = "Peñón", unicodedata.normalize("NFD", "Peñón")
    areas = AREAS.replace("01001", decomposed).replace("Bath", composed, 1).replace("Bath", decomposed)
    settings = {
        "geography__levels": {"id": {"column": "id"}},
        "attributes__sex": [decomposed],
        "geography__all_areas": True,
    }
    assert country.counted(f"{HEADER}\n{composed},{composed},7,3", areas, **settings) == [(3, 7, 3)]
    assert country.geography(areas, **settings).areas_of("place")[0].to_pylist() == ["Alton", composed]


def test_padding_with_nuls_makes_no_other_area(country):
    padded = country.geography(AREAS.replace("Bath", "Bath\0\0", 1))
    assert padded.areas_of("place")[0].to_pylist() == ["Alton", "Bath"]


def test_a_quoted_value_may_hold_line_breaks_and_delimiters(country):
    noted = COUNTS.replace("\n", ',"1, High Street,\nAlton, North, 01, UK"\n')
    assert country.counted(noted, input__ignore="*") == COUNTED
    assert (
        country.counted(
            noted.replace("1, High Street,", "Flat 1").replace("UK", "UK, Earth"), input__ignore="*"
        )
        == COUNTED
    )


@pytest.mark.parametrize("second", ['b"', '"b"', "b"])
def test_stray_quotes_that_swallow_rows_are_refused(country, second):
    with pytest.raises(UserError, match="line 2: a quote opens here"):
        country.counted(f'{HEADER},note\n{ROWS[0]},"a\n{ROWS[1]},\n{ROWS[2]},{second}\n')


def test_a_delimiter_may_end_only_the_rows_or_only_the_header(country):
    rows = "".join(f"{row},\n" for row in ROWS)
    assert country.counted(f"{HEADER}\n{rows}") == country.counted(COUNTS.replace("n\n", "n,\n")) == COUNTED
    with pytest.raises(UserError, match="line 5: the value '234' stands under no heading"):
        country.counted(f"{HEADER}\n{rows}01001,male,7,1,234\n")


@pytest.mark.parametrize("start", ["", COUNTS], ids=["first", "later"])
def test_an_endless_line_is_refused_in_bounded_memory(country, start):
    path = country.save("a.csv.gz", gzip.compress(start.encode()) + gzip.compress(b"x" * 2**22) * 500)
    tracemalloc.start()
    with pytest.raises(
        UserError, match=f"line {start.count(chr(10)) + 1}: over the limit of {limits.LINE:,}"
    ):
        country.counted(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * limits.LINE


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
@pytest.mark.parametrize("path", ["all", "all/*.csv"])
def test_a_file_reached_by_two_names_is_refused(country, link, path):
    getattr(country.folder / "all/latest.csv", link)(country.save("all/2021.csv", COUNTS))
    with pytest.raises(UserError, match=r"2021.csv and .*latest.csv are the same file"):
        country.counted(country.folder / path)


def test_a_folder_that_links_to_itself_is_refused(country):
    (country.save("all/a.csv", COUNTS).parent / "again").symlink_to(".")
    with pytest.raises(UserError, match="are the same folder"):
        country.counted(country.folder / "all")


def test_a_32_bit_number_is_the_decimal_that_was_typed(country):
    frame(COUNTS).assign(age=0.7).astype({"age": "float32"}).to_stata(country.folder / "a.dta")
    counted = country.counted(
        country.folder / "a.dta", attributes__age={"breaks": [0, 0.7]}, input__ignore="index"
    )
    assert [cell for _, cell, _ in counted] == [1, 3, 1]
