"""From trials to means, Monte Carlo standard errors, paired differences, dominance and matching budgets."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pandas as pd

from topdown.common.arrays import Floats
from topdown.common.errors import UserError
from topdown.lab.evaluation.metrics import ERROR, Key, Score, Scores, key_of
from topdown.lab.evaluation.risk import CERTAINTY, GUESSED, attack_key
from topdown.lab.evaluation.targets import target_results
from topdown.lab.experiments.arms import Arm, at_epsilon
from topdown.lab.experiments.file import Criterion
from topdown.lab.experiments.trials import OVERALL_ERROR

LADDER = [Fraction(f"{10 ** (step / 40):.3g}") for step in range(-80, 121)]
"""Values of ε from 0.01 to 1,000, each 6% above the last. Eight halvings find one."""
_ENOUGH_TABLES = 2_500
"""The mean error of so many is steady enough to halve by, so a large input needs one seed for that."""
KEYS = ["geography", "query", "breakdown", "group", "metric"]
_FIGURES = ["areas", "replicates", "mean", "std_error", "difference", "difference_std_error"]


class Trials:
    """An arm's scores, and any `failure`. `values` is `(keys, seeds)`, with NaN where a run has none."""

    def __init__(self, arm: Arm, runs: Sequence[Sequence[Score]], failure: str = "") -> None:
        self.arm = arm
        self.name = arm.variant.name
        self.failure = failure
        self.areas = {each.key: each.areas for run in runs for each in run}
        self._rows = {key: row for row, key in enumerate(self.areas)}
        self.values = np.full((len(self.areas), len(runs)), np.nan)
        for column, run in enumerate(runs):
            self.values[[self._rows[each.key] for each in run], column] = [each.value for each in run]
        means = mean_and_error(self.values)[0].tolist()
        self.means = Scores(Score(*key, self.areas[key], means[row]) for key, row in self._rows.items())
        self.error = self.means.at(OVERALL_ERROR)
        """The mean error of a published table, if methods are compared."""
        level = arm.recipe.pipeline.levels[-1]
        self.risks = self.means.at(attack_key(level, CERTAINTY)), self.means.at(attack_key(level, GUESSED))
        """The certainty about a unique record that the attack gives, and that of a guess from its tables."""
        self.targets = [] if failure else target_results(arm.recipe.pipeline, self.means)
        verdicts = {each.met for _, each in self.targets} - {None}
        self.meets_targets = all(verdicts) if verdicts else None
        """None if no target covers any area."""

    def at(self, keys: Sequence[Key]) -> Floats:
        """`(keys, seeds)`, with NaN for a key that this arm does not have."""
        rows = np.array([self._rows.get(key, -1) for key in keys], int)
        return np.where(rows[:, None] >= 0, self.values[rows], np.nan)

    def errors(self, criteria: Sequence[Criterion]) -> Floats:
        return self.at([key_of(each.geography, ERROR, each.query) for each in criteria])


class Match(NamedTuple):
    """Another method, and topdown at the least ε that is as accurate, or else why there is none."""

    method: Trials
    ours: Trials | None
    failure: str = ""


def find_match(
    ours: Trials, method: Trials, seeds: Sequence[int], run: Callable[[Arm, Sequence[int]], Trials]
) -> Match:
    """`run` gives an arm's trials, or raises a `UserError` that says why it failed.

    Only the budget changes, as the choice of split and layout does not depend on its size. The search halves
    the ladder in light trials with no reconstruction. Only the rung that it finds has the full trials.
    """
    few = math.ceil(_ENOUGH_TABLES / ours.areas[OVERALL_ERROR])

    def suffices(epsilon: Fraction, count: int = few) -> bool:
        return run(at_epsilon(ours.arm, epsilon, attacked=False), seeds[:count]).error <= method.error

    try:
        least = bisect_left(LADDER, True, key=suffices)
        # The mean of all the seeds may put it a rung or two lower, or higher.
        while least and suffices(LADDER[least - 1], len(seeds)):
            least -= 1
        for epsilon in LADDER[least:]:
            trials = run(at_epsilon(ours.arm, epsilon, attacked=True), seeds)
            if trials.error <= method.error:
                return Match(method, trials)
    except UserError as error:
        return Match(method, None, str(error))
    return Match(method, None, f"no ε up to {int(LADDER[-1]):,} is as accurate")


