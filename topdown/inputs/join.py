"""Where each column of a joined record comes from, and what to say of two files that do not match."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from topdown.common.errors import UserError
from topdown.inputs.headings import household_columns
from topdown.inputs.household_files import Columns, KeyedFile, KeyedTable, PersonsFile
from topdown.pipeline.households import attribute_columns, attributes_in, sum_columns, tied_head
from topdown.pipeline.model import Pipeline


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
        return self.persons.error(person, f"is not a household of {self.households.name}{self._chosen}")

    def no_member(self, household: int) -> UserError:
        hint = self._chosen or f". Leave out empty homes with {self.households.table.section}.where"
        return self.households.error(household, f"has no member in {self.persons.name}{hint}")

    def repeated(self, household: int, first: int) -> UserError:
        return self.households.error(household, f"is repeated from {self.households.place(first)}")

    def no_head(self, household: int) -> UserError:
        return self.households.error(household, f"has no head in {self.persons.name}{self._chosen}")

    def two_heads(self, first: int, second: int) -> UserError:
        return self.persons.error(
            second, f"has a second head here; the first is at {self.persons.place(first)}"
        )

    def no_area(self) -> UserError:
        assert self.pipeline.input
        columns = ", ".join(map(repr, self.pipeline.input.area_columns))
        return UserError(f"input.area: neither {self.persons.name} nor {self.households.name} has {columns}")

    @property
    def _chosen(self) -> str:
        """A row may be absent only because `where` leaves it out."""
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
    cheap = pipeline.attributes.keys() - joined.shared, (pipeline.sums or {}).keys() - joined.shared_sums
    for name in (cheap[0] - own.attributes.keys()) | (cheap[1] - own.sums.keys()):
        raise UserError(f"input: {name} is the household's, but its noise is that of a person's own column")
    for name in marks_head - own.attributes.keys():
        raise UserError(f"ties: head must name a person's own attributes, and {name} is the household's")
