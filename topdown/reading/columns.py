"""Columns of text that know where they came from, and the numbers that they hold."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common import limits
from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.errors import UserError
from topdown.geography.tree import changes, ranked, run_numbers
from topdown.reading.formats.tables import Codebook, Request
from topdown.reading.formats.text import GROUPED, all_digits, among, as_texts, flags, matches
from topdown.reading.sources import EVERY_COLUMN

Place = Callable[[int], str]
"""Names a row for a message, as in `persons.csv, line 7`. It may read the file again to do so."""

SPREADSHEET_ERROR = r"^#[A-Z][A-Z/0_]*[!?]$|^#N/A$"
_SMALL_CODES = 1 << 16  # A table of so many stays in the processor's cache.
_NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?$"
_ROUNDED = r"^[0-9][.,]([0-9]{1,5}[eE]|[0-9]{15}E)\+"
_LIKE_MISSING = r"^-[0-9]+$|^9+[6-9]$"
_ISO_DATE = r"^([0-9]{4})[-/.]?([0-9]{2})[-/.]?([0-9]{2})([ T][0-9:.]+)?$"
_THOUSANDS = {",": r"\.", r"\.": ",", r"[\p{Z}'\x{2019}]": "[.,]"}
"""The pattern of each mark between thousands, and that of the decimal mark which goes with it."""
_NO_SETTINGS = Request()


@dataclass(frozen=True, eq=False)
class Column:
    """Row `i` holds the trimmed text `values[codes[i]]`, which is empty where the value is missing.

    Work is done on `values`, which are usually far fewer than the rows.
    """

    name: str
    values: pa.Array
    codes: Ints
    place: Place
    request: Request = _NO_SETTINGS
    """The settings of the table that it is from."""
    labels: pa.Array | None = None
    """Where `values` are the codes of a statistical package's file, the label of each, or else its code."""
    missing: Bools | None = None
    """Which `values` such a file declares missing."""

    @staticmethod
    def of(
        name: str, array: pa.Array, place: Place, request: Request = _NO_SETTINGS, runs: bool = False
    ) -> "Column":
        """With `runs`, only neighbouring rows share a value, which is quicker where most values differ."""
        try:
            values, codes = _encoded(array, runs)
            return Column(name, as_texts(values), codes, place, request)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise UserError(f"{place(0)}: {name} holds {array.type}, not text, numbers or dates") from None

    @staticmethod
    def join(parts: "Sequence[Column]") -> "Column":
        """The rows of all the parts, one after another."""
        places, firsts = [part.place for part in parts], np.cumsum([0, *(len(part.codes) for part in parts)])

        def place(row: int) -> str:
            part = int(np.searchsorted(firsts, row, "right")) - 1
            return places[part](row - int(firsts[part]))

        starts = np.cumsum([0, *(len(part.values) for part in parts[:-1])], dtype=np.int32)
        codes = np.concatenate([part.codes + start for part, start in zip(parts, starts, strict=True)])
        values = pa.concat_arrays([part.values for part in parts])
        joined = Column(parts[0].name, values, codes, place, parts[0].request)
        if all(part.missing is None for part in parts):
            return joined
        labels = pa.concat_arrays([part.by_labels().values for part in parts])
        return replace(joined, labels=labels, missing=np.concatenate([part.declared() for part in parts]))

    def described(self, codebook: Codebook) -> "Column":
        """The column with what its file says of the codes. The setting `codes` leaves it one reading."""
        settled = self.request.file.codes
        by_codes = settled.get(self.name, settled.get(EVERY_COLUMN))
        missing = self.matches(r"^\.[a-zA-Z_]$")  # Lettered codes, such as `.a`.
        for first, last in codebook.missing:
            if isinstance(first, int | float):
                numbers = pd.to_numeric(self.values.to_pandas(), errors="coerce").to_numpy(float)
                missing = missing | ((first <= numbers) & (numbers <= last))
            else:
                missing = missing | among(self.values, [str(first)])
        column = replace(self, missing=missing)
        if by_codes or not codebook.labels:
            return column
        labels = [codebook.labels.get(code) or code for code in self.values.to_pylist()]
        column = replace(column, labels=as_texts(pa.array(labels, pa.string())))
        return column if by_codes is None else column.by_labels()

    def by_labels(self) -> "Column":
        return replace(self, values=self.labels or self.values, labels=None)

    def refuse_labelled(self, bad: Bools, cause: str) -> None:
        if (row := self.first(bad)) is not None:
            raise self.error(row, f"is labelled {self.by_labels().text(row)!r:.80}{cause}")

    def refuse_two_readings(self, doubtful: Bools) -> None:
        """Raise for the first row that holds one of these `values`, whose code or label may be meant."""
        hint = f"Set {self.request.key}.codes to {{{self.name}: true}} for the codes, or false for the labels"
        self.refuse_labelled(doubtful, f", and either might be meant. {hint}")

    @property
    def empty(self) -> Bools:
        return flags(pc.equal(self.values, ""))

    def matches(self, pattern: str) -> Bools:
        return matches(self.values, pattern)

    def listed(self, texts: Sequence[str]) -> Bools:
        """Which `values` are among the texts, by code or by label."""
        by_code = among(self.values, texts) if texts else np.zeros(len(self.values), bool)
        if self.labels is None or not texts:
            return by_code
        by_label = among(self.labels, texts)
        self.refuse_two_readings(by_label & ~by_code & among(self.labels, self.values.to_pylist()))
        return by_code | by_label

    def marked(self, marks: Mapping[str, Sequence[str]]) -> Bools:
        """Which `values` are among the marks for this column, or for every column."""
        return self.listed([*marks.get(EVERY_COLUMN, ()), *marks.get(self.name, ())])

    def declared(self) -> Bools:
        """Which `values` the file itself declares missing."""
        return np.zeros(len(self.values), bool) if self.missing is None else self.missing

    def marked_not_stated(self) -> Bools:
        """By the settings or by the file."""
        return self.marked(self.request.file.not_stated) | self.declared()

    def unstated(self) -> Bools:
        return self.empty | self.marked_not_stated()

    def blanking(self, blank: Bools) -> "Column":
        """The column with those `values` emptied."""
        return self.holding(pc.if_else(blank, "", self.values)) if blank.any() else self

    def holding(self, values: pa.Array) -> "Column":
        return replace(self, values=values)

    def distinct(self) -> "Column":
        """The same rows, with `values` sorted and none repeated."""
        values, ranks = ranked(self.values)
        return replace(self, values=values, codes=ranks[self.codes], labels=None, missing=None)

    def take(self, rows: Ints) -> "Column":
        return replace(self, codes=self.codes[rows], place=lambda row: self.place(int(rows[row])))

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

    def refuse_errors(self, among: Bools | bool = True) -> None:
        self.refuse(among & self.matches(SPREADSHEET_ERROR), "is a spreadsheet's error")

    def require(self) -> None:
        """Refuse missing values."""
        if (row := self.first(self.empty)) is not None:
            raise UserError(f"{self.place(row)}: {self.name} is missing")


