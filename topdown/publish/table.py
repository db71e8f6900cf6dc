"""The one table behind `tabulate` and every export: each figure with its margin, its flag and its note.

It decides what is shown, and what the reader must be told. A format only lays it out.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from topdown.common import limits
from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Axis
from topdown.pipeline.constraints import KEPT, PAST_CAP
from topdown.pipeline.determined import swamped
from topdown.pipeline.households import left_out_note
from topdown.pipeline.model import PathName, Pipeline
from topdown.pipeline.tables import Table
from topdown.publish.breakdown import Outline
from topdown.publish.exports.notes import condition, listed, spoken, title_of
from topdown.publish.figures import Figures
from topdown.publish.groups import Groups
from topdown.publish.replicates.folder import Replicates
from topdown.publish.replicates.margins import Replicated
from topdown.publish.statistics import StatisticFigures
from topdown.release.reader import Release

USUAL_INTERVAL = 0.9
MODELLED, UNRELIABLE = "modelled", "unreliable"
MODELLED_MEANS = (
    f"A figure marked {MODELLED} was not measured. It is only what the fit assumed, may be wrong by any "
    "amount, and has no margin of error."
)
UNRELIABLE_MEANS = f"A figure is marked {UNRELIABLE} if its margin of error is more than half of it."
_FLAGS = ("", UNRELIABLE, MODELLED)
_ENOUGH_RUNS = 10
"""With fewer replicates, a margin is itself uncertain by about a quarter or more."""


@dataclass(frozen=True)
class Showing:
    """How figures are shown: with margins of error from `replicates`, and with `modelled` ones or without."""

    replicates: Replicates | None = None
    interval: float = USUAL_INTERVAL
    modelled: bool = False

    @staticmethod
    def of(
        release: Release, replicates: PathName | None, interval: float | None, modelled: bool
    ) -> "Showing":
        if interval is not None and not 0 < interval < 1:
            raise UserError(f"--interval: must be between 0 and 1, such as 0.9, not {interval:g}")
        opened = None if replicates is None else Replicates.open(replicates, release)
        return Showing(opened, interval or USUAL_INTERVAL, modelled)

    @property
    def percent(self) -> str:
        return f"{100 * self.interval:g}%"

    def about_margins(self) -> list[str]:
        """What the margins mean, and where they fall short."""
        if not self.replicates:
            return []
        runs = self.replicates.runs
        meaning = (
            f"About {self.percent} of the figures are within their margin of error of what the confidential "
            f"records would give. The margins come from {runs} repeats of the method, with the published "
            "tables as the truth. They cover the protection's error alone, and not that of collecting the "
            "data."
        )
        limits = (
            "The margins fall short more often for an area that is far larger or emptier than its "
            "neighbours, for a group that is rare but not absent, and for areas that cut across the "
            "hierarchy."
        )
        if runs < _ENOUGH_RUNS:
            limits += f" With only {runs} repeats, each margin is itself rough."
        return [meaning, limits]


@dataclass(frozen=True, eq=False)
class TableRows:
    """A table in the areas `rows` of a geography. `kinds` of figure are such as `count`, or `sum` and `mean`.

    An Arrow column runs through an area's entries, area after area. Any other array is `(areas, entries)`.
    """

    rows: slice
    kinds: Mapping[str, Replicated]
    showing: Showing

    def figures(self, kind: str) -> pa.Array:
        """Empty where a figure has no meaning, or is not determined and `modelled` ones are not wanted."""
        own = self.kinds[kind]
        return pa.array(own.published.ravel(), mask=~own.shown(self.showing.modelled).ravel())

    def margins(self, kind: str) -> pa.Array:
        """In the figures' own type. A modelled figure has none."""
        margins = self._margins[kind].ravel()
        known = np.isfinite(margins)
        return pa.array(np.where(known, margins, 0).astype(self.kinds[kind].values.dtype), mask=~known)

    def flags(self, kind: str) -> pa.Array:
        own = self.kinds[kind]
        codes = np.zeros(own.published.shape, np.int8)
        if kind in self._margins:
            codes[own.unreliable(self._margins[kind])] = _FLAGS.index(UNRELIABLE)
        codes[own.shown(self.showing.modelled) & ~own.determined] = _FLAGS.index(MODELLED)
        return pa.DictionaryArray.from_arrays(codes.ravel(), _FLAGS)

    @property
    def determined(self) -> Bools:
        """The entries whose figures are all determined."""
        return np.asarray(np.all([each.determined for each in self.kinds.values()], axis=0))

    @property
    def meaningless(self) -> Bools:
        """The entries with a figure that has no value, as a median of nobody has none."""
        return np.asarray(np.any([np.isnan(each.published) for each in self.kinds.values()], axis=0))

    @cached_property
    def _margins(self) -> dict[str, Floats]:
        """Of the kinds that have replicates."""
        level = self.showing.interval
        return {kind: each.margins(level) for kind, each in self.kinds.items() if len(each.values) > 1}


