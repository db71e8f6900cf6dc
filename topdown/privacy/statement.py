"""The privacy statement: the `privacy` entry of a manifest, which summaries and methods notes show.

A tied release publishes counts of earlier ones, its *ancestors*, so their losses and their exact
disclosures are part of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from topdown.common.errors import UserError
from topdown.privacy.accounting import REPORTING_DELTA, epsilon_for, figure, round_up
from topdown.privacy.proposal import Budget

Statement = dict[str, Any]

_CHANGES = {
    "replace": "being replaced by others, in any area",
    "add-remove": "being added or removed",
    "local": "being replaced by others in the same areas, and so is each report on its own",
}


def own_terms(budget: Budget) -> Statement:
    """What one release's own draws spend and disclose. `costs` has its ρ, or pure ε, under each relation."""
    unit = budget.contribution
    invariants = {level: list(margins) for level, margins in budget.invariants.items() if margins}
    costs = {"replace": budget.whole, unit.neighbours: budget.whole}
    if unit.neighbours != "local":
        other = replace(unit, neighbours="replace" if unit.neighbours == "add-remove" else "add-remove")
        costs[other.neighbours] = sum((budget.cost(query, other) for query in budget.every_query), Fraction())
    return {
        **_amounts(budget.rho, budget.epsilon, budget.delta),
        "neighbours": unit.neighbours,
        "protect": unit.protect,
        "record": unit.record,
        **({"covers_promotion": True} if unit.promoted else {}),
        "records_per_person": unit.records_per_person,
        **({"max_persons": unit.cap} if unit.record == "member" else {}),
        "invariants": invariants,
        "costs": {name: str(cost) for name, cost in costs.items() if name != "add-remove" or not invariants},
    }


def state(budget: Budget, ancestors: Sequence[Statement], charged: bool | None) -> Statement:
    """Each ancestor has a `name` and its `own_terms`, or only an `exact` budget if the rest is unknown.

    One with `household_rows` took each row for a person's own, although its rows are households.
    `charged` is whether a ledger was. Raises a `UserError` for ancestors that leave no guarantee.
    """
    statement = own_terms(budget)
    statement |= {"ledger_charged": charged, "ancestors": list(ancestors)}
    if ancestors:
        statement["combined"] = _combined(statement)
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
    if cap := statement.get("max_persons"):
        sentences.append(f"At most {cap} persons of a household are counted, which the run enforced.")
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
    return [
        *sentences,
        "The guarantee holds only where no seed was used, which is recorded as private: true.",
    ]


def household_neighbours(statement: Statement) -> str | None:
    """What counts as one person's change, where persons are joined to households."""
    releases = [statement, *statement["ancestors"]]
    if statement["protect"] != "person" or all(each.get("record", "person") == "person" for each in releases):
        return None
    covers = "covers what follows from it in the household's own and derived columns"
    of_persons = (
        each for each in releases if each.get("record") != "household" and "household_rows" not in each
    )
    if all(each.get("covers_promotion") or each.get("protect") == "household" for each in of_persons):
        return (
            f"{covers}, and the promotion of one member when the head leaves. It does not cover a change of "
            "the household's area, or other changes to the members' own columns"
        )
    return (
        f"{covers}. It does not cover a change of the household's area, or of another member's own columns, "
        "such as a promotion when the head leaves"
    )


def invariants(statement: Statement) -> list[str]:
    """Each as "level query", and an ancestor's as "level query in NAME"."""
    releases = [("", statement), *((f" in {each['name']}", each) for each in statement["ancestors"])]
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


def _combined(statement: Statement) -> Statement:
    """The loss of a release and its ancestors together, for the release's own neighbours."""
    costs = [(_is_pure(each), cost_to(each, statement)) for each in (statement, *statement["ancestors"])]
    complete = {"complete": all("costs" in each for each in statement["ancestors"])}
    if all(pure for pure, _ in costs):
        epsilon = sum((cost for _, cost in costs), Fraction())
        return _amounts(epsilon**2 / 2, epsilon, Fraction(0)) | complete
    rho = sum((cost**2 / 2 if pure else cost for pure, cost in costs), Fraction())
    delta = Fraction(statement["exact"]["delta"]) or REPORTING_DELTA
    return _amounts(rho, epsilon_for(rho, delta), delta) | complete


def cost_to(terms: Statement, ours: Statement) -> Fraction:
    """What a release spends on a pair of our neighbours. Local neighbours are a kind of replacement."""
    relation, name = "add-remove" if ours["neighbours"] == "add-remove" else "replace", terms.get("name")
    if relation == "add-remove" and relation not in terms.get("costs", {}):
        raise UserError(
            f"privacy.neighbours: the release {name} {'has' if 'costs' in terms else 'may have'} exact "
            "counts, which show whether a person was added, so with add-remove a release that rests on it "
            "has no guarantee. Use replace"
        )
    if (terms.get("protect", "person"), ours["protect"]) == ("person", "household"):
        raise UserError(
            f"privacy.protect: the release {name} hides a person and not a household, so a release that "
            "rests on it cannot hide a household. Use person"
        )
    if "costs" not in terms:
        return Fraction(terms["exact"]["epsilon" if _is_pure(terms) else "rho"])
    if terms["protect"] == ours["protect"] and "household_rows" not in terms:
        return Fraction(terms["costs"][relation])
    households = 1 if relation == "add-remove" else 2  # That many change when one person does.
    return Fraction(terms["costs"]["replace"]) * (households if _is_pure(terms) else households**2)


def _is_pure(terms: Statement) -> bool:
    return not Fraction(terms["exact"]["delta"])


def _amounts(rho: Fraction, epsilon: Fraction, delta: Fraction) -> Statement:
    """Numbers are rounded up, and the fractions are exact."""
    exact = {"rho": rho, "epsilon": epsilon, "delta": delta}
    return {name: round_up(x) for name, x in exact.items()} | {"exact": {k: str(x) for k, x in exact.items()}}
