"""Which figures the measurements, the invariants and the ties determine, from public facts alone.

A release has a count for every cell of every area, but a figure that nothing determines is an artefact of
the fit. What is known at a level is known at all above it, by summing. So each entry of a table has a
lowest level at which it is determined, and each area a highest level of whose areas it is a union (for an
only child, its parent's). The figure is determined if the first is at or below the second.

Counts that are held to a guess overrule the measurements: no count is negative, so the fit cannot keep the
error to the guessed margin. Below the lowest level at which all such counts are real, only exact rules count.

Zeros that hold only in some areas are not counted, so a figure may be called undetermined that they settle.
Declared tables that a release would not support are found here too, before any budget is spent.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Value
from topdown.common.schema import Schema
from topdown.geography.tree import Geography, members_of
from topdown.pipeline.crosstabs import Crosstab, coarsest_axis, finest, implied
from topdown.pipeline.default_queries import joint_names
from topdown.pipeline.design import Design
from topdown.pipeline.moments import CLIPPED_MEAN, MANY_TERMS, variance_of

NOWHERE = -1
"""The depth of an entry that is determined at no level."""
_FEW_TERMS = 4
"""A query is as good as direct if a figure is the sum of no more of its entries."""
_NOTABLE_BIAS = 20
"""In records. A smaller bias is like the noise that a reader expects."""

Tied = Mapping[int, Sequence[tuple[int, Crosstab]]]
"""For a tie or a bound, by its position among the borrowed counts, the parts that its source determined,
each with its lowest depth here. One that is not listed is determined whole, in the smallest areas."""


class Guess(NamedTuple):
    """Counts that nothing measured, and to which the fit was held in the levels below `depth`."""

    depth: int
    cause: str
    remedy: str


@dataclass(frozen=True, eq=False)
class Determined:
    design: Design
    geography: Geography
    measured: Sequence[list[Crosstab]]
    """For each level, the measurements that count there."""
    tied: Tied
    guess: Guess | None
    """The one that reaches highest."""
    _table_depths: dict[object, Ints] = field(default_factory=dict)
    _named_depths: dict[str, Ints] = field(default_factory=dict)

    @staticmethod
    def of(
        design: Design, geography: Geography, tied: Tied | None = None, unpooled: int | None = None
    ) -> "Determined":
        """`unpooled` is the depth of a level that was fitted without the measurements that it depends on."""
        joints = joint_names(design.pipeline)
        measured = [
            [Crosstab.of_margin(query.margin) for query in level if query.name not in joints]
            for level in design.budget.levels
        ]
        guesses = _borrowed_guesses(design, tied or {})
        if unpooled is not None:
            level, total = design.pipeline.levels[unpooled], Crosstab.of(design.pipeline.cells)
            # Totals were fitted first, so they are unharmed.
            measured[unpooled + 1 :] = [[total] if own else [] for own in measured[unpooled + 1 :]]
        if guess := min(guesses, default=None):
            for depth in reversed(range(guess.depth + 1, len(measured))):
                overruled, measured[depth] = measured[depth], []
                if depth:  # They still inform the levels above.
                    measured[depth - 1] += overruled
        elif unpooled is not None:
            cause = f"The estimator classic guessed what the level {level} did not measure"
            guess = Guess(unpooled, cause, "Run it again with --measurements, at no cost in budget")
        return Determined(design, geography, measured, tied or {}, guess)

    @staticmethod
    def by_rules(
        design: Design, geography: Geography, tied: Tied | None = None, guess: Guess | None = None
    ) -> "Determined":
        """What would be determined if nothing were measured."""
        return Determined(design, geography, [[] for _ in design.budget.levels], tied or {}, guess)

    @cached_property
    def known(self) -> list[list[Crosstab]]:
        """For each level, the finest tables that are known there or below."""
        pipeline, schema = self.design.pipeline, self.design.pipeline.cells
        levels = [
            [*own, *map(Crosstab.of_margin, exact.values())]
            for own, exact in zip(self.measured, self.design.rules.invariants, strict=True)
        ]
        for number, tie in enumerate(pipeline.ties):
            for depth, part in self.tied.get(number, [(-1, Crosstab.of(schema, tie.by))]):
                levels[depth] += tie.fixes(schema, part)
        for rule in pipeline.constraints:
            if rule.max and rule.max == rule.min and not rule.max.release:
                levels[-1].append(Crosstab.of(schema, (), rule.where))
        known = [finest(levels[-1])]
        for own in reversed(levels[:-1]):
            known.insert(0, finest([*known[0], *own]))
        return known

    @cached_property
    def zeros(self) -> list[Crosstab]:
        schema, constraints = self.design.pipeline.cells, self.design.pipeline.constraints
        return [Crosstab.of(schema, (), each.where) for each in constraints if each.is_structural_zero]

    @cached_property
    def without_guesses(self) -> "Determined":
        """What would be determined if all that the fit was held to had been measured."""
        return Determined.of(self.design, self.geography)

    def support(
        self,
        by: Sequence[str],
        where: Mapping[str, Sequence[Value]] | None,
        areas: str | csr_array,
        schema: Schema | None = None,
    ) -> "Support":
        """What is determined of a table in a level, an overlay or groups `(groups, smallest areas)`.

        `schema` is the pipeline's with further recodes.
        """
        wanted = Crosstab.of(schema or self.design.pipeline.cells, by, where)
        return Support(self, wanted, " by ".join(dict.fromkeys([*by, *(where or ())])) or "the total", areas)

    def depths(self, wanted: Crosstab) -> Ints:
        """The lowest level at which each entry is determined: `(entries,)`, or `(1,)` if that is one."""
        key = tuple((a, wanted.sizes[a], tuple(own.tolist())) for a, own in wanted.groups.items())
        if key not in self._table_depths:  # Cubes share most of their subtotals.
            depths, below = np.full(1, NOWHERE), None
            for depth, known in reversed(list(enumerate(self.known))):
                if known != below and depths.min() == NOWHERE:
                    depths = np.maximum(depths, np.where(implied(wanted, known, self.zeros), depth, NOWHERE))
                below = known
            self._table_depths[key] = depths
        return self._table_depths[key]

    def supported(self) -> list[tuple[str, list[tuple[str, ...]]]]:
        """For each level, the finest queries and ties that are determined in all its areas, by their axes."""
        pipeline = self.design.pipeline
        margins = (query.margin for level in self.design.budget.levels for query in level)
        measured = (tuple(axis.name for axis in margin.axes) for margin in margins)
        named = dict.fromkeys([*measured, *pipeline.queries.values(), *(tie.by for tie in pipeline.ties)])
        axes = {Crosstab.of(pipeline.cells, by): by for by in named}
        depths = {table: self.depths(table).min() for table in axes}
        supported = []
        for level in pipeline.geography.levels:
            needed = self.area_depths(level).max()
            tables = finest([table for table in axes if depths[table] >= needed])
            supported.append((level, [axes[table] for table in tables]))
        return supported

    def area_depths(self, areas: str | csr_array) -> Ints:
        """For each area, the highest measured level of whose areas it is a union: `(areas,)`."""
        if not isinstance(areas, str):
            return _area_depths(self.geography, areas)
        if areas not in self._named_depths:
            ids, positions = self.geography.areas_of(areas)
            self._named_depths[areas] = _area_depths(self.geography, members_of(positions, len(ids)))
        return self._named_depths[areas]


@dataclass(frozen=True, eq=False)
class Support:
    """Which figures of one table, in some areas, are determined."""

    determined: Determined
    wanted: Crosstab
    what: str
    """The table in words, by the attributes and recodes that it uses."""
    areas: str | csr_array

    @cached_property
    def complete(self) -> bool:
        levels = self._levels
        own = levels.index(self.areas) if isinstance(self.areas, str) and self.areas in levels else None
        # The first test spares a pass over the geography.
        return self._lowest >= (len(levels) - 1 if own is None else own) or self._lowest >= self.needed

    @cached_property
    def needed(self) -> int:
        """The depth of the level at which the table would have to be known."""
        return int(self._area_depths.max(initial=NOWHERE))

    @property
    def exact(self) -> bool:
        """Whether an invariant or a tie gives the table, so that measuring it would change nothing."""
        fixed = self.determined.design.fixed(max(self.needed, 0))
        return self.needed == NOWHERE or self.wanted.is_given_by(fixed)

    @cached_property
    def overruled_by(self) -> Guess | None:
        """The guess, if it is why some figures are not determined."""
        if self.complete or not self.determined.guess:
            return None
        otherwise = replace(self, determined=self.determined.without_guesses)
        return self.determined.guess if otherwise.complete else None

    def figures(self, rows: slice | Ints = slice(None)) -> Bools:
        """`(areas, entries)`, true where the figure is determined. It may be a read-only view."""
        depths = self._area_depths[rows, None]
        return np.broadcast_to(depths <= self._entry_depths, (len(depths), self.wanted.size))

    @property
    def reason(self) -> str:
        """Why some figures are not determined, as a sentence with no full stop. It is empty if all are."""
        if self.complete:
            return ""
        where = _below(self._levels, self._lowest)
        if self._tie:
            return f"Tie {self._tie} takes {self.what} from a release that did not measure it {where}"
        return self.overruled_by.cause if self.overruled_by else f"Nothing measures {self.what} {where}"

    @property
    def remedy(self) -> str:
        """What the pipeline lacks, in the same form."""
        if self.complete:
            return ""
        if self._tie:
            level = self._levels[self.needed]
            return f"Measure it at the level {level} in that release, or tie by fewer attributes"
        return self.overruled_by.remedy if self.overruled_by else self.measurement(most_terms=math.inf)

    def measurement(self, most_terms: float) -> str:
        """What to change so that each figure is measured as a sum of no more than so many counts."""
        design, level = self.determined.design, self._levels[self.needed]
        joints, schema = joint_names(design.pipeline), design.pipeline.cells
        terms = {name: terms for name, terms in self.terms.items() if name not in joints}
        if terms and min(terms.values()) <= most_terms:
            name = min(terms, key=terms.__getitem__)
            measured = any(query.name == name for query in design.budget.levels[self.needed])
            return f"Give the query {name} {'more' if measured else 'a'} weight in privacy.split.{level}"
        by = (coarsest_axis(schema, [self.wanted], attribute).name for attribute in self.wanted.groups)
        weight = f", with a weight in privacy.split.{level}" if design.pipeline.privacy.split else ""
        return f"Add a query by [{', '.join(by)}]{weight}"

    @property
    def terms(self) -> dict[str, float]:
        """For each query of which the table is a margin, how many of its entries make one figure."""
        queries = self.determined.design.queries.items()
        return {name: query.terms(self.wanted) for name, query in queries if query.covers(self.wanted)}

    @property
    def _tie(self) -> int | None:
        """The number of a tie that fixes the table, so that no measurement here could change it."""
        pipeline = self.determined.design.pipeline
        ties = enumerate(pipeline.ties, 1)
        return next((k for k, tie in ties if self.wanted.is_given_by(tie.fixes(pipeline.cells))), None)

    @property
    def _levels(self) -> list[str]:
        return self.determined.design.pipeline.levels

    @property
    def _lowest(self) -> int:
        return int(self._entry_depths.min())

    @cached_property
    def _entry_depths(self) -> Ints:
        return self.determined.depths(self.wanted)

    @cached_property
    def _area_depths(self) -> Ints:
        return self.determined.area_depths(self.areas)


def _borrowed_guesses(design: Design, tied: Tied) -> list[Guess]:
    """The ties and bounds whose sources did not determine them in the smallest areas."""
    guesses, levels = [], design.pipeline.levels
    for number, parts in tied.items():
        borrowed = design.rules.borrowed[number]
        whole = Crosstab.of(design.pipeline.cells, borrowed.by)
        depth = max((depth for depth, part in parts if part.covers(whole)), default=NOWHERE)
        if depth < len(levels) - 1:
            what = " by ".join(dict.fromkeys([*borrowed.by, *borrowed.weighed_by])) or "the total"
            cause = (
                f"The measurements are overruled by {borrowed.name}, which takes {what} from a release that "
                f"did not measure it {_below(levels, depth)}"
            )
            remedy = f"Measure that at the level {levels[-1]} in that release, or take less from it"
            guesses.append(Guess(depth, cause, remedy))
    return guesses


def _below(levels: Sequence[str], depth: int) -> str:
    return "at any level" if depth == NOWHERE else f"below the level {levels[depth]}"


def _area_depths(geography: Geography, members: csr_array) -> Ints:
    depths = np.full(members.shape[0], len(geography.levels) - 1)
    held, sizes = members.astype(np.float64), np.ones(members.shape[1])
    for depth in reversed(range(len(geography.levels) - 1)):
        parents = geography.levels[depth + 1].parents
        held = held @ members_of(parents, len(geography.levels[depth])).T
        sizes = np.bincount(parents, sizes).astype(np.float64)
        parts = held.tocoo()
        partial = np.bincount(parts.row[parts.data < sizes[parts.col]], minlength=len(depths))
        depths[partial == 0] = depth
    return depths


class _ClippedSum(NamedTuple):
    """A table's figure as the sum of `terms` entries of a query, and its bias if those are all empty."""

    bias: float
    terms: float
    query: str


