"""Refusing rows that are not what they seem: counts for records, weights for counts, or totals for parts."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from topdown.common.arrays import Counts, Ints, run_starts
from topdown.common.errors import UserError
from topdown.geography.tree import Geography, changes, ranked
from topdown.inputs.cells import stride
from topdown.inputs.geography import ALL_AREAS, LEAVE_OUT
from topdown.pipeline.model import Pipeline
from topdown.privacy.measure import InputRows
from topdown.reading.chunks import Chunk, check_total, read_table, table_name
from topdown.reading.formats.text import TOTAL, fold
from topdown.reading.ids import id_lengths
from topdown.reading.sources import EVERY_COLUMN, Input

_COUNT = r"n|counts?|freq(uency)?|pop(ulation)?|people|obs_value|anzahl|a?antal"
_COUNT_OR_ANSWER = r"persons|total|number|value"
"""Headings of counts that a record may have too, as a household has a number of persons."""
_IDENTIFIER = r"(id|key|serial|(?<![a-z])(no|nr))$|^id(?![a-z])"
_WEIGHT = r"(?<!un)weight|wgt|gewicht|poids|(?<![a-z])(pond|peso|factor(?![iy])|fexp|wt)|wt[0-9]*$"
_WHOLE_NUMBER = r"[0-9]+([ ,.'][0-9]{3})*([.,]0)?"  # However its thousands are marked.
_MOST_LISTED = 50
_SAMPLE = 1 << 16
"""The first rows, by which the table is judged."""
_RARE = 0.02
"""Records are taken for a table if they would fall into as many different cells less often than this."""
_FEWEST_REPEATS = 20
"""A table that was put together by hand may repeat a few cells."""
_LEAST_WEIGHT = 10
"""A column that is headed as counts is believed, unless they vary and none is smaller than this."""
_MOST_AREAS = 2**20
"""The rows of a worksheet. A longer list of areas comes from a database, and is not searched for sums."""
_MOST_IN_RUNS = 2**16
"""Subtotals of neighbouring rows are a habit of tables for reading, which have no more areas than this."""
_ENTRIES_SEARCHED = 2**18
"""A value that is a total is so in every area, so only areas with about so many entries are looked at."""
_FEWEST_SEARCHED = 100  # Areas, of which many may be empty.

_ODDS = 20
"""How many times more areas must equal the sum of their siblings than chance would bring about."""
_ODDS_OF_ONE = 200
"""The same for a single area, which is all that a tiny table can show."""
_MIXER = np.int64(0x2545F4914F6CDD1D)  # Odd, and so no two cells get the same product.


class Doubts:
    """Watches the rows go by. Every column of a table of counts must be read, or be listed in `ignore`."""

    def __init__(self, source: Input, columns: Sequence[str]) -> None:
        self._source, self._read = source, columns
        self._name = table_name(source.path, "input")
        self._is_table = bool(source.count or source.wide)
        self._unread: dict[str, None] = {}
        self._folders: dict[str, str] = {}
        self._sample = Counts.join([])

    def add(self, chunk: Chunk, rows: Counts) -> None:
        """`rows` has an entry for each row of the chunk."""
        # A folder such as `run=3` that holds the whole table is no column of it.
        around = {name for name, own in chunk.folders.items() if self._folders.setdefault(name, own) == own}
        unread = [heading for heading in chunk.unread if heading not in around]
        self._unread |= dict.fromkeys(unread)
        if self._is_table and (lost := self._unexplained(unread)):
            listed = ", ".join(f"{heading!r:.60}" for heading in lost[:_MOST_LISTED])
            listed += ", ..." if lost[_MOST_LISTED:] else ""
            columns = f"the column {listed} is" if len(lost) == 1 else f"the columns {listed} are"
            raise UserError(
                f"{self._name}: {columns} not read. Anyone counted there would be lost, and rows that "
                "differ only there, such as years or a total, would be added up. Declare each, choose rows "
                'with input.where, or list it in input.ignore, where "*" stands for all'
            )
        if room := _SAMPLE - len(self._sample.counts):
            self._sample = Counts.join([self._sample, Counts(*(field[:room] for field in rows))])

    def check(self, entries: int, total: int) -> None:
        """`entries` is the number of smallest areas times that of cells, and `total` is the counts' sum."""
        if self._is_table:
            check_total(self._source, total)
        else:
            self._refuse_unread_counts(entries)
        if self._source.count and "counts" not in self._source.intended:
            self._refuse_weights(self._source.count)

    def _refuse_unread_counts(self, entries: int) -> None:
        """Records soon meet in some cell, and the rows of a table never do."""
        rows = len(self._sample.counts)
        apart = len(self._sample.summed().counts) == rows
        too_even = apart and np.prod(1 - np.arange(rows) / float(entries)) < _RARE
        unread = self._unexplained(list(self._unread))
        for heading, key in zip(unread, fold(unread), strict=True):
            plain = bool(re.fullmatch(_COUNT, key))
            possible = too_even and not re.search(_IDENTIFIER, key)
            if not (plain or possible or (apart and re.fullmatch(_COUNT_OR_ANSWER, key))):
                continue
            texts = self._first_rows([heading])[heading]
            whole = texts[texts.str.fullmatch(_WHOLE_NUMBER)]
            numbers = whole.str.replace(r"[.,]0$|[^0-9]", "", regex=True).to_numpy(float)
            # A year is the same in every row, and a serial number goes up by one.
            steady = np.isin(np.diff(numbers), [0, 1]).all()
            if 2 * len(numbers) > rows and (numbers != 1).any() and (plain or not steady):
                raise UserError(
                    f"{self._name}: each row would be counted as one record, but the column {heading!r:.60} "
                    "looks like counts. If it is, name it in input.count; if not, list it in input.ignore"
                )

    def _refuse_weights(self, heading: str) -> None:
        key = fold([heading])[0]
        if (headed := re.search(_WEIGHT, key)) or self._like_weighted_records(key):
            repeats = "looks like a survey weight, as many rows repeat an area and a cell"
            raise UserError(
                f"{self._name}: {heading!r} {'is headed like a survey weight' if headed else repeats}. The "
                "guarantee would not hold: the noise hides one counted person, and a respondent counts for "
                "many. Remove input.count, and declare the weight under sums. If it does count people, each "
                "of them once, add counts to input.intended"
            )

    def _like_weighted_records(self, key: str) -> bool:
        """Whether many rows repeat a cell, and are told apart by nothing but an identifier."""
        areas, cells, counts = self._sample
        rows = pd.DataFrame({0: areas, 1: cells})
        if not _repetitive(rows) or counts.max() <= 1:
            return False
        like_weights = _LEAST_WEIGHT <= counts.min() < counts.max()
        if re.fullmatch(f"{_COUNT}|{_COUNT_OR_ANSWER}", key) and not like_weights:
            return False
        others = self._first_rows(list(self._unread))
        return _repetitive(rows.join(others.loc[:, others.nunique() < len(others)]))

    def _first_rows(self, headings: Sequence[str]) -> pd.DataFrame:
        """The sample's text in some unread columns. They are read only now, as few inputs raise a doubt."""
        parts, rows = [], 0
        for chunk in read_table(self._source, self._read, "input", optional=headings):
            parts.append(chunk.texts().reindex(columns=list(headings)))
            if (rows := rows + len(chunk)) >= _SAMPLE:
                break
        return pd.concat(parts, ignore_index=True).iloc[:_SAMPLE].fillna("").astype(str)

    def _unexplained(self, headings: Sequence[str]) -> list[str]:
        ignored = set(fold(self._source.ignore))
        keys = zip(headings, fold(headings), strict=True)
        return [] if EVERY_COLUMN in ignored else [heading for heading, key in keys if key not in ignored]


