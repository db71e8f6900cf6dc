"""A release's figures for some groups of areas, beside those of its replicates, in bounded memory.

Dense arrays have the areas next to each other in memory, whatever the order of their axes. Subtotals then add
whole rows, and a wide table's columns need no copying.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.schedule import progress
from topdown.pipeline.determined import Determined, Support
from topdown.publish.breakdown import Breakdown
from topdown.publish.groups import Groups
from topdown.publish.replicates import margins
from topdown.publish.replicates.folder import Replicates
from topdown.publish.replicates.margins import Bias, Replicated
from topdown.release.determination import determined
from topdown.release.reader import Release

_NUMBERS_AT_ONCE = 2_000_000
_SORTED_AT_ONCE = 500_000
_INDEXED = 512
_THREADS = 2
"""NumPy and Arrow let go of Python's lock for much of their work, but not for enough to keep more busy."""


class Spilled:
    """A sum of sparse tables, in sorted files. Unlike the input's, these need no encryption."""

    def __init__(self, terms: Iterable[Counts], folder: Path) -> None:
        self._folder = Path(mkdtemp(dir=folder))
        self._files: list[tuple[Path, np.dtype[np.void], Ints]] = []
        """Each has its layout, and the area of every `_INDEXED`th entry and of the last."""
        held: list[Counts] = []
        for term in terms:
            held.append(term)
            if sum(len(each.areas) for each in held) >= _SORTED_AT_ONCE:
                self._write(Counts.join(held).summed())
                held = []
        self._write(Counts.join(held).summed())

    def terms(self, rows: slice) -> Iterator[Counts]:
        """Tables that add up to that of these areas, which are numbered from zero."""
        for path, layout, index in self._files:
            if index[0] < rows.stop and rows.start <= index[-1]:
                first, last = index.searchsorted([rows.start, rows.stop])
                start = max(first - 1, 0) * _INDEXED
                entries = np.fromfile(path, layout, last * _INDEXED - start, offset=start * layout.itemsize)
                own = Counts(*(entries[name].astype(np.int64) for name in Counts._fields))
                yield own.between(rows.start, rows.stop)

    def _write(self, table: Counts) -> None:
        if len(table.areas):
            narrowest = [np.min_scalar_type(-abs(each).max() - 1) for each in table]
            layout = np.dtype(list(zip(Counts._fields, narrowest, strict=True)))
            path = self._folder / str(len(self._files))
            path.write_bytes(np.rec.fromarrays(table, layout).data)
            self._files.append((path, layout, np.append(table.areas[::_INDEXED], table.areas[-1])))


@dataclass(frozen=True, eq=False)
class Source:
    """What `tables` are made from. Scratch files go in `folder`."""

    release: Release
    replicates: Replicates | None
    tables: Sequence[Breakdown]
    folder: Path

    @cached_property
    def known(self) -> Determined:
        return determined(self.release)

    @cached_property
    def by_rules(self) -> Determined:
        return Determined.by_rules(self.release.design, self.release.geography)

    @property
    def runs(self) -> range:
        """The release, which is 0, and its replicates."""
        return range(1 + (self.replicates.runs if self.replicates else 0))

    def counts(self, groups: Groups, run: int) -> Iterator[Counts]:
        """Terms of the groups' tables. The release's come from the highest level that has them."""
        release = self.release
        if run and self.replicates:
            holders = groups.holders
            for counts in self.replicates.smallest_counts(run):
                yield into_groups(self._projected(counts), holders)
            return
        depth, holders = groups.coarsest(release.geography)
        if release.geography.is_cut(depth):  # Its pieces are not published.
            depth, holders = -1, groups.holders
        for batch in release.batched.batches[depth]:
            if (own := holders[batch.start : batch.stop]).nnz:
                yield into_groups(self._projected(release.counts(release.batched.areas(batch))), own)

    def spilled(self, terms: Callable[[int], Iterable[Counts]], runs: range) -> list[Spilled]:
        """The sum of each run's terms."""
        spilled = []
        with progress("Adding up", len(runs), "table") as advance, ThreadPoolExecutor(_THREADS) as threads:
            for each in threads.map(lambda run: Spilled(terms(run), self.folder), runs):
                spilled.append(each)
                advance()
        return spilled

    @cached_property
    def _used(self) -> set[int]:
        return {each.schema.axis(name).attribute for each in self.tables for name in (*each.by, *each.where)}

    def _projected(self, counts: Counts) -> Counts:
        """Each cell is moved to the first value of the attributes that no table uses."""
        shape = self.release.pipeline.cells.shape
        if len(self._used) == len(shape):
            return counts
        cells = np.zeros_like(counts.cells)
        for attribute in self._used:
            stride = math.prod(shape[attribute + 1 :])
            cells += counts.cells // stride % shape[attribute] * stride
        return counts._replace(cells=cells).summed()


