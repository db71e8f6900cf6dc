"""One sheet of a spreadsheet."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from topdown.common.errors import UserError, unknown
from topdown.inputs.columns import float_text
from topdown.inputs.header import TITLE_ROWS, Request, check_title


class Worksheet:
    """The sheet that the request names, or else the only one with the wanted columns."""

    def __init__(self, path: Path, request: Request) -> None:
        sheets = _filled_sheets(path, request.sheet)
        best = {name: request.best_row(list(rows.values())[:TITLE_ROWS]) for name, rows in sheets.items()}
        name = max(best, key=lambda name: best[name][0])
        self._name = f"{path}, sheet {name!r}"
        lines, rows, header = list(sheets[name]), list(sheets[name].values()), best[name][1]
        self.headings = rows[header]
        self.found = request.locate(self.headings, self._at(lines[header]))
        rivals = [other for other in best if best[other][0] == best[name][0]]
        if len(rivals) > 1:
            raise UserError(
                f"{path}: the sheets {rivals} all have the columns; choose with {request.key}.sheet"
            )
        for line, row in zip(lines, rows[:header], strict=False):
            check_title(row, self.found, self._at(line))
        self._lines, self._rows = lines[header + 1 :], rows[header + 1 :]

    def place(self, row: int) -> str:
        return self._at(self._lines[row])

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Every column, as text."""
        if self._rows:
            columns = [pa.array(column, pa.string()) for column in zip(*self._rows, strict=True)]
            yield pa.record_batch(columns, names=self.headings)

    def _at(self, line: int) -> str:
        return f"{self._name}, row {line}"


def _filled_sheets(path: Path, only: str | None) -> dict[str, dict[int, list[str]]]:
    try:
        with CalamineWorkbook.from_path(path) as book:
            if only is not None and only not in book.sheet_names:
                raise UserError(f"{path}: {unknown('sheet', only, book.sheet_names)}")
            names = book.sheet_names if only is None else [only]
            sheets = {name: rows for name in names if (rows := _filled_rows(book.get_sheet_by_name(name)))}
    except CalamineError as error:
        raise UserError(f"{path}: not a readable workbook: {error}") from None
    if not sheets:
        raise UserError(f"{path}: the sheet is empty; it needs at least a header")
    return sheets


def _filled_rows(sheet: CalamineSheet) -> dict[int, list[str]]:
    """The rows that are not blank, by the number that a spreadsheet shows beside them."""
    rows = (
        [float_text(cell) if isinstance(cell, float) else str(cell) for cell in row]
        for row in sheet.to_python(skip_empty_area=False)
    )
    return {number: row for number, row in enumerate(rows, 1) if "".join(row).strip()}
