"""A published table laid out wide, with a row for each area and a column for each figure, and so as CSV."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common import limits
from topdown.common.errors import UserError
from topdown.common.schedule import progress
from topdown.publish.breakdown import Outline
from topdown.publish.exports import files
from topdown.publish.exports.files import MARK, Destination, distinct, plain_name, repeated, write_rows
from topdown.publish.exports.notes import DictionaryEntry, condition, write_notes
from topdown.publish.groups import IN_NONE, Groups
from topdown.publish.replicates.margins import Replicated
from topdown.publish.statistics import StatisticFigures
from topdown.publish.table import MODELLED, UNRELIABLE, UNRELIABLE_MEANS, PublishedTable, Showing
from topdown.release.reader import Release

_STUBS = {
    "geography": "The level or overlay. Each covers everybody, so never add rows of two",
    "area": f"The area's id, as text. In an overlay, {IN_NONE} is everywhere outside its areas",
    "name": "The area's name",
    "within": "The id of the area above it in the hierarchy",
}
_FLAGS = ("", UNRELIABLE, MODELLED, "", "")
"""For each `Status`."""


@dataclass(frozen=True)
class GridColumn:
    headings: tuple[str, ...]
    """From the widest to its own."""
    meaning: str
    style: str = "number"
    part: str = ""
    """What it says of the figure with those headings, such as its margin, if it is not the figure."""
    width: int = 0
    """The length of its longest text."""


NOTE = GridColumn(("note",), "Why figures of this row are empty or modelled, if any are", "text", width=40)


@dataclass(frozen=True, eq=False)
class Grid:
    """Rows and columns to write. `blocks` yields the rows: the `stubs` that name each, then the `columns`."""

    name: str
    title: str
    notes: list[str]
    geographies: list[str]
    length: int
    stubs: list[GridColumn]
    columns: list[GridColumn]
    blocks: Callable[[], Iterator[list[pa.Array]]]

    @property
    def headings(self) -> list[str]:
        own = (" / ".join(filter(None, [*each.headings, each.part])) for each in self.stubs + self.columns)
        return distinct(own, [MARK])

    def entries(self, file: str) -> list[DictionaryEntry]:
        columns = zip(self.headings, self.stubs + self.columns, strict=True)
        return [DictionaryEntry(file, heading, column.meaning) for heading, column in columns]


def export_csv(
    releases: Sequence[Release], tables: Sequence[PublishedTable], destination: Destination
) -> None:
    entries, private = [], all(each.private for each in releases)
    names = distinct([plain_name(table.name) for table in tables], [Path(files.DICTIONARY).stem], most=60)
    with progress("Writing", len(tables), "table") as advance:
        for name, grid in zip(names, map(wide_grid, tables), strict=True):
            path = destination.folder / f"{name}.csv"
            headings = grid.headings
            write_rows(path, (pa.table(block, headings) for block in grid.blocks()), private)
            entries += [DictionaryEntry(path.name, "", text) for text in (grid.title, *grid.notes)]
            entries += grid.entries(path.name)
            advance()
    write_notes(destination, releases, about_grids(tables[0].showing), entries)


def about_grids(showing: Showing) -> list[str]:
    """How the methods note begins."""
    layout = "Each table has the figures of every area, zeros included."
    return [layout, *showing.about_margins(), UNRELIABLE_MEANS] if showing.replicates else [layout]


def wide_grid(table: PublishedTable) -> Grid:
    if (width := table.statistic.counts.width) > limits.COLUMNS:
        raise UserError(
            f"tables.{table.name}: the table has {width:,} columns; the limit is {limits.COLUMNS:,}. Use "
            "--format sdmx, or give narrower tables with --tables"
        )
    texts = [_area_texts(geography, part.counts.groups) for geography, part in table.parts.items()]
    stubs = {}
    for name, meaning in _STUBS.items():
        if widths := [longest(each[name]) for each in texts if name in each]:
            stubs[name] = GridColumn((name,), meaning, "text", width=max(widths))
    values = None
    if axis := table.statistic.axis:  # Numbers stay numbers, unless they have labels.
        labels = table.labels(axis)
        values = pa.array(axis.values if labels == list(map(str, axis.values)) else labels)
    flags = _FLAGS if table.has_margins or table.has_modelled else ()
    columns = list(_columns(table, 0 if values is None else longest(values), bool(flags)))
    has_notes = not table.complete or bool(table.statistic.why_empty)

    def blocks() -> Iterator[list[pa.Array]]:
        for part, own in zip(table.parts.values(), texts, strict=True):
            for rows in part.counts.slices():
                kinds, areas = part.figures(part.counts.read(rows)), rows.stop - rows.start
                arrays = list(table.arrays(kinds, values, flags))
                block = [own[name][rows] if name in own else pa.nulls(areas, pa.string()) for name in stubs]
                block += [each.slice(start, areas) for start in table.order * areas for each in arrays]
                yield [*block, _notes(part, kinds, table.showing)] if has_notes else block

    return Grid(
        name=table.name,
        title=table.title,
        notes=table.notes,
        geographies=list(table.parts),
        length=sum(len(each["area"]) for each in texts),
        stubs=list(stubs.values()),
        columns=[*columns, NOTE] if has_notes else columns,
        blocks=blocks,
    )


def longest(texts: pa.Array) -> int:
    return int(pc.max(pc.utf8_length(texts.cast(pa.string()))).as_py() or 0)


def _area_texts(geography: str, groups: Groups) -> dict[str, pa.Array]:
    """What each of `_STUBS` says of the geography's areas, if it says anything."""
    texts = repeated(geography, len(groups)), groups.ids, groups.names, groups.parents
    return {name: own for name, own in zip(_STUBS, texts, strict=True) if own is not None}


