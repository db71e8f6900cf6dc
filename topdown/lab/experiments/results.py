"""From trials to means, Monte Carlo standard errors, paired differences, dominance and matching budgets."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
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
from topdown.pipeline.model import Pipeline

LADDER = [Fraction(f"{10 ** (step / 40):.3g}") for step in range(-80, 121)]
"""Values of ε from 0.01 to 1,000, each 6% above the last. Eight halvings find one."""
_ENOUGH_TABLES = 2_500
"""The mean error of so many is steady enough to halve by, so a large input needs one seed for that."""
KEYS = ["geography", "query", "breakdown", "group", "metric"]
_FIGURES = ["areas", "replicates", "mean", "std_error", "difference", "difference_std_error"]


class Trials:
    """An arm's scores. `values` is `(keys, seeds)`, with NaN where a run leaves a metric undefined."""

    def __init__(self, arm: Arm, runs: Sequence[Sequence[Score]]) -> None:
        self.arm = arm
        self.name = arm.variant.name
        self.areas = {each.key: each.areas for run in runs for each in run}
        self._rows = {key: row for row, key in enumerate(self.areas)}
        self.values = np.full((len(self.areas), len(runs)), np.nan)
        for column, run in enumerate(runs):
            self.values[[self._rows[each.key] for each in run], column] = [each.value for each in run]
        means = mean_and_error(self.values)[0].tolist()
        self.means = Scores(Score(*key, self.areas[key], means[row]) for key, row in self._rows.items())
        self.targets = target_results(arm.recipe.pipeline, self.means)

    def at(self, keys: Sequence[Key]) -> Floats:
        """`(keys, seeds)`, with NaN for a key that this arm does not have."""
        rows = np.array([self._rows.get(key, -1) for key in keys], int)
        return np.where(rows[:, None] >= 0, self.values[rows], np.nan)

    @property
    def error(self) -> float:
        """The mean error of a published table, if methods are compared."""
        return self.means.at(OVERALL_ERROR)

    @property
    def risks(self) -> tuple[float, float]:
        """The certainty about a unique record that the attack gives, and that of a guess from its tables."""
        level = self.arm.recipe.pipeline.levels[-1]
        return self.means.at(attack_key(level, CERTAINTY)), self.means.at(attack_key(level, GUESSED))

    @property
    def meets_targets(self) -> bool | None:
        """None if no target covers any area."""
        verdicts = {each.met for _, each in self.targets} - {None}
        return all(verdicts) if verdicts else None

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


@dataclass(frozen=True, eq=False)
class Study:
    """All the arms, the trials of those that finished, and why the others failed, by their digests."""

    arms: Sequence[Arm]
    finished: Sequence[Trials]
    failures: Mapping[str, str]
    criteria: Sequence[Criterion]
    seeds: Sequence[int]
    matches: list[Match] = field(default_factory=list)

    @property
    def pipeline(self) -> Pipeline:
        return self.arms[0].recipe.pipeline

    @property
    def level(self) -> str:
        """That of the smallest areas."""
        return self.pipeline.levels[-1]

    @cached_property
    def geographies(self) -> list[str]:
        return list(dict.fromkeys(name for arm in self.arms for name in arm.recipe.pipeline.geographies))

    @cached_property
    def ours(self) -> list[Trials]:
        """The variants of topdown, in order of ε."""
        variants = [each for each in self.finished if each.arm.statement]
        return sorted(variants, key=lambda each: each.arm.epsilon)

    @cached_property
    def others(self) -> list[Trials]:
        return [each for each in self.finished if not each.arm.statement]

    @cached_property
    def series(self) -> dict[str, list[Trials]]:
        """The variants of topdown that differ only in their budget. The series are in the file's order."""
        names = dict.fromkeys(each.arm.variant.series for each in self.finished if each.arm.statement)
        return {name: [each for each in self.ours if each.arm.variant.series == name] for name in names}

    @cached_property
    def featured(self) -> Trials:
        """The cheapest variant that meets the targets, or else the first series at its largest budget."""
        meeting = [each for each in self.ours if each.meets_targets]
        return meeting[0] if meeting else next(iter(self.series.values()))[-1]

    @cached_property
    def dominated(self) -> dict[Arm, str]:
        """The cheapest variant that dominates each, if any does. Other methods are not ranked."""
        errors = {each.arm: each.errors(self.criteria) for each in self.ours}
        cheapest = sorted(errors, key=lambda arm: (arm.epsilon, np.nansum(errors[arm])))
        names = {}
        for arm, own in errors.items():
            better = (other.variant.name for other in cheapest if dominates(other, errors[other], arm, own))
            names[arm] = next(better, "")
        return names

    def reference(self, trials: Trials) -> Trials | None:
        """The variant of the first series at the same budget of the grid, unless it failed."""
        first = self.series.get(self.arms[0].variant.series, [])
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
            return pd.DataFrame(columns=[*self._describe(self.arms[0]), *KEYS, *_FIGURES])
        return pd.concat(parts, ignore_index=True)

    def variants(self) -> pd.DataFrame:
        """A row for each variant: whether it failed, meets its pipeline's targets, or is dominated."""
        meets = {each.arm: each.meets_targets for each in self.finished}
        return pd.DataFrame(map(self._describe, self.arms)).assign(
            meets_targets=pd.array([meets.get(arm) for arm in self.arms], "boolean"),
            dominated_by=[self.dominated.get(arm, "") for arm in self.arms],
            failure=[self.failures.get(arm.digest, "") for arm in self.arms],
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
        grid = {f"grid.{key}": variant.grid.get(key, "") for key in self.arms[0].variant.grid}
        budget = {"epsilon": arm.epsilon, "delta": arm.delta, "rho": arm.rho}
        return {"variant": variant.name, "series": variant.series, **grid, **budget}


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
