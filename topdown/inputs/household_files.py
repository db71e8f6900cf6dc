"""The persons' file and the households', each read into the numbers that the join needs of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError
from topdown.inputs.cells import CellReader, household_columns, read_amounts, with_marks
from topdown.inputs.grids import Locator
from topdown.inputs.partitions import Fields, Partitioned
from topdown.pipeline.households import attribute_columns, attributes_in, sum_columns, tied_head
from topdown.pipeline.model import Pipeline
from topdown.reading.chunks import Chunk, Slips, matching, read_table, table_name
from topdown.reading.columns import Column
from topdown.reading.fields import Where
from topdown.reading.sources import Choice, TableFile

NO_AREA = -1
"""The `area` of every row of a file that has no columns for it."""


@dataclass(frozen=True)
class Columns:
    """The column of each of some attributes, and of each of some sums."""

    attributes: Mapping[str, str] = field(default_factory=dict)
    sums: Mapping[str, str] = field(default_factory=dict)

    def __iter__(self) -> Iterator[str]:
        return iter([*self.attributes.values(), *self.sums.values()])


class KeyedTable(NamedTuple):
    """A table's settings, their `section` of the pipeline, and the columns that name a household."""

    file: TableFile
    section: str
    key: Sequence[str]


@dataclass(frozen=True, eq=False)
class KeyedFile:
    """A file whose rows each name a household, and give the columns `own`."""

    pipeline: Pipeline
    table: KeyedTable
    own: Columns

    @property
    def name(self) -> str:
        return table_name(self.table.file.path, self.table.section)

    def read(
        self, index: Locator, needed: Partitioned | None = None
    ) -> Iterator[tuple[list[Column], Fields]]:
        """Each chunk's key, and its rows' `area`, their part of the `cell`, and each `amount NAME`.

        If only the keys of another table are `needed`, the other rows may hold anything.
        """
        assert self.pipeline.input
        source, reader = self.pipeline.input, CellReader(self.pipeline, self.own.attributes)

        def decoded(chunk: Chunk) -> dict[str, Ints]:
            has_area = set(source.area_columns) <= chunk.arrays.keys()
            areas = index.positions(chunk) if has_area else NO_AREA
            fields = {"area": np.full(len(chunk), areas, np.int32), "cell": reader.cells(chunk)}
            return fields | self._amounts(chunk, self.own)

        for chunk in self._chunks():
            keys = [chunk.column(name, runs=True) for name in self.table.key]
            try:
                fields = decoded(chunk)
            except UserError:  # Looking every key up would slow the usual file, whose rows are all valid.
                if needed is None:
                    raise
                wanted = needed.holds(keys)
                places = np.where(wanted, wanted.cumsum(), 0)
                fields = {
                    name: np.insert(own, 0, 0)[places] for name, own in decoded(chunk.only(wanted)).items()
                }
            yield keys, fields | self._further(chunk, fields["cell"])

    def error(self, row: int, cause: str, column: str | None = None) -> UserError:
        """An error that quotes a row's key, or another of its columns."""
        chunk, at = self._find(row)
        if column:
            return chunk.column(column).error(at, cause)
        key = ", ".join(f"{name} {chunk.column(name).text(at)!r:.80}" for name in self.table.key)
        return UserError(f"{chunk.place(at)}: {key} {cause}")

    def place(self, row: int) -> str:
        chunk, at = self._find(row)
        return chunk.place(at)

    def _find(self, row: int) -> tuple[Chunk, int]:
        """The file is read again, as keeping every row's place would cost more than the join."""
        for chunk in self._chunks():
            if row < len(chunk):
                return chunk, row
            row -= len(chunk)
        raise UserError(f"{self.name}: changed while it was being read")

    def _chunks(self) -> Iterator[Chunk]:
        assert self.pipeline.input
        columns, numbers = self._wanted()
        columns = list(dict.fromkeys([*self.table.key, *columns]))
        areas = [name for name in self.pipeline.input.area_columns if name not in columns]
        file = with_marks(self.pipeline, self.table.file, columns)
        return read_table(file, columns, self.table.section, optional=areas, numbers=numbers)

    def _amounts(self, chunk: Chunk, columns: Columns) -> dict[str, Ints]:
        declared = self.pipeline.sums
        return {
            f"amount {name}": read_amounts(chunk.column(column), declared[name])
            for name, column in columns.sums.items()
        }

    def _wanted(self) -> tuple[list[str], list[str]]:
        """The columns to be read besides the key and the area, and those of them that are amounts."""
        return list(self.own), list(self.own.sums.values())

    def _further(self, chunk: Chunk, cells: Ints) -> dict[str, Ints | Bools]:
        return {}