@dataclass(frozen=True, eq=False)
class GroupTables:
    """The tables of one set of groups. They are added up on first use."""

    source: Source
    groups: Groups
    others: Iterable["GroupTables"] = ()
    """Of the same source, and needed anyway. Some may add up to these."""

    @cached_property
    def bias(self) -> Bias | None:
        return Bias.of(self.source.replicates, self.groups) if self.source.replicates else None

    def support(self, breakdown: Breakdown) -> Support:
        areas = self.groups.geography or self.groups.members
        return self.source.known.support(breakdown.by, breakdown.where, areas, breakdown.schema)

    @cached_property
    def stored(self) -> list[Spilled]:
        """From the fewest other groups that add up to these, so that each replicate is read only once."""
        terms: Callable[[int], Iterable[Counts]] = partial(self.source.counts, self.groups)
        finer = [each for each in self.others if len(each.groups) > len(self.groups)]
        for other in sorted(finer, key=lambda each: len(each.groups)):
            if (holders := other.groups.within(self.groups)) is not None:
                terms = partial(_into, other.stored, holders)
                break
        return self.source.spilled(terms, self.source.runs)


def _into(stored: Sequence[Spilled], holders: Ints, run: int) -> Iterator[Counts]:
    return (each._replace(areas=holders[each.areas]) for each in stored[run].terms(slice(0, len(holders))))


