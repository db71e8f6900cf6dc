"""The measurements and their shares that serve the declared tables best, from public facts alone.

The search starts from the even split of `default_queries`. A geography's error is that of all its figures in
an average area, added up. The *cost* is the root mean square of these errors, each as a part of what it was
at the start. So large areas do not drown among small ones, and what has gained least comes first. Limits
keep every geography and total from losing, and any table or subtotal from losing much.

Noise is taken as continuous, so the size of the budget only scales the errors, and never changes the choice.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import block_diag, csr_array, eye_array, vstack

from topdown.common.arrays import Floats
from topdown.common.margins import Margin
from topdown.geography.tree import Geography
from topdown.pipeline.approximation import Approximation, WantedTable
from topdown.pipeline.budget import allocate
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.default_queries import (
    joint_names,
    lowest_depth,
    needed_tables,
    spare_queries,
    subtotals,
    with_weights,
)
from topdown.pipeline.model import Pipeline
from topdown.pipeline.moments import CLIPPED_MEAN, MANY_TERMS
from topdown.privacy.proposal import Budget

GROWTH = 1.25
"""A small table's error may grow by this factor so that a large one's can fall by more. A total's may not."""
_UNPUBLISHED_GROWTH = 4
"""That of a table below the level that its overlays need. Later releases may tie to it there."""
_FURTHER = 0.25
"""Limits start from an even split in which a further level has only so much, as it is paid for by others."""
_PENALTIES = 0.05, 20
"""The price of the squared log of an error over its limit, in the first step and the last. A low one lets the
search cross ground that is out of bounds, and the high one makes limits hold to about 1%."""
_NEGLIGIBLE = 0.2, 0.05, 0.005
"""Of its even share. Measurements under the first of these that costs next to nothing are dropped."""
_WORTH = 2e-3
"""The least change in the log of the cost that counts."""
_SPARE_WORTH = 0.02
"""The same for measuring any spare query, which makes a run slower and the closed form less exact."""
_STARTS = 12
"""Under pure ε, which rewards a few large shares and so has many local optima."""
_SEARCHED = 30_000
"""The most errors of figures, over all starts, that a full search follows. Past it, the search is shorter."""
_STEPS = 300
_STRIDES = 0.6, 0.01
"""About how far the log of a share moves in the first step, and in the last."""
_MEMORY = 0.8
"""How much each step keeps of the running means of the slopes, and of their squares."""


class ChosenSplit(NamedTuple):
    pipeline: Pipeline
    error: float
    """The geometric mean over the geographies of the weighted L1 error of an average area's figures."""
    errors: dict[tuple[str, str], float]
    """For each declared table and each of its geographies, its L1 error in an average area."""


def choose_split(
    pipeline: Pipeline, geography: Geography, quick: bool = False, spare: bool = True
) -> ChosenSplit:
    """A pipeline with queries of its own, or whose choice is made, keeps its split.

    `quick` searches less, which is enough to compare hierarchies. Unless `spare`, no spare query is tried.
    """
    if pipeline.privacy.local:
        return ChosenSplit(pipeline, 0.0, {})
    problem = _Problem(pipeline, geography, spare)
    shares = problem.even
    if pipeline._declared_split is not None:
        if problem.weights.any() and problem.open.any():
            shares = problem.unswamped(problem.pruned(problem.best(quick)))
        weights = [
            {name: Fraction(f"{100 * share:.3g}") for name, share in zip(problem.queries, own, strict=True)}
            for own in shares
        ]
        used = {name: by for name, by in problem.queries.items() if any(own[name] for own in weights)}
        pipeline = with_weights(pipeline.replacing(queries=pipeline.queries | used), weights, close=True)
    errors = np.where(problem.measured, problem.errors(shares), math.inf).tolist()
    declared = {each.label: error for each, error in zip(problem.figures, errors, strict=True) if each.label}
    overall = math.exp(problem.importance @ np.log(problem.sums(shares))) if problem.weights.any() else 0.0
    return ChosenSplit(pipeline, math.inf if math.inf in declared.values() else overall, declared)


