"""The downward pass: split each parent's integer table among its children.

A family is fitted by least squares and then rounded. Each of those has a way out that cannot fail. The
manifest counts how often one was taken, and `explain` says what that means for the release.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.errors import CheckError
from topdown.common.margins import Margin
from topdown.common.schema import Bounds
from topdown.geography.batches import Areas
from topdown.postprocess.bounds import Rows
from topdown.postprocess.estimate.observed import Observed
from topdown.postprocess.estimate.symmetry import Symmetry
from topdown.postprocess.estimate.upward import Merged
from topdown.postprocess.family import Constraints, Objective, Region, each_family
from topdown.postprocess.fit import native
from topdown.postprocess.fit.evidence import Evidence
from topdown.postprocess.implications import Implication, move_to_twins, obey, swap_for_needs
from topdown.postprocess.round import repair
from topdown.postprocess.round.rounding import FittedFamily, round_table, round_tables

_SLACK = 0.01
"""How far a fitted total may move while the cells are fitted, which absorbs the solver's tolerance."""
_TIGHTENINGS = 20
"""How often a family is solved again with rows that it broke. Rounding meets any that are left."""
_CVXPY_COUNTS = 5_000
"""The largest table that cvxpy takes over from the native solver. Its work cannot be bounded otherwise."""


@dataclass(frozen=True, eq=False)
class Fitting:
    """One batch in the downward pass, as an estimator is given it. Its cells are those of the core."""

    areas: Areas
    known: Observed | Merged
    """The smallest areas' own measurements, or the others' estimates from their subtrees."""
    bounds: Bounds
    parents: Counts | None
    """The tables of the areas' parents, numbered as `areas.families`. The top level has none."""
    size_hints: Floats
    """`(areas,)`: the public column `geography.size`, or 0 where there is none."""
    queries: tuple[Margin, ...]
    """Those that are measured at the level or below it."""
    lowest_ruled: int
    """The depth of the lowest level that has a rule."""
    symmetry: Symmetry
    rows: Rows
    chain: Ints
    """From `number_chain`."""
    implications: tuple[Implication, ...]
    twins: Sequence[Ints]
    solver: str
    events: Counter[str] = field(default_factory=Counter)
    """The families that needed more than the usual path."""

    def evidence(self) -> Evidence:
        """All that was measured in each area's subtree."""
        if isinstance(self.known, Observed):
            return Evidence.measured(self.symmetry, self.known)
        return Evidence.estimated(self.symmetry, self.known.mean, self.known.precision)

    def fit(self, evidence: Evidence) -> Counts:
        """The whole-number tables nearest to the evidence that add up to the parents and meet the rules."""
        if (fixed := self.rows.only_tables(self.bounds)) is not None:
            return fixed
        counts = self._split(evidence, self._provided(evidence, self.parents) if self.parents else None)
        if self.areas.batch.children:
            return counts
        return move_to_twins(counts, len(self.areas), self.implications, self.twins)

    def _split(self, evidence: Evidence, parents: Counts | None) -> Counts:
        tables, fitted, pending = {}, [], []
        allowed = np.flatnonzero(self.rows.allowed)
        for children, constraints in each_family(
            self.rows, self.bounds, self.areas.families, parents, allowed
        ):
            region, cells = constraints.region, constraints.cells
            if parents and region.open.shape[1] == 1:
                tables[children.start] = _as_counts(region.parent[:, None], children.start, cells)
            else:
                fitted.append(FittedFamily(self._fit_family(evidence, children, constraints), region, cells))
                pending.append((children.start, constraints))
        stacked = [None] * len(fitted) if self.rows.crossing else round_tables(fitted, self.chain)
        for (first, constraints), (table, _, cells), rounded in zip(pending, fitted, stacked, strict=True):
            rounded = self._round(table, constraints, rounded)
            if self.implications:
                rounded = obey(rounded, table, constraints, self.implications, self.twins)
            tables[first] = _as_counts(rounded, first, cells)
        return Counts.join([tables[first] for first in sorted(tables)])

    def _provided(self, evidence: Evidence, parents: Counts) -> Counts:
        """The parents, each with a record of `then_some` for every child that would have to give up several.

        That is for a rule with no twins, whose exact counts lie above the parents.
        """
        for rule, twin in zip(self.implications, self.twins, strict=True):
            has_twins = (twin[rule.if_any & ~rule.then_some & self.rows.allowed] >= 0).all()
            lineages = self.areas.lineages(self.lowest_ruled)
            if has_twins or len(set(lineages)) == len(lineages):
                continue
            unruled = replace(self, implications=(), twins=(), events=Counter())
            children = unruled._split(evidence, parents)
            ruled = rule.if_any[children.cells]
            held = np.bincount(children.areas[ruled], children.counts[ruled], len(self.areas))
            needs = np.bincount(self.areas.families[held > 1], minlength=len(lineages))
            parents = swap_for_needs(parents, needs, lineages, rule)
        return parents

    def _fit_family(self, evidence: Evidence, children: slice, constraints: Constraints) -> Floats:
        region = constraints.region
        objective = evidence.objective(self.symmetry, children, constraints.cells, region.parent)
        if evidence.first and len(region.parent):
            first = evidence.first.instead_of(objective, children, constraints.cells)
            totals = self._fit(first, region, constraints).sum(axis=0)
            region = region.with_row(np.ones(len(region.open), bool), totals - _SLACK, totals + _SLACK)
        return self._fit(objective, region, constraints)

    def _fit(self, objective: Objective, region: Region, constraints: Constraints) -> Floats:
        table = self._least_squares(objective, region)
        for _ in range(_TIGHTENINGS):
            if (tighter := constraints.tighten(region, table)) is None:
                break
            region = tighter
            table = self._least_squares(objective._replace(start=table), region)
        return table

    def _least_squares(self, objective: Objective, region: Region) -> Floats:
        """Each solver falls back on the other. Rounding can make a valid table of any outcome."""
        solvers = {"native": native.solve}
        if self.solver == "cvxpy" or region.open.size <= _CVXPY_COUNTS:
            solvers["cvxpy"] = _reference
        outcomes = {}
        for name in sorted(solvers, key=lambda name: name != self.solver):
            outcomes[name], solved = solvers[name](objective, region)
            if solved:
                return outcomes[name]
            self.events[f"{name}_failed"] += 1
        self.events["fit_unfinished"] += 1
        return np.where(region.open, np.nan_to_num(outcomes["native"], posinf=0), 0.0)

    def _round(self, table: Floats, constraints: Constraints, rounded: Ints | None) -> Ints:
        """A whole table that meets every bound. `rounded` is the first try, if there has been one."""
        if self.rows.crossing:
            return self._round_widely(table, constraints)
        region = constraints.region
        for _ in range(_TIGHTENINGS):
            if rounded is None:
                rounded = round_table(table, region, self.chain.take(constraints.cells, axis=1))
            if rounded is None:
                break
            if (tighter := constraints.tighten(region, rounded)) is None:
                return rounded
            region, rounded = tighter, None
        self.events["rounding_widened"] += 1
        return self._round_widely(table, constraints)

    def _round_widely(self, table: Floats, constraints: Constraints) -> Ints:
        """Round with no regard to the bounds, and then move records until they are met.

        That is the usual path for rules that cross, and the way out for all others.
        """
        region = constraints.region.without_rows()
        rounded = round_table(table, region, self.chain.take(constraints.cells, axis=1))
        if rounded is None:
            rounded = repair.round_in_turn(table, region.parent)
        if len(region.parent):
            return repair.with_atoms(rounded, repair.split_atoms(rounded, constraints), constraints)
        counts = repair.nearest_atoms(constraints.by_atom(table), self.rows, constraints.bounds)
        if counts is None:
            self.events["invariants_only"] += 1
            counts = repair.any_atoms(self.rows, constraints.bounds)
        if counts is None:
            raise CheckError("HiGHS found no table for an area of the top level; the measurements are kept")
        return repair.with_atoms(rounded, counts, constraints)


