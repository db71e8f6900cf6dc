"""Choosing rows by their values, without losing any to a slip."""

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Bools, Floats
from topdown.inputs.columns import Column
from topdown.inputs.numbers import parsed
from topdown.inputs.text import SPREADSHEET_ERROR, among, flags, matches
from topdown.pipeline.reading import Choice

_log = logging.getLogger(__name__)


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

    def __init__(self, choice: Choice, key: str) -> None:
        self._choice, self._key = choice, key
        self._unseen = pa.array(choice.texts, pa.string())
        self._warned = choice.negated or "" in choice.texts

    def watch(self, column: Column) -> None:
        for texts in column.values, column.unlabelled:
            if texts and len(self._unseen):
                self._unseen = self._unseen.filter(~among(self._unseen, texts.to_pylist()))
        if not self._warned:
            unknown = np.isnan(_numbers(column)) if self._choice.ends else flags(pc.equal(column.values, ""))
            if (row := column.first(unknown)) is not None:
                what = "is not a number" if column.text(row) else "is empty"
                _log.warning("%s", column.error(row, f"{what}, so {self._key} leaves out such rows"))
                self._warned = True

    def warn(self, table: str) -> None:
        if len(self._unseen):
            _log.warning("%s: no row of %s has %.200s", self._key, table, self._unseen.to_pylist())


def _numbers(column: Column) -> Floats:
    return parsed(replace(column, values=column.unlabelled or column.values, unlabelled=None))
