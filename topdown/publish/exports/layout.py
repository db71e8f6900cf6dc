"""The grids of counts and of sums: their columns, and the margins and marks that stand beside them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
import pyarrow as pa

from topdown.common.margins import Axis
from topdown.pipeline.model import Pipeline
from topdown.pipeline.tables import MOST_COLUMNS, Table
from topdown.publish.breakdown import Breakdown
from topdown.publish.caveats import (
    MODELLED,
    MODELLED_MEANS,
    UNRELIABLE,
    UNRELIABLE_MEANS,
    Showing,
    about_bias,
    about_clipping,
)
from topdown.publish.exports.destination import distinct
from topdown.publish.exports.files import as_array
from topdown.publish.exports.grids import TOTAL, Column, Grid, Rows, stubs_of
from topdown.publish.exports.notes import about_sum, condition, listed
from topdown.publish.figures import Figures, GroupTables, Source
from topdown.publish.questions import Publication
from topdown.publish.replicates.margins import Statistic
from topdown.publish.sums import SumFigures

_DEFAULT_CELLS = 64
"""A larger query makes too wide a table to publish unasked, if it is there only to inform the others."""
_DECIMALS = 6
_SUM_WIDTH = len("1,000,000,000,000.00")
_MARKS = pa.array(["", UNRELIABLE, MODELLED])
_NOTE = Column(("note",), "Why figures of this row are empty or modelled, if any are", "text", width=40)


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
    _areas: dict[str, tuple[Rows, GroupTables]] = field(default_factory=dict)

    def areas(self, name: str) -> tuple[Rows, GroupTables]:
        if name not in self._areas:
            rows = Rows.of(self.publication, name)
            self._areas[name] = rows, GroupTables(self.source, rows.groups)
        return self._areas[name]

    def figures(self, table: Table, geography: str) -> Figures:
        whole = Breakdown(self.publication.pipeline.cells, table.by, table.where)
        return Figures(self.areas(geography)[1], [whole.leading(depth) for depth in table.depths])

    def where_measured(self, table: Table) -> Table:
        """A table that nobody asked for has only the geographies that determine it, if any do."""
        whole = [name for name in self.publication.geographies if not self.figures(table, name).reason]
        return (
            table if self.showing.modelled else table.model_copy(update={"geographies": tuple(whole) or None})
        )

    def sum_grid(self, name: str) -> Grid:
        """A declared sum and its mean, in the geographies that are made of the areas that have it."""
        pipeline = self.publication.pipeline
        declared = (pipeline.sums or {})[name]
        title = f"Sum and mean of {name}" + (f" by {listed(declared.by)}" if declared.by else "")
        table = Table(title=title, by=declared.by, where=declared.where, note=about_sum(pipeline, name))
        whole = [
            each
            for each in self.publication.geographies
            if not SumFigures(self.figures(table, each), name).reason
        ]
        return self.grid(name, table.model_copy(update={"geographies": whole}), name)

    def grid(self, name: str, table: Table, amount: str | None = None) -> Grid:
        """The table's counts, or else the sums and means of an `amount`."""
        places = list(table.geographies or self.publication.geographies)
        counts = {place: self.figures(table, place) for place in places}
        sums = {place: SumFigures(own, amount) for place, own in counts.items() if amount}
        reasons = {place: own.reason or (sums[place].reason if sums else "") for place, own in counts.items()}
        marked = bool(self.showing.replicates) or (self.showing.modelled and any(reasons.values()))
        keys = _keys(counts[places[0]].parts)
        order = sorted(range(len(keys)), key=keys.__getitem__)  # Each total then precedes its parts.
        stubs = stubs_of([self.areas(place)[0] for place in places])

        def blocks() -> Iterator[list[pa.Array]]:
            for place, figures in counts.items():
                for rows in figures.slices():
                    block = figures.read(rows)
                    statistics = list(sums[place].statistics(block).values()) if sums else [block.counts]
                    arrays = [each for statistic in statistics for each in self._arrays(statistic, marked)]
                    notes = [self._row_notes(statistics, reasons[place])] if any(reasons.values()) else []
                    body = [each[column] for column in order for each in arrays]
                    yield [*self.areas(place)[0].stubs(stubs, rows), *body, *notes]

        columns = [
            each
            for figure in _figure_columns(self.publication.pipeline, table, sorted(keys), amount)
            for each in self._columns(figure, marked)
        ]
        warnings = [*self._warnings(reasons), *about_clipping(name, counts)]
        notes = [*filter(None, [table.note]), *warnings, *self._legend(any(reasons.values()))]
        length = sum(len(self.areas(place)[0].groups) for place in places)
        columns += [_NOTE] * any(reasons.values())
        return Grid(
            name, table.title or title_of(table), notes, places, length, stubs, columns, blocks, warnings
        )

    def _columns(self, figure: Column, marked: bool) -> Iterator[Column]:
        """A figure's column, and those that stand beside it. `_arrays` fills them."""
        yield figure
        if self.showing.replicates:
            meaning = f"The {self.showing.percent} margin of error of the figure to its left"
            yield replace(
                figure,
                meaning=meaning,
                style=f"{'decimal ' * (figure.style == 'decimal')}margin",
                part="margin",
            )
        if marked:
            meaning = f"Whether that figure is {UNRELIABLE} or {MODELLED}"
            yield replace(figure, meaning=meaning, style="flag", part="flag", width=len(UNRELIABLE) - 4)

    def _arrays(self, statistic: Statistic, marked: bool) -> Iterator[list[pa.Array]]:
        """For the figures, their margins and their flags, an array for each column."""
        shown, marks = statistic.shown(self.showing.modelled), np.zeros(statistic.published.shape, np.int8)
        yield list(map(as_array, statistic.published.T.round(_DECIMALS), shown.T))
        if self.showing.replicates:
            margins = statistic.margins(self.showing.interval).round(_DECIMALS)
            marks[statistic.unreliable(margins)] = 1
            yield list(
                map(as_array, np.nan_to_num(margins.T).astype(statistic.values.dtype), np.isfinite(margins.T))
            )
        if marked:
            marks[shown & ~statistic.determined] = 2
            yield list(map(_MARKS.take, marks.T))

    def _row_notes(self, statistics: Sequence[Statistic], reason: str) -> pa.Array:
        whole = np.all([each.determined.all(axis=1) for each in statistics], axis=0)
        return pa.array([self.showing.note(reason), ""]).take(whole.astype(np.int8))

    def _warnings(self, reasons: Mapping[str, str]) -> Iterator[str]:
        for reason in filter(None, dict.fromkeys(reasons.values())):
            places = listed(place for place in reasons if reasons[place] == reason)
            fate = f"marked {MODELLED}" if self.showing.modelled else "left empty, which does not mean zero"
            yield f"{reason}, so figures for {places} are {fate}."
        for place in reasons:
            yield from about_bias(place, self.areas(place)[1])

    def _legend(self, incomplete: bool) -> Iterator[str]:
        if self.showing.modelled and incomplete:
            yield MODELLED_MEANS
        if self.showing.replicates:
            yield f"Each figure is followed by its {self.showing.percent} margin of error. {UNRELIABLE_MEANS}"


