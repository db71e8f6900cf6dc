"""Columns that know where they came from, and what their text means."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common import limits
from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.errors import UserError, unknown
from topdown.common.margins import Axis
from topdown.geography.ids import changes, ranked, run_numbers

Place = Callable[[int], str]
"""Names a row for a message, as in `persons.csv, line 7`. It may read the file again to do so."""

_WHOLE = r"^\+?0*([0-9]+)(?:[.,]0+)?$|^(-)0*([1-9][0-9]*)(?:[.,]0+)?$"
_GROUPED = r"^\+?[1-9][0-9]{0,2}([.,][0-9]{3})+$"
_SPACED = r"^[1-9][0-9]{0,2}([\p{Z}'][0-9]{3})+$"
_ROUNDED = r"^[0-9][.,][0-9]{1,5}[eE]\+"
_NUMBER = r"^[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,3})?$"
_EXACT = 1e15  # Spreadsheets keep fifteen digits.


def flags(mask: pa.Array | Bools) -> Bools:
    return np.asarray(mask, bool)


def matches(texts: pa.Array, pattern: str) -> Bools:
    return flags(pc.match_substring_regex(texts, pattern))


def folded(texts: pa.Array) -> pa.Array:
    """Headings or labels without what saving a file may change: case, spacing and a number's zeros."""
    texts = pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(texts, "NFKC")), r"[\s\p{Z}]+", " ")
    texts = pc.utf8_trim(texts, " \ufeff")
    return pc.if_else(matches(texts, _GROUPED), texts, pc.replace_substring_regex(texts, _WHOLE, r"\1\2\3"))


def fold(texts: Sequence[str]) -> list[str]:
    return list(folded(pa.array(texts, pa.string())).to_pylist())


@dataclass(frozen=True, eq=False)
class Column:
    """Row `i` holds the trimmed text `values[codes[i]]`, which is empty where the value is missing.

    Work is done on `values`, which are usually far fewer than the rows.
    """

    name: str
    values: pa.Array
    codes: Ints
    place: Place

    @staticmethod
    def of(name: str, array: pa.Array, place: Place, runs: bool = False) -> "Column":
        """With `runs`, only neighbouring rows share a value, which is quicker where most values differ."""
        try:
            if pa.types.is_dictionary(array.type):
                array = array.dictionary_decode()
            if runs and not array.null_count:
                first = changes(array)
                return Column(name, _text(array.filter(first)), run_numbers(first), place)
            encoded = pc.dictionary_encode(array, null_encoding="encode")
            codes = encoded.indices.fill_null(0).to_numpy()
            return Column(name, _text(encoded.dictionary), codes, place)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise UserError(f"{place(0)}: {name} holds {array.type}, not text or numbers") from None

    @staticmethod
    def join(parts: "Sequence[Column]", place: Place) -> "Column":
        """The rows of all the parts, one after another."""
        starts = np.cumsum([0, *(len(part.values) for part in parts[:-1])], dtype=np.int32)
        codes = np.concatenate([part.codes + start for part, start in zip(parts, starts, strict=True)])
        return Column(parts[0].name, pa.concat_arrays([part.values for part in parts]), codes, place)

    def holding(self, values: pa.Array) -> "Column":
        return replace(self, values=values)

    def distinct(self) -> "Column":
        """The same rows, with `values` sorted and none repeated."""
        values, ranks = ranked(self.values)
        return replace(self, values=values, codes=ranks[self.codes])

    def texts(self) -> pa.Array:
        """The text of every row."""
        return self.values.take(self.codes)

    def text(self, row: int) -> str:
        return str(self.values[self.codes[row]].as_py())

    def first(self, chosen: pa.Array | Bools) -> int | None:
        """The first row that holds one of the chosen `values`."""
        chosen = flags(chosen)
        if chosen.any() and (rows := chosen[self.codes]).any():
            return int(rows.argmax())
        return None

    def error(self, row: int, cause: str) -> UserError:
        return UserError(f"{self.place(row)}: {self.name} {self.text(row)!r:.80} {cause}")

    def refuse(self, bad: pa.Array | Bools, cause: str) -> None:
        """Raise for the first row that holds one of the bad `values`, if there is any."""
        if (row := self.first(bad)) is not None:
            raise self.error(row, cause)

    def require(self) -> None:
        """Refuse missing values."""
        if (row := self.first(pc.equal(self.values, ""))) is not None:
            raise UserError(f"{self.place(row)}: {self.name} is missing")


