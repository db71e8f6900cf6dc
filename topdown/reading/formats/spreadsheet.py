"""The sheets of a workbook that hold a table."""

import io
import re
import string
import zipfile
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import XML, ParseError, iterparse

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError

from topdown.common.errors import UserError, unknown
from topdown.reading.formats.header import (
    TITLE_ROWS,
    Header,
    Request,
    Row,
    columns_of,
    could_be_data,
    note_hint,
    refuse_skipped_data,
)
from topdown.reading.formats.paths import File
from topdown.reading.formats.text import cell_text, float_text, shape

SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_OPEN_XML = {".xlsx", ".xlsm"}
_FORMULA = re.compile(rb"<(?:\w+:)?f[ >/]")
_NO_VALUE = "\0formula"
"""Stands for a formula that was never calculated. No cell can hold this text."""
_DIGITS = 15  # Excel keeps and shows so many.

_Grid = list[list[str]]


def worksheets(file: File, request: Request) -> "list[Worksheet]":
    """The sheets that the request names, or else the only one with the wanted columns.

    A later sheet that has no header goes on under the headings of the one before.
    """
    sheets = _sheets(file, request.file.sheets)
    grids = {name: _grid(sheet) for name, sheet in sheets.items()}
    tables: list[Worksheet] = []
    for name in request.file.sheets or [_choose_sheet(file, grids, request)]:
        header = Header.find(_rows(grids[name]), request)
        if header is None:
            raise UserError(f"{file}: the sheet {name!r} is empty; it needs at least a header")
        if tables and header.missing == len(request.wanted):
            header = Header(tables[-1].headings, missing=0, line=0, last_line=0)
        tables.append(Worksheet(file, request, sheets[name], grids.pop(name), header))
    for other, grid in grids.items():
        if tables[0].goes_on_in(grid):
            raise UserError(
                f"{file}: the rows of the sheet {name!r} seem to go on in {other!r}. List both in "
                f"{request.key}.sheet or, if they do not, only {name!r}"
            )
    if sheets[name].height == (2**16 if file.suffix == ".xls" else 2**20):
        raise UserError(
            f"{file}: the sheet {name!r} is full, so rows may have been cut off. List the sheet where they "
            f"go on in {request.key}.sheet, or save the table from its source as CSV"
        )
    return tables


class Worksheet:
    """One sheet. `grid` is the text of its cells."""

    def __init__(
        self, file: File, request: Request, sheet: CalamineSheet, grid: _Grid, header: Header
    ) -> None:
        self._name = f"{file}, sheet {sheet.name!r}, row"
        self._request = request
        self.headings = header.headings
        self.found = header.locate(request, self._name)
        for cells in grid:  # A sheet that continues another may leave its last columns empty.
            cells.extend([""] * (len(self.headings) - len(cells)))
        if file.suffix in _OPEN_XML:
            try:
                self._mark(grid, _uncalculated(file, sheet.name))
            except (ParseError, StopIteration) as error:
                raise UserError(f"{file}: not a readable workbook: {error!r}") from None
        skipped: list[Row] = []
        self._rows = list(header.body(_rows(grid), request, skipped))
        refuse_skipped_data(skipped, self.found, request, self._name)
        for first, last in () if file.suffix == ".ods" else sheet.merged_cell_ranges:
            self._spread(grid, range(first[0], last[0] + 1), range(first[1], last[1] + 1))
        self._check_values(blanks_sure="empty_cells" in request.file.intended or _blanks_are_empty(file))

    def goes_on_in(self, grid: _Grid) -> bool:
        """Whether another sheet begins with no header, but with a row like one of this sheet's."""
        first = next((row for row in _rows(grid) if could_be_data(row, self.found)), None)
        if first is None or len(first.cells) > len(self.headings):
            return False
        columns = self.found.values()
        shapes = [shape(first.cells[at]) for at in columns]
        return any([shape(row.cells[at]) for at in columns] == shapes for row in self._rows[-TITLE_ROWS:])

    def place(self, row: int) -> str:
        own = self._rows[row]
        return f"{self._name} {own.line}{note_hint(own, len(self.headings), self._request)}"

    def batches(self) -> Iterator[dict[int, pa.Array]]:
        yield columns_of(self._rows, len(self.headings))

    def _mark(self, grid: _Grid, uncalculated: list[tuple[int, int]]) -> None:
        """calamine takes such cells for empty, so they may lie below its last row."""
        for row, column in uncalculated:
            grid.extend([""] * len(self.headings) for _ in range(row + 1 - len(grid)))
            if column < len(self.headings):
                grid[row][column] = _NO_VALUE

    def _spread(self, grid: _Grid, rows: range, columns: range) -> None:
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
        return True
    with zipfile.ZipFile(file.seekable()) as archive:
        return not re.search(rb':formula=|value-type="error"|covered-table-cell', archive.read("content.xml"))


