"""What a table can say of its entries: counts and shares here, and the rest in `topdown.statistics`.

Each statistic is worked out from, or beside, the counts of the same areas and entries. `table.py` then gives
it margins, flags and notes.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from topdown.common.margins import Axis
from topdown.publish.figures import Block, Figures, Source
from topdown.publish.replicates.margins import Replicated


class FigureColumn(NamedTuple):
    """A column of a wide table. With no `style`, it is set as counts are."""

    headings: tuple[str, ...]
    meaning: str
    style: str = ""


@dataclass(frozen=True, eq=False)
class StatisticFigures(ABC):
    """One statistic, for the areas and entries of `counts`."""

    counts: Figures
    amount: str
    """The name of what it measures, unless it counts records."""
    kinds: ClassVar[tuple[str, ...]]
    """The names of its figures."""
    fitted: ClassVar[bool] = True
    """Whether it is post-processed with the counts. If so, replicates repeat it, and it has margins."""
    why_empty: ClassVar[str] = ""
    """The note for a figure that is determined and yet has no value, if that needs one."""

    @property
    def source(self) -> Source:
        return self.counts.tables.source

    @property
    def reason(self) -> str:
        """Why some of its figures are not determined, or nothing if all are."""
        return self.counts.reason

    @property
    def about(self) -> str:
        """What whoever asks for its figures must know of them."""
        return ""

    @property
    def axis(self) -> Axis | None:
        """If its figures are positions among an attribute's values, that attribute."""
        return None

    def columns(self, headings: tuple[str, ...], among: str) -> list[FigureColumn]:
        """One entry's column for each of the `kinds`. `among` is its condition, as " where sex is f"."""
        return [FigureColumn(headings, f"The count{among}" if among else "The total count")]

    @abstractmethod
    def figures(self, block: Block) -> dict[str, Replicated]:
        """Each kind of figure that it gives, by name, in the block's areas."""


@dataclass(frozen=True, eq=False)
class CountFigures(StatisticFigures):
    amount: str = ""
    kinds: ClassVar[tuple[str, ...]] = ("count",)

    def figures(self, block: Block) -> dict[str, Replicated]:
        return {"count": block.counts}


class ShareFigures(CountFigures):
    """Each count's part of its area's total, whatever `where` leaves out."""

    kinds = ("share",)

    @property
    def reason(self) -> str:
        return self.counts.reason or self.counts.total_support.reason

    def figures(self, block: Block) -> dict[str, Replicated]:
        return {"share": block.shares}
