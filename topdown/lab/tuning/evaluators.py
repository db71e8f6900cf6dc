"""Two ways to find the goals' errors under a design: from public facts, and by simulated runs."""

import math
from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np
from scipy.optimize import brentq
from scipy.special import erf

from topdown.common.arrays import Floats
from topdown.common.errors import UserError
from topdown.engine.costs import estimate_costs
from topdown.engine.simulation import Simulator
from topdown.geography.tree import Geography
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.comparison import Records
from topdown.lab.evaluation.targets import score_target
from topdown.lab.tuning.goals import Goal, Goals, allocation_of
from topdown.lab.tuning.solving import Trial
from topdown.pipeline.design import Design
from topdown.publish.inference.variances import Variances, noise_variances

FIRST_SEED = 10**9
"""Every simulated run takes a new seed from here on, so the seeds that people type stay unused."""
_ROUND_AREAS = 1000
"""A round repeats a run until each goal has this many areas, within the next two limits."""
_ROUND_SECONDS = 2
_ROUND_RUNS = 16


class ExactVariances:
    """The errors of the unbiased estimate, from the variances that `plan` shows."""

    noisy = False

    def __init__(self, design: Design) -> None:
        self._design = design
        self._variances = cache(self._prepare)

    def __call__(self, design: Design, goals: Goals, rounds: int) -> Trial:
        variances, positions = self._variances(goals)
        means = variances.mean(noise_variances(design))
        errors = np.zeros(len(goals.each))
        for number, (goal, position) in enumerate(zip(goals.each, positions, strict=True)):
            own = means[goal.place][position][goal.counted]
            errors[number] = _expected_error(goal, own, design.budget.pure)
        return Trial(allocation_of(design), errors, np.zeros(len(errors)))

    def _prepare(self, goals: Goals) -> tuple[Variances, list[int]]:
        """The variances of the distinct margins, and the position among them of each goal's."""
        margins = {goal.margin.axes: goal.margin for goal in goals.each}
        places = list(dict.fromkeys(goal.place for goal in goals.each))
        variances = Variances(self._design, goals.geography, places, list(margins.values()))
        return variances, [list(margins).index(goal.margin.axes) for goal in goals.each]


def _expected_error(goal: Goal, variances: Floats, pure: bool) -> float:
    """From the entries' variances. Areas' sizes are not public, so each has the least that counts."""
    if goal.target.within is None:
        return float(np.sqrt(2 / np.pi * variances).sum())
    noisy = variances[variances > 0]
    if not len(noisy) or np.isinf(noisy).any():
        return math.inf if len(noisy) else 0.0
    # Normal entries are all within a tolerance at least as often as independent ones (Šidák).
    widest = 30 * math.sqrt(noisy.max()) + 30  # Beyond it, even geometric tails hold nothing.
    tolerance = brentq(lambda t: _within(t, noisy, pure).prod() - goal.share, 0, widest)
    return float(100 * (tolerance + 0.5) / (goal.target.min_total or 1) if goal.percent else tolerance)


def _within(tolerance: float, variances: Floats, pure: bool) -> Floats:
    """Each entry's chance. Under a pure budget an error lies between one geometric draw, whose tails are
    far heavier, and a normal sum of many, so the lower of their chances counts."""
    normal = erf(tolerance / np.sqrt(2 * variances))
    ratio = variances / (variances + 1 + np.sqrt(2 * variances + 1))
    geometric = 1 - 2 * ratio ** (tolerance + 0.5) / (1 + ratio)
    return np.asarray(np.minimum(normal, geometric) if pure else normal)


class Simulation:
    """The errors of the published tables. It is the only part of tuning that reads the input."""

    noisy = True

    def __init__(self, design: Design, geography: Geography) -> None:
        self._simulator = Simulator.of(design, geography, read_truth(design.pipeline, geography))
        self._seeds = count(FIRST_SEED)
        # An estimate and not a clock, so that a search repeats exactly.
        self._affordable = _ROUND_SECONDS / estimate_costs(design, self._simulator.batched).core_seconds

    def __call__(self, design: Design, goals: Goals, rounds: int) -> Trial:
        fewest = min(goal.areas for goal in goals.each)
        runs = rounds * math.ceil(min(_ROUND_AREAS / fewest, self._affordable, _ROUND_RUNS))
        simulator = replace(self._simulator, design=design)
        seeds = tuple(next(self._seeds) for _ in range(runs))
        by_goal = zip(*(_area_errors(simulator, goals, seed) for seed in seeds), strict=True)
        summaries = [_summary(goal, np.array(own)) for goal, own in zip(goals.each, by_goal, strict=True)]
        errors, std_errors = np.array(summaries).T
        return Trial(allocation_of(design), errors, std_errors, seeds)


Evaluator = ExactVariances | Simulation


def _area_errors(simulator: Simulator, goals: Goals, seed: int) -> list[Floats]:
    """For each goal, the error of each area that it covers, in one run."""
    pipeline, geography = simulator.design.pipeline, simulator.batched.geography
    records = Records.of(pipeline.cells, geography, simulator.levels[-1], simulator.run(seed))
    return [score_target(goal.target, pipeline, records).errors for goal in goals.each]


def _summary(goal: Goal, errors: Floats) -> tuple[float, float]:
    """A goal's error and its standard error, from `(runs, areas)`, as if the areas were independent."""
    if not errors.size:
        raise UserError(f"targets: no area of the input is large enough for: {goal.target}")
    if goal.target.within is None:
        return _mean(errors, goal.entries)
    return _quantile(np.sort(errors, axis=None), replace(goal, areas=errors.shape[1]))


def _mean(errors: Floats, entries: int) -> tuple[float, float]:
    """One run cannot tell chance from the differences between areas, and counts both. The spread of a few
    values says little, so it is pooled with a generous guess at one more."""
    runs, areas = errors.shape
    mean = float(errors.mean())
    centres = errors.mean(axis=0) if runs > 1 else mean
    freedom = (runs - 1) * areas if runs > 1 else areas - 1
    variance = (np.sum((errors - centres) ** 2) + max(mean**2 / entries, mean, 1)) / (freedom + 1)
    return mean, math.sqrt(variance / errors.size)


def _quantile(errors: Floats, goal: Goal) -> tuple[float, float]:
    """Of sorted errors. The standard error is the step that two binomial deviations of the rank make."""
    if goal.margin_for_rounding:  # Equal whole errors are spread evenly over what rounds to them.
        first, after = np.searchsorted(errors, errors, "left"), np.searchsorted(errors, errors, "right")
        low = np.maximum(errors - 0.5, 0)
        errors = low + (errors + 0.5 - low) * (np.arange(len(errors)) - first + 0.5) / (after - first)
    rank = math.ceil(goal.share * len(errors)) - 1
    deviation = max(math.sqrt(goal.share * (1 - goal.share) * len(errors)), 1)
    below, above = max(round(rank - 2 * deviation), 0), min(round(rank + 2 * deviation), len(errors) - 1)
    step = (errors[above] - errors[below]) / (above - below) if above > below else errors[rank]
    return float(errors[rank]), float(step * deviation)
