"""The checked list of smallest areas, with the columns that the geography and its lookups give them."""

import logging
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError, unknown
from topdown.geography.tree import coded, ranked
from topdown.inputs.doubts import ALL_AREAS, LEAVE_OUT
from topdown.inputs.grids import Cells, read_pieces, take_rows
from topdown.reading.chunks import table_name
from topdown.reading.columns import Column
from topdown.reading.formats.text import NOTE, SPREADSHEET_ERROR, TOTAL, flags, matches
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
from topdown.reading.sources import GeographySource, Ids, LevelSource, Lookup, id_columns

_log = logging.getLogger(__name__)
_MOST_NOTES = 10  # More rows than this that lack a code are a second kind of id.
_LONGEST_LETTER_CODE = 3


class GeographyColumns:
    """`ids` are the smallest areas'. Every other column has the same rows.

    With grids a row is a piece, and `areas` has the id that the file gives its area. Otherwise it is `ids`.
    """

    def __init__(self, source: GeographySource, numeric: Sequence[str]) -> None:
        self._source = source
        *upper, lowest = _listed_levels(source)
        overlays = [name for name in source.overlays if name not in source.grids]
        own = None if lowest.column == source.area else lowest.column
        areas = filter(None, [*(level.column for level in upper), own, *overlays])
        parts = [
            part for name in areas for part in id_columns(self._ids(name)) if not self._is_cut(part, name)
        ]
        wanted = list(dict.fromkeys([*parts, *source.names.values(), *numeric, *(source.coordinates or ())]))
        looked_up = [name for lookup in source.lookups for name in lookup.columns]
        for name in looked_up:
            if name not in wanted:
                raise UserError(f"geography.lookups: {unknown('column of the geography', name, wanted)}")
        listed = [name for name in wanted if name not in looked_up]
        if source.grids:
            ids, self.read, cells = read_pieces(source, listed, numeric)
        else:
            ids, self.read = read_whole(source, listed, "geography", numeric)
        self.ids = self.areas = smallest_areas(ids, source)
        for number, lookup in enumerate(source.lookups):
            self.read |= _look_up(lookup, f"geography.lookups.{number}", self.ids, source.names.values())
        if own:
            self._check_lowest(self._ids(own))
        if source.grids:
            self._cut(cells, [name for name in numeric if name in looked_up or not source.cell], numeric)

    def _cut(self, cells: Cells, of_areas: Sequence[str], numeric: Sequence[str]) -> None:
        """Keep one row for each piece, and give it an id, and a column for each grid."""
        grids, place = self._source.grids, self.areas.place
        texts = pc.binary_join_element_wise(self.areas.texts(), cells.ids(min(grids.values())), "/")
        pieces = Column("piece", *ranked(texts), place)
        rows = np.unique(pieces.codes, return_index=True)[1]
        if of_areas or (numeric and len(rows) < len(texts)):
            raise UserError(
                f"geography: {(of_areas or numeric)[0]!r} would be read for each piece that the grids cut "
                "from an area. It needs a list with one row for each area and cell, and geography.cell"
            )
        self.read |= {name: Column(name, *ranked(cells.ids(size)), place) for name, size in grids.items()}
        self.read = {name: take_rows(column, rows) for name, column in self.read.items()}
        self.ids, self.areas = take_rows(pieces, rows), take_rows(self.areas, rows)

    def level(self, name: str) -> Column:
        """The ids of a level above the lowest, with distinct, sorted `values`."""
        level, ids = self._source.levels[name], self.areas
        if name == self._source.area_level:
            return Column(name, ids.values, ids.codes, ids.place)
        if level.column:
            column = self._larger(level.column)
            column.require()
            return Column(name, column.values, column.codes, column.place)
        if level.prefix:
            values, codes = coded(pc.utf8_slice_codeunits(ids.values, 0, level.prefix))
            return Column(name, values, codes[ids.codes], ids.place)
        return Column(name, pa.array([name]), np.zeros(len(ids.codes), np.int32), ids.place)

    def overlay(self, name: str) -> Column:
        """An overlay's ids, with distinct, sorted `values`. The empty one stands for "in none"."""
        return self.read[name] if name in self._source.grids else self._larger(name)

    def _larger(self, name: str) -> Column:
        *outer, last = id_columns(self._ids(name))
        parts = [self.level(part) if self._is_cut(part, name) else self.read[part] for part in outer]
        return checked_ids(joined([*parts, without_marks(self.read[last])], self._ids(name)))

    def _ids(self, name: str) -> Ids:
        return self._source.columns.get(name, name)

    def _is_cut(self, part: str, name: str) -> bool:
        """Whether a leading part of `name` is no column, but a level that is cut from the areas' ids."""
        level = self._source.levels.get(part)
        return bool(level and level.prefix) and part in id_columns(self._ids(name))[:-1]

    def _check_lowest(self, ids: Ids) -> None:
        column = joined([self.read[part] for part in id_columns(ids)], ids)
        if (wrong := AreaIndex(self.ids.values).positions(column, wider=True) != self.ids.codes).any():
            row = int(wrong.argmax())
            cause = "the lowest level must be the areas themselves"
            raise column.error(row, f"is not the row's area, {self.ids.text(row)!r}: {cause}")


