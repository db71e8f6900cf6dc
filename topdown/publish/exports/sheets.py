"""A worksheet written from top to bottom, in which text is only ever text."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from topdown.common.errors import UserError

_LONGEST_TEXT = 32_767
PAGE_WIDTH = 200
"""In characters. Shrunk to one page, a wider sheet would be too small to read."""
_PRINT_SCALE = 56
"""In percent. At this, `PAGE_WIDTH` fits on A4 and on Letter in LibreOffice, with a tenth to spare."""
_UPRIGHT_WIDTH = 120
"""A sheet no wider than this prints upright, which takes fewer pages."""
_PAGE_MARGIN = 0.4
"""In inches."""
_NOTE_WIDTH = 120
_LINE_HEIGHT, _TALLEST_ROW = 15, 409
"""In points. Excel allows no taller row."""
_WARNING = "NOT PRIVATE: made with a seed, and as confidential as the input. Do not publish."
_HEADING = {
    "bold": True,
    "font_color": "white",
    "bg_color": "#1F3864",
    "text_wrap": True,
    "valign": "vcenter",
}
_MARGIN = {"align": "right", "indent": 2, "font_color": "#595959"}
_DECIMAL = {"num_format": "#,##0.00", "align": "right", "indent": 2}
_DECIMAL_MARGIN = {**_MARGIN, "num_format": '"± "#,##0.00'}
_STYLES: dict[str, dict[str, Any]] = {
    "title": {"bold": True, "font_size": 14, "font_color": "#1F3864"},
    "subtitle": {"bold": True, "font_size": 12, "font_color": "#1F3864"},
    "warning": {"bold": True, "font_color": "#C00000"},
    "note": {"italic": True, "font_color": "#595959"},
    "paragraph": {"text_wrap": True, "valign": "top"},
    "link": {"font_color": "#0563C1", "underline": 1, "valign": "top"},
    "heading": {**_HEADING, "align": "right", "indent": 2},  # The filter's button takes the corner.
    "left heading": _HEADING,
    "shared heading": {**_HEADING, "align": "center", "left": 1, "left_color": "white"},
    "text": {"num_format": "@"},
    "number": {"num_format": "#,##0", "align": "right", "indent": 2},
    "decimal": _DECIMAL,
    "sum": _DECIMAL,
    "mean": _DECIMAL,
    "share": {"num_format": "0.00%", "align": "right", "indent": 2},
    "margin": {**_MARGIN, "num_format": '"± "#,##0'},
    "sum margin": _DECIMAL_MARGIN,
    "mean margin": _DECIMAL_MARGIN,
    "share margin": {**_MARGIN, "num_format": '"± "0.00%'},
    "flag": {"num_format": "@", "italic": True, "font_size": 9, "font_color": "#9C5700"},
    "total": {"num_format": "#,##0", "align": "right", "indent": 2, "bold": True},
}


def make_styles(book: Any) -> dict[str, Any]:
    return {name: book.add_format(style) for name, style in _STYLES.items()}


@dataclass(eq=False)
class Sheet:
    """`row` is the next one to be written."""

    sheet: Any
    styles: Mapping[str, Any]
    row: int = 0
    column_widths: Sequence[int] = field(default_factory=list)

    @staticmethod
    def add(book: Any, styles: Mapping[str, Any], name: str, title: str, private: bool) -> "Sheet":
        new = Sheet(book.add_worksheet(name), styles)
        new.sheet.set_margins(left=_PAGE_MARGIN, right=_PAGE_MARGIN)
        new.sheet.hide_gridlines(2)
        new.sheet.set_footer("&L&A&RPage &P of &N")
        if not private:
            new.sheet.set_header(f"&C{_WARNING}")
            new.sheet.set_tab_color("red")
            new.line([_WARNING], "warning")
        new.line([title], "title")
        return new

    def widths(self, *widths: int) -> None:
        """Set the columns' widths, in characters. A sheet that is not very wide prints on one page across."""
        self.column_widths = widths
        for column, width in enumerate(widths):
            self.sheet.set_column(column, column, width)
        if sum(widths) > _UPRIGHT_WIDTH:
            self.sheet.set_landscape()
        if self.fits_across:
            self.sheet.fit_to_pages(1, 0)

    @property
    def fits_across(self) -> bool:
        return sum(self.column_widths) <= PAGE_WIDTH

    def break_pages(self, columns: Sequence[int]) -> None:
        """Begin a printed page at each of these columns."""
        self.sheet.set_print_scale(_PRINT_SCALE)
        self.sheet.set_v_pagebreaks(list(columns))

    def skip(self) -> None:
        self.row += 1

    def cells(self, texts: Sequence[str], style: str, start: int = 0) -> None:
        for column, text in enumerate(texts, start):
            self._text(column, text, self.styles[style])

    def line(self, texts: Sequence[str], style: str, start: int = 0) -> None:
        """Write cells, and go to the next row."""
        if _STYLES[style].get("text_wrap"):
            self._make_room(zip(texts, self.column_widths[start:], strict=False))
        self.cells(texts, style, start)
        self.skip()

    def link(self, name: str) -> None:
        """Begin the row with a link to the sheet of this name."""
        self.sheet.write_url(self.row, 0, f"internal:'{name}'!A1", self.styles["link"], name)

    def spans(self, spans: Sequence[tuple[str, int]]) -> None:
        """A row of headings, each over some number of columns."""
        style = self.styles["shared heading"]
        column = 0
        rooms = []
        for text, width in spans:
            rooms.append((text, sum(self.column_widths[column : column + width])))
            if width > 1:
                self.sheet.merge_range(self.row, column, self.row, column + width - 1, "", style)
            self._text(column, text, style)
            column += width
        self._make_room(rooms)
        self.skip()

    def note(self, text: str) -> None:
        """Text above a table, in lines that are short enough to stay on its first page across."""
        for line in textwrap.wrap(text, _NOTE_WIDTH):
            self.line([line], "note")

    def repeat_headings(self, stubs: int) -> None:
        """Print the rows written so far, and the first `stubs` columns, on every page."""
        self.sheet.repeat_rows(0, self.row - 1)
        if stubs:
            self.sheet.repeat_columns(0, stubs - 1)

    def begin_body(self, stubs: int, columns: int, rows: int) -> None:
        """Keep what is above, and the first `stubs` columns, in view. The last row written gets a filter."""
        self.sheet.freeze_panes(self.row, stubs)
        self.repeat_headings(stubs)
        self.sheet.autofilter(self.row - 1, 0, self.row + rows - 1, columns - 1)
        self.sheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})

    def body(self, rows: Iterable[Sequence[str | float | None]], styles: Sequence[str]) -> None:
        formats = [self.styles[name] for name in styles]
        for values in rows:
            for column, value in enumerate(values):
                if isinstance(value, int | float):
                    self.sheet.write_number(self.row, column, value, formats[column])
                elif value is not None:
                    self._text(column, value, formats[column])
            self.skip()

    def _make_room(self, texts: Iterable[tuple[str, int]]) -> None:
        """Not every spreadsheet makes a row tall enough for wrapped text. Each comes with its width."""
        lines = max(len(textwrap.wrap(text, width - 3)) for text, width in texts)
        self.sheet.set_row(self.row, min(_LINE_HEIGHT * max(lines, 1) + 4, _TALLEST_ROW))

    def _text(self, column: int, text: str, style: Any) -> None:
        if len(text) > _LONGEST_TEXT:
            raise UserError(f"{text[:40]!r}... is longer than the {_LONGEST_TEXT:,} characters of a cell")
        if text.startswith("<r>"):  # XlsxWriter would take it for markup, unless it comes in pieces.
            self.sheet.write_rich_string(self.row, column, "<", "r", text[2:], style)
        elif text:
            self.sheet.write_string(self.row, column, text, style)
        else:
            self.sheet.write_blank(self.row, column, None, style)
