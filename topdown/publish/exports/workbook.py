"""The published tables as one workbook, with contents, methods and a dictionary. Text is only ever text."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice, pairwise, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pyarrow as pa
import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from topdown.common.errors import UserError
from topdown.publish.exports.files import Destination, distinct, plain_name
from topdown.publish.exports.notes import methods, spoken
from topdown.publish.exports.wide import NOTE, Grid, GridColumn, about_grids, longest, wide_grid
from topdown.publish.figures import population
from topdown.publish.table import PublishedTable
from topdown.release.reader import Release

MOST_CELLS = 50_000_000
MOST_SHEETS = 200
ROWS_PER_SHEET = 1_000_000
"""Rows of areas. With its title and headings, a sheet stays within the 1,048,576 that it can have."""
PAGE_WIDTH = 200
"""In characters. Shrunk to one page, a wider sheet would be too small to read."""

_COLUMNS_PER_SHEET = 16_384
_LONGEST_TEXT = 32_767
_NARROWEST, _WIDEST, _PADDING = 6, 40, 5
"""Of a column, in characters. The padding holds the filter's button."""
_UPRIGHT_WIDTH = 120
"""A sheet no wider than this prints upright, which takes fewer pages. A note is broken into such lines."""
_PRINT_SCALE = 56
"""In percent. At this, `PAGE_WIDTH` fits on A4 and on Letter in LibreOffice, with a tenth to spare."""
_MOST_PAGES_ACROSS = 4
"""A table that would print on more is turned, if its areas then fit side by side on one page."""
_MARGIN_INCHES = 0.4
_LINE_HEIGHT, _TALLEST_ROW = 15, 409
"""In points. Excel allows no taller row."""
_CLOSING = {"Methods": "How the figures were made and protected", "Dictionary": "What each column holds"}
_WARNING = "NOT PRIVATE: made with a seed, and as confidential as the input. Do not publish."
_CAUTION = (
    "Counts include random noise that protects respondents, and small ones are unreliable. See Methods."
)
_BLUE, _GREY = "#1F3864", "#595959"
_HEADING = {"bold": True, "font_color": "white", "bg_color": _BLUE, "text_wrap": True, "valign": "vcenter"}
_RIGHT = {"align": "right", "indent": 2}  # The filter's button takes the corner.
_NUMBERS = {"number": "#,##0", "total": "#,##0", "share": "0.00%"}
_NUMBERS |= dict.fromkeys(["decimal", "sum", "mean"], "#,##0.00")
_STYLES: dict[str, dict[str, Any]] = {
    "title": {"bold": True, "font_size": 14, "font_color": _BLUE},
    "subtitle": {"bold": True, "font_size": 12, "font_color": _BLUE},
    "warning": {"bold": True, "font_color": "#C00000"},
    "note": {"italic": True, "font_color": _GREY},
    "paragraph": {"text_wrap": True, "valign": "top"},
    "link": {"font_color": "#0563C1", "underline": 1, "valign": "top"},
    "heading": _HEADING | _RIGHT,
    "left heading": _HEADING,
    "shared heading": _HEADING | {"align": "center", "left": 1, "left_color": "white"},
    "text": {"num_format": "@"},
    "flag": {"num_format": "@", "italic": True, "font_size": 9, "font_color": "#9C5700"},
}
for _name, _digits in _NUMBERS.items():
    _STYLES[_name] = _RIGHT | {"num_format": _digits, "bold": _name == "total"}
    _STYLES[f"{_name} margin"] = _RIGHT | {"num_format": f'"± "{_digits}', "font_color": _GREY}


class _Page(NamedTuple):
    """A sheet with some `rows` of a table."""

    name: str
    title: str
    grid: Grid
    rows: range