def _encoded(array: pa.Array, runs: bool) -> tuple[pa.Array, Ints]:
    """The values, and each row's position among them. Small codes are counted, not hashed."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if runs and not array.null_count:
        first = changes(array)
        return array.filter(first), run_numbers(first)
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
        texts = pc.if_else(column.listed(file.zero), "0", texts)
    if not all_digits(texts):
        texts = _plain(column, in_ascii(texts), file.thousands or thousands)
    values: Floats = texts.cast(pa.float64()).to_numpy(zero_copy_only=False)
    if places := file.decimals.get(column.name):
        pointed = flags(pc.match_substring(texts, ".").fill_null(False))
        column.refuse(pointed, f"has decimals of its own, so {column.request.key}.decimals does not fit it")
        return values / 10.0**places
    return values


def stated_numbers(column: Column, apart: Bools | bool = False) -> Floats:
    """Each of `values` as a number, but NaN for a mark for not stated, and for those that are set `apart`."""
    apart, key = apart | column.marked_not_stated(), column.request.key
    if column.labels is not None:  # Stata cannot declare a number missing, so there 99 is only labelled so.
        worded = ~apart & column.matches(_LIKE_MISSING) & ~matches(column.labels, "[0-9]")
        hint = f"list it in {key}.not_stated; if it is, set {key}.codes to {{{column.name}: true}}"
        column.refuse_labelled(worded, f". If it is no number, {hint}")
    return np.where(apart, np.nan, parsed(column.blanking(apart)))


def ages(column: Column, day: date) -> Column:
    """Dates of birth as completed years on `day`. Somebody who is born later has an age below 0."""
    file, key, unstated = column.request.file, column.request.key, column.unstated()
    iso = pc.replace_substring_regex(column.values, _ISO_DATE, r"\1-\2-\3")
    born = pd.to_datetime(iso.to_pandas(), format="%Y-%m-%d", errors="coerce")
    if file.date_format:
        texts = column.values
        if re.fullmatch("(%[Ymd])+", file.date_format):  # A number has lost the zero of 01031980.
            texts = pc.utf8_lpad(texts, len("DDMMYYYY"), "0")
        own = pd.to_datetime(texts.to_pandas(), format=file.date_format, errors="coerce")
        born = own.where(own.notna(), born.where(~flags(pc.ascii_is_decimal(texts))))
    hint = f"Set {key}.date_format, as in '%d.%m.%Y', or list it in {key}.not_stated"
    example = day.strftime(file.date_format or "%Y-%m-%d")
    column.refuse(born.isna().to_numpy() & ~unstated, f"is not a date such as {example}. {hint}")
    before_birthday = 100 * born.dt.month + born.dt.day > 100 * day.month + day.day
    years = as_texts(pa.array((day.year - born.dt.year - before_birthday).mask(unstated)))
    # The marks were for the dates, and must not be taken to mean ages.
    request = replace(column.request, file=file.model_copy(update={"not_stated": {}, "zero": ()}))
    return Column(column.name, years, column.codes, column.place, request, missing=unstated)


def in_ascii(texts: pa.Array) -> pa.Array:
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
        pattern = rf"^[-+]?[1-9][0-9]{{0,2}}({mark}[0-9]{{2,3}})*{mark}[0-9]{{3}}({point}[0-9]*)?$"
        if (grouped := matches(texts, pattern)).any():
            texts = pc.if_else(grouped & ~decimal, pc.replace_substring_regex(texts, mark, ""), texts)
    texts = pc.replace_substring(texts, ",", ".")
    return pc.if_else(matches(texts, _NUMBER), texts, None)


def numbers(column: Column, thousands: str | None = None) -> Floats:
    """Each of the column's `values` as a finite number. Anything else is refused."""
    own = column.request.file.not_stated.get(column.name, ())  # A count may well be 99.
    column.refuse(column.declared() | column.listed(own), "is a mark for not stated, and not a number")
    values = parsed(column, thousands)
    if "" not in column.request.file.zero:
        column.require()
    if (unread := ~np.isfinite(values)).any():
        hint = f"If it stands for 0, list it in {column.request.key}.zero"
        column.refuse(unread & column.matches(r"^[^\pL\pN]+$"), f"is not a number. {hint}")
        column.refuse(unread, "is not a number")
    return values


