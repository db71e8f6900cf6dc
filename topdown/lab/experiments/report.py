"""The report of an experiment."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from topdown.common.arrays import Floats
from topdown.common.terminal import listed
from topdown.lab.evaluation import risk
from topdown.lab.evaluation.metrics import BIAS, ERROR, WORST_ENTRY, Key, key_of
from topdown.lab.evaluation.report import accuracy_sentences
from topdown.lab.evaluation.risk import CERTAINTY, DIFFERENCING, GUESSED, attack_key, attack_sentence
from topdown.lab.evaluation.targets import REACHED, target_key
from topdown.lab.experiments.arms import Arm
from topdown.lab.experiments.results import Study, Trials, mean_and_error
from topdown.lab.experiments.trials import MOVED, NOT_ADDING_UP, RECONSTRUCTION, TABLE_ERROR, WITHHELD
from topdown.lab.reports import words
from topdown.lab.reports.builder import Report, TextTable
from topdown.lab.reports.plots import Bars, Lines, Series
from topdown.lab.reports.words import counted, number, percent, spaced
from topdown.pipeline.budget import allocate
from topdown.privacy.accounting import figure

_MOST_SERIES = 12
"""More lines than this cannot be told apart in one plot."""
_MOST_BUDGETS = 3
"""The bias of a series is charted at its least budget, at its largest, and at one between."""
_MOST_TICKS = 7
"""So many values of ε fit along an axis."""


def report_on(study: Study, name: str, confidential: bool, warnings: Sequence[str]) -> Report:
    overview = _methods(study) if study.others else _standings(study, standard_errors=False)
    report = Report("experiment", f"Experiment {name}", confidential, _summary(study), overview, warnings)
    if study.others:
        _side_by_side(report, study)
        _attacks(report, study)
    if study.ours:
        for chapter in _targets, _variants, _against_epsilon, _splits, _bias, _risk:
            chapter(report, study)
    else:
        _variants(report, study)
    return report


def _summary(study: Study) -> dict[str, str]:
    summary = {"What was tried": _subject(study)}
    if not study.ours:
        return summary
    # It speaks of the cheapest variant that meets the targets, or else of the first series at its largest ε.
    meeting = [each for each in study.ours if each.meets_targets]
    featured = meeting[0] if meeting else next(iter(study.series.values()))[-1]
    recipe = featured.arm.recipe
    assert featured.arm.statement is not None
    accuracy = accuracy_sentences(featured.means, recipe.pipeline, recipe.queries.total)
    summary |= {
        "Targets": _verdict(study, meeting, featured),
        "How accurate it is": f"What follows is about “{featured.name}”. {accuracy}",
        "What is promised": words.odds(featured.arm.statement),
        "What an attack found": attack_sentence(featured.means, study.level, recipe.resolution.attributes),
    }
    if study.others:
        summary["The other methods"] = _others(study)
    return summary


def _subject(study: Study) -> str:
    data = study.first.data
    methods = sum(each.arm.statement is None for each in study.tried)
    tried = f"{counted(len(study.tried) - methods, 'variant')} of topdown"
    if methods:
        tried += f" and {counted(methods, 'other method')}"
    records = counted(int(data.truth.counts.sum()), "record")
    areas = counted(len(data.geography.levels[-1]), f"{spaced(study.level)} area")
    return (
        f"{tried} protected {records} in {areas}. "
        f"Figures are means over {counted(len(study.seeds), 'trial')}. Nothing was released."
    )


def _verdict(study: Study, meeting: Sequence[Trials], featured: Trials) -> str:
    if all(each.meets_targets is None for each in study.ours):
        return "No target covers any area." if featured.targets else "The pipeline sets no targets."
    text = "No variant of topdown meets all its targets."
    if meeting:
        text = (
            f"All targets are met by {len(meeting)} of topdown's {counted(len(study.ours), 'variant')}. "
            f"The one with the least ε, and so the strongest promise, is “{featured.name}”."
        )
    if study.others:
        others = [f"“{each.name}”" for each in study.others if each.meets_targets]
        text += f" Of the other methods, they are met by {listed(others) or 'none'}."
    return text


def _others(study: Study) -> str:
    text = "The other methods have no ε: nothing limits what an attacker can learn from them."
    for method, ours, failure in study.matches:
        outcome = f"matched at ε = {_epsilon(ours.arm)}" if ours else f"not matched: {failure}"
        if ours and ours.arm.recipe.reconstruction:
            risks = ["{} (a guess: {})".format(*map(percent, each.risks)) for each in (ours, method)]
            outcome += f", where our risk is {risks[0]} and its own {risks[1]}"
        text += f" “{method.name}” is {outcome}."
    return text


def _methods(study: Study) -> TextTable:
    rows = []
    for each in study.finished:
        value = each.means.value
        larger = [value(name, NOT_ADDING_UP) for name in study.geographies if name != study.level]
        rows.append(
            {
                "variant": each.name,
                "ε": _epsilon(each.arm),
                "risk": percent(each.risks[0]),
                "a guess": percent(each.risks[1]),
                "mean error": number(each.error),
                "worst figure": number(value(study.level, WORST_ENTRY)),
                "withheld": percent(value(study.level, WITHHELD)),
                "not adding up": percent(value(study.level, NOT_ADDING_UP)),
                "in larger areas": percent(np.fmax.reduce(larger, initial=math.nan)),
            }
        )
    caption = (
        f"The {spaced(study.level)} tables under each method, but the mean error is that of all published "
        "tables. The last column is the largest share of tables that do not add up in any larger geography."
    )
    return TextTable.of(caption, rows)


def _side_by_side(report: Report, study: Study) -> None:
    text = (
        "Every method publishes the same tables, and is attacked with what it publishes. The other methods "
        f"have no ε. {words.TABLE_ERROR} A withheld figure is read as the least that it could be."
    )
    for each in study.others:
        if not math.isnan(moved := each.means.value(study.level, MOVED)):
            text += f" Under “{each.name}”, {percent(moved)} of the records moved."
    report.chapter("Side by side", text)
    caption = (
        "Lower is safer, and further left is more accurate. The values of ε are listed from left to right."
    )
    report.charts(caption, [_risk_against_error(study)])
    report.add(report.overview)

    def errors(trials: Trials, name: str) -> str:
        mean, worst = trials.means.value(name, TABLE_ERROR), trials.means.value(name, WORST_ENTRY)
        return f"{number(mean)} ({number(worst, figures=1)})"

    matched, rows = {each.method: each.ours for each in study.matches}, []
    for first in study.finished:
        for each in filter(None, [first, matched.get(first)]):
            label = each.name if each is first else f"matched by {each.name}"
            figures = [*map(percent, each.risks), number(each.error)]
            rows.append([label, *figures, *(errors(each, name) for name in study.geographies)])
    caption = (
        "Mean error of a table, and in brackets the largest error of any one figure. Under each other method "
        "is topdown at the least ε, to within 6%, that is as accurate in all. There each table of each area "
        "counts once, so the smallest areas weigh most. The larger an ε, the less it promises."
    )
    headings = ["variant", "risk", "a guess", "error in all", *map(spaced, study.geographies)]
    report.add(TextTable(caption, headings, rows))


def _risk_against_error(study: Study) -> Lines:
    series = {}
    for name, members in _plotted(study).items():
        budgets = ", ".join(_epsilon(each.arm) for each in sorted(members, key=lambda each: each.error))
        series[f"{name}: ε = {budgets}"] = members
    series |= {each.name: [each] for each in study.others}
    if matched := [each.ours for each in study.matches if each.ours]:
        series["topdown where it matches a method"] = sorted(matched, key=lambda each: each.error)
    sure, guess = attack_key(study.level, CERTAINTY), attack_key(study.level, GUESSED)
    return Lines(
        "Risk against error",
        _lines(series, lambda each: each.error, lambda each: each.at([sure]) - each.at([guess]), True),
        "mean error of a table",
        "risk: points of certainty above the method's own guess",
        rules={"no better than that guess": 0},
        percent=True,
        height=3.0,
    )


def _attacks(report: Report, study: Study) -> None:
    report.chapter(
        "Attacks",
        "The first four columns say how sure an attacker can be, on average, that a count of 1 is 1. "
        "Reconstruction rebuilds the records of each smallest area. Differencing subtracts the tables of "
        "overlapping areas. The true records would make an attacker 100% sure.",
    )
    columns = {
        "reconstruction": attack_key(study.level, CERTAINTY),
        "a guess alone": attack_key(study.level, GUESSED),
        "differencing overlapping areas": attack_key(study.level, DIFFERENCING, "overlays"),
        "differencing an area and its parts": attack_key(study.level, DIFFERENCING, "siblings"),
        "unique records rebuilt": attack_key(study.level, risk.FOUND),
        "rebuilt as unique, and truly so": attack_key(study.level, risk.PRECISION),
    }
    rows = [
        [each.name, *(percent(each.means.at(key)) for key in columns.values())] for each in study.finished
    ]
    report.add(TextTable("The best attack that was tried against each.", ["variant", *columns], rows))


def _targets(report: Report, study: Study) -> None:
    report.chapter(
        "Targets", "A target is met if the mean over the trials meets it. A single release may still miss it."
    )
    names = list(dict.fromkeys(name for each in study.finished for name, _ in each.targets))
    if not names:
        return
    rows = []
    for each in study.finished:
        met = sum(result.met is True for _, result in each.targets)
        count = f"{met} of {len(each.targets)}" if each.targets else ""
        reached = dict(each.targets)
        rows.append([each.name, _all_met(each), count, *(str(reached.get(name, "")) for name in names)])
    report.add(TextTable(REACHED, ["variant", "all targets", "met", *names], rows, labels=3, verdicts=True))
    charts, pipeline = [], study.first.recipe.pipeline
    for position, target in enumerate(pipeline.targets):
        title, key = words.target(pipeline, target), target_key(position, target)
        if target.within is None:
            chart, aim = _by_epsilon(study, title, key), float(target.limit)
        else:
            chart, aim = _by_epsilon(study, title, key, "% of areas within"), 100 * float(target.share or 1)
        charts.append(replace(chart, rules={"target": aim}))
    report.charts("Each target against ε.", charts)


def _variants(report: Report, study: Study) -> None:
    report.chapter(
        "Every variant",
        f"{words.TABLE_ERROR} A variant is beaten by another with the same neighbours and invariants that "
        "spends no more and has no larger error in any column, and that either spends less or is clearly "
        "better in one.",
    )
    report.add(_standings(study, standard_errors=True))


def _standings(study: Study, standard_errors: bool) -> TextTable:
    def cell(mean: float, error: float) -> str:
        spread = f" ± {number(error, figures=2)}" if standard_errors and error > 0 else ""
        return number(mean) + spread

    targets, rows = any(each.targets for each in study.finished), []
    for each in study.tried:
        beaten, errors = "(failed)", [""] * len(study.criteria)
        if not each.failure:
            beaten = study.beaten_by.get(each.arm, "")
            errors = list(map(cell, *mean_and_error(each.errors(study.criteria))))
        labels = [each.name, _all_met(each), beaten] if targets else [each.name, beaten]
        rows.append([*labels, _epsilon(each.arm), *errors])
    headings = ["variant", "targets", "beaten by"] if targets else ["variant", "beaten by"]
    caption = "Mean error per area" + (", ± one standard error of the trials." if standard_errors else ".")
    return TextTable(caption, [*headings, "ε", *_criteria(study)], rows, len(headings), verdicts=targets)


def _against_epsilon(report: Report, study: Study) -> None:
    text = "Bars span two standard errors each way. Errors of exactly zero are not drawn."
    if len(study.series) > _MOST_SERIES:
        text += f" Plots show the first {_MOST_SERIES} series, and results.csv has them all."
    report.chapter("Error against ε", text)
    queries = study.first.recipe.queries
    for query in dict.fromkeys([queries.total, queries.detailed]):
        title = _title(study, query)
        charts = [
            _by_epsilon(study, f"{spaced(name)}: {title}", key_of(name, ERROR, query))
            for name in study.geographies
        ]
        report.charts(f"The errors of “{title}”.", charts)


def _splits(report: Report, study: Study) -> None:
    report.chapter("Splits", "All variants use the same seeds, so they are compared seed by seed.")
    shares = {name: _shares(members[0].arm) for name, members in _plotted(study).items()}
    if len(shares) > 1:
        levels = list(dict.fromkeys(level for own in shares.values() for level in own))
        rows = [[name, *(percent(own.get(level, 0)) for level in levels)] for name, own in shares.items()]
        report.add(TextTable("Each level's share of the budget.", ["series", *map(spaced, levels)], rows))
    caption = f"Change in error from “{study.first.variant.series}” at the same budget. A minus is better."
    report.add(TextTable(caption, ["variant", *_criteria(study)], list(_changes(study))))


def _shares(arm: Arm) -> dict[str, float]:
    pipeline = arm.recipe.pipeline
    levels = zip(pipeline.levels, allocate(pipeline).levels, strict=True)
    return {level: float(sum(query.share for query in queries)) for level, queries in levels}


def _changes(study: Study) -> Iterator[list[str]]:
    for each in study.ours:
        reference = study.reference(each)
        if reference and reference is not each:
            own, theirs = each.errors(study.criteria), reference.errors(study.criteria)
            scale = np.where(theirs.any(axis=1), theirs.mean(axis=1), np.nan)
            changes = 100 * mean_and_error(own - theirs)[0] / scale
            cells = ["n/a" if np.isnan(change) else f"{number(change, True, 2)}%" for change in changes]
            yield [each.name, *cells]


def _bias(report: Report, study: Study) -> None:
    report.chapter("Bias by area size", words.SIZE_BIAS)
    charts = []
    for members in _plotted(study).values():
        for position in np.unique(np.linspace(0, len(members) - 1, _MOST_BUDGETS).round().astype(int)):
            trials = members[position]
            level, total = trials.arm.recipe.pipeline.levels[-1], trials.arm.recipe.queries.total
            bias = trials.means.groups(level, BIAS, total, "size")
            label = f"true total of the {spaced(level)}"
            charts.append(Bars(trials.name, bias, "published less true", label))
    caption = f"The mean error of {spaced(study.level)} totals, with its sign. Each chart has its own scale."
    report.charts(caption, [chart for chart in charts if not chart.empty][:_MOST_SERIES])


def _risk(report: Report, study: Study) -> None:
    report.chapter(
        "Risk against ε",
        "A record is unique if no other in its smallest area has the same values. The guess uses only the "
        "area's total and the shares of the area around it.",
    )
    sure = "% sure of a unique record"
    rebuilt = key_of(study.level, "match_rate", breakdown=RECONSTRUCTION)
    charts = [
        _by_epsilon(study, "The best attack", attack_key(study.level, CERTAINTY), sure),
        _by_epsilon(study, "A guess alone", attack_key(study.level, GUESSED), sure),
        _by_epsilon(study, "Records rebuilt from margins", rebuilt, "% of all records"),
    ]
    report.charts("The true records would give 100%.", charts)


def _by_epsilon(study: Study, title: str, key: Key, share_label: str = "") -> Lines:
    """A chart of one score against ε. It is a share if it has a label, and otherwise an error."""
    budgets = [each.arm.epsilon for each in study.ours]
    step = (budgets[-1] / budgets[0]) ** (1 / _MOST_TICKS)
    apart = budgets[:1]
    for epsilon in budgets:
        if epsilon > apart[-1] * step:
            apart.append(epsilon)
    ticks = {epsilon: figure(epsilon, digits=4) for epsilon in apart}
    series = _plotted(study)
    lines = _lines(series, lambda each: each.arm.epsilon, lambda each: each.at([key]), bool(share_label))
    if share_label:
        return Lines(title, lines, "ε", share_label, ticks, log="x", percent=True)
    return Lines(title, lines, "ε", "mean error per area", ticks, log="xy")


def _lines(
    series: Mapping[str, Sequence[Trials]],
    place: Callable[[Trials], float],
    score: Callable[[Trials], Floats],
    in_percent: bool,
) -> list[Series]:
    """Each series' means of one score. An error of zero is left out, as a logarithmic axis cannot show it."""
    lines = []
    for colour, (label, members) in enumerate(series.items()):
        values = np.concatenate([score(each) for each in members])
        y, errors = mean_and_error(100 * values if in_percent else values)
        x = np.array([place(each) for each in members])
        kept = ~np.isnan(x + y) & (in_percent | (y > 0))
        if kept.any():
            bars = 2 * np.nan_to_num(errors[kept])
            lines.append(Series(label, x[kept].tolist(), y[kept].tolist(), bars.tolist(), colour))
    return lines


def _plotted(study: Study) -> dict[str, list[Trials]]:
    return dict(list(study.series.items())[:_MOST_SERIES])


def _criteria(study: Study) -> list[str]:
    return [f"{spaced(each.geography)}: {_title(study, each.query)}" for each in study.criteria]


def _title(study: Study, query: str) -> str:
    recipe = next(each.arm.recipe for each in study.tried if query in each.arm.recipe.queries.axes)
    return words.table_title(recipe.pipeline, recipe.queries.axes[query])


def _all_met(trials: Trials) -> str:
    return words.verdict(trials.meets_targets) if trials.targets else ""


def _epsilon(arm: Arm) -> str:
    """A tied variant's true loss includes that of the releases that it rests on."""
    if not arm.statement:
        return "none"
    own = figure(arm.epsilon, digits=4)
    combined = arm.statement.get("combined")
    return f"{own} ({figure(combined['epsilon'], digits=4)} with ties)" if combined else own
