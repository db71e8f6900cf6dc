"""The ids of areas in a user's table, and what spreadsheets do to them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from topdown.common import limits
from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError
from topdown.geography.tree import ranked, run_numbers
from topdown.reading.chunks import Chunk, read_table, table_name
from topdown.reading.columns import SPREADSHEET_ERROR, Column, in_ascii, shows_every_digit
from topdown.reading.formats.text import GROUPED, all_digits, composed, flags, folded, matches
from topdown.reading.sources import EVERY_COLUMN, Ids, TableSource, id_columns

_MASKS = np.array([256**size - 1 for size in range(9)], np.uint64)  # Each keeps so many bytes.
_ODD = np.uint64(0x9E3779B97F4A7C15)  # Multiplying by it spreads any change over the upper bits.
_BATCH = 1 << 16  # Texts hashed at once: few enough to stay in the processor's cache.
_DECIMAL = r"^([0-9]+)[.,]0+$"
_SCIENTIFIC = r"^[0-9]([.,][0-9]+)?[eE]\+[0-9]+$"
_SHORTENED = r"^[1-9](\.[0-9]*[1-9])?e\+[0-9]{2}$|^[1-9][0-9]*e([3-9]|1[0-9])$"
"""How R writes a number that ends in zeros: `1e+05`, or `12e4`."""
_SURE_DIGITS = 15
_LOST_DIGITS = "has lost digits, to scientific notation or a numeric type; save the column as text"
ABSENT = r"^(NA|(?i:n/a|nan|null|<na>|\\n))$"
"""What programs write for a missing value."""
_NONE = rf"{ABSENT}|^((?i:none)|Z{{2,}}|X{{3,}}|9{{3,}}|-[0-9]+|[^\pL\pN]+)$"
"""That, and what offices write for "in none". Some are real ids somewhere."""


def area_column(chunk: Chunk, area: Ids) -> Column:
    """The chunk's ids as they are written, or put together from their parts."""
    parts = [chunk.column(name, runs=isinstance(area, str)) for name in id_columns(area)]
    parts[-1].require()
    return joined(parts, area)


def joined(parts: Sequence[Column], ids: Ids) -> Column:
    """The ids that `parts` make. An id is empty where its last part is."""
    parts = [in_full(part) for part in parts]
    if isinstance(ids, str):
        return parts[0]
    widths = ids.values() if isinstance(ids, Mapping) else [0] * len(parts)
    parts = [_part(part, width) for part, width in zip(parts, widths, strict=True)]
    first = np.zeros(len(parts[0].codes), bool)
    first[0] = True
    for part in parts:
        first[1:] |= part.codes[1:] != part.codes[:-1]
    texts = [part.values.take(part.codes[first]) for part in parts]
    inside, runs = flags(pc.not_equal(texts[-1], "")), run_numbers(first)
    for part, own in zip(parts[:-1], texts, strict=False):
        replace(part, values=own, codes=runs).refuse(inside & flags(pc.equal(own, "")), "is missing")
    whole = pc.binary_join_element_wise(*texts, "" if isinstance(ids, Mapping) else "-")
    return Column("+".join(ids), pc.if_else(inside, whole, ""), runs, parts[-1].place, parts[-1].request)


def _part(column: Column, width: int) -> Column:
    """One part of an id, padded to its `width` unless that is 0."""
    refuse_rounded(column)
    if not all_digits(column.values):
        # A US tract written 101.00 has the code 010100, and 000101 is another tract.
        twofold = column.matches(r"^[0-9]+[.,]00+$") & (id_lengths(column.values) - 1 <= width)
        column.refuse(twofold, f"has decimals, which may be among its {width} digits or not; write the code")
        column = column.holding(_without_decimals(column.values))
    values = padded(column.values, width)
    if width:
        wrong = ~np.isin(id_lengths(values), [0, width])
        column.refuse(wrong, f"does not have the {width} characters of that part of the id")
    return column.holding(values)


def in_full(column: Column) -> Column:
    """Numeric ids with their exponents written out, where no digit can have been lost to them."""
    values = column.values
    if all_digits(values) or not matches(values, "^[0-9.]+[eE]").any():
        return column
    whole = shows_every_digit(values)
    short = whole | matches(values, _SHORTENED)
    others = values.filter(~short)
    if not short.any() or matches(others, r"[0-9]\pL|\pL[0-9]").any():  # Among such codes, 12e4 is one more.
        return column
    texts = values.filter(short)
    full = pa.array([f"{Decimal(text).normalize():f}" for text in texts.to_pylist()])
    # A program that rounds does so to every long number, so one that is as long and whole clears it.
    longest = id_lengths(others.filter(pc.ascii_is_decimal(others))).max(initial=0)
    lost = short.copy()
    lost[short] = id_lengths(full) > np.where(matches(texts, r"\."), min(longest, _SURE_DIGITS), _SURE_DIGITS)
    column.refuse(lost & ~whole, _LOST_DIGITS)
    return column.holding(pc.replace_with_mask(values, pa.array(short), full))


