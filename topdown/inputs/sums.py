"""The confidential input with its amounts, whether it is one file or a join of two."""

from collections.abc import Iterator
from pathlib import Path

from topdown.common.arrays import Counts
from topdown.common.errors import UserError
from topdown.geography.tree import Geography
from topdown.inputs.amounts import counted_amounts, read_amounts
from topdown.inputs.households import read_joined
from topdown.inputs.records import read_records, read_rows
from topdown.pipeline.households import sum_columns
from topdown.pipeline.model import Pipeline
from topdown.privacy.measure import Rows


def read_input(pipeline: Pipeline, geography: Geography, scratch: Path | None = None) -> Iterator[Rows]:
    """As `read_records`, with each record's amount for every sum. `scratch` is a confidential folder."""
    chunks = read_joined(pipeline, geography, scratch) if pipeline.joined else _one_file(pipeline, geography)
    records = 0
    for rows in chunks:
        records += len(rows.counts.counts)
        for name, each in (pipeline.sums or {}).items():
            if records > each.most_records:
                raise UserError(
                    f"sums.{name}: with these ends and this unit, a sum is exact for {each.most_records:,} "
                    "records, and the input has more. Narrow the ends, or give the amounts in a larger unit"
                )
        yield rows


def read_true_sums(pipeline: Pipeline, geography: Geography, clipped: bool = True) -> dict[str, Counts]:
    """Each sum's confidential table `(smallest areas, entries)`, in whole units."""
    declared = pipeline.sums or {}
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
    without_sums = pipeline.model_copy(update={"sums": None})  # Those past the cap need no amount.
    everybody = [rows.counts.summed() for rows in read_joined(without_sums, geography, capped=False)]
    kept = [rows.counts.summed() for rows in read_joined(pipeline, geography)]
    return Counts.join([*everybody, *(part._replace(counts=-part.counts) for part in kept)]).summed()


def _one_file(pipeline: Pipeline, geography: Geography) -> Iterator[Rows]:
    if not (pipeline.sums and pipeline.input):
        yield from (Rows(counts, {}) for counts in read_records(pipeline, geography))
        return
    headings = sum_columns(pipeline)
    for chunk, counts in read_rows(pipeline, pipeline.input, geography, list(headings.values())):
        amounts = {}
        for name, each in pipeline.sums.items():
            column = chunk.column(headings[name])
            amounts[name] = counted_amounts(
                pipeline, name, read_amounts(column, each), counts.cells, column.error
            )
        yield Rows(counts, amounts)
