"""Tables for a terminal."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate


def table(
    rows: Iterable[Sequence[object]], headings: Sequence[str] = (), right_from: int | None = None
) -> str:
    """Cells stand as they are written. Columns from number `right_from` on are aligned to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    columns = range(len(cells[0]) if cells else 0)
    sides = ["left" if right_from is None or k < right_from else "right" for k in columns]
    style = "simple" if headings else "plain"
    return tabulate(cells, [*map(printable, headings)], style, disable_numparse=True, colalign=sides)


def printable(text: str) -> str:
    """The text, with no control character left for the terminal to obey."""
    return text if text.isprintable() else repr(text)
