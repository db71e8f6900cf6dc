"""An attacker's guesses at the records of some smallest areas, and how many of them are right."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy.sparse import csr_array, hstack

from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Axis, Margin
from topdown.common.schema import Schema
from topdown.geography.tree import Geography
from topdown.lab.evaluation import rebuilding
from topdown.lab.evaluation.comparison import Records, Table, ones_at, sparse
from topdown.lab.evaluation.metrics import FULL_TABLE_CELLS, Axes, Queries
from topdown.pipeline.model import Pipeline

_DEFAULT_KINDS = 30_000
"""In a wide schema, margins are taken in order until they tell so many kinds of record apart."""
AREAS = 2000
"""By default, a geography with more smallest areas than this is sampled."""
_FLOOR = 1e-3
"""Added to a larger area's figures before they serve as a prior, since a zero may have been a small count."""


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
        chosen: list[Axes] = []
        for axes in filter(None, Queries.of(pipeline).published(pipeline.levels[-1]).values()):
            if not chosen or _refinement(schema, [*chosen, axes]).size <= _DEFAULT_KINDS:
                chosen.append(axes)
        return tuple(chosen or [()])
    partial = [axes for axes in pipeline.queries.values() if schema.margin(axes).size < schema.size]
    margins = {frozenset(axes): axes for axes in [*partial, *((name,) for name in pipeline.attributes)]}

    def contains(margin: frozenset[str], other: frozenset[str]) -> bool:
        recodes = {name for name, recode in pipeline.recodes.items() if recode.of in margin}
        return margin != other and other <= margin | recodes

    widest = [axes for key, axes in margins.items() if not any(contains(each, key) for each in margins)]
    return tuple(widest or [()])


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


class Attack:
    """A guess is a table `(sampled areas, kinds)`. The seed chooses the sample, and breaks ties."""

    def __init__(self, resolution: Resolution, geography: Geography, seed: int, areas: int = AREAS) -> None:
        self.resolution = resolution
        self.geography = geography
        self._random = np.random.default_rng(seed)
        count, levels = len(geography.levels[-1]), geography.declared
        self.areas = np.sort(self._random.choice(count, min(areas, count), replace=False))
        # Each smallest area's published parent. A geography of one level counts as one family.
        self._parents = geography.areas_of(levels[-2])[1] if len(levels) > 1 else geography.levels[0].parents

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
        """Records, taken as they stand."""
        return self._by_kind(records)[self.areas]

    def baseline(self, records: Counts) -> Table:
        """Each area's total, shared out in its parent's proportions. It uses none of the area's detail."""
        parents = self._by_kind(records._replace(areas=self._parents[records.areas]))
        totals: Ints = self.as_published(records).sum(axis=1)
        rows = []
        for total, parent in zip(totals, self._parents[self.areas], strict=True):
            kinds, counts = _row(parents, parent)
            rows.append(_occupied(kinds, _share_out(int(total), counts)))
        return self._guess(rows)

    def rebuilt(self, records: Counts) -> Table:
        """Records with exactly the margins that the protected ones have."""
        possible = self.resolution.possible
        entries, size = self.resolution.entries(self.resolution.margins)
        tables, rows = self.as_published(records)[:, possible], []
        for area in range(len(self.areas)):
            kinds, counts = _row(tables, area)
            totals = rebuilding.margins_of(entries[:, kinds], counts, size)
            rows.append(_occupied(possible, rebuilding.rebuild(entries, totals, self._random)))
        return self._guess(rows)

    def from_figures(self, publication: Records, margins: Sequence[Axes]) -> tuple[Table, Table]:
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
            sums = everywhere / everywhere[0] + (above[[parent]].toarray()[0] if len(levels) > 1 else 0)
            fit = rebuilding.proportional_fit(entries, sums, sums, np.ones(len(possible)))
            return np.asarray(fit / fit.sum())

        rebuilt, baseline = [], []
        for area in self.areas:
            values = own[[area]].toarray()[0]
            withheld = np.isin(values, publication.withheld)
            figures = rebuilding.AreaFigures(values, *publication.bounds(values), withheld)
            prior = shares(self._parents[area]) * max(values[0], _FLOOR)
            rebuilt.append(
                _occupied(possible, rebuilding.rebuild_near(entries, figures, prior, self._random))
            )
            baseline.append(_occupied(possible, _share_out(int(values[0]), prior)))
        return self._guess(rebuilt), self._guess(baseline)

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

    def match_rates(self, truth: Counts, published: Counts, rebuilt: Table) -> dict[str, float]:
        """The `rates` of the records `rebuilt` from margins of `published`, and the two match rates of the
        baseline and of the `full_table`, which is `published` itself."""
        rates = self.rates(truth, rebuilt)
        for name, guess in ("baseline", self.baseline), ("full_table", self.as_published):
            own = self.rates(truth, guess(published))
            rates |= {f"{name}_{rate}": own[rate] for rate in ("match_rate", "unique_match_rate")}
        return rates

    def _by_kind(self, records: Counts) -> Table:
        kinds = self.resolution.kinds
        return sparse(records._replace(cells=kinds.entries(records.cells)), (len(self._parents), kinds.size))

    def _guess(self, rows: Sequence[tuple[Ints, Ints]]) -> Table:
        """From each sampled area's kinds and their counts."""
        parts = [Counts(np.full(len(kinds), k), kinds, counts) for k, (kinds, counts) in enumerate(rows)]
        return sparse(Counts.join(parts), (len(self.areas), self.resolution.kinds.size))


def ones_of(table: Table) -> Table:
    """The table with only its counts of 1."""
    alone = table.data == 1
    return ones_at(table.tocoo().row[alone], table.indices[alone], table.shape)


def _side_by_side(publication: Records, level: str, margins: Sequence[Axes]) -> Table:
    """A level's published figures `(areas, entries)`, margin after margin."""
    parts = []
    for table in (publication.table(level, axes) for axes in margins):
        columns = len(table.entries)
        parts.append(table.published @ ones_at(np.arange(columns), table.entries, (columns, table.size)))
    return csr_array(hstack(parts))


def _row(table: Table, row: int) -> tuple[Ints, Ints]:
    stored = slice(*table.indptr[row : row + 2])
    return table.indices[stored], table.data[stored]


def _occupied(kinds: Ints, counts: Ints) -> tuple[Ints, Ints]:
    return kinds[counts > 0], counts[counts > 0]


def _share_out(total: int, weights: Ints | Floats) -> Ints:
    """`total` records in these proportions, by largest remainders."""
    guess = np.zeros(len(weights), np.int64)
    if total:
        guess[:], remainders = np.divmod(weights * float(total), weights.sum())
        guess[np.argsort(-remainders, kind="stable")[: total - guess.sum()]] += 1
    return guess
