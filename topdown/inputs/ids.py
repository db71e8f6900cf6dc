"""The ids of areas in a user's table, and what spreadsheets do to them."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Bools, Ints
from topdown.geography.ids import ranked
from topdown.inputs.columns import Column, flags, folded, matches
from topdown.inputs.index import TextIndex
from topdown.inputs.tables import Chunk

_log = logging.getLogger(__name__)
_DECIMAL = r"^([0-9]+)[.,]0+$"
_SCIENTIFIC = r"^[0-9]([.,][0-9]+)?[eE]\+[0-9]+$"
_TOTAL = r"(?i)^(grand |sub-? ?)?totals?\b|\stotals?$|^(sum|all areas)$"
_NOTHING = r"^(#[A-Z/0]+[!?]?|N/A|n/a|NaN|nan|NULL|<NA>)$"


def area_column(chunk: Chunk, area: str | Mapping[str, int]) -> Column:
    """The chunk's ids as they are written, or put together from their parts."""
    if isinstance(area, str):
        column = chunk.column(area, runs=True)
        column.require()
        return column
    parts = [_part(chunk.column(name), width) for name, width in area.items()]
    first = np.zeros(len(chunk), bool)
    first[0] = True
    for part in parts:
        first[1:] |= part.codes[1:] != part.codes[:-1]
    ids = pc.binary_join_element_wise(*(part.values.take(part.codes[first]) for part in parts), "")
    return Column("+".join(area), ids, np.cumsum(first, dtype=np.int32) - 1, chunk.place)


def _part(column: Column, width: int) -> Column:
    column.require()
    _refuse_artefacts(column)
    values = _padded(_without_decimals(column.values), width)
    column.refuse(_lengths(values) != width, f"does not have the {width} characters of that part of the id")
    return column.holding(values)


def _lengths(ids: pa.Array) -> Ints:
    return np.asarray(pc.utf8_length(ids))


