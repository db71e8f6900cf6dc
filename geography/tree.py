"""The public tree of areas."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from topdown.geography.ids import Positions, changes, coded, flat, ranked, run_numbers

PIECE = "piece"
"""The column that holds the ids of the pieces."""


class TreeError(ValueError):
    """A table's rows are not the smallest areas of a tree, in the tree's order."""


@dataclass(frozen=True, eq=False)
class Level:
    """The areas of one level. Siblings stand together, so `parents` never decreases.

    `parents[i]` is the position of area `i`'s parent in the level above, and 0 at the top.
    """

    name: str
    ids: pa.Array
    parents: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.parents)


@dataclass(frozen=True, eq=False)
class Geography:
    """The measured tree, and a table with a row per smallest area, in the tree's order.

    The table has a column of ids named after each level, and the other public columns. Where the
    level above the lowest is cut along overlays, that level's `Level` holds the pieces, the table's
    column `piece` holds their ids, and the column named after the level holds the official areas.
    """

    levels: tuple[Level, ...]
    table: pa.Table

    @property
    def aligned(self) -> bool:
        """Whether the level above the lowest is cut into pieces."""
        return PIECE in self.table.column_names

    def ancestors(self, depth: int) -> Positions:
        """The position in `levels[depth]` of each smallest area's ancestor: `(smallest areas,)`."""
        positions = np.arange(len(self.levels[depth]), dtype=np.int32)
        for level in self.levels[depth:][1:]:
            positions = positions[level.parents]
        return positions

    def official(self, depth: int) -> tuple[pa.Array, Positions]:
        """The official ids at a depth, and the position among them of each area of `levels[depth]`."""
        level = self.levels[depth]
        if not (self.aligned and level is self.levels[-2]):
            return level.ids, np.arange(len(level), dtype=np.int32)
        first_children = np.searchsorted(self.levels[-1].parents, np.arange(len(level), dtype=np.int32))
        ids = flat(self.table[level.name].take(first_children)).cast(pa.string())
        first = changes(ids)
        return ids.filter(first), run_numbers(first)

    def areas_of(self, name: str) -> tuple[pa.Array, Positions]:
        """The official ids of a level or an overlay, and the position among them of each smallest area.

        A level's ids are in tree order and an overlay's are sorted. Position -1 means "in none".
        """
        for depth, level in enumerate(self.levels):
            if level.name == name:
                ids, positions = self.official(depth)
                return ids, positions[self.ancestors(depth)]
        return coded(self.table[name])

    def names_of(self, name: str) -> pa.Array | None:
        """The name of each of the areas that `areas_of` lists, or None if they have only their ids."""
        if name_column(name) not in self.table.column_names:
            return None
        ids, positions = self.areas_of(name)
        inside = np.flatnonzero(positions >= 0)
        rows = np.empty(len(ids), np.int64)
        rows[positions[inside]] = inside
        return flat(self.table[name_column(name)].take(rows)).cast(pa.string()).fill_null("")


def name_column(geography: str) -> str:
    """The column that holds the names of a level's or an overlay's areas."""
    return f"{geography}.name"


def from_table(table: pa.Table, levels: Sequence[str], aligned: bool) -> Geography:
    """The tree that a table like `Geography.table` describes. Raises `TreeError` if it describes none."""
    columns = [*levels[:-1], *[PIECE] * aligned, levels[-1]]
    _check_columns(table, columns)
    if aligned != (PIECE in table.column_names) or (aligned and len(levels) < 2):
        raise TreeError(f"the column {PIECE!r} belongs to aligned geographies of two or more levels alone")
    built: list[Level] = []
    starts_measured = starts_above = np.arange(len(table)) == 0
    for column in columns:
        ids, starts = _runs(table, column, lowest=column == levels[-1])
        if (starts_above & ~starts).any():
            row = int(np.argmax(starts_above & ~starts))
            raise TreeError(f"{column} {table[column][row].as_py()!r} has two parents")
        starts_above = starts
        if not (aligned and column == levels[-2]):
            built.append(Level(levels[len(built)], ids, run_numbers(starts_measured)[starts]))
            starts_measured = starts
    return Geography(tuple(built), table)


def _check_columns(table: pa.Table, columns: Sequence[str]) -> None:
    if not len(table):
        raise TreeError("there are no areas")
    for name in columns:
        if table.column_names.count(name) != 1:
            raise TreeError(f"expected one column named {name!r}")
        kind = getattr(table[name].type, "value_type", table[name].type)
        if kind not in (pa.string(), pa.large_string()) or table[name].null_count:
            raise TreeError(f"the column {name!r} must hold a text id in every row")


def _runs(table: pa.Table, column: str, lowest: bool) -> tuple[pa.Array, NDArray[np.bool_]]:
    """The ids of a column in order of appearance, and whether each row is the first of its area."""
    if lowest:
        ids = flat(table[column]).cast(pa.string())
        if len(ranked(ids)[0]) < len(ids):
            raise TreeError(f"a {column} is listed twice")
        return ids, np.ones(len(ids), bool)
    ids, codes = coded(table[column])
    starts = changes(pa.array(codes))
    if starts.sum() > len(ids):
        raise TreeError(f"the rows of one {column} do not stand together")
    return ids.take(codes[starts]), starts
