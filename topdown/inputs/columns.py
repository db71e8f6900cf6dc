"""Columns of text that know where they came from, and the numbers that they hold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common import limits
from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.errors import UserError
from topdown.geography.tree import changes, ranked, run_numbers
from topdown.inputs.formats.header import Request
from topdown.inputs.formats.text import GROUPED, WHOLE, among, as_texts, flags, matches
from topdown.pipeline.sources import EVERY_COLUMN

Place = Callable[[int], str]
"""Names a row for a message, as in `persons.csv, line 7`. It may read the file again to do so."""

_SMALL_CODES = 1 << 16  # A table of so many stays in the processor's cache.
_NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?$"
_ROUNDED = r"^[0-9][.,][0-9]{1,5}[eE]\+"
_THOUSANDS = {",": r"\.", r"\.": ",", r"[\p{Z}'\x{2019}]": "[.,]"}
"""The pattern of each mark between thousands, and that of the decimal mark which goes with it."""


@dataclass(frozen=True, eq=False)
class Column:
    """Row `i` holds the trimmed text `values[codes[i]]`, which is empty where the value is missing.

    Work is done on `values`, which are usually far fewer than the rows.
    """

    name: str
    values: pa.Array
    codes: Ints
    place: Place
    request: Request = field(default_factory=Request)
    """The settings of the table that it is from."""
    unlabelled: pa.Array | None = None
    """Where `values` are the labels of a statistical package's file, the code behind each."""

    @staticmethod
    def of(name: str, array: pa.Array, place: Place, runs: bool = False) -> "Column":
        """With `runs`, only neighbouring rows share a value, which is quicker where most values differ."""
        try:
            if pa.types.is_dictionary(array.type):
                array = array.dictionary_decode()
            if runs and not array.null_count:
                first = changes(array)
                return Column(name, as_texts(array.filter(first)), run_numbers(first), place)
            values, codes = _encoded(array)
            return Column(name, as_texts(values), codes, place)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise UserError(f"{place(0)}: {name} holds {array.type}, not text, numbers or dates") from None

    @staticmethod
    def join(parts: "Sequence[Column]", place: Place) -> "Column":
        """The rows of all the parts, one after another."""
        starts = np.cumsum([0, *(len(part.values) for part in parts[:-1])], dtype=np.int32)
        codes = np.concatenate([part.codes + start for part, start in zip(parts, starts, strict=True)])
        values = pa.concat_arrays([part.values for part in parts])
        unlabelled = None
        if any(part.unlabelled is not None for part in parts):
            unlabelled = pa.concat_arrays([part.by_codes().values for part in parts])
        return Column(parts[0].name, values, codes, place, parts[0].request, unlabelled)

    def labelled(self, labels: Mapping[str, str]) -> "Column":
        """The column as the program that saved it shows it. A label that is a number hides its code."""
        shown = as_texts(pa.array([labels.get(code, code) for code in self.values.to_pylist()], pa.string()))
        hint = f" (by its label; {self.request.key}.codes reads codes)"
        return replace(
            self,
            values=shown,
            place=lambda row: self.place(row) + (hint if self.text(row) in labels else ""),
            unlabelled=pc.if_else(matches(shown, WHOLE), shown, self.values),
        )

    def marked(self, marks: Mapping[str, Sequence[str]]) -> Bools:
        """Which `values` are among the marks that are declared for this column, or for every column."""
        own = [*marks.get(EVERY_COLUMN, ()), *marks.get(self.name, ())]
        if not own:
            return np.zeros(len(self.values), bool)
        return among(self.values, own) | among(self.by_codes().values, own)

    def unstated(self) -> Bools:
        """Which `values` are empty, or are declared marks for not stated."""
        return flags(pc.equal(self.values, "")) | self.marked(self.request.file.not_stated)

    def by_codes(self) -> "Column":
        """The column with the code behind each label."""
        return replace(self, values=self.unlabelled or self.values, unlabelled=None)

    def blanking(self, blank: Bools) -> "Column":
        """The column with those `values` emptied, and no codes behind the rest."""
        return replace(self, values=pc.if_else(blank, "", self.values), unlabelled=None)

    def holding(self, values: pa.Array) -> "Column":
        return replace(self, values=values)

    def distinct(self) -> "Column":
        """The same rows, with `values` sorted and none repeated."""
        values, ranks = ranked(self.values)
        return replace(self, values=values, codes=ranks[self.codes], unlabelled=None)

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


def _encoded(array: pa.Array) -> tuple[pa.Array, Ints]:
    """The distinct values, and each row's position among them. Small codes are counted, not hashed."""
    if pa.types.is_signed_integer(array.type) and len(array) and not array.null_count:
        numbers = array.to_numpy()
        if numbers.min() >= 0 and numbers.max() < _SMALL_CODES:
            used = np.bincount(numbers) > 0
            return pa.array(np.flatnonzero(used)), run_numbers(used).take(numbers)
    encoded = pc.dictionary_encode(array, null_encoding="encode")
    return encoded.dictionary, encoded.indices.fill_null(0).to_numpy()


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
    values = parsed(column, thousands)
    if "" not in column.request.file.zero:
        column.require()
    if (unread := ~np.isfinite(values)).any():
        marks = matches(column.values, r"^[^\pL\pN]+$")
        hint = f"If it stands for 0, list it in {column.request.key}.zero"
        column.refuse(unread & marks, f"is not a number. {hint}")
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
