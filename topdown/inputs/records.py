"""The confidential input, as counts of the geography's smallest areas and the schema's cells.

Messages name files, lines and values, so this runs in the user's own process and never on a worker.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from topdown.common import limits
from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError, unknown
from topdown.common.schema import Schema
from topdown.geography.tree import Geography
from topdown.inputs.columns import Column, Labels, whole_numbers
from topdown.inputs.header import Request
from topdown.inputs.ids import AreaIndex, area_column
from topdown.inputs.tables import Chunk, read_chunks
from topdown.pipeline.model import Pipeline
from topdown.pipeline.sources import Input


@dataclass(frozen=True)
class _Layout:
    """A row's count in column `c` goes to cell `counts[c]`, plus a step for each position of each label."""

    labels: Mapping[str, tuple[Labels, int]]
    counts: Mapping[str | None, int]
    """`None` stands for a column of ones: each row is a record."""


def read_records(pipeline: Pipeline, geography: Geography) -> Iterator[Counts]:
    """The input in chunks of bounded size, neither sorted nor added up, without zero counts.

    Every row is either counted or refused with a `UserError`, which may come after earlier chunks.
    """
    source = pipeline.input
    if source is None:
        raise UserError("input: this section is required to read the confidential records")
    if source.reports:
        raise UserError("input.reports: this needs true records, and the input holds randomised reports")
    layout = _layout(source, pipeline.cells)
    columns = [*source.area_columns, *layout.labels, *filter(None, layout.counts)]
    request = Request(columns, "input", source.encoding, source.sheet, source.ignore if source.wide else None)
    index = AreaIndex(geography.levels[-1].ids)
    room = limits.POPULATION
    for chunk in read_chunks(source.path, request):
        areas = index.positions(area_column(chunk, source.area))
        cells = _cells(chunk, layout)
        parts = []
        for name, offset in layout.counts.items():
            counts = np.ones(len(chunk), np.int64) if name is None else whole_numbers(chunk.column(name))
            room = _room_left(room, counts, chunk)
            kept = slice(None) if counts.all() else np.flatnonzero(counts)
            parts.append(Counts(areas[kept], cells[kept] + offset, counts[kept]))
        yield parts[0] if len(parts) == 1 else Counts.join(parts)


def read_truth(pipeline: Pipeline, geography: Geography) -> Counts:
    """The whole confidential input, sorted, with areas as rows of the geography."""
    return Counts.join([chunk.summed() for chunk in read_records(pipeline, geography)]).summed()


def _cells(chunk: Chunk, layout: _Layout) -> Ints:
    cells = np.zeros(len(chunk), np.int64)
    for name, (labels, step) in layout.labels.items():
        column = chunk.column(name)
        cells += (labels.positions(column).astype(np.int64) * step).take(column.codes)
    return cells


def _room_left(room: int, counts: Ints, chunk: Chunk) -> int:
    """No count is over 2**40 and no chunk has 2**23 rows, so the sums cannot overflow."""
    total = int(counts.sum())
    if total > room:
        row = int(np.argmax(np.cumsum(counts) > room))
        raise UserError(f"{chunk.place(row)}: here the counts pass the limit of {limits.POPULATION:,} in all")
    return room - total


def _layout(source: Input, schema: Schema) -> _Layout:
    axes = {
        axis.name: (Labels(axis), math.prod(schema.shape[axis.attribute + 1 :])) for axis in schema.attributes
    }
    wide = _wide_columns(source, schema)
    across = next(iter(wide.values()), {}).keys()
    counts: dict[str | None, int] = {} if wide else {source.count: 0}
    for heading, values in wide.items():
        if values.keys() != across:
            raise UserError(
                f"input.wide.{heading}: every column must give the same attributes: {list(across)}"
            )
        counts[heading] = sum(_offset(axes, name, value, heading) for name, value in values.items())
    down = [name for name in axes if name not in across]
    headings = [source.columns.get(name, name) for name in down]
    read = [*source.area_columns, *headings, *filter(None, counts)]
    for heading, times in Counter(read).items():
        if times > 1 and not (times == 2 and heading in source.area_columns and heading in headings):
            raise UserError(f"input: the column {heading!r} is given two meanings")
    return _Layout({heading: axes[name] for name, heading in zip(down, headings, strict=True)}, counts)


def _wide_columns(source: Input, schema: Schema) -> Mapping[str, Mapping[str, str]]:
    """The heading of each column of counts in a wide table, and the values that it stands for."""
    if not isinstance(source.wide, str):
        return source.wide or {}
    values = {axis.name: axis.values for axis in schema.attributes}
    if source.wide not in values:
        raise UserError(f"input.wide: {unknown('attribute', source.wide, values)}")
    return {str(value): {source.wide: str(value)} for value in values[source.wide]}


def _offset(axes: Mapping[str, tuple[Labels, int]], name: str, value: str, heading: str) -> int:
    if name not in axes:
        raise UserError(f"input.wide.{heading}: {unknown('attribute', name, axes)}")
    labels, step = axes[name]
    return (
        int(labels.positions(Column.of(name, pa.array([value]), lambda _: f"input.wide.{heading}"))[0]) * step
    )
