"""`topdown tabulate`: any table for any areas, from a release alone, with a row for each area and entry."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import NormalDist
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common import limits
from topdown.common.arrays import Bools, Counts, Ints
from topdown.common.errors import UserError, unknown
from topdown.engine.driver import Measured
from topdown.pipeline.households import left_out_note
from topdown.pipeline.model import PathName
from topdown.pipeline.tables import Table
from topdown.publish.exports.files import MARK, distinct, open_destination, write_rows
from topdown.publish.exports.notes import spoken
from topdown.publish.exports.wide import NOTE, Grid, GridColumn, longest
from topdown.publish.exports.workbook import ROWS_PER_SHEET, write_workbook
from topdown.publish.figures import Figures, GroupTables, Source
from topdown.publish.groups import Groups
from topdown.publish.inference.unbiased import Unbiased
from topdown.publish.questions import ask, read_list
from topdown.publish.replicates.margins import Replicated
from topdown.publish.statistics import CountFigures, ShareFigures, StatisticFigures
from topdown.publish.table import MODELLED_MEANS, PublishedTable, Showing
from topdown.release.reader import Release
from topdown.release.summary import SEEDED
from topdown.statistics.sums import SumFigures, summed_records

_ENDINGS = (".csv", ".csv.gz", ".parquet", ".xlsx")
_SPARSE_AREAS = 30_000
"""So many areas' counts are listed at once, if their zeros are not."""
_ABOUT = "The table has a row for each area and entry. An entry that counts nobody may be left out."
_SHEET_STUBS = {"area": "The area's id, as text", "area_name": "The area's name"}
_SHEET_COLUMNS = {
    "count": GridColumn(("Count",), "The published count"),
    "margin": GridColumn(("Margin",), "The count's margin of error", "number margin"),
    "estimate": GridColumn(("Estimate",), "The unbiased estimate, perhaps fractional or negative", "decimal"),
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
_log = logging.getLogger("topdown")


def tabulate(
    release: PathName,
    geography: str | None = None,
    by: str | Sequence[str] = (),
    *,
    where: Mapping[str, Any] | None = None,
    recodes: Mapping[str, Any] | None = None,
    share: bool = False,
    mean: str | None = None,
    difference: Sequence[str] | None = None,
    interval: float | None = None,
    replicates: PathName | None = None,
    zeros: bool = False,
    modelled: bool = False,
    areas: PathName | pd.DataFrame | None = None,
    area_column: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    out: PathName | None = None,
) -> pd.DataFrame | None:
    """The table of a level or an overlay by some attributes and recodes. It is returned, or written to `out`.

    `where` chooses the cells that count, and `recodes` adds recodes; both are written as in a pipeline.
    `share` adds each count's part of its area's total, and `mean` a declared sum and its mean. `difference`
    names two areas, and gives the first's figures less the second's.

    `replicates`, a folder made by `replicate`, adds margins of error for the `interval`, by default 0.9.
    Without them, `interval` adds the unbiased estimate, its standard error and an interval around it.
    Rows that count nobody are left out, except with `zeros` or an interval. A figure that nothing measured
    is empty, or marked if `modelled` ones are asked for.

    `areas` is your own list of areas, with their ids in `area_column`; `geography` then names its column of
    groups, if it has one. `encoding` and `sheet` are those of its file.
    """
    if out is not None and (not Path(out).name.endswith(_ENDINGS) or Path(out).is_dir()):
        raise UserError(f"{out}: --out must be a file that ends in {', '.join(_ENDINGS)}")
    opened = Release.open(release)
    showing = Showing.of(opened, replicates, interval, modelled)
    pipeline, breakdown = ask(opened.pipeline, [by] if isinstance(by, str) else by, where, recodes)
    if mean is not None:
        if modelled:
            raise UserError("--modelled cannot go with --mean: no sum is made up where none was measured")
        breakdown = summed_records(pipeline, mean, breakdown)
    listed = {"path": areas, "area": area_column, "encoding": encoding, "sheet": sheet}
    groups = _groups(opened, geography, listed)
    estimated = interval is not None and replicates is None
    pair = _pair(groups, difference, estimated)
    if not opened.private:
        _log.warning(SEEDED)
    with ExitStack() as stack:
        path = None
        if out is not None:
            destination = open_destination(Path(out), [Path(out).suffix], (), opened.private)
            path = stack.enter_context(destination).folder / Path(out).name
        folder = Path(stack.enter_context(TemporaryDirectory(dir=path and path.parent)))
        source = Source(opened, showing.replicates, [breakdown], folder)
        counts = Figures(GroupTables(source, groups), [breakdown])
        statistics: list[StatisticFigures] = [CountFigures(counts)]
        if share:
            statistics.append(ShareFigures(counts))
        if mean is not None:
            statistics.append(SumFigures(counts, mean))
        declared = Table(by=breakdown.by, where=breakdown.where, totals=False)
        parts = {str(geography) if areas is None else "your own areas": statistics[0]}
        table = PublishedTable(f"by {', '.join(breakdown.by) or 'area'}", declared, pipeline, showing, parts)
        long = _LongTable(table, statistics, estimated)
        rows = [long.difference(*pair)] if pair else long.rows(zeros or estimated or bool(replicates))
        frame = None
        if path is None:
            frame = pa.concat_tables(rows).to_pandas()
        elif path.suffix == ".xlsx":
            long.write_sheet(path, rows)
        else:
            write_rows(path, rows, opened.private)
        for caveat in long.caveats():
            _log.warning("%s", caveat)
    return frame if frame is None or opened.private else frame.assign(**{MARK: "seeded"})


def _groups(release: Release, name: str | None, listed: dict[str, Any]) -> Groups:
    if listed["path"] is not None:
        return read_list(release, listed, name)
    valid = release.pipeline.geographies
    if any(listed.values()):
        raise UserError("--areas.column, --areas.encoding and --areas.sheet need a list, given with --areas")
    if name is None:
        raise UserError(f"give --geography, which is one of {', '.join(valid)}; or --areas")
    if name not in valid:
        raise UserError(f"{unknown('level or overlay', name, valid)}. For a list of your own, give --areas")
    return Groups.published(release.geography, name)


def _pair(groups: Groups, ids: Sequence[str] | None, estimated: bool) -> list[int]:
    """The positions of the two areas of a difference, if one is asked for."""
    if ids is None:
        return []
    if isinstance(ids, str) or len(ids) != 2:
        raise UserError("--difference: give the ids of two areas")
    if estimated:
        raise UserError("--difference: its interval needs --replicates")
    positions = pc.index_in(pa.array(map(str, ids), pa.string()), groups.ids).to_pylist()
    if None in positions:
        raise UserError(
            f"--difference: {unknown('area', ids[positions.index(None)], groups.ids[:1000].to_pylist())}"
        )
    return list(positions)


class _LongTable:
    """A table of one geography, with statistics of the same counts. `estimated` adds unbiased estimates."""

    def __init__(self, table: PublishedTable, statistics: list[StatisticFigures], estimated: bool) -> None:
        self.table = table
        self.statistics = statistics
        self.estimated = estimated
        self.counts = statistics[0].counts
        (self.breakdown,) = self.counts.parts
        self.reason = next((each.reason for each in statistics if each.reason), "")
        self._noticed = Counter[str]()
        """How many rows have been written that call for each caveat."""

    def rows(self, zeros: bool) -> Iterator[pa.Table]:
        modelled = self.table.showing.modelled
        # A row that is left out says "zero", which must not be said of what is not determined.
        if not (zeros or (self.reason and not modelled) or len(self.statistics) > 1):
            yield from self._counts_above_zero()
            return
        self._check_size()
        for rows in self.counts.slices():
            kinds = self._read(rows)
            kept = zeros | (kinds["count"].published > 0) | ~kinds["count"].shown(modelled)
            areas, entries = np.nonzero(kept)
            figures = self._figures(kinds, rows, areas, entries)
            if "margin" in figures:  # A count cannot be negative, though a difference can.
                figures["lower"] = pc.max_element_wise(figures["lower"], 0, skip_nulls=False)
            yield self._joined(self._areas(areas + rows.start), entries, figures)

    def difference(self, first: int, second: int) -> pa.Table:
        """The figures of one area less those of another."""
        self._check_size()
        entries = np.arange(self.breakdown.size)
        ours, theirs = (self._read(slice(each, each + 1)) for each in (first, second))
        kinds = {kind: own.minus(theirs[kind]) for kind, own in ours.items()}
        areas = {
            name: pa.repeat(" minus ".join(both.to_pylist()), len(entries))
            for name, both in self._areas(np.array([first, second])).items()
        }
        figures = self._figures(kinds, slice(0, 1), np.zeros_like(entries), entries)
        return self._joined(areas, entries, figures)

    def caveats(self) -> Iterator[str]:
        """What the reader should know of the rows that have been written."""
        table, pipeline = self.table, self.table.pipeline
        declared = pipeline.attributes | pipeline.recodes
        for name in self.breakdown.by:
            for top in declared[name].labels:
                yield f"The value {top} of {name} stands for {top} or more."
        yield from left_out_note(pipeline, self.breakdown.where)
        if count := self._noticed["undetermined"]:
            yield f"{self.reason}, so figures in {count:,} of the rows are not determined."
            if table.showing.modelled:
                yield MODELLED_MEANS
            elif not any(each.amount for each in self.statistics):
                yield "--modelled shows the fit's guesses, and marks them."
        if count := self._noticed["no estimate"]:
            yield f"The release's own measurements give no unbiased estimate for {count:,} of the counts."
        if self._noticed["share of nobody"]:
            yield "A share is left empty where the release counts nobody in the area."
        yield from (each.about for each in self.statistics if each.about)
        if self.estimated:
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
        counts, breakdown = self.counts, self.breakdown
        step = min(_SPARSE_AREAS, 2**62 // breakdown.schema.size)  # An area and a cell share one integer.
        for start in range(0, max(len(counts.groups), 1), step):
            rows = slice(start, start + step)
            cells = Counts.join(list(counts.tables.stored[0].terms(rows)))
            entries = breakdown.entries(cells.cells)
            counted = np.where(entries >= 0, cells.counts, 0)
            found = cells._replace(cells=np.maximum(entries, 0), counts=counted).summed()
            figures = {"count": pa.array(found.counts)}
            if self.reason:
                determined = counts.supports[0].figures(rows)
                figures["note"] = self._notes(determined[found.areas, breakdown.in_margin(found.cells)])
            yield self._joined(self._areas(found.areas + start), found.cells, figures)

    def _check_size(self) -> None:
        if self.breakdown.size > limits.ENTRIES:
            raise UserError(
                f"a table by {', '.join(self.breakdown.by)} has {self.breakdown.size:,} entries in each "
                f"area. Past {limits.ENTRIES:,}, only its counts above zero can be listed, with --modelled "
                "and no other figure"
            )

    def _read(self, rows: slice) -> dict[str, Replicated]:
        block = self.counts.read(rows)
        return {kind: own for each in self.statistics for kind, own in each.figures(block).items()}

    def _figures(self, kinds: dict[str, Replicated], rows: slice, areas: Ints, entries: Ints) -> NamedColumns:
        """The columns of figures, for these entries of these of the areas in `rows`."""
        columns: NamedColumns = {}
        for kind, own in kinds.items():
            figures, margins, _ = self.table.showing.show(own)
            columns[kind] = figures
            if kind == "count" and self.estimated:
                columns |= self._estimates(own, rows)
            elif kind == "count" and margins is not None:
                columns["margin"] = margins
                columns |= {"lower": pc.subtract(figures, margins), "upper": pc.add(figures, margins)}
            elif kind != "sum" and margins is not None:
                columns[f"{kind}_margin"] = margins
        if "share" in kinds:
            self._noticed["share of nobody"] += int(np.isnan(kinds["share"].published).sum())
        places = entries * (rows.stop - rows.start) + areas
        columns = {name: column.take(places) for name, column in columns.items()}
        if self.reason:
            determined = [each.determined[areas, entries] for each in kinds.values()]
            columns["note"] = self._notes(np.logical_and.reduce(determined))
        return columns

    @cached_property
    def _unbiased(self) -> tuple[Unbiased, Ints]:
        """The estimates of a margin, and the entries' places in it."""
        source, (margin, places) = self.counts.tables.source, self.breakdown.as_margin()
        release, groups = source.release, self.counts.groups
        measured = Measured(release.measurements, release.facts)
        return Unbiased.of(release.design, release.batched, measured, groups, margin, source.folder), places

    def _estimates(self, counts: Replicated, rows: slice) -> NamedColumns:
        unbiased, places = self._unbiased
        estimates, errors = (each[:, places] for each in unbiased.read(rows))
        reach = -NormalDist().inv_cdf((1 - self.table.showing.interval) / 2) * errors
        self._noticed["no estimate"] += int((np.isnan(estimates) & counts.determined).sum())
        self._noticed["outside"] += int((abs(counts.published - estimates) > np.maximum(reach, 0.5)).sum())
        columns = {"estimate": estimates, "std_error": errors}
        columns |= {"lower": estimates - reach, "upper": estimates + reach}
        return {name: pa.array(values.ravel("F"), from_pandas=True) for name, values in columns.items()}

    def _notes(self, determined: Bools) -> pa.Array:
        self._noticed["undetermined"] += int((~determined).sum())
        return self.table.showing.notes(self.reason, determined)

    def _areas(self, rows: Ints) -> NamedColumns:
        groups = self.counts.groups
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
            geographies=list(self.table.parts),
            length=length,
            stubs=stubs,
            columns=[_SHEET_COLUMNS[name.partition(" (")[0]] for name in whole.column_names[first:]],
            blocks=lambda: (block.columns for block in blocks),
        )
        about = [_ABOUT, *self.table.showing.about_margins()]
        write_workbook([self.table.statistic.source.release], [grid], about, path)
