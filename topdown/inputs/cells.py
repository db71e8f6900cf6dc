"""What the columns of a row mean: its cell of the schema, its counts and its amounts."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.errors import UserError, unknown
from topdown.common.schema import Schema
from topdown.geography.tree import ranked
from topdown.pipeline.attributes import Attribute
from topdown.pipeline.budget import amounts_of
from topdown.pipeline.households import attribute_columns, counting_everybody, sum_columns, with_joined
from topdown.pipeline.model import Pipeline
from topdown.pipeline.statistics import Sum
from topdown.reading.chunks import Chunk, read_headings
from topdown.reading.columns import Column, stated_numbers
from topdown.reading.formats.text import composed, flags, fold, folded
from topdown.reading.sources import TableFile

_MISSING = np.iinfo(np.int64).min
_FARTHEST = 2**53  # Far past any end, so that cutting an amount here changes no clipped one.
_MOST_CODES = 20  # A longer run of whole numbers is a quantity, such as age, and no list of codes.
_File = TypeVar("_File", bound=TableFile)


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
        run = len(attribute.numbers) > _MOST_CODES and (np.diff(attribute.numbers) == 1).all()
        self._is_quantity = attribute.open_ended or run

    def positions(self, column: Column) -> Ints:
        """The position among the attribute's values of each of the column's `values`.

        A labelled column is read wholly by its codes, or wholly by its labels.
        """
        if column.labels is None:
            return self._checked(column, self._found(column))
        shown, declared = column.by_labels(), column.declared()
        by_codes, by_labels = self._found(column), self._found(shown)
        # Any reading can put a missing code under not stated, so one that has a value for it says more.
        vague = declared & (by_codes == self._not_stated)
        if (by_codes < 0).any() or ((by_labels >= 0) & (vague | (by_labels == by_codes))).all():
            fewer_faults = (by_labels < 0).sum() <= (by_codes < 0).sum()
            return self._checked(shown, by_labels) if fewer_faults else self._checked(column, by_codes)
        vague = declared & (by_labels == self._not_stated)
        column.refuse_two_readings((by_labels >= 0) & (by_labels != by_codes) & ~vague)
        stated = ~column.unstated()
        if self._attribute.breaks and stated.sum() > 2 and (by_labels[stated] < 0).all():
            column.refuse_two_readings(stated)  # No code is a plain number: 1, 2 and 3 may be groups of ages.
        return by_codes

    def _found(self, column: Column) -> Ints:
        """The position of each of the column's `values`, or -1."""
        attribute, file = self._attribute, column.request.file
        positions = self._spelled(column)
        unstated = column.unstated()
        if not self._is_quantity:  # A code that the file calls missing may be a value of its own.
            unstated &= (positions < 0) | ~column.declared() | column.marked(file.not_stated)
        if scaled := column.name in file.decimals:
            positions[positions != self._not_stated] = -1
        if (attribute.open_ended or scaled) and (unread := (positions < 0) & ~unstated).any():
            numbers = stated_numbers(column, apart=~unread)
            finite = np.isfinite(numbers)
            positions[finite] = attribute.positions(numbers[finite])
        return np.where(unstated, self._not_stated, positions)

    def _checked(self, column: Column, positions: Ints) -> Ints:
        if (row := column.first(positions < 0)) is None:
            return positions
        text, at, key = column.text(row), column.codes[row], f"attributes.{self._name}"
        if column.unstated()[at]:
            found = f"{text!r} is a mark for not stated" if text else "is missing"
            hint = f"To count such rows, give {key} a not_stated value"
            raise UserError(f"{column.place(row)}: {column.name} {found}. {hint}")
        if not self._attribute.breaks:
            problem = unknown(f"value of {self._name}", text[:80], self._attribute.values)
            raise UserError(f"{column.place(row)}: {problem}")
        if np.isfinite(stated_numbers(column, apart=positions >= 0)[at]):
            raise column.error(row, f"is below the first break of {self._name}")
        if column.matches(r"^[0-9]+([-/.][0-9]+){2}")[at]:
            raise column.error(row, f"is a date, of which {column.request.key}.age_on can make an age")
        hint = f"If it means not stated, make it the not_stated value of {key}"
        raise column.error(row, f"is not a number. {hint}")

    def _spelled(self, column: Column) -> Ints:
        """The declared value that each text spells, or -1."""
        found = exact = pc.index_in(column.values, self._exact)
        if exact.null_count:
            found = pc.coalesce(exact, pc.index_in(folded(column.values), self._folded))
        positions: Ints = found.fill_null(-1).to_numpy().astype(np.int64)
        doubtful = self._twins[positions] | (self._alike[positions] & flags(exact.is_null()))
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