def _without_decimals(ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(ids, _DECIMAL, r"\1")


def _padded(ids: pa.Array, width: int) -> pa.Array:
    if not (np.asarray(pc.binary_length(ids)) < width).any():
        return ids
    return pc.if_else(pc.ascii_is_decimal(ids), pc.ascii_lpad(ids, width, "0"), ids)


def _refuse_rounded(column: Column, among: Bools | bool = True) -> None:
    cause = "has lost digits to a spreadsheet's scientific notation; save the column as text"
    column.refuse(among & matches(column.values, _SCIENTIFIC), cause)


def _refuse_artefacts(column: Column, among: Bools | bool = True) -> None:
    _refuse_rounded(column, among)
    column.refuse(among & matches(column.values, _TOTAL), "is a total, not an area; delete the row")


def _distinct_ids(column: Column) -> Column:
    if matches(column.values, r"^([0-9]+[.,]0)?$").all():  # Else 1.0 may be an id, like 1.1.
        column = column.holding(_without_decimals(column.values))
    return column.distinct()


def smallest_ids(column: Column) -> Column:
    """The geography's own column of ids, checked, and with distinct, sorted `values`."""
    if pc.all(pc.ascii_is_decimal(column.values)).as_py():
        return column.distinct()
    _refuse_artefacts(column)
    column = _distinct_ids(column)
    _refuse_twins(column, pc.utf8_lower(column.values), "letter case")
    return column


def larger_ids(column: Column) -> Column:
    """A level's or an overlay's column, checked, and with distinct, sorted `values`."""
    _refuse_rounded(column)
    column = _distinct_ids(column)
    nothing = matches(column.values, _NOTHING)
    if not matches(column.values, "^[A-Z]*$").all():  # Among such codes, NA may be Namibia.
        nothing = nothing | matches(column.values, "^NA$")
    column.refuse(nothing, "looks like a mark for a missing value; leave the cell empty, or give the area")
    _refuse_twins(column, folded(column.values), "case, spacing or zeros")
    return column


def _refuse_twins(column: Column, keys: pa.Array, difference: str) -> None:
    """Refuse two of the column's distinct `values` with the same key: they may be one area, or two."""
    distinct, ranks = ranked(keys)
    if len(distinct) == len(keys):
        return
    twins = ranks == np.argmax(np.bincount(ranks) > 1)
    one = column.first(twins) or 0
    twins[column.codes[one]] = False
    column.refuse(twins, f"differs only in {difference} from {column.text(one)!r} ({column.place(one)})")


def fitted(column: Column, prefixes: Sequence[int], width: int | None) -> Column:
    """The geography's own ids, fit to be cut at the upper levels' `prefixes`. `width` is the lowest's."""
    lengths = _lengths(column.values)
    if width:
        cause = f"is longer than the lowest level's prefix, {width}, which must be the whole id"
        column.refuse(lengths > width, cause)
        return _with_lost_zeros(column, prefixes, width)
    if prefixes:
        column.refuse(lengths < prefixes[-1], f"is shorter than the prefix {prefixes[-1]}")
        if (short := lengths < lengths.max()).any() and matches(column.values, "^[1-9][0-9]*$").all():
            cause = "may have lost leading zeros, which would shift its prefixes"
            column.refuse(short, f"{cause}; give the lowest level as a prefix of the ids' full length")
    return column


def _with_lost_zeros(column: Column, prefixes: Sequence[int], width: int) -> Column:
    """The geography's own ids, padded to `width` where it is plain that they lost leading zeros.

    That is not so where another id kept its zeros, where no id comes near the width, where the padding
    would be all of an upper level's id, or where a short id is better explained as a larger area's, or
    as cut off at the end.
    """
    ids, lengths = column.values, _lengths(column.values)
    short = lengths < width
    if not short.any():
        return column
    cause = f"is shorter than the {width} characters that the geography gives an id"
    doubtful = ~flags(pc.ascii_is_decimal(ids)) | pc.any(pc.starts_with(ids, "0")).as_py()
    if prefixes:
        begins = _begins_the_next(ids, lengths, short)
        column.refuse(begins & np.isin(lengths, prefixes), f"{cause}: it is a larger area; delete total rows")
        doubtful |= (
            begins[short].all() | (lengths.max() < width - 1) | (width - lengths >= max(min(prefixes), 2))
        )
    column.refuse(short & doubtful, cause)
    _log.warning("%s: restored the leading zeros of %d ids", column.name, short.sum())
    return column.holding(_padded(ids, width)).distinct()


def _begins_the_next(ids: pa.Array, lengths: Ints, among: Bools) -> Bools:
    """Among sorted ids, one that begins any other begins the next."""
    begins = np.zeros(len(ids), bool)
    for length in np.unique(lengths[among]):
        rows = np.flatnonzero(lengths[:-1] == length)
        begins[rows] = flags(pc.equal(ids.take(rows), pc.utf8_slice_codeunits(ids.take(rows + 1), 0, length)))
    return begins


class AreaIndex:
    """Finds areas by id, forgiving letter case, a `.0`, and lost zeros if all ids have one width."""

    def __init__(self, ids: pa.Array) -> None:
        lower = pc.utf8_lower(ids)
        self._cased = not lower.equals(pc.utf8_upper(ids))
        self._index = TextIndex(lower if self._cased else ids)
        lengths = _lengths(ids)
        self._width = int(lengths[0]) if (lengths == lengths[0]).all() else 0

    def positions(self, column: Column, wider: bool = False) -> Ints:
        """Each row's position among the areas. Another area is refused or, if `wider`, is -1."""
        positions = self._find(column.values)
        if (lost := positions < 0).any():
            positions[lost] = self._find(_without_decimals(column.values.filter(lost)))
        if (lost := positions < 0).any():
            _refuse_artefacts(column, lost)
            column.refuse(lost & (not wider), "is not one of the geography's smallest areas")
        return positions[column.codes]

    def _find(self, ids: pa.Array) -> Ints:
        return self._index.find(_padded(pc.utf8_lower(ids) if self._cased else ids, self._width))
