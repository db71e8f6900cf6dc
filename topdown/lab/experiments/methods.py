"""The `methods` section of an experiment: what offices use today, with the usual parameters."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, model_validator

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError, unknown
from topdown.common.schema import Schema
from topdown.geography.tree import Geography
from topdown.lab.evaluation.metrics import Axes
from topdown.lab.experiments.perturbing import CellKey, RandomRounding, Suppression, even_changes
from topdown.pipeline.model import Pipeline
from topdown.pipeline.tables import Share
from topdown.reading.chunks import read_table
from topdown.reading.columns import numbers
from topdown.reading.fields import KeyProblem, Location, Positive, Section
from topdown.reading.sources import TableFile

MOST_RECORDS = 100_000_000
"""Each record is held on its own, in about 50 bytes."""


class Swapping(Section):
    """Targeted record swapping. A share `rate` of the records is picked, and pairs of them trade areas.

    Records are picked first if fewer than `threshold` in their area share their values of `rare`, and then
    at random, the rarer the likelier. Partners agree on `similar`, and lie in one area of `within`.
    """

    method: Literal["swapping"]
    rate: Share = Fraction(1, 20)
    threshold: int = Field(default=3, ge=0)
    rare: Axes | None = None
    similar: Axes = ()
    within: str | None = None

    def prepared(self, pipeline: Pipeline) -> Self:
        """By default, `rare` is all attributes, and `within` is two levels up if there are so many."""
        rare = tuple(pipeline.attributes) if self.rare is None else self.rare
        above = list(pipeline.geography.levels)[:-1]
        for axes in rare, self.similar:
            pipeline.cells.margin(axes)  # Refuses an unknown name.
        if self.within is not None and self.within not in above:
            raise UserError(f"within: {unknown('level above the smallest areas', self.within, above)}")
        return self.model_copy(update={"rare": rare, "within": self.within or next(iter(above[-2:]), None)})

    def swap(self, schema: Schema, geography: Geography, truth: Counts, seed: int) -> tuple[Counts, float]:
        """The swapped table, and the share of records that moved. Some find no partner elsewhere."""
        random = np.random.default_rng(seed)
        rows = self._picked(schema, truth, random)
        areas, cells = truth.areas[rows], truth.cells[rows]
        regions = geography.areas_of(self.within)[1][areas] if self.within else np.zeros_like(areas)
        shuffled = random.permutation(len(geography.levels[-1]))[areas]
        partners = _partners([regions, schema.margin(self.similar).entries(cells)], shuffled)
        ones = np.ones_like(rows)
        swapped = Counts.join([truth, Counts(areas, cells, -ones), Counts(areas[partners], cells, ones)])
        return swapped.summed(), np.count_nonzero(areas != areas[partners]) / max(int(truth.counts.sum()), 1)

    def _picked(self, schema: Schema, truth: Counts, random: np.random.Generator) -> Ints:
        """For each record that is picked, its row of `truth`."""
        groups = [truth.areas, schema.margin(self.rare or ()).entries(truth.cells)]
        rows = np.repeat(np.arange(len(truth.counts)), truth.counts)
        alike = pd.Series(truth.counts).groupby(groups).transform("sum").to_numpy()[rows]
        # The first to arrive in a race of exponential times are a weighted sample without replacement.
        times = random.exponential(alike)
        times = np.where(alike < self.threshold, -1 / times, times)
        return rows[np.argsort(times)[: round(float(self.rate) * len(rows))]]


def _partners(groups: list[Ints], areas: Ints) -> Ints:
    """Each record's partner in its group, or itself if it is the odd one out.

    A group is sorted by area and its halves are paired, so that as few pairs as can be share an area.
    """
    order = np.lexsort([areas, *groups])
    members = pd.Series(order).groupby([each[order] for each in groups])
    places, sizes = members.cumcount().to_numpy(), members.transform("size").to_numpy()
    first = np.flatnonzero(places < sizes // 2)
    second = first + (sizes[first] + 1) // 2
    partners = np.arange(len(areas))
    partners[order[first]], partners[order[second]] = order[second], order[first]
    return partners


_MOST = 100
"""No office changes or withholds more, and an attack's tables of bounds grow with it."""
_PTABLE = ("pcv", "ckey", "pvalue")
"""ONS's headings for the count, the cell key and the change."""


class CellKeySettings(Section):
    method: Literal["cell-key"]
    max_change: int = Field(default=2, ge=1, le=_MOST)
    variance: Positive = Fraction(1)
    ptable: Location | None = None
    threshold: int = Field(default=0, ge=0, le=_MOST)

    @model_validator(mode="after")
    def _one_table(self) -> Self:
        if self.ptable and (unused := sorted(self.model_fields_set & {"max_change", "variance"})):
            raise KeyProblem("has no effect, because ptable gives the changes", unused[0])
        return self

    def prepared(self, pipeline: Pipeline) -> CellKey:
        if self.ptable:
            return CellKey(_read_changes(self.ptable), self.threshold)
        return CellKey(even_changes(self.max_change, float(self.variance)), self.threshold)


class RoundingSettings(Section):
    method: Literal["rounding"]
    base: int = Field(default=3, ge=2, le=_MOST)

    def prepared(self, pipeline: Pipeline) -> RandomRounding:
        return RandomRounding(self.base)


class SuppressionSettings(Section):
    method: Literal["suppression"]
    threshold: int = Field(default=3, ge=2, le=_MOST)
    zeros: bool = False

    def prepared(self, pipeline: Pipeline) -> Suppression:
        return Suppression(self.threshold, self.zeros)


MethodSettings = Annotated[
    CellKeySettings | RoundingSettings | SuppressionSettings | Swapping, Field(discriminator="method")
]


def _read_changes(path: Path) -> Ints:
    """A table of changes `(counts, keys)`, from a file with a row for each count and key."""
    chunks = read_table(TableFile(path=path), _PTABLE, "ptable")
    parts = [[numbers(column)[column.codes] for column in map(chunk.column, _PTABLE)] for chunk in chunks]
    rows = np.concatenate([np.zeros((3, 0)), *parts], axis=1)
    rows = rows[:, (rows[0] != 0) | (rows[2] != 0)]  # Rows that leave a zero alone say nothing.
    counts, keys, changes = rows[:, np.lexsort(rows[1::-1])]
    width = max(len(np.unique(keys)), 1)
    places = np.arange(len(keys))
    if (
        not len(keys)
        or len(keys) % width
        or (counts != places // width + 1).any()
        or (keys != places % width).any()
    ):
        raise UserError(
            f"{path}: expected one row for every pcv from 1 up with every ckey from 0 up. A count of zero "
            "cannot be changed"
        )
    if (wrong := (changes % 1 != 0) | (np.abs(changes) > _MOST) | (counts + changes < 0)).any():
        raise UserError(
            f"{path}: at pcv {counts[wrong][0]:g} and ckey {keys[wrong][0]:g}, pvalue must be a whole number "
            f"from -{_MOST} to {_MOST} that leaves no negative count"
        )
    return np.asarray(changes.reshape(-1, width).astype(np.int64))
