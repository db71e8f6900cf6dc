"""What a run asks of the kernel, as plain data, and the checks that it must pass."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise

import numpy as np

from topdown.common.arrays import Ints
from topdown.common.margins import Margin
from topdown.privacy.accounting import epsilon_for
from topdown.privacy.mechanisms import Exact, Mechanism, Refused, Response
from topdown.privacy.sensitivity import Amount, Member, ProtectedUnit

Draw = str  # Of queries that are drawn together: "measurements", or a key of `Budget.statistics`.
POPULATED = "populated"


@dataclass(frozen=True, eq=False)
class Query:
    """A margin of counts, or of an `amount`, in every area of one level, for `share` of the budget."""

    name: str
    margin: Margin
    share: Fraction
    noise: Mechanism
    amount: Amount | None = None

    @property
    def is_invariant(self) -> bool:
        return isinstance(self.noise, Exact) and self.amount is not None  # `Budget.exact` then states it.


@dataclass(frozen=True, eq=False)
class Budget:
    """The guarantee, which is ρ-zCDP and (ε, δ)-DP at once, and level by level what it is spent on."""

    rho: Fraction
    epsilon: Fraction
    delta: Fraction
    contribution: ProtectedUnit
    invariants: Mapping[str, Mapping[str, Margin]]
    """For the name of every level, from the top, the margins that are published exactly."""
    levels: tuple[tuple[Query, ...], ...]
    statistics: Mapping[Draw, tuple[tuple[Query, ...], ...]] = field(default_factory=dict)
    """Level by level, all else that is drawn, such as sums."""
    populated: tuple[str, ...] = ()
    """The geographies for which it is published exactly which areas have a record."""

    @property
    def exact(self) -> dict[str, list[str]]:
        """All that is disclosed with no noise, by level or overlay."""
        levels = enumerate(self.invariants.items())
        names = {level: [*own, *(q.name for q in self.at(k) if q.is_invariant)] for k, (level, own) in levels}
        exact = {level: own for level, own in names.items() if own}
        return exact | {name: [*exact.get(name, ()), POPULATED] for name in self.populated}

    @property
    def pure(self) -> bool:
        return self.delta == 0

    @property
    def whole(self) -> Fraction:
        """What the shares are shares of."""
        return self.epsilon if self.pure else self.rho

    @property
    def response(self) -> Response | None:
        """How each record is randomised, if this is the local model."""
        return next((q.noise for q in self.levels[-1] if isinstance(q.noise, Response)), None)

    def queries(self, draw: Draw, depth: int) -> tuple[Query, ...]:
        levels = self.levels if draw == "measurements" else self.statistics.get(draw)
        return levels[depth] if levels else ()

    def draws(self, depth: int) -> list[Draw]:
        """Those that a level has a part for. It has one for the counts even if it measures none."""
        return ["measurements", *(draw for draw, levels in self.statistics.items() if levels[depth])]

    def at(self, depth: int) -> Iterator[Query]:
        """All that is drawn at one level."""
        return (query for levels in (self.levels, *self.statistics.values()) for query in levels[depth])

    @property
    def every_query(self) -> list[Query]:
        return [query for depth in range(len(self.levels)) for query in self.at(depth)]

    @property
    def amounts(self) -> dict[Amount, str]:
        """Each amount that is summed, and a name for its table of true sums."""
        amounts = dict.fromkeys(query.amount for query in self.every_query if query.amount)
        return {amount: f"amount{k}" for k, amount in enumerate(amounts)}

    @property
    def shares(self) -> dict[Draw, list[str]]:
        """The share that each draw takes at each level, as exact text."""
        draws = {**self.statistics, "measurements": self.levels}
        return {draw: [str(sum(q.share for q in own)) for own in levels] for draw, levels in draws.items()}

    def cost(self, query: Query, contribution: ProtectedUnit | None = None) -> Fraction:
        """What a query spends of `whole`, or would spend if the neighbours were others."""
        sensitivity = (contribution or self.contribution).sensitivity(query.margin, query.amount)
        return Fraction(0) if query.is_invariant else query.noise.cost(sensitivity, self.pure)


@dataclass(frozen=True, eq=False)
class Partition:
    """One level: each area's parent in the level above, and the batches of areas that are drawn together."""

    parents: Ints
    batches: Sequence[range]


def check_budget(budget: Budget) -> None:
    """Refuse unless the noise that the queries ask for gives the guarantee that the budget declares."""
    if not budget.pure and epsilon_for(budget.rho, budget.delta) > budget.epsilon:
        raise Refused(f"rho {budget.rho} does not give epsilon {budget.epsilon} at delta {budget.delta}")
    if budget.pure and budget.rho < budget.epsilon**2 / 2:
        raise Refused(f"epsilon {budget.epsilon} does not give rho {budget.rho}")
    _check_contribution(budget)
    if (shares := sum(query.share for query in budget.every_query)) > 1:
        raise Refused(f"the shares of the budget sum to {shares}, which is more than 1")
    for query in budget.every_query:
        _check_margin(query)
        if query.noise.parameter < 0 or budget.cost(query) > query.share * budget.whole:
            raise Refused(f"{query.name} has too little noise for its share of the budget, {query.share}")


def check_areas(levels: Sequence[Partition]) -> None:
    """Refuse unless each area is in exactly one batch, and has exactly one parent."""
    for depth, level in enumerate(levels):
        edges = [0, *(batch.stop for batch in level.batches)]
        tiled = [range(start, stop) for start, stop in pairwise(edges) if start < stop]
        if list(level.batches) != tiled or (edges[-1],) != level.parents.shape:
            raise Refused(f"the batches of level {depth} overlap, or leave out an area")
    for depth, (above, level) in enumerate(pairwise(levels), 1):
        in_order = (np.diff(level.parents) >= 0).all()
        if not in_order or level.parents[0] < 0 or level.parents[-1] >= len(above.parents):
            raise Refused(f"the areas of level {depth} do not each lie in one area of the level above")
        if any(len(set(owners)) > 1 for owners in parent_batches(above, level).tolist()):
            raise Refused(f"a batch of level {depth} lies under two batches of the level above")


def parent_batches(above: Partition, level: Partition) -> Ints:
    """For each batch, the batches above that hold the parents of its first and last areas: `(batches, 2)`."""
    ends = level.parents[[[batch[0], batch[-1]] for batch in level.batches]]
    return np.searchsorted([batch.start for batch in above.batches], ends, "right") - 1


def _check_contribution(budget: Budget) -> None:
    unit = budget.contribution
    if unit.records_per_person < 1 or (isinstance(unit, Member) and unit.cap < 1):
        raise Refused(f"nothing bounds what one {unit.protect} adds to the input")
    if unit.neighbours == "local" and unit.record != "person":
        raise Refused("in the local model, a record is one respondent's own")
    if unit.neighbours == "add-remove" and budget.exact:
        raise Refused("an invariant shows whether a person was added")
    if len(budget.invariants) < len(budget.levels) and any(each.is_invariant for each in budget.every_query):
        raise Refused("an exact answer needs the name of its level, so that it can be stated")


def _check_margin(query: Query) -> None:
    """Each value of an attribute must stand at exactly one place of an axis."""
    for axis in query.margin.axes:
        places = range(len(axis.values))
        whole = len(axis.codes) == query.margin.attribute_sizes[axis.attribute]
        if not (whole and all(isinstance(code, int) and code in places for code in axis.codes)):
            raise Refused(f"{query.name} would not count each record exactly once, by {axis.name}")
    if query.amount and query.amount.low >= query.amount.high:
        raise Refused(f"the ends of {query.amount.name} are not in order")
