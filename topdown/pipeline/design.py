"""Everything that follows from the pipeline's public sections, worked out and checked once."""

from dataclasses import dataclass

import numpy as np

from topdown.common import limits
from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError
from topdown.common.schema import Rule
from topdown.geography.batches import BatchedGeography, plan_starts
from topdown.geography.tree import Geography
from topdown.pipeline.budget import allocate
from topdown.pipeline.model import Pipeline
from topdown.pipeline.rules import Rules, show
from topdown.postprocess.bounds import Rows, plan_rows
from topdown.postprocess.estimate.symmetry import Symmetry, find_symmetry
from topdown.postprocess.implications import Implication, find_twins
from topdown.privacy.proposal import Budget, Query

_CHAIN_CELLS = 8
"""A margin with fewer cells than this to an entry gains too little from being rounded with them."""


@dataclass(frozen=True, eq=False)
class Design:
    pipeline: Pipeline
    budget: Budget
    rules: Rules
    symmetry: Symmetry
    rows: tuple[Rows, ...]
    chains: tuple[Ints, ...]
    """For each level, the nested margins that are rounded with the cells: `(margins, cells)`."""
    implications: tuple[Implication, ...]
    twins: list[Ints]

    @staticmethod
    def of(pipeline: Pipeline) -> "Design":
        """Raises a `UserError` for a pipeline whose rules cannot be guaranteed, or that passes a limit."""
        schema, budget, rules = pipeline.cells, allocate(pipeline), Rules(pipeline)
        margins = [schema.margin(axes) for axes in pipeline.queries.values()]
        symmetry = find_symmetry(schema, margins, rules.emptiable)
        rows = plan_rows(rules.allowed, rules.levels)
        chains = tuple(_chain(own.atoms, queries) for own, queries in zip(rows, budget.levels, strict=True))
        implications = tuple(
            Implication(
                f"the rule if_any {show(each.if_any)} then_some {show(each.then_some)}",
                schema.select(each.if_any),
                schema.select(each.then_some),
            )
            for each in pipeline.constraints
            if each.if_any is not None and each.then_some is not None
        )
        twins = _twins(implications, rules)
        return Design(pipeline, budget, rules, symmetry, rows, chains, implications, twins)

    @property
    def columns(self) -> list[str]:
        """The numeric geography columns that post-processing uses."""
        size = self.pipeline.geography.size
        return list(dict.fromkeys([*self.pipeline.bound_columns, *([size] if size else [])]))

    def batched(self, geography: Geography) -> BatchedGeography:
        """The geography in batches. Raises a `UserError` if this design cannot be run on it."""
        schema = self.pipeline.cells
        self._check_aligned()
        self._check_determined(geography)
        answers = sum(schema.margin(axes).size for axes in self.pipeline.queries.values())
        # Smallest areas share their operators, unless their weights depend on their totals.
        sharing = 1 if self.pipeline.privacy.local else 8
        numbers = max(answers, schema.size, int(np.prod(self.symmetry.shape)) // sharing)
        self._check_families(geography, numbers)
        return BatchedGeography(geography, plan_starts(geography, numbers), self.columns)

    def _check_aligned(self) -> None:
        if self.pipeline.geography.align and self.rules.invariants[-2]:
            level = self.pipeline.levels[-2]
            raise UserError(
                f"geography.align cuts {level} into pieces, so invariants.{level} cannot be guaranteed; "
                "declare them at another level, or do not align"
            )

    def _check_determined(self, geography: Geography) -> None:
        """Sums of children determine an unmeasured level. The lowest measured level must have none."""
        for depth in reversed(range(len(geography.levels))):
            fixed = any(
                rule.exact and rule.size == self.pipeline.cells.size for rule in self.rules.levels[depth]
            )
            if self.budget.levels[depth] or fixed:
                return
            level = geography.levels[depth]
            if depth == 0 or len(level) > len(geography.levels[depth - 1]):
                raise UserError(
                    f"privacy.split.{level.name}: the weight is 0, but nothing else determines that level's "
                    "tables; give it a positive weight, or remove the level"
                )

    def _check_families(self, geography: Geography, numbers: int) -> None:
        blocks = int(np.prod(self.symmetry.shape))
        for depth, level in enumerate(geography.levels[1:], 1):
            most = limits.FAMILY // (numbers + blocks * (1 if depth == len(geography.levels) - 1 else 4))
            sizes = np.bincount(level.parents)
            if sizes.max() > most:
                parent = geography.levels[depth - 1]
                raise UserError(
                    f"{parent.name} {parent.ids[int(sizes.argmax())]} has {sizes.max():,} children; with "
                    f"this schema and these queries the limit is {most:,}. Add a level in between"
                )


def _chain(atoms: Ints, queries: tuple[Query, ...]) -> Ints:
    """The total, then the most precise queries that nest, each cut by the atoms of the bounds."""
    chain = [np.zeros(len(atoms), np.int64), atoms]
    for query in sorted(queries, key=lambda query: query.noise.parameter):
        entries = _common(atoms, query.margin.index)
        nested = all(_common(entries, other).max() == max(entries.max(), other.max()) for other in chain)
        if nested and (entries.max() + 1) * _CHAIN_CELLS <= len(atoms):
            chain.append(entries)
    return np.array([member for _, member in sorted({member.max(): member for member in chain}.items())])


def _common(first: Ints, second: Ints) -> Ints:
    """The common refinement of two partitions of the cells, numbered from zero."""
    return np.unique(first * (second.max() + 2) + second, return_inverse=True)[1]


def _twins(implications: tuple[Implication, ...], rules: Rules) -> list[Ints]:
    """An if_any rule is safe if a record can always move to a twin, or if exact counts decide it."""
    marks = np.zeros(len(rules.allowed), np.int64)
    for rule in (rule for level in rules.levels for rule in level if implications):
        marks = _common(marks, rule.sets)
    twins = find_twins(implications, marks, rules.allowed)
    deepest = max((depth for depth, level in enumerate(rules.levels) if level), default=0)
    can_be_decided = len(implications) == 1 or deepest == len(rules.levels) - 1
    for each, twin in zip(implications, twins, strict=True):
        stuck = each.if_any & ~each.then_some & rules.allowed & (twin < 0)
        if stuck.any() and not (
            can_be_decided and any(decides(rule, each) for rule in rules.levels[deepest])
        ):
            raise UserError(
                f"constraints: {each.name} cannot be guaranteed: some records could not move from its "
                "if_any to its then_some without changing a bound, an invariant or another such rule"
            )
    return twins


def decides(rule: Rule, implication: Implication) -> bool:
    """Whether the rule's exact counts show if an area obeys the implication."""

    def is_union(cells: Bools) -> bool:
        return not np.isin(rule.sets[cells], rule.sets[~cells]).any()

    return rule.exact and is_union(implication.if_any) and is_union(implication.then_some)
