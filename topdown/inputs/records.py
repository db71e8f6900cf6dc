"""The confidential input, as counts of the geography's smallest areas and the schema's cells.

Messages name files, lines and values, so this runs in the user's own process and never on a worker.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from topdown.common import limits
from topdown.common.arrays import Counts
from topdown.common.errors import UserError, unknown
from topdown.geography.tree import Geography
from topdown.inputs.cells import CellReader, counted_amounts, read_amounts, with_marks
from topdown.inputs.doubts import Doubts, Subtotals, refusing_clipped
from topdown.inputs.grids import Locator
from topdown.inputs.households import read_joined
from topdown.pipeline.households import sum_columns
from topdown.pipeline.model import Pipeline
from topdown.privacy.measure import InputRows
from topdown.reading.chunks import Chunk, read_table, table_name
from topdown.reading.columns import whole_numbers
from topdown.reading.formats.tables import Request
from topdown.reading.sources import Input


def read_input(pipeline: Pipeline, geography: Geography, scratch: Path | None = None) -> Iterator[InputRows]:
    """The input in chunks of bounded size, neither sorted nor added up, with the amounts of every sum.

    Every row is either counted or refused with a `UserError`, which may come after earlier chunks.
    `scratch` is a confidential folder.
    """
    source = pipeline.input
    if source is None:
        raise UserError("input: this section is required to read the confidential records")
    if source.reports:
        raise UserError("input.reports: this needs true records, and the input holds randomised reports")
    if pipeline.joined:
        chunks = read_joined(pipeline, geography, scratch)
    else:
        chunks = _read_one_table(pipeline, source, geography)
    records = 0
    for rows in refusing_clipped(pipeline, chunks):
        records += len(rows.counts.counts)
        for name, each in pipeline.sums.items():
            if records > each.most_records:
                raise UserError(
                    f"sums.{name}: with these ends and this unit, a sum is exact for {each.most_records:,} "
                    "records, and the input has more. Narrow the ends, or give the amounts in a larger unit"
                )
        yield rows


def read_records(pipeline: Pipeline, geography: Geography) -> Iterator[Counts]:
    """The counts alone. A join reads the amounts all the same, as they help decide whom the cap keeps."""
    needed = pipeline if pipeline.joined else pipeline.with_sums({})
    return (rows.counts for rows in read_input(needed, geography))


def read_truth(pipeline: Pipeline, geography: Geography) -> Counts:
    """The whole confidential input, sorted, with areas as rows of the geography."""
    return Counts.join([chunk.summed() for chunk in read_records(pipeline, geography)]).summed()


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
    without_sums = pipeline.with_sums({})  # Those past the cap need no amount.
    everybody = [rows.counts.summed() for rows in read_joined(without_sums, geography, capped=False)]
    kept = [rows.counts.summed() for rows in read_joined(pipeline, geography)]
    lost = Counts.join([*everybody, *(part._replace(counts=-part.counts) for part in kept)]).summed()
    return Counts(*(field[lost.counts > 0] for field in lost))  # The others are where they count instead.


def _read_one_table(pipeline: Pipeline, source: Input, geography: Geography) -> Iterator[InputRows]:
    """A wide table gives an entry for each row of its first column of counts, then of its second, and on."""
    headings, counts = _layout(pipeline, source)
    summed = sum_columns(pipeline)
    numbers = [*counts, *summed.values()]
    columns = [*source.area_columns, *headings.values(), *numbers]
    locator, reader = Locator(pipeline, geography), CellReader(pipeline, headings)
    source = with_marks(pipeline, source, columns)
    doubts = Doubts(source, columns)
    subtotals = Subtotals(pipeline, geography) if counts else None
    total = 0
    for chunk in read_table(source, columns, "input", numbers=numbers):
        areas, cells = locator.positions(chunk), reader.cells(chunk)
        parts = [
            Counts(areas, cells + offset if offset else cells, whole_numbers(chunk.column(heading)))
            for heading, offset in counts.items()
        ] or [Counts(areas, cells, np.ones(len(chunk), np.int64))]
        for part in parts:  # No count is over 2**40 and no chunk has 2**23 rows, so no sum overflows.
            if (total := total + int(part.counts.sum())) > limits.POPULATION:
                row = np.argmax(part.counts.cumsum() - part.counts.sum() + total > limits.POPULATION)
                problem = f"here the counts pass the limit of {limits.POPULATION:,} in all"
                raise UserError(f"{chunk.place(int(row))}: {problem}")
        rows = parts[0] if len(parts) == 1 else Counts.join(parts)
        doubts.add(chunk, parts[0])
        if subtotals:
            subtotals.add(rows)
        amounts = {}
        for name, heading in summed.items():
            column = chunk.column(heading)
            units = read_amounts(column, pipeline.sums[name])
            amounts[name] = counted_amounts(pipeline, name, units, rows.cells, column.error)
        if not amounts and not rows.counts.all():  # Most of a wide table is zeros, which need no sorting.
            kept = np.flatnonzero(rows.counts)
            rows = Counts(*(field[kept] for field in rows))
        yield InputRows(rows, amounts)
    doubts.check(len(geography.table) * pipeline.cells.size, total)
    if subtotals:
        subtotals.check(table_name(source.path, "input"))


def _layout(pipeline: Pipeline, source: Input) -> tuple[dict[str, str], dict[str, int]]:
    """The column of each attribute that the rows give, and what each column of counts adds to a row's cell.

    There are no such columns if each row is a record.
    """
    wide = _wide_columns(pipeline, source)
    across = next(iter(wide.values()), {}).keys()
    for heading in (heading for heading, values in wide.items() if values.keys() != across):
        raise UserError(f"input.wide.{heading}: every column must give the same attributes: {list(across)}")
    counts = dict.fromkeys([source.count] if source.count else wide, 0)
    if across:  # The headings are read as if they were the rows of a table.
        arrays = {name: pa.array([values[name] for values in wide.values()]) for name in across}
        header = Chunk(arrays, lambda row: f"input.wide.{list(wide)[row]}", Request())
        cells = CellReader(pipeline, {name: name for name in across}).cells(header)
        counts = dict(zip(wide, cells.tolist(), strict=True))
    headings = {name: source.columns.get(name, name) for name in pipeline.attributes if name not in across}
    # Two attributes may band one column of numbers. To list its values twice is a slip.
    listed = Counter(each for name, each in headings.items() if not pipeline.attributes[name].open_ended)
    twofold = counts.keys() & {*source.area_columns, *headings.values()}
    for heading in [*sorted(twofold), *(heading for heading in listed if listed[heading] > 1)]:
        raise UserError(f"input: the column {heading!r} is given two meanings")
    return headings, counts


def _wide_columns(pipeline: Pipeline, source: Input) -> Mapping[str, Mapping[str, str]]:
    """The heading of each column of counts in a wide table, and the values that it stands for."""
    wide = (source.wide,) if isinstance(source.wide, str) else source.wide or {}
    for name in next(iter(wide.values()), ()) if isinstance(wide, dict) else wide:
        if name not in pipeline.attributes:
            raise UserError(f"input.wide: {unknown('attribute', name, pipeline.attributes)}")
    if isinstance(wide, dict):
        return wide
    values = [list(map(str, pipeline.attributes[name].values)) for name in wide]
    if math.prod(map(len, values)) > limits.ENTRIES:
        raise UserError(f"input.wide: these attributes would head more than {limits.ENTRIES:,} columns")
    return {" ".join(each): dict(zip(wide, each, strict=True)) for each in itertools.product(*values)}
