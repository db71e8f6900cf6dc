"""Tables with a row per smallest area, read whole."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from topdown.common import limits
from topdown.common.arrays import Ints
from topdown.common.errors import UserError
from topdown.geography.tree import Geography
from topdown.inputs.columns import Column
from topdown.inputs.header import Request
from topdown.inputs.ids import AreaIndex, area_column
from topdown.inputs.tables import read_chunks, table_name
from topdown.pipeline.sources import TableSource


@dataclass(frozen=True, eq=False)
class AreaRows:
    """A table's rows: the position of each one's smallest area, and its text in the other columns."""

    areas: Ints
    columns: dict[str, Column]


def read_areas(source: TableSource, columns: Sequence[str], geography: Geography, key: str) -> AreaRows:
    """A user's own list of smallest areas, in the file's order. An area may appear more than once.

    An unknown area is refused. `key` names the table's settings in messages.
    """
    ids, found = read_whole(source, columns, key)
    return AreaRows(AreaIndex(geography.levels[-1].ids).positions(ids), found)


def read_whole(source: TableSource, columns: Sequence[str], key: str) -> tuple[Column, dict[str, Column]]:
    """A table's column of ids, and the other columns by name. It must have a row."""
    wanted = list(dict.fromkeys([*source.area_columns, *columns]))
    request = Request(wanted, key, source.encoding, source.sheet, most_rows=limits.AREAS)
    ids: list[Column] = []
    parts: dict[str, list[Column]] = {name: [] for name in columns}
    for chunk in read_chunks(source.path, request):
        ids.append(area_column(chunk, source.area))
        for name, column in parts.items():
            column.append(chunk.column(name))
    if not ids:
        raise UserError(f"{table_name(source.path, key)}: lists no areas")
    places, starts = [part.place for part in ids], np.cumsum([0, *(len(part.codes) for part in ids)])

    def place(row: int) -> str:
        part = int(np.searchsorted(starts, row, "right")) - 1
        return places[part](row - int(starts[part]))

    return Column.join(ids, place), {name: Column.join(parts.pop(name), place) for name in list(parts)}
