"""The search: solve under the surrogate, evaluate the answer, correct the surrogate, and repeat."""

import logging
from dataclasses import replace
from decimal import ROUND_CEILING, ROUND_HALF_EVEN, Context, Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from topdown.common.arrays import Floats
from topdown.inputs.cells import with_headings
from topdown.lab.tuning.evaluators import Evaluator
from topdown.lab.tuning.goals import Goals, allocation_of, find_floors
from topdown.lab.tuning.solving import (
    Aim,
    Problem,
    Surrogate,
    Trial,
    first_allocation,
    rearrange,
    rebalance,
    score_noise,
    without_negligible,
)
from topdown.pipeline.design import Design
from topdown.pipeline.document import Document
from topdown.pipeline.model import Pipeline
from topdown.privacy.accounting import epsilon_for, figure

Changes = dict[str, Any]
"""Dotted keys of a pipeline, and their new values."""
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


class Candidate(NamedTuple):
    changes: Changes
    design: Design
    trial: Trial
    ratios: Floats
    """Of each goal's error to its limit."""

    @property
    def worst(self) -> float:
        return float(self.ratios.max())


class Search:
    """For the split, or the budget and split, with which the `document` best serves the goals."""

    def __init__(
        self, document: Document, design: Design, goals: Goals, evaluator: Evaluator, aim: Aim
    ) -> None:
        self.document = document
        self.design = design
        self.goals = goals
        self.evaluator = evaluator
        self.aim = aim
        self.form = goals.closed_form(design)
        self._floors = find_floors(design, goals.geography)
        self._budget = float(allocation_of(design).sum())
        self._smallest = aim is Aim.BUDGET
        self._trials: list[Trial] = []

    def run(self, trials: int) -> tuple[Candidate, Candidate]:
        """The pipeline as it is and the best one found, each evaluated on seeds that did not choose it."""
        rounds = rounds_for(trials)
        before = self._evaluated({}, rounds)
        _log.info("As it is: the worst error is %.3g times its limit", before.worst)
        after = self._confirm(self._explore(trials), rounds)
        return before, min(before, after, key=self._rank)

    def _rank(self, candidate: Candidate) -> tuple[float, Fraction]:
        if self.aim is Aim.SUM:
            return float(candidate.trial.errors.sum()), Fraction()
        # Of two that meet every target, the smaller budget wins.
        worst = max(candidate.worst, 1) if self._smallest else candidate.worst
        return worst, candidate.design.budget.rho

    def _explore(self, trials: int) -> Floats:
        """Simulated trials are scattered, because the surrogate learns its slopes from their differences."""
        scatter = np.linspace(*_SCATTER, trials) if self.evaluator.noisy else np.zeros(trials)
        random = np.random.default_rng(0)
        # The approximation gives a fair split, but for sparse tables a budget up to ten times too large.
        first = Surrogate.of(self.form, self.goals.limits, self._trials if self._smallest else [])
        direct = self.goals.direct_queries(self.design)
        best = first_allocation(Problem(first, self._floors, self.aim, self._budget), direct)
        for number, spread in enumerate(scatter, 1):
            tried = best * np.exp(spread * random.standard_normal(best.shape))
            trial = self._evaluated(self._changes(tried), 1)
            _log.info("Trial %d of %d: %s", number, trials, _progress(trial))
            due = not self.evaluator.noisy or (number % _REARRANGE_EVERY == 0 and number < trials)
            best = (rearrange if due else rebalance)(self._problem(), best)
            if not self.evaluator.noisy and np.abs(best - tried).sum() < _SETTLED * best.sum():
                break
        return best

    def _confirm(self, best: Floats, rounds: int) -> Candidate:
        """A smallest budget has a margin for chance. If a target is missed even so, the search goes on."""
        last, limits = self._trials[-1], self.goals.limits
        noise = score_noise(np.maximum(last.errors, limits), last.std_errors, limits) / np.sqrt(rounds)
        for attempt in range(_CONFIRMATIONS):
            problem = self._problem()
            if self._smallest:
                # Two standard deviations at first. Exact trials need only allow for rounded weights.
                caution = (2 + attempt) * (1 if self.evaluator.noisy else 0.25)
                problem = replace(problem, caution=caution, noise=noise)
            best = without_negligible(problem, rearrange(problem, best, add=False))
            after = self._evaluated(self._changes(best), rounds)
            _log.info("Check: %s", _progress(after))
            if after.worst <= 1 or not self._smallest:
                break
        return after

    def _evaluated(self, changes: Changes, rounds: int) -> Candidate:
        design = Design.of(with_headings(self.document.changed(changes).validate(Pipeline)))
        trial = self.evaluator(design, self.goals, rounds)
        if self.form.approximation.measures(trial.allocation).all() and np.isfinite(trial.errors).all():
            self._trials.append(trial)
        return Candidate(changes, design, trial, trial.errors / self.goals.limits)

    def _changes(self, allocation: Floats) -> Changes:
        budget = _budget_for(self.design, allocation) if self._smallest else {}
        return _split_for(self.design.pipeline, allocation) | budget

    def _problem(self) -> Problem:
        surrogate = Surrogate.of(self.form, self.goals.limits, self._trials)
        caution = _CAUTION if self.evaluator.noisy else 0.0
        return Problem(surrogate, self._floors, self.aim, self._budget, caution)


def rounds_for(trials: int) -> int:
    """The rounds behind a reported error, so that before and after together cost half of the trials."""
    return max(2, trials // 4)


def _progress(candidate: Candidate) -> str:
    budget = candidate.design.budget
    amount = f"{'epsilon' if budget.pure else 'rho'} {figure(budget.whole, digits=4)}"
    return f"at {amount}, the worst error is {candidate.worst:.3g} times its limit"


def _split_for(pipeline: Pipeline, allocation: Floats) -> Changes:
    """Weights in percent, of three digits. A level's weight is the exact sum of its queries'."""
    split: dict[str, Any] = {}
    for level, row in zip(pipeline.levels, 100 * allocation / allocation.sum(), strict=True):
        weights = {
            name: _short(Fraction(percent), 3, ROUND_HALF_EVEN)
            for name, percent in zip(pipeline.queries, row, strict=True)
            if percent
        }
        queries = {name: _text(weight) for name, weight in weights.items()}
        split[level] = (
            {"weight": _text(sum(weights.values(), Decimal())), "queries": queries} if queries else "0"
        )
    return {"privacy.split": split}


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