@dataclass(frozen=True, eq=False)
class PersonsFile(KeyedFile):
    """A file with a row for each person. Its rows also say what they add to their household's record."""

    counted: Mapping[str, Mapping[str, Choice]]
    """For each derived count, whom it counts."""
    of_head: Columns
    """What a household takes from its head."""
    head_rows: Mapping[str, Choice] | None
    head_cells: Where | None
    """The head is known by the file's columns or, failing that, by the person's own attributes."""

    @property
    def has_heads(self) -> bool:
        return bool(self.head_rows or self.head_cells)

    def read(
        self, index: Locator, needed: Partitioned | None = None
    ) -> Iterator[tuple[list[Column], Fields]]:
        yield from super().read(index, needed)
        for _, slips in self._slips:
            slips.check(self.name)

    @cached_property
    def _slips(self) -> list[tuple[str, Slips]]:
        """A slip in a derived count's condition would leave members uncounted, with no other sign."""
        return [
            (column, Slips(choice, f"input.derive.{name}.members.{column}"))
            for name, where in self.counted.items()
            for column, choice in where.items()
        ]

    def _wanted(self) -> tuple[list[str], list[str]]:
        conditions = [name for where in (*self.counted.values(), self.head_rows or {}) for name in where]
        amounts = [*self.own.sums.values(), *self.of_head.sums.values()]
        return [*self.own, *self.of_head, *conditions], amounts

    def _further(self, chunk: Chunk, cells: Ints) -> dict[str, Ints | Bools]:
        """Whether each person is `head`, and among each `count NAME`, and the head's part of the cell."""
        fields: dict[str, Ints | Bools] = {
            f"count {name}": matching(chunk, where) for name, where in self.counted.items()
        }
        for column, slips in self._slips:
            slips.watch(chunk.column(column))
        heads = np.zeros(len(chunk), bool)
        if self.head_rows:
            heads = matching(chunk, self.head_rows)
        elif self.head_cells:
            heads = self.pipeline.cells.matches(self.head_cells, cells)
        if self.of_head.attributes:  # Only a head's value need be one of the attribute's.
            fields["head's cell"] = parts = np.zeros(len(chunk), np.int64)
            if heads.any():
                parts[heads] = CellReader(self.pipeline, self.of_head.attributes).cells(chunk.only(heads))
        return fields | self._amounts(chunk, self.of_head) | {"head": heads}


@dataclass(frozen=True, eq=False)
class Join:
    pipeline: Pipeline
    households: KeyedFile
    persons: PersonsFile
    counts: Mapping[str, str]
    """The derived count that each of some attributes is."""
    max_persons: int | None
    """None if a record is a household."""

    @staticmethod
    def of(pipeline: Pipeline) -> "Join":
        source = pipeline.input
        other = source and (source.members or source.households)
        assert source and other
        used = _columns(pipeline, lambda column: column)
        derive = {name: each for name, each in source.derive.items() if name in set(used)}
        counted = {name: each.members for name, each in derive.items() if each.members is not None}
        shared = set(household_columns(pipeline) if source.households else used) - set(derive)
        of_household = _columns(pipeline, lambda column: column if column in shared else None)
        own = _columns(pipeline, lambda column: None if column in shared or column in derive else column)
        of_head = _columns(pipeline, lambda column: derive[column].head if column in derive else None)
        section = "input.members" if source.members else "input.households"
        tables = [
            KeyedTable(source, "input", list(other.key)),
            KeyedTable(other, section, list(other.key.values())),
        ]
        households, persons = tables if source.members else reversed(tables)
        head_cells = tied_head(pipeline) if source.households and not other.head else None
        _check_own(pipeline, own, attributes_in(pipeline, head_cells or {}))
        return Join(
            pipeline,
            KeyedFile(pipeline, households, of_household),
            PersonsFile(pipeline, persons, own, counted, of_head, other.head, head_cells),
            {name: column for name, column in used.attributes.items() if column in counted},
            source.households.max_persons if source.households else None,
        )

    def no_household(self, person: int) -> UserError:
        return self.persons.error(person, f"is not a household of {self.households.name}{self.chosen}")

    def no_member(self, household: int) -> UserError:
        hint = self.chosen or f". Leave out empty homes with {self.households.table.section}.where"
        return self.households.error(household, f"has no member in {self.persons.name}{hint}")

    @property
    def chosen(self) -> str:
        """Words for a message about an absent row, which `where` may have left out."""
        keys = [
            f"{each.section}.where" for each in (self.households.table, self.persons.table) if each.file.where
        ]
        return f", among the rows chosen by {' and '.join(keys)}" if keys else ""


def _columns(pipeline: Pipeline, heading: Callable[[str], str | None]) -> Columns:
    """The attributes and sums for whose column there is a `heading`."""
    attributes, sums = (
        {name: found for name, column in columns.items() if (found := heading(column))}
        for columns in (attribute_columns(pipeline), sum_columns(pipeline))
    )
    return Columns(attributes, sums)


def _check_own(pipeline: Pipeline, own: Columns, marks_head: set[str]) -> None:
    """What the kernel and the cap take for a person's own must be read from that person's row."""
    joined = pipeline.joined
    assert joined
    attributes = attribute_columns(pipeline).keys() - joined.shared - own.attributes.keys()
    sums = pipeline.sums.keys() - joined.shared_sums - own.sums.keys()
    if misjudged := attributes | sums:
        name = min(misjudged)
        raise UserError(f"input: {name} is the household's, but its noise is that of a person's own column")
    if shared := marks_head - own.attributes.keys():
        name = min(shared)
        raise UserError(f"ties: head must name a person's own attributes, and {name} is the household's")
