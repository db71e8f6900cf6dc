"""Targets as errors that grow smoothly with the noise, and a trial of those errors under one split."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.optimize import brentq
from scipy.special import erf, ndtri

from topdown.common.arrays import Floats
from topdown.common.errors import UserError
from topdown.engine.costs import estimate_costs
from topdown.engine.simulation import Simulator
from topdown.geography.tree import Geography
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.comparison import Records
from topdown.lab.evaluation.targets import named_areas, score_target
from topdown.lab.planning.accuracy import TableVariances
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.design import Design
from topdown.pipeline.tables import Target, Tolerance

_CONFIDENCE = 0.9
"""No noise keeps every area within a tolerance for certain. Such a target is to hold in 9 releases of 10."""
_TYPICAL_TOTAL = 1000
"""What a percentage is taken of, with no `min_total`. The first trial corrects it."""
FIRST_SEED = 10**9
"""Every simulated run takes a new seed from here on, so the seeds that people type stay unused."""
_ROUND_AREAS, _ROUND_SECONDS, _ROUND_RUNS = 1000, 2, 16
"""A round repeats a run until each goal has so many areas, within so many seconds and so many runs."""


class Goal:
    """A target for the mean error of so many `areas`. If it names them, `place` is an overlay of those."""

    def __init__(self, target: Target, table: Crosstab, place: str, areas: int) -> None:
        self.target, self.table, self.place, self.areas = target, table, place, areas
        self.entries = math.prod(len(np.unique(own[own >= 0])) for own in table.groups.values())
        self.percent = bool(target.within and target.within.percent)
        # Whole errors are treated as rounded ones, so "within 3" becomes "below 3.5".
        self.whole = bool(target.within) and not self.percent
        self.limit = float(target.limit) + (0.5 if self.whole else 0)

    def scale(self) -> float:
        """The error per standard error, if entries are alike, independent and normal."""
        return math.sqrt(2 / math.pi) * self.entries

    def expected(self, variances: Floats, pure: bool) -> float:
        """The error, from the entries' variances."""
        return float(np.sqrt(2 / np.pi * variances).sum())

    def observed(self, errors: Floats) -> tuple[float, float]:
        """The error and its standard error, from `(runs, areas)`, as if the areas were independent.

        One run cannot tell chance from the differences between areas, and counts both. The spread of a few
        values says little, so it is pooled with a generous guess at one more.
        """
        runs, areas = errors.shape
        mean = float(errors.mean())
        centres = errors.mean(axis=0) if runs > 1 else mean
        freedom = (runs - 1) * areas if runs > 1 else areas - 1
        variance = (np.sum((errors - centres) ** 2) + max(mean**2 / self.entries, mean, 1)) / (freedom + 1)
        return mean, math.sqrt(variance / errors.size)


class ToleranceGoal(Goal):
    """For a target with `within`, the error is the tolerance that its share of the areas reaches."""

    def _chance(self, areas: int) -> float:
        """That which each area must have of being within the tolerance."""
        share = self.target.share or 1
        return float(share if share < 1 else _CONFIDENCE ** (1 / areas))

    def scale(self) -> float:
        unit = 100 / (self.target.min_total or _TYPICAL_TOTAL) if self.percent else 1
        return unit * float(ndtri((1 + self._chance(self.areas) ** (1 / self.entries)) / 2))

    def expected(self, variances: Floats, pure: bool) -> float:
        """Areas' sizes are not public, so each has the least that counts."""
        noisy = variances[variances > 0]
        if not len(noisy) or np.isinf(noisy).any():
            return math.inf if len(noisy) else 0.0
        ratio = noisy / (noisy + 1 + np.sqrt(2 * noisy + 1))

        def all_within(tolerance: float) -> float:
            """Normal entries are all within a tolerance at least as often as independent ones (Šidák).

            Under a pure budget an error lies between one geometric draw, whose tails are far heavier, and a
            normal sum of many, so the lower of their chances counts.
            """
            geometric = 1 - 2 * ratio ** (tolerance + 0.5) / (1 + ratio) if pure else 1
            return float(np.minimum(erf(tolerance / np.sqrt(2 * noisy)), geometric).prod())

        widest = 30 * math.sqrt(noisy.max()) + 30  # Beyond it, even geometric tails hold nothing.
        tolerance = brentq(lambda each: all_within(each) - self._chance(self.areas), 0, widest)
        return float(100 * (tolerance + 0.5) / (self.target.min_total or 1) if self.percent else tolerance)

    def observed(self, errors: Floats) -> tuple[float, float]:
        """The standard error is the step that two binomial deviations of the rank make."""
        chance, errors = self._chance(errors.shape[1]), np.sort(errors, axis=None)
        if self.whole:  # Equal whole errors are spread evenly over what rounds to them.
            first, after = np.searchsorted(errors, errors, "left"), np.searchsorted(errors, errors, "right")
            low = np.maximum(errors - 0.5, 0)
            errors = low + (errors + 0.5 - low) * (np.arange(len(errors)) - first + 0.5) / (after - first)
        rank = math.ceil(chance * len(errors)) - 1
        deviation = max(math.sqrt(chance * (1 - chance) * len(errors)), 1)
        below, above = max(round(rank - 2 * deviation), 0), min(round(rank + 2 * deviation), len(errors) - 1)
        step = (errors[above] - errors[below]) / (above - below) if above > below else errors[rank]
        return float(errors[rank]), float(step * deviation)


