"""An attacker's guesses at the records of some smallest areas, and how many of them are right."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy.sparse import csr_array, hstack

from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Axis, Margin
from topdown.common.schema import Schema
from topdown.geography.tree import Geography
from topdown.lab.evaluation.comparison import ProtectedTables, Table, ones_of, sparse
from topdown.lab.evaluation.metrics import FULL_TABLE_CELLS, Axes, Queries
from topdown.lab.evaluation.rebuilding import AreaFigures, proportional_fit, rebuild, rebuild_near
from topdown.pipeline.model import Pipeline

_DEFAULT_KINDS = 30_000
"""In a wide schema, margins are taken in order until they tell so many kinds of record apart."""


@dataclass(frozen=True, eq=False)
class Resolution:
    """Two records are of one kind, and match, if they fall in one entry of `kinds`."""

    pipeline: Pipeline
    margins: tuple[Axes, ...]
    kinds: Margin

    @staticmethod
    def of(pipeline: Pipeline, margins: Sequence[Axes] = ()) -> "Resolution":
        schema, chosen = pipeline.cells, tuple(margins) or default_margins(pipeline)
        every = [tuple(pipeline.attributes)] if schema.size <= FULL_TABLE_CELLS else []
        kinds = _refinement(schema, [*chosen, *every])
        if kinds.size > FULL_TABLE_CELLS:
            raise UserError(
                f"the margins to attack tell {kinds.size:,} kinds of record apart; the limit is "
                f"{FULL_TABLE_CELLS:,}. Give fewer"
            )
        return Resolution(pipeline, chosen, kinds)

    @staticmethod
    def published(pipeline: Pipeline, queries: Queries) -> "Resolution":
        """That of the most detailed table of the smallest areas, in which exact figures would show every
        unique record. On more attributes than that, no method would seem to have any risk."""
        schema, tables = pipeline.cells, queries.published(pipeline.levels[-1]).values()
        finest = max(tables, key=lambda axes: schema.margin(axes).size)
        if schema.margin(finest).size == schema.size:
            return Resolution.of(pipeline)
        return Resolution(pipeline, (finest,), _refinement(schema, [finest]))

    @property
    def attributes(self) -> list[str]:
        return [axis.name for axis in self.kinds.axes]

    def coarsened(self, counts: Counts) -> Counts:
        """A table of cells as a table of kinds."""
        return counts._replace(cells=self.kinds.entries(counts.cells)).summed()

    def shows(self, axes: Axes) -> bool:
        """Whether a record's kind decides its entry in this margin."""
        finer = _refinement(self.pipeline.cells, [*self.margins, axes])
        return self.kinds.size in (finer.size, self.pipeline.cells.size)

    def entries(self, margins: Sequence[Axes]) -> tuple[Ints, int]:
        """Each possible kind's entries `(margins, kinds)` with the margins side by side, and how many."""
        tables = [self.pipeline.cells.margin(axes) for axes in margins]
        starts = np.cumsum([0, *(table.size for table in tables)])
        cells = self._examples[self.possible]
        return np.array([table.entries(cells) for table in tables]) + starts[:-1, None], int(starts[-1])

    @cached_property
    def possible(self) -> Ints:
        """The kinds that are not structural zeros, which an attacker knows of."""
        schema, allowed = self.pipeline.cells, np.ones(self.kinds.size, bool)
        for rule in self.pipeline.constraints:
            zero = rule.max is not None and not rule.max.times
            if zero and rule.where and all(self.shows((name,)) for name in rule.where):
                allowed &= ~schema.matches(rule.where, self._examples)
        return np.flatnonzero(allowed)

    @cached_property
    def _examples(self) -> Ints:
        """One cell of each kind."""
        cells, shape = np.zeros(1, np.int64), self.pipeline.cells.shape
        for axis in self.kinds.axes:
            firsts = np.unique(axis.codes, return_index=True)[1]
            cells = (cells[:, None] + firsts * math.prod(shape[axis.attribute + 1 :])).ravel()
        return cells


def default_margins(pipeline: Pipeline) -> tuple[Axes, ...]:
    """The queries short of full detail and each attribute alone, less those that another one contains.

    In a wide schema they are the first few queries that are measured in the smallest areas.
    """
    schema = pipeline.cells
    if schema.size > FULL_TABLE_CELLS:
        return _first_measured(pipeline)
    partial = [axes for axes in pipeline.queries.values() if schema.margin(axes).size < schema.size]
    margins = {frozenset(axes): axes for axes in [*partial, *((name,) for name in pipeline.attributes)]}

    def contains(margin: frozenset[str], other: frozenset[str]) -> bool:
        recodes = {name for name, recode in pipeline.recodes.items() if recode.of in margin}
        return margin != other and other <= margin | recodes

    widest = [axes for key, axes in margins.items() if not any(contains(each, key) for each in margins)]
    return tuple(widest or [()])