def with_marks(pipeline: Pipeline, file: _File, columns: Sequence[str]) -> _File:
    """The file, with a mark for each number that an attribute calls not stated. No range may take it in."""
    marks = dict(file.not_stated)
    for name, column in attribute_columns(pipeline).items():
        mark = pipeline.attributes[name].not_stated or ""
        if column in columns and mark.removeprefix("-").isdecimal():
            marks[column] = (*marks.get(column, ()), mark)
    return file.replacing(not_stated=marks)


def read_amounts(column: Column, declared: Sum) -> Ints:
    """Each row's amount, unclipped. One that is missing is marked, for `counted_amounts` to judge."""
    unstated = column.unstated()
    marks = {mark: column.listed([mark]) if mark else unstated for mark in declared.missing}
    numbers = stated_numbers(column, apart=np.any([np.zeros_like(unstated), *marks.values()], axis=0))
    for mark in sorted(marks):  # A mark that is named wins over the amount for all that are not stated.
        numbers[marks[mark]] = float(declared.missing[mark])
    return in_units(numbers, declared)[column.codes]


def in_units(numbers: Floats | Ints, declared: Sum) -> Ints:
    """The nearest whole number of units. Halves go to the even one, which keeps sums unbiased."""
    numbers = declared.amounts(numbers)
    known = np.isfinite(numbers)
    scaled = np.where(known, numbers, 0).clip(-_FARTHEST, _FARTHEST) * float(declared.unit.denominator)
    units = np.rint(scaled / declared.unit.numerator).clip(-_FARTHEST, _FARTHEST).astype(np.int64)
    return np.where(known, units, _MISSING)


def counted_amounts(
    pipeline: Pipeline, name: str, amounts: Ints, cells: Ints, error: Callable[[int, str], UserError]
) -> Ints:
    """The amounts as the kernel takes them. `error` names a record's place, with a cause.

    A record outside the sum's `where` gets the centre of the range, which adds nothing to what is measured.
    """
    if where := pipeline.sums[name].where:
        amounts = np.where(pipeline.cells.matches(where, cells), amounts, amounts_of(pipeline)[name].centre)
    if (missing := amounts == _MISSING).any():
        raise error(
            int(missing.argmax()),
            f"is not an amount. Say what it counts as in sums.{name}.missing, or leave such records out "
            f"with sums.{name}.where",
        )
    return amounts


def with_headings(pipeline: Pipeline, warn: bool = True) -> Pipeline:
    """The pipeline as it is run, once it is known which of a person's columns are the household's."""
    return counting_everybody(with_household_columns(pipeline, warn))


def with_household_columns(pipeline: Pipeline, warn: bool) -> Pipeline:
    """The pipeline with `input.households.columns` filled in, so that a person's own columns stay cheap.

    If the headings cannot be read it is unchanged, and every column is taken for the household's. That gives
    more noise, and never less.
    """
    source = pipeline.input
    if not (source and source.households and source.households.columns is None):
        return pipeline
    try:
        households = source.households.replacing(columns=household_columns(pipeline))
    except UserError as error:
        if warn:
            logging.getLogger(__name__).warning(
                "%s\nSo every column is taken for the household's, and a run may have less noise than is "
                "shown. List the household's columns in input.households.columns to see its real noise.",
                error,
            )
        return pipeline
    return with_joined(pipeline.replacing(input=source.replacing(households=households)))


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
