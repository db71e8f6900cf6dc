"""From the `geography` section, its file and its lookups to the checked tree."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.errors import UserError, unknown
from topdown.geography import tree
from topdown.geography.overlays import cut_up
from topdown.geography.tree import Geography, Positions, ranked
from topdown.inputs.grids import Cells, read_pieces
from topdown.pipeline.model import Pipeline
from topdown.reading.chunks import is_confidential, table_name
from topdown.reading.columns import Column, coordinates, sizes, whole_numbers
from topdown.reading.formats.text import NOTE, TOTAL, all_digits, flags, matches
from topdown.reading.ids import (
    AreaIndex,
    checked_ids,
    distinct_ids,
    id_lengths,
    joined,
    padded,
    read_whole,
    refuse_rounded,
    refuse_twins,
    without_marks,
)
from topdown.reading.sources import GeographySource, LevelSource, Lookup, id_columns

LEAVE_OUT = "Leave such rows out with geography.where"
ALL_AREAS = "If every row is an area, set geography.all_areas to true"
_MOST_NOTES = 10  # More rows than this that lack a code are a second kind of id.
_LONGEST_LETTER_CODE = 3
_DIVIDED = 2 / 3
"""Codes restart in a level if more than this share of its areas have both a number 1 and a number 2."""
_Areas = tuple[pa.Array, Positions]
"""The ids of a level or an overlay, and each row's position among them, or -1."""


def read_geography(pipeline: Pipeline) -> Geography:
    """The public geography, checked. Siblings are in order of id, whatever the order of the files' rows."""
    source, populated = pipeline.geography, pipeline.populated_column
    bounds = [name for name in pipeline.bound_columns if name != populated]
    for name in bounds:
        if name in (*pipeline.geographies, tree.PIECE):
            raise UserError(f"constraints: the column {name!r} holds ids of areas, so it cannot be a bound")
    parsers: dict[str, Callable[[Column], Ints | Floats]] = {source.size: sizes} if source.size else {}
    parsers |= dict.fromkeys(bounds, whole_numbers)
    columns = _Columns(source, list(parsers))
    _refuse_confidential(pipeline)
    table, order = columns.id_table()
    parsers |= {name: coordinates for name in source.coordinates or () if name not in parsers}
    read = {name: columns.read[name] for name in parsers}
    del columns  # A nation's columns are large: hold each for no longer than it is needed.
    for name, parse in parsers.items():
        table[name] = parse(read.pop(name))[order]
    if populated:  # Only the kernel knows better.
        table[populated] = np.ones(len(order), np.int64)
    geography = tree.from_table(pa.table(table), list(source.levels))
    try:
        geography = cut_up(geography, source.layout)
    except tree.TreeError as error:
        raise UserError(f"geography.cuts: {error}. Cut each level that a cut above it divides") from None
    pa.default_memory_pool().release_unused()
    return geography


def _refuse_confidential(pipeline: Pipeline) -> None:
    lookups = {f"geography.lookups.{number}": each for number, each in enumerate(pipeline.geography.lookups)}
    for key, table in {"geography": pipeline.geography, **lookups}.items():
        if is_confidential(table, pipeline.input):
            raise UserError(
                f"{key}.path: this is the confidential input, or a copy of it. A geography is published "
                "exactly, and so would disclose which areas are inhabited, and every column that it reads. "
                "Take it from a public list, with the empty areas too. If they are two sheets of a workbook, "
                "give each its sheet. If the whole input is public, set input.public to true; if only its "
                f"areas and those columns are, add same_file to {key}.intended"
            )


