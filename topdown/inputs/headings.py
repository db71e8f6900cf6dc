"""Which of a person's columns come from the household's file. Only the files' headings are read."""

import logging

from topdown.common.errors import UserError
from topdown.inputs.tables import read_headings
from topdown.inputs.text import fold
from topdown.pipeline.households import attribute_columns, sum_columns, with_joined
from topdown.pipeline.model import Pipeline


def with_headings(pipeline: Pipeline, warn: bool = True) -> Pipeline:
    """The pipeline with `input.households.columns` filled in, so that a person's own columns stay cheap.

    If the headings cannot be read it is unchanged, and every column is taken for the household's. That gives
    more noise, and never less.
    """
    source = pipeline.input
    if not (source and source.households and source.households.columns is None):
        return pipeline
    try:
        households = source.households.model_copy(update={"columns": household_columns(pipeline)})
    except UserError as error:
        if warn:
            logging.getLogger(__name__).warning(
                "%s\nSo every column is taken for the household's, and a run may have less noise than is "
                "shown. List the household's columns in input.households.columns to see its real noise.",
                error,
            )
        return pipeline
    source = source.model_copy(update={"households": households})
    return with_joined(pipeline.model_copy(update={"input": source}))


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
