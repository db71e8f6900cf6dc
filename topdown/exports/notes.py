"""What goes with every export: a data dictionary, and a methods note in plain language."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from decimal import ROUND_CEILING, Context
from fractions import Fraction
from typing import NamedTuple

import pyarrow as pa

from topdown.exports.destination import DICTIONARY, METHODS, Destination
from topdown.exports.files import MARK, write_rows
from topdown.pipeline.model import Pipeline
from topdown.pipeline.rules import Bound, Constraint
from topdown.release.reader import Release
from topdown.release.summary import SEEDED
from topdown.rules import show

_NEIGHBOURS = {
    "replace": "one person's records are replaced by others, in any area",
    "add-remove": "one person's records are added or removed",
    "local": "one person gives other answers in the same area",
}
_CSV = (
    "The CSV files are UTF-8. Import ids as text, or a spreadsheet will drop their leading zeros. Text that "
    "a spreadsheet would take for a formula has an apostrophe in front of it."
)


class Entry(NamedTuple):
    """A line of the dictionary. It is about one `value` of a column, a whole column, or a whole file."""

    file: str
    column: str
    meaning: str
    value: str = ""


class Section(NamedTuple):
    heading: str
    paragraphs: list[str]


def write_notes(
    destination: Destination, releases: Sequence[Release], about: str, entries: list[Entry]
) -> None:
    private = all(release.private for release in releases)
    if not private:
        entries = [Entry("", MARK, SEEDED), *entries]
    columns = {
        name: [getattr(each, name) for each in entries] for name in ("file", "column", "value", "meaning")
    }
    write_rows(destination.companion(DICTIONARY), [pa.table(columns)], private=True)
    parts = []
    for heading, paragraphs in methods(releases, [about, _CSV]):
        parts += [f"{heading}\n{'-' * len(heading)}", *(textwrap.fill(text, 100) for text in paragraphs)]
    destination.companion(METHODS).write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def methods(releases: Sequence[Release], about: list[str]) -> list[Section]:
    sections = [Section("What this is", about)]
    if not all(release.private for release in releases):
        sections.insert(0, Section("NOT PRIVATE: do not publish", [SEEDED + " No guarantee below holds."]))
    for release in releases:
        of = f": counts by {listed(release.pipeline.attributes)}" if len(releases) > 1 else ""
        parts = {
            "How the counts were made": _making(release),
            "The privacy guarantee": _guarantee(release),
            "What is exact": _exact(release),
            "Rules that the counts obey": _rules(release),
            "Source": _source(release),
        }
        sections += [Section(heading + of, texts) for heading, part in parts.items() if (texts := list(part))]
    return sections


def listed(names: Iterable[object], word: str = "and") -> str:
    *most, last = map(str, names)
    return f"{', '.join(most)} {word} {last}" if most else last


def _making(release: Release) -> Iterator[str]:
    pipeline = release.pipeline
    noise = (
        "each respondent's answers were changed at random before they were counted"
        if pipeline.privacy.local
        else "random noise was added to the true counts"
    )
    yield (
        f"To protect respondents, {noise}. The noisy counts were then adjusted to be whole numbers, never "
        f"negative, that add up across every table and every level ({', '.join(pipeline.levels)})."
    )
    yield (
        "So a count may differ from the truth, and a zero does not prove that nobody is there. Small counts "
        "are the least reliable, and tend to be a little too high. Add small areas together before working "
        "out shares or changes."
    )
    if pipeline.medians:
        yield (
            f"The medians of {pipeline.medians.attribute} were drawn at random, favouring values near the true "
            "median. They are not computed from the published counts and may disagree with them. In an area "
            "with few or no people they mean little."
        )


def _guarantee(release: Release) -> Iterator[str]:
    privacy, budget = release.pipeline.privacy, release.design.budget
    yield (
        "The release is differentially private: any set of published figures would have been about as likely "
        "had one person's data been different. The numbers below bound how much more or less likely. Smaller "
        "numbers mean stronger protection."
    )
    yield f"Epsilon (ε): {_rounded_up(budget.epsilon)}"
    yield f"Delta (δ): {_rounded_up(budget.delta)}" + " (pure differential privacy)" * budget.pure
    yield f"Rho (ρ), in zero-concentrated differential privacy: {_rounded_up(budget.rho)}"
    yield f"Neighbours: {privacy.neighbours}. The data sets compared differ in that {_NEIGHBOURS[privacy.neighbours]}."
    yield (
        f"Records per person: at most {privacy.records_per_person}, as the publisher asserts. Where a record is "
        "a home or another unit, it is the unit that is protected. Copying or adding up the figures costs no "
        "further privacy, but other releases from the same data do."
    )


def _exact(release: Release) -> Iterator[str]:
    pipeline = release.pipeline
    invariants = [
        f"the {_margin(pipeline, query)} of each {level}"
        for level, queries in release.manifest["privacy"]["invariants"].items()
        for query in queries
    ]
    if invariants:
        yield f"Invariants: {listed(invariants)}. These have no noise, and nor have their sums for larger areas."
    else:
        yield "Invariants: none."
    columns = [*pipeline.geography.overlays, *release.design.columns]
    yield (
        f"The list of areas{f', with their {listed(columns)},' if columns else ''} is public and has no noise. "
        "What is exact lies outside the guarantee"
        + (
            ", and so does the fact that the true counts obey the public bounds below."
            if release.design.rules.bounded
            else "."
        )
    )


def _margin(pipeline: Pipeline, query: str) -> str:
    axes = () if pipeline.privacy.local else pipeline.queries[query]
    return f"count by {listed(axes)}" if axes else "total"


def _rules(release: Release) -> Iterator[str]:
    pipeline = release.pipeline
    where = f"In each {pipeline.levels[-1]}"
    for constraint in pipeline.constraints:
        yield f"{where}, {_constraint(constraint)}."
    for tie in pipeline.ties:
        margin = f"count by {listed(tie.by)}" if tie.by else "total"
        yield f"{where}, the {margin} equals that of the release {tie.release}."
    names = [each.release for each in release.design.rules.borrowed]
    spent = {
        tie["manifest_sha256"]: (name, tie["privacy"])
        for name, tie in zip(names, release.manifest["ties"], strict=True)
    }
    for name, privacy in spent.values():
        numbers = listed(
            f"{key} {_rounded_up(Fraction(privacy[key]))}" for key in ("epsilon", "delta", "rho")
        )
        yield f"The release {name} has noise and a budget of its own ({numbers}), which is not counted above."


def _constraint(constraint: Constraint) -> str:
    if constraint.if_any is not None:
        return f"if any record's {show(constraint.if_any)}, then some record's {show(constraint.then_some)}"
    sides = {"at least": constraint.min, "at most": constraint.max}
    counted = f"count where {show(constraint.where)}" if constraint.where else "total"
    return f"the {counted} is {listed(f'{side} {_bound(bound)}' for side, bound in sides.items() if bound)}"


def _bound(bound: Bound) -> str:
    if bound.release:
        counted = f"count where {show(bound.where)}" if bound.where else "total"
        source = f"the {counted} in the release {bound.release}"
    elif bound.column:
        source = f"its {bound.column}"
    else:
        return f"{bound.times:,}"
    return source if bound.times == 1 else f"{bound.times:,} times {source}"


def _source(release: Release) -> Iterator[str]:
    yield (
        f"Made with topdown {release.manifest['versions']['topdown-dp']}. The release's manifest.json gives "
        f"the exact budget and every setting. Its SHA-256 hash is {release.identity}."
    )


def _rounded_up(number: Fraction) -> str:
    """Six digits, erring on the safe side."""
    return f"{float(Context(prec=6, rounding=ROUND_CEILING).divide(number.numerator, number.denominator)):g}"
