"""Refusing an input whose rows are not what its section says: counts for records, or weights for counts."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from topdown.common.arrays import Counts, Floats
from topdown.common.errors import UserError
from topdown.inputs.tables import Chunk, check_total, read_table, table_name
from topdown.inputs.text import fold
from topdown.pipeline.reading import EVERY_COLUMN
from topdown.pipeline.sources import Input

_COUNT = r"n|counts?|freq(uency)?|pop(ulation)?|people|obs_value|anzahl|a?antal"
_COUNT_OR_ANSWER = r"persons|total|number|value"
"""Headings of counts that a record may have too, as a household has a number of persons."""
_IDENTIFIER = r"(id|key|serial|(?<![a-z])(no|nr))$|^id(?![a-z])"
_WEIGHT = r"(?<!un)weight|wgt|gewicht|poids|(?<![a-z])(pond|peso|factor(?![iy])|fexp|wt)|wt[0-9]*$"
_SAMPLE = 1 << 16
"""The first rows, by which the table is judged."""
_RARE = 0.02
"""Records are taken for a table if they would fall into as many different cells less often than this."""
_FEWEST_REPEATS = 20
"""A table that was put together by hand may repeat a few cells."""
_LEAST_WEIGHT = 10
"""A column that is headed as counts is believed, unless they vary and none is smaller than this."""


class Doubts:
    """Watches the rows go by. Every column of a table of counts must be read, or be listed in `ignore`."""

    def __init__(self, source: Input, columns: Sequence[str]) -> None:
        self._read = columns
        self._source, self._name = source, table_name(source.path, "input")
        self._is_table = bool(source.count or source.wide)
        self._unread: dict[str, None] = {}
        self._folders: dict[str, str] = {}
        self._sample: list[Counts] = []
        self._rows = 0

    def add(self, chunk: Chunk, rows: Counts) -> None:
        """`rows` has an entry for each row of the chunk."""
        # A folder such as `run=3` that holds the whole table is no column of it.
        around = {name for name, own in chunk.folders.items() if self._folders.setdefault(name, own) == own}
        unread = [heading for heading in chunk.unread if heading not in around]
        self._unread |= dict.fromkeys(unread)
        if self._is_table and (lost := self._unexplained(unread)):
            raise UserError(
                f"{self._name}: {_columns(lost)} not read. Anyone counted there would be lost, and rows that "
                "differ only there, such as years or a total, would be added up. Declare each, choose rows "
                'with input.where, or list it in input.ignore, where "*" stands for all'
            )
        if (room := _SAMPLE - self._rows) > 0:
            self._sample.append(Counts(*(field[:room].copy() for field in rows)))
        self._rows += len(chunk)

    def check(self, entries: int, total: int) -> None:
        """`entries` is the number of smallest areas times that of cells, and `total` is the counts' sum."""
        sample = Counts.join(self._sample)
        if self._is_table:
            check_total(self._source, total)
        else:
            self._refuse_unread_counts(sample, entries)
        if self._source.count and "counts" not in self._source.intended:
            self._refuse_weights(sample, self._source.count)

    def _refuse_unread_counts(self, sample: Counts, entries: int) -> None:
        """Records soon meet in some cell, and the rows of a table never do."""
        rows = len(sample.counts)
        apart = len(sample.summed().counts) == rows
        too_even = apart and np.prod(1 - np.arange(rows) / float(entries)) < _RARE
        unread = self._unexplained(list(self._unread))
        for heading, key in zip(unread, fold(unread), strict=True):
            plain = bool(re.fullmatch(_COUNT, key))
            possible = too_even and not re.search(_IDENTIFIER, key)
            if not (plain or possible or (apart and re.fullmatch(_COUNT_OR_ANSWER, key))):
                continue
            numbers = _whole_numbers(self._first_rows([heading])[heading])
            # A year is the same in every row, and a serial number goes up by one.
            steady = np.isin(np.diff(numbers), [0, 1]).all()
            if 2 * len(numbers) > rows and (numbers != 1).any() and (plain or not steady):
                raise UserError(
                    f"{self._name}: each row would be counted as one record, but the column {heading!r:.60} "
                    "looks like counts. If it is, name it in input.count; if not, list it in input.ignore"
                )

    def _refuse_weights(self, sample: Counts, heading: str) -> None:
        key = fold([heading])[0]
        if re.search(_WEIGHT, key):
            sign = "is headed like a survey weight"
        elif self._like_weighted_records(sample, key):
            sign = "looks like a survey weight, as many rows repeat an area and a cell"
        else:
            return
        raise UserError(
            f"{self._name}: {heading!r} {sign}. The guarantee would not hold: the noise hides one counted "
            "person, and a respondent counts for many. Remove input.count, and declare the weight under "
            "sums. If it does count people, each of them once, add counts to input.intended"
        )

    def _like_weighted_records(self, sample: Counts, key: str) -> bool:
        """Whether many rows repeat a cell, and are told apart by nothing but an identifier."""
        rows = pd.DataFrame({0: sample.areas, 1: sample.cells})
        if not _repetitive(rows) or sample.counts.max() <= 1:
            return False
        like_weights = _LEAST_WEIGHT <= sample.counts.min() < sample.counts.max()
        if re.fullmatch(f"{_COUNT}|{_COUNT_OR_ANSWER}", key) and not like_weights:
            return False
        if not self._unread:
            return True
        others = self._first_rows(list(self._unread))
        return _repetitive(rows.join(others.loc[:, others.nunique() < len(others)]))

    def _first_rows(self, headings: Sequence[str]) -> pd.DataFrame:
        """The sample's text in some unread columns. They are read only now, as few inputs raise a doubt."""
        parts, rows = [], 0
        for chunk in read_table(self._source, self._read, "input", optional=headings):
            texts = {name: chunk.column(name).texts().to_pandas() for name in chunk.arrays}
            parts.append(pd.DataFrame(texts, index=range(len(chunk)), columns=list(headings)))
            if (rows := rows + len(chunk)) >= _SAMPLE:
                break
        return pd.concat(parts, ignore_index=True).iloc[:_SAMPLE].fillna("").astype(str)

    def _unexplained(self, headings: Sequence[str]) -> list[str]:
        ignored = set(fold(self._source.ignore))
        keys = zip(headings, fold(headings), strict=True)
        return [] if EVERY_COLUMN in ignored else [heading for heading, key in keys if key not in ignored]


def _whole_numbers(texts: "pd.Series[str]") -> Floats:
    """Those of the texts that are whole numbers, however their thousands are marked."""
    whole = texts[texts.str.fullmatch(r"[0-9]+([ ,.'][0-9]{3})*([.,]0)?")]
    return whole.str.replace(r"[.,]0$|[^0-9]", "", regex=True).to_numpy(float)


def _repetitive(rows: pd.DataFrame) -> bool:
    return bool(rows.duplicated().sum() >= max(_FEWEST_REPEATS, len(rows) / 3))


def _columns(headings: Sequence[str]) -> str:
    listed = ", ".join(f"{heading!r:.60}" for heading in headings[:50]) + ", ..." * (len(headings) > 50)
    return f"the column {listed} is" if len(headings) == 1 else f"the columns {listed} are"