def title_of(table: Table) -> str:
    title = f"Count by {listed(table.by)}" if table.by else "Total count"
    return f"{title}, where {condition(table.where)}" if table.where else title


def labels_of(pipeline: Pipeline, axis: Axis, own: Mapping[str, Mapping[str, str]]) -> list[str]:
    """Each value's label: a table's `own`, or else the pipeline's."""
    declared = zip(map(str, axis.values), pipeline.labels_of(axis.name), strict=True)
    return [own.get(axis.name, {}).get(value, label) for value, label in declared]


def heading_of(axis: Axis, position: int, label: str) -> str:
    """A bare number would not say what it is a value of."""
    value = axis.values[position]
    return (
        f"{axis.name} {label}" if isinstance(value, int) and label.removesuffix("+") == str(value) else label
    )


def _keys(parts: Sequence[Breakdown]) -> list[tuple[int, ...]]:
    """For each column of `Figures`, the positions that it fixes."""
    return [key for part in parts for key in product(*(shown.tolist() for shown in part.shown))]


def _figure_columns(
    pipeline: Pipeline, table: Table, keys: Sequence[tuple[int, ...]], amount: str | None
) -> Iterator[Column]:
    axes = pipeline.cells.margin(table.by).axes
    labels = [labels_of(pipeline, axis, table.labels) for axis in axes]
    for key in keys:
        fixed = list(zip(axes, key, labels, strict=False))
        is_total = len(key) < len(axes) or not axes
        headings = (*(heading_of(axis, at, own[at]) for axis, at, own in fixed), *[TOTAL] * is_total)
        where = table.where | {axis.name: (axis.values[at],) for axis, at, _ in fixed}
        among = f" where {condition(where)}" if where else ""
        if amount:
            yield Column((*headings, "sum"), f"The sum of {amount}{among}", "decimal", width=_SUM_WIDTH)
            yield Column(
                (*headings, "mean"), f"The mean of {amount}{among}, if anybody is counted", "decimal"
            )
        else:
            yield Column(
                headings,
                f"The count{among}" if where else "The total count",
                "total" if is_total else "number",
            )