@dataclass(frozen=True, eq=False)
class TablePart:
    """A table in one geography. All its statistics are of the same counts."""

    geography: str
    statistics: Sequence[StatisticFigures]
    showing: Showing

    @property
    def counts(self) -> Figures:
        return self.statistics[0].counts

    @property
    def groups(self) -> Groups:
        return self.counts.tables.groups

    @cached_property
    def reason(self) -> str:
        """Why some figures are not determined, or nothing if all are."""
        return next((each.reason for each in self.statistics if each.reason), "")

    def __iter__(self) -> Iterator[TableRows]:
        """All its areas, in runs that fit in memory."""
        return map(self.read, self.counts.slices())

    def read(self, rows: slice) -> TableRows:
        block = self.counts.read(rows)
        kinds = {kind: own for each in self.statistics for kind, own in each.figures(block).items()}
        return TableRows(rows, kinds, self.showing)

    def notes(self, determined: Bools, meaningless: Bools | bool = False) -> pa.Array:
        """For each of some figures, or rows of them, why it is empty or modelled, if it is."""
        fate = MODELLED.capitalize() if self.showing.modelled else "Left empty"
        undetermined = f"{fate}: {self.reason[:1].lower()}{self.reason[1:]}"
        why_empty = self.statistics[0].why_empty
        texts = pa.array(["", undetermined, why_empty])
        codes = np.where(determined, 0, 1)
        return texts.take(np.where(meaningless, 2, codes) if why_empty else codes)


