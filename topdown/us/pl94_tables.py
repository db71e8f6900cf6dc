"""The tables of a summary file, from a release's counts. A figure that nothing measured is left empty."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy import sparse

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Margin
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.determined import Determined, members_of
from topdown.publish.exports.notes import listed
from topdown.release.determination import determined
from topdown.release.reader import Release
from topdown.us.census import PREFIXES
from topdown.us.codes import bureau_margin, geoids, needed
from topdown.us.layouts import TABLES, SummaryTable
from topdown.us.pl94_header import SummaryAreas


@dataclass(frozen=True, eq=False)
class _Table:
    layout: SummaryTable
    margin: Margin
    depths: Ints
    """The lowest level of the release at which each field is determined: `(fields,)`."""

    @staticmethod
    def of(layout: SummaryTable, margin: Margin, known: Determined) -> "_Table":
        schema, lowest = known.design.pipeline.cells, len(known.geography.levels) - 1
        depths = np.full(len(layout.members), lowest)
        if known.depths(Crosstab.of_margin(margin)).min() < lowest:
            for field, members in enumerate(layout.members):  # Each counts a choice of values on every axis.
                chosen = zip(margin.axes, np.nonzero(members.reshape(margin.shape)), strict=True)
                where = {axis.name: [axis.values[k] for k in np.unique(own)] for axis, own in chosen}
                depths[field] = known.depths(Crosstab.of(schema, (), where))[0]
        return _Table(layout, margin, depths)

    def cells(self, counts: Counts, rows: int) -> Ints:
        """`(rows, fields)`."""
        places = counts.areas, self.margin.entries(counts.cells)
        table = sparse.csr_array((counts.counts, places), shape=(rows, self.margin.size))
        return np.asarray((table @ sparse.csr_array(self.layout.members.T.astype(np.int64))).toarray())


@dataclass(frozen=True, eq=False)
class Source:
    """A release, its smallest areas' ids, and the tables that its schema can give."""

    release: Release
    ids: pa.Array
    known: Determined
    tables: dict[str, _Table]

    @staticmethod
    def of(release: Release, names: Sequence[str]) -> "Source":
        known, tables = determined(release), {}
        for name in names:
            if margin := bureau_margin(release.pipeline.cells, TABLES[name].by):
                tables[name] = _Table.of(TABLES[name], margin, known)
        if not tables:
            margins = dict.fromkeys(needed(TABLES[name].by) for name in names)
            raise UserError(
                f"{release.folder} gives none of {', '.join(names)}, which need {'; or '.join(margins)}"
            )
        return Source(release, geoids(release, list(PREFIXES.values())), known, tables)

    def area_depths(self, areas: SummaryAreas, level: str) -> Ints:
        """For each area of a summary level, the level of the release at which its figures must be known."""
        size, lowest = len(areas.levels[level]), len(self.release.pipeline.levels) - 1
        if all(table.depths.min() == lowest for table in self.tables.values()):
            return np.broadcast_to(lowest, size)  # Every figure is known, so the areas need not be looked at.
        return self.known.area_depths(members_of(areas.rows_of(level, self.ids), size))

    def fields(self, counts: Counts, area_depths: Ints) -> dict[str, pa.Array]:
        """Every field of the tables, for a run of areas."""
        fields = {}
        for table in self.tables.values():
            cells = table.cells(counts, len(area_depths)).T
            for name, column, depth in zip(table.layout.fields, cells, table.depths, strict=True):
                fields[name] = pa.array(column, mask=area_depths > depth)
        return fields

    def gaps(self, area_depths: Mapping[str, Ints]) -> Iterator[str]:
        """A sentence for each table that has empty figures."""
        for name, table in self.tables.items():
            if levels := [level for level, own in area_depths.items() if own.max() > table.depths.min()]:
                yield (
                    f"The release did not measure all of {name} in every {listed(levels)}, so those figures "
                    "are empty, which does not mean zero."
                )