class _Columns:
    """`ids` are the smallest areas'. Every column that is `read` has the same rows.

    With grids a row is a piece, and `areas` has the id that the file gives its area. Otherwise it is `ids`.
    """

    def __init__(self, source: GeographySource, numeric: Sequence[str]) -> None:
        self._source = source
        *upper, lowest = list(source.levels.values())[: list(source.levels).index(source.area_level) + 1]
        own = None if lowest.column == source.area else lowest.column
        overlays = [name for name in source.overlays if name not in source.grids]
        areas = filter(None, [*(level.column for level in upper), own, *overlays])
        parts = [part for name in areas for part, is_level in self._parts(name) if not is_level]
        wanted = list(dict.fromkeys([*parts, *source.names.values(), *numeric, *(source.coordinates or ())]))
        looked_up = [name for lookup in source.lookups for name in lookup.columns]
        for stray in (name for name in looked_up if name not in wanted):
            raise UserError(f"geography.lookups: {unknown('column of the geography', stray, wanted)}")
        listed = [name for name in wanted if name not in looked_up]
        if source.grids:
            ids, self.read, cells = read_pieces(source, listed, numeric)
        else:
            ids, self.read = read_whole(source, listed, "geography", numeric)
        width = lowest.prefix or (sum(source.area.values()) if isinstance(source.area, dict) else None)
        prefixes = [level.prefix for level in upper if level.prefix]
        self.ids = self.areas = ids = _fitted(_own_ids(ids, source.all_areas), prefixes, width)
        if len(ids.values) < len(ids.codes) and not source.grids:
            row, earlier = _conflicts(ids.codes, np.arange(len(ids.codes)))[0]
            raise ids.error(row, f"is repeated from {ids.place(earlier)}")
        for number, lookup in enumerate(source.lookups):
            self.read |= _look_up(lookup, f"geography.lookups.{number}", ids, source.names.values())
        if own:
            self._check_lowest(own)
        if source.grids:
            self._cut(cells, [name for name in numeric if name in looked_up or not source.cell], numeric)

    def _parts(self, name: str) -> list[tuple[str, bool]]:
        """The parts of some ids, and whether each is a level that is cut from the areas' ids."""
        *outer, last = id_columns(self._source.columns.get(name, name))
        cut = [name for name, level in self._source.levels.items() if level.prefix]
        return [*((part, part in cut) for part in outer), (last, False)]

    def _check_lowest(self, name: str) -> None:
        ids = self._source.columns.get(name, name)
        column = joined([self.read[part] for part in id_columns(ids)], ids)
        for row in np.flatnonzero(AreaIndex(self.ids.values).positions(column, wider=True) != self.ids.codes):
            cause = "the lowest level must be the areas themselves"
            raise column.error(int(row), f"is not the row's area, {self.ids.text(int(row))!r}: {cause}")

    def _cut(self, cells: Cells, of_areas: Sequence[str], numeric: Sequence[str]) -> None:
        """Keep one row for each piece, and give it an id, and a column for each grid."""
        grids, place = self._source.grids, self.areas.place
        texts = pc.binary_join_element_wise(self.areas.texts(), cells.ids(min(grids.values())), "/")
        pieces = Column("piece", *ranked(texts), place)
        rows = _first_rows(pieces.codes, len(pieces.values))
        if of_areas or (numeric and len(rows) < len(texts)):
            raise UserError(
                f"geography: {(of_areas or numeric)[0]!r} would be read for each piece that the grids cut "
                "from an area. It needs a list with one row for each area and cell, and geography.cell"
            )
        self.read |= {name: Column(name, *ranked(cells.ids(size)), place) for name, size in grids.items()}
        self.read = {name: column.take(rows) for name, column in self.read.items()}
        self.ids, self.areas = pieces.take(rows), self.areas.take(rows)

    def id_table(self) -> tuple[dict[str, pa.Array], Positions]:
        """The columns of ids and names in tree order, and the file's row behind each of their rows."""
        source, ids, lowest = self._source, self.ids, list(self._source.levels)[-1]
        upper, parents = self._upper_levels()
        by_id = _first_rows(ids.codes, len(ids.codes))
        order = by_id[np.argsort(parents[by_id], kind="stable")]
        areas = upper | {lowest: (ids.values, ids.codes.astype(np.int32, copy=False))}
        areas |= {name: self._overlay(name, upper) for name in source.overlays}
        for name, heading in source.names.items():
            areas[tree.name_column(name)] = _names(self.read[heading].by_labels(), name, *areas[name])
        table = {name: tree.as_column(own, rows[order]) for name, (own, rows) in areas.items()}
        return table | {lowest: table[lowest].dictionary_decode()}, order

    def _upper_levels(self) -> tuple[dict[str, _Areas], Positions]:
        """The levels above the lowest, each with its ids in tree order, and each row's parent in the last."""
        levels: dict[str, _Areas] = {}
        above, parents = self.ids, np.zeros(len(self.ids.codes), np.int32)
        for name, level in list(self._source.levels.items())[:-1]:
            column = self._level(name)
            for row, earlier in _conflicts(column.codes, parents):
                here = f"{above.name} {above.text(row)!r} here"
                there = f"{above.text(earlier)!r} at {above.place(earlier)}"
                hint = f". {self._in_parts(above.name, level.column)}" if level.column else ""
                raise column.error(row, f"has two parents: {here}, and {there}. Levels must nest{hint}")
            if not self._source.all_areas:
                _check_own_ancestors(self.ids, column, level)
            order = np.argsort(parents[_first_rows(column.codes, len(column.values))], kind="stable")
            above, parents = column, _first_rows(order, len(order))[column.codes]
            levels[name] = column.values.take(order), parents
        return levels, parents

    def _level(self, name: str) -> Column:
        """The ids of a level above the lowest, with distinct, sorted `values`."""
        level, ids = self._source.levels[name], self.areas
        if name == self._source.area_level:
            return replace(ids, name=name)
        if level.column:
            column = self._larger(level.column)
            column.require()
            return replace(column, name=name)
        if level.prefix:
            prefixes = pc.utf8_slice_codeunits(ids.values, 0, level.prefix)
            first = tree.changes(prefixes)  # They are sorted, as the ids are.
            return Column(name, prefixes.filter(first), tree.run_numbers(first).take(ids.codes), ids.place)
        return Column(name, pa.array([name]), np.zeros(len(ids.codes), np.int32), ids.place)

    def _overlay(self, name: str, upper: Mapping[str, _Areas]) -> _Areas:
        column = self.read[name] if name in self._source.grids else self._larger(name)
        blank = int(column.values[0].as_py() == "")  # It stands for "in none", and sorts first.
        ids, rows = column.values[blank:], (column.codes - blank).astype(np.int32)
        if name not in self._source.columns and (level := _restarting_level(ids, rows, upper)):
            raise UserError(
                f"geography.overlays: {name} has the same code in several areas of {level}, and they would "
                f"be taken for one. {self._in_parts(level, name)}; if they do not, to {{{name}: {name}}}"
            )
        return ids, rows

    def _larger(self, name: str) -> Column:
        *outer, last = (self._level(part) if cut else self.read[part] for part, cut in self._parts(name))
        return checked_ids(joined([*outer, without_marks(last)], self._source.columns.get(name, name)))

    def _in_parts(self, parent: str, column: str) -> str:
        parts = f"[{self._source.levels[parent].column or parent}, {column}]"
        return f"If the codes restart in each {parent}, set geography.columns to {{{column}: {parts}}}"