def _first_measured(pipeline: Pipeline) -> tuple[Axes, ...]:
    chosen: list[Axes] = []
    for axes in filter(None, Queries.of(pipeline).published(pipeline.levels[-1]).values()):
        if not chosen or _refinement(pipeline.cells, [*chosen, axes]).size <= _DEFAULT_KINDS:
            chosen.append(axes)
    return tuple(chosen or [()])


def _refinement(schema: Schema, margins: Sequence[Axes]) -> Margin:
    """The coarsest margin that decides all of these."""
    used = [axis for axes in margins for axis in schema.margin(axes).axes]
    refined = []
    for attribute in schema.attributes:
        if own := [axis.codes for axis in used if axis.attribute == attribute.attribute]:
            groups: dict[tuple[int, ...], int] = {}
            codes = tuple(groups.setdefault(key, len(groups)) for key in zip(*own, strict=True))
            refined.append(Axis(attribute.name, tuple(groups.values()), attribute.attribute, codes))
    return Margin(tuple(refined), schema.shape)


AREAS = 2000
"""By default, a geography with more smallest areas than this is sampled."""
_FLOOR = 1e-3
"""Added to a larger area's figures before they serve as a prior, since a zero may have been a small count."""


@dataclass(frozen=True, eq=False)
class Attack:
    """A guess is a table `(sampled areas, kinds)`. Only `rates` sees the truth."""

    resolution: Resolution
    geography: Geography
    areas: Ints
    random: np.random.Generator

    @staticmethod
    def of(resolution: Resolution, geography: Geography, seed: int, areas: int = AREAS) -> "Attack":
        """The seed chooses the sample, and breaks ties."""
        random = np.random.default_rng(seed)
        count = len(geography.levels[-1])
        sample = np.sort(random.choice(count, min(areas, count), replace=False))
        return Attack(resolution, geography, sample, random)

    @property
    def needed(self) -> Ints:
        """Groups of the smallest areas whose sums give the same guesses: a sampled area is alone, its
        siblings count as one of them, and all others are -1."""
        groups = np.full(len(self._parents), -1)
        siblings = np.setdiff1d(np.flatnonzero(np.isin(self._parents, self._parents[self.areas])), self.areas)
        _, firsts, families = np.unique(self._parents[siblings], return_index=True, return_inverse=True)
        groups[siblings] = siblings[firsts][families]
        groups[self.areas] = self.areas
        return groups

    def as_published(self, records: Counts) -> Table:
        """Protected records, taken as they stand."""
        positions = np.full(len(self.geography.levels[-1]), -1)
        positions[self.areas] = np.arange(len(self.areas))
        kept = positions[records.areas] >= 0
        sample = Counts(positions[records.areas[kept]], records.cells[kept], records.counts[kept])
        return sparse(self.resolution.coarsened(sample), self._shape)

    def baseline(self, records: Counts) -> Table:
        """Each area's total, shared out in its parent's proportions. It uses none of the area's detail."""
        kept = np.isin(self._parents[records.areas], self._parents[self.areas])
        parents = self.resolution.coarsened(Counts(*(each[kept] for each in records)).into(self._parents))
        totals: Ints = self.as_published(records).sum(axis=1)
        tables = (parents.between(parent, parent + 1) for parent in self._parents[self.areas])
        return self._joined(
            (table.cells, _share_out(int(total), table.counts))
            for total, table in zip(totals, tables, strict=True)
        )

    def rebuilt(self, records: Counts) -> Table:
        """Records with exactly the margins that the protected ones have."""
        possible = self.resolution.possible
        entries, size = self.resolution.entries(self.resolution.margins)
        tables = self.as_published(records)[:, possible]

        def guess(area: int) -> Ints:
            row = slice(*tables.indptr[area : area + 2])
            weights = np.tile(tables.data[row], len(entries))
            totals = np.bincount(entries[:, tables.indices[row]].ravel(), weights, size)
            return rebuild(entries, totals.astype(np.int64), self.random)

        return self._joined((possible, guess(area)) for area in range(len(self.areas)))

    def from_figures(self, publication: ProtectedTables, margins: Sequence[Axes]) -> tuple[Table, Table]:
        """Records rebuilt from published tables alone, and the baseline from the same tables.

        The margins must include the total. The parent's tables give the prior.
        """
        margins = sorted(margins, key=lambda axes: publication.schema.margin(axes).size)
        levels, possible = self.geography.declared, self.resolution.possible
        entries = self.resolution.entries(margins)[0]
        own = _side_by_side(publication, levels[-1], margins)
        above = _side_by_side(publication, levels[-2], margins) if len(levels) > 1 else own
        everywhere = above.sum(axis=0) + _FLOOR

        @lru_cache(maxsize=1)  # Siblings stand together.
        def shares(parent: int) -> Floats:
            """One record more, spread as in all areas together, orders the kinds that the parent lacks."""
            sums = everywhere / everywhere[0] + (_row(above, parent) if len(levels) > 1 else 0)
            fit = proportional_fit(entries, sums, sums, np.ones(len(possible)))
            return np.asarray(fit / fit.sum())

        rebuilt, baseline = [], []
        for area, parent in zip(self.areas, self._parents[self.areas], strict=True):
            values = _row(own, area)
            figures = AreaFigures(values, *publication.bounds(values), np.isin(values, publication.withheld))
            prior = shares(parent) * max(values[0], _FLOOR)
            rebuilt.append(_occupied(possible, rebuild_near(entries, figures, prior, self.random)))
            baseline.append(_occupied(possible, _share_out(int(values[0]), prior)))
        return self._joined(rebuilt), self._joined(baseline)

    def rates(self, truth: Counts, guess: Table) -> dict[str, float]:
        """Shares of the true records that are matched on area and kind, one to one.

        `unique` counts only records that are alone of their kind in their area, and `unique_precision`
        is the share of the guess's unique records that are truly unique. A share of nobody is NaN.
        """
        true = self.as_published(truth)
        unique, claimed = ones_of(true), ones_of(guess)
        shares = {
            "match_rate": (true.minimum(guess).sum(), true.sum()),
            "unique_match_rate": (unique.minimum(guess).sum(), unique.sum()),
            "unique_precision": (unique.minimum(claimed).sum(), claimed.sum()),
        }
        return {name: float(part / whole) if whole else math.nan for name, (part, whole) in shares.items()}

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.areas), self.resolution.kinds.size

    @cached_property
    def _parents(self) -> Ints:
        """Each smallest area's published parent. A geography of one level counts as one family."""
        levels = self.geography.declared
        return self.geography.areas_of(levels[-2])[1] if len(levels) > 1 else self.geography.levels[0].parents

    def _joined(self, rows: Iterable[tuple[Ints, Ints]]) -> Table:
        """A guess, from each sampled area's kinds and their counts."""
        occupied = (_occupied(*row) for row in rows)
        parts = [Counts(np.full(len(kinds), k), kinds, counts) for k, (kinds, counts) in enumerate(occupied)]
        return sparse(Counts.join(parts), self._shape)