class _Figures(NamedTuple):
    """A table's entries, or one rank of its subtotals, in one geography."""

    wanted: WantedTable
    weight: float
    """0 for counts that are needed but not declared."""
    growth: float
    may_be_sparse: bool
    label: tuple[str, str] | None = None


def _figures(pipeline: Pipeline) -> Iterator[_Figures]:
    schema = pipeline.cells
    for name, _, table, declared in needed_tables(pipeline):
        weight = float(table.weight or 1) if declared else 0.0
        places = table.geographies or pipeline.geographies
        for by in [*(subtotals(schema, table) if declared else ()), table.by]:
            part = Crosstab.of(schema, by, table.where)
            entries = math.prod(np.count_nonzero(np.bincount(own + 1)[1:]) for own in part.groups.values())
            scale = math.sqrt(2 / math.pi) * entries
            growth = GROWTH if declared and part.groups else 1
            for place in places:
                label = (name, place) if declared and by == table.by else None
                may_be_sparse = by == table.by and bool(part.groups)
                yield _Figures(WantedTable(part, place, scale), weight, growth, may_be_sparse, label)
        if (lowest := pipeline.levels[lowest_depth(pipeline, table)]) not in places:
            yield _Figures(WantedTable(part, lowest, scale), 0, _UNPUBLISHED_GROWTH, may_be_sparse=False)


