"""Everything that follows from the pipeline's public sections, worked out and checked once."""

from contextlib import suppress
from functools import cached_property, reduce

import numpy as np

from topdown.common import limits
from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Margin
from topdown.common.schema import Rule
from topdown.geography.batches import BatchedGeography, plan_starts, possible_starts
from topdown.geography.tree import Geography
from topdown.pipeline.budget import allocate
from topdown.pipeline.crosstabs import Crosstab, finest
from topdown.pipeline.default_queries import joint_names
from topdown.pipeline.households import has_exact_members
from topdown.pipeline.model import Pipeline
from topdown.pipeline.rules import Core, Rules, show
from topdown.postprocess.bounds import plan_rows
from topdown.postprocess.estimate.symmetry import find_symmetry
from topdown.postprocess.implications import Implication, find_twins
from topdown.privacy.proposal import Budget, Query

_CHAIN_CELLS = 8
"""A margin with fewer cells than this to an entry gains too little from being rounded with them."""
_DEALT_NUMBERS = 8192
"""Dealing costs an area at least as much as so many numbers do, so its batches are cut that small."""
_AREAS_PER_OPERATOR = 8
"""Smallest areas of like weights share their operators. Batches are sized as if so many did."""
_UPPER_COPIES = 4
"""Above the lowest level, each area is allowed so many arrays the size of its precision matrix."""
_TIED = 8
"""Cuts may tie several families into one batch, if it is so many times under the limit on one family."""


