"""The `sums` and `medians` sections: what is measured beside the counts."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from topdown.common import limits
from topdown.common.arrays import Counts, Ints
from topdown.common.schema import Schema
from topdown.reading.fields import Exact, KeyProblem, Positive, Section, Where, at, known, repeated

_MOST_SUM_ENTRIES = 2_000
"""Entries in a sum's margin. A batch of areas then holds each of its arrays in 64 MiB."""
_MOST_UNITS = 10**12
"""How far from 0 an end may lie. A float holds such amounts to a thousandth of a unit."""


class Statistic(Section):
    """A figure for each group of records in every area of `levels`, which divide `share` equally."""

    output_columns: ClassVar[tuple[str, ...]]
    """What its files have beside the attributes that make the groups."""

    by: tuple[str, ...] = ()
    """The attributes whose combinations each get a figure of their own."""
    levels: tuple[str, ...] = Field(min_length=1)
    share: Positive
    """Of the whole budget."""

    @model_validator(mode="after")
    def _measurable(self) -> Self:
        if self.share >= 1:
            problem = f"must be below 1, so that the tables get some budget, not {self.share}"
            raise KeyProblem(problem, "share")
        if (level := repeated(self.levels)) is not None:
            raise KeyProblem(f"the level {level!r} is repeated", "levels")
        for name in self.by:
            if name in self.output_columns:
                raise KeyProblem(f"{name!r} is the name of an output column", "by")
        return self

    @property
    def axes(self) -> list[str]:
        """Those of the margin that the kernel measures."""
        return list(self.by)

    @property
    def shares(self) -> dict[str, Fraction]:
        """The share of each of its levels."""
        return dict.fromkeys(self.levels, self.share / len(self.levels))

    def depth(self, levels: Sequence[str]) -> int:
        """That of the lowest level which is measured."""
        return max(map(levels.index, self.levels))

    def check(self, schema: Schema, levels: Sequence[str]) -> None:
        """Raise a `KeyProblem` for a name that the pipeline does not define, or for too many groups."""
        known("level", self.levels, levels, "levels")
        with at("by"):
            schema.margin(self.axes)


class Medians(Statistic):
    """The median of an attribute or a recode. To have one for each of many groups costs no more."""

    output_columns = ("of", "median")

    attribute: str

    @property
    def axes(self) -> list[str]:
        return [*self.by, self.attribute]

    @property
    def name(self) -> str:
        return f"{self.attribute} by {', '.join(self.by)}" if self.by else self.attribute

    def check(self, schema: Schema, levels: Sequence[str]) -> None:
        with at("attribute"):
            schema.axis(self.attribute)
        super().check(schema, levels)
        if (size := schema.margin(self.axes).size) > limits.ENTRIES:
            raise KeyProblem(f"its groups times its values are {size:,}; the limit is {limits.ENTRIES:,}")


def _one_or_many(given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    return validate(given) if isinstance(given, list | tuple) else (Medians.model_validate(given),)


MediansSection = Annotated[tuple[Medians, ...], WrapValidator(_one_or_many)]
"""One entry, or a list of them."""


def _by_mark(given: Any) -> Any:
    return given if isinstance(given, dict) else {"": given}


class Sum(Statistic):
    """The sum of a column. It is published at its lowest level and at every level above."""

    output_columns = ("sum", "value", "mean")

    column: str | None = None
    """By default, the sum's own name."""
    low: Exact = Field(alias="from")
    high: Exact = Field(alias="to")
    unit: Positive = Fraction(1)
    missing: Annotated[dict[str, Exact], BeforeValidator(_by_mark)] = Field(default_factory=dict)
    """The amount that each mark stands for. A number alone is for empty cells."""
    where: Where = Field(default_factory=dict)
    """The cells whose records count. The others need no amount."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.low >= self.high:
            raise KeyProblem("must be above from", "to")
        for key, end in ("from", self.low), ("to", self.high):
            if end % self.unit:
                raise KeyProblem(f"must be a multiple of the unit, {self.unit}; set unit to a finer one", key)
            if max(abs(end), abs(end / self.unit)) > _MOST_UNITS:
                raise KeyProblem(f"the limit is {_MOST_UNITS:,}, and as many units", key)
        for mark, amount in self.missing.items():
            if not self.low <= amount <= self.high:
                raise KeyProblem("must lie between from and to", "missing", mark)
        return self

    def check(self, schema: Schema, levels: Sequence[str]) -> None:
        super().check(schema, levels)
        with at("where"):
            schema.chosen(self.where)
        if (size := schema.margin(self.by).size) > _MOST_SUM_ENTRIES:
            problem = f"the margin has {size:,} entries; the limit for a sum is {_MOST_SUM_ENTRIES:,}"
            raise KeyProblem(problem, "by")

    @property
    def ends(self) -> tuple[int, int]:
        """What an amount is clipped to, in whole units."""
        return int(self.low / self.unit), int(self.high / self.unit)

    @property
    def most_records(self) -> int:
        """So many keep every sum exact: as a 64-bit integer or, with a fractional unit, as a float."""
        if self.unit.denominator == 1:
            return int(2**60 / max(abs(self.low), abs(self.high)))
        return 2**50 // max(map(abs, self.ends))

    def entries(self, schema: Schema, table: Counts) -> Counts:
        """The rows of a table of cells that count towards the sum, by the entries of its margin."""
        if self.where:
            counted = schema.matches(self.where, table.cells)
            table = Counts(*(field[counted] for field in table))
        return table._replace(cells=schema.margin(self.by).entries(table.cells))

    def values(self, units: Ints) -> Any:
        """Whole units in the user's terms: integers if the unit is whole, and otherwise floats."""
        if self.unit.denominator == 1:
            return units * self.unit.numerator
        return units * float(self.unit.numerator) / self.unit.denominator
