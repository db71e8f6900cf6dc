"""The public tree of areas, and columns of ids as integer codes, so that the rest is arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.sparse import csr_array

from topdown.common.arrays import Ints, run_starts

Positions = NDArray[np.int32]


def flat(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The column in one piece, copied only if it was in several."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def changes(values: pa.Array) -> NDArray[np.bool_]:
    """Whether each value starts a run of equal ones."""
    first = np.ones(len(values), bool)
    first[1:] = pc.not_equal(values[1:], values[:-1]).fill_null(True).to_numpy(zero_copy_only=False)
    return first


def run_numbers(first: NDArray[np.bool_]) -> Positions:
    """The run that each row lies in, given the rows that start one."""
    return np.cumsum(first, dtype=np.int32) - np.int32(1)


def ranked(texts: pa.Array) -> tuple[pa.Array, Positions]:
    """The distinct texts in byte order, and the position of each of `texts` among them."""
    if pc.all(pc.less(texts[:-1], texts[1:]), min_count=0).as_py():
        return texts, np.arange(len(texts), dtype=np.int32)
    order = _sort_order(texts)
    texts = texts.take(order)
    first = changes(texts)
    ranks = np.empty(len(texts), np.int32)
    ranks[order] = run_numbers(first)
    return texts if first.all() else texts.filter(first), ranks


def _sort_order(texts: pa.Array) -> NDArray[Any]:
    shortest, longest = pc.min_max(pc.binary_length(texts)).as_py().values()
    if shortest == longest <= 18 and pc.all(pc.ascii_is_decimal(texts)).as_py():
        return np.argsort(texts.cast(pa.int64()).to_numpy())  # The same order, several times sooner.
    return np.asarray(pc.sort_indices(texts))


def coded(column: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, Positions]:
    """The distinct ids that occur, in byte order, and each row's position among them, or -1 for a null."""
    encoded = flat(pc.dictionary_encode(column))
    codes = encoded.indices.cast(pa.int32()).fill_null(-1).to_numpy()
    used = np.zeros(len(encoded.dictionary) + 1, bool)
    used[codes] = True
    used[-1] = False
    positions = np.full(len(used), -1, np.int32)
    ids, positions[used] = ranked(encoded.dictionary.filter(used[:-1]).cast(pa.string()))
    return ids, positions[codes]


def as_column(ids: pa.Array, positions: Positions) -> pa.Array:
    """The inverse of `coded`, dictionary-encoded."""
    absent = positions < 0
    return pa.DictionaryArray.from_arrays(pa.array(positions, mask=absent if absent.any() else None), ids)


PIECE = "piece"
"""The column that holds the ids of the pieces of the level above the lowest."""
FURTHER = "+"
"""It joins the two parts of a further level's name, such as `tract+place`. No declared level can have it."""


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

    The table has a column of ids named after each level, and the other public columns. Where a level is
    cut in place, its `Level` holds the pieces, their ids are in the column that `piece_column` names,
    and the column named after the level holds the official areas. A further level's are its pieces.
    """

    levels: tuple[Level, ...]
    table: pa.Table

    @property
    def declared(self) -> list[str]:
        """The names of the levels that are published, which leaves out the further ones."""
        return [level.name for level in self.levels if FURTHER not in level.name]

    def is_cut(self, depth: int) -> bool:
        """Whether the level at a depth is measured in pieces, in place of its official areas."""
        return piece_column([level.name for level in self.levels], depth) in self.table.column_names

    def ancestors(self, depth: int) -> Positions:
        """The position in `levels[depth]` of each smallest area's ancestor: `(smallest areas,)`."""
        positions = np.arange(len(self.levels[depth]), dtype=np.int32)
        for level in self.levels[depth:][1:]:
            positions = positions[level.parents]
        return positions

    def official(self, depth: int) -> tuple[pa.Array, Positions]:
        """The official ids at a depth, and the position among them of each area of `levels[depth]`."""
        level = self.levels[depth]
        if not self.is_cut(depth):
            return level.ids, np.arange(len(level), dtype=np.int32)
        encoded = flat(self.table[level.name].take(run_starts(self.ancestors(depth))))
        encoded = encoded.cast(pa.string()).dictionary_encode()
        return encoded.dictionary, np.array(encoded.indices, np.int32)

    def areas_of(self, name: str) -> tuple[pa.Array, Positions]:
        """The official ids of a level or an overlay, and the position among them of each smallest area.

        A level's ids are in tree order and an overlay's are sorted. Position -1 means "in none".
        """
        for depth, level in enumerate(self.levels):
            if level.name == name:
                ids, positions = self.official(depth)
                return ids, positions[self.ancestors(depth)]
        return coded(self.table[name])

    def declared_order(self, name: str) -> Ints:
        """The positions in `areas_of` a declared level, by parent and then by id. Cuts disturb that order."""
        ranks = np.zeros(len(self.table), np.int64)
        for level in self.declared[: self.declared.index(name) + 1]:
            ids, positions = self.areas_of(level)
            parents = np.empty(len(ids), np.int64)
            parents[positions] = ranks
            order = np.lexsort(np.stack([ranked(ids)[1], parents]))
            ranks = np.argsort(order)[positions]
        return order

    def names_of(self, name: str) -> pa.Array | None:
        """The name of each of the areas that `areas_of` lists, or None if they have only their ids."""
        if name_column(name) not in self.table.column_names:
            return None
        ids, positions = self.areas_of(name)
        inside = np.flatnonzero(positions >= 0)
        rows = np.empty(len(ids), np.int64)
        rows[positions[inside]] = inside
        return flat(self.table[name_column(name)].take(rows)).cast(pa.string()).fill_null("")


def members_of(positions: Ints, areas: int) -> csr_array:
    """`(areas, smallest areas)`, from the area in which each smallest area lies, or -1."""
    inside = np.flatnonzero(positions >= 0)
    return csr_array((np.ones(len(inside)), (positions[inside], inside)), shape=(areas, len(positions)))


def name_column(geography: str) -> str:
    """The column that holds the names of a level's or an overlay's areas."""
    return f"{geography}.name"


def piece_column(levels: Sequence[str], depth: int) -> str:
    """The column that holds the pieces of one of the measured levels, if it is cut in place."""
    return PIECE if depth == len(levels) - 2 else f"{levels[depth]}.{PIECE}"


def from_table(table: pa.Table, levels: Sequence[str]) -> Geography:
    """The tree that a table like `Geography.table` describes. Raises `TreeError` if it describes none."""
    _check_columns(table, levels)
    built: list[Level] = []
    starts_above = np.arange(len(table)) == 0
    for depth, name in enumerate(levels):
        column, needed = name, starts_above
        if piece_column(levels, depth) in table.column_names:
            column = piece_column(levels, depth)
            _check_columns(table, [column])
            needed = starts_above | changes(pa.array(coded(table[name])[1]))
        ids, starts = _runs(table, column, lowest=name == levels[-1])
        if (needed & ~starts).any():
            row = int(np.argmax(needed & ~starts))
            raise TreeError(f"{column} {table[column][row].as_py()!r} has two parents")
        built.append(Level(name, ids, run_numbers(starts_above)[starts]))
        starts_above = starts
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
