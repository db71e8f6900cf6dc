"""What goes with every export: a data dictionary, and a methods note in plain language."""

import textwrap
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import pyarrow as pa

from topdown.common.terminal import listed
from topdown.pipeline.constraints import PAST_CAP, Bound, Constraint, Tie
from topdown.pipeline.households import member_amounts
from topdown.pipeline.model import Pipeline
from topdown.privacy.accounting import figure
from topdown.privacy.proposal import POPULATED
from topdown.privacy.statement import Statement
from topdown.publish.exports.files import DICTIONARY, MARK, METHODS, Destination, row_writer
from topdown.reading.fields import Where
from topdown.release import guarantee
from topdown.release.determination import determined
from topdown.release.guarantee import statement_of, whole_statement
from topdown.release.products import are_products
from topdown.release.reader import Release
from topdown.release.summary import SEEDED

_GUARANTEE = "The privacy guarantee"
_CSV = (
    "The CSV files are UTF-8. Import ids as text, or a spreadsheet will drop their leading zeros. Text that "
    "a spreadsheet would take for a formula has an apostrophe in front of it."
)


class DictionaryEntry(NamedTuple):
    """A line of the dictionary. It is about one `value` of a column, a whole column, or a whole file."""

    file: str
    column: str
    meaning: str
    value: str = ""


def write_notes(
    destination: Destination, releases: Sequence[Release], about: list[str], entries: list[DictionaryEntry]
) -> None:
    if not all(release.private for release in releases):
        entries = [DictionaryEntry("", MARK, SEEDED), *entries]
    dictionary = pa.table(list(zip(*entries, strict=True)), DictionaryEntry._fields)
    with row_writer(destination.companion(DICTIONARY)) as append:
        append(dictionary.select(["file", "column", "value", "meaning"]))
    write_methods(destination, releases, [*about, _CSV])


