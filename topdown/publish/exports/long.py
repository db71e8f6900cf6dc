"""A published table laid out long, as `tabulate` gives it: a row for each area and entry."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common import limits
from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError
from topdown.pipeline.households import left_out_note
from topdown.publish.breakdown import Breakdown
from topdown.publish.exports.files import MARK, distinct
from topdown.publish.exports.notes import spoken
from topdown.publish.exports.wide import NOTE, Grid, GridColumn, longest
from topdown.publish.exports.workbook import ROWS_PER_SHEET, write_workbook
from topdown.publish.inference.unbiased import Unbiased
from topdown.publish.table import MODELLED_MEANS, PublishedTable, TablePart, TableRows

_SPARSE_AREAS = 30_000
"""So many areas' counts are listed at once, if their zeros are not."""
_ABOUT = "The table has a row for each area and entry. An entry that counts nobody may be left out."
_SHEET_STUBS = {"area": "The area's id, as text", "area_name": "The area's name"}
_SHEET_COLUMNS = {
    "count": GridColumn(("Count",), "The published count"),
    "margin": GridColumn(("Margin",), "The count's margin of error", "margin"),
    "estimate": GridColumn(
        ("Estimate",), "The unbiased estimate: it may be fractional or negative", "decimal"
    ),
    "std_error": GridColumn(("Standard error",), "The estimate's standard error", "decimal"),
    "lower": GridColumn(("Lower end",), "The lower end of the interval"),
    "upper": GridColumn(("Upper end",), "The upper end of the interval"),
    "share": GridColumn(("Share",), "The count as a part of the area's total", "share"),
    "share_margin": GridColumn(("Margin of the share",), "The share's margin of error", "share margin"),
    "sum": GridColumn(("Sum",), "The sum of the amount, after clipping to its declared ends", "sum"),
    "mean": GridColumn(("Mean",), "The sum divided by the count", "mean"),
    "mean_margin": GridColumn(("Margin of the mean",), "The mean's margin of error", "mean margin"),
    "note": replace(NOTE, headings=("Note",)),
}
NamedColumns = dict[str, pa.Array]


