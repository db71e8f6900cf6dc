"""One sheet of a spreadsheet."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from topdown.common.errors import UserError, unknown
from topdown.inputs.formats.header import Header, Request, Row, columns_of, note_hint, refuse_skipped_data
from topdown.inputs.formats.paths import File
from topdown.inputs.formats.text import cell_text

_NO_VALUE = "\0formula"
"""Stands for a formula that was never calculated. No cell can hold this text."""

_FORMULA_OR_ERROR = re.compile(rb"""<(?:\w+:)?f[ >/]| t=["']e["']""")
_NOT_CALCULATED = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")
SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_OPEN_XML = {".xlsx", ".xlsm"}


class Worksheet:
    """The sheet that the request names, or else the only one with the wanted columns."""

    def __init__(self, file: File, request: Request) -> None:
        sheets = _sheets(file, request.file.sheet)
        grids = {name: _grid(sheet) for name, sheet in sheets.items()}
        name, header = _choose_sheet(file, grids, request)
        grid = grids[name]
        self._name = f"{file}, sheet {name!r}, row"
        self._request = request
        self.headings = header.headings
        self.found = header.locate(request, self._name)
        if file.suffix in _OPEN_XML:
            self._restore(grid, _hidden_cells(file, name))
        skipped: list[Row] = []
        self._rows = list(header.body(_rows(grid), request, skipped))
        refuse_skipped_data(skipped, self.found, request, self._name)
        merged = None if file.suffix == ".ods" else sheets[name].merged_cell_ranges  # calamine cannot tell.
        for first, last in merged or ():
            self._spread(grid, range(first[0], last[0] + 1), range(first[1], last[1] + 1))
        self._check_values(blanks_sure="empty_cells" in request.file.intended or _blanks_are_empty(file))

    def place(self, row: int) -> str:
        own = self._rows[row]
        return f"{self._name} {own.line}{note_hint(own, len(self.headings), self._request)}"

    def batches(self) -> Iterator[dict[int, pa.Array]]:
        yield columns_of(self._rows, len(self.headings))

    def _restore(self, grid: list[list[str]], cells: dict[tuple[int, int], str]) -> None:
        """Put in the cells that calamine took for empty, which may lie below its last row."""
        for (row, column), text in cells.items():
            grid.extend([""] * len(self.headings) for _ in range(row + 1 - len(grid)))
            if column < len(self.headings):
                grid[row][column] = text

    def _spread(self, grid: list[list[str]], rows: range, columns: range) -> None:
        """A cell that is merged down one column stands for each of its rows, unless it is added up."""
        if not self._rows or not self._rows[0].line <= rows.start + 1 <= self._rows[-1].line:
            return
        for name in (name for name, column in self.found.items() if column in columns):
            value = grid[rows.start][columns.start]
            if self.found[name] > columns.start or (len(rows) > 1 and name in self._request.numbers):
                raise UserError(
                    f"{self._name} {rows.start + 1}: the cell of {name} is merged with others, so its value "
                    f"is not known. Unmerge it, or leave out a note with {self._request.key}.skip"
                )
            for cells in grid[rows.start : rows.stop]:
                cells[columns.start] = value

    def _check_values(self, blanks_sure: bool) -> None:
        for name, column in self.found.items():
            texts = [row.cells[column] for row in self._rows]
            if _NO_VALUE in texts:
                raise UserError(
                    f"{self._name} {self._rows[texts.index(_NO_VALUE)].line}: {name} is a formula with no "
                    "stored value. Open the workbook in a spreadsheet program, recalculate it and save it"
                )
            if not blanks_sure and "" in texts:
                raise UserError(
                    f"{self._name} {self._rows[texts.index('')].line}: {name} is read as empty. In this "
                    "format, so is an error such as #N/A, and a merged cell may be. Save the workbook as "
                    f".xlsx or, if such cells are empty, add empty_cells to {self._request.key}.intended"
                )


def _blanks_are_empty(file: File) -> bool:
    """Whether no error or merged cell can lie behind a cell that is read as empty."""
    if file.suffix != ".ods":
        return file.suffix in _OPEN_XML
    with zipfile.ZipFile(file.seekable()) as archive:
        return not re.search(rb':formula=|value-type="error"|covered-table-cell', archive.read("content.xml"))


def _sheets(file: File, only: str | None) -> dict[str, CalamineSheet]:
    try:
        with CalamineWorkbook.from_object(file.seekable()) as book:
            if only is not None and only not in book.sheet_names:
                raise UserError(f"{file}: {unknown('sheet', only, book.sheet_names)}")
            return {name: book.get_sheet_by_name(name) for name in ([only] if only else book.sheet_names)}
    except CalamineError as error:
        raise UserError(f"{file}: not a readable workbook: {error}") from None


def _choose_sheet(file: File, grids: dict[str, list[list[str]]], request: Request) -> tuple[str, Header]:
    """The one sheet that has the wanted columns or, so that a message can name what it lacks, the nearest."""
    headers = {name: each for name, grid in grids.items() if (each := Header.find(_rows(grid), request))}
    if not headers:
        raise UserError(f"{file}: the sheet is empty; it needs at least a header")
    if len(rivals := [name for name, header in headers.items() if not header.missing]) > 1:
        raise UserError(f"{file}: the sheets {rivals} all have the columns; choose with {request.key}.sheet")
    return min(headers.items(), key=lambda item: item[1].missing)


def _grid(sheet: CalamineSheet) -> list[list[str]]:
    return [list(map(cell_text, row)) for row in sheet.to_python(skip_empty_area=False)]


def _rows(grid: list[list[str]]) -> Iterator[Row]:
    return (Row(number, number, row) for number, row in enumerate(grid, 1) if "".join(row).strip())


def _hidden_cells(file: File, sheet: str) -> dict[tuple[int, int], str]:
    """By row and column from zero, each error such as `#N/A`, and `_NO_VALUE` where a formula has none."""
    with zipfile.ZipFile(file.seekable()) as archive:
        parts = {
            name: archive.read(name) for name in archive.namelist() if re.search("work(book|sheets)", name)
        }
    if not any(map(_FORMULA_OR_ERROR.search, parts.values())):
        return {}
    marked = {at for at, cell in _cells(file, sheet, stored=False) if cell.data_type in ("f", "e")}
    cells = {at: cell for at, cell in _cells(file, sheet, stored=True) if at in marked}
    hidden = {at: str(cell.value) for at, cell in cells.items() if cell.data_type == "e"}
    # XlsxWriter calculates nothing: it stores 0 for every formula, and asks the reader to recalculate.
    results = [cell for at, cell in cells.items() if at not in hidden]
    asks = any(map(_NOT_CALCULATED.search, parts.values()))
    placeholders = asks and not any(each.value for each in results)
    for at, cell in cells.items():
        # A formula that gave empty text has no value either, but has the type of text.
        if cell.data_type == "n" and (cell.value is None or placeholders):
            hidden[at] = _NO_VALUE
    return hidden


def _cells(file: File, sheet: str, stored: bool) -> Iterator[tuple[tuple[int, int], Any]]:
    """With `stored`, a formula's cell holds its result."""
    import openpyxl  # It takes a third of a second to load, and most runs never need it.

    with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
        book = openpyxl.load_workbook(file.seekable(), read_only=True, data_only=stored)
        with closing(book):
            cells: Any = book[sheet]
            cells.reset_dimensions()  # Some programs state them wrongly.
            for row, own in enumerate(cells.iter_rows()):
                yield from (((row, column), cell) for column, cell in enumerate(own))
