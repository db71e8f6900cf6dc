"""A table among rows of text, which may also hold a title, a header of several rows, and notes."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import NamedTuple

import pyarrow as pa

from topdown.common.errors import UserError
from topdown.inputs.request import Request
from topdown.inputs.text import NOTE, TOTAL, matches

TITLE_ROWS = 50
"""How far down a file the header is looked for."""


class Row(NamedTuple):
    """A row that is not blank. Lines are numbered as an editor shows them, and a value may span several."""

    line: int
    last_line: int
    cells: list[str]


@dataclass(frozen=True)
class Header:
    """`missing` of the wanted columns are not among the `headings`. `title` is the rows above them."""

    headings: list[str]
    missing: int
    line: int
    last_line: int
    title: Sequence[Row] = ()

    @staticmethod
    def find(rows: Iterable[Row], request: Request) -> "Header | None":
        """The first header that has all the wanted columns, or else the likeliest."""
        height = request.file.header_rows
        top = list(islice((row for row in rows if row.line > request.file.skip.above), TITLE_ROWS))
        starts = range(len(top) - height + 1)
        texts = [_joined([row.cells for row in top[start : start + height]]) for start in starts]
        headers = [
            Header(texts[start], missing, top[start].line, top[start + height - 1].last_line, top[:start])
            for start, missing in enumerate(request.count_missing(texts))
        ]
        likeliest = min(
            headers, key=lambda each: (each.missing, -sum(map(bool, each.headings))), default=None
        )
        return next((each for each in headers if not each.missing), likeliest)

    def locate(self, request: Request, name: str, note: str = "") -> dict[str, int]:
        """The position of each column that is read. Rows are called `name` and their number.

        A row above the header that could be data is refused, since skipping it would lose it.
        """
        found = request.locate(self.headings, f"{name} {self.line}{note}")
        for row in self.title:
            if _could_be_data(row, found):
                raise UserError(
                    f"{name} {row.line}: this row stands above the header but looks like data. "
                    f"If it is not, set {request.key}.skip.above or {request.key}.header_rows"
                )
        return found

    def body(self, rows: Iterable[Row], request: Request, skipped: list[Row] | None = None) -> Iterator[Row]:
        """The table's own rows. Those that `skip.below` leaves out are added to `skipped`."""
        skip, held = request.file.skip, deque[Row]()
        for row in rows:
            if row.line > self.last_line + skip.after_header:
                held.append(row)
            while held and row.last_line - held[0].last_line >= skip.below:
                yield held.popleft()
        if skipped is not None:
            skipped.extend(held)


def refuse_skipped_data(
    skipped: Iterable[Row], found: Mapping[str, int], request: Request, name: str
) -> None:
    """One line too many in `skip.below` would lose a row."""
    if "skipped_rows" in request.file.intended:
        return
    for row in (row for row in skipped if _could_be_data(row, found)):
        cells = pa.array([cell.strip() for cell in row.cells])
        if not (matches(cells, TOTAL).any() or matches(cells, NOTE)[0]):
            raise UserError(
                f"{name} {row.line}: {request.key}.skip.below leaves out this row, which looks like data: "
                f"{row.cells!r:.80}. If that is meant, add skipped_rows to {request.key}.intended"
            )


def note_hint(row: Row, width: int, request: Request) -> str:
    """Words to follow the place of a faulty row, if it is only some text in the first of several columns."""
    alone = width > 1 and not "".join(row.cells[1:]).strip() and re.search(r"\s|[^\w.-]|__", row.cells[0])
    return f" (this looks like a note, which {request.key}.skip can leave out)" if alone else ""


def columns_of(rows: Sequence[Row], width: int) -> dict[int, pa.Array]:
    """The rows' text, by the position of the column."""
    return {at: pa.array([row.cells[at] for row in rows], pa.string()) for at in range(width)}


def _joined(rows: Sequence[Sequence[str]]) -> list[str]:
    """Each column's headings from the top down. A heading above others also covers the gap to its right."""
    if len(rows) == 1:
        return list(rows[0])
    headings: list[str] = []
    left: list[str] = []
    for column in zip_longest(*rows, fillvalue=""):
        cells = [cell.strip() for cell in column]
        first = next((depth for depth, cell in enumerate(cells) if cell), 0)
        if any(left[first:]):
            cells[:first] = left[:first]
        headings.append(" ".join(filter(None, cells)))
        left = cells
    return headings


def _could_be_data(row: Row, found: Mapping[str, int]) -> bool:
    cells = [row.cells[at].strip() if at < len(row.cells) else "" for at in sorted(set(found.values()))]
    return all(cells) and (len(cells) > 1 or bool(re.fullmatch(r"\w*\d", cells[0])))