def mean_and_error(values: Floats) -> tuple[Floats, Floats]:
    """Each row's mean, and its standard error, which one value does not define."""
    counts = np.count_nonzero(~np.isnan(values), axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        means = np.nansum(values, axis=1) / counts
        squares = np.nansum((values - means[:, None]) ** 2, axis=1)
        return means, np.sqrt(squares / (counts - 1) / counts)


class Study:
    """The trials of all the arms, in the file's order."""

    def __init__(self, tried: Sequence[Trials], criteria: Sequence[Criterion], seeds: Sequence[int]) -> None:
        self.tried = tried
        self.criteria = criteria
        self.seeds = seeds
        self.first = tried[0].arm
        self.level = self.first.recipe.pipeline.levels[-1]
        names = (name for each in tried for name in each.arm.recipe.pipeline.geographies)
        self.geographies = list(dict.fromkeys(names))
        self.finished = [each for each in tried if not each.failure]
        self.others = [each for each in self.finished if not each.arm.statement]
        self.matches: list[Match] = []
        ours = [each for each in self.finished if each.arm.statement]
        self.ours = sorted(ours, key=lambda each: each.arm.epsilon)
        self.series: dict[str, list[Trials]] = {each.arm.variant.series: [] for each in ours}
        """The variants of topdown that differ only in their budget, in order of ε."""
        for each in self.ours:
            self.series[each.arm.variant.series].append(each)
        self.beaten_by = _dominators({each.arm: each.errors(criteria) for each in self.ours})

    def reference(self, trials: Trials) -> Trials | None:
        """The variant of the first series at the same budget of the grid, unless it failed."""
        first = self.series.get(self.first.variant.series, [])
        return next((each for each in first if each.arm.variant.budget == trials.arm.variant.budget), None)

    def results(self) -> pd.DataFrame:
        """A row for each finished variant and score. Differences are from the first series, seed by seed."""
        parts = []
        for each in self.finished:
            reference = self.reference(each)
            paired = each.values - (reference.at(list(each.areas)) if reference else np.nan)
            keys = zip(*each.areas, strict=True)
            replicates = np.count_nonzero(~np.isnan(each.values), axis=1)
            areas = list(each.areas.values())
            figures = areas, replicates, *mean_and_error(each.values), *mean_and_error(paired)
            columns = dict(zip([*KEYS, *_FIGURES], [*keys, *figures], strict=True))
            parts.append(pd.DataFrame({**self._describe(each.arm), **columns}))
        if not parts:
            return pd.DataFrame(columns=[*self._describe(self.first), *KEYS, *_FIGURES])
        return pd.concat(parts, ignore_index=True)

    def variants(self) -> pd.DataFrame:
        """A row for each variant: whether it failed, meets its pipeline's targets, or is dominated."""
        return pd.DataFrame(self._describe(each.arm) for each in self.tried).assign(
            meets_targets=pd.array([each.meets_targets for each in self.tried], "boolean"),
            dominated_by=[self.beaten_by.get(each.arm, "") for each in self.tried],
            failure=[each.failure for each in self.tried],
        )

    def matched(self) -> pd.DataFrame:
        """A row for each other method: its error, risk and guess, and ours at the ε that matches it."""
        rows = []
        for method, ours, failure in self.matches:
            own = (ours.arm.epsilon, ours.arm.rho, ours.error, *ours.risks) if ours else (np.nan,) * 5
            rows.append([method.name, method.error, *method.risks, *own, failure])
        ours_columns = ["epsilon", "rho", "topdown_error", "topdown_risk", "topdown_guess"]
        return pd.DataFrame(rows, columns=["method", "error", "risk", "guess", *ours_columns, "failure"])

    def _describe(self, arm: Arm) -> dict[str, str | float]:
        """The columns that name a variant. Another method leaves those of the grid empty."""
        variant = arm.variant
        grid = {f"grid.{key}": variant.grid.get(key, "") for key in self.first.variant.grid}
        budget = {"epsilon": arm.epsilon, "delta": arm.delta, "rho": arm.rho}
        return {"variant": variant.name, "series": variant.series, **grid, **budget}


def _dominators(errors: dict[Arm, Floats]) -> dict[Arm, str]:
    """The name of the cheapest variant that dominates each, if any does."""
    cheapest = sorted(errors, key=lambda arm: (arm.epsilon, np.nansum(errors[arm])))
    return {
        arm: next((other.variant.name for other in cheapest if dominates(other, errors[other], arm, own)), "")
        for arm, own in errors.items()
    }


def dominates(first: Arm, first_errors: Floats, second: Arm, second_errors: Floats) -> bool:
    """No more budget and no larger mean error, with less budget or an error less by two standard errors.

    Errors are `(criteria, seeds)`. A criterion that neither arm has is passed over.
    """
    if first.kind != second.kind or first.epsilon > second.epsilon or first.delta > second.delta:
        return False
    either = ~(np.isnan(first_errors) & np.isnan(second_errors)).all(axis=1)
    gains, errors = mean_and_error((second_errors - first_errors)[either])
    cheaper = first.epsilon < second.epsilon or first.delta < second.delta
    no_worse = len(gains) > 0 and (gains >= 0).all()
    clearly_better = (gains > 2 * np.nan_to_num(errors)).any()
    return bool(no_worse and (cheaper or clearly_better))
