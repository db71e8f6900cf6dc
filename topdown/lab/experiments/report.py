"""The detail in the report of an experiment."""

from collections.abc import Sequence

import numpy as np

from topdown.lab.evaluation.metrics import ALL, ERROR, Key
from topdown.lab.evaluation.risk import CERTAINTY, GUESSED, attack_key
from topdown.lab.evaluation.targets import shown, target_key
from topdown.lab.experiments.results import Trials, mean_and_error, reference_for
from topdown.lab.experiments.study import MOST_SERIES, Study, epsilon_text, targets_text
from topdown.lab.experiments.trials import RECONSTRUCTION
from topdown.lab.reports.page import Chapter, Plots, TextTable
from topdown.lab.reports.plots import Bars, Lines
from topdown.lab.reports.words import number, percent
from topdown.privacy.accounting import figure

_MOST_BUDGETS = 3
_MOST_TICKS = 7


def sections(study: Study) -> list[Chapter]:
    text = (
        "An area's error in a query is the sum of its figures' errors. A variant is beaten by another with "
        "the same neighbours and invariants that spends no more and has no larger error in any column, and "
        "that either spends less or is clearly better in one."
    )
    variants = Chapter("Every variant", text, [standings(study, errors=True)])
    if not study.ours:
        return [variants]
    return [_targets(study), variants, _against_epsilon(study), _splits(study), _bias(study), _risk(study)]


def standings(study: Study, errors: bool = False) -> TextTable:
    """Every variant's verdict and mean errors, with their standard `errors` or without."""
    finished = {runs.arm: runs for runs in study.finished}
    targets, rows = any(runs.targets for runs in study.finished), []
    for arm, beaten in zip(study.arms, study.variants["dominated_by"], strict=True):
        if runs := finished.get(arm):
            figures = [
                number(mean) + (f" ± {number(error, figures=2)}" if errors and error > 0 else "")
                for mean, error in zip(*mean_and_error(runs.errors(study.criteria)), strict=True)
            ]
            labels = [arm.variant.name, *[targets_text(runs)[0]] * targets, beaten]
        else:
            figures, labels = [""] * len(study.criteria), [arm.variant.name, *[""] * targets, "(failed)"]
        rows.append([*labels, epsilon_text(arm), *figures])
    headings = ["variant", *["targets"] * targets, "beaten by", "ε", *map(str, study.criteria)]
    caption = f"Mean error per area{', ± one standard error of the trials' * errors}."
    return TextTable(caption, headings, rows, labels=2 + targets, verdicts=1 if targets else None)


def _targets(study: Study) -> Chapter:
    names, rows = list(dict.fromkeys(str(each) for runs in study.finished for each, _ in runs.targets)), []
    for runs in study.finished if names else ():
        values = {str(target): shown(target, value) for target, value in runs.targets}
        rows.append([runs.arm.variant.name, *targets_text(runs), *(values.get(name, "") for name in names)])
    caption = "The share of areas that are within the tolerance, or the mean error."
    grid = TextTable(caption, ["variant", "all targets", "met", *names], rows, labels=3, verdicts=1)
    charts = []
    for position, target in enumerate(study.arms[0].recipe.pipeline.targets):
        key, title = target_key(position, target), str(target)
        if target.within is None:
            charts += _errors(study, title, key, {"target": float(target.limit)})
        else:
            charts += _shares(
                study, title, key, "% of areas within", {"target": 100 * float(target.share or 1)}
            )
    text = "A target is met if the mean over the trials meets it. A single release may still miss it."
    return Chapter("Targets", text, [grid, Plots("Each target against ε.", charts)])


def _against_epsilon(study: Study) -> Chapter:
    queries, plots = study.arms[0].recipe.queries, []
    for query in dict.fromkeys([queries.total, queries.detailed]):
        keys = {name: (name, query, ALL, ALL, ERROR) for name in study.geographies}
        charts = [
            chart for name, key in keys.items() for chart in _errors(study, f"{name}: {query}", key, {})
        ]
        plots.append(Plots(f"The query {query}.", charts))
    text = "Bars span two standard errors each way. Errors of exactly zero are not drawn."
    if len({runs.arm.variant.series for runs in study.ours}) > MOST_SERIES:
        text += f" Plots show the first {MOST_SERIES} series, and results.csv has them all."
    return Chapter("Error against ε", text, plots)


