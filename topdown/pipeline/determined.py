"""Which figures the measurements, the invariants and the ties determine, from public facts alone.

A release has a count for every cell of every area, but a figure that nothing determines is an artefact of
the fit. What is known at a level is known at all above it, by summing. So each entry of a table has a
lowest level at which it is determined, and each area a highest level of whose areas it is a union (for an
only child, its parent's). The figure is determined if the first is at or below the second.

Zeros that hold only in some areas are not counted, so a figure may be called undetermined that they settle.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Ints
from topdown.common.margins import Value
from topdown.common.schema import Schema
from topdown.geography.tree import Geography
from topdown.pipeline.crosstabs import Crosstab, coarsest_axis, finest, implied
from topdown.pipeline.design import Design

NOWHERE = -1
"""The depth of an entry that is determined at no level."""
_FEW_TERMS = 4
"""A query is as good as direct if a figure is the sum of no more of its entries."""

Tied = Mapping[int, Sequence[tuple[int, Crosstab]]]
"""For a tie, by its position, the parts that its source determined, each with its lowest depth here.

A tie that is not listed is determined whole, in the smallest areas.
"""


@dataclass(frozen=True, eq=False)
class Determined:
    design: Design
    geography: Geography
    known: tuple[list[Crosstab], ...]
    """For each level, the finest tables that are known there or below."""
    zeros: list[Crosstab]

    @staticmethod
    def of(design: Design, geography: Geography, tied: Tied | None = None) -> "Determined":
        pipeline, schema = design.pipeline, design.pipeline.cells
        levels = [
            [Crosstab.of_margin(margin) for margin in (*(query.margin for query in queries), *exact.values())]
            for queries, exact in zip(design.budget.levels, design.budget.invariants.values(), strict=True)
        ]
        for number, tie in enumerate(pipeline.ties):
            for depth, part in (tied or {}).get(number, [(-1, Crosstab.of(schema, tie.by))]):
                levels[depth] += [part, part.within(schema, tie.head)]
        zeros = []
        for rule in pipeline.constraints:
            if rule.is_structural_zero:
                zeros.append(Crosstab.of(schema, (), rule.where))
            elif rule.max and rule.max == rule.min and not rule.max.release:
                levels[-1].append(Crosstab.of(schema, (), rule.where))
        known = [finest(levels[-1])]
        for own in reversed(levels[:-1]):
            known.insert(0, finest([*known[0], *own]))
        return Determined(design, geography, tuple(known), zeros)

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
        return Support(self, wanted, tuple(dict.fromkeys([*by, *(where or ())])), areas)

    def depths(self, wanted: Crosstab) -> Ints:
        """The lowest level at which each entry is determined: `(entries,)`, or `(1,)` if that is one."""
        depths, below = np.full(1, NOWHERE), None
        for depth, known in reversed(list(enumerate(self.known))):
            if known != below and depths.min() == NOWHERE:
                depths = np.maximum(depths, np.where(implied(wanted, known, self.zeros), depth, NOWHERE))
            below = known
        return depths

    def supported(self) -> list[tuple[str, list[tuple[str, ...]]]]:
        """For each level, the finest queries and ties that are determined in all its areas, by their axes."""
        pipeline = self.design.pipeline
        measured = (
            tuple(axis.name for axis in q.margin.axes) for own in self.design.budget.levels for q in own
        )
        named = dict.fromkeys([*measured, *pipeline.queries.values(), *(tie.by for tie in pipeline.ties)])
        axes = {Crosstab.of(pipeline.cells, by): by for by in named}
        depths = {table: self.depths(table).min() for table in axes}
        return [
            (level, [axes[each] for each in finest([table for table in axes if depths[table] >= needed])])
            for level in pipeline.levels
            for needed in [self.area_depths(level).max()]
        ]

    def area_depths(self, areas: str | csr_array) -> Ints:
        """For each area, the highest measured level of whose areas it is a union: `(areas,)`."""
        if not isinstance(areas, str):
            return _area_depths(self.geography, areas)
        if areas not in self._named_depths:
            ids, positions = self.geography.areas_of(areas)
            self._named_depths[areas] = _area_depths(self.geography, members_of(positions, len(ids)))
        return self._named_depths[areas]

    @cached_property
    def _named_depths(self) -> dict[str, Ints]:
        return {}


@dataclass(frozen=True, eq=False)
class Support:
    """Which figures of one table, in some areas, are determined."""

    determined: Determined
    wanted: Crosstab
    names: tuple[str, ...]
    """The attributes and recodes that the table uses."""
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
        invariants = list(self.determined.design.budget.invariants.values())[max(self.needed, 0) :]
        given = (Crosstab.of_margin(margin) for level in invariants for margin in level.values())
        return self.needed == NOWHERE or bool(self._tie) or any(each.covers(self.wanted) for each in given)

    def figures(self, rows: slice | Ints = slice(None)) -> Bools:
        """`(areas, entries)`, true where the figure is determined. It may be a read-only view."""
        depths = self._area_depths[rows, None]
        return np.broadcast_to(depths <= self._entry_depths, (len(depths), self.wanted.size))

    @property
    def reason(self) -> str:
        """Why some figures are not determined, as a sentence with no full stop. It is empty if all are."""
        if self.complete:
            return ""
        what = " by ".join(self.names) or "the total"
        where = "at any level" if self._lowest == NOWHERE else f"below the level {self._levels[self._lowest]}"
        if self._tie:
            return f"Tie {self._tie} takes {what} from a release that did not measure it {where}"
        return f"Nothing measures {what} {where}"

    @property
    def remedy(self) -> str:
        """What the pipeline lacks, in the same form."""
        if self.complete:
            return ""
        if self._tie:
            level = self._levels[self.needed]
            return f"Measure it at the level {level} in that release, or tie by fewer attributes"
        return self._measurement(most_terms=math.inf)

    @property
    def direct_measurement(self) -> str:
        """What to change so that the table is measured itself, and not as sums of finer counts."""
        return self._measurement(most_terms=_FEW_TERMS)

    def _measurement(self, most_terms: float) -> str:
        pipeline, level = self.determined.design.pipeline, self._levels[self.needed]
        queries = {name: Crosstab.of(pipeline.cells, by) for name, by in pipeline.queries.items()}
        terms = {name: each.terms(self.wanted) for name, each in queries.items() if each.covers(self.wanted)}
        if terms and min(terms.values()) <= most_terms:
            name = min(terms, key=terms.__getitem__)
            measured = any(query.name == name for query in self.determined.design.budget.levels[self.needed])
            return f"Give the query {name} {'more' if measured else 'a'} weight in privacy.split.{level}"
        by = (
            coarsest_axis(pipeline.cells, [self.wanted], attribute).name for attribute in self.wanted.groups
        )
        weight = f", with a weight in privacy.split.{level}" if pipeline.privacy.split else ""
        return f"Add a query by [{', '.join(by)}]{weight}"

    @property
    def _tie(self) -> int | None:
        """The number of a tie that fixes the table, so that no measurement here could change it."""
        pipeline = self.determined.design.pipeline
        ties = enumerate(pipeline.ties, 1)
        return next((k for k, tie in ties if Crosstab.of(pipeline.cells, tie.by).covers(self.wanted)), None)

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


def members_of(positions: Ints, areas: int) -> csr_array:
    """`(areas, smallest areas)`, from the area in which each smallest area lies, or -1."""
    inside = np.flatnonzero(positions >= 0)
    return csr_array((np.ones(len(inside)), (positions[inside], inside)), shape=(areas, len(positions)))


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
