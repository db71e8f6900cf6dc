import openpyxl
import pytest
from exported import make_release, read_csv

from topdown import replicate
from topdown.common.errors import UserError
from topdown.publish.export import export
from topdown.publish.exports import workbook


def book(release, folder, **tables):
    return openpyxl.load_workbook(
        export(release, folder / "t.xlsx", format="xlsx", tables={"tables": tables})
    )


def body(sheet):
    return [list(row) for row in sheet.iter_rows(min_row=int(sheet.freeze_panes[1:]), values_only=True)]


def as_csv(release, folder, settings):
    export(release, folder / "csv", format="csv", tables={"tables": {"t": settings}})
    return read_csv(folder / "csv" / "t.csv").replace({"'=north": "=north", "": None}).to_numpy().tolist()


def test_a_sheet_holds_the_csvs_figures_under_shared_headings(release, tmp_path):
    settings = {"title": "People", "by": ["sex", "band"], "note": "At noon."}
    found = book(release, tmp_path, T1=settings)
    sheet = found["T1"]
    assert found.sheetnames == ["Contents", "T1", "Methods", "Dictionary"]
    assert (sheet["A1"].value, sheet["A2"].value, sheet["E5"].value, sheet["F6"].value) == (
        "People",
        "At noon.",
        "f",
        "young",
    )
    assert {"E5:G5", "H5:J5"} <= set(map(str, sheet.merged_cells.ranges))
    assert body(sheet) == as_csv(release, tmp_path, settings) and "001" in [row[1] for row in body(sheet)]
    assert found["Contents"]["A5"].hyperlink.location == "'T1'!A1"


def test_users_text_stays_text(release, tmp_path):
    texts = {"title": "=SUM(A1)", "note": "{=A1}", "f": "<r><t>x</t></r>", "m": "internal:Methods!A1"}
    settings = {"by": ["sex", "job"], "labels": {"sex": {key: texts.pop(key) for key in "fm"}}, **texts}
    cells = [
        cell for sheet in book(release, tmp_path, t=settings) for row in sheet.iter_rows() for cell in row
    ]
    assert {cell.data_type for cell in cells} == {"s", "n"}
    wanted = {*texts.values(), *settings["labels"]["sex"].values(), "=1+1", "=north"}
    assert wanted <= {cell.value for cell in cells}


def test_a_long_table_goes_on_in_further_sheets(release, tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "ROWS_PER_SHEET", 4)
    found = book(release, tmp_path, t={})
    assert found.sheetnames[1:-2] == ["t", "t (2)", "t (3)"] and "part 3 of 3" in found["t (3)"]["A1"].value
    assert [row for sheet in found.worksheets[1:-2] for row in body(sheet)] == as_csv(release, tmp_path, {})


def test_sheets_get_names_that_a_spreadsheet_accepts(release, tmp_path):
    found = book(release, tmp_path, **{name: {} for name in ("methods", "a/b", "x" * 40, "x" * 41)})
    assert found.sheetnames[1:-2] == ["methods (2)", "a_b", "x" * 31, "x" * 27 + " (2)"]


def test_a_workbook_past_the_limit_is_refused(release, tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "MOST_CELLS", 40)
    with pytest.raises(UserError, match=r"would have 44 cells; the limit is 40\. Use --format csv"):
        book(release, tmp_path, t={})
    assert not list(tmp_path.iterdir())


def test_every_sheet_of_a_seeded_release_is_marked(seeded, tmp_path):
    found = book(seeded, tmp_path, t={})
    assert "medians" in found.sheetnames
    assert all(
        "NOT PRIVATE" in sheet["A1"].value and "NOT PRIVATE" in sheet.oddHeader.center.text for sheet in found
    )


def test_every_printed_page_has_its_headings_and_its_areas(release, tmp_path):
    found = book(release, tmp_path, t={"by": ["sex", "age", "job"]})
    sheet = found["t"]
    assert sheet.print_title_rows == f"$1:${int(sheet.freeze_panes[1:]) - 1}"
    assert sheet.print_title_cols == "$A:$C"
    *_, sexes, ages, _ = sheet.iter_rows(max_row=int(sheet.freeze_panes[1:]) - 1, min_col=5, values_only=True)
    assert set(sexes) == {"f", "m"} and ages.count("age 3") == 8  # It is several pages across.
    assert found["Contents"].print_title_rows and found["Dictionary"].print_title_rows


@pytest.fixture(scope="module")
def replicates(release, tmp_path_factory):
    return replicate(release, tmp_path_factory.mktemp("workbook") / "replicates", runs=2, workers=1)


def with_margins(release, replicates, folder, settings):
    """The table as a sheet, and as a CSV file."""
    options = {"tables": {"tables": {"t": settings}}, "replicates": replicates}
    sheet = openpyxl.load_workbook(export(release, folder / "t.xlsx", format="xlsx", **options))["t"]
    return sheet, read_csv(export(release, folder / "csv", format="csv", **options) / "t.csv")


def test_a_printed_page_never_parts_a_figure_from_its_margin_and_flag(release, replicates, tmp_path):
    sheet, csv = with_margins(release, replicates, tmp_path, {"by": ["sex", "age", "job"]})
    starts = [each.id for each in sheet.col_breaks.brk]
    assert len(starts) > 3 and all("/ flag" in csv.columns[start - 1] for start in starts)
    widths = [each.width for each in sheet.column_dimensions.values() for _ in range(each.min, each.max + 1)]
    for start, stop in zip([3, *starts], [*starts, len(widths)], strict=True):
        assert sum(map(int, widths[:3] + widths[start:stop])) <= workbook.PAGE_WIDTH


@pytest.mark.parametrize("geographies", [["nation"], ["nation", "region"]])
def test_many_figures_for_a_few_areas_run_down_the_page(release, replicates, tmp_path, geographies):
    settings = {"by": ["sex", "age", "job"], "geographies": geographies}
    sheet, csv = with_margins(release, replicates, tmp_path, settings)
    rows = body(sheet)
    assert not sheet.col_breaks.brk and len(rows) == 1 + 2 * (1 + 4 * (1 + 3))
    for row in rows:
        heading = " / ".join(filter(None, row[:3]))
        if "Total" not in row[2:3]:  # That job's CSV heading is numbered, to tell it from the subtotal.
            expected = csv[[heading, f"{heading} / margin", f"{heading} / flag"]].replace({"": None})
            assert row[3:] == expected.to_numpy().ravel().tolist()


def test_a_title_and_the_methods_are_in_the_readers_words(tmp_path):
    recodes = {"age_band": {"of": "age", "groups": {"young": [0, 1], "old": [2, 3]}}}
    queries = {"q_all": [], "q_detail": ["sex", "age"]}
    settings = {"recodes": recodes, "queries": queries, "invariants": {"nation": ["q_all"]}}
    release = make_release(tmp_path / "release", labels={"sex": {"f": "Women"}}, **settings)
    found = book(release, tmp_path, t={"by": ["age_band"], "where": {"sex": ["f"]}})
    assert found["t"]["A1"].value == "Count by age band, where sex is Women"
    methods = " ".join(filter(None, (row[0] for row in found["Methods"].values)))
    assert "the total in the whole territory" in methods
    assert not [name for name in ("q_all", "q_detail", "private: true") if name in methods]