def bare_digits(column: Column) -> pa.Array:
    """The `values` without what a number's format adds: full width, marks between thousands, or `.0`."""
    texts, mark = in_ascii(column.values), rf"[\p{{Z}}'\x{{2019}}{column.request.file.thousands or ','}]"
    grouped = matches(texts, rf"^[1-9][0-9]{{0,2}}({mark}[0-9]{{3}})+([.,]0{{1,2}})?$")
    texts = pc.if_else(grouped, pc.replace_substring_regex(texts, rf"{mark}([0-9]{{3}})", r"\1"), texts)
    return pc.if_else(matches(texts, GROUPED), texts, _without_decimals(texts))


def id_lengths(ids: pa.Array) -> Ints:
    return np.asarray(pc.utf8_length(ids))


def _without_decimals(ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(ids, _DECIMAL, r"\1")


def padded(ids: pa.Array, width: int) -> pa.Array:
    if not (np.asarray(pc.binary_length(ids)) < width).any():
        return ids
    return pc.if_else(pc.ascii_is_decimal(ids), pc.ascii_lpad(ids, width, "0"), ids)


def refuse_rounded(column: Column, among: Bools | bool = True) -> None:
    column.refuse(among & column.matches(_SCIENTIFIC), _LOST_DIGITS)


def distinct_ids(column: Column) -> Column:
    column = in_full(column)
    if column.matches(r"^([0-9]+[.,]0)?$").all():  # Else 1.0 may be an id, like 1.1.
        column = column.holding(_without_decimals(column.values))
    return column.distinct()


def without_marks(column: Column, doubtful: str = _NONE) -> Column:
    """The column, empty where it has a declared mark for "in none". One that is not declared is refused."""
    marks, key = column.request.file.none, f"{column.request.key}.none"
    column = distinct_ids(column.blanking(column.marked(marks) | column.declared()))
    cause = f"looks like a mark for a missing value. If it is, list it in {key}"
    column.refuse(column.matches(SPREADSHEET_ERROR), cause)
    if column.name in marks or marks.get(EVERY_COLUMN) == ():
        return column
    cause += f"; if it is a real code, set {key} to {{{column.name}: []}}"
    # 999 is an ordinary code where 998 is one too.
    follows = flags(pc.is_in(pc.replace_substring_regex(column.values, "9$", "8"), column.values))
    column.refuse(column.matches(doubtful) & ~(follows & column.matches("^9+$")), cause)
    return column


def larger_ids(column: Column) -> Column:
    """An overlay's column, checked, and with distinct, sorted `values`."""
    return checked_ids(without_marks(column))


def checked_ids(column: Column) -> Column:
    """A level's or an overlay's column that has no marks left, with distinct, sorted `values`."""
    refuse_rounded(column)
    column = column.distinct()
    keys = folded(column.values)
    refuse_twins(column, keys, "case, spacing or zeros")
    refuse_twins(column, pc.replace_substring_regex(keys, r"(.)\.$", r"\1"), "a full stop")
    return column


def refuse_twins(column: Column, keys: pa.Array, difference: str) -> None:
    """Refuse two of the column's distinct `values` with the same key: they may be one area, or two."""
    distinct, ranks = ranked(keys)
    if len(distinct) == len(keys):
        return
    twins = ranks == np.argmax(np.bincount(ranks) > 1)
    one = column.first(twins) or 0
    twins[column.codes[one]] = False
    column.refuse(twins, f"differs only in {difference} from {column.text(one)!r} ({column.place(one)})")


class AreaIndex:
    """Finds areas by id, forgiving letter case, a `.0`, and lost zeros if all ids have one width."""

    def __init__(self, ids: pa.Array) -> None:
        ids = composed(ids)
        lower = pc.utf8_lower(ids)
        self._cased = not lower.equals(pc.utf8_upper(ids))
        self._index = TextIndex(lower if self._cased else ids)
        lengths = id_lengths(ids)
        self._width = int(lengths[0]) if (lengths == lengths[0]).all() else 0

    def positions(self, column: Column, wider: bool = False) -> Ints:
        """Each row's position among the areas. Another area is refused or, if `wider`, is -1."""
        positions, key = self._find(column.values), column.request.key
        if (lost := positions < 0).any():
            positions[lost] = self._find(bare_digits(column.holding(column.values.filter(lost))))
            refuse_rounded(column, positions < 0)
        if not wider:
            hint = f"If the row is a total, leave it out with {key}.where"
            if column.labels is not None:
                hint += f". If the labels are the ids, set {key}.codes to {{{column.name}: false}}"
            column.refuse(positions < 0, f"is not one of the geography's smallest areas. {hint}")
        return positions[column.codes]

    def _find(self, ids: pa.Array) -> Ints:
        return self._index.find(padded(pc.utf8_lower(ids) if self._cased else ids, self._width))


def read_whole(
    source: TableSource, columns: Sequence[str], key: str, numbers: Sequence[str] = ()
) -> tuple[Column, dict[str, Column]]:
    """A table's column of ids, and the other columns by name. It must have a row."""
    ids: list[Column] = []
    parts: dict[str, list[Column]] = {name: [] for name in columns}
    rows, name = 0, table_name(source.path, key)
    for chunk in read_table(source, [*source.area_columns, *columns], key, numbers=numbers):
        if (rows := rows + len(chunk)) > limits.AREAS:
            raise UserError(f"{name}: over the limit of {limits.AREAS:,} areas")
        ids.append(area_column(chunk, source.area))
        for heading, column in parts.items():
            column.append(chunk.column(heading))
    if not ids:
        raise UserError(f"{name}: lists no areas")
    return Column.join(ids), {heading: Column.join(parts.pop(heading)) for heading in list(parts)}


class TextIndex:
    """The positions of one or more distinct texts, in a hash table with linear probing.

    pyarrow builds its own table anew for every search, and pandas needs a Python object per text.
    """

    def __init__(self, texts: pa.Array) -> None:
        shortest, longest = pc.min_max(pc.binary_length(texts)).as_py().values()
        # A fixed width saves a visit to the offsets, and visits to memory are most of the cost.
        self._texts = texts.cast(pa.binary(longest) if shortest == longest > 0 else pa.binary())
        self._bits = (2 * len(texts)).bit_length()
        self._table = np.full(1 << self._bits, -1, np.int32)
        waiting, slots = np.arange(len(texts), dtype=np.int32), self._slots(texts)
        while len(waiting):
            free = self._table[slots] < 0
            self._table[slots[free]] = waiting[free]
            left = self._table[slots] != waiting
            waiting, slots = waiting[left], self._next(slots[left])

    def find(self, texts: pa.Array) -> Ints:
        """The position of each text, or -1."""
        positions = np.empty(len(texts), np.int32)
        waiting, slots = np.arange(len(texts)), self._slots(texts)
        texts = texts.cast(pa.binary())
        while len(waiting):
            positions[waiting] = held = self._table.take(slots)
            differs = pc.not_equal(self._texts.take(np.maximum(held, 0)).cast(pa.binary()), texts)
            left = np.flatnonzero(np.asarray(differs) & (held >= 0))
            waiting, slots, texts = waiting[left], self._next(slots[left]), texts.take(left)
        return positions

    def _slots(self, texts: pa.Array) -> Ints:
        return (hashes(texts) >> np.uint64(64 - self._bits)).view(np.int64)

    def _next(self, slots: Ints) -> Ints:
        return (slots + 1) & (len(self._table) - 1)


def hashes(texts: pa.Array) -> NDArray[np.uint64]:
    """A hash of each text. It mixes in eight bytes of every text at a time, from the array's buffers."""
    if len(texts) > _BATCH:
        return np.concatenate([hashes(texts[at : at + _BATCH]) for at in range(0, len(texts), _BATCH)])
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int32)[texts.offset :][: len(texts) + 1]
    content = np.pad(np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], (0, 8))
    words = np.ndarray(len(content) - 7, "<u8", content, strides=(1,))
    starts, left = bounds[:-1] - bounds[0], np.diff(bounds)
    mixes = left.astype(np.uint64)
    rows: slice | Ints = slice(None)
    while len(left):
        word = words[starts] & _MASKS[np.minimum(left, 8)]
        mixed = ((mixes[rows] * _ODD) ^ word) * _ODD
        mixes[rows] = mixed ^ (mixed >> np.uint64(32))
        starts, left = starts + 8, left - 8
        if not (more := left > 0).all():
            rows = np.flatnonzero(more) if isinstance(rows, slice) else rows[more]
            starts, left = starts[more], left[more]
    return mixes * _ODD
