"""Finding the wanted columns among a table's headings, which may stand under a title."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from topdown.common.errors import UserError, unknown
from topdown.inputs.columns import fold

TITLE_ROWS = 50
"""How far down a file the header is looked for."""


@dataclass(frozen=True)
class Request:
    """What to read from a table, and how. `key` is the pipeline section that messages point to."""

    columns: Sequence[str]
    key: str
    encoding: str | None = None
    sheet: str | None = None
    others: Sequence[str] | None = None
    """If given, the only other columns that the table may have."""
    most_rows: int | None = None

    def locate(self, headings: Sequence[str], place: str) -> dict[str, int]:
        """The position of each wanted column. An exact heading is preferred to a similar one."""
        exact, similar = _positions(headings), _positions(fold(headings))
        names: dict[int, str] = {}
        for name, key in zip(self.columns, fold(self.columns), strict=True):
            positions = exact.get(name) or similar.get(key)
            if not positions:
                raise UserError(f"{place}: {unknown('column', name, filter(None, headings))}")
            if len(positions) > 1:
                raise UserError(f"{place}: {len(positions)} columns are headed {name!r}")
            if (other := names.setdefault(positions[0], name)) != name:
                raise UserError(f"{place}: {other!r} and {name!r} are the same column")
        return {name: position for position, name in names.items()}

    def ignores(self, heading: str) -> bool:
        """Whether a column that is not wanted may be left unread."""
        return self.others is None or fold([heading])[0] in fold(self.others)

    def unread(self, heading: str, place: str) -> UserError:
        return UserError(
            f"{place}: the column {heading!r} is not read, so anyone counted in it would be lost. "
            f"Declare it, or list it in {self.key}.ignore"
        )

    def best_row(self, rows: Sequence[Sequence[str]]) -> tuple[int, int]:
        """How many wanted columns the likeliest header among the rows names, and which row that is."""
        wanted = set(fold(self.columns))
        cells = iter(fold([cell for row in rows for cell in row]))
        scores = [(len(wanted & set(islice(cells, len(row)))), sum(map(bool, row))) for row in rows]
        whole = [number for number, (score, _) in enumerate(scores) if score == len(wanted)]
        best = whole[0] if whole else max(range(len(rows)), key=scores.__getitem__, default=0)
        return scores[best][0] if rows else 0, best


def _positions(headings: Iterable[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, heading in enumerate(headings):
        positions.setdefault(heading, []).append(position)
    return positions


def check_title(row: Sequence[str], found: Mapping[str, int], place: str) -> None:
    """Refuse a row above the header that could be data, since skipping it would lose it."""
    cells = [row[position].strip() if position < len(row) else "" for position in found.values()]
    if all(cells) and (len(cells) > 1 or re.fullmatch(r"\w*\d", cells[0])):
        raise UserError(f"{place}: this row stands above the header but looks like data; move or delete it")
