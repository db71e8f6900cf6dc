"""Cells that hold no plain value are never read as blanks."""

import zipfile

import openpyxl
import pytest
import xlsxwriter
from user_files import AREAS, COUNTED, COUNTS

from topdown.common.errors import UserError


def saved(country, text, *merged, **cells):
    book = openpyxl.Workbook()
    for line in text.splitlines():
        book.active.append([value or None for value in line.split(",")])
    for cell, value in cells.items():
        book.active[cell] = value
    for span in merged:
        book.active.merge_cells(span)
    book.save(country.folder / "a.xlsx")
    return country.folder / "a.xlsx"


def with_formula(country, *result):
    with xlsxwriter.Workbook(country.folder / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for number, line in enumerate(AREAS.splitlines()):
            sheet.write_row(number, 0, line.split(","))
        sheet.write_formula("C2", "=Z9", None, *result)
    return country.folder / "a.xlsx"


def places(country, path, **settings):
    return country.geography(path, **settings).table["place"].to_pylist()


def test_an_error_is_refused_as_in_a_text_file_or_declared_to_mean_none(country):
    path = saved(country, AREAS, C2="#N/A")
    with pytest.raises(UserError, match="row 2: place '#N/A' looks like a mark"):
        places(country, path)
    assert places(country, path, geography__none="#N/A") == [None, None, "Bath", "Bath"]


def test_a_formula_is_read_as_its_stored_value(country):
    assert places(country, with_formula(country, "Cray"))[0] == "Cray"
    with pytest.raises(UserError, match="row 2: place '#DIV/0!'"):
        places(country, with_formula(country, "#DIV/0!"))


@pytest.mark.parametrize("save", [with_formula, lambda country: saved(country, AREAS, C2="=Z9")])
def test_a_formula_that_was_never_calculated_is_refused(country, save):
    with pytest.raises(UserError, match="row 2: place is a formula with no stored value"):
        places(country, save(country))


def test_a_last_row_of_such_formulas_is_not_lost(country):
    with pytest.raises(UserError, match="row 5: id is a formula"):
        country.counted(saved(country, COUNTS, A5="=A4", B5="=B4", C5="=C4", D5="=D4"))


def test_faults_in_other_columns_do_not_matter(country):
    assert (
        country.counted(
            saved(country, COUNTS, "E3:E4", E1="note", E2="=Z9", E3="#REF!"), input__ignore="note"
        )
        == COUNTED
    )


def test_a_cell_merged_downward_stands_for_each_row(country):
    assert places(country, saved(country, AREAS, "B2:B3", "C2:C3")) == ["Alton", "Alton", "Bath", "Bath"]


@pytest.mark.parametrize(("span", "name"), [("D2:D3", "homes"), ("B2:C2", "place")])
def test_a_merged_number_and_a_cell_merged_sideways_are_refused(country, span, name):
    with pytest.raises(UserError, match=f"row 2: the cell of {name} is merged"):
        places(country, saved(country, AREAS, span))


def test_merged_titles_headers_and_notes(country):
    text = "Census\nid,male,,female,\n,7,9,7,9\n01001,3,0,0,1\n\nSource: us"
    path = saved(country, text, "A1:E1", "A2:A3", "B2:C2", "D2:E2", "A6:E6")
    layout = {"area": "id", "wide": ["sex", "age"], "header_rows": 2, "skip": {"below": 1}, "path": path}
    assert country.counted(input=layout, attributes__age=[7, 9]) == [(0, 0, 3), (0, 3, 1)]


def open_document(path, text, formula=""):
    def cell(value):
        content = f'office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
        return f"<table:table-cell {content}" if value else f"<table:table-cell {formula}/>"

    rows = "".join(
        f"<table:table-row>{''.join(map(cell, row.split(',')))}</table:table-row>" for row in text.split()
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        table = f'<table:table table:name="areas">{rows}</table:table>'
        archive.writestr("content.xml", f"<office:document-content>{table}</office:document-content>")
    return path


def test_an_empty_cell_of_an_open_document_is_doubted_only_if_it_has_formulas(country):
    path = country.folder / "areas.ods"
    assert country.geography(open_document(path, AREAS)).table["place"].null_count == 1
    open_document(path, AREAS, 'table:formula="of:=NA()"')
    with pytest.raises(UserError, match=r"place is read as empty.*empty_cells to geography.intended"):
        country.geography(path)
    assert country.geography(path, geography__intended="empty_cells").table["place"].null_count == 1
