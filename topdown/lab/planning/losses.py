"""The privacy loss of a budget's parts, and of other changes than the declared one. All are rounded up."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from topdown.common.margins import Margin
from topdown.pipeline.design import Design
from topdown.privacy.accounting import epsilon_for, round_up
from topdown.privacy.proposal import Budget, Query
from topdown.privacy.sensitivity import Neighbours

_DELTAS = [Fraction(1, 10**power) for power in (3, 5, 6, 8, 10, 12)]


@dataclass(frozen=True)
class Loss:
    """ρ-zCDP, and ε at the budget's δ, which is 0 for a pure budget."""

    rho: float
    epsilon: float


@dataclass(frozen=True)
class Losses:
    """A loss is None where an invariant shows the change exactly, so that nothing bounds it."""

    curve: list[dict[str, float]]
    """Pairs of `delta` and `epsilon` that all hold."""
    levels: dict[str, Loss]
    """What each level's own measurements cost."""
    within: dict[str, Loss | None]
    """For a person or household that moves within one area of the level, and is otherwise the same."""
    attributes: dict[str, Loss | None]
    """For a person of whom only this attribute changes."""
    groups: dict[int, Loss]
    """For so many of the protected unit at once."""
    neighbours: dict[str, Loss | None]
    """What the same noise gives under each relation."""


def find_losses(design: Design, groups: Sequence[int]) -> Losses:
    pipeline, budget, unit = design.pipeline, design.budget, design.budget.contribution
    # A change to one member of a household may change the attributes of the household, and of the others.
    changeable = list(pipeline.attributes) if unit.record == "person" else []
    movable = list(pipeline.geography.levels)[:-1] if changeable or unit.protect == "household" else []
    return Losses(
        curve=_curve(budget),
        levels={name: _loss(budget, budget.at(depth)) for depth, name in enumerate(pipeline.levels)},
        within={name: _within(design, name) for name in movable},
        attributes={name: _attribute(design, number) for number, name in enumerate(changeable)},
        groups={size: _of(budget, budget.whole * (size if budget.pure else size**2)) for size in groups},
        neighbours=_neighbours(budget),
    )


def _within(design: Design, level: str) -> Loss | None:
    # Staying within an official area may still mean moving from one of its pieces to another.
    # Those may lie in different pieces of every cut above.
    levels, budget = design.pipeline.levels, design.budget
    cuts = [each.name for each in design.pipeline.geography.layout]
    first = min(map(levels.index, cuts)) if level in cuts else levels.index(level) + 1
    if any(design.rules.invariants[first:]) or budget.populated:  # A move may leave an area empty.
        return None
    moved = [query for depth in range(first, len(levels)) for query in budget.at(depth)]
    return _loss(budget, moved, "replace")


def _attribute(design: Design, attribute: int) -> Loss | None:
    def shows(margin: Margin) -> bool:
        return any(axis.attribute == attribute and len(axis.values) > 1 for axis in margin.axes)

    if any(shows(margin) for level in design.rules.invariants for margin in level.values()):
        return None
    # A sum may be of the very column that the attribute is read from.
    moved = [query for query in design.budget.every_query if query.amount or shows(query.margin)]
    return _loss(design.budget, moved, "replace")


def _neighbours(budget: Budget) -> dict[str, Loss | None]:
    queries = budget.every_query
    if budget.response:
        return {"local": _loss(budget, queries), "replace": None, "add-remove": None}
    replaced, added = _loss(budget, queries, "replace"), _loss(budget, queries, "add-remove")
    if budget.exact:
        return {"replace": replaced, "add-remove": None, "add-remove-without-invariants": added}
    return {"replace": replaced, "add-remove": added}


def _loss(budget: Budget, queries: Iterable[Query], neighbours: Neighbours | None = None) -> Loss:
    unit = budget.contribution
    if neighbours and unit.neighbours != "local":
        unit = replace(unit, neighbours=neighbours)
    return _of(budget, sum((budget.cost(query, unit) for query in queries), Fraction()))


def _of(budget: Budget, cost: Fraction) -> Loss:
    """From an ε if the budget is pure, and otherwise from a ρ."""
    if budget.pure:
        return Loss(round_up(cost**2 / 2), round_up(cost))
    return Loss(round_up(cost), round_up(epsilon_for(cost, budget.delta)))


def _curve(budget: Budget) -> list[dict[str, float]]:
    """A pure budget's queries are each ε²/2-zCDP, and the sum of those is often the tighter bound."""
    rho, curve = budget.rho, []
    if budget.pure:
        rho = sum((budget.cost(query) ** 2 / 2 for query in budget.every_query), Fraction())
    for delta in sorted({*_DELTAS, budget.delta}, reverse=True):
        bounds = [epsilon_for(rho, delta)] if delta else []
        if delta >= budget.delta:
            bounds.append(budget.epsilon)
        curve.append({"delta": float(delta), "epsilon": round_up(min(bounds))})
    return curve
