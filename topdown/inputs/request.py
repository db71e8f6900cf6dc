"""What is wanted of a table, and where its headings have it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from topdown.common.errors import UserError, unknown
from topdown.inputs.text import fold
from topdown.pipeline.reading import TableFile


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
        if len(headings) == 1 < len(self.wanted) and not self.file.positions:
            hint = f"If it has columns of fixed width, give their characters in {self.key}.positions"
            return f"{problem}. The file has no delimiter, or no header. {hint}"
        return problem


def _positions(headings: Iterable[str]) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for position, heading in enumerate(headings):
        positions[heading].append(position)
    return dict(positions)
