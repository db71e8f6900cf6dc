"""One level's records: made at the top, dealt among the children below, and annealed towards the estimates.

Every state of the annealing is a valid table, so it cannot fail, and it stops after a fixed amount of work.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.margins import Axis, Margin
from topdown.common.schema import Bounds
from topdown.postprocess.deal import bundles
from topdown.postprocess.deal.annealing import Annealing
from topdown.postprocess.deal.bounded import Bounded, unbounded
from topdown.postprocess.deal.moves import Moves, plan_moves
from topdown.postprocess.deal.pooling import Pooled
from topdown.postprocess.deal.records import Coding, Fit, add_up, code, to_counts, to_records
from topdown.postprocess.deal.zeros import Zeros

_EVEN_SHARE = 0.1
"""This part of an attribute's shares is spread evenly, so that even its rarest values are often offered."""


@dataclass(frozen=True, eq=False)
class Family:
    """What is known of the children of one parent, or of one area of the top level."""

    core: Counts
    bounds: Bounds
    estimates: Pooled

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
    bayes: bool

    def make(self, area: Family) -> Counts:
        """The table of an area of the top level."""
        rng, shares = area.generator(), self._shares(area.estimates)
        sizes = self._sizes(area)
        pieces = bundles.deal_at_random(area.core._replace(areas=area.core.cells), area.core, sizes[0], rng)
        table = pieces._replace(cells=self._draw(pieces.cells, shares, rng))
        interchanged = sorted({axis.attribute for axis in self.fixed}) if self.crossing else []
        return self._fit(table, area, sizes, rng, lambda run: run.change(shares, interchanged))

    def deal(self, parent: Counts, family: Family) -> Counts:
        """The tables of a parent's children."""
        rng, sizes = family.generator(), self._sizes(family)
        table = bundles.deal_at_random(self._matched(parent, family, rng), family.core, sizes[0], rng)
        if len(family.bounds.low) == 1 or not len(self._moves.keys):
            return table.summed()
        return self._fit(table, family, sizes, rng, lambda run: run.exchange(self._moves, self.bayes))

    @cached_property
    def _coding(self) -> Coding:
        return code(self.queries, self.core, self.zeros)

    @cached_property
    def _moves(self) -> Moves:
        return plan_moves(self.queries, self.kept, self.fixed, self.zeros)

    def _sizes(self, family: Family) -> list[int]:
        most = bundles.capacity(family.estimates.means.size)
        return bundles.bundle_sizes(int(family.core.counts.sum()), most)

    def _draw(self, core_cells: Ints, shares: Sequence[Floats], rng: np.random.Generator) -> Ints:
        values = self.zeros.draw(core_cells, shares, rng)
        return np.asarray(np.ravel_multi_index(tuple(values.T), self.core.attribute_sizes))

    def _fit(
        self,
        table: Counts,
        family: Family,
        sizes: Sequence[int],
        rng: np.random.Generator,
        anneal: Callable[[Annealing], None],
    ) -> Counts:
        means, variances = family.estimates
        for size in sizes if self.queries else ():
            rows, answers = to_records(self._coding, table.areas, table.cells), np.zeros(means.shape)
            add_up(self._coding, rows, table.counts, answers)
            moved = table.counts // size
            if size < sizes[0]:
                leaving = self._leaving(rows, (answers - means) / np.maximum(answers, 1))
                moved = bundles.to_move(table.counts, size, leaving, bundles.capacity(means.size), rng)
            core = table._replace(cells=self.core.entries(table.cells)) if self.bounded else table
            room = self.bounded.room(core, family.bounds, size) if self.bounded else unbounded()
            fit = Fit(((answers - means) / size).astype(np.float32), (size**2 / variances).astype(np.float32))
            records = rows if (moved == 1).all() else np.repeat(rows, moved, axis=0)
            del rows, answers
            anneal(Annealing(records, self._coding, fit, room, rng))
            staying = table._replace(counts=table.counts - size * moved)
            staying = Counts(*(field[staying.counts > 0] for field in staying))
            table = Counts.join([staying, to_counts(self._coding, records, size)]).summed()
        return table if self.queries else table.summed()

    def _leaving(self, rows: Ints, surplus: Floats) -> Floats:
        """For each record, the largest surplus `(areas, entries)` among its entries, or zero."""
        leaving, first = np.zeros(len(rows)), len(self.core.attribute_sizes)
        for entries in rows.T[first : first + len(self.queries)]:
            np.maximum(leaving, surplus[rows[:, -1], entries], out=leaving)
        return np.minimum(leaving, 1)

    def _shares(self, estimates: Pooled) -> list[Floats]:
        """Each attribute's values' shares of the records, from the query that tells most of them apart."""
        shares = [np.full(size, 1 / size) for size in self.core.attribute_sizes]
        sums, found = estimates.means.sum(axis=0, dtype=np.float64), []
        for margin, (start, stop) in zip(
            self.queries, pairwise(np.cumsum([0, *(each.size for each in self.queries)])), strict=True
        ):
            for k, axis in enumerate(margin.axes):
                counts = np.moveaxis(sums[start:stop].reshape(margin.shape), k, 0).reshape(
                    margin.shape[k], -1
                )
                found.append((len(counts), -margin.size, axis, np.maximum(counts.sum(axis=1), 1)))
        for *_, axis, counts in sorted(found, key=lambda each: each[:2]):
            spread = (counts / counts.sum() / np.bincount(axis.codes))[list(axis.codes)]
            shares[axis.attribute] = (1 - _EVEN_SHARE) * spread + _EVEN_SHARE / len(spread)
        return shares

    def _matched(self, parent: Counts, family: Family, rng: np.random.Generator) -> Counts:
        """The parent's table with its core cells as `areas`, in the numbers that the children take.

        They differ only where an if_any rule has moved a record to a twin cell. Such a record keeps what
        it can of its values.
        """
        table = parent._replace(areas=self.core.entries(parent.cells))
        taken = family.core
        gaps = Counts.join(
            [
                Counts(0 * table.areas, table.areas, table.counts),
                Counts(0 * taken.areas, taken.cells, -taken.counts),
            ]
        ).summed()
        if not len(gaps.counts):
            return table
        counts, rows = table.counts.copy(), []
        for cell in np.repeat(gaps.cells, np.maximum(gaps.counts, 0)):
            odds = counts * (table.areas == cell)
            rows.append(rng.choice(len(odds), p=odds / odds.sum()))
            counts[rows[-1]] -= 1
        wanted, shape = np.repeat(gaps.cells, np.maximum(-gaps.counts, 0)), self.core.attribute_sizes
        fresh = self.zeros.draw(wanted, self._shares(family.estimates), rng)
        kept = self.zeros.keep(np.column_stack(np.unravel_index(table.cells[rows], shape)), fresh)
        twins = Counts(wanted, np.ravel_multi_index(tuple(kept.T), shape), np.ones(len(wanted), np.int64))
        return Counts.join([table._replace(counts=counts), twins]).summed()
