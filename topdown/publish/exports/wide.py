"""A grid of counts or of sums, with the margins, flags and notes that stand beside its figures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

import numpy as np
import pyarrow as pa

from topdown.pipeline.model import Pipeline
from topdown.pipeline.tables import Table
from topdown.publish import caveats
from topdown.publish.caveats import MODELLED, UNRELIABLE, Showing
from topdown.publish.exports.files import as_array
from topdown.publish.exports.grids import NOTE, Column, Grid, Rows, stubs_of
from topdown.publish.exports.headings import figure_columns, title_of
from topdown.publish.exports.notes import listed
from topdown.publish.figures import Figures
from topdown.publish.replicates.margins import Replicated
from topdown.publish.sums import SumFigures

_DECIMALS = 6
_FLAGS = pa.array(["", UNRELIABLE, MODELLED])


@dataclass(frozen=True, eq=False)
class WideTable:
    """`rows`, `counts` and any `sums` are by geography. With sums, the counts are not shown."""

    name: str
    pipeline: Pipeline
    table: Table
    showing: Showing
    rows: Mapping[str, Rows]
    counts: Mapping[str, Figures]
    sums: Mapping[str, SumFigures] = field(default_factory=dict)

    def grid(self) -> Grid:
        figures = figure_columns(
            self.pipeline, self.table, sorted(self._keys), self.name if self.sums else None
        )
        warnings = list(self._warnings())
        return Grid(
            name=self.name,
            title=self.table.title or title_of(self.table),
            notes=[*filter(None, [self.table.note]), *warnings, *self._legend()],
            geographies=list(self.rows),
            length=sum(len(rows.groups) for rows in self.rows.values()),
            stubs=self._stubs,
            columns=[each for figure in figures for each in self._columns(figure)]
            + [NOTE] * self._incomplete,
            blocks=self._blocks,
            warnings=warnings,
        )

    @cached_property
    def _stubs(self) -> list[Column]:
        return stubs_of(list(self.rows.values()))

    @cached_property
    def _keys(self) -> list[tuple[int, ...]]:
        """For each column of `Figures`, the positions that it fixes. Sorted, a total precedes its parts."""
        parts = next(iter(self.counts.values())).parts
        return [key for part in parts for key in product(*(shown.tolist() for shown in part.shown))]

    @cached_property
    def _incomplete(self) -> bool:
        return any(figures.reason for figures in self.counts.values())

    @property
    def _flagged(self) -> bool:
        return bool(self.showing.replicates) or (self.showing.modelled and self._incomplete)

    def _blocks(self) -> Iterator[list[pa.Array]]:
        order = sorted(range(len(self._keys)), key=self._keys.__getitem__)
        for place, figures in self.counts.items():
            for rows in figures.slices():
                block = figures.read(rows)
                statistics = self.sums[place].statistics(block).values() if self.sums else [block.counts]
                arrays = [each for statistic in statistics for each in self._arrays(statistic)]
                notes = self.showing.notes(figures.reason, np.asarray(block.counts.determined.all(axis=1)))
                body = [each[column] for column in order for each in arrays]
                yield [*self.rows[place].stubs(self._stubs, rows), *body, *[notes] * self._incomplete]

    def _columns(self, figure: Column) -> Iterator[Column]:
        """A figure's column, and those that stand beside it. `_arrays` fills them."""
        yield figure
        if self.showing.replicates:
            meaning = f"The {self.showing.percent} margin of error of the figure to its left"
            style = "decimal margin" if figure.style == "decimal" else "margin"
            yield replace(figure, meaning=meaning, style=style, part="margin")
        if self._flagged:
            meaning = f"Whether that figure is {UNRELIABLE} or {MODELLED}"
            yield replace(figure, meaning=meaning, style="flag", part="flag", width=0)

    def _arrays(self, statistic: Replicated) -> Iterator[Sequence[pa.Array]]:
        """For the figures, their margins and their flags, an array for each column."""
        shown, unreliable = statistic.shown(self.showing.modelled), np.zeros(statistic.published.shape, bool)
        yield list(map(as_array, statistic.published.T.round(_DECIMALS), shown.T))
        if self.showing.replicates:
            margins = statistic.margins(self.showing.interval).round(_DECIMALS)
            unreliable, like_figures = (
                statistic.unreliable(margins),
                np.nan_to_num(margins).astype(statistic.values.dtype),
            )
            yield list(map(as_array, like_figures.T, np.isfinite(margins.T)))
        if self._flagged:
            yield list(map(_FLAGS.take, np.select([unreliable, shown & ~statistic.determined], [1, 2]).T))

    def _warnings(self) -> Iterator[str]:
        reasons = {place: figures.reason for place, figures in self.counts.items() if figures.reason}
        fate = f"marked {MODELLED}" if self.showing.modelled else "left empty, which does not mean zero"
        for reason in dict.fromkeys(reasons.values()):
            places = listed(place for place in reasons if reasons[place] == reason)
            yield f"{reason}, so figures for {places} are {fate}."
        yield from caveats.about_clipping(self.name, self.counts)
        for place, figures in self.counts.items():
            yield from caveats.about_bias(place, figures.tables)

    def _legend(self) -> Iterator[str]:
        if self.showing.modelled and self._incomplete:
            yield caveats.MODELLED_MEANS
        if self.showing.replicates:
            margins = f"Each figure is followed by its {self.showing.percent} margin of error."
            yield f"{margins} {caveats.UNRELIABLE_MEANS}"
