"""From the `geography` section and its files to the checked tree."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Ints
from topdown.common.errors import UserError, unknown
from topdown.geography.align import cut
from topdown.geography.ids import Positions, as_column, coded
from topdown.geography.tree import PIECE, Geography, from_table
from topdown.inputs.areas import read_whole
from topdown.inputs.columns import Column, amounts, whole_numbers
from topdown.inputs.ids import AreaIndex, fitted, larger_ids, smallest_ids
from topdown.inputs.tables import table_name
from topdown.pipeline.model import Pipeline
from topdown.pipeline.sources import GeographySource, LevelSource, Lookup

_Areas = tuple[pa.Array, Positions]
"""The ids of a level or an overlay, and each row's position among them."""


def read_geography(pipeline: Pipeline) -> Geography:
    """The public geography, checked. Siblings are in order of id, whatever the order of the files' rows."""
    source, bounds = pipeline.geography, pipeline.bound_columns
    for name in bounds:
        if name in (*pipeline.geographies, PIECE):
            raise UserError(f"constraints: the column {name!r} holds ids of areas, so it cannot be a bound")
    ids, columns = _read_columns(source, bounds)
    overlays = {name: _overlay(columns[name]) for name in source.overlays}
    upper = _upper_levels(source, ids, columns)
    if source.align:
        upper[PIECE] = cut(*upper[pipeline.levels[-2]], (overlays[name][1] for name in source.align))
    order = _tree_order(ids.codes, list(upper.values())[-1][1] if upper else None)
    table = {name: as_column(names, rows[order]) for name, (names, rows) in (upper | overlays).items()}
    table[pipeline.levels[-1]] = ids.values.take(ids.codes[order])
    numeric = list(dict.fromkeys([*filter(None, [source.size]), *bounds]))
    columns = {name: columns[name] for name in numeric}
    del ids, upper, overlays  # A nation's columns are large: hold each for no longer than it is needed.
    for name in numeric:
        table[name] = (whole_numbers if name in bounds else amounts)(columns.pop(name))[order]
    names = [*pipeline.levels, *[PIECE] * bool(source.align), *source.overlays, *numeric]
    geography = from_table(pa.table(table).select(names), pipeline.levels, bool(source.align))
    pa.default_memory_pool().release_unused()
    return geography


def _read_columns(source: GeographySource, bounds: Sequence[str]) -> tuple[Column, dict[str, Column]]:
    """The smallest areas' ids, and every other column that the pipeline names, in the same rows."""
    *upper, lowest = source.levels.values()
    own = None if lowest.column == source.area else lowest.column
    named = [*(level.column for level in upper), own, *source.overlays, source.size, *bounds]
    wanted = list(dict.fromkeys(filter(None, named)))
    looked_up = [name for lookup in source.lookups for name in lookup.columns]
    for name in looked_up:
        if name not in wanted:
            raise UserError(
                f"geography.lookups: {unknown('level column, overlay, size or bound', name, wanted)}"
            )
    ids, columns = read_whole(source, [name for name in wanted if name not in looked_up], "geography")
    ids = _smallest_areas(source, ids)
    for number, lookup in enumerate(source.lookups):
        columns |= _look_up(lookup, f"geography.lookups.{number}", ids)
    if own and (wrong := AreaIndex(ids.values).positions(columns[own], wider=True) != ids.codes).any():
        row = int(wrong.argmax())
        cause = f"is not the row's area, {ids.text(row)!r}: the lowest level must be the areas themselves"
        raise columns[own].error(row, cause)
    return ids, columns


def _smallest_areas(source: GeographySource, ids: Column) -> Column:
    *upper, lowest = source.levels.values()
    ids = fitted(smallest_ids(ids), [level.prefix for level in upper if level.prefix], lowest.prefix)
    if len(ids.values) < len(ids.codes):
        row, earlier = _first_conflict(ids.codes, np.arange(len(ids.codes)))
        raise ids.error(row, f"is repeated from {ids.place(earlier)}")
    return ids


