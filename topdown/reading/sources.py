"""The `input` and `geography` sections: where the files are, and what their columns mean."""

import operator
import re
from datetime import date
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    model_validator,
)

from topdown.common.errors import unknown
from topdown.geography.overlays import Cut
from topdown.geography.tree import PIECE, name_column
from topdown.reading.fields import (
    FileName,
    KeyProblem,
    Section,
    Source,
    known,
    optional,
    repeated,
    whole_range,
)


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


def _date_format(given: str) -> str:
    if sorted(re.findall("%(.?)", given)) not in (["Y", "d", "m"], ["Y", "b", "d"]):
        raise ValueError(f"expected a day, a month and a full year, as in %d.%m.%Y, not {given!r}")
    return given


EVERY_COLUMN = "*"
Span = Annotated[tuple[int, int], BeforeValidator(_span)]
Marks = Annotated[tuple[str, ...], BeforeValidator(_marks)]
ColumnMarks = Annotated[dict[str, Marks], BeforeValidator(_by_column)]
"""Marks for every column that may have them, or for each column by its heading."""
Doubt = Literal[
    "counts",
    "copies",
    "same_file",
    "absent_values",
    "skipped_rows",
    "empty_cells",
    "ragged_lines",
    "subtotals",
    "clipping",
]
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
    sheet: str | tuple[str, ...] | None = None
    where: dict[str, Choice] = Field(default_factory=dict, exclude=True)
    skip: Skip = Field(default=Skip(), exclude=True)
    header_rows: int = Field(default=1, ge=0, le=5, exclude=True)
    headings: dict[PositiveInt, str] = Field(default_factory=dict, exclude=True)
    """For columns that have no heading, by their number. A list is for a file with no header at all."""
    positions: dict[str, Span] = Field(default_factory=dict, exclude=True)
    """The columns of a fixed-width file, which has no header."""
    codes: Annotated[dict[str, bool], BeforeValidator(_by_column)] = Field(default_factory=dict, exclude=True)
    """Whether a labelled column of Stata or SPSS is read by its codes, or else by its labels."""
    decimals: dict[str, Annotated[int, Field(ge=0, le=15)]] = Field(default_factory=dict, exclude=True)
    """How many of a column's last digits stand after a decimal point that is not written."""
    age_on: dict[str, date] = Field(default_factory=dict, exclude=True)
    """Columns of dates of birth, each of which is read as the completed years on its day."""
    date_format: Annotated[str, AfterValidator(_date_format)] | None = Field(default=None, exclude=True)
    thousands: Literal[",", "."] | None = Field(default=None, exclude=True)
    zero: Marks = Field(default=(), exclude=True)
    none: ColumnMarks = Field(default_factory=dict, exclude=True)
    not_stated: ColumnMarks = Field(default_factory=dict, exclude=True)
    intended: Annotated[tuple[Doubt, ...], BeforeValidator(_marks)] = Field(default=(), exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _without_header(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(listed := given.get("headings"), list | tuple):
            return {"header_rows": 0} | given | {"headings": dict(enumerate(listed, 1))}
        return given

    @model_validator(mode="after")
    def _one_header(self) -> Self:
        if self.positions and (self.header_rows > 1 or self.skip.after_header or self.headings):
            raise KeyProblem("a fixed-width file has no header; leave out lines with skip.above", "positions")
        if not (self.header_rows or self.headings or self.positions):
            raise KeyProblem("a file with no header needs headings, as in [ward, sex, n]", "header_rows")
        if (twice := repeated(self.sheets)) is not None:
            raise KeyProblem(f"the sheet {twice!r} is repeated", "sheet")
        return self

    @property
    def sheets(self) -> tuple[str, ...]:
        return (self.sheet,) if isinstance(self.sheet, str) else self.sheet or ()


Width = Annotated[int, Field(gt=0, le=100)]


def _in_its_form(given: Any) -> Any:
    """Check a mapping or a list as what it is, since a union would report a fault once for each form."""
    if not isinstance(given, dict | list):
        return given
    form: Any = dict[str, Width] if isinstance(given, dict) else tuple[str, ...]
    filled: Any = Annotated[form, Field(min_length=1)]
    return TypeAdapter(filled, config=ConfigDict(coerce_numbers_to_str=True)).validate_python(given)


Ids = Annotated[str | dict[str, int] | tuple[str, ...], BeforeValidator(_in_its_form)]
"""A column of ids, or the columns of their parts: with the width of each, or to be joined by hyphens."""


def id_columns(ids: Ids) -> list[str]:
    return [ids] if isinstance(ids, str) else list(ids)


class TableSource(TableFile):
    """A table with a column of smallest areas."""

    area: Ids

    @property
    def area_columns(self) -> list[str]:
        return id_columns(self.area)


Cap = Annotated[int, Field(ge=1, le=10_000)]


def _same_headings(given: Any) -> Any:
    names = given if isinstance(given, list | tuple) else [given]
    return given if isinstance(given, dict) else {str(name): name for name in names}


class JoinedFile(TableFile):
    """The file that the input's own is joined to."""

    key: Annotated[dict[str, str], BeforeValidator(_same_headings), Field(min_length=1)]
    """The columns that name a household: each one's heading in the input's file, and then in this one."""
    head: Annotated[dict[str, Choice], Field(min_length=1)] | None = None
    """What marks a household's head, in the columns of the persons' file."""


class Households(JoinedFile):
    max_persons: Cap
    columns: tuple[str, ...] | None = None
    """The columns that are read from this file. By default, its headings say."""


class Derived(Section):
    """A column of a household that its members give: how many of them match, or the head's own value."""

    members: dict[str, Choice] | None = None
    head: str | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.members is None) == (self.head is None):
            raise ValueError("give members, as in {members: {}} for all of them, or head, as in {head: age}")
        return self


class Joined(Section):
    """What a release keeps of the join, as its noise depends on it. It is worked out from `input`."""

    record: Literal["member", "household"]
    max_persons: Cap | None = None
    shared: tuple[str, ...] = ()
    """The attributes that another member of the household can change."""
    shared_sums: tuple[str, ...] = ()
    """The sums to which another member can change what a record adds."""
    promoted: tuple[str, ...] = optional(tuple)
    promoted_sums: tuple[str, ...] = optional(tuple)
    """Of a person's own attributes and sums, those that may change when a new head is promoted."""
    everybody: bool = optional(bool)
    """Whether the members past the cap are counted too, by all that is their own."""


class Input(TableSource):
    count: str | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    wide: Annotated[str | tuple[str, ...] | dict[str, dict[str, str]], Field(min_length=1)] | None = None
    """The attributes whose values head columns of counts, or each such column and the values it counts."""
    ignore: Marks = ()
    """The columns that are meant to be left unread. `*` stands for all of them."""
    total: NonNegativeInt | None = Field(default=None, exclude=True, repr=False)
    """The control total, which is confidential: the counts' sum, or the number of rows, after `where`."""
    reports: str | None = None
    """The column of reports that respondents randomised themselves, in place of their attributes."""
    members: JoinedFile | None = None
    """The persons' file, where a record is a household."""
    households: Households | None = None
    """The households' file, where a record is a person."""
    derive: dict[str, Derived] = Field(default_factory=dict)
    coordinates: tuple[str, str] | None = None
    """For grids, the columns of each record's easting and northing."""
    cell: str | None = None
    """In their place, the column of its cell's INSPIRE id."""
    public: bool = False

    @property
    def area_columns(self) -> list[str]:
        return [*id_columns(self.area), *(self.coordinates or filter(None, [self.cell]))]

    @model_validator(mode="after")
    def _one_layout(self) -> Self:
        if self.wide and self.count:
            raise KeyProblem("give count or wide, not both: a wide table's columns are its counts", "count")
        for key in ("count", "columns", "wide"):
            if self.reports and getattr(self, key):
                raise KeyProblem("cannot go with reports, where a row is an area and one report", key)
        return self


class Lookup(TableSource):
    """Further geography columns from a file of their own. `columns` maps our names to its headings."""

    columns: dict[str, str] = Field(min_length=1)
    wider: bool = False
    """Whether the file may also list areas outside the geography."""


class LevelSource(Section):
    prefix: Width | None = None
    column: str | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.prefix and self.column:
            raise ValueError("give prefix or column, not both")
        return self


class GeographySource(TableSource):
    levels: dict[FileName, LevelSource] = Field(min_length=1)
    overlays: tuple[str, ...] = ()
    align: tuple[str, ...] = ()
    cuts: tuple[Cut, ...] = optional(tuple)
    """If neither this nor `align` is given, the cuts are chosen once the geography is read."""
    size: str | None = None
    lookups: tuple[Lookup, ...] = ()
    columns: dict[str, Ids] = optional(dict)
    """The levels' columns and the overlays that have another heading, or are put together from parts."""
    names: dict[str, str] = optional(dict)
    """For a level or an overlay, the column of its areas' names."""
    coordinates: tuple[str, str] | None = None
    """The columns of each smallest area's x and y, for maps."""
    all_areas: bool = Field(default=False, exclude=True)
    """Whether every row is an area, even one that looks like a total or a note."""
    grids: dict[FileName, Annotated[int, Field(gt=0, le=10**7)]] = optional(dict)
    """The side of each grid's cells, in metres. Validation makes each an overlay, and adds a lowest level."""
    cell: str | None = None
    """The column of INSPIRE ids, where the file lists each area's cells and has no boundaries."""
    layer: str | None = None
    crs: str | None = None
    """The reference system of the grids, if it is not that of the boundaries."""
    buffer: int = Field(default=0, ge=0, le=10**5, exclude_if=operator.not_)
    """Metres by which each area may reach past its boundary."""

    @property
    def finest_grid(self) -> str:
        return min(self.grids, key=self.grids.__getitem__)

    @property
    def area_level(self) -> str:
        """The level whose ids `area` holds. Grids cut it into pieces, which are named as `town_km1` is."""
        lowest = list(self.levels)[-1]
        is_cut = self.grids and self.levels[lowest] == LevelSource()
        return lowest.removesuffix(f"_{self.finest_grid}") if is_cut else lowest

    @property
    def layout(self) -> tuple[Cut, ...]:
        """`align` is short for one cut, in place of the level above the lowest."""
        return (Cut(list(self.levels)[-2], self.align),) if self.align else self.cuts

    @model_validator(mode="after")
    def _with_grids(self) -> Self:
        for key in ("cell", "layer", "crs", "buffer"):
            if getattr(self, key) and not self.grids:
                raise KeyProblem("this is for grids, and there are none", key)
            if getattr(self, key) and self.cell and key != "cell":
                raise KeyProblem("this is for boundaries, and cannot go with a list of cells", key)
        for name, size in self.grids.items():
            if size % self.grids[self.finest_grid]:
                raise KeyProblem(f"must be a multiple of the finest grid, {self.finest_grid}", "grids", name)
        if not self.grids:
            return self
        levels = self.levels | {f"{self.area_level}_{self.finest_grid}": LevelSource()}
        overlays = (*(name for name in self.overlays if name not in self.grids), *self.grids)
        return self.model_copy(update={"levels": levels, "overlays": overlays})

    @model_validator(mode="after")
    def _levels_go_down(self) -> Self:
        prefixes = [(name, level.prefix) for name, level in self.levels.items() if level.prefix]
        for (_, above), (name, prefix) in pairwise(prefixes):
            if prefix < above:
                problem = f"levels go from top to bottom, so prefix {prefix} cannot follow {above}"
                raise KeyProblem(problem, "levels", name)
        if self.levels.get(self.area_level, LevelSource()) == LevelSource():
            problem = "the lowest level is the areas themselves: give their column, or their length as prefix"
            raise KeyProblem(problem, "levels", self.area_level)
        return self

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        """Names become columns and files, and some file systems ignore case."""
        taken = {PIECE: "kept for the pieces that align makes"}
        derived = {"size": [self.size] if self.size else [], "names": list(map(name_column, self.names))}
        for key in "levels", "overlays", "size", "names", "coordinates":
            for name in derived.get(key, getattr(self, key) or ()):
                if name.casefold() in taken:
                    raise KeyProblem(f"the name {name!r} is {taken[name.casefold()]}", key, name)
                taken[name.casefold()] = f"already used in {key}"
        if (twice := repeated(name for lookup in self.lookups for name in lookup.columns)) is not None:
            raise KeyProblem(f"two lookups give the column {twice!r}", "lookups")
        known("level or overlay", self.names, [*self.levels, *self.overlays], "names")
        columns = [*filter(None, (level.column for level in self.levels.values())), *self.overlays]
        known("level column or overlay", self.columns, columns, "columns")
        return self

    @model_validator(mode="after")
    def _possible_cuts(self) -> Self:
        key, upper = "align" if self.align else "cuts", list(self.levels)[:-1]
        if self.align and self.cuts:
            raise KeyProblem("give align or cuts, not both", "cuts")
        if self.align and not upper:
            raise KeyProblem("there is no level above the lowest to cut", key)
        for each in self.layout:
            if each.level not in upper:
                raise KeyProblem(unknown("level above the lowest", each.level, upper), key)
            for name in each.along or [""]:
                if name not in self.overlays:
                    raise KeyProblem(unknown("overlay", name, self.overlays), key)
        if (twice := repeated(each.name for each in self.layout)) is not None:
            raise KeyProblem(f"two cuts make the level {twice!r}", key)
        return self
