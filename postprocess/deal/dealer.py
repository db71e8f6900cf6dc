"""One level's records: made at the top, dealt among the children below, and annealed towards the estimates.

Every state of the annealing is a valid table, so it cannot fail, and it stops after a fixed amount of work.

Large areas are fitted in *bundles* of alike records, so that work and memory stop growing with them. The
first stage moves all the records in large bundles. Each later one moves smaller bundles: those that were too
few to make a large one, and the contents of a sample of the large ones. The last moves single records. A
small area has only that stage. A stage whose records would fill much memory takes them in *shifts*.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from topdown.common.arrays import Counts, Floats, Ints, run_starts
from topdown.common.margins import Axis, Margin
from topdown.common.schema import Bounds
from topdown.geography.batches import Areas
from topdown.postprocess.deal.annealing import SURPLUS, Annealing
from topdown.postprocess.deal.changing import Offers, value_shares, with_twins
from topdown.postprocess.deal.exchanging import Moves, classes_by, plan_moves
from topdown.postprocess.deal.records import (
    CORE,
    UNBOUNDED,
    Bounded,
    Coding,
    Records,
    State,
    add_up,
    code,
    most_in_excess,
    to_counts,
    to_records,
)
from topdown.postprocess.deal.zeros import Zeros, to_cells
from topdown.postprocess.pooling import Pooled

RATIO = 8
"""The bundles of a stage hold so many of the next stage's."""
_FEWEST, _MOST = 2**15, 2**19
"""The range of `capacity`. The fewest keep the sampling error of an unmeasured share under 1%, and the
most take a few seconds to fit."""
_PER_ESTIMATE = 256
"""Within that range, the bundles for each estimate to be met. Fewer would leave small entries without."""
_NEEDED_PER_ESTIMATE = 4
"""With fewer records than this to an estimate, nearly every bundle would have to be opened again."""
_PLENTY = 2**22
"""Past so many bundles, only the largest query's estimates ask for more, as a bundle serves every query."""
SHIFT_BYTES = 2**28
"""Of the records that are annealed together. A record has an entry for each query."""


def capacity(areas: int, queries: Sequence[Margin]) -> int:
    """About how many bundles a stage moves, to fit these queries in so many areas."""
    sizes = [areas * margin.size for margin in queries]
    plenty = max(_NEEDED_PER_ESTIMATE * max(sizes, default=0), _PLENTY)
    needed = min(_NEEDED_PER_ESTIMATE * sum(sizes), plenty)
    return max(min(max(_PER_ESTIMATE * sum(sizes), _FEWEST), _MOST), needed)


def record_bytes(core: Margin, queries: Sequence[Margin]) -> int:
    return 4 * (len(core.attribute_sizes) + len(queries) + 2)


