"""The privacy loss of a budget's parts, and of other changes than the declared one. All are rounded up."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from topdown.common.margins import Margin
from topdown.pipeline.design import Design
from topdown.privacy.accounting import epsilon_for, round_up
from topdown.privacy.proposal import Query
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
    pipeline, budget = design.pipeline, design.budget
    drawn = [list(budget.at(depth)) for depth in range(len(pipeline.levels))]
    every = [query for level in drawn for query in level]
    # A change to one member of a household may change the attributes of the household, and of the others.
    unit = budget.contribution
    movable = (
        list(pipeline.geography.levels)[:-1] if unit.record == "person" or unit.protect == "household" else []
    )
    changeable = pipeline.attributes if unit.record == "person" else {}
    return Losses(
        curve=_curve(design, every),
        levels={name: _loss(design, level) for name, level in zip(pipeline.levels, drawn, strict=True)},
        within={name: _within(design, drawn, name) for name in movable},
        attributes={name: _attribute(design, every, number) for number, name in enumerate(changeable)},
        groups={size: _group(design, size) for size in groups},
        neighbours=_neighbours(design, every),
    )


def _group(design: Design, size: int) -> Loss:
    budget = design.budget
    return _of(design, size * budget.epsilon if budget.pure else size**2 * budget.rho)


def _within(design: Design, drawn: Sequence[Sequence[Query]], level: str) -> Loss | None:
    # Staying within an official area may still mean moving from one of its pieces to another.
    # Those may lie in different pieces of every cut above.
    levels, cuts = design.pipeline.levels, design.pipeline.geography.layout
    depths = {each.name: levels.index(each.name) for each in cuts}
    first = min(depths.values()) if level in depths else levels.index(level) + 1
    if any(design.rules.invariants[first:]) or design.budget.populated:  # A move may leave an area empty.
        return None
    return _loss(design, (query for own in drawn[first:] for query in own), "replace")


def _attribute(design: Design, queries: Sequence[Query], attribute: int) -> Loss | None:
    def shows(margin: Margin) -> bool:
        return any(axis.attribute == attribute and len(axis.values) > 1 for axis in margin.axes)

    if any(shows(margin) for level in design.rules.invariants for margin in level.values()):
        return None
    # A sum may be of the very column that the attribute is read from.
    return _loss(design, (query for query in queries if query.amount or shows(query.margin)), "replace")


def _neighbours(design: Design, queries: Sequence[Query]) -> dict[str, Loss | None]:
    if design.budget.response:
        return {"local": _loss(design, queries), "replace": None, "add-remove": None}
    replaced, added = _loss(design, queries, "replace"), _loss(design, queries, "add-remove")
    if design.budget.exact:
        return {"replace": replaced, "add-remove": None, "add-remove-without-invariants": added}
    return {"replace": replaced, "add-remove": added}


def _loss(design: Design, queries: Iterable[Query], neighbours: Neighbours | None = None) -> Loss:
    budget, unit = design.budget, design.budget.contribution
    if neighbours and unit.neighbours != "local":
        unit = replace(unit, neighbours=neighbours)
    return _of(design, sum((budget.cost(query, unit) for query in queries), Fraction()))


def _of(design: Design, cost: Fraction) -> Loss:
    """From an ε if the budget is pure, and otherwise from a ρ."""
    if design.budget.pure:
        return Loss(round_up(cost**2 / 2), round_up(cost))
    return Loss(round_up(cost), round_up(epsilon_for(cost, design.budget.delta)))


def _curve(design: Design, queries: Sequence[Query]) -> list[dict[str, float]]:
    """A pure budget's queries are each ε²/2-zCDP, and the sum of those is often the tighter bound."""
    budget = design.budget
    rho = budget.rho
    if budget.pure:
        rho = sum((budget.cost(query) ** 2 / 2 for query in queries), Fraction())
    curve = []
    for delta in sorted({*_DELTAS, budget.delta}, reverse=True):
        bounds = [epsilon_for(rho, delta)] if delta else []
        if delta >= budget.delta:
            bounds.append(budget.epsilon)
        curve.append({"delta": float(delta), "epsilon": round_up(min(bounds))})
    return curve
