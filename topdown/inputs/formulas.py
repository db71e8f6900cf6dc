"""The cells of an .xlsx sheet that calamine cannot tell from empty ones. openpyxl can, far more slowly."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from topdown.inputs.files import File

NO_VALUE = "\0formula"
"""Stands for a formula that was never calculated. No cell can hold this text."""

_FORMULA_OR_ERROR = re.compile(rb"""<(?:\w+:)?f[ >/]| t=["']e["']""")
_NOT_CALCULATED = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")


def hidden_cells(file: File, sheet: str) -> dict[tuple[int, int], str]:
    """By row and column from zero, each error such as `#N/A`, and `NO_VALUE` where a formula has none."""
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
    placeholders = any(map(_NOT_CALCULATED.search, parts.values())) and not any(
        each.value for each in results
    )
    for at, cell in cells.items():
        # A formula that gave empty text has no value either, but has the type of text.
        if cell.data_type == "n" and (cell.value is None or placeholders):
            hidden[at] = NO_VALUE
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
