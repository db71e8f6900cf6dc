"""Columns of text that know where they came from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError
from topdown.geography.ids import changes, ranked, run_numbers
from topdown.inputs.request import Request
from topdown.inputs.text import WHOLE, among, as_texts, flags, matches
from topdown.pipeline.reading import EVERY_COLUMN

Place = Callable[[int], str]
"""Names a row for a message, as in `persons.csv, line 7`. It may read the file again to do so."""

_SMALL_CODES = 1 << 16  # A table of so many stays in the processor's cache.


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
        if all(part.unlabelled is None for part in parts):
            return Column(parts[0].name, values, codes, place, parts[0].request)
        unlabelled = pa.concat_arrays([part.unlabelled or part.values for part in parts])
        return Column(parts[0].name, values, codes, place, parts[0].request, unlabelled)

    def labelled(self, labels: Mapping[str, str]) -> "Column":
        """The column as the program that saved it shows it. A label that is a number hides its code."""
        shown = as_texts(pa.array([labels.get(code, code) for code in self.values.to_pylist()], pa.string()))
        hint = f" (by its label; {self.request.key}.codes reads codes)"
        return replace(
            self,
            values=shown,
            place=lambda row: self.place(row) + hint * (self.text(row) in labels),
            unlabelled=pc.if_else(matches(shown, WHOLE), shown, self.values),
        )

    def marked(self, marks: Mapping[str, Sequence[str]]) -> Bools:
        """Which `values` are among the marks that are declared for this column, or for every column."""
        own = [*marks.get(EVERY_COLUMN, ()), *marks.get(self.name, ())]
        if not own:
            return np.zeros(len(self.values), bool)
        return among(self.values, own) | among(self.unlabelled or self.values, own)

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