def _first_rows(keys: Ints, size: int) -> Positions:
    """The first row that has each of so many keys, or -1. A row whose key is -1 has none."""
    firsts = np.full(size + 1, -1, np.int32)
    firsts[keys[::-1]] = np.arange(len(keys), dtype=np.int32)[::-1]
    return firsts[:-1]


def _at(values: Ints, rows: Ints) -> Positions:
    """The values in these rows, and -1 for the row -1."""
    return np.append(values, -1).astype(np.int32)[rows]


def _conflicts(keys: Ints, values: Ints) -> list[tuple[int, int]]:
    """If there is one, the first row whose value differs from that of its key's first row, and that row."""
    firsts = _first_rows(keys, keys.max(initial=0) + 1)
    differing = np.flatnonzero((values != values[firsts].take(keys)) & (keys >= 0))
    return [(int(row), int(firsts[keys[row]])) for row in differing[:1]]


def _names(column: Column, geography: str, ids: pa.Array, areas: Positions) -> _Areas:
    """The distinct names, and each row's position among them. One row of an area is enough to name it."""
    spaced = pc.replace_substring_regex(column.values, r"[\p{Z}\p{Cc}]+", " ")  # A name takes one line.
    column = column.holding(pc.utf8_trim_whitespace(spaced)).distinct()
    column.refuse_errors()
    named = np.where(column.empty[column.codes], -1, areas)
    for row, earlier in _conflicts(named, column.codes):
        area, there = ids[areas[row]].as_py(), f"{column.text(earlier)!r} at {column.place(earlier)}"
        raise column.error(row, f"is a second name for {geography} {area!r}, after {there}")
    return column.values, _at(_at(column.codes, _first_rows(named, len(ids))), areas)


def _look_up(lookup: Lookup, key: str, ids: Column, names: Collection[str]) -> dict[str, Column]:
    """A lookup's columns in the geography's rows. They are empty for an area that it does not list."""
    listed, columns = read_whole(lookup, list(lookup.columns.values()), key)
    areas = AreaIndex(ids.values).positions(listed, wider=True)
    if (areas < 0).all() or ((areas < 0).any() and not lookup.wider):
        hint = "nor is any other" if (areas < 0).all() else f"set {key}.wider to true to skip such rows"
        raise listed.error(int(areas.argmin()), f"is not one of the geography's smallest areas; {hint}")
    file, rows = table_name(lookup.path, key), _first_rows(areas, len(ids.values))[ids.codes]

    def place(row: int) -> str:
        return listed.place(int(rows[row])) if rows[row] >= 0 else f"{file}: no row for {ids.text(row)!r}"

    found = {}
    for name, heading in lookup.columns.items():
        column = columns[heading].by_labels() if name in names else columns[heading]
        column = column.blanking(column.declared()).distinct()
        for row, earlier in _conflicts(areas, column.codes):
            raise listed.error(row, f"is repeated from {listed.place(earlier)} with another {heading}")
        texts = tree.as_column(column.values, _at(column.codes, rows))
        found[name] = Column.of(heading, texts, place, column.request)
    return found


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