class _Problem:
    """*Shares* are arrays `(levels, queries)` of parts of the budget."""

    def __init__(self, pipeline: Pipeline, geography: Geography, with_spare: bool) -> None:
        budget, schema, given = allocate(pipeline), pipeline.cells, pipeline._declared_split or {}
        joints, tied = joint_names(pipeline), pipeline.tied_tables
        spare = spare_queries(pipeline) if with_spare and pipeline._declared_split is not None else {}
        needed = {name: by for name, by in pipeline.queries.items() if name not in joints}
        self.geography = geography
        self.queries = needed | {name: by for name, (by, _) in spare.items()}
        self.figures = [each for each in _figures(pipeline) if not each.wanted.table.is_given_by(tied)]
        tables = [Crosstab.of(schema, by) for by in self.queries.values()]
        exact = [[*map(Crosstab.of_margin, own.values()), *tied] for own in budget.invariants.values()]
        wanted = [each.wanted for each in self.figures]
        self.approximation = Approximation.of(tables, exact, geography, wanted)
        self.terms = _terms(self.approximation, self.figures, tables)
        # A query's precision is that of the whole budget, times this power of its share.
        self.whole: Floats = np.array([_precision(budget, schema.margin(by)) for by in self.queries.values()])
        self.power = 2 if budget.pure else 1
        shares = [{query.name: query.share for query in level} for level in budget.levels]
        self.even = np.array([[level.get(name, 0) for name in self.queries] for level in shares], float)
        self.measured = self.approximation.measures(self.even)
        # The shares that may change. Those of spare queries are 0 in the even split.
        lowest = [-1] * len(needed) + [depth for _, depth in spare.values()]
        useful = (self.even > 0) | (np.arange(len(self.even))[:, None] <= lowest)
        settled = [level for level, own in given.items() if own.queries or not own.weight]
        self.open = useful & ~np.isin(pipeline.levels, settled)[:, None]
        self.levels_keep_weights = bool(given)
        self.emphasis = np.where(np.isin(pipeline.levels, list(pipeline.geography.levels)), 1, _FURTHER)

    @property
    def typical(self) -> Floats:
        """The even split, with a like share for each spare query."""
        return np.where(self.even > 0, self.even, self.even[self.even > 0].mean())

    def precisions(self, shares: Floats) -> Floats:
        return shares**self.power * self.whole

    def errors(self, shares: Floats) -> Floats:
        """`(figures,)`. Those that the even split does not measure are left out, as 0."""
        errors = self.approximation.errors(self.approximation.variances(self.precisions(shares)))
        return np.where(self.measured, errors, 0)

    @cached_property
    def weights(self) -> Floats:
        """`(geographies, figures)`, for the geographies in which some declared figure has an error."""
        weights = np.array([each.weight for each in self.figures]) * (self.errors(self.even) > 0)
        places = np.array([each.wanted.place for each in self.figures], str)
        return np.asarray((np.unique(places[weights > 0])[:, None] == places) * weights)

    @cached_property
    def importance(self) -> Floats:
        """`(geographies,)`: each has its tables' mean weight, and as much again for each tenfold of areas."""
        places = [self.figures[first].wanted.place for first in (self.weights > 0).argmax(axis=1)]
        areas = np.array([len(self.geography.areas_of(place)[0]) for place in places])
        says = self.weights.sum(axis=1) / np.count_nonzero(self.weights, axis=1) * (1 + np.log10(areas))
        return np.asarray(says / says.sum())

    def sums(self, shares: Floats) -> Floats:
        return self.weights @ self.errors(shares)

    @cached_property
    def even_sums(self) -> Floats:
        return self.sums(self.even)

    @cached_property
    def both_ways(self) -> Approximation:
        """The figures' errors, and then the same if their cells are mostly empty.

        No count is published below zero, so a sum of empty ones has a bias in proportion to their number,
        which least squares does not know. A table then learns only from queries of which it is a short sum.
        """
        own, terms, margins = self.approximation, self.terms, len(self.terms)
        gains = csr_array((terms < MANY_TERMS) / np.maximum(terms, (CLIPPED_MEAN * terms) ** 2))
        return replace(
            own,
            gains=csr_array(vstack([own.gains, gains])),
            loads=csr_array(block_diag([own.loads, eye_array(margins)])),
            free=np.hstack([own.free, own.variances(self.precisions(self.even)) > 0]),
            margins=np.concatenate([own.margins, own.margins + margins]),
            exposures=np.vstack([own.exposures] * 2),
        )

    @cached_property
    def limits(self) -> tuple[Floats, Floats]:
        """The most that each of those errors may be, `(2 * figures,)`, and each geography's sum."""
        view, kept = self.both_ways, self._spent(self.even * self.emphasis[:, None])
        errors = view.errors(view.variances(self.precisions(kept)))
        growth = np.tile([each.growth for each in self.figures], 2)
        return np.where(view.measures(kept) & (errors > 0), growth * errors, np.inf), self.sums(kept)

    def cost(self, shares: Floats, penalty: float = _PENALTIES[-1]) -> tuple[Floats, Floats]:
        """The log of the cost with its penalties, and its slopes in the logs of the shares, by start."""
        precisions, figures = self.precisions(shares), len(self.figures)
        errors, chain_rule = self.both_ways.linearised(precisions)
        sums = errors[..., :figures] @ self.weights.T
        excess, sums_excess = (
            np.log(np.maximum(own / most, 1)) for own, most in zip((errors, sums), self.limits, strict=True)
        )
        squares = self.importance * (sums / self.even_sums) ** 2
        mean = squares.sum(axis=-1)
        cost = np.log(mean) / 2 + penalty * ((excess**2).sum(axis=-1) + (sums_excess**2).sum(axis=-1))
        slopes, sums_slopes = 2 * penalty * excess, squares / mean[..., None] + 2 * penalty * sums_excess
        slopes[..., :figures] += errors[..., :figures] * ((sums_slopes / sums) @ self.weights)
        return cost, self.power * precisions * chain_rule(slopes)

    def best(self, quick: bool) -> Floats:
        """Adam's descent in the logs of the shares, from all starts at once. The even split competes too."""
        affordable = _SEARCHED // self.both_ways.exposures.size
        starts = 2 if self.power == 1 else np.clip(affordable, 2, _STARTS)
        # A query that sees more contrasts can stand in for more of the others.
        seen = (self.approximation.gains > 0).sum(axis=0)
        tilts = seen * np.random.default_rng(0).lognormal(size=(starts, *self.even.shape))
        tilts[:2] = 1
        tilts[::2] *= self.even > 0  # Every other start does without the spare queries.
        shares = self._spent(self.typical * tilts)
        mean, square = np.zeros((2, *shares.shape))
        steps = _STEPS // 4 if quick or affordable < 2 else _STEPS
        strides, penalties = np.geomspace(*_STRIDES, steps), np.geomspace(*_PENALTIES, steps)
        for stride, penalty in zip(strides, penalties, strict=True):
            slopes = self.cost(shares, penalty)[1]
            slopes -= shares * self._per_share(slopes, shares)  # What one gains, the others pay for.
            mean += (1 - _MEMORY) * (slopes - mean)
            square += (1 - _MEMORY) * (slopes**2 - square)
            shares = self._spent(shares * np.exp(-stride * mean / np.sqrt(square + 1e-30)))
        found = np.concatenate([[self.even], shares])
        uses_spare = (found * (self.even == 0)).any(axis=(1, 2))
        return np.asarray(found[np.argmin(self.cost(found)[0] + _SPARE_WORTH * uses_spare)])

    def _spent(self, weights: Floats) -> Floats:
        """Shares that spend what the even split does, and keep what the user gave."""
        return np.where(self.open, weights * self._per_share(self.even, weights), self.even)

    def _per_share(self, amounts: Floats, shares: Floats) -> Floats:
        """The ratio of their sums, over each set of measurements that draws on one part of the budget."""
        axes = -1 if self.levels_keep_weights else (-2, -1)
        above, below = ((each * self.open).sum(axis=axes, keepdims=True) for each in (amounts, shares))
        return np.asarray(above / np.where(below > 0, below, 1))

    def pruned(self, shares: Floats) -> Floats:
        """Without the measurements that hardly count."""
        options = np.array(
            [self._spent(shares * (shares >= least * self.typical)) for least in (*_NEGLIGIBLE, 0)]
        )
        costs = self.cost(options)[0]
        return np.asarray(options[np.argmax(costs < costs[-1] + _WORTH)])

    def unswamped(self, shares: Floats) -> Floats:
        """Add what a table's own query needs, so that no long sum ever measures the table with less bias."""
        shares, own = shares.copy(), self.approximation
        areas = np.array([len(level) for level in self.geography.levels])
        pooling = np.triu(areas[:, None] / areas)
        needs = {
            (int(margin), int(np.flatnonzero(exposure).max(initial=0))): figures.wanted.scale
            for figures, margin, exposure in zip(self.figures, own.margins, own.exposures, strict=True)
        }
        for margin, depth in sorted(needs, key=lambda need: -needs[need]):  # A query may swamp smaller ones.
            terms = self.terms[margin]
            merits = pooling[depth] @ self.precisions(shares) / terms**2
            wanted = 2 * merits[terms >= MANY_TERMS].max(initial=0)
            if wanted > merits[terms < MANY_TERMS].max(initial=0):
                direct = (terms == 1) & self.open[depth]
                shares[depth, direct] = (wanted / self.whole[direct]) ** (1 / self.power)
        return self._spent(shares)


def _precision(budget: Budget, margin: Margin) -> float:
    moved = budget.contribution.sensitivity(margin)
    return float((budget.whole / moved.l1) ** 2 / 2 if budget.pure else 2 * budget.whole / moved.l2_squared)


def _terms(approximation: Approximation, figures: list[_Figures], queries: list[Crosstab]) -> Floats:
    """`(margins, queries)`: how many of a query's entries make one of a table that may be sparse, or inf."""
    # Only a query that sees all of a table's contrasts can cover it, which spares trying every pair.
    needs, sees = (approximation.loads > 0).astype(int), (approximation.gains > 0).astype(int)
    covers = (needs @ sees).toarray() == needs.sum(axis=1)[:, None]
    terms, pairs = np.full(covers.shape, np.inf), zip(approximation.margins.tolist(), figures, strict=True)
    for margin, table in {margin: each.wanted.table for margin, each in pairs if each.may_be_sparse}.items():
        terms[margin, covers[margin]] = [queries[k].terms(table) for k in np.flatnonzero(covers[margin])]
    return terms
