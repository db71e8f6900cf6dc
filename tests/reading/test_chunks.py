"""Files as people save them give the counts of a clean file, or a message with the true line."""

import gzip
from decimal import Decimal

import openpyxl
import pandas as pd
import pytest
from user_files import COUNTED, COUNTS, frame

from topdown.common.errors import UserError
from topdown.reading.formats import plain, typed

HEADER, *ROWS = COUNTS.splitlines()


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


SHEET = [["Census"], [], HEADER.split(","), *frame(COUNTS).to_numpy().tolist()]
SAVED = {
    "semicolons": COUNTS.replace(",", ";"),
    "tabs": COUNTS.replace(",", "\t"),
    "pipes": COUNTS.replace(",", "|"),
    "byte-order mark": "\ufeff" + COUNTS.replace("id", '"id"'),
    "CRLF": COUNTS.replace("\n", "\r\n"),
    "CR": COUNTS.replace("\n", "\r"),
    "title": '\n"Census, by\nblock",,,\r\n\r\nsep=,\n' + COUNTS,
    "blank rows": COUNTS.replace("\n", '\n\n,,,\n  \n,\n"", ,,\n'),
    "spaces and case": COUNTS.upper().replace(",", " ,\u00a0"),
    "decimals": COUNTS.replace(",3\n", ",3.0\n").replace(",7,", ",7.00,").replace("11001", "11001.0"),
    "decimal commas": COUNTS.replace(",", ";").replace(";3\n", ";3,0\n"),
    "spaced thousands": COUNTS.replace("1250", "1\u202f250"),
    "zeros": COUNTS.replace(",7,", ",07,").replace("\n0", "\n"),
    "notes": COUNTS.replace("\n", ',"two\nlines"\n'),
    "trailing delimiters": COUNTS.replace("\n", ",,\n"),
    "a long value": COUNTS.replace("\n", f",{'x' * 140_000}\n"),
    "no final newline": COUNTS.strip(),
    "integers": frame(COUNTS),
    "floats": frame(COUNTS, dtype={"id": float, "age": float, "n": "float32"}),
    "categories": frame(COUNTS, dtype="category"),
    "mixed objects": frame(COUNTS).assign(age=[7.0, "0", 9], n=[Decimal("3.000"), Decimal(1250), Decimal(2)]),
    "index": frame(COUNTS).set_index(["id", "sex"]),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_form_gives_the_clean_counts(country, form):
    assert (
        country.counted(SAVED[form], input__ignore="*" if form in ("notes", "a long value") else None)
        == COUNTED
    )


def test_gzip_is_read_and_refused_when_cut_short(country):
    packed = gzip.compress(COUNTS.encode())
    assert country.counted(country.save("counts.csv.gz", packed)) == COUNTED
    with pytest.raises(UserError, match="cannot be read"):
        country.counted(country.save("counts.csv.gz", packed[:-12]))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_is_a_setting_and_a_wrong_one_is_named(country, encoding):
    saved, labels = COUNTS.replace("female", "féminin").encode(encoding), ["male", "féminin"]
    assert country.counted(saved, attributes__sex=labels, input__encoding=encoding) == COUNTED
    with pytest.raises(UserError, match=r"not utf-8 text\. Set input\.encoding"):
        country.counted(saved, attributes__sex=labels)
    with pytest.raises(UserError, match=rf"{encoding}.*input\.encoding"):
        country.counted(COUNTS.replace("female", "féminin"), attributes__sex=labels, input__encoding=encoding)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (b"01001,male,77,1,", "unknown value of age '77'"),
        (b"01001,male,7", "the header has 5 columns but this row has 3"),
        (b"01001,male,7,1,234,", "the header has 5 columns but this row has 6"),
        (b",,,,a note", "id is missing"),
        (b'01001,male,7,1,"open\n01001,male,7,1,', "a quote opens here"),
        (b'01001,"male,7,1,\n01001,male,7,1,', "a quote opens here"),
        (b"01001,m\xe2le,7,1,", "this is not utf-8 text"),
    ],
)
def test_lines_are_true_past_titles_blank_rows_long_values_and_chunks(country, monkeypatch, row, problem):
    monkeypatch.setattr(plain, "_BLOCK_BYTES", 256)
    above = f"Title\n\n{HEADER},note\n" + '01001,male,7,1,"a\nb"\n\n,,,,\n \n' * 60
    with pytest.raises(UserError, match=f"counts.csv, line 304: {problem}"):
        country.counted(above.encode() + row + b"\n", input__ignore="note")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "is the file empty"),
        (f"{ROWS[0]}\n{COUNTS}", "line 1: this row stands above the header"),
        (COUNTS + COUNTS, "line 5: id 'id' is not one of"),
        ("Title\n" + COUNTS.replace("age", "ages"), "line 2: unknown column 'age'; did you mean 'ages'"),
        ("id,sex,age,n,n\n", "2 columns are headed 'n'"),
    ],
)
def test_a_doubtful_header_is_refused(country, text, problem):
    with pytest.raises(UserError, match=problem):
        country.counted(text)


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns(country):
    assert country.counted(workbook(country.folder / "a.xlsx", notes=[["about"]], data=SHEET)) == COUNTED