def _text(values: pa.Array) -> pa.Array:
    if pa.types.is_decimal(values.type):
        return pc.replace_substring_regex(values.cast(pa.string()).fill_null(""), r"\.0+$", "")
    if pa.types.is_floating(values.type):
        stored = values.to_numpy(zero_copy_only=False)
        exact = 2**24 if values.type == pa.float32() else _EXACT
        whole = (np.abs(stored) < exact) & (stored == np.trunc(stored))
        integers = pa.array(np.where(whole, stored, 0).astype(np.int64)).cast(pa.string())
        others = pa.array([float_text(number, exact) for number in stored[~whole].tolist()], pa.string())
        return pc.replace_with_mask(integers, pa.array(~whole), others)
    return pc.utf8_trim_whitespace(values.cast(pa.string()).fill_null(""))


def float_text(number: float, exact: float = _EXACT) -> str:
    """A stored float as text that shows no digit it may have lost, and no doubtful decimal point."""
    if math.isnan(number):
        return ""
    if abs(number) >= exact:
        return f"{number:.5E}"
    if number == int(number):
        return str(int(number))
    text = str(number)
    return text + "0" if text[-4:-3] == "." and number > 1 else text


def _numbers(column: Column, point_is_decimal: bool = False) -> Floats:
    """Each of the column's `values` as a number from zero to the limit on the population."""
    column.require()
    texts = column.values
    if not pc.all(pc.ascii_is_decimal(texts)).as_py():
        grouped = matches(texts, _GROUPED) & ~(point_is_decimal & matches(texts, r"^[^,]*$"))
        cause = "is ambiguous: its mark may separate thousands or decimals. Save numbers without separators"
        column.refuse(grouped, cause)
        texts = pc.if_else(matches(texts, _SPACED), pc.replace_substring_regex(texts, "[^0-9]", ""), texts)
        column.refuse(~matches(texts, _NUMBER), "is not a number")
        texts = pc.replace_substring(texts, ",", ".")
    values: Floats = texts.cast(pa.float64()).to_numpy()
    column.refuse(values < 0, "is negative")
    column.refuse(values > limits.POPULATION, f"is over the limit of {limits.POPULATION:,}")
    return values


def whole_numbers(column: Column) -> Ints:
    """Each row as a count."""
    values = _numbers(column)
    column.refuse(values % 1 != 0, "is not a whole number")
    column.refuse(matches(column.values, _ROUNDED), "may have lost digits to scientific notation")
    return values.astype(np.int64).take(column.codes)


def amounts(column: Column) -> Ints | Floats:
    """Each row as a non-negative number: integers if all are whole. A `2.5` settles what `1.234` means."""
    pointed = flags(pc.match_substring(column.values, ".")) & ~matches(column.values, _GROUPED)
    values = _numbers(column, point_is_decimal=bool(pointed.any()))
    return values[column.codes] if (values % 1).any() else values.astype(np.int64)[column.codes]


class Labels:
    """Finds an attribute's values in a column, however they are spelled."""

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._exact = pa.array(map(str, axis.values), pa.string())
        self._folded = folded(self._exact)
        self._alike = _repeated(self._folded)
        self._twins = _repeated(pc.utf8_lower(self._exact))

    def positions(self, column: Column) -> Ints:
        """The position on the axis of each of the column's `values`."""
        column.require()
        exact = pc.index_in(column.values, self._exact)
        found = pc.coalesce(exact, pc.index_in(folded(column.values), self._folded))
        positions: Ints = found.fill_null(-1).to_numpy()
        if (row := column.first(positions < 0)) is not None:
            problem = unknown(f"value of {self._axis.name}", column.text(row)[:80], self._axis.values)
            raise UserError(f"{column.place(row)}: {problem}")
        doubtful = self._twins[positions] | self._alike[positions] & flags(exact.is_null())
        if (row := column.first(doubtful)) is not None:
            rivals = self._exact.filter(pc.equal(self._folded, fold([column.text(row)])[0])).to_pylist()
            cause = f"is ambiguous: the declared values {rivals} differ only in case, spacing or zeros"
            raise column.error(row, cause)
        return positions


def _repeated(texts: pa.Array) -> Bools:
    ranks = ranked(texts)[1]
    return np.bincount(ranks)[ranks] > 1