def _repetitive(rows: pd.DataFrame) -> bool:
    return bool(rows.duplicated().sum() >= max(_FEWEST_REPEATS, len(rows) / 3))


def refusing_clipped(pipeline: Pipeline, chunks: Iterable[InputRows]) -> Iterator[InputRows]:
    """The chunks. A sum whose every amount is clipped would say nothing, and so its unit is likely wrong."""
    assert pipeline.input
    doubted = {} if "clipping" in pipeline.input.intended else dict(pipeline.sums)
    clipped, plain = dict.fromkeys(doubted, 0), dict.fromkeys(doubted, 0)
    for rows in chunks:
        for name, each in list(doubted.items()):
            amounts = rows.amounts[name][pipeline.cells.matches(each.where, rows.counts.cells)]
            inside = amounts[amounts == amounts.clip(*each.ends)]
            clipped[name] += len(amounts) - len(inside)
            plain[name] += len(inside)
            # Zero, and what stands in for a missing amount, are the same in any unit.
            if not np.isin(inside, [0, *(round(own / each.unit) for own in each.missing.values())]).all():
                del doubted[name]
        yield rows
    for name in doubted:
        if clipped[name] >= (_FEWEST_REPEATS if plain[name] else 1):
            raise UserError(
                f"sums.{name}: every amount{' but 0' if plain[name] else ''} lies outside from and to, and "
                "would be clipped. Correct the ends or, if the file leaves out the decimal point, set "
                "input.decimals. If it is meant, add clipping to input.intended"
            )


