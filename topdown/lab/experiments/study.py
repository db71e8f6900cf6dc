"""An experiment's finished runs, arranged for its report."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from topdown.common.arrays import Floats
from topdown.lab.evaluation.targets import is_met
from topdown.lab.experiments.arms import Arm
from topdown.lab.experiments.file import Criterion
from topdown.lab.experiments.results import Trials, mean_and_error
from topdown.lab.reports.plots import Series
from topdown.lab.reports.words import verdict
from topdown.privacy.accounting import figure

MOST_SERIES = 12
"""More lines than this cannot be told apart in one plot."""


@dataclass(frozen=True, eq=False)
class Study:
    arms: Sequence[Arm]
    finished: Sequence[Trials]
    variants: pd.DataFrame
    criteria: Sequence[Criterion]
    seeds: Sequence[int]

    @cached_property
    def ours(self) -> list[Trials]:
        """The variants of topdown, in order of ε."""
        return sorted(
            (runs for runs in self.finished if runs.arm.statement), key=lambda runs: runs.arm.epsilon
        )

    @cached_property
    def others(self) -> list[Trials]:
        return [runs for runs in self.finished if not runs.arm.statement]

    @cached_property
    def series(self) -> dict[str, list[Trials]]:
        """The series of topdown that are plotted."""
        names = dict.fromkeys(runs.arm.variant.series for runs in self.finished if runs.arm.statement)
        return {
            name: [runs for runs in self.ours if runs.arm.variant.series == name]
            for name in list(names)[:MOST_SERIES]
        }

    @cached_property
    def featured(self) -> Trials:
        """The variant that the opening speaks of: the cheapest that meets the targets, or the first series'
        at its largest budget."""
        meeting = [runs for runs in self.ours if runs.meets_targets]
        return meeting[0] if meeting else next(iter(self.series.values()))[-1]

    @property
    def level(self) -> str:
        """That of the smallest areas."""
        return self.arms[0].recipe.pipeline.levels[-1]

    @property
    def geographies(self) -> list[str]:
        return list(dict.fromkeys(name for arm in self.arms for name in arm.recipe.pipeline.geographies))

    def line(self, name: str, x: Iterable[float], values: Floats) -> Series:
        """The means of `values`, `(x, seeds)`, where they are defined, in that series' or method's colour."""
        (means, errors), places = mean_and_error(values), np.array(list(x))
        kept = ~np.isnan(means + places)
        colour = [*self.series, *(runs.arm.variant.name for runs in self.others)].index(name)
        bars = 2 * np.nan_to_num(errors[kept])
        return Series(name, places[kept].tolist(), means[kept].tolist(), bars.tolist(), colour)


def epsilon_text(arm: Arm) -> str:
    """A tied variant's true loss includes that of the releases that it rests on."""
    if not arm.statement:
        return "none"
    combined = arm.statement.get("combined")
    return figure(arm.epsilon, digits=4) + (
        f" ({figure(combined['epsilon'], digits=4)} with ties)" if combined else ""
    )


def targets_text(runs: Trials) -> tuple[str, str]:
    """Whether all of a variant's targets are met, and how many are."""
    if not runs.targets:
        return "", ""
    met = sum(bool(is_met(*each)) for each in runs.targets)
    return verdict(runs.meets_targets), f"{met} of {len(runs.targets)}"
