"""An evaluation's metrics, indexed for its report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from topdown.lab.evaluation.metrics import ALL
from topdown.pipeline.targets import Target


@dataclass(frozen=True, eq=False)
class Findings:
    """`queries` run from the total to the full table, and `groups` is the one that defines diversity."""

    metrics: pd.DataFrame
    queries: Sequence[str]
    groups: str
    targets: Sequence[Target]

    @cached_property
    def areas(self) -> dict[str, int]:
        """The number of areas in each level and overlay."""
        most = self.metrics.groupby("geography", sort=False)["areas"].max()
        return dict(zip(most.index, most.tolist(), strict=True))

    @cached_property
    def _index(self) -> dict[tuple[str, ...], dict[str, float]]:
        index: dict[tuple[str, ...], dict[str, float]] = {}
        columns = ["geography", "query", "breakdown", "metric", "group", "value"]
        for *key, group, value in self.metrics[columns].itertuples(index=False):
            index.setdefault(tuple(key), {})[group] = value
        return index

    def banded(self, geography: str, query: str, breakdown: str, metric: str) -> dict[str, float]:
        return self._index.get((geography, query, breakdown, metric), {})

    def totals(self, breakdown: str, metric: str) -> pd.DataFrame:
        """The rows of one metric of the total."""
        keys = self.metrics[["query", "breakdown", "metric"]]
        return self.metrics[(keys == [self.queries[0], breakdown, metric]).all(axis="columns")]

    def value(self, geography: str, query: str, metric: str) -> float:
        return self.banded(geography, query, ALL, metric).get(ALL, math.nan)
