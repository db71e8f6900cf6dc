"""The plain sentences with which the report of an experiment opens."""

import math

from topdown.lab.evaluation.metrics import ALL, ERROR, QUERY_ERROR
from topdown.lab.evaluation.risk import CERTAINTY, GUESSED, UNIQUE, attack_key
from topdown.lab.experiments.results import Trials
from topdown.lab.experiments.study import Study
from topdown.lab.reports import words
from topdown.lab.reports.words import counted, listed, number, percent


def opening(study: Study) -> dict[str, str]:
    summary = {"What was tried": _subject(study)}
    if study.ours:
        runs = study.featured
        assert runs.arm.statement is not None
        attacked = (runs.mean(attack_key(study.level, metric)) for metric in (UNIQUE, CERTAINTY, GUESSED))
        summary |= {
            "Targets": _targets(study),
            "How accurate it is": _accuracy(runs),
            "What is promised": words.odds(runs.arm.statement),
            "What an attack found": words.attack(
                study.level, runs.arm.recipe.resolution.attributes, *attacked
            ),
        }
        summary |= {"The other methods": _others(study)} if study.others else {}
    return summary


def _subject(study: Study) -> str:
    data, ours = study.arms[0].data, sum(bool(arm.statement) for arm in study.arms)
    others = f" and {counted(len(study.arms) - ours, 'other method')}" * (ours < len(study.arms))
    records = counted(int(data.truth.counts.sum()), "record")
    areas = counted(len(data.geography.levels[-1]), f"{study.level} area")
    return (
        f"{counted(ours, 'variant')} of topdown{others} protected {records} in {areas}. "
        f"Figures are means over {counted(len(study.seeds), 'trial')}. Nothing was released."
    )


def _targets(study: Study) -> str:
    meeting = [runs for runs in study.ours if runs.meets_targets]
    others = [_name(runs) for runs in study.others if runs.meets_targets]
    also = f" Of the other methods, they are met by {listed(others) or 'none'}." * bool(study.others)
    if all(runs.meets_targets is None for runs in study.ours):
        return "No target covers any area." if study.featured.targets else "The pipeline sets no targets."
    if not meeting:
        return f"No variant of topdown meets all its targets.{also}"
    return (
        f"All targets are met by {len(meeting)} of topdown's {counted(len(study.ours), 'variant')}. "
        f"The one with the least ε, and so the strongest promise, is {_name(meeting[0])}.{also}"
    )


def _accuracy(runs: Trials) -> str:
    recipe = runs.arm.recipe
    errors = {
        name: runs.mean((name, recipe.queries.total, ALL, ALL, ERROR)) for name in recipe.pipeline.geographies
    }
    off = [f"{number(error, figures=2)} per {name}" for name, error in errors.items() if error > 0]
    return f"With {_name(runs)}, " + (
        f"the total is off on average by {listed(off)}." if off else "every total is exact."
    )


def _others(study: Study) -> str:
    ours, level = study.featured, study.level
    error, sure = (level, "", ALL, ALL, QUERY_ERROR), attack_key(level, CERTAINTY)
    closer = [_name(runs) for runs in study.others if runs.mean(error) < ours.mean(error)]
    sentences = [
        "The other methods have no ε: nothing limits what an attacker can learn from them.",
        f"More accurate than {_name(ours)} in the {level} tables: {listed(closer) or 'none of them'}.",
    ]
    shares = [f"{percent(runs.mean(sure))} under {_name(runs)}" for runs in study.others]
    if not math.isnan(study.others[0].mean(sure)):
        sentences.append(f"The attack's certainty was {listed(shares)}.")
    return " ".join(sentences)


def _name(runs: Trials) -> str:
    return f"“{runs.arm.variant.name}”"
