"""The downward pass: split each parent's integer table among its children."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from topdown.common.arrays import Counts, Floats, Ints, run_starts
from topdown.common.errors import CheckError
from topdown.common.schema import Bounds
from topdown.postprocess.bounds import Rows
from topdown.postprocess.estimate.symmetry import Symmetry
from topdown.postprocess.family import Objective, Region
from topdown.postprocess.fit import native
from topdown.postprocess.fit.evidence import Evidence
from topdown.postprocess.fit.regions import Regions
from topdown.postprocess.implications import Implication, obey
from topdown.postprocess.round.nearest import nearest_table
from topdown.postprocess.round.rounding import round_table

_NO_PARENT = np.zeros(0, np.int64)
_SLACK = 0.01
"""How far a fitted total may move while the cells are fitted, which absorbs the solver's tolerance."""


@dataclass(frozen=True, eq=False)
class Splitter:
    """The settings of one level. `events` counts the families that needed more than the usual path."""

    symmetry: Symmetry
    rows: Rows
    chain: Ints
    implications: tuple[Implication, ...]
    solver: str
    events: Counter[str] = field(default_factory=Counter)

    def split(self, evidence: Evidence, bounds: Bounds, families: Ints, parents: Counts | None) -> Counts:
        """The tables of a batch of areas. Area `i` is a child of area `families[i]` of `parents`.

        At the top level there are no parents, and each area is a family of its own.
        """
        edges = [*run_starts(families).tolist(), len(families)]
        shares = np.searchsorted(parents.areas, np.arange(len(edges))).tolist() if parents else []
        everything, tables = np.flatnonzero(self.rows.allowed), []
        for k, first in enumerate(edges[:-1]):
            cells, parent = everything, _NO_PARENT
            if parents:
                cells, parent = (part[shares[k] : shares[k + 1]] for part in parents[1:])
            if not len(cells):
                continue
            children = slice(first, edges[k + 1])
            if parents and children.stop - first == 1:
                table = parent[:, None]
            else:
                regions = Regions(self.rows, cells, parent, bounds.low[children], bounds.high[children])
                table = self._split_family(evidence, children, regions)
            child, cell = np.nonzero(table.T)
            tables.append(Counts(child + first, cells[cell], table[cell, child]))
        return Counts.join(tables)

    def _split_family(self, evidence: Evidence, children: slice, regions: Regions) -> Ints:
        objective = evidence.objective(self.symmetry, children, regions.cells, regions.parent)
        if evidence.first and len(regions.parent):
            weights, values = evidence.first.weights[children], evidence.first.values[children]
            only_totals = objective._replace(
                coefficients=np.zeros((1, *self.symmetry.shape)),
                kinds=np.zeros_like(objective.kinds),
                total_weights=weights,
                linear=np.tile(weights * values, (len(regions.cells), 1)),
            )
            totals = self._fit(only_totals, regions).sum(axis=0)
            table = self._fit(
                objective, regions, lambda region: region.with_totals(totals - _SLACK, totals + _SLACK)
            )
        else:
            table = self._fit(objective, regions)
        rounded = self._round(table, regions)
        if self.implications:
            mended = obey(rounded, table, regions.region, regions.cells, self.implications)
            while regions.tighten(mended):
                mended = obey(rounded, table, regions.region, regions.cells, self.implications)
            return mended
        return rounded

    def _fit(
        self,
        objective: Objective,
        regions: Regions,
        narrowed: Callable[[Region], Region] = lambda region: region,
    ) -> Floats:
        table = self._least_squares(objective, narrowed(regions.region))
        while regions.tighten(table):
            table = self._least_squares(objective._replace(start=table), narrowed(regions.region))
        return table

    def _least_squares(self, objective: Objective, region: Region) -> Floats:
        """Each solver falls back on the other. Rounding can make a valid table of any outcome."""
        solvers = {"native": native.solve, "cvxpy": _reference}
        outcomes = {}
        for name in sorted(solvers, key=lambda name: name != self.solver):
            outcomes[name], solved = solvers[name](objective, region)
            if solved:
                return outcomes[name]
            self.events[f"{name}_failed"] += 1
        return np.where(region.open, np.nan_to_num(outcomes["native"], posinf=0), 0.0)

    def _round(self, table: Floats, regions: Regions) -> Ints:
        while True:
            rounded = round_table(table, regions.region, self.chain.take(regions.cells, axis=1))
            if rounded is None:
                self.events["rounding_widened"] += 1
                rounded = nearest_table(table, regions.region)
            if rounded is None:
                raise CheckError("HiGHS found no integer table for a family; the measurements are kept")
            if not regions.tighten(rounded):
                return rounded


def _reference(objective: Objective, region: Region) -> tuple[Floats, bool]:
    from topdown.postprocess.fit import reference  # cvxpy takes a second to import, and is seldom needed.

    return reference.solve(objective, region)
