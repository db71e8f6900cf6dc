"""From stored runs to means, Monte Carlo standard errors, paired differences and dominance."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from topdown.common.arrays import Floats
from topdown.common.files import owner_only, replacing
from topdown.common.scratch import lock
from topdown.lab.evaluation.metrics import ALL, ERROR, Key, Score
from topdown.lab.evaluation.targets import is_met, target_key
from topdown.lab.experiments.arms import Arm
from topdown.lab.experiments.file import Criterion
from topdown.pipeline.tables import Target

FOLDER = ".runs"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class ScoreStore:
    """A run is named by the digest of all that decides its scores, so a stale one is never found."""

    folder: Path

    def load(self, digest: str, seed: int) -> list[Score] | None:
        """None also for a file that is damaged or of another format, since a run can be done again."""
        try:
            content = json.loads(self._path(digest, seed).read_text(encoding="utf-8"))
            current = content["format_version"] == _FORMAT_VERSION
            return [Score(*row) for row in content["scores"]] if current else None
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def save(self, digest: str, seed: int, scores: Sequence[Score]) -> None:
        content = {"format_version": _FORMAT_VERSION, "scores": scores}
        with replacing(self._path(digest, seed)) as temporary:
            owner_only(temporary).write_text(json.dumps(content), encoding="utf-8")

    def _path(self, digest: str, seed: int) -> Path:
        return self.folder / f"{digest}-{seed}.json"


@contextmanager
def open_store(out: Path) -> Iterator[ScoreStore]:
    """Locked for one experiment at a time."""
    (out / FOLDER).mkdir(0o700, exist_ok=True)
    with lock(out / FOLDER / "lock", f"another experiment is working in {out}"):
        yield ScoreStore(out / FOLDER)


KEYS = ["geography", "query", "breakdown", "group", "metric"]


@dataclass(frozen=True, eq=False)
class Trials:
    """An arm's scores. `values` is `(keys, seeds)`, with NaN where a run leaves a metric undefined."""

    arm: Arm
    rows: dict[Key, int]
    areas: list[int]
    values: Floats

    @staticmethod
    def load(arm: Arm, seeds: Sequence[int], store: ScoreStore) -> "Trials":
        runs = [store.load(arm.digest, seed) or [] for seed in seeds]
        areas = {each.key: each.areas for run in runs for each in run}
        rows = {key: row for row, key in enumerate(areas)}
        values = np.full((len(rows), len(runs)), np.nan)
        for column, run in enumerate(runs):
            values[[rows[each.key] for each in run], column] = [each.value for each in run]
        return Trials(arm, rows, list(areas.values()), values)

    def at(self, keys: Sequence[Key]) -> Floats:
        """`(keys, seeds)`, with NaN for a key that this arm does not have."""
        rows = np.array([self.rows.get(key, -1) for key in keys], int)
        return np.where(rows[:, None] >= 0, self.values[rows], np.nan)

    def mean(self, key: Key) -> float:
        return float(mean_and_error(self.at([key]))[0][0])

    @cached_property
    def targets(self) -> list[tuple[Target, float]]:
        """Each of its pipeline's targets, and the mean of its scores."""
        targets = enumerate(self.arm.recipe.pipeline.targets)
        return [(target, self.mean(target_key(position, target))) for position, target in targets]

    @property
    def meets_targets(self) -> bool | None:
        """None if no target covers any area."""
        verdicts = {is_met(*each) for each in self.targets} - {None}
        return all(verdicts) if verdicts else None

    def errors(self, criteria: Sequence[Criterion]) -> Floats:
        return self.at([(each.geography, each.query, ALL, ALL, ERROR) for each in criteria])


def mean_and_error(values: Floats) -> tuple[Floats, Floats]:
    """Each row's mean, and its standard error, which one value does not define."""
    counts = np.count_nonzero(~np.isnan(values), axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        means = np.nansum(values, axis=1) / counts
        squares = np.nansum((values - means[:, None]) ** 2, axis=1)
        return means, np.sqrt(squares / (counts - 1) / counts)


def reference_for(runs: Trials, finished: Sequence[Trials], series: str) -> Trials | None:
    """The variant of the given series at the same budget of the grid, unless it failed."""
    wanted = series, runs.arm.variant.budget
    return next(
        (each for each in finished if (each.arm.variant.series, each.arm.variant.budget) == wanted), None
    )


def describe(arm: Arm, first: Arm) -> dict[str, str | float]:
    """The columns that name a variant. They are the same as for the first."""
    variant = arm.variant
    grid = {f"grid.{key}": variant.grid.get(key, "") for key in first.variant.grid}
    budget = {"epsilon": arm.epsilon, "delta": arm.delta, "rho": arm.rho}
    return {"variant": variant.name, "series": variant.series, **grid, **budget}


def results_table(arms: Sequence[Arm], finished: Sequence[Trials]) -> pd.DataFrame:
    """A row for each finished variant and figure. Differences are from the first series, seed by seed."""
    figures = ["areas", "replicates", "mean", "std_error", "difference", "difference_std_error"]
    columns, parts = [*describe(arms[0], arms[0]), *KEYS, *figures], []
    for runs in finished:
        reference = reference_for(runs, finished, arms[0].variant.series)
        paired = runs.values - (reference.at(list(runs.rows)) if reference else np.nan)
        replicates = np.count_nonzero(~np.isnan(runs.values), axis=1)
        values = [
            *describe(runs.arm, arms[0]).values(),
            *zip(*runs.rows, strict=True),
            runs.areas,
            replicates,
        ]
        values += [*mean_and_error(runs.values), *mean_and_error(paired)]
        parts.append(pd.DataFrame(dict(zip(columns, values, strict=True))))
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=columns)


def variants_table(
    arms: Sequence[Arm], finished: Sequence[Trials], failures: dict[str, str], criteria: Sequence[Criterion]
) -> pd.DataFrame:
    """A row for each variant: whether it failed, meets its pipeline's targets, or is dominated."""
    meets = {runs.arm: runs.meets_targets for runs in finished}
    beaten = dict(_dominated(finished, criteria))
    rows = [
        {
            **describe(arm, arms[0]),
            "meets_targets": meets.get(arm),
            "dominated_by": beaten.get(arm, ""),
            "failure": failures.get(arm.digest, ""),
        }
        for arm in arms
    ]
    return pd.DataFrame(rows).astype({"meets_targets": "boolean"})


def _dominated(finished: Sequence[Trials], criteria: Sequence[Criterion]) -> Iterator[tuple[Arm, str]]:
    """Each dominated arm, and the name of the cheapest that dominates it. Other methods are not ranked."""
    errors = {runs.arm: runs.errors(criteria) for runs in finished if runs.arm.statement}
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
