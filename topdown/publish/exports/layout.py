"""Which grids an export has, and for which geographies."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from topdown.pipeline.model import Pipeline
from topdown.pipeline.tables import MOST_COLUMNS, Table
from topdown.publish.breakdown import Breakdown
from topdown.publish.caveats import (
    Showing,
)
from topdown.publish.exports.files import distinct
from topdown.publish.exports.grids import Grid, Rows
from topdown.publish.exports.notes import about_sum, listed
from topdown.publish.exports.wide import WideTable
from topdown.publish.figures import Figures, GroupTables, Source
from topdown.publish.questions import Publication
from topdown.publish.sums import SumFigures

_DEFAULT_CELLS = 64
"""A larger query makes too wide a table to publish unasked, if it is there only to inform the others."""


def default_tables(pipeline: Pipeline, dealt: bool) -> dict[str, Table]:
    """A table for each attribute, and for each other query that is narrow enough to read.

    Where records are dealt, no query covers the others, and each is a table in its own right.
    """
    margins: dict[tuple[str, ...], str] = {(name,): name for name in pipeline.attributes}
    for name, axes in pipeline.queries.items():
        if axes and (dealt or pipeline.cells.margin(axes).size <= _DEFAULT_CELLS):
            margins.setdefault(axes, name)
    tables = {}
    for by, name in zip(margins, distinct(margins.values()), strict=True):
        if Table(by=by).width(pipeline.cells) <= MOST_COLUMNS:
            tables[name] = Table(by=by)
        else:
            logging.getLogger("topdown").warning("%s has too many values for a table, and is left out.", name)
    return tables or {"total": Table()}


@dataclass(frozen=True, eq=False)
class Layout:
    """Makes grids. Each geography is added up once, for all of them."""

    publication: Publication
    source: Source
    showing: Showing
    _rows: dict[str, Rows] = field(default_factory=dict)
    _tables: dict[str, GroupTables] = field(default_factory=dict)

    def grid(self, name: str, table: Table) -> Grid:
        places = table.geographies or self.publication.geographies
        return self._wide(name, table, places).grid()

    def default_grid(self, name: str, table: Table) -> Grid:
        """A table that nobody asked for has only the geographies that determine it, if any do."""
        places = self.publication.geographies
        whole = [each for each in places if self.showing.modelled or not self.figures(table, each).reason]
        return self._wide(name, table, whole or places).grid()

    def sum_grid(self, name: str) -> Grid:
        """A declared sum and its mean, in the geographies that are made of the areas that have it."""
        pipeline = self.publication.pipeline
        declared = (pipeline.sums or {})[name]
        title = f"Sum and mean of {name}" + (f" by {listed(declared.by)}" if declared.by else "")
        table = Table(title=title, by=declared.by, where=declared.where, note=about_sum(pipeline, name))
        every = {each: SumFigures(self.figures(table, each), name) for each in self.publication.geographies}
        sums = {place: own for place, own in every.items() if not own.reason}
        return replace(self._wide(name, table, list(sums)), sums=sums).grid()

    def _wide(self, name: str, table: Table, places: Sequence[str]) -> WideTable:
        counts = {place: self.figures(table, place) for place in places}
        rows = {place: self._rows[place] for place in places}
        return WideTable(name, self.publication.pipeline, table, self.showing, rows, counts)

    def figures(self, table: Table, place: str) -> Figures:
        if place not in self._rows:
            self._rows[place] = Rows.of(self.publication, place)
            self._tables[place] = GroupTables(self.source, self._rows[place].groups)
        whole = Breakdown(self.publication.pipeline.cells, table.by, table.where)
        return Figures(self._tables[place], [whole.leading(depth) for depth in table.depths])