def match_rates(attack: Attack, truth: Counts, published: Counts) -> dict[str, float]:
    """`Attack.rates` of the records rebuilt from margins of `published`, and the two match rates of the
    baseline and of the `full_table`, which is `published` itself."""
    rates = attack.rates(truth, attack.rebuilt(published))
    guesses = {"baseline": attack.baseline(published), "full_table": attack.as_published(published)}
    for name, guess in guesses.items():
        own = attack.rates(truth, guess)
        rates |= {f"{name}_{rate}": own[rate] for rate in ("match_rate", "unique_match_rate")}
    return rates


def _side_by_side(publication: ProtectedTables, level: str, margins: Sequence[Axes]) -> Table:
    """A level's published figures `(areas, entries)`, margin after margin."""
    parts = []
    for table in (publication.table(level, axes) for axes in margins):
        own = table.published
        parts.append(
            csr_array((own.data, table.entries[own.indices], own.indptr), (own.shape[0], table.size))
        )
    return csr_array(hstack(parts))


def _row(table: Table, area: int) -> Ints:
    row, own = np.zeros(table.shape[1], np.int64), slice(*table.indptr[area : area + 2])
    row[table.indices[own]] = table.data[own]
    return row


def _occupied(kinds: Ints, counts: Ints) -> tuple[Ints, Ints]:
    return kinds[counts > 0], counts[counts > 0]


def _share_out(total: int, weights: Ints | Floats) -> Ints:
    """`total` records in these proportions, by largest remainders."""
    guess = np.zeros(len(weights), np.int64)
    if total:
        guess[:], remainders = np.divmod(weights * float(total), weights.sum())
        guess[np.argsort(-remainders, kind="stable")[: total - guess.sum()]] += 1
    return guess