class _Parts:
    """For each of some areas or values: its total, and a hash of its counts that adds up as they do."""

    def __init__(self, size: int) -> None:
        self.sums = np.zeros((2, size), np.int64)
        self._largest = np.zeros(size, np.int64)
        self._filled = np.zeros(size, np.int64)
        self._unit = 0
        """The greatest common divisor of all the counts."""

    def add(self, parts: Ints, entries: Ints, counts: Ints) -> None:
        """`entries` say where each count lies within its part."""
        mixed = (entries + 1) * _MIXER
        np.add.at(self.sums[0], parts, counts)
        np.add.at(self.sums[1], parts, (mixed ^ (mixed >> 32)) * counts)
        np.maximum.at(self._largest, parts, counts)
        np.add.at(self._filled, parts, np.sign(counts))
        if self._unit != 1:
            self._unit = int(np.gcd.reduce(counts, initial=self._unit))

    def beyond_chance(self, found: Ints, tried: float) -> bool:
        """Whether so many parts would hardly be sums of others by chance, in so many tries.

        A count of n matches once in n, and more often if all counts are round.
        """
        if not len(found):
            return False
        rarity = np.median(self._largest[found] / self._unit * self._others(found))
        return bool(rarity * len(found) >= (_ODDS if len(found) > 1 else _ODDS_OF_ONE) * tried)

    def _others(self, found: Ints) -> Ints:
        """What a part holds besides its largest count. That must match too, unless it only repeats it."""
        totals, largest = self.sums[0, found], self._largest[found]
        return np.where(totals == largest * self._filled[found], 1, totals - largest)

    def halves(self, groups: Ints) -> tuple[Ints, int]:
        """The parts that are half of their group, and the groups tried. A group's parts stand together."""
        starts = run_starts(groups)
        sums = np.add.reduceat(self.sums, starts, axis=1)
        tried = np.add.reduceat(self.sums[0] > 0, starts, dtype=np.int32) > 2  # Two equal parts are no sum.
        halves = np.flatnonzero(2 * self.sums[1] == sums[1].take(groups))
        own = groups[halves]
        return halves[(2 * self.sums[0, halves] == sums[0, own]) & tried[own]], int(tried.sum())

    def runs(self, order: Ints) -> Iterator[tuple[Ints, float]]:
        """Parts that are the sum of the next few in this order, and a block that is the sum of all the rest.

        Then the same backwards. Neighbours are alike, which makes a match likelier and counts as more tries.
        """
        filled = order[self.sums[0, order] > 0]
        for parts in (filled, filled[::-1]) if len(filled) > 2 else ():
            sums = self.sums[:, parts]
            running, here = sums.cumsum(axis=1), np.arange(len(parts))
            block = (2 * (here + 1) < len(parts)) & (2 * running[0] == running[0, -1])
            for wanted, among, tried in (sums, True, len(parts)), (running, block, 1):
                ends = np.searchsorted(running[0], running[0] + wanted[0]).clip(max=len(parts) - 1)
                hits = among & (running[:, ends] - running == wanted).all(axis=0) & (ends > here + 1)
                if hits.any():
                    likelier = (ends - here)[hits] * np.sqrt(self._others(parts[hits]))
                    yield parts[hits], tried * float(np.median(likelier))