def write_methods(destination: Destination, releases: Sequence[Release], about: list[str]) -> None:
    parts = []
    for heading, paragraphs in methods(releases, about):
        parts += [f"{heading}\n{'-' * len(heading)}", *(textwrap.fill(text, 100) for text in paragraphs)]
    destination.companion(METHODS).write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def methods(releases: Sequence[Release], about: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each section's heading and paragraphs."""
    if not all(release.private for release in releases):
        yield "NOT PRIVATE: do not publish", [SEEDED + " No guarantee below holds."]
    yield "What this is", about
    if whole := whole_statement(releases) if are_products(releases) else None:
        yield _GUARANTEE, list(_guarantee(whole, releases))
    for release in releases:
        of = f": counts by {listed(release.pipeline.attributes)}" if len(releases) > 1 else ""
        if whole:
            of = f": {spoken(release.folder.name)}"
        source = (
            f"Made with topdown {release.manifest['versions']['topdown-dp']}. The release's manifest.json "
            f"gives the exact budget and every setting. Its SHA-256 hash is {release.identity}."
        )
        parts = {
            "How the counts were made": _making(release),
            "Which tables were measured": _supported(release),
            _GUARANTEE: () if whole else _guarantee(statement_of(release), [release]),
            "What is exact": _exact(release),
            "Rules that the counts obey": _rules(release.pipeline),
            "Source": [source],
        }
        yield from ((heading + of, texts) for heading, part in parts.items() if (texts := list(part)))


def spoken(name: str) -> str:
    """A name from the pipeline, such as `age_group`, as it stands in a sentence."""
    return name.replace("_", " ")


def title_of(subject: str, by: Sequence[str]) -> str:
    return f"{subject} by {listed(map(spoken, by))}" if by else subject


def condition(where: Where) -> str:
    """Such as "sex is female and age is 15 to 49"."""
    parts = []
    for name, values in where.items():
        first = values[0]
        is_run = (
            len(values) > 2 and isinstance(first, int) and values == tuple(range(first, first + len(values)))
        )
        parts.append(f"{name} is {first} to {values[-1]}" if is_run else f"{name} is {listed(values, 'or')}")
    return " and ".join(parts)


def _making(release: Release) -> Iterator[str]:
    pipeline = release.pipeline
    noise = (
        "each respondent's answers were changed at random before they were counted"
        if pipeline.privacy.local
        else "random noise was added to the true counts"
    )
    levels = spoken(", ".join(pipeline.geography.levels))
    yield (
        f"To protect respondents, {noise}. The noisy counts were then adjusted to be whole numbers, never "
        f"negative, that add up across every table and every level ({levels})."
    )
    yield (
        "So a count may differ from the truth, and a zero does not prove that nobody is there. Small counts "
        "are the least reliable, and tend to be a little too high. Add small areas together before working "
        "out shares or changes."
    )
    if release.design.dealt:
        yield (
            "There are too many combinations of attributes to adjust them all. So records were made up to "
            "fit the noisy tables, and were dealt among the areas. That leaves a small error even with "
            "little noise."
        )
    for kind in pipeline.kinds:
        yield from kind.methods(pipeline)


def _supported(release: Release) -> Iterator[str]:
    """Levels that determine the same tables are named together."""
    levels: dict[str, list[str]] = {}
    for level, tables in determined(release).supported():
        titles = [title_of("counts", by) if by else "the total" for by in tables]
        levels.setdefault("; ".join(titles) or "none", []).append(level)
    for text, names in levels.items():
        yield f"For {_areas(release.pipeline, names)}: {text}."
    yield (
        "The release supports those tables, and any that add up their figures. An area that is made of "
        "smaller ones has the tables of those. Any other cross-tabulation shows only what the fit assumed, "
        "and may be wrong by any amount."
    )


def _guarantee(stated: Statement, releases: Sequence[Release]) -> Iterator[str]:
    if "void" not in stated:
        loss = stated.get("combined", stated)
        rho, epsilon, delta = (Fraction(loss["exact"][name]) for name in ("rho", "epsilon", "delta"))
        together = ", for this release together with those that it rests on" if "combined" in stated else ""
        least = "" if loss.get("complete", True) else "at least "
        yield (
            "The release is differentially private: there is a proven limit on how much one "
            f"{stated['protect']}'s data can change the chance of any published figures. The numbers below "
            f"state that limit{together}. Smaller numbers mean stronger protection."
        )
        yield f"Epsilon (ε): {least}{figure(epsilon)}"
        yield f"Delta (δ): {figure(delta)}" if delta else "Delta (δ): 0 (pure differential privacy)"
        yield f"Rho (ρ), in zero-concentrated differential privacy: {least}{figure(rho)}"
        yield f"Neighbours: {stated['neighbours']}."
    yield " ".join(guarantee.guarantee(stated))
    if not all(release.pipeline.joined for release in releases):
        yield "Where a record is a home or another unit, it is the unit that is protected."
    yield "Copying or adding up the figures costs no privacy, but other releases from the same data do."


def _exact(release: Release) -> Iterator[str]:
    pipeline = release.pipeline
    stated = statement_of(release)
    names = {amount.name: f"number of {amount.name}" for amount in member_amounts(pipeline).values()}
    own = [
        f"the {names.get(query) or _counted(pipeline.queries.get(query, ()))} in {_areas(pipeline, [level])}"
        for level, queries in stated["invariants"].items()
        for query in queries
        if query != POPULATED or level not in pipeline.populated
    ]
    if own:
        yield f"Invariants: {listed(own)}. They have no noise, nor do their sums for larger areas."
    disclosures = guarantee.disclosures(stated)
    if own and len(guarantee.invariants(stated)) == len(own):
        del disclosures[0]  # It lists the same invariants, by the names of their queries.
    yield " ".join(disclosures)
    if columns := [*pipeline.geography.overlays, *release.design.columns]:
        yield f"The geography's columns include {listed(map(spoken, columns))}."


def _areas(pipeline: Pipeline, levels: Sequence[str]) -> str:
    """Such as "each district and ward". The top level is one area, whatever it is called."""
    lower = [spoken(level) for level in levels if level != pipeline.levels[0]]
    parts = ["the whole territory"] if len(lower) < len(levels) else []
    if lower:
        parts.append(f"each {listed(lower)}")
    return ", and ".join(parts)


def _counted(by: Sequence[str] = (), where: Where | None = None) -> str:
    if where and where.get(PAST_CAP) in ((0,), (1,)):
        rest = _counted(by, {name: own for name, own in where.items() if name != PAST_CAP})
        return f"{rest}, of persons {'past' if where[PAST_CAP][0] else 'within'} the cap,"
    if not where:
        return title_of("count", by) if by else "total"
    return f"{title_of('count', by)} where {condition({spoken(name): own for name, own in where.items()})}"


def _rules(pipeline: Pipeline) -> Iterator[str]:
    where = f"In {_areas(pipeline, pipeline.levels[-1:])}"
    for name in pipeline.populated:
        yield f"Each {spoken(name)} is published as empty exactly when it is."
    for constraint in pipeline.constraints[: -1 if pipeline.populated else None]:  # The last says just that.
        if constraint.where.get(PAST_CAP) != (1,):  # Those only say how such persons are stored.
            yield f"{where}, {_constraint(constraint)}."
    for tie in pipeline.ties:
        yield f"{where}, {_tie(tie)}."


def _tie(tie: Tie) -> str:
    theirs = f"the {_counted(tie.by, tie.where)} in the release {tie.release}"
    each = f", with each of its records counted {tie.persons} times" if tie.persons else ""
    heads = f". Exactly one of those is a record where {condition(tie.head)}" if tie.head else ""
    if tie.persons and PAST_CAP in tie.among:
        each += ", less the cap" if tie.among[PAST_CAP] == (1,) else ", up to the cap"
    more = ", or more where that is top-coded" if tie.at_least else ""
    return f"the {_counted(tie.by, tie.among)} equals {theirs}{each}{more}{heads}"


def _constraint(constraint: Constraint) -> str:
    if constraint.if_any is not None and constraint.then_some is not None:
        first, second = _counted(where=constraint.if_any), _counted(where=constraint.then_some)
        return f"if the {first} is above zero, then so is the {second}"
    sides = {"at least": constraint.min, "at most": constraint.max}
    counted = _counted(where=constraint.where)
    return f"the {counted} is {listed(f'{side} {_bound(bound)}' for side, bound in sides.items() if bound)}"


def _bound(bound: Bound) -> str:
    if bound.release:
        source = f"the {_counted(where=bound.where)} in the release {bound.release}"
    elif bound.column:
        source = f"its {spoken(bound.column)}"
    else:
        return f"{bound.times:,}"
    return source if bound.times == 1 else f"{bound.times:,} times {source}"
