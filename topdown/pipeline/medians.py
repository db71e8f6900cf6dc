"""The `medians` section, and the queries that it proposes."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    ValidatorFunctionWrapHandler,
    WrapSerializer,
    WrapValidator,
    model_validator,
)

from topdown.common import limits
from topdown.common.errors import UserError, unknown
from topdown.common.schema import Schema
from topdown.pipeline.fields import KeyProblem, Positive, Section
from topdown.privacy.mechanisms import Median
from topdown.privacy.proposal import Budget, Query

_COLUMNS = ("of", "median")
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
        for name in set(self.by or ()) & set(_COLUMNS):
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
