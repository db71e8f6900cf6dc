"""Choosing rows by their values, without losing any to a slip."""

from dataclasses import replace
from difflib import get_close_matches

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Bools, Floats
from topdown.common.errors import UserError
from topdown.inputs.columns import Column
from topdown.inputs.numbers import parsed
from topdown.inputs.request import Request
from topdown.inputs.text import SPREADSHEET_ERROR, among, flags, matches
from topdown.pipeline.reading import Choice

_FEW_ROWS = 100
"""A shorter table may lack any value by chance."""


def meets(column: Column, choice: Choice) -> Bools:
    """Whether each row meets the choice. A range is of completed units, so 0 to 17 takes in 17.5."""
    if choice.ends:
        numbers = _numbers(column)
        named = (choice.ends[0] <= numbers) & (numbers < choice.ends[1] + 1)
    else:
        named = column.marked({column.name: choice.texts})
    column.refuse(matches(column.values, SPREADSHEET_ERROR) & ~named, "is a spreadsheet's error")
    chosen: Bools = named != choice.negated
    return chosen[column.codes]


class Slips:
    """Watches a column for signs that its choice, which is the setting `key`, is not what was meant."""

    def __init__(self, choice: Choice, key: str, loses_rows: bool = False) -> None:
        self._choice, self._key, self._loses_rows = choice, key, loses_rows
        self._unseen = pa.array(filter(None, choice.texts), pa.string())
        self._unlisted: set[str] = set()
        """Some of the column's values that the choice does not name. One may be what a slip stands for."""
        self._rows, self._request = 0, Request()

    def watch(self, column: Column) -> None:
        self._rows, self._request = self._rows + len(column.codes), column.request
        for texts in column.values, column.unlabelled:
            if texts and len(self._unseen):
                self._unseen = self._unseen.filter(~among(self._unseen, texts.to_pylist()))
        if len(self._unseen) and len(self._unlisted) < _FEW_ROWS:
            unlisted = column.values.filter(~column.marked({column.name: self._choice.texts}))
            self._unlisted.update(unlisted[:_FEW_ROWS].to_pylist())
        if not (self._choice.negated or "" in self._choice.texts):
            self._refuse_unknown(column)

    def check(self, table: str) -> None:
        """Refuse a listed value that no row has, if it may stand for one that some row has."""
        if not self._unlisted or "absent_values" in self._request.file.intended:
            return
        for value in self._unseen.to_pylist():
            misspelt = get_close_matches(value, self._unlisted, cutoff=0.75)
            if self._loses_rows or self._rows >= _FEW_ROWS or misspelt:
                raise UserError(
                    f"{self._key}: no row of {table} has {value!r:.80}. Correct it or, if it is right, add "
                    f"absent_values to {self._request.key}.intended"
                )

    def _refuse_unknown(self, column: Column) -> None:
        """A row that is left out because its value cannot be judged must be declared as not stated."""
        unknown = np.isnan(_numbers(column)) if self._choice.ends else flags(pc.equal(column.values, ""))
        unknown &= ~matches(column.values, SPREADSHEET_ERROR)  # `meets` refuses these.
        if (row := column.first(unknown & ~column.marked(column.request.file.not_stated))) is not None:
            what = "is not a number" if column.text(row) else "is empty"
            raise column.error(
                row,
                f"{what}, so {self._key} would leave out such rows. To keep them, give what is to go "
                f"instead, under `not`. To leave them out, set {column.request.key}.not_stated to "
                f"{{{column.name}: [{column.text(row)!r:.80}]}}",
            )


def _numbers(column: Column) -> Floats:
    return parsed(replace(column, values=column.unlabelled or column.values, unlabelled=None))
