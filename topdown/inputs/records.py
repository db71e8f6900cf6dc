"""The confidential input, as counts of the geography's smallest areas and the schema's cells.

Messages name files, lines and values, so this runs in the user's own process and never on a worker.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from topdown.common import limits
from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.geography.tree import Geography
from topdown.inputs.cells import CellReader, InputLayout, counted_amounts, read_amounts
from topdown.inputs.chunks import Chunk, read_table, table_name
from topdown.inputs.columns import whole_numbers
from topdown.inputs.doubts import MOST_AREAS, Doubts, Subtotals
from topdown.inputs.households import read_joined
from topdown.inputs.ids import AreaIndex, area_column
from topdown.pipeline.households import sum_columns
from topdown.pipeline.model import Pipeline
from topdown.pipeline.sources import Input
from topdown.privacy.measure import InputRows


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
    layout = InputLayout.of(pipeline, source)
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


def _subtotals(pipeline: Pipeline, layout: InputLayout, geography: Geography) -> Subtotals | None:
    searched = layout.counts and not pipeline.geography.all_areas and len(geography.table) <= MOST_AREAS
    return Subtotals(geography) if searched else None


def _room_left(room: int, counts: Ints, chunk: Chunk) -> int:
    """No count is over 2**40 and no chunk has 2**23 rows, so the sums cannot overflow."""
    total = int(counts.sum())
    if total > room:
        row = int(np.argmax(np.cumsum(counts) > room))
        raise UserError(f"{chunk.place(row)}: here the counts pass the limit of {limits.POPULATION:,} in all")
    return room - total


def read_input(pipeline: Pipeline, geography: Geography, scratch: Path | None = None) -> Iterator[InputRows]:
    """As `read_records`, with each record's amount for every sum. `scratch` is a confidential folder."""
    chunks = read_joined(pipeline, geography, scratch) if pipeline.joined else _one_file(pipeline, geography)
    records = 0
    for rows in chunks:
        records += len(rows.counts.counts)
        for name, each in pipeline.sums.items():
            if records > each.most_records:
                raise UserError(
                    f"sums.{name}: with these ends and this unit, a sum is exact for {each.most_records:,} "
                    "records, and the input has more. Narrow the ends, or give the amounts in a larger unit"
                )
        yield rows


def read_true_sums(pipeline: Pipeline, geography: Geography, clipped: bool = True) -> dict[str, Counts]:
    """Each sum's confidential table `(smallest areas, entries)`, in whole units."""
    declared = pipeline.sums
    parts: dict[str, list[Counts]] = {name: [] for name in declared}
    for rows in read_input(pipeline, geography) if declared else ():
        for name, each in declared.items():
            amounts = rows.amounts[name].clip(*each.ends) if clipped else rows.amounts[name]
            parts[name].append(each.entries(pipeline.cells, rows.counts._replace(counts=amounts)).summed())
    return {name: Counts.join(own).summed() for name, own in parts.items()}


def read_left_out(pipeline: Pipeline, geography: Geography) -> Counts:
    """The confidential table of the persons whom the cap leaves out, by smallest area and cell."""
    if not (pipeline.joined and pipeline.joined.max_persons):
        return Counts.join([])
    without_sums = pipeline.model_copy(update={"sums": {}})  # Those past the cap need no amount.
    everybody = [rows.counts.summed() for rows in read_joined(without_sums, geography, capped=False)]
    kept = [rows.counts.summed() for rows in read_joined(pipeline, geography)]
    return Counts.join([*everybody, *(part._replace(counts=-part.counts) for part in kept)]).summed()


def _one_file(pipeline: Pipeline, geography: Geography) -> Iterator[InputRows]:
    if not (pipeline.sums and pipeline.input):
        yield from (InputRows(counts, {}) for counts in read_records(pipeline, geography))
        return
    headings = sum_columns(pipeline)
    for chunk, counts in read_rows(pipeline, pipeline.input, geography, list(headings.values())):
        amounts = {}
        for name, each in pipeline.sums.items():
            column = chunk.column(headings[name])
            amounts[name] = counted_amounts(
                pipeline, name, read_amounts(column, each), counts.cells, column.error
            )
        yield InputRows(counts, amounts)
