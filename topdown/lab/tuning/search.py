"""The search: solve under the surrogate, evaluate the answer, correct the surrogate, and repeat."""

import logging
from dataclasses import replace
from decimal import ROUND_CEILING, ROUND_HALF_EVEN, Context, Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from topdown.common.arrays import Bools, Floats
from topdown.inputs.cells import with_headings
from topdown.lab.tuning.goals import Goals, Trial
from topdown.lab.tuning.solving import Aim, ClosedForm, Problem, allocation_of
from topdown.pipeline.crosstabs import Crosstab, finest
from topdown.pipeline.default_queries import records_of_statistics
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined
from topdown.pipeline.document import Document
from topdown.pipeline.model import Pipeline
from topdown.privacy.accounting import epsilon_for, figure

Changes = dict[str, Any]
"""Dotted keys of a pipeline, and their new values."""
RESERVE = 0.01
"""The share that the finest queries keep between them, each at the lowest level that measured it."""
TABLE_RESERVE = 0.05
"""The share that the declared tables keep between them. A table then has at most √20 times the noise that
it would have if all tables shared the whole budget equally."""
_SCATTER = 0.35, 0.15
"""How far the first and the last simulated trial stray from the best guess, in the logs of the amounts."""
_SETTLED = 1e-3
"""Exact trials stop once they move less than this share of the budget, the precision of written weights."""
_REARRANGE_EVERY = 5
"""Which measurements to make is costly to decide, and one noisy trial says little about it."""
_CONFIRMATIONS = 4
"""The most times that a smallest budget is checked, each time with a wider margin."""
_CAUTION = 0.5
"""In standard deviations. A little keeps the search from chasing what noise has put into the surrogate."""
_log = logging.getLogger("topdown")


class Search:
    """For the split, or the budget and split, with which the `document` best serves the goals."""

    def __init__(self, document: Document, goals: Goals, aim: Aim) -> None:
        self.form = ClosedForm(goals)
        self._document, self._goals, self._aim = document, goals, aim
        self._smallest, self._noisy = aim is Aim.BUDGET, bool(goals.simulation)
        self._trials: list[Trial] = []
        budget = float(allocation_of(goals.design).sum())
        self._uncorrected = Problem(self.form, self.form.corrected([]), _floors(goals), aim, budget)

    def run(self, trials: int) -> tuple[Trial, Trial, Changes]:
        """The pipeline as it is and the best one found, each tried on seeds that did not choose it."""
        before = self._try({}, rounds_for(trials), "As it is")
        after, changes = self._confirm(self._explore(trials), rounds_for(trials))
        return (before, after, changes) if self._rank(after) < self._rank(before) else (before, before, {})

    def _rank(self, trial: Trial) -> tuple[float, Fraction]:
        if self._aim is Aim.SUM:
            return float(trial.errors.sum()), Fraction()
        # Of two that meet every target, the smaller budget wins.
        return max(trial.ratios.max(), 1 if self._smallest else 0), trial.design.budget.rho

    def _start(self) -> Floats:
        """The better of two: each goal's query at every level that bears on it, or where it weighs most."""
        # The approximation gives a fair split, but for sparse tables a budget up to ten times too large.
        problem = self._problem(caution=0) if self._smallest else self._uncorrected
        exposures = self.form.approximation.exposures
        bearing = np.logical_or.accumulate(exposures[:, ::-1] > 0, axis=1)[:, ::-1]
        lowest = bearing & ~np.c_[bearing[:, 1:], np.zeros(len(bearing), bool)]
        heaviest = (exposures == exposures.max(axis=1, keepdims=True)) & bearing
        direct = np.array([_most_direct(self._goals.design, goal.table) for goal in self._goals.each])
        direct[~direct.any(axis=1)] = True  # A table that is no query's margin may need them all.
        starts = (levels.T @ direct + problem.floors for levels in (bearing, heaviest | lowest))
        return min((problem.rearrange(problem.budget * own / own.sum()) for own in starts), key=problem.cost)

    def _explore(self, trials: int) -> Floats:
        """Simulated trials are scattered, because the surrogate learns its slopes from their differences."""
        scatter = np.linspace(*_SCATTER, trials) if self._noisy else np.zeros(trials)
        best, random = self._start(), np.random.default_rng(0)
        for number, spread in enumerate(scatter, 1):
            tried = best * np.exp(spread * random.standard_normal(best.shape))
            self._try(self._changes(tried), 1, f"Trial {number} of {trials}")
            problem = self._problem(_CAUTION if self._noisy else 0)
            due = not self._noisy or (number % _REARRANGE_EVERY == 0 and number < trials)
            best = problem.rearrange(best) if due else problem.rebalance(best)
            if not self._noisy and np.abs(best - tried).sum() < _SETTLED * best.sum():
                break
        return best

    def _confirm(self, best: Floats, rounds: int) -> tuple[Trial, Changes]:
        """A smallest budget has a margin for chance. If a target is missed even so, the search goes on."""
        last = self._trials[-1]
        noise = self.form.score_noise(np.maximum(last.errors, self.form.limits), last.std_errors)
        for attempt in range(_CONFIRMATIONS):
            if self._smallest:
                # Two standard deviations at first. Exact trials need only allow for rounded weights.
                problem = self._problem((2 + attempt) * (1 if self._noisy else 0.25), noise / np.sqrt(rounds))
            else:
                problem = self._problem(_CAUTION if self._noisy else 0)
            best = problem.without_negligible(problem.rearrange(best, add=False))
            changes = self._changes(best)
            after = self._try(changes, rounds, "Check")
            if after.ratios.max() <= 1 or not self._smallest:
                break
        return after, changes

    def _problem(self, caution: float, noise: Floats | float = 0) -> Problem:
        surrogate = self.form.corrected(self._trials)
        return replace(self._uncorrected, surrogate=surrogate, caution=caution, noise=noise)

    def _try(self, changes: Changes, rounds: int, name: str) -> Trial:
        design = Design.of(with_headings(self._document.changed(changes).validate(Pipeline)))
        trial = self._goals.trial(design, rounds)
        if self.form.approximation.measures(allocation_of(design)).all() and np.isfinite(trial.errors).all():
            self._trials.append(trial)
        amount = f"{'epsilon' if design.budget.pure else 'rho'} {figure(design.budget.whole, digits=4)}"
        _log.info("%s: at %s, the worst error is %.3g times its limit", name, amount, trial.ratios.max())
        return trial

    def _changes(self, allocation: Floats) -> Changes:
        """Weights in percent, of three digits. A level's weight is the exact sum of its queries'."""
        design = self._goals.design
        split: dict[str, Any] = dict.fromkeys(design.pipeline.levels, "0")
        for level, row in zip(design.pipeline.levels, 100 * allocation / allocation.sum(), strict=True):
            percents = zip(design.pipeline.queries, map(Fraction, row), strict=True)
            if weights := {name: _short(each, 3, ROUND_HALF_EVEN) for name, each in percents if each}:
                queries = {name: _text(weight) for name, weight in weights.items()}
                split[level] = {"weight": _text(sum(weights.values(), Decimal())), "queries": queries}
        return {"privacy.split": split} | (_budget_for(design, allocation) if self._smallest else {})


