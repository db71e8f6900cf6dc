"""Columns that know where they came from, and what their text means."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown import limits
from topdown.arrays import Bools, Floats, Ints
from topdown.errors import UserError, unknown
from topdown.geography.ids import changes, ranked, run_numbers
from topdown.schema import Axis

Place = Callable[[int], str]
"""Names a row for a message, as in `persons.csv, line 7`. It may read the file again to do so."""

_WHOLE = r"^\+?0*([0-9]+)(?:[.,]0+)?$|^(-)0*([1-9][0-9]*)(?:[.,]0+)?$"
_GROUPED = r"^\+?[1-9][0-9]{0,2}([.,][0-9]{3})+$"
_NUMBER = r"^[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,3})?$"


def flags(mask: pa.Array | Bools) -> Bools:
    return np.asarray(mask, bool)


def matches(texts: pa.Array, pattern: str) -> Bools:
    return flags(pc.match_substring_regex(texts, pattern))


def folded(texts: pa.Array) -> pa.Array:
    """Headings or labels without what saving a file may change: case, spacing and a number's zeros."""
    texts = pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(texts, "NFC")), r"[\s\p{Z}]+", " ")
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
    if pa.types.is_floating(values.type):
        return pa.array([float_text(value) for value in values.to_numpy(zero_copy_only=False)], pa.string())
    return pc.utf8_trim_whitespace(values.cast(pa.string()).fill_null(""))


def float_text(number: float | np.floating[Any]) -> str:
    """A stored float as text that shows no digit it may have lost, and no doubtful decimal point."""
    if number != number:
        return ""
    if abs(number) >= (2**24 if isinstance(number, np.float32) else 1e15):
        return np.format_float_scientific(number, trim="0")
    if number == int(number):
        return str(int(number))
    text = str(number)
    return text + "0" if text[-4:-3] == "." else text


def numbers(column: Column) -> Floats:
    """Each of the column's `values` as a number from zero to the limit on the population."""
    column.require()
    cause = "is ambiguous: its mark may separate thousands or decimals. Save numbers without separators"
    column.refuse(matches(column.values, _GROUPED), cause)
    numeric = matches(column.values, _NUMBER)
    column.refuse(~numeric, "is not a number")
    texts = pc.if_else(numeric, pc.replace_substring(column.values, ",", "."), "0")
    values: Floats = texts.cast(pa.float64()).to_numpy()
    column.refuse(values < 0, "is negative")
    column.refuse(values > limits.POPULATION, f"is over the limit of {limits.POPULATION:,}")
    return values


def whole_numbers(column: Column) -> Ints:
    """Each row as a count."""
    values = numbers(column)
    column.refuse(values % 1 != 0, "is not a whole number")
    return values.astype(np.int64)[column.codes]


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