class Trial(NamedTuple):
    """Each goal's error under a design, its Monte Carlo standard error and its ratio to the limit."""

    design: Design
    errors: Floats
    std_errors: Floats
    ratios: Floats
    seeds: tuple[int, ...]
    """Of the simulated runs, if there were any."""


class Simulation:
    """The errors of the published tables. It is the only part of tuning that reads the input."""

    def __init__(self, design: Design, geography: Geography) -> None:
        self._simulator = Simulator.of(design, geography, read_truth(design.pipeline, geography))
        self._seeds = count(FIRST_SEED)
        # An estimate and not a clock, so that a search repeats exactly.
        self._affordable = _ROUND_SECONDS / estimate_costs(design, self._simulator.batched).core_seconds

    def seeds(self, areas: int, rounds: int) -> tuple[int, ...]:
        runs = rounds * math.ceil(min(_ROUND_AREAS / areas, self._affordable, _ROUND_RUNS))
        return tuple(next(self._seeds) for _ in range(runs))

    def area_errors(self, design: Design, goals: Sequence[Goal], seed: int) -> list[Floats]:
        """For each goal, the error of each area that it covers, in one run."""
        own = replace(self._simulator, design=design)
        records = Records.of(design.pipeline.cells, own.batched.geography, own.levels[-1], own.run(seed))
        errors = [score_target(goal.target, design.pipeline, records).errors for goal in goals]
        for goal, areas in zip(goals, errors, strict=True):
            if not len(areas):
                raise UserError(f"targets: no area of the input is large enough for: {goal.target}")
        return errors


class Goals:
    """With no `simulation`, errors are those of the unbiased estimate, from the variances of `plan`."""

    def __init__(
        self, design: Design, geography: Geography, targets: Sequence[Target], simulation: Simulation | None
    ) -> None:
        pipeline = design.pipeline
        self.each: list[Goal] = []
        for number, target in enumerate(targets):
            named, place = named_areas(target, geography), target.geography
            if not len(named):
                raise UserError(f"targets.{number}: the overlay {place!r} has no areas")
            if target.areas:
                ids, positions = geography.areas_of(place)
                column = ids.take(pa.array(positions, mask=~np.isin(positions, named)))
                place = f"target.{number}"
                geography = replace(geography, table=geography.table.append_column(place, column))
            if target.within and not target.limit:  # Within 0% is within 0 records.
                target = target.model_copy(update={"within": Tolerance(target.limit, percent=False)})
            table = Crosstab.of(pipeline.cells, *target.subject(pipeline.queries, pipeline.tables))
            self.each.append((ToleranceGoal if target.within else Goal)(target, table, place, len(named)))
        self.design, self.geography, self.simulation = design, geography, simulation
        self.limits = np.array([goal.limit for goal in self.each])

    def trial(self, design: Design, rounds: int = 1) -> Trial:
        """`design` differs from the goals' own only in the budget and its split."""
        if self.simulation:
            seeds = self.simulation.seeds(min(goal.areas for goal in self.each), rounds)
            runs = [self.simulation.area_errors(design, self.each, seed) for seed in seeds]
            found = [goal.observed(np.array(own)) for goal, *own in zip(self.each, *runs, strict=True)]
        else:
            seeds, variances, pure = (), self._variances.under(design), design.budget.pure
            found = [(goal.expected(variances[goal.place, goal.table], pure), 0) for goal in self.each]
        errors, std_errors = np.array(found).T
        return Trial(design, errors, std_errors, errors / self.limits, seeds)

    @cached_property
    def _variances(self) -> TableVariances:
        places = list(dict.fromkeys(goal.place for goal in self.each))
        return TableVariances(self.design, self.geography, places, [goal.table for goal in self.each])