def rounds_for(trials: int) -> int:
    """The rounds behind a reported error, so that before and after together cost half of the trials."""
    return max(2, trials // 4)


def _floors(goals: Goals) -> Floats:
    """`(levels, queries)`: the least shares, which keep the search from starving what no target names."""
    design, pipeline, queries = goals.design, goals.design.pipeline, list(goals.design.queries.values())
    detailed, declared = np.zeros((2, len(pipeline.levels), len(queries)), bool)
    # A query that was measured nowhere is kept in the smallest areas, and those always keep one.
    lowest = {query.name: depth for depth, own in enumerate(design.budget.levels) for query in own}
    for number in map(queries.index, finest(queries)):
        detailed[lowest.get(list(pipeline.queries)[number], -1), number] = True
    if not detailed[-1].any():
        detailed[-1, np.argmin([query.size for query in queries])] = True
    # So is the own query of each declared table and statistic, at the level that each geography needs.
    determined = Determined.of(design, goals.geography)
    for table in [*pipeline.tables.values(), *(table for _, table in records_of_statistics(pipeline))]:
        for place in table.geographies or pipeline.geographies:
            if not (support := determined.support(table.by, table.where, place)).exact:
                declared[support.needed] |= _most_direct(design, support.wanted)
    return np.asarray(RESERVE * detailed / detailed.sum() + TABLE_RESERVE * declared / max(declared.sum(), 1))


def _most_direct(design: Design, table: Crosstab) -> Bools:
    """`(queries,)`: marks the query of which the table is the shortest sums, if it is any one's margin."""
    terms = [each.terms(table) if each.covers(table) else np.inf for each in design.queries.values()]
    return np.asarray((np.arange(len(terms)) == np.argmin(terms)) & np.isfinite(terms))


def _budget_for(design: Design, allocation: Floats) -> Changes:
    """A budget of four digits, in the pipeline's own terms, that covers the allocation, medians and sums."""
    privacy = design.pipeline.privacy
    whole = Fraction(allocation.sum()) / sum(query.share for own in design.budget.levels for query in own)
    if privacy.rho is None and privacy.delta is not None:
        whole = epsilon_for(whole, privacy.delta) or whole  # A large δ covers a small ρ at any ε.
    key = "privacy.epsilon" if privacy.rho is None else "privacy.rho"
    return {key: _text(_short(whole, 4, ROUND_CEILING))}


def _short(number: Fraction, digits: int, rounding: str) -> Decimal:
    return Context(digits, rounding).divide(number.numerator, number.denominator)


def _text(number: Decimal) -> str:
    return f"{number.normalize():f}"