class _Sheet:
    """A worksheet, written from top to bottom. `row` is the next one, and `widths` are in characters."""

    def __init__(self, sheet: Any, styles: Mapping[str, Any], widths: Sequence[int], private: bool) -> None:
        self.sheet = sheet
        self.styles = styles
        self.widths = widths
        self.row = 0
        for column, width in enumerate(widths):
            sheet.set_column(column, column, width)
        if sum(widths) > _UPRIGHT_WIDTH:
            sheet.set_landscape()
        if sum(widths) <= PAGE_WIDTH:
            sheet.fit_to_pages(1, 0)
        sheet.set_margins(left=_MARGIN_INCHES, right=_MARGIN_INCHES)
        sheet.hide_gridlines(2)
        sheet.set_footer("&L&A&RPage &P of &N")
        if not private:
            sheet.set_header(f"&C{_WARNING}")
            sheet.set_tab_color("red")
            self.line([_WARNING], "warning")

    def line(self, texts: Sequence[str] = (), style: str = "text", start: int = 0) -> None:
        """Write cells, and go to the next row."""
        if _STYLES[style].get("text_wrap"):
            self._make_room(zip(texts, self.widths[start:], strict=False))
        for column, text in enumerate(texts, start):
            self.text(column, text, style)
        self.row += 1

    def spans(self, spans: Iterable[tuple[str, int]]) -> None:
        """A row of headings, each over some number of columns."""
        column, rooms = 0, []
        for text, width in spans:
            rooms.append((text, sum(self.widths[column : column + width])))
            if width > 1:
                last = column + width - 1
                self.sheet.merge_range(self.row, column, self.row, last, "", self.styles["shared heading"])
            self.text(column, text, "shared heading")
            column += width
        self._make_room(rooms)
        self.row += 1

    def body(self, rows: Iterable[Sequence[str | float | None]], styles: Sequence[str], stubs: int) -> None:
        """What is above, and the first `stubs` columns, stay in view and are printed on every page."""
        headings = self.row - 1
        self.sheet.freeze_panes(self.row, stubs)
        self.sheet.repeat_rows(0, headings)
        if stubs:
            self.sheet.repeat_columns(0, stubs - 1)
        self.sheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})
        for values in rows:
            for column, value in enumerate(values):
                if isinstance(value, int | float):
                    self.sheet.write_number(self.row, column, value, self.styles[styles[column]])
                elif value is not None:
                    self.text(column, value, styles[column])
            self.row += 1
        self.sheet.autofilter(headings, 0, self.row - 1, len(styles) - 1)

    def text(self, column: int, text: str, style: str) -> None:
        if len(text) > _LONGEST_TEXT:
            raise UserError(f"{text[:40]!r}... is longer than the {_LONGEST_TEXT:,} characters of a cell")
        if text.startswith("<r>"):  # XlsxWriter would take it for markup, unless it comes in pieces.
            self.sheet.write_rich_string(self.row, column, "<", "r", text[2:], self.styles[style])
        elif text:
            self.sheet.write_string(self.row, column, text, self.styles[style])
        else:
            self.sheet.write_blank(self.row, column, None, self.styles[style])

    def _make_room(self, texts: Iterable[tuple[str, int]]) -> None:
        """Not every spreadsheet makes a row tall enough for wrapped text. Each comes with its width."""
        lines = max(len(textwrap.wrap(text, width - 3)) for text, width in texts)
        self.sheet.set_row(self.row, min(_LINE_HEIGHT * max(lines, 1) + 4, _TALLEST_ROW))


def export_xlsx(
    releases: Sequence[Release], tables: Sequence[PublishedTable], destination: Destination
) -> None:
    grids = [wide_grid(table) for table in tables]
    write_workbook(releases, grids, about_grids(tables[0].showing), destination.main("tables.xlsx"))


def write_workbook(releases: Sequence[Release], grids: Sequence[Grid], about: list[str], path: Path) -> None:
    numbers, private = _number_widths(releases), all(each.private for each in releases)
    pages = _paginate([_printable(grid, numbers) for grid in grids])
    name_width = max(12, *(len(page.name) + 2 for page in pages))
    with TemporaryDirectory(dir=path.parent) as scratch:
        book = xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
        book.set_properties({"title": "Tables" if private else "NOT PRIVATE"})
        styles = {name: book.add_format(style) for name, style in _STYLES.items()}

        def sheet(name: str, title: str, *widths: int) -> _Sheet:
            new = _Sheet(book.add_worksheet(name), styles, widths, private)
            new.line([title], "title")
            return new

        _contents(sheet("Contents", "Contents", name_width, 70, 45), pages)
        for name, title, grid, own in pages:
            if own.start == 0:
                rows = _rows(grid)
            widths = [_width(column, numbers) for column in grid.stubs + grid.columns]
            _table(sheet(name, title, *widths), grid, islice(rows, len(own)), _page_breaks(grid, numbers))
        _methods(sheet("Methods", "Methods", 110), releases, about)
        _dictionary(sheet("Dictionary", "Data dictionary", name_width, 40, 90), pages)
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None


