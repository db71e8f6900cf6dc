"""What a method of protection publishes: a table for any level or overlay, beside the true one."""

from dataclasses import dataclass, field
from typing import Protocol

from topdown.common.arrays import Counts, Ints
from topdown.common.schema import Schema
from topdown.geography.tree import Geography
from topdown.lab.evaluation.comparison import Comparison
from topdown.pipeline.fields import Where


class Publication(Protocol):
    @property
    def withheld(self) -> tuple[int, ...]:
        """The values that stand for a withheld figure. Such a figure is read as the least it could be."""

    @property
    def schema(self) -> Schema: ...

    @property
    def geography(self) -> Geography: ...

    def table(self, name: str, by: tuple[str, ...], where: Where | None = None) -> Comparison:
        """The margin `by` of the cells `where`, in the areas of the named level or overlay."""

    def bounds(self, figures: Ints) -> tuple[Ints, Ints]:
        """The least and the most that each published figure could have been before it was changed."""


@dataclass(frozen=True, eq=False)
class Records:
    """Protected records, as in a release. Every table is a sum of them, so all tables agree."""

    schema: Schema
    geography: Geography
    smallest: Comparison
    _summed: dict[str, Comparison] = field(default_factory=dict)
    withheld: tuple[int, ...] = ()

    @staticmethod
    def of(schema: Schema, geography: Geography, truth: Counts, published: Counts) -> "Records":
        """From the smallest areas' tables, whose areas are rows of the geography."""
        return Records(schema, geography, Comparison.of(geography, schema.size, truth, published))

    def table(self, name: str, by: tuple[str, ...], where: Where | None = None) -> Comparison:
        if name not in self._summed:
            self._summed[name] = self.smallest.within(self.geography, name)
        cells = self._summed[name]
        return cells.by(self.schema.margin(by), self.schema.matches(where or {}, cells.entries))

    def bounds(self, figures: Ints) -> tuple[Ints, Ints]:
        return figures, figures
