"""What is wanted of a table, and where its header has it."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, zip_longest
from typing import NamedTuple

import pyarrow as pa

from topdown.common.errors import UserError, unknown
from topdown.reading.formats.text import NOTE, TOTAL, fold, matches
from topdown.reading.sources import TableFile

TITLE_ROWS = 50
"""How far down a file the header is looked for."""


@dataclass(frozen=True, eq=False)
class Request:
    """`key` is the section of the pipeline that `file` is, for messages to point to."""

    file: TableFile = field(default_factory=TableFile)
    columns: Sequence[str] = ()
    key: str = "input"
    optional: Sequence[str] = ()
    """Columns that are read if the table has them."""
    numbers: Sequence[str] = ()
    """The columns that are added up, so that a cell merged over several rows cannot stand for each."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Other headings that a column may have, and the name by which it is wanted."""

    @cached_property
    def wanted(self) -> list[str]:
        return list(dict.fromkeys([*self.columns, *self.file.where]))

    def count_missing(self, headers: Sequence[Sequence[str]]) -> list[int]:
        """How many of the wanted columns each of these headers lacks."""
        wanted = set(fold(self.wanted))
        keys = iter(self._keys([heading for headings in headers for heading in headings]))
        return [len(wanted - set(islice(keys, len(headings)))) for headings in headers]

    def locate(self, headings: Sequence[str], place: str) -> dict[str, int]:
        """The position of each column that is read. An exact heading is preferred to a similar one."""
        exact, similar = _positions(headings), _positions(self._keys(headings))
        found: dict[str, int] = {}
        readers: dict[int, str] = {}
        names = list(dict.fromkeys([*self.wanted, *self.optional]))
        for name, key in zip(names, fold(names), strict=True):
            positions = exact.get(name) or similar.get(key, [])
            if not positions and name in self.wanted:
                raise UserError(f"{place}: {self._absent(name, headings)}")
            if len(positions) > 1:
                hint = f"If the header has several rows, set {self.key}.header_rows"
                hint = hint if name else self._unheaded
                raise UserError(f"{place}: {len(positions)} columns are headed {name!r}. {hint}")
            if positions and name in self.columns and readers.setdefault(positions[0], name) != name:
                raise UserError(f"{place}: {readers[positions[0]]!r} and {name!r} are the same column")
            if positions:
                found[name] = positions[0]
        return found

    def _keys(self, headings: Sequence[str]) -> list[str]:
        respelled = dict(zip(fold([*self.spellings]), fold([*self.spellings.values()]), strict=True))
        return [respelled.get(key, key) for key in fold(headings)]

    def _absent(self, name: str, headings: Sequence[str]) -> str:
        for heading in headings:
            if fold([name])[0] in fold(re.split(r"[,;|\t\\]", heading)):
                return (
                    f"the column {heading!r:.80} packs several columns into one, with another delimiter "
                    "than the rest. Split it, so that each has its own heading"
                )
        problem = unknown("column", name, (heading[:80] for heading in headings if heading))
        if len(headings) == 1 and len(self.wanted) > 1 and not self.file.positions:
            hint = f"If it has columns of fixed width, give their characters in {self.key}.positions"
            return f"{problem}. The file has no delimiter, or no header. {hint}"
        if not all(headings) or self.count_missing([headings]) == [len(self.wanted)]:
            return f"{problem}. {self._unheaded}"
        return problem

    @property
    def _unheaded(self) -> str:
        key = f"{self.key}.headings"
        return f"If there is no header, list all {key}; if some columns have none, set it as in {{2: ward}}"

    def named(self, headings: Sequence[str]) -> list[str]:
        """A header with the file's `headings` in its gaps."""
        given = self.file.headings
        return [own if own.strip() else given.get(number, own) for number, own in enumerate(headings, 1)]


def _positions(headings: Iterable[str]) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for position, heading in enumerate(headings):
        positions[heading].append(position)
    return dict(positions)


class Row(NamedTuple):
    """A row that is not blank. Lines are numbered as an editor shows them, and a value may span several."""

    line: int
    last_line: int
    cells: list[str]
    length: int = 0
    """The characters in a line of a fixed-width file."""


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
        if top and not height:
            names = request.named([""] * len(top[0].cells))
            # Of the parts of a file that was split, the first may have kept the header.
            above = top[0].last_line if fold(top[0].cells) == fold(names) else request.file.skip.above
            return Header(names, request.count_missing([names])[0], top[0].line, above)
        starts = range(len(top) - height + 1 if top else 0)
        texts = [request.named(_joined([row.cells for row in top[at : at + height]])) for at in starts]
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
            if could_be_data(row, found):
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
    for row in skipped:
        cells = pa.array([cell.strip() for cell in row.cells])
        if could_be_data(row, found) and not (matches(cells, TOTAL).any() or matches(cells, NOTE)[0]):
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


def could_be_data(row: Row, found: Mapping[str, int]) -> bool:
    cells = [row.cells[at].strip() if at < len(row.cells) else "" for at in sorted(set(found.values()))]
    return all(cells) and (len(cells) > 1 or bool(re.fullmatch(r"\w*\d", cells[0])))
