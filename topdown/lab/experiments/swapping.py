"""Targeted record swapping. It is here to be compared with: it has no ε, and makes no release."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from topdown.common.arrays import Counts, Ints
from topdown.common.schema import Schema
from topdown.geography.tree import Geography
from topdown.lab.evaluation.queries import Axes

MOST_RECORDS = 100_000_000
"""Each record is held on its own, in about 50 bytes."""


@dataclass(frozen=True)
class Swapping:
    """A share `rate` of the records is picked, and they exchange their smallest areas in pairs.

    Records are picked first if fewer than `threshold` in their area share their values of `rare`, and then
    at random, the rarer the likelier. Partners agree on `similar`, and lie in one area of `within`.
    """

    rate: float
    threshold: int
    rare: Axes
    similar: Axes
    within: str | None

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
        groups = [truth.areas, schema.margin(self.rare).entries(truth.cells)]
        rows = np.repeat(np.arange(len(truth.counts)), truth.counts)
        alike = pd.Series(truth.counts).groupby(groups).transform("sum").to_numpy()[rows]
        # The first to arrive in a race of exponential times are a weighted sample without replacement.
        times = random.exponential(alike)
        times = np.where(alike < self.threshold, -1 / times, times)
        return rows[np.argsort(times)[: round(self.rate * len(rows))]]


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
