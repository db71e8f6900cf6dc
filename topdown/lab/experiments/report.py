"""What the report of an experiment shows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from topdown.common.arrays import Floats
from topdown.lab.evaluation.metrics import ALL
from topdown.lab.experiments.arms import Arm
from topdown.lab.experiments.file import Criterion
from topdown.lab.experiments.results import ERROR, Key, Runs, mean_and_error, reference_for
from topdown.lab.experiments.trials import RECONSTRUCTION
from topdown.lab.reports.page import Grid, Plot, Section, number
from topdown.lab.reports.plots import Chart, Panel, Series

_MOST_SERIES = 12
_MOST_PANELS = 6
_MOST_TICKS = 7


@dataclass(frozen=True, eq=False)
class Study:
    arms: Sequence[Arm]
    finished: Sequence[Runs]
    variants: pd.DataFrame
    criteria: Sequence[Criterion]

    @cached_property
    def series(self) -> dict[str, list[Runs]]:
        """The series that are plotted, each in order of ε."""
        names = list(dict.fromkeys(runs.arm.variant.series for runs in self.finished))[:_MOST_SERIES]
        ordered = sorted(self.finished, key=lambda runs: runs.arm.epsilon)
        return {name: [runs for runs in ordered if runs.arm.variant.series == name] for name in names}

    @cached_property
    def budgets(self) -> dict[str, list[Runs]]:
        """The plotted variants at some budgets of the grid, from the least to the most."""
        plotted = [runs for series in self.series.values() for runs in series]
        names = dict.fromkeys(
            runs.arm.variant.budget for runs in sorted(plotted, key=lambda r: r.arm.epsilon)
        )
        chosen = _spread(list(names), _MOST_PANELS)
        return {name: [runs for runs in plotted if runs.arm.variant.budget == name] for name in chosen}

    @property
    def geographies(self) -> list[str]:
        return list(dict.fromkeys(name for arm in self.arms for name in arm.recipe.pipeline.geographies))


def sections(study: Study) -> list[Section]:
    text = (
        "The highlighted variants are not dominated. A variant is dominated if another, with the same "
        "neighbours and invariants, spends no more and has no larger mean error on any criterion, and "
        "either spends less or is better by two standard errors on one."
    )
    verdicts = Section("Which variants are not dominated", text, [standings(study, errors=True)])
    if not study.finished:
        return [verdicts]
    return [verdicts, _against_epsilon(study), _splits(study), _bias(study), _reconstruction(study)]


def standings(study: Study, errors: bool = False) -> Grid:
    """Every variant's verdict and mean errors, with their standard `errors` or without."""
    found = {runs.arm: mean_and_error(runs.errors(study.criteria)) for runs in study.finished}
    targets, rows = bool(study.variants["meets_targets"].notna().any()), []
    for arm, row in zip(study.arms, study.variants.to_dict("records"), strict=True):
        met = {True: "met", False: "missed"}.get(row["meets_targets"], "")
        figures = [
            number(mean) + (f" ± {number(error, figures=2)}" if errors and error > 0 else "")
            for mean, error in zip(*found.get(arm, np.full((2, len(study.criteria)), np.nan)), strict=True)
        ]
        labels = [arm.variant.name, "(failed)" if row["failure"] else row["dominated_by"], *[met] * targets]
        rows.append([*labels, number(arm.epsilon), *figures])
    headings = ["variant", "dominated by", *["targets"] * targets, "ε", *map(str, study.criteria)]
    best = [place for place, row in enumerate(rows) if not row[1]]
    caption = "Mean error per area on each criterion, ± one Monte Carlo standard error."
    return Grid(caption, headings, rows, labels=2 + targets, highlighted=best)


def _against_epsilon(study: Study) -> Section:
    first = study.arms[0].recipe
    total, *_, cells = first.queries
    targets = {(each.geography, each.query): float(each.error) for each in first.pipeline.targets}
    figures = {
        caption: {name: (name, query) for name in study.geographies}
        for caption, query in (("Totals.", total), ("All cells.", cells))
    }
    criteria = {str(each): (each.geography, each.query) for each in study.criteria}
    if set(criteria.values()) != {key for each in figures.values() for key in each.values()}:
        figures = {"The criteria.": criteria, **figures}
    plots = []
    for caption, keys in figures.items():
        panels = [
            _curves(study, title, (*key, ALL, ALL, ERROR), targets.get(key), positive=True)
            for title, key in keys.items()
        ]
        plots.append(Plot(caption, _chart(study, panels, "ε", "mean error per area", log="xy")))
    text = (
        "An area's error in a query is the sum of its entries' absolute errors. Bars span two Monte Carlo "
        "standard errors each way, and dashed lines are the pipeline's targets. Errors of exactly zero, such "
        "as an invariant's, are not drawn."
    )
    if len({runs.arm.variant.series for runs in study.finished}) > _MOST_SERIES:
        text += f" Plots show the first {_MOST_SERIES} series, and results.csv has them all."
    return Section("Error against ε", text, plots)