def test_rival_sheets_need_the_setting_and_rows_keep_their_numbers(country):
    path = workbook(country.folder / "a.xlsx", good=SHEET, bad=[[], *SHEET, [], [1001, "male", 7, 1.234]])
    assert country.counted(path, input__sheet="good") == COUNTED
    for sheet, problem in [
        (None, "choose with input.sheet"),
        ("bad", "sheet 'bad', row 9: n .* is not a whole number"),
        ("god", "did you mean 'good'"),
    ]:
        with pytest.raises(UserError, match=problem):
            country.counted(path, input__sheet=sheet)


@pytest.mark.parametrize("name", ["counts.xlsx", "counts.parquet"])
def test_a_file_that_is_not_what_its_name_says_is_refused(country, name):
    with pytest.raises(UserError, match=name):
        country.counted(country.save(name, COUNTS))


def test_folders_and_globs_add_up_their_files(country):
    for number, row in enumerate(ROWS):
        country.save(f"[2021]/part{number}/rows.csv", f"{HEADER}\n{row}\n")
    country.save("[2021]/_SUCCESS", "")
    country.save("[2021]/.backup0/rows.csv", COUNTS)
    assert country.counted(country.folder / "[2021]") == COUNTED
    assert country.counted(country.folder / "[2021]/*[01]/*.csv") == COUNTED[:2]
    assert country.counted(country.folder / "[2021]/**") == COUNTED


def test_partitioned_parquet_takes_columns_from_its_folders(country):
    frame(COUNTS).to_parquet(country.folder / "parts", partition_cols=["sex"])
    assert country.counted(country.folder / "parts") == COUNTED


@pytest.mark.parametrize("name", ["absent.csv", "*.parquet", "empty"])
def test_a_path_that_matches_nothing_is_refused(country, name):
    (country.folder / "empty").mkdir()
    with pytest.raises(UserError, match=r"no such file|holds no files"):
        country.counted(country.folder / name)


@pytest.mark.parametrize("column", ["id", "sex", "age", "n"])
def test_typed_tables_name_the_row_of_a_null(country, monkeypatch, column):
    monkeypatch.setattr(typed, "_BATCH_ROWS", 2)
    counts = pd.concat([frame(COUNTS), frame(COUNTS).drop(columns=column)])
    counts.to_parquet(country.folder / "counts.parquet")
    for table, place in [
        (counts, r"iloc\[3\]"),
        (country.folder / "counts.parquet", "row 4"),
        (counts.assign(**{column: None}), r"iloc\[0\]"),
    ]:
        with pytest.raises(UserError, match=f"{place}: {column} is missing"):
            country.counted(table)
