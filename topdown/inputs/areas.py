"""Tables with a row per smallest area, read whole."""

from collections.abc import Sequence

import numpy as np

from topdown.common import limits
from topdown.common.errors import UserError
from topdown.inputs.columns import Column
from topdown.inputs.ids import area_column
from topdown.inputs.tables import read_table, table_name
from topdown.pipeline.sources import TableSource


def read_whole(
    source: TableSource, columns: Sequence[str], key: str, numbers: Sequence[str] = ()
) -> tuple[Column, dict[str, Column]]:
    """A table's column of ids, and the other columns by name. It must have a row."""
    wanted = list(dict.fromkeys([*source.area_columns, *columns]))
    ids: list[Column] = []
    parts: dict[str, list[Column]] = {name: [] for name in columns}
    rows = 0
    for chunk in read_table(source, wanted, key, numbers=numbers):
        if (rows := rows + len(chunk)) > limits.AREAS:
            raise UserError(f"{table_name(source.path, key)}: over the limit of {limits.AREAS:,} areas")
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
