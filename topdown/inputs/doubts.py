"""Refusing rows that are not what they seem: counts for records, weights for counts, or totals for areas."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from topdown.common.arrays import Counts, Floats, Ints, run_starts
from topdown.common.errors import UserError
from topdown.geography.tree import Geography, changes, ranked
from topdown.inputs.chunks import Chunk, check_total, read_table, table_name
from topdown.inputs.columns import Column
from topdown.inputs.formats.text import fold
from topdown.inputs.ids import id_lengths
from topdown.pipeline.sources import EVERY_COLUMN, Input, LevelSource

_COUNT = r"n|counts?|freq(uency)?|pop(ulation)?|people|obs_value|anzahl|a?antal"
_COUNT_OR_ANSWER = r"persons|total|number|value"
"""Headings of counts that a record may have too, as a household has a number of persons."""
_IDENTIFIER = r"(id|key|serial|(?<![a-z])(no|nr))$|^id(?![a-z])"
_WEIGHT = r"(?<!un)weight|wgt|gewicht|poids|(?<![a-z])(pond|peso|factor(?![iy])|fexp|wt)|wt[0-9]*$"
_MOST_LISTED = 50
_SAMPLE = 1 << 16
"""The first rows, by which the table is judged."""
_RARE = 0.02
"""Records are taken for a table if they would fall into as many different cells less often than this."""
_FEWEST_REPEATS = 20
"""A table that was put together by hand may repeat a few cells."""
_LEAST_WEIGHT = 10
"""A column that is headed as counts is believed, unless they vary and none is smaller than this."""
LEAVE_OUT = "Leave such rows out with geography.where"
ALL_AREAS = "If every row is an area, set geography.all_areas to true"
MOST_AREAS = 2**20
"""The rows of a worksheet. A longer list of areas comes from a database, and is not searched for sums."""

_ODDS = 20
"""How many times more areas must equal the sum of their siblings than chance would bring about."""
_ODDS_OF_ONE = 200
"""The same for a single area, which is all that a tiny table can show."""
_MIXER = np.int64(0x2545F4914F6CDD1D)  # Odd, and so no two cells get the same product.


class Doubts:
    """Watches the rows go by. Every column of a table of counts must be read, or be listed in `ignore`."""

    def __init__(self, source: Input, columns: Sequence[str]) -> None:
        self._read = columns
        self._source = source
        self._name = table_name(source.path, "input")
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
    listed = ", ".join(f"{heading!r:.60}" for heading in headings[:_MOST_LISTED])
    if len(headings) > _MOST_LISTED:
        listed += ", ..."
    return f"the column {listed} is" if len(headings) == 1 else f"the columns {listed} are"


def check_own_ancestors(ids: Column, ancestors: Column, level: LevelSource) -> None:
    """Look for smallest areas that have siblings, and the id of their ancestor at this level."""
    if pc.max(pc.binary_length(ancestors.values)).as_py() < pc.min(pc.binary_length(ids.values)).as_py():
        return
    own = np.asarray(pc.index_in(ids.values, ancestors.values).fill_null(-1))[ids.codes] == ancestors.codes
    families = np.bincount(ancestors.codes) > 1
    if not len(rows := np.flatnonzero(own & families[ancestors.codes])):
        return
    # Now and then a district is named after its town.
    if level.prefix or (len(rows) > 1 and 2 * len(rows) > families.sum()):
        cause = f"is also the id of its {ancestors.name}, so this row looks like a total"
        raise ids.error(int(rows[0]), f"{cause}. {LEAVE_OUT}. {ALL_AREAS}")


class Subtotals:
    """Finds an area whose counts are the sums of its siblings', from two numbers for each area.

    They are its total, and a hash of its counts that adds up as they do.
    """

    def __init__(self, geography: Geography) -> None:
        self._geography = geography
        self._sums = np.zeros((2, len(geography.table)), np.int64)
        self._largest = np.zeros(len(geography.table), np.int64)
        self._filled = np.zeros(len(geography.table), np.int64)
        self._unit = 0
        """The greatest common divisor of all the counts."""

    def add(self, rows: Counts) -> None:
        mixed = (rows.cells + 1) * _MIXER
        np.add.at(self._sums[0], rows.areas, rows.counts)
        np.add.at(self._sums[1], rows.areas, (mixed ^ (mixed >> 32)) * rows.counts)
        np.maximum.at(self._largest, rows.areas, rows.counts)
        np.add.at(self._filled, rows.areas, np.sign(rows.counts))
        if self._unit != 1:
            self._unit = int(np.gcd.reduce(rows.counts, initial=self._unit))

    def check(self, table: str) -> None:
        for found, tried, others in self._searches():
            odds = _ODDS if len(found) > 1 else _ODDS_OF_ONE
            if len(found) and np.median(self._rarity(found)) * len(found) >= odds * tried:
                area = self._geography.levels[-1].ids[int(found[0])].as_py()
                raise UserError(
                    f"{table}: the counts of {area!r} are the sums of {others}, so it looks like a total, "
                    f"whose people would count twice. {LEAVE_OUT} and input.where. {ALL_AREAS}"
                )

    def _rarity(self, areas: Ints) -> Floats:
        """About once in how many groups chance would make each of these areas the sum of its siblings.

        A count of n matches once in n, and more often if all counts are round. The area's other counts must
        match too, unless they only repeat the first.
        """
        totals, largest = self._sums[0, areas], self._largest[areas]
        others = np.where(totals == largest * self._filled[areas], 1, totals - largest)
        rarity: Floats = largest / self._unit * others
        return rarity

    def _searches(self) -> Iterator[tuple[Ints, int, str]]:
        """For each kind of group: the areas that equal the rest of theirs, the groups tried, and its name."""
        for level in self._geography.levels[-2::-1]:
            groups = self._geography.areas_of(level.name)[1]
            yield *self._halves(groups), f"the other areas of its {level.name}"
        yield *self._halves(np.zeros(self._sums.shape[1], np.int32)), "all the other areas"
        if np.ptp(id_lengths(self._geography.levels[-1].ids)):
            yield *self._beginnings(), "the areas whose ids begin with its own"

    def _halves(self, groups: Ints) -> tuple[Ints, int]:
        """The areas that are half of their group, and the groups tried. A group's areas stand together."""
        starts = run_starts(groups)
        sums = np.add.reduceat(self._sums, starts, axis=1)
        tried = np.add.reduceat(self._sums[0] > 0, starts, dtype=np.int32) > 2  # Two equal areas are no sum.
        halves = np.flatnonzero(2 * self._sums[1] == sums[1].take(groups))
        own = groups[halves]
        return halves[(2 * self._sums[0, halves] == sums[0, own]) & tried[own]], int(tried.sum())

    def _beginnings(self) -> tuple[Ints, int]:
        """Codes such as NUTS, where XA1 is the sum of XA11 and XA12 though no level says so."""
        ids, ranks = ranked(self._geography.levels[-1].ids)
        lengths, order = id_lengths(ids), np.argsort(ranks)
        sums = np.vstack([self._sums, self._sums[:1] > 0])[:, order]
        found, tried = [np.zeros(0, np.int64)], 0
        for length in np.unique(lengths)[:-1].tolist():
            starts = np.flatnonzero(changes(pc.utf8_slice_codeunits(ids, 0, length)))
            whole = np.add.reduceat(sums, starts, axis=1)
            heads = (lengths[starts] == length) & (whole[2] > 2)
            found.append(order[starts[heads & (2 * sums[:2, starts] == whole[:2]).all(axis=0)]])
            tried += int(heads.sum())
        return np.concatenate(found), tried