def to_move(counts: Ints, size: int, leaving: Floats, most: int, rng: np.random.Generator) -> Ints:
    """How many bundles of `size` each row of a table gives to a stage that is not the first.

    `leaving` is, for each row, the largest share of any of its entries that is in excess.
    """
    larger, rest = np.divmod(counts, size * RATIO)
    # All are opened if there is room. Otherwise a small sample does, beside those that are wanted.
    sampled = 1 if RATIO * larger.sum() <= most else most / RATIO**2 / larger.sum()
    wanted = SURPLUS * leaving
    wanted *= min(1, most / RATIO / max(float(wanted @ larger), 1))
    return np.asarray(rest // size + RATIO * rng.binomial(larger, np.minimum(sampled + wanted, 1)))


def deal_at_random(parent: Counts, children: Counts, size: int, rng: np.random.Generator) -> Counts:
    """The parent's records dealt to the children, in bundles of up to `size`.

    The parent's `areas` give its rows' core cells, and `children` is a table of the same core cells.
    """
    whole, rest = np.divmod(parent.counts, size)
    rows = np.concatenate([np.repeat(np.arange(len(whole)), whole), np.flatnonzero(rest)])
    counts = np.concatenate([np.full(whole.sum(), size), rest[rest > 0]])
    order = rng.permutation(len(rows))
    core = parent.areas.astype(np.min_scalar_type(parent.areas.max()))  # Short numbers sort far faster.
    order = order[np.argsort(core[rows[order]], kind="stable")]
    takers = np.argsort(children.cells, kind="stable")
    # Both now run through the core's cells in the same order, so a cut in either ends a piece.
    given, taken = np.cumsum(counts[order]), np.cumsum(children.counts[takers])
    ends = np.sort(np.concatenate([given, taken]), kind="stable")
    ends = ends[run_starts(ends)]
    return Counts(
        children.areas[takers[np.searchsorted(taken, ends)]],
        parent.cells[rows[order[np.searchsorted(given, ends)]]],
        np.diff(ends, prepend=0),
    )


@dataclass(frozen=True, eq=False)
class Family:
    """What is known of the children of one parent, or of one area of the top level."""

    core: Counts
    """The areas' core tables, as least squares fitted them. Their totals are final. Records may still move
    between core cells, as far as the `bounds` allow."""
    bounds: Bounds
    estimates: Pooled
    capacity: int

    def bundle_sizes(self, most: int) -> list[int]:
        """The size of the bundles in each stage. The first stage has at most `most` of them."""
        sizes = [1]
        while self.core.counts.sum() // sizes[0] > most:
            sizes.insert(0, sizes[0] * RATIO)
        return sizes

    def generator(self) -> np.random.Generator:
        """Its random numbers follow from its estimates, so a replay repeats them on any worker."""
        return np.random.default_rng(zlib.crc32(self.estimates.means.astype(np.float32).tobytes()))


@dataclass(frozen=True, eq=False)
class Dealer:
    queries: tuple[Margin, ...]
    """Those that the areas have estimates of."""
    kept: tuple[Margin, ...]
    """The parents' margins that must not change: all that any level measures or holds invariant."""
    fixed: tuple[Axis, ...]
    """The axes of the exact rules that bind these areas."""
    core: Margin
    zeros: Zeros
    bounded: Bounded | None
    """None where exchanging records that agree on the fixed axes can break no rule."""
    crossing: bool
    """Whether there are several exact rules, which may then leave no single record free to change."""

    def make(self, area: Family) -> Counts:
        """The table of an area of the top level."""
        rng, shape = area.generator(), self.core.attribute_sizes
        shares = value_shares(shape, self.queries, area.estimates.means)
        sizes = area.bundle_sizes(area.capacity // RATIO)  # New records start far from their estimates.
        pieces = deal_at_random(area.core._replace(areas=area.core.cells), area.core, sizes[0], rng)
        table = pieces._replace(cells=to_cells(self.zeros.draw(pieces.cells, shares, rng), shape))
        offers = Offers.of(shares, classes_by(shape, self.fixed))
        interchanged = sorted({axis.attribute for axis in self.fixed}) if self.crossing else []
        return self._fit(table, area, sizes, rng, lambda annealing: annealing.change(offers, interchanged))

    def deal(self, parent: Counts, family: Family) -> Counts:
        """The tables of a parent's children."""
        rng = family.generator()
        sizes = family.bundle_sizes(family.capacity)
        parent = parent._replace(areas=self.core.entries(parent.cells))
        parent = with_twins(parent, family.core, self.zeros, rng)
        table = deal_at_random(parent, family.core, sizes[0], rng)
        all_in_one = family.core.areas[0] == family.core.areas[-1]
        if all_in_one or not len(self._moves.keys):
            return table.summed()
        return self._fit(table, family, sizes, rng, lambda annealing: annealing.exchange(self._moves))

    @cached_property
    def _coding(self) -> Coding:
        return code(self.queries, self.core, self.zeros)

    @cached_property
    def _moves(self) -> Moves:
        return plan_moves(self.queries, self.kept, self.fixed, self.zeros)

    def _fit(
        self,
        table: Counts,
        family: Family,
        sizes: Sequence[int],
        rng: np.random.Generator,
        anneal: Callable[[Annealing], None],
    ) -> Counts:
        """Anneal a table in stages, with bundles of these sizes."""
        if not self.queries:
            return table.summed()
        for size in sizes:
            state = self._state(table, family, size)
            moved = table.counts // size
            if size < sizes[0]:
                leaving = self._leaving(table, state.excess * size, family.estimates.means)
                moved = to_move(table.counts, size, leaving, family.capacity, rng)
            rest = table.counts - size * moved
            parts = [Counts(table.areas[rest > 0], table.cells[rest > 0], rest[rest > 0])]
            for records in self._shifts(table, moved):
                anneal(Annealing(records, state, [margin.size for margin in self.queries], size == 1, rng))
                parts.append(to_counts(self._coding, records, size))
            table = Counts.join(parts).summed()
        return table

    def _shifts(self, table: Counts, moved: Ints) -> Iterator[Records]:
        """So many bundles of each row, in even samples. Each is annealed while the others stand still."""
        rows = np.repeat(np.arange(len(moved)), moved)
        shifts = math.ceil(len(rows) * record_bytes(self.core, self.queries) / SHIFT_BYTES)
        for own in (rows[k::shifts] for k in range(shifts)):
            yield to_records(self._coding, table.areas[own], table.cells[own])

    def _slices(self, table: Counts) -> Iterator[tuple[slice, Records]]:
        """A table's rows as records, some at a time: a nation's, with an entry for each query, take GiBs."""
        for start in range(0, len(table.counts), _FEWEST):
            part = slice(start, start + _FEWEST)
            yield part, to_records(self._coding, table.areas[part], table.cells[part])

    def _state(self, table: Counts, family: Family, size: int) -> State:
        """How a table stands to its estimates and bounds, in bundles."""
        excess = np.negative(family.estimates.means, dtype=np.float64)
        core = table._replace(cells=np.empty_like(table.cells))
        for part, rows in self._slices(table):
            add_up(self._coding, rows, table.counts[part], excess)
            core.cells[part] = rows[:, CORE]
        excess /= size
        return State(
            self._coding,
            excess.astype(np.float32),
            (size**2 / family.estimates.variances).astype(np.float32),
            self.bounded.room(core, family.bounds, size) if self.bounded else UNBOUNDED,
        )

    def _leaving(self, table: Counts, excess: Floats, means: Floats) -> Floats:
        """For each record, the largest share of any of its entries that is in excess."""
        shares = np.divide(excess, np.maximum(excess + means, 1), dtype=np.float32)
        parts = [most_in_excess(self._coding, rows, shares)[0] for _, rows in self._slices(table)]
        return np.asarray(np.minimum(np.concatenate(parts), 1))


@dataclass(frozen=True, eq=False)
class Dealing:
    """One batch whose core is fitted, as an estimator is given it."""

    dealer: Dealer
    areas: Areas
    estimates: Pooled
    """Of `dealer.queries`, from each area's subtree."""
    bounds: Bounds
    core: Counts
    parents: Counts | None
    """The whole tables of the areas' parents, numbered as `areas.families`. The top level has none."""

    def deal(self, estimates: Pooled) -> Counts:
        """Whole tables near these estimates, which keep the parents' margins and meet the rules."""
        tables, edges = [], [*run_starts(self.areas.families).tolist(), len(self.areas)]
        for number, (start, stop) in enumerate(pairwise(edges)):
            rows = slice(start, stop)
            bounds = Bounds(self.bounds.low[rows], self.bounds.high[rows])
            most = capacity(stop - start, self.dealer.queries)
            family = Family(self.core.between(start, stop), bounds, estimates.of(rows), most)
            if not len(family.core.counts):
                continue
            if self.parents:
                table = self.dealer.deal(self.parents.between(number, number + 1), family)
            else:
                table = self.dealer.make(family)
            tables.append(table._replace(areas=table.areas + start))
        return Counts.join(tables)
