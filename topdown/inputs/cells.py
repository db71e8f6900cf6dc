"""From the columns of a row to its cell of the schema."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError, unknown
from topdown.common.schema import Schema
from topdown.geography.ids import ranked
from topdown.inputs.columns import Column
from topdown.inputs.numbers import parsed
from topdown.inputs.tables import Chunk
from topdown.inputs.text import composed, flags, fold, folded
from topdown.pipeline.attributes import Attribute
from topdown.pipeline.model import Pipeline


class Decoder:
    """Finds an attribute's values in a column, however they are spelled, or the bands of its numbers."""

    def __init__(self, name: str, attribute: Attribute) -> None:
        self._name, self._attribute = name, attribute
        texts = list(map(str, attribute.values))
        self._not_stated = texts.index(attribute.not_stated) if attribute.not_stated else -1
        self._exact = composed(pa.array(texts, pa.string()))
        self._folded = folded(self._exact)
        self._alike = _repeated(self._folded)
        self._twins = _repeated(pc.utf8_lower(self._exact))

    def positions(self, column: Column) -> Ints:
        """The position among the attribute's values of each of the column's `values`."""
        unstated = flags(pc.equal(column.values, "")) | column.marked(column.request.file.not_stated)
        positions = np.where(unstated, self._not_stated, self._spelled(column))
        if (row := column.first(unstated & (positions < 0))) is not None:
            found = f"{column.text(row)!r} is a mark for not stated" if column.text(row) else "is missing"
            hint = f"To count such rows, give attributes.{self._name} a not_stated value"
            raise UserError(f"{column.place(row)}: {column.name} {found}. {hint}")
        if column.unlabelled is not None:
            positions = np.where(positions < 0, self._spelled(column.holding(column.unlabelled)), positions)
        if self._attribute.open_ended and (unread := positions < 0).any():
            numbers = parsed(replace(column, values=pc.if_else(unread, column.values, ""), unlabelled=None))
            finite = np.isfinite(numbers)
            positions[finite] = self._attribute.positions(numbers[finite])
            if self._attribute.breaks:
                column.refuse(finite & (positions < 0), f"is below the first break of {self._name}")
                hint = f"If it means not stated, make it the not_stated value of attributes.{self._name}"
                column.refuse(positions < 0, f"is not a number. {hint}")
        if (row := column.first(positions < 0)) is not None:
            problem = unknown(f"value of {self._name}", column.text(row)[:80], self._attribute.values)
            raise UserError(f"{column.place(row)}: {problem}")
        return positions

    def _spelled(self, column: Column) -> Ints:
        """The declared value that each text spells, or -1."""
        exact = pc.index_in(column.values, self._exact)
        found = (
            pc.coalesce(exact, pc.index_in(folded(column.values), self._folded))
            if exact.null_count
            else exact
        )
        positions: Ints = found.fill_null(-1).to_numpy().astype(np.int64)
        doubtful = self._twins[positions] | self._alike[positions] & flags(exact.is_null())
        if (row := column.first(doubtful & (positions >= 0))) is not None:
            rivals = self._exact.filter(pc.equal(self._folded, fold([column.text(row)])[0])).to_pylist()
            cause = f"is ambiguous: the declared values {rivals} differ only in case, spacing or zeros"
            raise column.error(row, cause)
        return positions


class CellReader:
    """Reads some attributes from their columns. `headings` maps each attribute to its column."""

    def __init__(self, pipeline: Pipeline, headings: Mapping[str, str]) -> None:
        self._columns = [
            (heading, Decoder(name, pipeline.attributes[name]), stride(pipeline.cells, name))
            for name, heading in headings.items()
        ]

    def cells(self, chunk: Chunk) -> Ints:
        """Each row's cell, with every other attribute at its first value. Such parts add up."""
        cells = np.zeros(len(chunk), np.int64)
        for heading, decoder, step in self._columns:
            column = chunk.column(heading)
            cells += (decoder.positions(column) * step).take(column.codes)
        return cells


def stride(schema: Schema, name: str) -> int:
    """How far apart two cells are that differ by one step of this attribute."""
    return math.prod(schema.shape[schema.axis(name).attribute + 1 :])


def _repeated(texts: pa.Array) -> Bools:
    ranks = ranked(texts)[1]
    return np.bincount(ranks)[ranks] > 1
