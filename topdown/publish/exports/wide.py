"""A published table laid out wide, with a row for each area and a column for each figure, and so as CSV."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common import limits
from topdown.common.errors import UserError
from topdown.common.schedule import progress
from topdown.publish.breakdown import Outline
from topdown.publish.exports.files import DICTIONARY, MARK, Destination, distinct, plain_name, write_rows
from topdown.publish.exports.notes import DictionaryEntry, condition, write_notes
from topdown.publish.groups import IN_NONE
from topdown.publish.table import MODELLED, UNRELIABLE, UNRELIABLE_MEANS, PublishedTable, Showing, TablePart
from topdown.release.reader import Release

_STUBS = {
    "geography": "The level or overlay. Each covers everybody, so never add rows of two",
    "area": f"The area's id, as text. In an overlay, {IN_NONE} is everywhere outside its areas",
    "name": "The area's name",
    "within": "The id of the area above it in the hierarchy",
}
_DECIMALS = 6
"""Enough for any mean, and few enough to hide the rounding of floats."""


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
    names = distinct([plain_name(table.name) for table in tables], [Path(DICTIONARY).stem], most=60)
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
    if (width := table.parts[0].counts.width) > limits.COLUMNS:
        raise UserError(
            f"tables.{table.name}: the table has {width:,} columns; the limit is {limits.COLUMNS:,}. Use "
            "--format sdmx, or give narrower tables with --tables"
        )
    stubs = _stubs(table.parts)
    columns = [column for figure in _figure_columns(table) for column in _with_margin_and_flag(table, figure)]
    return Grid(
        name=table.name,
        title=table.title,
        notes=table.notes,
        geographies=[part.geography for part in table.parts],
        length=sum(len(part.groups) for part in table.parts),
        stubs=list(stubs.values()),
        columns=[*columns, NOTE] if table.has_notes else columns,
        blocks=lambda: (block for part in table.parts for block in _blocks(table, part, list(stubs))),
    )


def longest(texts: pa.Array) -> int:
    return int(pc.max(pc.utf8_length(texts.cast(pa.string()))).as_py() or 0)


def _area_texts(part: TablePart) -> dict[str, pa.Array]:
    """What each of `_STUBS` says of the geography's areas, if it says anything."""
    groups = part.groups
    geography = pa.repeat(part.geography, len(groups))
    texts = {"geography": geography, "area": groups.ids, "name": groups.names, "within": groups.parents}
    return {name: own for name, own in texts.items() if own is not None}


def _stubs(parts: Sequence[TablePart]) -> dict[str, GridColumn]:
    """The columns that name an area in any of the geographies."""
    texts = [_area_texts(part) for part in parts]
    stubs = {}
    for name, meaning in _STUBS.items():
        if widths := [longest(each[name]) for each in texts if name in each]:
            stubs[name] = GridColumn((name,), meaning, "text", width=max(widths))
    return stubs


def _figure_columns(table: PublishedTable) -> Iterator[GridColumn]:
    """For each entry, a column for each kind of figure."""
    outlines = table.outlines
    labels = [_headings(table, outline) for outline in outlines]
    width = longest(_values(table)) if table.statistic.axis else 0
    for key in table.keys[table.order].tolist():
        where = dict(table.declared.where)
        fixed = []
        is_total = is_subtotal = not key or 0 in key
        for outline, number, own in zip(outlines, filter(None, key), labels, strict=False):
            code = outline.codes[number - 1]
            where[code.axis.name] = (code.value,)
            fixed.append(own[number - 1])
            is_subtotal |= code.axis is not outline.levels[-1]
        headings = (*fixed, "Total") if is_total else tuple(fixed)
        among = f" where {condition(where)}" if where else ""
        for whole, meaning, style in table.statistic.columns(headings, among):
            yield GridColumn(whole, meaning, style or ("total" if is_subtotal else "number"), width=width)


def _headings(table: PublishedTable, outline: Outline) -> list[str]:
    """A bare number would not say what it is a value of, nor would a label that two levels have."""
    of_levels = [table.labels(level) for level in outline.levels]
    labels = [of_levels[code.depth][code.position] for code in outline.codes]
    uses, headings = Counter(labels), []
    for code, label in zip(outline.codes, labels, strict=True):
        is_bare = isinstance(code.value, int) and label.removesuffix("+") == str(code.value)
        headings.append(f"{code.axis.name} {label}" if is_bare or uses[label] > 1 else label)
    return headings


def _values(table: PublishedTable) -> pa.Array:
    """What a figure may be, if it is a position on an axis. Numbers stay numbers, unless they have labels."""
    axis = table.pipeline.cells.axis(table.amount)
    labels = table.labels(axis)
    return pa.array(axis.values if labels == list(map(str, axis.values)) else labels)


def _with_margin_and_flag(table: PublishedTable, figure: GridColumn) -> Iterator[GridColumn]:
    yield figure
    if table.has_margins:
        meaning = f"The {table.showing.percent} margin of error of the figure to its left"
        style = f"{figure.style} margin" if figure.style in ("sum", "mean") else "margin"
        yield replace(figure, meaning=meaning, style=style, part="margin")
    if table.has_flags:
        meaning = f"Whether that figure is {UNRELIABLE} or {MODELLED}"
        yield replace(figure, meaning=meaning, style="flag", part="flag", width=0)


def _blocks(table: PublishedTable, part: TablePart, stubs: Sequence[str]) -> Iterator[list[pa.Array]]:
    """The geography's rows."""
    texts, order = _area_texts(part), table.order.tolist()
    for run in part:
        arrays = []
        for kind in run.kinds:
            figures = run.figures(kind)
            if table.statistic.axis:
                figures = _values(table).take(figures.cast(pa.int64()))
            arrays.append(figures)
            if table.has_margins:
                arrays.append(run.margins(kind))
            if table.has_flags:
                arrays.append(run.flags(kind))
        areas, entries = run.rows.stop - run.rows.start, len(table.keys)
        by_entry = np.arange(areas * entries).reshape(areas, entries).T.ravel()
        arrays = [rounded(each).take(by_entry) for each in arrays]
        block = [texts[name][run.rows] if name in texts else pa.nulls(areas, pa.string()) for name in stubs]
        block += [each.slice(entry * areas, areas) for entry in order for each in arrays]
        if table.has_notes:
            determined = np.asarray(run.determined.all(axis=1))
            block.append(part.notes(determined, np.asarray(run.meaningless.any(axis=1))))
        yield block


def rounded(figures: pa.Array) -> pa.Array:
    return pc.round(figures, _DECIMALS) if pa.types.is_floating(figures.type) else figures
