"""The `constraints`, `ties` and `member_counts` sections."""

from fractions import Fraction
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from topdown.common import limits
from topdown.common.schema import Schema
from topdown.pipeline.crosstabs import Crosstab
from topdown.reading.fields import Location, Section, Weight, Where, optional

PAST_CAP = "past_cap"
"""The attribute that is 1 for a person who is counted, but not by what a household's members share."""
KEPT: Where = {PAST_CAP: (0,)}


class Bound(Section):
    """`times` a geography column, or an earlier release's count of `where`, or, with neither, one."""

    times: NonNegativeInt = Field(default=1, le=limits.POPULATION)
    column: str | None = None
    release: Location | None = None
    where: Where = optional(dict)

    @model_validator(mode="before")
    @classmethod
    def _bare_number(cls, given: Any) -> Any:
        return given if isinstance(given, dict | cls) else {"times": given}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.column and self.release:
            raise ValueError("give column or release, not both")
        if self.where and not self.release:
            raise ValueError("where selects cells of an earlier release, so it needs release")
        return self


class Constraint(Section):
    where: Where = optional(dict)
    min: Bound | None = None
    max: Bound | None = None
    if_any: Where | None = None
    then_some: Where | None = None

    @property
    def sets(self) -> dict[str, Where]:
        """The sets of cells that it names, by their keys."""
        return {key: where for key in ("where", "if_any", "then_some") if (where := getattr(self, key))}

    @property
    def is_structural_zero(self) -> bool:
        return self.min is None and self.max == Bound(times=0)

    @property
    def can_empty(self) -> bool:
        """Whether the geography alone can make its maximum 0, in every area or in some."""
        return bool(self.max and not self.max.release and (self.max.column or not self.max.times))

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        is_bound = (self.min or self.max) and self.if_any is None and self.then_some is None
        is_implication = None not in (self.if_any, self.then_some) and not (
            self.where or self.min or self.max
        )
        if not (is_bound or is_implication):
            raise ValueError("a constraint is either where with min or max, or if_any with then_some")
        return self


class Tie(Section):
    """In every smallest area, the margin `by` equals that of an earlier release."""

    release: Location
    by: tuple[str, ...]
    where: Where = optional(dict)
    """The earlier release's cells that count, if this release covers only a part of its population."""
    persons: str | None = None
    """The earlier release's attribute that says how many of this one's records each of its own stands for."""
    head: Where | None = None
    """The cells of this release that hold exactly one of the records that an earlier record stands for."""
    among: Where = optional(dict)
    """The cells of this release that count, such as the children's."""
    at_least: bool = optional(bool)
    """Whether an earlier record may stand for more than `persons` says, as one with a top code does."""

    @property
    def of_some_members(self) -> bool:
        return bool(self.persons and self.among.keys() - {PAST_CAP})

    @property
    def of_all_members(self) -> bool:
        return bool(self.persons) and not self.of_some_members

    def fixes(self, schema: Schema, margin: Crosstab | None = None) -> list[Crosstab]:
        """The tables of this release that follow from the earlier one's `margin`, by default all of `by`."""
        margin = (margin or Crosstab.of(schema, self.by)).within(schema, self.among)
        if self.head is None:
            return [] if self.at_least else [margin]
        heads = margin.within(schema, self.head)
        # Without `persons`, nothing says how many others live with each head.
        return [margin, heads] if self.persons and not self.at_least else [heads]


class MemberCount(Section):
    """A derived count, added up over each area's households. The tables are fitted to its measurement."""

    share: Weight = Fraction(0)
    """Of the whole budget. The levels below `exact` divide it equally."""
    exact: str | None = None
    """The lowest level at which it is an invariant."""
    cap: PositiveInt | None = None
    """The most that one household counts for."""
    by: tuple[str, ...] = ()
    """What default queries measure the households by, beside the count itself, for a later tie."""
    head: tuple[str, ...] = ()
    """The columns that mark a head, besides those of `input.members.head`."""
    per_person: PositiveInt = 2
    """How far one person can move it. Validation works that out from `input`, whatever is given."""
