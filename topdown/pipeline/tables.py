"""The `tables` and `targets` sections: what an office publishes, and how accurate it must be."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PlainSerializer, PlainValidator, TypeAdapter, model_validator

from topdown.common import limits
from topdown.common.errors import UserError, unknown
from topdown.common.margins import Axis
from topdown.common.schema import Schema
from topdown.reading.fields import Exact, KeyProblem, Positive, Section, Where, known, optional, repeated

Text = Annotated[str, Field(min_length=1, max_length=2000)]


class Table(Section):
    """A row for each area of `geographies`, and a column for each entry of the margin `by`."""

    title: Text | None = None
    by: tuple[str, ...] = ()
    where: Where = Field(default_factory=dict)
    """The cells that are counted."""
    geographies: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """By default, every level and overlay."""
    labels: dict[str, dict[str, Text]] = Field(default_factory=dict)
    """For an attribute or a recode, the headings that stand for its values."""
    totals: bool = True
    note: Text | None = None
    weight: Positive | None = None
    """How much its errors count when the split is chosen. By default, 1."""

    def check(self, schema: Schema, geographies: list[str]) -> None:
        """Raise a `UserError` for a name that the pipeline does not define, or a table that is too wide."""
        if (size := self.size(schema)) > limits.ENTRIES:
            raise UserError(f"the table has {size:,} entries; the limit is {limits.ENTRIES:,}. Divide it")
        if not all(values.any() for values in schema.chosen(self.where).values()):
            raise UserError("no cell meets all the conditions in where")
        known("level or overlay", self.geographies or (), geographies, "geographies")
        if (twice := repeated(self.geographies or ())) is not None:
            raise UserError(f"the geography {twice!r} is repeated")
        for name, labels in self.labels.items():
            check_labels(schema.axis(name), labels)

    def size(self, schema: Schema) -> int:
        """The number of entries, without subtotals."""
        chosen, axes = schema.chosen(self.where), schema.margin(self.by).axes
        return math.prod(len(np.unique(np.array(a.codes)[chosen.get(a.attribute, ...)])) for a in axes)


def check_labels(axis: Axis, labels: Mapping[str, str]) -> None:
    axis.positions(labels)
    if (label := repeated(labels.get(str(value), str(value)) for value in axis.values)) is not None:
        raise UserError(f"two values of {axis.name} would be labelled {label!r}")


TOTAL = "total"
"""A target may name the total, even if no query does."""


class Tolerance(NamedTuple):
    """So many records, or so many percent of the area's true total."""

    amount: Fraction
    percent: bool

    def __str__(self) -> str:
        return f"{self.amount}{self.sign}"

    @property
    def sign(self) -> str:
        return "%" if self.percent else ""


def _tolerance(given: Any) -> Tolerance:
    text = str(given).strip()
    try:
        amount = TypeAdapter(Exact).validate_python(text.removesuffix("%"))
    except ValueError:
        raise ValueError(f"{text!r:.80} is not a percentage such as 5%, or a count such as 10") from None
    if amount < 0:
        raise ValueError(f"must not be negative, not {text}")
    if amount.denominator > 1 and not text.endswith("%"):
        raise ValueError(f"{text} is not a whole count; write a percentage with its sign, as in 5%")
    return Tolerance(amount, text.endswith("%"))


def _share(given: Any) -> Fraction:
    text = str(given).strip()
    try:
        share = TypeAdapter(Exact).validate_python(text.removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        share = Fraction(0)
    if not 0 < share <= 1:
        raise ValueError(f"{text!r:.80} is not a share such as 0.95 or 95%")
    return Fraction(share)


Share = Annotated[Fraction, PlainValidator(_share), PlainSerializer(str)]


class Target(Section):
    """Either the mean L1 `error` per area, or a `share` of the areas with every entry `within` a tolerance.

    Sizes and percentages are of the records that the target counts: all, unless there is a `where`.
    """

    geography: str
    query: str | None = None
    table: str | None = None
    where: Where = optional(dict)
    areas: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    min_total: NonNegativeInt | None = None
    error: Positive | None = None
    within: Annotated[Tolerance, PlainValidator(_tolerance), PlainSerializer(str)] | None = None
    share: Share | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.query and self.table:
            raise KeyProblem("give query or table, not both", "table")
        if (self.error is None) == (self.within is None):
            raise ValueError("give either within, such as 5% or 10, or error, the mean error per area")
        if self.share and self.within is None:
            raise KeyProblem("goes with within, and not with error, which is a mean over the areas", "share")
        return self

    @property
    def name(self) -> str:
        """That of its query or table."""
        return self.query or self.table or TOTAL

    @property
    def limit(self) -> Fraction:
        """The error or the tolerance that is allowed, in its own unit."""
        return self.within.amount if self.within else self.error or Fraction(0)

    def subject(
        self, queries: Mapping[str, tuple[str, ...]], tables: Mapping[str, Table]
    ) -> tuple[tuple[str, ...], Where]:
        """The axes of the entries that it is about, and the cells that count towards them."""
        if not self.table and self.name in queries:
            return queries[self.name], self.where
        if self.name in tables and (self.query or self.table):
            return tables[self.name].by, _both(tables[self.name].where, self.where)
        if self.table or self.name != TOTAL:
            kind, valid = ("table", tables) if self.table else ("query", queries)
            raise KeyProblem(unknown(kind, self.name, valid), kind)
        return (), self.where

    def __str__(self) -> str:
        """As in "total within 5% in 95% of block_group areas of 500 or more"."""
        conditions = (f"{name} is {_listed(values)}" for name, values in self.where.items())
        what = f"{self.name} where {' and '.join(conditions)}" if self.where else self.name
        areas = f"{self.geography} {_listed(self.areas) if self.areas else 'areas'}"
        areas += f" of {self.min_total:,} or more" if self.min_total else ""
        if self.within is None:
            return f"{what} off by at most {float(self.limit):g} on average in {areas}"
        if self.share:
            areas = f"{float(100 * self.share):g}% of {areas}"
        elif not self.areas:
            areas = f"all {areas}"
        return f"{what} within {float(self.limit):g}{self.within.sign} in {areas}"


def _both(first: Where, second: Where) -> Where:
    """The condition that both make together."""
    kept = {name: set(map(str, values)) for name, values in (second | first).items()}
    return first | {name: tuple(v for v in values if str(v) in kept[name]) for name, values in second.items()}


def _listed(values: Sequence[object]) -> str:
    return ", ".join(map(str, values if len(values) <= 4 else [*values[:2], "...", values[-1]]))
