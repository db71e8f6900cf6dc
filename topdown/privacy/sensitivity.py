"""The protected unit, and how far it can move the answers to one query over all the areas of a level.

A person in a file of members is bounded only by the cap, and by knowing which columns the members share.
"""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Ints, run_starts
from topdown.common.margins import Margin

Neighbours = Literal["replace", "add-remove", "local"]
_Protected = Literal["person", "household"]
_ODD = np.uint64(0x9E3779B97F4A7C15)  # Multiplying by it spreads any change over the upper bits.


@dataclass(frozen=True)
class Sensitivity:
    l1: int
    l2_squared: int
    in_place: bool = False
    """Whether neighbours have equally many records in every area."""


@dataclass(frozen=True)
class Amount:
    """A whole number that each record carries. It is clipped to `low`..`high`, and summed less `centre`."""

    name: str
    low: int
    high: int
    shared: bool = False
    """Whether another member of the record's household can change it."""
    offset: int = 0
    """How far the centre lies above the middle of the range."""
    per_person: int | None = None
    """If it counts a household's members, from a centre of 0: the most that one person changes it by."""

    @property
    def centre(self) -> int:
        return (self.low + self.high) // 2 + self.offset

    @property
    def reach(self) -> int:
        """The farthest that a clipped value lies from the centre."""
        return max(self.high - self.centre, self.centre - self.low)


class Moved(NamedTuple):
    """The most records that enter a query's answers, and that leave them, when one unit is added."""

    come: int
    go: int


@dataclass(frozen=True)
class ProtectedUnit(ABC):
    """Who is hidden, and in what kind of records. There is a subclass for each pair."""

    neighbours: Neighbours = "replace"
    records_per_person: int = 1
    protect: ClassVar[_Protected]
    record: ClassVar[Literal["person", "member", "household"]]
    """A `person` is read from a row alone. A `member` is joined to a household, and a `household` to them."""

    @abstractmethod
    def moved(self, margin: Margin, amount: Amount | None) -> Moved: ...

    def sensitivity(self, margin: Margin, amount: Amount | None = None) -> Sensitivity:
        """A record counts towards one entry of one area. At worst, all that come share an entry, and all
        that go share another. Replacing a unit is removing one, and then adding one."""
        moved = self.moved(margin, amount)
        if amount and amount.per_person and self.protect == "person" and not (margin.axes or amount.centre):
            # It moves as a sum of ones over persons does. With a promotion, a newcomer may lower it too.
            moved, amount = Moved(amount.per_person, 0), Amount("one", -1 if amount.per_person > 1 else 0, 1)
        come, go = (self.records_per_person * each for each in moved)
        if self.neighbours != "add-remove":
            come = go = come + go
        if amount:  # Amounts have either sign. At worst all changes share an entry, or are split as above.
            far = amount.reach
            near = abs(amount.high - amount.low - far)
            together = max(come, go) * far + min(come, go) * near
            return Sensitivity((come + go) * far, max(together**2, (come**2 + go**2) * far**2))
        if self.neighbours == "local" and not margin.axes:
            return Sensitivity(0, 0, in_place=True)
        return Sensitivity(come + go, come**2 + go**2, in_place=self.neighbours == "local")


class Person(ProtectedUnit):
    """A person, in records that are each read from one row alone."""

    protect = record = "person"

    def moved(self, margin: Margin, amount: Amount | None) -> Moved:
        return Moved(1, 0)


class Household(ProtectedUnit):
    """A household, in records of households."""

    protect = record = "household"

    def moved(self, margin: Margin, amount: Amount | None) -> Moved:
        return Moved(1, 0)


class PersonInHousehold(ProtectedUnit):
    """A person, in records of households. Any of a household's attributes may depend on who lives there."""

    protect = "person"
    record = "household"

    def moved(self, margin: Margin, amount: Amount | None) -> Moved:
        return Moved(1, 1) if margin.axes or amount else Moved(1, 0)  # A household stays in its area.


