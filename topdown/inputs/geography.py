"""From the `geography` section and its files to the checked tree."""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Floats, Ints
from topdown.common.errors import UserError
from topdown.geography.overlays import cut_up
from topdown.geography.tree import PIECE, Geography, Positions, TreeError, as_column, from_table, name_column
from topdown.inputs.doubts import check_own_ancestors
from topdown.inputs.smallest import GeographyColumns, first_conflict
from topdown.pipeline.model import Pipeline
from topdown.reading.chunks import share_rows
from topdown.reading.columns import Column, coordinates, sizes, whole_numbers
from topdown.reading.formats.text import SPREADSHEET_ERROR, flags, matches
from topdown.reading.sources import GeographySource

_DIVIDED = 2 / 3
"""Codes restart in a level if more than this share of its areas have both a number 1 and a number 2."""
_Areas = tuple[pa.Array, Positions]
"""The ids of a level or an overlay, and each row's position among them."""


def read_geography(pipeline: Pipeline) -> Geography:
    """The public geography, checked. Siblings are in order of id, whatever the order of the files' rows."""
    source, populated = pipeline.geography, pipeline.populated_column
    bounds = [name for name in pipeline.bound_columns if name != populated]
    for name in bounds:
        if name in (*pipeline.geographies, PIECE):
            raise UserError(f"constraints: the column {name!r} holds ids of areas, so it cannot be a bound")
    numeric = list(dict.fromkeys([*filter(None, [source.size]), *bounds]))
    columns = GeographyColumns(source, numeric)
    _refuse_confidential(pipeline)
    table, order = _id_table(source, columns)
    parsers: dict[str, Callable[[Column], Ints | Floats]] = dict.fromkeys(numeric, sizes)
    parsers |= dict.fromkeys(bounds, whole_numbers)
    parsers |= {name: coordinates for name in source.coordinates or () if name not in numeric}
    read = {name: columns.read[name] for name in parsers}
    del columns  # A nation's columns are large: hold each for no longer than it is needed.
    for name in parsers:
        table[name] = parsers[name](read.pop(name))[order]
    if populated:  # Only the kernel knows better.
        table[populated] = np.ones(len(order), np.int64)
    geography = from_table(pa.table(table), list(source.levels))
    try:
        geography = cut_up(geography, source.layout)
    except TreeError as error:
        raise UserError(f"geography.cuts: {error}. Cut each level that a cut above it divides") from None
    pa.default_memory_pool().release_unused()
    return geography


def _refuse_confidential(pipeline: Pipeline) -> None:
    source, geography = pipeline.input, pipeline.geography
    if source is None or source.public:
        return
    confidential = [each for each in (source, source.members, source.households) if each]
    lookups = {f"geography.lookups.{number}": each for number, each in enumerate(geography.lookups)}
    for key, table in {"geography": geography, **lookups}.items():
        if "same_file" not in table.intended and any(share_rows(own, table) for own in confidential):
            raise UserError(
                f"{key}.path: this is the confidential input, or a copy of it. A geography is published "
                "exactly, and so would disclose which areas are inhabited, and every column that it reads. "
                "Take it from a public list, with the empty areas too. If they are two sheets of a workbook, "
                "give each its sheet. If the whole input is public, set input.public to true; if only its "
                f"areas and those columns are, add same_file to {key}.intended"
            )


def _id_table(source: GeographySource, columns: GeographyColumns) -> tuple[dict[str, pa.Array], Positions]:
    """The columns of ids and names in tree order, and the file's row behind each of their rows."""
    ids, levels = columns.ids, list(source.levels)
    upper = _upper_levels(source, columns)
    overlays = {name: _overlay(source, name, columns, upper) for name in source.overlays}
    areas = {**upper, levels[-1]: (ids.values, ids.codes.astype(np.int32, copy=False))}
    order = _tree_order(ids.codes, upper[levels[-2]][1] if upper else None)
    areas |= overlays
    table = {name: as_column(own, rows[order]) for name, (own, rows) in areas.items() if name != levels[-1]}
    table[levels[-1]] = ids.values.take(ids.codes[order])
    table = {name: table[name] for name in areas}
    for name, heading in source.names.items():
        names, rows = _names(columns.read[heading].by_labels(), name, *areas[name])
        table[name_column(name)] = as_column(names, rows[order])
    return table, order