def _as_counts(table: Ints, first: int, cells: Ints) -> Counts:
    """From a family's table, whose first child is this area of the batch."""
    child, cell = np.nonzero(table.T)
    return Counts(child + first, cells[cell], table[cell, child])


def _reference(objective: Objective, region: Region) -> tuple[Floats, bool]:
    from topdown.postprocess.fit import reference  # cvxpy takes a second to import, and is seldom needed.

    return reference.solve(objective, region)


_MEANINGS = {
    "native_failed": "the native solver reached its limit of work in {}. Unless another warning follows, "
    "cvxpy finished the fit, and only time was lost",
    "cvxpy_failed": "cvxpy could not solve {}. Unless another warning follows, the native solver finished "
    "the fit, and only time was lost",
    "fit_unfinished": "least squares stopped short of its optimum in {}, so those areas' counts may have "
    "somewhat more error than the measurements allow. A less uneven privacy.split is easier to fit",
    "rounding_widened": "no rounding to the nearest whole numbers met the rules in {}, so a few records "
    "were moved between areas or cells to meet them",
    "invariants_only": "no whole table near the measurements was found that meets the crossing rules of "
    "{} at the top level. The counts that those rules tell apart come from the rules alone, and not from "
    "the measurements, so every table that is finer than an invariant may be far from the truth. Run "
    "again with fewer invariants",
}


def explain(events: Mapping[str, int]) -> list[str]:
    """A sentence for each kind of event, and then what holds regardless. Nothing if there were none."""
    sentences = []
    for name, meaning in _MEANINGS.items():
        if count := events.get(name):
            text = meaning.format(f"{count:,} {'family' if count == 1 else 'families'} of areas")
            sentences.append(f"Fallback {name}: {text}.")
    if sentences:
        sentences.append(
            "The tables still add up and meet every rule, and the privacy guarantee is unchanged."
        )
    return sentences