def table_warnings(determined: Determined) -> list[str]:
    """Sentences with no last full stop, on tables that are not determined or that clipping will swamp."""
    warnings = []
    for name, supports in _declared(determined).items():
        if lacking := {place: support for place, support in supports.items() if not support.complete}:
            lowest = max(lacking.values(), key=lambda support: support.needed)
            warnings.append(
                f"The table {name} is not determined for {', '.join(lacking)}, so exports will leave figures "
                f"of it empty. {lowest.reason}. {lowest.remedy}"
            )
        warnings += swamped(name, supports)
    return warnings


def refuse_wrong_tables(determined: Determined) -> None:
    """Raise a `UserError` for a table that a guess would overrule, or that clipping would swamp.

    One that nothing measures is only left empty, so it is not refused.
    """
    for name, supports in _declared(determined).items():
        for support in supports.values():
            _refuse_overruled(f"tables.{name}", support)
        for problem in swamped(name, supports):
            raise UserError(f"tables.{name}: {problem}")
    design = determined.design
    if determined.guess and not design.pipeline.tables:  # Then the queries say what is wanted.
        for level, queries in zip(design.pipeline.levels, design.budget.levels, strict=True):
            for query in queries:
                by = [axis.name for axis in query.margin.axes]
                _refuse_overruled(f"queries.{query.name}", determined.support(by, None, level))