def _check_own_ancestors(ids: Column, ancestors: Column, level: LevelSource) -> None:
    """Look for smallest areas that have siblings, and the id of their ancestor at this level."""
    if pc.max(pc.binary_length(ancestors.values)).as_py() < pc.min(pc.binary_length(ids.values)).as_py():
        return
    own = np.asarray(pc.index_in(ids.values, ancestors.values).fill_null(-1))[ids.codes] == ancestors.codes
    families = np.bincount(ancestors.codes) > 1
    rows = np.flatnonzero(own & families[ancestors.codes])
    # Now and then a district is named after its town.
    if len(rows) > (0 if level.prefix else max(1, families.sum() / 2)):
        cause = f"is also the id of its {ancestors.name}, so this row looks like a total"
        raise ids.error(int(rows[0]), f"{cause}. {LEAVE_OUT}. {ALL_AREAS}")


def _own_ids(column: Column, all_areas: bool) -> Column:
    """The geography's own ids, with distinct, sorted `values`."""
    if all_digits(column.values):
        return column.distinct()
    refuse_rounded(column)
    column.refuse_errors()
    if not all_areas:
        _check_for_other_rows(column)
    column = distinct_ids(column)
    refuse_twins(column, pc.utf8_lower(column.values), "letter case")
    return column


def _check_for_other_rows(column: Column) -> None:
    """A list of areas has no counts by which `Subtotals` could tell a total or a note from an area."""
    column.refuse(column.matches(TOTAL), f"is a total, not an area. {LEAVE_OUT}. {ALL_AREAS}")
    cause = f"looks like a note or a total, not an area. {LEAVE_OUT} or geography.skip. {ALL_AREAS}"
    column.refuse(column.matches(NOTE), cause)
    words = ~column.matches("[0-9]")
    codes = not column.matches(r"\s")[~words].any()  # Unlike the names Ward 1, Ward 2 and Harbour.
    if codes and words.sum() <= min(_MOST_NOTES, len(words) // 4):
        long = id_lengths(column.values) > _LONGEST_LETTER_CODE
        column.refuse(words & long, f"has no digit, unlike the other ids, so it {cause}")


def _fitted(column: Column, prefixes: Sequence[int], width: int | None) -> Column:
    """The geography's own ids, fit to be cut at the upper levels' `prefixes`. `width` is the lowest's."""
    lengths = id_lengths(column.values)
    if width:
        cause = f"is longer than the lowest level's prefix, {width}, which must be the whole id"
        column.refuse(lengths > width, cause)
        return _with_lost_zeros(column, prefixes, width)
    if prefixes:
        column.refuse(lengths < prefixes[-1], f"is shorter than the prefix {prefixes[-1]}")
        if column.matches("^[1-9][0-9]*$").all():
            cause = "may have lost leading zeros, which would shift its prefixes"
            cause += "; under geography.levels, give the lowest as a prefix of the ids' full length"
            column.refuse(lengths < lengths.max(), cause)
            if prefixes[0] > 1:  # Else a zero lost from every id would have been all of the top level's.
                raise column.error(0, cause)
    return column


def _with_lost_zeros(column: Column, prefixes: Sequence[int], width: int) -> Column:
    """The geography's own ids, padded to `width` where it is plain that they lost leading zeros.

    That is not so where another id kept its zeros, where no id comes near the width, where the padding
    would be all of an upper level's id, or where a short id is better explained as a larger area's, or
    as cut off at the end.
    """
    ids, lengths = column.values, id_lengths(column.values)
    short = lengths < width
    if not short.any():
        return column
    cause = f"is shorter than the {width} characters that the geography gives an id"
    doubtful = ~flags(pc.ascii_is_decimal(ids)) | pc.any(pc.starts_with(ids, "0")).as_py()
    if prefixes:
        begins = _begins_the_next(ids, lengths, short)
        column.refuse(begins & np.isin(lengths, prefixes), f"{cause}: it is a larger area. {LEAVE_OUT}")
        none_near = lengths.max() < width - 1
        pads_a_level = width - lengths >= max(min(prefixes), 2)
        doubtful |= begins[short].all() | none_near | pads_a_level
    column.refuse(short & doubtful, cause)
    logging.getLogger(__name__).warning("%s: restored the leading zeros of %d ids", column.name, short.sum())
    return column.holding(padded(ids, width)).distinct()


def _begins_the_next(ids: pa.Array, lengths: Ints, among: Bools) -> Bools:
    """Among sorted ids, one that begins any other begins the next."""
    begins = np.zeros(len(ids), bool)
    for length in np.unique(lengths[among]):
        rows = np.flatnonzero(lengths[:-1] == length)
        begins[rows] = flags(pc.equal(ids.take(rows), pc.utf8_slice_codeunits(ids.take(rows + 1), 0, length)))
    return begins