class Subtotals:
    """Finds an area, or a value of an attribute, whose counts are the sums of others'."""

    def __init__(self, pipeline: Pipeline, geography: Geography) -> None:
        assert pipeline.input
        self._pipeline, self._geography = pipeline, geography
        areas, searched = len(geography.table), "subtotals" not in pipeline.input.intended
        by_area = searched and not pipeline.geography.all_areas and areas <= _MOST_AREAS
        self._areas = _Parts(areas) if by_area else None
        self._listed: list[Ints] = []
        """The areas in the order of the input's rows."""
        step = min(areas * pipeline.cells.size // _ENTRIES_SEARCHED, areas // _FEWEST_SEARCHED)
        self._low_bits = 2 ** step.bit_length() - 1  # A mask is much quicker than a remainder.
        self._values = {
            name: _Parts(len(each.values)) for name, each in pipeline.attributes.items() if searched
        }

    def add(self, rows: Counts) -> None:
        if self._areas:
            self._areas.add(rows.areas, rows.cells, rows.counts)
            if len(self._geography.table) <= _MOST_IN_RUNS:
                self._listed = [pd.unique(np.concatenate([*self._listed, rows.areas]))]
        looked_at = np.flatnonzero((rows.areas & self._low_bits) == 0)
        areas, cells, counts = (field[looked_at].astype(np.int64) for field in rows)
        for name, parts in self._values.items():
            step = stride(self._pipeline.cells, name)
            values = cells // step % parts.sums.shape[1]
            parts.add(values, areas * self._pipeline.cells.size + cells - values * step, counts)

    def check(self, table: str) -> None:
        for name, parts in self._values.items():
            values = self._pipeline.attributes[name].values
            halves, tried = parts.halves(np.zeros(len(values), np.int32))
            named = [at for at in halves if re.match(TOTAL, str(values[at]))]
            for found, tries in [(halves, 0 if named else tried), *parts.runs(np.arange(len(values)))]:
                if parts.beyond_chance(found, tries):
                    raise UserError(
                        f"{table}: the counts of {name} {values[found[0]]!r} are sums of other values', so "
                        f"people would count twice. Take it out of attributes.{name}, and leave it out with "
                        "input.where or input.ignore. If it is no total, add subtotals to input.intended"
                    )
        if self._areas is None:
            return
        for found, tries, others in self._searches(self._areas):
            if self._areas.beyond_chance(found, tries):
                area = self._geography.levels[-1].ids[int(found[0])].as_py()
                raise UserError(
                    f"{table}: the counts of {area!r} are the sums of {others}, so it looks like a total, "
                    f"whose people would count twice. {LEAVE_OUT} and input.where. {ALL_AREAS}"
                )

    def _searches(self, parts: _Parts) -> Iterator[tuple[Ints, float, str]]:
        """For each kind of group: the areas that equal the rest of theirs, the groups tried, and its name."""
        areas = len(self._geography.table)
        for level in self._geography.levels[-2::-1]:
            groups = self._geography.areas_of(level.name)[1]
            yield *parts.halves(groups), f"the other areas of its {level.name}"
        yield *parts.halves(np.zeros(areas, np.int32)), "all the other areas"
        if np.ptp(id_lengths(self._geography.levels[-1].ids)):
            yield *self._beginnings(parts), "the areas whose ids begin with its own"
        for order in (*self._listed, np.arange(areas)) if self._listed else ():
            for found, tried in parts.runs(order):
                yield found, tried, "other areas', alone or with the rows beside it"

    def _beginnings(self, parts: _Parts) -> tuple[Ints, int]:
        """Codes such as NUTS, where XA1 is the sum of XA11 and XA12 though no level says so."""
        ids, ranks = ranked(self._geography.levels[-1].ids)
        lengths, order = id_lengths(ids), np.argsort(ranks)
        sums = np.vstack([parts.sums, parts.sums[:1] > 0])[:, order]
        found, tried = [np.zeros(0, np.int64)], 0
        for length in np.unique(lengths)[:-1].tolist():
            starts = np.flatnonzero(changes(pc.utf8_slice_codeunits(ids, 0, length)))
            whole = np.add.reduceat(sums, starts, axis=1)
            heads = (lengths[starts] == length) & (whole[2] > 2)
            found.append(order[starts[heads & (2 * sums[:2, starts] == whole[:2]).all(axis=0)]])
            tried += int(heads.sum())
        return np.concatenate(found), tried