@dataclass(frozen=True, eq=False)
class LongTable:
    """A table of one geography. `unbiased` adds the estimates of a margin, with the entries' places in it."""

    table: PublishedTable
    zeros: bool
    unbiased: tuple[Unbiased, Ints] | None = None
    _noticed: Counter[str] = field(default_factory=Counter)
    """How many rows have been written that call for each caveat."""

    @property
    def part(self) -> TablePart:
        return self.table.parts[0]

    @property
    def breakdown(self) -> Breakdown:
        return self.part.counts.parts[0]

    def rows(self) -> Iterator[pa.Table]:
        # A row that is left out says "zero", which must not be said of what is not determined.
        has_empty_rows = bool(self.part.reason) and not self.table.showing.modelled
        if not (self.zeros or has_empty_rows or len(self.part.statistics) > 1):
            yield from self._counts_above_zero()
            return
        check_size(self.breakdown)
        for run in self.part:
            counts = run.kinds["count"]
            kept = self.zeros | (counts.published > 0) | ~counts.shown(self.table.showing.modelled)
            areas, entries = np.nonzero(kept)
            figures = self._figures(run, kept)
            if "margin" in figures:  # A count cannot be negative, though a difference can.
                figures["lower"] = pc.max_element_wise(figures["lower"], 0, skip_nulls=False)
            yield self._joined(self._areas(areas + run.rows.start), entries, figures)

    def difference(self, first: int, second: int) -> pa.Table:
        """The figures of one area less those of another."""
        check_size(self.breakdown)
        size = self.breakdown.size
        ours, theirs = (self.part.read(slice(each, each + 1)) for each in (first, second))
        run = replace(ours, kinds={kind: own.minus(theirs.kinds[kind]) for kind, own in ours.kinds.items()})
        areas = {
            name: pa.repeat(" minus ".join(both.to_pylist()), size)
            for name, both in self._areas(np.array([first, second])).items()
        }
        return self._joined(areas, np.arange(size), self._figures(run, np.ones((1, size), bool)))

    def caveats(self) -> Iterator[str]:
        """What the reader should know of the rows that have been written."""
        table, pipeline = self.table, self.table.pipeline
        declared = pipeline.attributes | pipeline.recodes
        for name in self.breakdown.by:
            for top in declared[name].labels:
                yield f"The value {top} of {name} stands for {top} or more."
        yield from left_out_note(pipeline, self.breakdown.where)
        if count := self._noticed["undetermined"]:
            yield f"{self.part.reason}, so figures in {count:,} of the rows are not determined."
            if table.showing.modelled:
                yield MODELLED_MEANS
            elif not table.amount:
                yield "--modelled shows the fit's guesses, and marks them."
        if count := self._noticed["no estimate"]:
            yield f"The release's own measurements give no unbiased estimate for {count:,} of the counts."
        if self._noticed["share of nobody"]:
            yield "A share is left empty where the release counts nobody in the area."
        yield from (each.about for each in self.part.statistics if each.about)
        if self.unbiased:
            outside = self._noticed["outside"]
            ties = ", which ignores the ties" if pipeline.ties else ""
            yield (
                f"The interval is around the unbiased estimate{ties}, and {outside:,} of the published "
                "counts lie outside it. For a margin of error around each count, give --replicates."
            )
        yield from table.showing.about_margins()
        yield from table.about_bias()

    def _counts_above_zero(self) -> Iterator[pa.Table]:
        """No array has a place for every entry, so the table may cross any number of attributes."""
        counts, breakdown = self.part.counts, self.breakdown
        step = min(_SPARSE_AREAS, 2**62 // breakdown.schema.size)  # An area and a cell share one integer.
        for start in range(0, max(len(self.part.groups), 1), step):
            rows = slice(start, start + step)
            cells = counts.tables.stored.gather("0", rows.start, rows.stop)
            entries = breakdown.entries(cells.cells)
            counted = np.where(entries >= 0, cells.counts, 0)
            found = cells._replace(cells=np.maximum(entries, 0), counts=counted).summed()
            figures = {"count": pa.array(found.counts)}
            if self.part.reason:
                determined = counts.supports[0].figures(rows)
                figures["note"] = self._notes(determined[found.areas, breakdown.in_margin(found.cells)])
            yield self._joined(self._areas(found.areas + start), found.cells, figures)

    def _figures(self, run: TableRows, kept: Bools) -> NamedColumns:
        """The columns of figures, in the rows that are `kept`."""
        columns: NamedColumns = {}
        for kind in run.kinds:
            figures = columns[kind] = run.figures(kind)
            if kind == "count" and self.unbiased:
                columns |= self._estimates(run, *self.unbiased)
            elif kind == "count" and self.table.has_margins:
                margins = columns["margin"] = run.margins(kind)
                columns |= {"lower": pc.subtract(figures, margins), "upper": pc.add(figures, margins)}
            elif kind != "sum" and self.table.has_margins:
                columns[f"{kind}_margin"] = run.margins(kind)
        if "share" in run.kinds:
            self._noticed["share of nobody"] += int(np.isnan(run.kinds["share"].published).sum())
        if not kept.all():
            places = np.flatnonzero(kept)
            columns = {name: column.take(places) for name, column in columns.items()}
        if self.part.reason:
            columns["note"] = self._notes(run.determined[kept])
        return columns

    def _estimates(self, run: TableRows, unbiased: Unbiased, places: Ints) -> NamedColumns:
        counts = run.kinds["count"]
        estimates, errors = (each[:, places] for each in unbiased.read(run.rows))
        reach = -NormalDist().inv_cdf((1 - self.table.showing.interval) / 2) * errors
        self._noticed["no estimate"] += int((np.isnan(estimates) & counts.determined).sum())
        self._noticed["outside"] += int((abs(counts.published - estimates) > np.maximum(reach, 0.5)).sum())
        columns = {
            "estimate": estimates,
            "std_error": errors,
            "lower": estimates - reach,
            "upper": estimates + reach,
        }
        return {name: pa.array(values.ravel(), from_pandas=True) for name, values in columns.items()}

    def _notes(self, determined: Bools) -> pa.Array:
        self._noticed["undetermined"] += int((~determined).sum())
        return self.part.notes(determined)

    def _areas(self, rows: Ints) -> NamedColumns:
        groups = self.part.groups
        columns = {"area": groups.ids.take(rows)}
        if groups.names is not None:
            columns["area_name"] = groups.names.take(rows)
        return columns

    def _joined(self, areas: NamedColumns, entries: Ints, figures: NamedColumns) -> pa.Table:
        """An attribute keeps its name, so another column of that name is numbered."""
        columns = list(areas.items())
        for axis, positions in zip(self.breakdown.axes, self.breakdown.positions(entries), strict=True):
            columns.append((axis.name, pa.array(axis.values).take(positions)))
            if axis.name in self.table.pipeline.labels:
                columns.append((f"{axis.name}_label", pa.array(self.table.labels(axis)).take(positions)))
        names, arrays = zip(*columns, *figures.items(), strict=True)
        return pa.table(list(arrays), distinct(names, [MARK], fold=False))

    def write_sheet(self, path: Path, rows: Iterable[pa.Table]) -> None:
        """Write these of its rows as a workbook, with the caveats, the methods and a dictionary."""
        blocks = []
        length = 0
        for block in rows:
            length += len(block)
            if length > ROWS_PER_SHEET:
                raise UserError(
                    f"the table has more than the {ROWS_PER_SHEET:,} rows of a sheet; write .csv or .parquet"
                )
            blocks.append(block)
        whole = pa.concat_tables(blocks)
        first = whole.column_names.index("count")
        stubs = []
        for name in whole.column_names[:first]:
            meaning = _SHEET_STUBS.get(name, "The entry's value, or its label")
            stubs.append(GridColumn((spoken(name),), meaning, "text", width=longest(whole[name])))
        grid = Grid(
            name="Table",
            title=self.table.title,
            notes=list(self.caveats()),
            geographies=[self.part.geography],
            length=length,
            stubs=stubs,
            columns=[_SHEET_COLUMNS[name.partition(" (")[0]] for name in whole.column_names[first:]],
            blocks=lambda: (block.columns for block in blocks),
        )
        about = [_ABOUT, *self.table.showing.about_margins()]
        write_workbook([self.table.statistic.source.release], [grid], about, path)


def check_size(breakdown: Breakdown) -> None:
    if breakdown.size > limits.ENTRIES:
        raise UserError(
            f"a table by {', '.join(breakdown.by)} has {breakdown.size:,} entries in each area. Past "
            f"{limits.ENTRIES:,}, only its counts above zero can be listed, with --modelled and no other "
            "figure"
        )
