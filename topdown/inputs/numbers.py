"""Numbers, as people in different countries write them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common import limits
from topdown.common.arrays import Floats, Ints
from topdown.inputs.columns import Column
from topdown.inputs.text import GROUPED, flags, matches
from topdown.pipeline.reading import EVERY_COLUMN

_NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?$"
_ROUNDED = r"^[0-9][.,][0-9]{1,5}[eE]\+"
_THOUSANDS = {",": r"\.", r"\.": ",", r"[\p{Z}'\x{2019}]": "[.,]"}
"""The pattern of each mark between thousands, and that of the decimal mark which goes with it."""


def parsed(column: Column, thousands: str | None = None) -> Floats:
    """Each of the column's `values` as a number, or NaN if it is none. An ambiguous one is refused.

    `thousands` is the mark to assume if the table's settings give none.
    """
    texts, file = column.values, column.request.file
    if file.zero:
        texts = pc.if_else(column.marked({EVERY_COLUMN: file.zero}), "0", texts)
    if not pc.all(pc.ascii_is_decimal(texts)).as_py():
        texts = _plain(column, _in_ascii(texts), file.thousands or thousands)
    return np.asarray(texts.cast(pa.float64()).to_numpy(zero_copy_only=False))


def _in_ascii(texts: pa.Array) -> pa.Array:
    """East Asian keyboards type digits at full width, and typesetters have a minus sign of their own."""
    if (full_width := matches(texts, r"^[\x{FF0B}-\x{FF19}]+$")).any():
        texts = pc.if_else(full_width, pc.utf8_normalize(texts, "NFKC"), texts)
    return pc.replace_substring(texts, "\N{MINUS SIGN}", "-")


def _plain(column: Column, texts: pa.Array, thousands: str | None) -> pa.Array:
    """The texts with a decimal point and no other mark, or null."""
    doubtful = matches(texts, GROUPED)
    if thousands is None:
        key = f"{column.request.key}.thousands"
        cause = f'is ambiguous: its mark may separate thousands or decimals. Set {key} to "," or "."'
        column.refuse(doubtful, cause)
    decimal = doubtful & ~flags(pc.match_substring(texts, thousands or ""))
    for mark, point in _THOUSANDS.items():  # India groups by twos above the first thousand.
        grouped = matches(
            texts, rf"^[-+]?[1-9][0-9]{{0,2}}({mark}[0-9]{{2,3}})*{mark}[0-9]{{3}}({point}[0-9]*)?$"
        )
        if grouped.any():
            texts = pc.if_else(grouped & ~decimal, pc.replace_substring_regex(texts, mark, ""), texts)
    texts = pc.replace_substring(texts, ",", ".")
    return pc.if_else(matches(texts, _NUMBER), texts, None)


def numbers(column: Column, thousands: str | None = None) -> Floats:
    """Each of the column's `values` as a finite number. Anything else is refused."""
    values, zero = parsed(column, thousands), f"{column.request.key}.zero"
    if "" not in column.request.file.zero:
        column.require()
    if (unread := ~np.isfinite(values)).any():
        marks = matches(column.values, r"^[^\pL\pN]+$")
        column.refuse(unread & marks, f"is not a number. If it stands for 0, list it in {zero}")
        column.refuse(unread, "is not a number")
    return values


def whole_numbers(column: Column) -> Ints:
    """Each row as a count."""
    values = _within_limits(column, numbers(column))
    column.refuse(values % 1 != 0, "is not a whole number")
    column.refuse(matches(column.values, _ROUNDED), "may have lost digits to scientific notation")
    return values.astype(np.int64).take(column.codes)


def sizes(column: Column) -> Ints | Floats:
    """Each row as a non-negative number: integers if all are whole."""
    values = _within_limits(column, numbers(column, _evident_thousands(column)))
    return values[column.codes] if (values % 1).any() else values.astype(np.int64)[column.codes]


def coordinates(column: Column) -> Floats:
    """Each row as a signed number, or NaN for an empty cell."""
    values = parsed(column, _evident_thousands(column))
    column.refuse(~np.isfinite(values) & flags(pc.not_equal(column.values, "")), "is not a number")
    return values[column.codes]


def _evident_thousands(column: Column) -> str | None:
    """In a public column that is read whole, a `2.5` settles what `1.234` means."""
    pointed = matches(column.values, r"^[^,.]*\.[^,.]*$") & ~matches(column.values, GROUPED)
    return "," if pointed.any() else None


def _within_limits(column: Column, values: Floats) -> Floats:
    column.refuse(values < 0, "is negative")
    column.refuse(values > limits.POPULATION, f"is over the limit of {limits.POPULATION:,}")
    return values
