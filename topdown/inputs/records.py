"""The confidential input, as counts of the geography's smallest areas and the schema's cells.

Messages name files, lines and values, so this runs in the user's own process and never on a worker.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from topdown.common import limits
from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.geography.tree import Geography
from topdown.inputs.cells import CellReader
from topdown.inputs.doubts import Doubts
from topdown.inputs.households import read_joined
from topdown.inputs.ids import AreaIndex, area_column
from topdown.inputs.layout import Layout
from topdown.inputs.numbers import whole_numbers
from topdown.inputs.subtotals import MOST_AREAS, Subtotals
from topdown.inputs.tables import Chunk, read_table, table_name
from topdown.pipeline.model import Pipeline
from topdown.pipeline.sources import Input


def read_records(pipeline: Pipeline, geography: Geography) -> Iterator[Counts]:
    """The input in chunks of bounded size, neither sorted nor added up, without zero counts.

    Every row is either counted or refused with a `UserError`, which may come after earlier chunks.
    """
    source = pipeline.input
    if source is None:
        raise UserError("input: this section is required to read the confidential records")
    if source.reports:
        raise UserError("input.reports: this needs true records, and the input holds randomised reports")
    if pipeline.joined:
        yield from (rows.counts for rows in read_joined(pipeline, geography))
        return
    for _, rows in read_rows(pipeline, source, geography):
        kept = slice(None) if rows.counts.all() else np.flatnonzero(rows.counts)
        yield Counts(*(field[kept] for field in rows))


def read_truth(pipeline: Pipeline, geography: Geography) -> Counts:
    """The whole confidential input, sorted, with areas as rows of the geography."""
    return Counts.join([chunk.summed() for chunk in read_records(pipeline, geography)]).summed()


def read_rows(
    pipeline: Pipeline, source: Input, geography: Geography, amounts: Sequence[str] = ()
) -> Iterator[tuple[Chunk, Counts]]:
    """Each chunk, which has the columns `amounts` too, and an entry for each of its rows.

    A wide table has an entry for each row of its first column of counts, then of its second, and so on.
    """
    layout = Layout.of(pipeline, source)
    numbers = [*layout.counts, *amounts]
    columns = list(dict.fromkeys([*source.area_columns, *layout.headings.values(), *numbers]))
    index, reader = AreaIndex(geography.levels[-1].ids), CellReader(pipeline, layout.headings)
    doubts, subtotals = Doubts(source, columns), _subtotals(pipeline, layout, geography)
    room = limits.POPULATION
    for chunk in read_table(source, columns, "input", numbers=numbers):
        areas, cells = index.positions(area_column(chunk, source.area)), reader.cells(chunk)
        parts = [
            Counts(areas, cells + offset if offset else cells, whole_numbers(chunk.column(heading)))
            for heading, offset in layout.counts.items()
        ] or [Counts(areas, cells, np.ones(len(chunk), np.int64))]
        for part in parts:
            room = _room_left(room, part.counts, chunk)
        rows = parts[0] if len(parts) == 1 else Counts.join(parts)
        doubts.add(chunk, parts[0])
        if subtotals:
            subtotals.add(rows)
        yield chunk, rows
    doubts.check(len(geography.table) * pipeline.cells.size, limits.POPULATION - room)
    if subtotals:
        subtotals.check(table_name(source.path, "input"))


def _subtotals(pipeline: Pipeline, layout: Layout, geography: Geography) -> Subtotals | None:
    searched = layout.counts and not pipeline.geography.all_areas and len(geography.table) <= MOST_AREAS
    return Subtotals(geography) if searched else None


def _room_left(room: int, counts: Ints, chunk: Chunk) -> int:
    """No count is over 2**40 and no chunk has 2**23 rows, so the sums cannot overflow."""
    total = int(counts.sum())
    if total > room:
        row = int(np.argmax(np.cumsum(counts) > room))
        raise UserError(f"{chunk.place(row)}: here the counts pass the limit of {limits.POPULATION:,} in all")
    return room - total