@dataclass(frozen=True)
class Member(ProtectedUnit):
    """A person, in records of persons who are joined to their households."""

    cap: int = 1
    """The most members that `within_cap` keeps of one household."""
    shared: frozenset[int] = frozenset()
    """The attributes of a member, by number, that another member can change."""
    promoted: frozenset[int | str] = frozenset()
    """The attributes by number, and the amounts by name, that change in a member who becomes the head."""
    protect: ClassVar[_Protected] = "person"
    record = "member"

    def moved(self, margin: Margin, amount: Amount | None) -> Moved:
        attributes = {axis.attribute for axis in margin.axes}
        if not attributes and not amount:
            return Moved(1, 0)  # A total gains the newcomer, or nobody if the household was full.
        if attributes & self.shared or (amount and amount.shared):
            return Moved(self.cap, self.cap)  # The record of every member who is kept may change.
        if attributes & self.promoted or (amount and amount.name in self.promoted):
            return Moved(min(2, self.cap), min(2, self.cap))  # As below, and the head may be demoted.
        return Moved(1, 1)  # The newcomer may push one other member past the cap.


class Everybody(Member):
    """A person, in records of all members. Those past the cap carry nothing that members share: each such
    attribute has a fixed value, and each such amount is its centre. Being past the cap counts as shared."""

    def moved(self, margin: Margin, amount: Amount | None) -> Moved:
        attributes = {axis.attribute for axis in margin.axes}
        demoted = int(bool(attributes & self.promoted or (amount and amount.name in self.promoted)))
        shared = attributes & self.shared or (amount and amount.shared)
        changed = demoted + (self.cap if shared else 0)  # A demoted head's record, and all that are kept.
        return Moved(changed + 1, changed)


class AllMembers(Member):
    """A household, in the records of its members."""

    protect = "household"

    def moved(self, margin: Margin, amount: Amount | None) -> Moved:
        return Moved(self.cap, 0)


def within_cap(cap: int, homes: Ints, heads: Bools, salts: Ints, values: Sequence[Ints]) -> Bools:
    """Which persons are kept: no more than `cap` of each of the `homes`. All arrays are `(persons,)`.

    The head comes first, and then the others in the order of a hash of the household's salt and their own
    `values`. A place in that order depends on nobody else, so a newcomer puts out at most one other member.
    Nor does it depend on the order of the rows, and no age or sex comes last in every household.
    """
    mixed = salts.astype(np.uint64)
    for own in values:
        mixed = (mixed ^ own.astype(np.uint64)) * _ODD
        mixed = (mixed ^ (mixed >> np.uint64(32))) * _ODD
    order = np.lexsort([*values, mixed, ~heads, homes])
    starts = run_starts(homes[order])
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.repeat(starts, np.diff(starts, append=len(order)))
    return ranks < cap


def shared_columns(read: set[str], household: Collection[str] | None, derived: Collection[str]) -> set[str]:
    """Of the columns `read`, those that another member can change: all, unless the household's are known."""
    return read if household is None else read & {*household, *derived}


def promoted_columns(read: set[str], marks_head: Collection[str], chooses_heads: Collection[str]) -> set[str]:
    """Of the columns `read`, those that change in a member who takes the place of a head who has left.

    `marks_head` tell the cap who the head is. Where the heads' own rows serve as the households, the columns
    that choose those rows mark a head too, but the cap does not know of them.
    """
    marks = {_heading(column) for column in (*marks_head, *chooses_heads)}
    changed = {column for column in read if _heading(column) in marks}
    # With no head to keep first, a promotion moves a member in the cap's order, which any column can show.
    return read if changed and not marks_head else changed


def counted_per_person(conditions: Collection[str], marks_head: Collection[str]) -> int:
    """How far one person moves a count of members by these columns: a promoted one may leave it too."""
    return 2 if conditions and (not marks_head or promoted_columns(set(conditions), marks_head, ())) else 1


def _heading(column: str) -> str:
    """Headings that differ only in case or spacing may name one column."""
    return "".join(unicodedata.normalize("NFKC", column).lower().split())
