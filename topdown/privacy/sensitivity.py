"""How far the answers to one query, over all the areas of a level, can differ between neighbouring inputs."""

from dataclasses import dataclass
from typing import Literal

from topdown.common.margins import Margin

Neighbours = Literal["replace", "add-remove", "local"]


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

    @property
    def centre(self) -> int:
        return (self.low + self.high) // 2 + self.offset

    @property
    def reach(self) -> int:
        """The farthest that a clipped value lies from the centre."""
        return max(self.high - self.centre, self.centre - self.low)


@dataclass(frozen=True)
class Contribution:
    """What the protected unit, a person or a household, can change in the input."""

    neighbours: Neighbours = "replace"
    records_per_person: int = 1
    record: Literal["person", "member", "household"] = "person"
    """A `person` is read from a row alone. A `member` is joined to a household, and a `household` to them."""
    protect: Literal["person", "household"] = "person"
    cap: int = 1
    """The most members that are kept of one household."""
    shared: frozenset[int] = frozenset()
    """The attributes of a member, by number, that another member can change."""
    promoted: frozenset[int | str] = frozenset()
    """The attributes by number, and the amounts by name, that change in a member who becomes the head."""

    def sensitivity(self, margin: Margin, amount: Amount | None = None) -> Sensitivity:
        """A record counts towards one entry of one area. At worst, all that come share an entry, and all
        that go share another. Replacing a unit is removing one, and then adding one."""
        come, go = (self.records_per_person * each for each in self._records_moved(margin, amount))
        if self.neighbours != "add-remove":
            come = go = come + go
        if amount:  # Amounts have either sign. At worst all changes share an entry, or are split as above.
            far, near = amount.reach, abs(amount.high - amount.low - amount.reach)
            together = max(come, go) * far + min(come, go) * near
            return Sensitivity((come + go) * far, max(together**2, (come**2 + go**2) * far**2))
        if self.neighbours == "local" and not margin.axes:
            return Sensitivity(0, 0, in_place=True)
        return Sensitivity(come + go, come**2 + go**2, in_place=self.neighbours == "local")

    def _records_moved(self, margin: Margin, amount: Amount | None) -> tuple[int, int]:
        """The most records that enter the answers, and that leave them, when one unit is added."""
        if self.protect == "household":
            return (self.cap if self.record == "member" else 1), 0
        if self.record == "person" or not (margin.axes or amount):
            return 1, 0  # A household stays in its area, so a total gains one record or none.
        if self.record == "household":
            return 1, 1  # Any of a household's attributes may depend on who lives there.
        if any(axis.attribute in self.shared for axis in margin.axes) or (amount and amount.shared):
            return self.cap, self.cap  # The record of every member who is kept may change.
        if self.promoted & {*(axis.attribute for axis in margin.axes), amount and amount.name}:
            return min(2, self.cap), min(2, self.cap)  # As below, and the newcomer may demote the head.
        return 1, 1  # The newcomer may push one other member past the cap.