def _upper_levels(source: GeographySource, columns: GeographyColumns) -> dict[str, _Areas]:
    """The levels above the lowest, each with its ids in tree order."""
    levels: dict[str, _Areas] = {}
    above, parent_rows = columns.ids, np.zeros(len(columns.ids.codes), np.int32)
    for name, level in list(source.levels.items())[:-1]:
        column = columns.level(name)
        parents = np.empty(len(column.values), np.int32)
        parents[column.codes] = parent_rows
        if (parents[column.codes] != parent_rows).any():
            row, earlier = first_conflict(column.codes, parent_rows)
            here = f"{above.name} {above.text(row)!r} here"
            there = f"{above.text(earlier)!r} at {above.place(earlier)}"
            hint = f". {_in_parts(source, above.name, level.column)}" if level.column else ""
            raise column.error(row, f"has two parents: {here}, and {there}. Levels must nest{hint}")
        if not source.all_areas:
            check_own_ancestors(columns.ids, column, level)
        order = np.argsort(parents, kind="stable")
        above, parent_rows = column, _inverse(order)[column.codes]
        levels[name] = column.values.take(order), parent_rows
    return levels


def _overlay(
    source: GeographySource, name: str, columns: GeographyColumns, upper: Mapping[str, _Areas]
) -> _Areas:
    column = columns.overlay(name)
    blank = int(column.values[0].as_py() == "")  # It sorts first.
    ids, rows = column.values[blank:], (column.codes - blank).astype(np.int32)
    if name not in source.columns and (level := _restarting_level(ids, rows, upper)):
        raise UserError(
            f"geography.overlays: {name} has the same code in several areas of {level}, and they would be "
            f"taken for one. {_in_parts(source, level, name)}; if they do not, to {{{name}: {name}}}"
        )
    return ids, rows


def _restarting_level(ids: pa.Array, rows: Positions, upper: Mapping[str, _Areas]) -> str | None:
    """The highest level in whose areas the overlay's codes count up from 1.

    An overlay that spans a level's areas, as a district does its tracts, leaves many of them whole.
    """
    if not len(ids) or not matches(ids, "^[0-9]{1,9}$").all():
        return None
    inside = rows >= 0
    numbers = np.asarray(ids.cast(pa.int32()))[rows[inside]]
    if 2 * np.count_nonzero(numbers == 0) >= np.count_nonzero(numbers == 1):
        return None  # Either no code is 1, or 0 is as usual as in a column of flags.
    for name, (_, parents) in upper.items():
        own = parents[inside]
        with_first, with_second = np.unique(own[numbers == 1]), np.unique(own[numbers == 2])
        divisible = np.count_nonzero(np.bincount(own) > 1)
        if len(with_first) > 1 and len(np.intersect1d(with_first, with_second)) > _DIVIDED * divisible:
            return name
    return None


def _in_parts(source: GeographySource, parent: str, column: str) -> str:
    parts = f"[{source.levels[parent].column or parent}, {column}]"
    return f"If the codes restart in each {parent}, set geography.columns to {{{column}: {parts}}}"


def _names(column: Column, geography: str, ids: pa.Array, areas: Positions) -> _Areas:
    """The distinct names, and each row's position among them. One row of an area is enough to name it."""
    spaced = pc.replace_substring_regex(column.values, r"[\p{Z}\p{Cc}]+", " ")  # A name takes one line.
    column = column.holding(pc.utf8_trim_whitespace(spaced)).distinct()
    column.refuse(matches(column.values, SPREADSHEET_ERROR), "is a spreadsheet's error")
    named = np.flatnonzero((areas >= 0) & flags(pc.not_equal(column.values, ""))[column.codes])
    name_of_area = np.full(len(ids) + 1, -1, np.int32)  # The last is for the rows that lie in none.
    name_of_area[areas[named]] = column.codes[named]
    if (name_of_area[areas[named]] != column.codes[named]).any():
        row, earlier = map(int, named[list(first_conflict(areas[named], column.codes[named]))])
        there = f"{column.text(earlier)!r} at {column.place(earlier)}"
        raise column.error(
            row, f"is a second name for {geography} {ids[areas[row]].as_py()!r}, after {there}"
        )
    return column.values, name_of_area[areas]


def _inverse(permutation: Ints) -> Positions:
    inverse = np.empty(len(permutation), np.int32)
    inverse[permutation] = np.arange(len(permutation), dtype=np.int32)
    return inverse


def _tree_order(ranks: Ints, parents: Positions | None) -> Positions:
    """The rows by parent, and then by the rank of their id."""
    by_id = _inverse(ranks)
    return by_id if parents is None else by_id[np.argsort(parents[by_id], kind="stable")]
