"""A table laid out long, as `tabulate` gives it: a row for each area and entry."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from topdown.common import limits
from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError
from topdown.pipeline.model import Pipeline
from topdown.publish.breakdown import Breakdown
from topdown.publish.caveats import MODELLED_MEANS, Showing, about_bias, about_clipping
from topdown.publish.exports.files import MARK, as_array, distinct, repeated
from topdown.publish.exports.notes import about_sum
from topdown.publish.figures import Figures
from topdown.publish.inference.unbiased import Unbiased
from topdown.publish.replicates.margins import Replicated
from topdown.publish.sums import SumFigures

_SPARSE_AREAS = 30_000
"""So many areas' counts are listed at once, if their zeros are not."""
Columns = dict[str, pa.Array]


@dataclass(frozen=True, eq=False)
class LongTable:
    """`unbiased` adds the estimates of a margin, with the places of the table's entries in it."""

    pipeline: Pipeline
    figures: Figures
    showing: Showing
    zeros: bool = False
    share: bool = False
    sums: SumFigures | None = None
    unbiased: tuple[Unbiased, Ints] | None = None
    noticed: Counter[str] = field(default_factory=Counter)
    """How many such counts have been written."""

    @property
    def breakdown(self) -> Breakdown:
        return self.figures.parts[0]

    @cached_property
    def reason(self) -> str:
        """Why some figures are not determined, or nothing if all are."""
        total = self.figures.total_support.reason if self.share else ""
        return self.figures.reason or total or (self.sums.reason if self.sums else "")

    def rows(self) -> Iterator[pa.Table]:
        if not (self.zeros or self.share or self.sums or (self.reason and not self.showing.modelled)):
            yield from self._counts_above_zero()
            return
        check_size(self.breakdown)
        for rows in self.figures.slices():
            statistics = self._statistics(rows)
            counts = statistics["count"]
            # A row that is left out says "zero", which must not be said of what is not determined.
            kept = self.zeros | (counts.published > 0) | ~(counts.determined | self.showing.modelled)
            areas, entries = np.nonzero(kept)
            yield self._table(self._areas(areas + rows.start), entries, self._figures(statistics, kept, rows))

    def difference(self, first: int, second: int) -> pa.Table:
        """The figures of one group less those of another."""
        check_size(self.breakdown)
        ours, theirs = (self._statistics(slice(each, each + 1)) for each in (first, second))
        statistics = {name: ours[name].minus(theirs[name]) for name in ours}
        size, stubs = self.breakdown.size, self._areas(np.array([first, second]))
        joined = {
            name: repeated(" minus ".join(both.to_pylist()), size).cast(pa.string())
            for name, both in stubs.items()
        }
        return self._table(joined, np.arange(size), self._figures(statistics, np.ones((1, size), bool), None))

    def caveats(self) -> Iterator[str]:
        """What the reader should know of the rows that have been written."""
        place = self.figures.tables.groups.geography or "your own areas"
        declared = self.pipeline.attributes | self.pipeline.recodes
        for name in self.breakdown.by:
            yield from (
                f"The value {top} of {name} stands for {top} or more." for top in declared[name].labels
            )
        if count := self.noticed["undetermined"]:
            yield f"{self.reason}, so figures in {count:,} of the rows are not determined."
            if not self.sums:
                yield (
                    MODELLED_MEANS
                    if self.showing.modelled
                    else "--modelled shows the fit's guesses, and marks them."
                )
        if count := self.noticed["no estimate"]:
            yield f"The release's own measurements give no unbiased estimate for {count:,} of the counts."
        yield from about_clipping(f"by {', '.join(self.breakdown.by) or 'area'}", {place: self.figures})
        if self.noticed["share of nobody"]:
            yield "A share is left empty where the release counts nobody in the area."
        if self.sums:
            yield about_sum(self.pipeline, self.sums.name)
        if self.unbiased:
            ties = ", which ignores the ties" * bool(self.pipeline.ties)
            yield (
                f"The interval is around the unbiased estimate{ties}, and {self.noticed['outside']:,} of the "
                "published counts lie outside it. For a margin of error around each count, give --replicates."
            )
        yield from self.showing.about_margins()
        yield from about_bias(place, self.figures.tables)

    def _counts_above_zero(self) -> Iterator[pa.Table]:
        """No array has a place for every entry, so the table may cross any number of attributes."""
        tables, breakdown, count = self.figures.tables, self.breakdown, len(self.figures.tables.groups)
        step = min(_SPARSE_AREAS, 2**62 // breakdown.schema.size)
        for rows in (slice(start, start + step) for start in range(0, max(count, 1), step)):
            cells = tables.read(0, rows)
            entries = breakdown.entries(cells.cells)
            counts = cells._replace(
                cells=np.maximum(entries, 0), counts=cells.counts * (entries >= 0)
            ).summed()
            columns = {"count": pa.array(counts.counts)}
            if self.reason:
                determined = self.figures.supports[0].figures(rows)
                columns["note"] = self._notes(determined[counts.areas, breakdown.in_margin(counts.cells)])
            yield self._table(self._areas(counts.areas + rows.start), counts.cells, columns)

    def _statistics(self, rows: slice) -> dict[str, Replicated]:
        block = self.figures.read(rows)
        if self.share:
            self.noticed["share of nobody"] += int((block.totals[0] == 0).sum())
        statistics = {"count": block.counts} | ({"share": block.shares} if self.share else {})
        return statistics | (self.sums.statistics(block) if self.sums else {})

    def _figures(self, statistics: dict[str, Replicated], kept: Bools, rows: slice | None) -> Columns:
        """The columns of figures, in the `kept` rows. `rows` is None for a difference."""
        columns: Columns = {}
        for name, statistic in statistics.items():
            columns[name] = as_array(statistic.published[kept], statistic.shown(self.showing.modelled)[kept])
            if name == "count" and self.unbiased and rows:
                columns |= self._estimates(statistic, rows)
            elif name == "count" and self.showing.replicates:
                columns |= _interval(
                    statistic.published[kept], statistic.margins(self.showing.interval)[kept], rows
                )
            elif name != "sum" and self.showing.replicates:
                columns[f"{name}_margin"] = as_array(statistic.margins(self.showing.interval)[kept])
        if self.reason:
            determined = np.all(
                [np.broadcast_to(each.determined, kept.shape) for each in statistics.values()], axis=0
            )
            columns["note"] = self._notes(determined[kept])
        return columns

    def _estimates(self, counts: Replicated, rows: slice) -> Columns:
        assert self.unbiased is not None
        unbiased, places = self.unbiased
        estimates, errors = (each[:, places] for each in unbiased.read(rows))
        reach = -NormalDist().inv_cdf((1 - self.showing.interval) / 2) * errors
        self.noticed["no estimate"] += int((np.isnan(estimates) & counts.determined).sum())
        self.noticed["outside"] += int((abs(counts.published - estimates) > np.maximum(reach, 0.5)).sum())
        columns = {
            "estimate": estimates,
            "std_error": errors,
            "lower": estimates - reach,
            "upper": estimates + reach,
        }
        return {name: as_array(values.ravel()) for name, values in columns.items()}

    def _notes(self, determined: Bools) -> pa.Array:
        self.noticed["undetermined"] += int((~determined).sum())
        return self.showing.notes(self.reason, determined)

    def _areas(self, rows: Ints) -> Columns:
        groups = self.figures.tables.groups
        return {"area": groups.ids.take(rows)} | (
            {} if groups.names is None else {"area_name": groups.names.take(rows)}
        )

    def _table(self, areas: Columns, entries: Ints, figures: Columns) -> pa.Table:
        """An attribute keeps its name, so another column of that name is numbered."""
        columns = list(areas.items())
        for axis, positions in zip(self.breakdown.axes, self.breakdown.positions(entries), strict=True):
            columns.append((axis.name, pa.array(axis.values).take(positions)))
            if axis.name in (self.pipeline.labels or {}):
                columns.append(
                    (f"{axis.name}_label", pa.array(self.pipeline.labels_of(axis.name)).take(positions))
                )
        names, arrays = zip(*columns, *figures.items(), strict=True)
        return pa.table(list(arrays), distinct(names, [MARK], fold=False))


def check_size(breakdown: Breakdown) -> None:
    if breakdown.size > limits.ENTRIES:
        raise UserError(
            f"a table by {', '.join(breakdown.by)} has {breakdown.size:,} entries in each area. Past "
            f"{limits.ENTRIES:,}, only its counts above zero can be listed, with --modelled and no other "
            "figure"
        )


def _interval(counts: NDArray[Any], margins: NDArray[Any], rows: slice | None) -> Columns:
    """Whole numbers. A count cannot be negative, but a difference can."""
    known = np.isfinite(margins)
    whole = np.nan_to_num(margins).astype(np.int64)
    lower = np.maximum(counts - whole, 0) if rows else counts - whole
    columns = {"margin": whole, "lower": lower, "upper": counts + whole}
    return {name: as_array(values, known) for name, values in columns.items()}
