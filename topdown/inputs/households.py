"""Persons joined to their households: the records of either, with the cap enforced.

The kernel's sensitivities rest on three things that hold here. A household's members are in one area. The
values by which the kernel's cap orders them come from each one's own row alone. And a person past the cap is
left out, or else carries nothing that another member can change.
"""

import io
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import pyarrow as pa

from topdown.common.arrays import Bools, Counts, Ints
from topdown.common.errors import UserError
from topdown.geography.tree import Geography
from topdown.inputs.cells import counted_amounts, household_columns, in_units, stride
from topdown.inputs.grids import Locator
from topdown.inputs.household_files import NO_AREA, Columns, KeyedFile, Rows, rounds
from topdown.pipeline.budget import amounts_of
from topdown.pipeline.households import (
    attribute_columns,
    attributes_in,
    member_amounts,
    sum_columns,
    tied_head,
)
from topdown.pipeline.model import Pipeline
from topdown.privacy.measure import InputRows
from topdown.privacy.sensitivity import within_cap
from topdown.reading.chunks import Condition
from topdown.reading.ids import hashes


def read_joined(
    pipeline: Pipeline, geography: Geography, scratch: Path | None = None, capped: bool = True
) -> Iterator[InputRows]:
    """The records in chunks of bounded size. A fault is a `UserError`, which may come after earlier chunks.

    Both files wait, encrypted, in the folder `scratch`, or without one in memory. Records that are not
    `capped` are for reporting whom the cap leaves out, and must never be measured.
    """
    assert pipeline.input
    cap = pipeline.input.households.max_persons if pipeline.input.households else None
    (households_file, persons_file), index = _files(pipeline), Locator(pipeline, geography)
    # A temporary file has no name, so it goes with the process even if that is killed.
    with TemporaryFile(dir=scratch) if scratch else io.BytesIO() as store:
        persons = persons_file.set_aside(store, index)
        households = households_file.set_aside(store, index, persons if cap else None)
        for parts in rounds(households, persons):
            matches = _Matches(pipeline, households.read(parts), persons.read(parts), cap)
            if len(matches.homes):
                yield matches.records(capped)


def _files(pipeline: Pipeline) -> tuple[KeyedFile, KeyedFile]:
    """The households' file and the persons', and what each of them gives."""
    source, joined = pipeline.input, pipeline.joined
    other = source and (source.members or source.households)
    assert source and other and joined
    used = attribute_columns(pipeline), sum_columns(pipeline)

    def under(headings: Mapping[str, str]) -> Columns:
        """The attributes and the sums whose columns have these headings."""
        found = ({name: headings[own] for name, own in each.items() if own in headings} for each in used)
        return Columns(*found)

    columns = {*used[0].values(), *used[1].values()}
    derive = {name: each for name, each in source.derive.items() if name in columns}
    shared = set(household_columns(pipeline) if source.households else columns) - derive.keys()
    own = under({column: column for column in columns - shared - derive.keys()})
    of_head = under({name: each.head for name, each in derive.items() if each.head})
    counted = {
        name: Condition(each.members, f"input.derive.{name}.members")
        for name, each in derive.items()
        if each.members is not None
    }
    head_cells = tied_head(pipeline) if source.households and not other.head else None
    # What the kernel and the cap take for a person's own must be read from that person's row.
    attributes = used[0].keys() - joined.shared - own.attributes.keys()
    for name in sorted(attributes | (pipeline.sums.keys() - joined.shared_sums - own.sums.keys())):
        raise UserError(f"input: {name} is the household's, but its noise is that of a person's own column")
    for name in sorted(attributes_in(pipeline, head_cells or {}) - own.attributes.keys()):
        raise UserError(f"ties: head must name a person's own attributes, and {name} is the household's")
    first = partial(KeyedFile, pipeline, source, "input", list(other.key))
    section = "input.members" if source.members else "input.households"
    second = partial(KeyedFile, pipeline, other, section, list(other.key.values()))
    households, persons = (first, second) if source.members else (second, first)
    of_household = under({column: column for column in shared})
    return households(of_household), persons(own, of_head, counted, other.head, head_cells)


