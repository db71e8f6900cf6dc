"""The `tables` section: what `export` publishes."""

import math
from collections import Counter
from typing import Annotated

import numpy as np
from pydantic import Field

from topdown.common.errors import UserError, unknown
from topdown.common.schema import Schema
from topdown.pipeline.fields import Section, Where

MOST_COLUMNS = 16_000
"""Columns of counts in a table. A worksheet has 16,384."""

Text = Annotated[str, Field(min_length=1, max_length=2000)]


class Table(Section):
    """A row for each area of `geographies`, and a column for each entry of the margin `by`."""

    title: Text | None = None
    by: tuple[str, ...] = ()
    where: Where = Field(default_factory=dict)
    """The cells that are counted."""
    geographies: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """By default, every level and overlay."""
    labels: dict[str, dict[str, Text]] = Field(default_factory=dict)
    """For an attribute or a recode, the headings that stand for its values."""
    totals: bool = True
    note: Text | None = None

    def check(self, schema: Schema, geographies: list[str]) -> None:
        """Raise a `UserError` for a name that the pipeline does not define, or a table that is too wide."""
        if (width := self.width(schema)) > MOST_COLUMNS:
            raise UserError(f"the table has {width:,} columns; the limit is {MOST_COLUMNS:,}. Divide it")
        if not all(values.any() for values in schema.chosen(self.where).values()):
            raise UserError("no cell meets all the conditions in where")
        for name, times in Counter(self.geographies or ()).items():
            if name not in geographies:
                raise UserError(unknown("level or overlay", name, geographies))
            if times > 1:
                raise UserError(f"the geography {name!r} is repeated")
        for name, labels in self.labels.items():
            axis = schema.axis(name)
            axis.positions(labels)
            shown = Counter(labels.get(str(value), str(value)) for value in axis.values)
            label, times = shown.most_common(1)[0]
            if times > 1:
                raise UserError(f"two values of {name} would be labelled {label!r}")

    def width(self, schema: Schema) -> int:
        """The number of columns of counts."""
        chosen = schema.chosen(self.where)
        sizes = [
            len(np.unique(np.array(axis.codes)[chosen.get(axis.attribute, ...)]))
            for axis in schema.margin(self.by).axes
        ]
        return sum(math.prod(sizes[:depth]) for depth in self.depths)

    @property
    def depths(self) -> range:
        """How many leading axes of `by` a column may fix. The total fixes none."""
        return range(0 if self.totals else len(self.by), len(self.by) + 1)
