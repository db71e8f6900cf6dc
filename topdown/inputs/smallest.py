"""The geography's own list of smallest areas, checked."""

import logging
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Bools, Ints
from topdown.inputs.columns import Column
from topdown.inputs.ids import distinct_ids, id_lengths, padded, refuse_rounded, refuse_twins
from topdown.inputs.subtotals import ALL_AREAS, LEAVE_OUT
from topdown.inputs.text import NOTE, SPREADSHEET_ERROR, TOTAL, flags, matches
from topdown.pipeline.sources import GeographySource

_log = logging.getLogger(__name__)
_MOST_NOTES = 10  # More rows than this that lack a code are a second kind of id.
_LONGEST_LETTER_CODE = 3


def smallest_areas(column: Column, source: GeographySource) -> Column:
    """The column of ids, with distinct, sorted `values`, one for each row."""
    if pc.all(pc.ascii_is_decimal(column.values)).as_py():
        column = column.distinct()
    else:
        refuse_rounded(column)
        column.refuse(matches(column.values, SPREADSHEET_ERROR), "is a spreadsheet's error")
        if not source.all_areas:
            _check_for_other_rows(column)
        column = distinct_ids(column)
        refuse_twins(column, pc.utf8_lower(column.values), "letter case")
    *upper, lowest = source.levels.values()
    width = lowest.prefix or (sum(source.area.values()) if isinstance(source.area, dict) else None)
    column = _fitted(column, [level.prefix for level in upper if level.prefix], width)
    if len(column.values) < len(column.codes):
        row, earlier = first_conflict(column.codes, np.arange(len(column.codes)))
        raise column.error(row, f"is repeated from {column.place(earlier)}")
    return column


def first_conflict(keys: Ints, values: Ints) -> tuple[int, int]:
    """The first row whose value differs from that of the first row with its key, and that row."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    row = int(np.argmax(values != values[firsts[inverse]]))
    return row, int(firsts[inverse[row]])


def _check_for_other_rows(column: Column) -> None:
    """A list of areas has no counts by which `subtotals` could tell a total or a note from an area."""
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
        doubtful |= (
            begins[short].all() | (lengths.max() < width - 1) | (width - lengths >= max(min(prefixes), 2))
        )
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
