"""The kernel's privacy statement, put into sentences."""

from collections.abc import Sequence
from fractions import Fraction

from topdown.privacy.accounting import figure
from topdown.privacy.proposal import POPULATED, Budget
from topdown.privacy.statement import Statement, state

_CHANGES = {
    "replace": "being replaced by others, in any area",
    "add-remove": "being added or removed",
    "local": "being replaced by others in the same areas, and so is each report on its own",
}


def worded(budget: Budget, ancestors: Sequence[Statement], charged: bool | None) -> Statement:
    """The statement as it is stored, with its sentences. The arguments are those of `state`."""
    return with_sentences(state(budget, ancestors, charged))


def with_sentences(statement: Statement) -> Statement:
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
