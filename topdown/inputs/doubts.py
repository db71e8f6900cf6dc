"""Signs that the input's rows are not what its section says: records for counts, or weights for counts."""

import logging
import re
from collections.abc import Sequence

import numpy as np

from topdown.common.arrays import Counts
from topdown.common.errors import UserError
from topdown.inputs.tables import Chunk, table_name
from topdown.inputs.text import fold
from topdown.pipeline.reading import EVERY_COLUMN
from topdown.pipeline.sources import Input

_log = logging.getLogger(__name__)
_COUNT = r"n|counts?|freq(uency)?|pop(ulation)?|people|persons|total|number|(obs_)?value|anzahl|a?antal"
_WEIGHT = r".*(weight|wgt|gewicht|poids|pond|peso|factor|fexp).*|.*wt[0-9]*|wt.*"
_SAMPLE = 1 << 16
"""The rows that are searched for repeats. Of a longer table, it is not known that it has none."""
_FEWEST = 20
"""Fewer rows than this repeat, or fail to, by chance."""


class Doubts:
    """Watches the rows go by, and then warns of what it saw."""

    def __init__(self, source: Input) -> None:
        self._source, self._name = source, table_name(source.path, "input")
        self._unread: dict[str, None] = {}
        self._sample: list[Counts] = []
        self._rows = 0

    def add(self, chunk: Chunk, rows: Counts) -> None:
        """`rows` has an entry for each row of the chunk."""
        self._unread |= dict.fromkeys(chunk.unread)
        stored = [heading for heading in chunk.unread if heading not in chunk.folders]
        if self._source.wide and (lost := self._unexplained(stored)):
            raise UserError(
                f"{self._name}: {_columns(lost)} not read, so anyone counted there would be lost. Declare "
                'each, or list it in input.ignore, where "*" stands for all'
            )
        if (room := _SAMPLE - self._rows) > 0:
            self._sample.append(Counts(*(field[:room].copy() for field in rows)))
        self._rows += len(chunk)

    def warn(self, entries: int) -> None:
        """`entries` is the number of smallest areas times the number of cells."""
        sample = Counts.join(self._sample)
        distinct = len(sample._replace(counts=np.ones_like(sample.counts)).summed().counts)
        repeats, unread = len(sample.counts) - distinct, self._unexplained(list(self._unread))
        if not (self._source.count or self._source.wide):
            # Records that fill half of the table would surely meet in some cell.
            self._warn_of_counts(unread, not repeats and distinct >= max(_FEWEST, entries / 2))
            return
        if unread and (repeats or self._rows > _SAMPLE):
            self._warn_of_sums(unread)
        if self._source.count:
            explained = self._unread and not unread and EVERY_COLUMN not in self._source.ignore
            repetitive = repeats >= max(_FEWEST, distinct / 2) and sample.counts.max() > 1
            self._warn_of_weights(repetitive and not explained)

    def _warn_of_counts(self, unread: Sequence[str], like_a_table: bool) -> None:
        named = [each for each, key in zip(unread, fold(unread), strict=True) if re.fullmatch(_COUNT, key)]
        if suspects := named or (unread if like_a_table else []):
            _log.warning(
                "%s: each row is counted as one record, and %s not read. If a column holds counts, name it "
                "in input.count; if none does, list them in input.ignore.",
                self._name,
                _columns(suspects),
            )

    def _warn_of_sums(self, unread: Sequence[str]) -> None:
        _log.warning(
            "%s: %s not read, so rows that differ only there are added up. That counts people twice if it "
            "holds several years, or a total. Choose rows with input.where or, if the sum is meant, list the "
            "column in input.ignore.",
            self._name,
            _columns(unread),
        )

    def _warn_of_weights(self, like_records: bool) -> None:
        if like_records or re.fullmatch(_WEIGHT, fold([str(self._source.count)])[0]):
            _log.warning(
                "%s: these rows look like records, with a survey weight in %r. If so, THE GUARANTEE DOES NOT "
                "HOLD: the noise hides one counted person, and a respondent counts for many. Remove "
                "input.count, and declare the weight under sums.",
                self._name,
                self._source.count,
            )

    def _unexplained(self, headings: Sequence[str]) -> list[str]:
        ignored = set(fold(self._source.ignore))
        keys = zip(headings, fold(headings), strict=True)
        return [] if EVERY_COLUMN in ignored else [heading for heading, key in keys if key not in ignored]


def _columns(headings: Sequence[str]) -> str:
    listed = ", ".join(f"{heading!r:.60}" for heading in headings[:50]) + ", ..." * (len(headings) > 50)
    return f"the column {listed} is" if len(headings) == 1 else f"the columns {listed} are"
