"""The part of an experiment's report that sets topdown beside the other methods."""

import numpy as np

from topdown.lab.evaluation.metrics import ALL, QUERY_ERROR, WORST_ENTRY, Key
from topdown.lab.evaluation.risk import CERTAINTY, FOUND, GUESSED, PRECISION, attack_key
from topdown.lab.experiments.results import Trials
from topdown.lab.experiments.study import Study, epsilon_text
from topdown.lab.experiments.trials import DIFFERENCING, MOVED, NOT_ADDING_UP, SLIVERS, WITHHELD
from topdown.lab.reports.page import Chapter, Plots, TextTable
from topdown.lab.reports.plots import Lines, Series
from topdown.lab.reports.words import listed, number, percent


def sections(study: Study) -> list[Chapter]:
    if not study.others:
        return []
    text = (
        "Every method publishes the same tables, and is attacked with what it publishes. The other methods "
        "have no ε. An area's error in a table is the sum of its figures' errors, and a withheld figure is "
        "read as the least that it could be."
    )
    moved = [(runs.arm.variant.name, runs.mean(_key(study.level, MOVED))) for runs in study.others]
    text += "".join(
        f" Under “{name}”, {percent(share)} of the records moved." for name, share in moved if share >= 0
    )
    risk = (
        "The first four columns say how sure an attacker can be, on average, that a count of 1 is 1. "
        "Reconstruction rebuilds the records of each smallest area. Differencing subtracts the tables of "
        "overlapping areas. The true records would make an attacker 100% sure."
    )
    return [
        Chapter("Side by side", text, [_figure(study), overview(study), _errors(study), _wins(study)]),
        Chapter("Attacks", risk, [_attacks(study)]),
    ]


def overview(study: Study) -> TextTable:
    """It is empty unless there are other methods."""
    rows = [
        [
            runs.arm.variant.name,
            epsilon_text(runs.arm),
            percent(runs.mean(attack_key(study.level, CERTAINTY))),
            *(number(runs.mean(_key(study.level, metric))) for metric in (QUERY_ERROR, WORST_ENTRY)),
            *(percent(runs.mean(_key(study.level, metric))) for metric in (WITHHELD, NOT_ADDING_UP)),
            percent(_not_adding_up_above(study, runs)),
        ]
        for runs in (study.finished if study.others else ())
    ]
    headings = ["variant", "ε", "risk", "mean error", "worst figure", "withheld", "not adding up", "above"]
    caption = (
        f"The {study.level} tables under each method. The last column is the largest share of tables that do "
        "not add up in any larger geography."
    )
    return TextTable(caption, headings, rows)


def _not_adding_up_above(study: Study, runs: Trials) -> float:
    """The largest share in any other level or overlay."""
    shares = [runs.mean(_key(name, NOT_ADDING_UP)) for name in study.geographies if name != study.level]
    return max((share for share in shares if share >= 0), default=np.nan)


def _figure(study: Study) -> Plots:
    error, risk = _key(study.level, QUERY_ERROR), attack_key(study.level, CERTAINTY)
    lines = []
    for name, members in [*study.series.items(), *((runs.arm.variant.name, [runs]) for runs in study.others)]:
        shares = 100 * np.concatenate([runs.at([risk]) for runs in members])
        line = study.line(name, [runs.mean(error) for runs in members], shares)
        budgets = ", ".join(
            epsilon_text(runs.arm) for runs in sorted(members, key=lambda runs: runs.mean(error))
        )
        label = f"{name}: ε = {budgets}" if members[0].arm.statement else name
        lines += [Series(label, line.x, line.y, line.errors, line.colour)] * bool(line.x)
    guessed = np.array([runs.mean(attack_key(study.level, GUESSED)) for runs in study.finished])
    if not any(line.x for line in lines):
        return Plots("", [])
    chart = Lines(
        "Risk against error",
        lines,
        f"mean error of a {study.level} table",
        "risk: % sure of a unique record",
        rules={"a guess from the surrounding area": 100 * float(np.nanmax(guessed))},
        y_range=(0, 104),
        height=3.0,
    )
    return Plots(
        "Lower is safer, and further left is more accurate. The values of ε are listed from left to right.",
        [chart],
    )


def _errors(study: Study) -> TextTable:
    def cell(runs: Trials, name: str) -> str:
        mean, worst = (runs.mean(_key(name, metric)) for metric in (QUERY_ERROR, WORST_ENTRY))
        return f"{number(mean)} ({number(worst, figures=1)})"

    rows = [
        [runs.arm.variant.name, *(cell(runs, name) for name in study.geographies)] for runs in study.finished
    ]
    caption = "Mean error of a table, and in brackets the largest error of any one figure."
    return TextTable(caption, ["variant", *study.geographies], rows)


def _wins(study: Study) -> TextTable:
    if not study.ours:
        return TextTable("", [], [])
    ours, rows = study.featured, []
    for runs in study.others:
        gaps = {
            name: runs.mean(_key(name, QUERY_ERROR)) - ours.mean(_key(name, QUERY_ERROR))
            for name in study.geographies
        }
        sides = ([name for name, gap in gaps.items() if sign * gap > 0] for sign in (-1, 1))
        rows.append([runs.arm.variant.name, *(listed(names) or "none" for names in sides)])
    caption = f"Where each method beats “{ours.arm.variant.name}” on mean error, and where it does not."
    return TextTable(caption, ["method", "more accurate in", "less accurate in"], rows, labels=3)


def _attacks(study: Study) -> TextTable:
    columns = {
        "reconstruction": attack_key(study.level, CERTAINTY),
        "a guess alone": attack_key(study.level, GUESSED),
        **{f"differencing {group}": attack_key(study.level, DIFFERENCING, group) for group in SLIVERS},
        "unique records rebuilt": attack_key(study.level, FOUND),
        "rebuilt as unique, and truly so": attack_key(study.level, PRECISION),
    }
    rows = [
        [runs.arm.variant.name, *(percent(runs.mean(key)) for key in columns.values())]
        for runs in study.finished
    ]
    return TextTable("The best attack that was tried against each.", ["variant", *columns], rows)


def _key(geography: str, metric: str) -> Key:
    return geography, "", ALL, ALL, metric
