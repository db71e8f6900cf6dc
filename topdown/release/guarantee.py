"""A release's privacy statement: the chain of releases that it rests on, and its figures in sentences."""

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path

from topdown.common.errors import UserError
from topdown.pipeline.design import Design
from topdown.pipeline.households import household_sources
from topdown.privacy.accounting import figure
from topdown.privacy.proposal import POPULATED, Budget
from topdown.privacy.statement import Statement, own_terms, state
from topdown.release.reader import Release

_CHANGES = {
    "replace": "being replaced by others, in any area",
    "add-remove": "being added or removed",
    "local": "being replaced by others in the same areas, and so is each report on its own",
}


def sources_of(design: Design, products: Mapping[Path, Release]) -> list[Release]:
    """The release behind each of the design's borrowed counts: an earlier product, or else its folder's."""
    return [products.get(each.release) or Release.open(each.release) for each in design.rules.borrowed]


def statement_of(release: Release) -> Statement:
    """The release's privacy statement. If it does not say what a record is, it is worked out anew.

    Format 1 left out the ancestry, and the first releases of format 2 took every source's rows for persons.
    """
    stored: Statement = release.manifest["privacy"]
    if "record" in stored:
        return stored
    budget, ancestors, charged = release.design.budget, _ancestors_of(release), stored.get("ledger_charged")
    try:
        return worded(budget, ancestors, charged)
    except UserError as error:
        void = f"This release has no guarantee as a whole. {error}."
        return worded(budget, [], charged) | {"ancestors": ancestors, "void": void}


def statement_for(design: Design, sources: Sequence[Release]) -> Statement:
    """The statement of a release that is yet to be made. `sources` match its borrowed counts."""
    households = household_sources(design.pipeline)
    ancestors = (
        each
        for borrowed, source in zip(design.rules.borrowed, sources, strict=False)
        for each in _line_of(source, borrowed.release in households)
    )
    return worded(design.budget, _distinct(ancestors), charged=bool(design.pipeline.privacy.ledger))


def whole_statement(products: Sequence[Release]) -> Statement:
    """One statement for products that are drawn together. Its `products` has the terms of each."""
    names = {(each.folder.resolve().name, each.identity) for each in products}
    lines = _distinct(line for each in products for line in _line_of(each, False))
    own = [line for line in lines if (line["name"], line["manifest_sha256"]) in names]
    outside = [line for line in lines if line not in own]
    budget, charged = products[-1].design.budget, statement_of(products[-1])["ledger_charged"]
    drawn, statement = state(budget, own[:-1], charged), state(budget, own[:-1] + outside, charged)
    statement |= {key: drawn.get("combined", drawn)[key] for key in ("rho", "epsilon", "delta", "exact")}
    for key in "costs", "record", "max_persons", "covers_promotion", *([] if outside else ["combined"]):
        statement.pop(key, None)
    return _with_sentences(statement | {"invariants": {}, "ancestors": outside, "products": own})


def _line_of(source: Release, of_households: bool) -> list[Statement]:
    """A source and its ancestors. If its rows turn out to be households, so may those that it rests on."""
    names = {"name": source.folder.resolve().name, "manifest_sha256": source.identity}
    line = [names | own_terms(source.design.budget), *_ancestors_of(source)]
    return list(map(_as_households, line)) if of_households and line[0]["record"] == "person" else line


def _as_households(ancestor: Statement) -> Statement:
    """One that made the join, or that hides a whole household, has allowed for it already."""
    joined = ancestor.get("record", "person") != "person" or "max_persons" in ancestor
    return ancestor if joined or ancestor.get("protect") != "person" else ancestor | {"household_rows": True}


def _ancestors_of(release: Release) -> list[Statement]:
    """What an older release does not record of a source is known if the source's folder lies alongside.

    Without the folder, a source of households is taken to have made no join, which can only overstate.
    """
    privacy, households = release.manifest["privacy"], household_sources(release.pipeline)
    stored: list[Statement] = privacy.get("ancestors", [])
    if "record" in privacy:
        return stored
    found = []
    for number, borrowed in enumerate(release.design.rules.borrowed):
        tie = release.manifest["ties"][number]
        name, identity = borrowed.release.name, tie["manifest_sha256"]
        source = release.source(number)
        if source and source.folder.name == name:  # Under another name it could be counted twice.
            found += _line_of(source, borrowed.release in households)
        elif not stored:  # Format 1 keeps only a source's name, hash and budget.
            found.append({"name": name, "manifest_sha256": identity, "exact": tie["privacy"]})
        elif borrowed.release in households:
            stored = list(map(_as_households, stored))
    known = {each["manifest_sha256"]: each for each in _distinct(found)}
    amended = [each | known.get(each["manifest_sha256"], {}) | {"name": each["name"]} for each in stored]
    return amended or _distinct(found)


def _distinct(ancestors: Iterable[Statement]) -> list[Statement]:
    """Each once, with all that any route says of it.

    Two small releases can draw the same noise by chance, so the hash alone does not show one release.
    """
    merged: dict[tuple[str, str], Statement] = {}
    for each in ancestors:
        merged.setdefault((each["name"], each["manifest_sha256"]), {}).update(each)
    return list(merged.values())


