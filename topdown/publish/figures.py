"""A release's figures for some groups of areas, beside those of its replicates, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.schedule import progress
from topdown.common.scratch import Scratch
from topdown.pipeline.determined import Determined, Support
from topdown.publish.breakdown import Breakdown
from topdown.publish.groups import Groups
from topdown.publish.replicates.folder import Replicates
from topdown.publish.replicates.margins import (
    LEAST_PART_INFLATION,
    Bias,
    Replicated,
    column_errors,
    least_errors,
    small_errors,
)
from topdown.release.determination import determined
from topdown.release.reader import Release

_NUMBERS_AT_ONCE = 2_000_000


@dataclass(frozen=True, eq=False)
class Source:
    """What tables are made from. Scratch files go in `folder`.

    `attributes` are the numbers of those that any of the tables uses. The rest are summed over at once.
    """

    release: Release
    known: Determined
    replicates: Replicates | None
    attributes: frozenset[int]
    folder: Path

    @staticmethod
    def of(
        release: Release, replicates: Replicates | None, tables: Iterable[Breakdown], folder: Path
    ) -> "Source":
        used = frozenset(
            each.schema.axis(name).attribute for each in tables for name in (*each.by, *each.where)
        )
        return Source(release, determined(release), replicates, used, folder)

    @cached_property
    def by_rules(self) -> Determined:
        return Determined.by_rules(self.release.design, self.release.geography)

    @property
    def runs(self) -> range:
        """The release, which is 0, and its replicates."""
        return range(1 + (self.replicates.runs if self.replicates else 0))

    def counts(self, run: int, groups: Groups) -> Iterator[Counts]:
        """Terms of the groups' tables."""
        if run and self.replicates:
            parts, holders = self.replicates.smallest_counts(run), groups.members.T.tocsr()
            return (into_groups(self._projected(part), holders) for part in parts)
        return self._published(groups)

    def spilled(self, terms: Callable[[int], Iterable[Counts]], runs: range) -> Scratch:
        """The sum of each run's terms, sorted on disk under the run's number."""
        scratch = Scratch(Path(mkdtemp(dir=self.folder)))
        with progress("Adding up", len(runs), "table") as advance:
            for run in runs:
                scratch.spill(str(run), terms(run))
                advance()
        return scratch

    def _published(self, groups: Groups) -> Iterator[Counts]:
        release = self.release
        depth, holders = groups.coarsest(release.geography)
        if release.geography.is_cut(depth):  # Its pieces are not published, so the smallest areas are read.
            depth = -1
            holders = groups.members.T.tocsr()
        for batch in release.batched.batches[depth]:
            if (own := holders[batch.start : batch.stop]).nnz:
                yield into_groups(self._projected(release.counts(release.batched.areas(batch))), own)

    def _projected(self, counts: Counts) -> Counts:
        """Each cell is moved to the first value of the attributes that no table uses."""
        shape = self.release.pipeline.cells.shape
        if len(self.attributes) == len(shape):
            return counts
        cells = np.zeros_like(counts.cells)
        for attribute in self.attributes:
            stride = math.prod(shape[attribute + 1 :])
            cells += counts.cells // stride % shape[attribute] * stride
        return counts._replace(cells=cells).summed()


@dataclass(frozen=True, eq=False)
class GroupTables:
    """The tables of one set of groups. They are added up on first use, and kept sorted on disk."""

    source: Source
    groups: Groups
    others: Iterable["GroupTables"] = ()
    """Of the same source, and needed anyway. Some may add up to these."""

    @cached_property
    def bias(self) -> Bias | None:
        return Bias.of(self.source.replicates, self.groups) if self.source.replicates else None

    def support(self, breakdown: Breakdown) -> Support:
        groups = self.groups
        areas = groups.geography if groups.geography and not groups.reordered else groups.members
        return self.source.known.support(breakdown.by, breakdown.where, areas, breakdown.schema)

    @cached_property
    def stored(self) -> Scratch:
        """From the fewest other groups that add up to these, so that each replicate is read only once."""
        terms: Callable[[int], Iterable[Counts]] = partial(self.source.counts, groups=self.groups)
        for finer in sorted(self.others, key=lambda each: len(each.groups)):
            if (
                len(finer.groups) > len(self.groups)
                and (holders := finer.groups.within(self.groups)) is not None
            ):
                terms = partial(_into, finer.stored, holders)
                break
        return self.source.spilled(terms, self.source.runs)


def _into(stored: Scratch, holders: Ints, run: int) -> Iterator[Counts]:
    return (each._replace(areas=holders[each.areas]) for each in stored.terms(str(run), 0, len(holders)))