@dataclass(frozen=True, eq=False)
class PublishedTable:
    """`declared` has its title, note, entries and labels. `pipeline` has any new recodes.

    `amount` is the name of what is summed, or the attribute whose median is taken.
    """

    name: str
    declared: Table
    pipeline: Pipeline
    parts: Sequence[TablePart]
    amount: str = ""

    @property
    def showing(self) -> Showing:
        return self.parts[0].showing

    @property
    def statistic(self) -> StatisticFigures:
        """The first, in the first geography. The others have the same kind."""
        return self.parts[0].statistics[0]

    @property
    def title(self) -> str:
        """The declared one, or else one in the words of the labels."""
        if self.declared.title:
            return self.declared.title
        title = title_of("Count", self.declared.by) if self.declared.by else "Total count"
        where = {}
        for name, values in self.declared.where.items():
            if name == PAST_CAP and values == KEPT[name]:
                continue  # A note says so.
            axis = self.pipeline.cells.axis(name)
            labels = self.labels(axis)
            chosen = [labels[position] for position in axis.positions(values)]
            where[spoken(name)] = values if chosen == list(map(str, values)) else tuple(chosen)
        return f"{title}, where {condition(where)}" if where else title

    @cached_property
    def outlines(self) -> list[Outline]:
        return [Outline(self.pipeline.cells.levels(name)) for name in self.declared.by]

    @cached_property
    def keys(self) -> Ints:
        """Each entry's number in each of the `outlines`: `(entries, axes)`."""
        numbers = {
            level.name: (column, own)
            for column, outline in enumerate(self.outlines)
            for level, own in zip(outline.levels, outline.numbers, strict=True)
        }
        keys = []
        for each in self.parts[0].counts.parts:
            keys.append(np.zeros((each.size, len(self.outlines)), np.int32))
            for name, positions in zip(each.by, each.positions(np.arange(each.size)), strict=True):
                column, own = numbers[name]
                keys[-1][:, column] = own[positions]
        return np.concatenate(keys)

    @cached_property
    def order(self) -> Ints:
        """The entries to show. A total precedes its parts, and none repeats another."""
        order = np.lexsort(self.keys.T[::-1]) if self.outlines else np.zeros(1, np.int64)
        return order[(self.keys[order] >= 0).all(axis=1)]

    def with_every_margin(self) -> "PublishedTable":
        """The table summed over any of its axes, if its figures are such as add up."""
        if not self.statistic.fitted:
            return self
        whole = self.parts[0].counts.parts[-1]
        margins = math.prod(len(each.levels) + 1 for each in self.outlines)
        if margins > limits.MARGINS or sum(each.size for each in whole.margins()) > limits.CUBE:
            raise UserError(
                f"tables.{self.name}: it passes the limit of {limits.MARGINS:,} margins, or of "
                f"{limits.CUBE:,} figures in each area with them. Give smaller tables with --tables"
            )
        breakdowns, parts = whole.margins(), []
        for part in self.parts:
            counts = Figures(part.counts.tables, breakdowns)
            parts.append(replace(part, statistics=[replace(each, counts=counts) for each in part.statistics]))
        return replace(self, parts=parts)

    def labels(self, axis: Axis) -> list[str]:
        """Each value's label: the table's own, or else the pipeline's."""
        own = self.declared.labels.get(axis.name, {})
        usual = zip(map(str, axis.values), self.pipeline.labels_of(axis.name), strict=True)
        return [own.get(value, label) for value, label in usual]

    @property
    def complete(self) -> bool:
        return not any(part.reason for part in self.parts)

    @property
    def has_margins(self) -> bool:
        return bool(self.showing.replicates) and self.statistic.fitted

    @property
    def has_flags(self) -> bool:
        return self.has_margins or (self.showing.modelled and not self.complete)

    @property
    def has_notes(self) -> bool:
        return not self.complete or bool(self.statistic.why_empty)

    @cached_property
    def warnings(self) -> list[str]:
        """What whoever publishes it should see at once."""
        fate = f"marked {MODELLED}" if self.showing.modelled else "left empty, which does not mean zero"
        geographies: dict[str, list[str]] = {}
        for part in self.parts:
            if part.reason:
                geographies.setdefault(part.reason, []).append(part.geography)
        gaps = [f"{reason}, so figures for {listed(own)} are {fate}." for reason, own in geographies.items()]
        return [*gaps, *self.about_bias()]

    def about_bias(self) -> Iterator[str]:
        """Where clipping at zero swamps the figures, or the measurements show more bias than the margins."""
        if not self.statistic.fitted:
            return
        supports = {part.geography: part.counts.supports[-1] for part in self.parts if not part.counts.reason}
        for warning in swamped(self.name, supports, advise=False):
            yield f"{warning}."
        for part in self.parts:
            bias = part.counts.tables.bias
            if bias and len(bias.severe):
                examples = ", ".join(part.groups.ids.take(bias.severe[:3]).to_pylist())
                yield (
                    f"The margins are too narrow for {len(bias.severe):,} of the areas of {part.geography}, "
                    f"such as {examples}: the measurements show that totals of their size are far more "
                    "biased than the repeats are."
                )

    @property
    def notes(self) -> list[str]:
        """All that stands between the title and the figures."""
        notes = [self.declared.note] if self.declared.note else []
        notes += [*left_out_note(self.pipeline, self.declared.where), *self.warnings]
        if self.showing.modelled and not self.complete:
            notes.append(MODELLED_MEANS)
        if self.has_margins:
            notes.append(
                f"Each figure is followed by its {self.showing.percent} margin of error. {UNRELIABLE_MEANS}"
            )
        elif self.showing.replicates:
            notes.append("They have no margins of error.")
        return notes