def _paginate(grids: Sequence[Grid]) -> list[_Page]:
    counts = [math.ceil(grid.length / ROWS_PER_SHEET) for grid in grids]
    sizes = {
        "cells": (sum(grid.length * len(grid.headings) for grid in grids), MOST_CELLS),
        "sheets of tables": (sum(counts), MOST_SHEETS),
        "columns in one table": (max(len(grid.headings) for grid in grids), _COLUMNS_PER_SHEET),
        "columns in all": (sum(len(grid.headings) for grid in grids), ROWS_PER_SHEET),
    }
    for what, (size, most) in sizes.items():
        if size > most:
            raise UserError(
                f"the workbook would have {size:,} {what}; the limit is {most:,}. Use --format csv, or "
                "name fewer tables and geographies with --tables"
            )
    pages = []
    for grid, count in zip(grids, counts, strict=True):
        for number, start in enumerate(range(0, grid.length, ROWS_PER_SHEET), 1):
            title = f"{grid.title} (part {number} of {count})" if count > 1 else grid.title
            pages.append(_Page(plain_name(grid.name), title, grid, range(start, start + ROWS_PER_SHEET)))
    # Excel keeps the name History for itself.
    names = distinct([page.name for page in pages], ["Contents", *_CLOSING, "History"], most=31)
    return [page._replace(name=name) for page, name in zip(pages, names, strict=True)]


def _rows(grid: Grid) -> Iterator[tuple[Any, ...]]:
    for block in grid.blocks():
        plain = (each.dictionary_decode() if pa.types.is_dictionary(each.type) else each for each in block)
        yield from zip(*(each.to_pylist() for each in plain), strict=True)


def _number_widths(releases: Sequence[Release]) -> dict[str, int]:
    """For each style of number, how long one may be. A column that is too narrow for it would show ###."""
    records = max(map(population, releases))
    sums = [each for release in releases for each in release.pipeline.sums.values()]
    amount = max((float(max(-each.low, each.high)) for each in sums), default=0)
    widths = {"number": len(f"{records:,}"), "total": len(f"{records:,}"), "share": len("100.00%")}
    for style, most in {"decimal": records, "sum": records * amount, "mean": 2 * amount}.items():
        widths[style] = len(f"{-most:,.2f}")
    return widths | {f"{style} margin": len("± ") + width for style, width in widths.items()}


def _width(column: GridColumn, numbers: Mapping[str, int]) -> int:
    """Room for the longest text or number, and for the longest word of the column's heading."""
    words = max(map(len, (column.part or " ".join(column.headings)).split(" ")))
    return min(max(column.width, words, numbers.get(column.style, 0), _NARROWEST), _WIDEST) + _PADDING


def _page_breaks(grid: Grid, numbers: Mapping[str, int]) -> list[int]:
    """The columns that begin a further printed page. A figure is never parted from its margin and flag."""
    room = PAGE_WIDTH - sum(_width(stub, numbers) for stub in grid.stubs)
    starts = [number for number, column in enumerate(grid.columns) if not column.part]
    breaks = []
    used = 0
    for start, stop in pairwise([*starts, len(grid.columns)]):
        needed = sum(_width(column, numbers) for column in grid.columns[start:stop])
        if used and used + needed > room:
            breaks.append(len(grid.stubs) + start)
            used = 0
        used += needed
    return breaks


def _printable(grid: Grid, numbers: Mapping[str, int]) -> Grid:
    """A table of many figures for a few areas would print as a strip along the top of many pages."""
    may_fit = grid.length * (_NARROWEST + _PADDING) < PAGE_WIDTH
    if not may_fit or len(_page_breaks(grid, numbers)) < _MOST_PAGES_ACROSS:
        return grid
    turned = _turned(grid)
    return grid if _page_breaks(turned, numbers) else turned


