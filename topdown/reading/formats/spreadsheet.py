"""The sheets of a workbook that hold a table."""

import io
import re
import string
import zipfile
from collections.abc import Iterator
from xml.etree.ElementTree import XML, ParseError, iterparse

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError

from topdown.common.errors import UserError, unknown
from topdown.reading.formats.tables import Batch, File, Header, Request, Row, TitledTable, find_header
from topdown.reading.formats.text import cell_text, float_text, shape

SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_FORMULA = re.compile(rb"<(?:\w+:)?f[ >/]")
_NO_VALUE = "\0formula"
"""Stands for a formula that was never calculated. No cell can hold this text."""
_LAST_ROWS = 50  # Those that the first row of another sheet is compared with.
_DIGITS = 15  # Excel keeps and shows so many.

_Grid = list[list[str]]


def worksheets(file: File, request: Request) -> "list[Worksheet]":
    """The sheets that the request names, or else the only one with the wanted columns."""
    try:
        with CalamineWorkbook.from_object(file.seekable()) as book:
            for stray in (name for name in request.file.sheets if name not in book.sheet_names):
                raise UserError(f"{file}: {unknown('sheet', stray, book.sheet_names)}")
            names, merges = request.file.sheets or book.sheet_names, file.suffix != ".ods"
            sheets = {name: book.get_sheet_by_name(name, load_merged_cells=merges) for name in names}
        return _chosen(file, sheets, request)
    except (CalamineError, ParseError, StopIteration) as error:
        raise UserError(f"{file}: not a readable workbook: {str(error) or 'a part is missing'}") from None


def _chosen(file: File, sheets: dict[str, CalamineSheet], request: Request) -> "list[Worksheet]":
    """A later sheet that has no header goes on under the headings of the one before."""
    key, grids = f"{request.key}.sheet", {name: _grid(sheet) for name, sheet in sheets.items()}
    headers = {name: each for name, grid in grids.items() if (each := find_header(_rows(grid), request))}
    whole = [name for name, header in headers.items() if not header.missing]
    if len(whole) > 1 and not request.file.sheets:
        raise UserError(f"{file}: the sheets {whole} all have the columns; choose with {key}, or list them")
    # If no sheet has them all, the nearest is read, so that a message can name what it lacks.
    nearest = min(headers, key=lambda name: headers[name].missing, default=next(iter(sheets)))
    found: list[Worksheet] = []
    for name in request.file.sheets or [nearest]:
        if name not in headers:
            raise UserError(f"{file}: the sheet {name!r} is empty; it needs at least a header")
        goes_on = found and headers[name].missing == len(request.wanted)
        header = Header(found[-1].headings) if goes_on else headers[name]
        found.append(Worksheet(file, request, sheets[name], grids.pop(name), header))
    for other, grid in grids.items():
        if found[0].goes_on_in(grid):
            raise UserError(
                f"{file}: the rows of the sheet {name!r} seem to go on in {other!r}. List both in {key} or, "
                f"if they do not, only {name!r}"
            )
    if sheets[name].height == (2**16 if file.suffix == ".xls" else 2**20):
        raise UserError(
            f"{file}: the sheet {name!r} is full, so rows may have been cut off. List the sheet where they "
            f"go on in {key}, or save the table from its source as CSV"
        )
    return found


class Worksheet(TitledTable):
    """One sheet. `grid` is the text of its cells."""

    def __init__(self, file: File, request: Request, sheet: CalamineSheet, grid: _Grid, header: Header):
        prefix, width = f"{file}, sheet {sheet.name!r}, row", len(header.headings)
        key = request.key
        super().__init__(request, f"{prefix} {header.line}", header, prefix)
        for cells in grid:  # A sheet that continues another may leave its last columns empty.
            cells.extend([""] * (width - len(cells)))
        for row, column in _uncalculated(file, sheet.name) if file.suffix in (".xlsx", ".xlsm") else ():
            # calamine takes such cells for empty, so they may lie below its last row.
            grid.extend([""] * width for _ in range(row + 1 - len(grid)))
            if column < width:
                grid[row][column] = _NO_VALUE
        self._rows = list(self._body(_rows(grid)))
        self._refuse(
            _NO_VALUE,
            "is a formula with no stored value. Open the workbook in a spreadsheet program, recalculate it "
            "and save it",
        )
        if file.suffix != ".ods":
            for first, last in sheet.merged_cell_ranges:
                self._spread(grid, range(first[0], last[0] + 1), range(first[1], last[1] + 1))
        elif "empty_cells" not in request.file.intended and _may_hide_cells(file):
            self._refuse(
                "",
                "is read as empty. In this format, so is an error such as #N/A, and a merged cell may be. "
                f"Save the workbook as .xlsx or, if such cells are empty, add empty_cells to {key}.intended",
            )

    def place(self, row: int) -> str:
        return self._place(self._rows[row])

    def batches(self) -> Iterator[Batch]:
        yield self._batch(self._rows)

    def goes_on_in(self, grid: _Grid) -> bool:
        """Whether another sheet begins with no header, but with a row like one of this sheet's."""
        first = next(filter(self._could_be_data, _rows(grid)), None)
        if first is None or len(first.cells) > len(self.headings):
            return False
        rows = [first, *self._rows[-_LAST_ROWS:]]
        shapes = [[shape(row.cells[at]) for at in self.found.values()] for row in rows]
        return shapes[0] in shapes[1:]

    def _spread(self, grid: _Grid, rows: range, columns: range) -> None:
        """A cell that is merged down one column stands for each of its rows, unless it is added up."""
        if not self._rows or not self._rows[0].line <= rows.start + 1 <= self._rows[-1].line:
            return
        for name in (name for name, column in self.found.items() if column in columns):
            if self.found[name] > columns.start or (len(rows) > 1 and name in self.request.numbers):
                raise UserError(
                    f"{self._prefix} {rows.start + 1}: the cell of {name} is merged with others, so its "
                    f"value is not known. Unmerge it, or leave out a note with {self.request.key}.skip"
                )
            for cells in grid[rows.start : rows.stop]:
                cells[columns.start] = grid[rows.start][columns.start]

    def _refuse(self, text: str, cause: str) -> None:
        for name, column in self.found.items():
            for row in self._rows:
                if row.cells[column] == text:
                    raise UserError(f"{self._prefix} {row.line}: {name} {cause}")


def _may_hide_cells(file: File) -> bool:
    """Whether an open document may have errors or merged cells, which calamine reads as empty."""
    content = zipfile.Path(file.seekable(), "content.xml").read_bytes()
    return bool(re.search(rb':formula=|value-type="error"|covered-table-cell', content))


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