def _columns(table: PublishedTable, width: int, flagged: bool) -> Iterator[GridColumn]:
    """For each entry and each kind of figure, its column and any for its margin and flag."""
    about_margin = f"The {table.showing.percent} margin of error of the figure to its left"
    about_flag = f"Whether that figure is {UNRELIABLE} or {MODELLED}"
    labels = [_headings(table, outline) for outline in table.outlines]
    for key in table.keys[table.order].tolist():
        where = dict(table.declared.where)
        fixed = []
        is_total = is_subtotal = not key or 0 in key
        for outline, number, own in zip(table.outlines, filter(None, key), labels, strict=False):
            code = outline.codes[number - 1]
            where[code.axis.name] = (code.value,)
            fixed.append(own[number - 1])
            is_subtotal |= code.axis is not outline.levels[-1]
        entry = (*fixed, "Total") if is_total else tuple(fixed)
        among = f" where {condition(where)}" if where else ""
        for headings, meaning, own_style in table.statistic.columns(entry, among):
            style = own_style or ("total" if is_subtotal else "number")
            yield GridColumn(headings, meaning, style, width=width)
            if table.has_margins:
                yield GridColumn(headings, about_margin, f"{style} margin", "margin")
            if flagged:
                yield GridColumn(headings, about_flag, "flag", "flag")


def _headings(table: PublishedTable, outline: Outline) -> list[str]:
    """A bare number would not say what it is a value of, nor would a label that two levels have."""
    of_levels = [table.labels(level) for level in outline.levels]
    labels = [of_levels[code.depth][code.position] for code in outline.codes]
    uses, headings = Counter(labels), []
    for code, label in zip(outline.codes, labels, strict=True):
        is_bare = isinstance(code.value, int) and label.removesuffix("+") == str(code.value)
        headings.append(f"{code.axis.name} {label}" if is_bare or uses[label] > 1 else label)
    return headings


def _notes(part: StatisticFigures, kinds: Mapping[str, Replicated], showing: Showing) -> pa.Array:
    determined = np.hstack([each.determined for each in kinds.values()]).all(axis=1)
    meaningless = np.hstack([np.isnan(each.published) for each in kinds.values()]).any(axis=1)
    notes = showing.notes(part.reason, np.asarray(determined))
    return pc.if_else(meaningless, part.why_empty, notes) if part.why_empty else notes
