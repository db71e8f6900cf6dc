"""The keys that say where a user's table is and how it is written. Every file of a pipeline takes them."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, model_validator

from topdown.pipeline.fields import KeyProblem, Section, Source, whole_range


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not an encoding such as utf-8, utf-16, cp1252 or latin-1") from None
    return name


def _span(given: Any) -> tuple[int, int]:
    text = "-".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    found = re.fullmatch(r"([1-9][0-9]{0,6})(?: *- *([0-9]{1,7}))?", text)
    if not found or int(found[2] or found[1]) < int(found[1]):
        raise ValueError(f"expected the first and the last character, counted from 1, as in 3-7, not {given}")
    return int(found[1]), int(found[2] or found[1])


def _marks(given: Any) -> Any:
    """One mark needs no brackets."""
    return given if isinstance(given, list | tuple) else [given]


def _by_column(given: Any) -> Any:
    return given if isinstance(given, dict) else {EVERY_COLUMN: given}


EVERY_COLUMN = "*"
Span = Annotated[tuple[int, int], BeforeValidator(_span)]
Marks = Annotated[tuple[str, ...], BeforeValidator(_marks)]
ColumnMarks = Annotated[dict[str, Marks], BeforeValidator(_by_column)]
"""Marks for every column that may have them, or for each column by its heading."""
Doubt = Literal["counts", "copies", "same_file", "absent_values", "skipped_rows", "empty_cells"]
"""What is refused as a likely slip until a table lists it under `intended`. Each refusal names its own."""


class Choice(Section):
    """The values that a row must have in some column or, under `not`, those that it must not have."""

    texts: tuple[str, ...] = ()
    ends: tuple[int, int] | None = None
    """The first and the last number of a range, in place of `texts`."""
    negated: bool = False

    @model_validator(mode="before")
    @classmethod
    def _as_written(cls, given: Any) -> Any:
        if isinstance(given, cls):
            return given
        negated = isinstance(given, dict) and given.keys() == {"not"}
        values = given["not"] if negated else given
        values = whole_range(values) if isinstance(values, dict) else values
        if isinstance(values, range) and values and values.step == 1:
            return {"ends": (values[0], values[-1]), "negated": negated}
        values = list(values if isinstance(values, range) else _marks(values))
        if not values or any(each is None or isinstance(each, list | dict) for each in values):
            raise ValueError(f'expected values, such as [2021, ""], or a range, not {given!r:.80}')
        return {"texts": list(map(str, values)), "negated": negated}


class Skip(Section):
    """Lines of a text file, or rows of a sheet, that are no part of the table. Blank ones count."""

    above: NonNegativeInt = 0
    after_header: NonNegativeInt = 0
    below: NonNegativeInt = 0


class TableFile(Section):
    """The keys marked `exclude` are never written to a release: they may quote the confidential file."""

    path: Source | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    sheet: str | None = None
    where: dict[str, Choice] = Field(default_factory=dict, exclude=True)
    skip: Skip = Field(default=Skip(), exclude=True)
    header_rows: int = Field(default=1, ge=1, le=5, exclude=True)
    positions: dict[str, Span] = Field(default_factory=dict, exclude=True)
    """The columns of a fixed-width file, which has no header."""
    codes: bool = Field(default=False, exclude=True)
    """Whether the value labels of a Stata or SPSS file are passed over."""
    thousands: Literal[",", "."] | None = Field(default=None, exclude=True)
    zero: Marks = Field(default=(), exclude=True)
    none: ColumnMarks = Field(default_factory=dict, exclude=True)
    not_stated: ColumnMarks = Field(default_factory=dict, exclude=True)
    intended: Annotated[tuple[Doubt, ...], BeforeValidator(_marks)] = Field(default=(), exclude=True)

    @model_validator(mode="after")
    def _one_header(self) -> Self:
        if self.positions and (self.header_rows > 1 or self.skip.after_header):
            raise KeyProblem("a fixed-width file has no header; leave out lines with skip.above", "positions")
        return self