def worded(budget: Budget, ancestors: Sequence[Statement], charged: bool | None) -> Statement:
    """The statement as it is stored, with its sentences. The arguments are those of `state`."""
    return _with_sentences(state(budget, ancestors, charged))


def _with_sentences(statement: Statement) -> Statement:
    return statement | {
        "guarantee": " ".join(guarantee(statement)),
        "exact_disclosures": " ".join(disclosures(statement)),
    }


def budget_text(terms: Statement) -> str:
    """Such as "rho 2.5, epsilon 16.9224 at delta 1e-10", rounded up."""
    rho, epsilon, delta = (Fraction(terms["exact"][name]) for name in ("rho", "epsilon", "delta"))
    if not delta:
        return f"pure epsilon {figure(epsilon)}"
    return f"rho {figure(rho)}, epsilon {figure(epsilon)} at delta {figure(delta)}"


def guarantee(statement: Statement) -> list[str]:
    """The sentences that say what is protected, and how strongly."""
    if "void" in statement:
        return [statement["void"]]
    unit, records = statement["protect"], statement["records_per_person"]
    sentences = [
        f"What was drawn is differentially private, with {budget_text(statement)}, for inputs that "
        f"differ by one {unit}'s records {_CHANGES[statement['neighbours']]}.",
        f"That a {unit} appears at most {'once' if records == 1 else f'{records} times'} in the input is the "
        "publisher's assertion, and is unchecked.",
    ]
    if products := statement.get("products"):
        parts = ", ".join(f"{each['name']} ({budget_text(each)}{_dearer(each)})" for each in products)
        sentences.append(f"That budget covers all these products together: {parts}.")
    for cap in sorted({each["max_persons"] for each in _drawn(statement) if each.get("max_persons")}):
        how = " by what its members share" if statement.get("counts_everybody") else ""
        sentences.append(f"At most {cap} persons of a household are counted{how}, which the run enforced.")
    if neighbours := household_neighbours(statement):
        sentences.append(f"A person's change {neighbours}.")
    for each in statement["ancestors"]:
        terms = (
            f"under {each['neighbours']} neighbours" if "costs" in each else "on terms that are not recorded"
        )
        sentences.append(
            f"It also rests on the release {each['name']}, which spent {budget_text(each)} {terms}."
        )
        if "household_rows" in each:
            sentences.append(
                "Its rows are taken for households, so it costs more: one person can change them."
            )
    if combined := statement.get("combined"):
        known = (
            "Together they spend"
            if combined["complete"]
            else "Their history is incomplete: they spend at least"
        )
        sentences.append(f"{known} {budget_text(combined)}, and that is the loss from these tables.")
    return [*sentences, "The guarantee holds only where no seed was used."]


def _drawn(statement: Statement) -> list[Statement]:
    """The terms of each product, or of the one release."""
    return list(statement.get("products", [statement]))


def _dearer(terms: Statement) -> str:
    return " for each row, which costs a person more" if "household_rows" in terms else ""


def household_neighbours(statement: Statement) -> str | None:
    """What counts as one person's change, where persons are joined to households."""
    records = {each.get("record", "person") for each in _drawn(statement)}
    if statement["protect"] != "person" or records == {"person"}:
        return None
    of_persons = [
        each
        for each in (*_drawn(statement), *statement["ancestors"])
        if each.get("record") != "household"
        and each.get("protect") != "household"
        and "household_rows" not in each
    ]
    text = "covers what follows from it in the household's own and derived columns"
    if all(each.get("covers_promotion") for each in of_persons):
        return (
            f"{text}, and the promotion of one member when the head leaves. It does not cover a change of "
            "the household's area, or other changes to the members' own columns"
        )
    text += (
        ". It does not cover a change of the household's area, or of another member's own columns, such as "
        "a promotion when the head leaves"
    )
    if alone := [each["name"] for each in of_persons if "max_persons" not in each]:
        text += f". In {', '.join(alone)}, it covers only that person's own rows"
    return text


def invariants(statement: Statement) -> list[str]:
    """Each as "level query", and a product's or an ancestor's as "level query in NAME"."""
    named = [*statement.get("products", []), *statement["ancestors"]]
    releases = [("", statement), *((f" in {each['name']}", each) for each in named)]
    return [
        f"{level} {query}{source}"
        for source, terms in releases
        for level, queries in terms.get("invariants", {}).items()
        for query in queries
    ]


def disclosures(statement: Statement) -> list[str]:
    """The sentences that say what lies outside the guarantee."""
    exact, releases = invariants(statement), [statement, *statement["ancestors"]]
    unknown = [each["name"] for each in statement["ancestors"] if "costs" not in each]
    sentences = [f"The invariants are published exactly: {', '.join(exact)}."] if exact else []
    if any(POPULATED in own for each in releases for own in each.get("invariants", {}).values()):
        sentences.append(
            "So it is disclosed exactly which of those areas are populated, even by one person or household."
        )
    if unknown:
        sentences.append(f"Any invariants of {', '.join(unknown)} may show here too, and are not recorded.")
    if any(each.get("neighbours") == "local" for each in releases):
        sentences.append("Each respondent's area is disclosed, and so is every area's total.")
    return [
        *(sentences or ["There are no invariants."]),
        "The list of areas and the geography's columns are published exactly. What is exact lies outside the "
        "guarantee, and so does the fact that the input of this release, and of any that it rests on, met "
        "its min and max constraints.",
    ]