class Design:
    """It is never changed. `symmetry`, `rows`, `chains`, `implications` and `twins` speak of the `core`."""

    def __init__(self, pipeline: Pipeline, budget: Budget, dealt: bool, method_reason: str) -> None:
        """If `dealt`, only the core is fitted, and records are then dealt among the areas.

        `method_reason` says why, or why not, as a clause.
        """
        self.pipeline, self.budget = pipeline, budget
        self.dealt, self.method_reason = dealt, method_reason
        self.rules = rules = Rules(pipeline, budget, dealt)
        self.core = core = rules.core
        _check_core(core)
        rules.check_mendable()
        margins = [core.restrict(pipeline.cells.margin(axes)) for axes in pipeline.queries.values()]
        self.symmetry = find_symmetry(core.schema, margins, rules.emptiable)
        self.rows = plan_rows(rules.allowed, rules.levels)
        self.chains = [_chain(core, own.atoms, budget.levels[depth:]) for depth, own in enumerate(self.rows)]
        self.implications = tuple(
            Implication(
                f"the rule if_any {show(each.if_any)} then_some {show(each.then_some)}",
                core.select(each.if_any),
                core.select(each.then_some),
            )
            for each in pipeline.constraints
            if each.if_any is not None and each.then_some is not None
        )
        self.twins = _twins(self.implications, rules) if self.implications else []
        self._crossing: dict[int, tuple[Margin, ...]] = {}

    @staticmethod
    def of(pipeline: Pipeline, dealt: bool | None = None) -> "Design":
        """Raises a `UserError` for a pipeline whose rules cannot be guaranteed, or that passes a limit.

        `dealt` overrules the choice of method, so that the two can be compared.
        """
        budget = allocate(pipeline)
        if dealt is not None:
            return Design(pipeline, budget, dealt, "it was asked for")
        dealt, reason = _choose_method(pipeline, budget)
        try:
            return Design(pipeline, budget, dealt, reason)
        except UserError as refusal:
            if pipeline.privacy.local or pipeline.cells.size > limits.ENTRIES:
                raise
            with suppress(UserError):
                return Design(pipeline, budget, not dealt, f"the other method cannot serve ({refusal})")
            raise

    @cached_property
    def queries(self) -> dict[str, Crosstab]:
        return {name: Crosstab.of(self.pipeline.cells, by) for name, by in self.pipeline.queries.items()}

    def informed(self, depth: int) -> dict[str, Margin]:
        """The queries that are measured at a level or below it, by name."""
        return {query.name: query.margin for level in reversed(self.budget.levels[depth:]) for query in level}

    def fixed(self, depth: int) -> list[Crosstab]:
        """The tables that invariants and ties give in every area of a level, whatever is measured."""
        return [*map(Crosstab.of_margin, self.rules.invariants_from(depth)), *self.pipeline.tied_tables]

    def crossing(self, depth: int) -> tuple[Margin, ...]:
        """The finest margins that a level knows, if the whole table is fitted and they or ties cross."""
        if not self.dealt and depth not in self._crossing:
            joints, exact = joint_names(self.pipeline), self.rules.invariants_from(depth)
            measured = [margin for name, margin in self.informed(depth).items() if name not in joints]
            tables = {Crosstab.of_margin(margin): margin for margin in measured + exact}
            cross = len(finest([*tables, *self.fixed(depth)])) > 1
            self._crossing[depth] = tuple(tables[table] for table in finest(list(tables))) if cross else ()
        return self._crossing.get(depth, ())

    def joint(self, depth: int) -> int | None:
        """The position of the joint query among a level's queries, if it has one."""
        names, joint = [query.name for query in self.budget.levels[depth]], joint_names(self.pipeline)[depth]
        return names.index(joint) if joint in names and self.crossing(depth) else None

    @cached_property
    def dependent_depths(self) -> list[int]:
        """The measured levels that can learn some query only from the levels below them.

        Under `classic` these use their children's estimates too. A parent's table binds its children, so a
        guess there would overrule what they measured.
        """
        depths = []
        for depth, queries in enumerate(self.budget.levels):
            own = [*(Crosstab.of_margin(query.margin) for query in queries), *self.fixed(depth)]
            below = map(Crosstab.of_margin, self.informed(depth + 1).values())
            if queries and not all(query.is_given_by(own) for query in below):
                depths.append(depth)
        return depths

    @property
    def columns(self) -> list[str]:
        """The numeric geography columns that post-processing uses."""
        size = self.pipeline.geography.size
        return list(dict.fromkeys([*self.pipeline.bound_columns, *([size] if size else [])]))

    def batched(self, geography: Geography) -> BatchedGeography:
        """The geography in batches. Raises a `UserError` if this design cannot be run on it."""
        self._check_cuts()
        self._check_determined(geography)
        answers = sum(query.size for query in self.queries.values())
        # In the local model an area's weights depend on its total, so it has operators of its own.
        sharing = 1 if self.pipeline.privacy.local else _AREAS_PER_OPERATOR
        fitted = max(self.core.schema.size, int(np.prod(self.symmetry.shape)) // sharing)
        self._check_families(geography, fitted, answers)
        numbers = [max(answers, fitted)]
        if self.dealt:  # It keeps its answers in floats, and a grid has fewer of them than the cubes above.
            lowest = sum(query.margin.size for query in self.budget.levels[-1])
            numbers = [2 * max(own, fitted, _DEALT_NUMBERS) for own in (answers, lowest)]
        starts = plan_starts(geography, *numbers)
        return BatchedGeography(geography, starts, self.columns)

    def _check_cuts(self) -> None:
        """Under another cut, an area's pieces have different parents, so no statistic can gather them."""
        pipeline, levels = self.pipeline, self.pipeline.levels
        cuts = sorted(pipeline.geography.layout, key=lambda each: levels.index(each.name))
        key = "geography.align" if pipeline.geography.align else "geography.cuts"
        lowest_statistic = max((each.depth(levels) for each in pipeline.statistics), default=-1)
        for each in (each for each in cuts if not each.further):
            if has_exact_members(pipeline, each.level) or self.rules.invariants[levels.index(each.level)]:
                raise UserError(
                    f"{key} cuts {each.level} into pieces, so invariants.{each.level} cannot be guaranteed; "
                    "declare them at another level, or do not align"
                )
            if each is not cuts[0] and levels.index(each.level) <= lowest_statistic:
                raise UserError(
                    f"{key}: {each.level} has sums or medians, so it cannot be cut under another cut"
                )

    def _check_determined(self, geography: Geography) -> None:
        """Sums of children determine an unmeasured level. The lowest measured level must have none."""
        for depth, level in reversed(list(enumerate(geography.levels))):
            exact_sizes = [rule.size for rule in self.rules.levels[depth] if rule.exact]
            if self.budget.levels[depth] or self.pipeline.cells.size in exact_sizes:
                return
            if depth == 0 or len(level) > len(geography.levels[depth - 1]):
                raise UserError(
                    f"privacy.split.{level.name}: the weight is 0, but nothing else determines that level's "
                    "tables; give it a positive weight, or remove the level"
                )

    def _check_families(self, geography: Geography, fitted: int, answers: int) -> None:
        blocks, possible = int(np.prod(self.symmetry.shape)), possible_starts(geography)
        for depth, level in enumerate(geography.levels[1:], 1):
            informed = sum(margin.size for margin in self.informed(depth).values())
            numbers = max(fitted, informed if self.dealt else answers)
            copies = 1 if level is geography.levels[-1] else _UPPER_COPIES
            most = limits.FAMILY // (numbers + blocks * copies)
            sizes = np.bincount(level.parents)
            if sizes.max() > most:
                parent = geography.levels[depth - 1]
                raise UserError(
                    f"{parent.name} {parent.ids[int(sizes.argmax())]} has {sizes.max():,} children; with "
                    f"this schema and these queries the limit is {most:,}. Add a level in between"
                )
            if np.diff(possible[depth], append=len(level)).max() > (tied := max(sizes.max(), most // _TIED)):
                raise UserError(
                    f"the cuts tie more than {tied:,} areas of {level.name} together; cut lower levels"
                )


def _choose_method(pipeline: Pipeline, budget: Budget) -> tuple[bool, str]:
    """Whether to deal records, and why."""
    cells = pipeline.cells.size
    largest = max((query.margin.size for level in budget.levels for query in level), default=1)
    if pipeline.privacy.local:
        if cells > limits.ENTRIES:
            raise UserError(
                f"privacy.neighbours: local has each respondent report one of the schema's {cells:,} cells; "
                f"the limit is {limits.ENTRIES:,}"
            )
        return False, "each respondent reports a cell of the whole table"
    if pipeline.dealt:
        return True, "the constraints tell apart too many kinds of cell for the largest family of areas"
    lowest = next((level for level in reversed(budget.levels) if level), ())
    if pipeline.cells.has_idle_leaves(max((query.margin.size for query in lowest), default=1)):
        return True, "the smallest areas are not measured by the leaves of a large code tree"
    if cells <= limits.DENSE_CELLS:
        return False, f"the whole table has only {cells:,} cells"
    if cells > limits.ENTRIES:
        return True, f"the whole table has {cells:,} cells, and at most {limits.ENTRIES:,} can be fitted"
    if limits.is_fitted_whole(cells, largest):
        return False, f"a query of {largest:,} entries measures the table's {cells:,} cells in detail"
    return True, f"the whole table has {cells:,} cells, but the largest query has only {largest:,} entries"


def _check_core(core: Core) -> None:
    if core.schema.size > limits.ENTRIES:
        names = ", ".join(axis.name for axis in core.margin.axes)
        raise UserError(
            f"the invariants, ties, bounds and if_any rules cannot be guaranteed together: by {names} they "
            f"tell apart {core.schema.size:,} cells, and the limit is {limits.ENTRIES:,}. Drop some of "
            "them, or state them on coarser recodes"
        )


def _chain(core: Core, atoms: Ints, levels: tuple[tuple[Query, ...], ...]) -> Ints:
    """The nested margins `(margins, cells)` that are rounded with the cells: the total, then the most
    precise queries that nest, each cut by the atoms of the bounds.

    `levels` has the queries of a level and of those below it. Cells that none of them tells apart are
    rounded together, since the fit shares a whole count among them in arbitrary fractions.
    """
    if len(atoms) == 1:
        return np.zeros((1, 1), np.int64)
    margins = {query.name: query.margin for level in levels for query in level}
    told_apart = reduce(_common, (core.restrict(margin).index for margin in margins.values()), atoms)
    chain = [np.zeros(len(atoms), np.int64), atoms]
    if told_apart.max() + 1 < len(atoms):
        chain.append(told_apart)
    for query in sorted(levels[0], key=lambda query: query.noise.parameter):
        entries = _common(atoms, core.restrict(query.margin).index)
        nested = all(_common(entries, other).max() == max(entries.max(), other.max()) for other in chain)
        if nested and (entries.max() + 1) * _CHAIN_CELLS <= len(atoms):
            chain.append(entries)
    by_size = {member.max(): member for member in chain}  # Nested partitions of one size are the same.
    return np.array([by_size[size] for size in sorted(by_size)])


def _common(first: Ints, second: Ints) -> Ints:
    """The common refinement of two partitions of the cells, numbered from zero."""
    return np.unique(first * (second.max() + 2) + second, return_inverse=True)[1]


def _twins(implications: tuple[Implication, ...], rules: Rules) -> list[Ints]:
    """An if_any rule is safe if a record can always move to a twin, or if exact counts decide it."""
    twins = find_twins(implications, rules.marks, rules.allowed)
    deepest = max((depth for depth, level in enumerate(rules.levels) if level), default=0)
    can_be_decided = len(implications) == 1 or deepest == len(rules.levels) - 1
    for each, twin in zip(implications, twins, strict=True):
        stuck = each.if_any & ~each.then_some & rules.allowed & (twin < 0)
        decided = can_be_decided and any(decides(rule, each) for rule in rules.levels[deepest])
        if stuck.any() and not decided:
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
