"""What a method of protection publishes: a table for any level or overlay, beside the true one."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from topdown.common.arrays import Counts
from topdown.common.schema import Schema
from topdown.geography.tree import Geography
from topdown.lab.evaluation.comparison import Comparison
from topdown.pipeline.fields import Where


class Publication(Protocol):
    @property
    def schema(self) -> Schema: ...

    @property
    def geography(self) -> Geography: ...

    def table(self, name: str, by: tuple[str, ...], where: Where | None = None) -> Comparison:
        """The margin `by` of the cells `where`, in the areas of the named level or overlay."""


@dataclass(frozen=True, eq=False)
class Records:
    """Protected records, as in a release. Every table is a sum of them, so all tables agree."""

    schema: Schema
    geography: Geography
    smallest: Comparison
    _summed: dict[str, Comparison] = field(default_factory=dict)

    @staticmethod
    def of(schema: Schema, geography: Geography, truth: Counts, published: Counts) -> "Records":
        """From the smallest areas' tables, whose areas are rows of the geography."""
        return Records(schema, geography, Comparison.of(geography, schema.size, truth, published))

    def table(self, name: str, by: tuple[str, ...], where: Where | None = None) -> Comparison:
        if name not in self._summed:
            self._summed[name] = self.smallest.within(self.geography, name)
        cells = self._summed[name]
        counted = np.ones(len(cells.entries), bool)
        for axis, values in (where or {}).items():
            positions = self.schema.margin([axis]).entries(cells.entries)
            counted &= np.isin(positions, self.schema.axis(axis).positions(values))
        return cells.by(self.schema.margin(by), counted)