def _errors(study: Study, title: str, key: Key, rules: dict[str, float]) -> list[Lines]:
    lines = []
    for name, series in study.series.items():
        values = np.concatenate([runs.at([key]) for runs in series])
        values[values.sum(axis=1) == 0] = np.nan
        lines.append(study.line(name, [runs.arm.epsilon for runs in series], values))
    drawn = [line for line in lines if line.y]
    return [Lines(title, drawn, "ε", "mean error per area", _ticks(study), rules, "xy")] * bool(drawn)


def _shares(study: Study, title: str, key: Key, label: str, rules: dict[str, float]) -> list[Lines]:
    lines = [
        study.line(
            name, [runs.arm.epsilon for runs in series], 100 * np.concatenate([r.at([key]) for r in series])
        )
        for name, series in study.series.items()
    ]
    drawn = [line for line in lines if line.y]
    return [Lines(title, drawn, "ε", label, _ticks(study), rules, "x", (-4, 104))] * bool(drawn)


def _ticks(study: Study) -> dict[float, str]:
    """Values of ε that stand far enough apart on a logarithmic axis."""
    first, *others = (runs.arm for runs in study.ours)
    apart, kept = np.log(study.ours[-1].arm.epsilon / first.epsilon) / _MOST_TICKS, [first]
    for arm in others:
        kept += [arm] * bool(np.log(arm.epsilon / kept[-1].epsilon) > apart)
    return {arm.epsilon: figure(arm.epsilon, digits=4) for arm in kept}


def _splits(study: Study) -> Chapter:
    arms = {name: series[0].arm for name, series in study.series.items()}
    levels = list(dict.fromkeys(level for arm in arms.values() for level in arm.shares))
    rows = [[name, *(percent(arm.shares.get(level, 0)) for level in levels)] for name, arm in arms.items()]
    first = study.arms[0].variant.series
    changes = [_changes(study, runs, first) for runs in study.ours]
    caption = f"Change in error from “{first}” at the same budget. A minus is better."
    grids = [
        TextTable("Each level's share of the budget.", ["series", *levels], rows * (len(rows) > 1)),
        TextTable(caption, ["variant", *map(str, study.criteria)], list(filter(None, changes))),
    ]
    return Chapter("Splits", "All variants use the same seeds, so they are compared seed by seed.", grids)


def _changes(study: Study, runs: Trials, first: str) -> list[str]:
    reference = reference_for(runs, study.finished, first)
    if reference is None or reference is runs:
        return []
    ours, theirs = runs.errors(study.criteria), reference.errors(study.criteria)
    scale = np.where(theirs.any(axis=1), theirs.mean(axis=1), np.nan)[:, None]
    means = mean_and_error(100 * (ours - theirs) / scale)[0]
    return [
        runs.arm.variant.name,
        *("n/a" if np.isnan(each) else f"{number(each, True, 2)}%" for each in means),
    ]


def _bias(study: Study) -> Chapter:
    charts = []
    for runs in (runs for series in study.series.values() for runs in _spread(series)):
        level, total = runs.arm.recipe.pipeline.levels[-1], runs.arm.recipe.queries.total
        keys = [
            key for key in runs.rows if key[:3] == (level, total, "size") and key[4] == "mean_signed_error"
        ]
        values = {key[3]: runs.mean(key) for key in keys}
        if any(values.values()):
            charts.append(
                Bars(runs.arm.variant.name, values, "published less true", f"true total of the {level}")
            )
    text = "Counts cannot be negative, so noise tends to move people from large areas into small ones."
    caption = f"The mean error of {study.level} totals, with its sign. Each chart has its own scale."
    return Chapter("Bias by area size", text, [Plots(caption, charts[:MOST_SERIES])])


def _risk(study: Study) -> Chapter:
    sure, rebuilt = "% sure of a unique record", (study.level, "", RECONSTRUCTION, ALL, "match_rate")
    charts = [
        *_shares(study, "The best attack", attack_key(study.level, CERTAINTY), sure, {}),
        *_shares(study, "A guess alone", attack_key(study.level, GUESSED), sure, {}),
        *_shares(study, "Records rebuilt from margins", rebuilt, "% of all records", {}),
    ]
    text = (
        "A record is unique if no other in its smallest area has the same values. The guess uses only the "
        "area's total and the shares of the area around it."
    )
    return Chapter("Risk against ε", text, [Plots("The true records would give 100%.", charts)])


def _spread(series: Sequence[Trials]) -> list[Trials]:
    """A few budgets, evenly spaced, with the first and the last."""
    return [series[k] for k in np.unique(np.linspace(0, len(series) - 1, _MOST_BUDGETS).round().astype(int))]