class _Matches:
    """Some households and all their members. Person `i` lives in household `homes[i]`.

    `cap` is None if a record is a household. Raises unless keys are distinct and each record has a match.
    """

    def __init__(self, pipeline: Pipeline, households: Rows, persons: Rows, cap: int | None) -> None:
        self.pipeline, self.persons, self.cap = pipeline, persons, cap
        keys = [f"{each.section}.where" for each in (households.file, persons.file) if each.file.where]
        self._chosen = f", among the rows chosen by {' and '.join(keys)}" if keys else ""
        """Words for a message about an absent row, which `where` may have left out."""
        # Keys are numbered as they first appear, so each household's number should be its position.
        numbers = pa.concat_arrays([households.keys, persons.keys]).dictionary_encode().indices.to_numpy()
        own, homes = np.split(numbers.astype(np.int64), [len(households)])
        for repeat in households.in_order(own <= np.maximum.accumulate(np.append(-1, own))[:-1]):
            first, second, *_ = households.in_order(own == own[repeat])
            raise households.error(second, f"is repeated from {households.place(first)}")
        persons.refuse(
            homes >= len(households), f"is not a household of {households.file.name}{self._chosen}"
        )
        occupied = np.bincount(homes, minlength=len(households)) > 0
        if cap is None:
            hint = self._chosen or f". Leave out empty homes with {households.file.section}.where"
            households.refuse(~occupied, f"has no member in {persons.file.name}{hint}")
        self.households = households if occupied.all() else households.only(occupied)
        self.homes = (occupied.cumsum() - 1)[homes]

    @cached_property
    def derived(self) -> dict[str, Ints]:
        """Each derived count of each household. It counts every member, kept or not."""
        return {name: self._tally(self.persons[f"count {name}"]) for name in self.persons.file.counted}

    def records(self, capped: bool) -> InputRows:
        pipeline, joined, persons, heads = self.pipeline, self.pipeline.joined, self.persons, self._heads()
        assert joined
        cells = self.households["cell"] + self._derived_cells()
        if persons.file.of_head.attributes:
            cells += persons["head's cell"][heads]
        if self.cap is None:
            members, homes = heads, np.arange(len(self.households))
            kept = np.ones(len(homes), bool)
        else:
            kept = self._kept(self.cap if capped else len(persons))
            members = np.flatnonzero(kept | joined.everybody)
            homes, kept = self.homes[members], kept[members]
            cells = np.where(kept, cells[homes], self._cell_past_cap()) + persons["cell"][members]
        # Record `i` is of household `homes[i]` and, if records are persons, is person `members[i]`.
        amounts = {}
        for name, column in sum_columns(pipeline).items():
            rows, chosen = self.households, homes
            if name in persons.file.own.sums:
                rows, chosen = persons, members
            elif name in persons.file.of_head.sums:
                rows, chosen, column = persons, heads[homes], persons.file.of_head.sums[name]
            amounts[name] = self._amounts(name, column, rows, chosen, cells)
            if name in joined.shared_sums:
                amounts[name] = np.where(kept, amounts[name], amounts_of(pipeline)[name].centre)
        for name, amount in member_amounts(pipeline).items():
            amounts[amount.name] = self.derived[attribute_columns(pipeline)[name]]
        return InputRows(Counts(self._areas()[homes], cells, np.ones(len(cells), np.int64)), amounts)

    def _amounts(self, name: str, column: str, rows: Rows, chosen: Ints, cells: Ints) -> Ints:
        """Each record's amount: that of its row among the `rows`, or else a count of members."""
        stored = rows.fields.get(f"amount {name}")
        amounts = in_units(self.derived[column], self.pipeline.sums[name]) if stored is None else stored

        def error(record: int, cause: str) -> UserError:
            return rows.error(chosen[record], cause, column)

        return counted_amounts(self.pipeline, name, amounts[chosen], cells, error)

    def _tally(self, counted: Bools) -> Ints:
        """How many of these persons each household has."""
        return np.bincount(self.homes[counted], minlength=len(self.households))

    def _cell_past_cap(self) -> int:
        """What stands for the household's part of the cell: the last value of each such attribute."""
        attributes, schema = self.pipeline.attributes, self.pipeline.cells
        names = attributes.keys() - self.persons.file.own.attributes.keys()
        return sum((len(attributes[name].values) - 1) * stride(schema, name) for name in names)

    def _heads(self) -> Ints:
        """Each household's head among the persons. It is empty if the pipeline names no head."""
        persons, file = self.persons, self.persons.file
        faulty = (self._tally(persons["head"]) != 1) & bool(file.head_rows or file.head_cells)
        for home in self.households.in_order(faulty):
            if not len(heads := persons.in_order(persons["head"] & (self.homes == home))):
                raise self.households.error(home, f"has no head in {file.name}{self._chosen}")
            raise persons.error(
                heads[1], f"has a second head here; the first is at {persons.place(heads[0])}"
            )
        heads = np.flatnonzero(persons["head"])
        return heads[np.argsort(self.homes[heads])]

    def _areas(self) -> Ints:
        """Each household's area, from its own row or else from its members'. All of them must agree."""
        areas, own = self.households["area"], self.persons["area"]
        if (unknown := areas == NO_AREA).any():
            of_members = np.full(len(areas), NO_AREA, np.int32)
            of_members[self.homes[::-1]] = own[::-1]
            areas = np.where(unknown, of_members, areas)
        if (areas == NO_AREA).any():
            assert self.pipeline.input
            files = f"{self.persons.file.name} nor {self.households.file.name}"
            columns = ", ".join(map(repr, self.pipeline.input.area_columns))
            raise UserError(f"input.area: neither {files} has {columns}")
        apart = (own != NO_AREA) & (own != areas[self.homes])
        self.persons.refuse(apart, "is in another area than the rest of that household")
        return areas

    def _derived_cells(self) -> Ints:
        pipeline, cells = self.pipeline, np.zeros(len(self.households), np.int64)
        for name, column in attribute_columns(pipeline).items():
            if (counts := self.derived.get(column)) is None:
                continue
            positions = pipeline.attributes[name].positions(np.arange(counts.max() + 1))[counts]
            for home in self.households.in_order(positions < 0):
                cause = f"has {column} {counts[home]}, which is not a value of attributes.{name}"
                raise self.households.error(
                    home, f"{cause}. Add the value or, for larger ones, top_code: true"
                )
            cells += positions * stride(pipeline.cells, name)
        return cells

    def _kept(self, cap: int) -> Bools:
        """Which persons the kernel keeps. It is asked only about the households that pass the cap."""
        kept: Bools = np.bincount(self.homes)[self.homes] <= cap
        if not kept.all():
            crowded = self.persons.only(~kept)
            values = [crowded["cell"], *(crowded[f"amount {name}"] for name in crowded.file.own.sums)]
            salts = hashes(crowded.keys).astype(np.int64)
            kept[~kept] = within_cap(cap, self.homes[~kept], crowded["head"], salts, values)
        return kept
