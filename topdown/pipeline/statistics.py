"""The `sums` and `medians` sections: what is measured beside the counts."""

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    ValidatorFunctionWrapHandler,
    WrapSerializer,
    WrapValidator,
    model_serializer,
    model_validator,
)

from topdown.common import limits
from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError, unknown
from topdown.common.schema import Schema
from topdown.pipeline.fields import Exact, KeyProblem, Positive, Section, Where, at, known
from topdown.privacy.mechanisms import Median
from topdown.privacy.proposal import Budget, Query

if TYPE_CHECKING:
    from topdown.pipeline.model import Pipeline


_MEDIAN_COLUMNS = ("of", "median")
"""A release's file of medians has these beside the attributes that make the groups."""


class Medians(Section):
    """The median of an attribute or a recode in every area of `levels`, which share `share` equally."""

    attribute: str
    by: tuple[str, ...] | None = None
    """The attributes whose combinations each get a median of their own. That costs no more."""
    levels: tuple[str, ...] = Field(min_length=1)
    share: Positive

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.share >= 1:
            raise KeyProblem(
                f"must be below 1, so that the tables get some budget, not {self.share}", "share"
            )
        for level in self.levels:
            if self.levels.count(level) > 1:
                raise KeyProblem(f"the level {level!r} is repeated", "levels")
        for name in set(self.by or ()) & set(_MEDIAN_COLUMNS):
            raise KeyProblem(f"{name!r} is the name of an output column", "by")
        return self

    @property
    def axes(self) -> list[str]:
        return [*(self.by or ()), self.attribute]

    @property
    def name(self) -> str:
        return self.attribute + (f" by {', '.join(self.by)}" if self.by else "")


def _one_or_many(given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    return validate(given) if isinstance(given, list | tuple) else (Medians.model_validate(given),)


def _one_alone(entries: Sequence[Medians], serialise: SerializerFunctionWrapHandler) -> Any:
    return serialise(entries)[0] if len(entries) == 1 else serialise(entries)


MediansSection = Annotated[tuple[Medians, ...], WrapValidator(_one_or_many), WrapSerializer(_one_alone)]
"""One entry, or a list of them."""


def check_medians(entries: Sequence[Medians], schema: Schema, levels: Sequence[str]) -> None:
    """Raise a `KeyProblem` for a name that the pipeline lacks, or medians that leave the tables nothing."""
    seen: set[tuple[str, frozenset[str], str]] = set()
    for number, each in enumerate(entries):
        at: tuple[str | int, ...] = ("medians", number) if len(entries) > 1 else ("medians",)
        for level in each.levels:
            if level not in levels:
                raise KeyProblem(unknown("level", level, levels), *at, "levels", level)
            if (key := (each.attribute, frozenset(each.by or ()), level)) in seen:
                raise KeyProblem(f"the median of {each.name} in each {level} is asked for twice", *at)
            seen.add(key)
        for name, axes in ("attribute", [each.attribute]), ("by", each.axes):
            try:
                size = schema.margin(axes).size
            except UserError as error:
                raise KeyProblem(str(error), *at, name) from None
        if size > limits.ENTRIES:
            raise KeyProblem(
                f"its groups times its values are {size:,}; the limit is {limits.ENTRIES:,}", *at
            )
    if (share := share_of(entries)) >= 1:
        raise KeyProblem(f"the shares sum to {share}, which leaves the tables no budget", "medians")


def share_of(entries: Sequence[Medians] | None) -> Fraction:
    return sum((each.share for each in entries or ()), Fraction())


def median_queries(
    entries: Sequence[Medians], schema: Schema, budget: Budget
) -> tuple[tuple[Query, ...], ...]:
    """Each level's queries. The parameter is the inverse of the cost, with a square root rounded down."""
    levels: dict[str, tuple[Query, ...]] = dict.fromkeys(budget.invariants, ())
    for each in entries:
        share, margin = each.share / len(each.levels), schema.margin(each.axes)
        width = share * budget.whole if budget.pure else _root_below(8 * share * budget.whole)
        noise = Median(width / budget.contribution.sensitivity(margin).l1, margin.shape[-1])
        for level in each.levels:
            levels[level] += (Query(each.name, margin, share, noise),)
    return tuple(levels.values())


def _root_below(square: Fraction) -> Fraction:
    """The square root, exact if it is a fraction, and otherwise less by under a part in 10^12."""
    scale = square.denominator * 10**12
    return Fraction(math.isqrt(int(square * scale**2)), scale)


MOST_ENTRIES = 2_000
"""Entries in a sum's margin. A batch of areas then holds each of its arrays in 64 MiB."""
MOST_UNITS = 10**12
"""How far from 0 an end may lie. A float holds such amounts to a thousandth of a unit."""
_SUM_COLUMNS = ("sum", "value", "mean")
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
        for name in set(self.by) & set(_SUM_COLUMNS):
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
