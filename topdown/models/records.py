"""The records of a regression, each on the declared scales."""

import numpy as np
import pyarrow.compute as pc

from topdown.common.arrays import Floats, Ints
from topdown.common.errors import UserError
from topdown.inputs.cells import Decoder
from topdown.inputs.columns import Column
from topdown.inputs.numbers import parsed
from topdown.inputs.tables import read_table
from topdown.inputs.text import flags
from topdown.models.settings import Number, Regression, Variable

MOST_VALUES = 250_000_000
"""Records times variables. They are held in memory, at four bytes each."""


def read_variables(model: Regression) -> Floats:
    """`(records, variables)`: a number as its position in its range, and a category as its index."""
    variables = list(zip(model.columns, model.variables, strict=True))
    numeric = [name for name, variable in variables if variable.number]
    parts, values = [np.zeros((0, len(variables)), np.float32)], 0
    for chunk in read_table(model.input, list(dict.fromkeys(model.columns)), "input", numbers=numeric):
        if (values := values + len(chunk) * len(variables)) > MOST_VALUES:
            raise UserError(f"input: records times variables pass the limit of {MOST_VALUES:,}")
        columns = [_values(name, variable, chunk.column(name)) for name, variable in variables]
        parts.append(np.column_stack(columns).astype(np.float32))
    return np.concatenate(parts)


def _values(name: str, variable: Variable, column: Column) -> Floats | Ints:
    if variable.categories:
        return Decoder(name, variable.categories).positions(column).take(column.codes)
    assert variable.number
    return _scaled(column, variable.number).take(column.codes)


def _scaled(column: Column, number: Number) -> Floats:
    values, low, high = parsed(column), float(number.low), float(number.high)
    missing = flags(pc.equal(column.values, "")) | column.marked(column.request.file.not_stated)
    if number.missing is None:
        column.refuse(missing, "is missing. Give its number a missing value, or choose rows with input.where")
    values = np.where(missing, float(number.missing or 0), values)
    column.refuse(~np.isfinite(values), "is not a number")
    return number.position(values.clip(low, high))
