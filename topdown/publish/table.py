"""The one table behind `tabulate` and every export: each figure with its margin, its flag and its note.

It decides what is shown, and what the reader must be told. A format only lays it out.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from topdown.common import limits
from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Axis
from topdown.common.terminal import listed
from topdown.pipeline.constraints import KEPT, PAST_CAP
from topdown.pipeline.determined import swamped
from topdown.pipeline.households import left_out_note
from topdown.pipeline.model import PathName, Pipeline
from topdown.pipeline.tables import Table
from topdown.publish.breakdown import Outline
from topdown.publish.exports.notes import condition, spoken, title_of
from topdown.publish.figures import Figures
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
_ENOUGH_RUNS = 10
"""With fewer replicates, a margin is itself uncertain by about a quarter or more."""
_DECIMALS = 6
"""Enough for any mean, and few enough to hide the rounding of floats."""


class Status(IntEnum):
    """What became of a figure. With the last two it is left empty."""

    NORMAL = 0
    UNRELIABLE = 1
    MODELLED = 2
    UNMEASURED = 3
    MEANINGLESS = 4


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

    def show(self, own: Replicated) -> tuple[pa.Array, pa.Array | None, Ints]:
        """The figures, any margins of error and each `Status`. They go through the areas, entry by entry."""
        statuses, margins = np.zeros_like(own.published, np.int8), None
        if len(own.values) > 1:
            widths = own.margins(self.interval)
            statuses[:] = own.unreliable(widths)
            known = np.isfinite(widths)
            margins = _column(np.where(known, widths, 0).astype(own.values.dtype), known)
        guessed = Status.MODELLED if self.modelled else Status.UNMEASURED
        np.copyto(statuses, guessed.value, where=~own.determined)
        shown = own.shown(self.modelled)
        np.copyto(statuses, Status.MEANINGLESS.value, where=~shown & (own.determined | self.modelled))
        return _column(own.published, shown), margins, statuses.ravel("F")

    def notes(self, reason: str, determined: Bools) -> pa.Array:
        """For each of some figures, or rows of them, why it is not determined, if it is not."""
        fate = MODELLED.capitalize() if self.modelled else "Left empty"
        return pc.if_else(determined, "", f"{fate}: {reason[:1].lower()}{reason[1:]}")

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


def _column(values: NDArray[Any], known: Bools) -> pa.Array:
    return pa.array(values.ravel("F"), mask=None if known.all() else ~known.ravel("F"))


def _rounded(figures: pa.Array) -> pa.Array:
    return pc.round(figures, _DECIMALS) if pa.types.is_floating(figures.type) else figures


@dataclass(frozen=True, eq=False)
class PublishedTable:
    """`declared` has its title, note, entries and labels. `pipeline` has any new recodes.

    `parts` are its figures in each geography.
    """

    name: str
    declared: Table
    pipeline: Pipeline
    showing: Showing
    parts: Mapping[str, StatisticFigures]

    @property
    def statistic(self) -> StatisticFigures:
        """In the first geography. The others have the same kind, and the same entries."""
        return next(iter(self.parts.values()))

    def arrays(
        self, kinds: Mapping[str, Replicated], values: pa.Array | None, flags: Sequence[str]
    ) -> Iterator[pa.Array]:
        """For each kind, what `Showing.show` gives, with `flags` for the statuses if they are wanted.

        Figures that are positions on an axis are given as its `values`.
        """
        for figures, margins, statuses in map(self.showing.show, kinds.values()):
            yield _rounded(figures) if values is None else values.take(figures.cast(pa.int64()))
            if margins is not None:
                yield _rounded(margins)
            if flags:
                yield pa.DictionaryArray.from_arrays(statuses, flags, safe=False)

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
        for each in self.statistic.counts.parts:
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
        whole = self.statistic.counts.parts[-1]
        margins = math.prod(len(each.levels) + 1 for each in self.outlines)
        if margins > limits.MARGINS or sum(each.size for each in whole.margins()) > limits.CUBE:
            raise UserError(
                f"tables.{self.name}: it passes the limit of {limits.MARGINS:,} margins, or of "
                f"{limits.CUBE:,} figures in each area with them. Give smaller tables with --tables"
            )
        breakdowns = whole.margins()
        parts = {
            geography: replace(part, counts=Figures(part.counts.tables, breakdowns))
            for geography, part in self.parts.items()
        }
        return replace(self, parts=parts)

    def labels(self, axis: Axis) -> list[str]:
        """Each value's label: the table's own, or else the pipeline's."""
        own = self.declared.labels.get(axis.name, {})
        usual = zip(map(str, axis.values), self.pipeline.labels_of(axis.name), strict=True)
        return [own.get(value, label) for value, label in usual]

    @cached_property
    def complete(self) -> bool:
        return not any(part.reason for part in self.parts.values())

    @property
    def has_margins(self) -> bool:
        return bool(self.showing.replicates) and self.statistic.fitted

    @property
    def has_modelled(self) -> bool:
        return self.showing.modelled and not self.complete

    @cached_property
    def warnings(self) -> list[str]:
        """What whoever publishes it should see at once."""
        fate = f"marked {MODELLED}" if self.showing.modelled else "left empty, which does not mean zero"
        geographies: dict[str, list[str]] = {}
        for geography, part in self.parts.items():
            if part.reason:
                geographies.setdefault(part.reason, []).append(geography)
        gaps = [f"{reason}, so figures for {listed(own)} are {fate}." for reason, own in geographies.items()]
        return [*gaps, *self.about_bias()]

    def about_bias(self) -> Iterator[str]:
        """Where clipping at zero swamps the figures, or the measurements show more bias than the margins."""
        if not self.statistic.fitted:
            return
        counts = {geography: part.counts for geography, part in self.parts.items()}
        supports = {geography: own.supports[-1] for geography, own in counts.items() if not own.reason}
        for warning in swamped(self.name, supports, advise=False):
            yield f"{warning}."
        for geography, own in counts.items():
            if (bias := own.tables.bias) and len(bias.severe):
                examples = ", ".join(own.groups.ids.take(bias.severe[:3]).to_pylist())
                yield (
                    f"The margins are too narrow for {len(bias.severe):,} of the areas of {geography}, "
                    f"such as {examples}: the measurements show that totals of their size are far more "
                    "biased than the repeats are."
                )

    @property
    def notes(self) -> list[str]:
        """All that stands between the title and the figures."""
        notes = [self.declared.note] if self.declared.note else []
        notes += [*left_out_note(self.pipeline, self.declared.where), *self.warnings]
        if self.has_modelled:
            notes.append(MODELLED_MEANS)
        if self.has_margins:
            notes.append(
                f"Each figure is followed by its {self.showing.percent} margin of error. {UNRELIABLE_MEANS}"
            )
        elif self.showing.replicates:
            notes.append("They have no margins of error.")
        return notes