@dataclass(frozen=True, eq=False)
class Figures:
    """One table. Its columns are the entries of each of `parts`, which are subtotals of the last."""

    tables: GroupTables
    parts: Sequence[Breakdown]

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
        count = len(self.tables.groups)
        return (slice(start, min(start + step, count)) for start in range(0, max(count, 1), step))

    def read(self, rows: slice) -> "Block":
        if self._kept.has(name := f"{rows.start}-{rows.stop}"):
            tallies, totals = (each.astype(np.int64) for each in self._kept.load(name))
            self._kept.remove(name)
            return Block(self, rows, tallies, totals)
        return Block(self, rows, *self.gather(self.tables.stored, self.tables.source.runs, rows))

    @cached_property
    def _kept(self) -> Scratch:
        """The blocks that `typical_errors` has read, until they are shown."""
        return Scratch(Path(mkdtemp(dir=self.tables.source.folder)))

    def gather(self, stored: Scratch, runs: range, rows: slice) -> tuple[Ints, Ints]:
        """The `columns` of what `Source.spilled` stored."""
        terms = (Counts.join(list(stored.terms(str(run), rows.start, rows.stop))) for run in runs)
        return self.columns(terms, rows)

    def columns(self, runs: Iterable[Counts], rows: slice) -> tuple[Ints, Ints]:
        """Each run's table as `(runs, groups, columns)`, and its totals as `(runs, groups, 1)`."""
        whole, areas = self.parts[-1], rows.stop - rows.start
        # The first column takes what `where` leaves out.
        dense = np.stack(
            [each._replace(cells=whole.entries(each.cells) + 1).dense(areas, whole.size + 1) for each in runs]
        )
        tables = {whole: dense[:, :, 1:].reshape(-1, whole.size)}
        for part, finer, terms in self._subtotals:
            tables[part] = tables[finer] @ terms
        columns = np.hstack([tables[part] for part in self.parts]).reshape(len(dense), areas, self.width)
        return columns, dense.sum(axis=2, keepdims=True)

    @cached_property
    def _subtotals(self) -> list[tuple[Breakdown, Breakdown, csr_array]]:
        """Each part, the smallest later one that adds up to it, and their `(finer entries, entries)`."""
        subtotals = []
        names: dict[Breakdown, set[str]] = {}
        for part in reversed(self.parts):
            if names:
                finer = min(
                    (each for each in names if names[each].issuperset(part.by)), key=attrgetter("size")
                )
                ones = np.ones(finer.size, np.int64), finer.within(part), np.arange(finer.size + 1)
                subtotals.append((part, finer, csr_array(ones, shape=(finer.size, part.size))))
            names[part] = {level.name for name in part.by for level in part.schema.levels(name)}
        return subtotals

    def determined(self, rows: slice) -> Bools:
        """Which figures the measurements determine: `(groups, columns)`."""
        columns = []
        for part, support in zip(self.parts, self.supports, strict=True):
            if support.complete:
                columns.append(np.ones((rows.stop - rows.start, part.size), bool))
            else:
                columns.append(support.figures(rows)[:, part.in_margin(np.arange(part.size))])
        return np.hstack(columns)

    @cached_property
    def typical_errors(self) -> Floats:
        """For each column, the mean squared error that its small counts are taken to have."""
        if not self.tables.source.replicates:
            return np.zeros(self.width)
        sums = np.zeros((4, self.width))
        listed = self.tables.groups.listed_count
        for rows in self.slices():
            block = self.read(rows)
            sums += column_errors(block.tallies[:, : max(listed - rows.start, 0)])
            narrow = np.min_scalar_type(block.totals.max(initial=0))
            self._kept.save(f"{rows.start}-{rows.stop}", [block.tallies.astype(narrow), block.totals])
        edges = np.cumsum([part.size for part in self.parts])[:-1]
        by_part = zip(np.split(sums, edges, axis=1), np.split(self._fixed, edges), strict=True)
        return np.concatenate([small_errors(own, fixed) for own, fixed in by_part])

    @property
    def _fixed(self) -> Bools:
        """The columns that invariants, ties and structural zeros give in all the groups."""
        fixed = []
        by_rules = self.tables.source.by_rules
        for part, support in zip(self.parts, self.supports, strict=True):
            entries = np.broadcast_to(by_rules.depths(support.wanted), support.wanted.size)
            fixed.append(entries[part.in_margin(np.arange(part.size))] >= support.needed)
        return np.concatenate(fixed)


@dataclass(frozen=True, eq=False)
class Block:
    """A table in a run of groups: `tallies` is `(1 + runs, groups, columns)`, and `totals` has one column."""

    figures: Figures = field(repr=False)
    rows: slice
    tallies: Ints
    totals: Ints

    @cached_property
    def counts(self) -> Replicated:
        bias = self.figures.tables.bias
        noisy = bias.noisy[self.rows, None] if bias else False
        inhabitable = np.asarray((self.totals > 0).any(axis=0) | noisy)
        least = least_errors(self.tallies, inhabitable, self.figures.typical_errors)
        return Replicated(self.tallies, self.figures.determined(self.rows), self.inflation, least, step=1)

    @property
    def shares(self) -> Replicated:
        """Of each area's total, whatever `where` leaves out."""
        support = self.figures.total_support
        totals = np.where(self.totals > 0, self.totals, np.nan)
        one_record = 1 / totals[0]
        determined = self.counts.determined & (support.complete or support.figures(self.rows))
        least = np.where(self.tallies[0] == 0, self.counts.least, 0) * one_record**2
        return Replicated(self.tallies / totals, determined, self.inflation, least, step=one_record, widest=1)

    @property
    def inflation(self) -> Floats:
        """`Replicated.inflation`, as `(groups, columns)`."""
        bias, parts = self.figures.tables.bias, self.figures.parts
        least = [LEAST_PART_INFLATION if part.by or part.where else 1.0 for part in parts]
        of_totals = bias.inflation[self.rows, None] if bias else np.ones((1, 1))
        return np.asarray(np.maximum(of_totals, np.repeat(least, [part.size for part in parts])))


def population(release: Release) -> int:
    """The number of records that the release counts."""
    tops = map(release.batched.areas, release.batched.batches[0])
    return sum(int(release.counts(areas).counts.sum()) for areas in tops)


def into_groups(counts: Counts, holders: csr_array) -> Counts:
    """Terms of the groups' tables, from those of the areas in `holders`, `(areas, groups)`."""
    terms, groups = holders[counts.areas].nonzero()
    return Counts(groups, counts.cells[terms], counts.counts[terms])