def _listed_levels(source: GeographySource) -> list[LevelSource]:
    """The levels down to that of the file's own areas."""
    return list(source.levels.values())[: list(source.levels).index(source.area_level) + 1]


def _look_up(lookup: Lookup, key: str, ids: Column, names: Collection[str]) -> dict[str, Column]:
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
        column = columns[heading].by_labels() if name in names else columns[heading]
        column = column.blanking(column.declared()).distinct()
        if (column.codes[known] != column.codes[row_of_area[areas[known]]]).any():
            row, earlier = map(int, known[list(first_conflict(areas[known], column.codes[known]))])
            raise listed.error(row, f"is repeated from {listed.place(earlier)} with another {heading}")
        values = pa.concat_arrays([column.values, pa.array([""])])
        used, codes = np.unique(np.append(column.codes, len(column.values))[rows], return_inverse=True)
        found[name] = Column(heading, values.take(used), codes.astype(np.int32), place, column.request)
    return found


def smallest_areas(column: Column, source: GeographySource) -> Column:
    """The column of ids, with distinct, sorted `values`, one for each row unless grids cut the areas."""
    if pc.all(pc.ascii_is_decimal(column.values)).as_py():
        column = column.distinct()
    else:
        refuse_rounded(column)
        column.refuse(matches(column.values, SPREADSHEET_ERROR), "is a spreadsheet's error")
        if not source.all_areas:
            _check_for_other_rows(column)
        column = distinct_ids(column)
        refuse_twins(column, pc.utf8_lower(column.values), "letter case")
    *upper, lowest = _listed_levels(source)
    width = lowest.prefix or (sum(source.area.values()) if isinstance(source.area, dict) else None)
    column = _fitted(column, [level.prefix for level in upper if level.prefix], width)
    if len(column.values) < len(column.codes) and not source.grids:
        row, earlier = first_conflict(column.codes, np.arange(len(column.codes)))
        raise column.error(row, f"is repeated from {column.place(earlier)}")
    return column


def first_conflict(keys: Ints, values: Ints) -> tuple[int, int]:
    """The first row whose value differs from that of the first row with its key, and that row."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    row = int(np.argmax(values != values[firsts[inverse]]))
    return row, int(firsts[inverse[row]])


def _check_for_other_rows(column: Column) -> None:
    """A list of areas has no counts by which `Subtotals` could tell a total or a note from an area."""
    column.refuse(matches(column.values, TOTAL), f"is a total, not an area. {LEAVE_OUT}. {ALL_AREAS}")
    cause = f"looks like a note or a total, not an area. {LEAVE_OUT} or geography.skip. {ALL_AREAS}"
    column.refuse(matches(column.values, NOTE), cause)
    words = ~matches(column.values, "[0-9]")
    codes = not matches(column.values, r"\s")[~words].any()  # Unlike the names Ward 1, Ward 2 and Harbour.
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
        if matches(column.values, "^[1-9][0-9]*$").all():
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
    _log.warning("%s: restored the leading zeros of %d ids", column.name, short.sum())
    return column.holding(padded(ids, width)).distinct()


def _begins_the_next(ids: pa.Array, lengths: Ints, among: Bools) -> Bools:
    """Among sorted ids, one that begins any other begins the next."""
    begins = np.zeros(len(ids), bool)
    for length in np.unique(lengths[among]):
        rows = np.flatnonzero(lengths[:-1] == length)
        begins[rows] = flags(pc.equal(ids.take(rows), pc.utf8_slice_codeunits(ids.take(rows + 1), 0, length)))
    return begins
