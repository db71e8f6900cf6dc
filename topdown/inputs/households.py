"""Persons joined to their households: the records of either, with the cap enforced.

The kernel's sensitivities rest on three things that hold here. A household's members are in one area. The
values by which the kernel's cap orders them come from each one's own row alone. And a person past the cap is
left out, or else carries nothing that another member can change.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from topdown.common.arrays import Bools, Counts, Ints
from topdown.common.errors import UserError
from topdown.geography.tree import Geography
from topdown.inputs.cells import counted_amounts, in_units, stride
from topdown.inputs.grids import Locator
from topdown.inputs.household_files import NO_AREA, Join
from topdown.inputs.partitions import Keyed, partitioned, rounds
from topdown.pipeline.budget import amounts_of
from topdown.pipeline.households import member_amounts, sum_columns
from topdown.pipeline.model import Pipeline
from topdown.privacy.measure import InputRows
from topdown.privacy.sensitivity import within_cap
from topdown.reading.ids import hashes


def read_joined(
    pipeline: Pipeline, geography: Geography, scratch: Path | None = None, capped: bool = True
) -> Iterator[InputRows]:
    """The records in chunks of bounded size. A fault is a `UserError`, which may come after earlier chunks.

    Both files wait, encrypted, in the folder `scratch`, or without one in memory. Records that are not
    `capped` are for reporting whom the cap leaves out, and must never be measured.
    """
    join, index = Join.of(pipeline), Locator(pipeline, geography)
    with (
        partitioned(join.persons.read(index), scratch) as persons,
        partitioned(
            join.households.read(index, persons if join.max_persons else None), scratch
        ) as households,
    ):
        for parts in rounds(households, persons):
            if matches := _Matches.of(join, households.read(parts), persons.read(parts)):
                yield matches.records(capped)


@dataclass(frozen=True, eq=False)
class _Matches:
    """Some households and all their members. Person `i` lives in household `homes[i]`."""

    join: Join
    households: Keyed
    persons: Keyed
    homes: Ints

    @staticmethod
    def of(join: Join, households: Keyed | None, persons: Keyed | None) -> "_Matches | None":
        """Raises a `UserError` unless keys are distinct and each record has a match. None if empty."""
        if persons and not households:
            raise join.no_household(int(persons["row"].min()))
        if households and not persons and not join.max_persons:
            raise join.no_member(int(households["row"].min()))
        if not (households and persons):
            return None
        # Keys are numbered as they first appear, so each household's number should be its position.
        numbers = pa.concat_arrays([households.keys, persons.keys]).dictionary_encode().indices.to_numpy()
        own, homes = np.split(numbers.astype(np.int64), [len(households)])
        seen_before = own <= np.maximum.accumulate(np.append(-1, own[:-1]))
        if (repeat := _earliest(households, seen_before)) is not None:
            rows = households["row"][own == own[repeat]].tolist()
            raise join.households.error(rows[1], f"is repeated from {join.households.place(rows[0])}")
        if (stray := _earliest(persons, homes >= len(households))) is not None:
            raise join.no_household(int(persons["row"][stray]))
        occupied = np.bincount(homes, minlength=len(households)) > 0
        if (empty := _earliest(households, ~occupied)) is None:
            return _Matches(join, households, persons, homes)
        if not join.max_persons:
            raise join.no_member(int(households["row"][empty]))
        return _Matches(join, households.only(occupied), persons, (occupied.cumsum() - 1)[homes])

    def records(self, capped: bool) -> InputRows:
        join, persons = self.join, self.persons
        pipeline, joined, heads = join.pipeline, join.pipeline.joined, self._heads()
        assert joined
        cells = self.households["cell"] + self._derived_cells()
        if join.persons.of_head.attributes:
            cells += persons["head's cell"][heads]
        if join.max_persons is None:
            members, homes = heads, np.arange(len(self.households))
            kept = np.ones(len(homes), bool)
        else:
            kept = self._kept(join.max_persons if capped else len(persons))
            members = np.flatnonzero(kept | joined.everybody)
            homes, kept = self.homes[members], kept[members]
            cells = np.where(kept, cells[homes], self._cell_past_cap()) + persons["cell"][members]
        amounts = {
            name: self._amounts(name, column, cells, homes, members, heads)
            for name, column in sum_columns(pipeline).items()
        }
        for name in amounts.keys() & joined.shared_sums:
            amounts[name] = np.where(kept, amounts[name], amounts_of(pipeline)[name].centre)
        for name, amount in member_amounts(pipeline).items():
            amounts[amount.name] = self.derived[join.counts[name]]
        return InputRows(Counts(self._areas()[homes], cells, np.ones(len(cells), np.int64)), amounts)

    def _cell_past_cap(self) -> int:
        """What stands for the household's part of the cell: the last value of each such attribute."""
        pipeline = self.join.pipeline
        names = pipeline.attributes.keys() - self.join.persons.own.attributes.keys()
        return sum(
            (len(pipeline.attributes[name].values) - 1) * stride(pipeline.cells, name) for name in names
        )

    @cached_property
    def sizes(self) -> Ints:
        return np.bincount(self.homes, minlength=len(self.households))

    @cached_property
    def derived(self) -> dict[str, Ints]:
        """Each derived count of each household. It counts every member, kept or not."""
        return {
            name: np.bincount(self.homes[self.persons[f"count {name}"]], minlength=len(self.households))
            for name in self.join.persons.counted
        }

    def _heads(self) -> Ints:
        """Each household's head among the persons. It is empty if the pipeline names no head."""
        heads = np.flatnonzero(self.persons["head"])
        if not self.join.persons.has_heads:
            return heads
        found = np.bincount(self.homes[heads], minlength=len(self.households))
        if (home := _earliest(self.households, found != 1)) is not None:
            rows = sorted(self.persons["row"][heads[self.homes[heads] == home]].tolist())
            file = self.join.persons
            if rows:
                raise file.error(rows[1], f"has a second head here; the first is at {file.place(rows[0])}")
            raise self.join.households.error(self._row(home), f"has no head in {file.name}{self.join.chosen}")
        ordered = np.empty_like(heads)
        ordered[self.homes[heads]] = heads
        return ordered

    def _areas(self) -> Ints:
        """Each household's area, from its own row or else from its members'. All of them must agree."""
        join = self.join
        areas, own = self.households["area"], self.persons["area"]
        if (unknown := areas == NO_AREA).any():
            of_members = np.full(len(areas), NO_AREA, np.int32)
            of_members[self.homes[::-1]] = own[::-1]
            areas = np.where(unknown, of_members, areas)
        if (areas == NO_AREA).any():
            assert join.pipeline.input
            columns = ", ".join(map(repr, join.pipeline.input.area_columns))
            raise UserError(
                f"input.area: neither {join.persons.name} nor {join.households.name} has {columns}"
            )
        if (apart := _earliest(self.persons, (own != NO_AREA) & (own != areas[self.homes]))) is not None:
            row = int(self.persons["row"][apart])
            raise join.persons.error(row, "is in another area than the rest of that household")
        return areas

    def _derived_cells(self) -> Ints:
        pipeline, cells = self.join.pipeline, np.zeros(len(self.households), np.int64)
        for name, column in self.join.counts.items():
            counts = self.derived[column]
            positions = pipeline.attributes[name].positions(np.arange(counts.max() + 1))[counts]
            if (home := _earliest(self.households, positions < 0)) is not None:
                raise self.join.households.error(
                    self._row(home),
                    f"has {column} {counts[home]}, which is not a value of attributes.{name}. Add the value "
                    "or, for larger ones, top_code: true",
                )
            cells += positions * stride(pipeline.cells, name)
        return cells

    def _kept(self, cap: int) -> Bools:
        """Which persons the kernel keeps. It is asked only about the households that pass the cap."""
        kept = self.sizes[self.homes] <= cap
        crowded, persons = np.flatnonzero(~kept), self.persons
        if len(crowded):
            fields = ["cell", *(f"amount {name}" for name in self.join.persons.own.sums)]
            values = [persons[field][crowded] for field in fields]
            salts = hashes(persons.keys.take(crowded)).astype(np.int64)
            kept[crowded] = within_cap(cap, self.homes[crowded], persons["head"][crowded], salts, values)
        return kept

    def _amounts(self, name: str, column: str, cells: Ints, homes: Ints, members: Ints, heads: Ints) -> Ints:
        """Each record's amount: a count of members, the household's own, the person's own or the head's.

        Record `i` is of household `homes[i]` and, if records are persons, is person `members[i]`.
        """
        join = self.join
        file, rows, chosen = join.households, self.households, homes
        if name in join.persons.own.sums:
            file, rows, chosen = join.persons, self.persons, members
        elif name in join.persons.of_head.sums:
            file, rows, chosen = join.persons, self.persons, heads[homes]
            column = join.persons.of_head.sums[name]
        stored = rows.fields.get(f"amount {name}")
        amounts = in_units(self.derived[column], join.pipeline.sums[name]) if stored is None else stored

        def error(record: int, cause: str) -> UserError:
            return file.error(int(rows["row"][chosen[record]]), cause, column)

        return counted_amounts(join.pipeline, name, amounts[chosen], cells, error)

    def _row(self, home: int) -> int:
        return int(self.households["row"][home])


def _earliest(rows: Keyed, faulty: Bools) -> int | None:
    """The position of the faulty row that comes first in its file."""
    positions = np.flatnonzero(faulty)
    return int(positions[rows["row"][positions].argmin()]) if len(positions) else None
