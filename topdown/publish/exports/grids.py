"""The published tables, laid out wide: a row for each area and a column for each count."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

import numpy as np
import pyarrow as pa

from topdown.common.arrays import Counts, Ints
from topdown.common.margins import Axis, Value
from topdown.common.schema import Schema
from topdown.pipeline.model import Pipeline
from topdown.pipeline.tables import MOST_COLUMNS, Table
from topdown.publish.breakdown import Breakdown
from topdown.publish.exports.areas import IN_NONE, AreaTables, Rows
from topdown.publish.exports.destination import distinct
from topdown.publish.exports.files import MARK
from topdown.publish.exports.notes import Entry, condition, listed

TOTAL = "Total"
_DEFAULT_CELLS = 64
"""A query with more cells than this makes too wide a table to publish unasked."""
_STUBS = {
    "geography": "The level or overlay. Each covers everybody once, so never add rows of two",
    "area": f"The area's id, as text. In an overlay, {IN_NONE} is everywhere outside its areas",
    "within": "The id of the area above it in the hierarchy",
}


@dataclass(frozen=True)
class Column:
    headings: tuple[str, ...]
    """Its headings, from the widest to its own."""
    meaning: str


@dataclass(frozen=True, eq=False)
class Grid:
    """A table to publish. `blocks` yields its rows: the `stubs` that name an area, then the `columns`."""

    name: str
    title: str
    note: str | None
    geographies: list[Rows]
    stubs: list[str]
    columns: list[Column]
    blocks: Callable[[], Iterator[list[pa.Array]]]

    def __len__(self) -> int:
        return sum(len(rows.ids) for rows in self.geographies)

    @property
    def headings(self) -> list[str]:
        return distinct([*self.stubs, *(" / ".join(column.headings) for column in self.columns)], [MARK])

    def entries(self, file: str) -> list[Entry]:
        meanings = [*map(_STUBS.__getitem__, self.stubs), *(column.meaning for column in self.columns)]
        return [Entry(file, *each) for each in zip(self.headings, meanings, strict=True)]


def default_tables(pipeline: Pipeline) -> dict[str, Table]:
    """A table for each attribute, and for each other query that is narrow enough to read."""
    margins: dict[tuple[str, ...], str] = {(name,): name for name in pipeline.attributes}
    for name, axes in pipeline.queries.items():
        if axes and pipeline.cells.margin(axes).size <= _DEFAULT_CELLS:
            margins.setdefault(axes, name)
    tables = {}
    for by, name in zip(margins, distinct(margins.values()), strict=True):
        if Table(by=by).width(pipeline.cells) <= MOST_COLUMNS:
            tables[name] = Table(by=by)
        else:
            logging.getLogger("topdown").warning("%s has too many values for a table, and is left out.", name)
    return tables or {"total": Table()}


def stubs_of(pipeline: Pipeline, geographies: list[Rows]) -> list[str]:
    """The columns that name an area. Where levels are prefixes, its id shows its parent already."""
    nested = any(level.column for level in list(pipeline.geography.levels.values())[:-1])
    return list(_STUBS)[: 2 + (nested and any(rows.name in pipeline.levels[1:] for rows in geographies))]


def make_grids(sums: AreaTables, tables: Mapping[str, Table]) -> list[Grid]:
    release = sums.release
    pipeline = release.pipeline
    rows_of = cache(partial(Rows.of, release))

    def blocks(table: Table, geographies: list[Rows]) -> Iterator[list[pa.Array]]:
        layout, stubs = _Layout.of(table, pipeline.cells), stubs_of(pipeline, geographies)
        for rows in geographies:
            key = str(pipeline.geographies.index(rows.name))
            if not sums.scratch.has(key):
                sums.add_up(key, rows.of_smallest)
            for part, counts in sums.read(key, range(len(rows.ids)), len(layout.order)):
                values = layout.values(counts, part.stop - part.start)
                yield [*rows.stubs(part)[: len(stubs)], *map(pa.array, values)]

    grids = []
    for name, table in tables.items():
        geographies = [rows_of(each) for each in table.geographies or pipeline.geographies]
        title = table.title or _title(table)
        columns, stubs = _columns(table, pipeline.cells), stubs_of(pipeline, geographies)
        grids.append(
            Grid(name, title, table.note, geographies, stubs, columns, partial(blocks, table, geographies))
        )
    return grids


@dataclass(frozen=True, eq=False)
class _Layout:
    """How a table's columns follow from the cells."""

    entries: Ints
    """`(cells,)`: one more than each cell's entry in the table's margin, or 0 if it is not counted."""
    sizes: list[int]
    """The size of the margin at each of the table's depths."""
    order: Ints
    """Where each column stands among those margins, side by side."""

    @staticmethod
    def of(table: Table, schema: Schema) -> "_Layout":
        shown, entries = (
            [each.tolist() for each in Breakdown(schema, table.by, table.where).shown],
            np.zeros(schema.size, np.int64),
        )
        for name, positions in zip(table.by, shown, strict=True):
            entries = entries * len(positions) + np.searchsorted(positions, schema.codes(schema.axis(name)))
        sizes = [math.prod(map(len, shown[:depth])) for depth in table.depths]
        keys = _keys(table, schema)
        order = np.array(sorted(range(len(keys)), key=keys.__getitem__))
        return _Layout(np.where(schema.select(table.where), entries + 1, 0), sizes, order)

    def values(self, counts: Counts, areas: int) -> Ints:
        """`(columns, areas)`."""
        margin = counts.margin(areas, self.entries, self.sizes[-1] + 1)[:, 1:]
        return np.hstack([margin.reshape(areas, size, -1).sum(axis=2) for size in self.sizes]).T[self.order]


def _keys(table: Table, schema: Schema) -> list[tuple[int, ...]]:
    """The positions that each column fixes, margin by margin. Sorted, each total precedes its parts."""
    shown = [each.tolist() for each in Breakdown(schema, table.by, table.where).shown]
    return [key for depth in table.depths for key in product(*shown[:depth])]


def _columns(table: Table, schema: Schema) -> list[Column]:
    axes, columns = schema.margin(table.by).axes, []
    for key in sorted(_keys(table, schema)):
        fixed = [(axis, axis.values[position]) for axis, position in zip(axes, key, strict=False)]
        headings = [_label(table, axis, value) for axis, value in fixed]
        where = table.where | {axis.name: (value,) for axis, value in fixed}
        meaning = f"The count where {condition(where)}" if where else "The total count"
        columns.append(Column((*headings, *[TOTAL] * (len(key) < len(axes) or not axes)), meaning))
    return columns


def _label(table: Table, axis: Axis, value: Value) -> str:
    """A bare number would not say what it is a value of."""
    plain = f"{axis.name} {value}" if isinstance(value, int) else value
    return table.labels.get(axis.name, {}).get(str(value), plain)


def _title(table: Table) -> str:
    title = f"Count by {listed(table.by)}" if table.by else "Total count"
    return f"{title}, where {condition(table.where)}" if table.where else title
