"""The table of the kinds of statistic, and what a pipeline declares of any: its groups, levels and share."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cache
from pkgutil import resolve_name
from types import GenericAlias
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationInfo, model_validator

from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.schema import Schema
from topdown.reading.fields import Exact, KeyProblem, Positive, Section, Where, at, known, repeated

KINDS = {
    "sums": "topdown.statistics.sums:Sums",
    "medians": "topdown.statistics.medians:Medians",
}
"""By their keys in a pipeline file. Each uses the rooms above this one, so it is loaded on first use."""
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
    def level_share(self) -> Fraction:
        return self.share / len(self.levels)

    @property
    def counted(self) -> Where:
        """The cells whose records count."""
        return {}

    def records_name(self, name: str) -> str:
        """For the query that counts its records, if the queries are chosen by default."""
        return name

    def depth(self, levels: Sequence[str]) -> int:
        """That of the lowest level which is measured."""
        return max(map(levels.index, self.levels))

    def check(self, schema: Schema, levels: Sequence[str]) -> None:
        """Raise a `KeyProblem` for a name that the pipeline does not define, or for too many groups."""
        known("level", self.levels, levels, "levels")
        with at("by"):
            schema.margin(self.axes)


def _by_mark(given: Any) -> Any:
    return given if isinstance(given, dict) else {"": given}


class Sum(Statistic):
    """A statistic that sums an amount. The readers give the kernel each record's, from a column."""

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
    def counted(self) -> Where:
        return self.where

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

    def amounts(self, numbers: Floats | Ints) -> Floats | Ints:
        """What the column's numbers count as, before they are clipped. Each must depend on its own alone."""
        return numbers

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


class WithStatistics(Section):
    """A mapping that may also have a section for each of the `KINDS`."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        known("key", given, [*cls.model_fields, *KINDS])
        content = {key: value for key, value in given.items() if value is not None and key not in KINDS}
        for key in KINDS:
            if given.get(key) is not None:
                sections = _reader(key).validate_python({key: given[key]}, context=info.context)
                content |= sections if sections[key] else {}
        return content

    def section(self, key: str) -> Any:
        return (self.model_extra or {}).get(key, {})

    @property
    def kinds(self) -> list[Any]:
        """The `StatisticKind` of each section that it has. That type lies in a room above."""
        return [_kind(key) for key in KINDS if self.section(key)]

    @property
    def statistics(self) -> list[Statistic]:
        """All that is measured beside the counts."""
        return [each for _, each in self.named_statistics]

    @property
    def named_statistics(self) -> list[tuple[str, Statistic]]:
        return [each for kind in self.kinds for each in kind.declared(self)]

    @property
    def sums(self) -> dict[str, Sum]:
        """The statistics, of whatever kind, that sum an amount."""
        return {name: each for name, each in self.named_statistics if isinstance(each, Sum)}

    def with_sums(self, sums: Mapping[str, Sum]) -> Self:
        """A copy with these in place of the `sums` of the same names, and without the others."""
        sections = {
            kind.draw: {name: sums[name] for name in self.section(kind.draw) if name in sums}
            for kind in self.kinds
            if any(isinstance(each, Sum) for _, each in kind.declared(self))
        }
        return self.model_copy(update=sections)


@cache
def _kind(key: str) -> Any:
    return resolve_name(KINDS[key])(key)


@cache
def _reader(key: str) -> TypeAdapter[dict[str, Any]]:
    """It reads the section under its key, so that a fault has its whole path."""
    section: Any = GenericAlias(dict, (str, _kind(key).section))
    return TypeAdapter(section)