def _sheets(file: File, names: Sequence[str]) -> dict[str, CalamineSheet]:
    merges = file.suffix != ".ods"  # calamine cannot tell them there.
    try:
        with CalamineWorkbook.from_object(file.seekable()) as book:
            if strays := [name for name in names if name not in book.sheet_names]:
                raise UserError(f"{file}: {unknown('sheet', strays[0], book.sheet_names)}")
            names = names or book.sheet_names
            return {name: book.get_sheet_by_name(name, load_merged_cells=merges) for name in names}
    except CalamineError as error:
        raise UserError(f"{file}: not a readable workbook: {error}") from None


def _choose_sheet(file: File, grids: dict[str, _Grid], request: Request) -> str:
    """The one sheet that has the wanted columns or, so that a message can name what it lacks, the nearest."""
    headers = {name: each for name, grid in grids.items() if (each := Header.find(_rows(grid), request))}
    if not headers:
        raise UserError(f"{file}: the sheet is empty; it needs at least a header")
    if len(rivals := [name for name, header in headers.items() if not header.missing]) > 1:
        key = f"{request.key}.sheet"
        raise UserError(
            f"{file}: the sheets {rivals} all have the columns; choose with {key}, or list several"
        )
    return min(headers, key=lambda name: headers[name].missing)


def _grid(sheet: CalamineSheet) -> _Grid:
    return [list(map(_shown, row)) for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)]


def _shown(value: object) -> str:
    if isinstance(value, float) or type(value) is int:
        return float_text(float(f"{value:.{_DIGITS}g}"), exact=10.0**_DIGITS)
    return value.value if isinstance(value, CellError) else cell_text(value)


def _rows(grid: _Grid) -> Iterator[Row]:
    return (Row(number, number, row) for number, row in enumerate(grid, 1) if "".join(row).strip())


def _uncalculated(file: File, sheet: str) -> list[tuple[int, int]]:
    """The row and column, from zero, of each formula with no stored value. calamine does not tell."""
    with zipfile.ZipFile(file.seekable()) as archive:

        def part(ending: str) -> bytes:
            return archive.read(next(name for name in archive.namelist() if name.lower().endswith(ending)))

        book, links = XML(part("/workbook.xml")), XML(part("/workbook.xml.rels"))
        own = next(each for each in book.iterfind(".//{*}sheet") if each.get("name") == sheet)
        link = next(value for key, value in own.items() if key.endswith("}id"))
        target = next(each.attrib["Target"] for each in links if each.get("Id") == link)
        content = part(target.lower().lstrip("./"))
    results = dict(_formulas(content)) if _FORMULA.search(content) else {}
    # XlsxWriter calculates nothing: it stores 0 for every formula, and asks the reader to recalculate.
    asks = any(each.get("fullCalcOnLoad") in ("1", "true") for each in book.iterfind("{*}calcPr"))
    placeholders = asks and set(results.values()) <= {"", "0"}
    return [at for at, result in results.items() if placeholders or not result]


def _formulas(content: bytes) -> Iterator[tuple[tuple[int, int], str]]:
    """The place of each formula in a sheet's XML, and its stored result, unless that is empty text."""
    row = 0
    for _, element in iterparse(io.BytesIO(content)):
        if element.tag.rpartition("}")[2] != "row":
            continue
        row, column = int(element.get("r", row + 1)), 0
        for cell in element:
            letters = cell.get("r", "").rstrip(string.digits)[::-1]
            column = sum((int(each, 36) - 9) * 26**at for at, each in enumerate(letters)) or column + 1
            result, kind = cell.findtext("{*}v") or "", cell.get("t", "n")
            if cell.find("{*}f") is not None and kind != "e" and (result or kind == "n"):
                yield (row - 1, column - 1), result
        element.clear()