@dataclass(frozen=True, eq=False)
class Figures:
    """One table. Its columns are the entries of each of `parts`, which are subtotals of the last."""

    tables: GroupTables
    parts: Sequence[Breakdown]

    @property
    def groups(self) -> Groups:
        return self.tables.groups

    @cached_property
    def width(self) -> int:
        return sum(part.size for part in self.parts)

    @cached_property
    def supports(self) -> list[Support]:
        return [self.tables.support(part) for part in self.parts]

    @cached_property
    def total_support(self) -> Support:
        return self.tables.support(Breakdown(self.parts[0].schema))

    @property
    def reason(self) -> str:
        """Why some counts are not determined, or nothing if all are."""
        return next((each.reason for each in reversed(self.supports) if not each.complete), "")

    def slices(self) -> Iterator[slice]:
        """Runs of groups whose figures fit in memory. There is at least one."""
        step = max(1, _NUMBERS_AT_ONCE // (self.width * len(self.tables.source.runs)))
        count = len(self.groups)
        return (slice(start, min(start + step, count)) for start in range(0, max(count, 1), step))

    def read(self, rows: slice) -> "Block":
        return Block(self, rows, *self.gather(self.tables.stored, rows))

    def gather(self, runs: Sequence[Spilled], rows: slice) -> tuple[Ints, Ints]:
        """Each run's table as `(runs, groups, columns)`, and its totals as `(runs, groups, 1)`."""
        whole, areas = self.parts[-1], rows.stop - rows.start
        # The last row takes what `where` leaves out, whose entry is -1.
        table = np.zeros((self.width + 1, len(runs) * areas), np.int64)
        entries = table[self._columns[whole].start :]
        for run, stored in enumerate(runs):
            for term in stored.terms(rows):
                places = whole.entries(term.cells) * table.shape[1] + run * areas + term.areas
                np.add.at(entries.ravel(), places, term.counts)
        for part, finer, terms in self._subtotals:
            table[self._columns[part]] = terms @ table[self._columns[finer]]
        totals = table[self._columns[self.parts[0]]].sum(axis=0) + table[-1]
        tallies = table[:-1].reshape(self.width, len(runs), areas).transpose(1, 2, 0)
        return tallies, totals.reshape(len(runs), areas, 1)

    @cached_property
    def _columns(self) -> dict[Breakdown, slice]:
        edges = accumulate((part.size for part in self.parts), initial=0)
        return {part: slice(*ends) for part, ends in zip(self.parts, pairwise(edges), strict=True)}

    @cached_property
    def _subtotals(self) -> list[tuple[Breakdown, Breakdown, csr_array]]:
        """Each part, the smallest later one that adds up to it, and their `(entries, finer entries)`."""
        subtotals = []
        names: dict[Breakdown, set[str]] = {}
        for part in reversed(self.parts):
            if later := [each for each in names if names[each].issuperset(part.by)]:
                finer = min(later, key=lambda each: each.size)
                ones = np.ones(finer.size, np.int64), (finer.within(part), np.arange(finer.size))
                subtotals.append((part, finer, csr_array(ones, shape=(part.size, finer.size))))
            names[part] = {level.name for name in part.by for level in part.schema.levels(name)}
        return subtotals

    def determined(self, rows: slice) -> Bools:
        """Which figures the measurements determine: `(groups, columns)`."""
        known = np.ones((rows.stop - rows.start, self.width), bool, order="F")
        for part, support in zip(self.parts, self.supports, strict=True):
            if not support.complete:
                known[:, self._columns[part]] = support.figures(rows)[:, part.in_margin(np.arange(part.size))]
        return known

    @cached_property
    def typical_errors(self) -> Floats:
        """For each column, the mean squared error that its small counts are taken to have."""
        stored, listed = self.tables.stored, self.groups.listed_count

        def errors(rows: slice) -> Floats:
            tallies, _ = self.gather(stored, rows)
            return margins.column_errors(tallies[:, : max(listed - rows.start, 0)])

        with ThreadPoolExecutor(_THREADS) as threads:
            sums = sum(threads.map(errors, self.slices()), np.zeros((4, self.width)))
        typical = []
        for part, support in zip(self.parts, self.supports, strict=True):
            depths = np.broadcast_to(self.tables.source.by_rules.depths(support.wanted), support.wanted.size)
            fixed_by_rules = depths[part.in_margin(np.arange(part.size))] >= support.needed
            typical.append(margins.small_errors(sums[:, self._columns[part]], fixed_by_rules))
        return np.concatenate(typical)


@dataclass(frozen=True, eq=False)
class Block:
    """A table in a run of groups: `tallies` is `(1 + runs, groups, columns)`, and `totals` has one column."""

    figures: Figures = field(repr=False)
    rows: slice
    tallies: Ints
    totals: Ints

    @cached_property
    def counts(self) -> Replicated:
        known = self.figures.determined(self.rows)
        if not (bias := self.figures.tables.bias):
            return Replicated(self.tallies, known)
        inhabitable = (self.totals > 0).any(axis=0) | bias.noisy[self.rows, None]
        least = margins.least_errors(self.tallies, inhabitable, self.figures.typical_errors)
        parts = self.figures.parts
        is_part = np.repeat([bool(part.by or part.where) for part in parts], [part.size for part in parts])
        floor = np.where(is_part, margins.LEAST_PART_INFLATION, 1.0)
        inflation = np.maximum(bias.inflation[self.rows, None], floor, order="F")
        return Replicated(self.tallies, known, inflation, least, step=1, is_part=is_part)

    @property
    def shares(self) -> Replicated:
        """Of each area's total, whatever `where` leaves out."""
        counts, support = self.counts, self.figures.total_support
        totals = np.where(self.totals > 0, self.totals, np.nan)
        one_record = 1 / totals[0]
        known = counts.determined & (support.complete or support.figures(self.rows))
        least = np.where(counts.published == 0, counts.least, 0) * one_record**2
        shares = self.tallies / totals
        return replace(counts, values=shares, determined=known, least=least, step=one_record, widest=1)


def population(release: Release) -> int:
    """The number of records that the release counts."""
    tops = map(release.batched.areas, release.batched.batches[0])
    return sum(int(release.counts(areas).counts.sum()) for areas in tops)


def into_groups(counts: Counts, holders: csr_array) -> Counts:
    """Terms of the groups' tables, from those of the areas in `holders`, `(areas, groups)`."""
    held = holders[counts.areas]
    times = np.diff(held.indptr)
    return Counts(held.indices, np.repeat(counts.cells, times), np.repeat(counts.counts, times))
