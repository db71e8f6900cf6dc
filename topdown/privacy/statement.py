"""The privacy statement: the `privacy` entry of a manifest, which summaries and methods notes show.

A tied release publishes counts of earlier ones, its *ancestors*, so their losses and their exact
disclosures are part of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from topdown.common.errors import UserError
from topdown.privacy.accounting import REPORTING_DELTA, epsilon_for, round_up
from topdown.privacy.proposal import Budget
from topdown.privacy.sensitivity import Everybody, Member

Statement = dict[str, Any]


def own_terms(budget: Budget) -> Statement:
    """What one release's own draws spend and disclose. `costs` has its ρ, or pure ε, under each relation."""
    unit, invariants = budget.contribution, budget.exact
    costs = {"replace": budget.whole, unit.neighbours: budget.whole}
    if unit.neighbours != "local":
        other = replace(unit, neighbours="replace" if unit.neighbours == "add-remove" else "add-remove")
        costs[other.neighbours] = sum((budget.cost(query, other) for query in budget.every_query), Fraction())
    if invariants:
        costs.pop("add-remove", None)
    terms = _amounts(budget.rho, budget.epsilon, budget.delta)
    terms |= {"neighbours": unit.neighbours, "protect": unit.protect, "record": unit.record}
    if isinstance(unit, Member) and unit.promoted:
        terms["covers_promotion"] = True
    terms["records_per_person"] = unit.records_per_person
    if isinstance(unit, Member):
        terms |= {"max_persons": unit.cap} | ({"counts_everybody": True} if type(unit) is Everybody else {})
    return terms | {"invariants": invariants, "costs": {name: str(cost) for name, cost in costs.items()}}


def state(budget: Budget, ancestors: Sequence[Statement], charged: bool | None) -> Statement:
    """Each ancestor has a `name` and its `own_terms`, or only an `exact` budget if the rest is unknown.

    One with `household_rows` took each row for a person's own, although its rows are households.
    `charged` is whether a ledger was. Raises a `UserError` for ancestors that leave no guarantee.
    """
    statement = own_terms(budget)
    statement |= {"ledger_charged": charged, "ancestors": list(ancestors)}
    if ancestors:
        statement["combined"] = _combined(statement)
    return statement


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
