"""From stored runs to means, Monte Carlo standard errors, paired differences and dominance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from topdown.common.arrays import Floats
from topdown.lab.evaluation.metrics import ALL
from topdown.lab.experiments.arms import Arm
from topdown.lab.experiments.file import Criterion
from topdown.lab.experiments.store import Store

KEYS = ["geography", "query", "breakdown", "group", "metric"]
ERROR = "mean_absolute_error"
Key = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Runs:
    """An arm's scores. `values` is `(keys, seeds)`, with NaN where a run leaves a metric undefined."""

    arm: Arm
    rows: dict[Key, int]
    areas: list[int]
    values: Floats

    @staticmethod
    def load(arm: Arm, seeds: Sequence[int], store: Store) -> "Runs":
        runs = [store.load(arm.digest, seed) or [] for seed in seeds]
        areas = {each[: len(KEYS)]: each.areas for run in runs for each in run}
        rows = {key: row for row, key in enumerate(areas)}
        values = np.full((len(rows), len(runs)), np.nan)
        for column, run in enumerate(runs):
            values[[rows[each[: len(KEYS)]] for each in run], column] = [each.value for each in run]
        return Runs(arm, rows, list(areas.values()), values)  # type: ignore[arg-type]

    def at(self, keys: Sequence[Key]) -> Floats:
        """`(keys, seeds)`, with NaN for a key that this arm does not have."""
        rows = np.array([self.rows.get(key, -1) for key in keys], int)
        return np.where(rows[:, None] >= 0, self.values[rows], np.nan)

    def errors(self, criteria: Sequence[Criterion]) -> Floats:
        return self.at([(each.geography, each.query, ALL, ALL, ERROR) for each in criteria])


def mean_and_error(values: Floats) -> tuple[Floats, Floats]:
    """Each row's mean, and its standard error, which one value does not define."""
    counts = np.count_nonzero(~np.isnan(values), axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        means = np.nansum(values, axis=1) / counts
        squares = np.nansum((values - means[:, None]) ** 2, axis=1)
        return means, np.sqrt(squares / (counts - 1) / counts)


def reference_for(runs: Runs, finished: Sequence[Runs], series: str) -> Runs | None:
    """The variant of the given series at the same budget of the grid, unless it failed."""
    wanted = series, runs.arm.variant.budget
    return next(
        (each for each in finished if (each.arm.variant.series, each.arm.variant.budget) == wanted), None
    )


def describe(arm: Arm) -> dict[str, str | float]:
    """The columns that name a variant."""
    variant = arm.variant
    grid = {f"grid.{key}": label for key, label in variant.grid.items()}
    budget = {"epsilon": arm.epsilon, "delta": arm.delta, "rho": arm.rho}
    return {"variant": variant.name, "series": variant.series, **grid, **budget}


def results_table(arms: Sequence[Arm], finished: Sequence[Runs]) -> pd.DataFrame:
    """A row for each finished variant and figure. Differences are from the first series, seed by seed."""
    figures = ["areas", "replicates", "mean", "std_error", "difference", "difference_std_error"]
    columns, parts = [*describe(arms[0]), *KEYS, *figures], []
    for runs in finished:
        reference = reference_for(runs, finished, arms[0].variant.series)
        paired = runs.values - (reference.at(list(runs.rows)) if reference else np.nan)
        replicates = np.count_nonzero(~np.isnan(runs.values), axis=1)
        values = [*describe(runs.arm).values(), *zip(*runs.rows, strict=True), runs.areas, replicates]
        values += [*mean_and_error(runs.values), *mean_and_error(paired)]
        parts.append(pd.DataFrame(dict(zip(columns, values, strict=True))))
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=columns)


def variants_table(
    arms: Sequence[Arm], finished: Sequence[Runs], failures: dict[str, str], criteria: Sequence[Criterion]
) -> pd.DataFrame:
    """A row for each variant: whether it failed, meets its pipeline's targets, or is dominated."""
    meets = {runs.arm: _meets_targets(runs) for runs in finished}
    beaten = dict(_dominated(finished, criteria))
    rows = [
        {
            **describe(arm),
            "meets_targets": meets.get(arm),
            "dominated_by": beaten.get(arm, ""),
            "failure": failures.get(arm.digest, ""),
        }
        for arm in arms
    ]
    return pd.DataFrame(rows).astype({"meets_targets": "boolean"})


def _meets_targets(runs: Runs) -> bool | None:
    targets = runs.arm.recipe.pipeline.targets
    errors = runs.errors([Criterion(geography=each.geography, query=each.query) for each in targets])
    limits = [float(each.error) for each in targets]
    return bool((errors.mean(axis=1) <= limits).all()) if targets else None


def _dominated(finished: Sequence[Runs], criteria: Sequence[Criterion]) -> Iterator[tuple[Arm, str]]:
    """Each dominated arm, and the name of the cheapest arm that dominates it."""
    errors = {runs.arm: runs.errors(criteria) for runs in finished}
    cheapest = sorted(errors, key=lambda arm: (arm.epsilon, np.nansum(errors[arm])))
    for arm, own in errors.items():
        better = next((other for other in cheapest if dominates(other, errors[other], arm, own)), None)
        if better:
            yield arm, better.variant.name


def dominates(first: Arm, first_errors: Floats, second: Arm, second_errors: Floats) -> bool:
    """No more budget and no larger mean error, with less budget or an error less by two standard errors.

    Errors are `(criteria, seeds)`. A criterion that neither arm has is passed over.
    """
    if first.kind != second.kind or first.epsilon > second.epsilon or first.delta > second.delta:
        return False
    either = ~(np.isnan(first_errors) & np.isnan(second_errors)).all(axis=1)
    gains, errors = mean_and_error((second_errors - first_errors)[either])
    cheaper = first.epsilon < second.epsilon or first.delta < second.delta
    return bool(len(gains) and (gains >= 0).all() and (cheaper or (gains > 2 * np.nan_to_num(errors)).any()))