def _declared(determined: Determined) -> dict[str, dict[str, Support]]:
    """Each table's support in each of its geographies."""
    pipeline, supports = determined.design.pipeline, {}
    for name, table in pipeline.tables.items():
        places = [each for each in pipeline.geographies if each in (table.geographies or [each])]
        supports[name] = {place: determined.support(table.by, table.where, place) for place in places}
    return supports


def _refuse_overruled(key: str, support: Support) -> None:
    if support.overruled_by:
        problem = f"its figures for {support.areas} would be guesses"
        raise UserError(f"{key}: {problem}. {support.reason}. {support.remedy}")


def swamped(name: str, supports: dict[str, Support], advise: bool = True) -> Iterator[str]:
    """A warning for a table in those of these places where it is determined. Readers need no advice."""
    sums = {place: found for place, support in supports.items() if (found := _least_biased(support))}
    bad = [place for place, each in sums.items() if each.terms >= MANY_TERMS and each.bias >= _NOTABLE_BIAS]
    if bad:
        worst = sums[bad[0]]  # The highest. In small areas, their parents' counts limit the bias.
        lowest = max((supports[place] for place in bad), key=lambda support: support.needed)
        warning = (
            f"Small figures of the table {name} may be far too large for {', '.join(bad)}, and large ones "
            f"too small. Each is best measured as a sum of {worst.terms:,.0f} counts of the query "
            f"{worst.query}. No count is published below zero, so empty ones can add up to about "
            f"{worst.bias:,.0f} to a figure for {bad[0]}"
        )
        yield f"{warning}. {lowest.measurement(_FEW_TERMS)}" if advise else warning


def _least_biased(support: Support) -> _ClippedSum | None:
    """None if the table is the total, which is never rare, is known exactly, or is no one query's margin."""
    design, areas = support.determined.design, list(map(len, support.determined.geography.levels))
    is_total = Crosstab.of(design.pipeline.cells).covers(support.wanted)
    if design.pipeline.privacy.local or not support.complete or support.exact or is_total:
        return None
    # Of each query's entry in an average area, from its own measurement and those of its descendants.
    precisions: dict[str, float] = defaultdict(float)
    for depth in range(support.needed, len(areas)):
        descendants = areas[depth] / areas[support.needed]
        for query in design.budget.levels[depth]:
            precisions[query.name] += 1 / (descendants * max(variance_of(query.noise), 1e-12))
    sums = (
        _ClippedSum(CLIPPED_MEAN * terms / math.sqrt(precisions[name]), terms, name)
        for name, terms in support.terms.items()
        if name in precisions
    )
    return min(sums, default=None)


def refuse_unfit_statistics(design: Design, geography: Geography, known: Determined | None = None) -> None:
    """Before the draw. `known` also says what the sources of ties left undetermined."""
    for kind in design.pipeline.kinds:
        kind.refuse_unfit(design, geography, known)