def _first_conflict(keys: Ints, values: Ints) -> tuple[int, int]:
    """The first row whose value differs from that of the first row with its key, and that row."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    row = int(np.argmax(values != values[firsts[inverse]]))
    return row, int(firsts[inverse[row]])


def _look_up(lookup: Lookup, key: str, ids: Column) -> dict[str, Column]:
    """A lookup's columns in the geography's rows. They are empty for an area that it does not list."""
    listed, columns = read_whole(lookup, list(lookup.columns.values()), key)
    file = table_name(lookup.path, key)
    areas = AreaIndex(ids.values).positions(listed, wider=True)
    if (areas < 0).all() or ((areas < 0).any() and not lookup.wider):
        hint = "nor is any other" if (areas < 0).all() else f"set {key}.wider to true to skip such rows"
        raise listed.error(int(areas.argmin()), f"is not one of the geography's smallest areas; {hint}")
    known = np.flatnonzero(areas >= 0)
    row_of_area = np.full(len(ids.values), -1, np.int32)
    row_of_area[areas[known]] = known
    rows = row_of_area[ids.codes]

    def place(row: int) -> str:
        return listed.place(int(rows[row])) if rows[row] >= 0 else f"{file}: no row for {ids.text(row)!r}"

    found = {}
    for name, heading in lookup.columns.items():
        column = columns[heading].distinct()
        if (column.codes[known] != column.codes[row_of_area[areas[known]]]).any():
            row, earlier = map(int, known[list(_first_conflict(areas[known], column.codes[known]))])
            raise listed.error(row, f"is repeated from {listed.place(earlier)} with another {heading}")
        values = pa.concat_arrays([column.values, pa.array([""])])
        used, codes = np.unique(np.append(column.codes, len(column.values))[rows], return_inverse=True)
        found[name] = Column(heading, values.take(used), codes.astype(np.int32), place)
    return found


def _overlay(column: Column) -> _Areas:
    column = larger_ids(column)
    blank = int(column.values[0].as_py() == "")  # It sorts first.
    return column.values[blank:], (column.codes - blank).astype(np.int32)


def _level(name: str, level: LevelSource, ids: Column, columns: Mapping[str, Column]) -> Column:
    if level.column:
        columns[level.column].require()
        column = larger_ids(columns[level.column])
        return Column(name, column.values, column.codes, column.place)
    if level.prefix:
        values, codes = coded(pc.utf8_slice_codeunits(ids.values, 0, level.prefix))
        return Column(name, values, codes[ids.codes], ids.place)
    return Column(name, pa.array([name]), np.zeros(len(ids.codes), np.int32), ids.place)


def _upper_levels(source: GeographySource, ids: Column, columns: Mapping[str, Column]) -> dict[str, _Areas]:
    """The levels above the lowest, each with its ids in tree order."""
    levels: dict[str, _Areas] = {}
    above, parent_rows = ids, np.zeros(len(ids.codes), np.int32)
    for name, level in list(source.levels.items())[:-1]:
        column = _level(name, level, ids, columns)
        parents = np.empty(len(column.values), np.int32)
        parents[column.codes] = parent_rows
        if (parents[column.codes] != parent_rows).any():
            row, earlier = _first_conflict(column.codes, parent_rows)
            here = f"{above.name} {above.text(row)!r} here"
            there = f"{above.text(earlier)!r} at {above.place(earlier)}"
            raise column.error(row, f"has two parents: {here}, and {there}. Levels must nest")
        order = np.argsort(parents, kind="stable")
        above, parent_rows = column, _inverse(order)[column.codes]
        levels[name] = column.values.take(order), parent_rows
    return levels


def _inverse(permutation: Ints) -> Positions:
    inverse = np.empty(len(permutation), np.int32)
    inverse[permutation] = np.arange(len(permutation), dtype=np.int32)
    return inverse


def _tree_order(ranks: Ints, parents: Positions | None) -> Positions:
    """The rows by parent, and then by the rank of their id."""
    by_id = _inverse(ranks)
    return by_id if parents is None else by_id[np.argsort(parents[by_id], kind="stable")]
