"""The plain sentences with which the report of an evaluation opens."""

import math

from topdown.lab.evaluation.areas import worst_areas
from topdown.lab.evaluation.attack import Resolution
from topdown.lab.evaluation.cap import cap_sentence
from topdown.lab.evaluation.findings import Findings
from topdown.lab.evaluation.metrics import ALL, ERROR
from topdown.lab.evaluation.risk import CERTAINTY, GUESSED, UNIQUE
from topdown.lab.reports import words
from topdown.lab.reports.words import counted, listed, number
from topdown.release.ancestry import statement_of
from topdown.release.reader import Release


def opening(found: Findings, name: str, release: Release | None) -> dict[str, str]:
    """`name` is that of the release, or of the file that another system protected."""
    level = found.pipeline.levels[-1]
    attacked = (
        found.banded(level, "", "attack", metric).get(ALL, math.nan)
        for metric in (UNIQUE, CERTAINTY, GUESSED)
    )
    attributes = Resolution.published(found.pipeline, found.queries).attributes
    return {
        "What was protected": _subject(found, name, release),
        "How accurate it is": _accuracy(found),
        "Targets": _targets(found),
        "What is promised": _promise(release),
        "What an attack found": words.attack(level, attributes, *attacked),
    }


def _subject(found: Findings, name: str, release: Release | None) -> str:
    level, attributes = found.pipeline.levels[-1], list(found.pipeline.attributes)
    records = int(found.areas.loc[found.areas["geography"] == level, "true"].sum())
    by = f", by {listed(attributes)}" if attributes else ""
    how = f"topdown added noise and made the release “{name}”" if release else f"Another system made “{name}”"
    cap = cap_sentence(found)
    areas = counted(found.geographies[level], f"{level} area")
    return f"The input has {counted(records, 'record')} in {areas}{by}. {how} from it. {cap}".strip()


def _accuracy(found: Findings) -> str:
    errors = {name: found.value(name, found.queries.total, ERROR) for name in found.geographies}
    exact = [name for name, error in errors.items() if not error]
    off = [f"{number(error, figures=2)} per {name}" for name, error in errors.items() if error]
    sentences = [f"The totals are exact in every {listed(exact)}."] if exact else []
    if off:
        worst = worst_areas(found.areas, 1).sort_values("error", key=abs).iloc[-1]
        area = " ".join(dict.fromkeys([worst["geography"], worst["label"]]))  # A lone top area is named so.
        sentences += [
            f"On average, the total is off by {listed(off)}.",
            f"Furthest off is {area}, published as {worst['published']:,} for a true {worst['true']:,}.",
        ]
    return " ".join(sentences)


def _targets(found: Findings) -> str:
    targets = found.targets
    if targets.empty:
        return "The pipeline sets no targets."
    missed, empty = targets.loc[~targets["met"].fillna(True), "target"], targets["met"].isna()
    sentences = [f"Targets met: {targets['met'].sum()} of {len(targets)}."]
    sentences += [f"Missed: {'; '.join(missed)}."] * bool(len(missed))
    sentences += [f"Covering no area: {'; '.join(targets.loc[empty, 'target'])}."] * bool(empty.any())
    return " ".join(sentences)


def _promise(release: Release | None) -> str:
    if release is None:
        return (
            "topdown knows of no ε for this file, and so of no limit on what an attacker can learn from it."
        )
    terms = statement_of(release)
    if "void" in terms:
        return str(terms["void"])
    seeded = "This release was seeded, so it protects nobody. Without the seed, this would hold. "
    return seeded * (not release.private) + words.odds(terms)
