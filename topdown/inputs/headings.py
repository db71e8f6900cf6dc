"""Which of a person's columns come from the household's file. Only the files' headings are read."""

from contextlib import suppress

from topdown.common.errors import UserError
from topdown.inputs.tables import read_headings
from topdown.inputs.text import fold
from topdown.pipeline.households import attribute_columns, sum_columns, with_joined
from topdown.pipeline.model import Pipeline


def with_headings(pipeline: Pipeline) -> Pipeline:
    """The pipeline with `input.households.columns` filled in, so that a person's own columns stay cheap.

    If the headings cannot be read it is unchanged, and every column is taken for the household's. That gives
    more noise, and never less.
    """
    source = pipeline.input
    if source and source.households and source.households.columns is None:
        with suppress(UserError):
            households = source.households.model_copy(update={"columns": household_columns(pipeline)})
            source = source.model_copy(update={"households": households})
            return with_joined(pipeline.model_copy(update={"input": source}))
    return pipeline


def household_columns(pipeline: Pipeline) -> tuple[str, ...]:
    """The columns of attributes and sums that are read from `input.households`."""
    source = pipeline.input
    assert source and source.households
    if source.households.columns is not None:
        return source.households.columns
    key = source.households.key
    theirs = fold(read_headings(source.households, list(key.values()), "input.households"))
    own = fold(read_headings(source, list(key), "input"))
    read = dict.fromkeys([*attribute_columns(pipeline).values(), *sum_columns(pipeline).values()])
    columns = tuple(name for name in read if name not in source.derive and fold([name])[0] in theirs)
    for name in columns:
        if fold([name])[0] in own and name not in (*source.area_columns, *key):
            raise UserError(
                f"input: both the persons and the households have a column {name!r}. List the columns to be "
                "read from the households in input.households.columns"
            )
    return columns