def _curves(study: Study, title: str, key: Key, rule: float | None = None, positive: bool = False) -> Panel:
    lines = []
    for name, series in study.series.items():
        values = np.concatenate([runs.at([key]) for runs in series])
        values[(values.sum(axis=1) == 0) & positive] = np.nan
        lines.append(_series(name, [runs.arm.epsilon for runs in series], values))
    epsilons = sorted({runs.arm.epsilon for runs in study.finished})
    apart = np.log(epsilons[-1] / epsilons[0]) / _MOST_TICKS / 1.5
    ticks = epsilons[:1]
    for epsilon in epsilons[1:]:
        ticks += [epsilon] * bool(np.log(epsilon / ticks[-1]) >= apart)
    return Panel(title, lines, {epsilon: f"{epsilon:.3g}" for epsilon in ticks}, rule)


def _splits(study: Study) -> Section:
    arms = [series[0].arm for series in study.series.values()]
    levels = list(dict.fromkeys(level for arm in arms for level in arm.shares))
    shares = {level: [100 * arm.shares.get(level, 0) for arm in arms] for level in levels}
    stacks = [Series(level, range(len(arms)), values) for level, values in shares.items()]
    panel = Panel("", stacks, dict(enumerate(study.series)))
    split = Plot("Each level's share.", Chart([panel], "", "% of the budget", "stacks", legend=levels))
    budgets = _spread(list(study.budgets), 2 if len(study.criteria) > 6 else 3)
    chart = _chart(study, [_changes(study, each) for each in budgets], "", "% change in error", kind="bars")
    changes = Plot(f"Errors against those of {study.arms[0].variant.series}. Lower is better.", chart)
    text = "All variants use the same seeds, so they are compared seed by seed."
    return Section("Splits side by side", text, [split, changes])


def _changes(study: Study, budget: str) -> Panel:
    ticks, bars = {float(place): str(each) for place, each in enumerate(study.criteria)}, []
    for runs in study.budgets[budget]:
        reference = reference_for(runs, study.finished, study.arms[0].variant.series)
        if reference and reference is not runs:
            ours, theirs = runs.errors(study.criteria), reference.errors(study.criteria)
            scale = np.where(theirs.any(axis=1), theirs.mean(axis=1), np.nan)[:, None]
            bars.append(_series(runs.arm.variant.series, ticks, 100 * (ours - theirs) / scale))
    return Panel(budget, bars, ticks, 0)


def _bias(study: Study) -> Section:
    first = study.finished[0]
    level, total = first.arm.recipe.pipeline.levels[-1], next(iter(first.arm.recipe.queries))
    keys = [key for key in first.rows if key[:3] == (level, total, "size") and key[4] == "mean_signed_error"]
    ticks = {float(place): key[3] for place, key in enumerate(keys)}
    panels = [
        Panel(budget, [_series(runs.arm.variant.series, ticks, runs.at(keys)) for runs in members], ticks, 0)
        for budget, members in study.budgets.items()
    ]
    chart = _chart(study, panels, f"true total of the {level}", "published less true")
    text = "Counts cannot be negative, so noise tends to move people from large areas into small ones."
    return Section("Bias by area size", text, [Plot(f"Mean signed error of {level} totals.", chart)])


def _reconstruction(study: Study) -> Section:
    level = study.arms[0].recipe.pipeline.levels[-1]
    titles = {"match_rate": "everyone", "unique_match_rate": "people unique in their area"}
    titles["baseline_unique_match_rate"] = "unique, by a baseline guess"
    panels = [
        _curves(study, title, (level, "", RECONSTRUCTION, ALL, metric)) for metric, title in titles.items()
    ]
    chart = _chart(study, panels, "ε", "share of records matched", log="x", y_range=(0, 1.03))
    text = (
        "Records are rebuilt from each smallest area's published margins, and matched with the true ones. "
        "The baseline uses only the area's total and its parent's shares."
    )
    return Section("Reconstruction", text, [Plot("Records matched on area and every attribute.", chart)])


def _series(label: str, x: Iterable[float], values: Floats) -> Series:
    """The means of `values`, which are `(x, seeds)`, where they are defined."""
    means, errors = mean_and_error(values)
    kept = ~np.isnan(means)
    return Series(
        label,
        np.array(list(x))[kept].tolist(),
        means[kept].tolist(),
        (2 * np.nan_to_num(errors[kept])).tolist(),
    )


def _chart(study: Study, panels: Sequence[Panel], x_label: str, y_label: str, **look: Any) -> Chart:
    drawn = [panel for panel in panels if any(series.y for series in panel.series)]
    return Chart(drawn, x_label, y_label, legend=list(study.series), **look)


def _spread(names: list[str], most: int) -> list[str]:
    """At most so many, evenly spaced, with the first and the last."""
    return [names[k] for k in np.unique(np.linspace(0, len(names) - 1, most).round().astype(int))]
