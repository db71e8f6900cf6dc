"""The `sums` section: amounts that are added up by area and by a margin."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from topdown.common.arrays import Counts, Ints
from topdown.common.schema import Schema
from topdown.pipeline.fields import Exact, KeyProblem, Positive, Section, Where, at, known
from topdown.pipeline.medians import share_of

if TYPE_CHECKING:
    from topdown.pipeline.model import Pipeline

MOST_ENTRIES = 2_000
"""Entries in a sum's margin. A batch of areas then holds each of its arrays in 64 MiB."""
MOST_UNITS = 10**12
"""How far from 0 an end may lie. A float holds such amounts to a thousandth of a unit."""
_COLUMNS = ("sum", "value", "mean")
"""A release's file of sums, or a table of means, has these beside the attributes."""


def _by_mark(given: Any) -> Any:
    return given if isinstance(given, dict) else {"": given}


class Sum(Section):
    """The sum of a column in every area of `levels`, which share `share` of the whole budget equally."""

    column: str | None = None
    """By default, the sum's own name."""
    low: Exact = Field(alias="from")
    high: Exact = Field(alias="to")
    unit: Positive = Fraction(1)
    missing: Annotated[dict[str, Exact], BeforeValidator(_by_mark)] = Field(default_factory=dict)
    """The amount that each mark stands for. A number alone is for empty cells."""
    by: tuple[str, ...] = ()
    where: Where = Field(default_factory=dict)
    """The cells whose records count. The others need no amount."""
    levels: tuple[str, ...] = Field(min_length=1)
    share: Positive

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.low >= self.high:
            raise KeyProblem("must be above from", "to")
        for key, end in ("from", self.low), ("to", self.high):
            if end % self.unit:
                raise KeyProblem(f"must be a multiple of the unit, {self.unit}; set unit to a finer one", key)
            if max(abs(end), abs(end / self.unit)) > MOST_UNITS:
                raise KeyProblem(f"the limit is {MOST_UNITS:,}, and as many units", key)
        for mark, amount in self.missing.items():
            if not self.low <= amount <= self.high:
                raise KeyProblem("must lie between from and to", "missing", mark)
        for level, times in Counter(self.levels).items():
            if times > 1:
                raise KeyProblem(f"the level {level!r} is repeated", "levels")
        for name in set(self.by) & set(_COLUMNS):
            raise KeyProblem(f"{name!r} is the name of an output column", "by")
        return self

    @model_serializer(mode="wrap")
    def _as_written(self, serialise: SerializerFunctionWrapHandler) -> Any:
        return {{"low": "from", "high": "to"}.get(key, key): value for key, value in serialise(self).items()}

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

    def depth(self, levels: Sequence[str]) -> int:
        """That of the lowest level which is measured. The sum is published there and at every level above."""
        return max(map(levels.index, self.levels))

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


def check_sums(pipeline: "Pipeline") -> None:
    """Raise a `KeyProblem` for a sum that does not fit the rest of the pipeline."""
    sums, source = pipeline.sums or {}, pipeline.input
    for name, each in sums.items():
        known("level", each.levels, pipeline.levels, "sums", name, "levels")
        with at("sums", name, "where"):
            pipeline.cells.chosen(each.where)
        with at("sums", name, "by"):
            if (size := pipeline.cells.margin(each.by).size) > MOST_ENTRIES:
                raise KeyProblem(f"the margin has {size:,} entries; the limit for a sum is {MOST_ENTRIES:,}")
    if sums and pipeline.privacy.local:
        raise KeyProblem("sums need true records, so they cannot go with neighbours: local", "sums")
    if sums and source and (source.count or source.wide):
        raise KeyProblem(
            "each amount is clipped, so sums need a row for each record and not a table of counts. A survey "
            "weight is a sum of its own, and not input.count",
            "sums",
        )
    if sums and (share := side_share(pipeline)) >= 1:
        raise KeyProblem(f"the shares sum to {share}, which leaves the tables no budget", "sums")


def side_share(pipeline: "Pipeline") -> Fraction:
    """The share of the budget that goes to sums and medians, and not to the tables."""
    return sum((each.share for each in (pipeline.sums or {}).values()), share_of(pipeline.medians))


def sums_at(pipeline: "Pipeline", depth: int) -> dict[str, Sum]:
    """The sums that are published at a level."""
    return {
        name: each for name, each in (pipeline.sums or {}).items() if depth <= each.depth(pipeline.levels)
    }
