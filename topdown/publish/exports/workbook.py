"""The published tables as one workbook, with its contents, methods and dictionary."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from topdown.common.errors import UserError
from topdown.publish.exports.files import Destination, distinct, plain_name
from topdown.publish.exports.notes import methods, spoken
from topdown.publish.exports.sheets import PAGE_WIDTH, Sheet, make_styles
from topdown.publish.exports.wide import NOTE, Grid, GridColumn, about_grids, longest, wide_grid
from topdown.publish.figures import population
from topdown.publish.table import PublishedTable
from topdown.release.reader import Release

MOST_CELLS = 50_000_000
MOST_SHEETS = 200
ROWS_PER_SHEET = 1_000_000
"""Rows of areas. With its title and headings, a sheet stays within the 1,048,576 that it can have."""

_COLUMNS_PER_SHEET = 16_384
_NARROWEST, _WIDEST, _PADDING = 6, 40, 5
"""Of a column, in characters. The padding holds the filter's button."""
_MOST_PAGES_ACROSS = 4
"""A table that would print on more is turned, if its areas then fit side by side on one page."""
_OWN_SHEETS = ("Contents", "Methods", "Dictionary")
_CAUTION = (
    "Counts include random noise that protects respondents, and small ones are unreliable. See Methods."
)


@dataclass(frozen=True, eq=False)
class _Page:
    """Sheet `number` of the `count` that a table fills."""

    name: str
    grid: Grid
    number: int
    count: int

    @property
    def title(self) -> str:
        return self.grid.title + (f" (part {self.number + 1} of {self.count})" if self.count > 1 else "")

    def __len__(self) -> int:
        return min(ROWS_PER_SHEET, self.grid.length - self.number * ROWS_PER_SHEET)


def export_xlsx(
    releases: Sequence[Release], tables: Sequence[PublishedTable], destination: Destination
) -> None:
    grids = [wide_grid(table) for table in tables]
    write_workbook(releases, grids, about_grids(tables[0].showing), destination.main("tables.xlsx"))


def write_workbook(releases: Sequence[Release], grids: Sequence[Grid], about: list[str], path: Path) -> None:
    numbers, private = _number_widths(releases), all(each.private for each in releases)
    pages = _paginate([_printable(grid, numbers) for grid in grids])
    with TemporaryDirectory(dir=path.parent) as scratch:
        book = xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
        book.set_properties({"title": "Tables" if private else "NOT PRIVATE"})
        styles = make_styles(book)

        def sheet(name: str, title: str) -> Sheet:
            return Sheet.add(book, styles, name, title, private)

        _contents(sheet("Contents", "Contents"), pages)
        for page in pages:
            if page.number == 0:
                rows = _rows(page.grid)
            _table(sheet(page.name, page.title), page, islice(rows, len(page)), numbers)
        _methods(sheet("Methods", "Methods"), releases, about)
        _dictionary(sheet("Dictionary", "Data dictionary"), pages)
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
    parts = [(grid, k, count) for grid, count in zip(grids, counts, strict=True) for k in range(count)]
    # Excel keeps the name History for itself.
    names = distinct([plain_name(grid.name) for grid, _, _ in parts], [*_OWN_SHEETS, "History"], most=31)
    return [_Page(name, *part) for name, part in zip(names, parts, strict=True)]


def _rows(grid: Grid) -> Iterator[tuple[Any, ...]]:
    for block in grid.blocks():
        plain = (each.dictionary_decode() if pa.types.is_dictionary(each.type) else each for each in block)
        yield from zip(*(each.to_pylist() for each in plain), strict=True)


def _contents(sheet: Sheet, pages: Sequence[_Page]) -> None:
    sheet.widths(max(12, *(len(page.name) + 2 for page in pages)), 70, 45)
    sheet.line([_CAUTION], "note")
    sheet.skip()
    sheet.line(["Sheet", "Title", "Geographies"], "left heading")
    sheet.repeat_headings(0)
    lines = [(page.name, page.title, spoken(", ".join(page.grid.geographies))) for page in pages]
    lines += [
        ("Methods", "How the figures were made and protected", ""),
        ("Dictionary", "What each column holds", ""),
    ]
    for line in lines:
        sheet.link(line[0])
        sheet.line(line[1:], "paragraph", start=1)


def _number_widths(releases: Sequence[Release]) -> dict[str, int]:
    """For each style of number, how long one may be. A column that is too narrow for it would show ###."""
    records = max(map(population, releases))
    sums = [each for release in releases for each in release.pipeline.sums.values()]
    amount = max((float(max(-each.low, each.high)) for each in sums), default=0)
    longest_numbers = {
        "number": f"{records:,}",
        "total": f"{records:,}",
        "margin": f"± {records:,}",
        "decimal": f"{-records:,.2f}",
        "share margin": "± 100.00%",
        "sum": f"{-records * amount:,.2f}",
        "sum margin": f"± {records * amount:,.2f}",
        "mean": f"{-amount:,.2f}",
        "mean margin": f"± {2 * amount:,.2f}",
    }
    return {style: len(text) for style, text in longest_numbers.items()}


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


def _table(sheet: Sheet, page: _Page, rows: Iterator[tuple[Any, ...]], numbers: Mapping[str, int]) -> None:
    grid = page.grid
    columns = grid.stubs + grid.columns
    sheet.widths(*(_width(column, numbers) for column in columns))
    if not sheet.fits_across:
        sheet.break_pages(_page_breaks(grid, numbers))
    for text in [*grid.notes, _CAUTION]:
        sheet.note(text)
    sheet.skip()
    _headings(sheet, grid)
    sheet.begin_body(len(grid.stubs), len(columns), len(page))
    sheet.body(rows, [column.style for column in columns])


def _headings(sheet: Sheet, grid: Grid) -> None:
    """A row for each attribute. A column's own heading is in the last, under those that it shares.

    A page break may fall anywhere in a sheet of several pages across. There each figure has all its headings.
    """
    depth = max(len(column.headings) for column in grid.columns)
    stubs = len(grid.stubs)
    for row in range(depth - 1):
        spans = [("", stubs)]
        previous = None
        for column in grid.columns:
            shared = column.headings[:-1]
            text = shared[row] if row < len(shared) else ""
            span = shared[: row + 1] if sheet.fits_across else column.headings
            if span == previous:
                spans[-1] = (text, spans[-1][1] + 1)
            else:
                spans.append((text, 1))
            previous = span
        sheet.spans(spans)
    sheet.cells([each.headings[0].capitalize() for each in grid.stubs], "left heading")
    sheet.line([each.part or each.headings[-1] for each in grid.columns], "heading", start=stubs)


def _methods(sheet: Sheet, releases: Sequence[Release], about: list[str]) -> None:
    sheet.widths(110)
    for heading, paragraphs in methods(releases, about):
        sheet.skip()
        sheet.line([heading], "subtitle")
        for text in paragraphs:
            sheet.line([text], "paragraph")


def _dictionary(sheet: Sheet, pages: Sequence[_Page]) -> None:
    entries = [entry[:3] for page in pages if page.number == 0 for entry in page.grid.entries(page.name)]
    sheet.widths(max(12, *(len(page.name) + 2 for page in pages)), 40, 90)
    sheet.skip()
    sheet.line(["Sheet", "Column", "Meaning"], "left heading")
    sheet.begin_body(0, 3, len(entries))
    sheet.body(entries, ["text"] * 3)
