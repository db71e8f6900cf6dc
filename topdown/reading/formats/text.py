"""Values as the text that a clean CSV file would hold, and text without what saving a file may change."""

import math
import re
import unicodedata
from collections.abc import Sequence
from datetime import datetime, time
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Bools

WHOLE = r"^\+?0*([0-9]+)(?:[.,]0+)?$|^(-)0*([1-9][0-9]*)(?:[.,]0+)?$"
GROUPED = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
"""A number whose one mark may separate thousands or decimals."""
TOTAL = r"(?i)^(grand |sub-? ?)?totals?$"
NOTE = r"^[^\pL\pN]+$|^\pL+ ?:\s|^[*©]"
"""A rule of dashes, or text that begins like `Source: ` or like a footnote."""

_EXACT = 2.0**53  # Past this, a double skips whole numbers.


def flags(mask: pa.Array | Bools) -> Bools:
    return np.asarray(mask, bool)


def matches(texts: pa.Array, pattern: str) -> Bools:
    return flags(pc.match_substring_regex(texts, pattern))


def all_digits(texts: pa.Array) -> bool:
    """Whether the texts are plain whole numbers, which saves a search for any other form."""
    return bool(pc.all(pc.ascii_is_decimal(texts)).as_py())


def filled(texts: pa.Array) -> Bools:
    """Whether each text holds more than spaces."""
    return ~flags(pc.or_(pc.equal(texts, ""), pc.utf8_is_space(texts)))


def folded(texts: pa.Array) -> pa.Array:
    """Headings or values without their case, their spacing and a number's needless zeros."""
    texts = pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(texts, "NFKC")), r"[\s\p{Z}]+", " ")
    texts = pc.utf8_trim(texts, " \ufeff")
    return pc.if_else(matches(texts, GROUPED), texts, pc.replace_substring_regex(texts, WHOLE, r"\1\2\3"))


def fold(texts: Sequence[str]) -> list[str]:
    return list(folded(pa.array(texts, pa.string())).to_pylist()) if texts else []


def among(texts: pa.Array, others: Sequence[str]) -> Bools:
    """Whether each text is one of the others, once both are folded."""
    return flags(pc.is_in(folded(texts), folded(pa.array(others, pa.string()))))


def shape(text: str) -> str:
    """What the values of one column tend to share: `A12` and `BC3` are both `a0`."""
    return re.sub(r"\D+", "a", re.sub(r"\d+", "0", text.strip()))


def as_texts(values: pa.Array) -> pa.Array:
    """Trimmed text in Unicode's composed form, which is empty for a missing value."""
    kind = values.type
    if pa.types.is_floating(kind):
        return _float_texts(values)
    if pa.types.is_decimal(kind) or pa.types.is_timestamp(kind):
        return pa.array(map(cell_text, values.to_pylist()), pa.string())
    texts = values.cast(pa.string()).fill_null("")
    if pa.types.is_integer(kind):
        return texts
    return pc.utf8_trim_whitespace(pc.ascii_rtrim(composed(texts), "\0"))  # Some databases pad with NULs.


def composed(texts: pa.Array) -> pa.Array:
    """Unicode's form NFC. Some versions of pyarrow decompose when asked for it."""
    if np.frombuffer(texts.buffers()[2] or b"", np.uint8).max(initial=0) <= 0x7F:
        return texts
    accented = pc.invert(pc.string_is_ascii(texts))
    own = [unicodedata.normalize("NFC", text) for text in texts.filter(accented).to_pylist()]
    return pc.replace_with_mask(texts, accented, pa.array(own, pa.string()))


def cell_text(value: object) -> str:
    """One value of a sheet or a DataFrame. A date has no time of day unless it needs one."""
    if isinstance(value, float):
        return float_text(value)
    if isinstance(value, Decimal) and value.is_finite():
        return str(int(value)) if value == int(value) else _plainly_decimal(f"{value.normalize():f}")
    if value is None or value is pd.NaT or value is pd.NA:
        return ""
    return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)


def _float_texts(values: pa.Array) -> pa.Array:
    stored = values.to_numpy(zero_copy_only=False)
    exact = 2.0 ** (np.finfo(stored.dtype).nmant + 1)
    whole = (np.abs(stored) < exact) & (stored == np.trunc(stored))
    integers = pa.array(np.where(whole, stored, 0).astype(np.int64)).cast(pa.string())
    others = pa.array([float_text(number, exact) for number in stored[~whole]], pa.string())
    return pc.replace_with_mask(integers, pa.array(~whole), others)


def float_text(number: float, exact: float = _EXACT) -> str:
    """From `exact` up a number may have lost digits. It gets an exponent, which no id or count may have."""
    if math.isnan(number):
        return ""
    if abs(float(number)) >= exact:
        return f"{number:.15E}"
    return str(int(number)) if number == int(number) else _plainly_decimal(str(number))


def _plainly_decimal(text: str) -> str:
    """`1.234` becomes `1.2340`, which nobody takes for 1234."""
    return text + "0" if text[-4:-3] == "." and abs(float(text)) > 1 else text