def whole_numbers(column: Column) -> Ints:
    """Each row as a count."""
    values = _not_negative(column, None)
    column.refuse(values % 1 != 0, "is not a whole number")
    rounded = column.matches(_ROUNDED) & ~shows_every_digit(column.values)
    column.refuse(rounded, "may have lost digits to scientific notation")
    return values.astype(np.int64).take(column.codes)


def shows_every_digit(texts: pa.Array) -> Bools:
    """Which texts have an exponent and yet all their digits, as `1.500E+03` has."""
    parts = pc.extract_regex(texts, r"^[0-9](?:\.(?P<decimals>[0-9]{1,14}))?[eE]\+(?P<power>[0-9]{2})$")
    decimals, power = parts.flatten()
    return flags(pc.greater_equal(pc.utf8_length(decimals), power.cast(pa.int32())).fill_null(False))


def sizes(column: Column) -> Ints | Floats:
    """Each row as a non-negative number: integers if all are whole."""
    values = _not_negative(column, _evident_thousands(column))
    return values[column.codes] if (values % 1).any() else values.astype(np.int64)[column.codes]


def coordinates(column: Column) -> Floats:
    """Each row as a signed number, or NaN for an empty cell."""
    values, unstated = parsed(column, _evident_thousands(column)), column.unstated()
    column.refuse(~np.isfinite(values) & ~unstated, "is not a number")
    return np.where(unstated, np.nan, values)[column.codes]


def _evident_thousands(column: Column) -> str | None:
    """In a public column that is read whole, a `2.5` settles what `1.234` means."""
    pointed = column.matches(r"^[^,.]*\.[^,.]*$") & ~column.matches(GROUPED)
    return "," if pointed.any() else None


def _not_negative(column: Column, thousands: str | None) -> Floats:
    values = numbers(column, thousands)
    column.refuse(values < 0, "is negative")
    column.refuse(values > limits.POPULATION, f"is over the limit of {limits.POPULATION:,}")
    return values