def _turned(grid: Grid) -> Grid:
    """The same table, with a row for each figure and a column for each area."""
    columns = [column for column in grid.columns if column != NOTE]
    figures = [column for column in columns if not column.part]
    beside = len(columns) // len(figures)  # A figure's columns: its own, and any for its margin and flag.
    labels = [pa.array(own) for own in zip_longest(*(figure.headings for figure in figures))]
    stubs = [
        GridColumn(("entry",), "What the row's figures are of", "text", width=longest(own)) for own in labels
    ]
    notes = list(grid.notes)
    area_columns = []
    body = []
    for row in _rows(grid):
        names = dict(zip((stub.headings[0] for stub in grid.stubs), row, strict=False))
        geography = spoken(names["geography"])
        area = " ".join(filter(None, [names["area"], names.get("name")]))
        headings = (area,) if area == names["geography"] else (geography, area)
        values = row[len(grid.stubs) :]
        for offset, column in enumerate(columns[:beside]):
            meaning = column.meaning if column.part else "The figures of this area"
            style = "number" if column.style == "total" else column.style
            area_columns.append(replace(column, headings=headings, meaning=meaning, style=style))
            body.append(pa.array(values[offset : len(columns) : beside]))
        if grid.columns[-1] == NOTE and values[-1]:
            notes.append(f"{' '.join(headings)}. {values[-1]}.")
    return replace(
        grid,
        notes=notes,
        length=len(figures),
        stubs=stubs,
        columns=area_columns,
        blocks=lambda: iter([labels + body]),
    )


def _table(sheet: _Sheet, grid: Grid, rows: Iterator[tuple[Any, ...]], breaks: list[int]) -> None:
    """Each attribute has a row of headings. A column's own is in the last, under those that it shares.

    In a sheet of several pages across, each figure has all its headings, as a page may begin at any.
    """
    one_page = sum(sheet.widths) <= PAGE_WIDTH
    if not one_page:
        sheet.sheet.set_print_scale(_PRINT_SCALE)
        sheet.sheet.set_v_pagebreaks(breaks)
    for note in [*grid.notes, _CAUTION]:
        for line in textwrap.wrap(note, _UPRIGHT_WIDTH):
            sheet.line([line], "note")
    sheet.line()
    headings, stubs = [column.headings for column in grid.columns], len(grid.stubs)
    for depth in range(1, max(map(len, headings))):
        spans = [("", stubs)]
        for shared, alike in groupby(own[:-1][:depth] if one_page else own for own in headings):
            above = shared if one_page else shared[:-1]
            spans.append((above[depth - 1] if depth <= len(above) else "", len(list(alike))))
        sheet.spans(spans)
    for column, stub in enumerate(grid.stubs):
        sheet.text(column, stub.headings[0].capitalize(), "left heading")
    sheet.line([each.part or each.headings[-1] for each in grid.columns], "heading", start=stubs)
    sheet.body(rows, [column.style for column in grid.stubs + grid.columns], stubs)


def _contents(sheet: _Sheet, pages: Sequence[_Page]) -> None:
    sheet.line([_CAUTION], "note")
    sheet.line()
    sheet.line(["Sheet", "Title", "Geographies"], "left heading")
    sheet.sheet.repeat_rows(0, sheet.row - 1)
    lines = {page.name: [page.title, spoken(", ".join(page.grid.geographies))] for page in pages}
    lines |= {name: [title, ""] for name, title in _CLOSING.items()}
    for name, texts in lines.items():
        sheet.sheet.write_url(sheet.row, 0, f"internal:'{name}'!A1", sheet.styles["link"], name)
        sheet.line(texts, "paragraph", start=1)


def _methods(sheet: _Sheet, releases: Sequence[Release], about: list[str]) -> None:
    for heading, paragraphs in methods(releases, about):
        sheet.line()
        sheet.line([heading], "subtitle")
        for text in paragraphs:
            sheet.line([text], "paragraph")


def _dictionary(sheet: _Sheet, pages: Sequence[_Page]) -> None:
    sheet.line()
    sheet.line(["Sheet", "Column", "Meaning"], "left heading")
    entries = (entry[:3] for page in pages if page.rows.start == 0 for entry in page.grid.entries(page.name))
    sheet.body(entries, ["text"] * 3, stubs=0)
